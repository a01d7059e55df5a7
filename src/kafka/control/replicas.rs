//! Where partitions lie: DescribeLogDirs and ListPartitionReassignments.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_log_dirs_response::{
    DescribeLogDirsPartition, DescribeLogDirsResult, DescribeLogDirsTopic,
};
use kafka_protocol::messages::{
    DescribeLogDirsRequest, DescribeLogDirsResponse, ListPartitionReassignmentsRequest,
    ListPartitionReassignmentsResponse,
};

use super::{text, topic_name};
use crate::catalog::{Snapshot, Topic};
use crate::kafka::Context;

pub async fn describe_log_dirs(
    context: &Context<'_>,
    request: DescribeLogDirsRequest,
) -> DescribeLogDirsResponse {
    let (path, space) = context.broker.data_dir(context.caller).await;
    let result = DescribeLogDirsResult::default().with_log_dir(text(&path.to_string_lossy()));
    let result = match space {
        Ok(space) => result
            .with_total_bytes(signed(space.total))
            .with_usable_bytes(signed(space.free))
            .with_topics(measure(context, &request).await),
        Err(_) => result.with_error_code(ResponseError::KafkaStorageError.code()),
    };
    DescribeLogDirsResponse::default().with_results(vec![result])
}

async fn measure(
    context: &Context<'_>,
    request: &DescribeLogDirsRequest,
) -> Vec<DescribeLogDirsTopic> {
    let catalog = context.broker.catalog();
    let wanted = existing(&catalog, request);
    let partitions =
        wanted.iter().flat_map(|(topic, indexes)| indexes.iter().map(move |&at| (*topic, at)));
    let mut sizes = context.broker.partition_sizes(context.caller, partitions).await.into_iter();
    let describe = |(topic, indexes): &(&Arc<Topic>, Vec<i32>)| {
        // A topic that was deleted meanwhile is left out, like any other that does not exist.
        let partitions = indexes.iter().zip(&mut sizes).filter_map(|(&index, size)| {
            let partition = DescribeLogDirsPartition::default().with_partition_index(index);
            Some(partition.with_partition_size(signed(size.ok()?)))
        });
        let described = DescribeLogDirsTopic::default().with_name(topic_name(&topic.name));
        described.with_partitions(partitions.collect())
    };
    wanted.iter().map(describe).filter(|topic| !topic.partitions.is_empty()).collect()
}

/// The partitions that the request names and that exist, each once.
fn existing<'a>(
    catalog: &'a Snapshot,
    request: &DescribeLogDirsRequest,
) -> Vec<(&'a Arc<Topic>, Vec<i32>)> {
    let Some(asked) = &request.topics else {
        let whole = |topic: &'a Arc<Topic>| (topic, (0..topic.partition_count()).collect());
        return catalog.topics().map(whole).collect();
    };
    let mut by_name = BTreeMap::<&str, BTreeSet<i32>>::new();
    for asked in asked {
        by_name.entry(asked.topic.as_str()).or_default().extend(&asked.partitions);
    }
    let find = |(name, indexes): (&str, BTreeSet<i32>)| {
        let topic = catalog.by_name(name)?;
        Some((topic, indexes.range(0..topic.partition_count()).copied().collect()))
    };
    by_name.into_iter().filter_map(find).collect()
}

fn signed(bytes: u64) -> i64 {
    i64::try_from(bytes).unwrap_or(i64::MAX)
}

/// With one node, no partition is ever on its way to another.
pub async fn list_reassignments(
    _: &Context<'_>,
    _: ListPartitionReassignmentsRequest,
) -> ListPartitionReassignmentsResponse {
    ListPartitionReassignmentsResponse::default().with_error_message(None)
}
