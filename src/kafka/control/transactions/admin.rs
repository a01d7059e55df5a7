//! What an operator asks: ListTransactions, DescribeTransactions, DescribeProducers and a forced abort.

use std::collections::HashSet;
use std::sync::Arc;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_producers_response::{
    PartitionResponse, ProducerState, TopicResponse,
};
use kafka_protocol::messages::describe_transactions_response::{TopicData, TransactionState};
use kafka_protocol::messages::write_txn_markers_request::WritableTxnMarker;
use kafka_protocol::messages::write_txn_markers_response::{
    WritableTxnMarkerPartitionResult, WritableTxnMarkerResult, WritableTxnMarkerTopicResult,
};
use kafka_protocol::messages::{
    DescribeProducersRequest, DescribeProducersResponse, DescribeTransactionsRequest,
    DescribeTransactionsResponse, ListTransactionsRequest, ListTransactionsResponse,
    TransactionalId, WriteTxnMarkersRequest, WriteTxnMarkersResponse, list_transactions_response,
};

use super::producer;
use crate::auth::{Operation, Resource};
use crate::catalog::Snapshot;
use crate::group::compile_pattern;
use crate::kafka::control::rights::for_allowed;
use crate::kafka::control::{by_topic, distinct, kept, metadata, text, topic_name};
use crate::kafka::{Context, errors};
use crate::log::ProducerFacts;
use crate::txn::{Description, Participant, Phase, Producer, TxnError};
use crate::wire::Malformed;

/// The last two never show.
const STATES: [&str; 8] = [
    "Empty",
    "Ongoing",
    "PrepareCommit",
    "PrepareAbort",
    "CompleteCommit",
    "CompleteAbort",
    "Dead",
    "PrepareEpochFence",
];

pub async fn list(
    context: &Context<'_>,
    request: ListTransactionsRequest,
) -> ListTransactionsResponse {
    let response = ListTransactionsResponse::default();
    let pattern = request.transactional_id_pattern.as_deref().filter(|pattern| !pattern.is_empty());
    let Ok(pattern) = pattern.map(compile_pattern).transpose() else {
        return response.with_error_code(ResponseError::InvalidRegularExpression.code());
    };
    let is_asked = |state: &str| {
        request.state_filters.is_empty()
            || request.state_filters.iter().any(|asked| &**asked == state)
    };
    let states = Vec::from_iter(STATES.into_iter().filter(|state| is_asked(state)));
    let ids =
        Arc::new(HashSet::<i64>::from_iter(request.producer_id_filters.iter().map(|id| id.0)));
    let wanted = move |producer: Producer, phase: Phase| {
        states.contains(&phase.name()) && (ids.is_empty() || ids.contains(&producer.id))
    };
    let found = context.broker.list_transactions(wanted).await.into_iter().filter(|found| {
        // As in Kafka, an id that has had no transaction is older than any.
        found.started.is_none_or(|(_, age_ms)| age_ms > request.duration_filter)
            && pattern.as_ref().is_none_or(|pattern| pattern.matches(&found.id))
            && context.may(Operation::Describe, Resource::transactional_id(&found.id))
    });
    let entry = |found: Description| {
        list_transactions_response::TransactionState::default()
            .with_transactional_id(TransactionalId(text(&found.id)))
            .with_producer_id(found.producer.id.into())
            .with_transaction_state(found.phase.name().into())
    };
    let states = found.map(entry).collect();
    let unknown = request.state_filters.into_iter().filter(|asked| !STATES.contains(&&**asked));
    response
        .with_transaction_states(states)
        .with_unknown_state_filters(distinct(unknown, Clone::clone).collect())
}

pub async fn describe(
    context: &Context<'_>,
    request: DescribeTransactionsRequest,
) -> Result<DescribeTransactionsResponse, Malformed> {
    let asked = Vec::from_iter(distinct(request.transactional_ids, Clone::clone));
    let ids: Vec<_> = asked.iter().map(|id| kept(id)).collect::<Result<_, _>>()?;
    let judge = |id: String| {
        context.require(Operation::Describe, Resource::transactional_id(&id)).map(|()| id)
    };
    let find = async |allowed| context.broker.describe_transactions(allowed).await;
    let (found, catalog) =
        (for_allowed(ids.into_iter().map(judge), find).await, context.broker.catalog());
    let state = |(id, found): (TransactionalId, Result<Option<Description>, ResponseError>)| {
        let missing = if id.is_empty() {
            ResponseError::InvalidRequest
        } else {
            ResponseError::TransactionalIdNotFound
        };
        let state = TransactionState::default().with_transactional_id(id);
        let found = match found.and_then(|found| found.ok_or(missing)) {
            Ok(found) => found,
            Err(error) => return state.with_error_code(error.code()),
        };
        state
            .with_transaction_state(found.phase.name().into())
            .with_transaction_timeout_ms(found.timeout_ms)
            .with_transaction_start_time_ms(found.started.map_or(-1, |(wall_ms, _)| wall_ms))
            .with_producer_id(found.producer.id.into())
            .with_producer_epoch(found.producer.epoch)
            .with_topics(topics_of(context, &catalog, found.participants))
    };
    Ok(DescribeTransactionsResponse::default()
        .with_transaction_states(asked.into_iter().zip(found).map(state).collect()))
}

