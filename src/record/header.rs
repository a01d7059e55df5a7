//! The fixed part at the front of a batch.

use super::{Codec, Invalid};

pub const HEADER_LEN: usize = 61;

/// The base offset and the length field, which the length does not count.
pub(super) const PREFIX_LEN: usize = 12;
pub(super) const MAGIC: u8 = 2;

/// Where each field starts.
pub(super) mod at {
    pub const BASE_OFFSET: usize = 0;
    pub const LENGTH: usize = 8;
    pub const LEADER_EPOCH: usize = 12;
    pub const MAGIC: usize = 16;
    pub const CRC: usize = 17;
    /// The CRC covers everything from here on.
    pub const ATTRIBUTES: usize = 21;
    pub const LAST_OFFSET_DELTA: usize = 23;
    pub const BASE_TIMESTAMP: usize = 27;
    pub const MAX_TIMESTAMP: usize = 35;
    pub const PRODUCER_ID: usize = 43;
    pub const PRODUCER_EPOCH: usize = 51;
    pub const BASE_SEQUENCE: usize = 53;
    pub const RECORD_COUNT: usize = 57;
}

/// The bits of the attributes field.
pub(super) mod attribute {
    pub const CODEC: u16 = 0b111;
    pub const LOG_APPEND_TIME: u16 = 1 << 3;
    pub const TRANSACTIONAL: u16 = 1 << 4;
    pub const CONTROL: u16 = 1 << 5;
    pub const DELETE_HORIZON: u16 = 1 << 6;
}

/// A view of a batch's header. Nothing in it has been checked.
#[derive(Clone, Copy, Debug)]
pub struct Header<'a>(pub(super) &'a [u8; HEADER_LEN]);

impl Header<'_> {
    /// `None` if `bytes` is shorter than a header.
    #[inline]
    pub fn parse(bytes: &[u8]) -> Option<Header<'_>> {
        bytes.first_chunk().map(Header)
    }

    /// The header and the size of the batch at the front of `bytes`, or why there is none.
    #[inline]
    pub(super) fn of_whole_batch(bytes: &[u8]) -> Result<(Header<'_>, usize), Invalid> {
        Header::parse(bytes)
            .and_then(|header| Some((header, header.size().filter(|&size| size <= bytes.len())?)))
            .ok_or_else(|| why_no_batch(bytes))
    }

    #[inline]
    fn field<const N: usize>(self, at: usize) -> [u8; N] {
        std::array::from_fn(|index| self.0[at + index])
    }

    /// The size of the whole batch, or `None` if this cannot be the header of one.
    #[inline]
    pub fn size(self) -> Option<usize> {
        let length = usize::try_from(i32::from_be_bytes(self.field(at::LENGTH))).ok()?;
        let size = PREFIX_LEN + length;
        (size >= HEADER_LEN && self.0[at::MAGIC] == MAGIC).then_some(size)
    }

    pub fn base_offset(self) -> i64 {
        i64::from_be_bytes(self.field(at::BASE_OFFSET))
    }

    /// The offset after the batch's last one. It wraps, because the header may be damaged.
    pub fn next_offset(self) -> i64 {
        self.base_offset().wrapping_add(i64::from(self.last_offset_delta()) + 1)
    }

    pub fn last_offset_delta(self) -> i32 {
        i32::from_be_bytes(self.field(at::LAST_OFFSET_DELTA))
    }

    pub fn leader_epoch(self) -> i32 {
        i32::from_be_bytes(self.field(at::LEADER_EPOCH))
    }

    pub fn crc(self) -> u32 {
        u32::from_be_bytes(self.field(at::CRC))
    }

    pub fn base_timestamp(self) -> i64 {
        i64::from_be_bytes(self.field(at::BASE_TIMESTAMP))
    }

    pub fn max_timestamp(self) -> i64 {
        i64::from_be_bytes(self.field(at::MAX_TIMESTAMP))
    }

    /// Negative if the producer is not idempotent.
    pub fn producer_id(self) -> i64 {
        i64::from_be_bytes(self.field(at::PRODUCER_ID))
    }

    pub fn producer_epoch(self) -> i16 {
        i16::from_be_bytes(self.field(at::PRODUCER_EPOCH))
    }

    pub fn base_sequence(self) -> i32 {
        i32::from_be_bytes(self.field(at::BASE_SEQUENCE))
    }

    pub fn record_count(self) -> i32 {
        i32::from_be_bytes(self.field(at::RECORD_COUNT))
    }

    pub(super) fn attributes(self) -> u16 {
        u16::from_be_bytes(self.field(at::ATTRIBUTES))
    }

    /// `None` if the attributes name no known codec.
    pub fn codec(self) -> Option<Codec> {
        Codec::ALL.get(usize::from(self.attributes() & attribute::CODEC)).copied()
    }

    pub(super) fn known_codec(self) -> Result<Codec, Invalid> {
        self.codec().ok_or(Invalid::UnknownCodec(self.attributes() & attribute::CODEC))
    }

    /// Whether the max timestamp is the broker's, and stands for that of every record.
    pub fn has_log_append_time(self) -> bool {
        self.attributes() & attribute::LOG_APPEND_TIME != 0
    }

    pub fn is_transactional(self) -> bool {
        self.attributes() & attribute::TRANSACTIONAL != 0
    }

    /// When compaction may remove this marker.
    pub fn delete_horizon(self) -> Option<i64> {
        (self.attributes() & attribute::DELETE_HORIZON != 0).then(|| self.base_timestamp())
    }

    pub fn is_control(self) -> bool {
        self.attributes() & attribute::CONTROL != 0
    }
}

