//! Keeps each partition's copies in step with the roster, and hands partitions between shards.

use std::rc::Rc;
use std::sync::Arc;

use super::lane::Lane;
use super::partition::Intake;
use super::replica::Replica;
use super::{Partition, Shard};
use crate::log::{AppendError, DiskId, DiskSet, LogId, LogState, Seats, Store};
use crate::stats::Pace;

/// A partition on its way to another shard. All that it has accepted is checkpointed.
pub struct Handover {
    log: LogId,
    copies: Vec<(DiskId, LogState)>,
    seats: Seats,
    intake: Intake,
    pace: Pace,
    edition: u32,
}

impl Shard {
    pub fn add_disk(&self, store: Arc<Store>) {
        let disk = store.disk;
        if self.lane(disk).is_some_and(|lane| Arc::ptr_eq(&lane.store, &store)) {
            return;
        }
        let lane = Lane::start(
            self.index,
            store,
            &self.io,
            self.stats.clone(),
            self.knobs.get(),
            self.agenda.clone(),
        );
        self.lanes.borrow_mut().insert(disk, lane);
        self.loaded_all.set(false);
        self.review();
    }

    /// Lets go of a failed disk. The partitions that cannot do without it are offline until it is back.
    pub fn remove_disk(&self, disk: DiskId) {
        let needs_it =
            |_: &LogId, partition: &mut Rc<Partition>| partition.replica_on(disk).is_some();
        for (_, partition) in Vec::from_iter(self.partitions.borrow_mut().extract_if(needs_it)) {
            partition.detach_if(|replica| replica.lane.store.disk != disk && !replica.is_in_sync());
            partition.replicas().iter().for_each(|replica| replica.freeze(&partition));
            self.let_go(&partition, AppendError::Offline);
        }
        self.lanes.borrow_mut().remove(&disk).inspect(|lane| lane.shut());
    }

    /// Follows the roster and the health of the disks, for `logs` or for all. Unless it `is_sure`, a
    /// later version of the roster may be on some disk.
    pub fn follow(&self, logs: Option<&[LogId]>, is_sure: bool) {
        let (loaded, now_ms) = (self.partitions.borrow(), self.now_ms());
        let follow = |partition: &Rc<Partition>| {
            if let Some(seats) = self.directory.seats(partition.id) {
                partition.follow(seats, is_sure, now_ms);
            }
        };
        match logs {
            Some(logs) => logs.iter().filter_map(|log| loaded.get(log)).for_each(follow),
            None => loaded.values().for_each(follow),
        }
    }

    /// Nothing may be sent to the partition from the start of this until it has been taken over.
    pub async fn hand_over(&self, log: LogId) -> Result<Handover, AppendError> {
        self.load_all().await;
        let partition = self.partition(log)?;
        let _files = partition.files_turn.try_lock().or(Err(AppendError::Busy))?;
        partition.all_accepted().await?;
        loop {
            let replicas = partition.replicas();
            if partition.is_deleted() || replicas.iter().any(|replica| !replica.is_in_sync()) {
                return Err(AppendError::Busy);
            }
            // Another shard may later write to a disk that this one has a detached copy on.
            let unsaved = self.lanes().into_iter().find(|lane| {
                let is_due = |replica: &&Rc<Replica>| replica.log == log;
                lane.dirty.borrow().iter().find(is_due).is_some() && !lane.store.health.has_failed()
            });
            match (unsaved, replicas.into_iter().find(|replica| replica.unretired.get())) {
                (Some(lane), _) => lane.attempt_checkpoint().await?,
                (None, Some(replica)) => {
                    replica
                        .lane
                        .clone()
                        .attempt(async |lane| lane.retire(vec![(replica, true)], true).await)
                        .await??
                }
                (None, None) => break,
            }
        }
        let state = |replica: &Rc<Replica>| {
            (
                replica.lane.store.disk,
                replica.copy.borrow().state(partition.sequencer.borrow().clone()),
            )
        };
        let handover = Handover {
            log,
            copies: partition.replicas().iter().map(state).collect(),
            seats: partition.seats.get(),
            intake: partition.intake.get(),
            pace: partition.pace.get(),
            edition: partition.edition.get(),
        };
        self.partitions.borrow_mut().remove(&log);
        self.given_away.borrow_mut().insert(log);
        self.let_go(&partition, AppendError::Stopping);
        Ok(handover)
    }

    /// No disk may have been removed since the handover.
    pub fn take_over(&self, Handover { log, copies, seats, intake, pace, edition }: Handover) {
        let copies = copies
            .into_iter()
            .map(|(disk, state)| (self.lane(disk).expect("the disk is there"), state));
        let partition = Partition::new(log, copies, seats, self.now_ms());
        partition.intake.set(intake);
        partition.pace.set(pace);
        partition.edition.set(edition);
        self.given_away.borrow_mut().remove(&log);
        self.partitions.borrow_mut().insert(log, partition);
    }

    /// Readies the best of an offline partition's copies to lead, and says which that is.
    pub async fn elect(
        &self,
        log: LogId,
        candidates: DiskSet,
        least_epoch: i32,
    ) -> Result<DiskId, AppendError> {
        let lanes = Vec::from_iter(candidates.iter().filter_map(|disk| self.lane(disk)));
        for lane in &lanes {
            lane.finish_detached().await?;
        }
        let merit = |lane: &&Rc<Lane>| {
            let state = lane.store.log_state(log);
            (!state.standing.joining, state.rank())
        };
        let best = lanes.iter().max_by_key(merit).ok_or(AppendError::Offline)?;
        // No round may speak of offsets that are about to be given out again.
        best.attempt_checkpoint().await?;
        best.attempt_writing(move |store| store.elect(log, least_epoch)).await?;
        Ok(best.store.disk)
    }
}
