//! What a log tells of its offsets. Searches by time run on an I/O thread, in one job for each disk.

use std::collections::BTreeMap;
use std::rc::Rc;

use bytes::Bytes;
use futures_util::future::join_all;

use super::lane::Lane;
use super::{Partition, Shard};
use crate::log::{
    AppendError, Arrival, DiskId, FoundOffset, LogId, LogPosition, ReadError, SegmentView, Store,
    first_at_or_after,
};
use crate::record::{self, NO_TIMESTAMP};
use crate::stats::Stats;

type Answer = Result<Option<FoundOffset>, ReadError>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum OffsetQuery {
    Earliest,
    Latest,
    /// The first offset of an undecided transaction, or else the latest.
    Stable,
    HighestTimestamp,
    Time(i64),
    EndOfEpoch(i32),
}

enum Lookup {
    Known(Option<FoundOffset>),
    ByTime(Rc<Partition>, i64),
}

/// A lookup by time. It goes on from segment to segment until one has a record.
struct Search {
    /// Its place among the answers.
    index: usize,
    partition: Rc<Partition>,
    timestamp: i64,
    from: i64,
}

/// One segment of a search.
struct Probe {
    view: SegmentView,
    /// The readable batches that follow the file.
    in_memory: Vec<Bytes>,
    timestamp: i64,
    from: i64,
}

impl Search {
    /// The next segment that may have the record, and its disk. The search moves past it.
    fn advance(&mut self) -> Result<Option<(Rc<Lane>, Probe)>, ReadError> {
        let (partition, timestamp) = (&self.partition, self.timestamp);
        let (from, end) = (self.from.max(partition.start_offset()), partition.high_watermark());
        if from >= end {
            return Ok(None);
        }
        if partition.is_deleted() {
            partition.check_open()?;
        }
        let (leader, sequencer) = (partition.leader(), partition.sequencer.borrow());
        let located = leader.copy.borrow().locate_time(timestamp, from, end, &sequencer.epochs);
        let Some((view, in_memory, next)) = located else { return Ok(None) };
        self.from = next;
        Ok(Some((leader.lane.clone(), Probe { view, in_memory, timestamp, from })))
    }
}

impl Probe {
    fn run(self, store: &Store, stats: &Stats) -> Answer {
        let Probe { view, in_memory, timestamp, from } = self;
        Ok(view.find_time(store, stats, timestamp, from)?.or_else(|| {
            let bytes = in_memory.concat();
            record::batches(&bytes).find_map(|batch| first_at_or_after(batch, timestamp, from))
        }))
    }
}

impl Shard {
    /// A disk takes its share of the queries one after the other.
    pub async fn find_offsets(&self, queries: &[(LogId, OffsetQuery)]) -> Vec<Answer> {
        let (mut answers, mut searches) = (Vec::with_capacity(queries.len()), Vec::new());
        let lookups = join_all(queries.iter().map(|&(log, query)| self.look_up(log, query))).await;
        for (index, lookup) in lookups.into_iter().enumerate() {
            answers.push(lookup.map(|lookup| match lookup {
                Lookup::Known(found) => found,
                Lookup::ByTime(partition, timestamp) => {
                    searches.push(Search { index, partition, timestamp, from: 0 });
                    None
                }
            }));
        }
        while !searches.is_empty() {
            let mut jobs = BTreeMap::<DiskId, (Rc<Lane>, Vec<(Search, Probe)>)>::new();
            for mut search in std::mem::take(&mut searches) {
                match search.advance() {
                    Ok(Some((lane, probe))) => {
                        let job = jobs.entry(lane.store.disk).or_insert((lane, Vec::new()));
                        job.1.push((search, probe));
                    }
                    Ok(None) => {}
                    Err(error) => answers[search.index] = Err(error),
                }
            }
            let jobs = jobs.into_values().map(|(lane, job)| probe_on(lane, job));
            for (search, answer) in join_all(jobs).await.into_iter().flatten() {
                match answer.map_err(|error| self.explain(search.partition.id, error)) {
                    Ok(None) => searches.push(search),
                    answer => answers[search.index] = answer,
                }
            }
        }
        answers
    }

