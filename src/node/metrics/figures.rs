//! Which metrics there are, and what each means.

use std::collections::{BTreeMap, HashSet};

use procfs::DiskStat;
use serde::Serialize;

use super::exposition::{Labels, Page, label};
use crate::node::status::kernel::SECTOR_BYTES;
use crate::node::status::{DiskStatus, GroupStatus, Sample, ShardStatus, Status, TopicStatus};
use crate::stats::{Counter, Times};

/// How many topics, and how many groups, have series of their own.
const NAMES_MAX: usize = 1000;
/// The seconds over which a shard's use of its core is taken.
const CPU_WINDOW: usize = 15;

/// All that one page is made from.
pub struct Scrape {
    pub status: Status,
    /// For each shard.
    pub answering: Vec<bool>,
    /// By the API's name.
    pub requests: Vec<(&'static str, Times)>,
    pub syncs: Times,
    pub devices: Vec<DiskStat>,
}

/// A name, its help, and how to read it.
pub type Figure<T> = (&'static str, &'static str, fn(&T) -> f64);

#[rustfmt::skip]
const NODE: &[Figure<Status>] = &[
    ("uptime_seconds", "Time since the start.", |s| s.uptime_s as f64),
    ("config_in_effect", "0 while the config file is bad, and the last that applied is in use.", |s| s.config.error.is_none().into()),
    ("config_needs_restart", "1 if the config file has changes that only a restart applies.", |s| (!s.config.needs_restart.is_empty()).into()),
    ("clock_synchronised", "1 if the kernel says that its clock is synchronised.", |s| s.process.clock_synchronised.into()),
    ("resident_memory_bytes", "Memory that the process holds.", |s| s.process.resident_bytes as f64),
    ("request_memory_bytes", "Memory held by requests and replies.", |s| s.process.request_bytes as f64),
    ("memory_limit_bytes", "The setting limits.memory.", |s| s.process.memory_limit as f64),
    ("maps", "Memory maps of the process.", |s| s.process.maps as f64),
    ("maps_limit", "The kernel's vm.max_map_count.", |s| s.process.maps_max as f64),
    ("descriptors", "Open file descriptors.", |s| s.process.descriptors as f64),
    ("descriptors_limit", "The process's limit of file descriptors.", |s| s.process.descriptors_max as f64),
    ("connections", "Open client connections.", |s| s.process.connections as f64),
    ("connections_limit", "The setting limits.connections.", |s| s.process.connections_max as f64),
    ("users", "Users that have a password.", |s| s.security.users as f64),
    ("acls", "ACLs.", |s| s.security.acls as f64),
    ("quotas", "Client quotas.", |s| s.security.quotas as f64),
    ("topics", "Topics.", |s| s.totals.topics as f64),
    ("partitions", "Partitions over all topics.", |s| s.totals.partitions as f64),
    ("stored_bytes", "The size of all topics.", |s| s.totals.stored_bytes as f64),
    ("partitions_under_replicated", "Partitions with fewer copies in sync than they have been given disks.", |s| s.copies.under_replicated as f64),
    ("partitions_offline", "Partitions with no whole copy on a disk that is up.", |s| s.copies.offline as f64),
    ("copies_catching_up", "Copies of partitions that are being made, for a move or after a fault.", |s| s.copies.catching_up as f64),
    ("copies_lacking_bytes", "What those copies still lack.", |s| s.copies.bytes_left as f64),
    ("scrubs_left", "Copies that are being scrubbed, or wait for their turn.", |s| s.copies.scrubs_left as f64),
    ("groups", "Consumer groups.", |s| s.totals.groups as f64),
    ("groups_rebalancing", "Groups that are rebalancing.", |s| s.totals.groups_rebalancing as f64),
    ("lag_records", "Unread records over all groups.", |s| s.totals.lag_records as f64),
    ("lag_seconds", "How long the oldest unread record of any group has waited.", |s| s.totals.lag_seconds),
    ("transactional_ids", "Transactional ids that have not expired.", |s| s.transactions.ids as f64),
    ("transactions_open", "Transactions that are not over.", |s| s.transactions.open as f64),
    ("transaction_oldest_seconds", "How long the oldest of those has been open.", |s| s.transactions.oldest_seconds),
    ("groups_held_back", "Groups that have read up to an open transaction.", |s| s.transactions.groups_held_back as f64),
    ("cleaner_running_partitions", "Partitions that are being compacted.", |s| s.cleaner.running.len() as f64),
    ("cleaner_queued_partitions", "Partitions that are due for compaction, and wait.", |s| s.cleaner.queued as f64),
    ("cleaner_failing_partitions", "Partitions whose last compaction failed.", |s| s.cleaner.failing_partitions as f64),
    ("cleaner_dirty_bytes", "Bytes of compacted topics that are not yet compacted.", |s| s.cleaner.dirty_bytes as f64),
    ("cleaner_done_bytes", "The work that the running compactions have done.", |s| s.cleaner.running.iter().map(|run| run.done_bytes).sum::<u64>() as f64),
    ("cleaner_work_bytes", "All the work of the running compactions.", |s| s.cleaner.running.iter().map(|run| run.total_bytes).sum::<u64>() as f64),
];

#[rustfmt::skip]
const SHARD: &[Figure<ShardStatus>] = &[
    ("shard_partitions", "Partitions that the shard owns.", |s| s.partitions as f64),
    ("shard_connections", "Connections that the shard serves.", |s| s.connections as f64),
];

#[rustfmt::skip]
const DISK: &[Figure<DiskStatus>] = &[
    ("disk_up", "0 while the disk is stalled, failed or missing, or the directory is not in use.", |d| d.state.is_up().into()),
    ("disk_copies_in_sync", "Copies of partitions and state logs that are in sync on the disk.", |d| d.copies_in_sync as f64),
    ("disk_copies_arriving", "Copies that are wanted on the disk, and not in sync.", |d| d.copies_arriving as f64),
    ("disk_copies_leaving", "Copies that are on the disk, and no longer wanted there.", |d| d.copies_leaving as f64),
    ("disk_sole_copies", "Partitions of which the disk has the only copy in sync.", |d| d.sole_copies as f64),
    ("disk_failed", "1 if the disk has failed, and takes no writes until a restart.", |d| d.failed.into()),
    ("disk_full", "1 while producers are refused for want of space.", |d| d.full.into()),
];

/// A disk that is not open has none of these, so that no alert takes it for an empty one.
#[rustfmt::skip]
const OPEN_DISK: &[Figure<DiskStatus>] = &[
    ("disk_stored_bytes", "The size of all copies on the disk.", |d| d.stored_bytes as f64),
    ("disk_size_bytes", "The size of the file system.", |d| d.total_bytes as f64),
    ("disk_free_bytes", "Space that the broker can still use.", |d| d.free_bytes as f64),
    ("disk_room_bytes", "What producers may write before they are refused.", |d| d.room_bytes as f64),
    ("disk_open_segments", "Segment files that are open.", |d| d.open_segments as f64),
    ("disk_mapped_indexes", "Index files that are mapped.", |d| d.mapped_indexes as f64),
];

#[rustfmt::skip]
const DEVICE_COUNTERS: &[Figure<DiskStat>] = &[
    ("device_reads", "Reads that the disk's device completed, for any process.", |d| d.reads as f64),
    ("device_writes", "Writes that the disk's device completed, for any process.", |d| d.writes as f64),
    ("device_read_bytes", "Bytes of those reads.", |d| d.sectors_read as f64 * SECTOR_BYTES),
    ("device_written_bytes", "Bytes of those writes.", |d| d.sectors_written as f64 * SECTOR_BYTES),
    ("device_busy_seconds", "Time with I/O in progress. Its rate is the utilisation.", |d| d.time_in_progress as f64 / 1e3),
    ("device_queued_seconds", "Time summed over all I/O in progress. Its rate is the queue depth.", |d| d.weighted_time_in_progress as f64 / 1e3),
];

#[rustfmt::skip]
const TOPIC: &[Figure<TopicStatus>] = &[
    ("topic_partitions", "The topic's partitions.", |t| t.partitions as f64),
    ("topic_copies_asked", "The copies that the topic asks for, which may be more than there are disks.", |t| t.copies_asked as f64),
    ("topic_copies_held", "The fewest copies that any of its partitions has in sync.", |t| t.copies_held as f64),
    ("topic_records", "Offsets that the topic spans, with those that compaction has removed.", |t| t.records as f64),
    ("topic_size_bytes", "The topic's size.", |t| t.size_bytes as f64),
    ("topic_dirty_bytes", "Bytes of a compacted topic that are not yet compacted.", |t| t.dirty_bytes as f64),
    ("topic_records_per_second", "Records written to the topic lately.", |t| t.records_rate),
    ("topic_bytes_per_second", "Bytes written to the topic lately.", |t| t.bytes_rate),
];

#[rustfmt::skip]
const GROUP: &[Figure<GroupStatus>] = &[
    ("group_members", "The group's members.", |g| g.members as f64),
    ("group_idle_members", "Members without a partition.", |g| g.idle_members as f64),
    ("group_lag_records", "Records past the group's committed offsets.", |g| g.lag_records as f64),
    ("group_lag_seconds", "How long the group's oldest unread record has waited.", |g| g.lag_seconds),
    ("group_stuck_partitions", "Partitions whose owner has stayed at one offset for a minute.", |g| g.stuck_partitions as f64),
    ("group_recent_rebalances", "Rebalances in the last ten minutes.", |g| g.recent_rebalances as f64),
    ("group_expiring_partitions", "Partitions where retention will soon delete what the group has not read.", |g| g.expiring_partitions as f64),
    ("group_deleted_unread_records", "Records between the group's offsets and the starts of the logs.", |g| g.deleted_unread_records as f64),
];

fn meaning(counter: Counter) -> &'static str {
    use Counter::*;
    match counter {
        ConnectionsOpened => "Client connections that opened.",
        ConnectionsClosed => "Client connections that closed.",
        ConnectionsMovedIn => "Connections that came to the shard that they write to.",
        ConnectionsMovedOut => "Connections that left a shard for the one that they write to.",
        BatchesIn => "Batches that producers wrote.",
        RecordsIn => "Records that producers wrote.",
        BytesIn => "Bytes of the batches that producers wrote.",
        PlainBytesIn => "Bytes of those batches before compression.",
        RecordsOut => "Records sent to consumers.",
        BytesOut => "Bytes of the batches sent to consumers.",
        DuplicateBatches => "Retried batches that were stored already.",
        RefusedBatches => "Batches that were answered with an error.",
        RecompressedBatches => "Batches that were stored in another codec than they came in.",
        FailedReads => "Partitions that a fetch answered with an error.",
        WritevBytes => "Bytes sent from memory.",
        SendfileBytes => "Bytes sent by sendfile.",
        SpliceBytes => "Bytes sent by splice.",
        CheckedBytes => "Stored bytes whose checksums were checked before sending.",
        JournalRounds => "Synced writes to the journals.",
        JournalBytes => "Bytes written to the journals.",
        DirectCommits => "Commits that wrote and synced a partition's own segment.",
        SegmentWrites => "Writes to segments.",
        SegmentBytes => "Bytes written to segments.",
        UringWrites => "Writes through io_uring.",
        ThreadWrites => "Writes on I/O threads.",
        Checkpoints => "Checkpoints.",
        Compactions => "Compactions that finished.",
        FailedCompactions => "Compactions that failed.",
        CompactedRecords => "Records that compaction removed.",
        DeletedBytes => "Bytes of segments removed by retention, DeleteRecords or a full disk.",
        DroppedBytes => "Bytes dropped from topics that prefer that to a full disk.",
        CopiedBytes => "Bytes of segments copied from one disk to another.",
        ScrubbedBytes => "Bytes that scrubs have read and checked.",
        MendedBytes => "Damaged bytes that were mended from another copy.",
        DiskStalls => "Times that a disk has stalled.",
        Logins => "SASL logins that succeeded.",
        FailedLogins => "SASL logins and TLS handshakes that failed.",
        Denials => "Actions that no ACL allowed.",
        ThrottledRequests => "Requests after which a quota held their client back.",
        TlsBytes => "Bytes of replies sent over TLS.",
        Rebalances => "Rebalances that ended.",
        TransactionsCommitted => "Transactions that committed.",
        TransactionsAborted => "Transactions that were aborted.",
        TransactionTimeouts => "Transactions that were aborted because they timed out.",
        ShardMessages => "Messages that shards received.",
    }
}

