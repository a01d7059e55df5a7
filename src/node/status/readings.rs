//! The shards' counters and the kernel's, read each second without waking a shard, and the rates
//! between those readings.

use std::collections::VecDeque;
use std::time::Instant;

use kafka_protocol::messages::ApiKey;
use procfs::DiskStat;

use super::kernel::{self, Mount};
use super::{ApiStatus, DiskRates, DiskStatus, Sample, ShardStatus, Totals};
use crate::broker::Shared;
use crate::disk::Space;
use crate::log::Store;
use crate::node::shards::Thread;
use crate::stats::{Counter, Stats, Times, wall_clock_ms};
use crate::wire::api::SERVED;

const SAMPLES_KEPT: usize = 600;
/// The seconds over which API rates and latencies are taken.
const WINDOW: usize = 10;
/// The seconds over which the use of space is taken, at least and at most.
const SPACE_WINDOW: std::ops::Range<usize> = 10..300;

struct Reading {
    at: Instant,
    shards: Vec<ShardReading>,
    /// In the order of `SERVED`, each with its errors.
    apis: Vec<(Times, u64)>,
    sync: Times,
    disks: Vec<Option<DiskStat>>,
}

struct ShardReading {
    counters: Vec<u64>,
    requests: u64,
    cpu_ns: u64,
}

pub struct Readings {
    threads: Vec<Thread>,
    mounts: Vec<Mount>,
    /// Never empty.
    recent: VecDeque<Reading>,
    /// For each disk, its room at each reading.
    room: Vec<VecDeque<u64>>,
    pub history: VecDeque<Sample>,
}

impl Readings {
    pub fn new(shared: &Shared, threads: Vec<Thread>) -> Readings {
        let mounts: Vec<_> =
            shared.stores().iter().map(|store| Mount::of(store.fs.root())).collect();
        let room = vec![VecDeque::new(); mounts.len()];
        let mut readings =
            Readings { threads, mounts, recent: VecDeque::new(), room, history: VecDeque::new() };
        readings.recent.push_back(readings.read(shared));
        readings
    }

    fn read(&self, shared: &Shared) -> Reading {
        let all = || shared.stats.iter();
        let shard = |(stats, thread): (&std::sync::Arc<Stats>, &Thread)| ShardReading {
            counters: Counter::ALL.iter().map(|&counter| stats.get(counter)).collect(),
            requests: SERVED
                .iter()
                .map(|api| Times::read([stats.requests(api.key as i16)]).count())
                .sum(),
            cpu_ns: kernel::thread_cpu_ns(thread.id),
        };
        let api = |key: i16| {
            (
                Times::read(all().map(|stats| stats.requests(key))),
                all().map(|stats| stats.errors(key)).sum(),
            )
        };
        Reading {
            at: Instant::now(),
            shards: all().zip(&self.threads).map(shard).collect(),
            apis: SERVED.iter().map(|served| api(served.key as i16)).collect(),
            sync: Times::read(all().map(|stats| &stats.sync_latency)),
            disks: self.mounts.iter().map(Mount::statistics).collect(),
        }
    }

    pub fn take_sample(&mut self, shared: &Shared, totals: &Totals, maps: u64) {
        push_bounded(&mut self.recent, WINDOW + 1, None);
        self.recent.push_back(self.read(shared));
        for (room, store) in self.room.iter_mut().zip(&shared.stores()) {
            push_bounded(room, SPACE_WINDOW.end, Some(space(shared, store).1));
        }
        let span = self.span(1);
        let produce = SERVED.iter().position(|api| api.key == ApiKey::Produce).unwrap_or_default();
        let disk = |(before, now): (&Option<DiskStat>, &Option<DiskStat>)| DiskRates {
            own_writes: span.total(Counter::JournalRounds) + span.total(Counter::SegmentWrites),
            own_bytes: span.total(Counter::JournalBytes) + span.total(Counter::SegmentBytes),
            kernel: before
                .as_ref()
                .zip(now.as_ref())
                .map(|(before, now)| kernel::disk_rates(before, now, span.seconds)),
        };
        let shards = || 0..self.threads.len();
        let sample = Sample {
            // Readers ask for what came after the last that they saw, so this never steps back.
            time_ms: wall_clock_ms().max(self.history.back().map_or(0, |last| last.time_ms + 1)),
            bytes_in: span.total(Counter::BytesIn),
            records_in: span.total(Counter::RecordsIn),
            bytes_out: span.total(Counter::BytesOut),
            records_out: span.total(Counter::RecordsOut),
            requests: shards().map(|shard| span.rate(shard, |reading| reading.requests)).sum(),
            errors: (0..SERVED.len()).map(|api| span.errors(api)).sum(),
            produce: span.times(produce).summary(),
            sync: span.now.sync.since(&span.before.sync).summary(),
            rebalances: (span.total(Counter::Rebalances) * span.seconds).round() as u64,
            lag_records: totals.lag_records,
            lag_seconds: totals.lag_seconds,
            maps,
            cpu_percent: shards().map(|shard| span.cpu_percent(shard)).collect(),
            disks: span.before.disks.iter().zip(&span.now.disks).map(disk).collect(),
        };
        push_bounded(&mut self.history, SAMPLES_KEPT, Some(sample));
    }

