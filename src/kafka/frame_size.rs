//! Which frames a client may send, judged from their first bytes.

use bytes::Buf;
use kafka_protocol::messages::ApiKey;

use crate::door::Framing;
use crate::wire::{self, Malformed};

pub const PREFIX_LEN: usize = 4;
/// How a handshake of any version starts. As a length it would be 369 MB.
const TLS_RECORD: [u8; 2] = [22, 3];
/// The API key, the version, the correlation id and the length of the client id.
const FRAME_BYTES_MIN: usize = 10;
/// Decoding can multiply a request's size, so only Produce may be large.
const CONTROL_BYTES_MAX: usize = 1 << 20;
/// For requests that list partitions: over 100,000 of them.
const LISTING_BYTES_MAX: usize = 4 << 20;
/// A SASL message, with its request.
const LOGIN_BYTES_MAX: usize = 4092;

#[derive(Clone, Copy, PartialEq)]
pub enum Expected {
    Requests,
    /// Only small ones, since the client is not known yet.
    LoginRequests,
    /// A SASL message without a header.
    Token,
}

pub struct Requests {
    pub expects: Expected,
    /// Follows the config.
    pub produce_bytes_max: usize,
}

impl Framing for Requests {
    type Error = Malformed;

    fn size(&self, bytes: &[u8]) -> Result<Option<usize>, Malformed> {
        frame_size(bytes, self.expects, self.produce_bytes_max)
    }

    fn handling_bytes(&self, bytes: &[u8], size: usize) -> usize {
        let is_produce = bytes.get(PREFIX_LEN..PREFIX_LEN + 2).is_none_or(|key| key == [0, 0]);
        if is_produce { size } else { decoded_bytes(size) }
    }
}

/// What a request other than Produce takes once decoded, with its reply. Decoding stops after so
/// many fields, which sets the ceiling.
pub fn decoded_bytes(size: usize) -> usize {
    (size * 32).min(64 << 20)
}

/// Of the frame at the front of `bytes`, with its prefix. `None` until enough has come to tell.
pub fn frame_size(
    bytes: &[u8],
    expects: Expected,
    produce_bytes_max: usize,
) -> Result<Option<usize>, Malformed> {
    let mut start = bytes;
    let Ok(stated) = start.try_get_i32() else { return Ok(None) };
    if bytes.starts_with(&TLS_RECORD) && stated as usize > produce_bytes_max {
        return Err(Malformed::new("it speaks TLS, which this listener does not"));
    }
    let limit = match start.try_get_i16().ok().map(|key| wire::api::find(key).ok_or(key)) {
        _ if expects != Expected::Requests => LOGIN_BYTES_MAX,
        None => produce_bytes_max,
        Some(Ok(api)) => match api.key {
            ApiKey::Produce => produce_bytes_max,
            ApiKey::Fetch
            | ApiKey::ListOffsets
            | ApiKey::OffsetForLeaderEpoch
            | ApiKey::OffsetCommit
            | ApiKey::TxnOffsetCommit
            | ApiKey::AddPartitionsToTxn
            | ApiKey::OffsetFetch
            | ApiKey::SyncGroup => LISTING_BYTES_MAX,
            _ => CONTROL_BYTES_MAX,
        },
        Some(Err(key)) => return Err(Malformed::new(format!("API key {key} is not served"))),
    };
    let least = if expects == Expected::Token { 0 } else { FRAME_BYTES_MIN };
    let sizes = least..=limit.min(produce_bytes_max);
    match usize::try_from(stated) {
        Ok(size) if sizes.contains(&size) => Ok(Some(PREFIX_LEN + size)),
        _ => Err(Malformed::new(format!(
            "a request of {stated} bytes is outside the limits of {} to {}",
            sizes.start(),
            sizes.end()
        ))),
    }
}
