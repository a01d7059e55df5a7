//! Appends, tombstones, rolls, retention, compaction, DeleteRecords and power cuts, against a plain
//! log in memory.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use fastrand::Rng;
use tokio::time::sleep;

use super::bay::Bay;
use super::operator::{Operator, cut_power, empty_disks};
use super::power_cuts::Campaign;
use super::{KIB, Node, run};
use crate::broker::{OffsetQuery, ReadError};
use crate::catalog::Topic;
use crate::disk::sim::{Image, SimulatedDisk};
use crate::record::{self, Builder, Codec, Header};
use crate::stats::EventKind;

const RETENTION_MS: i64 = 3000;
const TOMBSTONE_MS: i64 = 400;
const LAG_MS: i64 = 60;
const STEPS: usize = 70;

#[derive(Clone)]
struct Written {
    key: u16,
    value: Option<Vec<u8>>,
    /// No later than its arrival.
    sent_ms: i64,
}

/// What is known at one moment.
#[derive(Clone, Default)]
struct Model {
    /// By offset. Those from `acknowledged` on may be missing.
    log: Vec<Arc<Written>>,
    acknowledged: usize,
    /// By DeleteRecords.
    start_asked: i64,
    start_promised: i64,
    /// The last batch that was acknowledged, and its offset.
    last_batch: Option<(Bytes, i64)>,
    /// The latest that any run's clock has shown.
    latest_ms: i64,
    /// Disks come and go, so reads meet errors, and work that a client can ask for again may fail.
    troubled: bool,
}

pub struct Visible {
    pub start: i64,
    pub end: i64,
    /// Key and value, by offset.
    pub records: BTreeMap<i64, (Vec<u8>, Option<Vec<u8>>)>,
}

impl Node {
    pub async fn start_offset(&self, topic: &Arc<Topic>) -> i64 {
        let query = vec![(topic.clone(), 0, OffsetQuery::Earliest)];
        self.broker().find_offsets(&self.caller, query).await.remove(0).unwrap().unwrap().offset
    }

    /// What a consumer of partition 0 gets, while retention and compaction go on.
    pub async fn consume(&self, topic: &Arc<Topic>, max_bytes: u64) -> Result<Visible, String> {
        let (mut records, mut position) = (BTreeMap::new(), self.start_offset(topic).await);
        loop {
            let (bytes, end) = match self.read(topic, 0, position, max_bytes).await {
                Err(ReadError::OutOfRange) if self.start_offset(topic).await > position => {
                    position = self.start_offset(topic).await;
                    continue;
                }
                read => read.map_err(|error| format!("at {position}: {error}"))?,
            };
            if position == end {
                return Ok(Visible { start: self.start_offset(topic).await, end, records });
            }
            ensure!(!bytes.is_empty(), "a reader is stuck at {position}");
            for batch in record::batches(&bytes) {
                let header = Header::parse(batch).unwrap();
                assert!(record::crc_matches(batch));
                assert!((header.base_offset()..header.next_offset()).contains(&position));
                let visit = |found: record::Record| {
                    if found.offset >= position {
                        assert_eq!(found.timestamp, found.offset);
                        let key = found.key.unwrap_or_default().to_vec();
                        records.insert(found.offset, (key, found.value.map(<[u8]>::to_vec)));
                    }
                    ControlFlow::Continue(())
                };
                record::for_each_record(batch, visit).unwrap();
                position = header.next_offset();
            }
        }
    }
}

impl Model {
    /// The offset of each key's latest record below `end`.
    fn latest(&self, end: i64) -> BTreeMap<u16, i64> {
        self.log.iter().map(|written| written.key).zip(0..end).collect()
    }

