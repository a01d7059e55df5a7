//! The week that the broker remembers: a row for each five minutes, under charts that end there.

use ratatui::style::Color;

use super::{Canvas, events};
use crate::node::history::{DiskFigures, POINT_SECONDS, Point};
use crate::stats::Event;
use crate::text::counted;
use crate::top::data::Data;
use crate::top::format::{Unit, Unit::*};
use crate::top::look::*;
use crate::top::state::View;
use crate::top::table::{Cell, Facts, Table, number, text};
use crate::top::widgets::chart::Card;

/// A point that ends further from where it should follows a stop, or a step of the clock.
const GAP_S_MIN: f64 = 60.0;
const EVENTS_SHOWN_MAX: usize = 12;

fn points(data: &Data) -> &[Point] {
    data.week.as_ref().and_then(|week| week.as_deref().ok()).unwrap_or_default()
}

/// The newest first, each with the place of its point.
fn all_events(data: &Data) -> impl Iterator<Item = (usize, &Event)> {
    let points = points(data).iter().enumerate().rev();
    points.flat_map(|(place, point)| point.events.iter().rev().map(move |event| (place, event)))
}

fn rate_in(point: &Point) -> f64 {
    point.bytes_in as f64 / f64::from(point.seconds.max(1))
}

fn room(point: &Point) -> Option<f64> {
    point.disks.iter().filter_map(|disk| disk.room_bytes).min().map(|bytes| bytes as f64)
}

fn iops(point: &Point) -> f64 {
    point.disks.iter().fold(0.0, |sum, disk| sum + disk.iops as f64)
}

fn sync(point: &Point) -> f64 {
    point.disks.iter().map(|disk| disk.sync_p99_us).max().unwrap_or(0) as f64
}

pub fn tables(data: &Data) -> Vec<Table<'_>> {
    let empty = match &data.week {
        Some(Err(cause)) => format!("The broker gives no history: {cause}"),
        _ => "Nothing yet.".into(),
    };
    let all = points(data);
    let figure = move |unit, of: fn(&Point) -> f64| move |at: usize| number(unit, of(&all[at]));
    let periods = Table::of("History", (0..all.len()).rev(), |at| ("", all[at].serial as i64))
        .left("UNTIL", 16, |at| text(Minute.show(data.local(all[at].end_ms))))
        .right("LAG", 6, figure(Count, |point| point.lag_records as f64))
        .right("BEHIND", 6, figure(Seconds, |point| point.lag_seconds as f64))
        .optional()
        .right("REBAL", 5, figure(Count, |point| point.rebalances as f64))
        .right("ROOM", 8, |at| number(Bytes, room(&all[at])))
        .right("IN", 9, figure(ByteRate, rate_in))
        .optional()
        .right("IOPS", 5, figure(Count, iops))
        .optional()
        .right("SYNC", 8, figure(Micros, sync))
        .optional()
        .left("NOTE", 26, |at| note(all, at))
        .facts(|at| facts(data, &all[at]))
        .or_else(empty.clone());
    let events = Table::of("Events", all_events(data), |(at, event)| {
        (&event.message, all[at].serial as i64)
    })
    .left("WHEN", 19, |(_, event)| text(Date.show(data.local(event.time_ms))))
    .left("LEVEL", 6, |(_, event)| events::level(event))
    .right("COUNT", 6, |(_, event)| number(Count, event.count as f64))
    .left("MESSAGE", 36, |(_, event)| text(&event.message))
    .facts(|(_, event)| vec![("What", event.message.clone())])
    .or_else(empty);
    vec![periods, events]
}