/// Every format has its length and its magic byte in the same places.
#[cold]
fn why_no_batch(bytes: &[u8]) -> Invalid {
    /// The length of an empty message of format 0.
    const LENGTH_MIN: i32 = 14;

    let truncated = Invalid::Truncated { len: bytes.len() };
    let Some(&[.., a, b, c, d]) = bytes.first_chunk::<PREFIX_LEN>() else {
        return truncated;
    };
    let length = i32::from_be_bytes([a, b, c, d]);
    match bytes.get(at::MAGIC) {
        _ if length < LENGTH_MIN => Invalid::Length(length),
        Some(&magic) if magic > MAGIC => Invalid::UnknownFormat(magic),
        Some(&magic) if magic < MAGIC => Invalid::OldFormat(magic),
        _ if PREFIX_LEN + length as usize > bytes.len() => truncated,
        _ => Invalid::Length(length),
    }
}

/// Overwrites the field that starts at `at`.
pub(super) fn set<const N: usize>(batch: &mut [u8], at: usize, value: [u8; N]) {
    batch[at..at + N].copy_from_slice(&value);
}

/// Sets the length and the CRC of `batch`, which is exactly one batch.
pub fn seal(batch: &mut [u8]) {
    let length = i32::try_from(batch.len() - PREFIX_LEN).expect("a batch is below 2 GiB");
    set(batch, at::LENGTH, length.to_be_bytes());
    let crc = crc32c(&batch[at::ATTRIBUTES..]);
    set(batch, at::CRC, crc.to_be_bytes());
}

#[inline]
pub fn crc32c(bytes: &[u8]) -> u32 {
    crc_fast::crc32_iscsi(bytes)
}

/// Whether `batch`, which is exactly one batch, has the CRC that its header states.
pub fn crc_matches(batch: &[u8]) -> bool {
    Header::parse(batch).is_some_and(|header| header.crc() == crc32c(&batch[at::ATTRIBUTES..]))
}

/// The whole batches at the front of `bytes`. It stops at a partial or malformed one.
pub fn batches(mut bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || bytes.split_off(..Header::parse(bytes)?.size()?))
}
