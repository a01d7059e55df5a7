//! Brings the copies to where settings and operators want them. All that it needs is in the roster
//! and on the disks, so after a crash it simply goes on.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;
use tokio::task::spawn_local;
use tokio::time::timeout;

use super::{DiskError, logs_of, state_logs, wish};
use crate::broker::Broker;
use crate::broker::group_log::shard_of;
use crate::catalog::{Snapshot, Topic};
use crate::log::{DiskId, LogId, Seats};
use crate::placement::{Load, Membership, Roster, Scale, Seating};
use crate::stats::EventKind;

/// Copies that catch up together share their checkpoints, and come into sync together.
const JOB_LOGS_MAX: usize = 1024;
const JOB_BYTES_MAX: f64 = (256 << 20) as f64;
const RETRY_MS: i64 = 1000;
const RETRY_MS_MAX: i64 = 60_000;
/// Asking the shards takes as long as they have partitions, and topics can be made much faster.
const LOADS_KEPT_MS: i64 = 2000;

#[derive(Default)]
pub(super) struct Job {
    pub is_running: bool,
    pub failure: Option<String>,
    attempts: u32,
    retry_ms: i64,
    /// Those that failed go last, so that they cannot hold up the others.
    failed: Vec<LogId>,
}

/// What partitions weigh, and what that makes of the disks and the shards.
pub(super) struct Loads {
    taken_ms: i64,
    pub each: FxHashMap<LogId, Load>,
    pub seating: Seating,
    pub shards: Scale,
}

#[derive(Default)]
struct Tasks {
    joins: Vec<LogId>,
    discards: Vec<LogId>,
}

/// Every log, with its topic unless it is a state log, and its shard.
pub fn all_logs(
    topics: &Snapshot,
    shards: usize,
) -> impl Iterator<Item = (LogId, Option<&Topic>, u16)> {
    let own = state_logs().map(move |log| (log, None, shard_of(log.partition, shards)));
    own.chain(topics.topics().flat_map(|topic| {
        logs_of(topic)
            .zip(&topic.partitions)
            .map(move |(log, placed)| (log, Some(&**topic), placed.shard))
    }))
}

impl Broker {
    /// Unless `fresh`, it may be what was last handed back to [`super::Steward::loads`].
    pub(super) async fn loads(&self, fresh: bool) -> Loads {
        let now_ms = self.shard.now_ms();
        let kept = self
            .steward()
            .loads
            .take()
            .filter(|kept| !fresh && now_ms - kept.taken_ms < LOADS_KEPT_MS);
        let each = match kept {
            Some(kept) if kept.seating.active == self.seating(Scale::default()).active => {
                return Loads { seating: self.seating(kept.seating.scale), ..kept };
            }
            _ => {
                self.shared
                    .ask_each_shard(async |broker: Rc<Broker>| broker.shard.loads().await)
                    .await
            }
        };
        let each: FxHashMap<_, _> = each
            .into_iter()
            .flatten()
            .flatten()
            .map(|(log, bytes, rate)| (log, Load { bytes: bytes as f64, rate }))
            .collect();
        let (roster, stores) = (self.shared.roster.load(), self.shared.stores.load());
        let capacities = (0..roster.members.len())
            .map(|disk| stores.get(&DiskId(disk)).map_or(0, |store| store.budget.capacity()));
        let (mut disks, mut shards) = (
            Scale::new(&Vec::from_iter(capacities)),
            Scale::new(&vec![0; self.shared.shard_count()]),
        );
        for (log, _, shard) in all_logs(&self.catalog(), 1).filter(|(_, topic, _)| topic.is_some())
        {
            let load = each.get(&log).copied().unwrap_or_default();
            roster.seats(log).wanted.iter().for_each(|disk| disks.add(disk.0, load));
            shards.add(shard.into(), load);
        }
        Loads { taken_ms: now_ms, each, seating: self.seating(disks), shards }
    }

    fn seating(&self, scale: Scale) -> Seating {
        Seating {
            active: self
                .shared
                .roster
                .load()
                .disks_that(|member| member.membership == Membership::Active),
            up: self.shared.disks_up(),
            short_of_room: self.shared.disks_that(|store| store.budget.is_short()),
            scale,
        }
    }

