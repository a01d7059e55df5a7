//! The arithmetic of SCRAM (RFC 5802), which both ends share.
//!
//! As in Kafka, a password is its UTF-8 bytes, and is not normalised.

use std::num::NonZeroU32;

use aws_lc_rs::{constant_time, digest, hmac, pbkdf2};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Hash {
    Sha256,
    Sha512,
}

impl Hash {
    pub const ALL: [Hash; 2] = [Hash::Sha256, Hash::Sha512];

    fn algorithm(self) -> hmac::Algorithm {
        match self {
            Hash::Sha256 => hmac::HMAC_SHA256,
            Hash::Sha512 => hmac::HMAC_SHA512,
        }
    }

    pub fn output_len(self) -> usize {
        self.algorithm().digest_algorithm().output_len()
    }

    pub fn hmac(self, key: &[u8], message: &[u8]) -> Vec<u8> {
        hmac::sign(&hmac::Key::new(self.algorithm(), key), message).as_ref().to_vec()
    }

    pub fn digest(self, bytes: &[u8]) -> Vec<u8> {
        digest::digest(self.algorithm().digest_algorithm(), bytes).as_ref().to_vec()
    }

    /// It takes milliseconds, on purpose.
    pub fn salted_password(self, password: &[u8], salt: &[u8], iterations: u32) -> Vec<u8> {
        let algorithm = match self {
            Hash::Sha256 => pbkdf2::PBKDF2_HMAC_SHA256,
            Hash::Sha512 => pbkdf2::PBKDF2_HMAC_SHA512,
        };
        let mut salted = vec![0; self.output_len()];
        pbkdf2::derive(
            algorithm,
            NonZeroU32::new(iterations).unwrap_or(NonZeroU32::MIN),
            salt,
            password,
            &mut salted,
        );
        salted
    }

    pub fn client_key(self, salted_password: &[u8]) -> Vec<u8> {
        self.hmac(salted_password, b"Client Key")
    }

    pub fn server_key(self, salted_password: &[u8]) -> Vec<u8> {
        self.hmac(salted_password, b"Server Key")
    }

    /// Turns the client's key into its proof, and its proof into its key.
    pub fn mask(self, bytes: &[u8], stored_key: &[u8], transcript: &str) -> Vec<u8> {
        bytes.iter().zip(self.hmac(stored_key, transcript.as_bytes())).map(|(a, b)| a ^ b).collect()
    }
}

/// In a time that does not depend on where they differ.
pub fn are_equal(a: &[u8], b: &[u8]) -> bool {
    constant_time::verify_slices_are_equal(a, b).is_ok()
}

pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    aws_lc_rs::rand::fill(&mut bytes).expect("the kernel gives random bytes");
    bytes
}

pub fn nonce() -> String {
    BASE64_STANDARD.encode(random::<24>())
}

pub fn escape_name(name: &str) -> String {
    name.replace('=', "=3D").replace(',', "=2C")
}

pub fn unescape_name(escaped: &str) -> Option<String> {
    let name = escaped.replace("=2C", ",").replace("=3D", "=");
    (escape_name(&name) == escaped).then_some(name)
}