impl Scrape {
    pub fn page(&self) -> Page {
        let (status, mut page) = (&self.status, Page::default());
        self.add_node(&mut page);
        self.add_security(&mut page);
        super::doors::add(&mut page, &self.status.doors);
        self.add_apis(&mut page);
        self.add_shards(&mut page);
        self.add_disks(&mut page);
        super::uplinks::add(&mut page, &status.uplinks);
        let topics = first(&status.topics, "topic", |t| &t.name, |t| t.size_bytes as f64);
        add_gauges(&mut page, TOPIC, &topics);
        let groups = first(&status.groups, "group", |g| &g.listing.id, |g| g.lag_records as f64);
        add_gauges(&mut page, GROUP, &groups);
        let help = "Until retention deletes a record that the group has not read, if it ever does.";
        let left = groups.iter().filter_map(|(l, g)| Some((l.clone(), g.unread_expires_seconds?)));
        page.gauges("group_unread_expires_seconds", help, left);
        page
    }

    fn add_node(&self, page: &mut Page) {
        let status = &self.status;
        let about = vec![
            ("version", status.version.clone()),
            ("cluster_id", status.cluster_id.clone()),
            ("io", status.io.clone()),
            ("profile", status.config.profile.clone()),
        ];
        page.gauges("info", "Always 1. Its labels describe the broker.", [(about, 1.0)]);
        add_gauges(page, NODE, &[(Labels::new(), status)]);
        for &counter in Counter::ALL {
            let count = status.counter(counter) as f64;
            page.counters(counter.name(), meaning(counter), [(Labels::new(), count)]);
        }
        let (mut findings, mut latest) = (BTreeMap::new(), BTreeMap::new());
        for advice in &status.advice {
            let labels = vec![("code", advice.code.clone()), ("severity", word(advice.severity))];
            *findings.entry(labels).or_default() += 1.0;
        }
        page.gauges("advice", "Findings that weirlog doctor explains.", findings);
        for event in &status.events {
            latest.insert(vec![("kind", word(event.kind))], event.time_ms as f64 / 1e3);
        }
        page.gauges("last_event_timestamp_seconds", "When such an event last happened.", latest);
    }

