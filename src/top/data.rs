//! What the broker has said: its latest status, and the history that the answers add up to.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use jiff::tz::TimeZone;

use super::tail::{Record, Target};
use crate::node::history::Point;
use crate::node::status::{Choice, Sample, Scope, Status};
use crate::stats::{Event, EventKind};

pub const SAMPLES_KEPT: usize = 600;
/// For each kind, so that a flood of one kind cannot push out another.
pub const EVENTS_KEPT: usize = 200;
pub const RECORDS_KEPT: usize = 500;

pub enum Update {
    Status(Scope, Box<Status>),
    Lost(String),
    Week(Result<Vec<Point>, String>),
    Records(Target, Result<Vec<Record>, String>),
}

#[derive(Clone)]
pub struct Data {
    /// Its history and events are moved to the fields below.
    pub status: Status,
    /// What `status` answers. `None` before the first answer.
    scope: Option<Scope>,
    /// Both are oldest first.
    pub history: Vec<Sample>,
    pub events: Vec<Event>,
    pub records: Option<Records>,
    /// Oldest first. `None` until it has been asked for.
    pub week: Option<Result<Arc<[Point]>, String>>,
    zone: TimeZone,
}

#[derive(Clone)]
pub struct Records {
    pub target: Target,
    /// By offset.
    pub kept: Vec<Record>,
    pub error: Option<String>,
}

impl Data {
    pub fn new(zone: TimeZone) -> Data {
        let (history, events) = (Vec::new(), Vec::new());
        let (scope, records, week) = (None, None, None);
        Data { status: Status::default(), scope, history, events, records, week, zone }
    }

    /// What is known stays while the broker is away.
    pub fn take_week(&mut self, answer: Result<Vec<Point>, String>) {
        if answer.is_ok() || !matches!(self.week, Some(Ok(_))) {
            self.week = Some(answer.map(Into::into));
        }
    }

    pub fn take_status(&mut self, scope: Scope, mut status: Status) {
        if scope.after_ms == 0 {
            self.history.clear();
            self.events.clear();
        }
        let known_ms = self.history.last().map_or(i64::MIN, |sample| sample.time_ms);
        self.history.extend(status.history.drain(..).filter(|sample| sample.time_ms > known_ms));
        self.history.drain(..self.history.len().saturating_sub(SAMPLES_KEPT));
        if !status.events.is_empty() {
            self.merge_events(std::mem::take(&mut status.events));
        }
        (self.status, self.scope) = (status, Some(scope));
    }

    /// A repeated event comes again with a later time, and replaces the earlier.
    fn merge_events(&mut self, newer: Vec<Event>) {
        let mut distinct = BTreeMap::<(EventKind, String), Event>::new();
        for mut event in self.events.drain(..).chain(newer) {
            let key = (event.kind, event.message.clone());
            event.count = event.count.max(distinct.get(&key).map_or(0, |known| known.count));
            distinct.insert(key, event);
        }
        self.events.extend(distinct.into_values());
        self.events.sort_by_key(|event| std::cmp::Reverse(event.time_ms));
        let mut counts = BTreeMap::<EventKind, usize>::new();
        self.events.retain(|event| {
            let count = counts.entry(event.kind).or_default();
            *count += 1;
            *count <= EVENTS_KEPT
        });
        self.events.reverse();
    }

    pub fn take_records(&mut self, target: Target, round: Result<Vec<Record>, String>) {
        let earlier = self.records.take().filter(|records| records.target == target);
        let mut kept = earlier.map_or(Vec::new(), |records| records.kept);
        let error = round.as_ref().err().cloned();
        let newer = round.unwrap_or_default();
        if let Some(first) = newer.first() {
            kept.retain(|record| record.offset < first.offset);
        }
        kept.extend(newer);
        kept.drain(..kept.len().saturating_sub(RECORDS_KEPT));
        self.records = Some(Records { target, kept, error });
    }

    /// Whether the status holds all the lists that `wanted` asks for.
    pub fn covers(&self, wanted: &Scope) -> bool {
        let holds = |held: &Choice, wanted: &Choice| match wanted {
            Choice::None => true,
            Choice::One(name) => held.includes(name),
            Choice::All => held == wanted,
        };
        self.scope.as_ref().is_some_and(|held| {
            (held.topics || !wanted.topics)
                && (held.groups || !wanted.groups)
                && (held.clients || !wanted.clients)
                && holds(&held.partitions_of, &wanted.partitions_of)
                && holds(&held.details_of, &wanted.details_of)
        })
    }

    pub fn records_of(&self, target: &Target) -> Option<&Records> {
        self.records.as_ref().filter(|records| records.target == *target)
    }

    pub fn series(&self, value: impl Fn(&Sample) -> f64) -> Vec<f64> {
        self.history.iter().map(value).collect()
    }

    /// A time, moved so that it reads as local time when formatted as UTC.
    pub fn local(&self, time_ms: i64) -> f64 {
        let time = Timestamp::from_millisecond(time_ms).unwrap_or_default();
        time_ms as f64 + f64::from(self.zone.to_offset(time).seconds()) * 1000.0
    }

    /// In seconds, by the broker's clock.
    pub fn age(&self, time_ms: i64) -> f64 {
        self.status.time_ms.saturating_sub(time_ms).max(0) as f64 / 1000.0
    }
}