/// The one thing most worth knowing.
fn note(all: &[Point], at: usize) -> Cell<'_> {
    let point = &all[at];
    let since = |before: usize| (point.end_ms as f64 - all[before].end_ms as f64) / 1000.0;
    let gap = at.checked_sub(1).map_or(0.0, |before| since(before) - f64::from(point.seconds));
    let troubled = point.disks.iter().find_map(|disk| Some((disk.number, disk.trouble.as_ref()?)));
    match (point.starts, point.worst_event(), troubled) {
        _ if gap < -GAP_S_MIN => text(format!("clock went back {}", Seconds.show(-gap))),
        (0, ..) if gap > GAP_S_MIN => text(format!("clock went on {}", Seconds.show(gap))),
        _ if gap > GAP_S_MIN => text(format!("started after {}", Seconds.show(gap))).styled(WARN),
        (_, Some(event), _) => text(&event.message).styled(events::level(event).1),
        (.., Some((number, trouble))) => text(format!("disk {number} {trouble}")).styled(WARN),
        (1.., ..) => text(counted(point.starts as usize, "start")),
        _ => text(point.groups.first().map_or(String::new(), |group| format!("{} lags", group.id)))
            .styled(FAINT),
    }
}

fn disk_words(disk: &DiskFigures) -> String {
    format!(
        "{} {}: room {}, {} IOPS, {}% busy, sync p99 {}",
        disk.number,
        disk.trouble.as_deref().unwrap_or("online"),
        disk.room_bytes.map_or("unknown".into(), |bytes| Bytes.show(bytes as f64)),
        disk.iops,
        disk.busy_percent,
        Micros.show(disk.sync_p99_us as f64),
    )
}

fn facts(data: &Data, point: &Point) -> Facts {
    let mut facts = Facts::new();
    for group in &point.groups {
        let (records, behind) = (Count.show(group.records as f64), group.seconds as f64);
        facts.push(("Lag", format!("{records} records, {} in {}", Seconds.show(behind), group.id)));
    }
    facts.extend(point.disks.iter().map(|disk| ("Disk", disk_words(disk))));
    let [bytes_in, bytes_out, backlog] =
        [point.bytes_in, point.bytes_out, point.uplink_backlog_bytes].map(|n| Bytes.show(n as f64));
    let (ran, errors) = (Seconds.show(point.seconds.into()), point.errors);
    let traffic = format!("{bytes_in} in, {bytes_out} out and {errors} errors in {ran}");
    facts.push(("Traffic", format!("{traffic}; uplink backlog {backlog}")));
    for event in point.events.iter().take(EVENTS_SHOWN_MAX) {
        facts.push(("Event", format!("{} {event:#}", Clock.show(data.local(event.time_ms)))));
    }
    if point.events_left_out > 0 {
        facts.push(("Event", format!("{} more were not kept", point.events_left_out)));
    }
    facts
}

/// They end at the selected row of either table.
pub fn draw_charts(canvas: &mut Canvas, view: &mut View, tables: &[Table], height: u16) {
    let all = points(canvas.data);
    let row = view.tables[view.pane].arrange(&tables[view.pane]).selected();
    let end = row.map_or(all.len(), |row| match view.pane {
        0 => all.len() - row,
        _ => all_events(canvas.data).nth(row).map_or(all.len(), |(place, _)| place + 1),
    });
    let card = |title, colour, unit: Unit, of: fn(&Point) -> f64| {
        Card::new(title, colour, unit, all[..end].iter().map(of).collect()).every(POINT_SECONDS)
    };
    let mut cards = vec![
        card("Lag", Color::Yellow, Count, |point| point.lag_records as f64),
        card("Rebalances", Color::Magenta, Count, |point| point.rebalances as f64),
        card("Disk room", Color::Blue, Bytes, |point| room(point).unwrap_or(0.0)).showing_lows(),
        card("Disk IOPS", Color::LightBlue, Rate, iops),
        card("In", Color::Green, ByteRate, rate_in),
        card("Sync p99", Color::LightRed, Micros, sync),
    ];
    cards.truncate(usize::from(canvas.area.width / 26).max(2));
    canvas.cards(cards, height);
}
