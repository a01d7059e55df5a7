//! One group: its membership under either protocol, and its offsets.

use std::collections::{BTreeMap, BTreeSet};

use super::classic::Classic;
use super::consumer::Consumer;
use super::history::Owners;
use super::offsets::{Stamp, Stored};
use super::records::Change;
use super::staged::Staged;
use super::*;

const NOT_A_CONSUMER_GROUP: GroupError =
    GroupError::GroupIdNotFound("the group is not a consumer group");

pub(super) enum Membership {
    Classic(Classic),
    Consumer(Consumer),
}

pub struct Group {
    pub(super) membership: Membership,
    offsets: BTreeMap<Partition, Stored>,
    pub staged: Staged,
    /// When the last member went. `None` while there are members, or if there never were.
    emptied: Option<Stamp>,
    had_members: bool,
}

impl Default for Group {
    fn default() -> Group {
        let membership = Membership::Classic(Classic::new(0));
        Group {
            membership,
            offsets: BTreeMap::new(),
            staged: Staged::default(),
            emptied: None,
            had_members: false,
        }
    }
}

impl Group {
    /// How a record changes the group. Offsets change no other way; membership is stored as it results.
    pub fn apply(&mut self, change: Change) {
        match (change, &mut self.membership) {
            (Change::Deleted, _) => *self = Group::default(),
            (Change::Committed { stamp, retention_ms, offsets }, _) => {
                offsets.iter().for_each(|(partition, _)| self.staged.overtake(partition));
                self.store(offsets, stamp, retention_ms);
            }
            (Change::Staged { producer, offsets }, _) => offsets
                .into_iter()
                .for_each(|(partition, offset)| self.staged.stage(producer, partition, offset)),
            (Change::Concluded { producer, committed, stamp }, _) => {
                let offsets = self.staged.conclude(producer, committed);
                self.store(offsets, stamp, None);
            }
            (Change::Forgotten(partitions), _) => {
                for partition in &partitions {
                    self.offsets.remove(partition);
                    self.staged.forget(partition);
                }
            }
            (Change::Emptied(stamp), _) => self.emptied = Some(stamp),
            (Change::Classic(group), membership) => *membership = Membership::Classic(group),
            (Change::Head(head), Membership::Consumer(group)) => group.head = head,
            (Change::Head(head), membership) => {
                let mut group = Consumer::default();
                group.head = head;
                *membership = Membership::Consumer(group);
            }
            (Change::Member(id, member), Membership::Consumer(group)) => {
                drop(group.members.insert(id, *member))
            }
            // Only after damage has taken the record that made it a consumer group.
            (Change::Member(..), Membership::Classic(_)) => {}
            (Change::Left(id), Membership::Consumer(group)) => drop(group.members.remove(&id)),
            (Change::Left(id), Membership::Classic(group)) => {
                group.members.remove(&id);
                group.state = State::PreparingRebalance;
            }
        }
    }

    fn store(
        &mut self,
        offsets: Vec<(Partition, Offset)>,
        stamp: Stamp,
        retention_ms: Option<i64>,
    ) {
        for (partition, offset) in offsets {
            let stored = Stored::new(offset, stamp, retention_ms, self.offsets.get(&partition));
            self.offsets.insert(partition, stored);
        }
    }

    /// The whole group, without the offsets of deleted topics.
    pub fn as_changes(&self, topics: &dyn Topics) -> Vec<Change> {
        let mut changes = vec![Change::Deleted];
        match &self.membership {
            Membership::Classic(group) => changes.push(Change::Classic(group.clone())),
            Membership::Consumer(group) => {
                changes.push(Change::Head(group.head.clone()));
                changes.extend(
                    group
                        .members
                        .iter()
                        .map(|(id, m)| Change::Member(id.clone(), Box::new(m.clone()))),
                );
            }
        }
        changes.extend(self.emptied.map(Change::Emptied));
        let live = self.offsets.iter().filter(|((topic, _), _)| topics.name(*topic).is_some());
        changes.extend(live.map(|(&partition, stored)| Change::Committed {
            stamp: stored.stamp,
            retention_ms: stored.retention_ms,
            offsets: vec![(partition, stored.offset.clone())],
        }));
        changes.extend(self.staged.as_changes());
        changes
    }

    pub fn resume(&mut self, turn: &mut Turn) {
        match &mut self.membership {
            Membership::Classic(group) => group.resume(turn),
            Membership::Consumer(group) => group.resume(turn),
        }
    }

    /// Ends a turn, in which the membership may have changed.
    pub fn conclude(&mut self, turn: &mut Turn) {
        if let Membership::Consumer(group) = &mut self.membership {
            group.conclude(turn);
            if let Some(downgraded) =
                (!turn.changes.is_empty()).then(|| migration::downgrade(group, turn)).flatten()
            {
                self.membership = Membership::Classic(downgraded);
            }
        }
        let has_members = self.member_count() > 0;
        if has_members {
            self.emptied = None;
        } else if self.had_members {
            turn.changes.push(Change::Emptied(Stamp::new(turn.env.now)));
        }
        self.had_members = has_members;
    }

