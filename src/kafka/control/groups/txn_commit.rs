//! TxnOffsetCommit: an offset commit that counts only if its transaction does.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::txn_offset_commit_response::{
    TxnOffsetCommitResponsePartition, TxnOffsetCommitResponseTopic,
};
use kafka_protocol::messages::{TxnOffsetCommitRequest, TxnOffsetCommitResponse};

use super::commit::{is_for_the_group, take_offset};
use super::{find_topic, group_error, identity, kept};
use crate::auth::Operation;
use crate::group::{Commit, GroupError, Offset};
use crate::kafka::Context;
use crate::kafka::control::transactions::{code, producer};
use crate::txn::{Protocol, TxnError};
use crate::wire::Malformed;

const ABORTABLE_SINCE: i16 = 4;
const VERSION_2_SINCE: i16 = 5;
/// And the errors of the consumer protocol.
const TOPIC_IDS_SINCE: i16 = 6;

pub async fn answer(
    context: &Context<'_>,
    request: TxnOffsetCommitRequest,
) -> Result<TxnOffsetCommitResponse, Malformed> {
    let (catalog, version) = (context.broker.catalog(), context.version);
    let identity = identity(
        &request.member_id,
        &request.group_instance_id,
        request.generation_id_or_member_epoch,
    )?;
    let mut commit = Commit { identity, knows_member_epochs: true, ..Commit::default() };
    let mut topics = Vec::new();
    for entry in request.topics {
        let key = (version >= TOPIC_IDS_SINCE, entry.name.as_str(), entry.topic_id);
        let topic = find_topic(context, &catalog, key, Operation::Read);
        let partitions = entry.partitions.iter().map(|asked| {
            let metadata = asked.committed_metadata.as_deref().unwrap_or_default().to_owned();
            let offset = Offset {
                offset: asked.committed_offset,
                leader_epoch: asked.committed_leader_epoch,
                metadata,
            };
            TxnOffsetCommitResponsePartition::default()
                .with_partition_index(asked.partition_index)
                .with_error_code(take_offset(&mut commit, topic, asked.partition_index, offset))
        });
        let response =
            TxnOffsetCommitResponseTopic::default().with_partitions(partitions.collect());
        topics.push(response.with_name(entry.name).with_topic_id(entry.topic_id));
    }
    let mut partitions = Vec::from_iter(topics.iter_mut().flat_map(|topic| &mut topic.partitions));
    partitions.retain(|partition| is_for_the_group(partition.error_code));
    if request.group_id.is_empty() {
        partitions
            .into_iter()
            .for_each(|one| one.error_code = ResponseError::InvalidGroupId.code());
    } else if !partitions.is_empty() {
        let protocol =
            if version >= VERSION_2_SINCE { Protocol::Version2 } else { Protocol::Original };
        let transaction = (
            kept(&request.transactional_id)?,
            producer(request.producer_id, request.producer_epoch),
            protocol,
        );
        let outcome = context
            .broker
            .commit_in_transaction(context.caller, transaction, kept(&request.group_id)?, commit)
            .await;
        if let Some(code) = refusal(outcome, version)? {
            partitions.into_iter().for_each(|partition| partition.error_code = code);
        }
    }
    Ok(TxnOffsetCommitResponse::default().with_topics(topics))
}

fn refusal(
    outcome: Result<Result<(), GroupError>, TxnError>,
    version: i16,
) -> Result<Option<i16>, Malformed> {
    Ok(Some(match outcome {
        Ok(Ok(())) => return Ok(None),
        Ok(Err(GroupError::StaleMemberEpoch | GroupError::GroupIdNotFound(_)))
            if version < TOPIC_IDS_SINCE =>
        {
            ResponseError::IllegalGeneration.code()
        }
        Ok(Err(error)) => group_error(&error).code(),
        Err(TxnError::NotAdded) if version < ABORTABLE_SINCE => {
            ResponseError::InvalidTxnState.code()
        }
        Err(error) => code(&error, false)?,
    }))
}