    async fn check(&self, node: &Node, max_bytes: u64) -> Result<Visible, String> {
        let topic = node.broker().catalog().by_name("t").cloned().ok_or("the topic is gone")?;
        let visible = node.consume(&topic, max_bytes).await?;
        let Visible { start, end, ref records } = visible;
        let now_ms = self.latest_ms.max(node.broker().shard.now_ms());
        ensure!((self.acknowledged..=self.log.len()).contains(&(end as usize)), "it ends at {end}");
        ensure!(start >= self.start_promised, "deleted records are back, from {start}");
        for (&offset, (key, value)) in records {
            let written = &self.log[offset as usize];
            ensure!(
                (&key[..], value) == (&written.key.to_be_bytes()[..], &written.value),
                "{offset} has changed"
            );
        }
        let (latest, settings) = (self.latest(end), topic.settings);
        let mut seen = BTreeMap::new();
        for (offset, written) in (0..end).zip(&self.log) {
            let age_ms = now_ms - written.sent_ms;
            if offset < start {
                let expired = settings.retention_ms.is_some_and(|most| age_ms >= most);
                ensure!(
                    offset < self.start_asked || expired,
                    "{offset} was deleted at the age of {age_ms} ms"
                );
            } else if records.contains_key(&offset) {
                seen.insert(written.key, offset);
            } else {
                ensure!(settings.compact && age_ms >= LAG_MS, "{offset} was compacted too soon");
                if latest[&written.key] == offset {
                    ensure!(written.value.is_none(), "{offset} was the latest of its key");
                    ensure!(age_ms >= TOMBSTONE_MS, "the tombstone at {offset} went early");
                    // A consumer that takes longer than a tombstone lives may miss it, as on Kafka.
                    if let Some(&earlier) = seen.get(&written.key) {
                        let again = node.consume(&topic, 64 * KIB).await?;
                        ensure!(
                            !again.records.contains_key(&earlier),
                            "{earlier} has outlived its tombstone"
                        );
                    }
                }
            }
        }
        let alarms = [EventKind::Damage, EventKind::IndexRebuilt, EventKind::CompactionFailed];
        let alarm =
            alarms.into_iter().filter(|_| !self.troubled).flat_map(|kind| node.events(kind)).next();
        alarm.map_or(Ok(visible), |event| Err(event.message))
    }

    /// After a crash, also that a retry is known for one, and that a stop leaves no stray file.
    async fn check_recovered(&self, node: &Node, disk: &SimulatedDisk) -> Result<(), String> {
        self.check(node, 8 * KIB).await?;
        let topic = node.topic("t");
        if let Some((batch, offset)) = self.last_batch.clone() {
            let retried = node.append(&topic, 0, batch).await;
            ensure!(retried == Ok(offset), "the retry of {offset} got {retried:?}");
        }
        node.stop().await;
        let state = node.broker().shared.stores()[0]
            .log_state(crate::log::LogId { topic: topic.id, partition: 0 });
        let (image, id) = (disk.state().image.clone(), topic.id.simple().to_string());
        let is_data = |path: &str| path.contains(&id) && !path.ends_with(".idx");
        let files = image.files().filter(|(path, _)| is_data(path.to_str().unwrap()));
        let stored: usize = files.map(|(_, bytes)| bytes.len()).sum();
        ensure!(
            stored as u64 == state.size_bytes(),
            "{stored} bytes are stored for {}",
            state.size_bytes()
        );
        let budgeted = node.broker().shared.stores()[0].budget.stored_bytes();
        let store = &node.broker().shared.stores()[0];
        let all: u64 = store.logs().into_iter().map(|log| store.log_state(log).size_bytes()).sum();
        ensure!(budgeted == all, "the budget counts {budgeted} bytes for {all}");
        Ok(())
    }
}

struct Life<'a> {
    node: &'a Node,
    operations: &'a dyn Fn() -> usize,
    topic: Arc<Topic>,
    rng: Rng,
    keys: u16,
    model: Model,
    /// The model from each number of file operations on.
    known: Vec<(usize, Model)>,
}

