//! ListOffsets and OffsetForLeaderEpoch, which both ask partitions for one offset each.

use std::collections::HashMap;
use std::sync::Arc;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::list_offsets_response::{
    ListOffsetsPartitionResponse, ListOffsetsTopicResponse,
};
use kafka_protocol::messages::offset_for_leader_epoch_response::{
    EpochEndOffset, OffsetForLeaderTopicResult,
};
use kafka_protocol::messages::{
    ListOffsetsRequest, ListOffsetsResponse, OffsetForLeaderEpochRequest,
    OffsetForLeaderEpochResponse,
};

use super::distinct;
use crate::auth::{Operation, Resource};
use crate::broker::{FoundOffset, OffsetQuery};
use crate::catalog::{Snapshot, Topic};
use crate::kafka::{Context, errors};

const READ_COMMITTED: i8 = 1;

// ListOffsets timestamps with a meaning of their own.
const LATEST: i64 = -1;
const EARLIEST: i64 = -2;
const HIGHEST_TIMESTAMP: i64 = -3;
const EARLIEST_LOCAL: i64 = -4;
const LATEST_TIERED: i64 = -5;
const EARLIEST_PENDING_UPLOAD: i64 = -6;

/// A question for a partition, or `None` if the answer is known to be "no such offset".
type Lookup = Result<Option<(Arc<Topic>, i32, OffsetQuery)>, ResponseError>;
type Answer = Result<Option<FoundOffset>, ResponseError>;

pub async fn list(context: &Context<'_>, request: ListOffsetsRequest) -> ListOffsetsResponse {
    let lookups = list_lookups(context, &request);
    let answers = if request.isolation_level == READ_COMMITTED {
        find_committed(context, lookups).await
    } else {
        find(context, lookups).await
    };
    let mut answers = answers.into_iter();
    let topics = request.topics.into_iter().map(|topic| {
        let answered = topic.partitions.iter().zip(&mut answers);
        let partitions =
            distinct(answered, |(asked, _)| asked.partition_index).map(|(asked, answer)| {
                let entry = ListOffsetsPartitionResponse::default()
                    .with_partition_index(asked.partition_index);
                match answer {
                    Ok(Some(found)) => entry
                        .with_offset(found.offset)
                        .with_timestamp(found.timestamp)
                        .with_leader_epoch(if context.version >= 4 {
                            found.leader_epoch
                        } else {
                            -1
                        }),
                    Ok(None) => entry,
                    Err(error) => entry.with_error_code(error.code()),
                }
            });
        ListOffsetsTopicResponse::default()
            .with_partitions(partitions.collect())
            .with_name(topic.name)
    });
    ListOffsetsResponse::default().with_topics(topics.collect())
}

/// The stable offset stands for the latest, and hides the records from it on.
async fn find_committed(context: &Context<'_>, mut lookups: Vec<Lookup>) -> Vec<Answer> {
    let mut limits = lookups.clone();
    for (lookup, limit) in lookups.iter_mut().zip(&mut limits) {
        match (lookup, limit) {
            (
                Ok(Some((.., OffsetQuery::Time(_) | OffsetQuery::HighestTimestamp))),
                Ok(Some((.., query))),
            ) => *query = OffsetQuery::Stable,
            (lookup, limit) => {
                *limit = Ok(None);
                if let Ok(Some((.., query @ OffsetQuery::Latest))) = lookup {
                    *query = OffsetQuery::Stable;
                }
            }
        }
    }
    let (limits, answers) = (find(context, limits).await, find(context, lookups).await);
    let within = |(answer, limit): (Answer, Answer)| {
        let (found, limit) = (answer?, limit?);
        Ok(found.filter(|found| limit.is_none_or(|limit| found.offset < limit.offset)))
    };
    answers.into_iter().zip(limits).map(within).collect()
}

