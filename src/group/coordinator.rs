//! The groups of one state log: finds each, gives it its turn, and keeps its deadline.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::feed::Feed;
use super::history::History;
use super::offsets::Stamp;
use super::records::{self, Change};
use super::state::Group;
use super::*;

const NO_SUCH_GROUP: GroupError = GroupError::GroupIdNotFound("the group does not exist");
/// Offsets are looked over this often, or ten times within a shorter retention.
const SWEEP_MS_MAX: i64 = 600_000;
/// Finding a group's size and deadline takes a look at every member, and in a rebalance every member
/// calls. So a larger group than this is looked over once for all the calls within `RECOUNT_MS`.
const MEMBERS_COUNTED_AT_ONCE_MAX: usize = 64;
const RECOUNT_MS: i64 = 50;

/// What calls have left for their caller to do.
#[derive(Default)]
pub struct Effects {
    pub records: Vec<Vec<u8>>,
    /// Some of the records are about more than offsets.
    pub membership_changed: bool,
    pub replies: Vec<(Ticket, Reply)>,
    /// Those that have ended, each with its group.
    pub rebalances: Vec<(String, Rebalance)>,
    /// The groups that could not grow for want of memory.
    pub crowded_out: Vec<(String, GroupError)>,
}

#[derive(Default)]
struct Entry {
    group: Group,
    history: History,
    /// It may be early: a heartbeat only puts things off, and leaves this alone.
    deadline: Option<i64>,
    member_bytes: usize,
    /// The present call adds to its memory, so that must be counted before the next.
    is_growing: bool,
}

pub struct Coordinator {
    groups: HashMap<String, Entry>,
    deadlines: BTreeSet<(i64, String)>,
    next_sweep_ms: i64,
    /// The number of groups in all coordinators.
    census: Arc<AtomicUsize>,
    effects: Effects,
    /// Only while somebody takes it.
    feed: Option<Feed>,
    member_bytes: usize,
    /// The members of all coordinators have their share of memory, so no group may grow.
    pub is_full: bool,
}

impl Coordinator {
    pub fn new(census: Arc<AtomicUsize>) -> Coordinator {
        let (groups, deadlines) = (HashMap::new(), BTreeSet::new());
        Coordinator {
            groups,
            deadlines,
            next_sweep_ms: 0,
            census,
            effects: Effects::default(),
            feed: None,
            member_bytes: 0,
            is_full: false,
        }
    }

    /// Applies a stored record. [`Self::resume`] must follow the last.
    pub fn replay(&mut self, record: &[u8]) -> Result<(), postcard::Error> {
        let (id, changes) = records::decode(record)?;
        if let Some(Change::Deleted) = changes.last() {
            self.groups.remove(&id);
        } else {
            let group = &mut self.groups.entry(id).or_default().group;
            changes.into_iter().for_each(|change| group.apply(change));
        }
        Ok(())
    }

    pub fn resume(&mut self, env: Env) {
        self.census.fetch_add(self.groups.len(), Relaxed);
        self.next_sweep_ms = next_sweep(&env);
        for id in Vec::from_iter(self.groups.keys().cloned()) {
            self.turn(&id, env, Group::resume);
        }
    }

    /// Records that hold the effect of all those before them.
    pub fn snapshot(&self, topics: &dyn Topics) -> Vec<Vec<u8>> {
        self.groups
            .iter()
            .map(|(id, entry)| records::encode(id, &entry.group.as_changes(topics)))
            .collect()
    }

    pub fn member_bytes(&self) -> usize {
        self.member_bytes
    }

    fn check_room(
        &mut self,
        id: &str,
        grows: impl FnOnce(&Group) -> bool,
    ) -> Result<(), GroupError> {
        let is_growing = self.groups.get_mut(id).is_none_or(|entry| {
            entry.is_growing = grows(&entry.group);
            entry.is_growing
        });
        if !(self.is_full && is_growing) {
            return Ok(());
        }
        let cause = "the members of groups have all of their share of limits.memory";
        let error = GroupError::CoordinatorNotAvailable(cause.into());
        self.effects.crowded_out.push((id.into(), error.clone()));
        Err(error)
    }

    pub fn take_effects(&mut self) -> Effects {
        std::mem::take(&mut self.effects)
    }

