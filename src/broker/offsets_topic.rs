//! Keeps `__consumer_offsets` up with the groups' state logs, each in the partition of its number.
//!
//! The topic is only a view, and costs nothing until a client asks for it. After a start or a
//! failure each partition is written anew, so it need not know how far it had come.

use std::convert::Infallible;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use uuid::Uuid;

use super::group_log::{GroupLog, Needs};
use super::logs::STATE_LOGS;
use super::{AppendError, Broker, Caller};
use crate::catalog::{NewTopic, OFFSETS_PARTITIONS, OFFSETS_TOPIC, Topic};
use crate::group::{Coordinator, FeedRecord};
use crate::record::{Builder, Codec};
use crate::stats::{EventKind, wall_clock_ms};

const _: () = assert!(OFFSETS_PARTITIONS == STATE_LOGS);

const BATCH_BYTES: usize = 256 << 10;
/// Between two writes, so that a stream of commits does not double its syncs.
const PAUSE: Duration = Duration::from_millis(200);
const RETRY: Duration = Duration::from_secs(10);
const FIRST_FILL_WAIT: Duration = Duration::from_secs(5);

impl Broker {
    /// Makes the topic, and waits a while for it to hold the offsets that there are.
    pub async fn open_offsets_topic(&self, caller: &Caller) {
        let created = self.create_topics(caller, vec![NewTopic::named(OFFSETS_TOPIC)], false).await;
        let Some(id) = created.iter().flatten().next().map(|topic| topic.id) else { return };
        let filled = move |broker: Rc<Broker>| async move {
            for log in broker.group_logs.values() {
                let _ = log.fed.subscribe().wait_for(|&fed| fed == id).await;
            }
        };
        self.shared.ask_each_shard(move |broker| timeout(FIRST_FILL_WAIT, filled(broker))).await;
    }
}

pub(super) struct Feeder {
    pub broker: Rc<Broker>,
    pub log: Rc<GroupLog>,
    pub partition: i32,
}

impl Feeder {
    pub async fn run(self) {
        let mut changes = self.broker.shared.changes();
        loop {
            changes.mark_unchanged();
            let catalog = self.broker.catalog();
            let topic = catalog.by_name(OFFSETS_TOPIC).filter(|topic| topic.is_internal());
            let id = topic.map(|topic| topic.id);
            drop(catalog);
            let Some(id) = id else {
                let _ = changes.changed().await;
                continue;
            };
            let Err(error) = self.follow(id, &mut changes).await;
            let _ = self.log.change(&self.broker, Needs::NOTHING, |groups, _| groups.end_feed());
            if self.topic(id).is_err() {
                continue;
            }
            if error != AppendError::Stopping {
                let message = format_args!("topic {OFFSETS_TOPIC} lags behind the groups: {error}");
                self.broker.stats().report(EventKind::Refused, message);
            }
            sleep(RETRY).await;
        }
    }

    async fn follow(
        &self,
        id: Uuid,
        changes: &mut watch::Receiver<()>,
    ) -> Result<Infallible, AppendError> {
        let start = self.write(id, self.take(Coordinator::begin_feed).await?).await?;
        // What came before may hold offsets whose deletion was never written.
        let cut = vec![(self.topic(id)?, self.partition, start)];
        self.broker.move_starts(cut, true).await.remove(0)?;
        self.log.fed.send_replace(id);
        loop {
            tokio::select! {
                biased;
                () = self.log.news.notified() => {}
                _ = changes.changed() => {}
            }
            self.topic(id)?;
            if self.write(id, self.take(|_| ()).await?).await?.is_some() {
                sleep(PAUSE).await;
            }
        }
    }

    fn topic(&self, id: Uuid) -> Result<Arc<Topic>, AppendError> {
        self.broker.catalog().by_id(id).cloned().ok_or(AppendError::UnknownPartition)
    }

    /// Returns once what the records tell is durable.
    async fn take(&self, first: fn(&mut Coordinator)) -> Result<Vec<FeedRecord>, AppendError> {
        let (records, commit) = self.log.change(&self.broker, Needs::READ_ALL, |groups, env| {
            first(groups);
            groups.take_feed(&env)
        })?;
        commit.await.map(|()| records)
    }

    /// Returns the offset of the first record. They are refused whenever a producer's would be.
    async fn write(&self, id: Uuid, records: Vec<FeedRecord>) -> Result<Option<i64>, AppendError> {
        let (mut records, caller, mut first) = (records.into_iter(), Caller::internal(), None);
        while !records.as_slice().is_empty() {
            let (mut batch, now_ms, topic) =
                (Builder::new(Codec::None), wall_clock_ms(), self.topic(id)?);
            while batch.plain_bytes() < BATCH_BYTES
                && let Some(record) = records.next()
            {
                batch.push(now_ms, Some(&record.key()), record.value.as_deref(), &[]);
            }
            let mut appending = self.broker.begin_append(&caller, 1);
            appending.add(&topic, self.partition, batch.finish(), true).await;
            first.get_or_insert(appending.dispatch().await.await.remove(0)?.base_offset);
        }
        Ok(first)
    }
}
