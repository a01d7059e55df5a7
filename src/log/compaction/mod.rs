//! One compaction of one copy of a log, in steps that each block for a bounded time.
//!
//! It reads every record once to find the doomed ones, and then rewrites the segments in order,
//! merging small ones. Each new segment can take the place of its sources at once: an older record
//! of a key always goes before a later one, so no prefix of the run brings a deleted key back.

mod cleaning;
mod keys;
mod rewrite;
mod survey;

use std::collections::VecDeque;
use std::io;
use std::ops::Range;

use super::read::Reader;
use super::scan::Step as Scanned;
use super::{
    Aborted, Epochs, LogId, Moment, Point, Segment, SegmentView, Sequencer, Store, Upkeep,
};
use crate::config::topic::Settings;
use crate::record::{Header, Invalid};
use crate::stats::Stats;
pub use cleaning::{Cleaned, Cleaning};
use rewrite::Rewrite;
use survey::Survey;

/// After this much, the thread lets a shard that shares its core go first.
const YIELD_BYTES: u64 = 128 << 10;

#[derive(Debug, thiserror::Error)]
pub enum CompactionError {
    #[error("offsets {} to {} are damaged; stop the broker and run `weirlog verify --repair`", .0.start, .0.end - 1)]
    Damaged(Range<i64>),
    #[error("the batch at offset {0} cannot be read: {1}")]
    Unreadable(i64, Invalid),
    #[error("it needs {} on the disk, and {} is free", bytesize::ByteSize(*needed), bytesize::ByteSize(*free))]
    NoRoom { needed: u64, free: u64 },
    #[error(transparent)]
    Io(#[from] io::Error),
}

type Result<T> = std::result::Result<T, CompactionError>;

/// Records and bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Amount {
    pub records: u64,
    pub bytes: u64,
}

impl std::ops::AddAssign for Amount {
    fn add_assign(&mut self, other: Amount) {
        (self.records, self.bytes) = (self.records + other.records, self.bytes + other.bytes);
    }
}

pub enum Step {
    Working,
    /// This is durable, and takes the place of the segments whose offsets it covers.
    Replace(Segment),
    Done(Cleaned),
}

/// What stays the same throughout a run.
struct Terms {
    log: LogId,
    epochs: Epochs,
    settings: Settings,
    moment: Moment,
    memory: usize,
    start_offset: i64,
    clean_offset: i64,
    /// The tombstones below this go.
    expired_offset: i64,
    /// By producer and offset.
    aborted: Vec<Aborted>,
}

/// What a run has done so far.
#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub before: Amount,
    pub after: Amount,
    /// Each segment counts twice: as it is surveyed and as it is rewritten.
    pub done_bytes: u64,
    pub total_bytes: u64,
    /// Read and written, for the I/O budget.
    pub moved_bytes: u64,
}

pub struct Compaction {
    terms: Terms,
    end_offset: i64,
    /// Those that no survey has yet handed on.
    segments: VecDeque<Segment>,
    survey: Option<Survey>,
    rewrite: Rewrite,
    has_new_tombstones: bool,
    pub tally: Tally,
}

/// What one step works with.
struct Context<'a> {
    store: &'a Store,
    stats: &'a Stats,
    terms: &'a Terms,
    tally: &'a mut Tally,
}

impl Compaction {
    /// Of all that `log` allows, which must be checkpointed. `None` if that is nothing.
    pub fn new(
        id: LogId,
        log: &Upkeep,
        sequencer: &Sequencer,
        memory: usize,
    ) -> Option<Compaction> {
        let segments = log.cleanable();
        let end_offset = segments.last()?.end.offset;
        let mut aborted = Vec::from_iter(
            sequencer.transactions.aborted(log.cleaning.purged_offset()..end_offset),
        );
        aborted.sort_by_key(|aborted| (aborted.producer_id, aborted.marker_offset));
        let terms = Terms {
            log: id,
            epochs: sequencer.epochs.clone(),
            settings: *log.settings,
            moment: log.moment.clone(),
            memory,
            start_offset: log.start_offset,
            clean_offset: log.cleaning.clean_offset(),
            expired_offset: log.cleaning.expired_offset(end_offset, log.settings, log.moment),
            aborted,
        };
        let total_bytes = segments.iter().map(|segment| 2 * segment.end.position).sum();
        Some(Compaction {
            terms,
            end_offset,
            segments: segments.iter().cloned().collect(),
            survey: None,
            rewrite: Rewrite::default(),
            has_new_tombstones: false,
            tally: Tally { total_bytes, ..Tally::default() },
        })
    }

    pub fn end_offset(&self) -> i64 {
        self.end_offset
    }

    pub fn step(&mut self, store: &Store, stats: &Stats) -> Result<Step> {
        let until = self.tally.moved_bytes + store.tuning.compaction_step_bytes;
        let context = &mut Context { store, stats, terms: &self.terms, tally: &mut self.tally };
        while context.tally.moved_bytes < until {
            if !self.rewrite.is_idle() {
                if let Some(segment) = self.rewrite.advance(context)? {
                    return Ok(Step::Replace(segment));
                }
            } else if self.segments.is_empty() {
                let (end_offset, has_new_tombstones) = (self.end_offset, self.has_new_tombstones);
                let expired_offset = self.terms.expired_offset;
                return Ok(Step::Done(Cleaned { end_offset, expired_offset, has_new_tombstones }));
            } else {
                let survey = self.survey.get_or_insert_with(|| Survey::new(context));
                if let Some(findings) = survey.advance(context, &self.segments)? {
                    self.survey = None;
                    self.segments.drain(..findings.sources.len());
                    self.has_new_tombstones |= findings.has_new_tombstones;
                    self.rewrite.begin(findings);
                }
            }
        }
        Ok(Step::Working)
    }
}

impl Context<'_> {
    /// Shows the batches of one step from `at`, each with its arrival. Returns where the next starts.
    fn scan(
        &mut self,
        segment: &Segment,
        at: Point,
        mut visit: impl FnMut(Header, &[u8], i64) -> Result<()>,
    ) -> Result<Point> {
        let view = SegmentView::new(self.terms.log, segment.clone(), self.terms.epochs.clone());
        let reader = Reader::open(&view, self.store, self.stats)?;
        let (mut scanner, mut yielded) = (reader.scanner(at, segment.end.position), at.position);
        let mut arrivals = 0..0;
        let mut arrival = segment.first_arrival;
        while scanner.at().position < at.position + self.store.tuning.compaction_step_bytes {
            match scanner.next_before(segment.end)? {
                Scanned::Batch(header, batch) => {
                    if !arrivals.contains(&header.base_offset()) {
                        (arrivals, arrival) = reader.arrival(header.base_offset());
                    }
                    visit(header, batch, arrival)?;
                }
                Scanned::Damage(range) => {
                    reader.report(range.clone());
                    return Err(CompactionError::Damaged(range.start.offset..range.end.offset));
                }
                Scanned::End => break,
            }
            if scanner.at().position >= yielded + YIELD_BYTES {
                yielded = scanner.at().position;
                std::thread::yield_now();
            }
        }
        self.tally.moved_bytes += scanner.at().position - at.position;
        Ok(scanner.at())
    }
}
