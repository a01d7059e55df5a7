//! Writing to and reading from partitions. Each call takes and returns a map by partition.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::{
    FetchRequest, FetchResponse, InitProducerIdRequest, ListOffsetsRequest, ListOffsetsResponse,
    ProduceRequest, ProduceResponse, TopicName, TransactionalId,
};

use super::{Aborted, Client, ClientError, Topic, text};

// The Java consumer's `fetch.max.bytes` and `max.partition.fetch.bytes`.
const FETCH_BYTES_MAX: i32 = 50 << 20;
const PARTITION_FETCH_BYTES_MAX: i32 = 1 << 20;

/// With this and a sequence number in its header, a batch that is sent twice is stored once.
#[derive(Clone, Copy, Debug)]
pub struct ProducerId {
    pub id: i64,
    pub epoch: i16,
}

/// The sequence number after a batch of `records`. It wraps from `i32::MAX` to 0.
pub fn next_sequence(base_sequence: i32, records: usize) -> i32 {
    base_sequence.wrapping_add(records as i32) & i32::MAX
}

#[derive(Clone, Copy, Debug)]
pub enum Position {
    Earliest,
    Latest,
    /// The first record of the oldest open transaction, or else the end.
    Stable,
    /// The first record stamped at or after this many milliseconds since 1970.
    Time(i64),
}

pub struct Fetched {
    /// Whole batches, perhaps followed by part of one. The first may start before the offset.
    pub records: Bytes,

    pub aborted: Aborted,
}

/// A fetch of `(partition, offset)` pairs with the Java consumer's default sizes and no session.
pub fn fetch_request(
    topic: &Topic,
    offsets: impl Iterator<Item = (i32, i64)>,
    wait: Duration,
) -> FetchRequest {
    let partitions: Vec<_> = offsets
        .map(|(partition, offset)| {
            FetchPartition::default()
                .with_partition(partition)
                .with_fetch_offset(offset)
                .with_partition_max_bytes(PARTITION_FETCH_BYTES_MAX)
        })
        .collect();
    let topics = (!partitions.is_empty()).then(|| {
        FetchTopic::default()
            .with_topic(topic.name.clone())
            .with_topic_id(topic.id)
            .with_partitions(partitions)
    });
    FetchRequest::default()
        .with_max_wait_ms(wait.as_millis() as i32)
        .with_min_bytes(1)
        .with_max_bytes(FETCH_BYTES_MAX)
        .with_topics(topics.into_iter().collect())
}

/// With `acks=all`. The batches of one topic must follow each other.
pub fn produce_request<'a>(
    transactional_id: Option<&str>,
    timeout: Duration,
    batches: impl IntoIterator<Item = (&'a Topic, i32, Bytes)>,
) -> ProduceRequest {
    let mut topics = Vec::<TopicProduceData>::new();
    for (topic, index, batch) in batches {
        if topics.last().is_none_or(|last| last.name != topic.name) {
            let named = TopicProduceData::default().with_name(topic.name.clone());
            topics.push(named.with_topic_id(topic.id));
        }
        let data = PartitionProduceData::default().with_index(index).with_records(Some(batch));
        topics.last_mut().expect("it was just added").partition_data.push(data);
    }
    ProduceRequest::default()
        .with_transactional_id(transactional_id.map(|id| TransactionalId(text(id))))
        .with_acks(-1)
        .with_timeout_ms(timeout.as_millis() as i32)
        .with_topic_data(topics)
}

/// Each partition's base offset. `only` names the topic, which the newest replies do not.
pub fn produce_outcomes(
    reply: ProduceResponse,
    only: Option<&TopicName>,
) -> impl Iterator<Item = (TopicName, i32, Result<i64, ClientError>)> {
    reply.responses.into_iter().flat_map(move |topic| {
        let name = only.cloned().unwrap_or(topic.name);
        topic.partition_responses.into_iter().map(move |answer| {
            let action = || format!("write to partition {} of {:?}", answer.index, name.as_str());
            let detail = answer.record_errors.first().map(|bad| &bad.batch_index_error_message);
            let message = detail.unwrap_or(&answer.error_message).as_ref();
            let checked = ClientError::check(answer.error_code, message, action);
            (name.clone(), answer.index, checked.map(|()| answer.base_offset))
        })
    })
}

impl Client {
    pub async fn new_producer_id(&mut self) -> Result<ProducerId, ClientError> {
        let ask = async |client: &mut Client| {
            let request = InitProducerIdRequest::default().with_transactional_id(None);
            let reply = client.call_any(|_| request).await?;
            ClientError::check(reply.error_code, None, || "get a producer id".into())?;
            Ok(ProducerId { id: reply.producer_id.0, epoch: reply.producer_epoch })
        };
        self.retry(ask).await
    }

