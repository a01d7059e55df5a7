//! A partition on its shard: one order of batches, its copies, and whoever waits for them.

use std::cell::{Cell, RefCell};
use std::pin::Pin;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use smallvec::SmallVec;
use tokio::sync::Mutex;

use super::watch::{Watch, Watchers};
use crate::config::topic::Settings;
use crate::log::{AppendError, DiskId, LogCopy, LogId, LogState, Moment, Sequencer, Store, Upkeep};
use crate::stats::Pace;

/// A partition counts as being read for this long after a read.
const READER_MEMORY_MS: i64 = 5_000;

pub struct Partition {
    pub id: LogId,
    pub(super) sequencer: RefCell<Sequencer>,
    /// The leading copy comes first.
    pub(super) replicas: SmallVec<[Rc<Replica>; 1]>,
    /// Every copy has the offsets below this on its disk.
    high_watermark: Cell<i64>,
    /// Why no further commit will come.
    closed: RefCell<Option<AppendError>>,
    writers: RefCell<Vec<Waker>>,
    readers: RefCell<Watchers>,
    last_read_ms: Cell<i64>,
    pub(super) pace: Cell<Pace>,
    pub(super) intake: Cell<Intake>,
    /// It is on the keeper's agenda, now and for later.
    pub(super) touched: Cell<bool>,
    pub(super) deadline_ms: Cell<Option<i64>>,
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
#[derive(Clone, Copy, Default)]
pub struct PartitionFacts {
    pub disk: DiskId,
    pub start_offset: i64,
    pub end_offset: i64,
    pub size_bytes: u64,
    pub segments: usize,
    /// Of a compacted topic: what no compaction has been over.
    pub dirty_bytes: u64,
    pub intake: Intake,
}

/// One copy of a partition, and where it stands in its disk's commit loop.
pub(super) struct Replica {
    pub log: LogId,
    pub disk: DiskId,
    pub partition: Weak<Partition>,
    pub copy: RefCell<LogCopy>,
    pub durable_offset: Cell<i64>,
    /// It waits for the next round.
    pub queued: Cell<bool>,
    /// It has changed since its last checkpoint.
    pub dirty: Cell<bool>,
    pub flushing: Cell<bool>,
    pub deleted: Cell<bool>,
    pub direct: Cell<Direct>,
    /// One write to the segments at a time, so never two to one block.
    pub write_turn: Mutex<()>,
    /// Held while it is compacted, and while its old files are removed.
    pub files_turn: Mutex<()>,
    /// Its start or its settled segments differ from the checkpoint's, or it may have stray files.
    pub unretired: Cell<bool>,
}

/// The state of a commit that skips the journal.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Direct {
    Idle,
    Syncing,
    /// The segments have the offsets below this, but for a partial block. A round must say so.
    Synced(i64),
}

impl Partition {
    pub(super) fn load<'a>(
        id: LogId,
        stores: impl Iterator<Item = (DiskId, &'a Store)>,
    ) -> Rc<Partition> {
        Rc::new_cyclic(|partition| {
            let mut leading = None;
            let load = |(disk, store): (DiskId, &Store)| {
                let LogState { sequencer, segments, cleaning } = store.log_state(id);
                let durable_offset = Cell::new(sequencer.next_offset);
                leading.get_or_insert(sequencer);
                Rc::new(Replica {
                    log: id,
                    disk,
                    partition: partition.clone(),
                    copy: RefCell::new(LogCopy::new(
                        id,
                        segments,
                        cleaning,
                        store.tuning.index_interval,
                    )),
                    durable_offset,
                    queued: Cell::new(false),
                    dirty: Cell::new(false),
                    flushing: Cell::new(false),
                    deleted: Cell::new(false),
                    direct: Cell::new(Direct::Idle),
                    write_turn: Mutex::new(()),
                    files_turn: Mutex::new(()),
                    unretired: Cell::new(false),
                })
            };
            let replicas = stores.map(load).collect();
            let sequencer = leading.expect("a partition has a copy");
            Partition {
                id,
                high_watermark: Cell::new(sequencer.next_offset),
                sequencer: RefCell::new(sequencer),
                replicas,
                closed: RefCell::new(None),
                writers: RefCell::default(),
                readers: RefCell::default(),
                last_read_ms: Cell::new(-READER_MEMORY_MS),
                pace: Cell::default(),
                intake: Cell::default(),
                touched: Cell::new(false),
                deadline_ms: Cell::new(None),
            }
        })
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

    pub(super) fn upkeep<T>(
        &self,
        replica: &Replica,
        settings: &Settings,
        moment: &Moment,
        judge: impl FnOnce(&Upkeep) -> T,
    ) -> T {
        let copy = replica.copy.borrow();
        judge(&Upkeep {
            segments: copy.segments(),
            size_bytes: copy.size_bytes(),
            cleaning: &copy.cleaning,
            start_offset: self.start_offset(),
            stable_offset: self.stable_offset(),
            settings,
            moment,
        })
    }

    pub(super) fn roll(&self, now_ms: i64) {
        self.replicas.iter().for_each(|replica| replica.copy.borrow_mut().roll(now_ms));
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
        self.replicas.iter().for_each(|replica| replica.unretired.set(true));
        self.wake();
    }

    pub(super) fn wants_retiring(&self) -> bool {
        self.replicas.iter().any(|replica| {
            let has_spare = replica.copy.borrow().has_segments_below(self.start_offset());
            !replica.deleted.get()
                && (replica.unretired.get() || (has_spare && replica.files_turn.try_lock().is_ok()))
        })
    }

    /// Forgets the aborted transactions of which no copy has a record.
    pub(super) fn forget_aborted(&self) {
        let kept_from = |replica: &Rc<Replica>| {
            let copy = replica.copy.borrow();
            copy.cleaning
                .purged_offset()
                .max(copy.segments().first().map_or(0, |first| first.base_offset))
        };
        let offset = self.replicas.iter().map(kept_from).min().unwrap_or(0);
        self.sequencer.borrow_mut().transactions.forget_below(offset);
    }

    pub(super) fn facts(&self) -> PartitionFacts {
        let copy = self.leader().copy.borrow();
        PartitionFacts {
            disk: self.leader().disk,
            start_offset: self.start_offset(),
            end_offset: self.high_watermark(),
            size_bytes: copy.size_bytes(),
            dirty_bytes: 0,
            segments: copy.segments().len(),
            intake: self.intake.get(),
        }
    }

    pub(super) fn leader(&self) -> &Rc<Replica> {
        &self.replicas[0]
    }

    /// Resolves when every batch accepted so far is durable.
    pub fn all_accepted(self: &Rc<Self>) -> Commit {
        Commit::new(self.clone(), self.sequencer.borrow().next_offset)
    }

    /// Follows a rise in a copy's durable offset.
    pub(super) fn advance(&self, now_ms: i64) {
        let durable = self.replicas.iter().map(|replica| replica.durable_offset.get()).min();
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

    pub(super) fn is_deleted(&self) -> bool {
        self.leader().deleted.get()
    }

    fn wake(&self) {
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
}

impl Commit {
    pub(super) fn new(partition: Rc<Partition>, offset: i64) -> Commit {
        Commit { partition, offset }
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
            return Poll::Ready(Ok(()));
        }
        if let Some(reason) = &*partition.closed.borrow() {
            return Poll::Ready(Err(reason.clone()));
        }
        let mut writers = partition.writers.borrow_mut();
        if !writers.last().is_some_and(|last| last.will_wake(context.waker())) {
            writers.push(context.waker().clone());
        }
        Poll::Pending
    }
}
