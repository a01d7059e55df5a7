//! The logs that a node has, and which state log and shard an id belongs to.

use crate::catalog::{Snapshot, Topic};
use crate::log::LogId;
use crate::record::crc32c;

/// Of groups, and of transactions. Part of the format: an id's log must not depend on the number of shards.
pub const STATE_LOGS: i32 = 32;

pub fn log_of(id: &str) -> i32 {
    (crc32c(id.as_bytes()) % STATE_LOGS as u32) as i32
}

pub fn shard_of(log: i32, shards: usize) -> u16 {
    (log as usize % shards) as u16
}

pub fn state_logs() -> impl Iterator<Item = LogId> {
    let numbered =
        (0..STATE_LOGS).flat_map(|number| [LogId::groups(number), LogId::transactions(number)]);
    [LogId::CATALOG, LogId::SESSIONS].into_iter().chain(numbered)
}

pub fn logs_of(topic: &Topic) -> impl Iterator<Item = LogId> + use<> {
    let id = topic.id;
    (0..topic.partition_count()).map(move |partition| LogId { topic: id, partition })
}

pub fn partition_logs(topics: &Snapshot) -> impl Iterator<Item = LogId> {
    topics.topics().flat_map(|topic| logs_of(topic))
}

/// Every log, with its topic unless it is a state log, and its shard.
pub fn all_logs(
    topics: &Snapshot,
    shards: usize,
) -> impl Iterator<Item = (LogId, Option<&Topic>, u16)> {
    let own = state_logs().map(move |log| (log, None, shard_of(log.partition, shards)));
    own.chain(topics.topics().flat_map(|topic| {
        logs_of(topic)
            .zip(&topic.partitions)
            .map(move |(log, placed)| (log, Some(&**topic), placed.shard))
    }))
}
