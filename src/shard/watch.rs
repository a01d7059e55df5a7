//! How a commit wakes the readers that wait for it, on any shard. A reader hears only of the
//! partitions that changed, so idle ones cost it nothing.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::Notify;

/// Where one reader's watches report.
#[derive(Default)]
pub struct Mailbox {
    fired: Mutex<Vec<u64>>,
    wake: Notify,
}

impl Mailbox {
    /// The ids of the watches that have fired since the last call.
    pub fn take(&self) -> Vec<u64> {
        std::mem::take(&mut self.fired.lock())
    }

    /// Returns after a watch fires, and sometimes before.
    pub async fn wait(&self) {
        self.wake.notified().await;
    }
}

/// One reader's interest in one partition. A read that reaches the end arms it, and it fires once.
pub struct Watch {
    id: u64,
    mailbox: Arc<Mailbox>,
    armed: AtomicBool,
}

impl Watch {
    pub fn new(id: u64, mailbox: Arc<Mailbox>) -> Arc<Watch> {
        Arc::new(Watch { id, mailbox, armed: AtomicBool::new(false) })
    }

    /// If so, the partition has not changed since a read reached its end.
    pub fn is_armed(&self) -> bool {
        self.armed.load(Ordering::Acquire)
    }
}

#[derive(Default)]
pub(crate) struct Watchers(Vec<Weak<Watch>>);

impl Watchers {
    pub fn arm(&mut self, watch: &Arc<Watch>) {
        if watch.armed.swap(true, Ordering::AcqRel) {
            return;
        }
        // Readers come and go on a partition that may never fire.
        if self.0.len() == self.0.capacity() {
            self.0.retain(|watch| watch.strong_count() > 0);
            self.0.reserve(self.0.len());
        }
        self.0.push(Arc::downgrade(watch));
    }

    pub fn fire(&mut self) {
        for watch in self.0.drain(..).filter_map(|watch| watch.upgrade()) {
            watch.armed.store(false, Ordering::Release);
            watch.mailbox.fired.lock().push(watch.id);
            watch.mailbox.wake.notify_one();
        }
    }
}
