//! Takes into use the configured directories that are not: a new disk, or one that has come back.

use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::spawn_local;
use tokio::time::timeout;

use super::DiskError;
use super::recover::{begin, open_witness, raise_epochs};
use super::survey::sight;
use super::voters::{Elector, Voter};
use crate::broker::boot::undecided;
use crate::broker::logs::{partition_logs, state_logs};
use crate::broker::participants::{Resumption, resumptions};
use crate::broker::{AppendError, Broker, CATALOG_SHARD, Shared};
use crate::catalog::{Catalog, Snapshot};
use crate::config::{Config, absolute};
use crate::disk::FileSystem;
use crate::log::{DiskId, DiskSet, LogId, StartError, Store};
use crate::placement::{Found, Member, Membership, Role, Roster, RosterFile};
use crate::stats::EventKind;
use crate::txn::Phase;

const LOOK_PERIOD: Duration = Duration::from_secs(2);

impl Shared {
    /// Waits until each configured directory that `earlier` lacks is in use or has been refused.
    pub async fn await_new_dirs(&self, earlier: &Config, patience: Duration) {
        let known = Vec::from_iter(earlier.storage.dirs.iter().map(|dir| absolute(dir)));
        let wait = async move |broker: Rc<Broker>| {
            broker.look_at_idle_dirs();
            let mut looking = broker.steward().looking.subscribe();
            let settled = looking.wait_for(|looking| looking.iter().all(|dir| known.contains(dir)));
            drop(timeout(patience, settled).await);
        };
        let _ = self.send(CATALOG_SHARD, wait).await.await;
    }
}

impl Broker {
    /// The configured directories that are not in use.
    pub(super) fn idle_dirs(&self) -> Vec<PathBuf> {
        let (stores, config) = (self.shared.stores.load(), self.config());
        let dirs = config.storage.dirs.iter().map(|dir| absolute(dir));
        dirs.filter(|dir| !stores.values().any(|store| store.fs.root() == dir)).collect()
    }

    pub(super) async fn await_arrivals(self: Rc<Self>) {
        loop {
            let is_all_in_use = self.look_at_idle_dirs().is_empty();
            let changed = self.steward().dirs_changed.notified();
            if is_all_in_use { changed.await } else { drop(timeout(LOOK_PERIOD, changed).await) }
        }
    }

    /// Each gets a task of its own, since it may hang. Returns them all.
    fn look_at_idle_dirs(self: &Rc<Self>) -> Vec<PathBuf> {
        let (dirs, steward) = (self.idle_dirs(), self.steward());
        steward.notes.borrow_mut().retain(|dir, _| dirs.contains(dir));
        for dir in &dirs {
            if steward.looking.send_if_modified(|looking| looking.insert(dir.clone())) {
                spawn_local(self.clone().look_at(dir.clone(), dirs.len()));
            }
        }
        dirs
    }

    /// New disks that come together all try for the next number, which only one gets each time.
    async fn look_at(self: Rc<Self>, dir: PathBuf, rivals: usize) {
        let mut outcome = self.take_in(&dir, false).await;
        for _ in 1..rivals {
            if matches!(outcome, Err(DiskError::Log(AppendError::Busy))) {
                outcome = self.take_in(&dir, false).await;
            }
        }
        if let Err(error) = outcome {
            self.note_unused(&dir, error.to_string());
        }
        self.steward().looking.send_if_modified(|looking| looking.remove(&dir));
    }

    /// Returns whether it is a voter now, or there is none.
    async fn seat_witness(&self) -> bool {
        let is_seated = || {
            self.config().storage.witness.is_none()
                || self.steward().voters.borrow().contains_key(&None)
        };
        if !is_seated() {
            let shared = self.shared.clone();
            let open = move || {
                let fs = open_witness(&*shared.mounts, &shared.config.load(), &shared.stats[0])?;
                Some(Elector { disk: None, file: RosterFile::load(&*fs).ok()?.0, fs })
            };
            if let Some(witness) = self.shard.io.run(open).await {
                self.steward().voters.borrow_mut().entry(None).or_insert(Voter::new(witness));
            }
        }
        is_seated()
    }

    pub(super) async fn await_witness(self: Rc<Self>) {
        while self.shared.roster.load().is_stored() && !self.seat_witness().await {
            tokio::time::sleep(LOOK_PERIOD).await;
        }
    }