fn topics_of(
    context: &Context<'_>,
    catalog: &Snapshot,
    participants: Vec<Participant>,
) -> Vec<TopicData> {
    let partitions = participants.into_iter().filter_map(|participant| match participant {
        Participant::Partition(topic, index) => Some((topic, index)),
        Participant::Group(_) => None,
    });
    let topic = |(id, indexes)| {
        let topic = catalog.by_id(id).filter(|topic| context.may_see_topic(&topic.name))?;
        Some(TopicData::default().with_topic(topic_name(&topic.name)).with_partitions(indexes))
    };
    by_topic(partitions).into_iter().filter_map(topic).collect()
}

pub async fn describe_producers(
    context: &Context<'_>,
    mut request: DescribeProducersRequest,
) -> DescribeProducersResponse {
    let (catalog, mut seen, mut asked) = (context.broker.catalog(), HashSet::new(), Vec::new());
    let mut verdicts = Vec::new();
    for entry in &mut request.topics {
        let topic = match metadata::missing(&entry.name) {
            invalid @ ResponseError::InvalidTopicException => Err(invalid),
            _ => context.find_named(&catalog, &entry.name, Operation::Read),
        };
        verdicts.push(topic.map(drop));
        if let Ok(topic) = topic {
            entry.partition_indexes.retain(|&index| seen.insert((topic.id, index)));
            asked.extend(entry.partition_indexes.iter().map(|&index| (topic.clone(), index)));
        }
    }
    let mut found = context.broker.describe_producers(asked).await.into_iter();
    let state = |facts: ProducerFacts| {
        ProducerState::default()
            .with_producer_id(facts.id.into())
            .with_producer_epoch(facts.epoch.into())
            .with_last_sequence(facts.last_sequence)
            .with_last_timestamp(facts.last_timestamp)
            .with_coordinator_epoch(-1)
            .with_current_txn_start_offset(facts.transaction_start.unwrap_or(-1))
    };
    let topics = request.topics.into_iter().zip(verdicts).map(|(entry, verdict)| {
        let partitions = entry.partition_indexes.into_iter().map(|index| {
            let response =
                PartitionResponse::default().with_partition_index(index).with_error_message(None);
            match verdict.map(|()| found.next().expect("each partition is answered")) {
                Ok(Ok(producers)) => {
                    response.with_active_producers(producers.into_iter().map(state).collect())
                }
                Ok(Err(error)) => response.with_error_code(errors::read_error(&error).code()),
                Err(error) => response.with_error_code(error.code()),
            }
        });
        TopicResponse::default().with_partitions(partitions.collect()).with_name(entry.name)
    });
    DescribeProducersResponse::default().with_topics(topics.collect())
}

/// Only a coordinator may commit, and there is no other.
pub async fn write_markers(
    context: &Context<'_>,
    request: WriteTxnMarkersRequest,
) -> WriteTxnMarkersResponse {
    let catalog = context.broker.catalog();
    let exists = |name: &str, index| {
        catalog.by_name(name).is_some_and(|topic| topic.partition(index).is_some())
    };
    let is_abort = |marker: &WritableTxnMarker| {
        !marker.transaction_result
            && marker.topics.iter().any(|topic| {
                topic.partition_indexes.iter().any(|&index| exists(&topic.name, index))
            })
    };
    let aborts = request
        .markers
        .iter()
        .filter(|marker| is_abort(marker))
        .map(|marker| producer(marker.producer_id, marker.producer_epoch));
    let mut outcomes =
        context.broker.abort_transactions(context.caller, aborts.collect()).await.into_iter();
    let codes = request.markers.iter().map(|marker| {
        match is_abort(marker).then(|| outcomes.next()).flatten() {
            Some(Ok(())) => 0,
            Some(Err(TxnError::Fenced)) => ResponseError::InvalidProducerEpoch.code(),
            Some(Err(error)) => errors::txn_error(&error).code(),
            None => ResponseError::InvalidRequest.code(),
        }
    });
    marked(&request, codes, exists)
}

/// `codes` has one for each marker, which those of its partitions get that exist.
pub fn marked(
    request: &WriteTxnMarkersRequest,
    codes: impl Iterator<Item = i16>,
    exists: impl Fn(&str, i32) -> bool,
) -> WriteTxnMarkersResponse {
    let markers = request.markers.iter().zip(codes).map(|(marker, code)| {
        let topics = marker.topics.iter().map(|topic| {
            let partitions = topic.partition_indexes.iter().map(|&index| {
                let code = if exists(&topic.name, index) {
                    code
                } else {
                    ResponseError::UnknownTopicOrPartition.code()
                };
                WritableTxnMarkerPartitionResult::default()
                    .with_partition_index(index)
                    .with_error_code(code)
            });
            WritableTxnMarkerTopicResult::default()
                .with_partitions(partitions.collect())
                .with_name(topic.name.clone())
        });
        WritableTxnMarkerResult::default()
            .with_producer_id(marker.producer_id)
            .with_topics(topics.collect())
    });
    WriteTxnMarkersResponse::default().with_markers(markers.collect())
}
