//! Produce, in two stages so that a connection can have many in flight.

use std::pin::Pin;
use std::task::{Poll, ready};
use std::time::{Duration, Instant};

use bytes::{Bytes, BytesMut};
use futures_util::future::{FutureExt, LocalBoxFuture, MaybeDone, maybe_done};
use kafka_protocol::ResponseError;
use smallvec::SmallVec;

use super::retried::AwaitedRetries;
use super::{Context, detached, errors};
use crate::auth::{Direction, Operation, Resource};
use crate::broker::{AppendError, Appended, Pending, Reservation};
use crate::catalog::Snapshot;
use crate::log::LogId;
use crate::record::Header;
use crate::stats::{Counter, Stats};
use crate::txn::{Producer, TxnError};
use crate::wire::produce::{self, Outcome, Partition, Topic, ZSTD_SINCE};
use crate::wire::{Malformed, RequestHeader, TopicKey};

const STORAGE_ERROR_SINCE: i16 = 4;
const ABORTABLE_SINCE: i16 = 11;
const ADDS_PARTITIONS_SINCE: i16 = 12;
/// What a partition costs until its reply is sent, besides its records.
const PARTITION_BYTES: usize = 256;
/// As in Kafka, it refuses the whole request.
const ID_DENIED: ResponseError = ResponseError::TransactionalIdAuthorizationFailed;

/// A request whose batches have been handed to their partitions.
pub struct InFlight {
    correlation_id: i32,
    version: i16,
    acks: i16,
    started: Instant,
    /// How long its quota holds the client back.
    pub throttle: Duration,
    /// The shard that has taken all of its batches, if one has.
    pub sole_shard: Option<u16>,
    topics: SmallVec<[Topic; 1]>,
    /// Each partition's index, and its error if it never reached the broker.
    partitions: SmallVec<[(i32, Option<ResponseError>); 1]>,
    pending: MaybeDone<Pending>,
    /// A partition cannot tell a fenced producer from one that has not added it. This asks the
    /// coordinator, and is polled only after such a refusal.
    inquiry: Option<LocalBoxFuture<'static, Result<(), TxnError>>>,
    _memory: Reservation,
}

pub struct Completed {
    /// The client takes no reply, so only a closed connection can tell it of a failure.
    pub unanswered: bool,
    /// The first failure, for the operator.
    pub failure: Option<String>,
}

pub async fn begin(
    context: &Context<'_>,
    header: &RequestHeader,
    body: Bytes,
    mut memory: Reservation,
) -> Result<InFlight, Malformed> {
    let (started, version) = (Instant::now(), header.version);
    let Context { broker, caller, client_id, .. } = *context;
    let throttle = broker.charge_in_full(caller, client_id, Direction::Produce, body.len() as u64);
    let produce::Request { acks, mut topics, partitions, transactional_id } =
        produce::decode(body, version)?;
    memory.grow((partitions.len() + topics.len()) * PARTITION_BYTES);
    context.caller.usage.borrow_mut().acks = Some(acks);
    let catalog = context.broker.catalog();
    let claim = transactional_id.as_deref().map(str::from_utf8);
    let (unadded, inquiry) = match (claim, partitions.iter().find_map(producer_of)) {
        (_, None) => (None, None),
        (None, _) => (Some(ID_DENIED), None),
        (Some(Ok(id)), _)
            if !context.authorize(Operation::Write, Resource::transactional_id(id)) =>
        {
            (Some(ID_DENIED), None)
        }
        (Some(Err(_)), _) => (Some(ResponseError::InvalidProducerIdMapping), None),
        // Boxed, so that it adds nothing to the size of every connection's task.
        (Some(Ok(id)), Some(producer)) => {
            let named = partitions.iter().filter_map(producer_of);
            let mut added =
                Box::pin(context.broker.check_ownership(context.caller, id, named)).await;
            if added.is_ok() && version >= ADDS_PARTITIONS_SINCE {
                let add =
                    add_to_transaction(context, &catalog, (id, producer), &topics, &partitions);
                added = Box::pin(add).await;
            }
            let inquiry = context.broker.check_producer(id.into(), producer);
            (added.err().map(refusal), Some(inquiry.boxed_local()))
        }
    };
    let mut appending = context.broker.begin_append(context.caller, partitions.len());
    let mut indexes = SmallVec::with_capacity(partitions.len());
    let mut partitions = partitions.into_iter();
    for entry in &mut topics {
        entry.key = detached(&entry.key);
        let topic = match context.find_topic(&catalog, &entry.key, Operation::Write) {
            _ if unadded == Some(ID_DENIED) => Err(ID_DENIED),
            Ok(_) if !(-1..=1).contains(&acks) => Err(ResponseError::InvalidRequiredAcks),
            Ok(topic) if topic.is_internal() => Err(ResponseError::InvalidTopicException),
            found => found,
        };
        for partition in partitions.by_ref().take(entry.partition_count) {
            let topic = topic.and_then(|topic| {
                unadded.filter(|_| producer_of(&partition).is_some()).map_or(Ok(topic), Err)
            });
            indexes.push((partition.index, topic.err()));
            if let Ok(topic) = topic {
                appending
                    .add(topic, partition.index, partition.records, version >= ZSTD_SINCE)
                    .await;
            }
        }
    }
    let sole_shard = appending.sole_shard();
    let (correlation_id, pending) = (header.correlation_id, appending.dispatch().await);
    Ok(InFlight {
        correlation_id,
        version,
        acks,
        started,
        throttle,
        sole_shard,
        topics,
        partitions: indexes,
        pending: maybe_done(pending),
        inquiry,
        _memory: memory,
    })
}

