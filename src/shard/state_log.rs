//! A log of the broker's own state, made durable by the same commit loop as any other.
//!
//! A snapshot is the whole state as ordinary records in a new segment, after which the older
//! segments go.

use std::cell::Cell;
use std::rc::Rc;

use super::{Commit, Partition, Shard, Terms};
use crate::disk::BLOCK;
use crate::log::{AppendError, LogId, Roll, StartError, Store};
use crate::record::{self, Builder, Codec, Rules};
use crate::stats::{Stats, wall_clock_ms};

const BATCH_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, PartialEq)]
pub enum Copies {
    One,
    /// Each batch is followed by a twin, so that a bad sector cannot take it.
    Two,
}

pub struct Progress {
    pub leader_epoch: i32,
    /// The offset after the last durable record.
    pub durable_end: i64,
}

pub struct StateLog {
    shard: Rc<Shard>,
    partition: Rc<Partition>,
    /// The size of the last snapshot. The log may grow to twice that.
    snapshot_bytes: Cell<u64>,
}

impl StateLog {
    /// Shows each record once, in order. Applying a snapshot over its own history must be harmless.
    pub fn replay(
        store: &Store,
        stats: &Stats,
        log: LogId,
        mut apply: impl FnMut(&[u8]) -> Result<(), StartError>,
    ) -> Result<(), StartError> {
        let mut applied = -1;
        store.read_records(log, stats, |record| {
            // A twin's key is the offset of its original.
            let twin_of = record.key.and_then(|key| key.try_into().ok()).map(i64::from_be_bytes);
            let original = twin_of.unwrap_or(record.offset);
            if original <= applied {
                return Ok(());
            }
            applied = original;
            apply(record.value.unwrap_or_default())
        })
    }

    pub fn open(shard: Rc<Shard>, log: LogId) -> StateLog {
        let partition = shard.partition(log).expect("state logs always exist");
        StateLog { shard, partition, snapshot_bytes: Cell::new(0) }
    }

    /// The records are accepted when this returns, and durable when the commit resolves.
    pub fn append(&self, records: &[Vec<u8>], copies: Copies) -> Result<Commit, AppendError> {
        self.append_with(records, copies, Roll::NEVER)
    }

    /// Whether an append would be accepted now.
    pub fn admits(&self) -> Result<(), AppendError> {
        self.shard.admits(&self.partition, None, self.shard.now_ms())
    }

    /// The offset after the last record accepted.
    pub fn end(&self) -> i64 {
        self.partition.sequencer.borrow().next_offset
    }

    pub fn progress(&self) -> Progress {
        let leader_epoch = self.partition.sequencer.borrow().epochs.current();
        Progress { leader_epoch, durable_end: self.partition.high_watermark() }
    }

    /// Resolves when the records before `end` are durable.
    pub fn commit(&self, end: i64) -> Commit {
        Commit::new(self.partition.clone(), end)
    }

    fn append_with(
        &self,
        mut records: &[Vec<u8>],
        copies: Copies,
        mut roll: Roll,
    ) -> Result<Commit, AppendError> {
        let now_ms = wall_clock_ms();
        while !records.is_empty() {
            let mut bytes = 0;
            let fits = |record: &&Vec<u8>| {
                bytes += record.len();
                bytes <= BATCH_BYTES
            };
            let (values, rest) = records.split_at(records.iter().take_while(fits).count().max(1));
            records = rest;
            let mut batches = vec![Builder::new(Codec::None)];
            values.iter().for_each(|value| batches[0].push(now_ms, None, Some(value), &[]));
            if copies == Copies::Two {
                let (mut filler, mut twin) = (Builder::new(Codec::None), Builder::new(Codec::None));
                // A block between them keeps one sector from taking both. Its original never exists.
                filler.push(now_ms, Some(&(-1i64).to_be_bytes()), Some(&[0; BLOCK]), &[]);
                for (offset, value) in (self.end()..).zip(values) {
                    twin.push(now_ms, Some(&offset.to_be_bytes()), Some(value), &[]);
                }
                batches.extend([filler, twin]);
            }
            for builder in batches {
                let batch = record::validate(&builder.finish(), &Rules::unlimited())?;
                self.shard.append(
                    self.partition.clone(),
                    batch,
                    Terms::own(roll),
                    self.shard.now_ms(),
                )?;
                roll = Roll::NEVER;
            }
        }
        Ok(self.partition.all_accepted())
    }

    /// Replaces the log once it has grown enough. `records` must hold the effect of every record so far.
    pub fn snapshot_if_due(&self, records: impl FnOnce() -> Vec<Vec<u8>>) {
        if self.wants_snapshot() {
            // If it fails the log stays longer, and the disk's trouble has been reported.
            tokio::task::spawn_local(self.snapshot(&records()));
        }
    }

    fn wants_snapshot(&self) -> bool {
        let leader = self.partition.leader();
        let least = leader.lane.store.tuning.state_log_bytes;
        let newest = leader.copy.borrow().segments().last().map_or(0, |last| last.end.position);
        newest > least.max(2 * self.snapshot_bytes.get())
    }

    /// The records are accepted when this returns.
    fn snapshot(
        &self,
        records: &[Vec<u8>],
    ) -> impl Future<Output = Result<(), AppendError>> + use<> {
        let (start, before) = (self.end(), self.size());
        let commit = self.append_with(records, Copies::Two, Roll::NOW);
        let (shard, partition) = (self.shard.clone(), self.partition.clone());
        self.snapshot_bytes.set(self.size() - before);
        async move {
            commit?.await?;
            partition.start_at(start, shard.now_ms());
            shard.retire(&[partition], false).await
        }
    }

    fn size(&self) -> u64 {
        self.partition.leader().copy.borrow().size_bytes()
    }
}
