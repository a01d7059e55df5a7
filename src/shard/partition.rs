//! A partition on its shard: one order of batches, its copies, and whoever waits for them.

use std::cell::{Cell, RefCell};
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use smallvec::SmallVec;
use tokio::sync::Mutex;

use super::lane::Lane;
use super::replica::{Replica, Role};
use super::watch::{Watch, Watchers};
use crate::log::{AppendError, DiskId, LogId, LogState, Seats, SegmentId, SegmentView, Sequencer};
use crate::stats::Pace;

/// A partition counts as being read for this long after a read.
const READER_MEMORY_MS: i64 = 5_000;

pub(super) type Replicas = SmallVec<[Rc<Replica>; 2]>;

pub struct Partition {
    pub id: LogId,
    pub(super) sequencer: RefCell<Sequencer>,
    /// Those that are attached, of which at least one is in sync.
    pub(super) replicas: RefCell<Replicas>,
    pub(super) seats: Cell<Seats>,
    /// A copy that cannot be dropped is down.
    pub(super) held_up: Cell<Option<Outage>>,
    /// Held while it is compacted or copied, and while its old files are removed.
    pub(super) files_turn: Mutex<()>,
    /// How often segments have gone or been replaced. Reads of different editions do not fit together.
    pub(super) edition: Cell<u32>,
    /// Every attached copy has the offsets below this on its disk.
    high_watermark: Cell<i64>,
    /// Why no further commit will come.
    closed: RefCell<Option<AppendError>>,
    /// Its shard no longer looks after it.
    pub(super) deleted: Cell<bool>,
    writers: RefCell<Vec<Waker>>,
    readers: RefCell<Watchers>,
    last_read_ms: Cell<i64>,
    pub(super) pace: Cell<Pace>,
    pub(super) intake: Cell<Intake>,
    /// It is on the keeper's agenda, now and for later.
    pub(super) touched: Cell<bool>,
    pub(super) deadline_ms: Cell<Option<i64>>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Outage {
    Stalled,
    Failed,
}

impl From<Outage> for AppendError {
    fn from(outage: Outage) -> AppendError {
        match outage {
            Outage::Stalled => AppendError::DiskStalled,
            Outage::Failed => AppendError::DiskFailed,
        }
    }
}

/// What a partition has accepted since start.
#[derive(Clone, Copy, Default)]
pub struct Intake {
    pub records: u64,
    pub bytes: u64,
    pub plain_bytes: u64,
    /// Those that came in another codec than the topic's.
    pub recompressed_batches: u64,
}

/// A partition as an operator sees it.
#[derive(Clone, Default)]
pub struct PartitionFacts {
    /// Of the leading copy, which is the one that is read.
    pub disk: DiskId,
    pub start_offset: i64,
    pub end_offset: i64,
    pub size_bytes: u64,
    pub segments: usize,
    /// Of a compacted topic: what no compaction has been over.
    pub dirty_bytes: u64,
    pub intake: Intake,
    /// Those that are in sync or catching up.
    pub copies: SmallVec<[CopyFacts; 2]>,
}

impl PartitionFacts {
    pub fn copy_on(&self, disk: DiskId) -> Option<&CopyFacts> {
        self.copies.iter().find(|copy| copy.disk == disk)
    }
}

#[derive(Clone, Copy)]
pub struct CopyFacts {
    pub disk: DiskId,
    /// Of what is durable. A copy that is catching up has the newest records, and lacks older ones.
    pub end_offset: i64,
    pub size_bytes: u64,
}

impl Partition {
    /// `copies` are in sync, and equal.
    pub(super) fn new(
        id: LogId,
        copies: impl Iterator<Item = (Rc<Lane>, LogState)>,
        seats: Seats,
        now_ms: i64,
    ) -> Rc<Partition> {
        let partition = Rc::new_cyclic(|partition| {
            let (mut replicas, mut shared) = (Replicas::new(), None);
            for (lane, state) in copies {
                let (replica, sequencer) =
                    Replica::new(partition.clone(), id, lane, state, Role::InSync);
                replicas.push(replica);
                shared.get_or_insert(sequencer);
            }
            // So that reads are spread over the disks.
            let first =
                (id.topic.as_u128() as usize).wrapping_add(id.partition as usize) % replicas.len();
            replicas.rotate_left(first);
            let sequencer = shared.expect("a partition has a copy");
            Partition {
                id,
                high_watermark: Cell::new(sequencer.next_offset),
                sequencer: RefCell::new(sequencer),
                replicas: RefCell::new(replicas),
                seats: Cell::new(seats),
                held_up: Cell::new(None),
                files_turn: Mutex::new(()),
                edition: Cell::new(0),
                closed: RefCell::new(None),
                deleted: Cell::new(false),
                writers: RefCell::default(),
                readers: RefCell::default(),
                last_read_ms: Cell::new(-READER_MEMORY_MS),
                pace: Cell::default(),
                intake: Cell::default(),
                touched: Cell::new(false),
                deadline_ms: Cell::new(None),
            }
        });
        // A copy that has just gone down is about to be dropped, and batches can wait for that.
        if partition.leader().lane.store.health.is_down() {
            partition.follow(seats, false, now_ms);
        }
        partition
    }

