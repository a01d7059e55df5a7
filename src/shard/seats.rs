//! Keeps each partition's copies in step with the roster.

use std::rc::Rc;
use std::sync::Arc;

use super::lane::Lane;
use super::{Partition, Shard};
use crate::log::{AppendError, DiskId, DiskSet, LogId, Store};

/// A copy that is wanted, and not yet in sync.
pub struct Arrival {
    pub disk: DiskId,
    pub size_bytes: u64,
    pub offsets_lacking: i64,
}

impl Shard {
    pub fn arrivals(&self, log: LogId) -> Vec<Arrival> {
        let due = self.directory.seats(log).map(|seats| seats.wanted - seats.in_sync);
        let due = due.filter(|due| !due.is_empty());
        let Some((due, Ok(partition))) = due.map(|due| (due, self.partition(log))) else {
            return Vec::new();
        };
        let (facts, span) =
            (partition.facts(), partition.start_offset()..partition.high_watermark());
        let held = |segment: &crate::log::Segment| {
            (segment.end.offset.min(span.end) - segment.base_offset.max(span.start)).max(0)
        };
        let arrival = |disk| {
            let replica = partition.replica_on(disk);
            let held = replica.map_or(0, |one| one.copy.borrow().segments().iter().map(held).sum());
            let size_bytes = facts.copy_on(disk).map_or(0, |copy| copy.size_bytes);
            Arrival { disk, size_bytes, offsets_lacking: (span.end - span.start - held).max(0) }
        };
        due.iter().map(arrival).collect()
    }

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
        let needs_it = |_: &LogId, partition: &mut Rc<Partition>| {
            partition.detach_if(|replica| replica.lane.store.disk == disk && !replica.is_in_sync());
            partition.advance(self.now_ms());
            partition.replica_on(disk).is_some()
        };
        for (_, partition) in Vec::from_iter(self.partitions.borrow_mut().extract_if(needs_it)) {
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

    /// For each offline partition, readies the best of its copies on the given disks to lead. Returns
    /// how that went on each disk.
    pub async fn elect(
        &self,
        logs: Vec<(LogId, DiskSet)>,
        least_epoch: i32,
    ) -> Vec<(DiskId, Result<Vec<LogId>, AppendError>)> {
        let mut lanes = Vec::new();
        for lane in self.lanes() {
            if lane.finish_detached().await.is_ok() {
                lanes.push((lane, Vec::new()));
            }
        }
        for (log, candidates) in logs {
            let merit = |(lane, _): &&mut (Rc<Lane>, _)| {
                let state = lane.store.log_state(log);
                (!state.standing.joining, state.rank())
            };
            let best = lanes
                .iter_mut()
                .filter(|(lane, _)| candidates.contains(lane.store.disk))
                .max_by_key(merit);
            best.into_iter().for_each(|(_, chosen)| chosen.push(log));
        }
        let elect = async |(lane, logs): (Rc<Lane>, Vec<LogId>)| {
            // No round may speak of offsets that are about to be given out again.
            let (saved, chosen) = (lane.attempt_checkpoint().await, logs.clone());
            let elected = async {
                saved?;
                lane.attempt_writing(move |store| store.elect(&chosen, least_epoch)).await
            };
            (lane.store.disk, elected.await.map(|()| logs))
        };
        futures_util::future::join_all(
            lanes.into_iter().filter(|(_, logs)| !logs.is_empty()).map(elect),
        )
        .await
    }
}
