//! Keeps each partition within its settings: rolls it, moves its start, and has it compacted.
//!
//! A partition is looked at after a commit, and at the deadline that the last look gave it.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::rc::{Rc, Weak};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::task::yield_now;
use tokio::time::{sleep, timeout};

use super::partition::Replica;
use super::{Partition, Shard};
use crate::log::{AppendError, DiskId, LogId, Moment};

const PARTITIONS_PER_TURN: usize = 256;
/// With a deadline ahead, the wall clock is asked this often whether time has passed unseen.
const NAP_MS_MAX: i64 = 60_000;
/// A quiet node saves its clock this often, so that power cuts cannot stop its records from aging.
const CLOCK_SAVE_MS: i64 = 3_600_000;

/// The partitions that want a look.
#[derive(Default)]
pub(super) struct Agenda {
    touched: RefCell<Vec<Weak<Partition>>>,
    deadlines: RefCell<BTreeSet<(i64, LogId)>>,
    everything: Cell<bool>,
    changed: Notify,
}

impl Agenda {
    pub fn touch(&self, partition: &Rc<Partition>) {
        if !partition.touched.replace(true) {
            self.touched.borrow_mut().push(Rc::downgrade(partition));
            self.changed.notify_one();
        }
    }

    pub fn schedule(&self, partition: &Partition, deadline: Option<i64>) {
        let old = partition.deadline_ms.replace(deadline);
        if old != deadline {
            let mut deadlines = self.deadlines.borrow_mut();
            old.map(|old| deadlines.remove(&(old, partition.id)));
            deadlines.extend(deadline.map(|deadline| (deadline, partition.id)));
        }
    }
}

/// A segment that a full disk may cost.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Droppable {
    /// `None` if it is already on its way out.
    pub last_arrival: Option<i64>,
    pub log: LogId,
    pub end_offset: i64,
    pub bytes: u64,
}

impl Shard {
    /// Has every partition looked at, since settings have changed.
    pub fn review(&self) {
        self.agenda.everything.set(true);
        self.agenda.changed.notify_one();
    }

    pub(super) async fn keep(self: Rc<Self>) {
        let (agenda, mut unseen_ms, mut saved_ms) = (&self.agenda, None, self.clock.now_ms());
        loop {
            sleep(self.lanes[0].store.tuning.upkeep_interval).await;
            let moment = self.clock.moment();
            let is_outdated = unseen_ms.replace(moment.unseen_ms()) != Some(moment.unseen_ms());
            if agenda.everything.take() || is_outdated {
                self.load_all().await;
                self.partitions.borrow().values().for_each(|partition| agenda.touch(partition));
            }
            let save_clock = moment.now_ms - saved_ms >= CLOCK_SAVE_MS;
            saved_ms = if save_clock { moment.now_ms } else { saved_ms };
            self.look_at_due(&moment, save_clock).await;
            let deadline = agenda.deadlines.borrow().first().map(|&(deadline, _)| deadline);
            match deadline.map(|deadline| (deadline - self.clock.now_ms()).clamp(0, NAP_MS_MAX)) {
                Some(nap_ms) => drop(
                    timeout(Duration::from_millis(nap_ms as u64), agenda.changed.notified()).await,
                ),
                None => agenda.changed.notified().await,
            }
        }
    }

    async fn look_at_due(self: &Rc<Self>, moment: &Moment, save_clock: bool) {
        for (_, log) in self.agenda.deadlines.borrow().range(..(moment.now_ms + 1, LogId::MIN)) {
            self.partitions.borrow().get(log).inspect(|partition| self.agenda.touch(partition));
        }
        let mut changed = Vec::new();
        for turn in self.agenda.touched.take().chunks(PARTITIONS_PER_TURN) {
            for partition in turn.iter().filter_map(Weak::upgrade) {
                partition.touched.set(false);
                self.look_at(&partition, moment);
                changed.extend(partition.wants_retiring().then_some(partition));
            }
            yield_now().await;
        }
        // What a full disk has held up is tried again at the next look.
        if matches!(self.retire(&changed, save_clock).await, Ok(()) | Err(AppendError::DiskFull))
            && !self.stopping.get()
        {
            changed
                .iter()
                .filter(|partition| partition.wants_retiring())
                .for_each(|partition| self.agenda.touch(partition));
        }
    }

