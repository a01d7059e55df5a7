//! Record batches with chosen producers, timestamps and faults.

use bytes::Bytes;
use kafka_protocol::messages::InitProducerIdRequest;
use weirlog::record::{Builder, Codec, crc32c};

use crate::peer::*;

pub const CODECS: [Codec; 5] = [Codec::None, Codec::Gzip, Codec::Snappy, Codec::Lz4, Codec::Zstd];

// Positions of a batch header's fields.
pub const BASE_OFFSET: usize = 0;
pub const LENGTH: usize = 8;
pub const LEADER_EPOCH: usize = 12;
pub const MAGIC: usize = 16;
pub const CRC: usize = 17;
pub const ATTRIBUTES: usize = 21;
pub const LAST_OFFSET_DELTA: usize = 23;
pub const MAX_TIMESTAMP: usize = 35;
pub const RECORD_COUNT: usize = 57;
pub const RECORDS: usize = 61;

/// Overwrites a field, and mends the checksum.
pub fn patched(batch: &[u8], position: usize, field: &[u8]) -> Bytes {
    let mut batch = batch.to_vec();
    batch[position..][..field.len()].copy_from_slice(field);
    let crc = crc32c(&batch[ATTRIBUTES..]);
    batch[CRC..ATTRIBUTES].copy_from_slice(&crc.to_be_bytes());
    batch.into()
}

/// The header of `batch` over another payload, which `codec` is said to have compressed.
pub fn with_payload(batch: &[u8], codec: Codec, payload: &[u8]) -> Bytes {
    let batch = [&batch[..RECORDS], payload].concat();
    let batch = patched(&batch, LENGTH, &((batch.len() - LEADER_EPOCH) as i32).to_be_bytes());
    let attributes = CODECS.iter().position(|&known| known == codec).unwrap() as i16;
    patched(&batch, ATTRIBUTES, &attributes.to_be_bytes())
}

pub fn compressed(codec: Codec, values: &[&str]) -> Bytes {
    batch_from(Builder::new(codec), values)
}

pub fn timed(codec: Codec, timestamps: &[i64]) -> Bytes {
    let mut builder = Builder::new(codec);
    for &timestamp in timestamps {
        builder.push(timestamp, None, Some(b"value"), &[]);
    }
    builder.finish()
}

#[derive(Clone, Copy)]
pub struct Producer {
    pub id: i64,
    pub epoch: i16,
}

impl Producer {
    pub fn request() -> InitProducerIdRequest {
        InitProducerIdRequest::default().with_transactional_id(None)
    }

    pub fn new(connection: &mut Connection) -> Producer {
        wait_for_some(|| {
            let response = connection.call(4, &Producer::request());
            let producer = Producer { id: response.producer_id.0, epoch: response.producer_epoch };
            (response.error_code == 0).then_some(producer)
        })
    }

    pub fn at_epoch(self, epoch: i16) -> Producer {
        Producer { epoch, ..self }
    }

    pub fn builder(self, sequence: i32) -> Builder {
        let mut builder = Builder::new(Codec::None);
        builder.producer(self.id, self.epoch, sequence);
        builder
    }

    pub fn batch(self, sequence: i32, records: usize) -> Bytes {
        batch_from(self.builder(sequence), &vec!["value"; records])
    }

    /// Sends a batch to partition 0, and returns its offset.
    #[track_caller]
    pub fn send(
        self,
        connection: &mut Connection,
        topic: &Topic,
        sequence: i32,
        records: usize,
    ) -> Result<i64, ResponseError> {
        let outcome = connection.try_produce(topic, 0, self.batch(sequence, records));
        assert!(outcome.error_code == 0 || outcome.base_offset == -1, "{outcome:?}");
        error(outcome.error_code).map_or(Ok(outcome.base_offset), Err)
    }
}
