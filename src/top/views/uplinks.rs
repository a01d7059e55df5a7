//! Uplinks: their backlogs, and what holds them up.

use ratatui::prelude::*;

use super::Canvas;
use crate::node::status::{LinkState, UplinkStatus};
use crate::text::counted;
use crate::top::data::Data;
use crate::top::format::Unit::*;
use crate::top::look::*;
use crate::top::table::{Facts, Table, number, text};

const LISTED_MAX: usize = 10;

/// The uplink that is worst off. It takes no room on a node without one.
pub fn draw_worst(canvas: &mut Canvas) {
    let all = &canvas.data.status.uplinks;
    let badness = |one: &&UplinkStatus| {
        (one.state == LinkState::Down, one.held_partitions, one.backlog_bytes)
    };
    let Some(one) = all.iter().max_by_key(badness) else { return };
    let title = match all.len() {
        1 => "Uplink".into(),
        count => format!("Uplink {}, of {count}", one.name),
    };
    let mut facts = vec![("Backlog", backlog(one))];
    facts.extend(last_error(canvas.data, one).filter(|_| one.condition() != "up"));
    canvas.notice(
        &title,
        Span::styled(format!(" {} ", one.condition()), style(one).not_dim()),
        &facts,
    );
}

pub fn table(data: &Data) -> Option<Table<'_>> {
    let all = Some(&data.status.uplinks).filter(|all| !all.is_empty())?;
    let table = Table::of("Uplinks", all, |one| (&one.name, 0))
        .left("UPLINK", 8, |one| text(&one.name))
        .left("STATE", 6, |one| text(one.condition()).styled(style(one)))
        .right("BACKLOG", 8, |one| number(Bytes, one.backlog_bytes as f64))
        .right("OLDEST", 7, |one| number(Seconds, one.backlog_seconds))
        .right("DRAINS IN", 10, |one| number(Seconds, one.drain_seconds))
        .right("RATE", 10, |one| number(ByteRate, one.out_rate))
        .optional()
        .left("LAST ERROR", 12, |one| text(one.last_error.as_deref().unwrap_or_default()))
        .facts(|one| facts(data, one));
    Some(table.or_else(""))
}

fn style(one: &UplinkStatus) -> Style {
    match one.state {
        LinkState::Down => BAD,
        LinkState::Up if one.held_partitions == 0 => GOOD,
        _ => WARN,
    }
}

fn backlog(one: &UplinkStatus) -> String {
    if one.backlog_records == 0 {
        return "none".into();
    }
    let drains = |seconds| format!("drains in {}", Seconds.show(seconds));
    format!(
        "{}, the oldest for {}; {}",
        Bytes.show(one.backlog_bytes as f64),
        Seconds.show(one.backlog_seconds),
        one.drain_seconds.map_or("it does not shrink".into(), drains)
    )
}

fn last_error(data: &Data, one: &UplinkStatus) -> Option<(&'static str, String)> {
    let (error, time_ms) = one.last_error.as_ref().zip(one.last_error_ms)?;
    Some(("Error", format!("{} {error}", Clock.show(data.local(time_ms)))))
}

fn facts(data: &Data, one: &UplinkStatus) -> Facts {
    let records = |number: u64| counted(number as usize, "record");
    let id = one.id.as_ref().map_or("at least once".into(), |id| format!("exactly once as {id}"));
    let sent = format!(
        "{} ({}); {} with a new timestamp",
        records(one.sent_records),
        Bytes.show(one.sent_bytes as f64),
        one.restamped_records
    );
    let mut facts = vec![
        ("To", format!("{}, {id}", one.bootstrap)),
        ("Topics", format!("{} with {}", one.topics, counted(one.partitions, "partition"))),
        ("Sent", sent),
        ("Backlog", backlog(one)),
    ];
    facts.extend(one.rate_limit.map(|rate| ("Limit", ByteRate.show(rate as f64))));
    let lost = |time_ms| {
        let (lost, last) = (records(one.lost_records), Date.show(data.local(time_ms)));
        format!("{lost}{}, the last at {last}", one.uncounted())
    };
    facts.extend(one.lost_ms.map(|time_ms| ("Lost", lost(time_ms))));
    facts.extend(last_error(data, one));
    let held = one.held.iter().take(LISTED_MAX);
    facts.extend(
        held.map(|held| ("Held", format!("{}-{}: {}", held.topic, held.partition, held.cause))),
    );
    facts.extend(one.backlogs.iter().take(LISTED_MAX).map(|topic| {
        let (size, age) = (Bytes.show(topic.bytes as f64), Seconds.show(topic.seconds));
        ("Waiting", format!("{}: {size}, the oldest for {age}", topic.topic))
    }));
    facts
}
