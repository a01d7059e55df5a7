//! The ways in which new settings let a topic lose records that the old ones would have kept.

use crate::catalog::Topic;
use crate::config::topic::{Settings, typed};
use crate::placement::Roster;

/// It compares what is in effect, so defaults and the cleanup policy count.
pub fn between(old: &Topic, new: &Topic, roster: &Roster) -> Vec<String> {
    let (was, is) = (&old.settings, &new.settings);
    let mut losses = Vec::from_iter(switches(was, is).map(String::from));
    let ms = |ms: i64| Some(ms.unsigned_abs());
    let if_compacted = |was, is| (ms(was), ms(is).filter(|_| new.settings.compact));
    // `None` is no limit.
    for (name, (was, is)) in [
        ("retention.ms", (was.retention_ms.and_then(ms), is.retention_ms.and_then(ms))),
        ("retention.bytes", (was.retention_bytes, is.retention_bytes)),
        ("delete.retention.ms", if_compacted(was.delete_retention_ms, is.delete_retention_ms)),
        (
            "min.compaction.lag.ms",
            if_compacted(was.min_compaction_lag_ms, is.min_compaction_lag_ms),
        ),
        ("min.insync.replicas", (Some(was.min_in_sync.into()), Some(is.min_in_sync.into()))),
        ("the number of copies", (Some(copies(old, roster)), Some(copies(new, roster)))),
    ] {
        let spell = |limit: u64| typed::spell(name, &limit.to_string());
        if let Some(is) = is.filter(|&is| was.is_none_or(|was| is < was)) {
            let was = was.map_or("forever".into(), spell);
            losses.push(format!("{name} falls from {was} to {}", spell(is)));
        }
    }
    losses
}

fn switches(was: &Settings, is: &Settings) -> impl Iterator<Item = &'static str> {
    // Each rule deletes some records before the other would, since a timestamp may lie either way.
    let ages_by_timestamp = |it: &Settings| it.retention_by_timestamp && !it.log_append_time;
    let is_aged_anew = was.retention_by_timestamp != is.retention_by_timestamp
        || ages_by_timestamp(was) != ages_by_timestamp(is);
    let all = [
        (is.compact && !was.compact, "compaction starts, and keeps only each key's latest record"),
        (is.delete && !was.delete, "retention starts to apply"),
        (
            is.drop_oldest && !was.drop_oldest,
            "the oldest records are dropped when the disk is full",
        ),
        (is_aged_anew && is.retention_ms.is_some(), "the age of records is judged by another time"),
        (is.unclean_election && !was.unclean_election, "a copy that lacks records may lead"),
    ];
    all.into_iter().filter_map(|(holds, effect)| holds.then_some(effect))
}

/// Pins to fewer disks leave fewer copies, whatever is asked for.
fn copies(topic: &Topic, roster: &Roster) -> u64 {
    let usable = roster.all_named(topic.pins()) & roster.active();
    let is_narrowed = !usable.is_empty() && !usable.covers(roster.disks());
    topic.copies().min(if is_narrowed { usable.len() } else { usize::MAX }) as u64
}
