//! Decides whether a producer's batch may enter a log.

use std::ops::{ControlFlow, RangeInclusive};

use bytes::Bytes;
use crc_fast::{CrcAlgorithm, Digest};

use super::header::{PREFIX_LEN, at, attribute, set};
use super::walk::{Body, Fields, Spanning, Step, Visitor, walk};
use super::{
    Codec, HEADER_LEN, Header, Invalid, Levels, NO_TIMESTAMP, PLAIN_BYTES_MAX, Verdict,
    crc_matches, plain,
};

/// A refusal names at most one record for this many bytes of the batch, which bounds its reply.
const BYTES_PER_OFFENDER: usize = 4;

/// What the topic and the request allow.
#[derive(Clone, Debug)]
pub struct Rules {
    /// The largest batch, as sent.
    pub batch_bytes_max: usize,
    /// The most that compressed records may expand to. It does not bind an uncompressed batch.
    pub plain_bytes_max: usize,
    pub keys_required: bool,
    pub zstd_allowed: bool,
    /// The broker's time, if it replaces the producer's. `timestamps` is then ignored.
    pub log_append_time: Option<i64>,
    /// The timestamps that a record may have, besides [`NO_TIMESTAMP`].
    pub timestamps: RangeInclusive<i64>,
}

impl Rules {
    /// Accepts any well-formed batch that `for_each_record` can read.
    pub fn unlimited() -> Rules {
        Rules {
            batch_bytes_max: usize::MAX,
            plain_bytes_max: PLAIN_BYTES_MAX,
            keys_required: false,
            zstd_allowed: true,
            log_append_time: None,
            timestamps: i64::MIN..=i64::MAX,
        }
    }
}

/// A valid batch. It owns its header, which the broker changes, and shares the rest with the request.
#[derive(Clone, Debug)]
pub struct Checked {
    header: [u8; HEADER_LEN],
    payload: Bytes,
    plain_bytes: usize,
    verdict: Option<Verdict>,
    recompressed: bool,
}

impl Checked {
    pub(super) fn of_marker(batch: Bytes, verdict: Verdict) -> Checked {
        let (header, payload) =
            (*batch.first_chunk().expect("it is whole"), batch.slice(HEADER_LEN..));
        Checked {
            header,
            plain_bytes: payload.len(),
            payload,
            verdict: Some(verdict),
            recompressed: false,
        }
    }

    /// `None` unless it is a marker, which only the broker makes.
    pub fn verdict(&self) -> Option<Verdict> {
        self.verdict
    }

    pub fn header(&self) -> Header<'_> {
        Header(&self.header)
    }

    /// Gives the batch its place in a log. The CRC covers neither field.
    pub fn stamp(&mut self, base_offset: i64, leader_epoch: i32) {
        set(&mut self.header, at::BASE_OFFSET, base_offset.to_be_bytes());
        set(&mut self.header, at::LEADER_EPOCH, leader_epoch.to_be_bytes());
    }

    /// The header and the rest, which back to back are the batch.
    pub fn parts(&self) -> [&[u8]; 2] {
        [&self.header, &self.payload]
    }

    pub fn size(&self) -> usize {
        HEADER_LEN + self.payload.len()
    }

    /// The size of the records before compression, without the batch's header.
    pub fn plain_bytes(&self) -> usize {
        self.plain_bytes
    }

    pub fn is_recompressed(&self) -> bool {
        self.recompressed
    }

    /// The same records, byte for byte, in another codec. `size_max` is for the whole batch.
    pub fn recompress(
        mut self,
        codec: Codec,
        levels: Levels,
        size_max: usize,
    ) -> Result<Checked, Invalid> {
        let (header, room) = (self.header(), size_max.saturating_sub(HEADER_LEN));
        let codecs = [header.known_codec()?, codec];
        let attributes = header.attributes() & !attribute::CODEC | codec as u16;
        let payload = plain::transcode(codecs, levels, &self.payload, self.plain_bytes, room)?;
        self.payload = payload.ok_or(Invalid::TooLargeRecompressed { limit: size_max })?.into();
        self.recompressed = true;
        let length = (self.size() - PREFIX_LEN) as i32;
        set(&mut self.header, at::LENGTH, length.to_be_bytes());
        self.seal(attributes);
        Ok(self)
    }

    fn set_time(&mut self, max_timestamp: i64, attributes: u16) {
        let header = self.header();
        if (header.max_timestamp(), header.attributes()) == (max_timestamp, attributes) {
            return;
        }
        set(&mut self.header, at::MAX_TIMESTAMP, max_timestamp.to_be_bytes());
        self.seal(attributes);
    }

    fn seal(&mut self, attributes: u16) {
        set(&mut self.header, at::ATTRIBUTES, attributes.to_be_bytes());
        let mut crc = Digest::new(CrcAlgorithm::Crc32Iscsi);
        crc.update(&self.header[at::ATTRIBUTES..]);
        crc.update(&self.payload);
        set(&mut self.header, at::CRC, (crc.finalize() as u32).to_be_bytes());
    }
}

