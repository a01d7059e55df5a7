//! Start-up of one disk. It blocks, and runs before any shard does.
//!
//! It can be cut short at any step and run again: nothing that it reads is given up before the new
//! checkpoint is durable.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use uuid::Uuid;

use super::checkpoint::{self, Checkpoint};
use super::clock::Timeline;
use super::envelope::FORMAT_VERSION;
use super::files::Files;
use super::journal::replay::{self, Replay, Replayed};

use super::recover_log::LogRecovery;

use super::{Budget, Clock, DiskId, LogId, LogState, Store, Tuning, layout, sync_root};
use crate::config::Limits;
use crate::disk::{FileSystem, Open, SyncSite, if_found};

use crate::stats::{EventKind, Stats};

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error(
        "it holds data in format {0}, and this weirlog reads only up to {FORMAT_VERSION}; \
         run the version that wrote it"
    )]
    Newer(u32),
    #[error(
        "it holds a record that this weirlog does not know ({0}); run the version that wrote it"
    )]
    UnknownRecord(String),
    #[error(
        "a restore into it has not finished; run `weirlog restore` again, and if that refuses, first empty all the directories of that restore"
    )]
    Restoring,
    #[error(transparent)]
    Io(#[from] io::Error),
}

#[derive(Clone, Copy, PartialEq)]
enum LastRun {
    None,
    Stopped,
    Crashed,
    /// There are data but no checkpoint.
    Unknown,
}

pub struct Recovery<'a> {
    store: Store,
    stats: &'a Stats,
    last_run: LastRun,
    logs: BTreeMap<LogId, LogState>,
    /// The logs whose files have yet to be checked.
    unchecked: BTreeSet<LogId>,
    replayed: Replayed,
}

