//! All of an uplink's partitions, and which of them go next.
//!
//! A lane that is settled and at the end of its log sleeps until its watch fires. Rounds look only at
//! the lanes that are awake, so idle partitions cost them nothing.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;
use tokio::time::Instant;
use uuid::Uuid;

use super::lane::{Lane, Route};
use crate::catalog::{Mark, Snapshot};
use crate::config::Uplink;
use crate::log::LogId;
use crate::shard::{Mailbox, Watch};

#[derive(Default)]
pub struct Lanes {
    pub routes: FxHashMap<Uuid, Route>,
    pub mailbox: Arc<Mailbox>,
    /// Only these may be changed.
    awake: BTreeSet<LogId>,
    topics_by_serial: FxHashMap<u32, Uuid>,
    next_serial: u32,
    /// What a retry has cost in vain. The healthy lanes are owed as long, from their next round on.
    owed: Duration,
    /// Until then they go before those in trouble.
    respite: Option<Instant>,
}

fn logs_of(topic: Uuid, route: &Route) -> impl Iterator<Item = LogId> + use<> {
    (0..route.lanes.len() as i32).map(move |partition| LogId { topic, partition })
}

impl Lanes {
    /// Takes in new topics and partitions, and lets go of those that are gone or no longer chosen.
    pub fn follow(&mut self, uplink: &Uplink, catalog: &Snapshot) {
        let mut known = std::mem::take(&mut self.routes);
        for topic in catalog.topics().filter(|topic| topic.goes_by(uplink)) {
            let mut route = known.remove(&topic.id).unwrap_or_else(|| {
                self.next_serial = self.next_serial.wrapping_add(1);
                self.topics_by_serial.insert(self.next_serial, topic.id);
                Route::new(topic.name.clone(), self.next_serial)
            });
            route.rank = uplink.rank(&topic.name);
            for partition in route.lanes.len() as i32..topic.partition_count() {
                let mark = catalog.uplinks().mark(&uplink.name, topic.id, partition);
                let watch_id = u64::from(route.serial) << 32 | partition as u64;
                route.upstream = None;
                route.lanes.push(Lane::new(
                    partition,
                    mark,
                    Watch::new(watch_id, self.mailbox.clone()),
                ));
                self.awake.insert(LogId { topic: topic.id, partition });
            }
            self.routes.insert(topic.id, route);
        }
        for (topic, gone) in known {
            self.topics_by_serial.remove(&gone.serial);
            logs_of(topic, &gone).for_each(|log| _ = self.awake.remove(&log));
        }
    }

    /// Between rounds: wakes the lanes that have new records, and lets those sleep that can.
    pub fn review(&mut self) {
        debug_assert!(self.routes.iter().all(|(&topic, route)| {
            logs_of(topic, route)
                .zip(&route.lanes)
                .all(|(log, lane)| lane.is_settled() || self.awake.contains(&log))
        }));
        self.wake_written();
        self.awake.retain(|log| {
            let route = &self.routes[&log.topic];
            let lane = &route.lanes[log.partition as usize];
            !(lane.is_settled() && lane.watch.is_armed() && route.upstream.is_some())
        });
    }

    fn wake_written(&mut self) {
        let log_of = |watch_id: u64| {
            let topic = *self.topics_by_serial.get(&((watch_id >> 32) as u32))?;
            Some(LogId { topic, partition: watch_id as i32 })
        };
        self.awake.extend(self.mailbox.take().into_iter().filter_map(log_of));
    }

    fn wake_all(&mut self) {
        self.awake = self.routes.iter().flat_map(|(&topic, route)| logs_of(topic, route)).collect();
    }

    /// By topic and partition. Every lane that is ready, unsaved or in trouble is among them.
    pub fn awake(&self) -> impl Iterator<Item = (LogId, &Route, &Lane)> {
        self.awake.iter().map(|&log| {
            let route = &self.routes[&log.topic];
            (log, route, &route.lanes[log.partition as usize])
        })
    }

