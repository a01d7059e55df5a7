//! A disk's checkpoint: what its segments cannot tell, and how much of each journal is still needed.

use std::collections::BTreeMap;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::clock::Timeline;
use super::envelope::{self, Unreadable};
use super::journal::Floor;
use super::segment::Segment;
use super::twins::{Loaded, Twins};
use super::{Cleaning, LogId, Sequencer, StartError, layout, upgrade};
use crate::disk::FileSystem;

const KIND: &envelope::Kind = b"weirckpt";

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Checkpoint {
    /// Rises with every write.
    pub sequence: u64,
    pub node_id: Uuid,
    pub disk_id: Uuid,
    /// Rises with every start. Journal files of earlier generations are free.
    pub generation: u64,
    /// The process stopped in good order, so nothing needs replaying or checking.
    pub clean: bool,
    /// The leader epoch of a log that is not listed.
    pub first_epoch: i32,
    /// By shard. A journal that is not listed is needed whole.
    pub floors: BTreeMap<u16, Floor>,
    /// Each an encoded [`LogState`], so that a shard encodes only what has changed.
    #[serde(deserialize_with = "envelope::ord_map")]
    pub logs: imbl::OrdMap<LogId, Bytes>,
    /// `None` until a start has given the disk one.
    pub timeline: Option<Timeline>,
}

#[derive(Deserialize)]
pub struct LogState {
    pub sequencer: Sequencer,
    pub segments: Vec<Segment>,
    pub cleaning: Cleaning,
    pub standing: Standing,
}

/// What is true of one copy of a log, and not of the others.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Standing {
    /// It may lack segments, so recovery leaves it as it is.
    pub joining: bool,
    /// How far the present scrub has come.
    pub scrub_offset: i64,
    /// When the last one ended.
    pub scrubbed_ms: i64,
}

impl LogState {
    pub fn new(leader_epoch: i32) -> LogState {
        LogState {
            sequencer: Sequencer::new(leader_epoch),
            segments: Vec::new(),
            cleaning: Cleaning::default(),
            standing: Standing::default(),
        }
    }

    pub fn encoded(&self) -> Bytes {
        LogState::encode(&self.sequencer, &self.segments, &self.cleaning, self.standing)
    }

    pub fn size_bytes(&self) -> u64 {
        self.segments.iter().map(|segment| segment.end.position).sum()
    }

    pub(super) fn encode(
        sequencer: &Sequencer,
        segments: &[Segment],
        cleaning: &Cleaning,
        standing: Standing,
    ) -> Bytes {
        let encoded = postcard::to_stdvec(&(sequencer, segments, cleaning, standing));
        encoded.expect("stored types have a known length").into_boxed_slice().into()
    }

    pub fn decode(encoded: &[u8]) -> Option<LogState> {
        postcard::from_bytes(encoded).ok()
    }
}

/// One shard's news for the checkpoint.
#[derive(Default)]
pub struct Update {
    pub floor: Option<(u16, Floor)>,
    pub logs: Vec<(LogId, Bytes)>,
    pub removed: Vec<LogId>,
}

impl Checkpoint {
    pub(super) fn decode(stored: &[u8]) -> Result<Checkpoint, Unreadable> {
        envelope::open_with(KIND, stored, |version, body| match version {
            1 => upgrade::checkpoint(body),
            _ => postcard::from_bytes(body).ok(),
        })
    }

    pub fn sealed(&self) -> Bytes {
        envelope::seal(KIND, self).into()
    }

    pub fn apply(&mut self, update: Update) {
        self.floors.extend(update.floor);
        self.logs.extend(update.logs);
        for log in &update.removed {
            self.logs.remove(log);
        }
    }
}

/// It blocks.
pub fn load(fs: &dyn FileSystem) -> Result<Loaded<Checkpoint>, StartError> {
    Twins::load(fs, layout::CHECKPOINTS, Checkpoint::decode, |checkpoint| checkpoint.sequence)
}

/// What a directory says of itself before it is recovered.
pub struct Identity {
    /// Of its node and its disk, if it has a checkpoint.
    pub ids: Option<(Uuid, Uuid)>,
    /// It may hold records.
    pub has_logs: bool,
    pub first_epoch: i32,
}

/// It blocks.
pub fn identify(fs: &dyn FileSystem) -> Result<Identity, StartError> {
    super::restore::check_restored(fs)?;
    let checkpoint = load(fs)?.newest;
    let has_logs = checkpoint.as_ref().is_some_and(|checkpoint| !checkpoint.logs.is_empty())
        || fs
            .list_if_found(layout::journals())?
            .iter()
            .any(|name| layout::parse_journal(name).is_some())
        || fs
            .list_if_found(layout::logs())?
            .iter()
            .any(|name| layout::parse_log_dir(name).is_some());
    Ok(Identity {
        ids: checkpoint.as_ref().map(|checkpoint| (checkpoint.node_id, checkpoint.disk_id)),
        has_logs,
        first_epoch: checkpoint.map_or(0, |checkpoint| checkpoint.first_epoch),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_false_count_of_logs_reserves_nothing() {
        let with_count = |count: u64| {
            let body = (0u64, Uuid::nil(), Uuid::nil(), 0u64, true, 0, 0u8, count, false);
            Checkpoint::decode(&envelope::seal(KIND, &body)).err()
        };
        assert_eq!([0, 1 << 50].map(with_count), [None, Some(Unreadable::Invalid)]);
    }
}
