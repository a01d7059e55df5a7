//! Keeps slow and idle clients from holding the memory that others need. Unlike the other doors'
//! connections, hyper's keep their buffers for as long as they are open.

use std::cell::{Cell, RefCell};
use std::io;
use std::rc::Rc;
use std::time::Duration;

use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::{Instant, sleep, timeout};

use super::BUFFER_BYTES_MAX;
use crate::broker::{Broker, Reservation};

/// One for reading, and a smaller one for the heads of replies.
const BUFFERS_BYTES: usize = BUFFER_BYTES_MAX + (8 << 10);
/// While memory is nearly short, a client has this long for a head, or for so much of a body.
const STRIDE: Duration = Duration::from_secs(2);
const STRIDE_BYTES: usize = 8 << 10;

/// While memory is short, so many more connections may each make one request. Those that have sent
/// under a stride have their own places, so that they do not wait behind large bodies.
static OVERDRAFTS: [Semaphore; 2] = [const { Semaphore::const_new(64) }; 2];

pub struct Vigil {
    broker: Rc<Broker>,
    /// Set while the client is what we wait for.
    waiting_since: Cell<Option<Instant>>,
    /// Earlier waits in this stride, and the bytes that they brought.
    stride: Cell<(Duration, usize)>,
    is_in_request: Cell<bool>,
    overdraft: RefCell<Option<SemaphorePermit<'static>>>,
    has_buffers: Cell<bool>,
}

impl Vigil {
    pub fn new(broker: Rc<Broker>) -> Vigil {
        Vigil {
            broker,
            waiting_since: Cell::new(Some(Instant::now())),
            stride: Cell::default(),
            is_in_request: Cell::new(false),
            overdraft: RefCell::default(),
            has_buffers: Cell::new(false),
        }
    }

    /// Waits until a client that has sent so many bytes may have its buffers.
    pub async fn admit(&self, sent: usize) -> Reservation {
        let memory = &self.broker.shared.memory;
        let overdrafts = &OVERDRAFTS[usize::from(sent >= STRIDE_BYTES)];
        self.waiting_since.set(None);
        tokio::select! {
            biased;
            () = memory.until_room() => {}
            permit = overdrafts.acquire() => drop(self.overdraft.replace(permit.ok())),
        }
        self.has_buffers.set(true);
        self.await_client();
        let mut held = memory.reservation();
        held.grow(BUFFERS_BYTES);
        held
    }

    pub fn begin_request(&self) {
        self.is_in_request.set(true);
        self.waiting_since.set(None);
    }

    pub fn await_client(&self) {
        self.waiting_since.update(|since| since.or_else(|| Some(Instant::now())));
    }

    pub fn note_bytes(&self, count: usize) {
        let (waited, bytes) = self.stride.get();
        let waited = waited + self.waiting_since.take().map_or(Duration::ZERO, |at| at.elapsed());
        let is_complete = bytes + count >= STRIDE_BYTES;
        self.stride.set(if is_complete { Default::default() } else { (waited, bytes + count) });
    }

    /// Returns whether the connection may stay open.
    pub fn end_request(&self) -> bool {
        self.is_in_request.set(false);
        self.stride.take();
        self.waiting_since.set(Some(Instant::now()));
        let mut overdraft = self.overdraft.borrow_mut();
        overdraft.take_if(|_| self.broker.shared.memory.has_room());
        overdraft.is_none()
    }

    fn waited(&self) -> Duration {
        let since = self.waiting_since.get();
        since.map_or(Duration::ZERO, |since| self.stride.get().0 + since.elapsed())
    }

    /// Resolves when the connection must close. Between requests that is no fault of the client's.
    pub async fn expired(&self) -> io::Result<()> {
        let memory = &self.broker.shared.memory;
        let cause = loop {
            let (waited, idle_time) = (self.waited(), self.broker.config().limits.idle_time);
            if waited >= idle_time {
                break "it has sent next to nothing of its body for limits.idle_time";
            }
            if waited >= STRIDE && self.has_buffers.get() && memory.is_nearly_full() {
                break "it was slow to send its body while limits.memory was short";
            }
            if waited < STRIDE || memory.is_busy() {
                let due = STRIDE.checked_sub(waited).unwrap_or(STRIDE);
                sleep(due.min(idle_time - waited)).await;
            } else {
                let _ = timeout(idle_time - waited, memory.until_busy()).await;
            }
        };
        match self.is_in_request.get() {
            true => Err(io::Error::new(io::ErrorKind::TimedOut, cause)),
            false => Ok(()),
        }
    }
}
