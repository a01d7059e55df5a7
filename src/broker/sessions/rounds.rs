//! Makes a message and its packet id durable together, though they lie in different logs.
//!
//! A round has one batch for each partition, from an idempotent producer. The state log first says,
//! durably, which packet ids each batch is meant to hold. After a failure or a crash the partition's
//! memory of that producer tells whether the batch landed. It cannot mislead: a round's outcomes
//! precede the next round's intents in the state log, and a producer with a batch in doubt never
//! writes again.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use rustc_hash::{FxHashMap, FxHashSet};
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout_at};

use super::table::{Change, Stamp, Standing};
use super::{Seat, SessionError, Sessions};
use crate::broker::{AppendError, Broker, Caller};
use crate::catalog::Topic;
use crate::config::Protocol;
use crate::log::LogId;
use crate::record::{Builder, Codec, HEADER_LEN};
use crate::stats::DoorCounter;

const ROUND_STEPS_MAX: usize = 4096;
/// One message may pass this.
const ROUND_BYTES_MAX: usize = 1 << 20;
/// The most that a record takes more for not being first.
const DELTAS_BYTES_MAX: usize = 14;
/// A producer takes a new epoch after so many records, so its sequences never wrap.
const EPOCH_RECORDS_MAX: i32 = 1 << 24;
const EPOCH_PARTITIONS_MAX: usize = 10_000;
const DOUBT_RETRY: Duration = Duration::from_secs(1);

pub struct OnceMessage {
    pub topic: Arc<Topic>,
    pub partition: i32,
    /// The same each time that the message is sent.
    pub digest: u32,
    pub timestamp: i64,
    pub key: Option<Vec<u8>>,
    pub value: Option<Vec<u8>>,
    pub headers: Vec<(Vec<u8>, Option<Vec<u8>>)>,
    /// As the first record of a batch.
    pub bytes: usize,
}

pub(super) struct Step {
    pub seat: Seat,
    pub packet_id: u16,
    /// Without one, the packet id is released.
    pub message: Option<OnceMessage>,
    pub reply: oneshot::Sender<Result<(), SessionError>>,
}

struct Batch {
    topic: Arc<Topic>,
    builder: Builder,
    /// Each with its message's digest.
    steps: Vec<(Step, u32)>,
    bytes: usize,
}

#[derive(Default)]
struct Round {
    batches: BTreeMap<LogId, Batch>,
    releases: Vec<Step>,
    /// By connection. A second step for one packet id depends on how the first ends.
    packet_ids: FxHashSet<(u64, u16)>,
    bytes: usize,
}

struct Producer {
    id: i64,
    epoch: i16,
    records: i32,
    sequences: FxHashMap<LogId, i32>,
}

impl OnceMessage {
    fn log(&self) -> LogId {
        LogId { topic: self.topic.id, partition: self.partition }
    }

    /// With its place in the queue and its channel.
    pub fn memory_bytes(&self) -> usize {
        2 * size_of::<Step>() + self.bytes + size_of_val(&self.headers[..])
    }
}

impl Round {
    /// A message that is too large for its topic is alone in its batch, and so fails alone.
    fn has_room_for(&self, step: &Step) -> bool {
        let fits = |message: &OnceMessage| {
            self.batches.get(&message.log()).is_none_or(|batch| {
                // Each has been checked against the settings of its own version of the topic.
                Arc::ptr_eq(&batch.topic, &message.topic) &&
                // The other half is for a topic's codec, which can make a batch larger.
                HEADER_LEN + batch.builder.plain_bytes() + DELTAS_BYTES_MAX + message.bytes
                    <= message.topic.settings.max_message_bytes / 2
            })
        };
        self.packet_ids.len() < ROUND_STEPS_MAX
            && self.bytes < ROUND_BYTES_MAX
            && !self.packet_ids.contains(&(step.seat.connection, step.packet_id))
            && step.message.as_ref().is_none_or(fits)
    }

    fn add(&mut self, mut step: Step) {
        self.packet_ids.insert((step.seat.connection, step.packet_id));
        let Some(message) = step.message.take() else { return self.releases.push(step) };
        let batch = self.batches.entry(message.log()).or_insert_with(|| Batch {
            topic: message.topic.clone(),
            builder: Builder::new(Codec::None),
            steps: Vec::new(),
            bytes: 0,
        });
        let headers = message.headers.iter().map(|(name, value)| (&name[..], value.as_deref()));
        let (key, value) = (message.key.as_deref(), message.value.as_deref());
        batch.builder.push(message.timestamp, key, value, &Vec::from_iter(headers));
        batch.steps.push((step, message.digest));
        batch.bytes += message.bytes;
        self.bytes += message.bytes;
    }
}

