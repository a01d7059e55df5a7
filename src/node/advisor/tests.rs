//! Each rule on both sides of its threshold.

use std::time::Duration;

use super::*;
use crate::broker::ClientUsage;
use crate::group::{
    Cause, CauseKind, GroupReport, Kind, Listing, PartitionReport, Rebalance, State,
};
use crate::node::status::*;
use crate::record::Codec;
use crate::stats::{EventKind, LatencySummary};

const NOW_MS: i64 = 1_800_000_000_000;
const MIB: f64 = bytesize::MIB as f64;

/// A healthy node under a load that is high enough for any advice.
fn node() -> Status {
    let kernel = KernelRates {
        writes: 100.0,
        busy_percent: 100.0,
        queue_depth: 1.0,
        ..KernelRates::default()
    };
    let sample = Sample {
        records_in: 1e6,
        bytes_in: 1e9,
        requests: 1e5,
        cpu_percent: vec![50.0],
        disks: vec![DiskRates { kernel: Some(kernel), ..DiskRates::default() }],
        ..Sample::default()
    };
    let disk = DiskStatus {
        number: Some(0),
        file_system: Some("ext4".into()),
        total_bytes: 1000,
        free_bytes: 500,
        room_bytes: 450,
        sync: LatencySummary { count: 3, p50_us: 200, p99_us: 900 },
        ..DiskStatus::default()
    };
    let process = ProcessStatus {
        memory_limit: 2000,
        maps_max: 100_000,
        descriptors_max: 100_000,
        connections_max: 100,
        clock_synchronised: true,
        ..ProcessStatus::default()
    };
    Status {
        time_ms: NOW_MS,
        surveyed_ms: NOW_MS,
        uptime_s: 3600,
        process,
        shards: vec![ShardStatus::default()],
        disks: vec![disk],
        history: vec![sample; 10],
        ..Status::default()
    }
}

fn advice_after(change: impl FnOnce(&mut Status)) -> Vec<Advice> {
    let mut status = node();
    change(&mut status);
    [of_host(&status, &status.history.clone().into(), &status.events), of_workload(&status)]
        .concat()
}

fn codes_after(change: impl FnOnce(&mut Status)) -> String {
    Vec::from_iter(advice_after(change).into_iter().map(|advice| advice.code)).join(" ")
}

/// `good` gets no advice, and `bad` gets this one alone, which the manual lists.
#[track_caller]
fn edge<T>(code: &str, [good, bad]: [T; 2], set: impl Fn(&mut Status, T)) -> Advice {
    assert_eq!(codes_after(|status| set(status, good)), "");
    let [advice] = advice_after(|status| set(status, bad)).try_into().expect("one item");
    assert_eq!(advice.code, code);
    assert!(include_str!("../../../docs/tuning.md").contains(&format!("| `{code}` |")));
    advice
}

#[test]
fn the_host_is_checked() {
    edge("io_uring", [None, Some("EPERM".into())], |s, refusal| s.uring_refusal = refusal);
    edge("descriptors", [16_384, 16_383], |s, most| s.process.descriptors_max = most);
    edge("descriptors", [89_999, 90_000], |s, used| s.process.descriptors = used);
    edge("maps", [16_384, 16_383], |s, most| s.process.maps_max = most);
    edge("maps", [89_999, 90_000], |s, used| s.process.maps = used);
    edge("sync_latency", [19_999, 20_000], |s, us| s.disks[0].sync.p50_us = us);
    edge("sync_latency", [2, 3], |s, count| {
        s.disks[0].sync = LatencySummary { count, p50_us: 90_000, p99_us: 90_000 }
    });
    edge("free_space", [100, 99], |s, free| s.disks[0].free_bytes = free);
    edge("free_space", [21_600, 21_599], |s, left| s.disks[0].full_in_s = Some(left));
    edge("free_space", [299, 300], |s, up| (s.uptime_s, s.disks[0].full_in_s) = (up, Some(9)));
    edge("clock", [true, false], |s, is| s.process.clock_synchronised = is);
    let severities = ["tmpfs", "overlay", "nfs4", "fuse.sshfs", "vfat"].map(|kind| {
        edge("file_system", ["xfs", kind], |s, kind| s.disks[0].file_system = Some(kind.into()))
            .severity
    });
    assert_eq!(severities[..2], [Severity::Critical, Severity::Warning]);
}

