//! Producers, a reader, two groups and an administrator, all at once.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use futures_util::future::join_all;

use super::ledger::{Fact, Ledger};
use super::{KIB, Node, batch, batch_ids};
use crate::catalog::{Growth, TopicRef};

const PRODUCERS: usize = 3;
const BATCHES_EACH: usize = 22;

pub struct Workload<'a> {
    node: &'a Node,
    /// How many file operations there have been.
    operations: &'a dyn Fn() -> usize,
    ledger: RefCell<&'a mut Ledger>,
    rng: RefCell<Rng>,
    producing: Cell<usize>,
}

impl<'a> Workload<'a> {
    pub fn new(
        node: &'a Node,
        operations: &'a dyn Fn() -> usize,
        ledger: &'a mut Ledger,
        seed: u64,
    ) -> Self {
        let (ledger, rng) = (RefCell::new(ledger), RefCell::new(Rng::with_seed(seed)));
        Workload { node, operations, ledger, rng, producing: Cell::new(PRODUCERS) }
    }

    pub async fn run(&self) {
        self.note(Fact::Started { cluster_id: self.node.broker().cluster_id().into() });
        for topic in self.node.broker().catalog().topics() {
            for (partition, placement) in (0..).zip(&topic.partitions) {
                self.note(Fact::LeaderEpoch(topic.id, partition, placement.leader_epoch));
            }
        }
        self.ensure_topic("kept", 2).await;
        let producers = join_all((0..PRODUCERS).map(|_| self.produce()));
        tokio::join!(producers, self.administer(), self.read(), self.commit("a"), self.commit("b"));
    }

    fn note(&self, fact: Fact) {
        self.ledger.borrow_mut().0.push(((self.operations)(), fact));
    }

    fn random(&self, range: std::ops::Range<u64>) -> u64 {
        self.rng.borrow_mut().u64(range)
    }

    async fn pause(&self, most_ms: u64) {
        tokio::time::sleep(Duration::from_millis(self.random(0..most_ms))).await;
    }

    async fn ensure_topic(&self, name: &str, partitions: i32) {
        if self.node.broker().catalog().by_name(name).is_none() {
            self.note(Fact::Exists(self.node.create(name, partitions).await.id, partitions));
        }
    }

    async fn produce(&self) {
        let producer = self.node.broker().new_producer_id().await.unwrap();
        self.note(Fact::ProducerId(producer));
        let mut sequences = BTreeMap::new();
        for _ in 0..BATCHES_EACH {
            let catalog = self.node.broker().catalog();
            let topic = catalog
                .topics()
                .nth(self.random(0..catalog.topic_count() as u64) as usize)
                .unwrap();
            let partition = self.random(0..topic.partitions.len() as u64) as i32;
            let largest = [200, 3 * KIB, 3 * KIB, 24 * KIB][self.random(0..4) as usize];
            let (id, size) = (self.random(0..1 << 40), self.random(0..largest) as usize);
            let sequence = sequences.entry((topic.id, partition)).or_insert(0);
            let batch = batch(id, size, Some((producer, *sequence)));
            *sequence += 2;
            self.note(Fact::Sent {
                topic: topic.id,
                partition,
                producer,
                id,
                batch: batch.clone(),
            });
            // Now and then a retry overtakes the first attempt's reply.
            let attempts = (0..1 + self.random(0..5) / 4).map(|_| async {
                if let Ok(offset) =
                    self.node.append_patiently(topic, partition, batch.clone()).await
                {
                    self.note(Fact::Stored { topic: topic.id, partition, offset, id });
                }
            });
            join_all(attempts).await;
            self.pause([2, 2, 2, 150][self.random(0..4) as usize]).await;
        }
        self.producing.set(self.producing.get() - 1);
    }

    async fn administer(&self) {
        let (broker, caller) = (self.node.broker(), &self.node.caller);
        while self.producing.get() > 0 {
            self.ensure_topic("passing", 1).await;
            self.pause(150).await;
            let topic = self.node.topic("passing");
            let partitions = topic.partition_count() + 1;
            let growth = Growth { name: "passing".into(), partitions, assignments: None };
            broker.grow_topics(caller, vec![growth], false).await.remove(0).unwrap();
            self.note(Fact::Exists(topic.id, partitions));
            self.pause(150).await;
            self.note(Fact::DeletionAsked(topic.id));
            broker.delete_topics(caller, vec![TopicRef::Id(topic.id)]).await.remove(0).unwrap();
            self.note(Fact::Deleted(topic.id));
            self.pause(100).await;
        }
    }

    /// Each commit is large, so that the groups' logs need snapshots, and a read races with it.
    async fn commit(&self, group: &str) {
        let topic = self.node.topic("kept").id;
        let note = |offset| self.note(Fact::Committed { group: group.into(), topic, offset });
        let mut offset = self.node.committed(group, topic).await.unwrap_or(0);
        while self.producing.get() > 0 {
            offset += 1;
            let commit = async {
                self.node
                    .commit(group, topic, offset, self.random(0..4 * KIB) as usize)
                    .await
                    .unwrap();
                note(offset);
            };
            tokio::join!(commit, async { self.node.committed(group, topic).await.map(note) });
            self.pause(120).await;
        }
    }

    /// Reads one partition only, so that the others are written past the page cache.
    async fn read(&self) {
        let (topic, mut end) = (self.node.topic("kept"), 0);
        while self.producing.get() > 0 {
            let from = [end, self.random(0..end as u64 + 1) as i64][self.random(0..2) as usize];
            let (bytes, high_watermark) =
                self.node.read(&topic, 0, from, self.random(0..20 * KIB)).await.unwrap();
            let ids = batch_ids(&bytes);
            assert_eq!(
                ids.first().map(|&(offset, _)| offset),
                (from < high_watermark).then_some(from & !1)
            );
            for (offset, id) in ids {
                self.note(Fact::Stored { topic: topic.id, partition: 0, offset, id });
            }
            end = high_watermark;
            self.pause(8).await;
        }
    }
}
