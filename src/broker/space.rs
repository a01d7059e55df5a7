//! Watches a disk's budget, and drops the oldest records of the topics that have opted in.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytesize::ByteSize;
use futures_util::future::join_all;
use tokio::time::{sleep, timeout};

use super::{AppendError, Broker, Shared};
use crate::catalog::Topic;
use crate::log::Store;
use crate::shard::Droppable;
use crate::stats::{Counter, EventKind};

/// A disk that is in use, or full, is measured at least this often.
const PERIOD: Duration = Duration::from_secs(1);
const PERIOD_MIN: Duration = Duration::from_millis(10);

/// How long a question about space waits for a disk before it makes do with the last answer.
const MEASURING_TIME_MAX: Duration = Duration::from_millis(500);

impl Shared {
    /// Brings each budget up to date, since an idle disk is not measured.
    pub async fn measure_disks(&self) {
        let stores = self.stores();
        let up = stores.iter().filter(|store| !store.health.is_down());
        let _ = timeout(MEASURING_TIME_MAX, join_all(up.map(|store| store.budget.measured_anew())))
            .await;
    }
}

impl Broker {
    pub(super) async fn watch_space(self: Rc<Self>, store: Arc<Store>) {
        let (root, mut was_full, mut was_short) =
            (store.fs.root().display().to_string(), false, false);
        loop {
            let (measured, config, disks) =
                (store.clone(), self.config(), self.shared.stores.load().len().max(1));
            let measure = move || {
                let share = |limit: usize| (limit / disks).max(1);
                measured.files.set_limits(
                    share(config.limits.open_segments),
                    share(config.limits.index_maps),
                );
                measured.measure(&config.storage)
            };
            // If it fails, the last room stands and writes find out the rest.
            let _ = self.shard.io.on(&*store.fs).run(measure).await;
            let is_short = store.budget.is_short();
            if is_short && self.drop_oldest(&store).await {
                continue;
            }
            if !std::mem::replace(&mut was_short, is_short) && is_short {
                // Compaction may make room.
                self.shared.review_partitions().await;
            }

            let is_full = store.budget.room() <= 0;
            match (std::mem::replace(&mut was_full, is_full), is_full) {
                (false, true) => {
                    let message = format!(
                        "{root} takes no records until there is room: it has reached storage.keep_free or storage.max_size"
                    );
                    self.stats().report(EventKind::DiskFull, message);
                }
                (true, false) => {
                    self.stats().report(EventKind::Node, format_args!("{root} takes records again"))
                }
                _ => {}
            }
            sleep(PERIOD_MIN).await;
            let _ = timeout(PERIOD, store.budget.alarmed()).await;
            if !is_full {
                store.budget.used().await;
            }
        }
    }

    /// Returns whether it dropped anything.
    async fn drop_oldest(&self, store: &Store) -> bool {
        let (catalog, disk, room) = (self.catalog(), store.disk, store.budget.room());
        let enough = (store.budget.margin() as i64 * 2 - room.min(0)) as u64;
        if !catalog.topics().any(|topic| topic.settings.drop_oldest) {
            return false;
        }
        let list =
            move |broker: Rc<Broker>| async move { broker.shard.droppable(disk, 2 * enough).await };
        let found =
            Vec::from_iter(self.shared.ask_each_shard(list).await.into_iter().flatten().flatten());
        let bytes = bytes_to_drop(
            room,
            store.budget.margin(),
            found.iter().map(|segment| segment.bytes).sum(),
        );
        let chosen = choose(found, bytes);
        let known = chosen.iter().filter_map(|&(segment, bytes)| {
            Some((catalog.by_id(segment.log.topic)?, segment, bytes))
        });
        let known: Vec<_> = known.collect();
        let cut = |&(topic, last, _): &(&Arc<Topic>, Droppable, _)| {
            (topic.clone(), last.log.partition, last.end_offset)
        };
        let cuts = Vec::from_iter(known.iter().map(cut));
        let losses = self.shared.unforwarded(&cuts).await;
        // Counted first, so that no crash hides it. On a disk too full for that, the event must do.
        let counted = self.shared.count_losses(losses, "the disk was nearly full").await;
        if counted == Err(AppendError::Stopping) {
            return false;
        }
        let asked = cuts.into_iter().map(|(topic, partition, end)| (topic, partition, Some(end)));
        let results = self.move_starts(asked.collect(), true).await;
        let mut dropped = false;
        for ((topic, last, bytes), _) in
            known.iter().zip(results).filter(|(_, result)| result.is_ok())
        {
            self.stats().add(Counter::DroppedBytes, *bytes);
            let (name, partition, size, start) =
                (&topic.name, last.log.partition, ByteSize(*bytes), last.end_offset);
            let message = format!(
                "the disk is nearly full, so the oldest {size} of {name}-{partition} were dropped; it starts at offset {start}"
            );
            self.stats().report(EventKind::Dropped, message);
            dropped = true;
        }
        dropped
    }
}

/// Dropping starts with some room left, so that producers need not be refused first. Where other data
/// leaves little, that is at most a quarter of what these topics could have, or they would keep nothing.
fn bytes_to_drop(room: i64, margin: u64, droppable: u64) -> u64 {
    let margin = (margin as i64).min((droppable as i64 + room).max(4) / 4);
    if room < margin { (margin + margin / 4 - room) as u64 } else { 0 }
}

/// The oldest segments that free `bytes`: for each log the last of them, and the size of them all.
fn choose(mut segments: Vec<Droppable>, bytes: u64) -> Vec<(Droppable, u64)> {
    segments.sort_unstable();
    let (mut chosen, mut freed) = (BTreeMap::new(), 0);
    for segment in segments {
        if freed >= bytes {
            break;
        }
        freed += segment.bytes;
        if segment.last_arrival.is_some() {
            let (last, size) = chosen.entry(segment.log).or_insert((segment, 0));
            (*last, *size) = (segment, *size + segment.bytes);
        }
    }
    chosen.into_values().collect()
}
