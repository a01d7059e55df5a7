//! What the node does about its disks: orders and their progress, its own files on them, and the stop.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use super::desk::Desk;
use super::shards::Shards;
use super::status::{CopyStatus, DiskStatus, Layout};
use super::{Node, NodeError};
use crate::broker::{AppendError, Broker, DiskError, Move, Order, Shared, all_logs};
use crate::config::{Config, absolute, quoted};
use crate::log::{DiskSet, Health, LogId, Seats, Store};
use crate::stats::{Counter, EventKind};

/// How long an answer waits for a shard before it makes do with what is known.
const SHARD_PATIENCE: Duration = Duration::from_secs(2);
const HOME_RETRY: Duration = Duration::from_secs(2);
const BUSY_RETRIES: usize = 8;
const BUSY_PAUSE: Duration = Duration::from_millis(500);
const SHARDS_END_TIME: Duration = Duration::from_secs(1);

#[derive(Serialize, Deserialize)]
pub struct Disks {
    /// Why the node has not started.
    pub waiting: Option<String>,
    pub disks: Vec<DiskStatus>,
}

#[derive(Serialize, Deserialize)]
pub struct Ordered {
    pub moves: Vec<Move>,
    /// Why the node has still not started.
    pub waiting: Option<String>,
}

/// What is left of copying and scrubbing.
#[derive(Default, Serialize, Deserialize)]
pub struct Work {
    /// Copies that are yet to catch up, or to be removed.
    pub copies_left: usize,
    pub bytes_left: u64,
    /// Why copying fails. It is tried again.
    pub trouble: Option<String>,
    /// Logs whose move cannot end without a disk that is down, and those disks.
    pub blocked: usize,
    pub blocked_by: Vec<String>,
    pub scrubs_left: usize,
    /// Since start.
    pub scrubbed_bytes: u64,
    pub mended_bytes: u64,
}

#[derive(Serialize, Deserialize)]
pub struct TopicCopies {
    pub asked: usize,
    /// By partition.
    pub partitions: Vec<Vec<CopyStatus>>,
}

impl Node {
    pub(super) async fn list_disks(&self) -> Disks {
        let reports = timeout(SHARD_PATIENCE, self.shared.report_disks());
        let (reports, ()) = tokio::join!(reports, self.shared.measure_disks());
        Disks { waiting: None, disks: self.disks_now(reports.ok().as_deref()) }
    }

    pub(super) async fn order(&self, order: Order) -> Result<Ordered, String> {
        let mut outcome = self.shared.order(order.clone()).await;
        // No partition leaves a shard that is copying, which mostly takes only a moment.
        for _ in 0..BUSY_RETRIES {
            if matches!(outcome, Err(DiskError::Log(AppendError::Busy))) {
                sleep(BUSY_PAUSE).await;
                outcome = self.shared.order(order.clone()).await;
            }
        }
        self.monitor.outdate();
        Ok(Ordered { moves: outcome.map_err(|error| error.to_string())?, waiting: None })
    }

    pub(super) fn copies_of(&self, name: &str) -> Result<TopicCopies, String> {
        let (catalog, layout) = (self.shared.catalog.load(), Layout::of(&self.shared));
        let unknown = || format!("topic {} does not exist", quoted(name));
        let (topic, survey) = (catalog.by_name(name).ok_or_else(unknown)?, self.monitor.surveyed());
        let logs =
            (0..topic.partition_count()).map(|partition| LogId { topic: topic.id, partition });
        let partitions = logs.map(|log| layout.copies(log, survey.facts(log))).collect();
        Ok(TopicCopies { asked: topic.copies(), partitions })
    }

    /// The counts are as of now, and the bytes as of the last survey.
    pub(super) async fn work(self: &Rc<Self>, only: Option<&str>) -> Work {
        self.refresh_survey().await;
        let scrubs = self.shared.ask_each_shard(async |broker: Rc<Broker>| broker.shard.scrubs());
        let scrubs_left = scrubs.await.into_iter().flatten().sum();
        let (catalog, layout) = (self.shared.catalog.load(), Layout::of(&self.shared));
        let (stores, survey) = (self.shared.stores(), self.monitor.surveyed());
        let (mut work, mut blockers) = (Work::default(), DiskSet::default());
        for (log, topic, _) in all_logs(&catalog, 1) {
            if only.is_some_and(|only| topic.is_none_or(|topic| *topic.name != *only)) {
                continue;
            }
            let (Seats { wanted, in_sync, .. }, up) = (layout.seats(log), layout.up);
            let is_moving = !wanted.covers(in_sync);
            if is_moving && !up.covers(wanted | in_sync) {
                work.blocked += 1;
                blockers = blockers | ((wanted | in_sync) - up);
            } else if is_moving && in_sync.covers(wanted) {
                work.copies_left += 1;
            }
            if up.covers(in_sync) {
                let unwanted =
                    stores.iter().filter(|store| (up - wanted - in_sync).contains(store.disk));
                work.copies_left += unwanted.filter(|store| store.holds(log)).count();
            }
            for (done, total) in layout.arrivals(log, survey.facts(log)).map(|(_, bytes)| bytes) {
                work.copies_left += 1;
                work.bytes_left += total - done;
            }
        }
        if work.copies_left == 0 {
            self.monitor.outdate();
        }
        let reports = survey.disks.iter().filter(|disk| disk.state.is_up());
        let mut troubles = reports.filter_map(|disk| Some((&disk.path, disk.trouble.as_ref()?)));
        Work {
            trouble: troubles.next().map(|(path, why)| format!("copying to {path:?} fails: {why}")),
            blocked_by: blockers.iter().map(|disk| layout.path(disk).to_string()).collect(),
            scrubs_left,
            scrubbed_bytes: self.total(Counter::ScrubbedBytes),
            mended_bytes: self.total(Counter::MendedBytes),
            ..work
        }
    }