    fn note_unused(&self, dir: &Path, why: String) {
        if self.steward().notes.borrow_mut().insert(dir.into(), why.clone()).as_ref() != Some(&why)
        {
            self.stats()
                .report(EventKind::DiskFailed, format_args!("{dir:?} is not in use: {why}"));
        }
    }

    /// With `as_new`, an operator has vouched that an empty directory is a new disk.
    pub(super) async fn take_in(
        self: &Rc<Self>,
        dir: &Path,
        as_new: bool,
    ) -> Result<(), DiskError> {
        let (mounts, path) = (self.shared.mounts.clone(), dir.to_owned());
        let sighting = self.shard.io.run(move || sight(&*mounts, &path)).await?;
        let (roster, present) = (self.shared.roster.load_full(), self.shared.disks_that(|_| true));
        let configured = Vec::from_iter(self.config().storage.dirs.iter().map(|dir| absolute(dir)));
        let role = match sighting.found {
            Found::Empty if as_new => roster.new_if_room(),
            found => roster.recognise(dir, found, present, &configured),
        };
        match (role, sighting.fs) {
            (Role::Unused(why), _) => Err(DiskError::Refused(why)),
            (Role::Member(_), _) if as_new => Err(DiskError::Refused(format!(
                "{dir:?} still holds its disk, which is taken back by itself; to give that up, empty it first"
            ))),
            (Role::Member(disk), _) if self.shard.now_ms() < self.rests_until(disk) => Ok(()),
            (Role::Member(disk), Some(fs)) => {
                self.take_back(disk, fs).await.inspect_err(|_| self.note_down(disk, true))
            }
            (_, held) => {
                drop(held);
                self.enrol(
                    dir,
                    if let Found::Disk { disk, .. } = sighting.found { Some(disk) } else { None },
                )
                .await
            }
        }
    }

    /// Recovers a disk off the shard. `roster` must have it as a member.
    async fn recover_disk(
        &self,
        fs: Arc<dyn FileSystem>,
        disk: DiskId,
        roster: Roster,
        deleted: Vec<uuid::Uuid>,
    ) -> Result<(Store, RosterFile), StartError> {
        let (shared, topics) = (self.shared.clone(), self.catalog());
        let io = self.shard.io.on(&*fs);
        io.run(move || {
            let (config, shards) = (shared.config.load(), shared.shard_count());
            let recovery = begin(
                &*shared.mounts,
                fs,
                (disk, &roster),
                &config,
                shards,
                &shared.clock,
                &shared.stats[0],
            )?;
            let store =
                recovery.finish(&deleted.into_iter().collect(), shards, roster.first_epoch)?;
            // It was the last copy of these, and may have lost batches that another copy took.
            raise_epochs(&store, &in_sync_on(disk, &roster, &topics), 0)?;
            store.measure(&config.storage)?;
            let (file, _) = RosterFile::load(&*store.fs)?;
            Ok((store, file))
        })
        .await
    }

    async fn enrol(self: &Rc<Self>, dir: &Path, id: Option<uuid::Uuid>) -> Result<(), DiskError> {
        self.seat_witness().await;
        let (mounts, path) = (self.shared.mounts.clone(), dir.to_owned());
        let fs =
            self.shard.io.run(move || mounts.open(&path, true)).await.map_err(StartError::from)?;
        let member = Member {
            id: id.unwrap_or_else(|| fs.new_id()),
            path: dir.into(),
            membership: Membership::Active,
        };
        let mut roster = Roster::clone(&self.shared.roster.load());
        let disk = DiskId(roster.members.len());
        roster.members.push(member.clone());
        let recovered = self.recover_disk(fs, disk, roster, Vec::new()).await?;
        let mut catalog = self.admin().catalog.lock().await;
        self.admit(&mut catalog, recovered, |roster| {
            let is_next = roster.members.len() == disk.0;
            roster.members.push(member);
            is_next
        })
        .await?;
        self.stats().report(EventKind::Copies, format_args!("{dir:?} is a new disk"));
        spawn_local(self.clone().await_witness());
        Ok(())
    }

