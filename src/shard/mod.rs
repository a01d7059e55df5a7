//! What one core does with its partitions: commit, write out, checkpoint and read. Nothing here is
//! shared between threads but a [`Watch`].

mod checkpoint;
mod cleaner;
mod commit;
mod keeper;
mod lane;
mod partition;
mod reads;
mod retire;
mod state_log;
mod transactions;
mod watch;
mod write_out;

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use tokio::sync::Semaphore;
use uuid::Uuid;

use crate::config::topic::Settings;
use crate::disk::Io;
use crate::log::{Admission, AppendError, Clock, DiskId, LogId, Roll, Store};
use crate::record::{Checked, HEADER_LEN};
use crate::stats::{Counter, Stats};
use keeper::Agenda;
use lane::Lane;

pub use cleaner::{CleanerError, CleanerFacts, Compacted, Failure};
pub use keeper::Droppable;
pub use lane::Knobs;
pub use partition::{Commit, Intake, Partition, PartitionFacts};
pub use reads::{Bounds, Fetched, OffsetQuery, Read};
pub use state_log::{Copies, StateLog};
pub use watch::{Mailbox, Watch};

/// File reads at once, so that readers never take all the I/O threads.
const FILE_READS_MAX: usize = 4;
const LOADS_PER_TURN: usize = 256;

/// What a shard asks of the catalog.
pub trait Directory {
    /// The disks that hold a log's copies, the leading one first. `None` if the log does not exist.
    fn disks(&self, log: LogId) -> Option<SmallVec<[DiskId; 2]>>;
    /// `None` unless the log is a topic's partition on this shard.
    fn settings(&self, log: LogId) -> Option<Settings>;
    /// As an operator knows it.
    fn name(&self, log: LogId) -> String;
}

pub struct Shard {
    pub io: Io,
    pub stats: Arc<Stats>,
    /// By disk.
    lanes: Vec<Rc<Lane>>,
    /// Each is loaded from its checkpoint when it is first used, or soon after the start.
    partitions: RefCell<FxHashMap<LogId, Rc<Partition>>>,
    directory: Box<dyn Directory>,
    clock: Arc<Clock>,
    agenda: Rc<Agenda>,
    file_reads: Semaphore,
    stopping: Cell<bool>,
    /// Every stored partition of this shard has been loaded.
    loaded_all: Cell<bool>,
}

impl Shard {
    /// Spawns the shard's tasks on the current thread's runtime.
    pub fn start(
        index: u16,
        io: Io,
        stats: Arc<Stats>,
        stores: &[Arc<Store>],
        knobs: Knobs,
        directory: Box<dyn Directory>,
    ) -> Rc<Shard> {
        let agenda = Rc::<Agenda>::default();
        let lane = |store: &Arc<Store>| {
            Lane::start(index, store.clone(), io.clone(), stats.clone(), knobs, agenda.clone())
        };
        let shard = Rc::new(Shard {
            lanes: stores.iter().map(lane).collect(),
            io,
            stats,
            partitions: RefCell::default(),
            directory,
            clock: stores[0].clock.clone(),
            agenda,
            file_reads: Semaphore::new(FILE_READS_MAX),
            stopping: Cell::new(false),
            loaded_all: Cell::new(false),
        });
        tokio::task::spawn_local(shard.clone().keep());
        shard
    }

    /// A partition that belongs to this shard.
    pub fn partition(&self, log: LogId) -> Option<Rc<Partition>> {
        if let Some(partition) = self.partitions.borrow().get(&log) {
            return Some(partition.clone());
        }
        let stores =
            self.directory.disks(log)?.into_iter().map(|disk| (disk, &*self.lanes[disk.0].store));
        let partition = Partition::load(log, stores);
        self.partitions.borrow_mut().insert(log, partition.clone());
        Some(partition)
    }

    /// The time that records arrive at and age by.
    pub fn now_ms(&self) -> i64 {
        self.clock.now_ms()
    }

    /// Accepts a batch. It may be acknowledged, and read, once the commit resolves.
    pub fn append(
        &self,
        partition: Rc<Partition>,
        mut batch: Checked,
        roll: Roll,
        now_ms: i64,
    ) -> Result<(Admission, Commit), AppendError> {
        let room = self.admits(&partition, batch.verdict().is_some());
        let admission = partition.sequencer.borrow_mut().admit(&mut batch, room, now_ms)?;
        if admission.duplicate {
            self.stats.add(Counter::DuplicateBatches, 1);
        } else {
            self.count(&partition, &batch);
            for replica in &partition.replicas {
                self.lanes[replica.disk.0].append(replica, &batch, roll, now_ms);
            }
        }
        Ok((admission, Commit::new(partition, admission.next_offset)))
    }

