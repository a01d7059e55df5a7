//! Lets a partition change its shard without a request going astray or being overtaken.
//!
//! Whatever is sent to a partition holds a pass from before it picks the shard until it has arrived.
//! A move waits until no pass is out, on any shard, and gives none out until it is done.

use std::cell::{Cell, RefCell};

use rustc_hash::FxHashMap;
use tokio::sync::Notify;

use crate::log::LogId;

#[derive(Default)]
pub(super) struct Routes {
    paused: Cell<bool>,
    passes: Cell<usize>,
    changed: Notify,
    /// A request may hold a snapshot of the catalog from before a move.
    moved: RefCell<FxHashMap<LogId, u16>>,
}

pub(super) struct Pass<'a>(&'a Routes);

impl Routes {
    pub async fn pass(&self) -> Pass<'_> {
        while self.paused.get() {
            // Boxed, so that it adds nothing to the size of every connection's task.
            Box::pin(self.changed.notified()).await;
        }
        self.passes.update(|count| count + 1);
        Pass(self)
    }

    /// `placed` is the shard that some snapshot of the catalog gives.
    pub fn shard_of(&self, log: LogId, placed: u16) -> u16 {
        self.moved.borrow().get(&log).copied().unwrap_or(placed)
    }

    /// Returns once no pass is out. [`Self::resume`] must follow, even if this is cut short.
    pub async fn pause(&self) {
        self.paused.set(true);
        while self.passes.get() > 0 {
            self.changed.notified().await;
        }
    }

    pub fn resume(&self, moved: &[(LogId, u16)]) {
        self.moved.borrow_mut().extend(moved.iter().copied());
        self.paused.set(false);
        self.changed.notify_waiters();
    }
}

impl Drop for Pass<'_> {
    fn drop(&mut self) {
        self.0.passes.update(|count| count - 1);
        if self.0.paused.get() {
            self.0.changed.notify_waiters();
        }
    }
}
