//! Whole brokers on the simulated disk, in simulated time. A seed decides the workload and the
//! faults. The order of tasks that are ready together still varies, so a rare failure may take many runs.

macro_rules! ensure {
    ($condition:expr, $($message:tt)*) => {
        if !$condition {
            return Err(format!($($message)*));
        }
    };
}

mod aftermath;
mod bay;
mod copies;
mod damage;
mod faults;
mod ledger;
mod lifecycle;
mod many_disks;
mod operator;
mod power_cuts;
mod repair;
mod sessions;
mod transactions;
mod upkeep;
mod workload;

use std::ops::ControlFlow;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use uuid::Uuid;

use super::{AppendError, Broker, Caller, ReadError};
use crate::catalog::{NewTopic, Topic};
use crate::disk::sim::SimulatedDisk;
use crate::group::{Commit, GroupError, Identity, Offset};
use crate::log::{Limit, LogId, Piece, Tuning};
use crate::record::{self, Builder, Codec};
use crate::shard::{Fetched, Read, Watch};
use crate::stats::{Event, EventKind};

use crate::disk::FileSystem;
use bay::Bay;

const KIB: u64 = 1 << 10;

/// Small enough that a short run rolls, recycles, checkpoints and evicts many times.
fn tuning(seed: u64) -> Tuning {
    Tuning {
        journal_file_bytes: 64 * KIB,
        journal_files_max: 4,
        round_bytes: 8 << 10,
        direct_commit_bytes: 12 * KIB,

        uncached_write_bytes: 4 * KIB,

        tail_kept_bytes: 4 * KIB,
        checkpoint_bytes: 200 * KIB,
        checkpoint_interval: Duration::from_millis(300),
        logs_synced_singly_max: [64, 1][seed as usize % 2],
        index_interval: 2 * KIB,
        state_log_bytes: 20 * KIB,
        reserve_bytes: 64 * KIB,
        new_segments_max: [64, 6][seed as usize / 2 % 2],
        upkeep_interval: Duration::from_millis(40),
        compaction_step_bytes: 6 * KIB,
        transfer_step_bytes: 8 * KIB,
    }
}

/// `WEIRLOG_SEEDS=500` runs longer.
fn seeds(usual: u64) -> u64 {
    std::env::var("WEIRLOG_SEEDS").map_or(usual, |seeds| seeds.parse().unwrap())
}

struct Node {
    brokers: Vec<Rc<Broker>>,
    caller: Rc<Caller>,
}

/// Starts a node, runs `work`, and then drops the node as a kill would.
fn run<T>(
    disk: &Arc<SimulatedDisk>,
    seed: u64,
    shards: usize,
    work: impl AsyncFnOnce(&Node) -> T,
) -> Result<T, String> {
    let bay = Bay::new(seed, vec![disk.root().into()]);
    bay.mount(disk.clone());
    bay.run(shards, &[], work)
}

/// A batch of two records, both made from `id`.
fn batch(id: u64, size: usize, producer: Option<(i64, i32)>) -> Bytes {
    let mut builder = Builder::new(Codec::None);
    if let Some((producer, sequence)) = producer {
        builder.producer(producer, 0, sequence);
    }
    let mut value = vec![0; size];
    fastrand::Rng::with_seed(id).fill(&mut value);
    builder.push(id as i64, Some(&id.to_be_bytes()), Some(&value), &[]);
    builder.push(id as i64, None, None, &[]);
    builder.finish()
}

/// The base offset and the id of each batch. A reader that checks nothing would trust them all.
fn batch_ids(bytes: &[u8]) -> Vec<(i64, u64)> {
    let id = |batch: &[u8]| {
        assert!(record::crc_matches(batch), "a damaged batch reached a reader");
        let mut first = None;
        let visit = |record: record::Record| {
            first =
                Some((record.offset, u64::from_be_bytes(record.key.unwrap().try_into().unwrap())));
            ControlFlow::Break(())
        };
        record::for_each_record(batch, visit).unwrap();
        first.unwrap()
    };
    assert_eq!(record::batches(bytes).map(<[u8]>::len).sum::<usize>(), bytes.len());
    record::batches(bytes).map(id).collect()
}

impl Node {
    /// The last shard, so that work crosses between shards where there are several.
    fn broker(&self) -> &Broker {
        &self.brokers[self.brokers.len() - 1]
    }

    async fn create(&self, name: &str, partitions: i32) -> Arc<Topic> {
        self.create_with(name, partitions, &[]).await
    }

