//! Hands a partition from one shard to another. Its files stay where they are.

use std::rc::Rc;

use tokio::time::{Instant, timeout_at};

use super::partition::Intake;
use super::replica::Replica;
use super::{Partition, Shard};
use crate::log::{AppendError, DiskId, LogId, LogState, Seats};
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
    /// Nothing may be sent to the partition from the start of this until it has been taken over.
    pub async fn hand_over(&self, log: LogId, deadline: Instant) -> Result<Handover, AppendError> {
        self.load_all().await;
        let partition = self.partition(log)?;
        let _files = partition.files_turn.try_lock().or(Err(AppendError::Busy))?;
        // It may be waiting for a disk to be dropped, which waits for this.
        timeout_at(deadline, partition.all_accepted()).await.or(Err(AppendError::Busy))??;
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
}
