//! The disks as Kafka's log directories: what each holds, and moves between them.
//!
//! Kafka knows one replica of a partition on each broker. So where a client asks about particular
//! partitions, as it does to see whether a move has ended, one copy stands for each.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::{Broker, DiskError, DiskState, Order, Place};
use crate::catalog::Topic;
use crate::config::absolute;
use crate::disk::Space;
use crate::log::{DiskId, DiskSet, LogId, Seats};

/// Partitions that a shard measures before other tasks get a turn.
const PARTITIONS_PER_TURN: usize = 1024;

pub struct LogDir {
    pub path: PathBuf,
    pub state: DiskState,
    pub space: Space,
    /// In the order in which they were asked for. One that is down shows none.
    pub copies: Vec<StoredCopy>,
}

pub struct StoredCopy {
    pub topic: Arc<Topic>,
    pub partition: i32,
    pub size_bytes: u64,
    /// Of one that is catching up.
    pub offsets_lacking: Option<i64>,
}

pub enum MoveError {
    NoSuchDir,
    DirIsDown,
    Refused(DiskError),
}

/// The copies to show of a partition: those in sync, and those that catch up. With `one_each`,
/// `asked` is where a client last wanted it.
fn shown(seats: Seats, up: DiskSet, one_each: bool, asked: DiskSet) -> (DiskSet, DiskSet) {
    let Seats { wanted, in_sync, .. } = seats;
    let (current, future, leaving) = (in_sync & up, (wanted - in_sync) & up, in_sync - wanted);
    if !one_each {
        return (current, future);
    }
    let first = |choices: &[DiskSet]| choices.iter().flat_map(|set| set.iter()).take(1).collect();
    let moving = if leaving.is_empty() { DiskSet::default() } else { future };
    (
        first(&[current & wanted & asked, current & leaving, current]),
        first(&[future & asked, moving]),
    )
}

impl Broker {
    /// Every disk and every configured directory, with its copies of `partitions`. It touches no file.
    pub async fn log_dirs(
        &self,
        partitions: Vec<(&Arc<Topic>, i32)>,
        one_each: bool,
    ) -> Vec<LogDir> {
        let logs =
            Vec::from_iter(partitions.iter().map(|&(topic, index)| self.place(topic, index)));
        let measure = self.scatter(logs, |broker, logs: Vec<LogId>| {
            let shard = broker.shard.clone();
            async move {
                let mut sizes = Vec::with_capacity(logs.len());
                for turn in logs.chunks(PARTITIONS_PER_TURN) {
                    sizes.extend(
                        turn.iter().map(|&log| Ok((shard.size(log)?, shard.arrivals(log)))),
                    );
                    tokio::task::yield_now().await;
                }
                sizes
            }
        });
        let (sizes, ()) = tokio::join!(measure, self.shared.measure_disks());
        let (mut dirs, roster) = (self.empty_dirs(), self.shared.roster.load());
        let up = dirs
            .iter()
            .filter(|(_, dir)| dir.state.is_up())
            .filter_map(|(disk, _)| *disk)
            .collect();
        let asked_dirs = self.shared.asked_dirs.lock();
        // One that is offline, or was deleted meanwhile, is left out.
        for ((topic, partition), (size, arrivals)) in
            partitions.into_iter().zip(sizes).filter_map(|(one, size)| Some((one, size.ok()?)))
        {
            let log = LogId { topic: topic.id, partition };
            let (current, future) = shown(
                roster.seats(log),
                up,
                one_each,
                asked_dirs.get(&log).copied().into_iter().collect(),
            );
            for (disk, dir) in dirs.iter_mut().filter_map(|(disk, dir)| Some(((*disk)?, dir))) {
                let (size_bytes, offsets_lacking) =
                    match arrivals.iter().find(|one| one.disk == disk) {
                        _ if current.contains(disk) => (size, None),
                        _ if !future.contains(disk) => continue,
                        Some(arrival) => (arrival.size_bytes, Some(arrival.offsets_lacking)),
                        None => (0, Some(0)),
                    };
                dir.copies.push(StoredCopy {
                    topic: topic.clone(),
                    partition,
                    size_bytes,
                    offsets_lacking,
                });
            }
        }
        dirs.into_iter().map(|(_, dir)| dir).collect()
    }

    fn empty_dirs(&self) -> Vec<(Option<DiskId>, LogDir)> {
        let (roster, stores) = (self.shared.roster.load(), self.shared.stores());
        let dir = |path, state, space| LogDir { path, state, space, copies: Vec::new() };
        let member = |disk: DiskId| {
            let space =
                stores.iter().find(|store| store.disk == disk).map(|store| store.budget.space());
            (
                Some(disk),
                dir(
                    roster.path(disk).into(),
                    self.shared.disk_state(disk),
                    space.unwrap_or_default(),
                ),
            )
        };
        let mut all = Vec::from_iter(roster.disks().iter().map(member));
        for path in self.config().storage.dirs.iter().map(|named| absolute(named)) {
            if all.iter().all(|(_, known)| known.path != path) {
                all.push((None, dir(path, DiskState::Unused, Space::default())));
            }
        }
        all
    }

    pub fn find_dir(&self, path: &Path) -> Result<DiskId, MoveError> {
        let found = self.empty_dirs().into_iter().find(|(_, dir)| dir.path == path);
        let (disk, dir) = found.ok_or(MoveError::NoSuchDir)?;
        disk.filter(|_| dir.state.is_up()).ok_or(MoveError::DirIsDown)
    }

    /// Returns once the move outlasts a restart. `partitions` exist, and are not empty.
    pub async fn move_to_dir(
        &self,
        topic: &Topic,
        partitions: Vec<i32>,
        disk: DiskId,
    ) -> Result<(), MoveError> {
        let to = Place::Disk(self.shared.roster.load().path(disk).display().to_string());
        let logs = Vec::from_iter(
            partitions.iter().map(|&partition| LogId { topic: topic.id, partition }),
        );
        let order = Order::Move { topic: topic.name.to_string(), partitions, from: None, to };
        self.shared.order(order).await.map_err(MoveError::Refused)?;
        let (mut asked_dirs, catalog) = (self.shared.asked_dirs.lock(), self.catalog());
        if asked_dirs.len() > self.config().limits.partitions {
            asked_dirs.retain(|log, _| catalog.by_id(log.topic).is_some());
        }
        asked_dirs.extend(logs.into_iter().map(|log| (log, disk)));
        Ok(())
    }

    /// Of each partition: as it was named, or else as many as it is given.
    pub fn replication_factor(&self, topic: &Topic) -> i16 {
        let given = || topic.copies().min(self.shared.roster.load().disks().len()) as i16;
        Some(topic.replication_factor).filter(|&named| named > 0).unwrap_or_else(given)
    }
}
