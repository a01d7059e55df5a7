//! What an operator is told of each disk.

use std::path::{Path, PathBuf};
use std::rc::Rc;

use serde::{Deserialize, Serialize};

use crate::broker::logs::all_logs;
use crate::broker::{Broker, CATALOG_SHARD, Shared};
use crate::log::{DiskId, DiskSet, Seats};
use crate::placement::{Membership, Roster};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DiskState {
    #[default]
    Online,
    Draining,
    Stalled,
    /// It takes no writes, and is still read.
    Failed,
    Missing,
    /// A configured directory that holds none of the node's disks.
    Unused,
}

impl DiskState {
    pub fn is_up(self) -> bool {
        matches!(self, DiskState::Online | DiskState::Draining)
    }

    /// Whether the node has its files open, and so has figures of it.
    pub fn is_open(self) -> bool {
        !matches!(self, DiskState::Missing | DiskState::Unused)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DiskReport {
    /// Its [`DiskId`], unless it is unused.
    pub number: Option<usize>,
    pub path: PathBuf,
    pub state: DiskState,
    /// Why it is not in use, or why copying onto it fails.
    pub trouble: Option<String>,
    /// Of partitions and state logs alike.
    pub copies_in_sync: usize,
    /// Wanted here, and not in sync.
    pub copies_arriving: usize,
    /// Still here, and no longer wanted.
    pub copies_leaving: usize,
    /// The partitions of which it has the only copy in sync.
    pub sole_copies: usize,
}

impl Shared {
    /// Every disk that is not forgotten, and every configured directory that holds none. It touches no disk.
    pub async fn report_disks(&self) -> Vec<DiskReport> {
        let report = |broker: Rc<Broker>| std::future::ready(broker.report_disks());
        self.ask(CATALOG_SHARD, report).await.unwrap_or_default()
    }

    pub fn disk_state(&self, disk: DiskId) -> DiskState {
        let is_draining = self.roster.load().members[disk.0].membership == Membership::Draining;
        match self.stores.load().get(&disk).map(|store| &store.health) {
            None => DiskState::Missing,
            Some(health) if health.has_failed() => DiskState::Failed,
            Some(health) if health.is_stalled() => DiskState::Stalled,
            Some(_) if is_draining => DiskState::Draining,
            Some(_) => DiskState::Online,
        }
    }
}

impl Broker {
    fn report_disks(&self) -> Vec<DiskReport> {
        let (roster, steward) = (self.shared.roster.load(), self.steward());
        let (notes, jobs) = (steward.notes.borrow(), steward.jobs.borrow());
        let blank = |number, path: &Path, state| DiskReport {
            number,
            path: path.into(),
            state,
            trouble: notes.get(path).cloned(),
            copies_in_sync: 0,
            copies_arriving: 0,
            copies_leaving: 0,
            sole_copies: 0,
        };
        let report = |disk: DiskId| {
            let mut report = blank(Some(disk.0), roster.path(disk), self.shared.disk_state(disk));
            report.trouble = report.trouble.or(jobs
                .iter()
                .filter(|(key, _)| key.1 == disk)
                .find_map(|(_, job)| job.failure.clone()));

            report
        };
        let mut reports = Vec::from_iter(roster.disks().iter().map(report));
        self.count_copies(&mut reports, &roster);
        let mut unused = self.idle_dirs();
        unused.retain(|dir| reports.iter().all(|report| report.path != *dir));
        reports.extend(unused.iter().map(|dir| blank(None, dir, DiskState::Unused)));
        reports
    }

    /// `reports` are of the roster's disks, in order.
    fn count_copies(&self, reports: &mut [DiskReport], roster: &Roster) {
        let (topics, stores, disks) = (self.catalog(), self.shared.stores.load(), roster.disks());
        for (log, topic, _) in all_logs(&topics, 1) {
            let Seats { wanted, in_sync, .. } = roster.seats(log);
            for (disk, report) in disks.iter().zip(&mut *reports) {
                let is_here = || {
                    in_sync.contains(disk)
                        || stores.get(&disk).is_some_and(|store| store.holds(log))
                };
                report.copies_in_sync += usize::from(in_sync.contains(disk));
                report.copies_arriving += usize::from((wanted - in_sync).contains(disk));
                report.copies_leaving += usize::from(!wanted.contains(disk) && is_here());
                report.sole_copies += usize::from(topic.is_some() && in_sync == DiskSet::of(disk));
            }
        }
    }
}
