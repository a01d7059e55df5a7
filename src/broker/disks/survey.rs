//! Looks at the configured directories, and works out which disks are there and whether those are
//! enough to start on. It blocks, and changes nothing.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};
use std::time::Instant;

use uuid::Uuid;

use super::{Mounts, Notes, Opened};
use crate::broker::logs::state_logs;
use crate::config::{Config, absolute};
use crate::disk::{FileSystem, if_found};
use crate::log::{DiskId, DiskSet, Identity, StartError, identify};
use crate::placement::{Ballot, Found, Member, Membership, Role, Roster, RosterFile, Votes};

#[derive(Debug, thiserror::Error)]
pub enum BootError {
    #[error("the data directory {0:?} is in use by another weirlog")]
    Locked(PathBuf),
    #[error("cannot use the data directory {0:?}: {1}")]
    Data(PathBuf, StartError),
    /// It may pass by itself, when a disk is mounted.
    #[error("{0}")]
    Waiting(Absence),
}

/// Why a start waits, and the directories of the disks that are there and that are not.
#[derive(Clone, Debug, Default, PartialEq, thiserror::Error)]
#[error("{message}")]
pub struct Absence {
    message: String,
    pub present: Vec<PathBuf>,
    /// Each with why.
    pub missing: Notes,
}

/// What a directory holds. It stays locked for as long as this is kept.
pub(super) struct Sighting {
    pub found: Found,
    /// `None` if there is no such directory.
    pub fs: Option<Arc<dyn FileSystem>>,
    pub ballot: Option<Ballot>,
    /// A restore raises it far.
    first_epoch: i32,
}

pub struct Survey {
    /// The newest, with each member's path as it is now.
    pub(super) roster: Roster,
    /// An operator has given up the disks without which the roster is not known for sure.
    pub(super) is_overruled: bool,
    pub(super) present: Vec<Opened>,
    /// Each with its id, if it has one.
    pub(super) new: Vec<(PathBuf, Option<Uuid>)>,
    /// Why a directory is not in use.
    pub(super) notes: Notes,
}

pub(super) fn sight(mounts: &dyn Mounts, path: &Path) -> Result<Sighting, StartError> {
    let Some(fs) = if_found(mounts.open(path, false))? else {
        return Ok(Sighting { found: Found::Empty, fs: None, ballot: None, first_epoch: 0 });
    };
    let (_, ballot) = RosterFile::load(&*fs)?;
    let Identity { ids, has_logs, first_epoch } = identify(&*fs)?;
    let found = match ballot.as_ref().map(|ballot| (ballot.roster.node_id, ballot.holder)).or(ids) {
        Some((node, disk)) => Found::Disk { node, disk, has_logs },
        None if has_logs => Found::Nameless,
        None => Found::Empty,
    };
    Ok(Sighting { found, fs: Some(fs), ballot, first_epoch })
}

/// With several, one that hangs must not keep the others from starting.
fn sight_all(
    mounts: &Arc<dyn Mounts>,
    paths: &[PathBuf],
    config: &Config,
) -> Vec<Result<Sighting, StartError>> {
    if let [only] = paths {
        return vec![sight(&**mounts, only)];
    }
    let look = |path: &PathBuf| {
        let ((sender, receiver), mounts, path) = (mpsc::channel(), mounts.clone(), path.clone());
        std::thread::Builder::new()
            .spawn(move || sender.send(sight(&*mounts, &path)).is_ok())
            .map(|_| receiver)
    };
    let (looks, deadline) =
        (Vec::from_iter(paths.iter().map(look)), Instant::now() + 3 * config.storage.stall_timeout);
    let wait = |look: io::Result<mpsc::Receiver<_>>| {
        look?
            .recv_timeout(deadline.saturating_duration_since(Instant::now()))
            .map_err(|_| io::Error::other("it does not answer"))?
    };
    looks.into_iter().map(wait).collect()
}

pub(super) fn refusal(dir: &Path, error: impl Into<StartError>) -> BootError {
    match error.into() {
        StartError::Io(error) if error.kind() == ErrorKind::WouldBlock => {
            BootError::Locked(dir.into())
        }
        StartError::Io(error) if error.kind() == ErrorKind::AlreadyExists => {
            BootError::Data(dir.into(), io::Error::other("it is a file").into())
        }
        error => BootError::Data(dir.into(), error),
    }
}

