//! How far each uplink has come in each partition, and what has befallen it.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

/// A position: all committed records before `offset` have gone.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mark {
    /// The log's leader epoch when they were read.
    pub epoch: i32,
    pub offset: i64,
    /// The CRC of the batch with the offset before, which tells one box's log from another's. It
    /// is 0 where that batch could not be read.
    pub check: u32,
    /// The upstream partition that they went to.
    pub target: i32,
    /// Upstream was told of this position.
    pub is_upstream: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Notes {
    /// Added to its id upstream since another box was found to use that, and when that was.
    pub alias: Option<(u32, i64)>,
    /// Records that will never go, and when the last of them was lost.
    pub lost_records: u64,
    pub lost_ms: i64,
    /// Partitions that went while their disk could not tell how many records had not.
    #[serde(default)]
    pub lost_partitions: u64,
}

impl Notes {
    pub fn lose(&mut self, records: u64, now_ms: i64) {
        (self.lost_records, self.lost_ms) = (self.lost_records + records, now_ms);
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum UplinkChange {
    /// By partition.
    Marks {
        uplink: Arc<str>,
        topic: Uuid,
        marks: Vec<(i32, Mark)>,
    },
    Notes {
        uplink: Arc<str>,
        notes: Notes,
    },
}

type Marks = imbl::OrdMap<Arc<str>, imbl::OrdMap<i32, Mark>>;

/// It outlasts an uplink's place in the config, so that one that is put back goes on where it was.
#[derive(Clone, Default)]
pub struct Uplinks {
    marks: imbl::OrdMap<Uuid, Marks>,
    notes: imbl::OrdMap<Arc<str>, Notes>,
}

impl Uplinks {
    pub fn mark(&self, uplink: &str, topic: Uuid, partition: i32) -> Option<Mark> {
        self.marks.get(&topic)?.get(uplink)?.get(&partition).copied()
    }

    pub fn notes(&self, uplink: &str) -> Notes {
        self.notes.get(uplink).copied().unwrap_or_default()
    }

    pub(super) fn apply(&mut self, change: &UplinkChange) {
        match change {
            UplinkChange::Marks { uplink, topic, marks } => {
                let known = self.marks.entry(*topic).or_default();
                known.entry(uplink.clone()).or_default().extend(marks.iter().copied());
            }
            UplinkChange::Notes { uplink, notes } => {
                self.notes.insert(uplink.clone(), *notes);
            }
        }
    }

    pub(super) fn forget(&mut self, topic: Uuid) {
        self.marks.remove(&topic);
    }

    pub(super) fn as_changes(&self) -> impl Iterator<Item = UplinkChange> {
        let marks = self.marks.iter().flat_map(|(&topic, uplinks)| {
            uplinks.iter().map(move |(uplink, marks)| UplinkChange::Marks {
                uplink: uplink.clone(),
                topic,
                marks: marks.iter().map(|(&partition, &mark)| (partition, mark)).collect(),
            })
        });
        let notes = self.notes.iter();
        marks.chain(notes.map(|(name, &notes)| UplinkChange::Notes { uplink: name.clone(), notes }))
    }
}
