//! A group of the consumer protocol (KIP-848). The broker computes each member's target whenever the
//! group's epoch rises, and heartbeats move the members towards it one by one.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::assign::Subscriber;
use super::history::{self, Owners};
use super::pattern::{Pattern, compile};
use super::reconcile::{AWAY, Member, Step};
use super::records::Change;
use super::*;

const LEAVE: i32 = -1;
/// A member that is on its way to its target is asked back this soon, to keep the pause short.
const UNSETTLED_INTERVAL_MS: i32 = 100;

/// Each topic's name and partition count.
type TopicSizes = BTreeMap<Uuid, (String, i32)>;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Head {
    pub epoch: i32,
    /// The topics that the targets were computed for.
    pub topics: TopicSizes,
}

#[derive(Default)]
pub struct Consumer {
    pub head: Head,
    pub members: BTreeMap<String, Member>,
    /// What the members have, or have yet to give up.
    pub held: HashSet<Partition>,
    topics_version: Option<u64>,
    /// A hash of the subscriptions as they were last looked at.
    subscriptions: Option<u64>,
    /// The members that this turn has changed or removed.
    touched: BTreeSet<String>,
}

impl Consumer {
    pub fn new(epoch: i32) -> Consumer {
        Consumer { head: Head { epoch, ..Head::default() }, ..Consumer::default() }
    }

    pub fn state(&self) -> State {
        match self.members.values().all(|member| member.is_settled(self.head.epoch)) {
            _ if self.members.is_empty() => State::Empty,
            true => State::Stable,
            false => State::Reconciling,
        }
    }

    pub fn beat(&mut self, beat: Beat, turn: &mut Turn) -> Result<BeatReply, GroupError> {
        if beat.epoch < 0 {
            return self.depart(beat, turn);
        }
        let (id, mut cause) = if beat.epoch == 0 {
            let id =
                if beat.member_id.is_empty() { Uuid::new_v4().to_string() } else { beat.member_id };
            let cause = self.enter(&id, beat.instance_id.clone(), false)?;
            (id, cause)
        } else {
            let member = self.find(&beat.member_id, beat.instance_id.as_deref())?;
            if member.classic.is_some() || !member.accepts_epoch(beat.epoch, beat.owned.as_ref()) {
                return Err(GroupError::FencedMemberEpoch);
            }
            (beat.member_id, None)
        };
        let is_full = beat.rebalance_timeout_ms.is_some() && beat.owned.is_some();
        self.set_viewer(&id, &beat.client.viewer);
        let member = self.member(&id);
        let pattern =
            beat.pattern.map(|pattern| Some(pattern).filter(|pattern| !pattern.is_empty()));
        // A join says all, and inherits no subscription from the member whose place it takes.
        let joins = beat.epoch == 0;
        let resubscribed = update(&mut member.topics, beat.topics.or(joins.then(BTreeSet::new)))
            | update(&mut member.pattern, pattern.or(joins.then_some(None)))
            | update(&mut member.assignor, beat.assignor.map(Some).or(joins.then_some(None)));
        // As on Kafka, a new member with both names and a pattern first gets the named topics.
        let is_new = joins && member.assigned.is_empty() && member.pattern.is_some();
        let waits = is_new && member.topics.iter().any(|name| turn.env.topics.find(name).is_some());
        let resubscribed = resubscribed | update(&mut member.pattern_waits, Some(waits));
        let changed = update(&mut member.client, Some(beat.client))
            | update(&mut member.rack, beat.rack.map(Some))
            | update(&mut member.rebalance_timeout_ms, beat.rebalance_timeout_ms)
            | update(&mut member.classic, Some(None));
        if changed || resubscribed {
            self.touch(&id);
        }
        if resubscribed {
            cause.get_or_insert_with(|| history::cause(CauseKind::SubscriptionChanged, &id, None));
        }
        let (mut owned, member) = (beat.owned, self.member(&id));
        if let Some(owned) = &owned {
            member.unconfirmed.retain(|partition| !joins && !owned.contains(partition));
        }
        if let Some(owned) = owned.as_mut().filter(|_| !is_full) {
            // Java acknowledges nothing while it looks up a topic's name, and then takes it all.
            owned.extend(self.members[&id].assigned.keys());
        }
        let moved = self.advance(&id, cause, owned.as_ref(), turn);
        let member = self.member(&id);
        if joins {
            (member.unconfirmed, member.given_ms) =
                (member.assigned.keys().copied().collect(), turn.now_ms());
        }
        // librdkafka repeats a heartbeat that has timed out as it was, and not as a full one.
        let may_not_know = member.step == Step::Revoking || !member.unconfirmed.is_empty();
        let usual = turn.env.settings.heartbeat_interval.as_millis() as i32;
        let waits = member.step != Step::Stable;
        Ok(BeatReply {
            epoch: member.epoch,
            interval_ms: if waits { usual.min(UNSETTLED_INTERVAL_MS) } else { usual },
            assignment: (moved || may_not_know || is_full || beat.epoch != member.epoch)
                .then(|| member.assigned.keys().copied().collect()),
            member_id: id,
        })
    }

