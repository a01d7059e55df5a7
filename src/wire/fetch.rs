//! Fetch responses, written around their records so that those can go straight from a file.

use bytes::{BufMut, BytesMut};

use super::TopicKey;
use super::writer::Writer;

/// The first version that gives topics by id and not by name.
pub const TOPIC_IDS_SINCE: i16 = 13;

const LOG_START_SINCE: i16 = 5;
const SESSIONS_SINCE: i16 = 7;
const READ_REPLICA_SINCE: i16 = 11;
const FLEXIBLE_SINCE: i16 = 12;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Partition {
    /// Of the kind that the request's version uses.
    pub topic: TopicKey,
    pub index: i32,
    pub error: i16,
    pub high_watermark: i64,
    pub last_stable_offset: i64,
    pub log_start_offset: i64,
    /// Each a producer id and its first offset.
    pub aborted: Vec<(i64, i64)>,
    pub records_len: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct Response<'a> {
    pub error: i16,
    pub throttle_ms: i32,
    pub session_id: i32,
    pub read_committed: bool,
    /// Neighbours with one topic are grouped.
    pub partitions: &'a [Partition],
}

/// Appends the frame without the record bytes, which the prefix counts. The whole must be below
/// 2 GiB. Returns, for each partition, the position in `out` where its records belong.
pub fn encode(
    out: &mut BytesMut,
    correlation_id: i32,
    version: i16,
    response: &Response,
) -> Vec<usize> {
    let mut writer = Writer::start(out, correlation_id, version >= FLEXIBLE_SINCE);
    writer.out.put_i32(response.throttle_ms);
    if version >= SESSIONS_SINCE {
        writer.out.put_i16(response.error);
        writer.out.put_i32(response.session_id);
    }
    let topics = || response.partitions.chunk_by(|left, right| left.topic == right.topic);
    let mut positions = Vec::with_capacity(response.partitions.len());
    writer.length(Some(topics().count()));
    for partitions in topics() {
        writer.topic(&partitions[0].topic);
        writer.length(Some(partitions.len()));
        for partition in partitions {
            put_up_to_records(&mut writer, version, response.read_committed, partition);
            positions.push(writer.out.len());
            writer.no_tags();
        }
        writer.no_tags();
    }
    writer.no_tags();
    writer.finish(response.partitions.iter().map(|partition| partition.records_len).sum());
    positions
}

fn put_up_to_records(
    writer: &mut Writer<'_>,
    version: i16,
    read_committed: bool,
    partition: &Partition,
) {
    writer.out.put_i32(partition.index);
    writer.out.put_i16(partition.error);
    writer.out.put_i64(partition.high_watermark);
    writer.out.put_i64(partition.last_stable_offset);
    if version >= LOG_START_SINCE {
        writer.out.put_i64(partition.log_start_offset);
    }
    // The aborted transactions: null unless they were asked for, as some clients depend on.
    writer.length(read_committed.then_some(partition.aborted.len()));
    for &(producer_id, first_offset) in partition.aborted.iter().filter(|_| read_committed) {
        writer.out.put_i64(producer_id);
        writer.out.put_i64(first_offset);
        writer.no_tags();
    }
    if version >= READ_REPLICA_SINCE {
        writer.out.put_i32(-1); // No preferred replica.
    }
    // Never null, which librdkafka cannot parse.
    writer.length(Some(partition.records_len));
}
