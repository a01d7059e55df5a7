//! The control batch that ends a transaction in one partition.

use std::ops::ControlFlow;

use serde::{Deserialize, Serialize};

use super::{Builder, Checked, Codec, Header, for_each_record};

/// Each has the number that a marker's key gives it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Verdict {
    Abort = 0,
    Commit = 1,
}

pub fn marker(producer_id: i64, epoch: i16, verdict: Verdict, timestamp: i64) -> Checked {
    let mut builder = Builder::new(Codec::None);
    builder.producer(producer_id, epoch, -1);
    builder.transactional();
    builder.control();
    // Both start with a version. The value's other field is the coordinator's epoch.
    builder.push(timestamp, Some(&[0, 0, 0, verdict as u8]), Some(&[0; 6]), &[]);
    Checked::of_marker(builder.finish(), verdict)
}

/// `None` unless the batch is a marker.
pub fn verdict_of(batch: &[u8]) -> Option<Verdict> {
    Header::parse(batch).filter(|header| header.is_control())?;
    let mut verdict = None;
    let walked = for_each_record(batch, |record| {
        verdict = match record.key {
            Some([_, _, 0, 0]) => Some(Verdict::Abort),
            Some([_, _, 0, 1]) => Some(Verdict::Commit),
            _ => None,
        };
        ControlFlow::Break(())
    });
    walked.ok().and(verdict)
}
