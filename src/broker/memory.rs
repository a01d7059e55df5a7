//! The memory that connections, requests and replies may hold, on all shards together.
//!
//! Past the limit a request grows only with a **turn**, of which there are few. So half-read requests
//! never deadlock, and the excess is bounded. Each size has its own turns, so that small requests do
//! not wait behind large ones.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};

/// The most that is taken at once on the strength of there being any room at all.
pub const STEP_BYTES: usize = 2 << 20;
/// The largest request of each class, and how many turns it has.
const CLASSES: [(usize, usize); 3] = [(64 << 10, 64), (STEP_BYTES, 8), (usize::MAX, 1)];

const LARGE_STEP_POLL: std::time::Duration = std::time::Duration::from_millis(50);

fn class_of(bytes: usize) -> usize {
    CLASSES.partition_point(|&(largest, _)| largest < bytes)
}

pub struct Memory {
    limit: AtomicUsize,
    used: AtomicUsize,
    room: Notify,
    busy: Notify,
    turns: [Arc<Semaphore>; CLASSES.len()],
}

impl Memory {
    pub fn new(limit: usize) -> Arc<Memory> {
        Arc::new(Memory {
            limit: limit.into(),
            used: AtomicUsize::new(0),
            room: Notify::new(),
            busy: Notify::new(),
            turns: CLASSES.map(|(_, turns)| Arc::new(Semaphore::new(turns))),
        })
    }

    pub fn set_limit(&self, limit: usize) {
        self.limit.store(limit, SeqCst);
        self.room.notify_waiters();
        self.busy.notify_waiters();
    }

    pub fn limit(&self) -> usize {
        self.limit.load(SeqCst)
    }

    pub fn used(&self) -> usize {
        self.used.load(SeqCst)
    }

    pub fn has_room(&self) -> bool {
        self.used() < self.limit()
    }

    pub fn has_room_for(&self, bytes: usize) -> bool {
        self.used() + if bytes > STEP_BYTES { bytes } else { 0 } < self.limit()
    }

    /// A use that hovers at the limit has room every other moment.
    pub fn is_nearly_full(&self) -> bool {
        self.used() >= self.limit() / 8 * 7
    }

    /// About as far past the limit as turns for ordinary requests can take it.
    pub fn is_overrun(&self) -> bool {
        self.used() >= self.limit() / 32 * 35
    }

    pub async fn until_room(&self) {
        until(&self.room, || self.has_room()).await;
    }

    pub fn is_busy(&self) -> bool {
        self.used() >= self.limit() / 2
    }

    pub async fn until_busy(&self) {
        until(&self.busy, || self.is_busy()).await;
    }

    pub fn reservation(self: &Arc<Self>) -> Reservation {
        Reservation { memory: self.clone(), bytes: 0, turn: None }
    }
}

async fn until(changed: &Notify, holds: impl Fn() -> bool) {
    loop {
        let change = changed.notified();
        if holds() {
            return;
        }
        change.await;
    }
}

/// Bytes that count against the limit until this is dropped.
pub struct Reservation {
    memory: Arc<Memory>,
    bytes: usize,
    /// With its class.
    turn: Option<(usize, OwnedSemaphorePermit)>,
}

impl Reservation {
    pub fn memory(&self) -> &Memory {
        &self.memory
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// By `step`, for a request that needs `whole` in all.
    pub fn may_grow(&self, step: usize, whole: usize) -> bool {
        self.turn.as_ref().is_some_and(|&(class, _)| class >= class_of(whole))
            || self.memory.has_room_for(step)
    }

    /// Waits for room, or for a turn.
    pub async fn wait_to_grow(&mut self, step: usize, whole: usize) {
        if self.may_grow(step, whole) {
            return;
        }
        self.turn = None;
        let (class, memory) = (class_of(whole), &self.memory);
        let turn = pin!(memory.turns[class].clone().acquire_owned());
        let room = async {
            until(&memory.room, || memory.has_room()).await;
            // Nothing announces room for a large step.
            while !memory.has_room_for(step) {
                tokio::time::sleep(LARGE_STEP_POLL).await;
            }
        };
        tokio::select! {
            biased;
            permit = turn => self.turn = permit.ok().map(|permit| (class, permit)),
            () = room => {}
        }
    }

    pub fn has_turn(&self) -> bool {
        self.turn.is_some()
    }

    /// Counts memory that is already in use.
    pub fn grow(&mut self, bytes: usize) {
        self.bytes += bytes;
        let before = self.memory.used.fetch_add(bytes, SeqCst);
        if (before + 1..=before + bytes).contains(&(self.memory.limit() / 2)) {
            self.memory.busy.notify_waiters();
        }
    }

    pub fn resize(&mut self, bytes: usize) {
        if bytes > self.bytes {
            return self.grow(bytes - self.bytes);
        }
        let freed = std::mem::replace(&mut self.bytes, bytes) - bytes;
        if freed == 0 {
            return;
        }
        let before = self.memory.used.fetch_sub(freed, SeqCst);
        if (before - freed + 1..=before).contains(&self.memory.limit()) {
            self.memory.room.notify_waiters();
        }
    }

    /// A reservation of `bytes`, which takes over the turn. It takes the bytes too, unless they are `shared`.
    pub fn split(&mut self, bytes: usize, shared: bool) -> Reservation {
        let mut part = self.memory.reservation();
        if !shared {
            part.bytes = std::mem::take(&mut self.bytes);
        }
        part.resize(bytes);
        part.turn = self.turn.take();
        part
    }

    pub fn end_needless_turn(&mut self) {
        self.turn.take_if(|_| self.memory.has_room());
    }

    /// Lets another have it, before a wait that the client controls.
    pub fn end_turn(&mut self) {
        self.turn = None;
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

    const LARGE: usize = 10 << 20;

    #[tokio::test]
    async fn past_the_limit_one_large_request_at_a_time_goes_on_and_small_ones_pass_it() {
        let memory = Memory::new(100);
        let [mut first, mut second, mut small] = [(); 3].map(|()| memory.reservation());
        first.grow(60);
        second.grow(60);
        assert!(first.wait_to_grow(1, LARGE).now_or_never().is_some());
        assert!(second.wait_to_grow(1, LARGE).now_or_never().is_none());
        assert!(small.wait_to_grow(1, 5000).now_or_never().is_some());
        assert!(!small.may_grow(1, LARGE));
        let request = first.split(60, false);
        assert!(!first.may_grow(1, LARGE));
        let mut waiting = pin!(second.wait_to_grow(1, LARGE));
        assert!((&mut waiting).now_or_never().is_none());
        drop(request);
        waiting.await;
        assert_eq!(memory.used(), 60);
    }

    #[test]
    fn a_large_step_must_fit_whole() {
        let memory = Memory::new(LARGE);
        let mut held = memory.reservation();
        held.grow(LARGE - 1);
        assert!(memory.has_room_for(STEP_BYTES) && !memory.has_room_for(STEP_BYTES + 1));
    }
}
