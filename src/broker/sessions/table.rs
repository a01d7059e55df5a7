//! The stored MQTT sessions, and the packet ids that each holds. State changes only by applying a
//! [`Change`], live and at start-up alike.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::log::LogId;

/// Over all sessions.
const HELD_MAX: usize = 1_000_000;
/// What a session may hold even then, so that a few cannot stop all others.
const HELD_ALWAYS: usize = 32;
/// All names together may take so much for each session that is allowed, and always the second.
const NAME_BYTES_EACH: usize = 128;
const NAME_BYTES_ALWAYS: usize = 1 << 20;

/// Each user has client ids of its own.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Name {
    pub user: Option<Arc<str>>,
    pub client_id: Arc<str>,
}

/// Names one batch in a way that its partition remembers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Stamp {
    pub log: LogId,
    pub producer_id: i64,
    pub epoch: i16,
    pub last_sequence: i32,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Session {
    expiry_s: u32,
    /// `None` while it has a connection.
    parted_ms: Option<i64>,
    /// The packet ids that are not yet released, each with the digest of its message.
    held: BTreeMap<u16, u32>,
    /// Those of them whose batch may or may not be in its partition.
    doubts: BTreeMap<u16, Stamp>,
}

/// A record of the state log.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Change {
    Open {
        name: Name,
        expiry_s: u32,
        is_fresh: bool,
    },
    Part {
        name: Name,
        expiry_s: u32,
        at_ms: i64,
    },
    End(Name),
    /// The batch is appended only once this is durable. Each message has its packet id and digest.
    Intend(Stamp, Vec<(Name, u16, u32)>),
    Settle {
        stamp: Stamp,
        has_landed: bool,
    },
    Release(Name, u16),
    /// A snapshot has one for each session.
    Restore(Name, Session),
}

/// What a session knows of a message.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Standing {
    New,
    Stored,
    InDoubt,
    /// It is new, and no more packet ids can be held.
    NoRoom,
}

#[derive(Default)]
pub struct Table {
    sessions: BTreeMap<Name, Session>,
    /// It may list packet ids that have since been released.
    doubts: BTreeMap<Stamp, Vec<(Name, u16)>>,
    deadlines: BTreeSet<(i64, Name)>,
    /// The parted sessions that hold nothing, by user and then by age.
    spare: BTreeSet<(Option<Arc<str>>, i64, Arc<str>)>,
    held: usize,
    name_bytes: usize,
    /// Applied, and not yet handed to the log.
    pub unstored: Vec<Vec<u8>>,
}

impl Name {
    fn bytes(&self) -> usize {
        self.user.as_deref().map_or(0, str::len) + self.client_id.len()
    }
}

impl Session {
    fn deadline_ms(&self) -> Option<i64> {
        Some(self.parted_ms?.saturating_add(i64::from(self.expiry_s) * 1000))
    }

    fn release(&mut self, packet_id: u16) {
        self.held.remove(&packet_id);
        self.trust(packet_id);
    }

    fn trust(&mut self, packet_id: u16) {
        // An emptied map would keep its node.
        if self.doubts.remove(&packet_id).is_some() && self.doubts.is_empty() {
            self.doubts = BTreeMap::new();
        }
    }
}

impl Change {
    pub fn encode(&self) -> Vec<u8> {
        postcard::to_stdvec(self).expect("a change can be encoded")
    }
}

impl Table {
    pub fn replay(&mut self, record: &[u8]) -> Result<(), postcard::Error> {
        postcard::from_bytes(record).map(|change| self.apply(change))
    }

    pub fn change(&mut self, change: Change) {
        self.unstored.push(change.encode());
        self.apply(change);
    }

    pub fn snapshot(&self) -> Vec<Vec<u8>> {
        let restore = |(name, session): (&Name, &Session)| {
            Change::Restore(name.clone(), session.clone()).encode()
        };
        self.sessions.iter().map(restore).collect()
    }

    pub fn contains(&self, name: &Name) -> bool {
        self.sessions.contains_key(name)
    }

    /// Whether `name` can be stored. At a limit the oldest spare sessions of the same user make way.
    pub fn make_room(&mut self, name: &Name, sessions_max: usize) -> bool {
        if self.contains(name) {
            return true;
        }
        let bytes_max = (sessions_max * NAME_BYTES_EACH).max(NAME_BYTES_ALWAYS);
        // Past a limit that has been lowered, it is enough not to add to the total.
        let mut excess = name.bytes().saturating_sub(bytes_max.saturating_sub(self.name_bytes));
        let mut spare = self.spare.range((name.user.clone(), i64::MIN, "".into())..);
        let mut leaving = Vec::new();
        while excess > 0 || (leaving.is_empty() && self.sessions.len() >= sessions_max) {
            let Some((user, _, client_id)) = spare.next().filter(|it| it.0 == name.user).cloned()
            else {
                return false;
            };
            let oldest = Name { user, client_id };
            excess = excess.saturating_sub(oldest.bytes());
            leaving.push(oldest);
        }
        leaving.into_iter().for_each(|name| self.change(Change::End(name)));
        true
    }

