//! What a check finds.

use std::fmt;
use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

use serde::Serialize;

use super::Topics;
use crate::log::{LogId, Point};

/// Of faults and of notes. More faults are counted, and repaired, but not listed.
const LISTED_MAX: usize = 10_000;

#[derive(Debug, Default, Serialize)]
pub struct Report {
    /// Otherwise the data were checked as the next start will leave them.
    pub stopped_cleanly: bool,
    pub logs: usize,
    pub segments: usize,
    pub bytes: u64,
    pub fault_count: usize,
    /// Those that a repair leaves alone, since another disk has a copy to mend them from.
    pub left_count: usize,
    pub faults: Vec<Fault>,
    /// What is worth knowing, and no fault.
    pub notes: Vec<String>,
    pub repaired: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Checkpoint,
    Journal,
    Damaged,
    Missing,
    CutShort,
    TrailingBytes,
    Index,
    Unlisted,
    UnknownLog,
}

#[derive(Clone, Debug, Serialize)]
pub struct Fault {
    pub kind: Kind,
    #[serde(flatten)]
    pub owner: Owner,
    /// `None` where the message names the journal file, or it is not known.
    pub file: Option<String>,
    pub bytes: Option<Range<u64>>,
    pub offsets: Option<RangeInclusive<i64>>,
    pub message: String,
    /// Another disk has the records, so a repair leaves this for a scrub.
    pub has_other_copy: bool,
    /// Where a repair put the bytes.
    pub set_aside: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Owner {
    pub topic: Option<Arc<str>>,
    pub state_log: Option<&'static str>,
    pub partition: Option<i32>,
}

impl Report {
    pub(super) fn add(&mut self, fault: Fault) {
        self.fault_count += 1;
        self.left_count += usize::from(fault.has_other_copy);
        if self.faults.len() < LISTED_MAX {
            self.faults.push(fault);
        }
    }

    pub(super) fn note(&mut self, note: String) {
        if self.notes.len() < LISTED_MAX {
            self.notes.push(note);
        }
    }
}

impl Owner {
    /// `None` for a log of no known topic.
    pub(super) fn of(log: LogId, topics: &Topics) -> Option<Owner> {
        let partition = Some(log.partition);
        if log.is_state_log() {
            let name = match log {
                LogId::CATALOG => "catalog",
                LogId::SESSIONS => "sessions",
                _ if log == LogId::groups(log.partition) => "groups",
                _ if log == LogId::transactions(log.partition) => "transactions",
                _ => "other",
            };
            return Some(Owner { topic: None, state_log: Some(name), partition });
        }
        let (name, partitions) =
            topics.live.get(&log.topic).map(|(name, count)| (name.clone(), *count)).unzip();
        let exists = usize::try_from(log.partition).is_ok_and(|index| Some(index) < partitions);
        (exists || !topics.is_complete).then_some(Owner { topic: name, state_log: None, partition })
    }
}

impl Fault {
    pub(super) fn new(kind: Kind, owner: &Owner, file: String) -> Fault {
        let what = match kind {
            Kind::Checkpoint => "is missing or unreadable",
            Kind::Journal | Kind::Damaged => "is damaged",
            Kind::Missing => "is missing",
            Kind::CutShort => "is cut short",
            Kind::TrailingBytes => "has bytes after its last batch",
            Kind::Index => "is missing, or does not match its segment",
            Kind::Unlisted => "is not listed in the checkpoint",
            Kind::UnknownLog => "belongs to no known topic",
        };
        let (owner, message) = (owner.clone(), format!("{file} {what}"));
        Fault {
            kind,
            owner,
            file: Some(file),
            bytes: None,
            offsets: None,
            message,
            has_other_copy: false,
            set_aside: None,
        }
    }

    pub(super) fn of_journal(message: String) -> Fault {
        Fault { file: None, message, ..Fault::new(Kind::Journal, &Owner::default(), String::new()) }
    }

    pub(super) fn at(self, Range { start, end }: &Range<Point>) -> Fault {
        let bytes = (start.position < end.position).then_some(start.position..end.position);
        let offsets = (start.offset < end.offset).then_some(start.offset..=end.offset - 1);
        Fault { bytes, offsets, ..self }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Owner { topic, state_log, partition } = &self.owner;
        match (topic, state_log, partition) {
            (Some(topic), _, Some(index)) => write!(f, "topic {topic:?} partition {index}: ")?,
            (_, Some(name), Some(index)) => write!(f, "state log {name} {index}: ")?,
            _ => {}
        }
        if let Some(offsets) = &self.offsets {
            let fate = if self.has_other_copy {
                "are lost here, and another disk has a copy"
            } else {
                "are lost"
            };
            write!(f, "offsets {} to {} {fate}: ", offsets.start(), offsets.end())?;
        }
        f.write_str(&self.message)?;
        if let Some(bytes) = &self.bytes {
            write!(f, " (bytes {} to {})", bytes.start, bytes.end)?;
        }
        self.set_aside.iter().try_for_each(|path| write!(f, "; set aside as {path}"))
    }
}
