//! Shards: the load on each core and of each API, and the process against its limits.

use ratatui::prelude::*;

use super::Canvas;
use crate::stats::LatencySummary;
use crate::top::data::Data;
use crate::top::format::{Unit::*, share};
use crate::top::look::*;
use crate::top::table::{Cell, Table, meter, number, text};
use crate::top::widgets::chart::{self, Card, draw_cards};
use crate::top::widgets::{boxed, panel, take_top};

pub fn cores(data: &Data) -> Table<'_> {
    Table::of("Shards", data.status.shards.iter().zip(0..), |(_, index)| ("", index))
        .right("SHARD", 6, |(_, index)| number(Exact, index as f64))
        .right("CORE", 5, |(shard, _)| number(Exact, shard.core as f64))
        .right("CPU", 13, |(shard, _)| meter(shard.cpu_percent))
        .right("PARTS", 6, |(shard, _)| number(Exact, shard.partitions as f64))
        .right("CONNS", 6, |(shard, _)| number(Exact, shard.connections as f64))
        .right("REQUESTS", 9, |(shard, _)| number(Rate, shard.requests_rate))
        .right("IN", 10, |(shard, _)| number(ByteRate, shard.bytes_in_rate))
        .right("OUT", 10, |(shard, _)| number(ByteRate, shard.bytes_out_rate))
        .or_else("No shards.")
}

pub fn apis(data: &Data) -> Table<'_> {
    fn time<'a>(latency: LatencySummary, us: u64) -> Cell<'a> {
        number(Micros, (latency.count > 0).then_some(us as f64))
    }
    Table::of("APIs", &data.status.apis, |api| (&api.name, 0))
        .left("API", 16, |api| text(&api.name))
        .right("REQUESTS", 9, |api| number(Rate, api.requests_rate))
        .largest_first()
        .right("ERRORS", 7, |api| number(Rate, api.errors_rate).styled(WARN))
        .right("MEDIAN", 8, |api| time(api.latency, api.latency.p50_us))
        .right("P99", 8, |api| time(api.latency, api.latency.p99_us))
        .right("TOTAL", 7, |api| number(Count, api.requests as f64))
        .right("FAILED", 7, |api| number(Count, api.errors as f64))
        .or_else("No request has come yet.")
}

/// The selected shard's CPU and all requests, beside the limits.
pub fn draw_load(canvas: &mut Canvas, shard: usize, height: u16) {
    let (data, process) = (canvas.data, &canvas.data.status.process);
    let row = take_top(&mut canvas.area, height);
    let [charts, place] =
        Layout::horizontal([Constraint::Fill(1), Constraint::Length(40.max(row.width / 3))])
            .areas(row);
    let cpu = data.series(|sample| sample.cpu_percent.get(shard).copied().unwrap_or(0.0));
    let mut cards = vec![
        Card::new(format!("Shard {shard} CPU"), Color::Green, Percent, cpu).up_to(100.0),
        Card::new("Requests", Color::Cyan, Rate, data.series(|sample| sample.requests)),
    ];
    if charts.width >= 72 {
        cards.push(Card::new("Errors", Color::LightRed, Rate, data.series(|sample| sample.errors)));
    }
    draw_cards(cards, canvas.is_zoomed_out, charts, canvas.buffer);

    let limits = [
        ("Connections", Exact, process.connections, process.connections_max),
        ("Descriptors", Exact, process.descriptors, process.descriptors_max),
        ("Memory maps", Exact, process.maps, process.maps_max),
        ("Buffers", Bytes, process.request_bytes, process.memory_limit),
    ];
    let mut lines = Vec::new();
    for (label, unit, used, most) in limits {
        let amount = format!("{} of {}", unit.show(used as f64), unit.show(most as f64));
        let mut line = Line::from(vec![
            Span::styled(format!("{label:12}"), ACCENT),
            format!("{amount:>18} ").into(),
        ]);
        line.extend(chart::meter(
            share(used, most),
            None,
            usize::from(place.width).saturating_sub(35),
        ));
        lines.push(line);
        lines.extend((height >= 9).then(Line::default));
    }
    boxed(panel("Limits"), lines, place, canvas.buffer);
}
