//! A segment's files, read against what the checkpoint says of them.

use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use super::Kind;
use crate::disk::{File, Open, if_found};
use crate::log::index::{Entry, Index};
use crate::log::scan::{Scanner, Step};
use crate::log::{LogId, Point, Segment, Sequencer, Store, layout};
use crate::record::NO_TIMESTAMP;

pub struct Stored<'a> {
    pub store: &'a Store,
    pub log: LogId,
    pub segment: &'a Segment,
    pub sequencer: &'a Sequencer,
    pub file: Option<Arc<dyn File>>,
    pub size: u64,
}

/// Each with the time at which it arrived.
pub enum Part<'a> {
    Batch(&'a [u8], i64),
    Damage(Range<Point>, i64),
}

impl<'a> Stored<'a> {
    pub fn open(
        store: &'a Store,
        log: LogId,
        segment: &'a Segment,
        sequencer: &'a Sequencer,
    ) -> io::Result<Stored<'a>> {
        let file = if_found(store.fs.open(&layout::segment(log, segment.id()), Open::Existing))?;
        let size = file.as_ref().map_or(Ok(0), |file| file.size())?;
        Ok(Stored { store, log, segment, sequencer, file, size })
    }

    pub fn path(&self) -> PathBuf {
        layout::segment(self.log, self.segment.id())
    }

    /// `None` if a checksum fails, or it does not reach the entry that the checkpoint holds.
    pub fn index(&self) -> Option<Index> {
        let end = self.segment.index;
        if end.count == 0 {
            return Some(Index::default());
        }
        let file = self.store.fs.open(&layout::index(self.log, self.segment.id()), Open::Existing);
        Index::checked(file.ok()?.map().ok()?, &end.last)
    }

    pub fn kind_of(&self, damage: &Range<Point>) -> Kind {
        match self.file {
            None => Kind::Missing,
            Some(_) if damage.end.position > self.size => Kind::CutShort,
            Some(_) => Kind::Damaged,
        }
    }

    pub fn trailing(&self) -> Option<Range<Point>> {
        let end = self.segment.end;
        (self.size > end.position).then_some(end..Point { position: self.size, ..end })
    }

    /// Shows every part in order, with the position after it. Damage that adjoins is one part.
    /// Returns whether the index is sound, and points at the batches as they are.
    pub fn walk(&self, mut visit: impl FnMut(Part, u64) -> io::Result<()>) -> io::Result<bool> {
        let (start, end, index) = (self.segment.start(), self.segment.end, self.index());
        let (is_sound, index) = (index.is_some(), index.unwrap_or_default());
        let entry_after = |at: u64| index.around(|entry: &Entry| entry.point.position <= at).1;
        let (mut next, mut arrival) = (entry_after(0), self.segment.first_arrival);
        let (mut at, mut max_timestamp) = (start, NO_TIMESTAMP);
        let (mut damaged_from, mut is_whole, mut agrees) = (None, true, true);
        if let Some(file) = &self.file {
            let mut scanner = Scanner::new(&**file, &self.sequencer.epochs, start, end.position);
            while at.position < end.position {
                if let Some(entry) = next.filter(|entry| entry.point.position <= at.position) {
                    agrees &= entry.point == at
                        && (!is_whole || entry.max_timestamp_before == max_timestamp);
                    (arrival, next) = (entry.arrival, entry_after(at.position));
                }
                // An entry is a known boundary, at which to go on after damage.
                match scanner.next_before(next.filter(|_| agrees).map_or(end, |e| e.point))? {
                    Step::Batch(header, batch) => {
                        if let Some(from) = damaged_from.take() {
                            visit(Part::Damage(from..at, arrival), at.position)?;
                        }
                        max_timestamp = max_timestamp.max(header.max_timestamp());
                        visit(Part::Batch(batch, arrival), at.position + batch.len() as u64)?;
                    }
                    Step::Damage(_) | Step::End => {
                        (damaged_from, is_whole) = (damaged_from.or(Some(at)), false);
                    }
                }
                at = scanner.at();
            }
        }
        let from = damaged_from.unwrap_or(at);
        if from != end {
            visit(Part::Damage(from..end, arrival), end.position)?;
        }
        Ok(is_sound && agrees && (next.is_none() || from != end))
    }
}
