//! One data directory, shared by every shard that has logs in it. Methods that touch it block.

use std::collections::BTreeSet;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use rustc_hash::FxHashSet;
use uuid::Uuid;

use super::checkpoint::{Checkpoint, Copies};
use super::files::Files;
use super::{Budget, Clock, IndexAppend, LogId, LogState, Tuning, Update, layout};
use crate::config::Storage;
use crate::disk::{FileSystem, SyncSite, if_found, is_shortage};

/// A disk's place among the data directories of this run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DiskId(pub usize);

pub struct Store {
    pub fs: Arc<dyn FileSystem>,
    pub tuning: Tuning,
    pub files: Files,
    pub clock: Arc<Clock>,
    pub budget: Budget,
    /// One compaction at a time bounds their memory, and their share of the disk.
    pub compaction_turn: tokio::sync::Mutex<()>,
    pub(super) reserve_short: AtomicBool,
    /// The newest checkpoint. Held only for a moment, so shards may read it.
    pub(super) checkpoint: Mutex<Checkpoint>,
    /// Held while a checkpoint is synced and written.
    pub(super) copies: Mutex<Copies>,
    /// The journal files found at start, by shard and slot.
    pub(super) journal_files: BTreeSet<(u16, u32)>,
    pub(super) failed: AtomicBool,
}

impl Store {
    pub fn node_id(&self) -> Uuid {
        self.checkpoint.lock().node_id
    }

    pub fn first_epoch(&self) -> i32 {
        self.checkpoint.lock().first_epoch
    }

    /// The log as of the last checkpoint, which for a log that no shard holds is all there is.
    pub fn log_state(&self, log: LogId) -> LogState {
        let encoded = self.checkpoint.lock().logs.get(&log).cloned();
        match encoded {
            Some(encoded) => LogState::decode(&encoded).expect("start-up decoded every log"),
            None => LogState::new(self.first_epoch()),
        }
    }

    pub fn logs(&self) -> Vec<LogId> {
        let logs = self.checkpoint.lock().logs.clone();
        logs.keys().copied().collect()
    }

    pub fn logs_of(&self, topic: Uuid) -> Vec<LogId> {
        let logs = self.checkpoint.lock().logs.clone();
        let range = LogId { topic, partition: 0 }..=LogId { topic, partition: i32::MAX };
        logs.range(range).map(|(&log, _)| log).collect()
    }

    pub fn has_failed(&self) -> bool {
        self.failed.load(Ordering::Acquire)
    }

    /// Ends all writing: after a failed sync, Linux may let the next succeed without the data.
    pub fn fail(&self) {
        self.failed.store(true, Ordering::Release);
    }

    /// Passes on the result of a sync, failing the disk if it failed.
    pub fn synced(&self, result: io::Result<()>) -> io::Result<()> {
        // Syncing a directory begins by opening it, which needs a descriptor.
        let not_tried = |error: &io::Error| {
            error.kind() != io::ErrorKind::StorageFull
                && error.kind() != io::ErrorKind::QuotaExceeded
                && is_shortage(error)
        };
        result.inspect_err(|error| {
            if !not_tried(error) {
                self.fail()
            }
        })
    }

    /// Makes the names of a log's directory and of the files in it durable.
    pub fn sync_names(&self, log: LogId) -> io::Result<()> {
        self.synced(self.fs.sync_dir(&layout::log_dir(log), SyncSite::here()))?;
        self.synced(self.fs.sync_dir(layout::logs(), SyncSite::here()))
    }

    /// Writes index entries and then the checkpoint. Unless `segments_synced`, it syncs the whole
    /// file system between the two.
    pub fn save(
        &self,
        update: Update,
        indexes: &[IndexAppend],
        segments_synced: bool,
    ) -> io::Result<()> {
        for append in indexes {
            let Some(file) = append.write(self)?.filter(|_| segments_synced) else { continue };
            self.synced(file.sync(SyncSite::here()))?;
            if append.after.count == 0 {
                self.synced(self.fs.sync_dir(&layout::log_dir(append.log), SyncSite::here()))?;
            }
        }
        for &log in &update.removed {
            self.budget.note_stored(-(self.log_state(log).size_bytes() as i64));
            self.budget.ask_for_measuring();
        }
        // Linux reports a write error to one sync only, so no other shard may save in between.
        let mut copies = self.copies.lock();
        if !segments_synced {
            self.synced(self.fs.sync_everything(SyncSite::here()))?;
        }
        self.write_checkpoint(&mut copies, |checkpoint| checkpoint.apply(update))
    }

    /// Records a stop in good order. Every shard must have saved all it has, and stopped.
    pub fn close(&self) -> io::Result<()> {
        self.write_checkpoint(&mut self.copies.lock(), |checkpoint| checkpoint.clean = true)
    }

    pub(super) fn write_checkpoint(
        &self,
        copies: &mut Copies,
        change: impl FnOnce(&mut Checkpoint),
    ) -> io::Result<()> {
        if self.has_failed() {
            return Err(io::Error::other("an earlier write or sync failed"));
        }
        let mut next = self.checkpoint.lock().clone();
        change(&mut next);
        next.sequence += 1;
        next.timeline = Some(self.clock.moment().timeline());
        let written = copies.write(&*self.fs, &next).inspect_err(|_| self.fail());
        // One copy may hold it even after an error, so the next must build on it.
        *self.checkpoint.lock() = next;
        written?
    }

    /// Removes whole logs for good. The deletion of their topic must be durable.
    pub fn remove_logs(&self, logs: &[LogId]) -> io::Result<()> {
        let doomed: FxHashSet<_> = logs.iter().collect();
        self.files.close(|(log, _), _| doomed.contains(log));
        for &log in logs {
            if_found(self.fs.remove_dir_all(&layout::log_dir(log)))?;
        }
        self.budget.ask_for_measuring();
        self.synced(self.fs.sync_dir(layout::logs(), SyncSite::here()))
    }

    /// Measures the disk for its budget, and makes up the reserve once there is room to spare.
    pub fn measure(&self, settings: &Storage) -> io::Result<()> {
        self.budget.measure(settings, || self.fs.space())?;
        if self.budget.room() > 0 && self.reserve_short.load(Ordering::Relaxed) {
            self.fill_reserve();
            self.budget.measure(settings, || self.fs.space())?;
        }
        Ok(())
    }

    /// A path in the data directory, as an operator would type it.
    pub fn describe(&self, path: &Path) -> String {
        self.fs.root().join(path).display().to_string()
    }
}
