//! `weirlog status`.

use std::io::{self, Write};
use std::path::PathBuf;

use bytesize::ByteSize;
use jiff::SignedDuration;

use super::socket::{PACKAGED_DATA, Socket};
use crate::broker::DiskState;
use crate::node::admin::{Request, SOCKET_NAME};
use crate::node::status::{
    CleanerStatus, Diagnosis, DiskStatus, DoorStatus, GroupStatus, Sample, Scope, Status,
    TransactionStatus,
};
use crate::stats::{Counter, LatencySummary};
use crate::text::{Escaped, counted};

/// The most findings, groups and events that the summary lists.
const LISTED_MAX: usize = 5;
/// The seconds over which rates are taken.
const WINDOW: usize = 10;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    socket: Socket,
    /// Print everything, as JSON
    #[arg(long)]
    json: bool,
    /// Pack status, history, config and the doctor's report into a .tar.gz, without secrets or records
    #[arg(long, value_name = "FILE", conflicts_with = "json")]
    bundle: Option<Option<PathBuf>>,
    /// Ask the broker of this directory, or read its history there if none runs
    #[arg(long, value_name = "DIR", requires = "bundle")]
    data_dir: Option<PathBuf>,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    if let Some(path) = args.bundle {
        // The package's broker has its socket elsewhere.
        let dir = args.data_dir.as_ref().filter(|dir| **dir != *PACKAGED_DATA);
        let socket = args.socket.socket.or(dir.map(|dir| dir.join(SOCKET_NAME)));
        return super::bundle::write(path, &Socket { socket }, args.data_dir.as_deref());
    }
    let scope =
        if args.json { Scope::everything() } else { Scope { groups: true, ..Scope::default() } };
    let status: Status = args.socket.ask(&Request::Status { scope })?;
    if args.json {
        return super::output::json(&status);
    }
    let mut out = io::stdout().lock();
    let disks = ("disks", status.disks.iter().map(disk).chain(dropped(&status)).collect());
    let sections = match &status.waiting {
        Some(why) => {
            vec![("weirlog", vec![format!("{}, NOT STARTED: {why}", status.version)]), disks]
        }
        None => vec![
            ("weirlog", vec![node(&status)]),
            ("attention", attention(&status)),
            ("traffic", traffic(&status)),
            ("doors", status.doors.iter().map(door).collect()),
            disks,
            ("uplinks", status.uplinks.iter().map(super::uplink::summary).collect()),
            ("copies", copies(&status)),
            ("cleaner", cleaner(&status.cleaner)),
            ("groups", groups(&status)),
            ("txns", transactions(&status)),
            ("security", security(&status)),
            ("config", config(&status)),
            ("events", events(&status)),
        ],
    };
    for (mut title, lines) in sections {
        for line in lines {
            writeln!(out, "{:11}{}", std::mem::take(&mut title), Escaped(line.as_bytes()))?;
        }
    }
    Ok(())
}

fn node(status: &Status) -> String {
    let listeners = Vec::from_iter(status.listeners.iter().map(ToString::to_string)).join(", ");
    let (up, shards) = (span(status.uptime_s as f64), counted(status.shards.len(), "shard"));
    format!("{}, up {up}, {shards} on {}, at {listeners}", status.version, status.io)
}

fn attention(status: &Status) -> Vec<String> {
    let listed = status.advice.iter().take(LISTED_MAX);
    let mut lines =
        Vec::from_iter(listed.map(|one| {
            format!("{}: {}", format!("{:?}", one.severity).to_lowercase(), one.finding)
        }));
    lines.push(match status.advice.len() {
        0 => "nothing".into(),
        found => format!("`weirlog doctor` explains {}", counted(found, "finding")),
    });
    lines
}

fn traffic(status: &Status) -> Vec<String> {
    let rate = |figure: fn(&Sample) -> f64| status.lately(WINDOW, figure);
    let flow = |bytes, records| format!("{}/s, {:.0} records/s", size(rate(bytes)), rate(records));
    let produce = status.apis.iter().find(|api| api.name == "Produce");
    let (process, totals) = (&status.process, &status.totals);
    vec![
        format!(
            "in {}{}",
            flow(|s| s.bytes_in, |s| s.records_in),
            produce.map(|api| slowest("produce", api.latency)).unwrap_or_default()
        ),
        format!("out {}", flow(|s| s.bytes_out, |s| s.records_out)),
        format!(
            "{:.1} requests/s, {:.1} errors/s, {} of {} connections",
            rate(|s| s.requests),
            rate(|s| s.errors),
            process.connections,
            process.connections_max
        ),
        format!(
            "{} stored in {}, {}",
            ByteSize(totals.stored_bytes),
            counted(totals.topics, "topic"),
            counted(totals.partitions, "partition")
        ),
    ]
}