    pub fn join(&mut self, join: Join, ticket: Ticket, turn: &mut Turn) -> Result<(), GroupError> {
        match &mut self.membership {
            Membership::Classic(group) => group.join(join, ticket, turn),
            Membership::Consumer(group) if !group.members.is_empty() => {
                group.classic_join(join, ticket, turn)
            }
            Membership::Consumer(_) => {
                let mut group = Classic::new(0);
                group.join(join, ticket, turn)?;
                turn.changes.push(Change::Classic(Classic::new(0)));
                self.membership = Membership::Classic(group);
                Ok(())
            }
        }
    }

    pub fn sync(&mut self, sync: Sync, ticket: Ticket, turn: &mut Turn) -> Result<(), GroupError> {
        match &mut self.membership {
            Membership::Classic(group) => group.sync(sync, ticket, turn),
            Membership::Consumer(group) => {
                let synced = group.classic_sync(sync, turn)?;
                turn.replies.push((ticket, Reply::Sync(Ok(synced))));
                Ok(())
            }
        }
    }

    pub fn heartbeat(&mut self, identity: &Identity, now_ms: i64) -> Result<(), GroupError> {
        match &mut self.membership {
            Membership::Classic(group) => group.heartbeat(identity, now_ms),
            Membership::Consumer(group) => group.classic_heartbeat(identity, now_ms),
        }
    }

    pub fn leave(&mut self, leavers: &[Leave], turn: &mut Turn) -> Vec<Result<(), GroupError>> {
        match &mut self.membership {
            Membership::Classic(group) => group.leave(leavers, turn),
            Membership::Consumer(group) => group.classic_leave(leavers, turn),
        }
    }

    pub fn beat(&mut self, beat: Beat, turn: &mut Turn) -> Result<BeatReply, GroupError> {
        beat.pattern.as_deref().map(pattern::compile).transpose()?;
        match &mut self.membership {
            Membership::Consumer(group) => group.beat(beat, turn),
            Membership::Classic(_) if beat.epoch != 0 => Err(NOT_A_CONSUMER_GROUP),
            Membership::Classic(group) => {
                let mut upgraded = migration::upgrade(group, turn)?;
                let reply = upgraded.beat(beat, turn);
                self.membership = Membership::Consumer(upgraded);
                reply
            }
        }
    }

    pub fn commit(&mut self, commit: Commit, turn: &mut Turn) -> Result<(), GroupError> {
        match &mut self.membership {
            // Older producers do not say for which member they commit.
            _ if commit.transaction.is_some() && commit.identity.is_nobody() => {}
            Membership::Classic(group) => group.check_commit(&commit, turn.now_ms())?,
            Membership::Consumer(group) => group.check_commit(&commit)?,
        }
        let Commit { retention_ms, offsets, transaction, .. } = commit;
        if !offsets.is_empty() {
            turn.changes.push(match transaction {
                None => {
                    Change::Committed { stamp: Stamp::new(turn.env.now), retention_ms, offsets }
                }
                Some(producer) => Change::Staged {
                    producer,
                    offsets: offsets
                        .into_iter()
                        .map(|(partition, offset)| (partition, Some(offset)))
                        .collect(),
                },
            });
        }
        Ok(())
    }

    pub fn offsets(&self, query: &OffsetQuery) -> Result<Offsets, GroupError> {
        if let (Membership::Consumer(group), Some((id, epoch))) = (&self.membership, &query.member)
        {
            group.check_query(id, *epoch)?;
        }
        let entry =
            |(&partition, stored): (&Partition, &Stored)| (partition, stored.offset.clone());
        Ok(match &query.partitions {
            None => self.offsets.iter().map(entry).collect(),
            Some(asked) => {
                asked.iter().filter_map(|p| self.offsets.get_key_value(p)).map(entry).collect()
            }
        })
    }

    pub fn committed(&self, partition: Partition) -> Option<&Stored> {
        self.offsets.get(&partition)
    }

    pub fn committed_partitions(&self) -> impl Iterator<Item = Partition> {
        self.offsets.keys().copied()
    }

    /// `None` if the broker cannot read the members' subscriptions.
    fn subscribed_topics(&self) -> Option<BTreeSet<String>> {
        match &self.membership {
            Membership::Classic(group) => group.subscribed_topics(),
            Membership::Consumer(group) => group.subscribed_topics(),
        }
    }

