//! Reads and packs the records of one round, the most urgent first.

use std::cmp::Ordering;
use std::collections::{BTreeMap, VecDeque};

use bytes::BytesMut;
use tokio::time::Instant;

use super::forwarder::Forwarder;
use super::lane::{Gap, Sent};
use super::pack::{self, Parcel, Place, Terms, Unreadable};
use super::times::Times;
use crate::broker::{ReadError, hold_at, is_status_ring};
use crate::catalog::Mark;
use crate::client::Aborted;
use crate::log::{LogId, Piece, Records};
use crate::shard::{Damage, Onward, Stretch};
use crate::stats::{EventKind, wall_clock_ms};

/// How much of a partition is read at a time, if the round has room for that.
const READ_BYTES_MIN: usize = 256 << 10;
const READ_BYTES_MAX: usize = 2 << 20;

/// What one partition sends in a round.
#[derive(Default)]
pub struct Load {
    pub parcels: Vec<(Sent, BytesMut)>,
    /// Its position once they have all gone.
    pub mark: Option<Mark>,
    pub stored_bytes: usize,
    pub has_more: bool,
    /// Records that it passes, and why. That completes "will never go, as".
    pub loss: Option<(Gap, &'static str)>,
}

#[derive(Default)]
pub struct Round {
    pub loads: BTreeMap<LogId, Load>,
    /// Read or made, whichever is more.
    pub bytes: usize,
}

/// It blocks, though the broker has just had these bytes in the page cache.
pub fn load_bytes(records: &Records) -> Result<BytesMut, ReadError> {
    let mut bytes = BytesMut::with_capacity(records.bytes as usize);
    for piece in &records.pieces {
        match piece {
            Piece::Memory(part) => bytes.extend_from_slice(part),
            Piece::File(range) => {
                let (positions, start) = (range.positions(), bytes.len());
                bytes.resize(start + (positions.end - positions.start) as usize, 0);
                match range.file().read_at(&mut bytes[start..], positions.start) {
                    Ok(length) if start + length == bytes.len() => {}
                    Ok(_) => return Err(ReadError::Damaged),
                    Err(error) => return Err(ReadError::Storage(error.to_string())),
                }
            }
        }
    }
    Ok(bytes)
}

impl Forwarder<'_> {
    /// A rank gets only what those before it leave of `budget`.
    pub(super) async fn gather(&mut self, chosen: &[(usize, LogId)], budget: usize) -> Round {
        let mut round = Round::default();
        for rank in chosen.chunk_by(|a, b| a.0 == b.0) {
            let mut waiting = VecDeque::from_iter(rank.iter().map(|&(_, log)| log));
            waiting.retain(|&log| self.admit(log, &mut round));
            while !waiting.is_empty() && round.bytes < budget {
                let left = budget - round.bytes;
                let share = (left / waiting.len()).clamp(READ_BYTES_MIN, READ_BYTES_MAX).min(left);
                let logs = Vec::from_iter(waiting.drain(..waiting.len().min(left / share)));
                let ask = |&log: &LogId| {
                    let lane = self.lanes.lane(log);
                    let from =
                        hold_at(round.loads.get(&log).and_then(|load| load.mark).or(lane.mark));
                    // The read may arm its watch, and the round may then fail.
                    lane.is_behind = true;
                    (log, Onward { from, max_bytes: share as u64, watch: lane.watch.clone() })
                };
                let asked = logs.iter().map(ask).collect();
                for (log, read) in logs.into_iter().zip(self.shared.read_onward(asked).await) {
                    if round.bytes >= budget {
                        break;
                    }
                    let room = budget - round.bytes;
                    let start = read.as_ref().ok().map(|read| (read.epoch, read.offset));
                    match read
                        .map_err(Into::into)
                        .and_then(|read| self.pack(log, read, room, &mut round))
                    {
                        Ok(true) => waiting.push_back(log),
                        Ok(false) => {}
                        Err(error) => self.note_unreadable(log, start, &error, &mut round).await,
                    }
                }
            }
        }
        round
    }

    /// Whether the partition is to be read.
    fn admit(&mut self, log: LogId, round: &mut Round) -> bool {
        let route = self.lanes.route(log.topic);
        let lane = &mut route.lanes[log.partition as usize];
        if let Some(Err(error)) = route.upstream.as_ref().map(|topic| topic.leader(lane.target)) {
            lane.hold(error.to_string(), false, Instant::now());
            return false;
        }
        let Some(gap) = lane.skip else { return true };
        self.pass(log, gap, "a skip was asked for", round);
        false
    }

