//! What uplinks ask of the broker, from threads of their own, and what they hold back.

use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use futures_util::future::join_all;
use tokio::sync::watch;

use super::{AppendError, Broker, CATALOG_SHARD, ReadError, Shared, is_status_ring};
use crate::catalog::{Change, Mark, Notes, Topic, TopicRef, UplinkChange, Uplinks};
use crate::log::LogId;
use crate::shard::{Backlog, Copies, Damage, Hold, Onward, Shard, Stretch};
use crate::stats::{EventKind, wall_clock_ms};

/// Records that an uplink has not forwarded, and never will.
pub(super) struct Loss {
    uplink: Arc<str>,
    pub topic: Arc<Topic>,
    partition: i32,
    /// Unless its disk cannot tell.
    offsets: Option<Range<i64>>,
    epoch: i32,
    /// Where the uplink stood.
    mark: Option<Mark>,
}

/// A partition, and the offset before which its records are about to go.
pub(super) type Cut = (Arc<Topic>, i32, i64);

pub fn hold_at(mark: Option<Mark>) -> Hold {
    mark.map_or(Hold::default(), |Mark { epoch, offset, .. }| Hold { epoch, offset })
}

impl Shared {
    /// Tells of each change to the topics.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    /// It follows from the config and the catalog alone, so it is there before any uplink runs.
    pub(super) fn hold(&self, log: LogId) -> Option<Hold> {
        let (config, catalog) = (self.config.load(), self.catalog.load());
        let topic = catalog.by_id(log.topic).filter(|topic| !is_status_ring(&config, topic))?;
        let uplinks = config.uplinks.iter().filter(|uplink| topic.goes_by(uplink));
        uplinks
            .map(|uplink| hold_at(catalog.uplinks().mark(&uplink.name, log.topic, log.partition)))
            .reduce(|a, b| Hold { epoch: a.epoch.min(b.epoch), offset: a.offset.min(b.offset) })
    }

    pub async fn read_onward(
        &self,
        asked: Vec<(LogId, Onward)>,
    ) -> Vec<Result<Stretch, ReadError>> {
        self.ask_partitions(asked, Shard::read_onward).await
    }

    pub async fn backlogs(&self, asked: Vec<(LogId, Hold)>) -> Vec<Result<Backlog, ReadError>> {
        self.ask_partitions(asked, Shard::backlog).await
    }

    pub async fn damage(&self, log: LogId, from: Hold) -> Option<Damage> {
        self.ask_partitions(vec![(log, from)], Shard::damage).await.remove(0).ok()?
    }

    async fn ask_partitions<I, T, F>(
        &self,
        asked: Vec<(LogId, I)>,
        ask: impl Fn(Rc<Shard>, LogId, I) -> F + Copy + Send + 'static,
    ) -> Vec<Result<T, ReadError>>
    where
        I: Send + 'static,
        T: Send + 'static,
        F: Future<Output = Result<T, ReadError>> + 'static,
    {
        let (catalog, count) = (self.catalog.load_full(), asked.len());
        let place = |(log, item): (LogId, I)| {
            let placed = catalog.placement(log.topic, log.partition);
            (placed.map_or(CATALOG_SHARD, |placed| placed.shard), (log, item))
        };
        let items = Vec::from_iter(asked.into_iter().map(place));
        let Some(&(first, _)) = items.first() else { return Vec::new() };
        let work = move |broker: &Broker, items: Vec<(LogId, I)>| {
            join_all(items.into_iter().map(|(log, item)| ask(broker.shard.clone(), log, item)))
        };
        let reply =
            self.send(first, async move |broker: Rc<Broker>| broker.scatter(items, work).await);
        reply.await.await.unwrap_or_else(|_| (0..count).map(|_| Err(ReadError::Stopping)).collect())
    }

    /// When this returns they are durable, and retention may take what lies before them.
    pub async fn save_marks(
        &self,
        uplink: &Arc<str>,
        marks: Vec<(LogId, Mark)>,
    ) -> Result<(), AppendError> {
        let change = |marks: &[(LogId, Mark)]| Change::Uplink {
            to: UplinkChange::Marks {
                uplink: uplink.clone(),
                topic: marks[0].0.topic,
                marks: marks.iter().map(|&(log, mark)| (log.partition, mark)).collect(),
            },
        };
        let changes = Vec::from_iter(marks.chunk_by(|a, b| a.0.topic == b.0.topic).map(change));
        let save = async move |broker: Rc<Broker>| {
            let mut catalog = broker.admin().catalog.lock().await;
            // Were one damaged, the one before it would only send records again.
            broker.commit_as(Copies::One, &mut catalog, &changes, &[]).await
        };
        self.ask(CATALOG_SHARD, save).await??;
        let look = |shard: Rc<Shard>, log, _| {
            shard.look_again(log);
            std::future::ready(Ok(()))
        };
        self.ask_partitions(marks, look).await;
        Ok(())
    }

    pub async fn edit_notes(
        &self,
        uplink: &str,
        edit: impl FnOnce(&mut Notes) + Send + 'static,
    ) -> Result<(), AppendError> {
        let uplink = Arc::<str>::from(uplink);
        let save = async move |broker: Rc<Broker>| {
            let mut catalog = broker.admin().catalog.lock().await;
            let mut notes = broker.catalog().uplinks().notes(&uplink);
            edit(&mut notes);
            let change = Change::Uplink { to: UplinkChange::Notes { uplink, notes } };
            broker.commit(&mut catalog, &[change], &[]).await
        };
        self.ask(CATALOG_SHARD, save).await?
    }

