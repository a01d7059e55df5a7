//! What has happened, who was refused, and what to do about it.

use std::collections::HashMap;

use ratatui::style::Style;

use crate::node::status::Severity;
use crate::stats::{Event, EventKind, Urgency};
use crate::top::data::Data;
use crate::top::format::{Unit::*, short_member};
use crate::top::look::*;
use crate::top::table::{Builder, Cell, Table, number, text};

pub fn severity(severity: Severity) -> (&'static str, Style) {
    match severity {
        Severity::Critical => ("CRITICAL", BAD),
        Severity::Warning => ("WARNING", WARN),
        Severity::Hint => ("hint", ACCENT),
    }
}

fn by_time<'a>(
    data: &'a Data,
    title: &'static str,
    wanted: fn(&Event) -> bool,
) -> Builder<'a, &'a Event> {
    let rows = data.events.iter().rev().filter(|event| wanted(event));
    Table::of(title, rows, |event| (&event.message, event.kind as i64))
        .right("TIME", 8, |event| number(Clock, data.local(event.time_ms)))
        .largest_first()
        .right("COUNT", 6, |event| {
            number(Count, event.count as f64).styled_if(event.count == 1, FAINT)
        })
        .facts(|event| {
            let ago = Seconds.show(data.age(event.time_ms).round());
            let when = format!("{}, {ago} ago", Date.show(data.local(event.time_ms)));
            vec![("When", when), ("What", event.message.clone())]
        })
}

pub fn level(event: &Event) -> Cell<'_> {
    match event.kind.urgency() {
        Urgency::Error => text("ERROR").styled(BAD),
        Urgency::Warn => text("WARN").styled(WARN),
        Urgency::Info => text("info").styled(FAINT),
    }
}

pub fn events(data: &Data) -> Table<'_> {
    by_time(data, "Events", |_| true)
        .left("LEVEL", 6, level)
        .left("KIND", 9, |event| text(format!("{:?}", event.kind)).styled(ACCENT))
        .optional()
        .left("MESSAGE", 44, |event| {
            text(Vec::from_iter(event.message.split(' ').map(short_member)).join(" "))
        })
        .or_else("Nothing has happened yet.")
}

pub fn refusals(data: &Data) -> Table<'_> {
    by_time(data, "Refused", |event| {
        matches!(event.kind, EventKind::Refused | EventKind::Denied | EventKind::Lost)
    })
    .left("WHO AND WHY", 16, |event| text(&event.message))
    .or_else("Nobody has been refused.")
}

pub fn advice(data: &Data) -> Table<'_> {
    // A finding's words change with its figures, so it is known by its place among its kind.
    let mut seen = HashMap::<&str, i64>::new();
    let rows = data.status.advice.iter().map(|advice| {
        (advice, *seen.entry(&advice.code).and_modify(|count| *count += 1).or_default())
    });
    Table::of("Advice", rows, |(advice, place)| (&advice.code, place))
        .left("SEVERITY", 9, |(advice, _)| {
            let (word, style) = severity(advice.severity);
            text(word).styled(style)
        })
        .left("FINDING", 24, |(advice, _)| text(&advice.finding))
        .left("REMEDY", 70, |(advice, _)| text(&advice.remedy).styled(FAINT))
        .optional()
        .facts(|(advice, _)| {
            let parts = [
                ("Finding", &advice.finding),
                ("Evidence", &advice.evidence),
                ("Remedy", &advice.remedy),
            ];
            parts.map(|(label, words)| (label, words.clone())).into()
        })
        .or_else("Nothing needs attention. The host and the workload are checked all the time.")
}
