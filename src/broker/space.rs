//! Watches a disk's budget, and drops the oldest records of the topics that have opted in.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use bytesize::{ByteSize, MIB};
use tokio::time::{sleep, timeout};

use super::{Broker, Shared};
use crate::log::{DiskId, Store};
use crate::shard::Droppable;
use crate::stats::{Counter, EventKind};

/// A disk that is in use, or full, is measured at least this often.
const PERIOD: Duration = Duration::from_secs(1);
const PERIOD_MIN: Duration = Duration::from_millis(10);

/// Dropping starts with this much room left, so that producers need not be refused first.
fn margin(store: &Store) -> u64 {
    (store.budget.capacity() / 16).min(1024 * MIB)
}

impl Shared {
    /// Records are dropped by the segment, so on a small disk those that may be dropped are small.
    pub(super) fn droppable_segment_bytes(&self) -> u64 {
        self.stores
            .iter()
            .map(|store| (store.budget.capacity() / 64).max(MIB / 4))
            .min()
            .unwrap_or(MIB)
    }
}

impl Broker {
    pub(super) async fn watch_space(self: Rc<Self>, disk: DiskId) {
        let store = self.shared.stores[disk.0].clone();
        let (root, mut was_full) = (store.fs.root().display().to_string(), false);
        loop {
            let (measured, config) = (store.clone(), self.config());
            // If it fails, the last room stands and writes find out the rest.
            let _ = self.shard.io.run(move || measured.measure(&config.storage)).await;
            let shortfall = margin(&store) as i64 - store.budget.room();
            if shortfall > 0 && self.drop_oldest(disk, shortfall as u64 + margin(&store) / 4).await
            {
                continue;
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
    async fn drop_oldest(&self, disk: DiskId, bytes: u64) -> bool {
        let catalog = self.catalog();
        if !catalog.topics().any(|topic| topic.settings.drop_oldest) {
            return false;
        }
        let list =
            move |broker: Rc<Broker>| async move { broker.shard.droppable(disk, bytes).await };
        let found = self.shared.ask_each_shard(list).await.into_iter().flatten().flatten();
        let chosen = choose(found.collect(), bytes);
        let known = chosen.iter().filter_map(|&(segment, bytes)| {
            Some((catalog.by_id(segment.log.topic)?, segment, bytes))
        });
        let known: Vec<_> = known.collect();
        let asked = known
            .iter()
            .map(|&(topic, last, _)| (topic.clone(), last.log.partition, Some(last.end_offset)));
        let results = self.move_starts(asked.collect()).await;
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