/// `None` unless the batch says that it is a transaction's.
fn producer_of(partition: &Partition) -> Option<Producer> {
    let header = Header::parse(&partition.records).filter(|header| header.size().is_some())?;
    (header.is_transactional() && !header.is_control())
        .then(|| Producer { id: header.producer_id(), epoch: header.producer_epoch() })
}

/// Adds the partitions of the first producer. No partition takes the batch of another.
async fn add_to_transaction(
    context: &Context<'_>,
    catalog: &Snapshot,
    (id, producer): (&str, Producer),
    topics: &[Topic],
    partitions: &[Partition],
) -> Result<(), TxnError> {
    let topics = topics.iter().flat_map(|entry| {
        let topic = context.find_topic(catalog, &entry.key, Operation::Write).ok();
        std::iter::repeat_n(topic.filter(|topic| !topic.is_internal()), entry.partition_count)
    });
    let logs = topics.zip(partitions).filter_map(|(topic, partition)| {
        topic?.partition(partition.index).filter(|_| producer_of(partition) == Some(producer))?;
        Some(LogId { topic: topic?.id, partition: partition.index })
    });
    context.broker.add_for_writing(context.caller, id, producer, logs.collect()).await
}

fn refusal(error: TxnError) -> ResponseError {
    match error {
        TxnError::Fenced => ResponseError::InvalidProducerEpoch,
        // Kafka's choice, because every producer retries it.
        TxnError::Unavailable(_) => ResponseError::NotEnoughReplicas,
        error => errors::txn_error(&error),
    }
}

impl InFlight {
    /// Appends the reply to `out` once every batch is durable or refused.
    pub fn poll(
        &mut self,
        context: &mut std::task::Context<'_>,
        stats: &Stats,
        retries: &mut AwaitedRetries,
        out: &mut BytesMut,
    ) -> Poll<Completed> {
        ready!(Pin::new(&mut self.pending).poll(context));
        let outside = ready!(self.poll_outside(context));
        let mut results = Pin::new(&mut self.pending).take_output().into_iter().flatten();
        let (version, mut failure) = (self.version, None);
        retries.begin_reply();
        let keys = self
            .topics
            .iter()
            .flat_map(|topic| std::iter::repeat_n(&topic.key, topic.partition_count));
        let outcomes = self.partitions.iter().zip(keys).map(|(&(index, refusal), key)| {
            let mut outcome = match refusal {
                Some(error) => failed(index, error, version),
                None => match results.next().unwrap_or(Err(AppendError::Stopping)) {
                    Err(AppendError::NoTransaction) => failed(index, outside, version),
                    result => outcome(index, result, version),
                },
            };
            if outcome.error != 0 {
                retries.review(key, &mut outcome);
                stats.add(Counter::RefusedBatches, 1);
                failure.get_or_insert_with(|| describe(key, &outcome));
            }
            outcome
        });
        if self.acks == 0 {
            outcomes.for_each(drop);
        } else {
            produce::encode(
                out,
                self.correlation_id,
                version,
                self.throttle.as_millis().try_into().unwrap_or(i32::MAX),
                &self.topics,
                outcomes,
            );
        }
        stats
            .requests(kafka_protocol::messages::ApiKey::Produce as i16)
            .record(self.started.elapsed());
        Poll::Ready(Completed { unanswered: self.acks == 0, failure })
    }

    /// The error for a batch that its partition found outside any transaction.
    fn poll_outside(&mut self, context: &mut std::task::Context<'_>) -> Poll<ResponseError> {
        let mut results = Pin::new(&mut self.pending).output_mut().into_iter().flatten();
        if let Some(inquiry) = &mut self.inquiry
            && results.any(|result| matches!(result, Err(AppendError::NoTransaction)))
            && let Err(error) = ready!(inquiry.poll_unpin(context))
        {
            return Poll::Ready(refusal(error));
        }
        Poll::Ready(match self.version {
            ABORTABLE_SINCE.. => ResponseError::TransactionAbortable,
            _ => ResponseError::InvalidTxnState,
        })
    }
}

fn outcome(index: i32, result: Result<Appended, AppendError>, version: i16) -> Outcome {
    match result {
        Ok(Appended { base_offset, log_append_time, log_start_offset }) => Outcome {
            index,
            error: 0,
            base_offset,
            log_append_time,
            log_start_offset,
            message: None,
            bad_records: Box::default(),
        },
        Err(error) => Outcome {
            message: Some(error.to_string()),
            bad_records: match &error {
                AppendError::Invalid(invalid) => invalid.record_indexes().into(),
                _ => Box::default(),
            },
            log_start_offset: match error {
                AppendError::OutOfOrder { log_start_offset, .. } => log_start_offset,
                _ => -1,
            },
            ..failed(index, errors::append_error(&error), version)
        },
    }
}

fn failed(index: i32, error: ResponseError, version: i16) -> Outcome {
    Outcome {
        index,
        error: errors::code(error, version >= STORAGE_ERROR_SINCE),
        base_offset: -1,
        log_append_time: -1,
        log_start_offset: -1,
        message: None,
        bad_records: Box::default(),
    }
}

fn describe(key: &TopicKey, outcome: &Outcome) -> String {
    let topic = match key {
        TopicKey::Name(name) => format!("{:?}", String::from_utf8_lossy(name)),
        TopicKey::Id(id) => id.simple().to_string(),
    };
    let code = || ResponseError::try_from_code(outcome.error).map(|error| error.to_string());
    let cause = outcome.message.clone().or_else(code).unwrap_or_default();
    format!("a batch for partition {} of topic {topic} was refused: {cause}", outcome.index)
}
