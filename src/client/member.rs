//! A member of a classic consumer group that reads one topic.
//!
//! It lets go of all its partitions before each rebalance. That suits eager and cooperative
//! groups alike, so it offers the default assignor of each.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bytes::{BufMut, Bytes, BytesMut};
use kafka_protocol::ResponseError::{
    IllegalGeneration, MemberIdRequired, RebalanceInProgress, UnknownMemberId,
};
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::leave_group_request::MemberIdentity;
use kafka_protocol::messages::sync_group_request::SyncGroupRequestAssignment;
use kafka_protocol::messages::{
    ConsumerProtocolSubscription, GroupId, HeartbeatRequest, HeartbeatResponse, JoinGroupRequest,
    JoinGroupResponse, LeaveGroupRequest, OffsetCommitRequest, SyncGroupRequest,
};
use kafka_protocol::protocol::{Encodable, StrBytes};

use super::groups::{CONSUMER, check_commit, commit_request};
use super::{Client, ClientError, Connection, Coordinated, assign, text};
use crate::wire::consumer::{Assignment, Subscription};

const RANGE: &str = "range";
const COOPERATIVE: &str = "cooperative-sticky";
/// The first with a list of owned partitions, without which a cooperative librdkafka leader crashes.
const SUBSCRIPTION_VERSION: i16 = 1;
const REBALANCE_TIMEOUT: Duration = Duration::from_secs(60);
/// A coordinator waits for its slowest member, for which stock clients ask five minutes.
const HOLD_MAX: Duration = Duration::from_secs(30 * 60);

pub struct Member {
    pub client: Client,
    group: String,
    topic: String,
    session_timeout: Duration,
    /// Empty until the coordinator gives one.
    id: StrBytes,
    generation: i32,
    /// If it leads: the topics that members asked for, and the sizes of those that it found.
    shared_out: Option<(BTreeSet<String>, BTreeMap<String, i32>)>,
}

/// Whether the error tells a member to join again.
pub fn is_rebalance(error: &ClientError) -> bool {
    matches!(error.code(), Some(RebalanceInProgress | IllegalGeneration | UnknownMemberId))
}

pub fn check_heartbeat(reply: HeartbeatResponse) -> Result<(), ClientError> {
    ClientError::check(reply.error_code, None, || "stay in the group".into())
}

impl Member {
    pub fn new(client: Client, group: &str, topic: &str, session_timeout: Duration) -> Member {
        let (group, topic, id) = (group.into(), topic.into(), StrBytes::default());
        Member { client, group, topic, session_timeout, id, generation: -1, shared_out: None }
    }

    /// It changes when the group has dropped the member in between.
    pub fn id(&self) -> &str {
        &self.id
    }

    pub fn group(&self) -> &str {
        &self.group
    }

    /// Takes part in rebalances until one completes, and returns the partitions that it was given.
    pub async fn join(&mut self) -> Result<Vec<i32>, ClientError> {
        loop {
            match self.join_once().await {
                Err(error) if error.code() == Some(UnknownMemberId) => self.id = text(""),
                Err(error) if is_rebalance(&error) || error.code() == Some(MemberIdRequired) => {}
                other => return other,
            }
        }
    }

    pub async fn heartbeat(&mut self) -> Result<(), ClientError> {
        let request = self.heartbeat_request();
        self.client.call_coordinator(&self.group, |_| request.clone(), check_heartbeat).await
    }

    pub async fn commit(&mut self, offsets: BTreeMap<i32, i64>) -> Result<(), ClientError> {
        let request = self.commit_request(offsets);
        self.client.call_coordinator(&self.group, |_| request.clone(), check_commit).await
    }

    /// Whether it leads, and a topic has changed since it shared them out. In a classic group
    /// only the leader notices.
    pub async fn topics_changed(&mut self) -> Result<bool, ClientError> {
        match &self.shared_out {
            Some((topics, counts)) => Ok(self.client.partition_counts(topics).await? != *counts),
            None => Ok(false),
        }
    }

    pub async fn leave(&mut self) -> Result<(), ClientError> {
        let id = std::mem::take(&mut self.id);
        if id.is_empty() {
            return Ok(());
        }
        let request = LeaveGroupRequest::default().with_group_id(self.group_id());
        let identity = MemberIdentity::default().with_member_id(id.clone());
        let build = |version| match version {
            ..3 => request.clone().with_member_id(id.clone()),
            _ => request.clone().with_members(vec![identity.clone()]),
        };
        let outcome = self.client.call_coordinator(&self.group, build, |reply| {
            let codes = reply.members.iter().map(|member| member.error_code);
            let action = || format!("leave group {:?}", self.group);
            (codes.chain([reply.error_code]))
                .filter(|&code| code != UnknownMemberId.code())
                .try_for_each(|code| ClientError::check(code, None, action))
        });
        outcome.await
    }

