//! Places records in partitions and gathers them into rounds of one batch for each partition.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bytes::Bytes;

use crate::cli::json::{Data, Line};
use crate::client::{ProducerId, next_sequence};
use crate::record::{self, Builder, Codec};

/// How long a round waits for more input: too short to notice, long enough to bridge a pipe's gaps.
const LINGER: Duration = Duration::from_millis(5);
const ROUND_BYTES_MAX: usize = 8 << 20;
/// Upper bounds on what the batch format adds to a record and to each of its headers.
const RECORD_OVERHEAD: usize = 36;
const HEADER_OVERHEAD: usize = 10;

pub struct Round {
    pub batches: BTreeMap<i32, Bytes>,
    pub records: usize,
}

pub struct Batcher {
    producer: ProducerId,
    codec: Codec,
    batch_bytes_max: usize,
    /// The next sequence number of each partition.
    sequences: Vec<i32>,
    open: BTreeMap<i32, Builder>,
    open_bytes: usize,
    due: Option<Instant>,
    /// Takes the records without a key. It moves on with each round, like Java's sticky partition.
    sticky: i32,
}

impl Batcher {
    pub fn new(
        partitions: i32,
        producer: ProducerId,
        codec: Codec,
        batch_bytes_max: u64,
    ) -> Batcher {
        Batcher {
            producer,
            codec,
            batch_bytes_max: batch_bytes_max as usize,
            sequences: vec![0; partitions as usize],
            open: BTreeMap::new(),
            open_bytes: 0,
            due: None,
            sticky: fastrand::i32(0..partitions),
        }
    }

    /// When to stop waiting for input and `take` the open round, if there is one.
    pub fn due(&self) -> Option<Instant> {
        self.due
    }

    /// Adds a record. Returns the round before it if the record did not fit.
    pub fn push(&mut self, line: &Line, now: Instant, now_ms: i64) -> Result<Option<Round>> {
        let count = self.partition_count();
        let key = line.key.as_ref().map(Data::bytes);
        let value = line.value.as_ref().map(Data::bytes);
        let chosen =
            line.partition.or_else(|| key.map(|key| record::partition_for_key(key, count)));
        if let Some(partition) = chosen {
            ensure!(
                (0..count).contains(&partition),
                "the topic has no partition {partition} (--repartition places records by key)"
            );
        }
        let timestamp = line.timestamp.unwrap_or(now_ms);
        ensure!(timestamp >= -1, "timestamp {timestamp} is before 1970");
        let headers: Vec<_> = (line.headers.iter())
            .map(|header| (header.key.bytes(), header.value.as_ref().map(Data::bytes)))
            .collect();
        let length = |bytes: Option<&[u8]>| bytes.map_or(0, <[u8]>::len);
        let header_bytes =
            headers.iter().map(|(name, value)| HEADER_OVERHEAD + name.len() + length(*value));
        let size = RECORD_OVERHEAD + length(key) + length(value) + header_bytes.sum::<usize>();

        let batch_bytes =
            self.open.get(&chosen.unwrap_or(self.sticky)).map_or(0, Builder::plain_bytes);
        let fits = record::HEADER_LEN + batch_bytes + size <= self.batch_bytes_max
            && self.open_bytes + size <= ROUND_BYTES_MAX;
        let full = if fits { None } else { self.take() };

        let batch = self.open.entry(chosen.unwrap_or(self.sticky));
        batch.or_insert_with(|| Builder::new(self.codec)).push(timestamp, key, value, &headers);
        self.open_bytes += size;
        self.due.get_or_insert(now + LINGER);
        Ok(full)
    }

    /// Closes the open round.
    pub fn take(&mut self) -> Option<Round> {
        self.due.take()?;
        self.open_bytes = 0;
        self.sticky = (self.sticky + 1) % self.partition_count();
        let mut round = Round { batches: BTreeMap::new(), records: 0 };
        for (partition, mut batch) in std::mem::take(&mut self.open) {
            let sequence = &mut self.sequences[partition as usize];
            batch.producer(self.producer.id, self.producer.epoch, *sequence);
            *sequence = next_sequence(*sequence, batch.len());
            round.records += batch.len();
            round.batches.insert(partition, batch.finish());
        }
        Some(round)
    }

    fn partition_count(&self) -> i32 {
        self.sequences.len() as i32
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn batches_stay_within_the_limit_and_their_sequences_leave_no_gap() {
        let mut batcher = Batcher::new(3, ProducerId { id: 7, epoch: 0 }, Codec::None, 1000);
        let mut random = fastrand::Rng::with_seed(1);
        let mut rounds = Vec::new();
        for _ in 0..2000 {
            let bytes = vec![random.u8(..); random.usize(..300)];
            let key = random.bool().then(|| Data::new(&bytes));
            let line = Line { key, value: Some(Data::new(&bytes)), ..Line::default() };
            rounds.extend(batcher.push(&line, Instant::now(), 0).unwrap());
        }
        rounds.extend(batcher.take());

        let mut sequences = [0; 3];
        for (partition, batch) in rounds.into_iter().flat_map(|round| round.batches) {
            let header = record::Header::parse(&batch).unwrap();
            assert!(batch.len() <= 1000);
            assert_eq!(header.base_sequence(), sequences[partition as usize]);
            sequences[partition as usize] += header.record_count();
        }
        assert_eq!(sequences.iter().sum::<i32>(), 2000);
    }
}
