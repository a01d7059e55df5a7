//! From data directories to running brokers.

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet};

use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use arc_swap::ArcSwap;
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;

use tokio::sync::{Semaphore, mpsc};
use uuid::Uuid;

use super::admin::Admin;
use super::clock::Clock;
use super::disks::{BootError, Elector, Mounts, Notes, Recovered, Steward, Survey, recover};
use super::group_log::GroupLog;
use super::logs::{STATE_LOGS, shard_of};
use super::participants::{Resumption, resumptions};
use super::sessions::table::Table;
use super::sessions::{SESSIONS_SHARD, Sessions};
use super::txn_log::TxnLog;
use super::upkeep::ShardDirectory;
use super::{Broker, INBOX_MESSAGES_MAX, Memory, Message, Shared};
use crate::catalog::{Catalog, Change, Snapshot};
use crate::config::Config;
use crate::disk::Io;
use crate::group;
use crate::log::{self, DiskId, LogId, StartError, Store, StoredLog};
use crate::placement::Roster;
use crate::shard::{Shard, StateLog};
use crate::stats::{EventKind, Stats};
use crate::txn::{self, Participant, Phase, Producer};

/// What one shard's thread needs to start its broker.
pub struct Seed {
    shared: Arc<Shared>,
    index: u16,
    inbox: mpsc::Receiver<Message>,
    /// For the catalog's shard.
    catalog: Option<(Catalog, Vec<Elector>, Notes)>,
    groups: Vec<(i32, group::Coordinator)>,
    transactions: Vec<(i32, txn::Coordinator)>,
    resumptions: Vec<Resumption>,
    sessions: Option<Table>,
}

/// Recovers the disks. It blocks. There will be one shard for each of `stats`.
pub fn boot(
    config: Config,
    mounts: Arc<dyn Mounts>,
    survey: Survey,
    clock: Arc<log::Clock>,
    stats: Vec<Arc<Stats>>,
) -> Result<(Arc<Shared>, Vec<Seed>), BootError> {
    let Recovered { roster, stores, mut catalog, electors, notes } =
        recover(&*mounts, survey, &config, &clock, &stats[0], stats.len())?;
    let holder = |log: LogId| roster.seats(log).in_sync.iter().find_map(|disk| stores.get(&disk));
    let mut groups = replay_all(
        holder,
        &stats[0],
        LogId::groups,
        group::Coordinator::new,
        group::Coordinator::replay,
    )?;
    let mut transactions = replay_all(
        holder,
        &stats[0],
        LogId::transactions,
        txn::Coordinator::new,
        txn::Coordinator::replay,
    )?;
    let mut sessions =
        Some(replay_one(holder, &stats[0], LogId::SESSIONS, Table::default(), Table::replay)?);
    let (topics, deleted) = (catalog.snapshot(), BTreeSet::from_iter(catalog.deleting()));
    let stored = known_logs(stores.values(), &topics, &deleted, &stats[0]);
    let logs = Vec::from_iter(stored.into_iter().filter_map(|log| Some(holder(log)?.outline(log))));
    catalog.set_leader_epochs(
        logs.iter().map(|stored| (stored.log.topic, stored.log.partition, stored.leader_epoch)),
    );
    let known = Vec::from_iter(
        transactions.iter().flat_map(|(_, ids)| ids.list(0, |_, phase| phase != Phase::Empty)),
    );
    let mut resumptions = resumptions(&known, undecided(&logs, &groups), &topics, stats.len());

    let (shared, receivers) =
        Shared::new(config, catalog.snapshot(), roster, stores, mounts, clock, stats);

    let mut catalog = Some((catalog, electors, notes));
    let seed = |(index, inbox)| {
        let is_ours = |log: i32| shard_of(log, shared.shard_count()) == index;
        Seed {
            shared: shared.clone(),
            index,
            inbox,
            catalog: catalog.take(),
            groups: groups.extract_if(.., |(log, _)| is_ours(*log)).collect(),
            transactions: transactions.extract_if(.., |(log, _)| is_ours(*log)).collect(),
            resumptions: resumptions
                .extract_if(.., |(shard, _)| *shard == index)
                .map(|(_, work)| work)
                .collect(),
            sessions: sessions.take_if(|_| index == SESSIONS_SHARD),
        }
    };
    let seeds = (0..).zip(receivers).map(seed).collect();
    Ok((shared, seeds))
}

/// The stored logs that are partitions of `topics`. Those of no topic are reported.
fn known_logs<'a>(
    stores: impl Iterator<Item = &'a Store>,
    topics: &Snapshot,
    deleted: &BTreeSet<Uuid>,
    stats: &Stats,
) -> Vec<LogId> {
    let (known, others): (Vec<_>, Vec<_>) = BTreeSet::from_iter(stores.flat_map(Store::logs))
        .into_iter()
        .partition(|log| topics.placement(log.topic, log.partition).is_some());
    for log in others.iter().filter(|log| !log.is_state_log() && !deleted.contains(&log.topic)) {
        let message =
            format!("log {log} belongs to no known topic; its files are kept for `weirlog verify`");
        stats.report(EventKind::Damage, message);
    }
    known
}