    /// Writes one batch to each partition with `acks=all` and returns their base offsets.
    /// Retries can duplicate a batch unless it carries a [`ProducerId`].
    pub async fn produce(
        &mut self,
        topic: &mut Topic,
        batches: BTreeMap<i32, Bytes>,
    ) -> Result<BTreeMap<i32, i64>, ClientError> {
        self.produce_as(None, topic, batches).await
    }

    pub(super) async fn produce_as(
        &mut self,
        transactional_id: Option<&TransactionalId>,
        topic: &mut Topic,
        batches: BTreeMap<i32, Bytes>,
    ) -> Result<BTreeMap<i32, i64>, ClientError> {
        let (id, timeout) = (transactional_id.map(|id| id.as_str()), self.terms.timeout);
        let build = |topic: &Topic, batches: &[(i32, &Bytes)]| {
            let batches = batches.iter().map(|&(index, batch)| (topic, index, batch.clone()));
            produce_request(id, timeout, batches)
        };
        let split = |topic: &Topic, reply| {
            let outcomes = produce_outcomes(reply, Some(&topic.name));
            Ok(outcomes.map(|(_, index, outcome)| (index, outcome)).collect())
        };
        self.call_leaders(topic, batches, build, split).await
    }

    /// Reads from each partition's offset. Each leader waits up to `wait` for a first record.
    pub async fn fetch(
        &mut self,
        topic: &mut Topic,
        offsets: BTreeMap<i32, i64>,
        wait: Duration,
    ) -> Result<BTreeMap<i32, Fetched>, ClientError> {
        let (wait, isolation) = (wait.min(self.terms.timeout / 2), self.reads_committed.into());
        let build = |topic: &Topic, offsets: &[(i32, &i64)]| {
            // A broker fills its reply in order, so a fixed order would starve the last partitions.
            let (front, back) = offsets.split_at(fastrand::usize(..offsets.len()));
            fetch_request(topic, back.iter().chain(front).map(|&(index, &at)| (index, at)), wait)
                .with_isolation_level(isolation)
        };
        let split = |topic: &Topic, reply: FetchResponse| {
            ClientError::check(reply.error_code, None, || {
                format!("read {:?}", topic.name.as_str())
            })?;
            let answers = reply.responses.into_iter().flat_map(|each| each.partitions);
            let answers = answers.map(|answer| {
                let action = || format!("read {}", topic.describe(answer.partition_index));
                let aborted = answer.aborted_transactions.iter().flatten();
                let fetched = Fetched {
                    aborted: Aborted::new(aborted.map(|one| (one.first_offset, one.producer_id.0))),
                    records: answer.records.unwrap_or_default(),
                };
                let checked = ClientError::check(answer.error_code, None, action);
                (answer.partition_index, checked.map(|()| fetched))
            });
            Ok(answers.collect())
        };
        self.call_leaders(topic, offsets, build, split).await
    }

    /// The offset at `position` in each partition: -1 where no record is as late as a time.
    pub async fn list_offsets(
        &mut self,
        topic: &mut Topic,
        partitions: impl IntoIterator<Item = i32>,
        position: Position,
    ) -> Result<BTreeMap<i32, i64>, ClientError> {
        let timeout_ms = self.timeout_ms();
        let timestamp = match position {
            Position::Earliest => -2,
            Position::Latest | Position::Stable => -1,
            Position::Time(ms) => ms.max(0),
        };
        let build = |topic: &Topic, partitions: &[(i32, &())]| {
            let partitions = partitions.iter().map(|&(index, _)| {
                ListOffsetsPartition::default()
                    .with_partition_index(index)
                    .with_timestamp(timestamp)
            });
            let asked = ListOffsetsTopic::default()
                .with_name(topic.name.clone())
                .with_partitions(partitions.collect());
            ListOffsetsRequest::default()
                .with_replica_id((-1).into())
                .with_isolation_level(matches!(position, Position::Stable).into())
                .with_timeout_ms(timeout_ms)
                .with_topics(vec![asked])
        };
        let split = |topic: &Topic, reply: ListOffsetsResponse| {
            let answers = reply.topics.into_iter().flat_map(|each| each.partitions).map(|answer| {
                let index = answer.partition_index;
                let action = || format!("find an offset in {}", topic.describe(index));
                (index, ClientError::check(answer.error_code, None, action).map(|()| answer.offset))
            });
            Ok(answers.collect())
        };
        let asks = partitions.into_iter().map(|partition| (partition, ())).collect();
        self.call_leaders(topic, asks, build, split).await
    }
}