    fn count(&self, partition: &Partition, batch: &Checked) {
        if partition.id.is_state_log() || batch.verdict().is_some() {
            return;
        }
        let (records, bytes, plain_bytes) = (
            batch.header().record_count() as u64,
            batch.size() as u64,
            (HEADER_LEN + batch.plain_bytes()) as u64,
        );
        let recompressed = u64::from(batch.is_recompressed());
        partition.intake.update(|old| Intake {
            records: old.records + records,
            bytes: old.bytes + bytes,
            plain_bytes: old.plain_bytes + plain_bytes,
            recompressed_batches: old.recompressed_batches + recompressed,
        });
        self.stats.add(Counter::BatchesIn, 1);
        self.stats.add(Counter::RecompressedBatches, recompressed);
        self.stats.add(Counter::RecordsIn, records);
        self.stats.add(Counter::BytesIn, bytes);
        self.stats.add(Counter::PlainBytesIn, plain_bytes);
    }

    fn admits(&self, partition: &Partition, is_marker: bool) -> Result<(), AppendError> {
        if self.stopping.get() {
            return Err(AppendError::Stopping);
        }
        partition.replicas.iter().try_for_each(|replica| {
            self.lanes[replica.disk.0].admits(is_marker || partition.id.is_state_log())
        })
    }

    pub fn set_knobs(&self, knobs: Knobs) {
        self.lanes.iter().for_each(|lane| lane.knobs.set(knobs));
    }

    async fn load_all(&self) {
        if self.loaded_all.get() {
            return;
        }
        let stored: Vec<_> = self.lanes.iter().flat_map(|lane| lane.store.logs()).collect();
        for turn in stored.chunks(LOADS_PER_TURN) {
            let ours = turn.iter().filter(|&&log| self.directory.settings(log).is_some());
            ours.for_each(|&log| drop(self.partition(log)));
            tokio::task::yield_now().await;
        }
        self.loaded_all.set(true);
    }

    /// Of every partition that has been written or read.
    pub async fn facts(&self) -> Vec<(LogId, PartitionFacts)> {
        self.load_all().await;
        let moment = self.clock.moment();
        let facts = |(&log, partition): (&LogId, &Rc<Partition>)| {
            let dirty = |settings| {
                partition.upkeep(partition.leader(), &settings, &moment, |log| log.dirty_bytes())
            };
            (
                log,
                PartitionFacts {
                    dirty_bytes: self.directory.settings(log).map_or(0, dirty),
                    ..partition.facts()
                },
            )
        };
        self.partitions.borrow().iter().map(facts).collect()
    }

    /// For each disk, whether it refuses producers for want of space.
    pub fn full_disks(&self) -> Vec<bool> {
        self.lanes.iter().map(|lane| lane.is_full()).collect()
    }

    /// Lets go of deleted topics. When this returns, the shard will not touch their files again.
    pub async fn drop_topics(&self, topics: &BTreeSet<Uuid>) -> Vec<LogId> {
        let is_deleted = |log: &LogId, _: &mut _| topics.contains(&log.topic);
        let dropped: Vec<_> = self.partitions.borrow_mut().extract_if(is_deleted).collect();
        for (_, partition) in &dropped {
            partition.close(AppendError::UnknownPartition);
            self.agenda.schedule(partition, None);
            for replica in &partition.replicas {
                self.lanes[replica.disk.0].forget(replica);
            }
        }
        for lane in &self.lanes {
            lane.dirty.borrow_mut().retain(|replica| !replica.deleted.get());
        }
        // A reader may be rebuilding an index. The semaphore is fair, so this outlasts them all.
        drop(self.file_reads.acquire_many(FILE_READS_MAX as u32).await);
        for lane in &self.lanes {
            drop(lane.checkpoint_turn.lock().await);
        }
        for replica in dropped.iter().flat_map(|(_, partition)| &partition.replicas) {
            drop(replica.write_turn.lock().await);
            drop(replica.files_turn.lock().await);
            self.lanes[replica.disk.0].unbudget(replica);
        }
        dropped.into_iter().map(|(log, _)| log).collect()
    }

    /// Moves all that has been accepted into the segments, and frees the journals.
    pub async fn checkpoint(&self) -> Result<(), AppendError> {
        for lane in &self.lanes {
            lane.checkpoint().await?;
        }
        Ok(())
    }

    /// Runs blocking work on each disk in turn.
    pub async fn on_each_disk(
        &self,
        work: impl Fn(&Store) -> std::io::Result<()> + Clone + Send + 'static,
    ) -> Result<(), AppendError> {
        for lane in &self.lanes {
            lane.run(work.clone()).await.map_err(|error| lane.trouble(error))?;
        }
        Ok(())
    }

    /// Refuses new batches, commits those in flight, and leaves nothing in the journals.
    pub async fn stop(&self) -> Result<(), AppendError> {
        self.stopping.set(true);
        let partitions: Vec<_> = self.partitions.borrow().values().cloned().collect();
        let mut unretired = vec![Vec::new(); self.lanes.len()];
        for partition in partitions {
            // A failed disk shows again in the checkpoint.
            let _ = partition.all_accepted().await;
            for replica in &partition.replicas {
                drop(replica.files_turn.lock().await);
                if replica.unretired.get() {
                    unretired[replica.disk.0].push(replica.clone());
                }
            }
        }
        // A start after a clean stop looks for no stray files.
        for (lane, replicas) in
            self.lanes.iter().zip(unretired).filter(|(_, replicas)| !replicas.is_empty())
        {
            lane.retire(&replicas).await?;
        }
        self.checkpoint().await
    }
}