/// `forgotten` are the directories of the disks that an operator has given up.
pub fn survey(
    mounts: &Arc<dyn Mounts>,
    config: &Config,
    forgotten: &[PathBuf],
) -> Result<Survey, BootError> {
    let dirs = Vec::from_iter(config.storage.dirs.iter().map(|dir| absolute(dir)));
    let (mut sightings, mut unreadable) = (Vec::new(), Vec::new());
    for ((given, dir), sighting) in
        config.storage.dirs.iter().zip(&dirs).zip(sight_all(mounts, &dirs, config))
    {
        match sighting.map_err(|error| refusal(given, error)) {
            Ok(sighting) => sightings.push((dir.clone(), sighting)),
            Err(error @ BootError::Data(_, StartError::Io(_))) => {
                unreadable.push((dir.clone(), error))
            }
            Err(error) => return Err(error),
        }
    }
    let witness =
        config.storage.witness.as_ref().and_then(|dir| sight(&**mounts, dir).ok()?.ballot);
    let (newest, has_witness) = newest_roster(&sightings, witness);
    let roster = match newest {
        Some(roster) => roster,
        None if unreadable.is_empty() => first_roster(&sightings)?,
        None => return Err(unreadable.remove(0).1),
    };
    check_no_successor(&roster, &sightings)?;
    let cause = |(dir, error)| {
        if let BootError::Data(_, cause) = error {
            (dir, cause.to_string())
        } else {
            (dir, error.to_string())
        }
    };
    let notes = unreadable.into_iter().map(cause).collect();
    let mut survey =
        Survey { roster, is_overruled: false, present: Vec::new(), new: Vec::new(), notes };
    let mut votes = Votes { witness: has_witness, ..Votes::default() };
    // Members first, since an empty directory is judged by which of them are missing.
    sightings.sort_by_key(|(_, sighting)| sighting.found == Found::Empty);
    for (dir, Sighting { found, fs, ballot, .. }) in sightings {
        match (survey.roster.recognise(&dir, found, survey.disks(), &dirs), fs, found) {
            (Role::Member(disk), Some(fs), _) => {
                votes.disks = if ballot.is_some() { votes.disks.with(disk) } else { votes.disks };
                survey.roster.members[disk.0].path = dir;
                survey.present.push((disk, fs));
            }
            (Role::Unused(why), _, Found::Disk { node, .. }) if node != survey.roster.node_id => {
                return Err(refusal(&dir, io::Error::other(why)));
            }
            (Role::Unused(why), ..) => survey.notes.push((dir, why)),
            (.., Found::Disk { disk, .. }) => survey.new.push((dir, Some(disk))),
            _ => survey.new.push((dir, None)),
        }
    }
    survey.check_majority(votes, forgotten, config)?;
    Ok(survey)
}

/// With the highest promise that any voter holds. Also returns whether the witness is this node's.
fn newest_roster(
    sightings: &[(PathBuf, Sighting)],
    witness: Option<Ballot>,
) -> (Option<Roster>, bool) {
    let node = sightings.iter().find_map(|(_, sighting)| {
        if let Found::Disk { node, .. } = sighting.found { Some(node) } else { None }
    });
    let witness = witness.filter(|ballot| node.is_none_or(|node| node == ballot.roster.node_id));
    // A witness that has never heard of a disk with logs is from before a restore.
    let is_restored = |ballot: &Ballot, (_, seen): &(PathBuf, Sighting)| {
        matches!(seen.found, Found::Disk { disk, has_logs: true, .. }
            if ballot.roster.disks_that(|member| member.id == disk).is_empty())
    };
    let witness = witness.filter(|ballot| !sightings.iter().any(|seen| is_restored(ballot, seen)));
    let ballots =
        sightings.iter().filter_map(|(_, sighting)| sighting.ballot.as_ref()).chain(&witness);
    let ballots = ballots.filter(|ballot| node.is_none_or(|node| node == ballot.roster.node_id));
    let promised = ballots.clone().map(|ballot| ballot.roster.promised).max().unwrap_or(0);
    let newest = ballots.max_by_key(|ballot| ballot.roster.number);
    (newest.map(|ballot| Roster { promised, ..ballot.roster.clone() }), witness.is_some())
}

/// A disk from before a restore may have the newest roster, which knows nothing of the restored disks.
fn check_no_successor(roster: &Roster, sightings: &[(PathBuf, Sighting)]) -> Result<(), BootError> {
    let is_member = |disk| roster.members.iter().any(|member| member.id == disk);
    let old = sightings
        .iter()
        .find(|(_, seen)| matches!(seen.found, Found::Disk { disk, .. } if is_member(disk)));
    let restored = sightings.iter().find(|(_, seen)| {
        seen.first_epoch > roster.first_epoch
            && matches!(seen.found, Found::Disk { node, disk, has_logs: true }
                if node == roster.node_id && !is_member(disk))
    });
    let Some(((old, _), (restored, _))) = old.zip(restored) else { return Ok(()) };
    let why = format!(
        "it is from before the restore into {restored:?}; take it out of storage.dirs, or take the \
         restored directories out to go on with the old disks"
    );
    Err(refusal(old, io::Error::other(why)))
}

