//! Uplinks that are down, held or behind, and records that did not go as they should.

use super::{advice, size, span, worst_of};
use crate::node::status::Severity::{Critical, Hint, Warning};
use crate::node::status::{Advice, Status, UplinkStatus};
use crate::text::counted;

/// A change of leader, or a restart upstream, takes less.
const PATIENCE_SECONDS: f64 = 60.0;
const BEHIND_SECONDS: f64 = 900.0;
/// What has happened once is shown for this long.
const REMEMBERED_MS: i64 = 7 * 86_400_000;

pub fn find(status: &Status) -> Vec<Advice> {
    let apply = |rule: fn(&UplinkStatus, &Status) -> Option<Advice>| {
        let found = status
            .uplinks
            .iter()
            .filter_map(|one| Some((one.backlog_bytes as f64, rule(one, status)?)));
        worst_of(found)
    };
    [down, held, behind, lost, twin, restamped, unused].into_iter().flat_map(apply).collect()
}

/// Retention frees nothing of the backlog, so it grows until a disk is full.
fn backlog(one: &UplinkStatus, status: &Status) -> (String, bool) {
    let waiting = format!("{} wait", size(one.backlog_bytes as f64));
    let room: f64 = status.disks.iter().map(|disk| disk.room_bytes as f64).sum();
    match room / (one.in_rate - one.out_rate) {
        left if left >= 0.0 && left.is_finite() => {
            (format!("{waiting}, and the disks may be full in {}", span(left)), left < 86_400.0)
        }
        _ => (waiting, false),
    }
}

fn down(one: &UplinkStatus, status: &Status) -> Option<Advice> {
    let cause = one.last_error.as_ref().filter(|_| one.down_seconds >= PATIENCE_SECONDS)?;
    let (backlog, is_urgent) = backlog(one, status);
    Some(advice(
        "uplink_down",
        if is_urgent { Critical } else { Warning },
        format!("uplink {} has been down for {}", one.name, span(one.down_seconds)),
        format!("{cause}; {backlog}"),
        "see to the link or to the [[uplink]]; it goes on by itself. A topic with \
         weirlog.disk.full=drop_oldest gives up its oldest records before producers are refused",
    ))
}

fn held(one: &UplinkStatus, status: &Status) -> Option<Advice> {
    let age = |since_ms: i64| (status.time_ms - since_ms) as f64 / 1000.0;
    let is_lasting = |since_ms| one.down_seconds == 0.0 && age(since_ms) >= PATIENCE_SECONDS;
    let first = one.held.iter().find(|held| held.is_refused || is_lasting(held.since_ms))?;
    let (topic, partition) = (&first.topic, first.partition);
    let skip = format!("`weirlog uplink skip {topic} {partition} --uplink {}`", one.name);
    let remedy = match first.refused_offset {
        Some(_) if first.is_local => {
            format!("put a copy of the damaged file back, or give the records up with {skip}")
        }
        None if first.is_local => "see to its disk; `weirlog disk list` has the state".into(),
        Some(_) => format!(
            "change the upstream topic so that it takes the record (max.message.bytes, \
             cleanup.policy), or give the record up with {skip}"
        ),
        None => "see to the cause: the upstream topic must exist or be allowed to be created, and \
                 the user needs Read and Write on it. `weirlog reload` tries again at once"
            .into(),
    };
    Some(advice(
        "uplink_held",
        Warning,
        format!("uplink {} cannot forward {}", one.name, counted(one.held_partitions, "partition")),
        format!("{topic}-{partition}, for {}: {}", span(age(first.since_ms)), first.cause),
        remedy,
    ))
}

fn behind(one: &UplinkStatus, status: &Status) -> Option<Advice> {
    let is_losing = one.condition() == "up" && one.drain_seconds.is_none() && one.out_rate > 0.0;
    (is_losing && one.backlog_seconds >= BEHIND_SECONDS).then(|| {
        let (rates, (backlog, is_urgent)) =
            ([one.in_rate, one.out_rate].map(size), backlog(one, status));
        advice(
            "uplink_behind",
            if is_urgent { Critical } else { Warning },
            format!(
                "uplink {} is {} behind, and does not catch up",
                one.name,
                span(one.backlog_seconds)
            ),
            format!("{}/s arrive and {}/s go; {backlog}", rates[0], rates[1]),
            "raise its rate, set its compression to zstd, or put what matters most in its priority",
        )
    })
}

fn lost(one: &UplinkStatus, status: &Status) -> Option<Advice> {
    let ago_ms = Some(status.time_ms - one.lost_ms?).filter(|&ms| ms < REMEMBERED_MS)?;
    Some(advice(
        "uplink_lost",
        Warning,
        format!(
            "uplink {} has lost {}{}",
            one.name,
            counted(one.lost_records as usize, "record"),
            one.uncounted()
        ),
        format!(
            "the last {} ago, to a full disk, a deleted topic, damage or a skip",
            span(ago_ms as f64 / 1000.0)
        ),
        "the events name each topic. Against a full disk, add space or take \
         weirlog.disk.full=drop_oldest off the topic",
    ))
}

fn twin(one: &UplinkStatus, status: &Status) -> Option<Advice> {
    let ago_ms = Some(status.time_ms - one.twin_ms?).filter(|&ms| ms < REMEMBERED_MS)?;
    Some(advice(
        "uplink_twin",
        Warning,
        format!("another box has used the id of uplink {}", one.name),
        format!(
            "it took a new id {} ago. Nothing was skipped, but records that both had may have arrived twice",
            span(ago_ms as f64 / 1000.0)
        ),
        "after a restore from backup this is expected. Otherwise make images with an empty data \
         directory, and give each box its own prefix to keep their records apart",
    ))
}

fn restamped(one: &UplinkStatus, _: &Status) -> Option<Advice> {
    (one.restamped_records > 0).then(|| {
        advice(
            "uplink_timestamps",
            Hint,
            format!("uplink {} replaces timestamps that upstream would refuse", one.name),
            format!("{} since the start", counted(one.restamped_records as usize, "record")),
            "set the clock of the device, or of this box; the header weirlog.timestamp has the original",
        )
    })
}

fn unused(one: &UplinkStatus, status: &Status) -> Option<Advice> {
    (one.topics == 0 && status.totals.topics > 0).then(|| {
        advice(
            "uplink_unused",
            Hint,
            format!("uplink {} forwards no topic", one.name),
            format!("its topics match none of the {} here", status.totals.topics),
            "check their spelling; * stands for any text, and they are not regular expressions",
        )
    })
}
