//! Checkpoints, which free journal space while commits go on.
//!
//! One saves each changed log as accepted, not as committed, and syncs its segments that far. So
//! there is one producer state to keep, and it always matches the saved end.

use std::rc::Rc;

use futures_util::{StreamExt, stream};
use tokio::sync::MutexGuard;
use tokio::time::{Instant, sleep, timeout_at};

use super::lane::{BACKGROUND_WRITES_MAX, Lane, RETRY};
use super::replica::Replica;
use super::stride::Hurry;
use crate::disk::trim_pages;
use crate::log::{AppendError, Extent, Store, Update};
use crate::stats::Counter;

/// What a directory, or a segment and its index, may take besides their bytes.
const FILE_OVERHEAD: u64 = 16 << 10;

impl Lane {
    pub async fn run_checkpoints(self: Rc<Self>) {
        loop {
            while self.dirty.borrow().is_empty() && !self.checkpoint_wanted.get() {
                self.checkpointer.notified().await;
            }
            let deadline = Instant::now() + self.store.tuning.checkpoint_interval;
            while !self.checkpoint_wanted.get() && Instant::now() < deadline {
                let _ = timeout_at(deadline, self.checkpointer.notified()).await;
            }
            let turn = self.checkpoint_turn.lock().await;
            let saved = self.save().await;
            drop(turn);
            match saved {
                Err(AppendError::DiskFailed) => return,
                Err(_) => sleep(RETRY).await,
                // A journal that cannot grow asks for one after every round.
                Ok(()) if self.store.budget.room() <= 0 => sleep(RETRY).await,
                Ok(()) => {}
            }
        }
    }

    pub async fn checkpoint(&self) -> Result<(), AppendError> {
        let _turn = self.urgent_checkpoint_turn().await;
        self.save().await
    }

    /// It also hurries the checkpoint that is under way.
    pub(super) async fn urgent_checkpoint_turn(&self) -> (Hurry, MutexGuard<'_, ()>) {
        (self.stride.hurry(), self.checkpoint_turn.lock().await)
    }

    /// The caller holds the checkpoint's turn. On a full disk it draws on the reserve.
    pub(super) async fn save(&self) -> Result<(), AppendError> {
        let result = self.try_save().await;
        if result != Err(AppendError::DiskFull) {
            return result;
        }
        let needs = |replica: &Rc<Replica>| {
            let copy = replica.copy.borrow();
            copy.unwritten_bytes() + (copy.changed_segments() as u64 + 1) * FILE_OVERHEAD
        };
        let needed = self.dirty.borrow().iter().map(needs).sum::<u64>() + 4 * FILE_OVERHEAD;
        // Whatever has filled the disk may take what is freed. After that, enough stays for a restart.
        let kept = if self.reserve_wasted.get() { needed } else { 0 };
        if !self.run(move |store| store.release_reserve(needed, kept)).await {
            return result;
        }
        let result = self.try_save().await;
        self.reserve_wasted.set(result.is_err());
        self.run(Store::fill_reserve).await;
        result
    }

    async fn try_save(&self) -> Result<(), AppendError> {
        let floor = {
            let _no_round_in_flight = self.round_turn.lock().await;
            self.journal.borrow().floor()
        };
        self.dirty_bytes.set(0);
        let new_segments = self.new_segments.get();
        let mut update = Update { floor, ..Update::default() };
        let (mut saved, mut indexes) = (Vec::new(), Vec::new());

        for replica in self.dirty.borrow().iter() {
            let (partition, frozen, copy) =
                (replica.partition.upgrade(), replica.frozen.borrow(), replica.copy.borrow());
            let live = partition.as_ref().map(|partition| partition.sequencer.borrow());
            let Some(sequencer) = frozen.as_deref().or(live.as_deref()) else { continue };
            update.logs.push((replica.log, copy.encode(sequencer)));
            replica.altered.set(false);
            indexes.extend(copy.index_appends());
            saved.push((replica.clone(), sequencer.next_offset));
        }
        let singly = saved.len() <= self.store.tuning.logs_synced_singly_max;
        // Every write runs to its end: one that was dropped could overlap the next.
        let results: Vec<_> = stream::iter(&saved)
            .map(|(replica, through)| async move {
                self.keep_step(replica).await;
                self.write_out(replica, *through, Extent::Everything, singly).await
            })
            .buffer_unordered(BACKGROUND_WRITES_MAX)
            .collect()
            .await;
        results.into_iter().collect::<Result<(), _>>()?;
        let written = self.run(move |store| store.save(update, &indexes, singly)).await;
        written.map_err(|error| self.trouble(error))?;
        if let Some((_, floor)) = floor {
            self.journal.borrow_mut().release(floor);
        }
        self.new_segments.update(|count| count - new_segments);
        self.settle(saved);
        Ok(())
    }

    fn settle(&self, saved: Vec<(Rc<Replica>, i64)>) {
        for (replica, through) in saved {
            self.change(&replica, |copy| copy.settle(through, replica.spare_below()));
            replica
                .dirty
                .set(replica.altered.get() || replica.copy.borrow().changed_segments() > 0);
            if !replica.is_attached() {
                self.store.copy_left.notify_one();
            }
        }
        self.dirty.borrow_mut().retain(|replica| replica.dirty.get());
        // A load that asks for checkpoints is about to need the pages again.
        if self.dirty.borrow().is_empty() || !self.checkpoint_wanted.get() {
            trim_pages();
        }
        self.checkpoint_wanted.set(false);
        self.stats.add(Counter::Checkpoints, 1);
        self.full.set(false);
        self.reserve_wasted.set(false);
    }
}
