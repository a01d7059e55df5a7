//! Makes a version of the roster durable on enough voters, without waiting for the slowest.

use std::cell::{Cell, RefCell};
use std::io;
use std::rc::Rc;
use std::sync::Arc;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::sync::{Mutex, MutexGuard};
use tokio::task::spawn_local;
use tokio::time::{Instant, timeout_at};
use uuid::Uuid;

use super::DiskError;
use crate::broker::Broker;
use crate::disk::{FileSystem, Io, is_shortage};
use crate::log::{DiskId, LogId};
use crate::placement::{Roster, RosterFile, Votes};
use crate::stats::EventKind;

/// Writes that may wait for one voter. One that hangs is not sent more.
const QUEUED_MAX: usize = 4;

/// A disk or, without one, the witness.
pub struct Elector {
    pub disk: Option<DiskId>,
    pub fs: Arc<dyn FileSystem>,
    pub file: RosterFile,
}

impl Elector {
    /// It blocks. The inner error is from a write, and the outer from a sync.
    pub fn vote(&mut self, roster: &Roster) -> io::Result<io::Result<()>> {
        let holder = self.disk.map_or(Uuid::nil(), |disk| roster.members[disk.0].id);
        self.file.write(&*self.fs, holder, roster)
    }
}

impl Votes {
    pub(super) fn add(&mut self, voter: Option<DiskId>) {
        match voter {
            Some(disk) => self.disks = self.disks.with(disk),
            None => self.witness = true,
        }
    }
}

pub(super) struct Voter {
    /// Away while it is written.
    elector: RefCell<Option<Elector>>,
    turn: Mutex<()>,
    queued: Cell<usize>,
}

impl Voter {
    pub fn new(elector: Elector) -> Rc<Voter> {
        Rc::new(Voter {
            elector: RefCell::new(Some(elector)),
            turn: Mutex::new(()),
            queued: Cell::new(0),
        })
    }

    async fn vote(self: Rc<Self>, io: Io, roster: Arc<Roster>) -> io::Result<io::Result<()>> {
        let _turn = self.turn.lock().await;
        let mut elector = self.elector.take().expect("it is this write's turn");
        let (result, elector) =
            io.on(&*elector.fs).run(move || (elector.vote(&roster), elector)).await;
        self.elector.replace(Some(elector));
        self.queued.update(|count| count - 1);
        result
    }
}

/// The sole right to change the roster.
pub(in crate::broker) struct Amending<'a> {
    broker: &'a Broker,
    tried: MutexGuard<'a, (u32, u64)>,
    /// Starts as the version that counts.
    pub roster: Roster,
}

impl Broker {
    /// Resolves to the voter, if it holds the roster.
    fn collect_vote(
        &self,
        disk: Option<DiskId>,
        voter: &Rc<Voter>,
        roster: &Arc<Roster>,
    ) -> impl Future<Output = Option<Option<DiskId>>> + use<> {
        voter.queued.update(|count| count + 1);
        let (vote, shared, roster) = (
            voter.clone().vote(self.shard.io.clone(), roster.clone()),
            self.shared.clone(),
            roster.clone(),
        );
        let health =
            disk.and_then(|disk| Some(self.shared.stores.load().get(&disk)?.health.clone()));
        async move {
            let error = match vote.await {
                Ok(Ok(())) => return Some(disk),
                Ok(Err(error)) if is_shortage(&error) => error,
                Ok(Err(error)) | Err(error) => {
                    health.inspect(|health| health.fail());
                    error
                }
            };
            let voter =
                disk.map_or("the witness".into(), |disk| format!("{:?}", roster.path(disk)));
            shared.stats[0].report(
                EventKind::DiskFailed,
                format_args!("the roster cannot be written to {voter}: {error}"),
            );
            None
        }
    }

    pub(in crate::broker) async fn amend_roster(&self) -> Amending<'_> {
        let tried = self.steward().tried.lock().await;
        Amending { broker: self, tried, roster: Roster::clone(&self.shared.roster.load()) }
    }
}

impl Amending<'_> {
    /// No version that failed to count may be lying on some voter.
    pub fn is_sure(&self) -> bool {
        *self.tried == self.broker.shared.roster.load().number
    }

    /// Takes them out of sync wherever a better copy is left. Returns whether any was.
    pub fn drop_down_disks(&mut self) -> bool {
        let (all, shared) = (self.roster.disks_that(|_| true), &self.broker.shared);
        // Where it must choose, it keeps a stalled copy before a failed one.
        self.roster.drop_disks(all - shared.disks_that(|store| !store.has_failed()))
            | self.roster.drop_disks(all - shared.disks_up())
    }

    /// Returns once the new version counts. The voters of the old one must carry it too, since a start
    /// that finds only them goes by their rules.
    pub async fn commit(&mut self) -> Result<(), DiskError> {
        self.put_to_vote(false).await
    }

    /// As [`Self::commit`], but the new voters alone decide. Only an operator's word allows that.
    pub async fn overrule(&mut self) -> Result<(), DiskError> {
        self.put_to_vote(true).await
    }

    async fn put_to_vote(&mut self, overruling: bool) -> Result<(), DiskError> {
        let (broker, before) = (self.broker, self.broker.shared.roster.load_full());
        self.tried.1 += 1;
        self.roster.number = *self.tried;
        let (roster, down) = (
            Arc::new(self.roster.clone()),
            broker.shared.disks_that(|store| store.health.is_down()),
        );
        let ask = |(&disk, voter): (&Option<DiskId>, &Rc<Voter>)| {
            let is_worth_asking =
                voter.queued.get() < QUEUED_MAX && disk.is_none_or(|disk| !down.contains(disk));
            is_worth_asking.then(|| spawn_local(broker.collect_vote(disk, voter, &roster)))
        };
        let mut pending =
            FuturesUnordered::from_iter(broker.steward().voters.borrow().iter().filter_map(ask));
        let (mut votes, deadline) =
            (Votes::default(), Instant::now() + 2 * broker.config().storage.stall_timeout);
        while !(roster.is_carried_by(votes) && (overruling || before.is_carried_by(votes))) {
            let Ok(Some(vote)) = timeout_at(deadline, pending.next()).await else {
                return Err(DiskError::NoMajority);
            };
            vote.ok().flatten().into_iter().for_each(|voter| votes.add(voter));
        }
        broker.shared.roster.store(roster);
        Ok(())
    }

    /// Has the shards follow the roster that counts, for `logs` or for all.
    pub async fn tell_shards(&self, logs: Option<Vec<LogId>>) {
        let (logs, is_sure) = (logs.map(Arc::<[LogId]>::from), self.is_sure());
        let follow = move |broker: Rc<Broker>| {
            broker.shard.follow(logs.as_deref(), is_sure);
            std::future::ready(())
        };
        self.broker.shared.ask_each_shard(follow).await;
    }
}