    pub fn set_viewer(&mut self, id: &str, viewer: &Viewer) {
        let member = self.member(id);
        let was_as_good = (&member.client.viewer, viewer)
            == (&Viewer::Unknown, &Viewer::Unrestricted)
            && member.pattern.is_none();
        if update(&mut member.client.viewer, Some(viewer.clone())) && !was_as_good {
            self.topics_version = None;
        }
    }

    /// Makes sure that `id` is a member. Returns a cause if the group must rebalance for it.
    pub fn enter(
        &mut self,
        id: &str,
        instance: Option<String>,
        displaces: bool,
    ) -> Result<Option<Cause>, GroupError> {
        let holder = instance.as_deref().and_then(|it| members::holder_of(&self.members, it));
        let Some(old_id) = holder.map(str::to_owned) else {
            if self.members.contains_key(id) {
                return Ok(None);
            }
            if self.members.len() >= MEMBERS_MAX {
                return Err(GroupError::GroupMaxSizeReached);
            }
            self.members.insert(id.into(), Member { instance_id: instance, ..Member::default() });
            self.touch(id);
            return Ok(Some(history::cause(CauseKind::Joined, id, None)));
        };
        let old = &self.members[&old_id];
        if old.epoch != AWAY && old_id == id {
            return Ok(None);
        }
        let id_is_taken = old_id != id && self.members.contains_key(id);
        if id_is_taken || (old.epoch != AWAY && old.classic.is_none() && !displaces) {
            return Err(GroupError::UnreleasedInstanceId);
        }
        let mut member = self.members.remove(&old_id).expect("the holder is a member");
        (member.epoch, member.previous_epoch, member.due_ms) = (0, 0, None);
        member.assigned.values_mut().for_each(|given| *given = 0);
        self.members.insert(id.into(), member);
        self.touched.extend([old_id, id.into()]);
        Ok(None)
    }

    /// Brings the targets up to date, and a member one step closer to its own. Returns whether the
    /// member's partitions changed.
    pub fn advance(
        &mut self,
        id: &str,
        cause: Option<Cause>,
        owned: Option<&Partitions>,
        turn: &mut Turn,
    ) -> bool {
        self.retarget(cause, turn);
        let (now_ms, member) =
            (turn.now_ms(), self.members.get_mut(id).expect("the member was checked"));
        (member.heard_ms, member.session) = (now_ms, Some(turn.env.settings.session_timeout));
        let is_subscribed = |(topic, _): &Partition| self.head.topics.contains_key(topic);
        if member.is_settled(self.head.epoch) || member.must_confirm(now_ms, is_subscribed) {
            return false;
        }
        let before = member.assigned.clone();
        if !member.reconcile(self.head.epoch, owned, &mut self.held) {
            return false;
        }
        member.unconfirmed.retain(|partition| member.assigned.contains_key(partition));
        let given = member.assigned.keys().filter(|partition| !before.contains_key(partition));
        for &partition in given.filter(|_| member.classic.is_none()) {
            member.unconfirmed.insert(partition);
            member.given_ms = now_ms;
        }
        member.due_ms = (member.step == Step::Revoking)
            .then(|| now_ms + i64::from(member.rebalance_timeout_ms));
        if member.step == Step::Revoking {
            turn.history.pause(now_ms);
        }
        self.touched.insert(id.into());
        member.assigned != before
    }

