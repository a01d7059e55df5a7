//! A transaction's two messages to a partition: that its producer may write, and how it ends.

use super::{Commit, Shard, Terms};
use crate::log::{AppendError, LogId, ProducerFacts, ReadError, Roll};
use crate::record::{self, Verdict};
use crate::stats::wall_clock_ms;

impl Shard {
    /// The partition must durably be in the transaction. With `from_zero`, the producer is known to
    /// start its sequences anew with each transaction.
    pub fn enlist(&self, log: LogId, producer_id: i64, epoch: i16, from_zero: bool) {
        if let Ok(partition) = self.partition(log) {
            partition.sequencer.borrow_mut().transactions.enlist(producer_id, epoch, from_zero);
        }
    }

    /// Writes the marker unless the partition has it. The decision must be durable.
    pub fn mark(
        &self,
        log: LogId,
        producer_id: i64,
        epoch: i16,
        verdict: Verdict,
    ) -> Result<Commit, AppendError> {
        let partition = self.partition(log)?;
        if !partition.sequencer.borrow().transactions.awaits_marker(producer_id) {
            return Ok(partition.all_accepted());
        }
        let marker = record::marker(producer_id, epoch, verdict, wall_clock_ms());
        self.append(partition, marker, Terms::own(Roll::NEVER), self.now_ms())
            .map(|(_, commit)| commit)
    }

    /// Whether the producer has undecided records here, and has not been let in since the start.
    pub fn is_orphaned(&self, log: LogId, producer_id: i64) -> bool {
        self.partition(log).is_ok_and(|partition| {
            partition.sequencer.borrow().transactions.is_orphaned(producer_id)
        })
    }

    /// If the producer's latest batch ends at this sequence: when that is durable on enough copies.
    pub fn latest_batch(
        &self,
        log: LogId,
        producer: (i64, i16),
        last_sequence: i32,
        min_in_sync: u8,
    ) -> Result<Option<Commit>, AppendError> {
        let partition = self.partition(log)?;
        partition.check_open()?;
        // A failed disk may hold more than a partition that was loaded since knows of.
        if partition.leader().lane.store.has_failed() {
            return Err(AppendError::DiskFailed);
        }
        let latest = partition.sequencer.borrow().producers.latest(producer.0);
        let is_there = latest == Some((producer.1, last_sequence));
        Ok(is_there.then(|| partition.all_accepted().on_terms(Some(min_in_sync))))
    }

    pub fn producers(&self, log: LogId) -> Result<Vec<ProducerFacts>, ReadError> {
        let partition = self.partition(log)?;
        let sequencer = partition.sequencer.borrow();
        Ok(sequencer.producers.facts(&sequencer.transactions))
    }
}
