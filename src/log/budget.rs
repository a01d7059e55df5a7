//! How much more a disk may take from producers. Shards count what they accept, and a watcher
//! measures the file system now and then.

use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::Relaxed};

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::config::Storage;
use crate::disk::Space;

const MIB: u64 = 1 << 20;

#[derive(Default)]
pub struct Budget {
    /// Bytes of batches since start. What is not yet written does not show in the file system.
    accepted: AtomicI64,
    written: AtomicI64,
    /// The bytes of all segments, less `accepted`.
    stored_besides: AtomicI64,
    /// Producers are refused once `accepted` is here.
    limit: AtomicI64,
    /// The watcher is called once `accepted` is here.
    alarm: AtomicI64,
    capacity: AtomicI64,
    used: AtomicBool,
    on_use: Notify,
    on_alarm: Notify,
    /// As last measured.
    space: Mutex<Space>,
    on_measured: Notify,
}

impl Budget {
    /// The bytes that producers may still add. They are refused unless it is positive.
    pub fn room(&self) -> i64 {
        self.limit.load(Relaxed) - self.accepted.load(Relaxed)
    }

    pub fn stored_bytes(&self) -> u64 {
        (self.stored_besides.load(Relaxed) + self.accepted.load(Relaxed)).max(0) as u64
    }

    /// Of the disk, or `storage.max_size` if that is less.
    pub fn capacity(&self) -> u64 {
        self.capacity.load(Relaxed) as u64
    }

    /// With less room than this, whatever can make room should.
    pub fn margin(&self) -> u64 {
        (self.capacity() / 16).min(1024 * MIB)
    }

    pub fn is_short(&self) -> bool {
        self.room() < self.margin() as i64
    }

    /// Room is made by the segment, so on a small disk those that are to make it are small.
    pub fn small_segment_bytes(&self) -> u64 {
        (self.capacity() / 64).max(MIB / 4)
    }

    pub fn accept(&self, bytes: u64) {
        let before = self.accepted.fetch_add(bytes as i64, Relaxed);
        if (before + 1..=before + bytes as i64).contains(&self.alarm.load(Relaxed)) {
            self.on_alarm.notify_one();
        }
        self.note_use();
    }

    /// Also for accepted bytes that will never be written.
    pub fn note_written(&self, bytes: u64) {
        self.written.fetch_add(bytes as i64, Relaxed);
    }

    /// Segments have grown or shrunk by other means than appends.
    pub fn note_stored(&self, change: i64) {
        self.stored_besides.fetch_add(change, Relaxed);
    }

    /// A write found no space, whatever was last measured.
    pub fn exhaust(&self) {
        self.limit.store(self.accepted.load(Relaxed), Relaxed);
        self.note_use();
    }

    pub fn ask_for_measuring(&self) {
        self.on_alarm.notify_one();
        self.note_use();
    }

    fn note_use(&self) {
        if !self.used.load(Relaxed) && !self.used.swap(true, Relaxed) {
            self.on_use.notify_one();
        }
    }

    /// Sets the room anew. `space` may block.
    pub fn measure(
        &self,
        settings: &Storage,
        space: impl FnOnce() -> std::io::Result<Space>,
    ) -> std::io::Result<()> {
        self.used.store(false, Relaxed);
        // Read first, so that a write in between counts twice and not never.
        let written = self.written.load(Relaxed);
        let space = space()?;
        let (limit, capacity) = self.limit_in(settings, space, written);
        self.limit.store(limit, Relaxed);
        self.alarm.store(limit - self.room() / 2, Relaxed);
        self.capacity.store(capacity as i64, Relaxed);
        *self.space.lock() = space;
        self.on_measured.notify_waiters();
        Ok(())
    }

    pub fn space(&self) -> Space {
        *self.space.lock()
    }

    /// Has the watcher measure, and returns when it has. A disk that hangs never does.
    pub async fn measured_anew(&self) {
        let measured = self.on_measured.notified();
        self.ask_for_measuring();
        measured.await;
    }

    /// With the capacity.
    fn limit_in(&self, settings: &Storage, space: Space, written: i64) -> (i64, u64) {
        let Space { total, free } = space;
        let keep_free = settings.keep_free.unwrap_or((total / 20).clamp(4 * MIB, 1024 * MIB));
        let max_size = settings.max_size.unwrap_or(u64::MAX).min(i64::MAX as u64 / 2);
        // Some network file systems give no size at all.
        let (total, free) =
            if total == 0 { (max_size, max_size + keep_free) } else { (total, free) };
        let limit = (written + free.min(i64::MAX as u64 / 2) as i64 - keep_free as i64)
            .min(max_size as i64 - self.stored_besides.load(Relaxed));
        (limit, total.min(max_size))
    }

    /// Returns once half of the room has gone since it was measured.
    pub async fn alarmed(&self) {
        self.on_alarm.notified().await;
    }

    /// Returns once the disk has been used since it was measured.
    pub async fn used(&self) {
        while !self.used.load(Relaxed) {
            self.on_use.notified().await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn room_counts_unwritten_bytes_and_both_settings() {
        let (budget, mut settings) = (Budget::default(), Storage::default());
        let room = |settings: &Storage, free| {
            budget.measure(settings, || Ok(Space { total: 1000 * MIB, free })).unwrap();
            budget.room() / MIB as i64
        };
        assert_eq!(room(&settings, 200 * MIB), 150);
        budget.accept(100 * MIB);
        assert_eq!(room(&settings, 200 * MIB), 50);
        budget.note_written(100 * MIB);
        assert_eq!([100, 20].map(|free| room(&settings, free * MIB)), [50, -30]);
        (settings.keep_free, settings.max_size) = (Some(0), Some(130 * MIB));
        assert_eq!([100, 20].map(|free| room(&settings, free * MIB)), [30, 20]);
    }
}