    /// Raises the epoch and computes new targets, if there is a cause, or a topic or a right has changed.
    pub fn retarget(&mut self, cause: Option<Cause>, turn: &mut Turn) {
        let catalog = turn.env.topics;
        if self.topics_version.replace(catalog.version()) == Some(catalog.version())
            && cause.is_none()
        {
            return;
        }
        let (subscriptions, topics) = self.resolve(catalog);
        let differs = |from: &'_ TopicSizes, to: &BTreeMap<_, _>| {
            let changed = from.iter().find(|&(id, topic)| to.get(id) != Some(topic));
            changed.map(|(_, (name, _))| history::cause(CauseKind::TopicChanged, name, None))
        };
        let topic_change =
            || differs(&topics, &self.head.topics).or_else(|| differs(&self.head.topics, &topics));
        let cause = cause.or_else(topic_change);
        let rights_change = self.note_subscriptions(&subscriptions);
        let Some(cause) = cause.or(rights_change) else { return };
        turn.history.note(turn.env.now, cause, || self.owners());
        self.raise_epoch(&subscriptions, topics, turn);
    }

    /// Returns a cause if they have changed, as they do with a member's rights.
    fn note_subscriptions(&mut self, subscriptions: &[BTreeSet<Uuid>]) -> Option<Cause> {
        // In any order, since a static member that returns has a new id.
        let hasher = BuildHasherDefault::<DefaultHasher>::new();
        let hash = subscriptions.iter().map(|one| hasher.hash_one(one)).fold(0, u64::wrapping_add);
        let have_changed = self.subscriptions.replace(hash).is_some_and(|old| old != hash);
        let overreaches = |(member, topics): (&Member, &BTreeSet<Uuid>)| {
            member.target.iter().any(|(topic, _)| !topics.contains(topic))
        };
        (have_changed || self.members.values().zip(subscriptions).any(overreaches))
            .then(|| history::cause(CauseKind::RightsChanged, "", None))
    }

    /// Each member's topics in member order, and all of them together. A member has none that it may
    /// not describe. While its rights are unknown, its pattern finds nothing new.
    fn resolve(&self, catalog: &dyn Topics) -> (Vec<BTreeSet<Uuid>>, TopicSizes) {
        let (mut topics, mut matches) = (BTreeMap::new(), HashMap::new());
        let mut subscriptions = Vec::new();
        for member in self.members.values() {
            let pattern = member.pattern.as_ref().filter(|_| !member.pattern_waits);
            let matched = pattern.map(|pattern| {
                let matching =
                    |regex: Pattern| catalog.names().filter(|name| regex.matches(name)).collect();
                &*matches
                    .entry(pattern)
                    .or_insert_with(|| compile(pattern).map_or(Vec::new(), matching))
            });
            let named = member.topics.iter().map(|name| (name.as_str(), true));
            let names = named.chain(matched.into_iter().flatten().map(|&name| (name, false)));
            let found = names.filter_map(|(name, is_named)| {
                let (id, count) =
                    catalog.find(name).filter(|(id, _)| match &member.client.viewer {
                        Viewer::Unknown => is_named || self.head.topics.contains_key(id),
                        Viewer::Unrestricted => true,
                        Viewer::User(user, host) => catalog.shows(name, user, *host),
                    })?;
                topics.entry(id).or_insert_with(|| (name.to_owned(), count));
                Some(id)
            });
            subscriptions.push(found.collect());
        }
        (subscriptions, topics)
    }

    fn assign(&mut self, subscriptions: &[BTreeSet<Uuid>]) {
        let (assignor, mut order) =
            (self.assignor(), Vec::from_iter(self.members.iter_mut().zip(subscriptions)));
        // Static members keep their places when their member ids change.
        order.sort_by(|((_, a), _), ((_, b), _)| a.instance_id.cmp(&b.instance_id));
        let subscribers: Vec<_> = order
            .iter()
            .map(|((_, m), topics)| Subscriber { topics, previous: &m.target })
            .collect();
        let counts = self.head.topics.iter().map(|(&id, &(_, count))| (id, count)).collect();
        let targets = assignor.assign(&subscribers, &counts);
        for (((id, member), _), target) in order.into_iter().zip(targets) {
            if update(&mut member.target, Some(target)) {
                self.touched.insert(id.clone());
            }
        }
    }

    /// The one that most members ask for.
    pub fn assignor(&self) -> Assignor {
        let votes =
            |choice| self.members.values().filter(|member| member.assignor == Some(choice)).count();
        if votes(Assignor::Range) > votes(Assignor::Uniform) {
            Assignor::Range
        } else {
            Assignor::Uniform
        }
    }

    fn depart(&mut self, beat: Beat, turn: &mut Turn) -> Result<BeatReply, GroupError> {
        let id = beat.member_id;
        self.find(&id, beat.instance_id.as_deref())?;
        let stays = beat.epoch == AWAY && beat.instance_id.is_some();
        if stays {
            let member = self.members.get_mut(&id).expect("the member was checked");
            for partition in std::mem::take(&mut member.revoking).keys() {
                self.held.remove(partition);
            }
            (member.epoch, member.due_ms, member.heard_ms) = (AWAY, None, turn.now_ms());
            self.touch(&id);
        } else {
            self.remove(
                vec![(history::cause(CauseKind::Left, &id, None), id.clone(), turn.now_ms())],
                turn,
            );
        }
        Ok(BeatReply {
            member_id: id,
            epoch: if stays { AWAY } else { LEAVE },
            interval_ms: 0,
            assignment: None,
        })
    }

    /// Each comes with why it goes, and since when its partitions have been unread.
    pub fn remove(&mut self, leavers: Vec<(Cause, String, i64)>, turn: &mut Turn) {
        if leavers.is_empty() {
            return;
        }
        for (cause, id, since_ms) in leavers {
            turn.history.note(turn.env.now, cause, || self.owners());
            for partition in self.members.remove(&id).iter().flat_map(Member::held) {
                self.held.remove(&partition);
                turn.history.pause(since_ms);
            }
            self.touched.insert(id);
        }
        let (subscriptions, topics) = self.resolve(turn.env.topics);
        self.note_subscriptions(&subscriptions);
        self.raise_epoch(&subscriptions, topics, turn);
    }

    fn raise_epoch(
        &mut self,
        subscriptions: &[BTreeSet<Uuid>],
        topics: TopicSizes,
        turn: &mut Turn,
    ) {
        self.head = Head { epoch: self.head.epoch.checked_add(1).unwrap_or(1), topics };
        self.assign(subscriptions);
        turn.changes.push(Change::Head(self.head.clone()));
    }

    /// Ends a turn: records the members that changed, and a rebalance that is over.
    pub fn conclude(&mut self, turn: &mut Turn) {
        if self.touched.is_empty() {
            return;
        }
        for id in std::mem::take(&mut self.touched) {
            turn.changes.push(match self.members.get(&id) {
                Some(member) => Change::Member(id, Box::new(member.clone())),
                None => Change::Left(id),
            });
        }
        if turn.history.is_open() && self.state() != State::Reconciling {
            turn.history.end(turn.env.now, || self.owners());
        }
    }

    fn session_deadline(member: &Member, env: &Env) -> i64 {
        let usual = member.session.unwrap_or(env.settings.session_timeout).as_millis() as i64;
        member.heard_ms
            + member.classic.as_ref().map_or(usual, |side| side.session_timeout_ms.into())
    }

    pub fn expire(&mut self, turn: &mut Turn) {
        let now_ms = turn.now_ms();
        let verdict = |(id, member): (&String, &Member)| {
            let (kind, since_ms) = match member.due_ms {
                _ if Consumer::session_deadline(member, &turn.env) <= now_ms => {
                    (CauseKind::MissedSession, member.heard_ms)
                }
                Some(due) if due <= now_ms => {
                    (CauseKind::MissedPollInterval, due - i64::from(member.rebalance_timeout_ms))
                }
                _ => return None,
            };
            Some((history::cause(kind, id, None), id.clone(), since_ms))
        };
        self.remove(self.members.iter().filter_map(verdict).collect(), turn);
    }

    pub fn next_deadline(&self, env: &Env) -> Option<i64> {
        let deadlines =
            |member| std::iter::once(Consumer::session_deadline(member, env)).chain(member.due_ms);
        self.members.values().flat_map(deadlines).min()
    }

    /// After a start, every member has a whole session in which to show itself.
    pub fn resume(&mut self, turn: &mut Turn) {
        self.held = self.members.values().flat_map(Member::held).collect();
        for member in self.members.values_mut() {
            member.heard_ms = turn.now_ms();
            member.due_ms = (!member.revoking.is_empty())
                .then(|| turn.now_ms() + i64::from(member.rebalance_timeout_ms));
        }
    }

    pub fn check_commit(&self, commit: &Commit) -> Result<(), GroupError> {
        let Identity { member_id, epoch, .. } = &commit.identity;
        if *epoch < 0 && self.members.is_empty() {
            return Ok(());
        }
        let member = self.find(member_id, None)?;
        if member.classic.is_none() && !commit.knows_member_epochs {
            return Err(GroupError::UnsupportedVersion);
        }
        match member.may_commit(*epoch, commit.offsets.iter().map(|&(partition, _)| partition)) {
            true => Ok(()),
            false => Err(wrong_epoch(member)),
        }
    }

    pub fn check_query(&self, id: &str, epoch: i32) -> Result<(), GroupError> {
        let member = self.find(id, None)?;
        if member.epoch == epoch { Ok(()) } else { Err(wrong_epoch(member)) }
    }

    pub fn touch(&mut self, id: &str) {
        self.touched.insert(id.into());
    }

    pub fn member(&mut self, id: &str) -> &mut Member {
        self.members.get_mut(id).expect("the member was checked")
    }

    pub fn find(&self, id: &str, instance: Option<&str>) -> Result<&Member, GroupError> {
        members::find(&self.members, id, instance)
    }

    /// `None` while a pattern is yet to be matched.
    pub fn subscribed_topics(&self) -> Option<BTreeSet<String>> {
        let is_known = !self.members.values().any(|member| member.pattern_waits);
        let named = self.members.values().flat_map(|member| &member.topics);
        let matched = self.head.topics.values().map(|(name, _)| name);
        is_known.then(|| named.chain(matched).cloned().collect())
    }

    pub fn owners(&self) -> Owners {
        let mut owners = Owners::new();
        for (id, member) in &self.members {
            let named = |(topic, index)| {
                Some(((self.head.topics.get(&topic)?.0.clone(), index), id.clone()))
            };
            owners.extend(member.held().filter_map(named));
        }
        owners
    }

    pub fn describe_members(&self) -> Vec<MemberDescription> {
        let describe = |(id, member): (&String, &Member)| MemberDescription {
            member_id: id.clone(),
            instance_id: member.instance_id.clone(),
            client: member.client.clone(),
            speaks_classic: member.classic.is_some(),
            rack: member.rack.clone(),
            epoch: member.epoch,
            topics: member.topics.clone(),
            pattern: member.pattern.clone(),
            assigned: member.assigned.keys().copied().collect(),
            target: member.target.clone(),
            ..MemberDescription::default()
        };
        self.members.iter().map(describe).collect()
    }
}

fn wrong_epoch(member: &Member) -> GroupError {
    if member.classic.is_some() {
        GroupError::IllegalGeneration
    } else {
        GroupError::StaleMemberEpoch
    }
}

/// Returns whether `new` was given and differs.
pub fn update<T: PartialEq>(field: &mut T, new: Option<T>) -> bool {
    new.filter(|new| new != field).map(|new| *field = new).is_some()
}
