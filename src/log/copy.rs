//! One copy of a log on one disk: its segments, and how far each has come on its way to the disk.
//! This decides what to write and where to read; it does no I/O.

use std::cell::OnceCell;
use std::ops::Range;
use std::sync::{Arc, Weak};

use bytes::Bytes;

use super::index::{Entry, IndexAppend, IndexEnd};
use super::read::Readers;
use super::segment::Segment;
use super::sweep::Amendment;
use super::tail::Tail;
use super::{
    Cleaning, Epochs, Limit, LogId, LogState, Piece, Point, Records, Roll, SegmentFile, SegmentId,
    SegmentView, Sequencer, Standing,
};
use crate::disk::block_floor;
use crate::record::Checked;

/// With this many segments waiting for a checkpoint, the last grows on past its size and age.
const CHANGED_MAX: usize = 64;

pub struct LogCopy {
    id: LogId,
    index_interval: u64,
    segments: Vec<Segment>,
    /// One for each of the last segments, as far back as any has changed since a checkpoint.
    changed: Vec<Changed>,
    size_bytes: u64,
    pub cleaning: Cleaning,
    pub standing: Standing,
    readers: OnceCell<Readers>,
}

struct Changed {
    base_offset: i64,
    tail: Tail,
    /// A journal round, perhaps still in flight, vouches for the bytes before this position.
    journaled: u64,
    written: u64,
    synced: u64,
    stored_index: IndexEnd,
    new_entries: Vec<Entry>,
    file: Weak<SegmentFile>,
}

/// What the journal must hold to make a segment durable up to `end`.
#[derive(Clone, Copy)]
pub struct Span {
    pub base_offset: i64,
    pub position: u64,
    pub end: Point,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Extent {
    /// Leaves out a partial last block, so that the next write starts aligned.
    WholeBlocks,
    Everything,
}

pub struct PlannedWrite {
    pub base_offset: i64,
    pub range: Range<u64>,
    /// How much of the file is durable. If nothing is, its name may not be either.
    pub synced: u64,
    pub file: Option<Arc<SegmentFile>>,
}

pub enum Arrival {
    Known(i64),
    InIndex(SegmentView),
}

pub enum Source {
    Memory(Records),
    File(SegmentView),
}

impl LogCopy {
    pub fn new(
        id: LogId,
        segments: Vec<Segment>,
        cleaning: Cleaning,
        standing: Standing,
        index_interval: u64,
    ) -> LogCopy {
        let size_bytes = segments.iter().map(|segment| segment.end.position).sum();
        let (changed, readers) = (Vec::new(), OnceCell::new());
        LogCopy { id, index_interval, segments, changed, size_bytes, cleaning, standing, readers }
    }

    /// For a checkpoint.
    pub fn encode(&self, sequencer: &Sequencer) -> Bytes {
        LogState::encode(sequencer, &self.segments, &self.cleaning, self.standing)
    }

    pub fn state(&self, sequencer: Sequencer) -> LogState {
        LogState {
            sequencer,
            segments: self.segments.clone(),
            cleaning: self.cleaning.clone(),
            standing: self.standing,
        }
    }

    pub fn size_bytes(&self) -> u64 {
        self.size_bytes
    }

    /// The segments that take no more writes, from the one that holds `offset`.
    pub fn sealed_from(&self, offset: i64) -> &[Segment] {
        let sealed = &self.segments[..self.segments.len().saturating_sub(1)];
        &sealed[sealed.partition_point(|segment| segment.end.offset <= offset)..]
    }

    pub fn segment_at(&self, offset: i64) -> Option<&Segment> {
        self.segments.get(self.segments.partition_point(|segment| segment.end.offset <= offset))
    }

    /// What the file of a segment holds, if that is still one of the copy's.
    pub fn view_of(&self, id: SegmentId, epochs: &Epochs) -> Option<SegmentView> {
        Some(self.view(id.find_in(&self.segments)?, epochs, |_| &[]))
    }

    pub fn segments(&self) -> &[Segment] {
        &self.segments
    }

    pub fn end_offset(&self) -> i64 {
        self.segments.last().map_or(0, |segment| segment.end.offset)
    }

