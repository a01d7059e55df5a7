//! OffsetCommit, in two stages so that a connection can have many in flight.

use std::task::{Poll, ready};
use std::time::Instant;

use bytes::{Bytes, BytesMut};
use futures_util::future::LocalBoxFuture;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::offset_commit_response::{
    OffsetCommitResponsePartition, OffsetCommitResponseTopic,
};
use kafka_protocol::messages::{ApiKey, OffsetCommitRequest, OffsetCommitResponse, TopicName};

use super::{TOPIC_IDS_SINCE, find_partition, find_topic, group_error, identity, kept};
use crate::auth::Operation;
use crate::broker::{Caller, Reservation};
use crate::catalog::Topic;
use crate::group::{Commit, GroupError, Offset};
use crate::kafka::Context;
use crate::kafka::control::reply;
use crate::kafka::control::rights::Guarded;
use crate::stats::Stats;
use crate::wire::{Malformed, RequestHeader};

const MEMBER_EPOCHS_SINCE: i16 = 9;
/// Kafka's default for `offset.metadata.max.bytes`.
const METADATA_BYTES_MAX: usize = 4096;
const TOO_LARGE: ResponseError = ResponseError::OffsetMetadataTooLarge;
/// What a topic or a partition costs until its reply is sent, besides its text.
const ENTRY_BYTES: usize = 128;

/// A commit that has been handed to its group.
pub struct InFlight {
    correlation_id: i32,
    version: i16,
    started: Instant,
    /// As it will be if the group takes the commit.
    response: OffsetCommitResponse,
    /// `None` if nothing of the request is for the group.
    pending: Option<LocalBoxFuture<'static, Result<(), GroupError>>>,
    _memory: Reservation,
}

pub async fn begin(
    context: &Context<'_>,
    header: &RequestHeader,
    mut body: Bytes,
    mut memory: Reservation,
) -> Result<InFlight, Malformed> {
    let (started, RequestHeader { version, correlation_id, .. }) = (Instant::now(), header);
    let request: OffsetCommitRequest = context.decode(&mut body)?;
    let group = kept(&request.group_id)?;
    let (commit, response) = match request.denial(context) {
        Some(denial) => (Commit::default(), denial),
        None => read(context, request)?,
    };
    let partitions = || response.topics.iter().flat_map(|topic| &topic.partitions);
    memory.grow((response.topics.len() + partitions().count()) * ENTRY_BYTES);
    let pending = match partitions().any(|partition| is_for_the_group(partition.error_code)) {
        true => Some(context.broker.begin_commit(group, commit).await),
        false => None,
    };
    let (version, correlation_id) = (*version, *correlation_id);
    Ok(InFlight { correlation_id, version, started, response, pending, _memory: memory })
}

fn read(
    context: &Context<'_>,
    request: OffsetCommitRequest,
) -> Result<(Commit, OffsetCommitResponse), Malformed> {
    let (catalog, version) = (context.broker.catalog(), context.version);
    let epoch = request.generation_id_or_member_epoch;
    let mut commit = Commit {
        identity: identity(&request.member_id, &request.group_instance_id, epoch)?,
        knows_member_epochs: version >= MEMBER_EPOCHS_SINCE,
        retention_ms: Some(request.retention_time_ms).filter(|&ms| ms != -1),
        offsets: Vec::with_capacity(request.topics.iter().map(|t| t.partitions.len()).sum()),
        transaction: None,
    };
    let mut topics = Vec::with_capacity(request.topics.len());
    for entry in request.topics {
        let key = (version >= TOPIC_IDS_SINCE, entry.name.as_str(), entry.topic_id);
        let topic = find_topic(context, &catalog, key, Operation::Read);
        let mut partitions = Vec::with_capacity(entry.partitions.len());
        for asked in entry.partitions {
            let metadata = asked.committed_metadata.as_deref().unwrap_or_default().to_owned();
            let offset = Offset {
                offset: asked.committed_offset,
                leader_epoch: asked.committed_leader_epoch,
                metadata,
            };
            let error_code = take_offset(&mut commit, topic, asked.partition_index, offset);
            partitions.push(
                OffsetCommitResponsePartition::default()
                    .with_partition_index(asked.partition_index)
                    .with_error_code(error_code),
            );
        }
        topics.push(
            OffsetCommitResponseTopic::default()
                .with_name(TopicName(kept(&entry.name)?.into()))
                .with_topic_id(entry.topic_id)
                .with_partitions(partitions),
        );
    }
    Ok((commit, OffsetCommitResponse::default().with_topics(topics)))
}

/// Adds the offset to `commit`, or returns the code of its refusal.
pub(super) fn take_offset(
    commit: &mut Commit,
    topic: Result<&Topic, ResponseError>,
    index: i32,
    offset: Offset,
) -> i16 {
    match topic.and_then(|topic| find_partition(topic, index)) {
        Err(error) => error.code(),
        Ok(_) if offset.metadata.len() > METADATA_BYTES_MAX => TOO_LARGE.code(),
        Ok(partition) => {
            commit.offsets.push((partition, offset));
            0
        }
    }
}

/// The group's refusal comes before that of the metadata, and after that of an unknown partition.
pub(super) fn is_for_the_group(code: i16) -> bool {
    [0, TOO_LARGE.code()].contains(&code)
}

impl InFlight {
    /// Appends the reply to `out` once the offsets are durable or refused.
    pub fn poll(
        &mut self,
        context: &mut std::task::Context<'_>,
        stats: &Stats,
        caller: &Caller,
        out: &mut BytesMut,
    ) -> Poll<Result<(), Malformed>> {
        if let Some(pending) = &mut self.pending
            && let Err(error) = ready!(pending.as_mut().poll(context))
        {
            let partitions = self.response.topics.iter_mut().flat_map(|t| &mut t.partitions);
            for partition in partitions.filter(|partition| is_for_the_group(partition.error_code)) {
                partition.error_code = group_error(&error).code();
            }
        }
        stats.requests(ApiKey::OffsetCommit as i16).record(self.started.elapsed());
        Poll::Ready(reply::send(
            stats,
            caller,
            out,
            self.correlation_id,
            self.version,
            &self.response,
        ))
    }
}
