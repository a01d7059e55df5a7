//! A live group between the two protocols. While it has a member of the consumer protocol it is a
//! consumer group, and the classic requests of its other members are translated.

use std::collections::BTreeMap;

use bytes::Bytes;

use super::classic::{self, Classic};
use super::consumer::{Consumer, update};
use super::history;
use super::reconcile::{ClassicSide, Member, Step};
use super::records::Change;
use super::*;
use crate::wire::consumer::{Assignment, Subscription, TopicPartitions};

fn by_id(named: &TopicPartitions, topics: &dyn Topics) -> Partitions {
    let mut partitions = Partitions::new();
    for (name, indexes) in named {
        let Some((id, count)) = topics.find(name) else { continue };
        let real = indexes.iter().filter(|index| (0..count).contains(index));
        partitions.extend(real.map(|&index| (id, index)));
    }
    partitions
}

fn encode(partitions: impl Iterator<Item = Partition>, topics: &dyn Topics) -> Bytes {
    let mut named = BTreeMap::<&str, Vec<i32>>::new();
    for (topic, index) in partitions {
        topics.name(topic).inspect(|name| named.entry(name).or_default().push(index));
    }
    Assignment::encode(
        named.into_iter().map(|(name, indexes)| (name.to_owned(), indexes)).collect(),
    )
}

/// Every member keeps what it has.
pub fn upgrade(group: &mut Classic, turn: &mut Turn) -> Result<Consumer, GroupError> {
    let refusal =
        || GroupError::GroupIdNotFound("the group has classic members whose assignor is their own");
    let mut upgraded = Consumer::new(group.generation);
    for (id, old) in &group.members {
        let metadata = old.protocols.first().filter(|_| group.protocol_type == CONSUMER_PROTOCOL);
        let subscription = metadata.and_then(|(_, metadata)| Subscription::decode(metadata));
        let assignment =
            Assignment::decode(&old.assignment).filter(|assignment| !assignment.has_user_data);
        let (subscription, assignment) = subscription.zip(assignment).ok_or_else(refusal)?;
        let target = by_id(&assignment.partitions, turn.env.topics);
        let side = ClassicSide {
            session_timeout_ms: old.session_timeout_ms,
            protocols: old.protocols.clone(),
        };
        let member = Member {
            instance_id: old.instance_id.clone(),
            client: old.client.clone(),
            rack: subscription.rack,
            rebalance_timeout_ms: old.rebalance_timeout_ms,
            topics: subscription.topics,
            classic: Some(side),
            epoch: group.generation,
            previous_epoch: group.generation,
            assigned: target.iter().map(|&partition| (partition, group.generation)).collect(),
            target,
            heard_ms: turn.now_ms(),
            ..Member::default()
        };
        upgraded.held.extend(member.held());
        for (topic, _) in member.held() {
            let name = turn.env.topics.name(topic).unwrap_or_default();
            upgraded.head.topics.entry(topic).or_insert_with(|| {
                (name.to_owned(), turn.env.topics.find(name).map_or(0, |(_, count)| count))
            });
        }
        upgraded.members.insert(id.clone(), member);
        upgraded.touch(id);
    }
    for (id, member) in &mut group.members {
        member.interrupt(id, GroupError::RebalanceInProgress, turn);
    }
    turn.changes.push(Change::Head(upgraded.head.clone()));
    // A static member may take its own place and raise no epoch, so a rebalance that this cuts
    // short must be made up for here.
    let partitions: usize = upgraded.head.topics.values().map(|&(_, count)| count as usize).sum();
    let rebalancing = !matches!(group.state, State::Stable | State::Empty);
    if rebalancing || upgraded.held.len() < partitions {
        upgraded.retarget(Some(history::cause(CauseKind::Resumed, "", None)), turn);
    }
    Ok(upgraded)
}

/// `None` unless there are members and all speak the classic protocol.
pub fn downgrade(group: &Consumer, turn: &mut Turn) -> Option<Classic> {
    if group.members.is_empty() || group.members.values().any(|member| member.classic.is_none()) {
        return None;
    }
    let mut downgraded = Classic::new(group.head.epoch);
    for (id, old) in &group.members {
        let side = old.classic.clone()?;
        let member = classic::Member {
            instance_id: old.instance_id.clone(),
            client: old.client.clone(),
            session_timeout_ms: side.session_timeout_ms,
            rebalance_timeout_ms: old.rebalance_timeout_ms,
            protocols: side.protocols,
            assignment: encode(old.held(), turn.env.topics),
            heard_ms: old.heard_ms,
            ..classic::Member::default()
        };
        downgraded.members.insert(id.clone(), member);
    }
    // The departure that brought this about raised the epoch, which the members have not heard of.
    downgraded.generation = group.members.values().map(|member| member.epoch).max()?;
    downgraded.protocol_type = CONSUMER_PROTOCOL.into();
    downgraded.protocol_name = downgraded.choose_protocol();
    downgraded.rebalance(history::cause(CauseKind::Resumed, "", None), turn);
    turn.changes.push(Change::Classic(downgraded.clone()));
    Some(downgraded)
}

