//! Tells which batches of one fetch belong to aborted transactions.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashSet};

use crate::record::{self, Header};

#[derive(Clone, Default)]
pub struct Aborted {
    /// The first offset and the producer of each that the reader has not reached.
    ahead: BinaryHeap<Reverse<(i64, i64)>>,
    /// Producers whose abort marker is still to come.
    producers: HashSet<i64>,
}

impl Aborted {
    /// From first offsets and producer ids, in any order.
    pub fn new(transactions: impl IntoIterator<Item = (i64, i64)>) -> Aborted {
        let ahead = transactions.into_iter().map(Reverse).collect();
        Aborted { ahead, producers: HashSet::new() }
    }

    /// It must be shown every batch, markers too, in order.
    pub fn covers(&mut self, batch: &[u8]) -> bool {
        let Some(header) = Header::parse(batch) else { return false };
        while let Some(&Reverse((first_offset, producer))) = self.ahead.peek()
            && first_offset < header.next_offset()
        {
            self.ahead.pop();
            self.producers.insert(producer);
        }
        if record::verdict_of(batch) == Some(record::Verdict::Abort) {
            return self.producers.remove(&header.producer_id());
        }
        header.is_transactional() && self.producers.contains(&header.producer_id())
    }
}