    pub(super) async fn unforwarded(&self, cuts: &[Cut]) -> Vec<Loss> {
        let (config, catalog) = (self.config.load_full(), self.catalog.load_full());
        let mut losses = Vec::new();
        for uplink in &config.uplinks {
            let ours = Vec::from_iter(cuts.iter().filter(|(topic, ..)| topic.goes_by(uplink)));
            let mark = |topic: &Topic, partition| {
                catalog.uplinks().mark(&uplink.name, topic.id, partition)
            };
            let ask = |&&(ref topic, partition, _): &&Cut| {
                (LogId { topic: topic.id, partition }, hold_at(mark(topic, partition)))
            };
            let backlogs = self.backlogs(ours.iter().map(ask).collect()).await;
            for (&(ref topic, partition, end), backlog) in ours.into_iter().zip(backlogs) {
                let (offsets, epoch) = match backlog {
                    Ok(Backlog { offset, epoch, records, .. }) => {
                        (Some(offset..end.min(offset + records as i64)), epoch)
                    }
                    Err(ReadError::UnknownPartition) => continue,
                    Err(_) => (None, 0),
                };
                let mark = mark(topic, partition);
                let (uplink, topic) = (uplink.name.as_str().into(), topic.clone());
                losses.push(Loss { uplink, topic, partition, offsets, epoch, mark });
            }
        }
        losses.retain(|loss| !loss.offsets.as_ref().is_some_and(Range::is_empty));
        losses
    }

    pub(super) async fn unforwarded_in(&self, topics: &[TopicRef]) -> Vec<Loss> {
        let catalog = self.catalog.load_full();
        let find = |topic| catalog.named_by(topic);
        let whole = |topic: &Arc<Topic>| {
            Vec::from_iter(
                (0..topic.partition_count()).map(|index| (topic.clone(), index, i64::MAX)),
            )
        };
        let known =
            BTreeMap::from_iter(topics.iter().filter_map(find).map(|topic| (topic.id, topic)));
        self.unforwarded(&Vec::from_iter(known.into_values().flat_map(whole))).await
    }

    pub(super) async fn count_losses(
        &self,
        losses: Vec<Loss>,
        cause: &'static str,
    ) -> Result<(), AppendError> {
        if losses.is_empty() {
            return Ok(());
        }
        let count = async move |broker: Rc<Broker>| {
            let mut catalog = broker.admin().catalog.lock().await;
            let WriteOff { changes, events } = broker.write_off(losses, cause);
            events.iter().for_each(|event| broker.stats().report(EventKind::UplinkTrouble, event));
            broker.commit_as(Copies::Two, &mut catalog, &changes, &[]).await
        };
        self.ask(CATALOG_SHARD, count).await?
    }
}

pub(super) struct WriteOff {
    pub changes: Vec<Change>,
    pub events: Vec<String>,
}

impl Broker {
    /// Counts the records and moves the positions past them, so that none counts twice. The catalog
    /// must stay locked until that is committed. `cause` completes "will never go, as".
    pub(super) fn write_off(&self, losses: Vec<Loss>, cause: &str) -> WriteOff {
        let (changes, sums) = changes_for(losses, self.catalog().uplinks());
        let mut events = Vec::new();
        for ((uplink, topic), Sum { records, partitions }) in sums {
            let amounts = [
                (records > 0).then(|| format!("{records} record(s)")),
                (partitions > 0)
                    .then(|| format!("any backlog in {partitions} unreadable partition(s)")),
            ];
            let tell =
                |amount| format!("uplink {uplink}: {amount} of {topic} will never go, as {cause}");
            events.extend(amounts.into_iter().flatten().map(tell));
        }
        WriteOff { changes: changes.into_iter().map(|to| Change::Uplink { to }).collect(), events }
    }
}

#[derive(Default)]
struct Sum {
    records: u64,
    /// Whose records cannot be counted.
    partitions: u64,
}

/// By uplink and topic.
type Sums = BTreeMap<(Arc<str>, Arc<str>), Sum>;

fn changes_for(losses: Vec<Loss>, known: &Uplinks) -> (Vec<UplinkChange>, Sums) {
    let (mut changes, mut sums, mut notes) = (Vec::new(), Sums::new(), BTreeMap::new());
    for Loss { uplink, topic, partition, offsets, epoch, mark } in losses {
        let whose = (uplink.clone(), topic.name.clone());
        let Some(offsets) = offsets else {
            sums.entry(whose).or_default().partitions += 1;
            continue;
        };
        // It may have gone on meanwhile.
        let later = known.mark(&uplink, topic.id, partition).filter(|&now| Some(now) != mark);
        let records =
            offsets.end - later.map_or(offsets.start, |now| now.offset.max(offsets.start));
        let Ok(records @ 1..) = u64::try_from(records) else { continue };
        let target = later.or(mark).map_or(partition, |mark| mark.target);
        let past = Mark { epoch, offset: offsets.end, target, ..Mark::default() };
        let marks = vec![(partition, past)];
        changes.push(UplinkChange::Marks { uplink, topic: topic.id, marks });
        sums.entry(whose).or_default().records += records;
    }
    for ((uplink, _), sum) in &sums {
        let notes = notes.entry(uplink.clone()).or_insert_with(|| known.notes(uplink));
        notes.lose(sum.records, wall_clock_ms());
        notes.lost_partitions += sum.partitions;
    }
    let counts = notes.into_iter().map(|(uplink, notes)| UplinkChange::Notes { uplink, notes });
    (counts.chain(changes).collect(), sums)
}