    /// A resent message is the same as the first. Any other under a held packet id is new: its
    /// device has restarted, and forgotten the id.
    pub fn standing(&self, name: &Name, packet_id: u16, digest: u32) -> Standing {
        let Some(session) = self.sessions.get(name) else { return Standing::NoRoom };
        match session.held.get(&packet_id) {
            Some(&held) if held != digest => Standing::New,
            Some(_) if session.doubts.contains_key(&packet_id) => Standing::InDoubt,
            Some(_) => Standing::Stored,
            None if self.held >= HELD_MAX && session.held.len() >= HELD_ALWAYS => Standing::NoRoom,
            None => Standing::New,
        }
    }

    pub fn release(&mut self, name: &Name, packet_id: u16) {
        if self.sessions.get(name).is_some_and(|session| session.held.contains_key(&packet_id)) {
            self.change(Change::Release(name.clone(), packet_id));
        }
    }

    pub fn doubts(&self) -> Vec<Stamp> {
        self.doubts.keys().copied().collect()
    }

    /// After a start no session has a connection.
    pub fn part_all(&mut self, at_ms: i64) {
        let connected = self.sessions.iter().filter(|(_, session)| session.parted_ms.is_none());
        let part = |(name, session): (&Name, &Session)| Change::Part {
            name: name.clone(),
            expiry_s: session.expiry_s,
            at_ms,
        };
        Vec::from_iter(connected.map(part)).into_iter().for_each(|part| self.change(part));
    }

    pub fn next_deadline(&self) -> Option<i64> {
        self.deadlines.first().map(|&(deadline_ms, _)| deadline_ms)
    }

    pub fn expire(&mut self, now_ms: i64) {
        while let Some((_, name)) = self.deadlines.first().filter(|first| first.0 <= now_ms) {
            self.change(Change::End(name.clone()));
        }
    }

    fn apply(&mut self, change: Change) {
        match change {
            Change::Open { name, expiry_s, is_fresh } => {
                let kept = self.take(&name).filter(|_| !is_fresh).unwrap_or_default();
                self.put(name, Session { expiry_s, parted_ms: None, ..kept });
            }
            Change::Part { name, expiry_s, at_ms } => self.edit(&name, |session| {
                (session.expiry_s, session.parted_ms) = (expiry_s, Some(at_ms));
            }),
            Change::End(name) => drop(self.take(&name)),
            Change::Intend(stamp, messages) => {
                for (name, packet_id, digest) in messages {
                    self.edit(&name, |session| {
                        session.held.insert(packet_id, digest);
                        session.doubts.insert(packet_id, stamp);
                    });
                    self.doubts.entry(stamp).or_default().push((name, packet_id));
                }
            }
            Change::Settle { stamp, has_landed } => {
                for (name, packet_id) in self.doubts.remove(&stamp).unwrap_or_default() {
                    self.edit(&name, |session| match session.doubts.get(&packet_id) {
                        Some(&awaited) if awaited == stamp && has_landed => {
                            session.trust(packet_id)
                        }
                        Some(&awaited) if awaited == stamp => session.release(packet_id),
                        _ => {}
                    });
                }
            }
            Change::Release(name, packet_id) => {
                self.edit(&name, |session| session.release(packet_id))
            }
            Change::Restore(name, session) => {
                self.take(&name);
                for (&packet_id, &stamp) in &session.doubts {
                    self.doubts.entry(stamp).or_default().push((name.clone(), packet_id));
                }
                self.put(name, session);
            }
        }
    }

    fn edit(&mut self, name: &Name, edit: impl FnOnce(&mut Session)) {
        if let Some((name, mut session)) = self.take_entry(name) {
            edit(&mut session);
            self.put(name, session);
        }
    }

    fn take(&mut self, name: &Name) -> Option<Session> {
        self.take_entry(name).map(|(_, session)| session)
    }

    fn take_entry(&mut self, name: &Name) -> Option<(Name, Session)> {
        let (name, session) = self.sessions.remove_entry(name)?;
        self.held -= session.held.len();
        self.name_bytes -= name.bytes();
        if let Some((parted_ms, deadline_ms)) = session.parted_ms.zip(session.deadline_ms()) {
            self.deadlines.remove(&(deadline_ms, name.clone()));
            self.spare.remove(&(name.user.clone(), parted_ms, name.client_id.clone()));
        }
        Some((name, session))
    }

