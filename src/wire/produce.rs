//! Produce requests and responses.
//!
//! A request for one partition is decoded without allocating, and its records are never copied.

use bytes::{BufMut, Bytes, BytesMut};
use smallvec::SmallVec;
use uuid::Uuid;

use super::reader::Reader;
use super::writer::Writer;
use super::{Malformed, TopicKey};

/// The most topics, and the most partitions, in one request.
pub const PARTITIONS_MAX: usize = 100_000;

/// The first version in which a batch may be compressed with zstd.
pub const ZSTD_SINCE: i16 = 7;

const BATCHES_SINCE: i16 = 3;
const LOG_START_SINCE: i16 = 5;
const MESSAGES_SINCE: i16 = 8;
const FLEXIBLE_SINCE: i16 = 9;
const TOPIC_IDS_SINCE: i16 = 13;

/// An empty name, no partitions and no tags, all compact.
const TOPIC_BYTES_MIN: usize = 3;
/// An index, null records and no tags.
const PARTITION_BYTES_MIN: usize = 6;

/// Flat: each topic takes the next `partition_count` of `partitions`.
#[derive(Debug, PartialEq, Eq)]
pub struct Request {
    pub transactional_id: Option<Bytes>,
    pub acks: i16,
    pub topics: SmallVec<[Topic; 1]>,
    pub partitions: SmallVec<[Partition; 1]>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Topic {
    pub key: TopicKey,
    pub partition_count: usize,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Partition {
    pub index: i32,
    /// Empty where the request has null.
    pub records: Bytes,
}

/// Bytes after the body are ignored, as in Kafka.
pub fn decode(body: Bytes, version: i16) -> Result<Request, Malformed> {
    if version < BATCHES_SINCE {
        return Err(Malformed::new(format!(
            "Produce version {version} is no longer supported: use a client made for Kafka 0.11 or later"
        )));
    }
    let mut reader = Reader::new(&body, version >= FLEXIBLE_SINCE);
    let transactional_id = reader.string("the transactional id")?.map(|id| body.slice_ref(id));
    let acks = reader.i16("acks")?;
    let _timeout_ms = reader.i32("the timeout")?;
    let topic_count = reader.count(TOPIC_BYTES_MIN, "the list of topics")?;
    check_count(topic_count, "topics")?;

    let mut topics = SmallVec::with_capacity(topic_count);
    let mut partitions = SmallVec::new();
    for _ in 0..topic_count {
        let key = if version >= TOPIC_IDS_SINCE {
            TopicKey::Id(Uuid::from_bytes(reader.array("a topic id")?))
        } else {
            let name = reader
                .string("a topic name")?
                .ok_or_else(|| Malformed::new("a topic name is null"))?;
            TopicKey::Name(reader.share(name))
        };
        let partition_count = reader.count(PARTITION_BYTES_MIN, "a list of partitions")?;
        check_count(partitions.len() + partition_count, "partitions")?;
        partitions.reserve(partition_count);
        for _ in 0..partition_count {
            let index = reader.i32("a partition index")?;
            let records = reader.bytes("a partition's records")?.unwrap_or_default();
            partitions.push(Partition { index, records: reader.share(records) });
            reader.skip_tags()?;
        }
        reader.skip_tags()?;
        topics.push(Topic { key, partition_count });
    }
    reader.skip_tags()?;
    Ok(Request { transactional_id, acks, topics, partitions })
}

fn check_count(count: usize, what: &str) -> Result<(), Malformed> {
    if count > PARTITIONS_MAX {
        return Err(Malformed::new(format!(
            "a Produce request names more than {PARTITIONS_MAX} {what}"
        )));
    }
    Ok(())
}

/// What became of one partition's batch. Offsets and times are -1 where there are none.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Outcome {
    pub index: i32,
    pub error: i16,
    pub base_offset: i64,
    pub log_append_time: i64,
    pub log_start_offset: i64,
    pub message: Option<String>,
    /// The positions in the batch of the records at fault. Only the first repeats `message`.
    pub bad_records: Box<[i32]>,
}

/// Appends a whole frame. `outcomes` has one item for each partition of `topics`, in order.
pub fn encode(
    out: &mut BytesMut,
    correlation_id: i32,
    version: i16,
    throttle_ms: i32,
    topics: &[Topic],
    mut outcomes: impl Iterator<Item = Outcome>,
) {
    let mut writer = Writer::start(out, correlation_id, version >= FLEXIBLE_SINCE);
    writer.length(Some(topics.len()));
    for topic in topics {
        writer.topic(&topic.key);
        writer.length(Some(topic.partition_count));
        for _ in 0..topic.partition_count {
            let outcome = outcomes.next().expect("every partition has an outcome");
            put_outcome(&mut writer, version, &outcome);
        }
        writer.no_tags();
    }
    writer.out.put_i32(throttle_ms);
    writer.no_tags();
    writer.finish(0);
}

fn put_outcome(writer: &mut Writer<'_>, version: i16, outcome: &Outcome) {
    writer.out.put_i32(outcome.index);
    writer.out.put_i16(outcome.error);
    writer.out.put_i64(outcome.base_offset);
    writer.out.put_i64(outcome.log_append_time);
    if version >= LOG_START_SINCE {
        writer.out.put_i64(outcome.log_start_offset);
    }
    if version >= MESSAGES_SINCE {
        writer.length(Some(outcome.bad_records.len()));
        let mut message = outcome.message.as_deref();
        for &index in &outcome.bad_records {
            writer.out.put_i32(index);
            writer.text(message.take());
            writer.no_tags();
        }
        writer.text(outcome.message.as_deref());
    }
    writer.no_tags();
}
