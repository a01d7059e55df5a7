//! ListGroups, DescribeGroups, ConsumerGroupDescribe and DeleteGroups.

use std::collections::HashSet;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::consumer_group_describe_response as consumer;
use kafka_protocol::messages::delete_groups_response::DeletableGroupResult;
use kafka_protocol::messages::describe_groups_response as classic;
use kafka_protocol::messages::list_groups_response::ListedGroup;
use kafka_protocol::messages::{
    ConsumerGroupDescribeRequest, ConsumerGroupDescribeResponse, DeleteGroupsRequest,
    DeleteGroupsResponse, DescribeGroupsRequest, DescribeGroupsResponse, GroupId,
    ListGroupsRequest, ListGroupsResponse, TopicName,
};
use kafka_protocol::protocol::StrBytes;

use super::{Refusal, by_topic, code, kept};
use crate::auth::{Operation, Resource};
use crate::catalog::Snapshot;
use crate::group::{Description, GroupError, Kind, Listing, MemberDescription, Partitions, State};
use crate::kafka::Context;
use crate::kafka::control::refusal::with_outcome;
use crate::kafka::control::rights::for_allowed;
use crate::kafka::control::{distinct, topic_name};
use crate::wire::Malformed;

/// Before it, a group that DescribeGroups does not find is only "Dead".
const NOT_FOUND_SINCE: i16 = 6;

type Verdict = Result<String, ResponseError>;

fn state_name(state: State) -> &'static str {
    match state {
        State::Empty => "Empty",
        State::PreparingRebalance => "PreparingRebalance",
        State::CompletingRebalance => "CompletingRebalance",
        State::Reconciling => "Reconciling",
        State::Stable => "Stable",
    }
}

fn kind_name(kind: Kind) -> &'static str {
    match kind {
        Kind::Classic => "classic",
        Kind::Consumer => "consumer",
    }
}

pub async fn list(context: &Context<'_>, request: ListGroupsRequest) -> ListGroupsResponse {
    let filter = |names: &[StrBytes]| {
        let names: HashSet<_> = names.iter().map(|name| name.trim().to_lowercase()).collect();
        move |name: &str| names.is_empty() || names.contains(&name.to_lowercase())
    };
    let (has_state, has_kind) = (filter(&request.states_filter), filter(&request.types_filter));
    let sees_all = context.may(Operation::Describe, Resource::CLUSTER);
    let is_visible = |id: &str| sees_all || context.may(Operation::Describe, Resource::group(id));
    let entry = |listing: Listing| {
        let (state, kind) = (state_name(listing.state), kind_name(listing.kind));
        (has_state(state) && has_kind(kind) && is_visible(&listing.id)).then(|| {
            ListedGroup::default()
                .with_group_id(GroupId(listing.id.into()))
                .with_protocol_type(listing.protocol_type.into())
                .with_group_state(state.into())
                .with_group_type(kind.into())
        })
    };
    let outcome = context.broker.list_groups().await;
    ListGroupsResponse::default()
        .with_error_code(code(&outcome))
        .with_groups(outcome.unwrap_or_default().into_iter().filter_map(entry).collect())
}

/// Each group once, as the reply names it and as the broker takes it, if the caller may so act on it.
fn named(
    context: &Context<'_>,
    ids: Vec<GroupId>,
    operation: Operation,
) -> Result<(Vec<GroupId>, Vec<Verdict>), Malformed> {
    let judge = |copy: String| context.require(operation, Resource::group(&copy)).map(|()| copy);
    distinct(ids, GroupId::clone).map(|id| kept(&id).map(|copy| (id, judge(copy)))).collect()
}

async fn describe(
    context: &Context<'_>,
    ids: Vec<GroupId>,
    kind: Kind,
) -> Result<impl Iterator<Item = (GroupId, Result<Description, Refusal>)>, Malformed> {
    let (ids, verdicts) = named(context, ids, Operation::Describe)?;
    let of_kind = move |found: Result<Option<Description>, _>| match (found?, kind) {
        (Some(group), _) if group.listing.kind == kind => Ok(group),
        (Some(_), Kind::Classic) => Err(GroupError::GroupIdNotFound("it is not a classic group")),
        (Some(_), Kind::Consumer) => Err(GroupError::GroupIdNotFound("it is a classic group")),
        (None, _) => Err(GroupError::GroupIdNotFound("the group does not exist")),
    };
    let find = async |allowed| context.broker.describe_groups(allowed).await;
    let found = for_allowed(verdicts, find).await.into_iter();
    Ok(ids.into_iter().zip(found.map(move |found| Ok(of_kind(found?)?))))
}

