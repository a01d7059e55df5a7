//! A member of each protocol, which a test moves one request at a time.

use std::collections::BTreeSet;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use kafka_protocol::messages::consumer_group_heartbeat_request::TopicPartitions;
use kafka_protocol::messages::consumer_protocol_subscription::TopicPartition as Owned;
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::leave_group_request::MemberIdentity;
use kafka_protocol::messages::sync_group_request::SyncGroupRequestAssignment;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::{Decodable, Encodable, StrBytes};
use uuid::Uuid;

use super::{Group, Outcome, sorted};
use crate::peer::*;

fn versioned(message: impl Encodable) -> Bytes {
    let mut bytes = BytesMut::new();
    bytes.put_i16(1);
    message.encode(&mut bytes, 1).unwrap();
    bytes.freeze()
}

pub fn subscription(topic: &Topic, owned: &[i32]) -> Bytes {
    let owned = Owned::default().with_topic(topic.name.clone()).with_partitions(owned.into());
    let message = ConsumerProtocolSubscription::default().with_topics(vec![topic.name.0.clone()]);
    versioned(message.with_owned_partitions(vec![owned]))
}

pub fn assignment(topic: &Topic, partitions: &[i32]) -> Bytes {
    let given = consumer_protocol_assignment::TopicPartition::default()
        .with_topic(topic.name.clone())
        .with_partitions(partitions.into());
    versioned(ConsumerProtocolAssignment::default().with_assigned_partitions(vec![given]))
}

pub fn assigned(mut bytes: Bytes) -> Vec<i32> {
    let version = bytes.get_i16();
    let message = ConsumerProtocolAssignment::decode(&mut bytes, version).unwrap();
    sorted(message.assigned_partitions.into_iter().flat_map(|topic| topic.partitions))
}

pub fn protocol(name: &str, metadata: impl Into<Bytes>) -> JoinGroupRequestProtocol {
    JoinGroupRequestProtocol::default().with_name(text(name)).with_metadata(metadata.into())
}

pub struct Classic {
    pub c: Connection,
    /// What it joins with. Its member id is kept up to date.
    pub join: JoinGroupRequest,
    pub generation: i32,
}

impl Classic {
    pub fn new(group: &Group, topic: &Topic) -> Classic {
        let join = JoinGroupRequest::default()
            .with_group_id(group.id.clone())
            .with_session_timeout_ms(120_000)
            .with_rebalance_timeout_ms(120_000)
            .with_protocol_type(text("consumer"))
            .with_protocols(vec![protocol("range", subscription(topic, &[]))]);
        Classic { c: Connection::open(&group.address), join, generation: -1 }
    }

    pub fn with_instance(mut self, instance: &str) -> Classic {
        self.join.group_instance_id = Some(text(instance));
        self
    }

    pub fn id(&self) -> StrBytes {
        self.join.member_id.clone()
    }

    pub fn who(&self) -> (&str, i32) {
        (&self.join.member_id, self.generation)
    }

    /// Gets a member id first if it needs one.
    #[track_caller]
    pub fn begin_join(&mut self) {
        if self.join.member_id.is_empty() && self.join.group_instance_id.is_none() {
            let reply = self.c.call(9, &self.join);
            assert_eq!(error(reply.error_code), Some(MemberIdRequired));
            self.join.member_id = reply.member_id;
        }
        self.c.send(9, &self.join);
    }

    #[track_caller]
    pub fn end_join(&mut self) -> JoinGroupResponse {
        let reply = self.c.receive::<JoinGroupRequest>();
        assert_eq!(error(reply.error_code), None);
        (self.join.member_id, self.generation) = (reply.member_id.clone(), reply.generation_id);
        reply
    }

    #[track_caller]
    pub fn join(&mut self) -> JoinGroupResponse {
        self.begin_join();
        self.end_join()
    }

    pub fn try_join(&mut self) -> Outcome {
        error(self.c.call(9, &self.join).error_code)
    }

    pub fn sync_request(&self, assignments: &[(StrBytes, Bytes)]) -> SyncGroupRequest {
        let entry = |(id, bytes): (StrBytes, Bytes)| {
            SyncGroupRequestAssignment::default().with_member_id(id).with_assignment(bytes)
        };
        SyncGroupRequest::default()
            .with_group_id(self.join.group_id.clone())
            .with_member_id(self.id())
            .with_group_instance_id(self.join.group_instance_id.clone())
            .with_generation_id(self.generation)
            .with_assignments(assignments.iter().cloned().map(entry).collect())
    }

    pub fn try_sync(&mut self, given: &[(StrBytes, Bytes)]) -> Result<Bytes, ResponseError> {
        let reply = self.c.call(4, &self.sync_request(given));
        error(reply.error_code).map_or(Ok(reply.assignment), Err)
    }

    /// Joins an empty group and takes all four partitions.
    #[track_caller]
    pub fn lead(mut self, topic: &Topic) -> Classic {
        self.join();
        self.try_sync(&[(self.id(), assignment(topic, &[0, 1, 2, 3]))]).unwrap();
        self
    }

    /// Takes `self`, the only member, and `other` through a round of joins.
    #[track_caller]
    pub fn admit(&mut self, other: &mut Classic) -> JoinGroupResponse {
        other.begin_join();
        self.await_heartbeat(RebalanceInProgress);
        let reply = self.join();
        other.end_join();
        reply
    }

