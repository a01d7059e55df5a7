//! What is kept of a user: enough to check a password, and not enough to log in with.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::RangeInclusive;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::{Deserialize, Serialize};

use super::{AccessError, check_name};
use crate::config::Mechanism;
use crate::wire::scram::{self, Hash};

/// Kafka's range. A user gets the least unless told otherwise, since small devices must do them too.
pub const ITERATIONS: RangeInclusive<u32> = 4096..=16384;
const SALT_BYTES_MAX: usize = 256;
pub(super) const SALT_BYTES: usize = 26;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct User {
    pub verifiers: BTreeMap<Hash, Verifier>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Verifier {
    pub iterations: u32,
    pub(super) salt: Vec<u8>,
    pub(super) stored_key: Vec<u8>,
    pub(super) server_key: Vec<u8>,
}

/// It would let a password be guessed offline.
impl fmt::Debug for Verifier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Verifier").field("iterations", &self.iterations).finish_non_exhaustive()
    }
}

impl Verifier {
    pub fn new(hash: Hash, salted_password: &[u8], salt: &[u8], iterations: u32) -> Verifier {
        let stored_key = hash.digest(&hash.client_key(salted_password));
        Verifier {
            iterations,
            salt: salt.into(),
            stored_key,
            server_key: hash.server_key(salted_password),
        }
    }

    /// In the form of RFC 5803: `MECHANISM$iterations:salt$stored key:server key`.
    pub fn to_text(&self, hash: Hash) -> String {
        let [salt, stored, server] =
            [&self.salt, &self.stored_key, &self.server_key].map(|it| BASE64_STANDARD.encode(it));
        format!("{}${}:{salt}${stored}:{server}", mechanism(hash).name(), self.iterations)
    }

    pub fn from_text(text: &str) -> Option<(Hash, Verifier)> {
        let (name, rest) = text.trim().split_once('$')?;
        let hash = Hash::ALL.into_iter().find(|&it| mechanism(it).name() == name)?;
        let (recipe, keys) = rest.split_once('$')?;
        let ((iterations, salt), (stored, server)) =
            (recipe.split_once(':')?, keys.split_once(':')?);
        let [salt, stored, server] =
            [salt, stored, server].map(|it| BASE64_STANDARD.decode(it).ok());
        let iterations = iterations.parse().ok()?;
        Some((hash, Verifier { iterations, salt: salt?, stored_key: stored?, server_key: server? }))
    }
}

pub fn mechanism(hash: Hash) -> Mechanism {
    match hash {
        Hash::Sha256 => Mechanism::ScramSha256,
        Hash::Sha512 => Mechanism::ScramSha512,
    }
}

/// Like the salts of Kafka's tools, so that a user's origin and existence do not show in its salt.
pub(super) fn salt_from(random: &[u8]) -> Vec<u8> {
    let digit = |byte: &u8| char::from_digit(u32::from(*byte) % 36, 36).unwrap_or('0') as u8;
    random.iter().map(digit).collect()
}

impl User {
    /// For every mechanism. It takes milliseconds.
    pub fn with_password(password: &[u8], iterations: u32) -> User {
        let verifier = |hash: Hash| {
            let salt = salt_from(&scram::random::<SALT_BYTES>());
            (
                hash,
                Verifier::new(
                    hash,
                    &hash.salted_password(password, &salt, iterations),
                    &salt,
                    iterations,
                ),
            )
        };
        User { verifiers: Hash::ALL.map(verifier).into() }
    }

    pub fn check(&self, name: &str) -> Result<(), AccessError> {
        check_name("a user's name", name)?;
        for (hash, Verifier { iterations, salt, stored_key, server_key }) in &self.verifiers {
            let fault = match () {
                () if !ITERATIONS.contains(iterations) => format!(
                    "the iterations must be from {} to {}",
                    ITERATIONS.start(),
                    ITERATIONS.end()
                ),
                () if !(1..=SALT_BYTES_MAX).contains(&salt.len()) => {
                    format!("a salt must have from 1 to {SALT_BYTES_MAX} bytes")
                }
                () if [stored_key, server_key].iter().any(|key| key.len() != hash.output_len()) => {
                    "a key has the wrong length".into()
                }
                () => continue,
            };
            return Err(AccessError::Invalid(fault));
        }
        Ok(())
    }
}
