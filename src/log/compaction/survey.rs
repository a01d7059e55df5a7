//! The first half of a compaction: reads every record, and finds those that go. It blocks.
//!
//! A doomed record takes one bit. Where even that is too much, a survey answers only for the first
//! segments, and another follows for the rest.

use std::collections::VecDeque;
use std::ops::{ControlFlow, Range};

use super::keys::{Doomed, Keys};
use super::{CompactionError, Context, Result, Terms};
use crate::log::{Point, Segment, Store};
use crate::record::{self, Header};

/// A segment that a survey answers for.
pub struct Source {
    pub segment: Segment,
    /// Of its records, in the survey.
    pub numbers: Range<u64>,
    pub has_transactions: bool,
}

#[derive(Default)]
pub struct Findings {
    pub sources: VecDeque<Source>,
    pub doomed: Doomed,
    pub has_new_tombstones: bool,
}

pub struct Survey {
    keys: Keys,
    findings: Findings,
    /// The segment being read, and the place in it.
    index: usize,
    at: Option<Point>,
    next_number: u64,
    numbers_max: u64,
}

impl Survey {
    pub fn new(context: &Context) -> Survey {
        let Terms { log, memory, .. } = *context.terms;
        Survey {
            keys: Keys::new(context.store, log, memory / 4 * 3),
            findings: Findings::default(),
            index: 0,
            at: None,
            next_number: 0,
            numbers_max: memory as u64 / 4 * 8,
        }
    }

    pub fn advance(
        &mut self,
        context: &mut Context,
        segments: &VecDeque<Segment>,
    ) -> Result<Option<Findings>> {
        let Some(segment) = segments.get(self.index) else {
            let Some(bytes) = self.keys.settle_next(&mut self.findings.doomed)? else {
                return Ok(Some(std::mem::take(&mut self.findings)));
            };
            context.tally.moved_bytes += bytes;
            return Ok(None);
        };
        if self.at.is_none() && self.next_number < self.numbers_max {
            let numbers = self.next_number..self.next_number;
            self.findings.sources.push_back(Source {
                segment: segment.clone(),
                numbers,
                has_transactions: false,
            });
        }
        let (from, store, terms) =
            (self.at.unwrap_or(segment.start()), context.store, context.terms);
        let at = context
            .scan(segment, from, |header, batch, _| self.note(store, terms, header, batch))?;
        if self.index < self.findings.sources.len() {
            context.tally.done_bytes += at.position - from.position;
        }
        self.at = (at.position < segment.end.position).then_some(at);
        self.index += usize::from(self.at.is_none());
        Ok(None)
    }

    fn note(&mut self, store: &Store, terms: &Terms, header: Header, batch: &[u8]) -> Result<()> {
        let Findings { sources, doomed, has_new_tombstones } = &mut self.findings;
        let mut numbers = self.next_number..self.next_number + header.record_count().max(0) as u64;
        self.next_number = numbers.end;
        if let Some(source) = sources.get_mut(self.index) {
            source.numbers.end = numbers.end;
            source.has_transactions |= header.is_transactional();
            doomed.reach(numbers.end);
        }
        // The key of a marker is not a user's, and an aborted record supersedes nothing.
        if header.is_control() || numbers.is_empty() {
            return Ok(());
        }
        if header.is_transactional() && is_aborted(terms, header) {
            numbers.for_each(|number| doomed.insert(number));
            return Ok(());
        }
        let mut noted = Ok(());
        let walked = record::for_each_record(batch, |record| {
            let number = numbers.next().expect("the header counts the records");
            let is_tombstone = record.key.is_some() && record.value.is_none();
            *has_new_tombstones |= is_tombstone && record.offset >= terms.clean_offset;
            if record.offset < terms.start_offset
                || (is_tombstone && record.offset < terms.expired_offset)
            {
                doomed.insert(number);
            }
            // One without a key was written before the topic was compacted, and stays.
            noted = record.key.map_or(Ok(()), |key| self.keys.note(store, key, number, doomed));
            if noted.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        });
        walked.map_err(|invalid| CompactionError::Unreadable(header.base_offset(), invalid))?;
        Ok(noted?)
    }
}

fn is_aborted(terms: &Terms, batch: Header) -> bool {
    let (producer_id, offset) = (batch.producer_id(), batch.base_offset());
    let next =
        terms.aborted.partition_point(|a| (a.producer_id, a.marker_offset) < (producer_id, offset));
    terms
        .aborted
        .get(next)
        .is_some_and(|a| a.producer_id == producer_id && a.first_offset <= offset)
}
