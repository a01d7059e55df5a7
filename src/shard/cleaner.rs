//! Runs compactions: one at a time on a disk, at low priority and within an I/O budget. Each is a
//! task of its own, so one that fails holds up no other, and is tried again later.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use tokio::task::spawn_local;
use tokio::time::{Instant, sleep_until};

use super::lane::Lane;
use super::partition::Replica;
use super::{Partition, Shard};
use crate::log::{Amount, AppendError, Compaction, CompactionError, LogId, Step, Tally};
use crate::stats::{Counter, EventKind};

const RETRY_MS_MIN: i64 = 5_000;
const RETRY_MS_MAX: i64 = 600_000;
/// A run that waits for its budget notices a stop or a new budget this soon.
const PAUSE_MAX: Duration = Duration::from_millis(200);

/// The compactions of one lane that are waiting, running or failing.
#[derive(Default)]
pub(super) struct Cleaner(RefCell<FxHashMap<LogId, CleanerFacts>>);

/// One partition's compaction, as an operator sees it.
#[derive(Clone, Debug, Default)]
pub struct CleanerFacts {
    /// Runs that are waiting for their turn, or have it.
    pub runs: usize,
    /// Bytes done and in all, of the run that has its turn.
    pub progress: Option<(u64, u64)>,
    pub failure: Option<Failure>,
}

#[derive(Clone, Debug)]
pub struct Failure {
    pub cause: String,
    /// In a row.
    pub attempts: u32,
    retry_ms: i64,
}

/// What a compaction that was asked for did to one partition.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Compacted {
    pub before: Amount,
    pub after: Amount,
    /// Offsets that it had to leave as they are, for `min.compaction.lag.ms` and for an open transaction.
    pub held_by_lag: i64,
    pub held_by_transaction: i64,
}