    /// Gives the partitions that `topics` have and the catalog lacks their disks, durably, and returns
    /// their shards. The caller holds the catalog's lock.
    pub(in crate::broker) async fn place_new(
        &self,
        topics: &[Arc<Topic>],
    ) -> Result<Vec<(LogId, u16)>, DiskError> {
        let known = self.catalog();
        let first_new =
            |topic: &Topic| known.by_id(topic.id).map_or(0, |known| known.partitions.len());
        let has_choice = self.shared.shard_count() > 1 || self.shared.roster.load().is_stored();
        if !has_choice || topics.iter().all(|topic| first_new(topic) >= topic.partitions.len()) {
            return Ok(Vec::new());
        }
        let mut amending = self.amend_roster().await;
        let (mut loads, mut shards, mut changed) = (self.loads(false).await, Vec::new(), false);
        for topic in topics {
            let wish = wish(&amending.roster, Some(topic));
            for log in logs_of(topic).skip(first_new(topic)) {
                changed |= amending.roster.seat(log, loads.seating.seat_new(wish));
                let shard =
                    loads.shards.lightest(0..self.shared.shard_count()).expect("there is a shard");
                loads.shards.add(shard, loads.shards.mean());
                shards.push((log, shard as u16));
            }
        }
        self.steward().loads.set(Some(loads));
        if changed {
            amending.commit(false).await?;
        }
        Ok(shards)
    }

    /// For topics of which no disk has anything left. If it fails, the roster is only longer.
    pub(in crate::broker) async fn unseat(&self, topics: &BTreeSet<uuid::Uuid>) {
        let mut amending = self.amend_roster().await;
        if topics.iter().filter(|&&topic| amending.roster.forget_topic(topic)).count() > 0
            && amending.commit(false).await.is_err()
        {
            self.steward().work.notify_one();
        }
    }

    pub(super) fn is_copying(&self, shard: u16) -> bool {
        self.steward().jobs.borrow().iter().any(|(key, job)| key.0 == shard && job.is_running)
    }

    pub(super) async fn converge(self: Rc<Self>) {
        loop {
            let retry_ms = match self.shared.roster.load().is_stored() {
                true => self.converge_once().await.unwrap_or(Some(self.shard.now_ms() + RETRY_MS)),
                false => None,
            };
            let more = self.steward().work.notified();
            match retry_ms {
                Some(ms) => drop(
                    timeout(Duration::from_millis((ms - self.shard.now_ms()).max(1) as u64), more)
                        .await,
                ),
                None => more.await,
            }
        }
    }

    /// Returns when there will be something to try again.
    pub(super) async fn converge_once(self: &Rc<Self>) -> Result<Option<i64>, DiskError> {
        let mut catalog = self.admin().catalog.lock().await;
        let is_elected = self.elect_where_allowed(&mut catalog).await;
        let (mut amending, topics, shards) =
            (self.amend_roster().await, catalog.snapshot(), self.shared.shard_count());
        let (mut loads, mut changed) = (self.loads(true).await, Vec::new());
        let mut last_wish = None;
        for (log, topic, _) in all_logs(&topics, shards) {
            let (_, wish) = *last_wish.insert(
                last_wish
                    .filter(|&(id, _)| id == log.topic)
                    .unwrap_or_else(|| (log.topic, wish(&amending.roster, topic))),
            );
            let seats = loads.seating.reseat(amending.roster.seats(log), wish, || {
                loads.each.get(&log).copied().unwrap_or_default()
            });
            changed.extend(amending.roster.seat(log, seats).then_some(log));
        }
        if !changed.is_empty() || !amending.is_sure() {
            let logs = amending.is_sure().then_some(changed);
            let committed = amending.commit(false).await;
            amending.tell_shards(logs).await;
            committed?;
        }
        let tasks = self.tasks(&amending.roster, &topics);
        self.steward()
            .jobs
            .borrow_mut()
            .retain(|key, job| job.is_running || tasks.contains_key(key));
        Ok(tasks
            .into_iter()
            .filter_map(|(key, tasks)| self.start_job(key, tasks, &loads))
            .chain((!is_elected).then(|| self.shard.now_ms() + RETRY_MS_MAX))
            .min())
    }

    fn tasks(&self, roster: &Roster, topics: &Snapshot) -> BTreeMap<(u16, DiskId), Tasks> {
        let (mut tasks, up, stores) =
            (BTreeMap::<_, Tasks>::new(), self.shared.disks_up(), self.shared.stores.load());
        for (log, _, shard) in all_logs(topics, self.shared.shard_count()) {
            let Seats { wanted, in_sync, .. } = roster.seats(log);
            // While it is offline, a stale copy may be the best that is left.
            for disk in up.iter().filter(|&disk| up.covers(in_sync) && !in_sync.contains(disk)) {
                if wanted.contains(disk) {
                    tasks.entry((shard, disk)).or_default().joins.push(log);
                } else if stores.get(&disk).is_some_and(|store| store.holds(log)) {
                    tasks.entry((shard, disk)).or_default().discards.push(log);
                }
            }
        }
        tasks
    }