    async fn create_with(
        &self,
        name: &str,
        partitions: i32,
        settings: &[(&str, &str)],
    ) -> Arc<Topic> {
        let overrides = settings.iter().map(|&(name, value)| (name.into(), value.into())).collect();
        let topic = NewTopic { partitions: Some(partitions), overrides, ..NewTopic::named(name) };
        self.broker().create_topics(&self.caller, vec![topic], false).await.remove(0).unwrap()
    }

    fn topic(&self, name: &str) -> Arc<Topic> {
        self.broker().catalog().by_name(name).expect("the topic exists").clone()
    }

    async fn append(
        &self,
        topic: &Topic,
        partition: i32,
        batch: Bytes,
    ) -> Result<i64, AppendError> {
        let mut appending = self.broker().begin_append(&self.caller, 1);
        appending.add(topic, partition, batch, true).await;
        appending.dispatch().await.await.remove(0).map(|appended| appended.base_offset)
    }

    /// As a client would, it sends again while a disk holds it up.
    async fn append_patiently(
        &self,
        topic: &Topic,
        partition: i32,
        batch: Bytes,
    ) -> Result<i64, AppendError> {
        loop {
            match self.append(topic, partition, batch.clone()).await {
                Err(AppendError::DiskStalled) => {
                    tokio::time::sleep(Duration::from_millis(20)).await
                }
                outcome => return outcome,
            }
        }
    }

    /// The bytes of one read, and the high watermark.
    async fn read(
        &self,
        topic: &Topic,
        partition: i32,
        offset: i64,
        max_bytes: u64,
    ) -> Result<(Vec<u8>, i64), ReadError> {
        let (bytes, fetched) = self.fetch(topic, partition, offset, max_bytes, false).await?;
        Ok((bytes, fetched.bounds.high_watermark))
    }

    async fn fetch(
        &self,
        topic: &Topic,
        partition: i32,
        offset: i64,
        max_bytes: u64,
        committed: bool,
    ) -> Result<(Vec<u8>, Fetched), ReadError> {
        let (log, watch) = (LogId { topic: topic.id, partition }, Watch::new(0, Arc::default()));
        let read = (
            topic.partitions[partition as usize].shard,
            Read { log, offset, max_bytes, committed, watch },
        );
        let total = Limit { bytes: max_bytes, first_batch_whole: true };
        let mut fetched = self.broker().read(&self.caller, vec![read], total).await.remove(0)?;
        let bytes = |piece| match piece {
            Piece::Memory(bytes) => bytes,
            Piece::File(range) => range.file().read_range(range.positions()).unwrap().0,
        };
        let pieces: Vec<_> = fetched.records.pieces.drain(..).map(bytes).collect();
        Ok((pieces.concat(), fetched))
    }

    /// The id of each batch in the partition, in order. `None` stands for a damaged one.
    async fn read_all(&self, topic: &Topic, partition: i32) -> Result<Vec<Option<u64>>, ReadError> {
        let mut ids = Vec::new();
        loop {
            match self.read(topic, partition, 2 * ids.len() as i64, 36 * KIB).await {
                Err(ReadError::Damaged) => ids.push(None),
                Err(error) => return Err(error),
                Ok((_, end)) if end == 2 * ids.len() as i64 => return Ok(ids),
                Ok((bytes, _)) => {
                    assert!(!bytes.is_empty(), "a reader is stuck");
                    for (offset, id) in batch_ids(&bytes) {
                        assert_eq!(offset, 2 * ids.len() as i64);
                        ids.push(Some(id));
                    }
                }
            }
        }
    }

    async fn commit(
        &self,
        group: &str,
        topic: Uuid,
        offset: i64,
        metadata_bytes: usize,
    ) -> Result<(), GroupError> {
        let offset = Offset { offset, leader_epoch: -1, metadata: "m".repeat(metadata_bytes) };
        let identity = Identity { epoch: -1, ..Identity::default() };
        let commit = Commit { identity, offsets: vec![((topic, 0), offset)], ..Commit::default() };
        self.broker().begin_commit(group.into(), commit).await.await
    }

    async fn committed(&self, group: &str, topic: Uuid) -> Option<i64> {
        let offsets = self.broker().fetch_offsets(group.into(), Default::default()).await;
        offsets.unwrap().0.get(&(topic, 0)).map(|found| found.offset)
    }

    fn events(&self, kind: EventKind) -> Vec<Event> {
        let all = self.broker().shared.stats.iter().flat_map(|stats| stats.events());
        all.filter(|event| event.kind == kind).collect()
    }

    async fn stop(&self) {
        for broker in &self.brokers {
            broker.shard.stop().await.into_iter().for_each(|(_, saved)| saved.unwrap());
        }
        self.broker().shared.stores().iter().for_each(|store| store.close().unwrap());
    }
}
