//! Runs compactions: one at a time on a disk, at low priority and within an I/O budget. Each is a
//! task of its own, so one that fails holds up no other, and is tried again later.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use tokio::task::spawn_local;
use tokio::time::Instant;

use super::joining::CopyError;
use super::pacing::pace;
use super::replica::{Replica, Role};
use super::{Partition, Shard};
use crate::log::{
    Amount, AppendError, Compaction, CompactionError, LogId, Segment, Step, Tally, Upkeep,
};
use crate::stats::{Counter, EventKind};

const RETRY_MS_MIN: i64 = 5_000;
const RETRY_MS_MAX: i64 = 600_000;

/// The compactions of one shard that are waiting, running or failing.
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
    /// Offsets that it had to leave as they are, for `min.compaction.lag.ms`, an open transaction or an uplink.
    pub held_by_lag: i64,
    pub held_by_transaction: i64,
    pub held_by_uplink: i64,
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

impl Partition {
    pub(super) fn is_short_of_room(&self) -> bool {
        self.replicas.borrow().iter().any(|replica| replica.lane.store.budget.is_short())
    }

    pub(super) fn wants_compaction(&self, log: &Upkeep) -> bool {
        log.wants_compaction() || (self.is_short_of_room() && log.wants_compaction_for_room())
    }

    /// The copies that lack no segment, and so must follow a compaction.
    fn whole_copies(&self) -> impl Iterator<Item = Rc<Replica>> + use<> {
        self.replicas().into_iter().filter(|replica| replica.role.get() > Role::Joining)
    }
}

impl Shard {
    pub fn cleaner_facts(&self) -> Vec<(LogId, CleanerFacts)> {
        self.cleaner.0.borrow().clone().into_iter().collect()
    }