    fn change_awake(&mut self, mut change: impl FnMut(&mut Lane)) {
        for log in &self.awake {
            let route = self.routes.get_mut(&log.topic).expect("a lane goes with its route");
            change(&mut route.lanes[log.partition as usize]);
        }
    }

    /// A new session knows nothing of upstream.
    pub fn forget_routes(&mut self) {
        self.wake_all();
        for route in self.routes.values_mut() {
            (route.upstream, route.is_reconciled) = (None, false);
        }
    }

    /// No position is known to be upstream's any more.
    pub fn forget_upstream(&mut self) {
        self.wake_all();
        self.change_awake(Lane::forget_upstream);
    }

    /// The topics that this session does not know, and those whose trouble is due. All their lanes wake.
    pub fn wake_unrouted(&mut self, now: Instant) -> Vec<Uuid> {
        let wanting = self.awake().filter(|(_, route, lane)| match lane.trouble {
            Some(_) => lane.is_ready(now),
            None => route.upstream.is_none(),
        });
        let mut topics = Vec::from_iter(wanting.map(|(log, ..)| log.topic));
        topics.dedup();
        self.awake.extend(topics.iter().flat_map(|topic| logs_of(*topic, &self.routes[topic])));
        topics
    }

    pub fn unsaved(&self) -> Vec<(LogId, Mark)> {
        let unsaved = self.awake().filter(|(.., lane)| !lane.is_saved);
        unsaved.filter_map(|(log, _, lane)| Some((log, lane.mark?))).collect()
    }

    pub fn note_saved(&mut self) {
        self.change_awake(|lane| lane.is_saved = true);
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
        self.awake().filter_map(due).min()
    }

    /// The partitions for a round, by rank and then the longest waiting first. One failure aborts
    /// a whole transaction, so those in trouble have a round to themselves.
    pub fn choose(&mut self, now: Instant) -> Vec<(usize, LogId)> {
        self.wake_written();
        if !self.owed.is_zero() {
            self.respite = Some(now + std::mem::take(&mut self.owed));
        }
        let ready =
            self.awake().filter(|(_, route, lane)| route.upstream.is_some() && lane.is_ready(now));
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
        self.change_awake(|lane| lane.trouble.iter_mut().for_each(|held| held.backoff.due = now));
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
    use kafka_protocol::ResponseError;

    use super::*;
    use crate::catalog::{Catalog, Change};
    use crate::client::{self, ClientError};
    use crate::shard::Watchers;
    use crate::uplink::lane::Sent;
    use crate::uplink::pack::Place;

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
    fn a_lane_at_the_end_of_its_log_sleeps_until_it_is_written_to_or_the_session_ends() {
        let (mut lanes, now) = (lanes_of(1000), Instant::now());
        let (busy, mut of_busy, mut of_idle) =
            (LogId { partition: 777, ..LOG }, Watchers::default(), Watchers::default());
        let route = lanes.route(LOG.topic);
        route.upstream = Some(client::Topic::default());
        for (partition, lane) in (0..).zip(&mut route.lanes) {
            lane.is_behind = false;
            let watchers = if partition == busy.partition { &mut of_busy } else { &mut of_idle };
            watchers.arm(&lane.watch);
        }
        lanes.review();
        assert_eq!((lanes.awake().count(), lanes.next_due(now)), (0, None));

        of_busy.fire();
        lanes.review();
        assert_eq!((lanes.awake().count(), lanes.next_due(now)), (1, Some(now)));
        assert_eq!(lanes.choose(now), [(lanes.routes[&LOG.topic].rank, busy)]);

        lanes.forget_routes();
        lanes.review();
        assert_eq!(lanes.awake().count(), 1000);
        assert_eq!(lanes.wake_unrouted(now), [LOG.topic]);

        let (uplink, catalog) =
            (Uplink::to(Vec::new(), vec!["*".into()]), Catalog::new(&Default::default(), 1, 0));
        of_idle.fire();
        lanes.follow(&uplink, &catalog.snapshot());
        lanes.review();
        assert_eq!(lanes.awake().count(), 0, "its topic is gone");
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