impl Producer {
    fn stamp(&mut self, log: LogId, builder: &mut Builder) -> Stamp {
        let (next, count) = (self.sequences.entry(log).or_default(), builder.len() as i32);
        builder.producer(self.id, self.epoch, *next);
        *next += count;
        self.records += count;
        Stamp { log, producer_id: self.id, epoch: self.epoch, last_sequence: *next - 1 }
    }

    /// As it goes on after a round of which no batch is in doubt.
    fn after_round(self, was_refused: bool) -> Option<Producer> {
        let is_worn =
            self.records > EPOCH_RECORDS_MAX || self.sequences.len() > EPOCH_PARTITIONS_MAX;
        if !was_refused && !is_worn {
            return Some(self);
        }
        Some(Producer::new(self.id, self.epoch.checked_add(1)?))
    }

    fn new(id: i64, epoch: i16) -> Producer {
        Producer { id, epoch, records: 0, sequences: FxHashMap::default() }
    }
}

impl Sessions {
    /// Takes steps in the order of their arrival, and answers those that need no disk.
    fn plan(&self) -> Round {
        let mut round = Round::default();
        while let Some(step) = self.steps.borrow_mut().pop_front_if(|step| round.has_room_for(step))
        {
            match self.is_needed(&step) {
                Ok(true) => round.add(step),
                outcome => self.answer(step, outcome.map(drop)),
            }
        }
        round
    }

    fn is_needed(&self, step: &Step) -> Result<bool, SessionError> {
        let (mut table, name) = (self.table.borrow_mut(), &step.seat.name);
        if !self.is_occupied_by(&step.seat) {
            return Err(SessionError::TakenOver);
        }
        self.log.admits()?;
        let Some(message) = &step.message else {
            table.release(name, step.packet_id);
            return Ok(true);
        };
        match table.standing(name, step.packet_id, message.digest) {
            Standing::Stored => Ok(false),
            Standing::InDoubt => Err(SessionError::InDoubt),
            Standing::NoRoom => Err(SessionError::TooManyHeld),
            Standing::New if self.occupants.borrow()[name].is_halted => Err(SessionError::Halted),
            Standing::New => Ok(true),
        }
    }

    fn answer(&self, step: Step, outcome: Result<(), SessionError>) {
        let comes_again =
            !matches!(outcome, Ok(()) | Err(SessionError::Append(AppendError::Invalid(_))));
        if comes_again
            && let Some(occupant) = self.occupants.borrow_mut().get_mut(&step.seat.name)
            && occupant.connection == step.seat.connection
        {
            occupant.is_halted = true;
        }
        let _ = step.reply.send(outcome);
    }

    fn answer_batch(&self, batch: Batch, outcome: &Result<(), SessionError>) {
        batch.steps.into_iter().for_each(|(step, _)| self.answer(step, outcome.clone()));
    }

    fn intend(&self, round: &mut Round, producer: &mut Producer) -> Vec<Stamp> {
        let intend = |(&log, batch): (&LogId, &mut Batch)| {
            let stamp = producer.stamp(log, &mut batch.builder);
            let entry =
                |(step, digest): &(Step, u32)| (step.seat.name.clone(), step.packet_id, *digest);
            let messages = batch.steps.iter().map(entry).collect();
            self.table.borrow_mut().change(Change::Intend(stamp, messages));
            stamp
        };
        round.batches.iter_mut().map(intend).collect()
    }

    fn settle(&self, stamp: Stamp, has_landed: bool) {
        self.table.borrow_mut().change(Change::Settle { stamp, has_landed });
    }
}

pub(super) async fn run(broker: Rc<Broker>) {
    let (sessions, caller, mut producer) = (broker.sessions(), Caller::internal(), None);
    let mut next_look = Some(Instant::now());
    loop {
        if next_look.is_some_and(|look| look <= Instant::now()) {
            broker.settle_doubts().await;
            next_look = None;
        }
        if next_look.is_none() && !sessions.table.borrow().doubts().is_empty() {
            next_look = Some(Instant::now() + DOUBT_RETRY);
        }
        if !sessions.steps.borrow().is_empty() {
            broker.run_round(&caller, &mut producer).await;
            continue;
        }
        // Outcomes go with the next round if there is one at once.
        sessions.store_soon();
        match next_look {
            Some(look) => drop(timeout_at(look, sessions.has_steps.notified()).await),
            None => sessions.has_steps.notified().await,
        }
    }
}

