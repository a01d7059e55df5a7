//! Reads. What a tail buffer holds is answered at once; files are read on an I/O thread, in one job
//! for each disk.

use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use futures_util::future::join_all;

use super::lane::Lane;
use super::replica::Replica;
use super::{Partition, Shard, Watch};
use crate::log::{
    DiskId, DiskSet, Limit, LogId, Piece, ReadError, Records, SegmentView, Source, Store,
};
use crate::stats::{EventKind, Stats};

/// The most that one call takes from tail buffers, or copies from the files of one disk. A slow reader keeps it from being freed.
const MEMORY_BYTES_MAX: u64 = 8 << 20;

pub struct Read {
    pub log: LogId,
    pub offset: i64,
    pub max_bytes: u64,
    /// Only up to the stable offset, and with the aborted transactions.
    pub committed: bool,
    /// Armed if the read reaches the end of the log.
    pub watch: Arc<Watch>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Bounds {
    pub start_offset: i64,
    pub stable_offset: i64,
    pub high_watermark: i64,
}

pub struct Fetched {
    pub bounds: Bounds,
    pub records: Records,
    /// Those that overlap the records: each producer id, with its first offset.
    pub aborted: Vec<(i64, i64)>,
    /// Reads of different editions must not go into one reply.
    pub edition: u32,
}

impl Bounds {
    /// Where a read must stop.
    pub fn end_offset(self, committed: bool) -> i64 {
        if committed { self.stable_offset } else { self.high_watermark }
    }
}

/// What is left of a reply's room as its partitions take their turns.
struct Budget(Limit);

impl Budget {
    fn limit(&self, max_bytes: u64) -> Limit {
        Limit { bytes: self.0.bytes.min(max_bytes), ..self.0 }
    }

    fn spend(&mut self, records: &Records) {
        self.0.bytes = self.0.bytes.saturating_sub(records.bytes);
        self.0.first_batch_whole &= records.bytes == 0;
    }
}

struct FileRead {
    /// Its place among the results.
    index: usize,
    view: SegmentView,
    offsets: Range<i64>,
    max_bytes: u64,
}

/// The reads of one call that must go to files, by disk.
type FileReads = BTreeMap<DiskId, (Rc<Lane>, Vec<FileRead>)>;

impl Shard {
    /// Memory and each disk may all use up `total`, so the caller takes only what fits its reply.
    pub async fn read(
        self: &Rc<Self>,
        reads: Vec<Read>,
        total: Limit,
    ) -> Vec<Result<Fetched, ReadError>> {
        let mut memory = Budget(Limit { bytes: total.bytes.min(MEMORY_BYTES_MAX), ..total });
        let (mut files, now_ms) = (FileReads::new(), self.now_ms());
        let first = |(index, read): (usize, &Read)| {
            let partition = self.partition(read.log)?;
            partition.note_read(now_ms);
            let is_wanted = total.bytes > 0 || total.first_batch_whole;
            plan(
                &partition,
                &partition.leader(),
                (index, read),
                is_wanted.then_some(&mut memory),
                &mut files,
            )
        };
        let mut results: Vec<_> = reads.iter().enumerate().map(first).collect();
        let mut tried = DiskSet::default();
        while !files.is_empty() {
            let jobs = std::mem::take(&mut files)
                .into_values()
                .map(|(lane, reads)| read_on(lane, reads, total));
            for (disk, index, found) in join_all(jobs).await.into_iter().flatten() {
                match (found, &mut results[index]) {
                    (Ok(records), Ok(fetched)) => fetched.records = records,
                    (Ok(_), Err(_)) => {}
                    (Err(error), result) => {
                        tried = tried.with(disk);
                        let read = &reads[index];
                        *result = match self.other_copy(read, disk, tried, &error) {
                            Some((partition, other)) => plan(
                                &partition,
                                &other,
                                (index, read),
                                Some(&mut memory),
                                &mut files,
                            ),
                            None => Err(self.explain(read.log, error)),
                        }
                    }
                }
            }
        }
        for (read, result) in reads.iter().zip(&mut results).filter(|(read, _)| read.committed) {
            result.iter_mut().for_each(|fetched| self.list_aborted(read, fetched));
        }
        results
    }

    /// After a read from `disk` has failed.
    fn other_copy(
        self: &Rc<Self>,
        read: &Read,
        disk: DiskId,
        tried: DiskSet,
        error: &ReadError,
    ) -> Option<(Rc<Partition>, Rc<Replica>)> {
        let partition = self.partition(read.log).ok()?;
        if let (Some(replica), ReadError::Damaged | ReadError::Storage(_)) =
            (partition.replica_on(disk), error)
        {
            self.mend_soon(&partition, &replica, read.offset);
        }
        let is_fit =
            |other: &Rc<Replica>| other.is_in_sync() && !tried.contains(other.lane.store.disk);
        partition.replicas().into_iter().find(is_fit).map(|other| (partition, other))
    }

