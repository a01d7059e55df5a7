//! One data directory, shared by every shard that has logs in it. Methods that touch it block.

use std::collections::BTreeSet;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use rustc_hash::FxHashSet;
use uuid::Uuid;

use super::checkpoint::Checkpoint;
use super::files::Files;
use super::{
    Budget, Clock, DiskId, Health, IndexAppend, LogId, LogState, Tuning, Twins, Update, layout,
};
use crate::config::Storage;
use crate::disk::{File, FileSystem, SyncSite, if_found, is_shortage};
use crate::stats::Activity;

/// What the rest of the broker must know of a log before it is loaded.
pub struct StoredLog {
    pub log: LogId,
    pub leader_epoch: i32,
    /// Each producer's id and epoch.
    pub open_transactions: Vec<(i64, i16)>,
}

pub struct Store {
    pub disk: DiskId,
    pub health: Arc<Health>,
    pub fs: Arc<dyn FileSystem>,
    pub tuning: Tuning,
    pub files: Files,
    pub clock: Arc<Clock>,
    pub budget: Budget,
    pub activity: Activity,
    /// One compaction at a time bounds their memory, and their share of the disk.
    pub compaction_turn: tokio::sync::Mutex<()>,
    pub transfer_turn: tokio::sync::Mutex<()>,
    pub scrub_turn: tokio::sync::Mutex<()>,
    /// The checkpoint has taken in a copy that no partition writes to any more.
    pub copy_left: tokio::sync::Notify,
    pub(super) reserve_short: AtomicBool,
    /// The newest checkpoint. Held only for a moment, so shards may read it.
    pub(super) checkpoint: Mutex<Checkpoint>,
    /// Held while a checkpoint is synced and written.
    pub(super) twins: Mutex<Twins>,
    /// The journal files found at start, by shard and slot.
    pub(super) journal_files: BTreeSet<(u16, u32)>,
}

impl Store {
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

    pub fn holds(&self, log: LogId) -> bool {
        self.checkpoint.lock().logs.contains_key(&log)
    }

    pub fn outline(&self, log: LogId) -> StoredLog {
        let sequencer = self.log_state(log).sequencer;
        let open = sequencer.transactions.open().iter().map(|(&id, open)| (id, open.epoch));
        StoredLog {
            log,
            leader_epoch: sequencer.epochs.current(),
            open_transactions: open.collect(),
        }
    }

    pub fn logs(&self) -> Vec<LogId> {
        let logs = self.checkpoint.lock().logs.clone();
        logs.keys().copied().collect()
    }

    fn logs_of(&self, topic: Uuid) -> Vec<LogId> {
        let logs = self.checkpoint.lock().logs.clone();
        let range = LogId { topic, partition: 0 }..=LogId { topic, partition: i32::MAX };
        logs.range(range).map(|(&log, _)| log).collect()
    }

    pub fn has_failed(&self) -> bool {
        self.health.has_failed()
    }

    /// Ends all writing: after a failed sync, Linux may let the next succeed without the data.
    pub fn fail(&self) {
        self.health.fail();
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

    pub(super) fn sync_segment(&self, file: &dyn File, index: Option<&dyn File>) -> io::Result<()> {
        self.synced(file.sync(SyncSite::here()))?;
        index.map_or(Ok(()), |index| self.synced(index.sync(SyncSite::here())))
    }

    /// Syncs the whole file system.
    pub(super) fn sync_all(&self) -> io::Result<()> {
        self.sync_all_holding(&self.twins.lock())
    }

    /// Linux reports a write error to one sync only, so no checkpoint may be written until it is known.
    fn sync_all_holding(&self, _: &Twins) -> io::Result<()> {
        self.synced(self.fs.sync_everything(SyncSite::here()))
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
        let mut twins = self.twins.lock();
        if !segments_synced {
            self.sync_all_holding(&twins)?;
        }
        self.write_checkpoint(&mut twins, |checkpoint| checkpoint.apply(update))
    }

    /// Records a stop in good order. Every shard must have saved all it has, and stopped.
    pub fn close(&self) -> io::Result<()> {
        self.write_checkpoint(&mut self.twins.lock(), |checkpoint| checkpoint.clean = true)
    }

    pub(super) fn write_checkpoint(
        &self,
        twins: &mut Twins,
        change: impl FnOnce(&mut Checkpoint),
    ) -> io::Result<()> {
        if self.has_failed() {
            return Err(io::Error::other("an earlier write or sync failed"));
        }
        let mut next = self.checkpoint.lock().clone();
        change(&mut next);
        next.sequence += 1;
        next.timeline = Some(self.clock.moment().timeline());
        let written = twins.write(&*self.fs, next.sealed()).inspect_err(|_| self.fail());
        // One copy may hold it even after an error, so the next must build on it.
        *self.checkpoint.lock() = next;
        written?
    }

    /// Removes the topics' files. Their deletion must be durable. The checkpoint may not list them all.
    pub fn remove_topics(&self, topics: &BTreeSet<Uuid>) -> io::Result<()> {
        let stored = self
            .fs
            .list(layout::logs())?
            .into_iter()
            .filter_map(|name| layout::parse_log_dir(&name));
        self.remove_logs(&Vec::from_iter(stored.filter(|log| topics.contains(&log.topic))))
    }

    /// Takes the topics out of the checkpoint. No journal may still speak of them.
    pub fn forget_topics(&self, topics: &BTreeSet<Uuid>) -> io::Result<()> {
        let removed = topics.iter().flat_map(|&topic| self.logs_of(topic)).collect();
        self.save(Update { removed, ..Update::default() }, &[], true)
    }

    /// Removes the files of whole logs for good.
    pub fn remove_logs(&self, logs: &[LogId]) -> io::Result<()> {
        let doomed: FxHashSet<_> = logs.iter().collect();
        self.files.close(|(log, _), _| doomed.contains(log));
        for &log in logs {
            if_found(self.fs.remove_dir_all(&layout::log_dir(log)))?;
        }
        self.remove_stale_tallies();
        self.budget.ask_for_measuring();
        self.synced(self.fs.sync_dir(layout::logs(), SyncSite::here()))
    }

    /// Measures the disk for its budget, and makes up the reserve once there is room to spare.
    pub fn measure(&self, settings: &Storage) -> io::Result<()> {
        self.budget.measure(settings, || self.fs.space())?;
        if self.budget.is_short() && self.release_deleted() {
            self.budget.measure(settings, || self.fs.space())?;
        }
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