impl Shared {
    /// With the inbox of each shard.
    fn new(
        config: Config,
        catalog: Snapshot,
        roster: Roster,
        stores: BTreeMap<DiskId, Store>,
        mounts: Arc<dyn Mounts>,
        clock: Arc<log::Clock>,
        stats: Vec<Arc<Stats>>,
    ) -> (Arc<Shared>, Vec<mpsc::Receiver<Message>>) {
        let (inboxes, receivers): (Vec<_>, Vec<_>) =
            stats.iter().map(|_| mpsc::channel(INBOX_MESSAGES_MAX)).unzip();
        let shared = Arc::new(Shared {
            // One to spare, so that a slow batch never holds up all others.
            recompressors: Semaphore::new(stats.len() + 1),
            steady_connections: stats.iter().map(|_| 0.into()).collect(),
            memory: Memory::new(0),
            session_memory: Memory::new(0),
            member_memory: Memory::new(0),
            config: ArcSwap::from_pointee(config),
            catalog: ArcSwap::from_pointee(catalog),
            changed: Default::default(),
            cluster_id: BASE64_URL_SAFE_NO_PAD.encode(roster.node_id),
            stores: ArcSwap::from_pointee(
                stores.into_iter().map(|(disk, store)| (disk, Arc::new(store))).collect(),
            ),
            roster: ArcSwap::from_pointee(roster),
            mounts,
            clock,
            stats,
            inboxes,
            large_check: Semaphore::new(1),
            hashers: Semaphore::new(2),
            buckets: Default::default(),
            connections: 0.into(),
            ends_within_epoch: 0.into(),
            asked_dirs: Default::default(),
        });
        shared.share_out_memory();
        (shared, receivers)
    }
}

pub(crate) fn read_catalog(
    store: &Store,
    stats: &Stats,
    config: &Config,
    shards: usize,
    first_epoch: i32,
) -> Result<Catalog, StartError> {
    let mut catalog = Catalog::new(config, shards, first_epoch);
    StateLog::replay(store, stats, LogId::CATALOG, |record| {
        let change = serde_json::from_slice::<Change>(record);
        catalog.apply(&change.map_err(|error| StartError::UnknownRecord(error.to_string()))?);
        Ok(())
    })?;
    Ok(catalog)
}

/// The coordinators of one kind, each with the number of its state log. They share a count of their ids.
fn replay_all<'a, C>(
    holder: impl Fn(LogId) -> Option<&'a Store>,
    stats: &Stats,
    log: fn(i32) -> LogId,
    new: fn(Arc<AtomicUsize>) -> C,
    replay: fn(&mut C, &[u8]) -> Result<(), postcard::Error>,
) -> Result<Vec<(i32, C)>, BootError> {
    let census = Arc::default();
    let numbered = |number| {
        Ok((number, replay_one(&holder, stats, log(number), new(Arc::clone(&census)), replay)?))
    };
    (0..STATE_LOGS).map(numbered).collect()
}

fn replay_one<'a, S>(
    holder: impl Fn(LogId) -> Option<&'a Store>,
    stats: &Stats,
    log: LogId,
    mut state: S,
    replay: fn(&mut S, &[u8]) -> Result<(), postcard::Error>,
) -> Result<S, BootError> {
    let store = holder(log).expect("no start is without a state log");
    let apply = |record: &[u8]| {
        replay(&mut state, record).map_err(|error| StartError::UnknownRecord(error.to_string()))
    };
    StateLog::replay(store, stats, log, apply)
        .map_err(|error| BootError::Data(store.fs.root().into(), error))?;
    Ok(state)
}

pub(super) fn undecided(
    logs: &[StoredLog],
    groups: &[(i32, group::Coordinator)],
) -> Vec<(Participant, Producer)> {
    let in_logs = logs.iter().flat_map(|StoredLog { log, open_transactions, .. }| {
        let partition = Participant::Partition(log.topic, log.partition);
        open_transactions
            .iter()
            .map(move |&(id, epoch)| (partition.clone(), Producer { id, epoch }))
    });
    let in_groups = groups.iter().flat_map(|(_, groups)| groups.undecided());
    in_logs
        .chain(
            in_groups
                .map(|(group, id)| (Participant::Group(group.into()), Producer { id, epoch: 0 })),
        )
        .collect()
}

impl Seed {
    /// Spawns the broker's tasks on the current thread's runtime.
    pub fn start(self, io: Io) -> Rc<Broker> {
        let Seed { shared, index, inbox, catalog, groups, transactions, resumptions, sessions } =
            self;
        let directory = Box::new(ShardDirectory { shared: shared.clone(), shard: index });
        let stats = shared.stats[usize::from(index)].clone();

        let shard = Shard::start(index, io, stats, &shared.stores(), shared.knobs(), directory);
        let open = |(log, coordinator)| {
            (log, GroupLog::new(&shard, log, coordinator, &shared.member_memory))
        };
        let group_logs = groups.into_iter().map(open).collect();
        let open = |(log, coordinator)| (log, TxnLog::new(&shard, log, coordinator));
        let txn_logs = transactions.into_iter().map(open).collect();
        let broker = Rc::new(Broker {
            sessions: sessions.map(|table| Sessions::new(&shard, table)),
            shared,
            shard,
            index,
            clock: Clock::start(),
            clients: Default::default(),
            group_logs,
            txn_logs,
            fairness: Default::default(),
            admin: OnceCell::new(),
            steward: OnceCell::new(),
            routes: Default::default(),
        });
        if let Some((catalog, electors, notes)) = catalog {
            Admin::start(&broker, catalog);
            Steward::start(&broker, electors, notes);
        }
        broker.group_logs.iter().for_each(|(&number, log)| log.start(&broker, number));
        Sessions::start(&broker);
        broker.resume_transactions(resumptions);
        broker.txn_logs.values().for_each(|log| log.start(&broker));
        tokio::task::spawn_local(super::tidy::keep_tidy(broker.shared.clone()));
        tokio::task::spawn_local(broker.clone().serve_inbox(inbox));
        broker
    }
}
