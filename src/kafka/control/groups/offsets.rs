//! OffsetFetch and OffsetDelete.

use std::collections::{BTreeSet, HashSet};

use futures_util::future::join_all;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::offset_delete_response::{
    OffsetDeleteResponsePartition, OffsetDeleteResponseTopic,
};
use kafka_protocol::messages::offset_fetch_request::{
    OffsetFetchRequestGroup, OffsetFetchRequestTopic, OffsetFetchRequestTopics,
};
use kafka_protocol::messages::offset_fetch_response::{
    OffsetFetchResponseGroup, OffsetFetchResponsePartition, OffsetFetchResponsePartitions,
    OffsetFetchResponseTopic, OffsetFetchResponseTopics,
};
use kafka_protocol::messages::{
    OffsetDeleteRequest, OffsetDeleteResponse, OffsetFetchRequest, OffsetFetchResponse,
};

use super::{
    TOPIC_IDS_SINCE, by_topic, code, find_partition, find_topic, group_error, kept, kept_if_given,
};
use crate::auth::{Operation, Resource};
use crate::catalog::{Snapshot, Topic};
use crate::group::{Offset, OffsetQuery, Offsets, Partition};
use crate::kafka::Context;
use crate::kafka::control::{distinct, topic_name};
use crate::wire::Malformed;

const GROUP_ERROR_SINCE: i16 = 2;
const MANY_GROUPS_SINCE: i16 = 8;
/// The groups of one request that are asked at a time.
const GROUPS_AT_ONCE: usize = 256;

pub async fn fetch(
    context: &Context<'_>,
    request: OffsetFetchRequest,
) -> Result<OffsetFetchResponse, Malformed> {
    if context.version < MANY_GROUPS_SINCE {
        return fetch_the_only_group(context, request).await;
    }
    let mut asked = distinct(request.groups, |group| group.group_id.clone()).peekable();
    let mut groups = Vec::new();
    while asked.peek().is_some() {
        let some = asked
            .by_ref()
            .take(GROUPS_AT_ONCE)
            .map(|group| fetch_group(context, group, request.require_stable));
        for group in join_all(some).await {
            groups.push(group?);
        }
    }
    Ok(OffsetFetchResponse::default().with_groups(groups))
}

/// Older versions say the same in types of their own.
async fn fetch_the_only_group(
    context: &Context<'_>,
    request: OffsetFetchRequest,
) -> Result<OffsetFetchResponse, Malformed> {
    let newer = |topic: OffsetFetchRequestTopic| {
        OffsetFetchRequestTopics::default()
            .with_name(topic.name)
            .with_partition_indexes(topic.partition_indexes)
    };
    let asked = OffsetFetchRequestGroup::default()
        .with_group_id(request.group_id)
        .with_topics(request.topics.map(|topics| topics.into_iter().map(newer).collect()));
    let group = fetch_group(context, asked, request.require_stable).await?;
    let partition = |newer: OffsetFetchResponsePartitions| {
        OffsetFetchResponsePartition::default()
            .with_partition_index(newer.partition_index)
            .with_committed_offset(newer.committed_offset)
            .with_committed_leader_epoch(newer.committed_leader_epoch)
            .with_metadata(newer.metadata)
            .with_error_code(if group.error_code == 0 {
                newer.error_code
            } else {
                group.error_code
            })
    };
    let topic = |newer: OffsetFetchResponseTopics| {
        OffsetFetchResponseTopic::default()
            .with_name(newer.name)
            .with_partitions(newer.partitions.into_iter().map(partition).collect())
    };
    Ok(OffsetFetchResponse::default()
        .with_error_code(group.error_code)
        .with_topics(group.topics.into_iter().map(topic).collect()))
}

async fn fetch_group(
    context: &Context<'_>,
    mut asked: OffsetFetchRequestGroup,
    require_stable: bool,
) -> Result<OffsetFetchResponseGroup, Malformed> {
    let (catalog, version) = (context.broker.catalog(), context.version);
    let verdict = context.require(Operation::Describe, Resource::group(&asked.group_id));
    let (mut topics, mut partitions, mut seen) = (Vec::new(), Vec::new(), HashSet::new());
    for entry in asked.topics.iter_mut().flatten() {
        let key = (version >= TOPIC_IDS_SINCE, entry.name.as_str(), entry.topic_id);
        let topic = verdict.and_then(|()| find_topic(context, &catalog, key, Operation::Describe));
        topics.push(topic);
        if let Ok(topic) = topic {
            entry.partition_indexes.retain(|&index| seen.insert((topic.id, index)));
            partitions.extend(entry.partition_indexes.iter().map(|&index| (topic.id, index)));
        }
    }
    let member_id = kept_if_given(&asked.member_id)?;
    let is_member = member_id.is_some() || asked.member_epoch >= 0;
    let query = OffsetQuery {
        member: is_member.then(|| (member_id.unwrap_or_default(), asked.member_epoch)),
        partitions: asked.topics.is_some().then_some(partitions),
    };
    let outcome = match verdict {
        Ok(()) => {
            let fetched = context.broker.fetch_offsets(kept(&asked.group_id)?, query);
            fetched.await.map_err(|error| group_error(&error))
        }
        Err(error) => Err(error),
    };
    let response = OffsetFetchResponseGroup::default()
        .with_group_id(asked.group_id)
        .with_error_code(outcome.as_ref().err().map_or(0, ResponseError::code));
    if outcome.is_err() && version >= GROUP_ERROR_SINCE {
        return Ok(response);
    }
    let (offsets, mut unstable) = outcome.unwrap_or_default();
    unstable.retain(|_| require_stable);
    let mut found = Found { offsets, unstable };
    Ok(response.with_topics(match asked.topics {
        None => all_offsets(context, &catalog, &mut found),
        Some(asked) => named_offsets(asked, topics, &mut found),
    }))
}

