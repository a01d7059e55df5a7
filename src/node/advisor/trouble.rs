//! What is wrong with the running node now.

use super::host::is_near;
use super::{Recent, advice, size, span, worst_of};
use crate::config::quoted;
use crate::node::status::Severity::{Critical, Warning};
use crate::node::status::{Advice, DiskStatus, KernelRates, Sample, Status};
use crate::stats::{Event, EventKind};
use crate::text::counted;

/// Longer than the monitor ever leaves the shards alone.
const SURVEY_STALE_S: u64 = 45;
const DAMAGE_SHOWN_MS: i64 = 24 * 3_600_000;
const LOSS_SHOWN_MS: i64 = 3_600_000;
pub const SATURATED_PERCENT: f64 = 90.0;
/// A commit loop always has a write in flight, so even a fast disk looks busy. Waiting tells.
pub const SATURATED_WAIT_MS: f64 = 20.0;

pub fn find(status: &Status, recent: &Recent, events: &[Event]) -> Vec<Advice> {
    let disks = || status.disks.iter();
    let mut all = worst_of(disks().filter_map(|disk| Some((0.0, disk_failed(disk, events)?))));
    all.extend(damage(status, events));
    all.extend(messages_lost(status, events));
    all.extend(shard_silent(status));
    all.extend(config_not_applied(status));
    all.extend(restart_needed(status));
    all.extend(connections(status));
    all.extend(memory(status));
    all.extend(worst_of(disks().filter_map(|disk| disk_saturated(disk, recent))));
    all.extend(shard_saturated(status, recent));
    all
}

fn disk_failed(disk: &DiskStatus, events: &[Event]) -> Option<Advice> {
    disk.failed.then(|| {
        let is_its = |event: &&Event| {
            event.kind == EventKind::DiskFailed && event.message.contains(&disk.path)
        };
        let plainly = || format!("a write or a sync failed on {}", quoted(&disk.path));
        advice(
            "disk_failed",
            Critical,
            "a disk has failed, and takes no writes",
            events.iter().find(is_its).map_or_else(plainly, |event| event.message.clone()),
            "read the kernel's log (dmesg), mend or replace the disk, and restart",
        )
    })
}

fn damage(status: &Status, events: &[Event]) -> Option<Advice> {
    let mut found = events.iter().filter(|event| {
        event.kind == EventKind::Damage && status.time_ms - event.time_ms < DAMAGE_SHOWN_MS
    });
    let latest = found.next_back()?;
    Some(advice(
        "damage",
        Critical,
        "stored data is damaged",
        format!("{}, the latest: {}", counted(found.count() + 1, "report"), latest.message),
        "check the disk (dmesg, smartctl). `weirlog disk scrub` mends what another copy has. \
         Otherwise move consumers past the damaged offsets; later records stay readable. With the \
         broker stopped, `weirlog verify --repair` sets the damage aside",
    ))
}

fn messages_lost(status: &Status, events: &[Event]) -> Option<Advice> {
    let latest = events.iter().rfind(|event| {
        event.kind == EventKind::Lost && status.time_ms - event.time_ms < LOSS_SHOWN_MS
    })?;
    let lost = status.doors.iter().map(|door| door.dropped as usize).sum();
    Some(advice(
        "messages_lost",
        Warning,
        format!("{} could be neither stored nor refused", counted(lost, "message")),
        format!("the latest: {}", latest.message),
        "remove that cause. Syslog over TCP and MQTT at QoS 1 can wait for the broker, while UDP \
         and QoS 0 cannot",
    ))
}

fn shard_silent(status: &Status) -> Option<Advice> {
    let silent_s =
        ((status.time_ms - status.surveyed_ms).max(0) as u64 / 1000).min(status.uptime_s);
    (silent_s >= SURVEY_STALE_S).then(|| {
        advice(
            "shard_silent",
            Critical,
            "a shard does not answer",
            format!("the figures of topics, groups and clients are {} old", span(silent_s as f64)),
            "look for a hung disk or a starved core (dmesg, top); restart if it lasts",
        )
    })
}