    /// Starts a run if one is `wanted` and may start. Otherwise returns when it may.
    pub(super) fn clean_if(
        self: &Rc<Self>,
        wanted: bool,
        partition: &Rc<Partition>,
        now_ms: i64,
    ) -> Option<i64> {
        let known = self
            .cleaner
            .0
            .borrow()
            .get(&partition.id)
            .map(|facts| (facts.runs, facts.failure.as_ref().map(|f| f.retry_ms)));
        match known {
            Some((1.., _)) => {}
            Some(_) if !wanted => self.cleaner.forget(partition.id),
            Some((_, Some(retry_ms))) if retry_ms > now_ms => return Some(retry_ms),
            _ if wanted => drop(spawn_local(self.clean(partition, false))),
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
                    shard.compact_up_to(&partition, end_offset).await
                })
            }));
        }
        let mut results = Vec::new();
        for run in runs {
            results.push(match run {
                Ok(task) => task.await.unwrap_or(Err(AppendError::Stopping.into())),
                Err(error) => Err(error.into()),
            });
        }
        let saved = self.retire(&partitions, false).await;
        results
            .into_iter()
            .map(|result| result.and_then(|done| Ok(saved.clone().map(|()| done)?)))
            .collect()
    }

    async fn compact_up_to(
        self: &Rc<Self>,
        partition: &Rc<Partition>,
        end_offset: i64,
    ) -> Result<Compacted, CleanerError> {
        let tally = self.clean(partition, true).await?;
        let clean_offset = partition.leader().copy.borrow().cleaning.clean_offset();
        let held = (end_offset - clean_offset.max(partition.start_offset())).max(0);
        let by_transaction = if partition.stable_offset() < end_offset { held } else { 0 };
        let by_uplink =
            if self.held_from(partition) < end_offset { held - by_transaction } else { 0 };
        let Tally { before, after, .. } = tally;
        Ok(Compacted {
            before,
            after,
            held_by_lag: held - by_transaction - by_uplink,
            held_by_uplink: by_uplink,
            held_by_transaction: by_transaction,
        })
    }

    /// The run counts as waiting as soon as this returns.
    fn clean(
        self: &Rc<Self>,
        partition: &Rc<Partition>,
        forced: bool,
    ) -> impl Future<Output = Result<Tally, CleanerError>> + use<> {
        let (shard, partition) = (self.clone(), partition.clone());
        self.cleaner.edit(partition.id, |facts| facts.runs += 1);
        async move {
            let leader = partition.leader();
            let _disk_turn = leader.lane.store.compaction_turn.lock().await;
            let files_turn = partition.files_turn.lock().await;
            let started = Instant::now();
            let result = shard.run_compaction(&partition, &leader, forced).await;
            drop(files_turn);
            // What it has replaced, or a draft that it has left, goes at the next look.
            partition.replicas().iter().for_each(|replica| replica.unretired.set(true));
            shard.agenda.touch(&partition);
            shard.conclude(partition.id, &result, started.elapsed());
            result
        }
    }

    fn conclude(&self, log: LogId, result: &Result<Tally, CleanerError>, took: Duration) {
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
                | CleanerError::Log(
                    AppendError::Stopping | AppendError::UnknownPartition | AppendError::Busy,
                ),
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
        self.cleaner.edit(log, |facts| {
            let attempts = facts.failure.as_ref().map_or(0, |failure| failure.attempts) + 1;
            let retry_ms = now_ms + (RETRY_MS_MIN << (attempts - 1).min(10)).min(RETRY_MS_MAX);
            let failure = cause.map(|cause| Failure { cause, attempts, retry_ms });
            *facts = CleanerFacts { runs: facts.runs - 1, progress: None, failure };
        });
    }

    async fn run_compaction(
        &self,
        partition: &Rc<Partition>,
        leader: &Rc<Replica>,
        forced: bool,
    ) -> Result<Tally, CleanerError> {
        let Some(mut run) = self.plan_compaction(partition, leader, forced).await? else {
            return Ok(Tally::default());
        };
        let show = |Tally { done_bytes, total_bytes, .. }| {
            self.cleaner
                .edit(partition.id, |facts| facts.progress = Some((done_bytes, total_bytes)))
        };
        show(run.tally);
        let mut replaced_bytes = 0;
        loop {
            let (began, before, stats) = (Instant::now(), run.tally, self.stats.clone());
            let step;
            (step, run) = leader
                .lane
                .attempt_in_background(move |store| (run.step(store, &stats), run))
                .await?;
            show(run.tally);
            self.may_clean(leader)?;
            match step? {
                Step::Working => {}
                Step::Replace(segment) => {
                    replaced_bytes += self.replace_everywhere(partition, leader, segment).await?;
                    // Small ones wait for the keeper, whose one checkpoint serves many partitions.
                    if replaced_bytes >= leader.lane.store.tuning.journal_file_bytes
                        || partition.is_short_of_room()
                    {
                        replaced_bytes = 0;
                        self.retire_copies(std::iter::once((&**partition, true)), false, false)
                            .await?;
                    }
                }
                Step::Done(cleaned) => {
                    let now_ms = self.clock.now_ms();
                    partition.whole_copies().for_each(|replica| {
                        replica.copy.borrow_mut().cleaning.conclude(&cleaned, now_ms)
                    });
                    return Ok(run.tally);
                }
            }
            let moved = run.tally.moved_bytes - before.moved_bytes;
            pace(began, moved, || self.knobs.get().compaction_rate, || self.may_clean(leader))
                .await?;
        }
    }

    /// The other copies are sent the leader's new segment, so that all stay the same. Returns the
    /// size of what it replaces.
    async fn replace_everywhere(
        &self,
        partition: &Partition,
        leader: &Rc<Replica>,
        segment: Segment,
    ) -> Result<u64, CleanerError> {
        for other in partition.whole_copies().filter(|other| !Rc::ptr_eq(other, leader)) {
            match self.ship(leader, &other, &segment, |lane| lane.knobs.get().compaction_rate).await
            {
                Err(CopyError::Log(error)) if other.is_attached() => return Err(error.into()),
                Err(CopyError::Io(error)) => return Err(CompactionError::Io(error).into()),
                _ => self.may_clean(leader)?,
            }
        }
        partition.edition.update(|edition| edition.wrapping_add(1));
        let replace = |replica: Rc<Replica>| {
            replica.copy.borrow_mut().cleaning.note_rewritten(segment.end.offset);
            replica.lane.replace(&replica, segment.clone())
        };
        Ok(partition.whole_copies().map(replace).max().unwrap_or(0))
    }

    async fn plan_compaction(
        &self,
        partition: &Rc<Partition>,
        leader: &Rc<Replica>,
        forced: bool,
    ) -> Result<Option<Compaction>, CleanerError> {
        self.may_clean(leader)?;
        let mut settings =
            self.directory.settings(partition.id).ok_or(AppendError::UnknownPartition)?;
        settings.segment_bytes =
            settings.segment_bytes.min(leader.lane.store.budget.small_segment_bytes());
        let (moment, memory) = (self.clock.moment(), self.knobs.get().compaction_memory);
        let run = self.upkeep(partition, &settings, &moment, |log| {
            let new = || Compaction::new(partition.id, log, &partition.sequencer.borrow(), memory);
            (forced || partition.wants_compaction(log)).then(new).flatten()
        });
        for replica in partition.whole_copies() {
            partition
                .settle_below(&replica, run.as_ref().map_or(i64::MIN, Compaction::end_offset))
                .await?;
            self.may_clean(leader)?;
        }
        Ok(run)
    }

    fn may_clean(&self, leader: &Replica) -> Result<(), CleanerError> {
        match self.directory.settings(leader.log).filter(|_| !leader.deleted.get()) {
            _ if self.stopping.get() => Err(AppendError::Stopping.into()),
            _ if leader.lane.store.has_failed() => {
                Err(leader.lane.trouble(std::io::Error::other("a write or a sync failed")).into())
            }
            None => Err(AppendError::UnknownPartition.into()),
            Some(_) if !leader.is_attached() => Err(AppendError::Busy.into()),
            Some(settings) if !settings.compact => Err(CleanerError::NotCompacted),
            Some(_) => Ok(()),
        }
    }
}
