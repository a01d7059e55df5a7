//! From data directories to running brokers.

use std::cell::{Cell, OnceCell};
use std::rc::Rc;
use std::sync::Arc;

use arc_swap::ArcSwap;
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;

use tokio::sync::{Semaphore, mpsc};

use super::admin::Admin;
use super::clock::Clock;
use super::group_log::{GROUP_LOGS, GroupLog, shard_of};
use super::upkeep::ShardDirectory;
use super::{Broker, INBOX_MESSAGES_MAX, Memory, Message, Shared};
use crate::catalog::{Catalog, Change};
use crate::config::Config;
use crate::disk::{FileSystem, Io};
use crate::group::Coordinator;
use crate::log::{self, DiskId, LogId, Recovery, StartError, Tuning};
use crate::shard::{Shard, StateLog};
use crate::stats::{EventKind, Stats};

/// What one shard's thread needs to start its broker.
pub struct Seed {
    shared: Arc<Shared>,
    index: u16,
    inbox: mpsc::Receiver<Message>,
    catalog: Option<Catalog>,
    coordinators: Vec<(i32, Coordinator)>,
}

/// Recovers the disk. It blocks. There will be one shard for each of `stats`.
pub fn boot(
    config: Config,
    fs: Arc<dyn FileSystem>,
    tuning: Tuning,
    clock: Arc<log::Clock>,
    stats: Vec<Arc<Stats>>,
) -> Result<(Arc<Shared>, Vec<Seed>), StartError> {
    let mut recovery = Recovery::begin(fs, tuning, &config.limits, &stats[0], clock)?;
    let mut catalog = read_catalog(&mut recovery, &config, stats.len())?;
    let (census, mut coordinators) = (Arc::default(), Vec::new());
    for log in 0..GROUP_LOGS {
        let mut coordinator = Coordinator::new(Arc::clone(&census));
        StateLog::replay(&mut recovery, LogId::groups(log), |record| {
            coordinator.replay(record).map_err(|error| StartError::UnknownRecord(error.to_string()))
        })?;
        coordinators.push((log, coordinator));
    }
    let deleted = catalog.deleting().into_iter().collect();
    let (store, mut epochs) = recovery.finish(&deleted, stats.len())?;
    store.measure(&config.storage)?;
    let topics = catalog.snapshot();
    epochs.retain(|(log, _)| !log.is_state_log() && !deleted.contains(&log.topic));
    for (log, _) in &epochs {
        if topics.by_id(log.topic).and_then(|topic| topic.partition(log.partition)).is_none() {
            let message = format!(
                "log {log} belongs to no known topic; its files are kept for `weirlog verify`"
            );
            stats[0].report(EventKind::Damage, message);
        }
    }
    catalog.set_leader_epochs(epochs.iter().map(|&(log, epoch)| (log.topic, log.partition, epoch)));

    let (inboxes, receivers): (Vec<_>, Vec<_>) =
        stats.iter().map(|_| mpsc::channel(INBOX_MESSAGES_MAX)).unzip();
    let shared = Arc::new(Shared {
        // One to spare, so that a slow batch never holds up all others.
        recompressors: Semaphore::new(stats.len() + 1),
        memory: Memory::new(0),
        session_memory: Memory::new(0),
        config: ArcSwap::from_pointee(config),
        catalog: ArcSwap::from_pointee(catalog.snapshot()),
        cluster_id: BASE64_URL_SAFE_NO_PAD.encode(store.node_id()),
        stores: vec![Arc::new(store)],
        stats,
        inboxes,
        large_check: Semaphore::new(1),
    });
    shared.share_out_memory();
    let mut catalog = Some(catalog);
    let seed = |(index, inbox)| Seed {
        shared: shared.clone(),
        index,
        inbox,
        catalog: catalog.take(),
        coordinators: coordinators
            .extract_if(.., |(log, _)| shard_of(*log, shared.shard_count()) == index)
            .collect(),
    };
    let seeds = (0..).zip(receivers).map(seed).collect();
    Ok((shared, seeds))
}

pub(super) fn read_catalog(
    recovery: &mut Recovery,
    config: &Config,
    shards: usize,
) -> Result<Catalog, StartError> {
    let mut catalog = Catalog::new(config, shards, recovery.first_epoch());
    StateLog::replay(recovery, LogId::CATALOG, |record| {
        let change = serde_json::from_slice::<Change>(record);
        catalog.apply(&change.map_err(|error| StartError::UnknownRecord(error.to_string()))?);
        Ok(())
    })?;
    Ok(catalog)
}

impl Seed {
    /// Spawns the broker's tasks on the current thread's runtime.
    pub fn start(self, io: Io) -> Rc<Broker> {
        let Seed { shared, index, inbox, catalog, coordinators } = self;
        let directory = Box::new(ShardDirectory { shared: shared.clone(), shard: index });
        let stats = shared.stats[usize::from(index)].clone();

        let shard = Shard::start(index, io, stats, &shared.stores, shared.knobs(), directory);
        let open = |(log, coordinator)| (log, GroupLog::new(&shard, log, coordinator));
        let group_logs = coordinators.into_iter().map(open).collect();
        let broker = Rc::new(Broker {
            shared,
            shard,
            index,
            clock: Clock::start(),
            clients: Default::default(),
            group_logs,
            unyielded_bytes: Cell::new(0),
            admin: OnceCell::new(),
        });
        if let Some(catalog) = catalog {
            Admin::start(&broker, catalog);
            for disk in 0..broker.shared.stores.len() {
                tokio::task::spawn_local(broker.clone().watch_space(DiskId(disk)));
            }
        }
        broker.group_logs.values().for_each(|log| log.start(&broker));
        tokio::task::spawn_local(broker.clone().serve_inbox(inbox));
        broker
    }
}