    /// The reply comes as an effect of this call or a later one.
    pub fn join(&mut self, id: &str, join: Join, ticket: Ticket, env: Env) {
        let (member_id, settings) = (join.member_id.clone(), env.settings);
        let allowed = settings.min_session_timeout.as_millis() as i64
            ..=settings.max_session_timeout.as_millis() as i64;
        let joined = if id.is_empty() {
            Err(GroupError::InvalidGroupId)
        } else if !allowed.contains(&join.session_timeout_ms.into()) {
            Err(GroupError::InvalidSessionTimeout)
        } else if join.protocols.len() > PROTOCOLS_MAX {
            Err(GroupError::InvalidRequest("the member offers too many protocols"))
        } else {
            let missing = (!member_id.is_empty()).then_some(GroupError::UnknownMemberId);
            self.check_room(id, |group| group.grows_by_join(&join)).and_then(|()| {
                self.enter(id, missing, env, |group, turn| group.join(join, ticket, turn))
            })
        };
        if let Err(error) = joined {
            self.effects
                .replies
                .push((ticket, Reply::Join(JoinReply { member_id, outcome: Err(error) })));
        }
    }

    /// The reply comes as an effect of this call or a later one.
    pub fn sync(&mut self, id: &str, sync: Sync, ticket: Ticket, env: Env) {
        let synced = self
            .check_room(id, |group| group.grows_by_sync(&sync))
            .and_then(|()| self.as_member(id, env, |group, turn| group.sync(sync, ticket, turn)));
        if let Err(error) = synced {
            self.effects.replies.push((ticket, Reply::Sync(Err(error))));
        }
    }

    pub fn heartbeat(&mut self, id: &str, identity: &Identity, env: Env) -> Result<(), GroupError> {
        self.as_member(id, env, |group, turn| group.heartbeat(identity, turn.now_ms()))
    }

    pub fn leave(
        &mut self,
        id: &str,
        members: &[Leave],
        env: Env,
    ) -> Result<Vec<Result<(), GroupError>>, GroupError> {
        if members.len() > MEMBERS_MAX {
            return Err(GroupError::InvalidRequest("more members are named than a group can have"));
        }
        self.as_member(id, env, |group, turn| Ok(group.leave(members, turn)))
    }

    pub fn beat(&mut self, id: &str, beat: Beat, env: Env) -> Result<BeatReply, GroupError> {
        self.check_room(id, |group| group.grows_by_beat(&beat))?;
        // The session may have been shortened since the deadline was set.
        let session = env.given.for_group(id, env.settings).session_timeout;
        self.bring_deadline_forward(id, env.now.ms + session.as_millis() as i64);
        self.enter(id, (beat.epoch != 0).then_some(NO_SUCH_GROUP), env, |group, turn| {
            group.beat(beat, turn)
        })
    }

    fn bring_deadline_forward(&mut self, id: &str, latest_ms: i64) {
        let deadline = self.groups.get_mut(id).and_then(|entry| entry.deadline.as_mut());
        if let Some(deadline) = deadline.filter(|deadline| **deadline > latest_ms) {
            self.deadlines.remove(&(std::mem::replace(deadline, latest_ms), id.to_owned()));
            self.deadlines.insert((latest_ms, id.to_owned()));
        }
    }

    pub fn commit(&mut self, id: &str, commit: Commit, env: Env) -> Result<(), GroupError> {
        let missing =
            if commit.knows_member_epochs { NO_SUCH_GROUP } else { GroupError::IllegalGeneration };
        if commit.identity.is_nobody() {
            self.expire_overdue(id, env);
        }
        self.enter(id, (commit.identity.epoch >= 0).then_some(missing), env, |group, turn| {
            group.commit(commit, turn)
        })
    }

    pub fn offsets(&self, id: &str, query: &OffsetQuery) -> Result<Offsets, GroupError> {
        self.groups.get(id).map_or(Ok(Offsets::new()), |entry| entry.group.offsets(query))
    }

    /// The partitions for which an undecided transaction has committed.
    pub fn unstable(&self, id: &str) -> BTreeSet<Partition> {
        self.groups.get(id).into_iter().flat_map(|entry| entry.group.staged.partitions()).collect()
    }

    /// Each group that holds offsets of an undecided transaction, with its producer id.
    pub fn undecided(&self) -> BTreeSet<(&str, i64)> {
        self.groups
            .iter()
            .flat_map(|(id, entry)| {
                entry.group.staged.producers().map(|producer| (&**id, producer))
            })
            .collect()
    }

