//! Brings the copies to where settings and operators want them. All that it needs is in the roster
//! and on the disks, so after a crash it simply goes on.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use tokio::task::spawn_local;
use tokio::time::timeout;

use super::loads::Loads;
use super::{DiskError, wish};
use crate::broker::Broker;
use crate::broker::logs::all_logs;
use crate::catalog::Snapshot;
use crate::log::{DiskId, LogId, Seats};
use crate::placement::Roster;
use crate::stats::EventKind;

/// Copies that catch up together share their checkpoints, and come into sync together.
const JOB_LOGS_MAX: usize = 1024;
const JOB_BYTES_MAX: f64 = (256 << 20) as f64;
const RETRY_MS: i64 = 1000;
const RETRY_MS_MAX: i64 = 60_000;

#[derive(Default)]
pub(super) struct Job {
    pub is_running: bool,
    pub failure: Option<String>,
    attempts: u32,
    retry_ms: i64,
    /// Those that failed go last, so that they cannot hold up the others.
    failed: Vec<LogId>,
}

#[derive(Default)]
struct Tasks {
    joins: Vec<LogId>,
    discards: Vec<LogId>,
}

impl Broker {
    /// For topics of which no disk has anything left. If it fails, the roster is only longer.
    pub(in crate::broker) async fn unseat(&self, topics: &BTreeSet<uuid::Uuid>) {
        let mut amending = self.amend_roster().await;
        if topics.iter().filter(|&&topic| amending.roster.forget_topic(topic)).count() > 0
            && amending.commit().await.is_err()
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
            let seats = loads.reseat(log, amending.roster.seats(log), wish);
            changed.extend(amending.roster.seat(log, seats).then_some(log));
        }
        if !changed.is_empty() || !amending.is_sure() {
            let logs = amending.is_sure().then_some(changed);
            let committed = amending.commit().await;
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
        let bytes = |log: &LogId| loads.of(*log).bytes;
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
        amending.commit().await?;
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
