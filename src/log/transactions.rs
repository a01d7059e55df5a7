//! What a log knows of transactions: who may write, what is undecided and what was aborted.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::AppendError;
use crate::record::{Header, Verdict};

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Transactions {
    /// Those that have written here and have no marker yet, by producer id.
    open: BTreeMap<i64, OpenTransaction>,
    /// In the order of their markers.
    aborted: VecDeque<Aborted>,
    /// The producers whose coordinator durably holds this log in its transaction.
    #[serde(skip)]
    enlisted: BTreeMap<i64, Enlisted>,
    /// From the first offset to the marker, of those whose marker may not be durable yet.
    #[serde(skip)]
    ending: VecDeque<Range<i64>>,
    /// From here on there are only markers, and records that are aborted or undecided.
    uncommitted_from: Option<i64>,
}

#[derive(Clone, Copy)]
struct Enlisted {
    epoch: i16,
    from_zero: bool,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct OpenTransaction {
    pub epoch: i16,
    pub first_offset: i64,
    next_offset: i64,
    /// Between this and its first offset no record is committed.
    earlier_end: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Aborted {
    pub producer_id: i64,
    pub first_offset: i64,
    pub marker_offset: i64,
    /// No transaction that ends later began before this, which ends a search.
    later_start: i64,
}

impl Transactions {
    pub fn enlist(&mut self, producer_id: i64, epoch: i16, from_zero: bool) {
        self.enlisted
            .entry(producer_id)
            .and_modify(|known| known.epoch = epoch)
            .or_insert(Enlisted { epoch, from_zero });
    }

    /// Whether the producer's first batch in this transaction must have sequence 0.
    pub(super) fn starts_from_zero(&self, producer_id: i64) -> bool {
        self.enlisted.get(&producer_id).is_some_and(|enlisted| enlisted.from_zero)
    }

    /// Whether a marker of this producer would end anything.
    pub fn awaits_marker(&self, producer_id: i64) -> bool {
        self.enlisted.contains_key(&producer_id) || self.open.contains_key(&producer_id)
    }

    pub fn is_orphaned(&self, producer_id: i64) -> bool {
        self.open.contains_key(&producer_id) && !self.enlisted.contains_key(&producer_id)
    }

    pub fn open(&self) -> &BTreeMap<i64, OpenTransaction> {
        &self.open
    }

    /// A late batch would open a transaction that nobody ends.
    pub(super) fn check(&self, batch: Header) -> Result<(), AppendError> {
        let (id, found) = (batch.producer_id(), batch.producer_epoch());
        match (batch.is_transactional(), self.enlisted.get(&id).map(|enlisted| enlisted.epoch)) {
            (true, Some(current)) if found == current => Ok(()),
            (true, Some(current)) if found < current => {
                Err(AppendError::OldProducerEpoch { current, found })
            }
            (true, _) => Err(AppendError::NoTransaction),
            (false, _) if self.open.contains_key(&id) => Err(AppendError::InTransaction),
            (false, _) => Ok(()),
        }
    }

    pub(super) fn record(&mut self, batch: Header, marker: Option<Verdict>) {
        let (producer_id, offset) = (batch.producer_id(), batch.base_offset());
        if !batch.is_transactional() {
            self.uncommitted_from = None;
            return;
        }
        let earlier_end = *self.uncommitted_from.get_or_insert(offset);
        let Some(verdict) = marker else {
            let (epoch, next_offset) = (batch.producer_epoch(), batch.next_offset());
            let begun = OpenTransaction { epoch, first_offset: offset, next_offset, earlier_end };
            self.open.entry(producer_id).or_insert(begun).next_offset = next_offset;
            return;
        };
        self.enlisted.remove(&producer_id);
        let Some(OpenTransaction { first_offset, next_offset, .. }) =
            self.open.remove(&producer_id)
        else {
            return;
        };
        self.ending.push_back(first_offset..offset);
        if verdict == Verdict::Abort {
            let later_start =
                self.open.values().map(|open| open.first_offset).fold(offset, i64::min);
            let marker_offset = offset;
            self.aborted.push_back(Aborted {
                producer_id,
                first_offset,
                marker_offset,
                later_start,
            });
        } else {
            self.uncommitted_from = self.uncommitted_from.max(Some(next_offset));
            for later in self.open.values_mut().filter(|open| open.first_offset > first_offset) {
                later.earlier_end = later.earlier_end.max(next_offset.min(later.first_offset));
            }
        }
    }

    /// The end of the log, less the markers and aborted records that it ends with.
    pub fn records_end(&self, end: i64) -> i64 {
        let open = self.open.values().map(|open| open.next_offset);
        open.fold(self.uncommitted_from.unwrap_or(end), i64::max).min(end)
    }

    /// The producer of the oldest open transaction, if a reader at `offset` has read up to that.
    pub fn holder(&self, offset: i64) -> Option<i64> {
        let (&producer_id, oldest) = self.open.iter().min_by_key(|(_, open)| open.first_offset)?;
        (oldest.earlier_end..=oldest.first_offset).contains(&offset).then_some(producer_id)
    }

    pub fn note_durable(&mut self, high_watermark: i64) {
        while self.ending.pop_front_if(|ended| ended.end < high_watermark).is_some() {}
    }

    /// Every transaction with a record below this has a durable marker.
    pub fn stable_offset(&self, high_watermark: i64) -> i64 {
        let ending = self.ending.iter().filter(|ended| ended.end >= high_watermark);
        let open = self.open.values().map(|open| open.first_offset);
        ending.map(|ended| ended.start).chain(open).fold(high_watermark, i64::min)
    }

    /// The aborted transactions that overlap `offsets`, in the order of their markers.
    pub fn aborted(&self, offsets: Range<i64>) -> impl Iterator<Item = Aborted> {
        let first = self.aborted.partition_point(|aborted| aborted.marker_offset < offsets.start);
        let mut more = !offsets.is_empty();
        let candidates = self.aborted.range(first..).take_while(move |aborted| {
            std::mem::replace(&mut more, aborted.later_start < offsets.end)
        });
        candidates.filter(move |aborted| aborted.first_offset < offsets.end).copied()
    }

    /// An aborted transaction that has lost its marker is open again, to be aborted again.
    pub(super) fn cut_at(&mut self, end: i64) {
        let kept = self.aborted.partition_point(|aborted| aborted.marker_offset < end);
        for Aborted { producer_id, first_offset, .. } in self.aborted.drain(kept..).rev() {
            let open = OpenTransaction {
                epoch: 0,
                first_offset,
                next_offset: end,
                earlier_end: first_offset,
            };
            self.open.insert(producer_id, open);
        }
        self.open.retain(|_, open| open.first_offset < end);
        self.uncommitted_from = None;
    }

    /// No aborted record is left below `offset`.
    pub fn forget_below(&mut self, offset: i64) {
        self.aborted.drain(..self.aborted.partition_point(|old| old.marker_offset < offset));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::{Builder, Codec};

    #[test]
    fn no_record_that_a_committed_reader_may_get_is_taken_for_a_marker() {
        for seed in 0..200 {
            let (mut random, mut log) = (fastrand::Rng::with_seed(seed), Transactions::default());
            // For each offset: whether it is such a record, and its producer while that is undecided.
            let mut model: Vec<(bool, Option<i64>)> = Vec::new();
            for offset in 0..30_i64 {
                let (producer, kind) = (random.i64(0..3), random.u8(..8));
                let verdict = [Verdict::Abort, Verdict::Commit].get(usize::from(kind / 2)).copied();
                let mut builder = Builder::new(Codec::None);
                builder.producer(producer, 0, 0);
                if kind < 7 {
                    builder.transactional();
                }
                builder.push(0, None, None, &[]);
                let batch = [&offset.to_be_bytes(), &builder.finish()[8..]].concat();
                log.record(Header::parse(&batch).unwrap(), verdict);

                let own = model.iter_mut().filter(|(_, open)| *open == Some(producer));
                if let Some(verdict) = verdict {
                    own.for_each(|entry| *entry = (verdict == Verdict::Commit, None));
                }
                model.push((verdict.is_none(), (4..7).contains(&kind).then_some(producer)));
                let end = model.iter().rposition(|&(counts, _)| counts).map_or(0, |at| at + 1);
                assert_eq!(log.records_end(offset + 1), end as i64, "seed {seed}");
                let stable = model.iter().position(|(_, open)| open.is_some());
                for at in 0..model.len() {
                    let reached = stable.filter(|&stable| {
                        at <= stable && model[at..stable].iter().all(|&(counts, _)| !counts)
                    });
                    let (expected, holder) =
                        (reached.and_then(|at| model[at].1), log.holder(at as i64));
                    assert!(
                        holder == expected || (holder.is_none() && Some(at) < stable),
                        "seed {seed}"
                    );
                }
            }
        }
    }
}
