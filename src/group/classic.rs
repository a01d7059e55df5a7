//! A group of the classic protocol: all members join, their leader assigns, and all sync.
//!
//! | state | Heartbeat | SyncGroup | OffsetCommit | ends when |
//! |---|---|---|---|---|
//! | PreparingRebalance | rebalancing | rebalancing | taken | all have joined, or time is up |
//! | CompletingRebalance | fine | waits | rebalancing | the leader syncs |
//! | Stable | fine | answered | taken | a member comes, goes or asks |

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::history::{self, Owners};
use super::records::Change;
use super::*;
use crate::wire::consumer::{Assignment, Subscription, TopicPartitions};

/// A lone new member is let in at once. One that follows another this closely is part of a crowd...
const CROWD_MS: i64 = 3000;
/// ...and the round stays open this long after it, though not for longer than `CROWD_MS` in all.
const CROWD_QUIET_MS: i64 = 500;

#[derive(Clone, Serialize, Deserialize)]
pub struct Classic {
    pub state: State,
    pub generation: i32,
    pub protocol_type: String,
    pub protocol_name: String,
    pub leader: String,
    pub members: BTreeMap<String, Member>,
    /// The subscribed topics at the last rebalance, only to explain the next.
    topics: BTreeMap<String, Option<(Uuid, i32)>>,
    /// Ids that were given out and not yet used, with when they expire.
    #[serde(skip)]
    promised: BTreeMap<String, i64>,
    /// When the current round of joins or of syncs began.
    #[serde(skip)]
    round_began_ms: i64,
    #[serde(skip)]
    open_until_ms: Option<i64>,
    #[serde(skip)]
    last_newcomer_ms: Option<i64>,
    /// The group was empty when this round began.
    #[serde(skip)]
    is_first_round: bool,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Member {
    pub instance_id: Option<String>,
    pub client: Client,
    pub session_timeout_ms: i32,
    pub rebalance_timeout_ms: i32,
    pub protocols: Vec<Protocol>,
    pub assignment: Bytes,
    #[serde(skip)]
    pub heard_ms: i64,
    #[serde(skip)]
    pub joining: Option<Ticket>,
    #[serde(skip)]
    pub syncing: Option<Ticket>,
    #[serde(skip)]
    pub owes_sync: bool,
}

impl members::Member for Member {
    fn instance_id(&self) -> Option<&str> {
        self.instance_id.as_deref()
    }
}

impl Member {
    pub fn metadata(&self, protocol: &str) -> Option<&Bytes> {
        self.protocols.iter().find(|(name, _)| name == protocol).map(|(_, metadata)| metadata)
    }

    /// A member that waits for us cannot send heartbeats.
    fn session_deadline(&self) -> Option<i64> {
        let waits = self.joining.is_some() || self.syncing.is_some();
        (!waits).then_some(self.heard_ms + i64::from(self.session_timeout_ms))
    }

    fn update(&mut self, join: Join, now_ms: i64) {
        (self.client, self.protocols, self.heard_ms) = (join.client, join.protocols, now_ms);
        self.session_timeout_ms = join.session_timeout_ms;
        self.rebalance_timeout_ms = join.rebalance_timeout_ms;
    }

    /// Ends the requests that the member is waiting on.
    pub fn interrupt(&mut self, id: &str, error: GroupError, turn: &mut Turn) {
        if let Some(ticket) = self.joining.take() {
            turn.answer_join(ticket, id, Err(error.clone()));
            self.heard_ms = turn.now_ms();
        }
        if let Some(ticket) = self.syncing.take() {
            turn.replies.push((ticket, Reply::Sync(Err(error))));
            self.heard_ms = turn.now_ms();
        }
    }
}

impl Classic {
    pub fn new(generation: i32) -> Classic {
        Classic {
            state: State::Empty,
            generation,
            protocol_type: String::new(),
            protocol_name: String::new(),
            leader: String::new(),
            members: BTreeMap::new(),
            topics: BTreeMap::new(),
            promised: BTreeMap::new(),
            round_began_ms: 0,
            open_until_ms: None,
            is_first_round: false,
            last_newcomer_ms: None,
        }
    }

