//! The roster: a node's disks, and for every log which of them are in sync.
//!
//! Each version is numbered, and counts once enough voters hold it that any later start must meet
//! one of them. The voters are the disks and, to break a tie, the witness.

use std::ffi::OsString;
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use uuid::Uuid;

use crate::disk::FileSystem;
use crate::log::{
    DISKS_MAX, DiskId, DiskSet, LogId, Seats, StartError, Twins, envelope, sync_root,
};

const KIND: &envelope::Kind = b"weirrost";
const NAMES: [&str; 2] = ["roster.a", "roster.b"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Membership {
    Active,
    /// It is given nothing, and what it has is moved away.
    Draining,
    Forgotten,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Member {
    pub id: Uuid,
    /// Where it was last seen.
    #[serde(serialize_with = "write_path", deserialize_with = "read_path")]
    pub path: PathBuf,
    pub membership: Membership,
}

/// As bytes, since it need not be UTF-8.
fn write_path<S: Serializer>(path: &Path, to: S) -> Result<S::Ok, S::Error> {
    path.as_os_str().as_bytes().serialize(to)
}

fn read_path<'de, D: Deserializer<'de>>(from: D) -> Result<PathBuf, D::Error> {
    Vec::deserialize(from).map(|bytes| OsString::from_vec(bytes).into())
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Roster {
    /// Rises with each start, and with each version since.
    pub number: (u32, u64),
    /// A start may have been given this number. Later ones take a higher.
    pub promised: u32,
    /// How often a disk has come back or a copy been elected, each of which raises leader epochs.
    pub returns: u32,
    pub node_id: Uuid,
    /// The leader epoch of a log that was never written.
    pub first_epoch: i32,
    pub has_witness: bool,
    /// By [`DiskId`].
    pub members: Vec<Member>,
    /// By topic and partition. A log that is not listed has the default.
    #[serde(deserialize_with = "envelope::ord_map")]
    pub(crate) seats: imbl::OrdMap<Uuid, Arc<Vec<Seats>>>,
}

/// Some of the voters.
#[derive(Clone, Copy, Default)]
pub struct Votes {
    pub disks: DiskSet,
    pub witness: bool,
}

impl Roster {
    /// A node that has never had a second disk needs none.
    pub fn is_stored(&self) -> bool {
        self.members.len() > 1
    }

    /// Whether every disk that it names is a member.
    fn is_coherent(&self) -> bool {
        let Some(all) = (self.members.len() <= DISKS_MAX).then(|| self.disks_that(|_| true)) else {
            return false;
        };
        self.listed().all(|(_, seats)| all.covers(seats.in_sync | seats.wanted))
    }

    pub fn disks_that(&self, holds: impl Fn(&Member) -> bool) -> DiskSet {
        self.members
            .iter()
            .enumerate()
            .filter(|(_, member)| holds(member))
            .map(|(index, _)| DiskId(index))
            .collect()
    }

    /// All but the forgotten.
    pub fn disks(&self) -> DiskSet {
        self.disks_that(|member| member.membership != Membership::Forgotten)
    }

    /// Those that may be given copies.
    pub fn active(&self) -> DiskSet {
        self.disks_that(|member| member.membership == Membership::Active)
    }

    pub fn path(&self, disk: DiskId) -> &Path {
        &self.members[disk.0].path
    }

    /// By its directory, or the last part of that.
    pub fn named(&self, name: &str) -> DiskSet {
        let name = Path::new(name);
        self.disks()
            & self.disks_that(|member| {
                member.path == name || member.path.file_name() == Some(name.as_os_str())
            })
    }

    /// Those that any of `names` stands for.
    pub fn all_named<'a>(&self, names: impl Iterator<Item = &'a str>) -> DiskSet {
        names.fold(DiskSet::default(), |all, name| all | self.named(name))
    }

    /// The first of `names` that stands for no disk.
    pub fn first_unknown<'a>(&self, mut names: impl Iterator<Item = &'a str>) -> Option<&'a str> {
        names.find(|name| self.named(name).is_empty())
    }

    /// How many of the voters are in `votes`, and how many there are.
    fn count(&self, votes: Votes) -> (usize, usize) {
        let witness_votes = self.has_witness && self.disks().len().is_multiple_of(2);
        (
            (votes.disks & self.disks()).len() + usize::from(witness_votes && votes.witness),
            self.disks().len() + usize::from(witness_votes),
        )
    }

    /// Whether a version counts once these hold it. Of two voters one is enough, so a start needs both.
    pub fn is_carried_by(&self, votes: Votes) -> bool {
        let (given, voters) = self.count(votes);
        2 * given > voters || (given, voters) == (1, 2)
    }

    /// Whether one of these must hold the last version that counted, or a later one.
    pub fn is_known_to(&self, votes: Votes) -> bool {
        let (given, voters) = self.count(votes);
        2 * given > voters
    }

    pub fn seats(&self, log: LogId) -> Seats {
        self.seats
            .get(&log.topic)
            .and_then(|seats| seats.get(log.partition as usize))
            .copied()
            .unwrap_or_default()
    }

    /// Returns whether they differ from before.
    pub fn seat(&mut self, log: LogId, seats: Seats) -> bool {
        let differs = self.seats(log) != seats;
        if differs {
            let (all, index) =
                (Arc::make_mut(self.seats.entry(log.topic).or_default()), log.partition as usize);
            all.resize(all.len().max(index + 1), Seats::default());
            all[index] = seats;
        }
        differs
    }

    pub fn forget_topic(&mut self, topic: Uuid) -> bool {
        self.seats.remove(&topic).is_some()
    }

    /// The logs that have seats of their own.
    pub fn listed(&self) -> impl Iterator<Item = (LogId, Seats)> {
        self.seats.iter().flat_map(|(&topic, seats)| {
            (0..)
                .zip(seats.iter())
                .map(move |(partition, &seats)| (LogId { topic, partition }, seats))
        })
    }

    /// Takes `disks` out of sync wherever another copy is left. Returns whether any was.
    pub fn drop_disks(&mut self, disks: DiskSet) -> bool {
        let changed = Vec::from_iter(self.listed().filter(|(_, seats)| {
            !(seats.in_sync & disks).is_empty() && !disks.covers(seats.in_sync)
        }));
        for &(log, seats) in &changed {
            self.seat(log, Seats { in_sync: seats.in_sync - disks, ..seats });
        }
        !changed.is_empty()
    }
}

