//! Which topics exist, which deletions are unfinished and which producer ids are taken.
//!
//! A request is first *planned*, which changes nothing and yields [`Change`] records. The caller
//! makes them durable and then applies them, exactly as it does when it replays them at start-up.
//! Plan the next request only once the last plan is applied or given up.

mod error;
mod internal;
mod name;
mod plan;
mod snapshot;
#[cfg(test)]
mod tests;
mod uplinks;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::config::given::{Owner, Values};
pub use crate::config::topic::{NAME_LEN_MAX, NameError, check_name};
use crate::config::{Config, TopicDefaults, topic};
pub use error::{CatalogError, unknown_pin};
pub use internal::{OFFSETS_PARTITIONS, OFFSETS_TOPIC};
pub use plan::{Assignment, Growth, NewTopic, Plan, Reconfiguration, TopicRef, check_nodes};
pub use snapshot::{Placement, Snapshot, Topic};
pub use uplinks::{Mark, Notes, UplinkChange, Uplinks};

/// The only node, and so the only one that a manual assignment may name.
pub const NODE_ID: i32 = 1;

/// The replication factor of a topic that named none.
pub const UNNAMED_FACTOR: i16 = -1;
/// What such a topic gets, where there are enough disks.
const DEFAULT_COPIES: usize = 2;

/// Producer ids that one durable record reserves.
const PRODUCER_ID_BLOCK: i64 = 1000;

/// A record of the catalog's state log. Each states a result and not a step, so applying one
/// again changes nothing.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "change", rename_all = "snake_case")]
pub enum Change {
    Created {
        id: Uuid,
        name: Arc<str>,
        partitions: i32,
        replication_factor: i16,
        overrides: topic::Overrides,
    },
    /// The topic has at least this many partitions.
    Grown { id: Uuid, partitions: i32 },
    /// These are now all the settings that the topic was given.
    Configured { id: Uuid, overrides: topic::Overrides },
    /// The topic is gone for clients. Its files may remain until `Purged`.
    Deleted { id: Uuid },
    /// No file of the deleted topic remains.
    Purged { id: Uuid },
    /// Every producer id below `end` may have been given out.
    ProducerIdsReserved { end: i64 },
    /// To users, ACLs or quotas.
    Access { to: crate::auth::Change },
    /// To an uplink's positions or notes.
    Uplink { to: UplinkChange },
    /// These are now all the settings that a group or the broker was given.
    Given { owner: Owner, values: Values },
}

/// All collections are persistent, so a clone costs nothing and a change a logarithm.
#[derive(Clone)]
pub struct Catalog {
    topics: Snapshot,
    /// Names that contain '.' or '_', by their [`name::collision_key`].
    lookalikes: imbl::HashMap<String, Arc<str>>,
    deleting: imbl::OrdSet<Uuid>,
    producer_ids_end: i64,
    defaults: TopicDefaults,
    partitions_max: usize,
    topics_max: usize,
    shards: u16,
    next_shard: u16,
    first_epoch: i32,
}

impl Catalog {
    /// An empty catalog whose new partitions start at leader epoch `first_epoch`.
    pub fn new(config: &Config, shards: usize, first_epoch: i32) -> Catalog {
        Catalog {
            topics: Snapshot::default(),
            lookalikes: imbl::HashMap::new(),
            deleting: imbl::OrdSet::new(),
            producer_ids_end: 0,
            defaults: config.topic_defaults.clone(),
            partitions_max: config.limits.partitions,
            topics_max: config.limits.topics,
            shards: u16::try_from(shards).unwrap_or(u16::MAX).max(1),
            next_shard: 0,
            first_epoch,
        }
    }

    /// Limits are not checked here: what was once accepted must load under any configuration.
    pub fn apply(&mut self, change: &Change) {
        match change {
            Change::Created { id, name, partitions, replication_factor, overrides } => {
                if self.topics.by_id(*id).is_none() && !self.deleting.contains(id) {
                    self.add(Topic {
                        id: *id,
                        name: name.clone(),
                        partitions: Vec::new(),
                        replication_factor: *replication_factor,
                        overrides: overrides.clone(),
                        settings: topic::Settings::resolve(&self.defaults, overrides),
                    });
                }
                self.grow(*id, *partitions);
            }
            Change::Grown { id, partitions } => self.grow(*id, *partitions),
            Change::Configured { id, overrides } => {
                if let Some(topic) = self.topics.by_id(*id) {
                    self.topics.insert(Topic {
                        overrides: overrides.clone(),
                        settings: topic::Settings::resolve(&self.defaults, overrides),
                        ..Topic::clone(topic)
                    });
                }
            }
            Change::Deleted { id } => {
                let removed = self.topics.remove(*id);
                if let Some(key) = removed.and_then(|topic| name::collision_key(&topic.name)) {
                    self.lookalikes.remove(&key);
                }
                self.deleting.insert(*id);
            }
            Change::Access { to } => self.topics.change_access(to),
            Change::Uplink { to } => self.topics.change_uplinks(to),
            Change::Given { owner, values } => self.topics.give(owner, values.clone()),
            Change::Purged { id } => {
                self.deleting.remove(id);
            }
            Change::ProducerIdsReserved { end } => {
                self.producer_ids_end = self.producer_ids_end.max(*end);
            }
        }
    }