    pub fn is_unused(&self) -> bool {
        self.members.is_empty() && self.promised.is_empty()
    }

    /// An `Ok` leaves the reply to `ticket` in the turn, or to a later one.
    pub fn join(&mut self, join: Join, ticket: Ticket, turn: &mut Turn) -> Result<(), GroupError> {
        let same_type = self.members.is_empty() || self.protocol_type == join.protocol_type;
        if join.protocol_type.is_empty() || !same_type || !self.shares_a_protocol(&join) {
            return Err(GroupError::InconsistentGroupProtocol);
        }
        if !join.member_id.is_empty() && self.promised.remove(&join.member_id).is_none() {
            members::find(&self.members, &join.member_id, join.instance_id.as_deref())?;
            self.rejoin(join, ticket, turn);
            return Ok(());
        }
        let holder =
            join.instance_id.as_deref().and_then(|it| members::holder_of(&self.members, it));
        let id =
            if join.member_id.is_empty() { new_member_id(&join) } else { join.member_id.clone() };
        if let Some(old_id) = holder.map(str::to_owned) {
            self.replace(&old_id, id, join, ticket, turn);
        } else if self.members.len() + self.promised.len() >= MEMBERS_MAX {
            return Err(GroupError::GroupMaxSizeReached);
        } else if join.member_id.is_empty() && join.instance_id.is_none() && join.takes_id_first {
            turn.answer_join(ticket, &id, Err(GroupError::MemberIdRequired));
            self.promised.insert(id, turn.now_ms() + i64::from(join.session_timeout_ms));
        } else {
            self.admit(id, join, ticket, turn);
        }
        Ok(())
    }

    fn shares_a_protocol(&self, join: &Join) -> bool {
        let offers = |name: &String| join.protocols.iter().any(|(offered, _)| offered == name);
        // The members share one, so there is no need to ask them all about one that drops none.
        let drops_none = |member: &Member| member.protocols.iter().all(|(name, _)| offers(name));
        let is_shared =
            |(name, _): &Protocol| self.members.values().all(|m| m.metadata(name).is_some());
        self.members.get(&join.member_id).is_some_and(drops_none)
            || join.protocols.iter().any(is_shared)
    }

    fn admit(&mut self, id: String, join: Join, ticket: Ticket, turn: &mut Turn) {
        let now_ms = turn.now_ms();
        self.rebalance(history::cause(CauseKind::Joined, &id, None), turn);
        let last_newcomer = self.last_newcomer_ms.replace(now_ms);
        if !self.members.is_empty() && last_newcomer.is_some_and(|ms| now_ms - ms < CROWD_MS) {
            self.open_until_ms =
                Some((now_ms + CROWD_QUIET_MS).min(self.round_began_ms + CROWD_MS));
        }
        self.is_first_round |= self.members.is_empty();
        let delay_ms = turn.env.settings.initial_delay.as_millis() as i64;
        if self.is_first_round && delay_ms > 0 {
            let latest_ms = self.round_began_ms + i64::from(join.rebalance_timeout_ms);
            self.open_until_ms = Some((now_ms + delay_ms).min(latest_ms));
        }
        if self.members.is_empty() {
            (self.protocol_type, self.leader) = (join.protocol_type.clone(), id.clone());
        }
        let mut member = Member { instance_id: join.instance_id.clone(), ..Member::default() };
        member.update(join, now_ms);
        self.members.insert(id.clone(), member);
        self.wait_for_round(&id, ticket, turn);
    }