    /// The last `readings` intervals, or as many as there have been.
    fn span(&self, readings: usize) -> Span<'_> {
        let last = self.recent.len() - 1;
        let (before, now) = (&self.recent[last.saturating_sub(readings)], &self.recent[last]);
        Span { before, now, seconds: (now.at - before.at).as_secs_f64().max(0.001) }
    }

    pub fn cores(&self) -> Vec<usize> {
        self.threads.iter().map(|thread| thread.core).collect()
    }

    pub fn shards(&self, shared: &Shared, partitions: &[usize]) -> Vec<ShardStatus> {
        let span = self.span(1);
        let shard = |(index, stats): (usize, &std::sync::Arc<Stats>)| ShardStatus {
            core: self.threads[index].core,
            partitions: partitions.get(index).copied().unwrap_or(0),
            connections: stats
                .get(Counter::ConnectionsOpened)
                .saturating_sub(stats.get(Counter::ConnectionsClosed)),
            cpu_percent: span.cpu_percent(index),
            requests_rate: span.rate(index, |reading| reading.requests),
            bytes_in_rate: span.rate(index, |reading| reading.counters[Counter::BytesIn as usize]),
            bytes_out_rate: span
                .rate(index, |reading| reading.counters[Counter::BytesOut as usize]),
        };
        shared.stats.iter().enumerate().map(shard).collect()
    }

    pub fn apis(&self, shared: &Shared) -> Vec<ApiStatus> {
        let (span, all) = (self.span(WINDOW), || shared.stats.iter());
        let api = |(index, api): (usize, &crate::wire::api::Api)| {
            let latency = span.times(index).summary();
            ApiStatus {
                name: api.name.into(),
                requests: Times::read(all().map(|stats| stats.requests(api.key as i16))).count(),
                errors: all().map(|stats| stats.errors(api.key as i16)).sum(),
                requests_rate: latency.count as f64 / span.seconds,
                errors_rate: span.errors(index),
                latency,
            }
        };
        SERVED.iter().enumerate().map(api).collect()
    }

    pub fn disks(&self, shared: &Shared, full: crate::log::DiskSet) -> Vec<DiskStatus> {
        let span = self.span(WINDOW);
        let disk = |(index, store): (usize, &std::sync::Arc<Store>)| {
            let ((space, room_bytes), (open_segments, mapped_indexes)) =
                (space(shared, store), store.files.counts());
            DiskStatus {
                path: store.fs.root().display().to_string(),
                device: span.now.disks[index].as_ref().map(|device| device.name.clone()),
                file_system: self.mounts[index].file_system.clone(),
                failed: store.has_failed(),
                full: full.contains(store.disk),
                total_bytes: space.total,
                free_bytes: space.free,
                room_bytes,
                full_in_s: seconds_until_full(&self.room[index]),
                open_segments,
                mapped_indexes,
                sync: span.now.sync.since(&span.before.sync).summary(),
            }
        };
        shared.stores().iter().take(self.mounts.len()).enumerate().map(disk).collect()
    }
}

/// With the room for producers. An idle broker's budget is not measured, so it is worked out anew.
fn space(shared: &Shared, store: &Store) -> (Space, u64) {
    let (total, free) = kernel::space(store.fs.root());
    let room = store.budget.room_in(&shared.config.load().storage, Space { total, free });
    (Space { total, free }, room.max(0) as u64)
}

/// Makes room for one more, and adds `item` if there is one.
pub fn push_bounded<T>(queue: &mut VecDeque<T>, most: usize, item: Option<T>) {
    queue.drain(..queue.len().saturating_sub(most - 1));
    queue.extend(item);
}

/// Space must have shrunk in both halves of the window: one large file is no trend.
fn seconds_until_full(room: &VecDeque<u64>) -> Option<u64> {
    let last = room.len().checked_sub(1).filter(|&last| last >= SPACE_WINDOW.start)?;
    let (first, middle, now) = (room[0], room[last / 2], room[last]);
    let used = first.saturating_sub(middle).min(middle.saturating_sub(now));
    (used > 0).then(|| (now as f64 / used as f64 * last as f64 / 2.0) as u64)
}

struct Span<'a> {
    before: &'a Reading,
    now: &'a Reading,
    seconds: f64,
}

impl Span<'_> {
    fn rate(&self, shard: usize, value: impl Fn(&ShardReading) -> u64) -> f64 {
        value(&self.now.shards[shard]).saturating_sub(value(&self.before.shards[shard])) as f64
            / self.seconds
    }

    fn total(&self, counter: Counter) -> f64 {
        (0..self.now.shards.len())
            .map(|shard| self.rate(shard, |reading| reading.counters[counter as usize]))
            .sum()
    }

    fn cpu_percent(&self, shard: usize) -> f64 {
        (self.rate(shard, |reading| reading.cpu_ns) / 1e7).min(100.0)
    }

    fn times(&self, api: usize) -> Times {
        self.now.apis[api].0.since(&self.before.apis[api].0)
    }

    fn errors(&self, api: usize) -> f64 {
        (self.now.apis[api].1 - self.before.apis[api].1) as f64 / self.seconds
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_steady_use_of_space_has_an_end_and_a_single_step_has_none() {
        let steady = (0..=20).map(|second| 10_000 - 50 * second).collect();
        let step = (0..=20).map(|second| if second < 3 { 10_000 } else { 5000 }).collect();
        assert_eq!([steady, step].map(|free| seconds_until_full(&free)), [Some(180), None]);
    }
}
