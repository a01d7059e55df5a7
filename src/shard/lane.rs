//! One shard's work on one disk: the state that its commit loop, its writer and its checkpoints
//! share.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::{Mutex, Notify, Semaphore};
use tokio::task::{AbortHandle, spawn_local};

use super::keeper::Agenda;
use super::replica::Replica;
use super::stalls::Waits;
use super::stride::Stride;
use crate::disk::{File, Io, SyncSite, is_shortage};
use crate::log::journal::Journal;
use crate::log::{AppendError, LogCopy, Segment, Store};
use crate::record::Checked;
use crate::stats::{Counter, EventKind, Stats};

/// How often a full disk is tried again.
pub const RETRY: Duration = Duration::from_secs(1);
/// Segment writes that no commit waits for, at once. More would only delay the journal.
pub const BACKGROUND_WRITES_MAX: usize = 4;
/// A commit delay ends once this much waits. More would save little, and producers whose windows
/// are full could send no more anyway.
pub const GATHERED_ENOUGH: usize = 256 << 10;
/// File reads at once, so that readers never take all the I/O threads.
const FILE_READS_MAX: usize = 4;
const UNBUDGETED_MAX: u64 = 64 << 10;
/// A log that has rolled this often asks for a checkpoint.
const CHANGED_SEGMENTS_MAX: usize = 16;
/// Files that have not been used for this long are closed.
const IDLE: Duration = Duration::from_secs(60);

/// The settings of a lane that can change while it runs.
#[derive(Clone, Copy)]
pub struct Knobs {
    pub commit_delay: Duration,
    /// A tail buffer is written to its segment when it has this much to write.
    pub write_size: u64,
    /// For all tail buffers together.
    pub tail_bytes_max: usize,
    /// Over all partitions of the shard.
    pub producers_max: usize,
    pub compaction_memory: usize,
    /// Bytes a second. `None` is unlimited.
    pub compaction_rate: Option<u64>,
    pub move_rate: Option<u64>,
    pub scrub_rate: Option<u64>,
    pub scrub_interval: Option<Duration>,
    /// `None` while the node has one disk.
    pub stall_timeout: Option<Duration>,
}

pub struct Lane {
    pub store: Arc<Store>,
    pub io: Io,
    pub stats: Arc<Stats>,
    pub knobs: Cell<Knobs>,
    pub journal: RefCell<Journal>,
    /// Held while a round is in flight.
    pub round_turn: Mutex<()>,
    pub queue: RefCell<VecDeque<Rc<Replica>>>,
    pub queued: Notify,
    /// Queued since the last round.
    pub gathered_bytes: Cell<usize>,
    pub gathered: Notify,
    /// What the next checkpoint must save.
    pub dirty: RefCell<Vec<Rc<Replica>>>,
    /// Appended since the last checkpoint began.
    pub dirty_bytes: Cell<u64>,
    /// Segments that were begun and are in no checkpoint yet.
    pub new_segments: Cell<usize>,
    pub checkpoint_wanted: Cell<bool>,
    pub checkpointer: Notify,
    pub checkpoint_turn: Mutex<()>,
    /// The memory of all tail buffers.
    pub tail_bytes: Cell<usize>,
    pub relieving: Cell<bool>,
    pub relief_turn: Mutex<()>,
    pub background_writes: Semaphore,
    pub stride: Stride,
    pub files_used: Notify,
    /// Stays set until a checkpoint has found room for all that is waiting.
    pub full: Cell<bool>,
    /// For the cut of a backup, the high watermarks of its copies stand still.
    pub is_paused: Cell<bool>,
    /// The disk is full and so is the journal.
    pub journal_starved: Cell<bool>,
    /// Part of the reserve was given up, and the checkpoint still found no room.
    pub reserve_wasted: Cell<bool>,
    /// Accepted, and not yet told to the budget that all shards share.
    unbudgeted: Cell<u64>,
    pub file_reads: Semaphore,
    pub waits: Waits,
    /// An empty round is to show whether the disk still answers.
    pub probe_wanted: Cell<bool>,
    tasks: RefCell<Vec<AbortHandle>>,
    pub agenda: Rc<Agenda>,
}