    fn rejoin(&mut self, join: Join, ticket: Ticket, turn: &mut Turn) {
        let id = join.member_id.clone();
        let changed = self.members[&id].protocols != join.protocols;
        let asks = changed || (self.state == State::Stable && id == self.leader);
        if self.state != State::PreparingRebalance && asks {
            let cause = self.explain_rejoin(&join, turn.env.topics);
            self.rebalance(cause, turn);
        }
        self.member(&id).update(join, turn.now_ms());
        if self.state == State::PreparingRebalance {
            self.wait_for_round(&id, ticket, turn);
        } else {
            // It lost the last reply.
            turn.answer_join(ticket, &id, Ok(self.joined(&id)));
        }
    }

    fn explain_rejoin(&self, join: &Join, topics: &dyn Topics) -> Cause {
        let names =
            |protocols: &[Protocol]| Subscription::decode(&protocols.first()?.1).map(|s| s.topics);
        let (id, reason) = (&join.member_id, join.reason.as_deref());
        match self.topics.iter().find(|&(name, seen)| topics.find(name) != *seen) {
            Some((name, _)) => history::cause(CauseKind::TopicChanged, name, None),
            None if names(&join.protocols) != names(&self.members[id].protocols) => {
                history::cause(CauseKind::SubscriptionChanged, id, reason)
            }
            None => history::cause(CauseKind::Rejoined, id, reason),
        }
    }

    /// A static member returns, and takes the place of its former self.
    fn replace(&mut self, old_id: &str, id: String, join: Join, ticket: Ticket, turn: &mut Turn) {
        let (can_skip, old_leader) = (join.can_skip_assignment, self.leader.clone());
        let mut member = self.members.remove(old_id).expect("the holder is a member");
        member.interrupt(old_id, GroupError::FencedInstanceId, turn);
        let names = |member: &Member| {
            Some(Subscription::decode(member.metadata(&self.protocol_name)?)?.topics)
        };
        let before = names(&member);
        member.update(join, turn.now_ms());
        let resubscribed = self.protocol_type == CONSUMER_PROTOCOL && names(&member) != before;
        self.members.insert(id.clone(), member);
        if old_leader == old_id {
            self.leader = id.clone();
        }
        if self.state != State::Stable
            || resubscribed
            || self.choose_protocol() != self.protocol_name
        {
            self.rebalance(history::cause(CauseKind::Joined, &id, None), turn);
            // Otherwise a restart would bring back the old id, and fence the new one for good.
            turn.changes.push(Change::Classic(self.clone()));
            return self.wait_for_round(&id, ticket, turn);
        }
        turn.changes.push(Change::Classic(self.clone()));
        let mut joined = self.joined(&id);
        if can_skip {
            joined.skip_assignment = self.leader == id;
        } else {
            // It must not learn that it leads, or it would assign, and nobody would hear of it.
            (joined.leader, joined.members) = (old_leader, Vec::new());
        }
        turn.answer_join(ticket, &id, Ok(joined));
    }

    fn wait_for_round(&mut self, id: &str, ticket: Ticket, turn: &mut Turn) {
        let member = self.member(id);
        member.interrupt(id, GroupError::RebalanceInProgress, turn);
        member.joining = Some(ticket);
        // A cooperative member lists the partitions that it goes on reading while it joins.
        let count =
            |named: TopicPartitions| named.iter().map(|(_, indexes)| indexes.len()).sum::<usize>();
        let subscription =
            member.protocols.first().and_then(|(_, metadata)| Subscription::decode(metadata));
        let kept = subscription.map_or(0, |subscription| count(subscription.owned));
        let had = Assignment::decode(&member.assignment)
            .map_or(usize::MAX, |assignment| count(assignment.partitions));
        if kept < had || self.members.len() == 1 {
            turn.history.pause(turn.now_ms());
        }
        self.close_round_if_ready(turn);
    }