    pub fn heartbeat_request(&self) -> HeartbeatRequest {
        HeartbeatRequest::default()
            .with_group_id(self.group_id())
            .with_member_id(self.id.clone())
            .with_generation_id(self.generation)
    }

    pub fn commit_request(&self, offsets: BTreeMap<i32, i64>) -> OffsetCommitRequest {
        commit_request(&self.group, &[(self.topic.clone(), offsets)].into())
            .with_member_id(self.id.clone())
            .with_generation_id_or_member_epoch(self.generation)
    }

    /// Gives up its connection to the coordinator, and closes the others. Later calls reconnect.
    pub async fn detach(&mut self) -> Result<Connection, ClientError> {
        let address = self.client.coordinator((Coordinated::Group, &self.group)).await?;
        match std::mem::take(&mut self.client.idle).remove(&address) {
            Some(connection) => Ok(connection),
            None => self.client.open(&address).await,
        }
    }

    fn group_id(&self) -> GroupId {
        GroupId(text(&self.group))
    }

    async fn join_once(&mut self) -> Result<Vec<i32>, ClientError> {
        let (request, group) = (self.join_request()?, self.group.clone());
        let action = || format!("join group {group:?}");
        let joined = self.client.await_coordinator(
            (Coordinated::Group, &group),
            HOLD_MAX,
            |_| request.clone(),
            |reply| {
                if reply.error_code != MemberIdRequired.code() {
                    ClientError::check(reply.error_code, None, action)?;
                }
                Ok(reply)
            },
        );
        let joined = joined.await?;
        self.id = joined.member_id.clone();
        ClientError::check(joined.error_code, None, action)?;
        self.generation = joined.generation_id;
        self.shared_out = None;
        let leads = joined.leader == joined.member_id;
        let request = SyncGroupRequest::default()
            .with_group_id(self.group_id())
            .with_member_id(self.id.clone())
            .with_generation_id(self.generation)
            .with_protocol_type(Some(text(CONSUMER)))
            .with_protocol_name(joined.protocol_name.clone())
            .with_assignments(if leads { self.share_out(joined).await? } else { Vec::new() });
        let synced = self.client.await_coordinator(
            (Coordinated::Group, &group),
            HOLD_MAX,
            |_| request.clone(),
            |reply| {
                ClientError::check(reply.error_code, None, action)?;
                Assignment::decode(&reply.assignment)
                    .ok_or(ClientError::BadAssignment(group.clone()))
            },
        );
        let own = synced.await?.partitions.into_iter().filter(|(topic, _)| *topic == self.topic);
        Ok(own.flat_map(|(_, partitions)| partitions).collect())
    }

    fn join_request(&self) -> Result<JoinGroupRequest, ClientError> {
        let mut metadata = BytesMut::new();
        metadata.put_i16(SUBSCRIPTION_VERSION);
        ConsumerProtocolSubscription::default()
            .with_topics(vec![text(&self.topic)])
            .encode(&mut metadata, SUBSCRIPTION_VERSION)
            .map_err(|error| ClientError::Encode(error.to_string()))?;
        let metadata = Bytes::from(metadata);
        let protocols = [RANGE, COOPERATIVE].map(|name| {
            JoinGroupRequestProtocol::default()
                .with_name(text(name))
                .with_metadata(metadata.clone())
        });
        Ok(JoinGroupRequest::default()
            .with_group_id(self.group_id())
            .with_member_id(self.id.clone())
            .with_session_timeout_ms(
                self.session_timeout.as_millis().try_into().unwrap_or(i32::MAX),
            )
            .with_rebalance_timeout_ms(REBALANCE_TIMEOUT.as_millis() as i32)
            .with_protocol_type(text(CONSUMER))
            .with_protocols(protocols.into()))
    }

    async fn share_out(
        &mut self,
        mut joined: JoinGroupResponse,
    ) -> Result<Vec<SyncGroupRequestAssignment>, ClientError> {
        // A static member keeps its place in the order across its restarts.
        joined.members.sort_by_key(|each| (each.group_instance_id.clone(), each.member_id.clone()));
        let is_cooperative = joined.protocol_name.as_deref() == Some(COOPERATIVE);
        let subscriptions = joined.members.iter().map(|member| {
            let all = Subscription::decode(&member.metadata).unwrap_or_default();
            if is_cooperative { all } else { Subscription { owned: Vec::new(), ..all } }
        });
        let subscriptions: Vec<_> = subscriptions.collect();
        let topics = subscriptions.iter().flat_map(|each| each.topics.iter().cloned()).collect();
        let counts = self.client.partition_counts(&topics).await?;
        let shares = joined.members.into_iter().zip(assign::assign(&subscriptions, &counts));
        self.shared_out = Some((topics, counts));
        let assignments = shares.map(|(member, partitions)| {
            SyncGroupRequestAssignment::default()
                .with_member_id(member.member_id)
                .with_assignment(Assignment::encode(partitions))
        });
        Ok(assignments.collect())
    }
}