    pub fn changed_segments(&self) -> usize {
        self.changed.len()
    }

    pub fn held_bytes(&self) -> usize {
        self.changed.iter().map(|changed| changed.tail.held_bytes()).sum()
    }

    pub fn unwritten_bytes(&self) -> u64 {
        self.changed.iter().map(|changed| changed.tail.end().position - changed.written).sum()
    }

    pub fn uncommitted_bytes(&self) -> u64 {
        let bytes = |changed: &Changed| changed.tail.end().position - changed.committed();
        self.changed.iter().map(bytes).sum()
    }

    pub fn must_roll(&self, batch: &Checked, roll: Roll, now_ms: i64) -> bool {
        let roll = if self.changed.len() < CHANGED_MAX { roll } else { Roll::NEVER };
        self.segments.last().is_some_and(|last| last.must_roll(batch.size(), roll, now_ms))
    }

    /// Every copy is told the same of `rolls`, so that all have the same segments.
    pub fn append(&mut self, batch: &Checked, rolls: bool, now_ms: i64) {
        let (header, rolls) = (batch.header(), rolls || self.segments.is_empty());
        if rolls {
            self.segments.push(Segment::new(header.base_offset(), now_ms));
        }
        let segment = self.segments.last_mut().expect("a segment was just ensured");
        if rolls || self.changed.is_empty() {
            self.changed.reserve_exact(1);
            self.changed.push(Changed::new(segment));
        }
        let changed = self.changed.last_mut().expect("the last segment was just marked");
        changed.new_entries.extend(segment.extend(
            header,
            batch.size(),
            now_ms,
            self.index_interval,
        ));
        if header.base_offset() == segment.base_offset {
            // It may have been started long before its first batch.
            changed.stored_index = segment.index;
        }
        changed.tail.push(batch.parts(), header.next_offset());
        self.size_bytes += batch.size() as u64;
    }

    /// Starts a new segment, unless the last is empty.
    pub fn roll(&mut self, now_ms: i64) {
        if self.segments.last().is_some_and(|last| !last.is_empty()) {
            let segment = Segment::new(self.end_offset(), now_ms);
            self.changed.extend((!self.changed.is_empty()).then(|| Changed::new(&segment)));
            self.segments.push(segment);
        }
    }

    /// Hands the journal what it needs to make the offsets below `through` durable.
    pub fn take_spans(&mut self, through: i64) -> impl Iterator<Item = Span> {
        self.changed.iter_mut().filter_map(move |changed| {
            let end = changed.tail.boundary(through);
            (end.position > changed.journaled).then(|| {
                let position = changed.committed().min(end.position);
                changed.journaled = end.position;
                Span { base_offset: changed.base_offset, position, end }
            })
        })
    }

    pub fn span_bytes(&self, span: &Span) -> impl Iterator<Item = &[u8]> {
        let tail = self.changed(span.base_offset).map(|changed| &changed.tail);
        tail.expect("only durable bytes leave").slices(span.position..span.end.position)
    }

    /// What to write so that the segments hold the offsets below `through`.
    pub fn plan_writes(&self, through: i64, extent: Extent) -> Vec<PlannedWrite> {
        let active = self.segments.last().map(|segment| segment.base_offset);
        let plan = |changed: &Changed| {
            let mut end = changed.tail.boundary(through).position;
            if extent == Extent::WholeBlocks && Some(changed.base_offset) == active {
                end = block_floor(end);
            }
            PlannedWrite {
                base_offset: changed.base_offset,
                range: changed.written..end.max(changed.written),
                synced: changed.synced,
                file: changed.file.upgrade(),
            }
        };
        self.changed.iter().filter(|changed| changed.base_offset < through).map(plan).collect()
    }

    pub fn unwritten_parts(&self, base_offset: i64, range: Range<u64>) -> Vec<Bytes> {
        let changed = self.changed(base_offset).expect("only written bytes leave");
        changed.tail.share(range).collect()
    }

