//! Lets go of partitions: those of deleted topics, and all of them at a stop.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use futures_util::future::join_all;
use uuid::Uuid;

use super::lane::Lane;
use super::{Partition, Shard};
use crate::log::{AppendError, DiskId, LogId};

impl Shard {
    /// For a partition that is no longer in the shard's list. Its frozen copies are still saved.
    pub(super) fn let_go(&self, partition: &Partition, reason: AppendError) {
        partition.deleted.set(true);
        partition.close(reason);
        self.agenda.schedule(partition, None);
        self.cleaner.forget(partition.id);
        partition
            .replicas()
            .iter()
            .filter(|replica| replica.is_attached())
            .for_each(|replica| replica.lane.forget(replica));
    }

    /// Lets go of deleted topics. When this returns, the shard will not touch their files again but
    /// on a disk that has stalled.
    pub async fn drop_topics(&self, topics: &BTreeSet<Uuid>) {
        let is_deleted = |log: &LogId, _: &mut _| topics.contains(&log.topic);
        let dropped: Vec<_> = self.partitions.borrow_mut().extract_if(is_deleted).collect();
        self.given_away.borrow_mut().retain(|log| !topics.contains(&log.topic));
        dropped
            .iter()
            .for_each(|(_, partition)| self.let_go(partition, AppendError::UnknownPartition));
        let mut replicas =
            Vec::from_iter(dropped.iter().flat_map(|(_, partition)| partition.replicas()));
        for lane in self.lanes() {
            let dirty = Vec::from_iter(
                lane.dirty
                    .borrow_mut()
                    .extract_if(.., |replica| topics.contains(&replica.log.topic)),
            );
            replicas.extend(
                dirty
                    .into_iter()
                    .filter(|replica| !replica.deleted.get())
                    .inspect(|detached| lane.forget(detached)),
            );
        }
        for (_, partition) in &dropped {
            drop(partition.files_turn.lock().await);
        }
        for lane in self.lanes() {
            let here =
                Vec::from_iter(replicas.extract_if(.., |replica| Rc::ptr_eq(&replica.lane, &lane)));
            let outlast = |lane: Rc<Lane>| async move {
                lane.outlast_readers().await;
                drop(lane.urgent_checkpoint_turn().await);
                for replica in here {
                    drop(replica.write_turn.lock().await);
                    lane.unbudget(&replica);
                }
            };
            // The disk counts as stalled until this ends, and nothing is removed from it meanwhile.
            let _ = lane.unless_stalled(outlast(lane.clone())).await;
        }
    }

    /// Refuses new batches, commits those in flight, and leaves nothing in the journals. Returns how
    /// that went on each disk.
    pub async fn stop(&self) -> Vec<(DiskId, Result<(), AppendError>)> {
        self.stopping.set(true);
        let partitions: Vec<_> = self.partitions.borrow().values().cloned().collect();
        let mut unretired = BTreeMap::<_, Vec<_>>::new();
        for partition in partitions {
            // A disk that is down shows again in its checkpoint.
            let _ = partition.all_accepted().on_terms(Some(1)).await;
            drop(partition.files_turn.lock().await);
            for replica in
                partition.replicas().into_iter().filter(|replica| replica.unretired.get())
            {
                unretired.entry(replica.lane.store.disk).or_default().push((replica, true));
            }
        }
        let stop = |lane: Rc<Lane>| {
            let replicas = unretired.remove(&lane.store.disk);
            let save = async |lane: Rc<Lane>| {
                // A start after a clean stop looks for no stray files.
                if let Some(replicas) = replicas {
                    lane.retire(replicas, true).await?;
                }
                lane.checkpoint().await
            };
            async move { (lane.store.disk, lane.attempt(save).await.flatten()) }
        };
        join_all(Vec::from_iter(self.lanes().into_iter().map(stop))).await
    }
}

/// Lanes and their copies refer to each other.
impl Drop for Shard {
    fn drop(&mut self) {
        self.lanes.get_mut().values().for_each(|lane| lane.shut());
    }
}