pub async fn describe_classic(
    context: &Context<'_>,
    request: DescribeGroupsRequest,
) -> Result<DescribeGroupsResponse, Malformed> {
    let tells_why = context.version >= NOT_FOUND_SINCE;
    let group = |(id, found): (GroupId, Result<Description, Refusal>)| {
        let mut entry = classic::DescribedGroup::default().with_group_id(id);
        let is_dead =
            found.as_ref().is_err_and(|no| no.code == ResponseError::GroupIdNotFound.code());
        if is_dead {
            entry.group_state = "Dead".into();
        }
        match found {
            Ok(group) => {
                entry.group_state = state_name(group.listing.state).into();
                entry.protocol_type = group.listing.protocol_type.into();
                entry.protocol_data = group.protocol.into();
                entry.members = group.members.into_iter().map(classic_member).collect();
            }
            Err(_) if is_dead && !tells_why => {}
            Err(Refusal { code, message }) => {
                return entry
                    .with_error_code(code)
                    .with_error_message(tells_why.then_some(message));
            }
        }
        if request.include_authorized_operations {
            entry.authorized_operations = context.operations(Resource::group(&entry.group_id));
        }
        entry
    };
    let groups = describe(context, request.groups, Kind::Classic).await?.map(group);
    Ok(DescribeGroupsResponse::default().with_groups(groups.collect()))
}

fn classic_member(member: MemberDescription) -> classic::DescribedGroupMember {
    classic::DescribedGroupMember::default()
        .with_member_id(member.member_id.into())
        .with_group_instance_id(member.instance_id.map(Into::into))
        .with_client_id(member.client.id.into())
        .with_client_host(member.client.host.into())
        .with_member_metadata(member.metadata)
        .with_member_assignment(member.assignment)
}

pub async fn describe_consumer(
    context: &Context<'_>,
    request: ConsumerGroupDescribeRequest,
) -> Result<ConsumerGroupDescribeResponse, Malformed> {
    let found = describe(context, request.group_ids, Kind::Consumer).await?;
    let catalog = context.broker.catalog();
    let group = |(id, found): (GroupId, Result<Description, Refusal>)| {
        let found = match found {
            Err(no) if no.code == ResponseError::GroupAuthorizationFailed.code() => Err(no),
            _ if id.is_empty() => Err(GroupError::InvalidGroupId.into()),
            found => found.and_then(|group| Ok(require_topics(context, &catalog, group)?)),
        };
        let mut entry = consumer::DescribedGroup::default().with_group_id(id);
        let group = match found {
            Ok(group) => group,
            Err(Refusal { code, message }) => {
                return entry.with_error_code(code).with_error_message(Some(message));
            }
        };
        if request.include_authorized_operations {
            entry.authorized_operations = context.operations(Resource::group(&entry.group_id));
        }
        let members = group.members.into_iter().map(|member| consumer_member(&catalog, member));
        entry
            .with_group_state(state_name(group.listing.state).into())
            .with_group_epoch(group.epoch)
            .with_assignment_epoch(group.epoch)
            .with_assignor_name(group.protocol.into())
            .with_members(members.collect())
    };
    Ok(ConsumerGroupDescribeResponse::default().with_groups(found.map(group).collect()))
}

/// A group is shown only to one who may describe every topic that is assigned in it.
fn require_topics(
    context: &Context<'_>,
    catalog: &Snapshot,
    group: Description,
) -> Result<Description, ResponseError> {
    let partitions =
        group.members.iter().flat_map(|member| member.assigned.iter().chain(&member.target));
    for topic in distinct(partitions, |&&(id, _)| id).filter_map(|&(id, _)| catalog.by_id(id)) {
        context.require(Operation::Describe, Resource::topic(&topic.name))?;
    }
    Ok(group)
}

fn consumer_member(catalog: &Snapshot, member: MemberDescription) -> consumer::Member {
    let assignment = |partitions: Partitions| {
        let topics = by_topic(partitions).into_iter().filter_map(|(id, indexes)| {
            let name = topic_name(&catalog.by_id(id)?.name);
            let topic = consumer::TopicPartitions::default().with_topic_id(id);
            Some(topic.with_topic_name(name).with_partitions(indexes))
        });
        consumer::Assignment::default().with_topic_partitions(topics.collect())
    };
    let topics = member.topics.into_iter().map(|name| TopicName(name.into()));
    consumer::Member::default()
        .with_member_id(member.member_id.into())
        .with_instance_id(member.instance_id.map(Into::into))
        .with_rack_id(member.rack.map(Into::into))
        .with_member_epoch(member.epoch)
        .with_client_id(member.client.id.into())
        .with_client_host(member.client.host.into())
        .with_subscribed_topic_names(topics.collect())
        .with_subscribed_topic_regex(Some(member.pattern.unwrap_or_default().into()))
        .with_assignment(assignment(member.assigned))
        .with_target_assignment(assignment(member.target))
        .with_member_type(if member.speaks_classic { 0 } else { 1 })
}

pub async fn delete(
    context: &Context<'_>,
    request: DeleteGroupsRequest,
) -> Result<DeleteGroupsResponse, Malformed> {
    let (ids, verdicts) = named(context, request.groups_names, Operation::Delete)?;
    let delete = async |allowed| context.broker.delete_groups(allowed).await;
    let outcomes = for_allowed(verdicts, delete).await.into_iter().map(|outcome| Ok(outcome??));
    let result =
        |(id, outcome)| with_outcome!(DeletableGroupResult::default().with_group_id(id), outcome);
    Ok(DeleteGroupsResponse::default()
        .with_results(ids.into_iter().zip(outcomes).map(result).collect()))
}
