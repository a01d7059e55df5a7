//! A shard's part in the cut of a backup.

use std::collections::BTreeMap;
use std::rc::Rc;

use bytes::Bytes;
use uuid::Uuid;

use super::replica::Replica;
use super::{Commit, Partition, Shard};
use crate::log::{DiskId, LogId, LogState, SegmentView};

/// A log as it was accepted at the cut.
struct Taken {
    replica: Rc<Replica>,
    state: LogState,
    commit: Commit,
    /// Keeps its files from being removed until they are held.
    _reader: Option<SegmentView>,
}

/// A log, the disk that holds its files, and its encoded state.
pub type CutLog = (LogId, DiskId, Bytes);

impl Shard {
    /// While paused no high watermark moves, so nothing is acknowledged or read. Commits go on.
    pub fn pause(&self, is_paused: bool) {
        self.lanes().iter().for_each(|lane| lane.is_paused.set(is_paused));
        if !is_paused {
            let now_ms = self.now_ms();
            self.partitions.borrow().values().for_each(|partition| partition.advance(now_ms));
        }
    }

    /// Takes every loaded log as it is now. The future makes that durable, and holds its files.
    pub fn cut(self: Rc<Self>, cut: Uuid) -> impl Future<Output = Result<Vec<CutLog>, String>> {
        let take = |partition: &Rc<Partition>| {
            let replica = partition.leader();
            let state = replica.copy.borrow().state(partition.sequencer.borrow().clone());
            Taken {
                _reader: state.segments.first().and_then(|one| partition.view(&replica, one.id())),
                commit: partition.all_accepted().on_terms(Some(1)),
                replica,
                state,
            }
        };
        let exists = |partition: &&Rc<Partition>| self.directory.seats(partition.id).is_some();
        let all = Vec::from_iter(self.partitions.borrow().values().filter(exists).map(take));
        async move {
            let mut by_disk = BTreeMap::<_, Vec<_>>::new();
            for mut taken in all {
                (&mut taken.commit).await.map_err(|error| self.blame(&taken, error))?;
                by_disk.entry(taken.replica.lane.store.disk).or_default().push(taken);
            }
            let mut logs = Vec::new();
            for on_disk in by_disk.into_values() {
                logs.extend(self.hold(cut, on_disk).await?);
            }
            Ok(logs)
        }
    }

    fn blame(&self, taken: &Taken, cause: impl std::fmt::Display) -> String {
        format!("{}: {cause}", self.directory.name(taken.replica.log))
    }

    /// All are on one disk.
    async fn hold(&self, cut: Uuid, mut all: Vec<Taken>) -> Result<Vec<CutLog>, String> {
        let lane = all[0].replica.lane.clone();
        let blame = |error| format!("{:?}: {error}", lane.store.fs.root());
        lane.attempt_checkpoint().await.map_err(blame)?;
        let (mut logs, mut files) = (Vec::new(), Vec::new());
        for taken in &mut all {
            if !(taken.replica.is_attached() && taken.replica.is_in_sync()) {
                return Err(self.blame(taken, "its copy has just left its disk"));
            }
            taken.state.drop_retired();
            logs.push((taken.replica.log, lane.store.disk, taken.state.encoded()));
            files.push((taken.replica.log, std::mem::take(&mut taken.state.segments)));
        }
        let held = lane.attempt_in_background(move |store| store.hold_files(cut, &files)).await;
        held.map_err(blame)?.map(|()| logs).map_err(|error| error.to_string())
    }
}