struct Found {
    offsets: Offsets,
    /// Their old offset would have a consumer process records again that a transaction has taken.
    unstable: BTreeSet<Partition>,
}

impl Found {
    fn take(&mut self, partition: Partition) -> OffsetFetchResponsePartitions {
        match self.unstable.contains(&partition) {
            true => {
                entry(partition.1, None).with_error_code(ResponseError::UnstableOffsetCommit.code())
            }
            false => entry(partition.1, self.offsets.remove(&partition)),
        }
    }
}

fn all_offsets(
    context: &Context<'_>,
    catalog: &Snapshot,
    found: &mut Found,
) -> Vec<OffsetFetchResponseTopics> {
    let partitions = Vec::from_iter(found.offsets.keys().copied());
    let entries = partitions.into_iter().map(|partition| (partition.0, found.take(partition)));
    let topic = |(id, partitions)| {
        let topic = catalog.by_id(id).filter(|topic| context.may_see_topic(&topic.name))?;
        let named = OffsetFetchResponseTopics::default()
            .with_name(topic_name(&topic.name))
            .with_topic_id(id);
        Some(named.with_partitions(partitions))
    };
    by_topic(entries).into_iter().filter_map(topic).collect()
}

fn named_offsets(
    asked: Vec<OffsetFetchRequestTopics>,
    topics: Vec<Result<&Topic, ResponseError>>,
    found: &mut Found,
) -> Vec<OffsetFetchResponseTopics> {
    let topic = |(asked, topic): (OffsetFetchRequestTopics, Result<&Topic, ResponseError>)| {
        let partition = |index| match topic {
            Ok(topic) => found.take((topic.id, index)),
            Err(ResponseError::UnknownTopicOrPartition) => entry(index, None),
            Err(error) => entry(index, None).with_error_code(error.code()),
        };
        OffsetFetchResponseTopics::default()
            .with_name(asked.name)
            .with_topic_id(asked.topic_id)
            .with_partitions(asked.partition_indexes.into_iter().map(partition).collect())
    };
    asked.into_iter().zip(topics).map(topic).collect()
}

fn entry(index: i32, found: Option<Offset>) -> OffsetFetchResponsePartitions {
    let Offset { offset, leader_epoch, metadata } =
        found.unwrap_or(Offset { offset: -1, leader_epoch: -1, metadata: String::new() });
    OffsetFetchResponsePartitions::default()
        .with_partition_index(index)
        .with_committed_offset(offset)
        .with_committed_leader_epoch(leader_epoch)
        .with_metadata(Some(metadata.into()))
}

pub async fn delete(
    context: &Context<'_>,
    request: OffsetDeleteRequest,
) -> Result<OffsetDeleteResponse, Malformed> {
    let catalog = context.broker.catalog();
    let (mut known, mut topics) = (Vec::new(), Vec::new());
    for asked in request.topics {
        let topic = context.find_named(&catalog, &asked.name, Operation::Read);
        let partitions = asked.partitions.iter().map(|partition| {
            let found = topic.and_then(|topic| find_partition(topic, partition.partition_index));
            known.extend(found);
            OffsetDeleteResponsePartition::default()
                .with_partition_index(partition.partition_index)
                .with_error_code(found.err().map_or(0, |error| error.code()))
        });
        let entry = OffsetDeleteResponseTopic::default().with_partitions(partitions.collect());
        topics.push(entry.with_name(asked.name));
    }
    let outcome = context.broker.delete_offsets(kept(&request.group_id)?, known).await;
    let response = OffsetDeleteResponse::default().with_error_code(code(&outcome));
    let Ok(outcomes) = outcome else { return Ok(response) };
    let partitions = topics.iter_mut().flat_map(|topic| &mut topic.partitions);
    for (partition, outcome) in partitions.filter(|p| p.error_code == 0).zip(&outcomes) {
        partition.error_code = code(outcome);
    }
    Ok(response.with_topics(topics))
}