fn disk(disk: &DiskStatus) -> String {
    let state = match disk.full_in_s {
        _ if disk.total_bytes == 0 && disk.file_system.is_none() => {
            let why = disk.trouble.as_ref().map(|why| format!(", {why}")).unwrap_or_default();
            return format!("{}: {}{why}", disk.path, disk.condition());
        }
        _ if disk.full || disk.state != DiskState::Online => format!("{}, ", disk.condition()),
        Some(seconds) => format!("full in {}, ", span(seconds as f64)),
        None => String::new(),
    };
    let [room, free, total] = [disk.room_bytes, disk.free_bytes, disk.total_bytes].map(ByteSize);
    let sync = slowest("sync", disk.sync);
    format!("{}: {state}room for {room}, {free} free of {total}{sync}", disk.path)
}

/// Nothing, on a node with one disk and no trouble.
fn copies(status: &Status) -> Vec<String> {
    let copies = &status.copies;
    if status.disks.len() < 2 && copies.offline == 0 {
        return Vec::new();
    }
    let (short, left) =
        (counted(copies.under_replicated, "partition"), ByteSize(copies.bytes_left));
    let mut lines = vec![format!(
        "{short} short of copies, {} offline, {} catching up with {left} to go",
        copies.offline, copies.catching_up
    )];
    lines.extend(copies.listed.iter().take(LISTED_MAX).map(|run| {
        let (done, total) = (ByteSize(run.done_bytes), ByteSize(run.total_bytes));
        format!("{}-{}: {done} of {total} copied to {}", run.topic, run.partition, run.to)
    }));
    let [scrubbed, mended] = [Counter::ScrubbedBytes, Counter::MendedBytes]
        .map(|counter| ByteSize(status.counter(counter)));
    lines.push(format!(
        "{scrubbed} scrubbed and {mended} mended since start, {} waiting for a scrub",
        copies.scrubs_left
    ));
    lines
}

fn dropped(status: &Status) -> Option<String> {
    let bytes = status.dropped_bytes();
    (bytes > 0).then(|| format!("{} of the oldest records dropped for room", ByteSize(bytes)))
}

fn cleaner(cleaner: &CleanerStatus) -> Vec<String> {
    let (queued, dirty) = (counted(cleaner.queued, "partition"), ByteSize(cleaner.dirty_bytes));
    let mut lines = vec![format!(
        "{dirty} not yet compacted, {queued} waiting, {} failing",
        cleaner.failing_partitions
    )];
    lines.extend(cleaner.running.iter().take(LISTED_MAX).map(|run| {
        let (done, total) = (ByteSize(run.done_bytes), ByteSize(run.total_bytes));
        format!("{}-{}: {done} of {total} done", run.topic, run.partition)
    }));
    let failing = cleaner.failing.iter().take(LISTED_MAX);
    lines.extend(
        failing.map(|one| format!("{}-{}: FAILING, {}", one.topic, one.partition, one.cause)),
    );
    lines
}

fn groups(status: &Status) -> Vec<String> {
    let is_behind = |group: &&GroupStatus| group.lag_records + group.deleted_unread_records > 0;
    let mut behind = Vec::from_iter(status.groups.iter().filter(is_behind));
    behind.sort_by(|a, b| b.lag_seconds.total_cmp(&a.lag_seconds));
    let (all, rebalancing) = (status.totals.groups, status.totals.groups_rebalancing);
    let summary = match all {
        0 => "none".into(),
        _ => format!("{all}, with {} lagging and {rebalancing} rebalancing", behind.len()),
    };
    std::iter::once(summary).chain(behind.into_iter().take(LISTED_MAX).map(group)).collect()
}

