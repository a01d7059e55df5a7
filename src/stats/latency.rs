//! A histogram with fixed buckets, which another thread can read while its shard records.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Bucket `n` counts times below 2^n microseconds. The last also takes all longer ones.
const BUCKETS: usize = 28;

#[derive(Default)]
pub struct Latency([AtomicU64; BUCKETS]);

/// Percentiles are upper bounds, within a factor of two.
#[derive(Serialize, Deserialize, Debug, PartialEq)]
pub struct LatencySummary {
    pub count: u64,
    pub p50_us: u64,
    pub p99_us: u64,
}

impl Latency {
    pub fn record(&self, time: Duration) {
        let bits = (u128::BITS - time.as_micros().leading_zeros()) as usize;
        self.0[bits.min(BUCKETS - 1)].fetch_add(1, Relaxed);
    }

    pub fn summary<'a>(parts: impl Iterator<Item = &'a Latency> + Clone) -> LatencySummary {
        let mut count = 0;
        let below: [u64; BUCKETS] = std::array::from_fn(|bucket| {
            count += parts.clone().map(|part| part.0[bucket].load(Relaxed)).sum::<u64>();
            count
        });
        let percentile = |rank: u64| match count {
            0 => 0,
            _ => 1 << below.partition_point(|&seen| seen * 100 < count * rank),
        };
        LatencySummary { count, p50_us: percentile(50), p99_us: percentile(99) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_merge_shards() {
        let shards = [Latency::default(), Latency::default()];
        (0..98).for_each(|_| shards[0].record(Duration::from_micros(100)));
        (0..2).for_each(|_| shards[1].record(Duration::from_millis(5)));
        let expected = LatencySummary { count: 100, p50_us: 128, p99_us: 8192 };
        assert_eq!(Latency::summary(shards.iter()), expected);
    }
}
