//! Removes the files of a log that its checkpoint has let go of, or never took in. It blocks.

use std::io;

use super::segment::end_with_original;
use super::{Cleaning, LogId, LogState, Segment, Standing, Store, layout};
use crate::disk::{Open, if_found, is_shortage};

/// News of a log that can go into the checkpoint while its newest records are only in the journal.
pub struct Amendment {
    pub(super) log: LogId,
    pub(super) start_offset: i64,
    pub(super) cleaning: Cleaning,
    pub(super) standing: Standing,
    /// All the segments below `unsettled_offset`.
    pub(super) settled: Vec<Segment>,
    pub(super) unsettled_offset: i64,
}

impl Store {
    pub fn amend(&self, amendments: Vec<Amendment>) -> io::Result<()> {
        let amended =
            |Amendment { log, start_offset, cleaning, standing, mut settled, unsettled_offset }| {
                let LogState { mut sequencer, segments, .. } = self.log_state(log);
                sequencer.start_offset = start_offset;
                settled.extend(
                    segments.into_iter().filter(|segment| segment.base_offset >= unsettled_offset),
                );
                end_with_original(&mut settled, self.clock.now_ms());
                (log, LogState { sequencer, segments: settled, cleaning, standing }.encoded())
            };
        let logs: Vec<_> = amendments.into_iter().map(amended).collect();
        self.write_checkpoint(&mut self.twins.lock(), |checkpoint| checkpoint.logs.extend(logs))
    }

    /// The logs' checkpoint must be durable, and nothing may be compacting or copying them.
    pub fn sweep(&self, logs: &[LogId]) -> io::Result<()> {
        // An empty log's file says where it ends, should both checkpoints be lost.
        let mut emptied = Vec::new();
        for &log in logs {
            match &self.log_state(log).segments[..] {
                [only] if only.is_empty() => {
                    match self.open_for_writing(log, only.base_offset, false) {
                        Err(error) if is_shortage(&error) => self.sweep_one(log)?,
                        made => emptied.push(made.map(|_| log)?),
                    }
                }
                _ => self.sweep_one(log)?,
            }
        }
        match emptied.len() > self.tuning.logs_synced_singly_max {
            true => self.sync_all()?,
            false => emptied.iter().try_for_each(|&log| self.sync_names(log))?,
        }
        emptied.into_iter().try_for_each(|log| self.sweep_one(log))?;
        self.remove_stale_tallies();
        Ok(())
    }

    fn sweep_one(&self, log: LogId) -> io::Result<()> {
        self.remove_unlisted(log, &self.log_state(log), &self.list(log)?)
    }

    /// For a copy that nothing writes to: also takes what lies past the end that its checkpoint gives.
    pub(super) fn keep_only_listed(&self, log: LogId) -> io::Result<()> {
        let state = self.log_state(log);
        self.remove_below(log, i64::MAX, &state, &self.list(log)?)?;
        // The last may be empty, and the one before it have been written to.
        for segment in state.segments.iter().rev().take(2) {
            let file = if_found(self.open_segment((log, segment.id()), Open::Existing))?;
            if let Some(file) = file
                && file.cached.size()? > segment.end.position
            {
                file.cached.set_size(segment.end.position)?;
            }
            self.files.close_one((log, segment.id()));
        }
        Ok(())
    }

    pub(super) fn list(&self, log: LogId) -> io::Result<Vec<String>> {
        self.fs.list_if_found(&layout::log_dir(log))
    }

    pub(super) fn remove_unlisted(
        &self,
        log: LogId,
        state: &LogState,
        names: &[String],
    ) -> io::Result<()> {
        let newest =
            state.segments.last().map_or(state.sequencer.next_offset, |last| last.base_offset);
        self.remove_below(log, newest, state, names)
    }

    /// Segments that were begun at `newest` or later stay, listed or not.
    fn remove_below(
        &self,
        log: LogId,
        newest: i64,
        state: &LogState,
        names: &[String],
    ) -> io::Result<()> {
        for name in names {
            let is_unlisted = layout::parse_log_file(name).is_some_and(|id| {
                let is_appended = id.revision == 0 && id.base_offset >= newest;
                let is_unlisted = !is_appended && id.find_in(&state.segments).is_none();
                if is_unlisted {
                    self.files.close_one((log, id));
                }
                is_unlisted
            });
            if is_unlisted || layout::is_draft(name) {
                if_found(self.fs.remove_file(&layout::log_dir(log).join(name)))?;
            }
        }
        Ok(())
    }
}
