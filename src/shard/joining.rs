//! Brings copies up to date on a disk, and removes those that are no longer wanted there.
//!
//! A copy is attached at a new segment, so it never has to chase the end of the log. The sealed
//! segments that it lacks are then copied in, one at a time.

use std::rc::Rc;
use std::time::Duration;

use tokio::time::sleep;

use super::lane::Lane;
use super::pacing::pace;
use super::replica::{Replica, Role};
use super::{Partition, Shard};
use crate::log::{AppendError, DiskId, Epochs, LogId, Segment, Store, Transfer, Update};
use crate::stats::Counter;

const POLL: Duration = Duration::from_millis(5);

#[derive(Debug, thiserror::Error)]
pub enum CopyError {
    #[error(transparent)]
    Log(#[from] AppendError),
    #[error(transparent)]
    Io(#[from] std::io::Error),
}

impl Lane {
    /// Waits until every detached copy has been saved, after which only the checkpoint knows it.
    pub async fn finish_detached(self: &Rc<Self>) -> Result<(), AppendError> {
        let is_waiting =
            || self.dirty.borrow().iter().any(|replica| replica.frozen.borrow().is_some());
        while is_waiting() {
            self.attempt_checkpoint().await?;
            if is_waiting() {
                sleep(POLL).await;
            }
        }
        Ok(())
    }
}

impl Shard {
    /// Those that succeed stay attached, and have every record that the leading copy has.
    pub async fn join(
        self: &Rc<Self>,
        disk: DiskId,
        logs: Vec<LogId>,
    ) -> Vec<(LogId, Result<(), String>)> {
        let partitions = Vec::from_iter(logs.iter().filter_map(|&log| self.partition(log).ok()));
        let (lane, mut results) = (self.lane(disk), Vec::new());
        let mut shared =
            async { self.attach(lane.as_ref().ok_or(AppendError::Offline)?, &partitions).await }
                .await;
        for partition in &partitions {
            let filled = async {
                shared.clone()?;
                self.fill(partition, &partition.replica_on(disk).ok_or(AppendError::Busy)?).await
            };
            results.push((partition.id, filled.await.map_err(|error| error.to_string())));
        }
        if let (Ok(()), Some(lane)) = (&shared, &lane) {
            shared = lane.attempt_checkpoint().await;
        }
        for (partition, (_, result)) in partitions.iter().zip(&mut results) {
            *result = result.clone().and(shared.clone().map_err(|error| error.to_string()));
            let is_left = |replica: &Replica| {
                replica.lane.store.disk == disk && replica.role.get() == Role::Filled
            };
            match result {
                Ok(()) => partition
                    .replicas()
                    .iter()
                    .filter(|replica| is_left(replica))
                    .for_each(|replica| replica.role.set(Role::CaughtUp)),
                Err(_) => partition.detach_if(|replica| {
                    is_left(replica)
                        || (replica.lane.store.disk == disk && replica.role.get() == Role::Joining)
                }),
            }
            partition.advance(self.now_ms());
        }
        results
    }

    /// Those of `logs` whose copy on `disk` has caught up and is still attached.
    pub fn caught_up(&self, disk: DiskId, mut logs: Vec<LogId>) -> Vec<LogId> {
        let partitions = self.partitions.borrow();
        logs.retain(|log| {
            partitions
                .get(log)
                .filter(|partition| partition.check_open().is_ok())
                .and_then(|partition| partition.replica_on(disk))
                .is_some_and(|replica| replica.role.get() == Role::CaughtUp)
        });
        logs
    }

    async fn attach(
        self: &Rc<Self>,
        lane: &Rc<Lane>,
        partitions: &[Rc<Partition>],
    ) -> Result<(), AppendError> {
        let new = Vec::from_iter(
            partitions.iter().filter(|partition| partition.replica_on(lane.store.disk).is_none()),
        );
        lane.finish_detached().await?;
        let standing = |partition: &&Rc<Partition>| {
            let sequencer = partition.sequencer.borrow();
            (partition.id, Some((sequencer.epochs.clone(), sequencer.next_offset)))
        };
        let leaders =
            Vec::from_iter(new.iter().filter(|partition| !partition.is_deleted()).map(standing));
        self.begin_joining(lane, leaders).await?;
        if self.stopping.get() {
            return Err(AppendError::Stopping);
        }
        for partition in new.into_iter().filter(|partition| !partition.is_deleted()) {
            partition.attach(lane, self.now_ms()).mark_altered();
        }
        for partition in partitions {
            // One that fails shows again when it is filled.
            let _ = partition.all_accepted().on_terms(Some(1)).await;
        }
        lane.attempt_checkpoint().await
    }

    async fn begin_joining(
        self: &Rc<Self>,
        lane: &Rc<Lane>,
        logs: Vec<(LogId, Option<(Epochs, i64)>)>,
    ) -> Result<(), AppendError> {
        // A compaction, a mend or a sweep that began while a copy was attached still uses its files.
        for (log, _) in &logs {
            let partition = self.partitions.borrow().get(log).cloned();
            if let Some(partition) = partition {
                drop(partition.files_turn.lock().await);
            }
        }
        // So does the sweep of a stop, which takes no turn.
        if self.stopping.get() {
            return Err(AppendError::Stopping);
        }
        self.edit_undeleted(lane, logs, |&(log, _)| log, |store, logs| store.begin_joining(&logs))
            .await
    }

    /// Edits the disk's checkpoint in its turn. The logs of deleted topics are left to the purge,
    /// which may have let go of them for good.
    async fn edit_undeleted<T: Send + 'static>(
        self: &Rc<Self>,
        lane: &Rc<Lane>,
        mut items: Vec<T>,
        log_of: fn(&T) -> LogId,
        edit: fn(&Store, Vec<T>) -> std::io::Result<()>,
    ) -> Result<(), AppendError> {
        let shard = self.clone();
        let in_turn = async move |lane: Rc<Lane>| {
            lane.outlast_readers().await;
            let _turn = lane.urgent_checkpoint_turn().await;
            items.retain(|item| shard.directory.seats(log_of(item)).is_some());
            lane.run(move |store| edit(store, items)).await.map_err(|error| lane.trouble(error))
        };
        lane.attempt(in_turn).await?
    }

    async fn fill(
        &self,
        partition: &Rc<Partition>,
        replica: &Rc<Replica>,
    ) -> Result<(), CopyError> {
        let (mut from, mut edition) = (0, partition.edition.get());
        while replica.role.get() == Role::Joining {
            // One at a time bounds what copying takes of the disk.
            let _disk_turn = replica.lane.store.transfer_turn.lock().await;
            let _files = partition.files_turn.lock().await;
            self.may_copy(replica)?;
            if std::mem::replace(&mut edition, partition.edition.get()) != edition {
                from = 0;
            }
            let source = partition.leader();
            let missing = {
                let (theirs, ours) = (source.copy.borrow(), replica.copy.borrow());
                let sealed = theirs.sealed_from(from.max(partition.start_offset()));
                sealed
                    .iter()
                    .find(|segment| !Transfer::is_needless(segment, ours.segments()))
                    .map(|segment| segment.end.offset)
            };
            let Some(end) = missing else {
                let (mut ours, theirs) = (replica.copy.borrow_mut(), source.copy.borrow());
                (ours.cleaning, ours.standing.joining) = (theirs.cleaning.clone(), false);
                replica.role.set(Role::Filled);
                replica.unretired.set(true);
                replica.mark_altered();
                self.agenda.touch(&replica.partition.upgrade().expect("the caller holds it"));
                break;
            };
            for copy in [&source, replica] {
                partition.settle_below(copy, end).await?;
                self.may_copy(replica)?;
            }
            let segment = source.copy.borrow().sealed_from(end - 1)[0].clone();
            // The copy that could mend it may be the one that this is to replace.
            if partition.replicas().iter().filter(|other| other.is_in_sync()).count() > 1 {
                self.scrub_segment(partition, &source, segment.base_offset, false).await?;
            }
            self.ship(&source, replica, &segment, |lane| lane.knobs.get().move_rate).await?;
            replica.lane.replace(replica, segment);
            replica.unretired.set(true);
            replica.partition.upgrade().inspect(|partition| self.agenda.touch(partition));
            from = end;
        }
        Ok(())
    }

    fn may_copy(&self, replica: &Replica) -> Result<(), AppendError> {
        match () {
            () if self.stopping.get() => Err(AppendError::Stopping),
            () if replica.lane.store.health.has_failed() => Err(AppendError::DiskFailed),
            () if !replica.is_attached() => Err(AppendError::Busy),
            () => Ok(()),
        }
    }

    /// Copies a durable segment of `source` to the disk of `target`, which does not list it yet. The
    /// caller holds the partition's turn for its files.
    pub(super) async fn ship(
        &self,
        source: &Replica,
        target: &Replica,
        segment: &Segment,
        rate: impl Fn(&Lane) -> Option<u64>,
    ) -> Result<(), CopyError> {
        let mut transfer =
            Transfer::new(target.log, segment.clone(), target.copy.borrow().segments());
        let needed = (segment.end.position - transfer.position()) as i64;
        if target.role.get() == Role::Joining
            && !target.log.is_state_log()
            && target.lane.store.budget.room() < needed
        {
            return Err(AppendError::DiskFull.into());
        }
        loop {
            let began = tokio::time::Instant::now();
            let (load, mut reading) = source
                .lane
                .attempt_in_background(move |store| (transfer.read(store), transfer))
                .await?;
            let load = load?;
            let bytes = load.bytes.len() as u64;
            let written;
            (written, transfer) = target
                .lane
                .attempt_in_background(move |store| (reading.write(store, load, true), reading))
                .await?;
            let is_whole = written.map_err(|error| target.lane.trouble(error))?;
            self.stats.add(Counter::CopiedBytes, bytes);
            target.received_bytes.set(if is_whole { 0 } else { transfer.position() });
            pace(began, bytes, || rate(&target.lane), || self.may_copy(target)).await?;
            if is_whole {
                return Ok(());
            }
        }
    }

    /// Removes the disk's copies of `logs`, but for those that are attached.
    pub async fn discard(
        self: &Rc<Self>,
        disk: DiskId,
        mut logs: Vec<LogId>,
    ) -> Result<(), AppendError> {
        let lane = self.lane(disk).ok_or(AppendError::Offline)?;
        logs.retain(|log| {
            self.partitions
                .borrow()
                .get(log)
                .is_none_or(|partition| partition.replica_on(disk).is_none())
        });
        lane.finish_detached().await?;
        // In this order a crash leaves nothing that looks like damage, and no round brings a copy back.
        let emptied = Vec::from_iter(logs.iter().map(|&log| (log, None)));
        self.begin_joining(&lane, emptied).await?;
        lane.attempt_checkpoint().await?;
        let remove = |store: &Store, logs: Vec<LogId>| {
            store.remove_logs(&logs)?;
            store.save(Update { removed: logs, ..Update::default() }, &[], true)
        };
        self.edit_undeleted(&lane, logs, |&log| log, remove).await
    }
}
