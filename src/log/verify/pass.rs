//! One pass over the logs of a recovered directory, which finds their faults and may repair them.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::ops::Range;
use std::path::Path;

use super::repair::{self, Rewrite};
use super::report::{Fault, Kind, Owner, Report};
use super::stored::{Part, Stored};
use super::{Knowledge, Mode, Progress, Topics};
use crate::log::{LogId, LogState, Point, Segment, Store, layout};

/// The segments that have faults, by base offset, and whether each has lost offsets.
pub type Suspects = BTreeMap<LogId, BTreeMap<i64, bool>>;

pub struct Pass<'a> {
    store: &'a Store,
    known: &'a Knowledge<'a>,
    report: Report,
    suspects: Suspects,
    progress: Progress,
    show: &'a mut dyn FnMut(Progress),
}

impl<'a> Pass<'a> {
    pub fn new(
        store: &'a Store,
        mode: Mode,
        known: &'a Knowledge,
        report: Report,
        suspects: Suspects,
        show: &'a mut dyn FnMut(Progress),
    ) -> Pass<'a> {
        Pass {
            store,
            known,
            report,
            suspects,
            progress: Progress { mode, done: 0, total: 0 },
            show,
        }
    }

    fn repairs(&self) -> bool {
        self.progress.mode == Mode::Repair
    }

    fn suspect(&self, log: LogId, segment: &Segment) -> Option<bool> {
        self.suspects.get(&log)?.get(&segment.base_offset).copied()
    }

    fn reads(&self, log: LogId, segment: &Segment) -> bool {
        !self.repairs() || self.suspect(log, segment).is_some()
    }

    pub fn run(mut self, topics: &Topics) -> io::Result<(Report, Suspects)> {
        let mut logs = BTreeSet::from_iter(self.store.logs());
        for name in self.store.fs.list(layout::logs())? {
            match layout::parse_log_dir(&name) {
                Some(log) => drop(logs.insert(log)),
                None => self.stray(&Owner::default(), &layout::logs().join(name))?,
            }
        }
        logs.retain(|log| !topics.deleted.contains(&log.topic));
        if !topics.is_complete {
            let note =
                "without most of the node's disks, it is not known whether every log has a topic";
            self.report.note(note.into());
        }
        let mut owned = Vec::new();
        for log in logs {
            let Some(owner) = Owner::of(log, topics) else {
                self.unknown_log(log)?;
                continue;
            };
            let LogState { segments, standing, .. } = self.store.log_state(log);
            if standing.joining {
                let dir = self.store.describe(&layout::log_dir(log));
                self.report
                    .note(format!("{dir} is not checked: it is catching up, or on its way out"));
                continue;
            }
            let read = segments.iter().filter(|segment| self.reads(log, segment));
            self.progress.total += read.map(|segment| segment.end.position).sum::<u64>();
            owned.push((log, owner));
        }
        for (log, owner) in owned {
            self.log(log, &owner).map_err(|error| {
                let dir = self.store.describe(&layout::log_dir(log));
                io::Error::new(error.kind(), format!("{dir}: {error}"))
            })?;
        }
        Ok((self.report, self.suspects))
    }

    fn unknown_log(&mut self, log: LogId) -> io::Result<()> {
        let dir = self.store.describe(&layout::log_dir(log));
        let mut fault = Fault::new(Kind::UnknownLog, &Owner::default(), dir);
        if self.repairs() {
            fault.set_aside = repair::move_log_aside(self.store, log)?;
        }
        self.report.add(fault);
        Ok(())
    }

    fn stray(&mut self, owner: &Owner, path: &Path) -> io::Result<()> {
        let mut fault = Fault::new(Kind::Unlisted, owner, self.store.describe(path));
        if self.repairs() {
            fault.set_aside = Some(repair::move_aside(self.store, path)?);
        }
        self.report.add(fault);
        Ok(())
    }

    fn log(&mut self, log: LogId, owner: &Owner) -> io::Result<()> {
        let state = self.store.log_state(log);
        let mut rewritten = repair::Rewritten::new(self.store, log);
        for segment in &state.segments {
            if self.reads(log, segment) {
                let stored = Stored::open(self.store, log, segment, &state.sequencer)?;
                if let Some(revision) = self.segment(&stored, owner)? {
                    rewritten.add(revision)?;
                }
            }
        }
        rewritten.commit()?;
        let state = self.store.log_state(log);
        self.report.logs += 1;
        self.report.segments += state.segments.len();
        self.report.bytes += state.size_bytes();
        self.unlisted(log, &state, owner)
    }

    fn unlisted(&mut self, log: LogId, state: &LogState, owner: &Owner) -> io::Result<()> {
        let dir = layout::log_dir(log);
        let newest = state.segments.last().map_or(0, |last| last.base_offset);
        for name in self.store.list(log)? {
            let (id, path) = (layout::parse_log_file(&name), dir.join(&name));
            if id.is_some_and(|id| id.find_in(&state.segments).is_some()) {
                continue;
            }
            let holds_new_records = layout::parse_segment(&name)
                .is_some_and(|id| id.revision == 0 && id.base_offset >= newest);
            if layout::is_draft(&name) || (id.is_some() && !holds_new_records) {
                let path = self.store.describe(&path);
                self.report.note(format!("{path} is unlisted: a leftover, which nothing needs"));
            } else {
                self.stray(owner, &path)?;
            }
        }
        Ok(())
    }

    /// Returns the segment's new revision, if a repair wrote one.
    fn segment(&mut self, stored: &Stored, owner: &Owner) -> io::Result<Option<Segment>> {
        let (log, segment, faults) = (stored.log, stored.segment, self.report.fault_count);
        // A new revision would take the place of the sound copies too.
        let is_left = self.known.has_other_copy(log);
        let rewrites = self.repairs() && !is_left && self.suspect(log, segment) == Some(true);
        let mut rewrite = rewrites.then(|| Rewrite::begin(stored)).transpose()?;
        let (done, mut has_lost) = (self.progress.done, false);
        let index_matches = stored.walk(|part, position| {
            self.progress.done = done + position;
            (self.show)(self.progress);
            if let Part::Damage(range, _) = &part {
                has_lost = true;
                self.fault(stored, owner, stored.kind_of(range), range, is_left)?;
            }
            rewrite.as_mut().map_or(Ok(()), |rewrite| rewrite.take(part))
        })?;
        // What else is wrong with the segment is seen to once it is whole.
        let (is_left, trailing) = (is_left && has_lost, stored.trailing());
        if let Some(range) = &trailing {
            self.fault(stored, owner, Kind::TrailingBytes, range, is_left)?;
        }
        if !index_matches {
            let path = self.store.describe(&layout::index(log, segment.id()));
            self.report
                .add(Fault { has_other_copy: is_left, ..Fault::new(Kind::Index, owner, path) });
        }
        match rewrite {
            Some(rewrite) => return rewrite.finish().map(Some),
            None if self.repairs() && is_left => {}
            None if self.repairs() && has_lost => {
                return Err(io::Error::other("more damage appeared meanwhile; run this again"));
            }
            None if self.repairs() => repair::mend(stored, trailing.is_some(), !index_matches)?,
            None if self.report.fault_count > faults => {
                self.suspects.entry(log).or_default().insert(segment.base_offset, has_lost);
            }
            None => {}
        }
        Ok(None)
    }

    fn fault(
        &mut self,
        stored: &Stored,
        owner: &Owner,
        kind: Kind,
        range: &Range<Point>,
        has_other_copy: bool,
    ) -> io::Result<()> {
        let mut fault = Fault::new(kind, owner, self.store.describe(&stored.path())).at(range);
        fault.has_other_copy = has_other_copy;
        if self.repairs() && !has_other_copy {
            fault.set_aside = repair::copy_aside(stored, range)?;
        }
        self.report.add(fault);
        Ok(())
    }
}
