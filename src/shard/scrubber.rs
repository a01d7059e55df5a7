//! Reads stored copies in the background to find damage, and mends it from another copy.

use std::ops::Range;
use std::rc::Rc;

use tokio::task::spawn_local;
use tokio::time::Instant;

use super::joining::CopyError;
use super::lane::Lane;
use super::pacing::pace;
use super::replica::Replica;
use super::{Partition, Shard};
use crate::log::{AppendError, Moment, Point, SegmentId, Store};
use crate::stats::{Counter, EventKind};

/// After a scrub that a disk's trouble has cut short.
const RETRY_MS: i64 = 600_000;
/// Damage that a reader meets is looked into at most this often.
const MEND_PAUSE_MS: i64 = 2_000;

impl Replica {
    /// Only while the copy is attached, since after that its files may go.
    async fn attempt_on_files<T: Send + 'static>(
        self: &Rc<Self>,
        work: impl FnOnce(&Store) -> T + Send + 'static,
    ) -> Result<T, AppendError> {
        let replica = self.clone();
        let in_turn = async move |lane: Rc<Lane>| {
            let _permit = lane.file_reads.acquire().await;
            if replica.is_attached() {
                Ok(lane.run_in_background(work).await)
            } else {
                Err(AppendError::Busy)
            }
        };
        self.lane.attempt(in_turn).await?
    }
}

impl Shard {
    /// Has every copy scrubbed now, whenever it last was.
    pub async fn scrub_all(self: &Rc<Self>) {
        self.scrub_asked_ms.set(Some(self.now_ms()));
        self.load_all().await;
        let moment = self.clock.moment();
        for partition in self.partitions.borrow().values() {
            self.scrub_if_due(partition, &moment);
        }
    }

    /// Copies that are being scrubbed or are waiting to be.
    pub fn scrubs(&self) -> usize {
        self.scrubs.get()
    }

    /// Starts the scrubs that are due, and returns when the next is.
    pub(super) fn scrub_if_due(
        self: &Rc<Self>,
        partition: &Rc<Partition>,
        moment: &Moment,
    ) -> Option<i64> {
        let interval_ms =
            self.knobs.get().scrub_interval.map(|interval| interval.as_millis() as i64);
        let due_ms = |replica: &Replica| {
            let copy = replica.copy.borrow();
            let last_ms = copy
                .standing
                .scrubbed_ms
                .max(copy.segments().iter().find(|first| !first.is_empty())?.first_arrival);
            let asked = self.scrub_asked_ms.get().filter(|&asked_ms| last_ms < asked_ms);
            asked
                .or(interval_ms.map(|ms| moment.due(last_ms, ms)))
                .map(|due| due.max(replica.scrub_after_ms.get()))
        };
        let mut next_ms = None;
        for replica in partition.replicas().into_iter().filter(|replica| replica.is_in_sync()) {
            match due_ms(&replica) {
                Some(due) if due <= moment.now_ms => {
                    replica.scrub_after_ms.set(i64::MAX);
                    self.scrubs.update(|count| count + 1);
                    spawn_local(self.clone().scrub_whole(partition.clone(), replica));
                }
                due => next_ms = next_ms.into_iter().chain(due.filter(|&due| due < i64::MAX)).min(),
            }
        }
        next_ms
    }

    async fn scrub_whole(self: Rc<Self>, partition: Rc<Partition>, replica: Rc<Replica>) {
        let disk_turn = replica.lane.store.scrub_turn.lock().await;
        let end = partition.high_watermark();
        let scrubbed = async {
            loop {
                let offset =
                    replica.copy.borrow().standing.scrub_offset.max(partition.start_offset());
                if offset >= end {
                    return Ok::<_, CopyError>(());
                }
                let next = self.scrub_segment(&partition, &replica, offset, true).await?;
                replica.copy.borrow_mut().standing.scrub_offset = next;
                // So that a box which restarts every day still gets to the end.
                replica.unretired.set(true);
                self.agenda.touch(&partition);
            }
        };
        let (result, now_ms) = (scrubbed.await, self.now_ms());
        drop(disk_turn);
        if result.is_ok() {
            let standing = &mut replica.copy.borrow_mut().standing;
            (standing.scrub_offset, standing.scrubbed_ms) = (0, now_ms);
        }
        if let Err(CopyError::Io(error)) = &result {
            self.stats.report(
                EventKind::Damage,
                format_args!("{} cannot be scrubbed: {error}", self.describe(&replica)),
            );
        }
        replica.scrub_after_ms.set(if result.is_ok() { 0 } else { now_ms + RETRY_MS });
        self.scrubs.update(|count| count - 1);
        self.agenda.touch(&partition);
    }