    fn put(&mut self, name: Name, session: Session) {
        self.held += session.held.len();
        self.name_bytes += name.bytes();
        if let Some((parted_ms, deadline_ms)) = session.parted_ms.zip(session.deadline_ms()) {
            self.deadlines.insert((deadline_ms, name.clone()));
            if session.held.is_empty() {
                self.spare.insert((name.user.clone(), parted_ms, name.client_id.clone()));
            }
        }
        self.sessions.insert(name, session);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn name(user: &str, client_id: &str) -> Name {
        Name { user: Some(user.into()), client_id: client_id.into() }
    }

    fn stamp(last_sequence: i32) -> Stamp {
        Stamp { log: LogId::MIN, producer_id: 1, epoch: 0, last_sequence }
    }

    fn open(table: &mut Table, name: &Name) {
        table.change(Change::Open { name: name.clone(), expiry_s: 10, is_fresh: false });
    }

    #[test]
    fn only_a_spare_session_of_the_same_user_makes_way_and_all_expire() {
        let mut table = Table::default();
        let [busy, old, young, other] =
            [("ann", "busy"), ("ann", "old"), ("ann", "young"), ("bob", "x")]
                .map(|(user, id)| name(user, id));
        for (at_ms, name) in (0..).zip([&other, &busy, &old, &young]) {
            open(&mut table, name);
            table.change(Change::Part { name: name.clone(), expiry_s: 10, at_ms });
        }
        table.change(Change::Intend(stamp(0), vec![(busy.clone(), 1, 1)]));
        assert!(!table.make_room(&name("amy", "new"), 4) && table.make_room(&other, 4));
        assert!(table.make_room(&name("ann", "new"), 4));
        let left = |table: &Table| [&other, &busy, &old, &young].map(|name| table.contains(name));
        assert_eq!(left(&table), [true, true, false, true]);
        table.expire(10_001);
        assert_eq!(left(&table), [false, false, false, true]);
        assert_eq!((table.next_deadline(), table.held), (Some(10_003), 0));
    }

    #[test]
    fn long_names_reach_their_limit_first_and_none_makes_way_in_vain() {
        let (mut table, long) = (Table::default(), |n: usize| name("ann", &format!("{n:1021}")));
        let [first, second] = ["1", "2"].map(|id| name("ann", &id.repeat(509)));
        [&first, &second].into_iter().for_each(|name| open(&mut table, name));
        for n in 0..1023 {
            assert!(table.make_room(&long(n), 2000));
            open(&mut table, &long(n));
        }
        for (at_ms, name, is_enough) in [(0, &first, false), (1, &second, true)] {
            table.change(Change::Part { name: name.clone(), expiry_s: 10, at_ms });
            assert_eq!(table.make_room(&long(5000), 2000), is_enough);
            assert_eq!([&first, &second].map(|name| table.contains(name)), [!is_enough; 2]);
        }
        open(&mut table, &long(5000));
        assert!(!table.make_room(&first, 2000) && table.make_room(&first, 10_000));
    }

    #[test]
    fn a_few_sessions_that_never_release_leave_room_for_the_others() {
        let (mut table, [hog, modest]) = (Table::default(), ["a", "b"].map(|id| name(id, id)));
        [&hog, &modest].into_iter().for_each(|name| open(&mut table, name));
        let messages = (1..=HELD_ALWAYS as u16).map(|id| (hog.clone(), id, 0)).collect();
        table.change(Change::Intend(stamp(0), messages));
        table.held += HELD_MAX;
        let standings = [&hog, &modest].map(|name| table.standing(name, 100, 0));
        assert_eq!(standings, [Standing::NoRoom, Standing::New]);
    }

    #[test]
    fn any_part_of_a_snapshot_over_its_history_gives_the_same_state_as_the_snapshot_alone() {
        for seed in 0..200 {
            let (mut rng, mut table) = (fastrand::Rng::with_seed(seed), Table::default());
            for step in 0..60 {
                let (name, id) = (name("ann", &rng.u8(..3).to_string()), rng.u16(1..4));
                table.change(match rng.u8(..9) {
                    0 | 1 => Change::Open { name, expiry_s: 5, is_fresh: rng.u8(..4) == 0 },
                    2 => Change::Part { name, expiry_s: 5, at_ms: step.into() },
                    3 => Change::End(name),
                    4 => Change::Release(name, id),
                    5 => Change::Settle { stamp: stamp(rng.i32(0..=step)), has_landed: rng.bool() },
                    _ => Change::Intend(stamp(step), vec![(name, id, rng.u32(..2))]),
                });
            }
            let snapshot = table.snapshot();
            let torn = [&table.unstored, &snapshot[..rng.usize(..=snapshot.len())]].concat();
            let settled = |records: &[Vec<u8>]| {
                let mut table = Table::default();
                records.iter().for_each(|record| table.replay(record).unwrap());
                for stamp in table.doubts() {
                    table.apply(Change::Settle { stamp, has_landed: stamp.last_sequence % 2 == 0 });
                }
                assert!(table.sessions.values().all(|session| session.doubts.is_empty()));
                (table.sessions, table.held, table.name_bytes, table.deadlines, table.spare)
            };
            assert_eq!(settled(&torn), settled(&snapshot), "seed {seed}");
        }
    }
}
