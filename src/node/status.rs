//! One snapshot of the running node.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use super::Node;
use crate::stats::{Counter, Event, Latency, LatencySummary};
use crate::wire;

#[derive(Serialize, Deserialize)]
pub struct Status {
    pub version: String,
    pub cluster_id: String,
    pub uptime_s: u64,
    pub io: String,
    pub listeners: Vec<SocketAddr>,
    pub topics: usize,
    pub partitions: usize,
    /// Held by requests and replies.
    pub request_bytes: usize,
    pub disks: Vec<DiskStatus>,
    /// Since start, over all shards.
    pub counters: BTreeMap<String, u64>,
    pub shards: Vec<BTreeMap<String, u64>>,
    pub requests: BTreeMap<String, LatencySummary>,
    pub sync_latency: LatencySummary,
    /// Oldest first.
    pub events: Vec<Event>,
}

#[derive(Serialize, Deserialize)]
pub struct DiskStatus {
    pub path: String,
    pub failed: bool,
    pub open_segments: usize,
    pub mapped_indexes: usize,
}

impl Node {
    pub(super) fn status(&self) -> Status {
        let (shared, stats) = (&self.shared, &self.shared.stats);
        let counters = |value: &dyn Fn(Counter) -> u64| {
            Counter::ALL
                .iter()
                .map(|&counter| (counter.name().to_owned(), value(counter)))
                .collect()
        };
        let request = |api: &wire::api::Api| {
            (
                api.name.to_owned(),
                Latency::summary(stats.iter().map(|shard| shard.requests(api.key as i16))),
            )
        };
        let disk = |store: &std::sync::Arc<crate::log::Store>| {
            let (open_segments, mapped_indexes) = store.files.counts();
            let path = store.fs.root().display().to_string();
            DiskStatus { path, failed: store.has_failed(), open_segments, mapped_indexes }
        };
        let mut events: Vec<_> = stats.iter().flat_map(|shard| shard.events()).collect();
        events.sort_by_key(|event| event.time_ms);
        let catalog = shared.catalog.load();
        Status {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            cluster_id: shared.cluster_id.clone(),
            uptime_s: self.started.elapsed().as_secs(),
            io: self.io_name().to_owned(),
            listeners: self.addresses.clone(),
            topics: catalog.topic_count(),
            partitions: catalog.partition_count(),
            request_bytes: shared.memory.used(),
            disks: shared.stores.iter().map(disk).collect(),
            counters: counters(&|counter| stats.iter().map(|shard| shard.get(counter)).sum()),
            shards: stats.iter().map(|shard| counters(&|counter| shard.get(counter))).collect(),
            requests: wire::api::SERVED.iter().map(request).collect(),
            sync_latency: Latency::summary(stats.iter().map(|shard| &shard.sync_latency)),
            events,
        }
    }
}