#[test]
fn certificates_logins_and_keys_are_checked() {
    let ends_in = |status: &mut Status, ms: i64| {
        let (file, expires_ms) = ("cert.pem".into(), NOW_MS + ms);
        status.security.certificates.push(CertificateStatus { file, expires_ms });
    };
    let fortnight = 14 * 86_400_000;
    let severities = [fortnight - 1, 0, -1]
        .map(|left| edge("certificate_expiry", [fortnight, left], ends_in).severity);
    assert_eq!(severities, [Severity::Warning, Severity::Warning, Severity::Critical]);

    let listens = |status: &mut Status, (address, tls): (&str, bool)| {
        let (address, sasl) = (address.parse().unwrap(), vec!["PLAIN".into()]);
        status.security.listeners.push(Protection {
            address,
            tls,
            client_certificates: false,
            sasl,
        });
    };
    edge("sasl_without_tls", [("0.0.0.0:9092", true), ("0.0.0.0:9092", false)], listens);
    edge("sasl_without_tls", [("[::1]:9092", false), ("[::]:9092", false)], listens);
    edge("key_exposed", [vec![], vec!["key.pem".into()]], |s, all| s.security.exposed_keys = all);
}

#[test]
fn what_the_kernel_withholds_is_neither_passed_nor_advised_on() {
    let mut status = Status { disks: vec![DiskStatus::default()], ..Status::default() };
    status.process.descriptors_max = u64::MAX;
    let unknown = check_host(&status).into_iter().filter_map(|check| match check {
        Check::Unmeasured(reading) => Some(reading.code),
        _ => None,
    });
    assert_eq!(Vec::from_iter(unknown), ["maps", "file_system", "sync_latency", "free_space"]);
}

#[test]
fn trouble_is_named() {
    let damage = |age_ms| Event {
        kind: EventKind::Damage,
        message: "a bit".into(),
        time_ms: NOW_MS - age_ms,
        count: 1,
    };
    let critical = [
        edge("disk_failed", [false, true], |s, is| s.disks[0].failed = is),
        edge("disk_full", [false, true], |s, is| s.disks[0].full = is),
        edge("damage", [86_400_000, 86_399_999], |s, age| s.events.push(damage(age))),
        edge("shard_silent", [44_999, 45_000], |s, age| s.surveyed_ms -= age),
        edge("shard_silent", [44, 45], |s, up| (s.surveyed_ms, s.uptime_s) = (0, up)),
        edge("config_not_applied", [None, Some("line 3".into())], |s, error| {
            s.config.error = error
        }),
        edge("connections", [89, 100], |s, open| s.process.connections = open),
    ];
    assert!(critical.iter().all(|advice| advice.severity == Severity::Critical));
    let warnings = [
        edge("restart_needed", [vec![], vec!["shards".into()]], |s, keys| {
            s.config.needs_restart = keys
        }),
        edge("connections", [89, 90], |s, open| s.process.connections = open),
        edge("memory", [899, 900], |s, held| s.process.request_bytes = held),
    ];
    assert!(warnings.iter().all(|advice| advice.severity == Severity::Warning));
}

#[test]
fn disks_that_are_down_and_their_copies_are_named() {
    use crate::broker::DiskState::*;
    for (code, state) in
        [("disk_missing", Missing), ("disk_stalled", Stalled), ("disk_unused", Unused)]
    {
        edge(code, [Draining, state], |s, state| s.disks[0].state = state);
    }
    edge("copying_failing", [None, Some("it is full".into())], |s, why| s.disks[0].trouble = why);
    edge("under_replicated", [0, 1], |s, count| s.copies.under_replicated = count);
    let offline = edge("partitions_offline", [vec![], vec![("t".into(), 3)]], |s, listed| {
        (s.copies.offline, s.copies.offline_listed) = (listed.len(), listed)
    });
    assert!(offline.severity == Severity::Critical && offline.evidence.contains("t-3"));
}