    pub fn high_watermark(&self) -> i64 {
        self.high_watermark.get()
    }

    pub fn start_offset(&self) -> i64 {
        self.sequencer.borrow().start_offset
    }

    /// Every transaction with a record below this is decided.
    pub fn stable_offset(&self) -> i64 {
        let sequencer = self.sequencer.borrow();
        sequencer.transactions.stable_offset(self.high_watermark()).max(sequencer.start_offset)
    }

    pub(super) fn view(&self, replica: &Replica, id: SegmentId) -> Option<SegmentView> {
        replica.copy.borrow().view_of(id, &self.sequencer.borrow().epochs)
    }

    pub(super) fn roll(&self, now_ms: i64) {
        self.replicas.borrow().iter().for_each(|replica| replica.copy.borrow_mut().roll(now_ms));
    }

    /// Moves the start on. The files go when the copies are retired.
    pub(super) fn start_at(&self, offset: i64, now_ms: i64) {
        if offset <= self.start_offset() {
            return;
        }
        self.sequencer.borrow_mut().start_offset = offset;
        if offset == self.sequencer.borrow().next_offset {
            self.roll(now_ms);
        }
        self.replicas.borrow().iter().for_each(|replica| replica.unretired.set(true));
        self.wake();
    }

    pub(super) fn wants_retiring(&self) -> bool {
        let wants = |replica: &Rc<Replica>| {
            let has_spare = replica.copy.borrow().has_segments_below(self.start_offset());
            replica.unretired.get() || (has_spare && self.files_turn.try_lock().is_ok())
        };
        !self.is_deleted() && self.replicas.borrow().iter().any(wants)
    }

    /// Forgets the aborted transactions of which no copy has a record.
    pub(super) fn forget_aborted(&self) {
        let kept_from = |replica: &Rc<Replica>| {
            let copy = replica.copy.borrow();
            copy.cleaning
                .purged_offset()
                .max(copy.segments().first().map_or(0, |first| first.base_offset))
        };
        let offset = self.replicas.borrow().iter().map(kept_from).min().unwrap_or(0);
        self.sequencer.borrow_mut().transactions.forget_below(offset);
    }

    pub(super) fn bytes_per_second(&self, now_ms: i64) -> f64 {
        let Intake { records, bytes, .. } = self.intake.get();
        self.pace.get().per_second(now_ms) * bytes as f64 / records.max(1) as f64
    }

