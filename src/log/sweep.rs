//! Removes the files of a log that its checkpoint has let go of, or never took in. It blocks.

use std::io;

use super::{Cleaning, LogId, LogState, Segment, Store, layout};
use crate::disk::{if_found, is_shortage};

/// News of a log that can go into the checkpoint while its newest records are only in the journal.
pub struct Amendment {
    pub(super) log: LogId,
    pub(super) start_offset: i64,
    pub(super) cleaning: Cleaning,
    /// All the segments below `unsettled_offset`.
    pub(super) settled: Vec<Segment>,
    pub(super) unsettled_offset: i64,
}

impl Store {
    pub fn amend(&self, amendments: Vec<Amendment>) -> io::Result<()> {
        let amended = |Amendment { log, start_offset, cleaning, mut settled, unsettled_offset }| {
            let LogState { mut sequencer, segments, .. } = self.log_state(log);
            sequencer.start_offset = start_offset;
            settled.extend(
                segments.into_iter().filter(|segment| segment.base_offset >= unsettled_offset),
            );
            // Recovery goes on from the last segment, which must be one that is appended to.
            if settled.last().is_some_and(|last| last.revision > 0) {
                settled.push(Segment::new(sequencer.next_offset, self.clock.now_ms()));
            }
            (log, LogState { sequencer, segments: settled, cleaning }.encoded())
        };
        let logs: Vec<_> = amendments.into_iter().map(amended).collect();
        self.write_checkpoint(&mut self.copies.lock(), |checkpoint| checkpoint.logs.extend(logs))
    }

    /// The log's checkpoint must be durable, and nothing may be compacting it.
    pub fn sweep(&self, log: LogId) -> io::Result<()> {
        let state = self.log_state(log);
        // An empty log's file says where it ends, should both checkpoints be lost.
        if let [only] = &state.segments[..]
            && only.is_empty()
        {
            match self.open_for_writing(log, only.base_offset, false) {
                Err(error) if is_shortage(&error) => {}
                made => made.and_then(|_| self.sync_names(log))?,
            }
        }
        self.remove_unlisted(log, &state, &self.list(log)?)
    }

    pub(super) fn list(&self, log: LogId) -> io::Result<Vec<String>> {
        Ok(if_found(self.fs.list(&layout::log_dir(log)))?.unwrap_or_default())
    }

    pub(super) fn remove_unlisted(
        &self,
        log: LogId,
        state: &LogState,
        names: &[String],
    ) -> io::Result<()> {
        let newest =
            state.segments.last().map_or(state.sequencer.next_offset, |last| last.base_offset);
        for name in names {
            let is_unlisted = layout::parse_log_file(name).is_some_and(|id| {
                let is_appended = id.revision == 0 && id.base_offset >= newest;
                let is_unlisted =
                    !is_appended && state.segments.binary_search_by_key(&id, Segment::id).is_err();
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
