//! What an uplink asks of a partition: the records after its position, and that they be kept.

use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use super::{Fetched, Partition, Read, Shard, Watch};
use crate::log::{Limit, LogId, ReadError, Segment, Source};

/// After this long without a record, a burst no longer counts as a rate.
const QUIET_MS: i64 = 3000;

/// An offset, as it was in a leader epoch. The default is before every record.
#[derive(Clone, Copy, Debug, Default)]
pub struct Hold {
    pub epoch: i32,
    pub offset: i64,
}

pub struct Onward {
    pub from: Hold,
    /// The first batch comes whatever its size.
    pub max_bytes: u64,
    pub watch: Arc<Watch>,
}

/// Committed records.
pub struct Stretch {
    /// Where they begin: earlier than was asked if the log has since lost its end, and later if
    /// it has lost its start.
    pub offset: i64,
    pub epoch: i32,
    /// Compaction has touched no batch from here on.
    pub compacted_until: i64,
    pub fetched: Fetched,
}

/// Offsets that no copy can give.
pub struct Damage {
    pub offsets: Range<i64>,
    pub epoch: i32,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Backlog {
    /// The first of them.
    pub offset: i64,
    pub epoch: i32,
    pub records: u64,
    pub bytes: u64,
    pub age_ms: i64,
    /// Of what producers add.
    pub bytes_per_second: f64,
}

impl Partition {
    /// The first offset whose record is not the one that it was for the holder.
    fn resumption(&self, hold: Hold) -> Hold {
        let epochs = &self.sequencer.borrow().epochs;
        let ended = epochs.end_of(hold.epoch, self.high_watermark());
        let offset = ended.map_or(0, |(_, end)| hold.offset.min(end)).max(self.start_offset());
        Hold { epoch: epochs.current(), offset }
    }
}

impl Shard {
    /// Nothing from this offset on may be deleted or compacted.
    pub(super) fn held_from(&self, partition: &Partition) -> i64 {
        self.directory.hold(partition.id).map_or(i64::MAX, |hold| partition.resumption(hold).offset)
    }

    /// For when its hold has moved.
    pub fn look_again(&self, log: LogId) {
        self.partitions.borrow().get(&log).inspect(|partition| self.agenda.touch(partition));
    }

    pub async fn read_onward(
        self: Rc<Self>,
        log: LogId,
        Onward { from, max_bytes, watch }: Onward,
    ) -> Result<Stretch, ReadError> {
        let partition = self.partition(log)?;
        let Hold { epoch, offset } = partition.resumption(from);
        let read = Read { log, offset, max_bytes, committed: true, watch };
        let limit = Limit { bytes: max_bytes, first_batch_whole: true };
        let fetched = self.read(vec![read], limit).await.remove(0)?;
        let compacted = partition.replicas().into_iter().map(|replica| {
            let cleaning = &replica.copy.borrow().cleaning;
            cleaning.clean_offset().max(cleaning.purged_offset())
        });
        Ok(Stretch { offset, epoch, compacted_until: compacted.max().unwrap_or(0), fetched })
    }

    /// What a read from a position has met, if that is damage.
    pub async fn damage(
        self: Rc<Self>,
        log: LogId,
        from: Hold,
    ) -> Result<Option<Damage>, ReadError> {
        let partition = self.partition(log)?;
        let (Hold { epoch, offset }, mut end) = (partition.resumption(from), None);
        for replica in partition.replicas() {
            let stored = partition.start_offset()..partition.high_watermark();
            if !replica.is_in_sync() || !stored.contains(&offset) {
                continue;
            }
            let limit = Limit { bytes: 1, first_batch_whole: true };
            let epochs = partition.sequencer.borrow().epochs.clone();
            let source = replica.copy.borrow().locate(offset, stored.end, limit, &epochs);
            let Source::File(view) = source else { return Ok(None) };
            let found = replica
                .lane
                .read_files(move |store, stats| view.end_of_damage(store, stats, offset));
            let Some(here) = found.await.flatten()? else { return Ok(None) };
            end = Some(here.min(end.unwrap_or(i64::MAX)));
        }
        Ok(end.map(|end| Damage { offsets: offset..end, epoch }))
    }

    pub async fn backlog(self: Rc<Self>, log: LogId, from: Hold) -> Result<Backlog, ReadError> {
        let partition = self.partition(log)?;
        let position = self.position(log, Some(partition.resumption(from).offset)).await?;
        // Either end may have moved meanwhile, and the records must agree with their bytes.
        let Hold { epoch, offset } = partition.resumption(from);
        let end = partition.sequencer.borrow().transactions.records_end(partition.high_watermark());
        let records = (end - offset).max(0) as u64;
        let leader = partition.leader();
        let copy = leader.copy.borrow();
        let ahead = copy.segments().iter().rev().take_while(|one| one.end.offset > offset);
        let (now_ms, usual_gap_ms) = (self.now_ms(), partition.pace.get().gap_ms());
        let is_live = |last: &Segment| now_ms - last.last_arrival < QUIET_MS.max(2 * usual_gap_ms);
        let is_growing = copy.segments().last().is_some_and(is_live);
        Ok(Backlog {
            offset,
            epoch,
            records,
            bytes: if records > 0 { ahead.map(|one| bytes_from(one, offset)).sum() } else { 0 },
            age_ms: position.unread_age_ms.unwrap_or(0),
            bytes_per_second: if is_growing { partition.bytes_per_second(now_ms) } else { 0.0 },
        })
    }
}

/// As if its records were all of one size, which spares a look at the disk.
fn bytes_from(segment: &Segment, offset: i64) -> u64 {
    let after = |offset: i64| (segment.end.offset - offset) as u128;
    let (left, all) = (after(offset.max(segment.base_offset)), after(segment.base_offset));
    (u128::from(segment.end.position) * left).div_ceil(all.max(1)) as u64
}