    pub(super) fn facts(&self) -> PartitionFacts {
        let facts = |replica: &Rc<Replica>| CopyFacts {
            disk: replica.lane.store.disk,
            end_offset: replica.durable_offset.get(),
            size_bytes: replica.copy.borrow().size_bytes() + replica.received_bytes.get(),
        };
        let leader = self.leader();
        let copy = leader.copy.borrow();
        PartitionFacts {
            disk: leader.lane.store.disk,
            start_offset: self.start_offset(),
            end_offset: self.high_watermark(),
            size_bytes: copy.size_bytes(),
            dirty_bytes: 0,
            segments: copy.segments().len(),
            intake: self.intake.get(),
            copies: self.replicas.borrow().iter().map(facts).collect(),
        }
    }

    /// Resolves when every batch accepted so far is durable.
    pub fn all_accepted(self: &Rc<Self>) -> Commit {
        Commit::new(self.clone(), self.sequencer.borrow().next_offset)
    }

    /// Follows a rise in a copy's durable offset, or the loss of a copy that lagged.
    pub(super) fn advance(&self, now_ms: i64) {
        if self.replicas.borrow().iter().any(|replica| replica.lane.is_paused.get()) {
            return;
        }
        let durable =
            self.replicas.borrow().iter().map(|replica| replica.durable_offset.get()).min();
        if let Some(durable) = durable.filter(|&durable| durable > self.high_watermark.get()) {
            self.high_watermark.set(durable);
            self.sequencer.borrow_mut().transactions.note_durable(durable);
            let mut pace = self.pace.get();
            pace.note(now_ms, durable);
            self.pace.set(pace);
            self.wake();
        }
    }

    pub(super) fn close(&self, reason: AppendError) {
        self.closed.replace(Some(reason));
        self.wake();
    }

    pub(super) fn check_open(&self) -> Result<(), AppendError> {
        self.closed.borrow().clone().map_or(Ok(()), Err)
    }

    pub(super) fn is_deleted(&self) -> bool {
        self.deleted.get()
    }

    pub(super) fn wake(&self) {
        self.readers.borrow_mut().fire();
        self.writers.borrow_mut().drain(..).for_each(Waker::wake);
    }

    pub(super) fn watch(&self, watch: &Arc<Watch>) {
        self.readers.borrow_mut().arm(watch);
    }

    pub(super) fn note_read(&self, now_ms: i64) {
        self.last_read_ms.set(now_ms);
    }

    pub(super) fn has_readers(&self, now_ms: i64) -> bool {
        now_ms - self.last_read_ms.get() < READER_MEMORY_MS
    }
}

/// Resolves when a partition is durable up to an offset, or never will be.
pub struct Commit {
    partition: Rc<Partition>,
    offset: i64,
    /// For a producer, who can send again and so is not kept waiting for a disk that is down.
    min_in_sync: Option<u8>,
}

impl Commit {
    pub(super) fn new(partition: Rc<Partition>, offset: i64) -> Commit {
        Commit { partition, offset, min_in_sync: None }
    }

    pub(super) fn on_terms(self, min_in_sync: Option<u8>) -> Commit {
        Commit { min_in_sync, ..self }
    }

    pub fn offset(&self) -> i64 {
        self.offset
    }
}

impl Future for Commit {
    type Output = Result<(), AppendError>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let partition = &self.partition;
        if partition.high_watermark.get() >= self.offset {
            let is_enough = self.min_in_sync.is_none_or(|least| partition.has_in_sync(least));
            return Poll::Ready(if is_enough {
                Ok(())
            } else {
                Err(AppendError::TooFewCopiesTookIt)
            });
        }
        partition.check_open()?;
        if let (Some(_), Some(outage)) = (self.min_in_sync, partition.held_up.get()) {
            return Poll::Ready(Err(outage.into()));
        }
        let mut writers = partition.writers.borrow_mut();
        if !writers.last().is_some_and(|last| last.will_wake(context.waker())) {
            writers.push(context.waker().clone());
        }
        Poll::Pending
    }
}
