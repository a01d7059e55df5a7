//! A member of a consumer-protocol group, and its way from the partitions it has to its target.
//! A partition is given to a member only after its last owner has let go of it.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Assignor, Client, Partition, Partitions, Protocol};

/// The epoch of a static member that has left and means to return.
pub const AWAY: i32 = -2;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Step {
    #[default]
    Stable,
    /// It has been told to give up partitions, and has not said that it did.
    Revoking,
    /// Others still hold part of its target.
    Waiting,
}

/// What a member that speaks the classic protocol has besides.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct ClassicSide {
    pub session_timeout_ms: i32,
    pub protocols: Vec<Protocol>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Member {
    pub instance_id: Option<String>,
    pub client: Client,
    pub rack: Option<String>,
    pub rebalance_timeout_ms: i32,
    pub topics: BTreeSet<String>,
    pub pattern: Option<String>,
    /// The pattern counts only from its next heartbeat.
    #[serde(skip)]
    pub pattern_waits: bool,
    pub assignor: Option<Assignor>,
    pub classic: Option<ClassicSide>,
    pub epoch: i32,
    pub previous_epoch: i32,
    pub step: Step,
    /// Each with the epoch in which it was given.
    pub assigned: BTreeMap<Partition, i32>,
    pub revoking: BTreeMap<Partition, i32>,
    pub target: Partitions,
    /// Assigned, and not yet named in a heartbeat: the reply may have been lost.
    #[serde(skip)]
    pub unconfirmed: Partitions,
    /// When it was last given a partition.
    #[serde(skip)]
    pub given_ms: i64,
    #[serde(skip)]
    pub heard_ms: i64,
    /// As it was set at that time. The member cannot know of a shorter one before it next beats.
    #[serde(skip)]
    pub session: Option<Duration>,
    /// When it must have done what it was asked: revoke, or on the classic side join or sync.
    #[serde(skip)]
    pub due_ms: Option<i64>,
}

impl super::members::Member for Member {
    fn instance_id(&self) -> Option<&str> {
        self.instance_id.as_deref()
    }
}

impl Member {
    pub fn held(&self) -> impl Iterator<Item = Partition> + '_ {
        self.assigned.keys().chain(self.revoking.keys()).copied()
    }

    pub fn is_settled(&self, group_epoch: i32) -> bool {
        self.step == Step::Stable && self.epoch == group_epoch
    }

    /// Whether part of its target has come free.
    pub fn can_gain(&self, held: &HashSet<Partition>) -> bool {
        self.target.iter().any(|partition| !held.contains(partition))
    }

    /// Whether it is to lose a partition that it has not confirmed. Until it has, a heartbeat without
    /// that partition proves nothing, and a client that never heard of it would send none.
    /// The wait is bounded, since a client that cannot look up a topic never confirms.
    pub fn must_confirm(&self, now_ms: i64, is_subscribed: impl Fn(&Partition) -> bool) -> bool {
        let session_ms = self.session.unwrap_or_default().as_millis() as i64;
        now_ms < self.given_ms + session_ms.min(self.rebalance_timeout_ms.into())
            && self.unconfirmed.difference(&self.target).any(is_subscribed)
    }

    /// A lost reply leaves a member one epoch behind, with nothing that it should not have.
    pub fn accepts_epoch(&self, epoch: i32, owned: Option<&Partitions>) -> bool {
        let harmless =
            || owned.is_some_and(|owned| owned.iter().all(|p| self.assigned.contains_key(p)));
        epoch == 0
            || epoch == self.epoch
            || (epoch < self.epoch && epoch == self.previous_epoch && harmless())
    }

    /// A commit may cross the reply that raises the member's epoch, and is as good as ever for the
    /// partitions that the member has held all along.
    pub fn may_commit(&self, epoch: i32, mut partitions: impl Iterator<Item = Partition>) -> bool {
        let given = |partition| self.assigned.get(&partition).or(self.revoking.get(&partition));
        epoch == self.epoch
            || (epoch < self.epoch && partitions.all(|p| given(p).is_some_and(|&at| at <= epoch)))
    }

    /// Takes the next step that is safe. `owned` is what the member says it has, if it says so, and
    /// `held` what the whole group holds. Returns whether anything changed.
    pub fn reconcile(
        &mut self,
        group_epoch: i32,
        owned: Option<&Partitions>,
        held: &mut HashSet<Partition>,
    ) -> bool {
        let may_own = |partitions: &BTreeMap<Partition, i32>| {
            !partitions.is_empty()
                && owned.is_none_or(|owned| partitions.keys().any(|p| owned.contains(p)))
        };
        let blocked =
            self.step == Step::Waiting && self.epoch == group_epoch && !self.can_gain(held);
        if self.is_settled(group_epoch) || blocked || may_own(&self.revoking) {
            return false;
        }
        let mut release = |partitions: &mut BTreeMap<Partition, i32>| {
            for partition in std::mem::take(partitions).keys() {
                held.remove(partition);
            }
        };
        release(&mut self.revoking);
        self.revoking =
            self.assigned.extract_if(.., |partition, _| !self.target.contains(partition)).collect();
        if may_own(&self.revoking) {
            self.step = Step::Revoking;
            return true;
        }
        release(&mut self.revoking);
        let free = self.target.iter().filter(|&&partition| held.insert(partition));
        self.assigned.extend(free.map(|&partition| (partition, group_epoch)));
        self.step =
            if self.assigned.len() < self.target.len() { Step::Waiting } else { Step::Stable };
        if self.epoch != group_epoch {
            self.previous_epoch = std::mem::replace(&mut self.epoch, group_epoch);
        }
        true
    }
}
