//! Reads format 1, which differs only in its checkpoint.

use std::collections::BTreeMap;

use bytes::Bytes;
use uuid::Uuid;

use super::checkpoint::Checkpoint;
use super::index::IndexEnd;
use super::journal::Floor;
use super::producers::Producers;
use super::{Epochs, LogId, LogState, Point, Segment, Sequencer};

type Checkpoint1 = (u64, Uuid, Uuid, u64, bool, i32, BTreeMap<u16, Floor>, BTreeMap<LogId, Bytes>);
type Segment1 = (i64, Point, i64, i64, i64, IndexEnd);
type LogState1 = (i64, i64, Epochs, Producers, Vec<Segment1>);

pub fn checkpoint(body: &[u8]) -> Option<Checkpoint> {
    let (sequence, node_id, disk_id, generation, clean, first_epoch, floors, logs): Checkpoint1 =
        postcard::from_bytes(body).ok()?;
    let logs = logs.into_iter().map(|(log, state)| Some((log, log_state(&state)?)));
    Some(Checkpoint {
        sequence,
        node_id,
        disk_id,
        generation,
        clean,
        first_epoch,
        floors,
        logs: logs.collect::<Option<_>>()?,
        timeline: None,
    })
}

pub(super) fn log_state(encoded: &[u8]) -> Option<Bytes> {
    let (start_offset, next_offset, epochs, producers, segments): LogState1 =
        postcard::from_bytes(encoded).ok()?;
    let segment = |(base_offset, end, max_timestamp, first_arrival, last_arrival, index)| Segment {
        base_offset,
        revision: 0,
        end,
        max_timestamp,
        first_arrival,
        last_arrival,
        index,
    };
    let transactions = Default::default();
    let sequencer = Sequencer { start_offset, next_offset, epochs, producers, transactions };
    let segments = segments.into_iter().map(segment).collect();
    Some(LogState { sequencer, segments, ..LogState::new(0) }.encoded())
}