    pub fn note_written(&mut self, write: &PlannedWrite, file: &Arc<SegmentFile>, synced: bool) {
        let is_target = |changed: &&mut Changed| changed.base_offset == write.base_offset;
        if let Some(changed) = self.changed.iter_mut().find(is_target) {
            changed.written = write.range.end;
            changed.file = Arc::downgrade(file);
            if synced {
                changed.synced = write.range.end;
            }
        }
    }

    /// Frees the batches that are both written and readable, but for about `kept_bytes`.
    pub fn release(&mut self, high_watermark: i64, mut kept_bytes: u64) {
        for changed in self.changed.iter_mut().rev() {
            let readable = changed.tail.boundary(high_watermark).position;
            let position = changed.written.min(readable.saturating_sub(kept_bytes));
            changed.tail.release(Point { position, offset: high_watermark });
            kept_bytes = kept_bytes.saturating_sub(readable);
        }
    }

    /// The index entries that a checkpoint taken now counts on.
    pub fn index_appends(&self) -> impl Iterator<Item = IndexAppend> {
        let grown = self.changed.iter().filter(|changed| !changed.new_entries.is_empty());
        grown.map(|changed| IndexAppend {
            log: self.id,
            segment: SegmentId::original(changed.base_offset),
            after: changed.stored_index,
            entries: changed.new_entries.clone(),
        })
    }

    /// Forgets what a checkpoint at offset `through` has made durable in the segments.
    pub fn settle(&mut self, through: i64, high_watermark: i64) {
        self.release(high_watermark, 0);
        for changed in &mut self.changed {
            let stored = changed.new_entries.partition_point(|entry| entry.point.offset < through);
            if let Some(last) = changed.new_entries.drain(..stored).next_back() {
                changed.stored_index =
                    IndexEnd { count: changed.stored_index.count + stored as u32, last };
            }
        }
        let done =
            |changed: &&Changed| changed.tail.is_empty() && changed.tail.end().offset <= through;
        self.changed.drain(..self.changed.iter().take_while(done).count());
        self.changed.shrink_to_fit();
    }

    /// The segments that a checkpoint has just as they are.
    fn settled(&self) -> &[Segment] {
        &self.segments[..self.segments.len() - self.changed.len()]
    }

    /// Whether all the segments that end at or before `offset` are settled, but for the active one.
    pub fn is_settled_below(&self, offset: i64) -> bool {
        self.changed.len() < 2 || self.segments[self.settled().len()].end.offset > offset
    }

    pub fn has_segments_below(&self, offset: i64) -> bool {
        self.segments.len() > 1 && self.segments[0].end.offset <= offset
    }

    /// Drops the settled segments that end at or before `offset`, and returns their size. The last
    /// segment always stays.
    pub fn trim(&mut self, offset: i64) -> u64 {
        let sealed =
            &self.segments[..self.segments.len().saturating_sub(self.changed.len().max(1))];
        self.splice(0..sealed.partition_point(|segment| segment.end.offset <= offset), None)
    }

    /// Puts `new` in the place of the settled segments that it overlaps, and returns their size.
    pub fn replace(&mut self, new: Segment) -> u64 {
        assert!(self.is_settled_below(new.end.offset));
        let first = self.segments.partition_point(|old| old.end.offset <= new.base_offset);
        let end = self.segments.partition_point(|old| old.base_offset < new.end.offset);
        self.splice(first..end, Some(new))
    }

    fn splice(&mut self, old: Range<usize>, new: Option<Segment>) -> u64 {
        self.size_bytes += new.as_ref().map_or(0, |segment| segment.end.position);
        let removed: u64 = self.segments.splice(old, new).map(|segment| segment.end.position).sum();
        self.size_bytes -= removed;
        removed
    }

    /// No checkpoint of this copy may be in flight.
    pub fn amendment(&self, start_offset: i64) -> Amendment {
        Amendment {
            log: self.id,
            start_offset,
            cleaning: self.cleaning.clone(),
            standing: self.standing,
            settled: self.settled().to_vec(),
            unsettled_offset: self.changed.first().map_or(i64::MAX, |changed| changed.base_offset),
        }
    }

    /// Those who may still open a segment that has gone.
    pub fn take_readers(&mut self) -> Readers {
        self.readers.take().unwrap_or_default()
    }

