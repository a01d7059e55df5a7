//! Gives batches their offsets. This is a log's accepted state, which all its copies share; it runs
//! ahead of what is durable.

use serde::{Deserialize, Serialize};

use super::producers::Producers;
use super::{AppendError, Epochs, Transactions};
use crate::record::{Checked, Header, Verdict};

#[derive(Clone, Serialize, Deserialize)]
pub struct Sequencer {
    pub start_offset: i64,
    pub next_offset: i64,
    pub epochs: Epochs,
    pub producers: Producers,
    pub transactions: Transactions,
}

#[derive(Clone, Copy, Debug)]
pub struct Admission {
    pub base_offset: i64,
    /// The batch may be acknowledged once the log is durable up to here.
    pub next_offset: i64,
    pub max_timestamp: i64,
    /// The log already holds the batch, and the other fields describe the original.
    pub duplicate: bool,
}

impl Sequencer {
    pub fn new(leader_epoch: i32) -> Sequencer {
        Sequencer {
            start_offset: 0,
            next_offset: 0,
            epochs: Epochs::new(leader_epoch, 0),
            producers: Producers::default(),
            transactions: Transactions::default(),
        }
    }

    /// Stamps the batch with its place in the log, unless it is a duplicate. `room` is the disk's
    /// answer, which a duplicate does not need.
    pub fn admit(
        &mut self,
        batch: &mut Checked,
        room: Result<(), AppendError>,
        now_ms: i64,
    ) -> Result<Admission, AppendError> {
        let (header, marker) = (batch.header(), batch.verdict());
        if marker.is_none() && header.producer_id() >= 0 {
            let checked = self.producers.check(header, self.start_offset, &self.transactions);
            // The refusal has left the gap, so it is the cause to give.
            if matches!(checked, Err(AppendError::OutOfOrder { .. })) {
                room.clone()?;
            }
            if let Some(original) = checked? {
                return Ok(Admission {
                    base_offset: original.base_offset,
                    next_offset: original.next_offset(),
                    max_timestamp: original.max_timestamp,
                    duplicate: true,
                });
            }
            if room.is_err() {
                self.producers.expect_again(header, now_ms, &self.transactions);
            }
        }
        if marker.is_none() {
            self.transactions.check(header)?;
        }
        room?;
        batch.stamp(self.next_offset, self.epochs.current());
        let header = batch.header();
        self.apply(header, marker, now_ms);
        Ok(Admission {
            base_offset: header.base_offset(),
            next_offset: header.next_offset(),
            max_timestamp: header.max_timestamp(),
            duplicate: false,
        })
    }

    /// For a log that has lost the offsets from `end` on. Its producers are forgotten.
    pub(super) fn cut_at(&mut self, end: i64) {
        (self.next_offset, self.producers) = (end, Producers::default());
        self.transactions.cut_at(end);
    }

    /// Takes in a stamped batch, live and at start-up alike.
    pub(super) fn apply(&mut self, batch: Header, marker: Option<Verdict>, arrival_ms: i64) {
        self.transactions.record(batch, marker);
        self.producers.record(batch, arrival_ms, &self.transactions);
        self.next_offset = batch.next_offset();
    }
}
