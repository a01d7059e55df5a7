//! Reads from segment files. Whatever may have come from the disk is checked before a reader gets
//! it. Everything here blocks.

use std::io;
use std::ops::{ControlFlow, Range};
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;

use super::index::{Entry, Index};
use super::scan::{Scanner, Step};
use super::segment::Segment;
use super::{Epochs, LogId, Point, ReadError, SegmentFile, SegmentId, Store, layout};
use crate::disk::{File, Open};
use crate::record::{self, Header};
use crate::stats::{Counter, EventKind, Stats};

/// A smaller piece is cheaper to send from memory, together with its neighbours.
const FILE_PIECE_MIN: u64 = 32 << 10;

#[derive(Clone, Copy, Debug)]
pub struct Limit {
    pub bytes: u64,
    /// Return the first batch even if it is larger, so that the reader can make progress.
    pub first_batch_whole: bool,
}

#[derive(Default)]
pub struct Records {
    pub pieces: Vec<Piece>,
    pub bytes: u64,
    /// Where the next read should start.
    pub next_offset: i64,
    /// It is one batch, in which compaction has left no record from the offset that was asked for.
    pub is_hollow: bool,
}

pub enum Piece {
    Memory(Bytes),
    File(FileRange),
}

impl Piece {
    pub fn memory_bytes(&self) -> usize {
        match self {
            Piece::Memory(bytes) => bytes.len(),
            Piece::File(_) => size_of::<FileRange>(),
        }
    }
}

/// Whole batches that were sound, and in the page cache, at `checked`.
#[derive(Clone)]
pub struct FileRange {
    file: Arc<SegmentFile>,
    epochs: Epochs,
    points: Range<Point>,
    pub checked: Instant,
}

impl FileRange {
    pub fn file(&self) -> &Arc<dyn File> {
        &self.file.cached
    }

    pub fn positions(&self) -> Range<u64> {
        self.points.start.position..self.points.end.position
    }

    /// Checks the batches again if any would now come from the disk.
    pub fn is_still_sound(&self) -> io::Result<bool> {
        if self.file().is_resident(self.positions()) {
            return Ok(true);
        }
        let Range { start, end } = self.points;
        let mut scanner = Scanner::new(&**self.file(), &self.epochs, start, end.position);
        while scanner.next_good()?.is_some() {}
        Ok(scanner.at() == end)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct FoundOffset {
    pub offset: i64,
    /// -1 where the answer is not about one record.
    pub timestamp: i64,
    pub leader_epoch: i32,
}

/// Counts the views that are in use.
#[derive(Clone, Default)]
pub struct Readers(Arc<()>);

impl Readers {
    pub fn have_finished(&self) -> bool {
        Arc::strong_count(&self.0) == 1
    }
}

/// The part of a segment that can be read from its file, as a shard saw it.
pub struct SegmentView {
    pub(super) log: LogId,
    pub(super) segment: Segment,
    pub(super) epochs: Epochs,
    /// Index entries that are not in the index file yet.
    pub(super) new_entries: Vec<Entry>,
    /// Keeps the files from being removed.
    pub(super) reader: Option<Readers>,
}

impl SegmentView {
    pub(super) fn new(log: LogId, segment: Segment, epochs: Epochs) -> SegmentView {
        SegmentView { log, segment, epochs, new_entries: Vec::new(), reader: None }
    }

    /// The batches from the one that holds the first of `offsets`, up to their end, the limit or the first damage.
    pub fn read(
        &self,
        store: &Store,
        stats: &Stats,
        offsets: Range<i64>,
        limit: Limit,
    ) -> Result<Records, ReadError> {
        let read = || Reader::open(self, store, stats)?.read(offsets, limit);
        read().map_err(storage_error)?.ok_or(ReadError::Damaged)
    }

    /// Where the damage at `offset` ends, unless its batch is sound. It takes nothing on trust.
    pub fn end_of_damage(
        &self,
        store: &Store,
        stats: &Stats,
        offset: i64,
    ) -> Result<Option<i64>, ReadError> {
        match Reader::open(self, store, stats).and_then(|reader| reader.end_of_damage(offset)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                Ok(Some(self.segment.end.offset))
            }
            found => found.map_err(storage_error),
        }
    }

    /// When the record at `offset` arrived, by the index.
    pub fn arrival(&self, store: &Store, stats: &Stats, offset: i64) -> Result<i64, ReadError> {
        Ok(Reader::open(self, store, stats).map_err(storage_error)?.arrival(offset).1)
    }

    /// The first record from offset `from` that is not earlier than `timestamp`. Damaged batches are passed over.
    pub fn find_time(
        &self,
        store: &Store,
        stats: &Stats,
        timestamp: i64,
        from: i64,
    ) -> Result<Option<FoundOffset>, ReadError> {
        if self.segment.end.position == 0 {
            return Ok(None);
        }
        let find = || Reader::open(self, store, stats)?.find_time(timestamp, from);
        find().map_err(storage_error)
    }
}

fn storage_error(error: io::Error) -> ReadError {
    match error.kind() {
        io::ErrorKind::NotFound => ReadError::Storage("a segment file is missing".into()),
        _ => ReadError::Storage(error.to_string()),
    }
}

/// The first record of a sound batch, from offset `from`, that is not earlier than `timestamp`.
pub fn first_at_or_after(batch: &[u8], timestamp: i64, from: i64) -> Option<FoundOffset> {
    let header = Header::parse(batch).filter(|header| header.max_timestamp() >= timestamp)?;
    let (leader_epoch, mut found) = (header.leader_epoch(), None);
    let walked = record::for_each_time(batch, |offset, time| {
        if time < timestamp || offset < from {
            return ControlFlow::Continue(());
        }
        found = Some(FoundOffset { offset, timestamp: time, leader_epoch });
        ControlFlow::Break(())
    });
    walked.ok().and(found)
}

pub(super) struct Reader<'a> {
    view: &'a SegmentView,
    store: &'a Store,
    stats: &'a Stats,
    file: Arc<SegmentFile>,
    index: Index,
}

