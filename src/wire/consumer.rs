//! The subscriptions and assignments that consumers wrap in the classic group protocol.

use std::collections::BTreeSet;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use kafka_protocol::messages::consumer_protocol_assignment::TopicPartition;
use kafka_protocol::messages::{
    ConsumerProtocolAssignment, ConsumerProtocolSubscription, TopicName,
};
use kafka_protocol::protocol::{Decodable, Encodable, Message, StrBytes};

/// Topics by name, each with some of its partitions.
pub type TopicPartitions = Vec<(String, Vec<i32>)>;

#[derive(Debug, Default, PartialEq)]
pub struct Subscription {
    pub topics: BTreeSet<String>,
    pub owned: TopicPartitions,
    pub rack: Option<String>,
}

#[derive(Debug, Default, PartialEq)]
pub struct Assignment {
    pub partitions: TopicPartitions,
    pub has_user_data: bool,
}

/// Later versions only add fields at the end.
fn decode<M: Decodable + Message>(bytes: &Bytes) -> Option<M> {
    let mut bytes = bytes.clone();
    let version = bytes.try_get_i16().ok()?;
    M::decode(&mut bytes, version.min(M::VERSIONS.max)).ok()
}

impl Subscription {
    pub fn decode(bytes: &Bytes) -> Option<Subscription> {
        let message: ConsumerProtocolSubscription = decode(bytes)?;
        Some(Subscription {
            topics: message.topics.iter().map(ToString::to_string).collect(),
            owned: message
                .owned_partitions
                .into_iter()
                .map(|t| (t.topic.to_string(), t.partitions))
                .collect(),
            rack: message.rack_id.map(|rack| rack.to_string()).filter(|rack| !rack.is_empty()),
        })
    }
}

impl Assignment {
    /// No bytes are no partitions.
    pub fn decode(bytes: &Bytes) -> Option<Assignment> {
        if bytes.is_empty() {
            return Some(Assignment::default());
        }
        let message: ConsumerProtocolAssignment = decode(bytes)?;
        Some(Assignment {
            partitions: message
                .assigned_partitions
                .into_iter()
                .map(|t| (t.topic.to_string(), t.partitions))
                .collect(),
            has_user_data: message.user_data.is_some_and(|data| !data.is_empty()),
        })
    }

    /// In version 0, which has every field and which every client reads.
    pub fn encode(partitions: TopicPartitions) -> Bytes {
        let topic = |(name, partitions)| {
            TopicPartition::default()
                .with_topic(TopicName(StrBytes::from_string(name)))
                .with_partitions(partitions)
        };
        let message = ConsumerProtocolAssignment::default()
            .with_assigned_partitions(partitions.into_iter().map(topic).collect());
        let mut out = BytesMut::new();
        out.put_i16(0);
        message.encode(&mut out, 0).expect("topic names are short");
        out.freeze()
    }
}
