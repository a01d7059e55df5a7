//! The broker under test, and what the test modules all need.

use std::cell::RefCell;
use std::ops::RangeInclusive;

use bytes::Bytes;
pub use kafka_protocol::ResponseError::{self, *};
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::metadata_response::MetadataResponseTopic;
use kafka_protocol::messages::{DeleteTopicsRequest, MetadataRequest, TopicName};
use kafka_protocol::protocol::Message;
use uuid::Uuid;

pub use crate::common::*;

/// Longer than any test waits, so a fetch that returns was woken and did not time out.
pub const FOREVER_MS: i32 = 600_000;

pub fn kafka_address() -> Option<String> {
    std::env::var("WEIRLOG_TEST_KAFKA").ok().filter(|address| !address.is_empty())
}

/// A weirlog for this test alone, or `None` when the tests run against Kafka.
pub fn own_broker(config: &str) -> Option<Broker> {
    // With two shards, some partitions are on the connection's shard and some are not.
    kafka_address().is_none().then(|| Broker::builder().shards(2).config(config).start())
}

/// Either weirlog or Kafka.
pub struct Peer {
    broker: Option<Broker>,
    address: String,
    prefix: String,
    names: RefCell<Vec<TopicName>>,
}

impl Peer {
    pub fn start() -> (Peer, Connection) {
        let broker = own_broker("");
        let address =
            broker.as_ref().map(|b| b.address().to_owned()).or_else(kafka_address).unwrap();
        let prefix = format!("protocol-{}", Uuid::new_v4().simple());
        let peer = Peer { broker, address, prefix, names: RefCell::default() };
        let connection = peer.connect();
        (peer, connection)
    }

    pub fn address(&self) -> &str {
        &self.address
    }

    pub fn connect(&self) -> Connection {
        Connection::open(&self.address)
    }

    /// A name that no topic has. Names sort in the order in which they were made.
    pub fn name(&self) -> String {
        self.name_ending("")
    }

    pub fn name_ending(&self, ending: &str) -> String {
        let name = format!("{}-{:04}{ending}", self.prefix, self.names.borrow().len());
        self.names.borrow_mut().push(topic_name(&name));
        name
    }

    pub fn topic(&self, partitions: i32) -> Topic {
        self.topic_with(partitions, &[])
    }

    pub fn topic_with(&self, partitions: i32, settings: &[(&str, &str)]) -> Topic {
        self.connect().create_topic(&self.name(), partitions, settings)
    }

    pub fn missing_topic(&self) -> Topic {
        Topic::named(&self.name())
    }
}

impl Drop for Peer {
    /// Kafka outlives the test, so it is left as it was found.
    fn drop(&mut self) {
        if self.broker.is_none() {
            self.connect().call(5, &delete_request(self.names.take()));
        }
    }
}

/// Every version of a request that Kafka 4.4 serves.
pub fn versions<M: Message>() -> RangeInclusive<i16> {
    M::VERSIONS.min..=M::VERSIONS.max
}

/// An error code by name, so that a failed assertion is readable.
pub fn error(code: i16) -> Option<ResponseError> {
    ResponseError::try_from_code(code)
}

pub fn sorted<T: Ord>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut items = Vec::from_iter(items);
    items.sort();
    items
}

pub fn topic_name(name: &str) -> TopicName {
    TopicName(text(name))
}

/// The values in a fetched partition, as text.
#[track_caller]
pub fn values(records: &Option<Bytes>) -> Vec<String> {
    texts(records_in(records.as_ref().expect("records are never null")))
}

pub fn texts(records: Vec<Record>) -> Vec<String> {
    records.into_iter().map(|record| String::from_utf8(record.value.unwrap()).unwrap()).collect()
}

/// Creates nothing, and so needs version 4 or later.
pub fn metadata_request(names: &[&str]) -> MetadataRequest {
    let topic = |name: &&str| MetadataRequestTopic::default().with_name(Some(topic_name(name)));
    let topics = Some(names.iter().map(topic).collect());
    MetadataRequest::default().with_topics(topics).with_allow_auto_topic_creation(false)
}

/// For versions up to 5.
pub fn delete_request(names: Vec<TopicName>) -> DeleteTopicsRequest {
    DeleteTopicsRequest::default().with_topic_names(names).with_timeout_ms(30_000)
}

impl Connection {
    pub fn describe(&mut self, name: &str) -> MetadataResponseTopic {
        self.call(12, &metadata_request(&[name])).topics.remove(0)
    }

    /// Kafka's metadata lags behind its reply to a change. Zero stands for no topic.
    #[track_caller]
    pub fn await_partitions(&mut self, name: &str, count: usize) {
        wait_for(|| self.describe(name).partitions.len() == count);
    }

    pub fn leader_epoch(&mut self, topic: &Topic) -> i32 {
        self.describe(&topic.name).partitions[0].leader_epoch
    }

    pub fn end_offset(&mut self, topic: &Topic, partition: i32) -> i64 {
        self.list_offset(topic, partition, LATEST).offset
    }

    #[track_caller]
    pub fn delete_topic(&mut self, topic: &Topic) {
        let response = self.call(5, &delete_request(vec![topic.name.clone()]));
        assert_eq!(error(response.responses[0].error_code), None);
        wait_for(|| error(self.fetch(topic, 0, 0).error_code) == Some(UnknownTopicOrPartition));
    }
}
