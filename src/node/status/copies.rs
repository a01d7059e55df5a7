//! Where the copies of each partition stand: the roster's word, with the figures of the shards.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::broker::Shared;
use crate::log::{DiskId, DiskSet, LogId, Seats};
use crate::placement::Roster;
use crate::shard::PartitionFacts;

const LISTED_MAX: usize = 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CopyState {
    /// In sync, and the one that is read.
    Leader,
    InSync,
    CatchingUp,
    /// Its disk is down, or there is nothing to catch up from.
    Out,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CopyStatus {
    /// Its directory.
    pub disk: Arc<str>,
    pub disk_number: usize,
    pub state: CopyState,
    /// `None` while it is given no records.
    pub end_offset: Option<i64>,
    pub size_bytes: Option<u64>,
    /// Otherwise it goes once its successor has caught up.
    pub wanted: bool,
    /// It has every acknowledged record. An offline partition waits for such a copy.
    pub complete: bool,
}

impl CopyState {
    pub fn is_in_sync(self) -> bool {
        matches!(self, CopyState::Leader | CopyState::InSync)
    }

    pub fn words(self) -> &'static str {
        match self {
            CopyState::Leader => "leader",
            CopyState::InSync => "in sync",
            CopyState::CatchingUp => "catching up",
            CopyState::Out => "out",
        }
    }
}

/// Of one partition.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Redundancy {
    Whole,
    /// Fewer copies are in sync than it has been given disks.
    UnderReplicated,
    Offline,
}

impl Redundancy {
    pub fn of(copies: &[CopyStatus]) -> Redundancy {
        match held(copies) {
            0 => Redundancy::Offline,
            held if held < copies.iter().filter(|copy| copy.wanted).count() => {
                Redundancy::UnderReplicated
            }
            _ => Redundancy::Whole,
        }
    }
}

/// How many are in sync.
pub fn held(copies: &[CopyStatus]) -> usize {
    copies.iter().filter(|copy| copy.state.is_in_sync()).count()
}

/// Over all partitions.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct CopiesStatus {
    pub under_replicated: usize,
    pub offline: usize,
    /// The first 20 of those, each as its topic and index.
    pub offline_listed: Vec<(Arc<str>, i32)>,
    /// Copies that are catching up, for a move or not, and what they lack.
    pub catching_up: usize,
    pub bytes_left: u64,
    /// The 20 that have come furthest.
    pub listed: Vec<CopyRun>,
    /// Copies that are being scrubbed, or wait for their turn.
    pub scrubs_left: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CopyRun {
    pub topic: Arc<str>,
    pub partition: i32,
    /// The disk that it will replace, if it is a move.
    pub from: Option<Arc<str>>,
    pub to: Arc<str>,
    pub done_bytes: u64,
    pub total_bytes: u64,
}

/// The roster, and the disks that are up, at one moment.
pub struct Layout {
    roster: Arc<Roster>,
    paths: Vec<Arc<str>>,
    pub up: DiskSet,
}

impl Layout {
    pub fn of(shared: &Shared) -> Layout {
        // A disk is in the roster before it is up.
        let up = shared.disks_up();
        Layout::new(shared.roster.load_full(), up)
    }

    fn new(roster: Arc<Roster>, up: DiskSet) -> Layout {
        let paths = roster.members.iter().map(|member| member.path.to_string_lossy().into());
        Layout { paths: paths.collect(), roster, up }
    }

    pub fn seats(&self, log: LogId) -> Seats {
        self.roster.seats(log)
    }

    pub fn path(&self, disk: DiskId) -> &Arc<str> {
        &self.paths[disk.0]
    }

    fn catching_up(&self, Seats { wanted, in_sync, .. }: Seats) -> DiskSet {
        if (in_sync & self.up).is_empty() {
            DiskSet::default()
        } else {
            (wanted - in_sync) & self.up
        }
    }