    /// For damage that was met at `offset`, where there is another copy.
    pub(super) fn mend_soon(
        self: &Rc<Self>,
        partition: &Rc<Partition>,
        replica: &Rc<Replica>,
        offset: i64,
    ) {
        if partition.replicas().len() < 2 || self.now_ms() < replica.mend_after_ms.get() {
            return;
        }
        replica.mend_after_ms.set(i64::MAX);
        let (shard, partition, replica) = (self.clone(), partition.clone(), replica.clone());
        spawn_local(async move {
            // What it cannot mend has been reported.
            let _ = shard.scrub_segment(&partition, &replica, offset, false).await;
            replica.mend_after_ms.set(shard.now_ms() + MEND_PAUSE_MS);
        });
    }

    /// Scrubs what the file holds of the segment with `offset`. Returns where that segment ends.
    pub(super) async fn scrub_segment(
        &self,
        partition: &Partition,
        replica: &Rc<Replica>,
        offset: i64,
        paced: bool,
    ) -> Result<i64, CopyError> {
        let Some((id, end)) = replica
            .copy
            .borrow()
            .segment_at(offset)
            .map(|segment| (segment.id(), segment.end.offset))
        else {
            return Ok(i64::MAX);
        };
        let may_go_on = || match () {
            () if self.stopping.get() => Err(AppendError::Stopping),
            () if !replica.is_attached() || replica.lane.store.health.has_failed() => {
                Err(AppendError::Busy)
            }
            () => Ok(()),
        };
        let mut at = Point { position: 0, offset: id.base_offset };
        // A view keeps the file from being removed, so none is held between steps.
        while let Some(view) = partition
            .view(replica, id)
            .filter(|view| at.position < view.span().end.position && at.offset < end)
        {
            may_go_on()?;
            let (began, from, stats) = (Instant::now(), at, self.stats.clone());
            let damage;
            (at, damage) =
                replica.attempt_on_files(move |store| view.scrub(store, &stats, from)).await??;
            self.stats.add(Counter::ScrubbedBytes, at.position - from.position);
            if let Some(damaged) = damage {
                self.mend(partition, replica, id, damaged).await?;
            }
            let rate = || self.knobs.get().scrub_rate.filter(|_| paced);
            pace(began, at.position - from.position, rate, may_go_on).await?;
        }
        Ok(end)
    }

    async fn mend(
        &self,
        partition: &Partition,
        replica: &Rc<Replica>,
        id: SegmentId,
        damaged: Range<Point>,
    ) -> Result<(), CopyError> {
        let mut left = damaged.clone();
        for other in partition
            .replicas()
            .into_iter()
            .filter(|other| !Rc::ptr_eq(other, replica) && other.is_in_sync())
        {
            while left.start.position < left.end.position
                && let (Some(theirs), Some(ours)) =
                    (partition.view(&other, id), partition.view(replica, id))
            {
                let wanted = left.clone();
                let read =
                    other.attempt_on_files(move |store| theirs.sound_bytes(store, wanted)).await;
                let Ok(Ok(Some((bytes, reached)))) = read else { break };
                let position = std::mem::replace(&mut left.start, reached).position;
                self.stats.add(Counter::MendedBytes, bytes.len() as u64);
                let written = replica
                    .attempt_on_files(move |store| ours.mend(store, position, bytes))
                    .await?;
                written.map_err(|error| replica.lane.trouble(error))?;
            }
        }
        if left.start != damaged.start {
            let (first, last) = (damaged.start.offset, left.start.offset - 1);
            let message = format!(
                "offsets {first} to {last} of {} were damaged, and have been mended from another copy",
                self.describe(replica)
            );
            self.stats.report(EventKind::Mended, message);
        }
        if let Some(view) =
            partition.view(replica, id).filter(|_| left.start.position < left.end.position)
        {
            view.report(&replica.lane.store, &self.stats, left);
        }
        Ok(())
    }

    fn describe(&self, replica: &Replica) -> String {
        format!("{} on {:?}", self.directory.name(replica.log), replica.lane.store.fs.root())
    }
}