#[derive(Debug, thiserror::Error)]
pub enum CleanerError {
    #[error("its cleanup.policy does not include compact")]
    NotCompacted,
    #[error(transparent)]
    Log(#[from] AppendError),
    #[error(transparent)]
    Run(#[from] CompactionError),
}

impl Cleaner {
    fn edit<T>(&self, log: LogId, edit: impl FnOnce(&mut CleanerFacts) -> T) -> T {
        let mut all = self.0.borrow_mut();
        let facts = all.entry(log).or_default();
        let result = edit(facts);
        if facts.runs == 0 && facts.failure.is_none() {
            all.remove(&log);
        }
        result
    }

    pub fn forget(&self, log: LogId) {
        self.edit(log, |facts| facts.failure = None);
    }
}

impl Shard {
    pub fn cleaner_facts(&self) -> Vec<(LogId, CleanerFacts)> {
        self.lanes.iter().flat_map(|lane| lane.cleaner.0.borrow().clone()).collect()
    }

    /// Starts a run if one is `wanted` and may start. Otherwise returns when it may.
    pub(super) fn clean_if(
        self: &Rc<Self>,
        wanted: bool,
        partition: &Rc<Partition>,
        replica: &Rc<Replica>,
        now_ms: i64,
    ) -> Option<i64> {
        let cleaner = &self.lanes[replica.disk.0].cleaner;
        let known = cleaner
            .0
            .borrow()
            .get(&replica.log)
            .map(|facts| (facts.runs, facts.failure.as_ref().map(|f| f.retry_ms)));
        match known {
            Some((1.., _)) => {}
            Some(_) if !wanted => cleaner.forget(replica.log),
            Some((_, Some(retry_ms))) if retry_ms > now_ms => return Some(retry_ms),
            _ if wanted => drop(spawn_local(self.clean(partition, replica, false))),
            _ => {}
        }
        None
    }

    /// Compacts all that each log holds now, whatever its dirty ratio. The results are durable.
    pub async fn compact(
        self: &Rc<Self>,
        logs: Vec<LogId>,
    ) -> Vec<Result<Compacted, CleanerError>> {
        let (mut runs, mut partitions) = (Vec::new(), Vec::new());
        for log in logs {
            runs.push(self.partition(log).map(|partition| {
                let (end, shard) = (partition.all_accepted(), self.clone());
                let end_offset = end.offset();
                partition.roll(self.clock.now_ms());
                partitions.extend((end_offset > 0).then(|| partition.clone()));
                spawn_local(async move {
                    end.await?;
                    shard.compact_copies(&partition, end_offset).await
                })
            }));
        }
        let mut results = Vec::new();
        for run in runs {
            results.push(match run {
                Some(task) => task.await.unwrap_or(Err(AppendError::Stopping.into())),
                None => Err(AppendError::UnknownPartition.into()),
            });
        }
        let saved = self.retire(&partitions, false).await;
        results
            .into_iter()
            .map(|result| result.and_then(|done| Ok(saved.clone().map(|()| done)?)))
            .collect()
    }

    async fn compact_copies(
        self: &Rc<Self>,
        partition: &Rc<Partition>,
        end_offset: i64,
    ) -> Result<Compacted, CleanerError> {
        let mut tally = Tally::default();
        for replica in partition.replicas.iter().rev() {
            tally = self.clean(partition, replica, true).await?;
        }
        let clean_offset = partition.leader().copy.borrow().cleaning.clean_offset();
        let held = (end_offset - clean_offset.max(partition.start_offset())).max(0);
        let by_transaction = if partition.stable_offset() < end_offset { held } else { 0 };
        let Tally { before, after, .. } = tally;
        Ok(Compacted {
            before,
            after,
            held_by_lag: held - by_transaction,
            held_by_transaction: by_transaction,
        })
    }

    /// The run counts as waiting as soon as this returns.
    fn clean(
        self: &Rc<Self>,
        partition: &Rc<Partition>,
        replica: &Rc<Replica>,
        forced: bool,
    ) -> impl Future<Output = Result<Tally, CleanerError>> + use<> {
        let (shard, partition, replica) = (self.clone(), partition.clone(), replica.clone());
        let lane = self.lanes[replica.disk.0].clone();
        lane.cleaner.edit(replica.log, |facts| facts.runs += 1);
        async move {
            let _disk_turn = lane.store.compaction_turn.lock().await;
            let files_turn = replica.files_turn.lock().await;
            let started = Instant::now();
            let result = shard.run_compaction(&lane, &partition, &replica, forced).await;
            drop(files_turn);
            // What it has replaced, or a draft that it has left, goes at the next look.
            replica.unretired.set(true);
            shard.agenda.touch(&partition);
            shard.conclude(&lane, replica.log, &result, started.elapsed());
            result
        }
    }

    fn conclude(
        &self,
        lane: &Lane,
        log: LogId,
        result: &Result<Tally, CleanerError>,
        took: Duration,
    ) {
        let (name, now_ms) = (self.directory.name(log), self.clock.now_ms());
        let cause = match result {
            Ok(Tally { before, after, total_bytes: 1.., .. }) => {
                self.stats.add(Counter::Compactions, 1);
                self.stats.add(Counter::CompactedRecords, before.records - after.records);
                let show = |amount: &Amount| {
                    format!("{} records ({})", amount.records, bytesize::ByteSize(amount.bytes))
                };
                let message = format!(
                    "{name} was compacted from {} to {} in {took:.1?}",
                    show(before),
                    show(after)
                );
                self.stats.report(EventKind::Compaction, message);
                None
            }
            Ok(_)
            | Err(
                CleanerError::NotCompacted
                | CleanerError::Log(AppendError::Stopping | AppendError::UnknownPartition),
            ) => None,
            Err(error) => {
                self.stats.add(Counter::FailedCompactions, 1);
                self.stats.report(
                    EventKind::CompactionFailed,
                    format_args!("{name} cannot be compacted: {error}"),
                );
                Some(error.to_string())
            }
        };
        lane.cleaner.edit(log, |facts| {
            let attempts = facts.failure.as_ref().map_or(0, |failure| failure.attempts) + 1;
            let retry_ms = now_ms + (RETRY_MS_MIN << (attempts - 1).min(10)).min(RETRY_MS_MAX);
            let failure = cause.map(|cause| Failure { cause, attempts, retry_ms });
            *facts = CleanerFacts { runs: facts.runs - 1, progress: None, failure };
        });
    }

    async fn run_compaction(
        &self,
        lane: &Lane,
        partition: &Partition,
        replica: &Rc<Replica>,
        forced: bool,
    ) -> Result<Tally, CleanerError> {
        let Some(mut run) = self.plan_compaction(lane, partition, replica, forced).await? else {
            return Ok(Tally::default());
        };
        let show = |Tally { done_bytes, total_bytes, .. }| {
            lane.cleaner.edit(replica.log, |facts| facts.progress = Some((done_bytes, total_bytes)))
        };
        show(run.tally);
        let mut replaced_bytes = 0;
        loop {
            let (began, before, stats) = (Instant::now(), run.tally, self.stats.clone());
            let step;
            (step, run) = lane.run_in_background(move |store| (run.step(store, &stats), run)).await;
            show(run.tally);
            self.may_clean(lane, replica)?;
            match step? {
                Step::Working => {}
                Step::Replace(segment) => {
                    replaced_bytes += lane.replace(replica, segment);
                    // Small ones wait for the keeper, whose one checkpoint serves many partitions.
                    if replaced_bytes >= lane.store.tuning.journal_file_bytes {
                        replaced_bytes = 0;
                        lane.retire_compacted(replica).await?;
                    }
                }
                Step::Done(cleaned) => {
                    replica.copy.borrow_mut().cleaning.conclude(&cleaned, self.clock.now_ms());
                    return Ok(run.tally);
                }
            }
            let moved = (run.tally.moved_bytes - before.moved_bytes) as f64;
            let due = || {
                lane.knobs
                    .get()
                    .compaction_rate
                    .map(|rate| began + Duration::from_secs_f64(moved / rate as f64))
            };
            while let Some(due) = due().filter(|&due| due > Instant::now()) {
                sleep_until(due.min(Instant::now() + PAUSE_MAX)).await;
                self.may_clean(lane, replica)?;
            }
        }
    }

    async fn plan_compaction(
        &self,
        lane: &Lane,
        partition: &Partition,
        replica: &Replica,
        forced: bool,
    ) -> Result<Option<Compaction>, CleanerError> {
        self.may_clean(lane, replica)?;
        let settings = self.directory.settings(replica.log).ok_or(AppendError::UnknownPartition)?;
        let (moment, memory) = (self.clock.moment(), lane.knobs.get().compaction_memory);
        let run = partition.upkeep(replica, &settings, &moment, |log| {
            let new = || Compaction::new(replica.log, log, &partition.sequencer.borrow(), memory);
            (forced || log.wants_compaction()).then(new).flatten()
        });
        if run.as_ref().is_some_and(|run| !replica.copy.borrow().is_settled_below(run.end_offset()))
        {
            lane.checkpoint().await?;
            self.may_clean(lane, replica)?;
        }
        Ok(run)
    }

    fn may_clean(&self, lane: &Lane, replica: &Replica) -> Result<(), CleanerError> {
        let settings = self.directory.settings(replica.log).filter(|_| !replica.deleted.get());
        match settings {
            _ if self.stopping.get() => Err(AppendError::Stopping.into()),
            _ if lane.store.has_failed() => {
                Err(lane.trouble(std::io::Error::other("a write or a sync failed")).into())
            }
            None => Err(AppendError::UnknownPartition.into()),
            Some(settings) if !settings.compact => Err(CleanerError::NotCompacted),
            Some(_) => Ok(()),
        }
    }
}
