//! DescribeTopicPartitions: topics in name order, a page of partitions at a time.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_topic_partitions_response::{
    Cursor, DescribeTopicPartitionsResponsePartition as PartitionEntry,
    DescribeTopicPartitionsResponseTopic as TopicEntry,
};
use kafka_protocol::messages::{DescribeTopicPartitionsRequest, DescribeTopicPartitionsResponse};

use super::cluster::NODE;
use super::{metadata, topic_name};
use crate::auth::{Operation, Resource};
use crate::catalog::Topic;
use crate::kafka::Context;

/// Kafka's default for `max.request.partition.size.limit`.
const PAGE_PARTITIONS_MAX: i32 = 2000;

pub async fn answer(
    context: &Context<'_>,
    request: DescribeTopicPartitionsRequest,
) -> DescribeTopicPartitionsResponse {
    let names: BTreeSet<&str> = request.topics.iter().map(|topic| topic.name.as_str()).collect();
    let cursor = request.cursor.as_ref().map(|c| (c.topic_name.as_str(), c.partition_index));
    if cursor.is_some_and(|(name, index)| index < 0 || !(names.is_empty() || names.contains(name)))
    {
        let topics = request.topics.iter().map(|t| failed(&t.name, ResponseError::InvalidRequest));
        return DescribeTopicPartitionsResponse::default().with_topics(topics.collect());
    }

    let catalog = context.broker.catalog();
    let start = cursor.unwrap_or(("", 0));
    let room = request.response_partition_limit.clamp(1, PAGE_PARTITIONS_MAX);
    let mut denied = Vec::new();
    let mut response = if names.is_empty() {
        let visible =
            catalog.topics_from(start.0).filter(|topic| context.may_see_topic(&topic.name));
        page(visible.map(|topic| (&*topic.name, Some(topic))), start, room)
    } else {
        let mut allowed = Vec::new();
        for &name in names.range(start.0..) {
            match context.require(Operation::Describe, Resource::topic(name)) {
                Ok(()) => allowed.push((name, catalog.by_name(name))),
                Err(error) => denied.push(failed(name, error)),
            }
        }
        page(allowed.into_iter(), start, room)
    };
    for entry in &mut response.topics {
        let name = entry.name.as_ref().map_or("", |name| name);
        entry.topic_authorized_operations = context.operations(Resource::topic(name));
    }
    response.topics.extend(denied);
    response
}

/// Lists at most `room` partitions of `topics`, which begin at or after the topic of `start`.
fn page<'a>(
    topics: impl Iterator<Item = (&'a str, Option<&'a Arc<Topic>>)>,
    start: (&str, i32),
    mut room: i32,
) -> DescribeTopicPartitionsResponse {
    let mut response = DescribeTopicPartitionsResponse::default();
    let cursor = |name, index| {
        Cursor::default().with_topic_name(topic_name(name)).with_partition_index(index)
    };
    for (name, topic) in topics {
        if room == 0 {
            return response.with_next_cursor(Some(cursor(name, 0)));
        }
        let Some(topic) = topic else {
            response.topics.push(failed(name, metadata::missing(name)));
            continue;
        };
        let count = topic.partition_count();
        let first = if name == start.0 { start.1.min(count) } else { 0 };
        let end = first + room.min(count - first);
        response.topics.push(described(topic, first..end));
        if end < count {
            return response.with_next_cursor(Some(cursor(name, end)));
        }
        room -= end - first;
    }
    response
}

fn described(topic: &Topic, indexes: Range<i32>) -> TopicEntry {
    let partition = |index: i32| {
        PartitionEntry::default()
            .with_partition_index(index)
            .with_leader_id(NODE)
            .with_leader_epoch(topic.partitions[index as usize].leader_epoch)
            .with_replica_nodes(vec![NODE])
            .with_isr_nodes(vec![NODE])
            .with_eligible_leader_replicas(Some(Vec::new()))
            .with_last_known_elr(Some(Vec::new()))
    };
    TopicEntry::default()
        .with_name(Some(topic_name(&topic.name)))
        .with_topic_id(topic.id)
        .with_is_internal(topic.is_internal())
        .with_partitions(indexes.map(partition).collect())
}

fn failed(name: &str, error: ResponseError) -> TopicEntry {
    TopicEntry::default().with_name(Some(topic_name(name))).with_error_code(error.code())
}
