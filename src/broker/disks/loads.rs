//! What partitions weigh, and by that where new ones go.

use std::rc::Rc;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::{DiskError, wish};
use crate::broker::Broker;
use crate::broker::logs::{all_logs, logs_of};
use crate::catalog::Topic;
use crate::log::{DiskId, LogId, Seats};
use crate::placement::{Load, Scale, Seating, Wish};

/// Asking the shards takes as long as they have partitions, and topics can be made much faster.
const LOADS_KEPT_MS: i64 = 2000;

/// What partitions weigh, and what that makes of the disks and the shards.
pub(super) struct Loads {
    taken_ms: i64,
    each: FxHashMap<LogId, Load>,
    pub seating: Seating,
    pub shards: Scale,
}

impl Loads {
    pub fn of(&self, log: LogId) -> Load {
        self.each.get(&log).copied().unwrap_or_default()
    }

    /// As [`Seating::reseat`].
    pub fn reseat(&mut self, log: LogId, seats: Seats, wish: Wish) -> Seats {
        self.seating.reseat(seats, wish, || self.each.get(&log).copied().unwrap_or_default())
    }
}

impl Broker {
    /// Unless `fresh`, it may be what was last handed back to [`super::Steward::loads`].
    pub(super) async fn loads(&self, fresh: bool) -> Loads {
        let now_ms = self.shard.now_ms();
        let kept = self
            .steward()
            .loads
            .take()
            .filter(|kept| !fresh && now_ms - kept.taken_ms < LOADS_KEPT_MS);
        let each = match kept {
            Some(kept) if kept.seating.active == self.seating(Scale::default()).active => {
                return Loads { seating: self.seating(kept.seating.scale), ..kept };
            }
            _ => {
                self.shared
                    .ask_each_shard(async |broker: Rc<Broker>| broker.shard.loads().await)
                    .await
            }
        };
        let each: FxHashMap<_, _> = each
            .into_iter()
            .flatten()
            .flatten()
            .map(|(log, bytes, rate)| (log, Load { bytes: bytes as f64, rate }))
            .collect();
        let (roster, stores) = (self.shared.roster.load(), self.shared.stores.load());
        let capacities = (0..roster.members.len())
            .map(|disk| stores.get(&DiskId(disk)).map_or(0, |store| store.budget.capacity()));
        let (mut disks, mut shards) = (
            Scale::new(&Vec::from_iter(capacities)),
            Scale::new(&vec![0; self.shared.shard_count()]),
        );
        for (log, _, shard) in all_logs(&self.catalog(), 1).filter(|(_, topic, _)| topic.is_some())
        {
            let load = each.get(&log).copied().unwrap_or_default();
            roster.seats(log).wanted.iter().for_each(|disk| disks.add(disk.0, load));
            shards.add(shard.into(), load);
        }
        Loads { taken_ms: now_ms, each, seating: self.seating(disks), shards }
    }

    fn seating(&self, scale: Scale) -> Seating {
        Seating {
            active: self.shared.roster.load().active(),
            up: self.shared.disks_up(),
            short_of_room: self.shared.disks_that(|store| store.budget.is_short()),
            scale,
        }
    }

    /// Gives the partitions that `topics` have and the catalog lacks their disks, durably, and returns
    /// their shards. The caller holds the catalog's lock.
    pub(in crate::broker) async fn place_new(
        &self,
        topics: &[Arc<Topic>],
    ) -> Result<Vec<(LogId, u16)>, DiskError> {
        let known = self.catalog();
        let first_new =
            |topic: &Topic| known.by_id(topic.id).map_or(0, |known| known.partitions.len());
        let has_choice = self.shared.shard_count() > 1 || self.shared.roster.load().is_stored();
        if !has_choice || topics.iter().all(|topic| first_new(topic) >= topic.partitions.len()) {
            return Ok(Vec::new());
        }
        let mut amending = self.amend_roster().await;
        let (mut loads, mut shards, mut changed) = (self.loads(false).await, Vec::new(), false);
        for topic in topics {
            let wish = wish(&amending.roster, Some(topic));
            for log in logs_of(topic).skip(first_new(topic)) {
                changed |= amending.roster.seat(log, loads.seating.seat_new(wish));
                let shard =
                    loads.shards.lightest(0..self.shared.shard_count()).expect("there is a shard");
                loads.shards.add(shard, loads.shards.mean());
                shards.push((log, shard as u16));
            }
        }
        self.steward().loads.set(Some(loads));
        if changed {
            amending.commit().await?;
        }
        Ok(shards)
    }
}
