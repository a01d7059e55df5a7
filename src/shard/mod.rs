//! What one core does with its partitions: commit, write out, checkpoint and read. Nothing here is
//! shared between threads but a [`Watch`].

mod checkpoint;
mod cleaner;
mod closing;
mod commit;
mod cut;
mod forwarding;
mod handover;
mod in_sync;
mod joining;
mod keeper;
mod lane;
mod lookups;
mod pacing;
mod partition;
mod reads;
mod replica;
mod retire;
mod scrubber;
mod seats;
mod stalls;
mod state_log;
mod stride;
mod transactions;
mod watch;
mod write_out;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use rustc_hash::{FxHashMap, FxHashSet};
use tokio::time::Instant;

use crate::config::topic::Settings;
use crate::disk::Io;
use crate::log::{Admission, AppendError, Clock, DiskId, DiskSet, LogId, Roll, Seats, Store};
use crate::record::{Checked, HEADER_LEN};
use crate::stats::{Counter, Stats};
use cleaner::Cleaner;
use keeper::Agenda;
use lane::Lane;

pub use cleaner::{CleanerError, CleanerFacts, Compacted, Failure};
pub use cut::CutLog;
pub use forwarding::{Backlog, Damage, Hold, Onward, Stretch};
pub use keeper::Droppable;
pub use lane::Knobs;
pub use lookups::OffsetQuery;
pub use partition::{Commit, CopyFacts, Intake, Partition, PartitionFacts};
pub use reads::{Bounds, Fetched, Read};
pub use state_log::{Copies, Progress, StateLog};
#[cfg(test)]
pub(crate) use watch::Watchers;
pub use watch::{Mailbox, Watch};

const LOADS_PER_TURN: usize = 256;
/// How long a producer must have been quiet to make way at the limit. Clients give up a retry far sooner.
const QUIET_MINUTES: [i64; 4] = [24 * 60, 4 * 60, 60, 15];
/// At the limit on producers, room is looked for this often.
const PRODUCER_RECOUNT_MS: i64 = 1000;

/// What a shard asks of the catalog and the roster.
pub trait Directory {
    /// `None` if the log does not exist.
    fn seats(&self, log: LogId) -> Option<Seats>;
    /// `None` unless the log is a topic's partition on this shard.
    fn settings(&self, log: LogId) -> Option<Settings>;
    /// Where the uplinks stand that forward the log, if any do.
    fn hold(&self, log: LogId) -> Option<Hold>;
    /// As an operator knows it.
    fn name(&self, log: LogId) -> String;
}

/// What a batch's topic asks of its log.
#[derive(Clone, Copy)]
pub struct Terms {
    pub roll: Roll,
    /// Its segments are to make room on a full disk, by being dropped or compacted.
    pub makes_room: bool,
    /// `None` for the broker's own records and markers.
    pub min_in_sync: Option<u8>,
}

impl Terms {
    fn own(roll: Roll) -> Terms {
        Terms { roll, makes_room: false, min_in_sync: None }
    }
}

pub struct Shard {
    index: u16,
    pub io: Io,
    pub stats: Arc<Stats>,
    lanes: RefCell<BTreeMap<DiskId, Rc<Lane>>>,
    /// Each is loaded from its checkpoint when it is first used, or soon after the start.
    partitions: RefCell<FxHashMap<LogId, Rc<Partition>>>,
    /// To other shards. A request that is late must not load one again.
    given_away: RefCell<FxHashSet<LogId>>,
    directory: Box<dyn Directory>,
    clock: Arc<Clock>,
    knobs: Cell<Knobs>,
    agenda: Rc<Agenda>,
    cleaner: Cleaner,
    scrub_asked_ms: Cell<Option<i64>>,
    scrubs: Cell<usize>,
    /// No fewer than its partitions remember, and when that was last counted exactly.
    producers: Cell<usize>,
    producers_counted_ms: Cell<i64>,
    stopping: Cell<bool>,
    /// Every stored partition of this shard has been loaded.
    loaded_all: Cell<bool>,
}

impl Shard {
    /// Spawns the shard's tasks on the current thread's runtime.
    pub fn start(
        index: u16,
        io: Io,
        stats: Arc<Stats>,
        stores: &[Arc<Store>],
        knobs: Knobs,
        directory: Box<dyn Directory>,
    ) -> Rc<Shard> {
        let shard = Rc::new(Shard {
            index,
            io,
            stats,
            lanes: RefCell::default(),
            partitions: RefCell::default(),
            given_away: RefCell::default(),
            directory,
            clock: stores[0].clock.clone(),
            knobs: Cell::new(knobs),
            agenda: Rc::default(),
            cleaner: Cleaner::default(),
            scrub_asked_ms: Cell::new(None),
            scrubs: Cell::new(0),
            producers: Cell::new(0),
            producers_counted_ms: Cell::new(0),
            stopping: Cell::new(false),
            loaded_all: Cell::new(false),
        });
        stores.iter().for_each(|store| shard.add_disk(store.clone()));
        tokio::task::spawn_local(shard.clone().keep(stores[0].tuning.upkeep_interval));
        shard
    }

