//! The shards' counters, read each second without waking a shard, and the rates
//! between those readings.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use kafka_protocol::messages::ApiKey;

use super::disks::Gauges;
use super::{ApiStatus, Sample, ShardStatus, Totals, doors, kernel};
use crate::broker::Shared;
use crate::config::Protocol;
use crate::node::directories::Directories;
use crate::node::shards::Thread;
use crate::stats::{Counter, DoorCounter, Stats, Times, wall_clock_ms};
use crate::wire::api::SERVED;

const SAMPLES_KEPT: usize = 600;
/// The seconds over which API rates and latencies are taken.
pub const WINDOW: usize = 10;

struct Reading {
    at: Instant,
    shards: Vec<ShardReading>,
    /// In the order of `SERVED`, each with its errors.
    apis: Vec<(Times, u64)>,
    sync: Times,
    /// Records and bytes, by protocol.
    doors: Vec<[u64; 2]>,
}

struct ShardReading {
    counters: Vec<u64>,
    requests: u64,
    cpu_ns: u64,
}

pub struct Readings {
    threads: Vec<Thread>,
    pub gauges: Gauges,
    /// Never empty.
    recent: VecDeque<Reading>,
    pub history: VecDeque<Sample>,
}

impl Readings {
    pub fn new(shared: &Shared, directories: Arc<Directories>, threads: Vec<Thread>) -> Readings {
        let gauges = Gauges::new(shared, directories);
        let mut readings =
            Readings { threads, gauges, recent: VecDeque::new(), history: VecDeque::new() };
        readings.recent.push_back(readings.read(shared));
        readings
    }

    fn read(&self, shared: &Shared) -> Reading {
        let all = || shared.stats.iter();
        let shard = |(stats, thread): (&Arc<Stats>, &Thread)| ShardReading {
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
        let door = |&(_, protocol): &(&str, Protocol)| {
            [DoorCounter::Records, DoorCounter::Bytes].map(|it| doors::total(shared, protocol, it))
        };
        Reading {
            doors: Protocol::ALL.iter().map(door).collect(),
            at: Instant::now(),
            shards: all().zip(&self.threads).map(shard).collect(),
            apis: SERVED.iter().map(|served| api(served.key as i16)).collect(),
            sync: Times::read(all().map(|stats| &stats.sync_latency)),
        }
    }

    pub fn take_sample(&mut self, shared: &Shared, totals: &Totals, maps: u64) {
        let reading = self.read(shared);
        push_bounded(&mut self.recent, WINDOW + 1, reading);
        let disks = self.gauges.take_sample(shared);
        let span = self.span(1);
        let produce = SERVED.iter().position(|api| api.key == ApiKey::Produce).unwrap_or_default();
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
            disks,
        };
        push_bounded(&mut self.history, SAMPLES_KEPT, sample);
    }

    /// The last `readings` intervals, or as many as there have been.
    fn span(&self, readings: usize) -> Span<'_> {
        let last = self.recent.len() - 1;
        let (before, now) = (&self.recent[last.saturating_sub(readings)], &self.recent[last]);
        Span { before, now, seconds: (now.at - before.at).as_secs_f64().max(0.001) }
    }

    /// Of records and of bytes.
    pub fn door_rates(&self, protocol: Protocol) -> [f64; 2] {
        let Span { before, now, seconds } = self.span(1);
        let (before, now) = (before.doors[protocol as usize], now.doors[protocol as usize]);
        [0, 1].map(|index| (now[index] - before[index]) as f64 / seconds)
    }

    pub fn cores(&self) -> Vec<usize> {
        self.threads.iter().map(|thread| thread.core).collect()
    }

    pub fn shards(&self, shared: &Shared, partitions: &[usize]) -> Vec<ShardStatus> {
        let span = self.span(1);
        let shard = |(index, stats): (usize, &Arc<Stats>)| ShardStatus {
            core: self.threads[index].core,
            partitions: partitions.get(index).copied().unwrap_or(0),
            connections: {
                let sum = |counters: [Counter; 2]| counters.map(|one| stats.get(one)).iter().sum();
                let came = sum([Counter::ConnectionsOpened, Counter::ConnectionsMovedIn]);
                let went = sum([Counter::ConnectionsClosed, Counter::ConnectionsMovedOut]);
                u64::saturating_sub(came, went)
            },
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
}

/// The oldest make room.
pub fn push_bounded<T>(queue: &mut VecDeque<T>, most: usize, item: T) {
    queue.drain(..queue.len().saturating_sub(most - 1));
    queue.push_back(item);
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
