//! Brings one log from its checkpoint to its true end, after the journals are replayed. It blocks.
//!
//! | a batch lies | and is | verdict |
//! |---|---|---|
//! | before the committed end | sound | kept |
//! | before the committed end | bad | damage: reported, kept in place, and its offsets stay used |
//! | after it | sound | kept, though it was never acknowledged |
//! | after it | bad | torn: it and all after it are set aside, and the leader epoch rises |

use std::collections::{BTreeMap, BTreeSet};
use std::io::Result;

use bytes::Bytes;

use super::index::IndexAppend;
use super::journal::replay::Committed;
use super::read::report_damage;
use super::recovery::{set_aside, set_aside_path};
use super::scan::{Scanner, Step};
use super::segment::Segment;
use super::{Epochs, LogId, LogState, Point, Store, layout};
use crate::disk::{File, if_found};
use crate::record::Header;
use crate::stats::{EventKind, Stats};

/// Stands for the end of a last segment of which nothing is known.
const UNKNOWN_OFFSET: i64 = i64::MAX;

pub struct LogRecovery<'a> {
    pub store: &'a Store,
    pub stats: &'a Stats,
    pub log: LogId,
    pub state: &'a mut LogState,
    pub committed: &'a BTreeMap<i64, Committed>,
    /// The checkpoint is lost, so all that the files hold counts as committed.
    pub salvage: bool,
    pub now_ms: i64,
}

/// What a pass over the segments found.
#[derive(Default)]
struct Findings {
    cut: bool,
    highest_epoch: i32,
}

impl LogRecovery<'_> {
    /// Returns whether the log's leader epoch has been raised.
    pub fn run(mut self) -> Result<bool> {
        let names = if_found(self.store.fs.list(&layout::log_dir(self.log)))?.unwrap_or_default();
        let mut bases: BTreeSet<i64> =
            names.iter().filter_map(|name| layout::parse_segment(name)).collect();
        if let (Some(first), Some(last)) = (self.state.segments.first(), self.state.segments.last())
        {
            let trimmed: Vec<_> = bases.range(..first.base_offset).copied().collect();
            if !trimmed.is_empty() {
                self.store.remove_segments(self.log, &trimmed)?;
            }
            bases = bases.split_off(&last.base_offset);
            bases.insert(last.base_offset);
        }
        bases.extend(self.committed.keys());
        let last_committed = match self.salvage {
            true => bases.last().copied(),
            false => self.committed.keys().next_back().copied(),
        };
        if self.salvage {
            let sequencer = &mut self.state.sequencer;
            sequencer.epochs = Epochs::new(i32::MAX, i64::MAX);
            sequencer.start_offset = bases.first().copied().unwrap_or(0);
            sequencer.next_offset = sequencer.start_offset;
        }
        let mut findings = Findings::default();
        for &base in &bases {
            let is_known = Some(base) <= last_committed
                || self.state.segments.last().is_some_and(|last| last.base_offset == base);
            if is_known || (!findings.cut && base == self.state.sequencer.next_offset) {
                let sealed_at =
                    bases.range(base + 1..).next().filter(|_| Some(base) < last_committed);
                self.segment(base, sealed_at.copied(), &mut findings)?;
            } else {
                self.set_aside_segment(base)?;
                findings.cut = true;
            }
        }
        let sequencer = &mut self.state.sequencer;
        if self.salvage {
            sequencer.epochs = Epochs::new(findings.highest_epoch + 1, sequencer.next_offset);
        } else if findings.cut {
            sequencer.epochs.raise(sequencer.next_offset);
        }
        Ok(self.salvage || findings.cut)
    }

    /// `sealed_at` is the base offset of the next segment, if this one is known to be complete.
    fn segment(
        &mut self,
        base: i64,
        sealed_at: Option<i64>,
        findings: &mut Findings,
    ) -> Result<()> {
        let file = self.store.open_for_writing(self.log, base, false)?.cached.clone();
        let (size, committed) = (file.size()?, self.committed.get(&base));
        let arrival = committed.map_or(self.now_ms, |committed| committed.time_ms);
        let resumed = self.state.segments.pop_if(|last| last.base_offset == base);
        let mut segment = resumed.unwrap_or_else(|| Segment::new(base, arrival));
        let mut known = committed.map_or(segment.end, |committed| committed.end);
        if let Some(offset) = sealed_at.or(self.salvage.then_some(UNKNOWN_OFFSET)) {
            known = Point { position: known.position.max(size), offset };
        }
        let mut index = IndexAppend {
            log: self.log,
            base_offset: base,
            after: segment.index,
            entries: Vec::new(),
        };
        let epochs = self.state.sequencer.epochs.clone();
        let mut scanner = Scanner::new(&*file, &epochs, segment.end, size);
        let interval = self.store.tuning.index_interval;
        let sequencer = &mut self.state.sequencer;
        let mut take = |segment: &mut Segment, header: Header, batch: &[u8]| {
            index.entries.extend(segment.extend(header, batch.len(), arrival, interval));
            sequencer.apply(header, arrival);
            findings.highest_epoch = findings.highest_epoch.max(header.leader_epoch());
        };
        loop {
            match scanner.next_before(known)? {
                Step::Batch(header, batch) => take(&mut segment, header, batch),
                Step::Damage(range) if range.end.offset != UNKNOWN_OFFSET => {
                    segment.end = range.end;
                    report_damage(self.store, self.stats, self.log, base, range);
                }
                Step::Damage(_) | Step::End => break,
            }
        }
        if let Some(offset) = sealed_at.filter(|&offset| offset > segment.end.offset) {
            let missing = segment.end..Point { offset, ..segment.end };
            report_damage(self.store, self.stats, self.log, base, missing);
            segment.end.offset = offset;
        }
        while let Some((header, batch)) = scanner.next_good()? {
            // After a failed sync the page cache can hold bytes that it will never write by itself.
            file.write_at(&[Bytes::copy_from_slice(batch)], segment.end.position)?;
            take(&mut segment, header, batch);
        }
        if size > segment.end.position {
            self.cut(&*file, &segment, size)?;
            findings.cut = true;
        }
        if !index.entries.is_empty() {
            index.write(self.store)?;
        }
        self.state.sequencer.next_offset = segment.end.offset;
        self.state.segments.push(segment);
        Ok(())
    }

    fn cut(&self, file: &dyn File, segment: &Segment, size: u64) -> Result<()> {
        let (base, end) = (segment.base_offset, segment.end);
        let name = format!("{}-{base}-from-{}.log", self.log, end.position);
        set_aside(self.store, &name, file.read_range(end.position..size)?.0)?;
        self.report_cut(base, size - end.position, end.offset);
        file.set_size(end.position)
    }

    fn set_aside_segment(&self, base: i64) -> Result<()> {
        let size = self.store.open_for_writing(self.log, base, false)?.cached.size()?;
        let target = set_aside_path(self.store, &format!("{}-{base}.log", self.log))?;
        self.store.fs.rename(&layout::segment(self.log, base), &target)?;
        self.report_cut(base, size, base);
        self.store.remove_segments(self.log, &[base])
    }

    fn report_cut(&self, base: i64, bytes: u64, offset: i64) {
        let path = self.store.describe(&layout::segment(self.log, base));
        let message =
            format!("{bytes} unfinished bytes of {path}, from offset {offset}, are set aside");
        self.stats.report(EventKind::Recovery, message);
    }
}
