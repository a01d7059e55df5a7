//! What a producer asks of its coordinator: InitProducerId, AddPartitionsToTxn, AddOffsetsToTxn and EndTxn.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::add_partitions_to_txn_request::{
    AddPartitionsToTxnTopic, AddPartitionsToTxnTransaction,
};
use kafka_protocol::messages::add_partitions_to_txn_response::{
    AddPartitionsToTxnPartitionResult, AddPartitionsToTxnResult, AddPartitionsToTxnTopicResult,
};
use kafka_protocol::messages::{
    AddOffsetsToTxnRequest, AddOffsetsToTxnResponse, AddPartitionsToTxnRequest,
    AddPartitionsToTxnResponse, EndTxnRequest, EndTxnResponse, InitProducerIdRequest,
    InitProducerIdResponse,
};

use super::{code, producer};
use crate::auth::Operation;
use crate::kafka::Context;
use crate::kafka::control::kept;
use crate::txn::{Participant, Producer, Protocol, Verdict};
use crate::wire::Malformed;

const INIT_FENCING_SINCE: i16 = 4;
/// For the other three.
const FENCING_SINCE: i16 = 2;
pub const MANY_TRANSACTIONS_SINCE: i16 = 4;
const END_VERSION_2_SINCE: i16 = 5;
const UNKNOWN: ResponseError = ResponseError::UnknownTopicOrPartition;

pub async fn init(
    context: &Context<'_>,
    request: InitProducerIdRequest,
) -> Result<InitProducerIdResponse, Malformed> {
    let Context { broker, version, .. } = context;
    let claimed = producer(request.producer_id, request.producer_epoch);
    let outcome = match &request.transactional_id {
        _ if (claimed.id == -1) != (claimed.epoch == -1) => {
            Err(ResponseError::InvalidRequest.code())
        }
        // It always gets a new id. The error is Kafka's while it has no block of ids, which clients retry.
        None => broker
            .new_producer_id()
            .await
            .map(|id| Producer { id, epoch: 0 })
            .or(Err(ResponseError::CoordinatorLoadInProgress.code())),
        Some(id) => {
            let claimed = (claimed.id != -1).then_some(claimed);
            match broker.init_transactions(kept(id)?, request.transaction_timeout_ms, claimed).await
            {
                Ok(producer) => Ok(producer),
                Err(error) => Err(code(&error, *version >= INIT_FENCING_SINCE)?),
            }
        }
    };
    let response = InitProducerIdResponse::default();
    Ok(match outcome {
        Ok(Producer { id, epoch }) => {
            response.with_producer_id(id.into()).with_producer_epoch(epoch)
        }
        Err(code) => response.with_error_code(code).with_producer_epoch(-1),
    })
}

pub async fn add_partitions(
    context: &Context<'_>,
    request: AddPartitionsToTxnRequest,
) -> Result<AddPartitionsToTxnResponse, Malformed> {
    let response = AddPartitionsToTxnResponse::default();
    if context.version < MANY_TRANSACTIONS_SINCE {
        let asked = AddPartitionsToTxnTransaction::default()
            .with_transactional_id(request.v3_and_below_transactional_id)
            .with_producer_id(request.v3_and_below_producer_id)
            .with_producer_epoch(request.v3_and_below_producer_epoch)
            .with_topics(request.v3_and_below_topics);
        return Ok(response
            .with_results_by_topic_v3_and_below(add_to_one(context, asked).await?.topic_results));
    }
    let mut results = Vec::new();
    for asked in request.transactions {
        results.push(add_to_one(context, asked).await?);
    }
    Ok(response.with_results_by_transaction(results))
}

