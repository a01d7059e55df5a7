//! Checkpoints, which free journal space while commits go on.
//!
//! One saves each changed log as accepted, not as committed, and syncs its segments that far. So
//! there is one producer state to keep, and it always matches the saved end.

use std::rc::Rc;

use futures_util::{StreamExt, stream};
use tokio::time::{Instant, sleep, timeout_at};

use super::lane::{BACKGROUND_WRITES_MAX, Lane, RETRY};
use super::partition::Replica;
use crate::disk::trim_pages;
use crate::log::{AppendError, Extent, LogState, Store, Update};
use crate::stats::{Counter, EventKind};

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
            // A checkpoint with nothing to write would succeed, and let producers in to fail again.
            let has_room = |store: &Store| {
                store.fs.space().is_ok_and(|space| space.free >= store.tuning.journal_file_bytes)
            };
            while self.full.get() {
                sleep(RETRY).await;
                if self.run(has_room).await {
                    break;
                }
            }
            if self.checkpoint().await == Err(AppendError::DiskFailed) {
                return;
            }
        }
    }

    pub async fn checkpoint(&self) -> Result<(), AppendError> {
        let _turn = self.checkpoint_turn.lock().await;
        self.save().await
    }

    /// Removes the segments of a copy that end at or before `offset`.
    pub async fn trim(&self, replica: &Rc<Replica>, offset: i64) -> Result<(), AppendError> {
        let _turn = self.checkpoint_turn.lock().await;
        self.save().await?;
        let Some(partition) = replica.partition.upgrade() else { return Ok(()) };
        let (log, removed) = (replica.log, replica.copy.borrow_mut().trim(offset));
        if let Some(first) = replica.copy.borrow().segments().first() {
            partition.sequencer.borrow_mut().start_offset = first.base_offset;
        }
        self.mark_dirty(replica);
        self.save().await?;
        let removal = self.run(move |store| store.remove_segments(log, &removed));
        removal.await.map_err(|error| self.trouble(error))
    }

    async fn save(&self) -> Result<(), AppendError> {
        let floor = {
            let _no_round_in_flight = self.round_turn.lock().await;
            self.journal.borrow().floor()
        };
        self.dirty_bytes.set(0);
        let mut update = Update { floor, ..Update::default() };
        let (mut saved, mut indexes) = (Vec::new(), Vec::new());

        for replica in self.dirty.borrow().iter() {
            let Some(partition) = replica.partition.upgrade() else { continue };
            let (sequencer, copy) = (partition.sequencer.borrow(), replica.copy.borrow());
            update.logs.push((replica.log, LogState::encode(&sequencer, copy.segments())));
            indexes.extend(copy.index_appends());
            saved.push((replica.clone(), sequencer.next_offset));
        }
        let singly = saved.len() <= self.store.tuning.logs_synced_singly_max;
        // Every write runs to its end: one that was dropped could overlap the next.
        let results: Vec<_> = stream::iter(&saved)
            .map(|(replica, through)| self.write_out(replica, *through, Extent::Everything, singly))
            .buffer_unordered(BACKGROUND_WRITES_MAX)
            .collect()
            .await;
        results.into_iter().collect::<Result<(), _>>()?;
        let written = self.run(move |store| store.save(update, &indexes, singly)).await;
        written.map_err(|error| self.trouble(error))?;
        if let Some((_, floor)) = floor {
            self.journal.borrow_mut().release(floor);
        }
        self.settle(saved);
        Ok(())
    }

    fn settle(&self, saved: Vec<(Rc<Replica>, i64)>) {
        for (replica, through) in saved {
            let high_watermark = replica.partition.upgrade().map_or(0, |p| p.high_watermark());
            self.change(&replica, |copy| copy.settle(through, high_watermark));
            replica.dirty.set(replica.copy.borrow().changed_segments() > 0);
        }
        self.dirty.borrow_mut().retain(|replica| replica.dirty.get());
        if self.dirty.borrow().is_empty() {
            trim_pages();
        }
        self.checkpoint_wanted.set(false);
        self.stats.add(Counter::Checkpoints, 1);
        if self.full.replace(false) {
            let root = self.store.fs.root().display();
            self.stats.report(EventKind::Node, format_args!("{root} takes records again"));
        }
    }
}
