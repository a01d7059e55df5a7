//! What a shard counts for each door other than Kafka's.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

#[derive(Clone, Copy, Debug)]
pub enum DoorCounter {
    Opened,
    Closed,
    /// Durable, with their keys and headers.
    Records,
    Bytes,
    /// Messages or requests that were not stored, and whose sender was told so.
    Refused,
    /// Messages that were not stored, and whose sender cannot be told.
    Dropped,
    /// Stored as they came, without fields.
    Unparsed,
}

#[derive(Default)]
pub struct DoorCounters([AtomicU64; DoorCounter::Unparsed as usize + 1]);

impl DoorCounters {
    pub fn add(&self, counter: DoorCounter, amount: u64) {
        self.0[counter as usize].fetch_add(amount, Relaxed);
    }

    pub fn get(&self, counter: DoorCounter) -> u64 {
        self.0[counter as usize].load(Relaxed)
    }
}