impl<'a> Recovery<'a> {
    /// Loads the checkpoint and replays the journals.
    pub fn begin(
        fs: Arc<dyn FileSystem>,
        tuning: Tuning,
        limits: &Limits,
        stats: &'a Stats,
        clock: Arc<Clock>,
    ) -> Result<Recovery<'a>, StartError> {
        let loaded = checkpoint::load(&*fs)?;
        let journal_files: BTreeSet<_> = fs
            .list_if_found(layout::journals())?
            .iter()
            .filter_map(|name| layout::parse_journal(name))
            .collect();
        let clean = loaded.newest.as_ref().is_some_and(|checkpoint| checkpoint.clean);
        let directories = if clean { Vec::new() } else { fs.list_if_found(layout::logs())? };
        let last_run = match &loaded.newest {
            Some(_) if clean => LastRun::Stopped,
            Some(_) => LastRun::Crashed,
            None if directories.is_empty() && journal_files.is_empty() => LastRun::None,
            None => LastRun::Unknown,
        };
        let checkpoint = loaded.newest.unwrap_or_else(|| Checkpoint {
            node_id: fs.new_id(),
            disk_id: fs.new_id(),
            ..Checkpoint::default()
        });
        let decode = |(&log, encoded): (&LogId, &Bytes)| match LogState::decode(encoded) {
            Some(state) => Ok((log, state)),
            None => Err(StartError::UnknownRecord(format!("the state of log {log}"))),
        };
        let logs = checkpoint.logs.iter().map(decode).collect::<Result<_, _>>()?;
        let timeline = checkpoint.timeline.clone();
        let store = Store {
            fs,
            tuning,
            clock,
            budget: Budget::default(),
            activity: Default::default(),
            disk: DiskId::default(),
            health: Arc::default(),
            compaction_turn: Default::default(),
            transfer_turn: Default::default(),
            scrub_turn: Default::default(),
            copy_left: Default::default(),
            reserve_short: false.into(),
            files: Files::new(limits.open_segments, limits.index_maps),
            checkpoint: Mutex::new(checkpoint),
            twins: Mutex::new(loaded.twins),
            journal_files,
        };
        let unchecked = directories.iter().filter_map(|name| layout::parse_log_dir(name)).collect();
        let replayed = Replayed::default();
        let mut recovery = Recovery { store, stats, last_run, logs, unchecked, replayed };
        recovery.report_checkpoints(&loaded.unreadable);
        let journals = replay::list(&recovery.store)?;
        recovery.store.fs.create_dir(layout::logs())?;
        recovery.store.fs.create_dir(layout::journals())?;
        if recovery.has_crashed() {
            if_found(recovery.store.fs.remove_file(layout::reserve()))?;
            recovery.replay(&journals)?;
        }
        recovery.set_clock(timeline);
        Ok(recovery)
    }

    /// The clock goes on from the latest time that is stored.
    fn set_clock(&self, timeline: Option<Timeline>) {
        let clock = &self.store.clock;
        let segments = self.logs.values().flat_map(|state| &state.segments);
        let rounds = self.replayed.committed.values().flat_map(BTreeMap::values);
        let stored =
            segments.map(|segment| segment.last_arrival).chain(rounds.map(|round| round.time_ms));
        clock.pass(stored.max().unwrap_or(0));
        timeline.inspect(|timeline| clock.resume(timeline));
    }

    /// Says which of a node's disks this is.
    pub fn name(&mut self, disk: DiskId, node_id: Uuid, disk_id: Uuid) {
        self.store.disk = disk;
        let checkpoint = self.store.checkpoint.get_mut();
        (checkpoint.node_id, checkpoint.disk_id) = (node_id, disk_id);
    }

    /// Only the logs that have been checked can be read.
    pub fn store(&self) -> &Store {
        &self.store
    }

    /// If so, even a log that seems never to have been written needs a new leader epoch.
    pub fn has_lost_rounds(&self) -> bool {
        self.replayed.unknown_loss
    }

    pub fn has_crashed(&self) -> bool {
        matches!(self.last_run, LastRun::Crashed | LastRun::Unknown)
    }

    fn report_checkpoints(&self, unreadable: &[&str]) {
        let Some(name) = unreadable.first() else { return };
        let path = self.store.describe(name.as_ref());
        let (kind, what) = match self.last_run {
            LastRun::None => return,
            LastRun::Unknown => (
                EventKind::Damage,
                "and so is its twin; every segment is being read to make a new one",
            ),
            // A crash can tear one copy. Nothing can tell that from damage, and nothing is lost.
            LastRun::Crashed | LastRun::Stopped => (EventKind::Recovery, "so its twin is used"),
        };
        self.stats.report(kind, format_args!("{path} is missing or unreadable, {what}"));
    }

    fn replay(&mut self, files: &[replay::JournalFile]) -> io::Result<()> {
        let salvage = self.last_run == LastRun::Unknown;
        let (generation, floors) = {
            let mut checkpoint = self.store.checkpoint.lock();
            if salvage {
                checkpoint.generation =
                    files.iter().map(|f| f.header.generation).max().unwrap_or(0);
            }
            (checkpoint.generation, checkpoint.floors.clone())
        };
        let mut shards: BTreeMap<u16, Vec<_>> =
            floors.keys().map(|&shard| (shard, Vec::new())).collect();
        for file in files.iter().filter(|file| file.header.generation == generation) {
            shards.entry(file.header.shard).or_default().push(file);
        }
        let (store, stats) = (&self.store, self.stats);
        let mut replay =
            Replay { store, stats, checkpointed: &self.logs, result: Replayed::default() };
        for (shard, files) in shards {
            let first_round = files.first().filter(|_| salvage).map_or(0, |f| f.header.first_round);
            replay.shard(&files, floors.get(&shard).copied(), first_round)?;
        }
        self.replayed = replay.result;
        self.unchecked.extend(self.replayed.committed.keys().chain(&self.replayed.torn));
        if self.replayed.unknown_loss {
            self.unchecked.extend(self.logs.keys());
        }
        Ok(())
    }

    /// Recovers one log.
    pub fn check(&mut self, log: LogId) -> io::Result<()> {
        if !self.unchecked.remove(&log)
            || self.logs.get(&log).is_some_and(|state| state.standing.joining)
        {
            return Ok(());
        }
        let state = self.logs.entry(log).or_insert_with(|| LogState::new(self.store.first_epoch()));
        let raised = LogRecovery {
            store: &self.store,
            stats: self.stats,
            log,
            state,
            committed: &self.replayed.committed.remove(&log).unwrap_or_default(),
            salvage: self.last_run == LastRun::Unknown,
            has_lost_rounds: self.replayed.unknown_loss,
        }
        .run()?;
        if !raised && (self.replayed.unknown_loss || self.replayed.torn.contains(&log)) {
            state.sequencer.epochs.raise(state.sequencer.next_offset);
        }
        self.store.checkpoint.lock().logs.insert(log, state.encoded());
        Ok(())
    }

    /// Recovers the other logs, and opens the disk for `shards` shards. The logs of `deleted` topics
    /// are only listed, for removal. `first_epoch` is for logs that were never written.
    pub fn finish(
        mut self,
        deleted: &BTreeSet<Uuid>,
        shards: usize,
        first_epoch: i32,
    ) -> Result<Store, StartError> {
        while let Some(&log) = self.unchecked.first() {
            if deleted.contains(&log.topic) {
                self.unchecked.remove(&log);
                self.logs.remove(&log);
                self.store.checkpoint.lock().logs.insert(log, LogState::new(0).encoded());
            }
            self.check(log)?;
        }
        let has_crashed = self.has_crashed();
        let Recovery { mut store, logs, stats, .. } = self;
        if has_crashed {
            store.fs.sync_everything(SyncSite::here())?;
        }
        store.write_checkpoint(&mut store.twins.lock(), |checkpoint| {
            checkpoint.generation += 1;
            checkpoint.clean = false;
            checkpoint.floors.clear();
            checkpoint.first_epoch = first_epoch;
        })?;
        sync_root(&*store.fs)?;
        let is_spare = |&(shard, slot): &(u16, u32)| {
            usize::from(shard) >= shards || slot >= store.tuning.journal_files_max
        };
        for (shard, slot) in store.journal_files.extract_if(.., is_spare) {
            store.fs.remove_file(&layout::journal(shard, slot))?;
        }
        store.trim_unfinished(stats);
        store.fill_reserve();
        store.budget.note_stored(logs.values().map(LogState::size_bytes).sum::<u64>() as i64);
        store.files.close(|_, _| true);
        Ok(store)
    }
}

/// A free name for something that start-up cannot use and must not delete.
pub(super) fn set_aside_path(store: &Store, name: &str) -> io::Result<PathBuf> {
    store.fs.create_dir(layout::set_aside())?;
    let generation = store.checkpoint.lock().generation;
    Ok(layout::set_aside().join(format!("run-{generation}-{name}")))
}

pub(super) fn set_aside(store: &Store, name: &str, bytes: Bytes) -> io::Result<()> {
    store.fs.open(&set_aside_path(store, name)?, Open::Create)?.write_at(&[bytes], 0)
}
