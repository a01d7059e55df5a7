//! The offline check, told by the catalog which topic each log belongs to, and by the roster which
//! logs have other copies. Everything here blocks.

use std::sync::Arc;

use uuid::Uuid;

use super::boot::read_catalog;
use crate::config::Config;
use crate::disk::FileSystem;
use crate::log::verify::{self, Knowledge, Mode, Progress, Report, Topics};
use crate::log::{DiskId, DiskSet, LogId, StartError, Store};
use crate::placement::{Ballot, Roster, RosterFile, Votes};
use crate::stats::Stats;

/// What the directories that are checked together know of each other. They may be of several nodes.
#[derive(Default)]
pub struct Siblings(Vec<Sibling>);

/// A node that has a roster.
struct Sibling {
    /// The newest that was found.
    roster: Roster,
    /// No newer one can be on a disk that was not given.
    is_sure: bool,
    topics: Topics,
}

fn disk_of(roster: &Roster, holder: Uuid) -> Option<DiskId> {
    roster.disks_that(|member| member.id == holder).iter().next()
}

impl Siblings {
    /// A directory that cannot be read tells nothing here, and fails its own check.
    pub fn gather(dirs: &[Arc<dyn FileSystem>]) -> Siblings {
        let ballots = dirs.iter().filter_map(|fs| Some((fs, ballot(fs).ok()??)));
        let mut ballots = Vec::from_iter(ballots);
        ballots.sort_by_key(|(_, ballot)| (ballot.roster.node_id, ballot.roster.number));
        let nodes = ballots.chunk_by(|a, b| a.1.roster.node_id == b.1.roster.node_id);
        Siblings(nodes.map(Sibling::of).collect())
    }

    pub fn verify(
        &self,
        fs: Arc<dyn FileSystem>,
        mode: Mode,
        show: &mut dyn FnMut(Progress),
    ) -> Result<Report, StartError> {
        let Some(Ballot { holder, roster }) = ballot(&fs)? else {
            return verify::run(fs, mode, &Knowledge::Alone(read_topics), show);
        };
        let node = self.0.iter().find(|node| node.roster.node_id == roster.node_id);
        let (roster, is_sure) = node.map_or((&roster, false), |node| (&node.roster, node.is_sure));
        let others = roster.disks() - DiskSet::from_iter(disk_of(roster, holder));
        let has_other_copy = |log| {
            let seats = roster.seats(log);
            let maybe = if is_sure { seats.in_sync } else { seats.in_sync | seats.wanted };
            !(maybe & others).is_empty()
        };
        let topics = node.map(|node| node.topics.clone()).unwrap_or_default();
        verify::run(fs, mode, &Knowledge::Among { topics, has_other_copy: &has_other_copy }, show)
    }
}

impl Sibling {
    /// `ballots` are of one node, the newest last.
    fn of(ballots: &[(&Arc<dyn FileSystem>, Ballot)]) -> Sibling {
        let roster = ballots[ballots.len() - 1].1.roster.clone();
        let disk = |ballot: &Ballot| disk_of(&roster, ballot.holder);
        let disks = ballots.iter().filter_map(|(_, ballot)| disk(ballot)).collect();
        let is_sure = roster.is_known_to(Votes { disks, witness: false });
        let in_sync = roster.seats(LogId::CATALOG).in_sync;
        let holders = ballots
            .iter()
            .filter(|(_, ballot)| disk(ballot).is_some_and(|disk| in_sync.contains(disk)));
        let catalogs = holders.filter_map(|(fs, _)| verify::peek(Arc::clone(fs), read_topics).ok());
        // A damaged copy may lack topics that another has.
        let topics = catalogs.reduce(|mut all, more| {
            all.live.extend(more.live);
            all.deleted.extend(more.deleted);
            all
        });
        let topics =
            topics.map(|topics| Topics { is_complete: is_sure, ..topics }).unwrap_or_default();
        Sibling { roster, is_sure, topics }
    }
}

/// Changes nothing, not even by a sync.
fn ballot(fs: &Arc<dyn FileSystem>) -> Result<Option<Ballot>, StartError> {
    Ok(RosterFile::load(&*verify::untouched(fs.clone()))?.1)
}

fn read_topics(store: &Store, stats: &Stats) -> Result<Topics, StartError> {
    let catalog = read_catalog(store, stats, &Config::default(), 1, 0)?;
    let snapshot = catalog.snapshot();
    let live =
        snapshot.topics().map(|topic| (topic.id, (topic.name.clone(), topic.partitions.len())));
    Ok(Topics {
        live: live.collect(),
        deleted: catalog.deleting().into_iter().collect(),
        is_complete: true,
    })
}
