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
use super::segment::{Segment, end_with_original};
use super::{Epochs, LogId, LogState, Point, SegmentId, Store, layout, leftovers};
use crate::disk::{File, Open, if_found};
use crate::record::{Header, verdict_of};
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
    /// So what lies past the committed end may have been acknowledged.
    pub has_lost_rounds: bool,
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
        let names = self.store.list(self.log)?;
        let mut files: Vec<_> =
            names.iter().filter_map(|name| layout::parse_segment(name)).collect();
        files.extend(self.committed.keys().copied().map(SegmentId::original));
        files.sort_unstable();
        let revisions = if self.salvage {
            self.newest_revisions(files)?
        } else {
            self.unlisted(files, &names)?
        };
        let bases: BTreeSet<i64> = revisions.keys().copied().collect();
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
                let id = SegmentId { base_offset: base, revision: revisions[&base] };
                self.segment(id, sealed_at.copied(), &mut findings)?;
            } else {
                self.set_aside_segment(base)?;
                findings.cut = true;
            }
        }
        let sequencer = &mut self.state.sequencer;
        sequencer.start_offset = sequencer.start_offset.min(sequencer.next_offset);
        sequencer.transactions.note_durable(sequencer.next_offset);
        end_with_original(&mut self.state.segments, self.store.clock.now_ms());
        if self.salvage {
            sequencer.epochs = Epochs::new(findings.highest_epoch + 1, sequencer.next_offset);
        } else if findings.cut {
            sequencer.epochs.raise(sequencer.next_offset);
        }
        Ok(self.salvage || findings.cut)
    }

    /// The last segment that the checkpoint lists and those after it, once the leftovers are removed.
    fn unlisted(&self, mut files: Vec<SegmentId>, names: &[String]) -> Result<BTreeMap<i64, u64>> {
        self.store.remove_unlisted(self.log, self.state, names)?;
        let last = self.state.segments.last().map(|last| last.base_offset);
        files.retain(|id| {
            id.revision == 0 && id.base_offset >= last.unwrap_or(self.state.sequencer.next_offset)
        });
        Ok(files.iter().map(|id| id.base_offset).chain(last).map(|base| (base, 0)).collect())
    }

    /// The files that no later revision covers, by base offset.
    fn newest_revisions(&self, files: Vec<SegmentId>) -> Result<BTreeMap<i64, u64>> {
        let mut newest = BTreeMap::from_iter(files.iter().map(|id| (id.base_offset, id.revision)));
        let (epochs, mut covered) = (Epochs::new(i32::MAX, i64::MAX), 0);
        for (base_offset, revision) in newest.clone() {
            if base_offset < covered {
                newest.remove(&base_offset);
            } else if revision > 0 {
                let id = SegmentId { base_offset, revision };
                let file = self.store.open_segment((self.log, id), Open::Existing)?.cached.clone();
                let end = Point { position: file.size()?, offset: UNKNOWN_OFFSET };
                let mut scanner = Scanner::new(
                    &*file,
                    &epochs,
                    Point { position: 0, offset: base_offset },
                    end.position,
                );
                loop {
                    match scanner.next_before(end)? {
                        Step::Batch(header, _) => covered = header.next_offset(),
                        Step::Damage(_) => {}
                        Step::End => break,
                    }
                }
            }
        }
        Ok(newest)
    }

    /// `sealed_at` is the base offset of the next segment, if this one is known to be complete.
    fn segment(
        &mut self,
        id: SegmentId,
        sealed_at: Option<i64>,
        findings: &mut Findings,
    ) -> Result<()> {
        let (base, file) =
            (id.base_offset, self.store.open_segment((self.log, id), Open::Create)?.cached.clone());
        let (size, committed) =
            (file.size()?, self.committed.get(&base).filter(|_| id.revision == 0));
        let arrival = committed.map_or(self.store.clock.now_ms(), |committed| committed.time_ms);
        let resumed = self.state.segments.pop_if(|last| last.base_offset == base);
        let mut segment = resumed
            .unwrap_or_else(|| Segment { revision: id.revision, ..Segment::new(base, arrival) });
        let mut known = committed.map_or(segment.end, |committed| committed.end);
        if let Some(offset) = sealed_at.or(self.salvage.then_some(UNKNOWN_OFFSET)) {
            known = Point { position: known.position.max(size), offset };
        }
        let mut index = IndexAppend::after(self.log, &segment);
        let epochs = self.state.sequencer.epochs.clone();
        let mut scanner = Scanner::new(&*file, &epochs, segment.end, size);
        let interval = self.store.tuning.index_interval;
        let sequencer = &mut self.state.sequencer;
        let mut take = |segment: &mut Segment, header: Header, batch: &[u8]| {
            index.entries.extend(segment.extend(header, batch.len(), arrival, interval));
            match id.revision {
                0 => sequencer.apply(header, verdict_of(batch), arrival),
                // A rewritten batch no longer tells its last sequence.
                _ if header.is_transactional() => {
                    sequencer.transactions.record(header, verdict_of(batch))
                }
                _ => {}
            }
            findings.highest_epoch = findings.highest_epoch.max(header.leader_epoch());
        };
        loop {
            match scanner.next_before(known)? {
                Step::Batch(header, batch) => take(&mut segment, header, batch),
                Step::Damage(range) if range.end.offset != UNKNOWN_OFFSET => {
                    segment.end = range.end;
                    report_damage(self.store, self.stats, self.log, id, range);
                }
                Step::Damage(_) | Step::End => break,
            }
        }
        if let Some(offset) = sealed_at.filter(|&offset| offset > segment.end.offset) {
            let missing = segment.end..Point { offset, ..segment.end };
            report_damage(self.store, self.stats, self.log, id, missing);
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
        let name = format!("{}-{base}-from-{}.log", self.aside_stem(), end.position);
        set_aside(self.store, &name, file.read_range(end.position..size)?.0)?;
        self.report_cut(segment.id(), size - end.position, end.offset);
        file.set_size(end.position)
    }

    fn set_aside_segment(&self, base: i64) -> Result<()> {
        let size = self.store.open_for_writing(self.log, base, false)?.cached.size()?;
        let target = set_aside_path(self.store, &format!("{}-{base}.log", self.aside_stem()))?;
        let id = SegmentId::original(base);
        self.store.fs.rename(&layout::segment(self.log, id), &target)?;
        self.report_cut(id, size, base);
        self.store.files.close_one((self.log, id));
        if_found(self.store.fs.remove_file(&layout::index(self.log, id))).map(drop)
    }

    fn aside_stem(&self) -> String {
        format!("{}{}", leftovers::prefix(!self.salvage && !self.has_lost_rounds), self.log)
    }

    fn report_cut(&self, id: SegmentId, bytes: u64, offset: i64) {
        let path = self.store.describe(&layout::segment(self.log, id));
        let message =
            format!("{bytes} unfinished bytes of {path}, from offset {offset}, are set aside");
        self.stats.report(EventKind::Recovery, message);
    }
}