    fn lane(&self, disk: DiskId) -> Option<Rc<Lane>> {
        self.lanes.borrow().get(&disk).cloned()
    }

    fn lanes(&self) -> Vec<Rc<Lane>> {
        self.lanes.borrow().values().cloned().collect()
    }

    /// A partition that belongs to this shard.
    pub fn partition(&self, log: LogId) -> Result<Rc<Partition>, AppendError> {
        if let Some(partition) = self.partitions.borrow().get(&log) {
            return Ok(partition.clone());
        }
        let seats = self.directory.seats(log).ok_or(AppendError::UnknownPartition)?;
        if self.given_away.borrow().contains(&log) {
            return Err(AppendError::Stopping);
        }
        let lanes: Vec<_> = seats
            .in_sync
            .iter()
            .map(|disk| self.lane(disk))
            .collect::<Option<_>>()
            .ok_or(AppendError::Offline)?;
        // It may have been let go with more than its checkpoint has, which only recovery brings back.
        if !log.is_state_log()
            && seats.in_sync.len() > 1
            && lanes.iter().all(|lane| lane.store.has_failed())
        {
            return Err(AppendError::Offline);
        }
        let copies = lanes.into_iter().map(|lane| (lane.clone(), lane.store.log_state(log)));
        let partition = Partition::new(log, copies, seats, self.now_ms());
        self.producers.update(|count| count + partition.sequencer.borrow().producers.count());
        self.partitions.borrow_mut().insert(log, partition.clone());
        Ok(partition)
    }

    /// The time that records arrive at and age by.
    pub fn now_ms(&self) -> i64 {
        self.clock.now_ms()
    }

    /// When [`Self::now_ms`] reaches `ms`.
    pub fn instant(&self, ms: i64) -> Instant {
        Instant::now() + Duration::from_millis((ms - self.now_ms()).max(0) as u64)
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping.get()
    }

    /// Accepts a batch. It may be acknowledged, and read, once the commit resolves.
    pub fn append(
        &self,
        partition: Rc<Partition>,
        mut batch: Checked,
        terms: Terms,
        now_ms: i64,
    ) -> Result<(Admission, Commit), AppendError> {
        let room = self.admits(&partition, terms.min_in_sync, now_ms);
        let admission = self.sequence(&partition, &mut batch, room, now_ms)?;
        if admission.duplicate {
            self.stats.add(Counter::DuplicateBatches, 1);
        } else {
            self.count(&partition, &batch);
            let (replicas, mut roll) = (partition.replicas.borrow(), terms.roll);
            for replica in replicas.iter().filter(|_| terms.makes_room) {
                roll.bytes = roll.bytes.min(replica.lane.store.budget.small_segment_bytes());
            }
            let rolls = replicas
                .iter()
                .all(|replica| replica.copy.borrow().must_roll(&batch, roll, now_ms));
            replicas.iter().for_each(|replica| replica.lane.append(replica, &batch, rolls, now_ms));
        }
        Ok((admission, Commit::new(partition, admission.next_offset).on_terms(terms.min_in_sync)))
    }

    /// In all partitions, the longest quiet first, until there is room to spare.
    fn forget_quiet_producers(&self, now_ms: i64) {
        for quiet_ms in QUIET_MINUTES.map(|minutes| minutes * 60_000) {
            let count = |partition: &Rc<Partition>| {
                let sequencer = &mut *partition.sequencer.borrow_mut();
                sequencer.producers.forget_quiet(quiet_ms, now_ms, &sequencer.transactions);
                sequencer.producers.count()
            };
            self.producers.set(self.partitions.borrow().values().map(count).sum());
            if self.producers.get() * 16 < self.knobs.get().producers_max * 15 {
                return;
            }
        }
    }

