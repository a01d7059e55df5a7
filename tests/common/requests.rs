//! Builders for the common requests, and the everyday calls made of them.

use std::ops::ControlFlow;

use bytes::Bytes;
use kafka_protocol::messages::create_topics_request::{CreatableTopic, CreatableTopicConfig};
use kafka_protocol::messages::elect_leaders_request::TopicPartitions;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::fetch_response::PartitionData;
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::list_offsets_response::ListOffsetsPartitionResponse;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::produce_response::PartitionProduceResponse;
use kafka_protocol::messages::{
    CreateTopicsRequest, DescribeGroupsRequest, DescribeQuorumRequest, ElectLeadersRequest,
    FetchRequest, FindCoordinatorRequest, GroupId, InitProducerIdRequest, ListOffsetsRequest,
    ListTransactionsRequest, ProduceRequest, TopicName,
};
use kafka_protocol::protocol::StrBytes;
use uuid::Uuid;
use weirlog::record::{self, Codec};

use super::{Connection, wait_for};

/// The newest version of Produce and of Fetch that names a topic, rather than giving its id.
pub const BY_NAME: i16 = 12;
pub const LATEST: i64 = -1;
pub const EARLIEST: i64 = -2;

/// Carries both a name and an id, so that a request for it can go at any version.
#[derive(Clone, Debug)]
pub struct Topic {
    pub name: TopicName,
    pub id: Uuid,
}

impl Topic {
    /// For a topic made elsewhere, or one that does not exist. Its id matches no topic.
    pub fn named(name: &str) -> Topic {
        Topic { name: TopicName(text(name)), id: Uuid::new_v4() }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    pub offset: i64,
    pub timestamp: i64,
    pub key: Option<Vec<u8>>,
    pub value: Option<Vec<u8>>,
}

pub fn text(text: &str) -> StrBytes {
    StrBytes::from_string(text.to_owned())
}

pub fn now_ms() -> i64 {
    jiff::Timestamp::now().as_millisecond()
}

/// Finishes `builder` with one keyless record for each value, stamped now.
pub fn batch_from(mut builder: record::Builder, values: &[impl AsRef<[u8]>]) -> Bytes {
    let now = now_ms();
    for value in values {
        builder.push(now, None, Some(value.as_ref()), &[]);
    }
    builder.finish()
}

/// An uncompressed batch from no particular producer.
pub fn batch(values: &[impl AsRef<[u8]>]) -> Bytes {
    batch_from(record::Builder::new(Codec::None), values)
}

/// The records of the whole batches in `bytes`, whose checksums must hold.
pub fn records_in(bytes: &[u8]) -> Vec<Record> {
    let mut records = Vec::new();
    for batch in record::batches(bytes) {
        assert!(record::crc_matches(batch), "a batch has a wrong checksum");
        let read = record::for_each_record(batch, |record| {
            records.push(Record {
                offset: record.offset,
                timestamp: record.timestamp,
                key: record.key.map(<[u8]>::to_vec),
                value: record.value.map(<[u8]>::to_vec),
            });
            ControlFlow::Continue(())
        });
        read.expect("a well-formed batch");
    }
    records
}

pub fn new_topic(name: &str, partitions: i32, settings: &[(&str, &str)]) -> CreatableTopic {
    let setting = |&(name, value): &(&str, &str)| {
        CreatableTopicConfig::default().with_name(text(name)).with_value(Some(text(value)))
    };
    CreatableTopic::default()
        .with_name(TopicName(text(name)))
        .with_num_partitions(partitions)
        .with_replication_factor(1)
        .with_configs(settings.iter().map(setting).collect())
}

/// With acks=all. Each batch comes with its partition.
pub fn produce_request(topic: &Topic, batches: &[(i32, Bytes)]) -> ProduceRequest {
    let partition = |(index, batch): &(i32, Bytes)| {
        PartitionProduceData::default().with_index(*index).with_records(Some(batch.clone()))
    };
    let data = TopicProduceData::default()
        .with_name(topic.name.clone())
        .with_topic_id(topic.id)
        .with_partition_data(batches.iter().map(partition).collect());
    ProduceRequest::default().with_acks(-1).with_timeout_ms(30_000).with_topic_data(vec![data])
}

/// Does not wait and has no session. Each position is a partition and an offset.
pub fn fetch_request(topic: &Topic, positions: &[(i32, i64)]) -> FetchRequest {
    let partition = |&(index, offset): &(i32, i64)| {
        let partition = FetchPartition::default().with_partition(index);
        partition.with_fetch_offset(offset).with_partition_max_bytes(1 << 20)
    };
    let topic = FetchTopic::default()
        .with_topic(topic.name.clone())
        .with_topic_id(topic.id)
        .with_partitions(positions.iter().map(partition).collect());
    FetchRequest::default().with_max_bytes(50 << 20).with_topics(vec![topic])
}

/// Each query is a partition and a timestamp.
pub fn list_offsets_request(topic: &Topic, queries: &[(i32, i64)]) -> ListOffsetsRequest {
    let partition = |&(index, timestamp): &(i32, i64)| {
        ListOffsetsPartition::default().with_partition_index(index).with_timestamp(timestamp)
    };
    let topic = ListOffsetsTopic::default()
        .with_name(topic.name.clone())
        .with_partitions(queries.iter().map(partition).collect());
    ListOffsetsRequest::default().with_replica_id((-1).into()).with_topics(vec![topic])
}

pub fn election_request(topics: &[(&Topic, &[i32])]) -> ElectLeadersRequest {
    let topics = topics.iter().map(|(topic, partitions)| {
        let asked = TopicPartitions::default();
        asked.with_topic(topic.name.clone()).with_partitions(partitions.to_vec())
    });
    ElectLeadersRequest::default().with_topic_partitions(Some(topics.collect()))
}

/// The only log that has a quorum.
pub const METADATA_LOG: &str = "__cluster_metadata";

pub fn quorum_request(topics: &[(&str, &[i32])]) -> DescribeQuorumRequest {
    use kafka_protocol::messages::describe_quorum_request::{PartitionData, TopicData};
    let topics = topics.iter().map(|(name, indexes)| {
        let partitions =
            indexes.iter().map(|&at| PartitionData::default().with_partition_index(at));
        let topic = TopicData::default().with_topic_name(TopicName(text(name)));
        topic.with_partitions(partitions.collect())
    });
    DescribeQuorumRequest::default().with_topics(topics.collect())
}

impl Connection {
    #[track_caller]
    pub fn create_topic(
        &mut self,
        name: &str,
        partitions: i32,
        settings: &[(&str, &str)],
    ) -> Topic {
        let topics = vec![new_topic(name, partitions, settings)];
        let created =
            self.call(7, &CreateTopicsRequest::default().with_topics(topics)).topics.remove(0);
        assert_eq!(created.error_code, 0, "{:?}", created.error_message);
        let topic = Topic { name: created.name, id: created.topic_id };
        // Kafka answers before it leads the new partitions.
        let positions: Vec<_> = (0..partitions).map(|index| (index, 0)).collect();
        wait_for(|| {
            let response = self.call(13, &fetch_request(&topic, &positions));
            response.responses[0].partitions.iter().all(|partition| partition.error_code == 0)
        });
        topic
    }