    async fn look_up(&self, log: LogId, query: OffsetQuery) -> Result<Lookup, ReadError> {
        let partition = self.partition(log)?;
        let (start, end) = (partition.start_offset(), partition.high_watermark());
        let epochs = partition.sequencer.borrow().epochs.clone();
        let found =
            |offset, leader_epoch| FoundOffset { offset, timestamp: NO_TIMESTAMP, leader_epoch };
        Ok(Lookup::Known(match query {
            OffsetQuery::Earliest => Some(found(start, epochs.at(start).unwrap_or(-1))),
            OffsetQuery::Latest => Some(found(end, epochs.current())),
            OffsetQuery::Stable => Some(found(partition.stable_offset(), epochs.current())),
            OffsetQuery::EndOfEpoch(epoch) => {
                epochs.end_of(epoch, end).map(|(epoch, offset)| found(offset, epoch))
            }
            OffsetQuery::Time(timestamp) => return Ok(Lookup::ByTime(partition, timestamp)),
            OffsetQuery::HighestTimestamp => {
                let highest = {
                    let leader = partition.leader();
                    let copy = leader.copy.borrow();
                    let live = copy.segments().iter().filter(|segment| segment.end.offset > start);
                    live.map(|segment| segment.max_timestamp).max()
                };
                // The record with that time may still be in flight.
                partition.all_accepted().on_terms(Some(1)).await?;
                match highest {
                    Some(timestamp) => return Ok(Lookup::ByTime(partition, timestamp)),
                    None => None,
                }
            }
        }))
    }

    /// Where a log stands, and how long the record at `unread` has waited.
    pub async fn position(
        &self,
        log: LogId,
        unread: Option<i64>,
    ) -> Result<LogPosition, ReadError> {
        let partition = self.partition(log)?;
        let (start_offset, end_offset) = (partition.start_offset(), partition.high_watermark());
        let rate = partition.pace.get().per_second(self.now_ms());
        let mut position = LogPosition { start_offset, end_offset, rate, ..LogPosition::default() };
        position.records_end = partition.sequencer.borrow().transactions.records_end(end_offset);
        let unread = unread.map(|offset| offset.max(start_offset));
        if let Some(offset) = unread.filter(|&offset| offset < position.records_end) {
            position.held_by = partition.sequencer.borrow().transactions.holder(offset);
            let (leader, moment) = (partition.leader(), self.clock.moment());
            let bytes_rate = partition.bytes_per_second(moment.now_ms);
            position.unread_expires_ms = self.directory.settings(log).and_then(|settings| {
                self.upkeep(&partition, &settings, &moment, |log| {
                    log.time_left_ms(offset, bytes_rate)
                })
            });
            let arrival =
                leader.copy.borrow().arrival(offset, &partition.sequencer.borrow().epochs);
            let arrival_ms = match arrival {
                Arrival::Known(ms) => Some(ms),
                Arrival::InIndex(view) => leader
                    .lane
                    .read_files(move |store, stats| view.arrival(store, stats, offset))
                    .await
                    .flatten()
                    .ok(),
            };
            position.unread_age_ms = arrival_ms.map(|ms| moment.age_ms(ms));
        }
        Ok(position)
    }

    /// The bytes of a log's batches. A partition that is not in use stays unloaded.
    pub fn size(&self, log: LogId) -> Result<u64, ReadError> {
        let in_sync = self.directory.seats(log).ok_or(ReadError::UnknownPartition)?.in_sync;
        Ok(match self.partitions.borrow().get(&log) {
            Some(partition) => partition.leader().copy.borrow().size_bytes(),
            None => in_sync
                .iter()
                .find_map(|disk| self.lane(disk))
                .ok_or(AppendError::Offline)?
                .store
                .log_state(log)
                .size_bytes(),
        })
    }
}

async fn probe_on(lane: Rc<Lane>, job: Vec<(Search, Probe)>) -> Vec<(Search, Answer)> {
    let (searches, probes): (Vec<_>, Vec<_>) = job.into_iter().unzip();
    let run_all = move |store: &Store, stats: &Stats| {
        Vec::from_iter(probes.into_iter().map(|probe| probe.run(store, stats)))
    };
    let answers = lane.read_files(run_all).await;
    let answers = answers.unwrap_or_else(|error| vec![Err(error); searches.len()]);
    searches.into_iter().zip(answers).collect()
}
