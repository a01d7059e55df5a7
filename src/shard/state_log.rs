//! A log of the broker's own state, made durable by the same commit loop as any other.
//!
//! Every batch is followed by a twin, so that a bad sector cannot take a topic with it. A snapshot
//! is the whole state as ordinary records in a new segment, after which the older segments go.

use std::cell::Cell;
use std::rc::Rc;

use super::{Commit, Partition, Shard};
use crate::disk::BLOCK;
use crate::log::{AppendError, LogId, Recovery, Roll, StartError};
use crate::record::{self, Builder, Codec, Rules};
use crate::stats::wall_clock_ms;

const BATCH_BYTES: usize = 64 << 10;

pub struct StateLog {
    shard: Rc<Shard>,
    partition: Rc<Partition>,
    /// The size of the last snapshot. The log may grow to twice that.
    snapshot_bytes: Cell<u64>,
}

impl StateLog {
    /// Shows each record once, in order. Applying a snapshot over its own history must be harmless.
    pub fn replay(
        recovery: &mut Recovery,
        log: LogId,
        mut apply: impl FnMut(&[u8]) -> Result<(), StartError>,
    ) -> Result<(), StartError> {
        let mut applied = -1;
        recovery.read(log, |record| {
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
    pub fn append(&self, records: &[Vec<u8>]) -> Result<Commit, AppendError> {
        self.append_with(records, Roll::NEVER)
    }

    fn append_with(&self, mut records: &[Vec<u8>], mut roll: Roll) -> Result<Commit, AppendError> {
        let now_ms = wall_clock_ms();
        while !records.is_empty() {
            let first = self.partition.sequencer.borrow().next_offset;
            let (mut original, mut twin) = (Builder::new(Codec::None), Builder::new(Codec::None));
            while original.plain_bytes() < BATCH_BYTES
                && let Some(value) = records.split_off_first()
            {
                let offset = first + original.len() as i64;
                original.push(now_ms, None, Some(value), &[]);
                twin.push(now_ms, Some(&offset.to_be_bytes()), Some(value), &[]);
            }
            // A block of filler keeps one bad sector from taking both. Its original never exists.
            let mut filler = Builder::new(Codec::None);
            filler.push(now_ms, Some(&(-1i64).to_be_bytes()), Some(&[0; BLOCK]), &[]);
            for builder in [original, filler, twin] {
                let batch = record::validate(&builder.finish(), &Rules::unlimited())?;
                self.shard.append(self.partition.clone(), batch, roll, now_ms)?;
                roll = Roll::NEVER;
            }
        }
        Ok(self.partition.all_accepted())
    }

    pub fn wants_snapshot(&self) -> bool {
        let leader = self.partition.leader();
        let least = self.shard.lanes[leader.disk.0].store.tuning.state_log_bytes;
        let newest = leader.copy.borrow().segments().last().map_or(0, |last| last.end.position);
        newest > least.max(2 * self.snapshot_bytes.get())
    }

    /// Replaces the log by `records`, which must hold the effect of every record accepted so far.
    /// They are accepted when this returns.
    pub fn snapshot(
        &self,
        records: &[Vec<u8>],
    ) -> impl Future<Output = Result<(), AppendError>> + use<> {
        let (start, before) = (self.partition.sequencer.borrow().next_offset, self.size());
        let commit = self.append_with(records, Roll::NOW);
        let (shard, partition) = (self.shard.clone(), self.partition.clone());
        self.snapshot_bytes.set(self.size() - before);
        async move {
            commit?.await?;
            for replica in &partition.replicas {
                shard.lanes[replica.disk.0].trim(replica, start).await?;
            }
            Ok(())
        }
    }

    fn size(&self) -> u64 {
        let copy = self.partition.leader().copy.borrow();
        copy.segments().iter().map(|segment| segment.end.position).sum()
    }
}
