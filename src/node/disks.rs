//! What an operator asks about disks: their list, orders, and how far those have come.

use std::rc::Rc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};

use super::Node;
use super::status::{CopyStatus, DiskStatus, Layout};
use crate::broker::{AppendError, Broker, DiskError, Move, Order, all_logs};
use crate::config::{Config, absolute, quoted};
use crate::log::{DiskSet, LogId, Seats};
use crate::stats::Counter;

/// How long an answer waits for a shard before it makes do with what is known.
const SHARD_PATIENCE: Duration = Duration::from_secs(2);

const BUSY_RETRIES: usize = 8;
const BUSY_PAUSE: Duration = Duration::from_millis(500);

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
}