fn config_not_applied(status: &Status) -> Option<Advice> {
    Some(advice(
        "config_not_applied",
        Critical,
        "the config file is not in effect",
        status.config.error.as_ref()?,
        "mend the file; the last config that applied is still in use",
    ))
}

fn restart_needed(status: &Status) -> Option<Advice> {
    let keys = &status.config.needs_restart;
    (!keys.is_empty()).then(|| {
        advice(
            "restart_needed",
            Warning,
            "part of the config waits for a restart",
            format!("the file changes {}", keys.join(", ")),
            "restart the broker, or undo the change",
        )
    })
}

fn connections(status: &Status) -> Option<Advice> {
    let (open, most) = (status.process.connections, status.process.connections_max);
    is_near(open, most).then(|| {
        let (severity, finding) = if open >= most {
            (Critical, "connections are at their limit, and new clients are refused")
        } else {
            (Warning, "connections are near their limit")
        };
        advice(
            "connections",
            severity,
            finding,
            format!("{open} of {most} are open"),
            "raise limits.connections, and the limit on open files if that holds it down; \
             look for a client that leaks connections",
        )
    })
}

fn memory(status: &Status) -> Option<Advice> {
    // The other half is for tail buffers and fetch sessions, which give way by themselves.
    let (held, most) = (status.process.request_bytes, status.process.memory_limit / 2);
    is_near(held, most).then(|| {
        advice(
            "memory",
            Warning,
            "requests fill their memory, so clients are made to wait",
            format!("requests and replies hold {} of {}", size(held as f64), size(most as f64)),
            "raise limits.memory, unless the disk is slow or saturated: then that is the cause",
        )
    })
}

fn disk_saturated(disk: &DiskStatus, recent: &Recent) -> Option<(f64, Advice)> {
    let sustained = |figure: fn(&KernelRates) -> f64| {
        recent.sustained(|sample| {
            sample.rates_of(disk).and_then(|rates| rates.kernel.as_ref()).map_or(0.0, figure)
        })
    };
    let busy = sustained(|rates| rates.busy_percent);
    // By Little's law, which gives the await of iostat.
    let wait_ms =
        sustained(|rates| 1000.0 * rates.queue_depth / (rates.reads + rates.writes).max(1.0));
    (busy >= SATURATED_PERCENT && wait_ms >= SATURATED_WAIT_MS).then(|| {
        let operations = sustained(|rates| rates.reads + rates.writes);
        let bytes = size(sustained(|rates| rates.read_bytes + rates.written_bytes));
        let ours = size(recent.sustained(|sample| sample.rates_of(disk).map_or(0.0, |rates| rates.own_bytes)));
        let item = advice(
            "disk_saturated",
            Warning,
            format!("disk {} is saturated", disk.device.as_ref().unwrap_or(&disk.path)),
            format!(
                "{busy:.0}% busy, and each operation takes {wait_ms:.0} ms, at {operations:.0} IOPS \
                 and {bytes}/s; the broker writes {ours}/s"
            ),
            "set compression.type in producers and profile = \"throughput\" (or raise \
             storage.commit_delay); move other programs off this disk, or use a faster one",
        );
        (wait_ms, item)
    })
}

fn shard_saturated(status: &Status, recent: &Recent) -> Option<Advice> {
    let load = |index: usize| {
        recent.sustained(|sample: &Sample| sample.cpu_percent.get(index).copied().unwrap_or(0.0))
    };
    let loads = Vec::from_iter((0..status.shards.len()).map(load));
    let (busiest, most) = loads.iter().enumerate().max_by(|a, b| a.1.total_cmp(b.1))?;
    let saturated = loads.iter().filter(|&&load| load >= SATURATED_PERCENT).count();
    (saturated > 0).then(|| {
        advice(
            "shard_saturated",
            Warning,
            format!("no CPU is left on {saturated} of {}", counted(loads.len(), "shard")),
            format!("the shard on core {} uses {most:.0}% of it", status.shards[busiest].core),
            "raise producers' linger.ms and batch.size; spread the load over more partitions and \
             connections; raise shards if cores are free",
        )
    })
}