impl Consumer {
    pub fn classic_join(
        &mut self,
        join: Join,
        ticket: Ticket,
        turn: &mut Turn,
    ) -> Result<(), GroupError> {
        let sides = || self.members.values().filter_map(|member| member.classic.as_ref());
        let shared = |(name, _): &Protocol| {
            sides().all(|side| side.protocols.iter().any(|(n, _)| n == name))
        };
        let compatible =
            join.protocol_type == CONSUMER_PROTOCOL && join.protocols.iter().any(shared);
        let first = join.protocols.first().filter(|_| compatible);
        let read =
            |(name, metadata): &Protocol| Some((name.clone(), Subscription::decode(metadata)?));
        let (protocol_name, subscription) =
            first.and_then(read).ok_or(GroupError::InconsistentGroupProtocol)?;
        let is_new = join.member_id.is_empty();
        let id = if is_new { new_member_id(&join) } else { join.member_id };
        if is_new && join.instance_id.is_none() && join.takes_id_first {
            turn.answer_join(ticket, &id, Err(GroupError::MemberIdRequired));
            return Ok(());
        }
        if !is_new && join.instance_id.is_some() {
            self.find(&id, join.instance_id.as_deref())?;
        }
        let mut cause = self.enter(&id, join.instance_id, true)?;
        self.set_viewer(&id, &join.client.viewer);
        let member = self.member(&id);
        if update(&mut member.topics, Some(subscription.topics))
            | update(&mut member.pattern, Some(None))
        {
            cause.get_or_insert_with(|| history::cause(CauseKind::SubscriptionChanged, &id, None));
        }
        member.classic = Some(ClassicSide {
            session_timeout_ms: join.session_timeout_ms,
            protocols: join.protocols,
        });
        (member.client, member.rack, member.assignor) = (join.client, subscription.rack, None);
        member.rebalance_timeout_ms = join.rebalance_timeout_ms;
        // It may have taken the place of a static member of the other protocol.
        (member.unconfirmed, member.pattern_waits) = Default::default();
        self.touch(&id);
        self.advance(&id, cause, Some(&by_id(&subscription.owned, turn.env.topics)), turn);
        let member = self.member(&id);
        member.due_ms = Some(turn.now_ms() + i64::from(member.rebalance_timeout_ms));
        let protocol_type = CONSUMER_PROTOCOL.into();
        let joined =
            Joined { generation: member.epoch, protocol_type, protocol_name, ..Joined::default() };
        turn.answer_join(ticket, &id, Ok(joined));
        Ok(())
    }

    fn check_classic(&self, identity: &Identity) -> Result<&ClassicSide, GroupError> {
        let member = self.find(&identity.member_id, identity.instance_id.as_deref())?;
        let side = member.classic.as_ref().ok_or(GroupError::UnknownMemberId)?;
        if member.epoch == identity.epoch { Ok(side) } else { Err(GroupError::IllegalGeneration) }
    }

    pub fn classic_sync(&mut self, sync: Sync, turn: &mut Turn) -> Result<Synced, GroupError> {
        let side = self.check_classic(&sync.identity)?;
        let protocol_name =
            side.protocols.first().map(|(name, _)| name.clone()).unwrap_or_default();
        if sync.protocol_type.is_some_and(|claimed| claimed != CONSUMER_PROTOCOL)
            || sync.protocol_name.is_some_and(|claimed| claimed != protocol_name)
        {
            return Err(GroupError::InconsistentGroupProtocol);
        }
        let (group_epoch, member) = (self.head.epoch, self.member(&sync.identity.member_id));
        if member.epoch < group_epoch && member.step != Step::Revoking {
            return Err(GroupError::RebalanceInProgress);
        }
        (member.heard_ms, member.due_ms) = (turn.now_ms(), None);
        let assignment = encode(member.assigned.keys().copied(), turn.env.topics);
        Ok(Synced { protocol_type: CONSUMER_PROTOCOL.into(), protocol_name, assignment })
    }

    /// Asks the member to join again when that would take it a step towards its target.
    pub fn classic_heartbeat(
        &mut self,
        identity: &Identity,
        now_ms: i64,
    ) -> Result<(), GroupError> {
        self.check_classic(identity)?;
        let member = self.members.get_mut(&identity.member_id).expect("the member was checked");
        member.heard_ms = now_ms;
        let can_move = match member.step {
            Step::Stable => false,
            Step::Revoking => true,
            Step::Waiting => member.can_gain(&self.held),
        };
        if member.epoch == self.head.epoch && !can_move {
            return Ok(());
        }
        member.due_ms.get_or_insert(now_ms + i64::from(member.rebalance_timeout_ms));
        Err(GroupError::RebalanceInProgress)
    }

    /// Also how an operator removes a member of either protocol.
    pub fn classic_leave(
        &mut self,
        leavers: &[Leave],
        turn: &mut Turn,
    ) -> Vec<Result<(), GroupError>> {
        let mut going = BTreeMap::new();
        let mut check = |leave: &Leave| {
            let (id, reason) = (members::leaver(&self.members, leave)?, leave.reason.as_deref());
            going.insert(id.to_owned(), history::cause(history::leaving(reason), id, reason));
            Ok(())
        };
        let outcomes = leavers.iter().map(&mut check).collect();
        self.remove(
            going.into_iter().map(|(id, cause)| (cause, id, turn.now_ms())).collect(),
            turn,
        );
        outcomes
    }
}
