//! Groups of both protocols, their offsets and their admin calls.

mod admin;
mod classic;
mod consumer;
mod limits;
mod members;
mod migration;
mod offsets;
mod offsets_topic;
mod restarts;
mod timeouts;

use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::offset_fetch_request::{
    OffsetFetchRequestGroup, OffsetFetchRequestTopics,
};
use kafka_protocol::messages::offset_fetch_response::OffsetFetchResponseGroup;
use kafka_protocol::messages::{
    ConsumerGroupDescribeRequest, DeleteGroupsRequest, DescribeGroupsRequest,
    FindCoordinatorRequest, GroupId, ListGroupsRequest, OffsetCommitRequest, OffsetFetchRequest,
    consumer_group_describe_response, describe_groups_response,
};

use crate::peer::*;
use members::*;
pub use members::{assigned, protocol, subscription};

/// A group id, and a connection for what its operator does.
pub struct Group {
    pub id: GroupId,
    pub address: String,
    pub c: Connection,
}

/// A broker, a topic of four partitions and a group that does not exist yet.
fn start() -> (Peer, Topic, Group) {
    let (peer, _) = Peer::start();
    let (topic, group) = (peer.topic(4), Group::new(&peer));
    (peer, topic, group)
}

/// The same on a weirlog with this `[groups]` table, or `None` when the tests run against Kafka.
fn start_own(settings: &str) -> Option<(Broker, Topic, Group)> {
    let broker = own_broker(&format!("[groups]\n{settings}"))?;
    let (topic, group) = (broker.connect().create_topic("t", 4, &[]), Group::on(&broker, "g"));
    Some((broker, topic, group))
}

impl Group {
    fn new(peer: &Peer) -> Group {
        let mut group = Group::at(peer.address(), &peer.name());
        // Kafka makes its coordinators when one is first asked for.
        let find = FindCoordinatorRequest::default().with_key(group.id.0.clone());
        wait_for(|| group.c.call(0, &find).error_code == 0 && group.fetch(9, None).error_code == 0);
        group
    }

    fn on(broker: &Broker, id: &str) -> Group {
        Group::at(broker.address(), id)
    }

    fn at(address: &str, id: &str) -> Group {
        Group { id: GroupId(text(id)), address: address.into(), c: Connection::open(address) }
    }

    /// From no member.
    fn commit_request(&self, topic: &Topic, offsets: &[(i32, i64)]) -> OffsetCommitRequest {
        let partition = |&(index, offset): &(i32, i64)| {
            OffsetCommitRequestPartition::default()
                .with_partition_index(index)
                .with_committed_offset(offset)
        };
        let topic = OffsetCommitRequestTopic::default()
            .with_name(topic.name.clone())
            .with_topic_id(topic.id)
            .with_partitions(offsets.iter().map(partition).collect());
        OffsetCommitRequest::default().with_group_id(self.id.clone()).with_topics(vec![topic])
    }

    /// Each partition's error, by index.
    fn send_commit(&mut self, version: i16, request: &OffsetCommitRequest) -> Vec<Outcome> {
        let topics = self.c.call(version, request).topics;
        let mut partitions: Vec<_> = topics.into_iter().flat_map(|t| t.partitions).collect();
        partitions.sort_by_key(|partition| partition.partition_index);
        partitions.iter().map(|partition| error(partition.error_code)).collect()
    }

    fn commit(&mut self, topic: &Topic, partition: i32, offset: i64) -> Outcome {
        self.commit_as(("", -1), topic, partition, offset)
    }

    fn commit_as(&mut self, who: (&str, i32), topic: &Topic, partition: i32, at: i64) -> Outcome {
        let request = self
            .commit_request(topic, &[(partition, at)])
            .with_member_id(text(who.0))
            .with_generation_id_or_member_epoch(who.1);
        self.send_commit(9, &request)[0]
    }

    fn query(&self, asked: Option<(&Topic, &[i32])>) -> OffsetFetchRequestGroup {
        let topic = |(topic, indexes): (&Topic, &[i32])| {
            let named = OffsetFetchRequestTopics::default().with_name(topic.name.clone());
            vec![named.with_topic_id(topic.id).with_partition_indexes(indexes.into())]
        };
        let group = OffsetFetchRequestGroup::default().with_group_id(self.id.clone());
        group.with_topics(asked.map(topic))
    }

    /// For versions from 8.
    fn fetch(&mut self, version: i16, asked: Option<(&Topic, &[i32])>) -> OffsetFetchResponseGroup {
        let request = OffsetFetchRequest::default().with_groups(vec![self.query(asked)]);
        self.c.call(version, &request).groups.remove(0)
    }

    /// All that is committed, as partitions and offsets in order.
    fn offsets(&mut self) -> Vec<(i32, i64)> {
        let found = self.fetch(9, None);
        assert_eq!(error(found.error_code), None);
        let partitions = found.topics.iter().flat_map(|topic| &topic.partitions);
        sorted(partitions.map(|p| (p.partition_index, p.committed_offset)))
    }

    fn describe_at(&mut self, version: i16) -> describe_groups_response::DescribedGroup {
        let request = DescribeGroupsRequest::default()
            .with_groups(vec![self.id.clone()])
            .with_include_authorized_operations(version >= 3);
        self.c.call(version, &request).groups.remove(0)
    }

    fn describe_consumers(&mut self) -> consumer_group_describe_response::DescribedGroup {
        let request = ConsumerGroupDescribeRequest::default().with_group_ids(vec![self.id.clone()]);
        self.c.call(1, &request).groups.remove(0)
    }

    /// Its type and its state, such as "classic Stable", or nothing if it is not listed.
    fn listed(&mut self) -> String {
        let groups = self.c.call(5, &ListGroupsRequest::default()).groups;
        let found = groups.iter().filter(|group| group.group_id == self.id);
        found.map(|group| format!("{} {}", group.group_type, group.group_state)).collect()
    }

    #[track_caller]
    fn await_listed(&mut self, expected: &str) {
        wait_for(|| self.listed() == expected);
    }

    fn delete(&mut self, version: i16) -> Outcome {
        let request = DeleteGroupsRequest::default().with_groups_names(vec![self.id.clone()]);
        error(self.c.call(version, &request).results[0].error_code)
    }
}

type Outcome = Option<ResponseError>;
