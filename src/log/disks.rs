//! A node's disks by number, which of them hold a log, and how each is faring.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

/// Over a node's life, since a number is never used again.
pub const DISKS_MAX: usize = 64;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct DiskId(pub usize);

#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DiskSet(u64);

impl DiskSet {
    pub fn of(disk: DiskId) -> DiskSet {
        DiskSet(1 << disk.0)
    }

    pub fn contains(self, disk: DiskId) -> bool {
        self.covers(DiskSet::of(disk))
    }

    pub fn covers(self, other: DiskSet) -> bool {
        (other - self).is_empty()
    }

    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub fn len(self) -> usize {
        self.0.count_ones() as usize
    }

    pub fn with(self, disk: DiskId) -> DiskSet {
        self | DiskSet::of(disk)
    }

    pub fn without(self, disk: DiskId) -> DiskSet {
        self - DiskSet::of(disk)
    }

    pub fn iter(mut self) -> impl Iterator<Item = DiskId> + Clone {
        std::iter::from_fn(move || {
            let first = (!self.is_empty()).then(|| DiskId(self.0.trailing_zeros() as usize))?;
            self = self.without(first);
            Some(first)
        })
    }
}

impl std::ops::BitOr for DiskSet {
    type Output = DiskSet;

    fn bitor(self, other: DiskSet) -> DiskSet {
        DiskSet(self.0 | other.0)
    }
}

impl std::ops::BitAnd for DiskSet {
    type Output = DiskSet;

    fn bitand(self, other: DiskSet) -> DiskSet {
        DiskSet(self.0 & other.0)
    }
}

impl std::ops::Sub for DiskSet {
    type Output = DiskSet;

    fn sub(self, other: DiskSet) -> DiskSet {
        DiskSet(self.0 & !other.0)
    }
}

impl FromIterator<DiskId> for DiskSet {
    fn from_iter<I: IntoIterator<Item = DiskId>>(disks: I) -> DiskSet {
        disks.into_iter().fold(DiskSet::default(), DiskSet::with)
    }
}

impl fmt::Debug for DiskSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.iter().map(|disk| disk.0)).finish()
    }
}

/// Where a log's copies are, and where they are to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Seats {
    pub wanted: DiskSet,
    /// Each has every acknowledged record. Never empty.
    pub in_sync: DiskSet,
    /// The copies that it has had in sync at once, so that adding one does not raise what
    /// `min.insync.replicas` demands until it is there.
    pub reached: u8,
}

/// On the node's first disk, where all is while there is no other.
impl Default for Seats {
    fn default() -> Seats {
        Seats { wanted: DiskSet::of(DiskId(0)), in_sync: DiskSet::of(DiskId(0)), reached: 1 }
    }
}

#[derive(Default)]
pub struct Health {
    failed: AtomicBool,
    /// The operations that are overdue.
    stalls: AtomicUsize,
    changed: Notify,
}

/// The disk counts as stalled until this is dropped.
pub struct Stall(Arc<Health>);

impl Health {
    pub fn has_failed(&self) -> bool {
        self.failed.load(SeqCst)
    }

    pub fn is_stalled(&self) -> bool {
        self.stalls.load(SeqCst) > 0
    }

    pub fn is_down(&self) -> bool {
        self.has_failed() || self.is_stalled()
    }

    pub fn fail(&self) {
        if !self.failed.swap(true, SeqCst) {
            self.changed.notify_waiters();
        }
    }

    pub fn stall(self: &Arc<Self>) -> Stall {
        if self.stalls.fetch_add(1, SeqCst) == 0 {
            self.changed.notify_waiters();
        }
        Stall(self.clone())
    }

    pub async fn until(&self, holds: impl Fn(&Health) -> bool) {
        loop {
            let changed = self.changed.notified();
            if holds(self) {
                return;
            }
            changed.await;
        }
    }
}

impl Drop for Stall {
    fn drop(&mut self) {
        if self.0.stalls.fetch_sub(1, SeqCst) == 1 {
            self.0.changed.notify_waiters();
        }
    }
}