    /// Returns when to try again, if it is too soon.
    fn start_job(
        self: &Rc<Self>,
        key: (u16, DiskId),
        Tasks { mut joins, discards }: Tasks,
        loads: &Loads,
    ) -> Option<i64> {
        let mut jobs = self.steward().jobs.borrow_mut();
        let job = jobs.entry(key).or_default();
        let due_ms = job.retry_ms.max(self.rests_until(key.1));
        if job.is_running || due_ms > self.shard.now_ms() {
            return (!job.is_running).then_some(due_ms);
        }
        job.is_running = true;
        let bytes = |log: &LogId| loads.each.get(log).map_or(0.0, |load| load.bytes);
        joins.sort_by_key(|log| {
            (job.failed.binary_search(log).is_ok(), !log.is_state_log(), bytes(log) as u64)
        });
        let mut total = 0.0;
        let fitting = joins.iter().take(JOB_LOGS_MAX).take_while(|log| {
            total += bytes(log);
            total <= JOB_BYTES_MAX
        });
        let count = fitting.count().max(1);
        joins.truncate(count);
        spawn_local(self.clone().run_job(key, Tasks { joins, discards }));
        None
    }

    async fn run_job(
        self: Rc<Self>,
        (shard, disk): (u16, DiskId),
        Tasks { joins, discards }: Tasks,
    ) {
        let work = async move |broker: Rc<Broker>| {
            let discarded = if discards.is_empty() {
                Ok(())
            } else {
                broker.shard.discard(disk, discards).await
            };
            (
                discarded,
                if joins.is_empty() { Vec::new() } else { broker.shard.join(disk, joins).await },
            )
        };
        let Ok((discarded, joined)) = self.shared.send(shard, work).await.await else { return };
        let (ready, failed): (Vec<_>, Vec<_>) =
            joined.into_iter().partition(|(_, result)| result.is_ok());
        let promoted =
            self.promote(shard, disk, ready.into_iter().map(|(log, _)| log).collect()).await;
        let of_join = failed.first().and_then(|(log, result)| {
            Some(format!("{}: {}", self.shared.name_of(*log), result.as_ref().err()?))
        });
        let failure = of_join
            .or(promoted.err().map(|error| error.to_string()))
            .or(discarded.err().map(|error| error.to_string()));
        if let Some(cause) = failure.as_ref().filter(|_| !self.shard.is_stopping()) {
            let path = self.shared.roster.load().path(disk).to_owned();
            self.stats().report(
                EventKind::Copies,
                format_args!("copying to {path:?} will be tried again: {cause}"),
            );
        }
        let mut jobs = self.steward().jobs.borrow_mut();
        let job = jobs.entry((shard, disk)).or_default();
        let attempts = if failure.is_some() { job.attempts + 1 } else { 0 };
        let retry_ms = if attempts > 0 {
            self.shard.now_ms() + (RETRY_MS << (attempts - 1).min(10)).min(RETRY_MS_MAX)
        } else {
            0
        };
        let mut failed =
            Vec::from_iter(failed.into_iter().map(|(log, _)| log).chain(job.failed.drain(..)));
        failed.sort_unstable();
        failed.dedup();
        *job = Job { is_running: false, failure, attempts, retry_ms, failed };
        self.steward().work.notify_one();
    }

    async fn promote(&self, shard: u16, disk: DiskId, logs: Vec<LogId>) -> Result<(), DiskError> {
        let mut amending = self.amend_roster().await;
        // From here on only this task can detach them.
        let check =
            move |broker: Rc<Broker>| std::future::ready(broker.shard.caught_up(disk, logs));
        let logs = self.shared.send(shard, check).await.await.unwrap_or_default();
        if logs.is_empty() || !self.shared.disks_up().contains(disk) {
            return Ok(());
        }
        for &log in &logs {
            let seats = amending.roster.seats(log);
            amending.roster.seat(log, Seats { in_sync: seats.in_sync.with(disk), ..seats });
        }
        // The copy that they have caught up with may have gone down meanwhile.
        amending.drop_down_disks();
        amending.commit(false).await?;
        let message = format!(
            "{} copies on {:?} have caught up, and are in sync",
            logs.len(),
            amending.roster.path(disk)
        );
        self.stats().report(EventKind::Copies, message);
        amending.tell_shards(None).await;
        Ok(())
    }
}
