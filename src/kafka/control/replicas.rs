//! Where partitions lie: DescribeLogDirs, AlterReplicaLogDirs, and reassignments between nodes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::alter_partition_reassignments_request::{
    ReassignablePartition, ReassignableTopic,
};
use kafka_protocol::messages::alter_partition_reassignments_response::{
    ReassignablePartitionResponse, ReassignableTopicResponse,
};
use kafka_protocol::messages::alter_replica_log_dirs_response::{
    AlterReplicaLogDirPartitionResult, AlterReplicaLogDirTopicResult,
};
use kafka_protocol::messages::describe_log_dirs_response::{
    DescribeLogDirsPartition, DescribeLogDirsResult, DescribeLogDirsTopic,
};
use kafka_protocol::messages::{
    AlterPartitionReassignmentsRequest, AlterPartitionReassignmentsResponse,
    AlterReplicaLogDirsRequest, AlterReplicaLogDirsResponse, DescribeLogDirsRequest,
    DescribeLogDirsResponse, ListPartitionReassignmentsRequest, ListPartitionReassignmentsResponse,
};

use super::refusal::{Refusal, with_outcome};
use super::{text, topic_name};
use crate::broker::{DiskError, DiskState, LogDir, MoveError, StoredCopy};
use crate::catalog::{Snapshot, Topic, check_nodes};
use crate::kafka::Context;
use crate::stats::EventKind;

const FIRST_VERSION_WITH_CORDONS: i16 = 5;

pub async fn describe_log_dirs(
    context: &Context<'_>,
    request: DescribeLogDirsRequest,
) -> DescribeLogDirsResponse {
    let catalog = context.broker.catalog();
    let dirs = context.broker.log_dirs(existing(&catalog, &request), request.topics.is_some());
    let describe = |dir: LogDir| {
        let result =
            DescribeLogDirsResult::default().with_log_dir(text(&dir.path.to_string_lossy()));
        if !dir.state.is_up() {
            return result.with_error_code(ResponseError::KafkaStorageError.code());
        }
        result
            .with_total_bytes(signed(dir.space.total))
            .with_usable_bytes(signed(dir.space.free))
            .with_is_cordoned(
                dir.state == DiskState::Draining && context.version >= FIRST_VERSION_WITH_CORDONS,
            )
            .with_topics(
                dir.copies.chunk_by(|a, b| a.topic.id == b.topic.id).map(describe_topic).collect(),
            )
    };
    DescribeLogDirsResponse::default().with_results(dirs.await.into_iter().map(describe).collect())
}

fn describe_topic(copies: &[StoredCopy]) -> DescribeLogDirsTopic {
    let partition = |copy: &StoredCopy| {
        DescribeLogDirsPartition::default()
            .with_partition_index(copy.partition)
            .with_partition_size(signed(copy.size_bytes))
            .with_offset_lag(copy.offsets_lacking.unwrap_or(0))
            .with_is_future_key(copy.offsets_lacking.is_some())
    };
    let described = DescribeLogDirsTopic::default().with_name(topic_name(&copies[0].topic.name));
    described.with_partitions(copies.iter().map(partition).collect())
}

/// The partitions that the request names and that exist, each once.
fn existing<'a>(
    catalog: &'a Snapshot,
    request: &DescribeLogDirsRequest,
) -> Vec<(&'a Arc<Topic>, i32)> {
    let Some(asked) = &request.topics else {
        let whole = |topic: &'a Arc<Topic>| (0..topic.partition_count()).map(move |at| (topic, at));
        return catalog.topics().flat_map(whole).collect();
    };
    let named = asked
        .iter()
        .flat_map(|asked| asked.partitions.iter().map(|&at| (asked.topic.as_str(), at)));
    let find = |(name, at)| Some((having(catalog, name, at)?, at));
    BTreeSet::from_iter(named).into_iter().filter_map(find).collect()
}

fn having<'a>(catalog: &'a Snapshot, name: &str, partition: i32) -> Option<&'a Arc<Topic>> {
    catalog.by_name(name).filter(|topic| topic.partition(partition).is_some())
}

fn signed(bytes: u64) -> i64 {
    i64::try_from(bytes).unwrap_or(i64::MAX)
}