    #[track_caller]
    pub fn try_produce(
        &mut self,
        topic: &Topic,
        partition: i32,
        batch: Bytes,
    ) -> PartitionProduceResponse {
        let mut response = self.call(BY_NAME, &produce_request(topic, &[(partition, batch)]));
        response.responses.remove(0).partition_responses.remove(0)
    }

    /// Returns the batch's first offset.
    #[track_caller]
    pub fn produce(&mut self, topic: &Topic, partition: i32, batch: Bytes) -> i64 {
        let outcome = self.try_produce(topic, partition, batch);
        assert_eq!(outcome.error_code, 0, "{:?}", outcome.error_message);
        outcome.base_offset
    }

    /// One fetch that does not wait.
    #[track_caller]
    pub fn fetch(&mut self, topic: &Topic, partition: i32, offset: i64) -> PartitionData {
        let mut response = self.call(BY_NAME, &fetch_request(topic, &[(partition, offset)]));
        response.responses.remove(0).partitions.remove(0)
    }

    /// Every record from offset 0 to the high watermark.
    #[track_caller]
    pub fn fetch_all(&mut self, topic: &Topic, partition: i32) -> Vec<Record> {
        self.fetch_from(topic, partition, 0)
    }

    /// Every record from `next` to the high watermark, stepping over gaps as a consumer does.
    #[track_caller]
    pub fn fetch_from(&mut self, topic: &Topic, partition: i32, mut next: i64) -> Vec<Record> {
        let mut records: Vec<Record> = Vec::new();
        loop {
            let data = self.fetch(topic, partition, next);
            assert_eq!(data.error_code, 0, "at offset {next}");
            if next >= data.high_watermark {
                return records;
            }
            let bytes = data.records.expect("records are never null");
            records.extend(records_in(&bytes).into_iter().filter(|record| record.offset >= next));
            let last = record::batches(&bytes).last().and_then(record::Header::parse);
            let after = last.map_or(next, record::Header::next_offset);
            assert!(after > next, "nothing at {next}, below {}", data.high_watermark);
            next = after;
        }
    }

    #[track_caller]
    pub fn list_offset(
        &mut self,
        topic: &Topic,
        partition: i32,
        timestamp: i64,
    ) -> ListOffsetsPartitionResponse {
        let mut response = self.call(9, &list_offsets_request(topic, &[(partition, timestamp)]));
        response.topics.remove(0).partitions.remove(0)
    }
}

/// Kafka sets up its producer ids and its coordinators when it is first asked for them.
pub fn warm_up(address: &str) {
    let mut connection = Connection::open(address);
    let init = InitProducerIdRequest::default().with_transactional_id(None);
    wait_for(|| connection.call(4, &init).error_code == 0);
    for kind in [0, 1] {
        let find = FindCoordinatorRequest::default().with_key(text("any")).with_key_type(kind);
        wait_for(|| connection.call(3, &find).error_code == 0);
    }
    wait_for(|| connection.call(0, &ListTransactionsRequest::default()).error_code == 0);
    // One for each partition of its offsets topic, several times over.
    let groups = (0..500).map(|n| GroupId(text(&format!("absent-{n}")))).collect();
    let describe = DescribeGroupsRequest::default().with_groups(groups);
    wait_for(|| connection.call(5, &describe).groups.iter().all(|group| group.error_code == 0));
}
