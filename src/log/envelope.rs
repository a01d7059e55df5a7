//! The wrapping of checkpoints and file headers: kind, format version, length and checksum.
//! Every later format keeps it, so that damage and newer data are never confused.

use std::collections::BTreeMap;

use bytes::{Buf, BufMut};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize};

use crate::record::crc32c;

pub const FORMAT_VERSION: u32 = 2;

pub type Kind = [u8; 8];

#[derive(Debug, PartialEq)]
pub enum Unreadable {
    Invalid,
    Newer(u32),
}

pub fn seal(kind: &Kind, body: &impl Serialize) -> Vec<u8> {
    let body = postcard::to_stdvec(body).expect("stored types have a known length");
    let mut sealed = Vec::with_capacity(body.len() + 24);
    sealed.put_slice(kind);
    sealed.put_u32(FORMAT_VERSION);
    sealed.put_u64(body.len() as u64);
    sealed.put_slice(&body);
    sealed.put_u32(crc32c(&sealed));
    sealed
}

/// Ignores whatever follows the envelope.
pub fn open<T: DeserializeOwned>(kind: &Kind, sealed: &[u8]) -> Result<T, Unreadable> {
    open_with(kind, sealed, |_, body| postcard::from_bytes(body).ok())
}

/// For a body that differs between versions.
pub fn open_with<T>(
    kind: &Kind,
    sealed: &[u8],
    decode: impl FnOnce(u32, &[u8]) -> Option<T>,
) -> Result<T, Unreadable> {
    let (version, body) = checked(kind, sealed).ok_or(Unreadable::Invalid)?;
    if version > FORMAT_VERSION {
        return Err(Unreadable::Newer(version));
    }
    decode(version, body).ok_or(Unreadable::Invalid)
}

/// For `deserialize_with`. imbl itself reserves room for as many entries as are claimed.
pub fn ord_map<'de, D, K, V>(stored: D) -> Result<imbl::OrdMap<K, V>, D::Error>
where
    D: Deserializer<'de>,
    K: Deserialize<'de> + Ord + Clone,
    V: Deserialize<'de> + Clone,
{
    BTreeMap::<K, V>::deserialize(stored).map(imbl::OrdMap::from_iter)
}

fn checked<'a>(kind: &Kind, sealed: &'a [u8]) -> Option<(u32, &'a [u8])> {
    let mut rest = sealed.strip_prefix(kind)?;
    let version = rest.try_get_u32().ok()?;
    let length = usize::try_from(rest.try_get_u64().ok()?).ok()?;
    let (body, mut rest) = rest.split_at_checked(length)?;
    let covered = &sealed[..sealed.len() - rest.len()];
    (rest.try_get_u32().ok()? == crc32c(covered)).then_some((version, body))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_flipped_bit_is_damage_and_none_is_a_newer_version() {
        let sealed = seal(b"testkind", &(7u64, "body"));
        assert_eq!(open(b"testkind", &sealed), Ok((7u64, "body".to_owned())));
        for bit in 0..sealed.len() * 8 {
            let mut flipped = sealed.clone();
            flipped[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(open::<(u64, String)>(b"testkind", &flipped), Err(Unreadable::Invalid));
        }
    }
}
