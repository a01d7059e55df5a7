//! The memory that requests and replies may hold, on all shards together.
//!
//! Bytes count when they arrive, not when they are announced, so a silent client holds nothing. Past
//! the limit connections stop reading, but for one at a time, so that half-read requests can never
//! deadlock.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};

pub struct Memory {
    limit: AtomicUsize,
    used: AtomicUsize,
    room: Notify,
    overdraft: Arc<Semaphore>,
}

impl Memory {
    pub fn new(limit: usize) -> Arc<Memory> {
        let overdraft = Arc::new(Semaphore::new(1));
        Arc::new(Memory {
            limit: limit.into(),
            used: AtomicUsize::new(0),
            room: Notify::new(),
            overdraft,
        })
    }

    pub fn set_limit(&self, limit: usize) {
        self.limit.store(limit, SeqCst);
        self.room.notify_waiters();
    }

    pub fn used(&self) -> usize {
        self.used.load(SeqCst)
    }

    pub fn has_room(&self) -> bool {
        self.used() < self.limit.load(SeqCst)
    }

    pub fn reservation(self: &Arc<Self>) -> Reservation {
        Reservation { memory: self.clone(), bytes: 0, overdraft: None }
    }
}

/// Bytes that count against the limit until this is dropped.
pub struct Reservation {
    memory: Arc<Memory>,
    bytes: usize,
    overdraft: Option<OwnedSemaphorePermit>,
}

impl Reservation {
    pub fn may_grow(&self) -> bool {
        self.overdraft.is_some() || self.memory.has_room()
    }

    /// Waits until there is room, or until it is this reservation's turn to overdraw.
    pub async fn wait_to_grow(&mut self) {
        let mut turn = pin!(self.memory.overdraft.clone().acquire_owned());
        loop {
            let room = self.memory.room.notified();
            if self.overdraft.is_some() || self.memory.has_room() {
                return;
            }
            tokio::select! {
                () = room => {}
                permit = &mut turn => self.overdraft = permit.ok(),
            }
        }
    }

    pub fn is_overdrawing(&self) -> bool {
        self.overdraft.is_some()
    }

    /// Counts memory that is already in use.
    pub fn grow(&mut self, bytes: usize) {
        self.bytes += bytes;
        self.memory.used.fetch_add(bytes, SeqCst);
    }

    pub fn resize(&mut self, bytes: usize) {
        if bytes >= self.bytes {
            return self.grow(bytes - self.bytes);
        }
        let freed = std::mem::replace(&mut self.bytes, bytes) - bytes;
        let before = self.memory.used.fetch_sub(freed, SeqCst);
        if (before - freed + 1..=before).contains(&self.memory.limit.load(SeqCst)) {
            self.memory.room.notify_waiters();
        }
    }

    /// Moves `bytes` to a new reservation, and the turn to overdraw with them.
    pub fn split(&mut self, bytes: usize) -> Reservation {
        self.bytes -= bytes;
        Reservation { memory: self.memory.clone(), bytes, overdraft: self.overdraft.take() }
    }

    pub fn end_needless_overdraft(&mut self) {
        self.overdraft.take_if(|_| self.memory.has_room());
    }

    /// Lets another overdraw, before a wait that the client controls.
    pub fn end_overdraft(&mut self) {
        self.overdraft = None;
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.resize(0);
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn past_the_limit_one_request_at_a_time_goes_on() {
        let memory = Memory::new(100);
        let (mut first, mut second) = (memory.reservation(), memory.reservation());
        first.grow(60);
        second.grow(60);
        assert!(first.wait_to_grow().now_or_never().is_some());
        assert!(second.wait_to_grow().now_or_never().is_none());
        let request = first.split(60);
        assert!(!first.may_grow());
        let mut waiting = pin!(second.wait_to_grow());
        assert!((&mut waiting).now_or_never().is_none());
        drop(request);
        waiting.await;
        assert_eq!(memory.used(), 60);
    }
}