    /// Refuses a config that lacks a directory in use.
    pub(super) fn check_dirs(&self, config: &Config) -> Result<(), String> {
        let dirs = Vec::from_iter(config.storage.dirs.iter().map(|dir| absolute(dir)));
        let stores = self.shared.stores();
        let Some(dir) =
            stores.iter().map(|store| store.fs.root()).find(|root| !dirs.contains(&root.into()))
        else {
            return Ok(());
        };
        Err(format!(
            "storage.dirs lacks {dir:?}, which is in use; keep it there until `weirlog disk drain` \
             has emptied it and `weirlog disk forget` has given it up"
        ))
    }

    /// A socket on a disk that is let go of would keep that from being unmounted, so it moves on.
    pub(super) async fn serve_desk(self: Rc<Self>, mut desk: Desk) {
        loop {
            let beneath =
                self.shared.stores().into_iter().find(|store| desk.lies_in(store.fs.root()));
            let Some(health) = beneath.map(|store| store.health.clone()) else { break };
            desk.serve_during(&self, health.until(Health::has_failed)).await;
            while !self.move_desk(&mut desk).await {
                desk.serve_during(&self, sleep(HOME_RETRY)).await;
            }
        }
        desk.serve_during(&self, std::future::pending()).await
    }

    /// Returns whether the socket is now on a disk that is up.
    async fn move_desk(&self, desk: &mut Desk) -> bool {
        let (dir, true) = home(&self.shared) else { return false };
        let opened = desk.open(Some(&dir)).await;
        match &opened {
            Ok(()) => self.report(format_args!("the admin socket is now in {dir:?}")),
            Err(error) => self.report(error),
        }
        opened.is_ok()
    }

    /// Closes each disk on which every shard has saved all. One that is down keeps no other waiting.
    pub(super) async fn stop(&self, shards: Shards) -> Result<(), NodeError> {
        let mut troubles = BTreeMap::new();
        let stop = async |broker: Rc<Broker>| broker.shard.stop().await;
        for stopped in self.shared.ask_each_shard(stop).await {
            let disks = stopped.ok_or_else(|| NodeError::Unclean("a shard has ended".into()))?;
            troubles.extend(
                disks
                    .into_iter()
                    .filter_map(|(disk, saved)| Some((disk, saved.err()?.to_string()))),
            );
        }
        let config = self.shared.config.load_full();
        let patience = |time| if config.storage.dirs.len() > 1 { time } else { Duration::MAX };
        // By then the shards' tasks have ended, and only I/O that hangs is left.
        let _ = timeout(patience(SHARDS_END_TIME), shards.join()).await;
        let close = async |store: Arc<Store>| {
            let (dir, trouble) = (store.fs.root().to_owned(), troubles.get(&store.disk).cloned());
            let closing = async { spawn_blocking(move || store.close()).await? };
            let closed = match trouble {
                Some(cause) => Err(cause),
                None => match timeout(patience(config.storage.stall_timeout), closing).await {
                    Ok(closed) => closed.map_err(|error: io::Error| error.to_string()),
                    Err(_) => Err("it does not answer".into()),
                },
            };
            closed.err().map(|cause| (dir, cause))
        };
        let outcomes = join_all(self.shared.stores().into_iter().map(close)).await;
        let (all, unclosed) = (outcomes.len(), Vec::from_iter(outcomes.into_iter().flatten()));
        if let Some((_, cause)) = unclosed.first().filter(|_| unclosed.len() == all) {
            return Err(NodeError::Unclean(cause.clone()));
        }
        for (dir, cause) in unclosed {
            let message = format!(
                "{dir:?} is left without a last checkpoint ({cause}), and is recovered when it is back"
            );
            self.shared.stats[0].report(EventKind::DiskFailed, message);
        }
        self.report("stopped");
        Ok(())
    }
}

/// Where the node keeps its own files: the first directory that is in use, and whether its disk is up.
/// One that is up comes before any that is not.
pub(super) fn home(shared: &Shared) -> (PathBuf, bool) {
    let (config, stores) = (shared.config.load(), shared.stores());
    let place = |dir: &Path| config.storage.dirs.iter().position(|named| absolute(named) == dir);
    let first = stores.iter().min_by_key(|store| (store.health.is_down(), place(store.fs.root())));
    let first = first.expect("the disk with the last copy of the catalog is never let go of");
    (first.fs.root().into(), !first.health.is_down())
}