impl Life<'_> {
    fn note(&mut self) {
        self.model.latest_ms = self.model.latest_ms.max(self.node.broker().shard.now_ms());
        self.known
            .iter_mut()
            .last()
            .into_iter()
            .for_each(|(_, last)| last.latest_ms = self.model.latest_ms);
        self.known.push(((self.operations)(), self.model.clone()));
    }

    async fn run(&mut self) -> Result<(), String> {
        let (node, mut sequence) = (self.node, 0);
        let end = self.model.check(node, 8 * KIB).await?.end as usize;
        self.model.log.truncate(end);
        self.model.acknowledged = end;
        self.model.start_asked = self.model.start_asked.min(end as i64);
        let producer = node.broker().new_producer_id().await.unwrap();
        for _ in 0..STEPS {
            self.note();
            match self.rng.usize(..30) {
                0 => self.delete_records().await,
                1 => self.compact().await?,
                2 => sleep(Duration::from_millis(self.rng.u64(..1500))).await,
                3..7 => sleep(Duration::from_millis(self.rng.u64(..120))).await,
                7..9 => drop(self.model.check(node, self.rng.u64(..6 * KIB)).await?),
                _ => sequence += self.append(producer, sequence).await,
            }
        }
        self.note();
        Ok(())
    }

    async fn append(&mut self, producer: i64, sequence: i32) -> i32 {
        let mut builder = Builder::new(Codec::ALL[self.rng.usize(..5)]);
        builder.producer(producer, 0, sequence);
        let (count, largest) = (self.rng.i32(1..12), [20, 20, 900][self.rng.usize(..3)]);
        for _ in 0..count {
            // An empty value is no tombstone.
            let size = self.rng.usize(..largest);
            let value = (self.rng.usize(..6) > 0)
                .then(|| Vec::from_iter((0..size).map(|_| self.rng.u8(..))));
            let (key, sent_ms) = (self.rng.u16(..self.keys), self.node.broker().shard.now_ms());
            builder.push(
                self.model.log.len() as i64,
                Some(&key.to_be_bytes()),
                value.as_deref(),
                &[],
            );
            self.model.log.push(Arc::new(Written { key, value, sent_ms }));
        }
        self.note();
        let (batch, offset) = (builder.finish(), self.model.acknowledged as i64);
        assert_eq!(self.node.append_patiently(&self.topic, 0, batch.clone()).await, Ok(offset));
        (self.model.acknowledged, self.model.last_batch) =
            (self.model.log.len(), Some((batch, offset)));
        count
    }

    async fn delete_records(&mut self) {
        let end = self.model.acknowledged as i64;
        let offset = [end, self.rng.i64(0..=end), self.rng.i64(0..=end / 2)][self.rng.usize(..3)];
        if self.topic.settings.delete {
            self.model.start_asked = self.model.start_asked.max(offset);
            self.note();
        }
        let asked = vec![(self.topic.clone(), 0, Some(offset))];
        match self.node.broker().delete_records(asked).await.remove(0) {
            Ok(start) => {
                assert!(start >= offset);
                self.model.start_promised = start;
            }
            Err(_) => assert!(self.model.troubled || !self.topic.settings.delete),
        }
    }

    /// Leaves exactly the latest record of each key, but for tombstones that have expired.
    async fn compact(&mut self) -> Result<(), String> {
        sleep(Duration::from_millis(LAG_MS as u64 + 10)).await;
        let compacted = self.node.broker().compact(&self.topic).await.remove(0);
        assert!(self.model.troubled || compacted.is_ok() == self.topic.settings.compact);
        let visible = self.model.check(self.node, 64 * KIB).await?;
        let latest = self.model.latest(visible.end);
        let stale = visible
            .records
            .keys()
            .find(|&&offset| latest[&self.model.log[offset as usize].key] != offset);
        ensure!(compacted.is_err() || stale.is_none(), "{stale:?} was left");
        Ok(())
    }

    /// With no more writes, retention empties the log and compaction removes every tombstone.
    async fn fall_quiet(&mut self) -> Result<(), String> {
        sleep(Duration::from_millis(2 * RETENTION_MS as u64)).await;
        let Visible { start, end, records } = self.model.check(self.node, 64 * KIB).await?;
        self.note();
        if self.topic.settings.delete {
            ensure!(start == end, "{start} to {end} have not expired");
            return Ok(());
        }
        let live = self
            .model
            .latest(end)
            .into_values()
            .filter(|&at| self.model.log[at as usize].value.is_some());
        ensure!(
            records.into_keys().eq(std::collections::BTreeSet::from_iter(live)),
            "compaction did not finish"
        );
        Ok(())
    }
}