    /// Gives a batch its offsets, within the limit on producers.
    fn sequence(
        &self,
        partition: &Partition,
        batch: &mut Checked,
        room: Result<(), AppendError>,
        now_ms: i64,
    ) -> Result<Admission, AppendError> {
        let is_full = || self.producers.get() >= self.knobs.get().producers_max;
        if is_full() && now_ms - self.producers_counted_ms.get() >= PRODUCER_RECOUNT_MS {
            self.forget_quiet_producers(now_ms);
            self.producers_counted_ms.set(now_ms);
        }
        let sequencer = &mut *partition.sequencer.borrow_mut();
        let before = sequencer.producers.count();
        if is_full() && !sequencer.producers.has_room_for(batch.header()) {
            return Err(AppendError::TooManyProducers);
        }
        let admission = sequencer.admit(batch, room, now_ms);
        self.producers.update(|count| (count + sequencer.producers.count()).saturating_sub(before));
        admission
    }

    fn count(&self, partition: &Partition, batch: &Checked) {
        if partition.id.is_state_log() || batch.verdict().is_some() {
            return;
        }
        let (records, bytes, plain_bytes) = (
            batch.header().record_count() as u64,
            batch.size() as u64,
            (HEADER_LEN + batch.plain_bytes()) as u64,
        );
        let recompressed = u64::from(batch.is_recompressed());
        partition.intake.update(|old| Intake {
            records: old.records + records,
            bytes: old.bytes + bytes,
            plain_bytes: old.plain_bytes + plain_bytes,
            recompressed_batches: old.recompressed_batches + recompressed,
        });
        self.stats.add(Counter::BatchesIn, 1);
        self.stats.add(Counter::RecompressedBatches, recompressed);
        self.stats.add(Counter::RecordsIn, records);
        self.stats.add(Counter::BytesIn, bytes);
        self.stats.add(Counter::PlainBytesIn, plain_bytes);
    }

    fn admits(
        &self,
        partition: &Partition,
        min_in_sync: Option<u8>,
        now_ms: i64,
    ) -> Result<(), AppendError> {
        if self.stopping.get() {
            Err(AppendError::Stopping)
        } else {
            partition.admits(min_in_sync, now_ms)
        }
    }

    pub fn set_knobs(&self, knobs: Knobs) {
        self.knobs.set(knobs);
        self.lanes.borrow().values().for_each(|lane| lane.knobs.set(knobs));
    }

    async fn load_all(&self) {
        if self.loaded_all.get() {
            return;
        }
        let stored: Vec<_> = self.lanes().iter().flat_map(|lane| lane.store.logs()).collect();
        for turn in stored.chunks(LOADS_PER_TURN) {
            let ours = turn.iter().filter(|&&log| self.directory.settings(log).is_some());
            ours.for_each(|&log| drop(self.partition(log)));
            tokio::task::yield_now().await;
        }
        self.loaded_all.set(true);
    }

    /// Of every partition that has been written or read, and is not offline.
    pub async fn facts(&self) -> Vec<(LogId, PartitionFacts)> {
        self.load_all().await;
        let moment = self.clock.moment();
        let facts = |(&log, partition): (&LogId, &Rc<Partition>)| {
            let dirty =
                |settings| self.upkeep(partition, &settings, &moment, |log| log.dirty_bytes());
            (
                log,
                PartitionFacts {
                    dirty_bytes: self.directory.settings(log).map_or(0, dirty),
                    ..partition.facts()
                },
            )
        };
        self.partitions.borrow().iter().map(facts).collect()
    }

    /// Of the same partitions: their bytes, and their bytes a second.
    pub async fn loads(&self) -> Vec<(LogId, u64, f64)> {
        self.load_all().await;
        let now_ms = self.now_ms();
        let load = |(&log, partition): (&LogId, &Rc<Partition>)| {
            (log, partition.leader().copy.borrow().size_bytes(), partition.bytes_per_second(now_ms))
        };
        self.partitions.borrow().iter().map(load).collect()
    }

    /// Those that refuse producers for want of space.
    pub fn full_disks(&self) -> DiskSet {
        self.lanes
            .borrow()
            .values()
            .filter(|lane| lane.is_full())
            .map(|lane| lane.store.disk)
            .collect()
    }

    /// Moves all that `disks` have accepted into their segments, and frees their journals.
    pub async fn checkpoint(&self, disks: DiskSet) -> Result<(), AppendError> {
        let save =
            async |disk| self.lane(disk).ok_or(AppendError::Offline)?.attempt_checkpoint().await;
        join_all(disks.iter().map(save)).await.into_iter().collect()
    }

    /// Runs blocking work on each of `disks` in turn.
    pub async fn on_each_disk(
        &self,
        disks: DiskSet,
        work: impl Fn(&Store) -> std::io::Result<()> + Clone + Send + 'static,
    ) -> Result<(), AppendError> {
        for disk in disks.iter() {
            self.lane(disk).ok_or(AppendError::Offline)?.attempt_writing(work.clone()).await?;
        }
        Ok(())
    }
}