#[test]
fn each_disk_and_the_witness_want_a_device_of_their_own() {
    let lay_out = |status: &mut Status, (drives, witness): (&[&str], Option<&str>)| {
        let disk = |(number, drive): (usize, &&str)| DiskStatus {
            number: Some(number),
            drive: Some(drive.to_string()),
            ..status.disks[0].clone()
        };
        status.disks = drives.iter().enumerate().map(disk).collect();
        status.witness = witness.map(|drive| WitnessStatus {
            path: "/w".into(),
            in_use: true,
            drive: Some(drive.into()),
        });
    };
    edge("shared_device", [(&["a", "b", "c"][..], None), (&["a", "b", "a"], None)], lay_out);
    edge("no_witness", [(&["a", "b"][..], Some("c")), (&["a", "b"], None)], lay_out);
    edge(
        "witness_on_data_disk",
        [(&["a", "b", "c"][..], Some("a")), (&["a", "b"], Some("b"))],
        lay_out,
    );
}

#[test]
fn saturation_must_last_and_a_disk_must_keep_its_users_waiting() {
    let disk = |status: &mut Status, (busy_percent, queue_depth)| {
        let rates =
            KernelRates { writes: 100.0, busy_percent, queue_depth, ..KernelRates::default() };
        status.history.iter_mut().for_each(|sample| sample.disks[0].kernel = Some(rates.clone()));
    };
    edge("disk_saturated", [(89.9, 9.0), (90.0, 9.0)], disk);
    edge("disk_saturated", [(100.0, 1.99), (100.0, 2.0)], disk);
    let cpu = |status: &mut Status, (seconds, percent): (usize, f64)| {
        status.history[..seconds].iter_mut().for_each(|sample| sample.cpu_percent[0] = percent);
    };
    edge("shard_saturated", [(10, 89.9), (10, 90.0)], cpu);
    edge("shard_saturated", [(5, 100.0), (6, 100.0)], cpu);
}

fn connect<'a>(status: &'a mut Status, id: &str) -> &'a mut ClientStatus {
    status.clients.push_mut(ClientStatus {
        usage: ClientUsage { id: id.into(), codec: Some(Codec::Lz4), ..ClientUsage::default() },
        shard: 0,
        requests_rate: 0.0,
        batches_rate: 0.0,
        bytes_in_rate: 0.0,
        fetches_rate: 0.0,
        bytes_out_rate: 0.0,
    })
}

/// So many connections, each with so many batches a second of so many bytes.
fn produce(status: &mut Status, (connections, rate, bytes): (usize, f64, f64)) {
    for _ in 0..connections {
        let client = connect(status, "sensor");
        (client.batches_rate, client.bytes_in_rate) = (rate, rate * bytes);
    }
}

fn fetch(status: &mut Status, (connections, rate, bytes): (usize, f64, f64)) {
    for _ in 0..connections {
        let client = connect(status, "reader");
        (client.fetches_rate, client.bytes_out_rate, client.usage.fetches) =
            (rate, rate * bytes, 100);
    }
}

#[test]
fn small_batches_and_tiny_fetches_matter_only_at_a_high_rate() {
    edge("small_batches", [(1, 999.0, 80.0), (1, 1000.0, 80.0)], produce);
    edge("small_batches", [(1, 5000.0, 1024.0), (1, 5000.0, 1023.0)], produce);
    edge("small_batches", [(1000, 99.0, 80.0), (1000, 100.0, 80.0)], produce);
    edge("small_batches", [5, 6], |status, seconds| {
        produce(status, (1, 5000.0, 80.0));
        status.history[seconds..].fill(Sample::default());
    });
    edge("small_batches", ["latency", "balanced"], |status, profile| {
        produce(status, (1, 5000.0, 80.0));
        status.config.profile = profile.into();
    });
    edge("tiny_fetches", [(1, 499.0, 80.0), (1, 500.0, 80.0)], fetch);
    edge("tiny_fetches", [(1, 5000.0, 1024.0), (1, 5000.0, 1023.0)], fetch);
    let early = edge("tiny_fetches", [(1000, 99.0, 80.0), (1000, 100.0, 80.0)], fetch);
    let empty = edge("tiny_fetches", [50, 51], |status, empty| {
        fetch(status, (1, 5000.0, 80.0));
        (status.config.profile, status.clients[0].usage.empty_fetches) = ("latency".into(), empty);
    });
    assert!(early.remedy.contains("fetch.min.bytes") && !empty.remedy.contains("fetch.min.bytes"));
}

#[test]
fn uncompressed_traffic_matters_only_when_it_is_large() {
    let send = |status: &mut Status, (codec, rate)| {
        produce(status, (2, 1.0, rate / 2.0));
        status.clients.iter_mut().for_each(|client| client.usage.codec = Some(codec));
    };
    edge("uncompressed", [(Codec::None, 4.99 * MIB), (Codec::None, 5.0 * MIB)], send);
    edge("uncompressed", [(Codec::Zstd, 99.0 * MIB), (Codec::None, 99.0 * MIB)], send);
}

