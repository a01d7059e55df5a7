//! Deleting and compacting records on request, and what shards ask of the catalog to do so unasked.

use std::rc::Rc;
use std::sync::Arc;

use super::{AppendError, Broker, Shared};
use crate::catalog::Topic;
use crate::config::topic::Settings;
use crate::log::{LogId, Seats};
use crate::shard::{CleanerError, Compacted, Directory, Hold};

/// The catalog, as one shard sees it.
pub(super) struct ShardDirectory {
    pub shared: Arc<Shared>,
    pub shard: u16,
}

impl Directory for ShardDirectory {
    fn seats(&self, log: LogId) -> Option<Seats> {
        let in_catalog = || self.shared.catalog.load().placement(log.topic, log.partition);
        (log.is_state_log() || in_catalog().is_some()).then(|| self.shared.roster.load().seats(log))
    }

    fn settings(&self, log: LogId) -> Option<Settings> {
        let catalog = self.shared.catalog.load();
        let topic = catalog.by_id(log.topic)?;
        (topic.partition(log.partition)?.shard == self.shard).then_some(topic.settings)
    }

    fn hold(&self, log: LogId) -> Option<Hold> {
        self.shared.hold(log)
    }

    fn name(&self, log: LogId) -> String {
        self.shared.name_of(log)
    }
}

/// A partition, and the offset at which it is to start. `None` is its high watermark.
pub type NewStart = (Arc<Topic>, i32, Option<i64>);

impl Broker {
    /// Each result is the partition's start, which is durable and never moves back.
    pub async fn delete_records(&self, asked: Vec<NewStart>) -> Vec<Result<i64, AppendError>> {
        let refusals = Vec::from_iter(asked.iter().map(|(topic, partition, _)| {
            match topic.partition(*partition) {
                None => Some(AppendError::UnknownPartition),
                Some(_) => (topic.settings.compact && !topic.settings.delete)
                    .then_some(AppendError::NotDeletable),
            }
        }));
        let allowed = asked.into_iter().zip(&refusals).filter(|(_, refusal)| refusal.is_none());
        let mut starts =
            self.move_starts(allowed.map(|(asked, _)| asked).collect(), false).await.into_iter();
        let result =
            |refusal: Option<_>| refusal.map_or_else(|| starts.next().expect("one for each"), Err);
        refusals.into_iter().map(result).collect()
    }

    pub(super) async fn move_starts(
        &self,
        asked: Vec<NewStart>,
        even_if_held: bool,
    ) -> Vec<Result<i64, AppendError>> {
        let place = |(topic, partition, offset): NewStart| {
            let (shard, log) = self.place(&topic, partition);
            (shard, (log, offset))
        };
        let work = move |broker: &Broker, asked| {
            let shard = broker.shard.clone();
            async move { shard.delete_records(asked, even_if_held).await }
        };
        self.scatter_or(asked.into_iter().map(place).collect(), work, || AppendError::Stopping)
            .await
    }

    /// Compacts all that the topic holds now, active segments included. One result for each partition.
    pub async fn compact(&self, topic: &Topic) -> Vec<Result<Compacted, CleanerError>> {
        let partitions = 0..topic.partition_count();
        if !topic.settings.compact {
            return partitions.map(|_| Err(CleanerError::NotCompacted)).collect();
        }
        let work = |broker: &Broker, logs| {
            let shard = broker.shard.clone();
            async move { shard.compact(logs).await }
        };
        let logs = partitions.map(|partition| self.place(topic, partition)).collect();
        self.scatter_or(logs, work, || AppendError::Stopping.into()).await
    }
}

impl Shared {
    /// Has the shards judge their partitions by the settings that now hold.
    pub(super) async fn review_partitions(&self) {
        self.ask_each_shard(async |broker: Rc<Broker>| broker.shard.review()).await;
    }
}