/// What one voter holds.
#[derive(Serialize, Deserialize)]
pub struct Ballot {
    /// The disk's id, so that it is known even without its checkpoints. Nil for the witness.
    pub holder: Uuid,
    pub roster: Roster,
}

impl Ballot {
    fn decode(stored: &[u8]) -> Result<Ballot, envelope::Unreadable> {
        let ballot: Ballot = envelope::open(KIND, stored)?;
        ballot.roster.is_coherent().then_some(ballot).ok_or(envelope::Unreadable::Invalid)
    }
}

/// A voter's files. Its methods block.
pub struct RosterFile {
    twins: Twins,
    are_named: bool,
}

impl RosterFile {
    pub fn load(fs: &dyn FileSystem) -> Result<(RosterFile, Option<Ballot>), StartError> {
        let loaded = Twins::load(fs, NAMES, Ballot::decode, |ballot| {
            (ballot.roster.number, ballot.roster.promised)
        })?;
        Ok((RosterFile { twins: loaded.twins, are_named: false }, loaded.newest))
    }

    /// The inner error is from a write, which may be tried again. The outer is from a sync.
    pub fn write(
        &mut self,
        fs: &dyn FileSystem,
        holder: Uuid,
        roster: &Roster,
    ) -> io::Result<io::Result<()>> {
        let written = self.twins.write(fs, envelope::seal(KIND, &(holder, roster)).into())?;
        if written.is_ok() && !self.are_named {
            sync_root(fs)?;
            self.are_named = true;
        }
        Ok(written)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_roster_that_names_a_disk_which_it_lacks_is_unreadable() {
        let is_readable = |members, in_sync| {
            let member =
                Member { id: Uuid::nil(), path: PathBuf::new(), membership: Membership::Active };
            let mut roster = Roster { members: vec![member; members], ..Roster::default() };
            roster.seat(LogId::CATALOG, Seats { in_sync, ..Seats::default() });
            Ballot::decode(&envelope::seal(KIND, &(Uuid::nil(), roster))).is_ok()
        };
        let second = DiskSet::of(DiskId(1));
        let cases = [(2, second), (1, second), (DISKS_MAX + 1, second)];
        assert_eq!(cases.map(|(n, disks)| is_readable(n, disks)), [true, false, false]);
    }

    #[test]
    fn a_path_is_stored_as_text_would_be_and_need_not_be_text() {
        let stored = |path: &[u8]| {
            let path = OsString::from_vec(path.into()).into();
            let member = Member { id: Uuid::nil(), path, membership: Membership::Active };
            envelope::seal(KIND, &member)
        };
        assert_eq!(stored(b"/a"), envelope::seal(KIND, &(Uuid::nil(), "/a", Membership::Active)));
        let member: Member = envelope::open(KIND, &stored(b"/\xe9")).unwrap();
        assert_eq!(member.path.as_os_str().as_bytes(), b"/\xe9");
    }

    #[test]
    fn every_start_meets_a_voter_of_every_version_that_counted() {
        for (disks, has_witness) in (1..=5).flat_map(|disks| [(disks, false), (disks, true)]) {
            let member =
                Member { id: Uuid::nil(), path: PathBuf::new(), membership: Membership::Active };
            let roster = Roster { members: vec![member; disks], has_witness, ..Roster::default() };
            let votes = |bits: usize| Votes {
                disks: (0..disks).filter(|disk| bits >> disk & 1 == 1).map(DiskId).collect(),
                witness: bits >> disks == 1,
            };
            let all = || 0..2 << disks;
            for (written, read) in all().flat_map(|written| all().map(move |read| (written, read)))
            {
                assert!(
                    written & read != 0
                        || !(roster.is_carried_by(votes(written))
                            && roster.is_known_to(votes(read)))
                );
            }
            let without_first = votes((2 << disks) - 2);
            assert_eq!(roster.is_carried_by(without_first), disks > 1);
            assert_eq!(roster.is_known_to(without_first), disks > 2 || (disks == 2 && has_witness));
        }
    }
}