    pub fn delete_offsets(
        &self,
        partitions: &[Partition],
        turn: &mut Turn,
    ) -> Result<Vec<Result<(), GroupError>>, GroupError> {
        if self.member_count() > 0 && self.protocol_type() != CONSUMER_PROTOCOL {
            return Err(GroupError::NonEmptyGroup);
        }
        let (subscribed, mut forgotten) = (self.subscribed_topics(), Vec::new());
        let delete = |&partition: &Partition| {
            let name = turn.env.topics.name(partition.0).unwrap_or_default();
            if subscribed.as_ref().is_none_or(|names| names.contains(name)) {
                return Err(GroupError::GroupSubscribedToTopic);
            }
            let is_held = self.offsets.contains_key(&partition) || self.staged.holds(&partition);
            forgotten.extend(is_held.then_some(partition));
            Ok(())
        };
        let outcomes = partitions.iter().map(delete).collect();
        turn.changes.extend((!forgotten.is_empty()).then_some(Change::Forgotten(forgotten)));
        Ok(outcomes)
    }

    pub fn expire_members(&mut self, turn: &mut Turn) {
        match &mut self.membership {
            Membership::Classic(group) => group.expire(turn),
            Membership::Consumer(group) => group.expire(turn),
        }
    }

    /// An offset goes when nobody is subscribed to its topic, and neither its commit nor the group's
    /// last member is more recent than the retention. A group with nothing left goes after `grace_ms`.
    pub fn expire_offsets(&self, grace_ms: i64, turn: &mut Turn) {
        let (Env { now, topics, settings, .. }, subscribed) = (turn.env, self.subscribed_topics());
        let usual = settings.offsets_retention.map(|retention| retention.as_millis() as i64);
        let idle_ms = self.emptied.map_or(i64::MAX, |stamp| stamp.age_ms(now));
        let expired = |((topic, _), stored): &(&Partition, &Stored)| {
            let Some(name) = topics.name(*topic) else { return true };
            let too_old = match stored.retention_ms {
                Some(own) => stored.stamp.age_ms(now) >= own,
                None => usual.is_some_and(|usual| stored.stamp.age_ms(now).min(idle_ms) >= usual),
            };
            too_old && subscribed.as_ref().is_some_and(|names| !names.contains(name))
        };
        let gone: Vec<_> = self
            .offsets
            .iter()
            .filter(expired)
            .map(|(&partition, _)| partition)
            .filter(|partition| !self.staged.holds(partition))
            .collect();
        if gone.len() == self.offsets.len()
            && self.staged.is_empty()
            && self.is_unused()
            && idle_ms >= grace_ms
        {
            turn.changes.push(Change::Deleted);
        } else if !gone.is_empty() {
            turn.changes.push(Change::Forgotten(gone));
        }
    }

    pub fn next_deadline(&self, env: &Env) -> Option<i64> {
        match &self.membership {
            Membership::Classic(group) => group.next_deadline(),
            Membership::Consumer(group) => group.next_deadline(env),
        }
    }

    pub fn is_unused(&self) -> bool {
        match &self.membership {
            Membership::Classic(group) => group.is_unused(),
            Membership::Consumer(group) => group.members.is_empty(),
        }
    }

    pub fn member_count(&self) -> usize {
        match &self.membership {
            Membership::Classic(group) => group.members.len(),
            Membership::Consumer(group) => group.members.len(),
        }
    }

    fn protocol_type(&self) -> &str {
        match &self.membership {
            Membership::Classic(group) => &group.protocol_type,
            Membership::Consumer(_) => CONSUMER_PROTOCOL,
        }
    }

    pub fn listing(&self, id: &str) -> Listing {
        let (kind, state) = match &self.membership {
            Membership::Classic(group) => (Kind::Classic, group.state),
            Membership::Consumer(group) => (Kind::Consumer, group.state()),
        };
        Listing { id: id.into(), kind, state, protocol_type: self.protocol_type().into() }
    }

    pub fn describe(&self, id: &str) -> Description {
        let (epoch, protocol, members) = match &self.membership {
            Membership::Classic(group) => {
                let protocol =
                    if group.state == State::Stable { group.protocol_name.as_str() } else { "" };
                (group.generation, protocol, group.describe_members())
            }
            Membership::Consumer(group) => {
                (group.head.epoch, group.assignor().name(), group.describe_members())
            }
        };
        Description { listing: self.listing(id), epoch, protocol: protocol.into(), members }
    }

    /// By topic name and partition.
    pub fn progress(&self, env: &Env) -> Vec<Progress> {
        let owners: Owners = match &self.membership {
            Membership::Classic(group) => group.owners(),
            Membership::Consumer(group) => group.owners(),
        };
        let named =
            |&(topic, index): &Partition| Some(((env.topics.name(topic)?.to_owned(), index), None));
        let mut all: BTreeMap<_, _> = self.offsets.keys().filter_map(named).collect();
        all.extend(owners.into_iter().map(|(partition, owner)| (partition, Some(owner))));
        let progress = |((name, index), owner): ((String, i32), Option<String>)| {
            let (topic, _) =
                env.topics.find(&name).filter(|&(_, count)| (0..count).contains(&index))?;
            let mut progress =
                Progress::new((topic, index), name, self.offsets.get(&(topic, index)), env.now);
            progress.owner = owner;
            Some(progress)
        };
        all.into_iter().filter_map(progress).collect()
    }
}
