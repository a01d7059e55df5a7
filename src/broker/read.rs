//! Reads and lookups across shards, with one message for each shard.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use futures_util::{StreamExt, stream};

use super::{Broker, Caller, FoundOffset, OffsetQuery, ReadError};
use crate::catalog::Topic;
use crate::log::{Limit, LogId, LogPosition};
use crate::shard::{Fetched, Read};
use crate::txn::Participant;

/// For one request. Each may have to read a file.
const LOOKUPS_AT_ONCE: usize = 4;
/// Waking an I/O thread costs more than a lookup in cached data. Fetches wait behind a long job.
const LOOKUPS_IN_A_JOB: usize = 16;

/// Work for a shard. If it is for a partition, it follows that when it changes shard.
pub(super) trait Routed {
    fn log(&self) -> Option<LogId>;
}

impl Routed for LogId {
    fn log(&self) -> Option<LogId> {
        Some(*self)
    }
}

impl<T> Routed for (LogId, T) {
    fn log(&self) -> Option<LogId> {
        Some(self.0)
    }
}

impl Routed for Read {
    fn log(&self) -> Option<LogId> {
        Some(self.log)
    }
}

/// A transactional id.
impl Routed for String {
    fn log(&self) -> Option<LogId> {
        None
    }
}

impl Routed for Participant {
    fn log(&self) -> Option<LogId> {
        match *self {
            Participant::Partition(topic, partition) => Some(LogId { topic, partition }),
            Participant::Group(_) => None,
        }
    }
}

impl Broker {
    /// Each read comes with its partition's shard. Together the results may exceed `total`.
    pub async fn read(
        &self,
        _caller: &Caller,
        reads: Vec<(u16, Read)>,
        total: Limit,
    ) -> Vec<Result<Fetched, ReadError>> {
        self.scatter(reads, move |broker, reads| {
            let shard = broker.shard.clone();
            async move { shard.read(reads, total).await }
        })
        .await
    }

    /// The partitions must exist in their topics.
    pub async fn find_offsets(
        &self,
        _caller: &Caller,
        queries: Vec<(Arc<Topic>, i32, OffsetQuery)>,
    ) -> Vec<Result<Option<FoundOffset>, ReadError>> {
        let place = |(topic, partition, query): (Arc<Topic>, i32, OffsetQuery)| {
            let (shard, log) = self.place(&topic, partition);
            (shard, (log, query))
        };
        self.scatter(queries.into_iter().map(place).collect(), |broker, queries| {
            let shard = broker.shard.clone();
            async move {
                let share = queries.len().div_ceil(LOOKUPS_AT_ONCE).clamp(1, LOOKUPS_IN_A_JOB);
                stream::iter(queries.chunks(share))
                    .map(|queries| shard.find_offsets(queries))
                    .buffered(LOOKUPS_AT_ONCE)
                    .concat()
                    .await
            }
        })
        .await
    }

    /// Each log comes with the oldest offset that its reader has not read.
    pub(super) async fn log_positions(
        &self,
        asked: impl Iterator<Item = (LogId, Option<i64>)>,
    ) -> Vec<Result<LogPosition, ReadError>> {
        let catalog = self.catalog();
        let place = |(log, unread): (LogId, Option<i64>)| {
            let placement =
                catalog.by_id(log.topic).and_then(|topic| topic.partition(log.partition));
            (placement.map_or(self.index, |placement| placement.shard), (log, unread))
        };
        self.scatter(asked.map(place).collect(), |broker, asked| {
            let shard = broker.shard.clone();
            async move {
                stream::iter(asked)
                    .map(|(log, unread)| shard.position(log, unread))
                    .buffered(LOOKUPS_AT_ONCE)
                    .collect()
                    .await
            }
        })
        .await
    }

    /// A partition's shard and log. This shard answers for one that does not exist.
    pub(super) fn place(&self, topic: &Topic, partition: i32) -> (u16, LogId) {
        let shard = topic.partition(partition).map_or(self.index, |placement| placement.shard);
        (shard, LogId { topic: topic.id, partition })
    }

    pub(super) async fn scatter<I, T, F>(
        &self,
        items: Vec<(u16, I)>,
        work: impl Fn(&Broker, Vec<I>) -> F + Copy + Send + 'static,
    ) -> Vec<Result<T, ReadError>>
    where
        I: Routed + Send + 'static,
        T: Send + 'static,
        F: Future<Output = Vec<Result<T, ReadError>>> + 'static,
    {
        self.scatter_or(items, work, || ReadError::Stopping).await
    }

    /// Has each shard do `work` on its items, all at once, and puts the results in the items' order.
    pub(super) async fn scatter_or<I, T, E, F>(
        &self,
        mut items: Vec<(u16, I)>,
        work: impl Fn(&Broker, Vec<I>) -> F + Copy + Send + 'static,
        stopped: impl Fn() -> E,
    ) -> Vec<Result<T, E>>
    where
        I: Routed + Send + 'static,
        T: Send + 'static,
        E: Send + 'static,
        F: Future<Output = Vec<Result<T, E>>> + 'static,
    {
        let pass = self.routes.pass().await;
        for (shard, item) in &mut items {
            *shard = item.log().map_or(*shard, |log| self.routes.shard_of(log, *shard));
        }
        let order: Vec<u16> = items.iter().map(|&(shard, _)| shard).collect();
        let mut groups = BTreeMap::<u16, Vec<I>>::new();
        for (shard, item) in items {
            groups.entry(shard).or_default().push(item);
        }
        let local = groups.remove(&self.index);
        let mut replies = Vec::new();
        for (shard, group) in groups {
            let start = move |broker: Rc<Broker>| work(&broker, group);
            replies.push((shard, self.shared.send(shard, start).await));
        }
        drop(pass);
        let mut answers = BTreeMap::new();
        if let Some(group) = local {
            answers.insert(self.index, work(self, group).await.into_iter());
        }
        for (shard, reply) in replies {
            answers.insert(shard, reply.await.unwrap_or_default().into_iter());
        }
        let mut next = |shard| answers.get_mut(&shard).and_then(Iterator::next);
        order.into_iter().map(|shard| next(shard).unwrap_or_else(|| Err(stopped()))).collect()
    }
}
