//! Where an uplink stands with each partition: which may go next, and what a refusal calls for.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use kafka_protocol::ResponseError;
use tokio::time::Instant;
use uuid::Uuid;

use super::pace::Backoff;
use super::pack::Place;
use super::position::SHARERS_MAX;
use super::times::Tolerance;
use crate::catalog::{Mark, Snapshot};
use crate::client::{self, ClientError};
use crate::config::Uplink;
use crate::log::LogId;
use crate::shard::{Mailbox, Watch};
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
    pub rank: usize,
    pub lanes: Vec<Lane>,
    /// As this session last saw it.
    pub upstream: Option<client::Topic>,
    /// This session has compared its positions with upstream's.
    pub is_reconciled: bool,
    /// These two are learnt from refusals.
    pub batch_bytes_max: usize,
    pub tolerance: Option<Tolerance>,
}

#[derive(Default)]
pub struct Lanes {
    pub routes: BTreeMap<Uuid, Route>,
    pub mailbox: Arc<Mailbox>,
    /// What a retry has cost in vain. The healthy lanes are owed as long, from their next round on.
    owed: Duration,
    /// Until then they go before those in trouble.
    respite: Option<Instant>,
}

impl Lane {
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

    fn give_way(&mut self, cost: Duration, now: Instant) {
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
    pub fn hold_all(&mut self, cause: &str, is_refusal: bool, now: Instant) {
        self.upstream = None;
        for lane in &mut self.lanes {
            lane.hold(cause.into(), is_refusal, now);
        }
    }

    /// A partition keeps the target that it has had, so that its order holds if upstream grows.
    pub fn aim(&mut self, upstream: client::Topic, now: Instant) {
        let (count, mut sharers) = (upstream.partition_count(), HashMap::<i32, usize>::new());
        for (index, lane) in (0..).zip(&mut self.lanes) {
            let used =
                lane.mark.map(|mark| mark.target).filter(|target| (0..count).contains(target));
            lane.target = used.unwrap_or(index % count);
            *sharers.entry(lane.target).or_default() += 1;
        }
        if sharers.values().any(|&sharing| sharing > SHARERS_MAX) {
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

impl Lanes {
    /// Takes in new topics and partitions, and lets go of those that are gone or no longer chosen.
    pub fn follow(&mut self, uplink: &Uplink, catalog: &Snapshot) {
        let mut known = std::mem::take(&mut self.routes);
        for topic in catalog.topics().filter(|topic| topic.goes_by(uplink)) {
            let mut route = known.remove(&topic.id).unwrap_or_else(|| Route {
                name: topic.name.clone(),
                rank: 0,
                lanes: Vec::new(),
                upstream: None,
                is_reconciled: false,
                batch_bytes_max: usize::MAX,
                tolerance: None,
            });
            route.rank = uplink.rank(&topic.name);
            for partition in route.lanes.len() as i32..topic.partition_count() {
                route.upstream = None;
                route.lanes.push(Lane {
                    mark: catalog.uplinks().mark(&uplink.name, topic.id, partition),
                    is_saved: true,
                    target: partition,
                    watch: Watch::new(0, self.mailbox.clone()),
                    is_behind: true,
                    turn: 0,
                    trouble: None,
                    caution: None,
                    skip: None,
                    counted: None,
                });
            }
            self.routes.insert(topic.id, route);
        }
    }

    pub fn all(&self) -> impl Iterator<Item = (LogId, &Route, &Lane)> {
        self.routes.iter().flat_map(|(&topic, route)| {
            (0..)
                .zip(&route.lanes)
                .map(move |(partition, lane)| (LogId { topic, partition }, route, lane))
        })
    }

    pub fn all_mut(&mut self) -> impl Iterator<Item = &mut Lane> {
        self.routes.values_mut().flat_map(|route| &mut route.lanes)
    }

    pub fn route(&mut self, topic: Uuid) -> &mut Route {
        self.routes.get_mut(&topic).expect("routes change only between rounds")
    }

    pub fn lane(&mut self, log: LogId) -> &mut Lane {
        &mut self.route(log.topic).lanes[log.partition as usize]
    }

    /// When there is next something to do, unless that takes new records.
    pub fn next_due(&self, now: Instant) -> Option<Instant> {
        let due = |(.., lane): (_, _, &Lane)| match lane.is_ready(now) || !lane.is_saved {
            true => Some(now),
            false => lane.trouble.as_ref().map(|trouble| trouble.backoff.due),
        };
        self.all().filter_map(due).min()
    }

    /// The partitions for a round, by rank and then the longest waiting first. One failure aborts
    /// a whole transaction, so those in trouble have a round to themselves.
    pub fn choose(&mut self, now: Instant) -> Vec<(usize, LogId)> {
        if !self.owed.is_zero() {
            self.respite = Some(now + std::mem::take(&mut self.owed));
        }
        let ready =
            self.all().filter(|(_, route, lane)| route.upstream.is_some() && lane.is_ready(now));
        let (healthy, troubled): (Vec<_>, Vec<_>) =
            ready.partition(|(.., lane)| lane.trouble.is_none());
        let is_owed = !healthy.is_empty() && self.respite.is_some_and(|until| now < until);
        let mut ready = if is_owed || troubled.is_empty() { healthy } else { troubled };
        ready.sort_by_key(|(_, route, lane)| (route.rank, lane.turn));
        ready.into_iter().map(|(log, route, _)| (route.rank, log)).collect()
    }

    /// After a retry of `logs` took the link for `cost` in vain, the others have it for at least as long.
    pub fn give_way(&mut self, logs: impl Iterator<Item = LogId>, cost: Duration, now: Instant) {
        logs.for_each(|log| self.lane(log).give_way(cost, now));
        self.owed = cost;
    }

    /// After a reload, since the operator may have seen to the cause.
    pub fn retry_now(&mut self, now: Instant) {
        self.all_mut().flat_map(|lane| &mut lane.trouble).for_each(|held| held.backoff.due = now);
        for route in self.routes.values_mut() {
            (route.batch_bytes_max, route.tolerance) = (usize::MAX, None);
        }
    }

    pub fn skip(&mut self, topic: &str, partition: i32, offsets: Range<i64>, now: Instant) {
        let route = self.routes.values_mut().find(|route| &*route.name == topic);
        let Some(lane) = route.and_then(|route| route.lanes.get_mut(partition as usize)) else {
            return;
        };
        if let Some(trouble) = &mut lane.trouble {
            lane.skip = trouble.culprit.filter(|gap| (gap.first..gap.end.offset) == offsets);
            trouble.backoff.due = now;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::catalog::{Catalog, Change};

    const LOG: LogId = LogId { topic: Uuid::from_u128(777), partition: 0 };

    fn lanes_of(partitions: i32) -> Lanes {
        let (mut catalog, mut lanes) = (Catalog::new(&Default::default(), 1, 0), Lanes::default());
        let (id, name, overrides) = (LOG.topic, "t".into(), Default::default());
        catalog.apply(&Change::Created { id, name, partitions, replication_factor: 1, overrides });
        lanes.follow(&Uplink::to(Vec::new(), vec!["*".into()]), &catalog.snapshot());
        lanes
    }

    /// Sends batches of up to 300 of 1,000 records, of which `bad` is refused. Returns the rounds.
    fn close_in_on(lanes: &mut Lanes, bad: i64, now: Instant) -> Option<usize> {
        let (error, message) = (ResponseError::InvalidRecord, None);
        let error = ClientError::Refused { action: "write".into(), error, message };
        (1..30).find(|_| {
            let lane = lanes.lane(LOG);
            let offset = lane.mark.map_or(0, |mark| mark.offset);
            let (stop, most) = lane.limits(offset);
            let (stop, most) = (stop.min(1000), most.min(300) as i64);
            if bad >= stop {
                lane.move_to(Mark { offset: stop, ..Mark::default() });
                return false;
            }
            let first = offset + (bad - offset) / most * most;
            let end = Place { offset: (first + most).min(stop), check: 0 };
            let (after, records) =
                ((first > offset).then_some(first), (end.offset - first) as usize);
            let sent = Sent { after, end, epoch: 0, records, restamped: 0, bytes: 1 };
            lanes.route(LOG.topic).note_refusal(0, sent, &error, now);
            lanes.lane(LOG).trouble.as_ref().is_some_and(|trouble| trouble.culprit.is_some())
        })
    }

    #[test]
    fn a_refused_record_is_found_in_few_rounds_and_all_before_it_goes() {
        for bad in 0..1000 {
            let mut lanes = lanes_of(1);
            assert!(
                close_in_on(&mut lanes, bad, Instant::now()).is_some_and(|rounds| rounds <= 20)
            );
            let lane = lanes.lane(LOG);
            assert_eq!(lane.mark.map_or(0, |mark| mark.offset), bad);
            assert_eq!(lane.trouble.as_ref().unwrap().culprit.unwrap().first, bad);
        }
    }

    #[test]
    fn two_lanes_that_time_out_in_turn_leave_half_the_time_to_the_others() {
        let (mut lanes, mut now, mut healthy_seconds) = (lanes_of(3), Instant::now(), 0);
        let (timeout, end) = (Duration::from_secs(30), now + Duration::from_hours(1));
        lanes.route(LOG.topic).upstream = Some(client::Topic::default());
        lanes.lane(LOG).hold(String::new(), false, now).backoff.due = now;
        lanes.lane(LogId { partition: 1, ..LOG }).hold(String::new(), false, now);
        while now < end {
            let logs = Vec::from_iter(lanes.choose(now).into_iter().map(|(_, log)| log));
            if logs == [LogId { partition: 2, ..LOG }] {
                (now, healthy_seconds) = (now + Duration::from_secs(1), healthy_seconds + 1);
                continue;
            }
            now += timeout;
            logs.iter().for_each(|&log| _ = lanes.lane(log).hold(String::new(), false, now));
            lanes.give_way(logs.into_iter(), timeout, now);
        }
        assert_eq!(healthy_seconds, 1800);
    }

    #[test]
    fn a_refusal_of_a_timestamp_that_names_no_range_is_met_once_by_this_clock() {
        let (mut lanes, now) = (lanes_of(1), Instant::now());
        let (error, message) = (ResponseError::InvalidTimestamp, None);
        let error = ClientError::Refused { action: "write".into(), error, message };
        let end = Place { offset: 1, check: 0 };
        let sent = Sent { after: None, end, epoch: 0, records: 1, restamped: 0, bytes: 1 };
        let route = lanes.route(LOG.topic);
        for is_held in [false, true] {
            route.note_refusal(0, sent, &error, now);
            assert!(route.tolerance.is_some());
            assert_eq!(route.lanes[0].trouble.as_ref().unwrap().culprit.is_some(), is_held);
        }
    }

    #[test]
    fn a_costly_refusal_leaves_the_link_to_the_others_until_a_reload() {
        let (mut lanes, now) = (lanes_of(1), Instant::now());
        close_in_on(&mut lanes, 0, now);
        lanes.give_way([LOG].into_iter(), Duration::from_mins(6), now);
        assert_eq!(lanes.next_due(now), Some(now + Duration::from_hours(1)));
        lanes.retry_now(now);
        assert!(lanes.lane(LOG).is_ready(now));
    }
}
