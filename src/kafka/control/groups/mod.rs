//! The group APIs. A handler copies whatever a group keeps, since a slice would pin its request.

pub(super) mod admin;
pub(super) mod classic;
pub mod commit;
pub(super) mod consumer;
pub(super) mod offsets;
pub mod txn_commit;

use kafka_protocol::ResponseError;
use kafka_protocol::protocol::StrBytes;

use super::refusal::Refusal;
use super::{by_topic, kept};
use crate::auth::Operation;
use crate::catalog::{Snapshot, Topic};
use crate::group::{Client, GroupError, Identity, Partition};
use crate::kafka::Context;
use crate::wire::{Malformed, TopicKey};

pub(super) use classic::NULL_PROTOCOL_SINCE;

/// From this version OffsetCommit and OffsetFetch give topics by id.
const TOPIC_IDS_SINCE: i16 = 10;

fn kept_if_given(text: &Option<StrBytes>) -> Result<Option<String>, Malformed> {
    text.as_ref().map(kept).transpose()
}

fn identity(
    member_id: &StrBytes,
    instance_id: &Option<StrBytes>,
    epoch: i32,
) -> Result<Identity, Malformed> {
    Ok(Identity { member_id: kept(member_id)?, instance_id: kept_if_given(instance_id)?, epoch })
}

fn client(context: &Context<'_>) -> Client {
    Client {
        id: String::from_utf8_lossy(context.client_id).into_owned(),
        host: format!("/{}", context.caller.address.ip().to_canonical()),
        viewer: context.broker.viewer(context.caller),
    }
}

/// A topic that a request gives by its name or, in newer versions, by its id.
fn find_topic<'a>(
    context: &Context<'_>,
    catalog: &'a Snapshot,
    (by_id, name, id): (bool, &str, uuid::Uuid),
    operation: Operation,
) -> Result<&'a Topic, ResponseError> {
    let found = match by_id {
        true => context.find_topic(catalog, &TopicKey::Id(id), operation),
        false => context.find_named(catalog, name, operation),
    };
    found.map(|topic| &**topic)
}

fn find_partition(topic: &Topic, index: i32) -> Result<Partition, ResponseError> {
    topic.partition(index).map(|_| (topic.id, index)).ok_or(ResponseError::UnknownTopicOrPartition)
}

fn code<T>(outcome: &Result<T, GroupError>) -> i16 {
    outcome.as_ref().err().map_or(0, |error| group_error(error).code())
}

impl From<GroupError> for Refusal {
    fn from(error: GroupError) -> Refusal {
        Refusal::new(group_error(&error), &error.to_string())
    }
}

fn group_error(error: &GroupError) -> ResponseError {
    use GroupError::*;
    match error {
        InvalidGroupId => ResponseError::InvalidGroupId,
        GroupIdNotFound(_) => ResponseError::GroupIdNotFound,
        NonEmptyGroup => ResponseError::NonEmptyGroup,
        GroupSubscribedToTopic => ResponseError::GroupSubscribedToTopic,
        GroupMaxSizeReached => ResponseError::GroupMaxSizeReached,
        PolicyViolation => ResponseError::PolicyViolation,
        UnknownMemberId => ResponseError::UnknownMemberId,
        MemberIdRequired => ResponseError::MemberIdRequired,
        FencedInstanceId => ResponseError::FencedInstanceId,
        UnreleasedInstanceId => ResponseError::UnreleasedInstanceId,
        IllegalGeneration => ResponseError::IllegalGeneration,
        FencedMemberEpoch => ResponseError::FencedMemberEpoch,
        StaleMemberEpoch => ResponseError::StaleMemberEpoch,
        RebalanceInProgress => ResponseError::RebalanceInProgress,
        InconsistentGroupProtocol => ResponseError::InconsistentGroupProtocol,
        InvalidRequest(_) => ResponseError::InvalidRequest,
        InvalidSessionTimeout => ResponseError::InvalidSessionTimeout,
        InvalidRegularExpression(_) => ResponseError::InvalidRegularExpression,
        UnsupportedVersion => ResponseError::UnsupportedVersion,
        CoordinatorNotAvailable(_) => ResponseError::CoordinatorNotAvailable,
    }
}