/// Checks the records field of one partition of a Produce request.
pub fn validate(batch: &Bytes, rules: &Rules) -> Result<Checked, Invalid> {
    let header = check_header(batch, rules)?;
    let mut checker = Checker {
        base_timestamp: header.base_timestamp(),
        // Some producers leave the header's at -1, so it is never trusted.
        max_timestamp: NO_TIMESTAMP,
        keys_required: rules.keys_required,
        allowed: match rules.log_append_time {
            Some(_) => (i64::MIN, i64::MAX),
            None => (*rules.timestamps.start(), *rules.timestamps.end()),
        },
        offenders: Offenders { limit: batch.len() / BYTES_PER_OFFENDER, ..Default::default() },
    };
    let plain_bytes = walk(header, &batch[HEADER_LEN..], rules.plain_bytes_max, &mut checker)?;
    checker.offenders.verdict()?;

    let mut checked = Checked {
        header: *header.0,
        payload: batch.slice(HEADER_LEN..),
        plain_bytes,
        verdict: None,
        recompressed: false,
    };
    match rules.log_append_time {
        Some(now) => checked.set_time(now, header.attributes() | attribute::LOG_APPEND_TIME),
        None => checked
            .set_time(checker.max_timestamp, header.attributes() & !attribute::LOG_APPEND_TIME),
    }
    Ok(checked)
}

/// The order is Kafka's, so that a batch with two faults gets the same error code.
fn check_header<'a>(batch: &'a [u8], rules: &Rules) -> Result<Header<'a>, Invalid> {
    let (header, size) = Header::of_whole_batch(batch)?;
    if header.codec() == Some(Codec::Zstd) && !rules.zstd_allowed {
        return Err(Invalid::ZstdNotAllowed);
    }
    if size < batch.len() {
        return Err(Invalid::BytesAfterBatch(batch.len() - size));
    }
    if header.base_offset() != 0 {
        return Err(Invalid::BaseOffset(header.base_offset()));
    }
    if size > rules.batch_bytes_max {
        return Err(Invalid::TooLarge { size, limit: rules.batch_bytes_max });
    }
    if !crc_matches(batch) {
        return Err(Invalid::Crc);
    }
    let (count, last_offset_delta) = (header.record_count(), header.last_offset_delta());
    if count <= 0 || last_offset_delta != count - 1 {
        return Err(Invalid::Count { count, last_offset_delta });
    }
    if header.is_control() {
        return Err(Invalid::Control);
    }
    if header.producer_id() >= 0 && header.base_sequence() < 0 {
        return Err(Invalid::Sequence(header.base_sequence()));
    }
    // Where the topic keeps the producer's times, Kafka clears the mark and takes the batch.
    if header.has_log_append_time() && rules.log_append_time.is_some() {
        return Err(Invalid::LogAppendTime);
    }
    Ok(header)
}

struct Checker {
    base_timestamp: i64,
    max_timestamp: i64,
    keys_required: bool,
    allowed: (i64, i64),
    offenders: Offenders,
}

/// The records that break a rule of the topic. A producer takes those not named for innocent.
#[derive(Default)]
struct Offenders {
    cause: Option<Invalid>,
    indexes: Vec<i32>,
    limit: usize,
}

impl Offenders {
    #[cold]
    fn add(&mut self, index: i32, fault: Invalid) {
        // As in Kafka, any bad timestamp decides the batch's error code.
        if let (None, _) | (Some(Invalid::MissingKey { .. }), Invalid::Timestamp { .. }) =
            (&self.cause, &fault)
        {
            self.cause = Some(fault);
        }
        if self.indexes.len() < self.limit {
            self.indexes.push(index);
        }
    }

    fn verdict(self) -> Result<(), Invalid> {
        match self.cause {
            None => Ok(()),
            Some(cause) if self.indexes.len() == 1 => Err(cause),
            Some(cause) => {
                Err(Invalid::Several { cause: cause.into(), indexes: self.indexes.into() })
            }
        }
    }
}

impl Checker {
    #[inline(always)]
    fn check(&mut self, index: i32, mut body: impl Body) -> Step {
        let Some(fields) = Fields::read(&mut body) else {
            return Err(Invalid::MalformedRecord { index });
        };
        if fields.skip_headers(body).is_none() {
            return Err(Invalid::MalformedRecord { index });
        }
        if fields.offset_delta != index {
            return Err(Invalid::OffsetDelta { index, delta: fields.offset_delta });
        }
        let timestamp = self.base_timestamp.wrapping_add(fields.timestamp_delta);
        let (min, max) = self.allowed;
        if self.keys_required && fields.key.is_none() {
            self.offenders.add(index, Invalid::MissingKey { index });
        } else if (timestamp < min || timestamp > max) && timestamp != NO_TIMESTAMP {
            self.offenders.add(index, Invalid::Timestamp { index, timestamp, min, max });
        }
        self.max_timestamp = self.max_timestamp.max(timestamp);
        Ok(ControlFlow::Continue(()))
    }
}

impl Visitor for Checker {
    #[inline(always)]
    fn whole(&mut self, index: i32, body: &[u8]) -> Step {
        self.check(index, body)
    }

    #[inline(never)]
    fn spanning(&mut self, index: i32, body: Spanning<'_, '_>) -> Step {
        self.check(index, body)
    }
}