#[test]
fn a_partition_is_hot_when_it_is_busy_and_its_siblings_are_not() {
    let load = |status: &mut Status, rates: &[(f64, f64)]| {
        let partition = |&(mib, records_rate): &(f64, f64)| PartitionStatus {
            bytes_rate: mib * MIB,
            records_rate,
            ..PartitionStatus::default()
        };
        status.partitions = rates.iter().map(partition).collect();
    };
    let idle = (0.0, 0.0);
    edge::<&[_]>("hot_partition", [&[idle, (1.99, 9.0)], &[idle, (2.0, 9.0)]], load);
    edge::<&[_]>("hot_partition", [&[idle, (0.1, 4999.0)], &[idle, (0.1, 5000.0)]], load);
    edge::<&[_]>("hot_partition", [&[(1.0, 9.0), (3.99, 9.0)], &[(1.0, 9.0), (4.0, 9.0)]], load);
    edge::<&[_]>("hot_partition", [&[(99.0, 9.0)], &[(99.0, 9.0), idle]], load);
}

#[test]
fn a_clock_is_wrong_when_ahead_or_never_set() {
    let skew = |status: &mut Status, ms| connect(status, "plc").usage.skew_ms = Some(ms);
    let year_ms = Duration::from_hours(365 * 24).as_millis() as i64;
    edge("client_clock", [59_999, 60_000], skew);
    edge("client_clock", [1 - year_ms, -year_ms], skew);
    edge("client_clock", [0, i64::MIN], skew);
    edge("client_clock", [60_000, 59_999], |status, age_ms| {
        skew(status, i64::MAX);
        status.clients[0].usage.closed_ms = Some(NOW_MS - age_ms);
    });
}

#[test]
fn a_thousand_devices_give_one_item_and_their_ids_stay_short_text() {
    let findings = |ids: i64| {
        advice_after(|status| {
            for n in 0..1000 {
                let id = format!("\x1b[2J{}{}", n % ids, "x".repeat(999));
                connect(status, &id).usage.skew_ms = Some(60_000 + n);
            }
        })
    };
    assert_eq!([1, 3, 4, 1000].map(|ids| findings(ids).len()), [1, 3, 1, 1]);
    let worst = findings(1000).remove(0).finding;
    assert!(worst.contains("[2J999x") && worst.ends_with("(and 999 more like it)"), "{worst}");
    assert!(worst.len() < 200 && !worst.contains('\x1b'));
}

fn add_group(
    status: &mut Status,
    members: usize,
    partitions: usize,
    diagnosis: Diagnosis,
    lag_seconds: f64,
) {
    let listing = Listing {
        id: "g".into(),
        kind: Kind::Classic,
        state: State::Stable,
        protocol_type: "consumer".into(),
    };
    let partition = |index: usize| PartitionReport {
        owner: index.checked_rem(members).map(|member| member.to_string()),
        committed: Some(7),
        lag_seconds: Some(lag_seconds),
        stuck: matches!(diagnosis, Diagnosis::Stuck(_)),
        ..PartitionReport::default()
    };
    status.group_details.push(GroupReport {
        listing: listing.clone(),
        members,
        roster: Vec::new(),
        partitions: (0..partitions).map(partition).collect(),
        rebalances: Vec::new(),
    });
    status.groups.push(GroupStatus {
        listing,
        members,
        idle_members: members.saturating_sub(partitions),
        partitions,
        stuck_partitions: 0,
        lag_records: 0,
        lag_seconds,
        lag_trend: Vec::new(),
        produce_rate: 0.0,
        consume_rate: 0.0,
        catch_up_seconds: None,
        unread_expires_seconds: None,
        expiring_partitions: 0,
        deleted_unread_records: 0,
        recent_rebalances: 0,
        diagnosis,
    });
}

fn rebalance(status: &mut Status, kinds: &[CauseKind], age_ms: i64) {
    status.group_details[0].rebalances.extend(kinds.iter().map(|&kind| Rebalance {
        time_ms: NOW_MS - age_ms,
        causes: vec![Cause { kind, subject: "m".into(), reason: None }],
        cause_count: 1,
        duration_ms: Some(0),
        paused_ms: 0,
        moved: Vec::new(),
        moved_count: 0,
    }));
}