    pub fn conclude_transaction(&mut self, id: &str, producer: i64, committed: bool, env: Env) {
        if self
            .groups
            .get(id)
            .is_some_and(|entry| entry.group.staged.producers().any(|other| other == producer))
        {
            let concluded = Change::Concluded { producer, committed, stamp: Stamp::new(env.now) };
            self.turn(id, env, |_, turn| turn.changes.push(concluded));
        }
    }

    pub fn delete_offsets(
        &mut self,
        id: &str,
        partitions: &[Partition],
        env: Env,
    ) -> Result<Vec<Result<(), GroupError>>, GroupError> {
        if id.is_empty() {
            return Err(GroupError::InvalidGroupId);
        }
        self.expire_overdue(id, env);
        self.enter(id, Some(NO_SUCH_GROUP), env, |group, turn| {
            group.delete_offsets(partitions, turn)
        })
    }

    pub fn delete(&mut self, id: &str, env: Env) -> Result<(), GroupError> {
        self.expire_overdue(id, env);
        self.enter(id, Some(NO_SUCH_GROUP), env, |group, turn| {
            if group.member_count() > 0 {
                return Err(GroupError::NonEmptyGroup);
            }
            turn.changes.push(Change::Deleted);
            Ok(())
        })
    }

    pub fn list(&self) -> impl Iterator<Item = Listing> {
        self.groups.iter().map(|(id, entry)| entry.group.listing(id))
    }

    pub fn describe(&self, id: &str) -> Option<Description> {
        self.groups.get(id).map(|entry| entry.group.describe(id))
    }

    /// Each report lacks its partitions, which the logs' positions turn the progress into.
    pub fn reports(&self, only: Option<&str>, env: &Env) -> Vec<(GroupReport, Vec<Progress>)> {
        let report =
            |(id, Entry { group, history, .. }): (&String, &Entry)| {
                let (listing, members, rebalances) =
                    (group.listing(id), group.member_count(), history.rebalances(env.now));
                let entry = |MemberDescription { member_id, instance_id, client, .. }| {
                    MemberReport { member_id, instance_id, client }
                };
                let roster = group.describe(id).members.into_iter().map(entry).collect();
                (
                    GroupReport { listing, members, roster, partitions: Vec::new(), rebalances },
                    group.progress(env),
                )
            };
        match only {
            Some(id) => self.groups.get_key_value(id).map(report).into_iter().collect(),
            None => self.groups.iter().map(report).collect(),
        }
    }

    /// Its first records are those of every offset.
    pub fn begin_feed(&mut self) {
        let feed = self.feed.insert(Feed::default());
        self.groups
            .iter()
            .for_each(|(id, entry)| feed.touch(id, entry.group.committed_partitions()));
    }

    pub fn end_feed(&mut self) {
        self.feed = None;
    }

    pub fn has_news(&self) -> bool {
        self.feed.as_ref().is_some_and(Feed::has_news)
    }

    pub fn take_feed(&mut self, env: &Env) -> Vec<FeedRecord> {
        let all = self.groups.iter().map(|(id, entry)| (&**id, &entry.group));
        let find = |id: &str| self.groups.get(id).map(|entry| &entry.group);
        self.feed.as_mut().map(|feed| feed.take(all, find, env)).unwrap_or_default()
    }

    /// When [`Self::expire`] next has something to do.
    pub fn next_deadline(&self) -> Option<i64> {
        let sweep = (!self.groups.is_empty()).then_some(self.next_sweep_ms);
        self.deadlines.first().map(|&(deadline, _)| deadline).into_iter().chain(sweep).min()
    }

    pub fn expire(&mut self, env: Env) {
        let due = self.deadlines.iter().take_while(|&&(deadline, _)| deadline <= env.now.ms);
        for id in Vec::from_iter(due.map(|(_, id)| id.clone())) {
            self.turn(&id, env, Group::expire_members);
        }
        if env.now.ms >= self.next_sweep_ms {
            self.next_sweep_ms = next_sweep(&env);
            for id in Vec::from_iter(self.groups.keys().cloned()) {
                self.turn(&id, env, |group, turn| group.expire_offsets(sweep_period(&env), turn));
            }
        }
    }

    /// For calls that members stand in the way of. The timer may ring a little after a session's end.
    fn expire_overdue(&mut self, id: &str, env: Env) {
        let deadline = self.groups.get(id).and_then(|entry| entry.deadline);
        if deadline.is_some_and(|deadline| deadline <= env.now.ms) {
            self.turn(id, env, Group::expire_members);
        }
    }

