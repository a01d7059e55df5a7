//! Committed offsets: when they expire, and what they say of a group's progress.

use serde::{Deserialize, Serialize};

use super::{Now, Offset, Partition, PartitionReport};
use crate::log::LogPosition;
use crate::stats::Pace;

const STUCK_MS: i64 = 60_000;

/// A moment, for judging age in a way that no step of the wall clock can shorten.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Stamp {
    /// Only if the clock was synchronised.
    wall_ms: Option<i64>,
    /// A stamp from an earlier run has zero, the start of this one.
    #[serde(skip)]
    ms: i64,
}

impl Stamp {
    pub fn new(now: Now) -> Stamp {
        Stamp { wall_ms: now.wall_trusted.then_some(now.wall_ms), ms: now.ms }
    }

    /// Downtime counts only between two readings of a synchronised clock.
    pub fn age_ms(self, now: Now) -> i64 {
        let by_wall = self.wall_ms.filter(|_| now.wall_trusted).map(|then| now.wall_ms - then);
        (now.ms - self.ms).max(by_wall.unwrap_or(0))
    }
}

pub struct Stored {
    pub offset: Offset,
    pub stamp: Stamp,
    pub retention_ms: Option<i64>,
    pace: Pace,
    moved_ms: i64,
}

impl Stored {
    pub fn new(
        offset: Offset,
        stamp: Stamp,
        retention_ms: Option<i64>,
        earlier: Option<&Stored>,
    ) -> Stored {
        let mut pace = earlier.map_or(Pace::default(), |earlier| earlier.pace);
        // A replayed commit happened at no known time.
        if stamp.ms > 0 {
            pace.note(stamp.ms, offset.offset);
        }
        let unmoved = earlier.filter(|earlier| earlier.offset.offset == offset.offset);
        Stored {
            offset,
            stamp,
            retention_ms,
            pace,
            moved_ms: unmoved.map_or(stamp.ms, |e| e.moved_ms),
        }
    }
}

/// The group's side of one partition's lag.
pub struct Progress {
    pub partition: Partition,
    pub topic: String,
    pub owner: Option<String>,
    pub committed: Option<i64>,
    rate: f64,
    commit_gap_ms: i64,
    unmoved_ms: i64,
}

impl Progress {
    pub(super) fn new(
        partition: Partition,
        topic: String,
        stored: Option<&Stored>,
        now: Now,
    ) -> Progress {
        Progress {
            partition,
            topic,
            owner: None,
            committed: stored.map(|stored| stored.offset.offset).filter(|&offset| offset >= 0),
            rate: stored.map_or(0.0, |stored| stored.pace.per_second(now.ms)),
            commit_gap_ms: stored.map_or(0, |stored| stored.pace.gap_ms()),
            unmoved_ms: stored.map_or(0, |stored| now.ms - stored.moved_ms),
        }
    }

    pub fn report(self, log: LogPosition) -> PartitionReport {
        let lag = self
            .committed
            .map(|committed| (log.records_end - committed.max(log.start_offset)).max(0));
        let age_ms = lag.map(|lag| log.unread_age_ms.filter(|_| lag > 0).unwrap_or(0));
        let gain = self.rate - log.rate;
        PartitionReport {
            held_by: log.held_by,
            stuck: self.owner.is_some()
                && log.held_by.is_none()
                && self.unmoved_ms >= STUCK_MS.max(2 * self.commit_gap_ms)
                && age_ms >= Some(STUCK_MS),
            topic: self.topic,
            partition: self.partition.1,
            owner: self.owner,
            committed: self.committed,
            end_offset: log.end_offset,
            lag_records: lag,
            lag_seconds: age_ms.map(|ms| ms as f64 / 1000.0),
            unread_expires_seconds: log
                .unread_expires_ms
                .filter(|_| lag > Some(0))
                .map(|ms| ms.max(0) as f64 / 1000.0),
            deleted_unread_records: self
                .committed
                .map_or(0, |at| (log.start_offset.min(log.records_end) - at).max(0)),
            produce_rate: log.rate,
            consume_rate: self.rate,
            commit_interval_seconds: self.commit_gap_ms as f64 / 1000.0,
            catch_up_seconds: match lag {
                Some(0) => Some(0.0),
                lag => lag.filter(|_| gain > 0.0).map(|lag| lag as f64 / gain),
            },
        }
    }
}
