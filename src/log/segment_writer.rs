//! Writes a new revision of a segment. Everything here blocks.
//!
//! Its batches follow each other without a gap in their offsets, because the CRC of a batch does not
//! cover its base offset and only its neighbour can vouch for that. Offsets that have lost their
//! records are covered by the batch before them, or by an empty one.

use std::io;
use std::sync::Arc;

use super::index::IndexAppend;
use super::{Epochs, LogId, Segment, SegmentId, Store, layout};
use crate::disk::{BLOCK, File, Open, block_floor, write_padded};
use crate::record::{self, Header};

/// One write at a time, and a small one, keeps the disk's queue short for the journal.
const WRITE_BYTES: usize = 512 << 10;
/// The most offsets that one batch can span.
const SPAN_MAX: i64 = i32::MAX as i64;

pub struct SegmentWriter {
    log: LogId,
    epochs: Epochs,
    file: Arc<dyn File>,
    /// Without the last batch, which may yet be widened.
    segment: Segment,
    index: IndexAppend,
    /// The bytes from position `written` on.
    buffer: Vec<u8>,
    written: u64,
    last: Option<LastBatch>,
    next_offset: i64,
}

struct LastBatch {
    base_offset: i64,
    size: usize,
    arrival: i64,
}

impl SegmentWriter {
    /// Starts a later revision than `first`'s. It may go on past the end of `first`.
    pub fn create(store: &Store, log: LogId, first: &Segment, epochs: Epochs) -> io::Result<Self> {
        let segment = Segment {
            revision: (first.revision + 1).max(store.clock.now_ms() as u64),
            ..Segment::new(first.base_offset, first.first_arrival)
        };
        let index = IndexAppend::after(log, &segment);
        let file = store.fs.open(&layout::draft(log, segment.id()), Open::Direct)?;
        let (buffer, next_offset) = (Vec::new(), first.base_offset);
        Ok(SegmentWriter {
            log,
            epochs,
            file,
            segment,
            index,
            buffer,
            written: 0,
            last: None,
            next_offset,
        })
    }

    pub fn id(&self) -> SegmentId {
        self.segment.id()
    }

    pub fn size(&self) -> u64 {
        self.written + self.buffer.len() as u64
    }

    pub fn first_arrival(&self) -> i64 {
        self.segment.first_arrival
    }

    /// Adds a sound batch that starts at or after the end of the last.
    pub fn push(&mut self, store: &Store, batch: &[u8], arrival: i64) -> io::Result<()> {
        let header = Header::parse(batch).expect("the batch is sound");
        self.cover(store, header.base_offset(), true, arrival)?;
        self.close_last(store)?;
        self.buffer.extend_from_slice(batch);
        self.last =
            Some(LastBatch { base_offset: header.base_offset(), size: batch.len(), arrival });
        self.next_offset = header.next_offset();
        Ok(())
    }

    /// Covers the offsets up to `end`, with the last batch if `widen` and otherwise with empty ones.
    pub fn cover(&mut self, store: &Store, end: i64, widen: bool, arrival: i64) -> io::Result<()> {
        while self.next_offset < end {
            // A consumer whose position is past the end of its last batch's epoch reports lost data.
            let (from, epoch) = (self.next_offset, self.epochs.at(self.next_offset));
            let end = end.min(self.epochs.next_start(from).unwrap_or(i64::MAX));
            let can_widen = |last: &LastBatch| {
                self.epochs.at(last.base_offset) == epoch && end - last.base_offset <= SPAN_MAX
            };
            if widen && self.last.as_ref().is_some_and(can_widen) {
                self.next_offset = end;
            } else {
                let offsets = from..end.min(from + SPAN_MAX);
                self.push(store, &record::empty_batch(offsets, epoch.unwrap_or(0)), arrival)?;
            }
        }
        Ok(())
    }

    fn close_last(&mut self, store: &Store) -> io::Result<()> {
        let Some(LastBatch { size, arrival, .. }) = self.last.take() else { return Ok(()) };
        let start = self.buffer.len() - size;
        record::widen(&mut self.buffer[start..], self.next_offset);
        let header = Header::parse(&self.buffer[start..]).expect("the batch is sound");
        self.index.entries.extend(self.segment.extend(
            header,
            size,
            arrival,
            store.tuning.index_interval,
        ));
        if self.buffer.len() >= WRITE_BYTES {
            self.write(block_floor(self.buffer.len() as u64) as usize)?;
        }
        if self.index.entries.len() >= BLOCK {
            self.index.write(store)?;
            self.index = IndexAppend::after(self.log, &self.segment);
        }
        Ok(())
    }

    fn write(&mut self, length: usize) -> io::Result<()> {
        write_padded(&*self.file, &self.buffer[..length], self.written)?;
        self.written += length as u64;
        self.buffer.drain(..length);
        Ok(())
    }

    /// Makes the files durable, as a segment that ends where `last` does. A checkpoint may then list
    /// it; until one does, a start removes it.
    pub fn finish(mut self, store: &Store, last: &Segment) -> io::Result<Segment> {
        self.cover(store, last.end.offset, true, last.last_arrival)?;
        self.close_last(store)?;
        self.write(self.buffer.len())?;
        self.file.set_size(self.written)?;
        let index = if self.segment.index.count > 0 { self.index.write(store)? } else { None };
        store.sync_segment(&*self.file, index.as_deref())?;
        // Even without a checkpoint, then, a segment's name says that it is whole.
        let id = self.segment.id();
        store.fs.rename(&layout::draft(self.log, id), &layout::segment(self.log, id))?;
        store.sync_names(self.log)?;
        Ok(Segment { last_arrival: last.last_arrival, ..self.segment })
    }
}