    /// Admits `other` and gives it partitions 2 and 3.
    #[track_caller]
    pub fn share_with(&mut self, mut other: Classic, topic: &Topic) -> Classic {
        self.admit(&mut other);
        let halves = [(self.id(), [0, 1]), (other.id(), [2, 3])];
        self.try_sync(&halves.map(|(id, half)| (id, assignment(topic, &half)))).unwrap();
        assert_eq!(assigned(other.try_sync(&[]).unwrap()), [2, 3]);
        other
    }

    pub fn heartbeat(&mut self) -> Outcome {
        self.heartbeat_at(4)
    }

    pub fn heartbeat_at(&mut self, version: i16) -> Outcome {
        let request = HeartbeatRequest::default()
            .with_group_id(self.join.group_id.clone())
            .with_member_id(self.id())
            .with_group_instance_id(self.join.group_instance_id.clone())
            .with_generation_id(self.generation);
        error(self.c.call(version, &request).error_code)
    }

    #[track_caller]
    pub fn await_heartbeat(&mut self, expected: ResponseError) {
        wait_for(|| self.heartbeat() == Some(expected));
    }
}

impl Group {
    /// Removes a member by its member id, its instance id or both.
    pub fn remove(&mut self, version: i16, id: &str, instance: Option<&str>) -> Outcome {
        let request = LeaveGroupRequest::default().with_group_id(self.id.clone());
        if version < 3 {
            return error(self.c.call(version, &request.with_member_id(text(id))).error_code);
        }
        let member = MemberIdentity::default().with_member_id(text(id));
        let members = vec![member.with_group_instance_id(instance.map(text))];
        let reply = self.c.call(version, &request.with_members(members));
        error(reply.error_code).or_else(|| error(reply.members[0].error_code))
    }
}

pub struct Consumer {
    pub c: Connection,
    /// All that it would say on joining.
    pub join: ConsumerGroupHeartbeatRequest,
    pub epoch: i32,
    /// What it was last given.
    pub owned: BTreeSet<(Uuid, i32)>,
}

impl Consumer {
    pub fn new(group: &Group, topic: &Topic) -> Consumer {
        let join = ConsumerGroupHeartbeatRequest::default()
            .with_group_id(group.id.clone())
            .with_member_id(text(&Uuid::new_v4().to_string()))
            .with_rebalance_timeout_ms(120_000)
            .with_subscribed_topic_names(Some(vec![topic.name.clone()]))
            .with_topic_partitions(Some(Vec::new()));
        Consumer { c: Connection::open(&group.address), join, epoch: 0, owned: BTreeSet::new() }
    }

    pub fn with_instance(mut self, instance: &str) -> Consumer {
        self.join.instance_id = Some(text(instance));
        self
    }

    pub fn who(&self) -> (&str, i32) {
        (&self.join.member_id, self.epoch)
    }

    pub fn indexes(&self) -> Vec<i32> {
        self.owned.iter().map(|&(_, index)| index).collect()
    }

    /// A heartbeat that says that nothing has changed.
    pub fn bare(&self) -> ConsumerGroupHeartbeatRequest {
        ConsumerGroupHeartbeatRequest::default()
            .with_group_id(self.join.group_id.clone())
            .with_member_id(self.join.member_id.clone())
            .with_instance_id(self.join.instance_id.clone())
            .with_member_epoch(self.epoch)
    }

    /// A heartbeat that says everything, and so confirms the last assignment.
    pub fn full(&self) -> ConsumerGroupHeartbeatRequest {
        let entry = |&(id, index): &(Uuid, i32)| {
            TopicPartitions::default().with_topic_id(id).with_partitions(vec![index])
        };
        let owned = Some(self.owned.iter().map(entry).collect());
        self.join.clone().with_member_epoch(self.epoch).with_topic_partitions(owned)
    }

    pub fn send(&mut self, request: ConsumerGroupHeartbeatRequest) -> Outcome {
        let reply = self.c.call(1, &request);
        if reply.error_code == 0 {
            self.epoch = reply.member_epoch;
        }
        if let Some(given) = reply.assignment {
            let topics = given.topic_partitions.iter();
            self.owned =
                topics.flat_map(|t| t.partitions.iter().map(|&p| (t.topic_id, p))).collect();
        }
        error(reply.error_code)
    }

    pub fn beat(&mut self) -> Outcome {
        self.send(self.full())
    }

    pub fn leave(&mut self, epoch: i32) -> Outcome {
        self.send(self.bare().with_member_epoch(epoch))
    }

    /// Sends heartbeats until it has been given `count` partitions.
    #[track_caller]
    pub fn await_share(&mut self, count: usize) {
        settle([self], [count]);
    }

    #[track_caller]
    pub fn holding(mut self, count: usize) -> Consumer {
        self.await_share(count);
        assert_eq!(self.beat(), None);
        self
    }
}

/// Sends heartbeats until the members hold `counts` in some order. No partition ever has two.
#[track_caller]
pub fn settle<const N: usize>(mut members: [&mut Consumer; N], counts: [usize; N]) {
    wait_for(|| {
        for turn in 0..N {
            assert_eq!(members[turn].beat(), None);
            let all = sorted(members.iter().flat_map(|member| &member.owned));
            assert!(all.is_sorted_by(|a, b| a < b), "a partition has two owners");
        }
        sorted(members.iter().map(|member| member.owned.len())) == sorted(counts)
    });
}