/// Adds all the partitions or none.
async fn add_to_one(
    context: &Context<'_>,
    asked: AddPartitionsToTxnTransaction,
) -> Result<AddPartitionsToTxnResult, Malformed> {
    let Context { broker, version, .. } = context;
    let (catalog, id) = (broker.catalog(), kept(&asked.transactional_id)?);
    let claimed = producer(asked.producer_id, asked.producer_epoch);
    let found = Vec::from_iter(asked.topics.iter().flat_map(|entry| {
        let topic = match *version {
            MANY_TRANSACTIONS_SINCE.. => catalog.by_name(&entry.name).ok_or(UNKNOWN),
            _ => context.find_named(&catalog, &entry.name, Operation::Write),
        };
        entry.partitions.iter().map(move |&index| {
            let topic = topic?;
            if topic.is_internal() {
                return Err(ResponseError::InvalidTopicException);
            }
            topic.partition(index).map(|_| Participant::Partition(topic.id, index)).ok_or(UNKNOWN)
        })
    }));
    let or = |is_met: bool, error: ResponseError| if is_met { 0 } else { error.code() };
    let outcome = match found.iter().cloned().collect::<Result<Vec<_>, _>>() {
        Err(_) => {
            let errors = found.iter().map(|found| found.as_ref().err().copied());
            Ok(errors
                .map(|error| error.unwrap_or(ResponseError::OperationNotAttempted).code())
                .collect())
        }
        Ok(all) if asked.verify_only => {
            let verified = broker.verify_in_transaction(id, claimed, all).await;
            verified.map(|each| {
                each.into_iter()
                    .map(|is_in| or(is_in, ResponseError::TransactionAbortable))
                    .collect()
            })
        }
        Ok(all) => broker
            .add_to_transaction(id, claimed, all, Protocol::Original)
            .await
            .map(|()| vec![0; found.len()]),
    };
    let codes = match outcome {
        Ok(codes) => Vec::into_iter(codes),
        Err(error) => vec![code(&error, *version >= FENCING_SINCE)?; found.len()].into_iter(),
    };
    Ok(AddPartitionsToTxnResult::default()
        .with_topic_results(added(&asked.topics, codes))
        .with_transactional_id(asked.transactional_id))
}

/// `codes` has one for each partition in order.
pub fn added(
    topics: &[AddPartitionsToTxnTopic],
    mut codes: impl Iterator<Item = i16>,
) -> Vec<AddPartitionsToTxnTopicResult> {
    let result = |(index, code)| {
        AddPartitionsToTxnPartitionResult::default()
            .with_partition_index(index)
            .with_partition_error_code(code)
    };
    let topic = |entry: &AddPartitionsToTxnTopic| {
        let partitions = entry.partitions.iter().copied().zip(&mut codes).map(result).collect();
        AddPartitionsToTxnTopicResult::default()
            .with_name(entry.name.clone())
            .with_results_by_partition(partitions)
    };
    topics.iter().map(topic).collect()
}

pub async fn add_offsets(
    context: &Context<'_>,
    request: AddOffsetsToTxnRequest,
) -> Result<AddOffsetsToTxnResponse, Malformed> {
    let (id, group) =
        (kept(&request.transactional_id)?, vec![Participant::Group(kept(&request.group_id)?)]);
    let claimed = producer(request.producer_id, request.producer_epoch);
    let added = context.broker.add_to_transaction(id, claimed, group, Protocol::Original).await;
    let code = added.err().map_or(Ok(0), |error| code(&error, context.version >= FENCING_SINCE))?;
    Ok(AddOffsetsToTxnResponse::default().with_error_code(code))
}

pub async fn end(
    context: &Context<'_>,
    request: EndTxnRequest,
) -> Result<EndTxnResponse, Malformed> {
    let (id, claimed) =
        (kept(&request.transactional_id)?, producer(request.producer_id, request.producer_epoch));
    let verdict = if request.committed { Verdict::Commit } else { Verdict::Abort };
    let protocol = if context.version >= END_VERSION_2_SINCE {
        Protocol::Version2
    } else {
        Protocol::Original
    };
    let response = EndTxnResponse::default();
    Ok(match context.broker.end_transaction(context.caller, id, claimed, verdict, protocol).await {
        Ok(_) if protocol == Protocol::Original => response,
        Ok(next) => response.with_producer_id(next.id.into()).with_producer_epoch(next.epoch),
        Err(error) => response.with_error_code(code(&error, context.version >= FENCING_SINCE)?),
    })
}
