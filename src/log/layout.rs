//! Where each file lies in a data directory. No name holds text that a user chose.

use std::path::{Path, PathBuf};

use uuid::Uuid;

use super::{LogId, SegmentId};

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

pub fn mended() -> &'static Path {
    Path::new("mended")
}

pub fn log_dir(log: LogId) -> PathBuf {
    logs().join(log.to_string())
}

pub fn parse_log_dir(name: &str) -> Option<LogId> {
    let (topic, partition) = name.split_once('-')?;
    let log = LogId { topic: Uuid::try_parse(topic).ok()?, partition: partition.parse().ok()? };
    (log.to_string() == name).then_some(log)
}

/// Kafka's tools read the base offset up to the first dot.
pub fn stem(SegmentId { base_offset, revision }: SegmentId) -> String {
    if revision == 0 {
        format!("{base_offset:020}")
    } else {
        format!("{base_offset:020}.{revision}")
    }
}

pub fn segment(log: LogId, id: SegmentId) -> PathBuf {
    log_dir(log).join(stem(id) + ".log")
}

/// Not `.index`, which Kafka's tools would take for their own format.
pub fn index(log: LogId, id: SegmentId) -> PathBuf {
    log_dir(log).join(stem(id) + ".idx")
}

/// A segment that is being written anew.
pub fn draft(log: LogId, id: SegmentId) -> PathBuf {
    log_dir(log).join(stem(id) + ".log.draft")
}

pub fn keys_draft(log: LogId) -> PathBuf {
    log_dir(log).join("keys.draft")
}

pub fn is_draft(name: &str) -> bool {
    name.ends_with(".draft")
}

pub fn parse_segment(name: &str) -> Option<SegmentId> {
    parse_stem(name.strip_suffix(".log")?)
}

/// The segment that a segment file or an index belongs to.
pub fn parse_log_file(name: &str) -> Option<SegmentId> {
    parse_segment(name).or_else(|| parse_stem(name.strip_suffix(".idx")?))
}

fn parse_stem(text: &str) -> Option<SegmentId> {
    let (base_offset, revision) = text.split_once('.').unwrap_or((text, "0"));
    let id = SegmentId { base_offset: base_offset.parse().ok()?, revision: revision.parse().ok()? };
    (stem(id) == text).then_some(id)
}

pub fn journal(shard: u16, slot: u32) -> PathBuf {
    journals().join(format!("{shard}-{slot}.journal"))
}

pub fn parse_journal(name: &str) -> Option<(u16, u32)> {
    let (shard, slot) = name.strip_suffix(".journal")?.split_once('-')?;
    Some((shard.parse().ok()?, slot.parse().ok()?))
}
