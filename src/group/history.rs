//! A group's recent rebalances.

use std::collections::{BTreeMap, VecDeque};

use super::{Cause, CauseKind, Move, Now, Rebalance};

const REBALANCES_KEPT: usize = 16;
const CAUSES_KEPT: usize = 8;
const MOVES_KEPT: usize = 64;
const TEXT_BYTES_KEPT: usize = 255;

/// Member ids, by topic and partition.
pub type Owners = BTreeMap<(String, i32), String>;

#[derive(Default)]
pub struct History {
    rebalances: VecDeque<Rebalance>,
    /// Set while the last one goes on.
    open: Option<Open>,
    /// When the last one ended, if it left a partition without an owner.
    orphaned_ms: Option<i64>,
    /// How many have ended and not been counted.
    pub ended: usize,
}

struct Open {
    began_ms: i64,
    paused_since_ms: Option<i64>,
    before: Owners,
}

pub fn cause(kind: CauseKind, subject: &str, reason: Option<&str>) -> Cause {
    let short = |text: &str| text[..text.floor_char_boundary(TEXT_BYTES_KEPT)].to_owned();
    Cause {
        kind,
        subject: short(subject),
        reason: reason.filter(|text| !text.is_empty()).map(short),
    }
}

/// The Java client gives this reason when it leaves for not having been polled.
pub fn leaving(reason: Option<&str>) -> CauseKind {
    match reason {
        Some(reason) if reason.contains("poll timeout") => CauseKind::MissedPollInterval,
        _ => CauseKind::Left,
    }
}

impl History {
    pub fn is_open(&self) -> bool {
        self.open.is_some()
    }

    /// Begins a rebalance, or adds to the one that goes on. Call it before ownership changes.
    pub fn note(&mut self, now: Now, cause: Cause, owners: impl FnOnce() -> Owners) {
        if self.open.is_none() {
            let paused_since_ms = self.orphaned_ms.filter(|_| cause.kind == CauseKind::Rejoined);
            self.open = Some(Open { began_ms: now.ms, paused_since_ms, before: owners() });
            self.rebalances.drain(..self.rebalances.len().saturating_sub(REBALANCES_KEPT - 1));
            self.rebalances.push_back(Rebalance {
                time_ms: now.wall_ms,
                causes: Vec::new(),
                cause_count: 0,
                duration_ms: None,
                paused_ms: 0,
                moved: Vec::new(),
                moved_count: 0,
            });
        }
        if let Some(rebalance) = self.rebalances.back_mut() {
            rebalance.cause_count += 1;
            if rebalance.causes.len() < CAUSES_KEPT {
                rebalance.causes.push(cause);
            }
        }
    }

    /// Notes that some partition has had no reader since `since_ms`.
    pub fn pause(&mut self, since_ms: i64) {
        if let Some(open) = &mut self.open {
            open.paused_since_ms =
                Some(open.paused_since_ms.map_or(since_ms, |ms| ms.min(since_ms)));
        }
    }

    pub fn end(&mut self, now: Now, owners: impl FnOnce() -> Owners) {
        let (Some(mut open), Some(rebalance)) = (self.open.take(), self.rebalances.back_mut())
        else {
            return;
        };
        let mut moved = BTreeMap::new();
        let owners = owners();
        let has_owners = !owners.is_empty();
        for (partition, to) in owners {
            let from = open.before.remove(&partition);
            if from.as_ref() != Some(&to) {
                moved.insert(partition, (from, Some(to)));
            }
        }
        moved.extend(
            open.before.into_iter().map(|(partition, from)| (partition, (Some(from), None))),
        );
        rebalance.duration_ms = Some((now.ms - open.began_ms) as u64);
        rebalance.paused_ms = open.paused_since_ms.map_or(0, |since| (now.ms - since) as u64);
        rebalance.moved_count = moved.len();
        // A cooperative round that only takes partitions away leaves them unread until the next ends.
        self.orphaned_ms =
            moved.values().any(|(_, to)| to.is_none()).then_some(now.ms).filter(|_| has_owners);
        let describe = |((topic, partition), (from, to))| Move { topic, partition, from, to };
        rebalance.moved = moved.into_iter().take(MOVES_KEPT).map(describe).collect();
        self.ended += 1;
    }

    pub fn rebalances(&self, now: Now) -> Vec<Rebalance> {
        let mut all = Vec::from(self.rebalances.clone());
        if let (Some(Open { paused_since_ms: Some(since), .. }), Some(last)) =
            (&self.open, all.last_mut())
        {
            last.paused_ms = (now.ms - since) as u64;
        }
        all
    }

    pub fn last(&self) -> Option<&Rebalance> {
        self.rebalances.iter().rfind(|rebalance| rebalance.duration_ms.is_some())
    }
}
