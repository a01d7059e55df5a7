//! One copy of a partition, and where it stands in its disk's commit loop.

use std::cell::{Cell, RefCell};
use std::rc::{Rc, Weak};

use tokio::sync::Mutex;

use super::Partition;
use super::lane::Lane;
use crate::log::{LogCopy, LogId, LogState, Sequencer};

pub(super) struct Replica {
    pub log: LogId,
    pub lane: Rc<Lane>,
    pub partition: Weak<Partition>,
    pub role: Cell<Role>,
    /// The partition's state when this copy was detached, which its last checkpoint saves.
    pub frozen: RefCell<Option<Box<Sequencer>>>,
    pub copy: RefCell<LogCopy>,
    pub durable_offset: Cell<i64>,
    /// It waits for the next round.
    pub queued: Cell<bool>,
    /// It has changed since its last checkpoint.
    pub dirty: Cell<bool>,
    /// It has changed by other means than appends since a checkpoint last looked at it.
    pub altered: Cell<bool>,
    pub flushing: Cell<bool>,
    /// Its shard no longer looks after it.
    pub deleted: Cell<bool>,
    pub direct: Cell<Direct>,
    /// One write to the segments at a time, so never two to one block.
    pub write_turn: Mutex<()>,
    /// Its start or its settled segments differ from the checkpoint's, or it may have stray files.
    pub unretired: Cell<bool>,
    /// Of the segment that is being copied in.
    pub received_bytes: Cell<u64>,
    /// No scrub, and no mending for a reader, starts before these.
    pub scrub_after_ms: Cell<i64>,
    pub mend_after_ms: Cell<i64>,
}

/// The steps by which an attached copy comes into sync.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Role {
    /// It takes new batches, and lacks old segments.
    Joining,
    /// It lacks nothing, but its checkpoint does not say so yet.
    Filled,
    /// The roster may have it in sync.
    CaughtUp,
    InSync,
}

/// The state of a commit that skips the journal.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Direct {
    Idle,
    Syncing,
    /// The segments have the offsets below this, but for a partial block. A round must say so.
    Synced(i64),
}

impl Replica {
    /// Also hands back the part of `state` that belongs to the partition.
    pub fn new(
        partition: Weak<Partition>,
        log: LogId,
        lane: Rc<Lane>,
        state: LogState,
        role: Role,
    ) -> (Rc<Replica>, Sequencer) {
        let LogState { sequencer, segments, cleaning, standing } = state;
        let copy =
            LogCopy::new(log, segments, cleaning, standing, lane.store.tuning.index_interval);
        let replica = Rc::new(Replica {
            log,
            lane,
            partition,
            role: Cell::new(role),
            frozen: RefCell::new(None),
            copy: RefCell::new(copy),
            durable_offset: Cell::new(sequencer.next_offset),
            queued: Cell::new(false),
            dirty: Cell::new(false),
            altered: Cell::new(false),
            flushing: Cell::new(false),
            deleted: Cell::new(false),
            direct: Cell::new(Direct::Idle),
            write_turn: Mutex::new(()),
            unretired: Cell::new(false),
            received_bytes: Cell::new(0),
            scrub_after_ms: Cell::new(0),
            mend_after_ms: Cell::new(0),
        });
        (replica, sequencer)
    }

    pub fn is_in_sync(&self) -> bool {
        self.role.get() == Role::InSync
    }

    /// It is given the partition's batches.
    pub fn is_attached(&self) -> bool {
        !self.deleted.get() && self.frozen.borrow().is_none()
    }

    pub fn is_read(&self, now_ms: i64) -> bool {
        let is_read = |partition: Rc<Partition>| {
            partition.has_readers(now_ms) && std::ptr::eq(&*partition.leader(), self)
        };
        self.partition.upgrade().is_some_and(is_read)
    }

    pub fn mark_altered(self: &Rc<Self>) {
        self.altered.set(true);
        self.lane.mark_dirty(self);
    }

    /// It is given no more batches, and its lane finishes with those that it has.
    pub fn freeze(self: &Rc<Self>, partition: &Partition) {
        // Another checkpoint of it could bring back a log that has been deleted since.
        if !self.is_attached() {
            return;
        }
        self.frozen.replace(Some(Box::new(partition.sequencer.borrow().clone())));
        self.mark_altered();
        self.lane.want_checkpoint();
    }

    /// The batches below this need no longer be in memory, once they are written.
    pub fn spare_below(&self) -> i64 {
        let is_read = self.frozen.borrow().is_none();
        let high_watermark = self
            .partition
            .upgrade()
            .filter(|_| is_read)
            .map(|partition| partition.high_watermark());
        self.durable_offset.get().min(high_watermark.unwrap_or(i64::MAX))
    }
}