    /// Starts a round of joins, unless one is open.
    pub fn rebalance(&mut self, cause: Cause, turn: &mut Turn) {
        turn.history.note(turn.env.now, cause, || self.owners());
        if self.state == State::PreparingRebalance {
            return;
        }
        (self.state, self.round_began_ms) = (State::PreparingRebalance, turn.now_ms());
        for (id, member) in &mut self.members {
            member.interrupt(id, GroupError::RebalanceInProgress, turn);
            member.owes_sync = false;
        }
    }

    fn close_round_if_ready(&mut self, turn: &mut Turn) {
        self.open_until_ms.take_if(|until| *until <= turn.now_ms());
        let waiting = self.open_until_ms.is_some() || !self.promised.is_empty();
        if self.state == State::PreparingRebalance
            && (!waiting || self.members.is_empty())
            && self.members.values().all(|member| member.joining.is_some())
        {
            self.close_round(turn);
        }
    }

    fn close_round(&mut self, turn: &mut Turn) {
        (self.round_began_ms, self.open_until_ms) = (turn.now_ms(), None);
        self.is_first_round = false;
        let joined =
            || self.members.iter().filter(|(_, member)| member.joining.is_some()).map(|(id, _)| id);
        let leader = joined().find(|&id| *id == self.leader).or(joined().next()).cloned();
        if leader.is_none() && !self.members.is_empty() {
            // Only absent static members are left. The round stays open until one returns or expires.
            return;
        }
        self.generation = self.generation.checked_add(1).unwrap_or(1);
        (self.leader, self.protocol_name) = (leader.unwrap_or_default(), self.choose_protocol());
        if self.members.is_empty() {
            return self.settle(State::Empty, turn);
        }
        self.state = State::CompletingRebalance;
        for id in Vec::from_iter(self.members.keys().cloned()) {
            let member = self.member(&id);
            member.owes_sync = true;
            if let Some(ticket) = member.joining.take() {
                member.heard_ms = turn.now_ms();
                turn.answer_join(ticket, &id, Ok(self.joined(&id)));
            }
        }
    }

    /// Each member votes for the first of its protocols that all support.
    pub fn choose_protocol(&self) -> String {
        let Some(first) = self.members.values().next() else { return String::new() };
        let names = first.protocols.iter().map(|(name, _)| name);
        let shared = names.filter(|name| self.members.values().all(|m| m.metadata(name).is_some()));
        let mut votes: BTreeMap<&String, usize> = shared.map(|name| (name, 0)).collect();
        for member in self.members.values() {
            let choice = member.protocols.iter().find(|(name, _)| votes.contains_key(name));
            if let Some((name, _)) = choice {
                *votes.entry(name).or_default() += 1;
            }
        }
        votes
            .into_iter()
            .max_by_key(|&(_, count)| count)
            .map(|(name, _)| name.clone())
            .unwrap_or_default()
    }

    fn joined(&self, id: &str) -> Joined {
        let entry = |(id, member): (&String, &Member)| {
            let metadata = member.metadata(&self.protocol_name).cloned().unwrap_or_default();
            (id.clone(), member.instance_id.clone(), metadata)
        };
        Joined {
            generation: self.generation,
            protocol_type: self.protocol_type.clone(),
            protocol_name: self.protocol_name.clone(),
            leader: self.leader.clone(),
            skip_assignment: false,
            members: if id == self.leader {
                self.members.iter().map(entry).collect()
            } else {
                Vec::new()
            },
        }
    }

    fn settle(&mut self, state: State, turn: &mut Turn) {
        self.state = state;
        let names = self.subscribed_topics().unwrap_or_default();
        self.topics =
            names.into_iter().map(|name| (name.clone(), turn.env.topics.find(&name))).collect();
        turn.changes.push(Change::Classic(self.clone()));
        turn.history.end(turn.env.now, || self.owners());
    }

