//! What is kept of a user: enough to check a password, and not enough to log in with.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use super::{AccessError, check_name};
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

    pub(super) fn check(&self, name: &str) -> Result<(), AccessError> {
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
