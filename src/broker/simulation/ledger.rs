//! What clients were told and when, and whether a node still honours it.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use uuid::Uuid;

use super::Node;
use crate::catalog::Topic;
use crate::stats::EventKind;

#[derive(Clone)]
pub enum Fact {
    Started {
        cluster_id: String,
    },
    ProducerId(i64),
    /// The topic has at least this many partitions.
    Exists(Uuid, i32),
    DeletionAsked(Uuid),
    Deleted(Uuid),
    LeaderEpoch(Uuid, i32, i32),
    /// The latest batch that a producer has sent to a partition.
    Sent {
        topic: Uuid,
        partition: i32,
        producer: i64,
        id: u64,
        batch: Bytes,
    },
    /// A group's offset for partition 0 of a topic was acknowledged, or read.
    Committed {
        group: String,
        topic: Uuid,
        offset: i64,
    },
    /// Acknowledged, or read.
    Stored {
        topic: Uuid,
        partition: i32,
        offset: i64,
        id: u64,
    },
}

/// Each fact with the number of file operations that came before it.
#[derive(Clone, Default)]
pub struct Ledger(pub Vec<(usize, Fact)>);

impl Ledger {
    /// What was known when `operations` had been done, as the start of a new run.
    pub fn until(&self, operations: usize) -> Ledger {
        let known = self.0.iter().filter(|(at, _)| *at <= operations);
        Ledger(known.map(|(_, fact)| (0, fact.clone())).collect())
    }

    fn facts(&self) -> impl Iterator<Item = &Fact> {
        self.0.iter().map(|(_, fact)| fact)
    }

    pub async fn check(&self, node: &Node) -> Result<(), String> {
        let catalog = node.broker().catalog();
        let asked = |fact: &Fact| if let Fact::DeletionAsked(id) = fact { Some(*id) } else { None };
        let doomed: BTreeSet<_> = self.facts().filter_map(asked).collect();
        let next_producer = node.broker().new_producer_id().await.unwrap();
        for fact in self.facts() {
            match *fact {
                Fact::Started { ref cluster_id } => {
                    ensure!(cluster_id == node.broker().cluster_id(), "the cluster id changed");
                }
                Fact::ProducerId(id) => ensure!(id < next_producer, "producer id {id} is reused"),
                Fact::Exists(id, partitions) if !doomed.contains(&id) => {
                    let count = catalog.by_id(id).map(|topic| topic.partition_count());
                    ensure!(count >= Some(partitions), "topic {id} has {count:?} partitions");
                }
                Fact::Deleted(id) => ensure!(catalog.by_id(id).is_none(), "topic {id} is back"),
                Fact::LeaderEpoch(id, partition, epoch) => {
                    let online =
                        catalog.by_id(id).filter(|topic| !node.is_offline(topic, partition));
                    let now = online.and_then(|topic| topic.partition(partition));
                    ensure!(now.is_none_or(|now| now.leader_epoch >= epoch), "an epoch went back");
                }
                _ => {}
            }
        }
        self.check_groups(node).await?;
        for topic in catalog.topics() {
            for partition in
                (0..topic.partition_count()).filter(|&index| !node.is_offline(topic, index))
            {
                self.check_partition(node, topic, partition).await?;
            }
        }
        let alarms = [EventKind::Damage, EventKind::IndexRebuilt, EventKind::DiskFailed];
        let is_expected = |kind: &EventKind| *kind == EventKind::DiskFailed && node.lacks_a_disk();
        let alarm = alarms
            .into_iter()
            .filter(|kind| !is_expected(kind))
            .flat_map(|kind| node.events(kind))
            .next();
        alarm.map_or(Ok(()), |event| Err(event.message))
    }

    async fn check_groups(&self, node: &Node) -> Result<(), String> {
        let mut latest = BTreeMap::new();
        for fact in self.facts() {
            if let Fact::Committed { group, topic, offset } = fact {
                latest.insert((group, *topic), *offset);
            }
        }
        for ((group, topic), offset) in latest {
            let found = node.committed(group, topic).await;
            ensure!(found >= Some(offset), "group {group} is back from {offset} to {found:?}");
        }
        Ok(())
    }

    async fn check_partition(&self, node: &Node, topic: &Topic, index: i32) -> Result<(), String> {
        let place = format!("{}-{index}", topic.name);
        let ids = node.read_all(topic, index).await.map_err(|error| format!("{place}: {error}"))?;
        ensure!(ids.iter().all(Option::is_some), "{place} is damaged");
        ensure!(BTreeSet::from_iter(&ids).len() == ids.len(), "{place} holds a duplicate");
        let mut latest = BTreeMap::new();
        for fact in self.facts() {
            match *fact {
                Fact::Stored { topic: of, partition, offset, id }
                    if (of, partition) == (topic.id, index) =>
                {
                    let found = ids.get(offset as usize / 2);
                    ensure!(
                        found == Some(&Some(id)),
                        "{place} has {found:?} at {offset}, not {id}"
                    );
                }
                Fact::Sent { topic: of, partition, producer, id, ref batch }
                    if (of, partition) == (topic.id, index) =>
                {
                    latest.insert(producer, (id, batch));
                }
                _ => {}
            }
        }
        // A retry finds its original, or else is stored now.
        let mut end = ids.len();
        for (id, batch) in latest.into_values() {
            let expected = ids.iter().position(|&found| found == Some(id)).unwrap_or_else(|| {
                end += 1;
                end - 1
            });
            let offset = node.append(topic, index, batch.clone()).await;
            ensure!(offset == Ok(2 * expected as i64), "{place}: the retry of {id} got {offset:?}");
        }
        Ok(())
    }
}