impl Lane {
    pub fn start(
        shard: u16,
        store: Arc<Store>,
        io: &Io,
        stats: Arc<Stats>,
        knobs: Knobs,
        agenda: Rc<Agenda>,
    ) -> Rc<Lane> {
        let lane = Rc::new(Lane {
            journal: RefCell::new(Journal::new(&store, shard)),
            io: io.on(&*store.fs),
            store,
            stats,
            knobs: Cell::new(knobs),
            round_turn: Mutex::new(()),
            queue: RefCell::default(),
            queued: Notify::new(),
            gathered_bytes: Cell::new(0),
            gathered: Notify::new(),
            dirty: RefCell::default(),
            dirty_bytes: Cell::new(0),
            new_segments: Cell::new(0),
            checkpoint_wanted: Cell::new(false),
            checkpointer: Notify::new(),
            checkpoint_turn: Mutex::new(()),
            tail_bytes: Cell::new(0),
            relieving: Cell::new(false),
            relief_turn: Mutex::new(()),
            background_writes: Semaphore::new(BACKGROUND_WRITES_MAX),
            stride: Stride::default(),
            files_used: Notify::new(),
            full: Cell::new(false),
            is_paused: Cell::new(false),
            journal_starved: Cell::new(false),
            reserve_wasted: Cell::new(false),
            unbudgeted: Cell::new(0),
            file_reads: Semaphore::new(FILE_READS_MAX),
            waits: Waits::default(),
            probe_wanted: Cell::new(false),
            tasks: RefCell::default(),
            agenda,
        });
        let tasks = [
            spawn_local(super::commit::run(lane.clone())),
            spawn_local(lane.clone().run_checkpoints()),
            spawn_local(lane.clone().close_idle_files()),
            spawn_local(lane.clone().watch_for_stalls()),
        ];
        lane.tasks.replace(tasks.iter().map(|task| task.abort_handle()).collect());
        lane
    }

    /// Lets go of all that keeps the disk's files open.
    pub fn shut(&self) {
        self.tasks.take().iter().for_each(AbortHandle::abort);
        drop((self.queue.take(), self.dirty.take()));
    }

    fn is_shut(&self) -> bool {
        self.tasks.borrow().is_empty()
    }

    /// A reader may be rebuilding an index, or mending. The semaphore is fair, so this outlasts them all.
    pub async fn outlast_readers(&self) {
        drop(self.file_reads.acquire_many(FILE_READS_MAX as u32).await);
    }

    pub fn probe(&self) {
        self.probe_wanted.set(true);
        self.queued.notify_one();
    }

    /// It refuses producers for want of space.
    pub fn is_full(&self) -> bool {
        self.journal_starved.get() || self.full.get() || self.store.budget.room() <= 0
    }

    /// A full disk still takes the broker's `own` records while the journal has room: deletion is the cure.
    pub fn admits(&self, own: bool) -> Result<(), AppendError> {
        if self.store.has_failed() {
            Err(AppendError::DiskFailed)
        } else if self.journal_starved.get() || (!own && self.is_full()) {
            Err(AppendError::DiskFull)
        } else if !own && self.is_backed_up() {
            Err(AppendError::DiskStalled)
        } else {
            Ok(())
        }
    }

    pub fn append(&self, replica: &Rc<Replica>, batch: &Checked, rolls: bool, now_ms: i64) {
        let changed_segments = self.change(replica, |copy| {
            copy.append(batch, rolls, now_ms);
            let is_first = |last: &Segment| last.end.position == batch.size() as u64;
            let is_new = copy.segments().last().is_some_and(is_first);
            self.new_segments.update(|count| count + usize::from(is_new));
            copy.changed_segments()
        });
        self.dirty_bytes.set(self.dirty_bytes.get() + batch.size() as u64);
        if changed_segments > CHANGED_SEGMENTS_MAX {
            self.want_checkpoint();
        }
        self.mark_dirty(replica);
        self.enqueue(replica);
        self.note_gathered(batch.size());
        self.unbudgeted.update(|bytes| bytes + batch.size() as u64);
        if self.unbudgeted.get() >= UNBUDGETED_MAX {
            self.tell_budget();
        }
    }

    pub fn tell_budget(&self) {
        self.store.budget.accept(self.unbudgeted.take());
    }

