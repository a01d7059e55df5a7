//! Copies the rounds that no checkpoint covers back into their segments, and learns how far each
//! segment was committed. It blocks.
//!
//! | a round is | and a later one was begun | verdict |
//! |---|---|---|
//! | whole | either way | replayed |
//! | not whole | no | torn: it was never acknowledged, and is set aside |
//! | not whole, but has a list | yes | damage: its sound entries are replayed, and all its ends count |
//! | gone, or without a list | yes | damage that may have hit any log |

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::PathBuf;

use bytes::Bytes;

use super::Floor;
use super::format::{Entry, FileHeader, Round};
use crate::disk::{BLOCK, Open};
use crate::log::leftovers;
use crate::log::recovery::set_aside;
use crate::log::{LogId, LogState, Point, StartError, Store, layout};
use crate::stats::{EventKind, Stats};

pub struct JournalFile {
    path: PathBuf,
    pub header: FileHeader,
}

/// How far a segment was committed, and when.
#[derive(Clone, Copy)]
pub struct Committed {
    pub end: Point,
    pub time_ms: i64,
}

#[derive(Default)]
pub struct Replayed {
    /// By log and base offset.
    pub committed: BTreeMap<LogId, BTreeMap<i64, Committed>>,
    /// The logs that had entries in a torn round.
    pub torn: BTreeSet<LogId>,
    /// A committed round is gone, with the names of its logs.
    pub unknown_loss: bool,
}

/// The files that have a header, in the order in which each shard used them.
pub fn list(store: &Store) -> Result<Vec<JournalFile>, StartError> {
    let mut files = Vec::new();
    for &(shard, slot) in &store.journal_files {
        let path = layout::journal(shard, slot);
        let (start, _) = store.fs.open(&path, Open::Existing)?.read_range(0..2 * BLOCK as u64)?;
        let header = FileHeader::decode(&start, shard).map_err(StartError::Newer)?;
        files.extend(header.map(|header| JournalFile { path, header }));
    }
    files.sort_by_key(|file| (file.header.shard, file.header.first_round));
    Ok(files)
}

pub struct Replay<'a> {
    pub store: &'a Store,
    pub stats: &'a Stats,
    pub checkpointed: &'a BTreeMap<LogId, LogState>,
    pub result: Replayed,
}

/// Runs of bytes to write, each with its position, by log and base offset.
type Writes = BTreeMap<(LogId, i64), Vec<(Range, Vec<Bytes>)>>;
type Range = std::ops::Range<u64>;

impl Replay<'_> {
    /// Replays one shard's files. Without a floor, its rounds begin at number `first_round`.
    pub fn shard(
        &mut self,
        files: &[&JournalFile],
        floor: Option<Floor>,
        first_round: u64,
    ) -> io::Result<()> {
        let files = &files
            [files.partition_point(|f| floor.is_some_and(|at| f.header.first_round < at.file))..];
        let mut expected = floor.map_or(first_round, |floor| floor.round);
        if floor
            .is_some_and(|floor| files.first().is_none_or(|f| f.header.first_round != floor.file))
        {
            self.lose("a journal file is missing, or has lost its header");
        }
        for (index, file) in files.iter().enumerate() {
            if file.header.first_round > expected {
                self.lose(&format!(
                    "the rounds before {} are gone",
                    self.store.describe(&file.path)
                ));
                expected = file.header.first_round;
            }
            let resumed = floor.filter(|floor| floor.file == file.header.first_round);
            let start = resumed.map_or(BLOCK as u64, |floor| floor.position);
            self.file(file, start, &mut expected, index + 1 == files.len())?;
        }
        Ok(())
    }

    fn file(
        &mut self,
        file: &JournalFile,
        start: u64,
        expected: &mut u64,
        is_last: bool,
    ) -> io::Result<()> {
        let (source, salt) = (self.store.fs.open(&file.path, Open::Existing)?, file.header.salt);
        let (bytes, all_read) = source.read_range(start..source.size()?)?;
        let path = self.store.describe(&file.path);
        if !all_read {
            self.lose(&format!("the disk cannot read all of {path}"));
        }
        let mut writes = Writes::new();
        let (mut next, mut previous_end) = (Round::find(&bytes, 0, salt), 0);
        while let Some(round) = next {
            next = Round::find(&bytes, round.extent.end, salt);
            let is_final = is_last && next.is_none();
            let (skipped, whole) = (round.number > *expected, round.is_whole());
            let place = format!("round {} of {path}", round.number);
            if skipped || !whole {
                let suspect = bytes.slice(previous_end..round.extent.end.min(bytes.len()));
                let prefix = leftovers::prefix(is_final && !skipped && !self.result.unknown_loss);
                let name = format!("{prefix}{}-round-{}.journal", file.header.shard, round.number);
                set_aside(self.store, &name, suspect)?;
            }
            if skipped || (!is_final && round.entries.is_none()) {
                self.lose(&format!("{place}, or what came before it, cannot be read"));
            } else if !(is_final || (whole && round.frame_sound)) {
                self.stats.report(EventKind::Damage, format_args!("{place} is damaged"));
            }
            (*expected, previous_end) = (round.number + 1, round.extent.end);
            let entries = round.entries.unwrap_or_default();
            if is_final && !whole {
                let message = format!("{place} was cut short by a crash, and is set aside");
                self.stats.report(EventKind::Recovery, message);
                self.result.torn.extend(entries.iter().map(|(entry, ..)| entry.log));
                break;
            }
            for (entry, payload, sound) in entries {
                self.take(entry, payload, sound, round.time_ms, &mut writes)?;
            }
        }
        for ((log, base_offset), runs) in writes {
            let segment = self.store.open_for_writing(log, base_offset, false)?;
            runs.iter()
                .try_for_each(|(range, parts)| segment.cached.write_at(parts, range.start))?;
        }
        Ok(())
    }

    fn take(
        &mut self,
        Entry { log, span }: Entry,
        mut payload: Bytes,
        sound: bool,
        time_ms: i64,
        writes: &mut Writes,
    ) -> io::Result<()> {
        if self.checkpointed.get(&log).is_some_and(|state| {
            state.standing.joining || span.end.offset <= state.sequencer.next_offset
        }) {
            return Ok(());
        }
        let committed = Committed { end: span.end, time_ms };
        self.result.committed.entry(log).or_default().insert(span.base_offset, committed);
        let mut position = span.position;
        if !sound {
            // What reached the segment is likelier to be right. Each batch is checked afterwards.
            let size = self.store.open_for_writing(log, span.base_offset, false)?.cached.size()?;
            payload = payload.split_off(payload.len().min(size.saturating_sub(position) as usize));
            position = position.max(size);
        }
        if payload.is_empty() {
            return Ok(());
        }
        let end = position + payload.len() as u64;
        let runs = writes.entry((log, span.base_offset)).or_default();
        match runs.last_mut().filter(|(range, _)| range.end == position) {
            Some((range, parts)) => {
                range.end = end;
                parts.push(payload);
            }
            None => runs.push((position..end, vec![payload])),
        }
        Ok(())
    }

    fn lose(&mut self, what: &str) {
        let message =
            format!("{what}: acknowledged records may be lost, so every leader epoch is raised");
        self.stats.report(EventKind::Damage, message);
        self.result.unknown_loss = true;
    }
}
