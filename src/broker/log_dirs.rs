//! How much the data directory holds, and how much more it can.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use super::{Broker, Caller, ReadError};
use crate::catalog::Topic;
use crate::disk::Space;
use crate::log::LogId;

/// Partitions that a shard measures before other tasks get a turn.
const PARTITIONS_PER_TURN: usize = 1024;

impl Broker {
    /// The data directory and its space, or an error if its disk has failed.
    pub async fn data_dir(&self, _caller: &Caller) -> (PathBuf, io::Result<Space>) {
        let store = self.shared.stores().remove(0);
        let root = store.fs.root().to_owned();
        if store.has_failed() {
            return (root, Err(io::Error::other("the disk has failed")));
        }
        (root, self.shard.io.run(move || store.fs.space()).await)
    }

    /// The bytes of each partition's batches. No partition is loaded, and no file is touched.
    pub async fn partition_sizes(
        &self,
        _caller: &Caller,
        partitions: impl Iterator<Item = (&Arc<Topic>, i32)>,
    ) -> Vec<Result<u64, ReadError>> {
        let logs = partitions.map(|(topic, partition)| self.place(topic, partition));
        self.scatter(logs.collect(), |broker, logs: Vec<LogId>| {
            let shard = broker.shard.clone();
            async move {
                let mut sizes = Vec::with_capacity(logs.len());
                for turn in logs.chunks(PARTITIONS_PER_TURN) {
                    sizes.extend(turn.iter().map(|&log| shard.size(log)));
                    tokio::task::yield_now().await;
                }
                sizes
            }
        })
        .await
    }
}