    fn add_security(&self, page: &mut Page) {
        let security = &self.status.security;
        let listeners = security.listeners.iter().map(|listener| {
            let labels = vec![
                ("address", listener.address.to_string()),
                ("tls", listener.tls.to_string()),
                ("client_certificates", listener.client_certificates.to_string()),
                ("sasl", listener.sasl.join(",")),
            ];
            (labels, 1.0)
        });
        page.gauges("listener_info", "Always 1. Its labels give the protection.", listeners);
        let ends = security.certificates.iter();
        let ends = ends.map(|it| (vec![("file", label(&it.file))], it.expires_ms as f64 / 1e3));
        let help = "When the first of the certificates in the file expires.";
        page.gauges("certificate_expiry_timestamp_seconds", help, ends);
    }

    fn add_apis(&self, page: &mut Page) {
        let (apis, named) = (|| self.status.apis.iter(), |name: &str| vec![("api", name.into())]);
        let requests = apis().map(|api| (named(&api.name), api.requests as f64));
        page.counters("requests", "Requests that were answered.", requests);
        let errors = apis().map(|api| (named(&api.name), api.errors as f64));
        page.counters("request_errors", "Replies that carried an error.", errors);
        let used = self.requests.iter().filter(|(_, times)| times.count() > 0);
        page.histograms(
            "request_duration_seconds",
            "From a whole request to its reply, with a fetch's or a join's wait.",
            used.map(|(name, times)| (named(name), times)),
        );
    }