/// Of a node that has had one disk, or none.
fn first_roster(sightings: &[(PathBuf, Sighting)]) -> Result<Roster, BootError> {
    let has_logs = |sighting: &Sighting| {
        matches!(sighting.found, Found::Nameless | Found::Disk { has_logs: true, .. })
    };
    let mut used = sightings.iter().filter(|(_, sighting)| has_logs(sighting));
    let first =
        used.next().or(sightings.iter().find(|(_, sighting)| sighting.found != Found::Empty));
    let mut roster = Roster::default();
    let Some((path, Sighting { found, fs: Some(fs), .. })) = first else { return Ok(roster) };
    if let Some((other, _)) = used.next() {
        return Err(refusal(
            other,
            io::Error::other(format!(
                "both it and {path:?} hold logs, and no roster says that they belong together"
            )),
        ));
    }
    let id;
    (roster.node_id, id) = if let Found::Disk { node, disk, .. } = *found {
        (node, disk)
    } else {
        (fs.new_id(), fs.new_id())
    };
    roster.members.push(Member { id, path: path.clone(), membership: Membership::Active });
    Ok(roster)
}

impl Survey {
    /// Whether the node has, or has had, several disks.
    pub fn has_roster(&self) -> bool {
        self.roster.is_stored()
    }

    /// The directories of the disks that are there, in the order of the config.
    pub fn dirs(&self) -> Vec<PathBuf> {
        self.present.iter().map(|(_, fs)| fs.root().into()).collect()
    }

    pub(super) fn disks(&self) -> DiskSet {
        self.present.iter().map(|&(disk, _)| disk).collect()
    }

    fn check_majority(
        &mut self,
        votes: Votes,
        forgotten: &[PathBuf],
        config: &Config,
    ) -> Result<(), BootError> {
        if !self.has_roster() {
            return Ok(());
        }
        let (present, was_known) = (self.disks(), self.roster.is_known_to(votes));
        for name in forgotten.iter().filter(|_| !present.is_empty()) {
            for disk in (self.roster.named(&name.to_string_lossy()) - present).iter() {
                self.roster.members[disk.0].membership = Membership::Forgotten;
                self.is_overruled |= !was_known;
            }
        }
        let is_known = self.roster.is_known_to(votes) || present.covers(self.roster.disks());
        if is_known && can_start_on(&self.roster, present) {
            return Ok(());
        }
        Err(waiting(&self.roster, present, &self.notes, config))
    }
}

/// Whether each state log has a copy in sync among `present`, or never will again.
pub(super) fn can_start_on(roster: &Roster, present: DiskSet) -> bool {
    !present.is_empty()
        && state_logs()
            .map(|log| roster.seats(log).in_sync & roster.disks())
            .all(|held| held.is_empty() || !(held & present).is_empty())
}

pub(super) fn waiting(
    roster: &Roster,
    present: DiskSet,
    notes: &[(PathBuf, String)],
    config: &Config,
) -> BootError {
    let explain = |disk: DiskId| {
        let (dir, unnamed) = (roster.path(disk), "it is not in storage.dirs");
        let why =
            notes.iter().find(|(noted, _)| noted == dir).and_then(|(_, why)| why.split(';').next());
        (dir.to_owned(), why.unwrap_or(unnamed).to_owned())
    };
    let missing = Vec::from_iter((roster.disks() - present).iter().map(explain));
    let list =
        Vec::from_iter(missing.iter().map(|(dir, why)| format!("{dir:?} ({why})"))).join(", ");
    let remedy = match (present.is_empty(), &config.storage.witness, missing.first()) {
        (true, Some(witness), _) => {
            format!("to start anew without any of them, delete {witness:?}")
        }
        (false, _, Some((dir, _))) => format!(
            "to go on without what only it holds, run `weirlog disk forget {}`",
            dir.display()
        ),
        _ => "the node cannot start without one".into(),
    };
    let message = format!(
        "waiting for a missing disk, which may hold newer records than the others: {list}; {remedy}"
    );
    let present = present.iter().map(|disk| roster.path(disk).into()).collect();
    BootError::Waiting(Absence { message, present, missing })
}
