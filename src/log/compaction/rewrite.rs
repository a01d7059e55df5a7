//! The second half of a compaction: writes the segments anew without their doomed records. It blocks.

use std::collections::VecDeque;

use rustc_hash::FxHashSet;

use super::keys::Doomed;
use super::survey::{Findings, Source};
use super::{Amount, CompactionError, Context, Result, Terms};
use crate::log::{Point, Segment, SegmentWriter};
use crate::record::{self, Header};

#[derive(Default)]
pub struct Rewrite {
    /// Each with the number of its doomed records.
    sources: VecDeque<(Source, u64)>,
    doomed: Doomed,
    writer: Option<SegmentWriter>,
    /// The place in the first source, and the number of the record there.
    at: Option<(Point, u64)>,
    /// The producers that have kept a record since their last marker.
    in_transaction: FxHashSet<i64>,
    scratch: Vec<u8>,
}

impl Rewrite {
    pub fn begin(&mut self, Findings { sources, doomed, .. }: Findings) {
        let counted = |source: Source| {
            let count = doomed.count(source.numbers.clone());
            (source, count)
        };
        self.sources = sources.into_iter().map(counted).collect();
        self.doomed = doomed;
    }

    pub fn is_idle(&self) -> bool {
        self.sources.is_empty()
    }

    /// Returns a new segment once it is durable.
    pub fn advance(&mut self, context: &mut Context) -> Result<Option<Segment>> {
        let (store, terms, source) = (context.store, context.terms, &self.sources[0]);
        let (segment, numbers) = (source.0.segment.clone(), source.0.numbers.clone());
        let whole = Amount { records: numbers.end - numbers.start, bytes: segment.end.position };
        let mut writer = match self.writer.take() {
            Some(writer) => writer,
            None if is_worth_rewriting(source, self.sources.get(1), terms) => {
                let (needed, free) = (expected_bytes(source), store.fs.space()?.free);
                if needed > free {
                    return Err(CompactionError::NoRoom { needed, free });
                }
                SegmentWriter::create(store, terms.log, &segment, terms.epochs.clone())?
            }
            None => {
                self.sources.pop_front();
                context.tally.before += whole;
                context.tally.after += whole;
                context.tally.done_bytes += whole.bytes;
                return Ok(None);
            }
        };
        let (from, mut number) = self.at.unwrap_or((segment.start(), numbers.start));
        let (size_before, mut records) = (writer.size(), 0);
        let at = context.scan(&segment, from, |header, batch, arrival| {
            let first = number;
            number += header.record_count().max(0) as u64;
            if let Some(kept) = self.sift(terms, header, batch, first..number)? {
                records += Header::parse(kept).map_or(0, Header::record_count) as u64;
                writer.push(store, kept, arrival)?;
            }
            Ok(())
        })?;
        context.tally.after.records += records;
        context.tally.done_bytes += at.position - from.position;
        context.tally.moved_bytes += writer.size() - size_before;
        self.at = (at.position < segment.end.position).then_some((at, number));
        if self.at.is_none() {
            self.sources.pop_front();
            context.tally.before += whole;
            // Space comes back only when the sources go, so a full disk merges less.
            let fits =
                |next| store.fs.space().is_ok_and(|space| 2 * expected_bytes(next) <= space.free);
            let joins =
                |next| can_join(writer.size(), writer.first_arrival(), next, terms) && fits(next);
            if !self.sources.front().is_some_and(joins) {
                let written = writer.finish(store, &segment)?;
                context.tally.after.bytes += written.end.position;
                return Ok(Some(written));
            }
        }
        self.writer = Some(writer);
        Ok(None)
    }

    /// What is left of a batch.
    fn sift<'a>(
        &'a mut self,
        terms: &Terms,
        header: Header,
        batch: &'a [u8],
        mut numbers: std::ops::Range<u64>,
    ) -> Result<Option<&'a [u8]>> {
        let unreadable = |invalid| CompactionError::Unreadable(header.base_offset(), invalid);
        if header.is_control() {
            // A marker outlives the last of its records by as long as a tombstone is kept.
            let (has_records, now_ms) =
                (self.in_transaction.remove(&header.producer_id()), terms.moment.now_ms);
            return Ok(match header.delete_horizon() {
                _ if has_records => Some(batch),
                Some(horizon) => (now_ms < horizon).then_some(batch),
                None => {
                    let horizon = now_ms.saturating_add(terms.settings.delete_retention_ms);
                    self.scratch =
                        record::with_delete_horizon(batch, horizon).map_err(unreadable)?;
                    Some(&self.scratch)
                }
            });
        }
        let doomed = self.doomed.count(numbers.clone());
        if doomed == numbers.end - numbers.start {
            return Ok(None);
        }
        if header.is_transactional() {
            self.in_transaction.insert(header.producer_id());
        }
        if doomed == 0 {
            return Ok(Some(batch));
        }
        let stays = || numbers.next().is_some_and(|number| !self.doomed.contains(number));
        record::retain(batch, terms.settings.levels, stays, &mut self.scratch)
            .map_err(unreadable)?;
        Ok(Some(&self.scratch))
    }
}

fn expected_bytes((source, doomed): &(Source, u64)) -> u64 {
    let records = (source.numbers.end - source.numbers.start).max(1);
    (source.segment.end.position as f64 * (1.0 - *doomed as f64 / records as f64)) as u64
}

/// Whether a marker may go depends on all its transaction's records, so those are always read again.
fn changes((source, doomed): &(Source, u64)) -> bool {
    *doomed > 0 || source.has_transactions
}

/// Merging a segment that is half full costs more than it saves.
fn is_movable(source: &(Source, u64), terms: &Terms) -> bool {
    changes(source) || source.0.segment.end.position < terms.settings.segment_bytes / 2
}

fn is_worth_rewriting(source: &(Source, u64), next: Option<&(Source, u64)>, terms: &Terms) -> bool {
    let Segment { end, first_arrival, .. } = source.0.segment;
    let merges = next.is_some_and(|next| can_join(end.position, first_arrival, next, terms));
    changes(source) || (merges && is_movable(source, terms))
}

/// A segment expires whole, so one that took in every later segment would never expire.
fn can_join(size: u64, first_arrival: i64, next: &(Source, u64), terms: &Terms) -> bool {
    let span_ms =
        terms.moment.due(next.0.segment.last_arrival, 0) - terms.moment.due(first_arrival, 0);
    is_movable(next, terms)
        && size + expected_bytes(next) <= terms.settings.segment_bytes
        && size + next.0.segment.end.position <= i32::MAX as u64
        && terms.settings.retention_ms.is_none_or(|retention_ms| span_ms <= retention_ms / 4)
}
