//! Where an uplink stands with one partition and one topic, and what a refusal calls for.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use kafka_protocol::ResponseError;
use tokio::time::Instant;

use super::pace::Backoff;
use super::pack::Place;
use super::position::SHARERS_MAX;
use super::times::Tolerance;
use crate::catalog::Mark;
use crate::client::{self, ClientError};
use crate::shard::Watch;
use crate::stats::wall_clock_ms;

pub const PAUSE_MAX: Duration = Duration::from_secs(30);
/// Each try costs the link a batch, and it takes a person to end a refusal.
const REFUSED_PAUSE_MAX: Duration = Duration::from_mins(5);
/// However slow the link is, such tries take at most about a tenth of it.
const REFUSED_REST_FACTOR: u32 = 10;

/// One of our partitions.
pub struct Lane {
    pub mark: Option<Mark>,
    pub is_saved: bool,
    /// The upstream partition.
    pub target: i32,
    pub watch: Arc<Watch>,
    /// It has more, whatever its watch says.
    pub is_behind: bool,
    /// The round in which it last had a turn.
    pub turn: u64,
    pub trouble: Option<Trouble>,
    pub caution: Option<Caution>,
    /// What the operator has given up.
    pub skip: Option<Gap>,
    /// The last loss, so that a round that fails does not count it again.
    pub counted: Option<Gap>,
}

/// The offsets that are next to go, and cannot.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Gap {
    pub epoch: i32,
    pub first: i64,
    pub end: Place,
}

impl Gap {
    pub fn records(self) -> u64 {
        (self.end.offset - self.first) as u64
    }
}

impl fmt::Display for Gap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.records() {
            1 => write!(f, "offset {}", self.first),
            _ => write!(f, "offsets {} to {}", self.first, self.end.offset - 1),
        }
    }
}

pub struct Trouble {
    pub cause: String,
    pub backoff: Backoff,
    /// It will not pass by itself.
    pub is_refusal: bool,
    /// The cause is on this box.
    pub is_local: bool,
    /// The one record that upstream refuses, or those that are damaged.
    pub culprit: Option<Gap>,
}

/// Closes in on a refused record, so that all before it can go.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Caution {
    clean_until: i64,
    suspect_until: i64,
    records_max: usize,
}

/// A batch that was sent.
#[derive(Clone, Copy)]
pub struct Sent {
    /// Where the batch before it ended, unless it was its partition's first in the round.
    pub after: Option<i64>,
    pub end: Place,
    pub epoch: i32,
    pub records: usize,
    pub restamped: usize,
    pub bytes: usize,
}

/// One of our topics.
pub struct Route {
    pub name: Arc<str>,
    /// The upper half of the ids of its lanes' watches.
    pub serial: u32,
    pub rank: usize,
    pub lanes: Vec<Lane>,
    /// As this session last saw it.
    pub upstream: Option<client::Topic>,
    /// Each lane's target and its own index, in order. It holds while there is an `upstream`.
    by_target: Vec<(i32, i32)>,
    /// This session has compared its positions with upstream's.
    pub is_reconciled: bool,
    /// These two are learnt from refusals.
    pub batch_bytes_max: usize,
    pub tolerance: Option<Tolerance>,
}

impl Lane {
    pub fn new(partition: i32, mark: Option<Mark>, watch: Arc<Watch>) -> Lane {
        Lane {
            mark,
            is_saved: true,
            target: partition,
            watch,
            is_behind: true,
            turn: 0,
            trouble: None,
            caution: None,
            skip: None,
            counted: None,
        }
    }

    /// Only new records can give it something to do.
    pub fn is_settled(&self) -> bool {
        self.is_saved && !self.is_behind && self.trouble.is_none()
    }

    pub fn is_ready(&self, now: Instant) -> bool {
        match &self.trouble {
            Some(trouble) => trouble.backoff.due <= now,
            None => self.is_behind || !self.watch.is_armed(),
        }
    }

    pub fn move_to(&mut self, mark: Mark) {
        (self.mark, self.is_saved) = (Some(mark), false);
        self.caution.take_if(|caution| caution.suspect_until <= mark.offset);
    }

    pub fn forget_upstream(&mut self) {
        if let Some(mark) = self.mark.filter(|mark| mark.is_upstream) {
            self.move_to(Mark { is_upstream: false, ..mark });
        }
    }

    /// For a round that starts at `offset`: where to stop, and the most records in a batch.
    pub fn limits(&self, offset: i64) -> (i64, usize) {
        match self.caution {
            Some(caution) if offset < caution.clean_until => (caution.clean_until, usize::MAX),
            Some(caution) if offset < caution.suspect_until => {
                (caution.suspect_until, caution.records_max)
            }
            _ => (i64::MAX, usize::MAX),
        }
    }