    /// It is all that the partition does in this round, so that a retry is known as one.
    fn pass(&mut self, log: LogId, gap: Gap, why: &'static str, round: &mut Round) {
        let (Gap { epoch, end: Place { offset, check }, .. }, target) =
            (gap, self.lanes.lane(log).target);
        let mark =
            Mark { epoch, offset, check, target, is_upstream: self.uplink.link.exactly_once };
        let load =
            Load { mark: Some(mark), has_more: true, loss: Some((gap, why)), ..Load::default() };
        round.loads.insert(log, load);
    }

    /// `start` is the epoch and the offset of the read, if it came that far.
    async fn note_unreadable(
        &mut self,
        log: LogId,
        start: Option<(i32, i64)>,
        error: &anyhow::Error,
        round: &mut Round,
    ) {
        // What it has goes first, and the next round meets the error again.
        if round.loads.get(&log).is_some_and(|load| load.mark.is_some()) {
            return;
        }
        round.loads.remove(&log);
        let culprit = match (error.downcast_ref(), start) {
            (Some(&Unreadable::Repaired(end)), Some((epoch, first))) => {
                let gap = Gap { epoch, first, end };
                return self.pass(log, gap, "a repair has replaced the damage", round);
            }
            (Some(&Unreadable::Invalid(.., end)), Some((epoch, first))) => {
                Some(Gap { epoch, first, end })
            }
            _ => {
                let damage = self.shared.damage(log, hold_at(self.lanes.lane(log).mark)).await;
                damage.map(|Damage { offsets, epoch }| Gap {
                    epoch,
                    first: offsets.start,
                    end: Place { offset: offsets.end, check: 0 },
                })
            }
        };
        let what = culprit.map_or("it".into(), |gap| gap.to_string());
        let cause = format!("{what} cannot be read here: {error}");
        let trouble = self.lanes.lane(log).hold(cause, culprit.is_some(), Instant::now());
        (trouble.culprit, trouble.is_local) = (culprit, true);
    }

    /// Adds a read to the partition's load. Returns whether to read on.
    fn pack(
        &mut self,
        log: LogId,
        Stretch { offset, epoch, compacted_until, fetched }: Stretch,
        budget: usize,
        round: &mut Round,
    ) -> anyhow::Result<bool> {
        let load = round.loads.entry(log).or_default();
        let route = &self.lanes.routes[&log.topic];
        let lane = &route.lanes[log.partition as usize];
        let (stop_offset, records_max) = lane.limits(offset);
        let terms = Terms {
            codec: self.uplink.compression,
            batch_bytes_max: route.batch_bytes_max.min(self.window.batch_bytes_max()),
            records_max,
            stop_offset,
            compacted_until,
            times: Times::new(route.tolerance, Instant::now(), wall_clock_ms()),
            budget,
        };
        let aborted = Aborted::new(fetched.aborted.iter().map(|&(id, first)| (first, id)));
        let packed = pack::pack(load_bytes(&fetched.records)?, offset, aborted, &terms)?;
        let reached = packed.end.map_or(offset, |end| end.offset);
        load.has_more = reached < fetched.bounds.stable_offset;
        let Some(Place { check, .. }) = packed.end else { return Ok(false) };
        // Old status reports make way for new ones.
        let is_ring = || {
            let (config, catalog) = (self.shared.config.load(), self.shared.catalog.load());
            catalog.by_id(log.topic).is_some_and(|topic| is_status_ring(&config, topic))
        };
        if let Some(expected) = load.mark.or(lane.mark)
            && !(offset > expected.offset && is_ring())
        {
            self.tell_of_jump(
                &format!("{}-{}", route.name, log.partition),
                expected.offset,
                offset,
            );
        }
        let (target, is_upstream) = (lane.target, self.uplink.link.exactly_once);
        load.mark = Some(Mark { epoch, offset: reached, check, target, is_upstream });
        load.stored_bytes += packed.stored_bytes;
        for Parcel { batch, records, restamped, end } in packed.parcels {
            let after = load.parcels.last().map(|(before, _)| before.end.offset);
            load.parcels
                .push((Sent { after, end, epoch, records, restamped, bytes: batch.len() }, batch));
        }
        round.bytes += packed.bytes.max(packed.stored_bytes);
        self.lanes.lane(log).turn = self.rounds;
        Ok(load.has_more && stop_offset == i64::MAX)
    }

    fn tell_of_jump(&self, name: &str, expected: i64, offset: i64) {
        let why = match offset.cmp(&expected) {
            Ordering::Equal => return,
            Ordering::Less => "its log has lost its end",
            Ordering::Greater => "the records between are no longer here",
        };
        let message = format!("{name} goes on at offset {offset} and not at {expected}, as {why}");
        self.tell(EventKind::UplinkTrouble, message);
    }
}