pub async fn alter_log_dirs(
    context: &Context<'_>,
    request: AlterReplicaLogDirsRequest,
) -> AlterReplicaLogDirsResponse {
    // As in Kafka, a partition that is named twice goes where it is named last.
    let mut wishes = BTreeMap::<&str, BTreeMap<i32, usize>>::new();
    for (place, dir) in request.dirs.iter().enumerate() {
        for topic in dir.topics.iter().filter(|topic| !topic.partitions.is_empty()) {
            wishes
                .entry(topic.name.as_str())
                .or_default()
                .extend(topic.partitions.iter().map(|&at| (at, place)));
        }
    }
    let mut results = Vec::new();
    for (name, places) in wishes {
        let (mut by_dir, mut outcomes) = (BTreeMap::<usize, Vec<i32>>::new(), Vec::new());
        places.into_iter().for_each(|(at, place)| by_dir.entry(place).or_default().push(at));
        for (place, partitions) in by_dir {
            outcomes.extend(
                move_partitions(context, name, partitions, &request.dirs[place].path).await,
            );
        }
        let result = |(at, error): (i32, Option<ResponseError>)| {
            let result = AlterReplicaLogDirPartitionResult::default().with_partition_index(at);
            result.with_error_code(error.map_or(0, |error| error.code()))
        };
        let topic = AlterReplicaLogDirTopicResult::default().with_topic_name(topic_name(name));
        results.push(topic.with_partitions(outcomes.into_iter().map(result).collect()));
        tokio::task::yield_now().await;
    }
    AlterReplicaLogDirsResponse::default().with_results(results)
}

async fn move_partitions(
    context: &Context<'_>,
    name: &str,
    partitions: Vec<i32>,
    dir: &str,
) -> Vec<(i32, Option<ResponseError>)> {
    let (broker, catalog) = (context.broker, context.broker.catalog());
    let disk = match broker.find_dir(dir.as_ref()) {
        Ok(disk) => disk,
        Err(error) => {
            let error = Some(move_error(&error));
            return partitions.into_iter().map(|at| (at, error)).collect();
        }
    };
    let (known, unknown): (Vec<_>, Vec<_>) =
        partitions.into_iter().partition(|&at| having(&catalog, name, at).is_some());
    let moved = match catalog.by_name(name).filter(|_| !known.is_empty()) {
        Some(topic) => broker.move_to_dir(topic, known.clone(), disk).await,
        None => Ok(()),
    };
    if let Err(MoveError::Refused(cause)) = &moved {
        // The reply has no room for it.
        broker.stats().report(
            EventKind::Refused,
            format_args!("a move of topic {name:?} was refused: {cause}"),
        );
    }
    let error = moved.as_ref().err().map(move_error);
    let unknown = unknown.into_iter().map(|at| (at, Some(ResponseError::UnknownTopicOrPartition)));
    known.into_iter().map(|at| (at, error)).chain(unknown).collect()
}

fn move_error(error: &MoveError) -> ResponseError {
    match error {
        MoveError::NoSuchDir => ResponseError::LogDirNotFound,
        MoveError::Refused(DiskError::Refused(_)) => ResponseError::InvalidReplicaAssignment,
        MoveError::DirIsDown | MoveError::Refused(_) => ResponseError::KafkaStorageError,
    }
}

/// The only assignment that can be asked for is the one that every partition has.
pub async fn alter_reassignments(
    context: &Context<'_>,
    request: AlterPartitionReassignmentsRequest,
) -> AlterPartitionReassignmentsResponse {
    let catalog = context.broker.catalog();
    reassigned(&request, |name, asked| check_reassignment(&catalog, name, asked))
}

pub fn reassigned(
    request: &AlterPartitionReassignmentsRequest,
    outcome: impl Fn(&str, &ReassignablePartition) -> Result<(), Refusal>,
) -> AlterPartitionReassignmentsResponse {
    let answer = |topic: &ReassignableTopic| {
        let answer = |asked: &ReassignablePartition| {
            let entry = ReassignablePartitionResponse::default()
                .with_partition_index(asked.partition_index);
            with_outcome!(entry, outcome(&topic.name, asked))
        };
        let partitions = topic.partitions.iter().map(answer).collect();
        ReassignableTopicResponse::default()
            .with_name(topic.name.clone())
            .with_partitions(partitions)
    };
    AlterPartitionReassignmentsResponse::default()
        .with_error_message(None)
        .with_allow_replication_factor_change(request.allow_replication_factor_change)
        .with_responses(request.topics.iter().map(answer).collect())
}

fn check_reassignment(
    catalog: &Snapshot,
    name: &str,
    asked: &ReassignablePartition,
) -> Result<(), Refusal> {
    if having(catalog, name, asked.partition_index).is_none() {
        return Err(Refusal::new(ResponseError::UnknownTopicOrPartition, "no such partition"));
    }
    match &asked.replicas {
        Some(nodes) => Ok(check_nodes(&Vec::from_iter(nodes.iter().map(|node| node.0)))?),
        None => Err(Refusal::new(ResponseError::NoReassignmentInProgress, "nothing to cancel")),
    }
}

/// With one node, no partition is ever on its way to another.
pub async fn list_reassignments(
    _: &Context<'_>,
    _: ListPartitionReassignmentsRequest,
) -> ListPartitionReassignmentsResponse {
    ListPartitionReassignmentsResponse::default().with_error_message(None)
}
