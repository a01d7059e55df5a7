//! When a connection had better be served by the shard that it writes to.
//!
//! The trip to another shard is a quarter of the cost of a small request that travels alone. A
//! client that sends large requests, or many at once, stays: moving it would mostly put its share
//! of the reading and checking on a core that has the writing to do.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

/// A connection is steady after this many such requests in a row, all for one shard.
const STEADY_REQUESTS: u64 = 64;
const SMALL_BYTES_MAX: usize = 16 << 10;

/// How many of the connections that each shard serves have ever been steady. One that no longer is
/// stays where it has moved to, so it must go on counting there.
pub(super) type SteadyCounts = Arc<[AtomicUsize]>;

/// One connection's.
pub struct Affinity {
    counts: SteadyCounts,
    here: u16,
    /// The shard of its latest requests, and how many they are.
    streak: Option<(u16, u64)>,
    is_counted: bool,
}

impl Affinity {
    pub(super) fn new(counts: SteadyCounts, here: u16) -> Affinity {
        Affinity { counts, here, streak: None, is_counted: false }
    }

    /// `shard` is the one that has all of the request's partitions, if any has.
    pub fn note_request(&mut self, shard: Option<u16>, bytes: usize, is_alone: bool) {
        let shard = shard.filter(|_| is_alone && bytes <= SMALL_BYTES_MAX);
        let before = self.streak.filter(|&(latest, _)| Some(latest) == shard);
        self.streak = shard.map(|shard| (shard, before.map_or(0, |(_, length)| length) + 1));
        if !self.is_counted && self.steady_shard().is_some() {
            self.is_counted = true;
            self.count(self.here).fetch_add(1, Relaxed);
        }
    }

    /// One popular partition must not draw every connection to its core.
    pub fn better_shard(&self) -> Option<u16> {
        let there = self.steady_shard().filter(|&there| there != self.here)?;
        let [ours, theirs] = [self.here, there].map(|shard| self.count(shard).load(Relaxed));
        (theirs <= ours + ours / 8).then_some(there)
    }

    /// To the shard that [`Self::better_shard`] has given.
    pub fn move_to(&mut self, there: u16) {
        self.count(there).fetch_add(1, Relaxed);
        self.count(self.here).fetch_sub(1, Relaxed);
        self.here = there;
    }

    fn steady_shard(&self) -> Option<u16> {
        self.streak.filter(|&(_, length)| length >= STEADY_REQUESTS).map(|(shard, _)| shard)
    }

    fn count(&self, shard: u16) -> &AtomicUsize {
        &self.counts[usize::from(shard)]
    }
}

impl Drop for Affinity {
    fn drop(&mut self) {
        if self.is_counted {
            self.count(self.here).fetch_sub(1, Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn counts(shards: u16) -> SteadyCounts {
        (0..shards).map(|_| AtomicUsize::new(0)).collect()
    }

    fn read(counts: &SteadyCounts) -> Vec<usize> {
        counts.iter().map(|count| count.load(Relaxed)).collect()
    }

    /// Each connection writes to its target for a while, in a random order, and moves when told to.
    fn settle(counts: &SteadyCounts, targets: &[u16]) -> Vec<Affinity> {
        let dealt = (0..counts.len() as u16).cycle().take(targets.len());
        let mut all = Vec::from_iter(dealt.map(|here| Affinity::new(counts.clone(), here)));
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..targets.len() * 200 {
            let index = rng.usize(..targets.len());
            all[index].note_request(Some(targets[index]), 1000, true);
            if let Some(there) = all[index].better_shard() {
                all[index].move_to(there);
            }
        }
        all
    }

    #[test]
    fn writers_that_are_spread_evenly_all_reach_their_shards() {
        for (shards, writers) in [(2, 1), (2, 2), (2, 1000), (8, 8), (8, 800)] {
            let targets = Vec::from_iter((1..=writers).map(|writer| writer % shards));
            let counts = counts(shards);
            let places = Vec::from_iter(settle(&counts, &targets).iter().map(|one| one.here));
            assert_eq!(places, targets);
            assert_eq!(read(&counts), vec![0; shards.into()], "all have closed");
        }
    }

    #[test]
    fn one_popular_shard_gets_little_more_than_its_share() {
        let counts = counts(8);
        let _open = settle(&counts, &[3; 800]);
        let served = read(&counts);
        assert_eq!(served.iter().sum::<usize>(), 800);
        assert!((101..=114).contains(&served[3]), "{served:?}");
    }

    #[test]
    fn nor_does_it_draw_those_that_are_steady_only_now_and_then() {
        let counts = counts(2);
        let mut all = Vec::from_iter((0..100).map(|n| Affinity::new(counts.clone(), n % 2)));
        for turn in 0..500 {
            let affinity = &mut all[turn % 100];
            (0..STEADY_REQUESTS).for_each(|_| affinity.note_request(Some(1), 9, true));
            if let Some(there) = affinity.better_shard() {
                affinity.move_to(there);
            }
            affinity.note_request(Some(1), 9, false);
        }
        let drawn = all.iter().filter(|one| one.here == 1).count();
        assert!((51..=54).contains(&drawn), "{drawn}");
    }

    #[test]
    fn a_large_overlapping_or_scattered_request_ends_the_streak() {
        let others =
            [(Some(1), 17_000, true), (Some(1), 9, false), (None, 9, true), (Some(2), 9, true)];
        for (shard, bytes, is_alone) in others {
            let counts = counts(3);
            let mut affinity = Affinity::new(counts.clone(), 0);
            for _ in 0..STEADY_REQUESTS {
                assert_eq!(affinity.better_shard(), None);
                affinity.note_request(Some(1), 9, true);
            }
            assert_eq!((affinity.better_shard(), read(&counts)), (Some(1), vec![1, 0, 0]));
            affinity.note_request(shard, bytes, is_alone);
            assert_eq!((affinity.better_shard(), read(&counts)), (None, vec![1, 0, 0]));
        }
    }
}
