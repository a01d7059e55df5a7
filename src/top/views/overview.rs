//! The first screen: what needs attention, the four things to watch, and the traffic.

use ratatui::prelude::*;

use super::{Canvas, disks, events, groups, topics};
use crate::node::status::Sample;
use crate::stats::LatencySummary;
use crate::text::counted;
use crate::top::data::Data;
use crate::top::format::{Unit, clip, safe, share, width};
use crate::top::look::*;
use crate::top::widgets::chart::Card;
use crate::top::widgets::table::draw_glance;
use crate::top::widgets::{boxed, panel, take_bottom, take_top};

/// Whether the overview also lists groups and topics.
pub fn is_roomy(screen: Size) -> bool {
    screen.width >= 100 && screen.height >= 32
}

pub fn draw(canvas: &mut Canvas) {
    let (data, is_roomy) = (canvas.data, is_roomy(canvas.buffer.area.as_size()));
    draw_attention(canvas, (canvas.area.height / 7).clamp(1, 6));
    super::uplinks::draw_worst(canvas);
    if is_roomy {
        let height = canvas.area.height;
        if height >= 36 {
            draw_glance(
                &events::events(data),
                take_bottom(&mut canvas.area, height / 5),
                canvas.buffer,
            );
        }
        let lists = take_bottom(&mut canvas.area, (height / 4).max(8));
        let [left, right] = Layout::horizontal([Constraint::Fill(1); 2]).areas(lists);
        draw_glance(&groups::glance(data), left, canvas.buffer);
        draw_glance(&topics::glance(data), right, canvas.buffer);
    }
    let watched = vec![disks::iops(data), maps(data), rebalances(data), lag(data)];
    let mut flow = Vec::from(traffic(data));
    flow.push(latency(data, "Produce p99", |sample| sample.produce));
    flow.push(latency(data, "Sync p99", |sample| sample.sync));
    canvas.cards(watched, canvas.area.height.div_ceil(2));
    canvas.cards(flow, canvas.area.height);
}

fn draw_attention(canvas: &mut Canvas, rows_max: u16) {
    let status = &canvas.data.status;
    let columns = usize::from(canvas.area.width.saturating_sub(13));
    let mut lines = Vec::new();
    for advice in status.advice.iter().take(rows_max.into()) {
        let (word, style) = events::severity(advice.severity);
        let finding = clip(&safe(&advice.finding), columns);
        let room = columns.saturating_sub(width(&finding) + 2);
        let evidence = if room < 32 { String::new() } else { clip(&safe(&advice.evidence), room) };
        let [word, evidence] = [(format!("{word:9}"), style), (format!("  {evidence}"), FAINT)]
            .map(|(text, style)| Span::styled(text, style));
        lines.push(Line::from(vec![word, finding.into(), evidence]));
    }
    let mut block = panel("Needs attention");
    match status.advice.first() {
        Some(worst) => block = block.border_style(events::severity(worst.severity).1.not_bold()),
        None if status.time_ms == 0 => lines.push("Waiting for the broker…".into()),
        None if status.config.error.is_some() => lines.push("Only the config file.".into()),
        None => {
            let totals = &status.totals;
            let counts = [
                (totals.topics, "topic"),
                (totals.partitions, "partition"),
                (totals.groups, "group"),
            ];
            let counts = counts.map(|(count, noun)| counted(count, noun)).join(", ");
            lines.push(
                Line::from(Span::styled("Nothing. ", GOOD)) + Span::styled(counts + ".", FAINT),
            );
        }
    }
    if status.advice.len() > lines.len() {
        let more = format!(" {} more: Enter ", status.advice.len() - lines.len());
        block = block.title_bottom(Line::from(more).right_aligned());
    }
    let area = take_top(&mut canvas.area, lines.len() as u16 + 2);
    boxed(block, lines, area, canvas.buffer);
}

fn maps(data: &Data) -> Card {
    let process = &data.status.process;
    let percent = share(process.maps, process.maps_max);
    let style = if percent < 70.0 { PLAIN } else { pressure(percent) };
    Card::new("Memory maps", Color::Blue, Unit::Exact, data.series(|sample| sample.maps as f64))
        .headline(format!("{} of {}", process.maps, process.maps_max), style)
        // Far from the limit, the chart must not look full, yet growth must show.
        .up_to(process.maps_max.min(process.maps * 5) as f64)
        .note(format!("{} of the limit", Unit::Percent.show(percent)))
}

pub fn rebalances(data: &Data) -> Card {
    let series = data.series(|sample| sample.rebalances as f64);
    let minutes = series.len().div_ceil(60).max(1);
    let headline =
        format!("{} in {minutes} min", Unit::Count.show(series.iter().fold(0.0, |a, b| a + b)));
    let last = data.history.iter().rfind(|sample| sample.rebalances > 0);
    let (note, style) = match (data.status.totals.groups_rebalancing, last) {
        (0, None) => ("none going on".into(), PLAIN),
        (0, Some(last)) => {
            (format!("last {} ago", Unit::Seconds.show(data.age(last.time_ms).round())), PLAIN)
        }
        (count, _) => (format!("{count} going on"), WARN),
    };
    Card::new("Rebalances", Color::Magenta, Unit::Count, series)
        .headline(headline, style)
        .note(note)
}

pub fn lag(data: &Data) -> Card {
    let totals = &data.status.totals;
    let note = match &totals.most_lagging {
        Some(group) => format!("{} in {group}", Unit::Seconds.show(totals.lag_seconds)),
        None => "no group lags".into(),
    };
    Card::new("Lag", Color::Yellow, Unit::Count, data.series(|sample| sample.lag_records as f64))
        .headline(format!("{} records", Unit::Count.show(totals.lag_records as f64)), PLAIN)
        .note(note)
}

pub fn traffic(data: &Data) -> [Card; 2] {
    let card = |title, colour, rates: fn(&Sample) -> (f64, f64)| {
        let records = data.history.last().map_or(0.0, |sample| rates(sample).1);
        Card::new(title, colour, Unit::ByteRate, data.series(|sample| rates(sample).0))
            .note(format!("{} records/s", Unit::Count.show(records)))
    };
    [
        card("In", Color::Green, |sample| (sample.bytes_in, sample.records_in)),
        card("Out", Color::Cyan, |sample| (sample.bytes_out, sample.records_out)),
    ]
}

fn latency(data: &Data, title: &str, of: fn(&Sample) -> LatencySummary) -> Card {
    let series = data.series(|sample| of(sample).p99_us as f64);
    let card = Card::new(title, Color::LightRed, Unit::Micros, series);
    match data.history.last().map(of).filter(|latest| latest.count > 0) {
        Some(latest) => card.note(format!("median {}", Unit::Micros.show(latest.p50_us as f64))),
        None => card.headline("-".into(), PLAIN).note("idle"),
    }
}
