//! Reads a stored segment from the disk itself to find damage, and mends that from another copy.
//! Everything here blocks, and touches only one disk.

use std::io;
use std::ops::Range;
use std::path::PathBuf;

use bytes::Bytes;

use super::read::{Reader, report_damage};
use super::scan::{Scanner, Step};
use super::{LogId, Point, SegmentId, SegmentView, Store, layout};
use crate::disk::{Open, if_found};
use crate::stats::Stats;

/// Within a data directory. The file grows whenever the segment is mended, which tells a backup that
/// what it has of the segment is out of date.
pub fn mend_tally(log: LogId, id: SegmentId) -> PathBuf {
    layout::mended().join(format!("{log}-{}", layout::stem(id)))
}

impl SegmentView {
    pub fn span(&self) -> Range<Point> {
        self.segment.start()..self.segment.end
    }

    /// Checks one step's worth from `at`, and with the first the index. Returns where it got to, and
    /// whether all between the last sound batch and there is damaged.
    pub fn scrub(
        &self,
        store: &Store,
        stats: &Stats,
        at: Point,
    ) -> io::Result<(Point, Option<Range<Point>>)> {
        let (key, end) = ((self.log, self.segment.id()), self.segment.end);
        let Some(file) = if_found(store.open_segment(key, Open::Existing))? else {
            return Ok((end, Some(at..end)));
        };
        if at.position == 0 {
            Reader::open(self, store, stats)?;
        }
        let until = at.position + store.tuning.transfer_step_bytes;
        file.cached.forget_cached(at.position..2 * until - at.position);
        let mut scanner = Scanner::new(&*file.cached, &self.epochs, at, end.position);
        while scanner.at().position < until {
            match scanner.next_before(end)? {
                Step::Batch(..) => {}
                Step::Damage(range) => return Ok((range.end, Some(range))),
                Step::End => break,
            }
        }
        // Readers have better uses for the memory.
        file.cached.forget_cached(at.position..scanner.at().position);
        Ok((scanner.at(), None))
    }

    /// A step's worth of sound batches from the start of `wanted`, and their end. `None` if there is none.
    pub fn sound_bytes(
        &self,
        store: &Store,
        wanted: Range<Point>,
    ) -> io::Result<Option<(Bytes, Point)>> {
        let file = store.open_segment((self.log, self.segment.id()), Open::Existing)?;
        let end = wanted.end.position.min(self.segment.end.position);
        let (mut scanner, mut bytes) =
            (Scanner::new(&*file.cached, &self.epochs, wanted.start, end), Vec::new());
        while (bytes.len() as u64) < store.tuning.compaction_step_bytes
            && let Some((_, batch)) = scanner.next_good()?
        {
            bytes.extend_from_slice(batch);
        }
        Ok((!bytes.is_empty()).then(|| (bytes.into(), scanner.at())))
    }

    /// Copies are the same byte for byte, so it is done in place. No reader was given what it replaces.
    pub fn mend(&self, store: &Store, position: u64, bytes: Bytes) -> io::Result<()> {
        store
            .open_segment((self.log, self.segment.id()), Open::Create)?
            .cached
            .write_at(&[bytes], position)?;
        // A full disk is mended all the same.
        let _ = self.count_mend(store);
        store.sync_all()
    }

    fn count_mend(&self, store: &Store) -> io::Result<()> {
        store.fs.create_dir(layout::mended())?;
        let tally = store.fs.open(&mend_tally(self.log, self.segment.id()), Open::Create)?;
        tally.write_at(&[Bytes::from_static(b".")], tally.size()?)
    }

    pub fn report(&self, store: &Store, stats: &Stats, damaged: Range<Point>) {
        report_damage(store, stats, self.log, self.segment.id(), damaged);
    }
}