impl<'a> Reader<'a> {
    pub fn open(
        view: &'a SegmentView,
        store: &'a Store,
        stats: &'a Stats,
    ) -> io::Result<Reader<'a>> {
        let file = store.open_segment((view.log, view.segment.id()), Open::Existing)?;
        let index = store.open_index(view, &*file.cached, stats)?;
        Ok(Reader { view, store, stats, file, index })
    }

    /// The last known point that is `early`, and the first that is not, within the view.
    fn around(&self, early: impl Fn(&Entry) -> bool) -> Range<Point> {
        let (segment, new) = (&self.view.segment, &self.view.new_entries);
        let early = |entry: &Entry| entry.point.position < segment.end.position && early(entry);
        let split = new.partition_point(early);
        let (before, after) = match new[..split].last() {
            Some(&before) => (Some(before), None),
            None => self.index.around(early),
        };
        let after = after.or(new.get(split).copied()).map(|entry| entry.point);
        before.map_or(segment.start(), |entry| entry.point)
            ..after.filter(|point| point.position < segment.end.position).unwrap_or(segment.end)
    }

    /// The offsets that arrived with `offset` as far as the index file tells, and when.
    pub fn arrival(&self, offset: i64) -> (Range<i64>, i64) {
        let (before, after) = self.index.around(|entry| entry.point.offset <= offset);
        let offsets = offset..after.map_or(i64::MAX, |entry| entry.point.offset);
        (offsets, before.map_or(self.view.segment.first_arrival, |entry| entry.arrival))
    }

    pub fn scanner(&self, from: Point, end: u64) -> Scanner<'_> {
        Scanner::new(&*self.file.cached, &self.view.epochs, from, end)
    }

    /// `None` means damage at `offset`.
    fn read(&self, offsets: Range<i64>, limit: Limit) -> io::Result<Option<Records>> {
        // A fetch would queue megabytes for each of its partitions, and commits would wait behind them.
        self.file.cached.stop_reading_ahead();
        let offset = offsets.start;
        let Some(from) = self.seek(offset)? else { return Ok(None) };
        let hollow_end = self.end_if_hollow(from, offset)?;
        let offsets = offset..hollow_end.unwrap_or(offsets.end);
        let records = self.read_from(from, offsets, limit)?;
        let is_hollow = |records: &Records| hollow_end.is_some() && records.bytes > 0;
        Ok(records.map(|records| Records { is_hollow: is_hollow(&records), ..records }))
    }

    /// Where the batch at `from` ends, if it has no record at or after `offset`.
    fn end_if_hollow(&self, from: Point, offset: i64) -> io::Result<Option<i64>> {
        if self.view.segment.revision == 0 {
            return Ok(None);
        }
        let mut scanner = self.scanner(from, self.view.segment.end.position);
        let Some((header, batch)) = scanner.next_good()? else { return Ok(None) };
        let mut has_record = from.offset + i64::from(header.record_count()) > offset;
        if !has_record && header.record_count() > 0 {
            let walked = record::for_each_time(batch, |at, _| {
                has_record = at >= offset;
                if has_record { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
            });
            has_record |= walked.is_err();
        }
        Ok((!has_record).then(|| header.next_offset()))
    }

    /// `from` is the start of the batch that holds the first of `offsets`.
    fn read_from(
        &self,
        from: Point,
        offsets: Range<i64>,
        limit: Limit,
    ) -> io::Result<Option<Records>> {
        // Ending at an index entry spares the next read its search.
        let (segment_end, reach) = (self.view.segment.end, from.position + limit.bytes);
        let is_within = |point: Point| point.position <= reach && point.offset <= offsets.end;
        let stop = match is_within(segment_end) {
            true => segment_end,
            false => self.around(|entry| is_within(entry.point)).start,
        };
        if stop.position >= from.position + FILE_PIECE_MIN
            && self.file.is_trusted(&(from.position..stop.position))
        {
            return Ok(Some(self.file_records(from..stop)));
        }
        let at_entry = stop.position > from.position + limit.bytes / 2;
        let readable = if at_entry { stop.position } else { segment_end.position };
        let mut scanner = self.scanner(from, readable);
        let (mut end, mut small) = (from, Vec::new());
        while end.position < readable
            && end.offset < offsets.end
            && (end.position < reach || end == from)
        {
            let Some((header, batch)) = scanner.next_good()? else {
                if end == from {
                    self.seek_past_damage(from)?;
                    return Ok(None);
                }
                break;
            };
            let position = end.position + batch.len() as u64;
            if position > reach && (end != from || !limit.first_batch_whole) {
                break;
            }
            if position - from.position < FILE_PIECE_MIN {
                small.extend_from_slice(batch);
            }
            end = Point { position, offset: header.next_offset() };
        }
        let bytes = end.position - from.position;
        self.stats.add(Counter::CheckedBytes, bytes);
        if bytes < FILE_PIECE_MIN {
            let pieces = Vec::from_iter((bytes > 0).then(|| Piece::Memory(small.into())));
            let next_offset = end.offset.max(offsets.start);
            return Ok(Some(Records { pieces, bytes, next_offset, is_hollow: false }));
        }
        self.file.trust(from.position..end.position);
        Ok(Some(self.file_records(from..end)))
    }

    /// The start of the batch that holds `offset`, unless that is damaged.
    fn seek(&self, offset: i64) -> io::Result<Option<Point>> {
        let known = self.around(|entry| entry.point.offset <= offset);
        let mut scanner = self.scanner(known.start, known.end.position);
        loop {
            let at = scanner.at();
            if at.offset == offset && at.position < known.end.position {
                return Ok(Some(at));
            }
            match scanner.next_before(known.end)? {
                Step::Batch(header, _) if header.next_offset() > offset => return Ok(Some(at)),
                Step::Batch(..) => {}
                Step::Damage(range) if range.end.offset <= offset => self.report(range),
                Step::Damage(range) => break self.report(range),
                Step::End => break self.report(at..known.end),
            }
        }
        Ok(None)
    }

    fn end_of_damage(&self, offset: i64) -> io::Result<Option<i64>> {
        let known = self.around(|entry| entry.point.offset <= offset);
        let mut scanner = self.scanner(known.start, known.end.position);
        loop {
            match scanner.next_before(known.end)? {
                Step::Batch(header, _) if header.next_offset() > offset => return Ok(None),
                Step::Damage(range) if range.end.offset > offset => {
                    return Ok(Some(range.end.offset));
                }
                Step::Batch(..) | Step::Damage(_) => {}
                Step::End => return Ok(Some(known.end.offset)),
            }
        }
    }

    /// Reports how far the damage at `from` reaches.
    fn seek_past_damage(&self, from: Point) -> io::Result<()> {
        let known = self.around(|entry| entry.point.position <= from.position).end;
        if let Step::Damage(range) = self.scanner(from, known.position).next_before(known)? {
            self.report(range);
        }
        Ok(())
    }

    fn find_time(&self, timestamp: i64, from: i64) -> io::Result<Option<FoundOffset>> {
        let end = self.view.segment.end;
        let is_early =
            |entry: &Entry| entry.max_timestamp_before < timestamp || entry.point.offset <= from;
        let mut scanner = self.scanner(self.around(is_early).start, end.position);
        loop {
            match scanner.next_before(end)? {
                Step::Batch(_, batch) => match first_at_or_after(batch, timestamp, from) {
                    None => {}
                    found => return Ok(found),
                },
                Step::Damage(range) => self.report(range),
                Step::End => return Ok(None),
            }
        }
    }

    fn file_records(&self, points: Range<Point>) -> Records {
        let (bytes, next_offset) = (points.end.position - points.start.position, points.end.offset);
        let (file, epochs) = (self.file.clone(), self.view.epochs.clone());
        let range = FileRange { file, epochs, points, checked: Instant::now() };
        Records { pieces: vec![Piece::File(range)], bytes, next_offset, is_hollow: false }
    }

    pub fn report(&self, damaged: Range<Point>) {
        report_damage(self.store, self.stats, self.view.log, self.view.segment.id(), damaged);
    }
}

pub(super) fn report_damage(
    store: &Store,
    stats: &Stats,
    log: LogId,
    segment: SegmentId,
    Range { start, end }: Range<Point>,
) {
    let path = store.describe(&layout::segment(log, segment));
    let message = format!(
        "offsets {} to {} are damaged (bytes {} to {} of {path}); the file is kept, and offset {} \
         can be read; to read through, stop the broker and run `weirlog verify --repair`",
        start.offset,
        end.offset - 1,
        start.position,
        end.position,
        end.offset,
    );
    stats.report(EventKind::Damage, message);
}

/// What a reader's lag is measured against.
#[derive(Clone, Copy, Debug, Default)]
pub struct LogPosition {
    pub start_offset: i64,
    pub end_offset: i64,
    /// From here to the end there are only markers and aborted records.
    pub records_end: i64,
    /// The producer whose open transaction the reader has reached.
    pub held_by: Option<i64>,
    pub rate: f64,
    /// How long ago the oldest unread record arrived, if there is one.
    pub unread_age_ms: Option<i64>,
    /// How long until retention deletes that record, if it will, at the present rate.
    pub unread_expires_ms: Option<i64>,
}