fn group(group: &GroupStatus) -> String {
    let (records, time) = (counted(group.lag_records as usize, "record"), span(group.lag_seconds));
    let why = match &group.diagnosis {
        Diagnosis::KeepingUp => "keeping up".into(),
        Diagnosis::CatchingUp => "catching up".into(),
        Diagnosis::NoMembers => "no members".into(),
        Diagnosis::Rebalancing => "rebalancing".into(),
        Diagnosis::Stuck(member) => format!("{member:.60} is stuck"),
        Diagnosis::SlowMember(member) => format!("{member:.60} is slow"),
        Diagnosis::AllMembersSlow => "all members are slow".into(),
        Diagnosis::BrokerBusy => "the broker is saturated".into(),
        Diagnosis::HeldBack(producer) => format!("held back by producer {producer}'s transaction"),
    };
    let mut line = format!("{:.60}: {records} and {time} behind, {why}", group.listing.id);
    if let Some(left) = group.unread_expires_seconds {
        line += &format!(", unread records expire in {}", span(left));
    }
    if group.deleted_unread_records > 0 {
        line += &format!(", {} deleted unread", group.deleted_unread_records);
    }
    line
}

fn transactions(status: &Status) -> Vec<String> {
    let all = &status.transactions;
    let summary = (all.ids > 0).then(|| {
        let (ids, held) =
            (counted(all.ids, "transactional id"), counted(all.groups_held_back, "group"));
        format!("{} open of {ids}, {held} held back", all.open)
    });
    summary.into_iter().chain(all.listed.iter().take(LISTED_MAX).map(transaction)).collect()
}

fn transaction(one: &TransactionStatus) -> String {
    let (age, partitions) = (span(one.age_seconds), counted(one.partition_count, "partition"));
    let mut line =
        format!("{:.60}: producer {}, open {age}, {partitions}", one.id, one.producer_id);
    if let Some(first) = one.holds_back.first() {
        line += &format!(", holds back {first:.60}");
    }
    if one.holds_back_count > 1 {
        line += &format!(" and {} more", one.holds_back_count - 1);
    }
    line
}

fn door(door: &DoorStatus) -> String {
    format!(
        "{} ({}): {}, {:.0} records/s, {} since start{}",
        door.protocol.name(),
        door.place(),
        counted(door.connections as usize, "connection"),
        door.records_rate,
        counted(door.records as usize, "record"),
        door.troubles(),
    )
}

fn security(status: &Status) -> Vec<String> {
    let all = &status.security;
    if !all.is_in_use() {
        return Vec::new();
    }
    let listeners = all.listeners.iter().map(|one| format!("{}: {}", one.address, one.describe()));
    let certificates = all.certificates.iter().map(|one| {
        let end = jiff::Timestamp::from_millisecond(one.expires_ms).unwrap_or_default();
        let state = if one.expires_ms < status.time_ms { "EXPIRED at" } else { "valid until" };
        format!("{}: {state} {end}", one.file)
    });
    let kept = [(all.users, "user"), (all.acls, "ACL"), (all.quotas, "quota")];
    let seen = [
        (Counter::Logins, "login"),
        (Counter::FailedLogins, "failed login"),
        (Counter::Denials, "denial"),
        (Counter::ThrottledRequests, "throttled request"),
    ];
    let seen = seen.map(|(counter, thing)| counted(status.counter(counter) as usize, thing));
    let totals = [
        kept.map(|(number, thing)| counted(number, thing)).join(", "),
        format!("since start: {}", seen.join(", ")),
    ];
    listeners.chain(certificates).chain(totals).collect()
}

fn config(status: &Status) -> Vec<String> {
    let config = &status.config;
    let file = config.file.as_deref().unwrap_or("no file");
    let mut lines = vec![format!("{file}, profile {}", config.profile)];
    lines.extend(config.error.iter().map(|error| format!("NOT IN EFFECT: {error}")));
    if !config.needs_restart.is_empty() {
        lines.push(format!("a restart is needed for {}", config.needs_restart.join(", ")));
    }
    lines
}

fn events(status: &Status) -> Vec<String> {
    let recent = &status.events[status.events.len().saturating_sub(LISTED_MAX)..];
    recent.iter().map(ToString::to_string).collect()
}

fn slowest(what: &str, latency: LatencySummary) -> String {
    match latency.count {
        0 => String::new(),
        _ => format!(", {what} p99 {:.1} ms", latency.p99_us as f64 / 1e3),
    }
}

fn size(bytes: f64) -> ByteSize {
    ByteSize(bytes as u64)
}

pub(super) fn span(seconds: f64) -> String {
    format!("{:#}", SignedDuration::from_secs(seconds as i64))
}