    fn look_at(self: &Rc<Self>, partition: &Rc<Partition>, moment: &Moment) {
        let Some(settings) = self
            .directory
            .settings(partition.id)
            .filter(|_| !self.stopping.get() && !partition.is_deleted())
        else {
            return self.agenda.schedule(partition, None);
        };
        let (start, wants_roll) = partition.upkeep(partition.leader(), &settings, moment, |log| {
            (log.retained_from(), log.wants_roll())
        });
        if wants_roll {
            partition.roll(moment.now_ms);
        }
        partition.start_at(start, moment.now_ms);
        let deadlines = partition.replicas.iter().flat_map(|replica| {
            let (wanted, next_ms) = partition
                .upkeep(replica, &settings, moment, |log| (log.wants_compaction(), log.next_ms()));
            [next_ms, self.clean_if(wanted, partition, replica, moment.now_ms)]
        });
        self.agenda.schedule(partition, deadlines.flatten().min());
    }

    /// Makes the partitions' starts and segments durable as they stand, and removes what is left over.
    pub(super) async fn retire(
        &self,
        partitions: &[Rc<Partition>],
        even_if_none: bool,
    ) -> Result<(), AppendError> {
        let mut result = Ok(());
        for (disk, lane) in self.lanes.iter().enumerate() {
            let all = partitions.iter().flat_map(|partition| &partition.replicas);
            let here: Vec<Rc<Replica>> =
                all.filter(|replica| replica.disk == DiskId(disk)).cloned().collect();
            if (even_if_none || !here.is_empty()) && !self.stopping.get() {
                result = result.and(lane.retire(&here).await);
            }
        }
        result
    }

    /// Moves each log's start to an offset, or to its high watermark. The results are durable starts.
    pub async fn delete_records(
        &self,
        asked: Vec<(LogId, Option<i64>)>,
    ) -> Vec<Result<i64, AppendError>> {
        let mut moved = Vec::new();
        let start = |(log, offset): (LogId, Option<i64>)| {
            let partition = self.partition(log).ok_or(AppendError::UnknownPartition)?;
            let end = partition.high_watermark();
            let offset = offset.unwrap_or(end);
            if !(0..=end).contains(&offset) {
                return Err(AppendError::OutOfRange { offset, end });
            }
            partition.start_at(offset, self.clock.now_ms());
            self.agenda.touch(&partition);
            let start = partition.start_offset();
            moved.extend((start > 0).then_some(partition));
            Ok(start)
        };
        let starts: Vec<_> = asked.into_iter().map(start).collect();
        let saved = if self.stopping.get() {
            Err(AppendError::Stopping)
        } else {
            self.retire(&moved, false).await
        };
        starts
            .into_iter()
            .map(|start| start.and_then(|start| saved.clone().map(|()| start)))
            .collect()
    }

    /// The oldest segments on `disk` of each partition that has opted in, up to `bytes` of each.
    pub async fn droppable(&self, disk: DiskId, bytes: u64) -> Vec<Droppable> {
        self.load_all().await;
        let mut found = Vec::new();
        for (&log, partition) in self.partitions.borrow().iter() {
            let Some(replica) = partition.replicas.iter().find(|replica| replica.disk == disk)
            else {
                continue;
            };
            if !self.directory.settings(log).is_some_and(|settings| settings.drop_oldest) {
                continue;
            }
            let (start, stable, mut taken) =
                (partition.start_offset(), partition.stable_offset(), 0);
            for segment in replica.copy.borrow().segments() {
                if taken >= bytes || segment.end.offset > stable || segment.is_empty() {
                    break;
                }
                let (end_offset, bytes) = (segment.end.offset, segment.end.position);
                let last_arrival = (end_offset > start).then_some(segment.last_arrival);
                found.push(Droppable { last_arrival, log, end_offset, bytes });
                taken += bytes;
            }
        }
        found
    }
}
