//! The topic in which the node reports on itself.

use std::rc::Rc;

use futures_util::future::join_all;

use super::{AppendError, Broker, CATALOG_SHARD, Caller, Shared};
use crate::catalog::{NewTopic, Topic};
use crate::config::Config;
use crate::log::{LogId, Roll};
use crate::record::{self, Builder, Checked, Codec, Rules};
use crate::shard::Terms;
use crate::stats::wall_clock_ms;

/// All of it goes ahead of every other topic when a link returns, so it is small.
const SETTINGS: [(&str, &str); 3] =
    [("retention.bytes", "65536"), ("retention.ms", "604800000"), ("segment.bytes", "1048576")];
/// Retention goes by the segment, and `segment.bytes` cannot be this low.
const ROLL: Roll = Roll { bytes: 32 << 10, age_ms: 86_400_000 };

/// Whether it is the status topic, and has a size that no uplink may make it outgrow. A topic that
/// was there before and has no such bound keeps all its records for the uplink, like any other.
pub fn is_status_ring(config: &Config, topic: &Topic) -> bool {
    config.status.is_at(&topic.name)
        && topic.settings.delete
        && topic.settings.retention_bytes.is_some()
}

fn append(
    broker: &Broker,
    batches: Vec<(LogId, Checked)>,
) -> impl Future<Output = Vec<Result<(), AppendError>>> + use<> {
    let (shard, terms) =
        (&broker.shard, Terms { roll: ROLL, makes_room: false, min_in_sync: None });
    join_all(batches.into_iter().map(|(log, batch)| {
        let accepted =
            shard.partition(log).and_then(|it| shard.append(it, batch, terms, shard.now_ms()));
        async move { accepted?.1.await }
    }))
}

impl Shared {
    /// Makes the topic if need be. The record is the broker's own, so a full disk takes it.
    pub async fn write_status(&self, name: &str, key: &str, value: &[u8]) -> Result<(), String> {
        if self.catalog.load().by_name(name).is_none() {
            self.create_status_topic(name).await?;
        }
        let catalog = self.catalog.load_full();
        let topic = catalog.by_name(name).ok_or("it has just been deleted")?;
        let mut builder = Builder::new(Codec::None);
        builder.push(wall_clock_ms(), Some(key.as_bytes()), Some(value), &[]);
        let batch = record::validate(&builder.finish(), &Rules::unlimited());
        let batch = batch.map_err(|invalid| invalid.to_string())?;
        let (shard, log) = (topic.partitions[0].shard, LogId { topic: topic.id, partition: 0 });
        // The partition may be on its way to another shard.
        let route = async move |broker: Rc<Broker>| {
            broker.scatter_or(vec![(shard, (log, batch))], append, || AppendError::Stopping).await
        };
        self.ask(shard, route)
            .await
            .and_then(|mut appended| appended.remove(0))
            .map_err(|error| error.to_string())
    }

    async fn create_status_topic(&self, name: &str) -> Result<(), String> {
        let overrides = SETTINGS.map(|(key, value)| (key.to_owned(), value.to_owned())).into();
        let new = NewTopic { partitions: Some(1), overrides, ..NewTopic::named(name) };
        let create = async move |broker: Rc<Broker>| {
            broker.create_topics(&Caller::internal(), vec![new], false).await.remove(0)
        };
        let created = self.ask(CATALOG_SHARD, create).await.map_err(|error| error.to_string())?;
        created.map(drop).map_err(|error| error.to_string())
    }
}
