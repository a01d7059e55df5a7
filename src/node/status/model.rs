//! All that the dashboard shows. `weirlog status --json` prints exactly this. Rates are for each
//! second, and times of day are milliseconds since 1970.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{CopiesStatus, CopyStatus, DoorStatus, SecurityStatus};
use crate::broker::{ClientUsage, DiskState};
use crate::group::{GroupReport, Listing};
use crate::record::Codec;
use crate::stats::{Counter, Event, LatencySummary};

/// The parts of a [`Status`] that can be long, and which of them to send.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Scope {
    /// Only samples and events later than this.
    pub after_ms: i64,
    pub topics: bool,
    pub partitions_of: Choice,
    pub groups: bool,
    pub details_of: Choice,
    pub clients: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Choice {
    #[default]
    None,
    One(String),
    All,
}

impl Scope {
    /// None of them, and no samples or events.
    pub fn brief() -> Scope {
        Scope { after_ms: i64::MAX, ..Scope::default() }
    }

    pub fn everything() -> Scope {
        let (partitions_of, details_of) = (Choice::All, Choice::All);
        Scope { after_ms: 0, topics: true, partitions_of, groups: true, details_of, clients: true }
    }
}

impl Choice {
    pub fn includes(&self, name: &str) -> bool {
        matches!(self, Choice::All) || matches!(self, Choice::One(chosen) if chosen == name)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Status {
    pub version: String,
    pub cluster_id: String,
    pub pid: u32,
    pub time_ms: i64,
    pub uptime_s: u64,
    /// Why it has not started. It then has only its disks and its advice.
    pub waiting: Option<String>,
    /// `io_uring` or `threads`.
    pub io: String,
    /// Why io_uring is not used, unless that was chosen.
    pub uring_refusal: Option<String>,
    /// For Kafka's protocol.
    pub listeners: Vec<SocketAddr>,
    /// For the others.
    #[serde(default)]
    pub doors: Vec<DoorStatus>,
    pub security: SecurityStatus,
    pub metrics_address: Option<SocketAddr>,
    pub config: ConfigStatus,
    pub process: ProcessStatus,
    pub totals: Totals,
    /// Since start, over all shards.
    pub counters: BTreeMap<String, u64>,
    pub shards: Vec<ShardStatus>,
    pub apis: Vec<ApiStatus>,
    /// By number, and then the directories that are not in use.
    pub disks: Vec<DiskStatus>,
    pub witness: Option<WitnessStatus>,
    /// The most urgent first.
    pub advice: Vec<Advice>,
    /// One for each second of the last ten minutes, oldest first.
    pub history: Vec<Sample>,
    /// Oldest first.
    pub events: Vec<Event>,
    /// The shards are asked for the rest, as often as is cheap. A hung shard leaves this behind.
    pub surveyed_ms: i64,
    #[serde(default)]
    pub uplinks: Vec<super::UplinkStatus>,
    pub copies: CopiesStatus,
    pub cleaner: CleanerStatus,
    pub transactions: TransactionsStatus,
    /// By name.
    pub topics: Vec<TopicStatus>,
    /// By topic and index.
    pub partitions: Vec<PartitionStatus>,
    /// By id.
    pub groups: Vec<GroupStatus>,
    pub group_details: Vec<GroupReport>,
    /// Open connections, and the last few that closed.
    pub clients: Vec<ClientStatus>,
}

impl Status {
    /// Deleted since start from topics that drop their oldest records when the disk is full.
    pub fn dropped_bytes(&self) -> u64 {
        self.counter(Counter::DroppedBytes)
    }

    pub fn counter(&self, counter: Counter) -> u64 {
        self.counters.get(counter.name()).copied().unwrap_or(0)
    }

    /// The mean of a figure over the last `seconds` of the history.
    pub fn lately(&self, seconds: usize, figure: impl Fn(&Sample) -> f64) -> f64 {
        let samples = &self.history[self.history.len().saturating_sub(seconds)..];
        samples.iter().fold(0.0, |sum, sample| sum + figure(sample)) / samples.len().max(1) as f64
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ConfigStatus {
    pub file: Option<String>,
    pub profile: String,
    pub applied_ms: i64,
    /// Why the file as it now stands is not in effect.
    pub error: Option<String>,
    /// Keys that the file changes and that only a restart applies.
    pub needs_restart: Vec<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ProcessStatus {
    pub resident_bytes: u64,
    /// Held by requests and replies.
    pub request_bytes: u64,
    pub memory_limit: u64,
    /// Lines of `/proc/PID/maps`, against `vm.max_map_count`.
    pub maps: u64,
    pub maps_max: u64,
    pub descriptors: u64,
    pub descriptors_max: u64,
    pub connections: u64,
    pub connections_max: u64,
    pub clock_synchronised: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Totals {
    pub topics: usize,
    pub partitions: usize,
    pub stored_bytes: u64,
    pub groups: usize,
    pub groups_rebalancing: usize,
    pub lag_records: i64,
    /// The worst of any partition, and its group.
    pub lag_seconds: f64,
    pub most_lagging: Option<String>,
}

/// One second of the whole node.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Sample {
    pub time_ms: i64,
    pub bytes_in: f64,
    pub records_in: f64,
    pub bytes_out: f64,
    pub records_out: f64,
    pub requests: f64,
    pub errors: f64,
    pub produce: LatencySummary,
    pub sync: LatencySummary,
    /// Those that ended in this second.
    pub rebalances: u64,
    /// As of the last survey.
    pub lag_records: i64,
    pub lag_seconds: f64,
    pub maps: u64,
    /// Of one core, for each shard.
    pub cpu_percent: Vec<f64>,
    /// For each disk that was in use.
    pub disks: Vec<DiskRates>,
}

impl Sample {
    pub fn rates_of(&self, disk: &DiskStatus) -> Option<&DiskRates> {
        self.disks.iter().find(|rates| Some(rates.number) == disk.number)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct DiskRates {
    pub number: usize,
    /// Journal rounds and segment writes, and their bytes.
    pub own_writes: f64,
    pub own_bytes: f64,
    pub sync: LatencySummary,
    /// `None` where the file system has no block device of its own.
    pub kernel: Option<KernelRates>,
}

/// What `iostat -x` shows, for all users of the device.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct KernelRates {
    pub reads: f64,
    pub writes: f64,
    pub flushes: f64,
    pub read_bytes: f64,
    pub written_bytes: f64,
    pub busy_percent: f64,
    pub queue_depth: f64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct DiskStatus {
    /// For life. A directory that is not in use has none.
    pub number: Option<usize>,
    pub path: String,
    pub state: DiskState,
    /// Why it is not in use, or why copying onto it fails.
    pub trouble: Option<String>,
    pub device: Option<String>,
    /// What fails as one: the whole of a partitioned device, or else the device.
    pub drive: Option<String>,
    pub file_system: Option<String>,
    pub failed: bool,
    /// It is refusing producers for want of space.
    pub full: bool,
    pub total_bytes: u64,
    pub free_bytes: u64,
    /// What producers may still write, under `storage.keep_free` and `storage.max_size`.
    pub room_bytes: u64,
    pub stored_bytes: u64,
    /// Until there is no room, at the rate of the last few minutes. `None` if it is not shrinking.
    pub full_in_s: Option<u64>,
    pub open_segments: usize,
    pub mapped_indexes: usize,
    /// Over the last ten seconds.
    pub sync: LatencySummary,
    /// Of partitions and state logs alike.
    pub copies_in_sync: usize,
    /// Wanted here, and not in sync.
    pub copies_arriving: usize,
    /// Still here, and no longer wanted.
    pub copies_leaving: usize,
    /// The partitions of which it has the only copy in sync.
    pub sole_copies: usize,
}

impl DiskStatus {
    /// Its state in a word, in capitals if it needs attention.
    pub fn condition(&self) -> &'static str {
        match self.state {
            DiskState::Online if self.full => "FULL",
            DiskState::Online => "online",
            DiskState::Draining => "draining",
            DiskState::Stalled => "STALLED",
            DiskState::Failed => "FAILED",
            DiskState::Missing => "MISSING",
            DiskState::Unused => "UNUSED",
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WitnessStatus {
    pub path: String,
    /// It is not while the node has only ever had one disk, or if it cannot be opened.
    pub in_use: bool,
    pub drive: Option<String>,
}

/// Compaction, over all shards.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct CleanerStatus {
    pub running: Vec<CleanerRun>,
    /// Partitions that are due, and wait for their turn.
    pub queued: usize,
    /// Written to compacted topics, and not yet compacted.
    pub dirty_bytes: u64,
    /// Partitions whose last compaction failed.
    pub failing_partitions: usize,
    /// The first 100 of those.
    pub failing: Vec<CleanerFailure>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct CleanerRun {
    pub topic: Arc<str>,
    pub partition: i32,
    /// A byte counts twice: as it is read for its key, and as it is rewritten.
    pub done_bytes: u64,
    pub total_bytes: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct CleanerFailure {
    pub topic: Arc<str>,
    pub partition: i32,
    pub cause: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TransactionsStatus {
    /// The transactional ids that the broker knows, and those with a transaction that is not over.
    pub ids: usize,
    pub open: usize,
    pub oldest_seconds: f64,
    pub groups_held_back: usize,
    /// The 100 oldest, oldest first. They come with the groups.
    pub listed: Vec<TransactionStatus>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TransactionStatus {
    pub id: String,
    pub producer_id: i64,
    pub epoch: i16,
    /// As Kafka names it.
    pub state: String,
    pub age_seconds: f64,
    pub timeout_seconds: f64,
    /// The first 20, each as its topic and index.
    pub partitions: Vec<(Arc<str>, i32)>,
    pub partition_count: usize,
    /// The first 20 of the groups that have read up to it.
    pub holds_back: Vec<String>,
    pub holds_back_count: usize,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ShardStatus {
    pub core: usize,
    pub partitions: usize,
    pub connections: u64,
    /// Over the last second.
    pub cpu_percent: f64,
    pub requests_rate: f64,
    pub bytes_in_rate: f64,
    pub bytes_out_rate: f64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ApiStatus {
    pub name: String,
    /// Since start.
    pub requests: u64,
    pub errors: u64,
    /// Over the last ten seconds. Latency includes a fetch's or a join's wait.
    pub requests_rate: f64,
    pub errors_rate: f64,
    pub latency: LatencySummary,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TopicStatus {
    pub name: Arc<str>,
    pub partitions: usize,
    /// Of each partition: as asked, and the fewest that any has in sync.
    pub copies_asked: usize,
    pub copies_held: usize,
    pub under_replicated: usize,
    pub offline: usize,
    /// Its span of offsets, which includes those that compaction has removed.
    pub records: i64,
    pub size_bytes: u64,
    /// Of a compacted topic: what is not yet compacted.
    pub dirty_bytes: u64,
    pub records_rate: f64,
    pub bytes_rate: f64,
    /// Of what was written since start: bytes before compression for each byte stored.
    pub compression_ratio: Option<f64>,
    /// Its `compression.type`, unless that is `producer`.
    pub codec: Option<Codec>,
    /// Batches that came in another codec since start, and when one was last seen.
    pub recompressed_batches: u64,
    pub recompressed_ms: Option<i64>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct PartitionStatus {
    pub topic: Arc<str>,
    pub index: i32,
    pub core: usize,
    pub copies: Vec<CopyStatus>,
    /// No copy that has every record is on a disk that is up.
    pub offline: bool,
    pub start_offset: i64,
    pub end_offset: i64,
    pub size_bytes: u64,
    pub segments: usize,
    pub dirty_bytes: u64,
    pub records_rate: f64,
    pub bytes_rate: f64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GroupStatus {
    #[serde(flatten)]
    pub listing: Listing,
    pub members: usize,
    /// Those without a partition.
    pub idle_members: usize,
    pub partitions: usize,
    pub stuck_partitions: usize,
    pub lag_records: i64,
    pub lag_seconds: f64,
    /// `lag_records` every ten seconds, oldest first.
    pub lag_trend: Vec<i64>,
    pub produce_rate: f64,
    pub consume_rate: f64,
    pub catch_up_seconds: Option<f64>,
    /// Until retention deletes a record that the group has not read, in any partition.
    pub unread_expires_seconds: Option<f64>,
    /// Those where that is near, and the group will not have caught up by then.
    pub expiring_partitions: usize,
    /// Offsets that were deleted before the group read them.
    pub deleted_unread_records: i64,
    /// In the last ten minutes, as far as the group remembers.
    pub recent_rebalances: usize,
    pub diagnosis: Diagnosis,
}

/// Why a group is where it is.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Diagnosis {
    KeepingUp,
    CatchingUp,
    NoMembers,
    Rebalancing,
    /// Each of these two has the member's id.
    Stuck(String),
    SlowMember(String),
    AllMembersSlow,
    /// A shard or a disk is saturated.
    BrokerBusy,
    /// It waits for the open transaction of this producer id.
    HeldBack(i64),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ClientStatus {
    #[serde(flatten)]
    pub usage: ClientUsage,
    pub shard: usize,
    pub requests_rate: f64,
    pub batches_rate: f64,
    pub bytes_in_rate: f64,
    pub fetches_rate: f64,
    pub bytes_out_rate: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    Critical,
    Warning,
    Hint,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Advice {
    /// A fixed name for the kind of finding, such as `small_batches`.
    pub code: String,
    pub severity: Severity,
    /// One short line.
    pub finding: String,
    /// What was measured.
    pub evidence: String,
    /// The setting to change, or what else to do.
    pub remedy: String,
}

impl Advice {
    /// What may leave the machine.
    pub fn shareable_evidence(&self) -> String {
        match &*self.code {
            "messages_lost" | "config_not_applied" => {
                crate::stats::without_quotations(&self.evidence).into()
            }
            _ => self.evidence.clone(),
        }
    }
}
