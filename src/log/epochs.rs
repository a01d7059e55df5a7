//! A log's leader epochs, and the offset at which each began.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// Pairs of epoch and first offset, both rising. Never empty.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(try_from = "Vec<(i32, i64)>")]
pub struct Epochs(Arc<[(i32, i64)]>);

impl TryFrom<Vec<(i32, i64)>> for Epochs {
    type Error = &'static str;

    fn try_from(stored: Vec<(i32, i64)>) -> Result<Epochs, Self::Error> {
        if stored.is_empty() { Err("a log has no leader epoch") } else { Ok(Epochs(stored.into())) }
    }
}

impl Epochs {
    /// Offsets before `start` belong to earlier epochs, which are not known one by one.
    pub fn new(epoch: i32, start: i64) -> Epochs {
        Epochs(Arc::new([(epoch, start)]))
    }

    pub fn current(&self) -> i32 {
        self.0[self.0.len() - 1].0
    }

    pub fn raise(&mut self, log_end: i64) {
        self.raise_to(0, log_end);
    }

    /// By one, or to `least` if that is more.
    pub fn raise_to(&mut self, least: i32, log_end: i64) {
        let used = self.0.iter().copied().filter(|&(_, start)| start < log_end);
        self.0 = used.chain([(self.current().saturating_add(1).max(least), log_end)]).collect();
    }

    pub fn at(&self, offset: i64) -> Option<i32> {
        let later = self.0.partition_point(|&(_, start)| start <= offset);
        Some(self.0[later.checked_sub(1)?].0)
    }

    /// The first offset to which the two give different epochs. Before it, two copies hold the same batches.
    pub fn agreed_until(&self, other: &Epochs) -> i64 {
        let starts = self.0.iter().chain(&*other.0).map(|&(_, start)| start);
        starts.filter(|&start| self.at(start) != other.at(start)).min().unwrap_or(i64::MAX)
    }

    /// Where the epoch after the one at `offset` begins.
    pub fn next_start(&self, offset: i64) -> Option<i64> {
        self.0.iter().map(|&(_, start)| start).find(|&start| start > offset)
    }

    /// Whether a batch at `offset` can carry `epoch`. The batch's own CRC does not cover it.
    pub fn allows(&self, offset: i64, epoch: i32) -> bool {
        self.at(offset).map_or((0..self.0[0].0).contains(&epoch), |known| known == epoch)
    }

    /// The latest epoch that is not after `epoch`, and the offset at which it ended.
    pub fn end_of(&self, epoch: i32, log_end: i64) -> Option<(i32, i64)> {
        if !(0..=self.current()).contains(&epoch) {
            return None;
        }
        let next = self.0.partition_point(|&(known, _)| known <= epoch);
        let found = next.checked_sub(1).map_or(epoch, |index| self.0[index].0);
        Some((found, self.0.get(next).map_or(log_end, |&(_, start)| start)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stored_list_without_an_epoch_is_refused() {
        assert_eq!(postcard::from_bytes::<Epochs>(&[1, 6, 0]).unwrap().current(), 3);
        assert!(postcard::from_bytes::<Epochs>(&[0]).is_err());
    }

    #[test]
    fn an_epoch_ends_where_the_next_begins() {
        let mut epochs = Epochs::new(0, 0);
        epochs.raise(10);
        epochs.raise(10);
        assert_eq!([9, 10].map(|offset| epochs.at(offset)), [Some(0), Some(2)]);
        let ends = [-1, 0, 1, 2, 3].map(|epoch| epochs.end_of(epoch, 25));
        assert_eq!(ends, [None, Some((0, 10)), Some((0, 10)), Some((2, 25)), None]);
    }
}