    pub fn give_way(&mut self, cost: Duration, now: Instant) {
        if let Some(Trouble { backoff, is_refusal, .. }) = &mut self.trouble {
            let factor = if *is_refusal { REFUSED_REST_FACTOR } else { 1 };
            backoff.due = backoff.due.max(now + cost * factor);
        }
    }

    pub fn hold(&mut self, cause: String, is_refusal: bool, now: Instant) -> &mut Trouble {
        let longest = if is_refusal { REFUSED_PAUSE_MAX } else { PAUSE_MAX };
        let backoff = Backoff::after(self.trouble.take().map(|old| old.backoff), longest, now);
        self.is_behind = true;
        self.trouble.insert(Trouble { cause, backoff, is_refusal, is_local: false, culprit: None })
    }
}

impl Route {
    pub fn new(name: Arc<str>, serial: u32) -> Route {
        Route {
            name,
            serial,
            rank: 0,
            lanes: Vec::new(),
            upstream: None,
            by_target: Vec::new(),
            is_reconciled: false,
            batch_bytes_max: usize::MAX,
            tolerance: None,
        }
    }

    /// The lanes that go to one upstream partition, in order.
    pub fn sharers(&self, target: i32) -> impl Iterator<Item = (i32, &Lane)> {
        let first = self.by_target.partition_point(|&(other, _)| other < target);
        let sharers =
            self.by_target[first..].iter().take_while(move |&&(other, _)| other == target);
        sharers.map(|&(_, index)| (index, &self.lanes[index as usize]))
    }

    pub fn hold_all(&mut self, cause: &str, is_refusal: bool, now: Instant) {
        self.upstream = None;
        for lane in &mut self.lanes {
            lane.hold(cause.into(), is_refusal, now);
        }
    }

    /// A partition keeps the target that it has had, so that its order holds if upstream grows.
    pub fn aim(&mut self, upstream: client::Topic, now: Instant) {
        let count = upstream.partition_count();
        self.by_target.clear();
        for (index, lane) in (0..).zip(&mut self.lanes) {
            let used =
                lane.mark.map(|mark| mark.target).filter(|target| (0..count).contains(target));
            lane.target = used.unwrap_or(index % count);
            self.by_target.push((lane.target, index));
        }
        self.by_target.sort_unstable();
        if self.by_target.chunk_by(|a, b| a.0 == b.0).any(|sharers| sharers.len() > SHARERS_MAX) {
            let name = upstream.name.as_str();
            let cause = format!(
                "over {SHARERS_MAX} partitions would share one of {name:?}; give that topic more"
            );
            return self.hold_all(&cause, true, now);
        }
        self.upstream = Some(upstream);
    }

    /// Decides what to try next, after upstream has not taken `sent`.
    pub fn note_refusal(&mut self, index: i32, sent: Sent, error: &ClientError, now: Instant) {
        use ResponseError::*;
        let lane = &mut self.lanes[index as usize];
        let ClientError::Refused { error: code, message, .. } = error else {
            lane.hold(error.to_string(), false, now);
            return;
        };
        let named = message.as_ref().and_then(|text| Tolerance::parse(text, now));
        let assumed = Tolerance::assume(wall_clock_ms(), now).filter(|_| self.tolerance.is_none());
        let tolerance = named.or(assumed).filter(|_| *code == InvalidTimestamp);
        let is_about_size = matches!(code, MessageTooLarge | RecordListTooLarge);
        let is_about_records =
            is_about_size || matches!(code, InvalidRecord | CorruptMessage | InvalidTimestamp);
        if tolerance.is_some() || !is_about_records {
            self.tolerance = tolerance.or(self.tolerance);
            lane.hold(error.to_string(), tolerance.is_none() && !error.is_retriable(), now);
            return;
        }
        let mut records_max = sent.records.div_ceil(2);
        if is_about_size && sent.records > 1 && sent.bytes / 2 < self.batch_bytes_max {
            (self.batch_bytes_max, records_max) = (sent.bytes / 2, sent.records - 1);
        }
        let clean_until = sent.after.unwrap_or(i64::MIN);
        lane.caution = Some(Caution { clean_until, suspect_until: sent.end.offset, records_max });
        if sent.records > 1 || sent.after.is_some() {
            // The next try differs, so it need not wait. It goes apart from the others.
            lane.trouble = None;
            lane.hold(error.to_string(), false, now).backoff.due = now;
            return;
        }
        let gap = Gap { epoch: sent.epoch, first: sent.end.offset - 1, end: sent.end };
        let cause = format!("the record at {gap} ({} bytes): {error}", sent.bytes);
        lane.hold(cause, true, now).culprit = Some(gap);
    }
}
