//! Lets go of segments: first in the checkpoint, and then on the disk.
//!
//! It amends the checkpoint in place of taking one, so it needs no new block and works on a full disk.

use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join_all;

use super::lane::Lane;
use super::replica::{Replica, Role};
use super::{Partition, Shard};
use crate::log::{AppendError, Segment};
use crate::stats::Counter;

/// Readers of old files nearly always finish while the checkpoint is written.
const READER_POLL: Duration = Duration::from_millis(2);

impl Shard {
    /// Makes the partitions' starts and segments durable as they stand, and removes what is left over.
    /// One whose files are in use has its start saved, and keeps its files for now.
    pub(super) async fn retire(
        &self,
        partitions: &[Rc<Partition>],
        even_if_none: bool,
    ) -> Result<(), AppendError> {
        let turns =
            Vec::from_iter(partitions.iter().map(|partition| partition.files_turn.try_lock().ok()));
        let chosen =
            partitions.iter().zip(&turns).map(|(partition, turn)| (&**partition, turn.is_some()));
        self.retire_copies(chosen, true, even_if_none).await
    }

    /// Each partition comes with whether its files may be touched. Without `trim`, it keeps the
    /// segments below its start.
    pub(super) async fn retire_copies(
        &self,
        partitions: impl Iterator<Item = (&Partition, bool)>,
        trim: bool,
        even_if_none: bool,
    ) -> Result<(), AppendError> {
        let all = partitions.flat_map(|(partition, free)| {
            partition.replicas().into_iter().map(move |replica| (replica, free))
        });
        let mut all = Vec::from_iter(all);
        let on_lane = |lane: Rc<Lane>| {
            let here =
                Vec::from_iter(all.extract_if(.., |(replica, _)| Rc::ptr_eq(&replica.lane, &lane)));
            async move {
                if here.is_empty() && !even_if_none {
                    return Ok(());
                }
                let asked = Vec::from_iter(here.iter().map(|(replica, _)| replica.clone()));
                let result =
                    lane.attempt(async move |lane| lane.retire(here, trim).await).await.flatten();
                // A start may go by any copy that the roster can come to list without another save.
                let matters = |replica: &Rc<Replica>| {
                    replica.role.get() >= Role::Filled && replica.is_attached()
                };
                if asked.iter().any(matters) { result } else { Ok(()) }
            }
        };
        join_all(Vec::from_iter(self.lanes().into_iter().map(on_lane))).await.into_iter().collect()
    }
}

impl Partition {
    /// Returns once the copy's checkpoint has its segments below `offset` as they are, or it is detached.
    pub(super) async fn settle_below(
        self: &Rc<Self>,
        replica: &Replica,
        offset: i64,
    ) -> Result<(), AppendError> {
        while replica.is_attached() && !replica.copy.borrow().is_settled_below(offset) {
            // A checkpoint settles only what every copy has.
            self.all_accepted().on_terms(Some(1)).await?;
            replica.lane.attempt_checkpoint().await?;
        }
        Ok(())
    }
}

impl Lane {
    /// Puts a segment in the place of those that it overlaps, and returns their size.
    pub fn replace(&self, replica: &Replica, segment: Segment) -> u64 {
        let size = segment.end.position;
        let replaced = replica.copy.borrow_mut().replace(segment);
        self.store.budget.note_stored(size as i64 - replaced as i64);
        self.store.budget.ask_for_measuring();
        replaced
    }

    pub async fn retire(
        &self,
        mut replicas: Vec<(Rc<Replica>, bool)>,
        trim: bool,
    ) -> Result<(), AppendError> {
        let turn = self.urgent_checkpoint_turn().await;
        let start = |replica: &Replica| replica.partition.upgrade().map_or(0, |p| p.start_offset());
        let is_held_up = |(replica, free): &(Rc<Replica>, bool)| {
            *free && trim && !replica.copy.borrow().is_settled_below(start(replica))
        };
        // If the disk is too full for this, the older segments can still go and make room.
        let settled = if replicas.iter().any(is_held_up) { self.save().await } else { Ok(()) };
        replicas.retain(|(replica, _)| replica.is_attached());
        let (mut amendments, mut readers, mut swept) = (Vec::new(), Vec::new(), Vec::new());
        for (replica, free) in &replicas {
            let Some(partition) = replica.partition.upgrade() else { continue };
            let start_offset = partition.start_offset();
            if *free && trim {
                let bytes = replica.copy.borrow_mut().trim(start_offset);
                partition.edition.update(|edition| edition.wrapping_add(u32::from(bytes > 0)));
                self.store.budget.note_stored(-(bytes as i64));
                self.stats
                    .add(Counter::DeletedBytes, if replica.log.is_state_log() { 0 } else { bytes });
            }
            partition.forget_aborted();
            amendments.push(replica.copy.borrow().amendment(start_offset));
            // Whoever has the files asks again when it is done with them.
            if *free || partition.files_turn.try_lock().is_err() {
                replica.unretired.set(false);
            }
            if *free {
                readers.push(replica.copy.borrow_mut().take_readers());
                swept.push(replica.log);
            }
        }
        let amended = self.run(move |store| store.amend(amendments)).await;
        drop(turn);
        let removed = async {
            amended?;
            while readers.iter().any(|readers| !readers.have_finished()) {
                tokio::time::sleep(READER_POLL).await;
            }
            // Freeing a large file's pages takes tens of milliseconds.
            self.run_in_background(move |store| store.sweep(&swept)).await
        };
        let removed = removed.await.map_err(|error| self.trouble(error));
        self.store.budget.ask_for_measuring();
        if removed.is_err() {
            replicas.iter().for_each(|(replica, _)| replica.unretired.set(true));
        }
        // Only the room is late, and the next look tries again.
        removed.and(
            settled
                .or_else(|error| if error == AppendError::DiskFull { Ok(()) } else { Err(error) }),
        )
    }
}
