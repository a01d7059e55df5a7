//! What an operator orders done to disks and to the copies on them.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::wish;
use crate::broker::logs::{all_logs, logs_of};
use crate::broker::{AppendError, Broker, CATALOG_SHARD, Shared};
use crate::catalog::Topic;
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

impl Move {
    /// Makes `roster` want the copy at `to` instead.
    pub(super) fn of_copy(
        roster: &mut Roster,
        topic: &Topic,
        log: LogId,
        from: DiskId,
        to: DiskId,
    ) -> Move {
        let seats = roster.seats(log);
        roster.seat(log, Seats { wanted: seats.wanted.without(from).with(to), ..seats });
        let [from, to] =
            [from, to].map(|disk| Place::Disk(roster.path(disk).display().to_string()));
        Move { topic: topic.name.clone(), partition: log.partition, from, to }
    }

    pub(super) fn between_shards(topic: &Topic, log: LogId, to: u16) -> Move {
        let from = Place::Shard(topic.partitions[log.partition as usize].shard);
        Move { topic: topic.name.clone(), partition: log.partition, from, to: Place::Shard(to) }
    }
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

impl Shared {
    /// Returns the moves that it has made or begun.
    pub async fn order(&self, order: Order) -> Result<Vec<Move>, DiskError> {
        self.ask(CATALOG_SHARD, async |broker: Rc<Broker>| broker.carry_out(order).await).await?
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
                let shard_move = |&log: &LogId| Move::between_shards(&topic, log, to);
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
                moves.push(Move::of_copy(roster, topic, log, from, to));
            }
        }
        if !moves.is_empty() {
            amending.commit().await?;
            amending.tell_shards(None).await;
        }
        Ok(moves)
    }

    async fn drain(&self, name: &str, undo: bool) -> Result<(), DiskError> {
        let mut amending = self.amend_roster().await;
        let (roster, topics) = (&mut amending.roster, self.catalog());
        let disk = find_disk(roster, name)?;
        let others = roster.active().without(disk);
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
        if roster.is_stored() { amending.commit().await } else { Ok(()) }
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
        amending.overrule().await?;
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
        amending.overrule().await?;
        self.admin().topics_deleted.notify_one();
        Ok(())
    }
}