    /// Where the records from `offset` are. It must be in the log, and below the high watermark.
    pub fn locate(
        &self,
        offset: i64,
        high_watermark: i64,
        limit: Limit,
        epochs: &Epochs,
    ) -> Source {
        let segment = &self.segments[self.segments.partition_point(|s| s.end.offset <= offset)];
        match self.changed(segment.base_offset) {
            Some(Changed { tail, .. }) if offset >= tail.start().offset => {
                let Range { start, end } = tail.select(offset, high_watermark, limit);
                Source::Memory(Records {
                    pieces: tail.share(start.position..end.position).map(Piece::Memory).collect(),
                    bytes: end.position - start.position,
                    next_offset: end.offset.max(offset),
                    is_hollow: false,
                })
            }
            _ => Source::File(self.view(segment, epochs, |entries| {
                let first = entries.partition_point(|entry| entry.point.offset <= offset);
                let reach = entries.get(first).map_or(0, |next| next.point.position + limit.bytes);
                &entries[first.saturating_sub(1)
                    ..entries.partition_point(|entry| entry.point.position <= reach).max(first)]
            })),
        }
    }

    /// When the record at `offset`, which must be in the log, arrived.
    pub fn arrival(&self, offset: i64, epochs: &Epochs) -> Arrival {
        let segment = &self.segments[self.segments.partition_point(|s| s.end.offset <= offset)];
        let changed = self.changed(segment.base_offset);
        let new_entries = changed.map_or(&[][..], |changed| &changed.new_entries);
        let stored = changed.map_or(segment.index, |changed| changed.stored_index).last;
        match new_entries.iter().rev().chain([&stored]).find(|entry| entry.point.offset <= offset) {
            Some(entry) => Arrival::Known(entry.arrival),
            None => Arrival::InIndex(self.view(segment, epochs, |_| &[])),
        }
    }

    /// The first segment at or after offset `from` that may hold a record as late as `timestamp`,
    /// with the readable bytes that follow its file, and the offset at which to search on.
    pub fn locate_time(
        &self,
        timestamp: i64,
        from: i64,
        high_watermark: i64,
        epochs: &Epochs,
    ) -> Option<(SegmentView, Vec<Bytes>, i64)> {
        let later = &self.segments[self.segments.partition_point(|s| s.end.offset <= from)..];
        let segment = later
            .iter()
            .find(|segment| !segment.is_empty() && segment.max_timestamp >= timestamp)?;
        let in_memory = self.changed(segment.base_offset).map_or(Vec::new(), |changed| {
            let tail = &changed.tail;
            tail.share(tail.start().position..tail.boundary(high_watermark).position).collect()
        });
        Some((self.view(segment, epochs, |entries| entries), in_memory, segment.end.offset))
    }

    fn view(
        &self,
        segment: &Segment,
        epochs: &Epochs,
        relevant: impl FnOnce(&[Entry]) -> &[Entry],
    ) -> SegmentView {
        let mut view = SegmentView::new(self.id, segment.clone(), epochs.clone());
        view.reader = Some(self.readers.get_or_init(Readers::default).clone());
        if let Some(changed) = self.changed(segment.base_offset) {
            let end = changed.tail.start();
            let in_file = changed.new_entries.partition_point(|e| e.point.position <= end.position);
            (view.segment.end, view.segment.index) = (end, changed.stored_index);
            view.new_entries = relevant(&changed.new_entries[..in_file]).to_vec();
        }
        view
    }

    fn changed(&self, base_offset: i64) -> Option<&Changed> {
        self.changed.iter().rfind(|changed| changed.base_offset == base_offset)
    }
}

impl Changed {
    fn new(segment: &Segment) -> Changed {
        let size = segment.end.position;
        Changed {
            base_offset: segment.base_offset,
            tail: Tail::new(segment.end),
            journaled: size,
            written: size,
            synced: size,
            stored_index: segment.index,
            new_entries: Vec::new(),
            file: Weak::new(),
        }
    }

    /// The journal has no need of the bytes before this position.
    fn committed(&self) -> u64 {
        self.journaled.max(self.synced)
    }
}
