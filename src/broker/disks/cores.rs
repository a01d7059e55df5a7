//! Moves partitions between shards. Their files stay where they are, so nothing of it is stored.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::DiskError;
use crate::broker::{AppendError, Broker};
use crate::log::LogId;

/// The longest that requests are held while those before them finish.
const PAUSE_MAX: Duration = Duration::from_millis(500);
/// Copying holds a move up. That of the state logs onto a new disk, for one, is soon over.
const ATTEMPTS: usize = 4;

impl Broker {
    pub(super) async fn move_to_shards(&self, moves: Vec<(LogId, u16)>) -> Result<(), DiskError> {
        for _ in 1..ATTEMPTS {
            match self.try_moves(moves.clone()).await {
                Err(DiskError::Log(AppendError::Busy)) => sleep(2 * PAUSE_MAX).await,
                outcome => return outcome,
            }
        }
        self.try_moves(moves).await
    }

    /// Holds all requests to partitions for about as long as a checkpoint takes.
    async fn try_moves(&self, moves: Vec<(LogId, u16)>) -> Result<(), DiskError> {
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
        let deadline = Instant::now() + 4 * PAUSE_MAX;
        for (log, to) in moves.into_iter().filter(|_| is_quiet) {
            let Some(from) = topics.placement(log.topic, log.partition).map(|placed| placed.shard)
            else {
                continue;
            };
            let outcome =
                if from == to { Ok(()) } else { self.hand_over(log, from, to, deadline).await };
            moved.extend(outcome.is_ok().then_some((log, to)));
            result = result.and(outcome);
        }
        catalog.set_shards(moved.iter().map(|&(log, shard)| (log.topic, log.partition, shard)));
        self.shared.catalog.store(Arc::new(catalog.snapshot()));
        let moved = Arc::<[_]>::from(moved);
        self.shared
            .ask_each_shard(move |broker: Rc<Broker>| {
                broker.routes.resume(&moved);
                broker.shard.review();
                std::future::ready(())
            })
            .await;
        Ok(result?)
    }

    async fn hand_over(
        &self,
        log: LogId,
        from: u16,
        to: u16,
        deadline: Instant,
    ) -> Result<(), AppendError> {
        if self.is_copying(from) || Instant::now() > deadline {
            return Err(AppendError::Busy);
        }
        let give = async move |broker: Rc<Broker>| broker.shard.hand_over(log, deadline).await;
        let handover = self.shared.ask(from, give).await??;
        let take = async move |broker: Rc<Broker>| broker.shard.take_over(handover);
        self.shared.ask(to, take).await
    }
}
