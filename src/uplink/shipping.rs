//! Sends one round, in a transaction with its positions or else batch by batch.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use anyhow::anyhow;
use kafka_protocol::ResponseError;
use tokio::time::Instant;

use super::forwarder::Forwarder;
use super::gather::{Load, Round};
use super::lane::Sent;
use super::position;
use super::upstream::{Receipt, Sender, Upstream};
use crate::catalog::Mark;
use crate::client::{ClientError, Committed, Refusals, Topic};
use crate::log::LogId;
use crate::record::{self, Verdict};

/// Why a session has ended.
pub enum Failure {
    /// The partitions that are to blame are held, and the others can go on at once.
    Partitions,
    Link(anyhow::Error),
    /// Another producer has the id, or the transaction has timed out.
    Fenced(String),
}

impl From<ClientError> for Failure {
    fn from(error: ClientError) -> Failure {
        if is_fence(&error) {
            Failure::Fenced(error.to_string())
        } else {
            Failure::Link(error.into())
        }
    }
}

fn is_fence(error: &ClientError) -> bool {
    matches!(
        error.code(),
        Some(ResponseError::ProducerFenced | ResponseError::InvalidProducerEpoch)
    )
}

/// Whether it follows from another batch's failure or from the transaction's, and blames no partition.
fn is_aftermath(error: &ClientError) -> bool {
    use ResponseError::*;
    is_fence(error)
        || matches!(
            error.code(),
            Some(
                OutOfOrderSequenceNumber
                    | UnknownProducerId
                    | InvalidTxnState
                    | InvalidProducerIdMapping
                    | TransactionAbortable
            )
        )
}

/// The first batch of each partition that upstream did not take.
type Faults = BTreeMap<LogId, (Sent, Rc<ClientError>)>;