fn list_lookups(context: &Context<'_>, request: &ListOffsetsRequest) -> Vec<Lookup> {
    let catalog = context.broker.catalog();
    let mut mentions: HashMap<&str, HashMap<i32, usize>> = HashMap::new();
    for topic in &request.topics {
        let mentions = mentions.entry(&topic.name).or_default();
        for asked in &topic.partitions {
            *mentions.entry(asked.partition_index).or_default() += 1;
        }
    }
    let mut lookups = Vec::new();
    for topic in &request.topics {
        let mentions = &mentions[topic.name.as_str()];
        let verdict = context.require(Operation::Describe, Resource::topic(&topic.name));
        lookups.extend(topic.partitions.iter().map(|asked| {
            verdict?;
            let index = asked.partition_index;
            if mentions[&index] > 1 {
                return Err(ResponseError::InvalidRequest);
            }
            let query = timestamp_query(asked.timestamp, context.version)?;
            let topic = led_topic(&catalog, &topic.name, index, asked.current_leader_epoch)?;
            Ok(query.map(|query| (topic, index, query)))
        }));
    }
    lookups
}

fn timestamp_query(timestamp: i64, version: i16) -> Result<Option<OffsetQuery>, ResponseError> {
    match (timestamp, version) {
        (0.., _) => Ok(Some(OffsetQuery::Time(timestamp))),
        (LATEST, _) => Ok(Some(OffsetQuery::Latest)),
        (EARLIEST, _) | (EARLIEST_LOCAL, 8..) => Ok(Some(OffsetQuery::Earliest)),
        (HIGHEST_TIMESTAMP, 7..) => Ok(Some(OffsetQuery::HighestTimestamp)),
        // There is no tiered storage.
        (LATEST_TIERED, 9..) | (EARLIEST_PENDING_UPLOAD, 11..) => Ok(None),
        _ => Err(ResponseError::UnsupportedVersion),
    }
}

pub async fn for_leader_epoch(
    context: &Context<'_>,
    request: OffsetForLeaderEpochRequest,
) -> OffsetForLeaderEpochResponse {
    let catalog = context.broker.catalog();
    let mut lookups = Vec::new();
    let is_as_a_broker = context.may(Operation::ClusterAction, Resource::CLUSTER);
    for topic in &request.topics {
        let verdict = match is_as_a_broker {
            true => Ok(()),
            false => context.require(Operation::Describe, Resource::topic(&topic.topic)),
        };
        lookups.extend(topic.partitions.iter().map(|asked| {
            verdict?;
            let (index, epoch) = (asked.partition, asked.leader_epoch);
            let topic = led_topic(&catalog, &topic.topic, index, asked.current_leader_epoch)?;
            Ok((epoch != -1).then_some((topic, index, OffsetQuery::EndOfEpoch(epoch))))
        }));
    }
    let mut answers = find(context, lookups).await.into_iter();
    let topics = request.topics.into_iter().map(|topic| {
        let partitions = topic.partitions.iter().zip(&mut answers).map(|(asked, answer)| {
            let entry = EpochEndOffset::default().with_partition(asked.partition);
            match answer {
                Ok(Some(end)) => {
                    entry.with_leader_epoch(end.leader_epoch).with_end_offset(end.offset)
                }
                Ok(None) => entry,
                Err(error) => entry.with_error_code(error.code()),
            }
        });
        OffsetForLeaderTopicResult::default()
            .with_partitions(partitions.collect())
            .with_topic(topic.topic)
    });
    OffsetForLeaderEpochResponse::default().with_topics(topics.collect())
}

/// The topic, if the partition exists and is at the leader epoch that the client believes.
fn led_topic(
    catalog: &Snapshot,
    name: &str,
    index: i32,
    claimed_epoch: i32,
) -> Result<Arc<Topic>, ResponseError> {
    let topic = catalog.by_name(name).ok_or(ResponseError::UnknownTopicOrPartition)?;
    let placement = topic.partition(index).ok_or(ResponseError::UnknownTopicOrPartition)?;
    errors::check_leader_epoch(placement.leader_epoch, claimed_epoch)?;
    Ok(topic.clone())
}

/// One answer for each lookup, in order, from a single call to the broker.
async fn find(context: &Context<'_>, lookups: Vec<Lookup>) -> Vec<Answer> {
    let mut answers: Vec<Answer> = Vec::with_capacity(lookups.len());
    let (mut positions, mut queries) = (Vec::new(), Vec::new());
    for (position, lookup) in lookups.into_iter().enumerate() {
        answers.push(lookup.map(|query| {
            positions.extend(query.is_some().then_some(position));
            queries.extend(query);
            None
        }));
    }
    let results = context.broker.find_offsets(context.caller, queries).await;
    for (position, result) in positions.into_iter().zip(results) {
        answers[position] = result.map_err(|error| errors::read_error(&error));
    }
    answers
}