impl Broker {
    async fn run_round(&self, caller: &Caller, kept: &mut Option<Producer>) {
        let sessions = self.sessions();
        // Nothing may be awaited between a plan and its intents, or a session could change hands.
        let mut producer = match kept.take() {
            Some(producer) => Ok(producer),
            None => self.new_producer_id().await.map(|id| Producer::new(id, 0)),
        };
        let mut round = sessions.plan();
        let stamps = match &mut producer {
            Ok(producer) => sessions.intend(&mut round, producer),
            Err(error) => {
                let refusal = Err(SessionError::NoProducer(error.to_string()));
                let batches = std::mem::take(&mut round.batches).into_values();
                batches.for_each(|batch| sessions.answer_batch(batch, &refusal));
                Vec::new()
            }
        };
        let stored = async { sessions.store()?.await }.await;
        for step in round.releases {
            sessions.answer(step, stored.clone().map_err(Into::into));
        }

        let mut appending = self.begin_append(caller, stamps.len());
        for (log, batch) in &mut round.batches {
            let builder = std::mem::replace(&mut batch.builder, Builder::new(Codec::None));
            match &stored {
                Ok(()) => appending.add(&batch.topic, log.partition, builder.finish(), true).await,
                Err(error) => appending.refuse(error.clone()),
            }
        }
        let outcomes = appending.dispatch().await.await;
        let (mut was_refused, mut is_spoilt) = (false, false);
        for ((stamp, batch), outcome) in
            stamps.into_iter().zip(round.batches.into_values()).zip(outcomes)
        {
            let has_landed = match &outcome {
                Ok(_) => Ok(true),
                Err(_) if stored.is_err() => Ok(false),
                Err(AppendError::Invalid(_)) => Ok(false),
                // A Kafka client has written under the same id.
                Err(AppendError::OutOfOrder { .. } | AppendError::OldProducerEpoch { .. }) => {
                    is_spoilt = true;
                    Ok(false)
                }
                Err(_) => self.have_landed(&[stamp]).await.remove(0),
            };
            match has_landed {
                Ok(has_landed) => sessions.settle(stamp, has_landed),
                Err(_) => is_spoilt = true,
            }
            if matches!(outcome, Ok(_) | Err(AppendError::TooFewCopiesTookIt)) {
                let counters = self.stats().door(Protocol::Mqtt);
                counters.add(DoorCounter::Records, batch.steps.len() as u64);
                counters.add(DoorCounter::Bytes, batch.bytes as u64);
            }
            was_refused |= outcome.is_err();
            sessions.answer_batch(batch, &outcome.map(drop).map_err(Into::into));
        }
        let producer = producer.ok().filter(|_| !is_spoilt);
        *kept = producer.and_then(|producer| producer.after_round(was_refused));
    }

    async fn settle_doubts(&self) {
        let stamps = self.sessions().table.borrow().doubts();
        if stamps.is_empty() {
            return;
        }
        for (&stamp, answer) in stamps.iter().zip(self.have_landed(&stamps).await) {
            if let Ok(has_landed) = answer {
                self.sessions().settle(stamp, has_landed);
            }
        }
    }

    /// An error means that it cannot be told now, or that too few copies have the batch.
    async fn have_landed(&self, stamps: &[Stamp]) -> Vec<Result<bool, AppendError>> {
        let catalog = self.catalog();
        let place = |&stamp: &Stamp| {
            let topic = catalog.by_id(stamp.log.topic);
            let shard = topic.map_or(self.index, |topic| self.place(topic, stamp.log.partition).0);
            (shard, (stamp.log, (stamp, topic.map_or(1, |topic| topic.settings.min_in_sync))))
        };
        let ask = |broker: &Broker, stamps: Vec<(LogId, (Stamp, u8))>| {
            let ask = |(log, (stamp, least)): (LogId, (Stamp, u8))| {
                let Stamp { producer_id, epoch, last_sequence, .. } = stamp;
                let found =
                    broker.shard.latest_batch(log, (producer_id, epoch), last_sequence, least);
                async move {
                    match found {
                        Ok(Some(commit)) => commit.await.map(|()| true),
                        Ok(None) | Err(AppendError::UnknownPartition) => Ok(false),
                        Err(error) => Err(error),
                    }
                }
            };
            join_all(Vec::from_iter(stamps.into_iter().map(ask)))
        };
        self.scatter_or(stamps.iter().map(place).collect(), ask, || AppendError::Stopping).await
    }
}
