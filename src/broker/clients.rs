//! Who is connected to a shard, and how they use it.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};

use super::{Affinity, Broker, Caller, Principal};
use crate::config::Protocol;
use crate::log::LogId;
use crate::record::{Checked, Codec};
use crate::shard::{CleanerFacts, PartitionFacts};
use crate::stats::{Counter, wall_clock_ms};
use crate::txn;

/// A short-lived client, or one that was thrown out, is still worth seeing.
const CLOSED_KEPT: usize = 32;
const ID_BYTES_SHOWN: usize = 128;
const REFUSAL_CHARS_KEPT: usize = 300;

/// One connection, since it opened.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ClientUsage {
    /// Never reused.
    pub serial: u64,
    pub address: String,
    #[serde(default)]
    pub protocol: Protocol,
    pub id: String,
    /// Who it has logged in as, or the subject of its certificate.
    pub user: Option<String>,
    /// How long quotas have held it back.
    pub throttled_ms: u64,
    /// Name and version, if the client gives them.
    pub software: String,
    pub connected_ms: i64,
    pub closed_ms: Option<i64>,
    pub requests: u64,
    pub batches: u64,
    pub records_in: u64,
    pub bytes_in: u64,
    /// Of the latest batch.
    pub codec: Option<Codec>,
    pub acks: Option<i16>,
    /// How far its latest record's time was ahead of ours.
    pub skew_ms: Option<i64>,
    pub fetches: u64,
    /// Those that returned no record.
    pub empty_fetches: u64,
    pub bytes_out: u64,
    /// Of the latest fetch.
    pub fetch_min_bytes: Option<i32>,
    pub refusals: u64,
    pub last_refusal: Option<String>,
}

impl ClientUsage {
    pub fn set_id(&mut self, id: &[u8]) {
        self.id = String::from_utf8_lossy(&id[..id.len().min(ID_BYTES_SHOWN)]).into_owned();
    }

    pub fn note_refusal(&mut self, cause: impl std::fmt::Display) {
        self.refusals += 1;
        self.last_refusal = Some(cause.to_string().chars().take(REFUSAL_CHARS_KEPT).collect());
    }

    pub(super) fn note_batch(&mut self, batch: &Checked, now_ms: i64) {
        let header = batch.header();
        self.batches += 1;
        self.records_in += header.record_count() as u64;
        self.bytes_in += batch.size() as u64;
        self.codec = header.codec();
        let is_stamped = header.max_timestamp() >= 0 && !header.has_log_append_time();
        self.skew_ms = is_stamped.then(|| header.max_timestamp() - now_ms);
    }
}

#[derive(Default)]
pub(super) struct Clients {
    pub open: BTreeMap<u64, Rc<Caller>>,
    closed: VecDeque<ClientUsage>,
}

/// What one shard holds.
pub struct Census {
    pub partitions: Vec<(LogId, PartitionFacts)>,
    /// The compactions that are waiting, running or failing.
    pub cleaner: Vec<(LogId, CleanerFacts)>,
    pub clients: Vec<ClientUsage>,
    pub transactional_ids: usize,
    pub open_transactions: Vec<txn::Description>,
    pub full_disks: crate::log::DiskSet,
    /// Copies that are being scrubbed, or wait for their turn.
    pub scrubs: usize,
}

impl Caller {
    /// For the broker's own work. It may do anything, and is not listed.
    pub fn internal() -> Caller {
        Caller {
            principal: RefCell::new(Principal::Anonymous),
            ends: Default::default(),
            quotas: RefCell::default(),
            address: (std::net::Ipv4Addr::UNSPECIFIED, 0).into(),
            usage: RefCell::default(),
            connection: 0,
            added: RefCell::default(),
        }
    }
}

impl Broker {
    /// [`Self::disconnect`] or [`Self::release`] must follow.
    pub fn connect(&self, address: SocketAddr) -> Rc<Caller> {
        let connection = self.shared.connections.fetch_add(1, Relaxed) + 1;
        let usage = RefCell::new(ClientUsage {
            serial: connection,
            address: address.to_string(),
            connected_ms: wall_clock_ms(),
            ..ClientUsage::default()
        });
        self.stats().add(Counter::ConnectionsOpened, 1);
        self.list(Caller { address, usage, connection, ..Caller::internal() })
    }

    fn list(&self, caller: Caller) -> Rc<Caller> {
        let caller = Rc::new(caller);
        self.clients.borrow_mut().open.insert(caller.connection, caller.clone());
        caller
    }

    /// For a connection that opens here.
    pub fn affinity(&self) -> Affinity {
        Affinity::new(self.shared.steady_connections.clone(), self.index)
    }

    /// What another shard needs to [adopt](Self::adopt) the connection.
    pub fn release(&self, caller: &Caller) -> Caller {
        self.clients.borrow_mut().open.remove(&caller.connection);
        self.stats().add(Counter::ConnectionsMovedOut, 1);
        Caller {
            principal: caller.principal().into(),
            ends: Default::default(),
            quotas: caller.quotas.take().into(),
            address: caller.address,
            usage: caller.usage.take().into(),
            connection: caller.connection,
            added: caller.added.take().into(),
        }
    }

    /// As [`Self::connect`], for a connection that comes from another shard.
    pub fn adopt(&self, caller: Caller) -> Rc<Caller> {
        self.stats().add(Counter::ConnectionsMovedIn, 1);
        // A deletion passes over a connection that is on no shard's list.
        caller.revoke_if_deleted(&self.catalog());
        self.list(caller)
    }

    pub fn disconnect(&self, caller: &Caller) {
        let (mut clients, usage) = (self.clients.borrow_mut(), caller.usage.take());
        clients.open.remove(&usage.serial);
        if usage.records_in + usage.fetches + usage.refusals > 0 {
            clients.closed.truncate(CLOSED_KEPT - 1);
            clients.closed.push_front(ClientUsage { closed_ms: Some(wall_clock_ms()), ..usage });
        }
        self.stats().add(Counter::ConnectionsClosed, 1);
    }

    pub async fn census(&self) -> Census {
        let partitions = self.shard.facts().await;
        let clients = self.clients.borrow();
        let open = clients.open.values().map(|caller| caller.usage.borrow().clone());
        Census {
            partitions,
            cleaner: self.shard.cleaner_facts(),
            clients: open.chain(clients.closed.iter().cloned()).collect(),
            transactional_ids: self
                .txn_logs
                .values()
                .map(|log| log.coordinator.borrow().id_count())
                .sum(),
            open_transactions: self.transactions_here(|_, phase| phase.is_open()),
            full_disks: self.shard.full_disks(),
            scrubs: self.shard.scrubs(),
        }
    }
}
