//! Writes a batch.

use bytes::Bytes;

use super::header::{MAGIC, at, attribute, seal, set};
use super::{Codec, HEADER_LEN, Levels, NO_TIMESTAMP, plain, varint};

/// Gathers records into one batch with base offset 0. The caller keeps it below 2 GiB.
#[derive(Clone, Debug)]
pub struct Builder {
    codec: Codec,
    /// Room for the header, then the plain records.
    buffer: Vec<u8>,
    count: i32,
    base_timestamp: i64,
    max_timestamp: i64,
    producer: (i64, i16, i32),
    flags: u16,
}

impl Builder {
    pub fn new(codec: Codec) -> Builder {
        Builder {
            codec,
            buffer: vec![0; HEADER_LEN],
            count: 0,
            base_timestamp: NO_TIMESTAMP,
            max_timestamp: NO_TIMESTAMP,
            producer: (-1, -1, -1),
            flags: 0,
        }
    }

    /// Makes the batch idempotent.
    pub fn producer(&mut self, id: i64, epoch: i16, base_sequence: i32) {
        self.producer = (id, epoch, base_sequence);
    }

    /// Makes it part of its producer's transaction.
    pub fn transactional(&mut self) {
        self.flags |= attribute::TRANSACTIONAL;
    }

    pub(super) fn control(&mut self) {
        self.flags |= attribute::CONTROL;
    }

    pub fn push(
        &mut self,
        timestamp: i64,
        key: Option<&[u8]>,
        value: Option<&[u8]>,
        headers: &[(&[u8], Option<&[u8]>)],
    ) {
        if self.is_empty() {
            self.base_timestamp = timestamp;
        }
        self.max_timestamp = self.max_timestamp.max(timestamp);
        let timestamp_delta = timestamp.wrapping_sub(self.base_timestamp);
        let len = body_len([timestamp_delta, self.count.into()], key, value, headers);

        let out = &mut self.buffer;
        out.reserve(varint::signed_len(len as i64) + len);
        varint::put_signed(out, len as i64);
        out.push(0); // A record's attributes are unused.
        varint::put_signed(out, timestamp_delta);
        varint::put_signed(out, self.count.into());
        put_field(out, key);
        put_field(out, value);
        varint::put_signed(out, headers.len() as i64);
        header_fields(headers).for_each(|field| put_field(out, field));
        self.count += 1;
    }

    /// What a record takes at the front of a batch, before compression.
    pub fn first_record_bytes(
        key: Option<&[u8]>,
        value: Option<&[u8]>,
        headers: &[(&[u8], Option<&[u8]>)],
    ) -> usize {
        let len = body_len([0, 0], key, value, headers);
        varint::signed_len(len as i64) + len
    }

    /// The memory that it holds.
    pub fn capacity(&self) -> usize {
        self.buffer.capacity()
    }

    /// The number of records.
    pub fn len(&self) -> usize {
        self.count as usize
    }

    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// The size of the records before compression, without the batch's header.
    pub fn plain_bytes(&self) -> usize {
        self.buffer.len() - HEADER_LEN
    }

    pub fn finish(self) -> Bytes {
        let mut batch = self.buffer;
        if self.codec != Codec::None {
            let plain = std::mem::replace(&mut batch, vec![0; HEADER_LEN]);
            plain::compress(self.codec, Levels::default(), &plain[HEADER_LEN..], &mut batch);
        }
        let (producer_id, producer_epoch, base_sequence) = self.producer;

        set(&mut batch, at::LEADER_EPOCH, (-1_i32).to_be_bytes());
        set(&mut batch, at::MAGIC, [MAGIC]);
        set(&mut batch, at::ATTRIBUTES, (self.codec as u16 | self.flags).to_be_bytes());
        set(&mut batch, at::LAST_OFFSET_DELTA, (self.count - 1).to_be_bytes());
        set(&mut batch, at::BASE_TIMESTAMP, self.base_timestamp.to_be_bytes());
        set(&mut batch, at::MAX_TIMESTAMP, self.max_timestamp.to_be_bytes());
        set(&mut batch, at::PRODUCER_ID, producer_id.to_be_bytes());
        set(&mut batch, at::PRODUCER_EPOCH, producer_epoch.to_be_bytes());
        set(&mut batch, at::BASE_SEQUENCE, base_sequence.to_be_bytes());
        set(&mut batch, at::RECORD_COUNT, self.count.to_be_bytes());
        seal(&mut batch);
        batch.into()
    }
}

fn header_fields<'a>(
    headers: &[(&'a [u8], Option<&'a [u8]>)],
) -> impl Iterator<Item = Option<&'a [u8]>> {
    headers.iter().flat_map(|&(name, value)| [Some(name), value])
}

/// Of a record without its length. `deltas` are those of its time and its offset.
fn body_len(
    deltas: [i64; 2],
    key: Option<&[u8]>,
    value: Option<&[u8]>,
    headers: &[(&[u8], Option<&[u8]>)],
) -> usize {
    let numbers = deltas.into_iter().chain([headers.len() as i64]);
    1 + numbers.map(varint::signed_len).sum::<usize>()
        + header_fields(headers).chain([key, value]).map(field_len).sum::<usize>()
}

fn field_len(field: Option<&[u8]>) -> usize {
    field.map_or(1, |bytes| varint::signed_len(bytes.len() as i64) + bytes.len())
}

fn put_field(out: &mut Vec<u8>, field: Option<&[u8]>) {
    varint::put_signed(out, field.map_or(-1, |bytes| bytes.len() as i64));
    out.extend_from_slice(field.unwrap_or_default());
}
