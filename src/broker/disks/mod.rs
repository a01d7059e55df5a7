//! The steward of a node's disks. It runs on the catalog's shard, and alone changes the roster.
//!
//! Whoever needs both locks takes the catalog's first. Nothing waits for a commit while it holds the
//! roster's, since that commit may be waiting for a disk to be dropped.

mod arrivals;
mod balance;
mod converge;
mod cores;
mod election;
mod health;
mod loads;
mod operate;
mod recover;
mod report;
mod survey;
mod voters;

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use tokio::sync::{Mutex, Notify, watch};
use tokio::task::{AbortHandle, spawn_local};

use super::{Broker, Shared};
use crate::catalog::Topic;
use crate::config::Config;
use crate::disk::FileSystem;
use crate::log::{DiskId, DiskSet, LogId, Store, Tuning};
use crate::placement::{Roster, Wish};
pub use operate::{DiskError, Move, Order, Place};
pub(super) use recover::{Recovered, recover};
pub use report::{DiskReport, DiskState};
pub use survey::{Absence, BootError, Survey, survey};
pub(super) use voters::Elector;
use voters::Voter;

/// Of each state log. With up to five disks, whatever majority can start has one.
const STATE_COPIES: usize = 3;

/// Why each of some directories is not in use.
pub(super) type Notes = Vec<(PathBuf, String)>;
type Opened = (DiskId, Arc<dyn FileSystem>);

/// The machine's directories. Its methods block.
pub trait Mounts: Send + Sync {
    /// Locks the directory, and with `create` makes it if need be.
    fn open(&self, path: &Path, create: bool) -> io::Result<Arc<dyn FileSystem>>;
    fn tuning(&self, fs: &dyn FileSystem, config: &Config, shards: usize) -> io::Result<Tuning>;
}

pub(super) struct Steward {
    /// The number of the last version that was tried, whether or not it counted.
    tried: Mutex<(u32, u64)>,
    voters: RefCell<BTreeMap<Option<DiskId>, Rc<Voter>>>,
    /// What runs for each disk that is in use.
    tasks: RefCell<BTreeMap<DiskId, [AbortHandle; 3]>>,
    work: Notify,
    dirs_changed: Notify,
    /// The directories that are being taken into use.
    looking: watch::Sender<BTreeSet<PathBuf>>,
    /// Copying onto a disk, or removing from it, by each shard.
    jobs: RefCell<BTreeMap<(u16, DiskId), converge::Job>>,
    /// Why a configured directory is not in use.
    notes: RefCell<BTreeMap<PathBuf, String>>,
    /// How often each disk has lately been down, and when it last was.
    downs: RefCell<BTreeMap<DiskId, (u32, i64)>>,
    loads: Cell<Option<loads::Loads>>,
}

/// `None` stands for a state log.
fn wish(roster: &Roster, topic: Option<&Topic>) -> Wish {
    let Some(topic) = topic else {
        return Wish { copies: STATE_COPIES, disks: DiskSet::default() };
    };
    Wish { copies: topic.copies(), disks: roster.all_named(topic.pins()) }
}

impl Shared {
    /// The disks that are in use, in the order of their numbers.
    pub fn stores(&self) -> Vec<Arc<Store>> {
        self.stores.load().values().cloned().collect()
    }

    fn disks_that(&self, holds: impl Fn(&Store) -> bool) -> DiskSet {
        self.stores.load().values().filter(|store| holds(store)).map(|store| store.disk).collect()
    }

    /// The partitions of which no copy that is in sync is on a disk that is up.
    pub fn offline(&self) -> impl Fn(&Topic, i32) -> bool + use<> {
        let (roster, up) = (self.roster.load_full(), self.disks_up());
        move |topic, partition| {
            (roster.seats(LogId { topic: topic.id, partition }).in_sync & up).is_empty()
        }
    }

    pub fn disks_up(&self) -> DiskSet {
        self.disks_that(|store| !store.health.is_down())
    }
}

impl Steward {
    pub fn start(broker: &Rc<Broker>, electors: Vec<Elector>, notes: Notes) {
        let steward = broker.steward.get_or_init(|| Steward {
            tried: Mutex::new(broker.shared.roster.load().number),
            voters: RefCell::new(
                electors.into_iter().map(|elector| (elector.disk, Voter::new(elector))).collect(),
            ),
            tasks: RefCell::default(),
            work: Notify::new(),
            dirs_changed: Notify::new(),
            looking: watch::Sender::default(),
            jobs: RefCell::default(),
            notes: RefCell::new(notes.into_iter().collect()),
            downs: RefCell::default(),
            loads: Cell::new(None),
        });
        broker.shared.stores().into_iter().for_each(|store| steward.watch(broker, store));
        spawn_local(broker.clone().converge());
        spawn_local(broker.clone().await_arrivals());
        spawn_local(broker.clone().await_witness());
    }

    fn watch(&self, broker: &Rc<Broker>, store: Arc<Store>) {
        let disk = store.disk;
        let (left, steward) = (store.clone(), broker.clone());
        let clear_up = async move {
            loop {
                left.copy_left.notified().await;
                steward.steward().work.notify_one();
            }
        };
        let tasks = [
            spawn_local(clear_up),
            spawn_local(broker.clone().watch_space(store.clone())),
            spawn_local(broker.clone().watch_health(store)),
        ];
        self.tasks.borrow_mut().insert(disk, tasks.map(|task| task.abort_handle()));
    }

    /// Settings have changed.
    pub fn review(&self) {
        self.work.notify_one();
        self.dirs_changed.notify_one();
    }
}

impl Broker {
    pub(super) fn steward(&self) -> &Steward {
        self.steward.get().expect("this is the catalog's shard")
    }
}
