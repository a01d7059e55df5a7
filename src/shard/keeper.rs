//! Keeps each partition within its settings: rolls it, moves its start, and has it compacted.
//!
//! A partition is looked at after a commit, and at the deadline that the last look gave it.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::rc::{Rc, Weak};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::task::yield_now;
use tokio::time::{Instant, sleep, timeout};

use super::{Partition, Shard};
use crate::config::topic::Settings;
use crate::log::{AppendError, DiskId, LogId, Moment, Upkeep};

const PARTITIONS_PER_TURN: usize = 256;
/// Letting go of segments writes the whole checkpoint. It may take a twentieth of the time, unless room is short.
const REST_FACTOR: u32 = 20;
const REST_MAX: Duration = Duration::from_secs(60);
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

    pub(super) async fn keep(self: Rc<Self>, interval: Duration) {
        let mut rest = interval;
        let (agenda, mut unseen_ms, mut saved_ms) = (&self.agenda, None, self.clock.now_ms());
        loop {
            sleep(rest).await;
            let moment = self.clock.moment();
            let is_outdated = unseen_ms.replace(moment.unseen_ms()) != Some(moment.unseen_ms());
            if agenda.everything.take() || is_outdated {
                self.load_all().await;
                self.partitions.borrow().values().for_each(|partition| agenda.touch(partition));
            }
            let save_clock = moment.now_ms - saved_ms >= CLOCK_SAVE_MS;
            saved_ms = if save_clock { moment.now_ms } else { saved_ms };
            let spent = self.look_at_due(&moment, save_clock).await;
            let is_short = self.lanes.borrow().values().any(|lane| lane.store.budget.is_short());
            rest =
                if is_short { interval } else { (spent * REST_FACTOR).min(REST_MAX).max(interval) };
            let deadline = agenda.deadlines.borrow().first().map(|&(deadline, _)| deadline);
            match deadline.map(|deadline| (deadline - self.clock.now_ms()).clamp(0, NAP_MS_MAX)) {
                Some(nap_ms) => drop(
                    timeout(Duration::from_millis(nap_ms as u64), agenda.changed.notified()).await,
                ),
                None => agenda.changed.notified().await,
            }
        }
    }

    /// Returns how long it has kept the disks busy.
    async fn look_at_due(self: &Rc<Self>, moment: &Moment, save_clock: bool) -> Duration {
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
        if self.stopping.get() {
            return Duration::ZERO;
        }
        let began = Instant::now();
        let retired = self.retire(&changed, save_clock).await;
        // What a disk has held up is tried again at the next look.
        if retired != Err(AppendError::DiskFailed) {
            changed
                .iter()
                .filter(|partition| partition.wants_retiring())
                .for_each(|partition| self.agenda.touch(partition));
        }
        if retired.is_ok() { began.elapsed() } else { Duration::ZERO }
    }

    fn look_at(self: &Rc<Self>, partition: &Rc<Partition>, moment: &Moment) {
        if self.stopping.get() || partition.is_deleted() {
            return self.agenda.schedule(partition, None);
        }
        let kept_ms = self
            .directory
            .settings(partition.id)
            .into_iter()
            .flat_map(|settings| self.keep_within(partition, &settings, moment));
        let deadline =
            kept_ms.flatten().min().into_iter().chain(self.scrub_if_due(partition, moment)).min();
        self.agenda.schedule(partition, deadline);
    }

    pub(super) fn upkeep<T>(
        &self,
        partition: &Partition,
        settings: &Settings,
        moment: &Moment,
        judge: impl FnOnce(&Upkeep) -> T,
    ) -> T {
        let leader = partition.leader();
        let copy = leader.copy.borrow();
        judge(&Upkeep {
            segments: copy.segments(),
            size_bytes: copy.size_bytes(),
            cleaning: &copy.cleaning,
            start_offset: partition.start_offset(),
            stable_offset: partition.stable_offset().min(self.held_from(partition)),
            settings,
            moment,
        })
    }

    /// Returns when to look again.
    fn keep_within(
        self: &Rc<Self>,
        partition: &Rc<Partition>,
        settings: &Settings,
        moment: &Moment,
    ) -> [Option<i64>; 2] {
        let is_short = partition.is_short_of_room();
        let (start, wants_roll) = self.upkeep(partition, settings, moment, |log| {
            (log.retained_from(), log.wants_roll() || (is_short && log.wants_roll_for_room()))
        });
        if wants_roll {
            partition.roll(moment.now_ms);
        }
        partition.start_at(start, moment.now_ms);
        let (wanted, next_ms) = self.upkeep(partition, settings, moment, |log| {
            (partition.wants_compaction(log), log.next_ms())
        });
        [next_ms, self.clean_if(wanted, partition, moment.now_ms)]
    }

    /// Moves each log's start to an offset, or to its high watermark. The results are durable starts.
    pub async fn delete_records(
        &self,
        asked: Vec<(LogId, Option<i64>)>,
        even_if_held: bool,
    ) -> Vec<Result<i64, AppendError>> {
        // Clients are still answered, and would see a start that the stop may never save.
        if self.stopping.get() {
            return vec![Err(AppendError::Stopping); asked.len()];
        }
        let mut moved = Vec::new();
        let start = |(log, offset): (LogId, Option<i64>)| {
            let partition = self.partition(log)?;
            let end = partition.high_watermark();
            let offset = offset.unwrap_or(end);
            if !(0..=end).contains(&offset) {
                return Err(AppendError::OutOfRange { offset, end });
            }
            let held = self.held_from(&partition);
            if offset > held && !even_if_held {
                return Err(AppendError::NotForwarded(held));
            }
            partition.start_at(offset, self.clock.now_ms());
            self.agenda.touch(&partition);
            let start = partition.start_offset();
            moved.extend((start > 0).then_some(partition));
            Ok(start)
        };
        let starts: Vec<_> = asked.into_iter().map(start).collect();
        let saved = self.retire(&moved, false).await;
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
            let Some(replica) = partition.replica_on(disk).filter(|replica| replica.is_in_sync())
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