    async fn take_back(
        self: &Rc<Self>,
        disk: DiskId,
        fs: Arc<dyn FileSystem>,
    ) -> Result<(), DiskError> {
        let (path, deleted) = (fs.root().to_owned(), self.admin().catalog.lock().await.deleting());
        let recovered =
            self.recover_disk(fs, disk, Roster::clone(&self.shared.roster.load()), deleted).await?;
        let (mut catalog, present) = (
            self.admin().catalog.lock().await,
            self.shared.disks_that(|store| !store.has_failed()).with(disk),
        );
        let message = format!("{path:?} is back, and its copies are catching up");
        self.admit(&mut catalog, recovered, |roster| {
            roster.returns += 1;
            roster.members[disk.0].path = path;
            // Where another copy went down with it, the two may differ.
            let shared =
                Vec::from_iter(roster.listed().filter(|(_, seats)| seats.in_sync.contains(disk)));
            for (log, seats) in shared {
                let others = (seats.in_sync & present).without(disk);
                roster.seat(
                    log,
                    crate::log::Seats {
                        in_sync: if others.is_empty() { DiskSet::of(disk) } else { others },
                        ..seats
                    },
                );
            }
            roster.disks().contains(disk)
                && !state_logs().any(|log| roster.seats(log).in_sync.contains(disk))
        })
        .await?;
        self.stats().report(EventKind::Copies, message);
        Ok(())
    }

    /// `change` makes the roster's new version, and says whether the disk still fits it.
    async fn admit(
        self: &Rc<Self>,
        catalog: &mut Catalog,
        (store, file): (Store, RosterFile),
        change: impl FnOnce(&mut Roster) -> bool,
    ) -> Result<(), DiskError> {
        let (mut amending, steward, disk) = (self.amend_roster().await, self.steward(), store.disk);
        if !change(&mut amending.roster) || self.shard.is_stopping() {
            return Err(AppendError::Busy.into());
        }
        steward.voters.borrow_mut().insert(
            Some(disk),
            Voter::new(Elector { disk: Some(disk), fs: store.fs.clone(), file }),
        );
        amending
            .commit()
            .await
            .inspect_err(|_| drop(steward.voters.borrow_mut().remove(&Some(disk))))?;
        let (store, topics) = (Arc::new(store), catalog.snapshot());
        let revived = in_sync_on(disk, &amending.roster, &topics);
        self.shared.stores.rcu(|stores| stores.update(disk, store.clone()));
        self.shared.share_out_files();
        steward.watch(self, store.clone());
        let added = store.clone();
        self.shared
            .ask_each_shard(move |broker: Rc<Broker>| {
                broker.shard.set_knobs(broker.shared.knobs());
                broker.shard.add_disk(added.clone());
                std::future::ready(())
            })
            .await;
        drop(amending);
        self.revive(catalog, &store, &revived).await;
        steward.review();
        self.admin().topics_deleted.notify_one();
        Ok(())
    }

    /// For partitions that were offline, and are now led by their copy in `store`.
    pub(super) async fn revive(&self, catalog: &mut Catalog, store: &Store, logs: &[LogId]) {
        let stored = Vec::from_iter(logs.iter().map(|&log| store.outline(log)));
        catalog.set_leader_epochs(
            stored
                .iter()
                .map(|stored| (stored.log.topic, stored.log.partition, stored.leader_epoch)),
        );
        self.shared.catalog.store(Arc::new(catalog.snapshot()));

        let list = |broker: Rc<Broker>| {
            std::future::ready(broker.transactions_here(|_, phase| phase != Phase::Empty))
        };
        let known =
            Vec::from_iter(self.shared.ask_each_shard(list).await.into_iter().flatten().flatten());
        for (shard, work) in resumptions(
            &known,
            undecided(&stored, &[]),
            &catalog.snapshot(),
            self.shared.shard_count(),
        ) {
            // Its producer is refused and aborts. Letting it in from here could come after the marker.
            if !matches!(work, Resumption::Enlist(..)) {
                self.shared
                    .send(shard, |broker: Rc<Broker>| {
                        broker.resume_transactions(vec![work]);
                        std::future::ready(())
                    })
                    .await;
            }
        }
    }
}

fn in_sync_on(disk: DiskId, roster: &Roster, topics: &Snapshot) -> Vec<LogId> {
    partition_logs(topics).filter(|&log| roster.seats(log).in_sync.contains(disk)).collect()
}
