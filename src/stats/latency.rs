//! A histogram with fixed buckets, which another thread can read while its shard records.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Each doubling of the time is split into this many buckets.
const STEPS: usize = 4;
/// Up to about a minute. The last bucket also takes all longer times.
const BUCKETS: usize = 25 * STEPS;

/// Every time in `bucket` is shorter than this many microseconds.
fn bound_us(bucket: usize) -> u64 {
    match bucket / STEPS {
        0 => bucket as u64 + 1,
        doubling => ((STEPS + bucket % STEPS + 1) as u64) << (doubling - 1),
    }
}

fn bucket_of(us: u64) -> usize {
    let Some(shift) = (us / STEPS as u64).checked_ilog2() else { return us as usize };
    (shift as usize * STEPS + (us >> shift) as usize).min(BUCKETS - 1)
}

pub struct Latency {
    buckets: [AtomicU64; BUCKETS],
    sum_us: AtomicU64,
}

/// A reading of one or more [`Latency`], or the difference between two readings.
#[derive(Clone)]
pub struct Times {
    buckets: [u64; BUCKETS],
    pub sum_us: u64,
}

/// Percentiles are upper bounds, at most a quarter too high.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LatencySummary {
    pub count: u64,
    pub p50_us: u64,
    pub p99_us: u64,
}

impl Default for Latency {
    fn default() -> Latency {
        Latency { buckets: std::array::from_fn(|_| AtomicU64::new(0)), sum_us: AtomicU64::new(0) }
    }
}

impl Latency {
    pub fn record(&self, time: Duration) {
        let us = time.as_micros() as u64;
        self.buckets[bucket_of(us)].fetch_add(1, Relaxed);
        self.sum_us.fetch_add(us, Relaxed);
    }
}

impl Times {
    pub fn read<'a>(parts: impl IntoIterator<Item = &'a Latency>) -> Times {
        let mut times = Times { buckets: [0; BUCKETS], sum_us: 0 };
        for part in parts {
            times
                .buckets
                .iter_mut()
                .zip(&part.buckets)
                .for_each(|(sum, count)| *sum += count.load(Relaxed));
            times.sum_us += part.sum_us.load(Relaxed);
        }
        times
    }

    pub fn since(&self, earlier: &Times) -> Times {
        let buckets = std::array::from_fn(|bucket| self.buckets[bucket] - earlier.buckets[bucket]);
        Times { buckets, sum_us: self.sum_us - earlier.sum_us }
    }

    pub fn count(&self) -> u64 {
        self.buckets.iter().sum()
    }

    /// For each doubling, its bound in microseconds and the count since the last.
    pub fn doublings(&self) -> impl Iterator<Item = (u64, u64)> {
        let bounds = (STEPS - 1..).step_by(STEPS).map(bound_us);
        bounds.zip(self.buckets.chunks(STEPS).map(|steps| steps.iter().sum()))
    }

    pub fn summary(&self) -> LatencySummary {
        let count = self.count();
        let percentile = |rank: u64| {
            let mut seen = 0;
            let reached = self.buckets.iter().position(|more| {
                seen += more;
                seen > 0 && seen * 100 >= count * rank
            });
            reached.map_or(0, bound_us)
        };
        LatencySummary { count, p50_us: percentile(50), p99_us: percentile(99) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bound_is_above_its_times_by_a_quarter_at_most() {
        for us in (0..5000).chain((1..60).map(|second| second * 1_000_000)) {
            let bound = bound_us(bucket_of(us));
            assert!(us < bound && bound <= us + us / 4 + 1, "{us} has the bound {bound}");
        }
    }

    #[test]
    fn percentiles_merge_shards_and_forget_an_earlier_reading() {
        let shards = [Latency::default(), Latency::default()];
        (0..50).for_each(|_| shards[0].record(Duration::from_secs(1)));
        let earlier = Times::read(&shards);
        (0..98).for_each(|_| shards[0].record(Duration::from_micros(100)));
        (0..2).for_each(|_| shards[1].record(Duration::from_millis(5)));
        let expected = LatencySummary { count: 100, p50_us: 112, p99_us: 5120 };
        assert_eq!(Times::read(&shards).since(&earlier).summary(), expected);
    }
}