    fn add_shards(&self, page: &mut Page) {
        let named = |shard: usize| vec![("shard", shard.to_string())];
        let answering = self.answering.iter().enumerate();
        let answering = answering.map(|(shard, &answers)| (named(shard), answers.into()));
        page.gauges("shard_up", "1 if the shard answers.", answering);
        let shards = self.status.shards.iter().enumerate();
        add_gauges(page, SHARD, &Vec::from_iter(shards.map(|(index, one)| (named(index), one))));
        let cpu = |shard: usize| {
            let percent = |sample: &Sample| sample.cpu_percent[shard];
            (named(shard), self.status.lately(CPU_WINDOW, percent) / 100.0)
        };
        let help = "The shard's use of its core over the last 15 seconds.";
        page.gauges("shard_cpu_ratio", help, (0..self.status.shards.len()).map(cpu));
    }

    fn add_disks(&self, page: &mut Page) {
        let disks = self.status.disks.iter().map(|disk| (vec![("disk", label(&disk.path))], disk));
        let disks = Vec::from_iter(disks);
        add_gauges(page, DISK, &disks);
        let with_state = |(labels, disk): &(Labels, &DiskStatus)| {
            ([&labels[..], &[("state", word(disk.state))]].concat(), 1.0)
        };
        page.gauges(
            "disk_state",
            "Always 1. Its label is the disk's state.",
            disks.iter().map(with_state),
        );
        let disks = Vec::from_iter(disks.into_iter().filter(|(_, disk)| disk.state.is_open()));
        add_gauges(page, OPEN_DISK, &disks);
        let device = |disk: &DiskStatus| {
            self.devices.iter().find(|device| Some(&device.name) == disk.device.as_ref())
        };
        for &(name, help, read) in DEVICE_COUNTERS {
            let series =
                disks.iter().filter_map(|(l, disk)| Some((l.clone(), read(device(disk)?))));
            page.counters(name, help, series);
        }
        let help = "From the start of a journal write until it is durable.";
        page.histograms("sync_duration_seconds", help, [(Labels::new(), &self.syncs)]);
    }
}

pub fn add_gauges<T>(page: &mut Page, figures: &[Figure<T>], items: &[(Labels, &T)]) {
    for &(name, help, read) in figures {
        page.gauges(name, help, items.iter().map(|(labels, item)| (labels.clone(), read(item))));
    }
}

/// The heaviest items, each with a label of its own.
fn first<'a, T>(
    items: &'a [T],
    key: &'static str,
    name: fn(&T) -> &str,
    weight: fn(&T) -> f64,
) -> Vec<(Labels, &'a T)> {
    let (mut items, mut seen) = (Vec::from_iter(items), HashSet::new());
    items.sort_by(|a, b| weight(b).total_cmp(&weight(a)));
    let labelled = items.into_iter().map(|item| (vec![(key, label(name(item)))], item));
    labelled.filter(|(labels, _)| seen.insert(labels.clone())).take(NAMES_MAX).collect()
}

/// A variant's name, as the JSON status spells it.
fn word(variant: impl Serialize) -> String {
    serde_json::json!(variant).as_str().unwrap_or_default().to_owned()
}