impl Forwarder<'_> {
    pub(super) async fn ship(
        &mut self,
        upstream: &mut Upstream,
        round: &mut Round,
    ) -> Result<(), Failure> {
        match self.uplink.link.exactly_once {
            true => self.ship_together(upstream, round).await,
            false => self.ship_in_turn(upstream, round).await,
        }
    }

    async fn ship_together(
        &mut self,
        upstream: &mut Upstream,
        round: &mut Round,
    ) -> Result<(), Failure> {
        // Whatever can be refused comes first, before the link has paid for any record.
        let refusals = self.begin(upstream, round).await?;
        if !refusals.is_empty() {
            self.blame(round, refusals);
            return Err(Failure::Partitions);
        }
        let faults = self.send(upstream, round, 0..usize::MAX, &Faults::new()).await;
        if !faults.is_empty() {
            // The others have done nothing wrong, though they must go again.
            for &log in round.loads.keys().filter(|log| !faults.contains_key(log)) {
                self.lanes.lane(log).trouble = None;
            }
            return Err(self.judge(faults));
        }
        if let Sender::ExactlyOnce(producer) = &mut upstream.sender {
            producer.end(Verdict::Commit).await?;
        }
        for (&log, load) in &round.loads {
            self.note_arrival(log, load, load.parcels.len());
        }
        Ok(())
    }

    /// Nothing can be taken back, so a partition's next batch waits until the last has arrived.
    async fn ship_in_turn(
        &mut self,
        upstream: &mut Upstream,
        round: &mut Round,
    ) -> Result<(), Failure> {
        let mut faults = Faults::new();
        for depth in 0..round.loads.values().map(|load| load.parcels.len()).max().unwrap_or(0) {
            let fresh = self.send(upstream, round, depth..depth + 1, &faults).await;
            faults.extend(fresh);
        }
        for (&log, load) in &round.loads {
            let failed = faults.get_mut(&log).map(|(sent, _)| sent);
            let end = failed.as_ref().map_or(i64::MAX, |sent| sent.end.offset);
            self.note_arrival(
                log,
                load,
                load.parcels.partition_point(|(one, _)| one.end.offset < end),
            );
            // It is now the next to go.
            failed.into_iter().for_each(|sent| sent.after = None);
        }
        if faults.is_empty() { Ok(()) } else { Err(self.judge(faults)) }
    }

    fn slot(&self, log: LogId) -> (&Topic, i32) {
        let route = &self.lanes.routes[&log.topic];
        let topic = route.upstream.as_ref().expect("only a topic with a route is chosen");
        (topic, route.lanes[log.partition as usize].target)
    }

    /// Adds the round's partitions and positions to a new transaction.
    async fn begin(&self, upstream: &mut Upstream, round: &Round) -> Result<Refusals, ClientError> {
        let Upstream { sender: Sender::ExactlyOnce(producer), id, .. } = upstream else {
            return Ok(Refusals::new());
        };
        let written = round.loads.iter().filter(|(_, load)| !load.parcels.is_empty());
        let refusals = producer.add(written.map(|(&log, _)| self.slot(log))).await?;
        if !refusals.is_empty() {
            return Ok(refusals);
        }
        let moved =
            BTreeSet::from_iter(round.loads.keys().map(|&log| (log.topic, self.slot(log).1)));
        let committed = moved.into_iter().map(|(topic, target)| {
            let marks =
                self.lanes.routes[&topic].sharers(target).filter_map(|(partition, lane)| {
                    let load = round.loads.get(&LogId { topic, partition });
                    Some((partition, load.and_then(|load| load.mark).or(lane.mark)?))
                });
            let marks = Vec::from_iter(marks);
            let (partition, Mark { offset, .. }) = marks[0];
            let (upstream, _) = self.slot(LogId { topic, partition });
            (upstream, target, Committed { offset, metadata: position::encode(topic, marks) })
        });
        producer.commit_offsets(id, committed).await
    }

    /// Sends those batches of each partition without a fault whose places are in `depths`.
    async fn send(
        &mut self,
        upstream: &mut Upstream,
        round: &mut Round,
        depths: std::ops::Range<usize>,
        earlier: &Faults,
    ) -> Faults {
        let (mut consignments, mut origins) = (Vec::new(), Vec::new());
        for (&log, load) in round.loads.iter_mut().filter(|(log, _)| !earlier.contains_key(log)) {
            let (topic, target) = self.slot(log);
            for (sent, batch) in load.parcels.iter_mut().take(depths.end).skip(depths.start) {
                match &mut upstream.sender {
                    Sender::ExactlyOnce(producer) => producer.label(topic, target, batch),
                    Sender::AtLeastOnce(_) => record::relabel(batch, None),
                }
                consignments.push((topic, target, std::mem::take(batch).freeze()));
                origins.push((log, *sent));
            }
        }
        let receipts: Vec<Receipt> = upstream.produce(&consignments).await;
        let mut faults = Faults::new();
        for ((log, sent), receipt) in origins.into_iter().zip(receipts) {
            if let Err(error) = receipt {
                faults.entry(log).or_insert((sent, error));
            }
        }
        faults
    }

    fn blame(&mut self, round: &Round, refusals: Refusals) {
        for &log in round.loads.keys() {
            let (topic, target) = self.slot(log);
            let refusal = refusals.get(&(topic.name.clone(), target));
            let lane = self.lanes.lane(log);
            match refusal {
                Some(error) => {
                    lane.hold(error.to_string(), !error.is_retriable(), Instant::now());
                }
                None => lane.trouble = None,
            }
        }
    }

    fn judge(&mut self, faults: Faults) -> Failure {
        let (mut failure, now) = (None, Instant::now());
        let is_cut_off = |error: &ClientError| {
            matches!(error, ClientError::Timeout { .. } | ClientError::Disconnected { .. })
        };
        if faults.values().any(|(_, error)| is_cut_off(error)) {
            self.window.note_failure();
        }
        for (log, (sent, error)) in faults {
            if is_aftermath(&error) {
                failure.get_or_insert_with(|| match is_fence(&error) {
                    true => Failure::Fenced(error.to_string()),
                    false => Failure::Link(anyhow!(error.to_string())),
                });
            } else {
                self.lanes.route(log.topic).note_refusal(log.partition, sent, &error, now);
                failure = Some(Failure::Partitions);
            }
        }
        failure.unwrap_or(Failure::Partitions)
    }

    /// Upstream has the first `count` batches of a load for good.
    fn note_arrival(&mut self, log: LogId, load: &Load, count: usize) {
        let (arrived, lane) = (&load.parcels[..count], self.lanes.lane(log));
        let is_whole = count == load.parcels.len();
        let reached = match (load.mark, arrived.last()) {
            (Some(mark), _) if is_whole => mark,
            (Some(mark), Some((Sent { end, epoch, .. }, _))) => {
                Mark { epoch: *epoch, offset: end.offset, check: end.check, ..mark }
            }
            _ => return,
        };
        lane.move_to(reached);
        (lane.trouble, lane.skip, lane.is_behind) = (None, None, load.has_more || !is_whole);
        let stored_bytes = if is_whole { load.stored_bytes } else { 0 };
        self.desk.report.lock().note_arrival(arrived.iter().map(|(sent, _)| sent), stored_bytes);
    }
}