    fn as_member<T>(
        &mut self,
        id: &str,
        env: Env,
        work: impl FnOnce(&mut Group, &mut Turn) -> Result<T, GroupError>,
    ) -> Result<T, GroupError> {
        if id.is_empty() {
            return Err(GroupError::InvalidGroupId);
        }
        self.enter(id, Some(GroupError::UnknownMemberId), env, work)
    }

    /// A group that does not exist is the error `missing`, or without one is made for `work`.
    fn enter<T>(
        &mut self,
        id: &str,
        missing: Option<GroupError>,
        env: Env,
        work: impl FnOnce(&mut Group, &mut Turn) -> Result<T, GroupError>,
    ) -> Result<T, GroupError> {
        if self.groups.contains_key(id) {
            return self.turn(id, env, work);
        }
        missing.map_or(Ok(()), Err)?;
        let within_limit = |count| (count < env.settings.max).then_some(count + 1);
        self.census
            .fetch_update(Relaxed, Relaxed, within_limit)
            .or(Err(GroupError::PolicyViolation))?;
        if self.groups.is_empty() {
            self.next_sweep_ms = next_sweep(&env);
        }
        self.groups.insert(id.into(), Entry::default());
        let records = self.effects.records.len();
        let result = self.turn(id, env, work);
        if self.effects.records.len() == records && self.groups[id].group.is_unused() {
            self.remove(id);
        }
        result
    }

    fn turn<T>(&mut self, id: &str, env: Env, work: impl FnOnce(&mut Group, &mut Turn) -> T) -> T {
        let Entry { group, history, deadline, member_bytes, is_growing } =
            self.groups.get_mut(id).expect("the group was found");
        let replies_before = self.effects.replies.len();
        let env = Env { settings: &env.given.for_group(id, env.settings), ..env };
        let mut turn =
            Turn { env, changes: Vec::new(), replies: &mut self.effects.replies, history };
        let result = work(group, &mut turn);
        group.conclude(&mut turn);
        let changes = turn.changes;
        if std::mem::take(&mut history.ended) > 0 {
            self.effects
                .rebalances
                .extend(history.last().map(|last| (id.to_owned(), last.clone())));
        }
        let membership_changed = !changes.iter().all(Change::is_of_offsets);
        // A settled group's heartbeats and commits cost nothing that grows with its size.
        let unsettled =
            membership_changed || history.is_open() || self.effects.replies.len() > replies_before;
        let must_count = std::mem::take(is_growing)
            || deadline.is_none_or(|deadline| deadline <= env.now.ms)
            || (unsettled && group.member_count() <= MEMBERS_COUNTED_AT_ONCE_MAX);
        let next = if must_count {
            self.member_bytes -= std::mem::replace(member_bytes, group.member_bytes());
            self.member_bytes += *member_bytes;
            group.next_deadline(&env)
        } else if unsettled {
            (*deadline).min(Some(env.now.ms + RECOUNT_MS))
        } else {
            *deadline
        };
        if next != *deadline {
            deadline.map(|old| self.deadlines.remove(&(old, id.to_owned())));
            self.deadlines.extend(next.map(|next| (next, id.to_owned())));
            *deadline = next;
        }
        if changes.is_empty() {
            return result;
        }
        self.effects.records.push(records::encode(id, &changes));
        self.effects.membership_changed |= membership_changed;
        for change in changes {
            if let Some(feed) = &mut self.feed {
                feed.note(id, group, &change);
            }
            match change {
                Change::Deleted => {
                    self.remove(id);
                    break;
                }
                Change::Emptied(_) => group.apply(change),
                _ if change.is_of_offsets() => group.apply(change),
                _ => {}
            }
        }
        result
    }

    fn remove(&mut self, id: &str) {
        if let Some(Entry { deadline, member_bytes, .. }) = self.groups.remove(id) {
            self.member_bytes -= member_bytes;
            deadline.map(|deadline| self.deadlines.remove(&(deadline, id.to_owned())));
            self.census.fetch_sub(1, Relaxed);
        }
    }
}

fn sweep_period(env: &Env) -> i64 {
    let tenth = env.settings.offsets_retention.map(|retention| retention.as_millis() as i64 / 10);
    tenth.unwrap_or(SWEEP_MS_MAX).clamp(1, SWEEP_MS_MAX)
}

/// On a grid, so that all coordinators wake together.
fn next_sweep(env: &Env) -> i64 {
    (env.now.ms / sweep_period(env) + 1) * sweep_period(env)
}
