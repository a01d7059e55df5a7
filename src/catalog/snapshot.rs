//! The immutable view of all topics that requests read.

use std::ops::Bound;
use std::sync::Arc;

use uuid::Uuid;

use super::{TopicRef, UplinkChange, Uplinks};
use crate::auth::{self, Access};
use crate::config::given::{Given, Owner, Values};
use crate::config::{Uplink, topic};

#[derive(Clone, Debug)]
pub struct Topic {
    /// Never zero and never reused: a topic created again under its old name has a new id.
    pub id: Uuid,
    pub name: Arc<str>,
    pub partitions: Vec<Placement>,
    /// As asked at its creation, or [`super::UNNAMED_FACTOR`].
    pub replication_factor: i16,
    pub overrides: topic::Overrides,
    pub settings: topic::Settings,
}

/// Where a partition lives in this run of the process. It is not stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Placement {
    pub shard: u16,
    pub leader_epoch: i32,
}

impl Topic {
    pub fn partition(&self, index: i32) -> Option<Placement> {
        self.partitions.get(usize::try_from(index).ok()?).copied()
    }

    /// Of each partition, as asked, which may be more than there are disks.
    pub fn copies(&self) -> usize {
        self.settings
            .copies
            .or(self.replication_factor.try_into().ok())
            .unwrap_or(super::DEFAULT_COPIES)
    }

    /// The names of the disks that it is kept on. None stands for any.
    pub fn pins(&self) -> impl Iterator<Item = &str> {
        topic::pins(&self.overrides)
    }

    /// Another cluster has no use for this one's internal topic, and may not take it.
    pub fn goes_by(&self, uplink: &Uplink) -> bool {
        uplink.forwards(&self.name) && !self.is_internal()
    }

    pub fn partition_count(&self) -> i32 {
        // Every count comes from an `i32`.
        self.partitions.len() as i32
    }
}

/// Cheap to clone, and unaffected by later changes to the catalog.
#[derive(Clone, Default)]
pub struct Snapshot {
    by_name: imbl::OrdMap<Arc<str>, Arc<Topic>>,
    by_id: imbl::OrdMap<Uuid, Arc<Topic>>,
    partition_count: usize,
    version: u64,
    access: Access,
    uplinks: Uplinks,
    given: Given,
}

impl Snapshot {
    pub fn by_name(&self, name: &str) -> Option<&Arc<Topic>> {
        self.by_name.get(name)
    }

    pub fn by_id(&self, id: Uuid) -> Option<&Arc<Topic>> {
        self.by_id.get(&id)
    }

    pub fn named_by(&self, topic: &TopicRef) -> Option<&Arc<Topic>> {
        match topic {
            TopicRef::Name(name) => self.by_name(name),
            TopicRef::Id(id) => self.by_id(*id),
        }
    }

    /// `None` if the topic or the partition does not exist.
    pub fn placement(&self, topic: Uuid, partition: i32) -> Option<Placement> {
        self.by_id(topic)?.partition(partition)
    }

    /// In name order.
    pub fn topics(&self) -> impl Iterator<Item = &Arc<Topic>> {
        self.by_name.values()
    }

    /// In name order, from `first` or else the name after it.
    pub fn topics_from<'a>(&'a self, first: &'a str) -> impl Iterator<Item = &'a Arc<Topic>> {
        let names = (Bound::Included(first), Bound::Unbounded);
        self.by_name.range::<_, str>(names).map(|(_, topic)| topic)
    }

    pub fn topic_count(&self) -> usize {
        self.by_name.len()
    }

    /// Of all topics together.
    pub fn partition_count(&self) -> usize {
        self.partition_count
    }

    pub fn access(&self) -> &Access {
        &self.access
    }

    pub(super) fn change_access(&mut self, change: &auth::Change) {
        self.access.apply(change);
        self.version += 1;
    }

    pub fn uplinks(&self) -> &Uplinks {
        &self.uplinks
    }

    pub(super) fn change_uplinks(&mut self, change: &UplinkChange) {
        match change {
            UplinkChange::Marks { topic, .. } if self.by_id(*topic).is_none() => {}
            _ => self.uplinks.apply(change),
        }
    }

    pub fn given(&self) -> &Given {
        &self.given
    }

    pub(super) fn give(&mut self, owner: &Owner, values: Values) {
        self.given.set(owner, values);
    }

    /// Rises with every change to topics and to access.
    pub fn version(&self) -> u64 {
        self.version
    }

    /// Takes the place of any topic of that name.
    pub(super) fn insert(&mut self, topic: Topic) {
        let topic = Arc::new(topic);
        self.version += 1;
        if let Some(replaced) = self.by_name.insert(topic.name.clone(), topic.clone()) {
            self.by_id.remove(&replaced.id);
            self.partition_count -= replaced.partitions.len();
        }
        self.partition_count += topic.partitions.len();
        self.by_id.insert(topic.id, topic);
    }

    pub(super) fn remove(&mut self, id: Uuid) -> Option<Arc<Topic>> {
        let topic = self.by_id.remove(&id)?;
        self.by_name.remove(&topic.name);
        self.uplinks.forget(id);
        self.version += 1;
        self.partition_count -= topic.partitions.len();
        Some(topic)
    }
}
