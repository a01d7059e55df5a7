//! The end of a stop: the last checkpoints, the shards' threads, and the closing of each disk.

use std::collections::BTreeMap;
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::shards::Shards;
use super::{Node, NodeError};
use crate::broker::Broker;
use crate::log::Store;
use crate::stats::EventKind;

const SHARDS_END_TIME: Duration = Duration::from_secs(1);

impl Node {
    /// Closes each disk on which every shard has saved all. One that is down keeps no other waiting.
    pub(super) async fn stop(&self, shards: Shards) -> Result<(), NodeError> {
        let mut troubles = BTreeMap::new();
        let stop = async |broker: Rc<Broker>| broker.shard.stop().await;
        for stopped in self.shared.ask_each_shard(stop).await {
            let disks = stopped.ok_or_else(|| NodeError::Unclean("a shard has ended".into()))?;
            troubles.extend(
                disks
                    .into_iter()
                    .filter_map(|(disk, saved)| Some((disk, saved.err()?.to_string()))),
            );
        }
        let config = self.shared.config.load_full();
        let patience = |time| if config.storage.dirs.len() > 1 { time } else { Duration::MAX };
        // By then the shards' tasks have ended, and only I/O that hangs is left.
        let _ = timeout(patience(SHARDS_END_TIME), shards.join()).await;
        let close = async |store: Arc<Store>| {
            let (dir, trouble) = (store.fs.root().to_owned(), troubles.get(&store.disk).cloned());
            let closing = async { spawn_blocking(move || store.close()).await? };
            let closed = match trouble {
                Some(cause) => Err(cause),
                None => match timeout(patience(config.storage.stall_timeout), closing).await {
                    Ok(closed) => closed.map_err(|error: io::Error| error.to_string()),
                    Err(_) => Err("it does not answer".into()),
                },
            };
            closed.err().map(|cause| (dir, cause))
        };
        let outcomes = join_all(self.shared.stores().into_iter().map(close)).await;
        let (all, unclosed) = (outcomes.len(), Vec::from_iter(outcomes.into_iter().flatten()));
        if let Some((_, cause)) = unclosed.first().filter(|_| unclosed.len() == all) {
            return Err(NodeError::Unclean(cause.clone()));
        }
        for (dir, cause) in unclosed {
            let message = format!(
                "{dir:?} is left without a last checkpoint ({cause}), and is recovered when it is back"
            );
            self.report_as(EventKind::DiskFailed, message);
        }
        self.report("stopped");
        Ok(())
    }
}