    pub fn note_gathered(&self, bytes: usize) {
        let before = self.gathered_bytes.replace(self.gathered_bytes.get().saturating_add(bytes));
        if before < GATHERED_ENOUGH && before + bytes >= GATHERED_ENOUGH {
            self.gathered.notify_one();
        }
    }

    /// Changes a copy, and keeps count of the memory that it holds.
    pub fn change<T>(&self, replica: &Replica, change: impl FnOnce(&mut LogCopy) -> T) -> T {
        let mut copy = replica.copy.borrow_mut();
        let before = copy.held_bytes();
        let result = change(&mut copy);
        if !replica.deleted.get() {
            self.tail_bytes.set(self.tail_bytes.get() + copy.held_bytes() - before);
        }
        result
    }

    pub fn enqueue(&self, replica: &Rc<Replica>) {
        if !replica.queued.replace(true) && !self.is_shut() {
            let mut queue = self.queue.borrow_mut();
            if queue.is_empty() {
                self.queued.notify_one();
            }
            queue.push_back(replica.clone());
        }
    }

    pub fn mark_dirty(&self, replica: &Rc<Replica>) {
        if !replica.dirty.replace(true) && !self.is_shut() {
            self.dirty.borrow_mut().push(replica.clone());
            self.checkpointer.notify_one();
        }
    }

    pub fn want_checkpoint(&self) {
        if !self.checkpoint_wanted.replace(true) {
            self.checkpointer.notify_one();
        }
    }

    pub fn forget(&self, replica: &Replica) {
        self.tail_bytes.set(self.tail_bytes.get() - replica.copy.borrow().held_bytes());
        replica.deleted.set(true);
        self.store.budget.note_written(replica.copy.borrow().unwritten_bytes());
    }

    pub async fn write(
        &self,
        file: &Arc<dyn File>,
        parts: Vec<Bytes>,
        position: u64,
        sync: Option<SyncSite>,
    ) -> io::Result<()> {
        let counter = if self.io.is_uring() { Counter::UringWrites } else { Counter::ThreadWrites };
        self.stats.add(counter, 1);
        self.io.write(file, parts, position, sync).await
    }

    /// Leaves the budget with what the checkpoint holds of a deleted copy, which goes with that.
    pub fn unbudget(&self, replica: &Replica) {
        self.tell_budget();
        let checkpointed = self.store.log_state(replica.log).size_bytes();
        self.store
            .budget
            .note_stored(checkpointed as i64 - replica.copy.borrow().size_bytes() as i64);
    }

    /// Runs blocking work on the store.
    pub async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Store) -> T + Send + 'static,
    ) -> T {
        let store = self.store.clone();
        self.files_used.notify_one();
        self.io.run(move || work(&store)).await
    }

    pub async fn run_in_background<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Store) -> T + Send + 'static,
    ) -> T {
        let store = self.store.clone();
        self.files_used.notify_one();
        self.io.run_in_background(move || work(&store)).await
    }

    /// Decides what a failed operation means for the disk, and acts on it.
    pub fn trouble(&self, error: io::Error) -> AppendError {
        let root = self.store.fs.root().display();
        if is_shortage(&error) && !self.store.has_failed() {
            self.full.set(true);
            self.store.budget.exhaust();
            self.want_checkpoint();
            let message = format!("{root} takes no records until there is room: {error}");
            self.stats.report(EventKind::DiskFull, message);
            return AppendError::DiskFull;
        }
        self.store.fail();
        let message = format!("{root} has failed, and takes no more writes: {error}");
        self.stats.report(EventKind::DiskFailed, message);
        // Whoever waits for a commit waits on a dirty copy.
        for partition in
            self.dirty.borrow().iter().filter_map(|replica| replica.partition.upgrade())
        {
            partition.close_if_all_failed();
        }
        AppendError::DiskFailed
    }

    async fn close_idle_files(self: Rc<Self>) {
        loop {
            self.files_used.notified().await;
            loop {
                tokio::time::sleep(IDLE).await;
                let store = self.store.clone();
                if !self.io.run(move || store.files.close_idle(IDLE)).await {
                    break;
                }
            }
        }
    }
}
