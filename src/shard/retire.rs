//! Lets go of segments: first in the checkpoint, and then on the disk.
//!
//! It amends the checkpoint in place of taking one, so it needs no new block and works on a full disk.

use std::rc::Rc;
use std::time::Duration;

use super::lane::Lane;
use super::partition::Replica;
use crate::log::{AppendError, Segment};
use crate::stats::Counter;

/// Readers of old files nearly always finish while the checkpoint is written.
const READER_POLL: Duration = Duration::from_millis(2);

impl Lane {
    /// Puts a compacted segment in the place of its sources, and returns their size.
    pub fn replace(&self, replica: &Replica, segment: Segment) -> u64 {
        let size = segment.end.position;
        let replaced = replica.copy.borrow_mut().replace(segment);
        self.store.budget.note_stored(size as i64 - replaced as i64);
        replaced
    }

    /// A copy that is being compacted has its start saved, and keeps its files until that ends.
    pub async fn retire(&self, replicas: &[Rc<Replica>]) -> Result<(), AppendError> {
        let turns: Vec<_> =
            replicas.iter().map(|replica| replica.files_turn.try_lock().ok()).collect();
        let chosen =
            replicas.iter().zip(&turns).map(|(replica, turn)| (&**replica, turn.is_some()));
        self.amend(chosen.collect(), true).await
    }

    /// For the compaction that holds the copy's turn, and still needs its other segments.
    pub async fn retire_compacted(&self, replica: &Replica) -> Result<(), AppendError> {
        self.amend(vec![(replica, true)], false).await
    }

    /// Each copy comes with whether its files may be touched.
    async fn amend(
        &self,
        mut replicas: Vec<(&Replica, bool)>,
        trim: bool,
    ) -> Result<(), AppendError> {
        let turn = self.checkpoint_turn.lock().await;
        let start = |replica: &Replica| replica.partition.upgrade().map_or(0, |p| p.start_offset());
        let is_held_up = |&(replica, free): &(&Replica, bool)| {
            free && trim && !replica.copy.borrow().is_settled_below(start(replica))
        };
        // If the disk is too full for this, the older segments can still go and make room.
        let settled = if replicas.iter().any(is_held_up) { self.save().await } else { Ok(()) };
        replicas.retain(|(replica, _)| !replica.deleted.get());
        let (mut amendments, mut readers, mut swept) = (Vec::new(), Vec::new(), Vec::new());
        for &(replica, free) in &replicas {
            let Some(partition) = replica.partition.upgrade() else { continue };
            let start_offset = partition.start_offset();
            if free && trim {
                let bytes = replica.copy.borrow_mut().trim(start_offset);
                self.store.budget.note_stored(-(bytes as i64));
                self.stats
                    .add(Counter::DeletedBytes, if replica.log.is_state_log() { 0 } else { bytes });
            }
            partition.forget_aborted();
            amendments.push(replica.copy.borrow().amendment(start_offset));
            replica.unretired.set(false);
            if free {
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
            self.run(move |store| swept.iter().try_for_each(|&log| store.sweep(log))).await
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