#[test]
fn a_group_that_falls_behind_is_told_its_own_cause() {
    let slow = || Diagnosis::SlowMember("0".into());
    for (code, members, diagnosis) in [
        ("stuck_consumer", 1, Diagnosis::Stuck("0".into())),
        ("too_few_consumers", 1, slow()),
        ("too_few_consumers", 3, Diagnosis::AllMembersSlow),
        ("group_behind", 4, Diagnosis::AllMembersSlow),
        ("group_behind", 2, slow()),
        ("group_behind", 2, Diagnosis::BrokerBusy),
    ] {
        edge(code, [64.9, 65.0], |status, lag| {
            add_group(status, members, 4, diagnosis.clone(), lag)
        });
    }
    assert_eq!(codes_after(|status| add_group(status, 1, 4, Diagnosis::CatchingUp, 900.0)), "");
    edge("group_behind", [CauseKind::Left, CauseKind::MissedSession], |status, last| {
        add_group(status, 0, 4, Diagnosis::NoMembers, 900.0);
        rebalance(status, &[last], 900_000);
    });
    edge("group_behind", [None, Some("0".into())], |status, owner| {
        add_group(status, 2, 2, Diagnosis::AllMembersSlow, 0.0);
        let old = PartitionReport { owner, lag_seconds: Some(900.0), ..PartitionReport::default() };
        status.group_details[0].partitions[0] = old;
    });
}

#[test]
fn rebalances_matter_when_they_recur_and_are_forgotten_in_ten_minutes() {
    use CauseKind::{Joined, Left, MissedPollInterval, MissedSession};
    let history = |status: &mut Status, (members, kinds, age_ms): (usize, Vec<_>, i64)| {
        add_group(status, members, 99, Diagnosis::KeepingUp, 0.0);
        rebalance(status, &kinds, age_ms);
    };
    edge(
        "poll_interval",
        [600_000, 599_999].map(|age| (1, vec![MissedPollInterval], age)),
        history,
    );
    edge("session_timeout", [1, 2].map(|times| (1, vec![MissedSession; times], 0)), history);
    for (members, times) in [(1, [2, 3]), (4, [4, 5]), (50, [5, 6])] {
        edge(
            "member_churn",
            times.map(|times| (members, [Left, Joined].repeat(times), 0)),
            history,
        );
    }
    let scaled_up_then_down = [[Joined; 8], [Left; 8]].concat();
    assert_eq!(codes_after(|status| history(status, (1, scaled_up_then_down, 0))), "");
}

#[test]
fn consumers_are_idle_once_the_group_has_settled() {
    let staff = |status: &mut Status, (members, age_ms)| {
        add_group(status, members, 2, Diagnosis::KeepingUp, 0.0);
        rebalance(status, &[CauseKind::Joined], age_ms);
    };
    edge("idle_consumers", [(2, 10_000), (3, 10_000)], staff);
    edge("idle_consumers", [(3, 9999), (3, 10_000)], staff);
}

#[test]
fn a_full_or_filling_disk_is_told_of_retention_and_of_dropping() {
    for advice in [
        edge("disk_full", [false, true], |s, is| s.disks[0].full = is),
        edge("free_space", [None, Some(60)], |s, left| s.disks[0].full_in_s = left),
    ] {
        assert!(advice.evidence.contains("room for 450 B"), "{advice:?}");
        assert!(advice.remedy.contains("retention.bytes") && advice.remedy.contains("drop_oldest"));
    }
}

#[test]
fn failing_compaction_is_named_with_its_cause() {
    let advice = edge("compaction_failing", [0, 70], |status, count| {
        let failure = CleanerFailure { topic: "t".into(), partition: 3, cause: "a bit".into() };
        status.cleaner.failing_partitions = count;
        status.cleaner.failing = vec![failure; count.min(2)];
    });
    assert!(advice.finding.contains("70 partitions") && advice.evidence.starts_with("t-3: a bit"));
}