async fn create_topic(node: &Node, seed: u64) {
    let policy = ["compact", "compact,delete", "compact", "delete"][seed as usize % 4];
    let (retention, tombstone, lag) =
        (RETENTION_MS.to_string(), TOMBSTONE_MS.to_string(), LAG_MS.to_string());
    let settings = [
        ("cleanup.policy", policy),
        ("internal.segment.bytes", ["9000", "2500", "20000"][seed as usize % 3]),
        ("retention.ms", &retention),
        ("delete.retention.ms", &tombstone),
        ("min.compaction.lag.ms", &lag),
        ("max.compaction.lag.ms", "700"),
    ];
    node.create_with("t", 1, &settings).await;
}

impl Campaign {
    /// Three lives of one log. The power is cut after one in `odds` of their file operations.
    pub fn run_lifecycle(&mut self, odds: usize) -> Result<(), String> {
        let disk = self.disk(Image::default());
        run(&disk, self.seed, 1, async |node| create_topic(node, self.seed).await)?;
        let (mut image, mut model) = (disk.state().image.clone(), Model::default());
        for life in 0..3 {
            let (disk, rng, shards) = (self.disk(image), self.rng.fork(), self.rng.usize(1..=2));
            let keys = [6, 60, 2000][self.rng.usize(..3)];
            let known = run(&disk, self.seed, shards, async |node| {
                let mut run = Life {
                    node,
                    operations: &|| disk.state().history.len(),
                    topic: node.topic("t"),
                    rng,
                    keys,
                    model,
                    known: Vec::new(),
                };
                run.note();
                run.run().await?;
                if life == 2 {
                    run.fall_quiet().await?;
                }
                Ok::<_, String>(run.known)
            })?;
            let known =
                known.map_err(|error| format!("seed {}, life {life}: {error}", self.seed))?;
            let known_at =
                |index: usize| &known[known.partition_point(|&(at, _)| at <= index).max(1) - 1].1;
            let history = self.history(&disk);
            for (index, image) in history.iter().enumerate() {
                if self.rng.usize(..odds) == 0 {
                    let after = image.cut_power(&mut self.rng);
                    let disk = self.disk(after);
                    self.cuts += 1;
                    run(&disk, self.seed, 1, async |node| {
                        known_at(index).check_recovered(node, &disk).await
                    })?
                    .map_err(|error| {
                        format!("seed {}, life {life}, operation {index}: {error}", self.seed)
                    })?;
                }
            }
            let end = self.rng.usize(history.len() / 2..history.len());
            (image, model) = (history[end].cut_power(&mut self.rng), known_at(end).clone());
        }
        Ok(())
    }
}

#[test]
fn a_log_agrees_with_a_plain_one_through_retention_compaction_and_power_cuts() {
    for seed in 0..super::seeds(12) {
        Campaign::new(seed, None).run_lifecycle(if seed < 2 { 1 } else { 10 }).unwrap();
    }
}

#[test]
fn so_do_its_copies_while_disks_fail_and_it_is_moved() {
    for seed in 0..super::seeds(8) {
        let (mut rng, (dirs, images)) = (Rng::with_seed(seed), empty_disks(3));
        let bay = Bay::with(seed, dirs, images);
        let known = bay.run(2, &[], async |node| {
            create_topic(node, seed).await;
            let (model, operations) =
                (Model { troubled: true, ..Model::default() }, || bay.operations());
            let mut life = Life {
                node,
                operations: &operations,
                topic: node.topic("t"),
                rng: rng.fork(),
                keys: 60,
                model,
                known: Vec::new(),
            };
            life.note();
            Operator::new(node, &bay, seed)
                .during(life.run())
                .await
                .unwrap_or_else(|error| panic!("seed {seed}: {error}"));
            node.check_copies_are_equal(&bay)
                .await
                .unwrap_or_else(|error| panic!("seed {seed}: {error}"));
            life.known
        });
        let known = known.unwrap();
        for _ in 0..12 {
            let at = rng.usize(known[0].0..bay.operations());
            let model = known[known.partition_point(|&(since, _)| since < at).max(1) - 1].1.clone();
            let model = Model { troubled: false, ..model };
            let after = Bay::with(seed, dirs, cut_power(&bay.images_after(at), &mut rng));
            let check = async |node: &Node| {
                model.check(node, 8 * KIB).await?;
                node.check_copies_are_equal(&after).await
            };
            after
                .run(1, &[], check)
                .flatten()
                .unwrap_or_else(|error| panic!("seed {seed}, operation {at}: {error}"));
        }
    }
}
