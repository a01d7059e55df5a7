//! Where each file lies in a data directory. No name holds text that a user chose.

use std::path::{Path, PathBuf};

use uuid::Uuid;

use super::LogId;

pub const CHECKPOINTS: [&str; 2] = ["checkpoint.a", "checkpoint.b"];

pub fn root() -> &'static Path {
    Path::new("")
}

pub fn logs() -> &'static Path {
    Path::new("logs")
}

pub fn journals() -> &'static Path {
    Path::new("journal")
}

pub fn reserve() -> &'static Path {
    Path::new("reserve")
}

pub fn set_aside() -> &'static Path {
    Path::new("set-aside")
}

pub fn log_dir(log: LogId) -> PathBuf {
    logs().join(log.to_string())
}

pub fn parse_log_dir(name: &str) -> Option<LogId> {
    let (topic, partition) = name.split_once('-')?;
    let log = LogId { topic: Uuid::try_parse(topic).ok()?, partition: partition.parse().ok()? };
    (log.to_string() == name).then_some(log)
}

pub fn segment(log: LogId, base_offset: i64) -> PathBuf {
    log_dir(log).join(format!("{base_offset:020}.log"))
}

pub fn parse_segment(name: &str) -> Option<i64> {
    name.strip_suffix(".log").filter(|digits| digits.len() == 20)?.parse().ok()
}

/// Not `.index`, which Kafka's tools would take for their own format.
pub fn index(log: LogId, base_offset: i64) -> PathBuf {
    segment(log, base_offset).with_extension("idx")
}

pub fn journal(shard: u16, slot: u32) -> PathBuf {
    journals().join(format!("{shard}-{slot}.journal"))
}

pub fn parse_journal(name: &str) -> Option<(u16, u32)> {
    let (shard, slot) = name.strip_suffix(".journal")?.split_once('-')?;
    Some((shard.parse().ok()?, slot.parse().ok()?))
}