#[test]
fn unread_records_expire_when_their_end_is_near_and_the_group_is_too_slow() {
    let race = |status: &mut Status, (waited, left, needed): (f64, f64, Option<f64>)| {
        add_group(status, 0, 1, Diagnosis::NoMembers, waited);
        let partition = &mut status.group_details[0].partitions[0];
        (partition.unread_expires_seconds, partition.catch_up_seconds) = (Some(left), needed);
        partition.lag_records = Some(9);
    };
    edge("unread_expiring", [(1e6, 86_400.0, None), (1e6, 86_399.0, None)], race);
    edge("unread_expiring", [(30.0, 30.0, None), (31.0, 29.0, None)], race);
    edge("unread_expiring", [(1e6, 60.0, Some(60.0)), (1e6, 60.0, Some(61.0))], race);
    edge("unread_deleted", [0, 1], |status, count| {
        add_group(status, 1, 1, Diagnosis::KeepingUp, 0.0);
        status.group_details[0].partitions[0].deleted_unread_records = count;
    });
}

#[test]
fn recompression_is_forgotten_in_ten_minutes_or_with_the_setting() {
    let topic = |status: &mut Status, (codec, age_ms): (_, i64)| {
        let recompressed_ms = Some(NOW_MS - age_ms);
        status.topics.push(TopicStatus { codec, recompressed_ms, ..TopicStatus::default() });
    };
    let zstd = Some(Codec::Zstd);
    edge("recompression", [(zstd, 600_000), (zstd, 599_999)], topic);
    let advice = edge("recompression", [(None, 0), (zstd, 0)], topic);
    assert!(advice.remedy.contains("compression.type=zstd"));
}

#[test]
fn a_long_transaction_is_blamed_and_not_the_group_that_it_holds_back() {
    let open = |status: &mut Status, age_seconds, holds_back: Vec<String>| {
        let holds_back_count = holds_back.len();
        let one = TransactionStatus { age_seconds, holds_back_count, ..Default::default() };
        status.transactions.listed.push(TransactionStatus { holds_back, ..one });
    };
    let alone = edge("long_transaction", [64.9, 65.0], |status, age| open(status, age, vec![]));
    assert_eq!(alone.severity, Severity::Hint);
    let holding = edge("long_transaction", [64.9, 65.0], |status, age| {
        add_group(status, 1, 4, Diagnosis::HeldBack(0), 900.0);
        open(status, age, vec!["g".into()]);
    });
    assert_eq!(holding.severity, Severity::Warning);
    assert!(holding.evidence.contains("group \"g\" waits for it"), "{holding:?}");
}

#[test]
fn uplinks_are_watched() {
    fn uplink(status: &mut Status) -> &mut UplinkStatus {
        let last_error = Some("cannot connect".into());
        let usual =
            UplinkStatus { state: LinkState::Up, topics: 1, last_error, ..Default::default() };
        (status.uplinks, status.totals.topics) = (vec![usual], 1);
        &mut status.uplinks[0]
    }
    let held = |(is_refused, age_ms): (bool, i64)| HeldPartition {
        topic: "t".into(),
        partition: 0,
        cause: "why".into(),
        is_refused,
        is_local: false,
        refused_offset: None,
        refused_records: 0,
        since_ms: NOW_MS - age_ms,
    };
    let week_ago = [NOW_MS - 7 * 86_400_000, NOW_MS - 7 * 86_400_000 + 1];
    let down = edge("uplink_down", [59.0, 60.0], |s, seconds| uplink(s).down_seconds = seconds);
    assert_eq!(down.severity, Severity::Warning);
    let filling = edge("uplink_down", [0.0, 60.0], |s, seconds| {
        let one = uplink(s);
        (one.down_seconds, one.in_rate) = (seconds, 1.0);
    });
    assert!(filling.severity == Severity::Critical && filling.evidence.contains("full in 8 min"));
    edge("uplink_held", [(false, 59_999), (false, 60_000)], |s, how| {
        uplink(s).held = vec![held(how)]
    });
    edge("uplink_held", [(false, 0), (true, 0)], |s, how| uplink(s).held = vec![held(how)]);
    edge("uplink_behind", [899.0, 900.0], |s, seconds| {
        let one = uplink(s);
        (one.backlog_seconds, one.in_rate, one.out_rate) = (seconds, 2.0, 1.0);
    });
    edge("uplink_lost", week_ago, |s, time_ms| uplink(s).lost_ms = Some(time_ms));
    edge("uplink_twin", week_ago, |s, time_ms| uplink(s).twin_ms = Some(time_ms));
    edge("uplink_timestamps", [0, 1], |s, count| uplink(s).restamped_records = count);
    edge("uplink_unused", [1, 0], |s, count| uplink(s).topics = count);
}
