//! Moves partitions between shards. Their files stay where they are, so nothing of it is stored.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::timeout;

use super::DiskError;
use crate::broker::{AppendError, Broker};
use crate::log::LogId;

/// The longest that requests are held while those before them finish.
const PAUSE_MAX: Duration = Duration::from_millis(500);

impl Broker {
    /// Holds all requests to partitions for about as long as a checkpoint takes.
    pub(super) async fn move_to_shards(&self, moves: Vec<(LogId, u16)>) -> Result<(), DiskError> {
        let mut catalog = self.admin().catalog.lock().await;
        // Most of what must be saved is saved before the pause.
        self.shared
            .ask_each_shard(async |broker: Rc<Broker>| {
                broker.shard.checkpoint(broker.shared.disks_up()).await
            })
            .await;
        // No disk comes or goes meanwhile, and no copying begins.
        let _roster = self.amend_roster().await;
        let pause =
            async |broker: Rc<Broker>| timeout(PAUSE_MAX, broker.routes.pause()).await.is_ok();
        let is_quiet =
            self.shared.ask_each_shard(pause).await.into_iter().all(|quiet| quiet == Some(true));
        let (mut moved, mut result, topics) = (
            Vec::new(),
            if is_quiet { Ok(()) } else { Err(AppendError::Busy) },
            catalog.snapshot(),
        );
        for (log, to) in moves.into_iter().filter(|_| is_quiet) {
            let Some(from) = topics
                .by_id(log.topic)
                .and_then(|topic| topic.partition(log.partition))
                .map(|placed| placed.shard)
            else {
                continue;
            };
            let outcome = if from == to { Ok(()) } else { self.hand_over(log, from, to).await };
            moved.extend(outcome.is_ok().then_some((log, to)));
            result = result.and(outcome);
        }
        catalog.set_shards(moved.iter().map(|&(log, shard)| (log.topic, log.partition, shard)));
        self.shared.catalog.store(Arc::new(catalog.snapshot()));
        let moved = Arc::<[_]>::from(moved);
        self.shared
            .ask_each_shard(move |broker: Rc<Broker>| {
                broker.routes.resume(&moved);
                std::future::ready(broker.shard.review())
            })
            .await;
        Ok(result?)
    }

    async fn hand_over(&self, log: LogId, from: u16, to: u16) -> Result<(), AppendError> {
        if self.steward().jobs.borrow().iter().any(|(key, job)| key.0 == from && job.is_running) {
            return Err(AppendError::Busy);
        }
        // A commit that waits for a disk to be dropped would wait for the roster's lock.
        let give = async move |broker: Rc<Broker>| {
            timeout(4 * PAUSE_MAX, broker.shard.hand_over(log))
                .await
                .unwrap_or(Err(AppendError::Busy))
        };
        let handover =
            self.shared.send(from, give).await.await.or(Err(AppendError::Stopping))??;
        let take = move |broker: Rc<Broker>| std::future::ready(broker.shard.take_over(handover));
        self.shared.send(to, take).await.await.or(Err(AppendError::Stopping))
    }
}