    /// An `Ok` leaves the reply to `ticket` in the turn, or to a later one.
    pub fn sync(&mut self, sync: Sync, ticket: Ticket, turn: &mut Turn) -> Result<(), GroupError> {
        self.check(&sync.identity)?;
        if sync.protocol_type.is_some_and(|claimed| claimed != self.protocol_type)
            || sync.protocol_name.is_some_and(|claimed| claimed != self.protocol_name)
        {
            return Err(GroupError::InconsistentGroupProtocol);
        }
        if self.state == State::PreparingRebalance {
            return Err(GroupError::RebalanceInProgress);
        }
        let id = &sync.identity.member_id;
        let member = self.member(id);
        member.interrupt(id, GroupError::RebalanceInProgress, turn);
        (member.syncing, member.owes_sync) = (Some(ticket), false);
        if self.state == State::Stable {
            self.answer_sync(id, turn);
        } else if *id == self.leader {
            let mut assignments = BTreeMap::from_iter(sync.assignments);
            for (id, member) in &mut self.members {
                member.assignment = assignments.remove(id).unwrap_or_default();
            }
            self.settle(State::Stable, turn);
            Vec::from_iter(self.members.keys().cloned())
                .iter()
                .for_each(|id| self.answer_sync(id, turn));
        }
        Ok(())
    }

    fn answer_sync(&mut self, id: &str, turn: &mut Turn) {
        let member = self.member(id);
        let Some(ticket) = member.syncing.take() else { return };
        member.heard_ms = turn.now_ms();
        let assignment = member.assignment.clone();
        let (protocol_type, protocol_name) =
            (self.protocol_type.clone(), self.protocol_name.clone());
        turn.replies
            .push((ticket, Reply::Sync(Ok(Synced { protocol_type, protocol_name, assignment }))));
    }

    pub fn heartbeat(&mut self, identity: &Identity, now_ms: i64) -> Result<(), GroupError> {
        self.check(identity)?;
        self.member(&identity.member_id).heard_ms = now_ms;
        match self.state {
            State::PreparingRebalance => Err(GroupError::RebalanceInProgress),
            _ => Ok(()),
        }
    }

    pub fn check_commit(&mut self, commit: &Commit, now_ms: i64) -> Result<(), GroupError> {
        let identity = &commit.identity;
        if identity.epoch < 0 && self.state == State::Empty {
            return Ok(());
        }
        self.check(identity)?;
        if self.state == State::CompletingRebalance && commit.transaction.is_none() {
            return Err(GroupError::RebalanceInProgress);
        }
        self.member(&identity.member_id).heard_ms = now_ms;
        Ok(())
    }

    /// All go before the round may close, so that none is assigned to on its way out.
    pub fn leave(&mut self, leavers: &[Leave], turn: &mut Turn) -> Vec<Result<(), GroupError>> {
        let outcomes = leavers.iter().map(|leave| self.let_go(leave, turn)).collect();
        self.close_round_if_ready(turn);
        outcomes
    }

    fn let_go(&mut self, leave: &Leave, turn: &mut Turn) -> Result<(), GroupError> {
        if self.promised.remove(&leave.member_id).is_none() {
            let id = members::leaver(&self.members, leave)?.to_owned();
            let reason = leave.reason.as_deref();
            self.remove(
                &id,
                history::cause(history::leaving(reason), &id, reason),
                turn.now_ms(),
                turn,
            );
        }
        Ok(())
    }

    fn remove(&mut self, id: &str, cause: Cause, unread_since_ms: i64, turn: &mut Turn) {
        self.member(id).interrupt(id, GroupError::UnknownMemberId, turn);
        self.rebalance(cause, turn);
        turn.history.pause(unread_since_ms);
        self.members.remove(id);
        turn.changes.push(Change::Left(id.into()));
    }

