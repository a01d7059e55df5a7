//! What an operator asks about disks, and orders done to them.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::converge::all_logs;
use super::{logs_of, wish};
use crate::broker::{AppendError, Broker, CATALOG_SHARD, Shared};
use crate::catalog::{Snapshot, Topic};
use crate::config::absolute;
use crate::log::{DiskId, DiskSet, LogId, Seats, StartError};
use crate::placement::{Membership, Roster};
use crate::stats::EventKind;

#[derive(Debug, thiserror::Error)]
pub enum DiskError {
    #[error("{0}")]
    Refused(String),
    #[error("too few of the disks and the witness took the change")]
    NoMajority,
    #[error(transparent)]
    Log(#[from] AppendError),
    #[error(transparent)]
    Start(#[from] StartError),
}

/// A disk is named by its directory, or the last part of that.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Order {
    /// Of these partitions, or with none of all. Without `from`, one that has no copy there moves
    /// a copy that is not in sync, or else its first.
    Move {
        topic: String,
        partitions: Vec<i32>,
        from: Option<String>,
        to: Place,
    },
    /// With `undo`, it is given copies again.
    Drain {
        disk: String,
        undo: bool,
    },
    Balance {
        dry_run: bool,
    },
    /// Gives up a disk that is missing, or is drained.
    Forget {
        disk: String,
    },
    /// Takes an empty directory for a new disk, and forgets the one that was there.
    Replace {
        dir: PathBuf,
    },
    Scrub,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Place {
    Disk(String),
    Shard(u16),
}

/// One between shards is over when it is returned. One between disks has begun, and outlasts a restart.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Move {
    pub topic: Arc<str>,
    pub partition: i32,
    pub from: Place,
    pub to: Place,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DiskState {
    #[default]
    Online,
    Draining,
    Stalled,
    /// It takes no writes, and is still read.
    Failed,
    Missing,
    /// A configured directory that holds none of the node's disks.
    Unused,
}

impl DiskState {
    pub fn is_up(self) -> bool {
        matches!(self, DiskState::Online | DiskState::Draining)
    }

    /// Whether the node has its files open, and so has figures of it.
    pub fn is_open(self) -> bool {
        !matches!(self, DiskState::Missing | DiskState::Unused)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DiskReport {
    /// Its [`DiskId`], unless it is unused.
    pub number: Option<usize>,
    pub path: PathBuf,
    pub state: DiskState,
    /// Why it is not in use, or why copying onto it fails.
    pub trouble: Option<String>,
    /// Of partitions and state logs alike.
    pub copies_in_sync: usize,
    /// Wanted here, and not in sync.
    pub copies_arriving: usize,
    /// Still here, and no longer wanted.
    pub copies_leaving: usize,
    /// The partitions of which it has the only copy in sync.
    pub sole_copies: usize,
}

fn refused(why: String) -> DiskError {
    DiskError::Refused(why)
}

fn find_disk(roster: &Roster, name: &str) -> Result<DiskId, DiskError> {
    match roster.named(name).iter().collect::<Vec<_>>()[..] {
        [disk] => Ok(disk),
        [] => {
            let known = Vec::from_iter(
                roster.disks().iter().map(|disk| format!("{:?}", roster.path(disk))),
            );
            Err(refused(format!("there is no disk {name:?}; the disks are {}", known.join(", "))))
        }
        _ => Err(refused(format!("several disks are called {name:?}; give the whole path"))),
    }
}

fn disk_move(roster: &Roster, topic: &Topic, log: LogId, from: DiskId, to: DiskId) -> Move {
    let place = |disk| Place::Disk(roster.path(disk).display().to_string());
    Move { topic: topic.name.clone(), partition: log.partition, from: place(from), to: place(to) }
}

impl Shared {
    /// Returns the moves that it has made or begun.
    pub async fn order(&self, order: Order) -> Result<Vec<Move>, DiskError> {
        let reply = self
            .send(CATALOG_SHARD, async |broker: Rc<Broker>| broker.carry_out(order).await)
            .await;
        reply.await.unwrap_or(Err(AppendError::Stopping.into()))
    }

    /// Every disk that is not forgotten, and every configured directory that holds none. It touches no disk.
    pub async fn report_disks(&self) -> Vec<DiskReport> {
        self.send(CATALOG_SHARD, |broker: Rc<Broker>| std::future::ready(broker.report_disks()))
            .await
            .await
            .unwrap_or_default()
    }

    pub fn disk_state(&self, disk: DiskId) -> DiskState {
        let is_draining = self.roster.load().members[disk.0].membership == Membership::Draining;
        match self.stores.load().get(&disk).map(|store| &store.health) {
            None => DiskState::Missing,
            Some(health) if health.has_failed() => DiskState::Failed,
            Some(health) if health.is_stalled() => DiskState::Stalled,
            Some(_) if is_draining => DiskState::Draining,
            Some(_) => DiskState::Online,
        }
    }

    /// The first of a topic's pins that names no disk.
    pub fn unknown_pin<'a>(&self, topic: &'a Topic) -> Option<&'a str> {
        topic.pins().find(|name| self.roster.load().named(name).is_empty())
    }
}

impl Broker {
    async fn carry_out(self: &Rc<Self>, order: Order) -> Result<Vec<Move>, DiskError> {
        let changes_disks =
            matches!(order, Order::Drain { .. } | Order::Forget { .. } | Order::Replace { .. });
        let done = match order {
            Order::Move { topic, partitions, from, to } => {
                self.move_topic(&topic, partitions.into_iter().collect(), from, to).await
            }
            Order::Balance { dry_run } => self.balance(dry_run).await,
            Order::Drain { disk, undo } => self.drain(&disk, undo).await.map(|()| Vec::new()),
            Order::Forget { disk } => self.forget(&disk).await.map(|()| Vec::new()),
            Order::Replace { dir } => self.replace(&absolute(&dir)).await.map(|()| Vec::new()),
            Order::Scrub => {
                self.shared
                    .ask_each_shard(async |broker: Rc<Broker>| broker.shard.scrub_all().await)
                    .await;
                Ok(Vec::new())
            }
        };
        if changes_disks && done.is_ok() && self.shared.roster.load().is_stored() {
            // So that whoever follows the order finds its copying in the roster. A failure is tried again.
            let _ = self.converge_once().await;
        }
        self.steward().review();
        done
    }

    async fn move_topic(
        &self,
        name: &str,
        partitions: BTreeSet<i32>,
        from: Option<String>,
        to: Place,
    ) -> Result<Vec<Move>, DiskError> {
        let topic = self
            .catalog()
            .by_name(name)
            .cloned()
            .ok_or_else(|| refused(format!("there is no topic {name:?}")))?;
        let logs = Vec::from_iter(
            logs_of(&topic)
                .filter(|log| partitions.is_empty() || partitions.contains(&log.partition)),
        );
        if logs.len() < partitions.len() {
            return Err(refused(format!(
                "topic {name:?} has partitions 0 to {}",
                topic.partition_count() - 1
            )));
        }
        match to {
            Place::Disk(to) => self.move_copies(&topic, logs, from, &to).await,
            Place::Shard(to) if usize::from(to) >= self.shared.shard_count() => {
                Err(refused(format!("the shards are 0 to {}", self.shared.shard_count() - 1)))
            }
            Place::Shard(to) => {
                let shard_move = |log: &LogId| {
                    let from = Place::Shard(topic.partitions[log.partition as usize].shard);
                    Move {
                        topic: topic.name.clone(),
                        partition: log.partition,
                        from,
                        to: Place::Shard(to),
                    }
                };
                let moves =
                    logs.iter().map(shard_move).filter(|made| made.from != made.to).collect();
                self.move_to_shards(logs.into_iter().map(|log| (log, to)).collect())
                    .await
                    .map(|()| moves)
            }
        }
    }

    async fn move_copies(
        &self,
        topic: &Topic,
        logs: Vec<LogId>,
        from: Option<String>,
        to: &str,
    ) -> Result<Vec<Move>, DiskError> {
        let mut amending = self.amend_roster().await;
        let (seating, roster) = (self.loads(false).await.seating, &mut amending.roster);
        let (to, from) =
            (find_disk(roster, to)?, from.map(|name| find_disk(roster, &name)).transpose()?);
        if !(seating.eligible(wish(roster, Some(topic))) & seating.up).contains(to) {
            return Err(refused(format!(
                "{:?} is down or draining, or is not among the topic's weirlog.disks",
                roster.path(to)
            )));
        }
        let mut moves = Vec::new();
        for log in logs {
            let seats = roster.seats(log);
            let held = (seats.wanted - seats.in_sync).iter().chain(seats.wanted.iter());
            let mut sources = held.filter(|&disk| from.is_none_or(|from| from == disk));
            if let Some(from) = sources.next().filter(|_| !seats.wanted.contains(to)) {
                roster.seat(log, Seats { wanted: seats.wanted.without(from).with(to), ..seats });
                moves.push(disk_move(roster, topic, log, from, to));
            }
        }
        if !moves.is_empty() {
            amending.commit(false).await?;
            amending.tell_shards(None).await;
        }
        Ok(moves)
    }

    async fn balance(&self, dry_run: bool) -> Result<Vec<Move>, DiskError> {
        let (mut amending, topics, shard_count) =
            (self.amend_roster().await, self.catalog(), self.shared.shard_count());
        let (mut loads, roster) = (self.loads(true).await, &mut amending.roster);
        let logs = Vec::from_iter(
            all_logs(&topics, shard_count)
                .filter_map(|(log, topic, shard)| Some((log, topic?, shard))),
        );
        let load = |log: LogId| loads.each.get(&log).copied().unwrap_or_default();
        let is_settled =
            |seats: Seats| seats.in_sync == seats.wanted && loads.seating.up.covers(seats.wanted);
        let settled = logs.iter().filter(|(log, ..)| is_settled(roster.seats(*log)));
        let copies = Vec::from_iter(settled.flat_map(|&(log, topic, _)| {
            roster.seats(log).wanted.iter().map(move |disk| (log, topic, disk))
        }));
        let (open, mut scale) =
            (loads.seating.up - loads.seating.short_of_room, loads.seating.scale.clone());
        let (mut moves, mut seen) = (Vec::new(), 0);
        let items = Vec::from_iter(copies.iter().map(|&(log, _, disk)| (disk.0, load(log))));
        let mut follow = |roster: &mut Roster, made: &[(usize, usize)]| {
            for &(item, to) in &made[std::mem::replace(&mut seen, made.len())..] {
                let (log, topic, from) = copies[item];
                let seats = roster.seats(log);
                roster.seat(
                    log,
                    Seats { wanted: seats.wanted.without(from).with(DiskId(to)), ..seats },
                );
                moves.push(disk_move(roster, topic, log, from, DiskId(to)));
            }
        };
        let made = scale.balance(&items, |item, made| {
            follow(roster, made);
            let (log, topic, _) = copies[item];
            let free = (loads.seating.eligible(wish(roster, Some(topic))) & open)
                - roster.seats(log).wanted;
            free.iter().map(|disk| disk.0).collect()
        });
        follow(roster, &made);
        let (items, between_disks) = (
            Vec::from_iter(logs.iter().map(|&(log, _, shard)| (shard.into(), load(log)))),
            !moves.is_empty(),
        );
        let between_shards = loads.shards.balance(&items, |_, _| (0..shard_count).collect());
        moves.extend(between_shards.iter().map(|&(item, to)| {
            let (log, topic, from) = logs[item];
            Move {
                topic: topic.name.clone(),
                partition: log.partition,
                from: Place::Shard(from),
                to: Place::Shard(to as u16),
            }
        }));
        if dry_run {
            return Ok(moves);
        }
        // Shards first, since a partition that is being copied stays on its shard.
        let wanted = Vec::from_iter(
            made.iter().map(|&(item, _)| (copies[item].0, roster.seats(copies[item].0).wanted)),
        );
        drop(amending);
        if !between_shards.is_empty() {
            self.move_to_shards(
                between_shards.iter().map(|&(item, to)| (logs[item].0, to as u16)).collect(),
            )
            .await?;
        }
        if between_disks {
            let mut amending = self.amend_roster().await;
            for (log, wanted) in wanted {
                let seats = amending.roster.seats(log);
                amending.roster.seat(log, Seats { wanted, ..seats });
            }
            amending.commit(false).await?;
        }
        Ok(moves)
    }

    async fn drain(&self, name: &str, undo: bool) -> Result<(), DiskError> {
        let mut amending = self.amend_roster().await;
        let (roster, topics) = (&mut amending.roster, self.catalog());
        let disk = find_disk(roster, name)?;
        let others =
            roster.disks_that(|member| member.membership == Membership::Active).without(disk);
        let is_bound = |topic: &&Arc<Topic>| {
            let pins = wish(roster, Some(topic)).disks;
            pins.contains(disk) && (pins & others).is_empty()
        };
        match topics.topics().find(is_bound) {
            _ if undo => {}
            _ if others.is_empty() => {
                return Err(refused("there is no other disk to take what it holds".into()));
            }
            Some(topic) => {
                return Err(refused(format!(
                    "topic {:?} is pinned to it; change its weirlog.disks first",
                    topic.name
                )));
            }
            None => {}
        }
        roster.members[disk.0].membership =
            if undo { Membership::Active } else { Membership::Draining };
        if roster.is_stored() { amending.commit(false).await } else { Ok(()) }
    }

    async fn forget(self: &Rc<Self>, name: &str) -> Result<(), DiskError> {
        let mut amending = self.amend_roster().await;
        let (disk, topics) = (find_disk(&amending.roster, name)?, self.catalog());
        let (roster, store) = (&mut amending.roster, self.shared.stores.load().get(&disk).cloned());
        let held = |log| roster.seats(log).in_sync.contains(disk);
        let is_needed = |(log, topic, _): (LogId, Option<&Topic>, u16)| match &store {
            Some(store) if !store.health.is_down() => {
                held(log) || roster.seats(log).wanted.contains(disk)
            }
            _ => topic.is_none() && roster.seats(log).in_sync == DiskSet::of(disk),
        };
        if all_logs(&topics, 1).any(is_needed) {
            return Err(refused(format!(
                "{:?} is in use; run `weirlog disk drain` first",
                roster.path(disk)
            )));
        }
        roster.members[disk.0].membership = Membership::Forgotten;
        roster.drop_disks(DiskSet::of(disk));
        let path = roster.path(disk).to_owned();
        // A node that has lost its majority gets one back by this.
        amending.commit(true).await?;
        amending.tell_shards(None).await;
        drop(amending);
        if let Some(store) = store {
            store.health.fail();
            self.clone().let_go_of(disk).await;
        }
        self.stats()
            .report(EventKind::Copies, format_args!("the disk of {path:?} has been forgotten"));
        self.admin().topics_deleted.notify_one();
        Ok(())
    }

    async fn replace(self: &Rc<Self>, dir: &Path) -> Result<(), DiskError> {
        if !self.idle_dirs().iter().any(|idle| idle == dir) {
            return Err(refused(format!("{dir:?} is in use, or is not in storage.dirs")));
        }
        let roster = self.shared.roster.load_full();
        let old = roster.disks() & roster.disks_that(|member| member.path == dir);
        // The old disk is given up only once the new one has proved to be empty and to work.
        self.take_in(dir, true).await?;
        let mut amending = self.amend_roster().await;
        let gone = old - self.shared.disks_that(|_| true);
        gone.iter()
            .for_each(|disk| amending.roster.members[disk.0].membership = Membership::Forgotten);
        amending.commit(true).await?;
        self.admin().topics_deleted.notify_one();
        Ok(())
    }

    fn report_disks(&self) -> Vec<DiskReport> {
        let (roster, steward) = (self.shared.roster.load(), self.steward());
        let (notes, jobs) = (steward.notes.borrow(), steward.jobs.borrow());
        let blank = |number, path: &Path, state| DiskReport {
            number,
            path: path.into(),
            state,
            trouble: notes.get(path).cloned(),
            copies_in_sync: 0,
            copies_arriving: 0,
            copies_leaving: 0,
            sole_copies: 0,
        };
        let report = |disk: DiskId| {
            let mut report = blank(Some(disk.0), roster.path(disk), self.shared.disk_state(disk));
            report.trouble = report.trouble.or(jobs
                .iter()
                .filter(|(key, _)| key.1 == disk)
                .find_map(|(_, job)| job.failure.clone()));
            self.count_copies(&mut report, disk, &roster, &self.catalog());
            report
        };
        let mut reports = Vec::from_iter(roster.disks().iter().map(report));
        let mut unused = self.idle_dirs();
        unused.retain(|dir| reports.iter().all(|report| report.path != *dir));
        reports.extend(unused.iter().map(|dir| blank(None, dir, DiskState::Unused)));
        reports
    }

    fn count_copies(
        &self,
        report: &mut DiskReport,
        disk: DiskId,
        roster: &Roster,
        topics: &Snapshot,
    ) {
        let store = self.shared.stores.load().get(&disk).cloned();
        for (log, topic, _) in all_logs(topics, 1) {
            let Seats { wanted, in_sync, .. } = roster.seats(log);
            let is_here =
                || in_sync.contains(disk) || store.as_ref().is_some_and(|store| store.holds(log));
            report.copies_in_sync += usize::from(in_sync.contains(disk));
            report.copies_arriving += usize::from((wanted - in_sync).contains(disk));
            report.copies_leaving += usize::from(!wanted.contains(disk) && is_here());
            report.sole_copies += usize::from(topic.is_some() && in_sync == DiskSet::of(disk));
        }
    }
}