    fn list_aborted(&self, read: &Read, fetched: &mut Fetched) {
        if fetched.records.bytes == 0 {
            return;
        }
        let Some(partition) = self
            .partition(read.log)
            .ok()
            .filter(|partition| partition.edition.get() == fetched.edition)
        else {
            // The list no longer fits what was read.
            fetched.records = Records { next_offset: read.offset, ..Records::default() };
            return;
        };
        let (leader, sequencer) = (partition.leader(), partition.sequencer.borrow());
        // A batch may have been widened over the start of a transaction that compaction has removed.
        let purged = leader.copy.borrow().cleaning.purged_offset();
        let overlapping =
            sequencer.transactions.aborted(read.offset.max(purged)..fetched.records.next_offset);
        fetched.aborted = overlapping
            .map(|aborted| (aborted.producer_id, aborted.first_offset.max(purged)))
            .collect();
    }

    /// A read can lose a race with the deletion of its topic, which is nobody's fault.
    pub(super) fn explain(&self, log: LogId, error: ReadError) -> ReadError {
        if self.directory.seats(log).is_none() {
            return ReadError::UnknownPartition;
        }
        if let ReadError::Storage(_) = error {
            self.stats.report(EventKind::Damage, format_args!("log {log}: {error}"));
        }
        error
    }
}

impl Lane {
    pub(super) async fn read_files<T: Send + 'static>(
        self: &Rc<Self>,
        work: impl FnOnce(&Store, &Stats) -> T + Send + 'static,
    ) -> Result<T, ReadError> {
        let read = async |lane: Rc<Lane>| {
            let (_permit, stats) = (lane.file_reads.acquire().await, lane.stats.clone());
            lane.run(move |store| work(store, &stats)).await
        };
        Ok(self.attempt(read).await?)
    }
}

/// Takes what memory holds, or else notes what to read from a file. Without a budget it only looks.
fn plan(
    partition: &Partition,
    replica: &Replica,
    (index, read): (usize, &Read),
    memory: Option<&mut Budget>,
    files: &mut FileReads,
) -> Result<Fetched, ReadError> {
    let (start_offset, high_watermark) = (partition.start_offset(), partition.high_watermark());
    if !(start_offset..=high_watermark).contains(&read.offset) {
        return Err(ReadError::OutOfRange);
    }
    let bounds = Bounds { start_offset, stable_offset: partition.stable_offset(), high_watermark };
    let end = bounds.end_offset(read.committed);
    let mut records = Records { next_offset: read.offset, ..Records::default() };
    if let Some(memory) = memory.filter(|_| read.offset < end) {
        let (lane, epochs) = (&replica.lane, &partition.sequencer.borrow().epochs);
        match replica.copy.borrow().locate(read.offset, end, memory.limit(read.max_bytes), epochs) {
            Source::Memory(found) => records = found,
            Source::File(view) => {
                let (_, reads) =
                    files.entry(lane.store.disk).or_insert_with(|| (lane.clone(), Vec::new()));
                reads.push(FileRead {
                    index,
                    view,
                    offsets: read.offset..end,
                    max_bytes: read.max_bytes,
                });
            }
        }
        memory.spend(&records);
    }
    if records.next_offset >= end {
        partition.watch(&read.watch);
    }
    Ok(Fetched { bounds, records, aborted: Vec::new(), edition: partition.edition.get() })
}

async fn read_on(
    lane: Rc<Lane>,
    reads: Vec<FileRead>,
    total: Limit,
) -> impl Iterator<Item = (DiskId, usize, Result<Records, ReadError>)> {
    let (disk, indexes) = (lane.store.disk, Vec::from_iter(reads.iter().map(|read| read.index)));
    let results = lane.read_files(move |store, stats| read_each(store, stats, reads, total)).await;
    let results = results.unwrap_or_else(|error| {
        indexes.into_iter().map(|index| (index, Err(error.clone()))).collect()
    });
    results.into_iter().map(move |(index, result)| (disk, index, result))
}

fn read_each(
    store: &Store,
    stats: &Stats,
    reads: Vec<FileRead>,
    total: Limit,
) -> Vec<(usize, Result<Records, ReadError>)> {
    let mut budget = Budget(total);
    let (mut results, mut copied) = (Vec::new(), 0);
    for read in reads {
        let result = read.view.read(store, stats, read.offsets, budget.limit(read.max_bytes));
        let starved = result.as_ref().is_ok_and(|records| records.bytes == 0);
        result.iter().for_each(|records| budget.spend(records));
        let pieces = result.iter().flat_map(|records| &records.pieces);
        copied += pieces.map(Piece::memory_bytes).sum::<usize>() as u64;
        results.push((read.index, result));
        // The reply is full, and the rest need not be opened to learn that.
        if (starved && budget.0.bytes < read.max_bytes) || copied >= MEMORY_BYTES_MAX {
            break;
        }
    }
    results
}