    /// `facts` are absent for a partition that is offline, or was never used.
    pub fn copies(&self, log: LogId, facts: Option<&PartitionFacts>) -> Vec<CopyStatus> {
        let seats = self.seats(log);
        let (serving, catching_up) = (seats.in_sync & self.up, self.catching_up(seats));
        let leader = facts.map(|facts| facts.disk).filter(|&disk| serving.contains(disk));
        let leader = leader.or(serving.iter().next());
        let copy = |disk: DiskId| {
            let figures = match facts {
                Some(facts) => facts.copy_on(disk).map(|copy| (copy.end_offset, copy.size_bytes)),
                None => serving.contains(disk).then_some((0, 0)),
            };
            CopyStatus {
                disk: self.path(disk).clone(),
                disk_number: disk.0,
                state: match () {
                    () if leader == Some(disk) => CopyState::Leader,
                    () if serving.contains(disk) => CopyState::InSync,
                    () if catching_up.contains(disk) => CopyState::CatchingUp,
                    () => CopyState::Out,
                },
                end_offset: figures.map(|(end_offset, _)| end_offset),
                size_bytes: figures.map(|(_, bytes)| bytes),
                wanted: seats.wanted.contains(disk),
                complete: seats.in_sync.contains(disk),
            }
        };
        (seats.wanted | seats.in_sync).iter().map(copy).collect()
    }

    /// The copies that are catching up, each with the bytes that it has and that it needs in all.
    pub fn arrivals(
        &self,
        log: LogId,
        facts: Option<&PartitionFacts>,
    ) -> impl Iterator<Item = (DiskId, (u64, u64))> {
        self.catching_up(self.seats(log)).iter().map(move |disk| {
            let total = facts.map_or(0, |facts| facts.size_bytes);
            let done =
                facts.and_then(|facts| facts.copy_on(disk)).map_or(0, |copy| copy.size_bytes);
            (disk, (done.min(total), total))
        })
    }
}

impl CopiesStatus {
    pub(super) fn add(
        &mut self,
        layout: &Layout,
        topic: &Arc<str>,
        log: LogId,
        redundancy: Redundancy,
        facts: Option<&PartitionFacts>,
    ) {
        self.under_replicated += usize::from(redundancy == Redundancy::UnderReplicated);
        self.offline += usize::from(redundancy == Redundancy::Offline);
        if redundancy == Redundancy::Offline && self.offline_listed.len() < LISTED_MAX {
            self.offline_listed.push((topic.clone(), log.partition));
        }
        let seats = layout.seats(log);
        let mut leaving =
            (seats.in_sync - seats.wanted).iter().map(|disk| layout.path(disk).clone());
        for (disk, (done_bytes, total_bytes)) in layout.arrivals(log, facts) {
            self.catching_up += 1;
            self.bytes_left += total_bytes - done_bytes;
            let (topic, partition, to) = (topic.clone(), log.partition, layout.path(disk).clone());
            let run =
                CopyRun { topic, partition, from: leaving.next(), to, done_bytes, total_bytes };
            let place = self.listed.partition_point(|other| other.done_bytes >= done_bytes);
            self.listed.insert(place, run);
            self.listed.truncate(LISTED_MAX);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::CopyState::*;
    use super::*;
    use crate::placement::{Member, Membership};

    #[test]
    fn a_move_is_whole_and_a_partition_without_its_complete_copy_is_offline() {
        let set = |disks: &[usize]| DiskSet::from_iter(disks.iter().copied().map(DiskId));
        let judge = |wanted: &[usize], in_sync: &[usize], up: &[usize]| {
            let member =
                Member { id: uuid::Uuid::nil(), path: "/d".into(), membership: Membership::Active };
            let mut roster = Roster::default();
            roster.members.resize(3, member);
            roster.seat(
                LogId::CATALOG,
                Seats { wanted: set(wanted), in_sync: set(in_sync), reached: 1 },
            );
            let copies = Layout::new(Arc::new(roster), set(up)).copies(LogId::CATALOG, None);
            (Redundancy::of(&copies), Vec::from_iter(copies.iter().map(|copy| copy.state)))
        };
        assert_eq!(
            judge(&[1, 2], &[0, 1], &[0, 1, 2]),
            (Redundancy::Whole, vec![Leader, InSync, CatchingUp])
        );
        assert_eq!(judge(&[0, 1], &[0, 1], &[1]), (Redundancy::UnderReplicated, vec![Out, Leader]));
        assert_eq!(
            judge(&[0, 1], &[1], &[0, 1]),
            (Redundancy::UnderReplicated, vec![CatchingUp, Leader])
        );
        assert_eq!(judge(&[0, 1], &[1], &[0]), (Redundancy::Offline, vec![Out, Out]));
    }
}