    pub fn expire(&mut self, turn: &mut Turn) {
        let now_ms = turn.now_ms();
        self.promised.retain(|_, deadline| *deadline > now_ms);
        let (preparing, round_over) = (
            self.state == State::PreparingRebalance,
            self.round_deadline().is_some_and(|at| at <= now_ms),
        );
        let verdict = |(id, member): (&String, &Member)| {
            let absent = preparing && member.joining.is_none() && member.instance_id.is_none();
            if member.session_deadline().is_some_and(|deadline| deadline <= now_ms) {
                Some((id.clone(), CauseKind::MissedSession, member.heard_ms))
            } else if round_over && (absent || member.owes_sync) {
                Some((id.clone(), CauseKind::MissedPollInterval, self.round_began_ms))
            } else {
                None
            }
        };
        for (id, kind, since_ms) in Vec::from_iter(self.members.iter().filter_map(verdict)) {
            self.remove(&id, history::cause(kind, &id, None), since_ms, turn);
        }
        if preparing && round_over {
            self.close_round(turn);
        }
        self.close_round_if_ready(turn);
    }

    fn round_deadline(&self) -> Option<i64> {
        let open =
            self.state == State::PreparingRebalance || self.members.values().any(|m| m.owes_sync);
        let longest = self.members.values().map(|member| member.rebalance_timeout_ms).max()?;
        // The floor keeps a round that absent members hold open from spinning.
        open.then_some(self.round_began_ms + i64::from(longest.max(100)))
    }

    pub fn next_deadline(&self) -> Option<i64> {
        let sessions = self.members.values().filter_map(Member::session_deadline);
        sessions
            .chain(self.promised.values().copied())
            .chain(self.round_deadline())
            .chain(self.open_until_ms)
            .min()
    }

    /// After a start, every member has a whole session in which to show itself.
    pub fn resume(&mut self, turn: &mut Turn) {
        self.members.values_mut().for_each(|member| member.heard_ms = turn.now_ms());
        if self.members.is_empty() {
            (self.state, self.protocol_name) = (State::Empty, String::new());
        } else if std::mem::replace(&mut self.state, State::Stable) != State::Stable {
            self.rebalance(history::cause(CauseKind::Resumed, "", None), turn);
        }
    }

    fn member(&mut self, id: &str) -> &mut Member {
        self.members.get_mut(id).expect("the member was checked")
    }

    fn check(&self, identity: &Identity) -> Result<(), GroupError> {
        members::find(&self.members, &identity.member_id, identity.instance_id.as_deref())?;
        if identity.epoch != self.generation {
            return Err(GroupError::IllegalGeneration);
        }
        Ok(())
    }

    /// `None` if the broker cannot tell.
    pub fn subscribed_topics(&self) -> Option<BTreeSet<String>> {
        let mut names = BTreeSet::new();
        for member in self.members.values() {
            let metadata = member
                .metadata(&self.protocol_name)
                .filter(|_| self.protocol_type == CONSUMER_PROTOCOL);
            names.extend(Subscription::decode(metadata?)?.topics);
        }
        Some(names)
    }

    pub fn owners(&self) -> Owners {
        let mut owners = Owners::new();
        for (id, member) in self.members.iter().filter(|_| self.protocol_type == CONSUMER_PROTOCOL)
        {
            for (topic, indexes) in
                Assignment::decode(&member.assignment).unwrap_or_default().partitions
            {
                owners
                    .extend(indexes.into_iter().map(|index| ((topic.clone(), index), id.clone())));
            }
        }
        owners
    }

    pub fn describe_members(&self) -> Vec<MemberDescription> {
        let stable = self.state == State::Stable;
        let describe = |(id, member): (&String, &Member)| MemberDescription {
            member_id: id.clone(),
            instance_id: member.instance_id.clone(),
            client: member.client.clone(),
            metadata: member
                .metadata(&self.protocol_name)
                .filter(|_| stable)
                .cloned()
                .unwrap_or_default(),
            assignment: member.assignment.clone(),
            ..MemberDescription::default()
        };
        self.members.iter().map(describe).collect()
    }
}
