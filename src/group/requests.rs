//! What members and operators ask of a group, and what they are told.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

/// A topic's id and a partition's index.
pub type Partition = (Uuid, i32);
pub type Partitions = BTreeSet<Partition>;

/// Each is the Kafka error of the same name.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum GroupError {
    #[error("the group id is empty")]
    InvalidGroupId,
    #[error("{0}")]
    GroupIdNotFound(&'static str),
    #[error("the group has members")]
    NonEmptyGroup,
    #[error("the group is subscribed to the topic")]
    GroupSubscribedToTopic,
    #[error("the group has as many members as it may")]
    GroupMaxSizeReached,
    #[error("the broker has as many groups as groups.max allows")]
    PolicyViolation,
    #[error("the member is not in the group")]
    UnknownMemberId,
    #[error("the member must join again with the id that it is given")]
    MemberIdRequired,
    #[error("another member has taken the instance id")]
    FencedInstanceId,
    #[error("the instance id belongs to a member that has not left")]
    UnreleasedInstanceId,
    #[error("the generation is not the group's")]
    IllegalGeneration,
    #[error("the member's epoch is not the one it was given; it must give up its partitions")]
    FencedMemberEpoch,
    #[error("the member's epoch is out of date")]
    StaleMemberEpoch,
    #[error("the group is rebalancing")]
    RebalanceInProgress,
    #[error("the member has no protocol in common with the group")]
    InconsistentGroupProtocol,
    #[error("{0}")]
    InvalidRequest(&'static str),
    #[error("the session timeout is outside the broker's range")]
    InvalidSessionTimeout,
    #[error("the regular expression is not valid: {0}")]
    InvalidRegularExpression(String),
    #[error("the request is too old a version for this member")]
    UnsupportedVersion,
    #[error("{0}")]
    CoordinatorNotAvailable(String),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Client {
    pub id: String,
    /// As Kafka shows it: `/127.0.0.1`.
    pub host: String,
    /// Not stored: rights are those of the member's present connection.
    #[serde(skip)]
    pub viewer: Viewer,
}

/// Whose rights say which topics a member may be given.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Viewer {
    /// It has not been heard since the start.
    #[default]
    Unknown,
    Unrestricted,
    User(std::sync::Arc<str>, std::net::IpAddr),
}

/// Who a request of the classic protocol, or a commit, says it is from.
#[derive(Clone, Debug, Default)]
pub struct Identity {
    pub member_id: String,
    pub instance_id: Option<String>,
    /// The generation or the member epoch, or -1.
    pub epoch: i32,
}

/// A name and the member's opaque metadata for it.
pub type Protocol = (String, Bytes);

#[derive(Clone, Debug, Default)]
pub struct Join {
    /// Empty for a new member.
    pub member_id: String,
    pub instance_id: Option<String>,
    pub client: Client,
    pub session_timeout_ms: i32,
    pub rebalance_timeout_ms: i32,
    pub protocol_type: String,
    pub protocols: Vec<Protocol>,
    pub reason: Option<String>,
    /// The client can be told to come back with a member id (version 4).
    pub takes_id_first: bool,
    /// The client can be told that it leads but need not assign (version 9).
    pub can_skip_assignment: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Joined {
    pub generation: i32,
    pub protocol_type: String,
    pub protocol_name: String,
    pub leader: String,
    pub skip_assignment: bool,
    /// For the leader: each member's id, instance id and metadata.
    pub members: Vec<(String, Option<String>, Bytes)>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct JoinReply {
    /// Also set with an error.
    pub member_id: String,
    pub outcome: Result<Joined, GroupError>,
}

#[derive(Clone, Debug, Default)]
pub struct Sync {
    pub identity: Identity,
    pub protocol_type: Option<String>,
    pub protocol_name: Option<String>,
    /// From the leader, by member id.
    pub assignments: Vec<(String, Bytes)>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Synced {
    pub protocol_type: String,
    pub protocol_name: String,
    pub assignment: Bytes,
}

#[derive(Clone, Debug, Default)]
pub struct Leave {
    pub member_id: String,
    pub instance_id: Option<String>,
    pub reason: Option<String>,
}

/// A well-formed heartbeat of the consumer protocol. `None` means unchanged.
#[derive(Clone, Debug, Default)]
pub struct Beat {
    /// If empty on joining, the broker chooses one.
    pub member_id: String,
    /// 0 joins, -1 leaves, and -2 leaves for a while.
    pub epoch: i32,
    pub instance_id: Option<String>,
    pub client: Client,
    pub rack: Option<String>,
    pub rebalance_timeout_ms: Option<i32>,
    pub topics: Option<BTreeSet<String>>,
    /// An empty one ends the subscription by pattern.
    pub pattern: Option<String>,
    pub assignor: Option<super::Assignor>,
    pub owned: Option<Partitions>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct BeatReply {
    pub member_id: String,
    pub epoch: i32,
    pub interval_ms: i32,
    pub assignment: Option<Partitions>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Offset {
    pub offset: i64,
    pub leader_epoch: i32,
    pub metadata: String,
}

#[derive(Clone, Debug, Default)]
pub struct Commit {
    pub identity: Identity,
    /// The request is of version 9 or later.
    pub knows_member_epochs: bool,
    /// What old clients may ask for instead of the broker's retention.
    pub retention_ms: Option<i64>,
    /// Only partitions that exist, with metadata of a legal size.
    pub offsets: Vec<(Partition, Offset)>,
    /// The producer id of the transaction that it is part of.
    pub transaction: Option<i64>,
}

#[derive(Clone, Debug, Default)]
pub struct OffsetQuery {
    /// A member of the consumer protocol gives its id and epoch.
    pub member: Option<(String, i32)>,
    /// `None` asks for all.
    pub partitions: Option<Vec<Partition>>,
}

/// Only partitions with a committed offset are in it. Their topics may have been deleted.
pub type Offsets = BTreeMap<Partition, Offset>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    Classic,
    Consumer,
}

/// Named as in Kafka.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum State {
    Empty,
    PreparingRebalance,
    CompletingRebalance,
    Reconciling,
    Stable,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Listing {
    pub id: String,
    pub kind: Kind,
    pub state: State,
    /// Empty for a group that only commits.
    pub protocol_type: String,
}

#[derive(Clone, Debug)]
pub struct Description {
    pub listing: Listing,
    /// The generation, or the epoch of both the group and its assignment.
    pub epoch: i32,
    /// The chosen protocol of a stable classic group, or the assignor. Otherwise empty.
    pub protocol: String,
    pub members: Vec<MemberDescription>,
}

#[derive(Clone, Debug, Default)]
pub struct MemberDescription {
    pub member_id: String,
    pub instance_id: Option<String>,
    pub client: Client,
    /// In a stable classic group only.
    pub metadata: Bytes,
    /// In a classic group only.
    pub assignment: Bytes,
    /// The rest are for a group of the consumer protocol.
    pub speaks_classic: bool,
    pub rack: Option<String>,
    pub epoch: i32,
    pub topics: BTreeSet<String>,
    pub pattern: Option<String>,
    pub assigned: Partitions,
    pub target: Partitions,
}

impl Identity {
    pub(super) fn is_nobody(&self) -> bool {
        self.epoch < 0 && self.member_id.is_empty() && self.instance_id.is_none()
    }
}