    /// Topics follow the new defaults wherever they have no setting of their own.
    pub fn reconfigure(&mut self, config: &Config) {
        (self.partitions_max, self.topics_max) = (config.limits.partitions, config.limits.topics);
        if std::mem::replace(&mut self.defaults, config.topic_defaults.clone()) == self.defaults {
            return;
        }
        for topic in self.snapshot().topics() {
            let settings = topic::Settings::resolve(&self.defaults, &topic.overrides);
            self.topics.insert(Topic { settings, ..Topic::clone(topic) });
        }
    }

    fn add(&mut self, topic: Topic) {
        if let Some(key) = name::collision_key(&topic.name) {
            self.lookalikes.insert(key, topic.name.clone());
        }
        self.topics.insert(topic);
    }

    fn grow(&mut self, id: Uuid, partitions: i32) {
        let Some(topic) = self.topics.by_id(id).filter(|t| t.partition_count() < partitions) else {
            return;
        };
        let mut topic = Topic::clone(topic);
        topic.partitions.resize_with(partitions as usize, || {
            let shard = self.next_shard;
            self.next_shard = (shard + 1) % self.shards;
            Placement { shard, leader_epoch: self.first_epoch }
        });
        self.topics.insert(topic);
    }

    /// Records the epochs that recovery found, each as (topic, partition, epoch). Those of
    /// partitions that do not exist are ignored.
    pub fn set_leader_epochs(&mut self, epochs: impl Iterator<Item = (Uuid, i32, i32)>) {
        self.place(epochs, |placement, epoch| placement.leader_epoch = epoch);
    }

    pub fn set_shards(&mut self, shards: impl Iterator<Item = (Uuid, i32, u16)>) {
        self.place(shards, |placement, shard| placement.shard = shard);
    }

    fn place<T>(
        &mut self,
        values: impl Iterator<Item = (Uuid, i32, T)>,
        set: impl Fn(&mut Placement, T),
    ) {
        // Each topic is copied once, however many of its partitions are named.
        let mut edited: HashMap<Uuid, Topic> = HashMap::new();
        for (id, partition, value) in values {
            if let Some(topic) = self.topics.by_id(id).filter(|t| t.partition(partition).is_some())
            {
                let topic = edited.entry(id).or_insert_with(|| Topic::clone(topic));
                set(&mut topic.partitions[partition as usize], value);
            }
        }
        for topic in edited.into_values() {
            self.topics.insert(topic);
        }
    }

    pub fn snapshot(&self) -> Snapshot {
        self.topics.clone()
    }

    /// The records that build the present state from nothing.
    pub fn as_changes(&self) -> Vec<Change> {
        let reserved = Change::ProducerIdsReserved { end: self.producer_ids_end };
        let deleted = self.deleting.iter().map(|&id| Change::Deleted { id });
        let created = self.topics.topics().map(|topic| Change::Created {
            id: topic.id,
            name: topic.name.clone(),
            partitions: topic.partition_count(),
            replication_factor: topic.replication_factor,
            overrides: topic.overrides.clone(),
        });
        let access = self.topics.access().as_changes().map(|to| Change::Access { to });
        let uplinks = self.topics.uplinks().as_changes().map(|to| Change::Uplink { to });
        let given = self.topics.given();
        let given = given.owners().map(|owner| Change::Given { values: given.of(&owner), owner });
        let topics = [reserved].into_iter().chain(deleted).chain(created);
        topics.chain(access).chain(uplinks).chain(given).collect()
    }

    /// Deleted topics whose files may still exist.
    pub fn deleting(&self) -> Vec<Uuid> {
        self.deleting.iter().copied().collect()
    }

    /// The next block of producer ids, which may be given out once the change is durable.
    pub fn plan_producer_ids(&self) -> (Range<i64>, Change) {
        let end = self.producer_ids_end + PRODUCER_ID_BLOCK;
        (self.producer_ids_end..end, Change::ProducerIdsReserved { end })
    }
}
