//! Moves bytes from tail buffers to segments, and keeps those buffers within their budget.

use std::cmp::Reverse;
use std::io;
use std::ops::Range;
use std::rc::Rc;

use futures_util::{StreamExt, stream};
use tokio::task::spawn_local;

use super::Partition;
use super::lane::{BACKGROUND_WRITES_MAX, Lane};
use super::replica::{Direct, Replica};
use crate::disk::{BLOCK, SyncSite, block_floor};
use crate::log::{AppendError, Extent, PlannedWrite};
use crate::stats::Counter;

impl Lane {
    /// Writes the offsets below `through` to their segments, and with `sync` makes them durable.
    pub async fn write_out(
        &self,
        replica: &Replica,
        through: i64,
        extent: Extent,
        sync: bool,
    ) -> Result<(), AppendError> {
        let _turn = replica.write_turn.lock().await;
        let writes = replica.copy.borrow().plan_writes(through, extent);
        for write in writes {
            let needed = !write.range.is_empty() || (sync && write.synced < write.range.end);
            if needed && !replica.deleted.get() {
                self.write_segment(replica, write, sync)
                    .await
                    .map_err(|error| self.trouble(error))?;
            }
        }
        Ok(())
    }

    async fn write_segment(
        &self,
        replica: &Replica,
        write: PlannedWrite,
        sync: bool,
    ) -> io::Result<()> {
        if self.store.has_failed() {
            return Err(io::Error::other("another write failed"));
        }
        let (log, base_offset) = (replica.log, write.base_offset);
        let [head, blocks, rest] = self.split(replica, write.range.clone());
        let uncached = !blocks.is_empty();
        let file =
            match write.file.clone().filter(|file| !uncached || file.uncached.get().is_some()) {
                Some(file) => file,
                None => {
                    self.run(move |store| store.open_for_writing(log, base_offset, uncached))
                        .await?
                }
            };
        for (range, target) in [(head, None), (blocks, file.uncached.get()), (rest, None)] {
            if range.is_empty() {
                continue;
            }
            let parts = replica.copy.borrow().unwritten_parts(base_offset, range.clone());
            self.write(target.unwrap_or(&file.cached), parts, range.start, None).await?;
            self.stats.add(Counter::SegmentWrites, 1);
            self.stats.add(Counter::SegmentBytes, range.end - range.start);
            self.store.activity.note_write(range.end - range.start);
            if !uncached {
                file.trust(range.clone());
                if !sync && range.end - range.start >= self.store.tuning.uncached_write_bytes {
                    self.io.start_writeback(&file.cached, range).await;
                }
            }
        }
        if sync {
            self.store.synced(self.io.sync(&file.cached, SyncSite::here()).await)?;
            if write.synced == 0 {
                self.run(move |store| store.sync_names(log)).await?;
            }
        }
        replica.copy.borrow_mut().note_written(&write, &file, sync);
        if !replica.deleted.get() {
            self.store.budget.note_written(write.range.end - write.range.start);
        }
        Ok(())
    }

    /// Of the three parts, the middle one goes past the page cache. That takes a third of the CPU,
    /// but would send a reader just behind the tail to the disk.
    fn split(&self, replica: &Replica, Range { start, end }: Range<u64>) -> [Range<u64>; 3] {
        let blocks = start.next_multiple_of(BLOCK as u64)..block_floor(end);
        if replica.is_read(self.store.clock.now_ms())
            || blocks.start + self.store.tuning.uncached_write_bytes > blocks.end
        {
            return [start..end, end..end, end..end];
        }
        [start..blocks.start, blocks.clone(), blocks.end..end]
    }

    pub fn after_commit(
        self: &Rc<Self>,
        replica: &Rc<Replica>,
        partition: &Rc<Partition>,
        now_ms: i64,
    ) {
        // A copy that was quicker has had to keep its batches until now.
        partition.replicas.borrow().iter().for_each(|each| each.lane.release(each, now_ms));
        if !partition.id.is_state_log() {
            self.agenda.touch(partition);
        }
        // A direct commit writes all that came before it.
        if replica.copy.borrow().unwritten_bytes() < self.knobs.get().write_size
            || replica.direct.get() != Direct::Idle
            || self.full.get()
            || replica.flushing.replace(true)
        {
            return;
        }
        let (lane, replica) = (self.clone(), replica.clone());
        spawn_local(async move {
            lane.flush(&replica, Extent::WholeBlocks).await;
            replica.flushing.set(false);
        });
    }

    pub fn after_round(self: &Rc<Self>) {
        self.tell_budget();
        let tuning = &self.store.tuning;
        if self.dirty_bytes.get() > tuning.checkpoint_bytes || self.journal.borrow().is_half_full()
        {
            self.want_checkpoint();
        }
        if self.tail_bytes.get() > self.knobs.get().tail_bytes_max / 4 * 3
            && !self.relieving.replace(true)
        {
            let lane = self.clone();
            spawn_local(async move {
                lane.relieve().await;
                lane.relieving.set(false);
            });
        }
    }

    /// Empties the largest tail buffers, until the rest leave room to grow.
    pub async fn relieve(&self) {
        let _turn = self.relief_turn.lock().await;
        let tuning = &self.store.tuning;
        let mut excess =
            self.tail_bytes.get().saturating_sub(self.knobs.get().tail_bytes_max / 8 * 5);
        if excess == 0 || self.full.get() {
            return;
        }
        let sized = |replica: &Rc<Replica>| (replica.copy.borrow().held_bytes(), replica.clone());
        let mut largest: Vec<_> = self.dirty.borrow().iter().map(sized).collect();
        // A direct commit is about to empty its own buffer.
        largest.retain(|(held, replica)| *held > 0 && replica.direct.get() == Direct::Idle);
        largest.sort_by_key(|&(held, _)| Reverse(held));
        let chosen = largest.into_iter().take_while(|&(held, _)| {
            let wanted = excess > 0;
            excess = excess.saturating_sub(held);
            wanted
        });
        let flush = |(_, replica): (usize, Rc<Replica>)| async move {
            let large = replica.copy.borrow().unwritten_bytes() > 2 * tuning.uncached_write_bytes;
            self.flush(&replica, if large { Extent::WholeBlocks } else { Extent::Everything })
                .await;
        };
        stream::iter(chosen).for_each_concurrent(BACKGROUND_WRITES_MAX, flush).await;
    }

    /// Writes what is durable in the journal. If that fails, it stays in memory and in the journal.
    async fn flush(&self, replica: &Replica, extent: Extent) {
        let _permit = self.background_writes.acquire().await;
        self.keep_step(replica).await;
        let _ = self.write_out(replica, replica.durable_offset.get(), extent, false).await;
        self.release(replica, self.store.clock.now_ms());
    }

    /// Waits for the turn of a write that no commit depends on.
    pub async fn keep_step(&self, replica: &Replica) {
        // Past its budget, the next round is waiting for the memory.
        if self.tail_bytes.get() <= self.knobs.get().tail_bytes_max {
            let bytes = replica.copy.borrow().unwritten_bytes();
            self.stride.admit(bytes).await;
        }
    }

    pub fn release(&self, replica: &Replica, now_ms: i64) {
        let tuning = &self.store.tuning;
        let keep =
            replica.is_read(now_ms) && self.tail_bytes.get() < self.knobs.get().tail_bytes_max / 2;
        let kept_bytes = if keep { tuning.tail_kept_bytes } else { 0 };
        self.change(replica, |copy| copy.release(replica.spare_below(), kept_bytes));
    }
}
