//! Counters, latencies and events. Each shard has its own set, so that counting is never contended.

mod counters;
mod doors;
mod events;
mod latency;
mod pace;
mod sharing;

use std::fmt::Display;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::SyncSender;
use std::time::{SystemTime, UNIX_EPOCH};

use parking_lot::Mutex;

use crate::config::Protocol;

pub use counters::Counter;
pub use doors::{DoorCounter, DoorCounters};
pub use events::{Event, EventKind, Urgency};
pub use latency::{Latency, LatencySummary, Times};
pub use pace::Pace;
pub use sharing::without_quotations;

/// One more than the highest API key in Kafka's protocol, with room to grow.
const API_KEYS: usize = 128;

/// The wall clock in milliseconds since 1970.
pub fn wall_clock_ms() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_millis() as i64)
}

/// What all shards write to one disk: journal rounds and segment writes.
#[derive(Default)]
pub struct Activity {
    writes: AtomicU64,
    bytes: AtomicU64,
    pub syncs: Latency,
}

impl Activity {
    pub fn note_write(&self, bytes: u64) {
        self.writes.fetch_add(1, Relaxed);
        self.bytes.fetch_add(bytes, Relaxed);
    }

    /// The writes, and their bytes.
    pub fn written(&self) -> (u64, u64) {
        (self.writes.load(Relaxed), self.bytes.load(Relaxed))
    }
}

#[repr(align(128))]
pub struct Stats {
    counters: [AtomicU64; Counter::ALL.len()],
    doors: [DoorCounters; Protocol::ALL.len()],
    /// From a whole request to its reply, by API key.
    requests: Box<[Latency]>,
    /// Replies that carried an error, by API key.
    errors: [AtomicU64; API_KEYS],
    /// From the start of a journal write until it is durable.
    pub sync_latency: Latency,
    events: Mutex<events::History>,
    reported: AtomicU64,
    log: Option<SyncSender<Event>>,
}

impl Stats {
    /// New events also go to `log`, unless it is full: a shard never waits for a terminal.
    pub fn new(log: Option<SyncSender<Event>>) -> Stats {
        Stats {
            counters: std::array::from_fn(|_| AtomicU64::new(0)),
            doors: Default::default(),
            requests: (0..API_KEYS).map(|_| Latency::default()).collect(),
            errors: std::array::from_fn(|_| AtomicU64::new(0)),
            sync_latency: Latency::default(),
            events: Mutex::default(),
            reported: AtomicU64::new(0),
            log,
        }
    }

    pub fn add(&self, counter: Counter, amount: u64) {
        self.counters[counter as usize].fetch_add(amount, Relaxed);
    }

    pub fn get(&self, counter: Counter) -> u64 {
        self.counters[counter as usize].load(Relaxed)
    }

    pub fn door(&self, protocol: Protocol) -> &DoorCounters {
        &self.doors[protocol as usize]
    }

    pub fn requests(&self, api_key: i16) -> &Latency {
        &self.requests[api_key as usize % API_KEYS]
    }

    pub fn add_error(&self, api_key: i16) {
        self.errors[api_key as usize % API_KEYS].fetch_add(1, Relaxed);
    }

    pub fn errors(&self, api_key: i16) -> u64 {
        self.errors[api_key as usize % API_KEYS].load(Relaxed)
    }

    pub fn report(&self, kind: EventKind, message: impl Display) {
        let to_log = self.events.lock().record(kind, &message.to_string(), wall_clock_ms());
        self.reported.fetch_add(1, Relaxed);
        if let (Some(event), Some(log)) = (to_log, &self.log) {
            let _ = log.try_send(event);
        }
    }

    /// How many events there have been, repeats included.
    pub fn reported(&self) -> u64 {
        self.reported.load(Relaxed)
    }

    pub fn events(&self) -> Vec<Event> {
        self.events.lock().all()
    }
}
