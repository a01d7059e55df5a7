//! Why a batch is refused.

use super::Codec;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Invalid {
    #[error("there is no whole record batch in the {len} bytes that were sent")]
    Truncated { len: usize },
    #[error("the batch states a length of {0} bytes, which is less than its header")]
    Length(i32),
    #[error("message format {0} is no longer supported: use a client made for Kafka 0.11 or later")]
    OldFormat(u8),
    #[error("the batch has the unknown magic byte {0}")]
    UnknownFormat(u8),
    #[error("{0} bytes follow the batch, but a partition takes exactly one batch in a request")]
    BytesAfterBatch(usize),
    #[error("the batch names the unknown compression codec {0}")]
    UnknownCodec(u16),
    #[error("zstd needs Produce version 7 or later")]
    ZstdNotAllowed,
    #[error("the batch has base offset {0}, but a producer must send 0")]
    BaseOffset(i64),
    #[error("the batch is {size} bytes, over the limit of {limit} (max.message.bytes)")]
    TooLarge { size: usize, limit: usize },
    #[error("with the topic's compression.type the batch passes {limit} bytes (max.message.bytes)")]
    TooLargeRecompressed { limit: usize },
    #[error("the batch does not match its CRC")]
    Crc,
    #[error("the batch states {count} records and a last offset delta of {last_offset_delta}")]
    Count { count: i32, last_offset_delta: i32 },
    #[error("a producer may not write a control batch")]
    Control,
    #[error("the batch has a producer id but the negative sequence number {0}")]
    Sequence(i32),
    #[error("the batch is marked LogAppendTime, which only the broker may set")]
    LogAppendTime,
    #[error("the batch is not valid {codec}: {cause}")]
    Compression { codec: Codec, cause: &'static str },
    #[error("the batch expands to more than {limit} bytes")]
    ExpandsPastLimit { limit: usize },
    #[error(
        "the batch expands past {limit} bytes with a zstd window larger than that: lower the level"
    )]
    ZstdWindow { limit: usize },
    #[error("record {index} is missing, or its fields do not add up to its length")]
    MalformedRecord { index: i32 },
    #[error("bytes follow the last of the batch's {count} records")]
    BytesAfterRecords { count: i32 },
    #[error("record {index} has offset delta {delta}, but deltas must count up from 0")]
    OffsetDelta { index: i32, delta: i32 },
    #[error("record {index} has no key, which a compacted topic requires")]
    MissingKey { index: i32 },
    #[error("record {index} has timestamp {timestamp}, outside the allowed {min} to {max}")]
    Timestamp { index: i32, timestamp: i64, min: i64, max: i64 },
    /// More than one record lacks its key or has a bad timestamp. The cause comes last, because an
    /// uplink looks for the allowed times there.
    #[error("several records break the topic's rules; {cause}")]
    Several { cause: Box<Invalid>, indexes: Box<[i32]> },
}

impl Invalid {
    /// The positions in their batch of the records that break a rule of the topic.
    pub fn record_indexes(&self) -> &[i32] {
        match self {
            Invalid::MissingKey { index } | Invalid::Timestamp { index, .. } => {
                std::slice::from_ref(index)
            }
            Invalid::Several { indexes, .. } => indexes,
            Invalid::LogAppendTime => &[0],
            _ => &[],
        }
    }
}
