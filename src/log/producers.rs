//! What a log remembers of each idempotent producer, to store a retried batch only once.

use hashlink::LinkedHashMap;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::{AppendError, Transactions};
use crate::record::Header;

/// As many as a producer may have in flight.
const BATCHES_KEPT: usize = 5;
/// For each log. Past it, the producer that has been quiet longest is forgotten.
const PRODUCERS_MAX: usize = 50_000;
/// What a log may have even when the broker has all the producers that it may.
const PRODUCERS_ALWAYS: usize = 4;
/// By arrival, so that a producer's own clock does not matter.
const EXPIRY_MS: i64 = 24 * STEP_MS_MAX;
/// The most that one gap between batches counts, so that a long silence expires nobody.
const STEP_MS_MAX: i64 = 60 * 60 * 1000;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Producers {
    /// The least recently heard comes first.
    known: LinkedHashMap<i64, Producer>,
    /// Time as this log has seen it pass.
    age_ms: i64,
    last_arrival: i64,
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct Producer {
    epoch: i16,
    heard_at_age: i64,
    batches: SmallVec<[Stored; BATCHES_KEPT]>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stored {
    pub base_offset: i64,
    pub max_timestamp: i64,
    base_sequence: i32,
    last_offset_delta: i32,
}

/// A producer as DescribeProducers shows it. The last two of its numbers are -1 before an epoch's first batch.
pub struct ProducerFacts {
    pub id: i64,
    pub epoch: i16,
    pub last_sequence: i32,
    pub last_timestamp: i64,
    pub transaction_start: Option<i64>,
}

impl Stored {
    fn of(batch: Header) -> Stored {
        Stored {
            base_offset: batch.base_offset(),
            max_timestamp: batch.max_timestamp(),
            base_sequence: batch.base_sequence(),
            last_offset_delta: batch.last_offset_delta(),
        }
    }

    pub fn next_offset(&self) -> i64 {
        self.base_offset + i64::from(self.last_offset_delta) + 1
    }

    fn next_sequence(&self) -> i32 {
        self.base_sequence.wrapping_add(self.last_offset_delta).wrapping_add(1) & i32::MAX
    }
}

impl Producer {
    /// The last sequence and the time of its latest batch.
    fn last(&self) -> Option<(i32, i64)> {
        let last = self.batches.last().filter(|last| last.last_offset_delta >= 0)?;
        Some((last.next_sequence().wrapping_sub(1) & i32::MAX, last.max_timestamp))
    }
}

impl Producers {
    /// Returns the earlier batch that this one repeats, if it does.
    pub(super) fn check(
        &self,
        batch: Header,
        log_start_offset: i64,
        transactions: &Transactions,
    ) -> Result<Option<Stored>, AppendError> {
        let (epoch, found) = (batch.producer_epoch(), batch.base_sequence());
        let expected = match self.known.get(&batch.producer_id()) {
            None if batch.is_transactional()
                && transactions.starts_from_zero(batch.producer_id()) =>
            {
                0
            }
            // It may have been forgotten, or its topic made anew. librdkafka takes a refusal as fatal.
            None => found,
            Some(known) if epoch < known.epoch => {
                return Err(AppendError::OldProducerEpoch { current: known.epoch, found: epoch });
            }
            Some(known) if epoch > known.epoch => 0,
            Some(known) => {
                let range = (found, batch.last_offset_delta());
                let same = |old: &&Stored| (old.base_sequence, old.last_offset_delta) == range;
                if let Some(&original) = known.batches.iter().find(same) {
                    return Ok(Some(original));
                }
                known.batches.last().map_or(0, Stored::next_sequence)
            }
        };
        if found != expected {
            return Err(AppendError::OutOfOrder { expected, found, log_start_offset });
        }
        Ok(None)
    }

    /// The epoch and the last sequence of the producer's latest batch.
    pub fn latest(&self, id: i64) -> Option<(i16, i32)> {
        self.known.get(&id).and_then(|producer| Some((producer.epoch, producer.last()?.0)))
    }

    pub fn count(&self) -> usize {
        self.known.len()
    }

    /// For when the broker may remember no more.
    pub fn has_room_for(&self, batch: Header) -> bool {
        let id = batch.producer_id();
        id < 0
            || batch.is_control()
            || self.known.len() < PRODUCERS_ALWAYS
            || self.known.contains_key(&id)
    }

    /// Forgets those that have been quiet for `quiet_ms`, but for any in a transaction.
    pub fn forget_quiet(&mut self, quiet_ms: i64, now_ms: i64, transactions: &Transactions) {
        let heard_by = self.age_ms + (now_ms - self.last_arrival).max(0) - quiet_ms;
        let quiet = self.known.iter().take_while(|(_, known)| known.heard_at_age <= heard_by);
        for id in
            Vec::from_iter(quiet.map(|(&id, _)| id).filter(|&id| !transactions.awaits_marker(id)))
        {
            self.known.remove(&id);
        }
        if self.known.capacity() > 2 * self.known.len() + PRODUCERS_ALWAYS {
            self.known.shrink_to_fit();
        }
    }

    pub fn facts(&self, transactions: &Transactions) -> Vec<ProducerFacts> {
        let facts = |(&id, producer): (&i64, &Producer)| {
            let (last_sequence, last_timestamp) = producer.last().unwrap_or((-1, -1));
            ProducerFacts {
                id,
                epoch: producer.epoch,
                last_sequence,
                last_timestamp,
                transaction_start: transactions.open().get(&id).map(|open| open.first_offset),
            }
        };
        self.known.iter().map(facts).collect()
    }

    /// Notes a batch that was refused for now, so that a later one cannot overtake its retry.
    pub(super) fn expect_again(&mut self, batch: Header, now_ms: i64, transactions: &Transactions) {
        if !self.known.contains_key(&batch.producer_id()) {
            let nothing = Stored { last_offset_delta: -1, ..Stored::of(batch) };
            self.hear(batch, now_ms).batches.push(nothing);
            self.expire(transactions);
        }
    }

    pub(super) fn record(&mut self, batch: Header, now_ms: i64, transactions: &Transactions) {
        if batch.producer_id() < 0 {
            return;
        }
        let batches = &mut self.hear(batch, now_ms).batches;
        // A marker has no sequence, though it may begin an epoch.
        if !batch.is_control() {
            if batches.len() == BATCHES_KEPT {
                batches.remove(0);
            }
            batches.push(Stored::of(batch));
        }
        self.expire(transactions);
    }

    fn hear(&mut self, batch: Header, now_ms: i64) -> &mut Producer {
        let gap = now_ms - std::mem::replace(&mut self.last_arrival, now_ms);
        self.age_ms += gap.clamp(0, STEP_MS_MAX);
        // This also moves a known producer to the back.
        let producer = self.known.entry(batch.producer_id()).or_insert_with(Producer::default);
        if producer.epoch < batch.producer_epoch()
            || producer.batches.is_empty() && !batch.is_control()
        {
            producer.batches.clear();
            producer.epoch = batch.producer_epoch();
        }
        producer.heard_at_age = self.age_ms;
        producer
    }

    fn expire(&mut self, transactions: &Transactions) {
        for _ in 0..self.known.len() {
            let Some((&id, oldest)) = self.known.front() else { return };
            if self.known.len() <= PRODUCERS_MAX && self.age_ms - oldest.heard_at_age <= EXPIRY_MS {
                return;
            }
            if transactions.awaits_marker(id) {
                self.known.to_back(&id);
            } else {
                self.known.pop_front();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::{Builder, Codec};

    fn batch(producer: i64, sequence: i32) -> bytes::Bytes {
        let mut builder = Builder::new(Codec::None);
        builder.producer(producer, 0, sequence);
        builder.push(0, None, Some(b"stamped in 1970"), &[]);
        builder.finish()
    }

    #[test]
    fn at_the_limit_only_a_producer_that_has_long_been_quiet_makes_way() {
        let (mut producers, none) = (Producers::default(), Transactions::default());
        for (id, now_ms) in [(1, 0), (2, 0), (3, 0), (4, 50), (1, 100)] {
            producers.record(Header::parse(&batch(id, 0)).unwrap(), now_ms, &none);
        }
        let has_room = |producers: &Producers, id| {
            producers.has_room_for(Header::parse(&batch(id, 0)).unwrap())
        };
        assert!(has_room(&producers, 2) && !has_room(&producers, 5));
        producers.forget_quiet(1000, 1049, &none);
        assert_eq!(Vec::from_iter(producers.known.keys().copied()), [4, 1]);
    }

    #[test]
    fn a_producer_in_a_transaction_neither_expires_nor_makes_way() {
        let (mut producers, mut transactions) = (Producers::default(), Transactions::default());
        transactions.enlist(1, 0, false);
        for (id, hour) in [(1, 0), (2, 0)].into_iter().chain((1..=30).map(|hour| (3, hour))) {
            let batch = batch(id, hour as i32);
            producers.record(Header::parse(&batch).unwrap(), hour * STEP_MS_MAX, &transactions);
        }
        assert_eq!([1, 2].map(|id| producers.latest(id)), [Some((0, 0)), None]);
        producers.forget_quiet(1, 31 * STEP_MS_MAX, &transactions);
        assert_eq!(Vec::from_iter(producers.known.keys().copied()), [1]);
    }

    #[test]
    fn producers_expire_by_arrival_and_not_by_a_step_of_the_clock() {
        let mut producers = Producers::default();
        let mut record = |id, sequence, now_ms| {
            producers.record(
                Header::parse(&batch(id, sequence)).unwrap(),
                now_ms,
                &Transactions::default(),
            )
        };
        let start = 1_800_000_000_000;
        record(1, 0, start);
        record(2, 0, start);
        (1..=25).for_each(|hour| record(3, hour as i32, start + hour * STEP_MS_MAX));
        record(4, 0, start + 25 * STEP_MS_MAX);
        record(5, 0, 2 * start);
        let repeats = |id| {
            producers
                .check(Header::parse(&batch(id, 0)).unwrap(), 0, &Transactions::default())
                .unwrap()
        };
        assert_eq!([1, 2, 4].map(|id| repeats(id).is_some()), [false, false, true]);
    }
}
