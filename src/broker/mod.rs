//! What every door calls: append, read and admin changes. Each shard has its own [`Broker`], which
//! does the work of its own partitions and sends the rest to their shards.

mod access;
mod admin;
mod affinity;
mod alarm;
mod append;
mod boot;
mod clients;
mod clock;
mod cut;
mod disks;
mod fairness;
mod given;
mod group_log;
mod groups;
mod log_dirs;
mod logs;
mod memory;
mod offsets_topic;
mod participants;
mod provision;
mod purge;
mod read;
mod recompress;
mod routes;
pub(crate) mod sessions;
mod settings;
#[cfg(test)]
mod simulation;
mod space;
mod status_topic;
mod throttle;
mod tidy;
mod transactions;
mod txn_log;
mod upkeep;
mod uplinks;
mod verify;

use std::cell::{OnceCell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use arc_swap::ArcSwap;
use futures_util::future::join_all;
use tokio::sync::{Semaphore, mpsc, oneshot};

use crate::catalog::Snapshot;
use crate::config::Config;
use crate::log::{DiskId, LogId, Store};
use crate::placement::Roster;
use crate::shard::Shard;
use crate::stats::{Counter, Stats};

pub use crate::log::{AppendError, FoundOffset, ReadError, clock_is_synchronised};
pub use crate::shard::OffsetQuery;
pub use access::{Missing, Principal};
pub use affinity::Affinity;
pub use append::{Appended, Appending, Pending};
pub(crate) use boot::read_catalog;
pub use boot::{Seed, boot};
pub use clients::{Census, ClientUsage};
pub use cut::{Cut, Origin};
pub use disks::{
    Absence, BootError, DiskError, DiskReport, DiskState, Mounts, Move, Order, Place, Survey,
    survey,
};
pub use log_dirs::{LogDir, MoveError, StoredCopy};
pub(crate) use logs::STATE_LOGS;
pub use logs::all_logs;
pub use memory::{Memory, Reservation, STEP_BYTES};
pub use provision::{Applied, Consent};
pub use sessions::{Joined, OnceMessage, Ousting, Seat, SessionError};
pub use status_topic::is_status_ring;
pub use tidy::weigh_load;
pub use uplinks::hold_at;
pub use verify::Siblings;

/// Messages that may wait for one shard. A sender past it waits too.
const INBOX_MESSAGES_MAX: usize = 1024;
/// The shard that owns the catalog's state log.
const CATALOG_SHARD: u16 = 0;

/// Runs on the receiving shard, in the order sent. It must not block.
type Message = Box<dyn FnOnce(&Rc<Broker>) + Send>;

/// The sender of a request.
pub struct Caller {
    principal: RefCell<Principal>,
    /// Its user has been deleted.
    ends: access::Ending,
    quotas: RefCell<throttle::Resolved>,
    pub address: std::net::SocketAddr,
    pub usage: RefCell<ClientUsage>,
    /// Connections are numbered from 1 as they open.
    connection: u64,
    added: RefCell<transactions::Added>,
}

/// What all shards share.
pub struct Shared {
    pub config: ArcSwap<Config>,
    pub catalog: ArcSwap<Snapshot>,
    changed: tokio::sync::watch::Sender<()>,
    pub cluster_id: String,
    /// For requests and replies.
    pub memory: Arc<Memory>,
    /// For what readers keep between requests, apart, so that it cannot crowd out requests.
    pub session_memory: Arc<Memory>,
    /// For what the members of groups have told of themselves, and were assigned.
    member_memory: Arc<Memory>,
    /// The disks that are in use.
    stores: ArcSwap<imbl::OrdMap<DiskId, Arc<Store>>>,
    /// The version that counts.
    pub roster: ArcSwap<Roster>,
    mounts: Arc<dyn Mounts>,
    clock: Arc<crate::log::Clock>,
    /// By shard.
    pub stats: Vec<Arc<Stats>>,
    inboxes: Vec<mpsc::Sender<Message>>,
    /// Batches that expand too far for a shard to check are checked one at a time.
    large_check: Semaphore,
    /// Batches that are being recompressed off the shards.
    recompressors: Semaphore,
    /// Passwords that are being hashed.
    hashers: Semaphore,
    buckets: throttle::Buckets,
    connections: AtomicU64,
    steady_connections: affinity::SteadyCounts,
    /// Transactions that have ended and left their producer its epoch.
    ends_within_epoch: AtomicU64,
    /// Where a Kafka client has last asked each partition to go, since the start.
    asked_dirs: parking_lot::Mutex<BTreeMap<LogId, DiskId>>,
}

/// The answer of another shard. It fails only if that shard has stopped.
pub type Reply<T> = oneshot::Receiver<T>;

impl Shared {
    pub fn shard_count(&self) -> usize {
        self.inboxes.len()
    }

    /// As an operator knows it.
    fn name_of(&self, log: LogId) -> String {
        match self.catalog.load().by_id(log.topic) {
            Some(topic) => format!("{}-{}", topic.name, log.partition),
            None => format!("log {log}"),
        }
    }

    /// Has every shard do `work` at once. `None` stands for one that has stopped.
    pub async fn ask_each_shard<T: Send + 'static, F: Future<Output = T> + 'static>(
        &self,
        work: impl Fn(Rc<Broker>) -> F + Clone + Send + 'static,
    ) -> Vec<Option<T>> {
        let mut replies = Vec::new();
        for shard in 0..self.shard_count() as u16 {
            replies.push(self.send(shard, work.clone()).await);
        }
        join_all(replies).await.into_iter().map(Result::ok).collect()
    }

    /// Has one shard do `work`. It fails only if that shard has stopped.
    async fn ask<T: Send + 'static, F: Future<Output = T> + 'static>(
        &self,
        shard: u16,
        work: impl FnOnce(Rc<Broker>) -> F + Send + 'static,
    ) -> Result<T, AppendError> {
        self.send(shard, work).await.await.or(Err(AppendError::Stopping))
    }

    /// Sends `start` to a shard, which calls it on arrival and runs the future that it returns.
    /// Returns once the message is in the inbox, so two calls in a row arrive in that order.
    pub async fn send<T, F>(
        &self,
        shard: u16,
        start: impl FnOnce(Rc<Broker>) -> F + Send + 'static,
    ) -> Reply<T>
    where
        T: Send + 'static,
        F: Future<Output = T> + 'static,
    {
        let (reply, receiver) = oneshot::channel();
        let message: Message = Box::new(move |broker| {
            let work = start(broker.clone());
            tokio::task::spawn_local(async move {
                let _ = reply.send(work.await);
            });
        });
        let _ = self.inboxes[usize::from(shard)].send(message).await;
        receiver
    }
}

pub struct Broker {
    pub shared: Arc<Shared>,
    pub shard: Rc<Shard>,
    index: u16,
    pub fairness: fairness::Fairness,
    clock: clock::Clock,
    clients: RefCell<clients::Clients>,
    /// Those that this shard owns, by number.
    group_logs: BTreeMap<i32, Rc<group_log::GroupLog>>,
    txn_logs: BTreeMap<i32, Rc<txn_log::TxnLog>>,
    /// Only on the catalog's shard.
    admin: OnceCell<admin::Admin>,
    steward: OnceCell<disks::Steward>,
    /// Only on their shard.
    sessions: Option<sessions::Sessions>,
    routes: routes::Routes,
}

impl Broker {
    pub fn catalog(&self) -> Arc<Snapshot> {
        self.shared.catalog.load_full()
    }

    pub fn config(&self) -> Arc<Config> {
        self.shared.config.load_full()
    }

    pub fn cluster_id(&self) -> &str {
        &self.shared.cluster_id
    }

    pub fn stats(&self) -> &Stats {
        &self.shard.stats
    }

    async fn serve_inbox(self: Rc<Self>, mut inbox: mpsc::Receiver<Message>) {
        let mut messages = Vec::new();
        while inbox.recv_many(&mut messages, INBOX_MESSAGES_MAX).await > 0 {
            self.stats().add(Counter::ShardMessages, messages.len() as u64);
            messages.drain(..).for_each(|message| message(&self));
        }
    }
}
