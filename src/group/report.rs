//! What an operator is shown of a group: its members, its progress and why it rebalanced.

use serde::{Deserialize, Serialize};

use super::{Client, Listing};

/// Thresholds on lag already allow for this much between commits, the clients' default.
const USUAL_COMMIT_SECONDS: f64 = 5.0;
const EXPIRES_SOON_SECONDS: f64 = 86_400.0;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GroupReport {
    #[serde(flatten)]
    pub listing: Listing,
    pub members: usize,
    pub roster: Vec<MemberReport>,
    /// Those that are assigned or have a committed offset.
    pub partitions: Vec<PartitionReport>,
    /// Since the broker started, oldest first.
    pub rebalances: Vec<Rebalance>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MemberReport {
    pub member_id: String,
    pub instance_id: Option<String>,
    pub client: Client,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PartitionReport {
    pub topic: String,
    pub partition: i32,
    /// A member id.
    pub owner: Option<String>,
    pub committed: Option<i64>,
    pub end_offset: i64,
    pub lag_records: Option<i64>,
    /// How long ago the oldest unread record arrived.
    pub lag_seconds: Option<f64>,
    /// Records a second.
    pub produce_rate: f64,
    pub consume_rate: f64,
    /// Between the last two commits.
    pub commit_interval_seconds: f64,
    /// `None` if the group is not gaining.
    pub catch_up_seconds: Option<f64>,
    /// It has an owner, yet a record has waited a minute at an offset that does not move.
    pub stuck: bool,
    /// The producer id of the open transaction that the group has read up to.
    pub held_by: Option<i64>,
    /// Until retention deletes the oldest unread record, if it ever does.
    pub unread_expires_seconds: Option<f64>,
    /// The offsets between the committed one and the start of the log.
    pub deleted_unread_records: i64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rebalance {
    pub time_ms: i64,
    /// The first few, in order.
    pub causes: Vec<Cause>,
    pub cause_count: usize,
    /// `None` while it goes on.
    pub duration_ms: Option<u64>,
    /// From when a partition was first left unread until the group was stable.
    pub paused_ms: u64,
    /// The first few.
    pub moved: Vec<Move>,
    pub moved_count: usize,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cause {
    pub kind: CauseKind,
    /// A member id, or for `TopicChanged` a topic.
    pub subject: String,
    /// The client's own words.
    pub reason: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CauseKind {
    Joined,
    Rejoined,
    Left,
    MissedSession,
    MissedPollInterval,
    SubscriptionChanged,
    TopicChanged,
    /// The topics that a member may describe.
    RightsChanged,
    /// A restart of the broker, or a change of the group's protocol, cut in.
    Resumed,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Move {
    pub topic: String,
    pub partition: i32,
    pub from: Option<String>,
    pub to: Option<String>,
}

impl std::fmt::Display for Cause {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let subject = &self.subject;
        match self.kind {
            CauseKind::Joined => write!(f, "{subject} joined"),
            CauseKind::Rejoined => write!(f, "{subject} asked for a rebalance"),
            CauseKind::Left => write!(f, "{subject} left"),
            CauseKind::MissedSession => write!(f, "{subject} missed its session"),
            CauseKind::MissedPollInterval => write!(f, "{subject} missed its poll interval"),
            CauseKind::SubscriptionChanged => write!(f, "{subject} changed its subscription"),
            CauseKind::TopicChanged => write!(f, "topic {subject} changed"),
            CauseKind::RightsChanged => write!(f, "the rights of a member changed"),
            CauseKind::Resumed => {
                write!(f, "the broker restarted or the group changed its protocol")
            }
        }?;
        self.reason.iter().try_for_each(|reason| write!(f, " ({reason})"))
    }
}

impl GroupReport {
    /// Offsets of a topic that the members no longer read grow old, and mean nothing.
    pub fn partitions_read(&self) -> impl Iterator<Item = &PartitionReport> {
        self.partitions.iter().filter(|partition| partition.owner.is_some() || self.members == 0)
    }
}

impl PartitionReport {
    /// The oldest unread record has under a day left, and less than it has waited, so that a short
    /// retention is no alarm by itself. The group will not have caught up by then.
    pub fn is_expiring(&self) -> bool {
        self.unread_expires_seconds.is_some_and(|left| {
            left < EXPIRES_SOON_SECONDS
                && Some(left) < self.lag_seconds
                && self.catch_up_seconds.is_none_or(|needed| needed > left)
        })
    }

    /// The part of the lag that waiting for the next commit, or for a transaction, does not explain.
    pub fn overdue_seconds(&self) -> Option<f64> {
        self.lag_seconds
            .filter(|_| self.held_by.is_none())
            .map(|lag| lag - (self.commit_interval_seconds - USUAL_COMMIT_SECONDS).max(0.0))
    }
}
