//! One group: its members, its partitions and its rebalances.

use std::collections::HashMap;

use ratatui::prelude::*;

use super::{Canvas, groups};
use crate::group::{CONSUMER_PROTOCOL, Cause, CauseKind, GroupReport, PartitionReport, Rebalance};
use crate::node::status::Diagnosis;
use crate::top::data::Data;
use crate::top::format::{Unit::*, short_member};
use crate::top::look::*;
use crate::top::state::Page;
use crate::top::table::{Facts, Table, number, text};
use crate::top::tail::Target;
use crate::top::widgets::chart::{Card, sparkline};
use crate::top::widgets::{boxed, fact_lines, panel, take_top};

const TIMELINE_S: f64 = 600.0;
const TREND_STEP_S: usize = 10;
/// From this width, the lag's trend is a chart of its own.
const CHARTED_WIDTH_MIN: u16 = 120;

pub fn report<'a>(data: &'a Data, id: &str) -> Option<&'a GroupReport> {
    data.status.group_details.iter().find(|report| report.listing.id == id)
}

/// The record that the group will read next.
pub fn next_record(partition: &PartitionReport) -> Target {
    Target {
        topic: partition.topic.clone(),
        partition: partition.partition,
        from: partition.committed,
    }
}

pub fn draw_summary(canvas: &mut Canvas, id: &str) {
    let data = canvas.data;
    let Some(group) = data.status.groups.iter().find(|group| group.listing.id == id) else {
        return;
    };
    let is_wide = canvas.area.width >= CHARTED_WIDTH_MIN;
    let width = if is_wide { canvas.area.width * 2 / 3 } else { canvas.area.width };
    let (word, style) = groups::verdict(&group.diagnosis);
    let mut lines = fact_lines(&groups::facts(group), width);
    let columns = usize::from(width.saturating_sub(22));
    let label = |label| {
        Line::from(Span::styled(format!("{label:7}"), ACCENT)) + Span::styled("-10m ", FAINT)
    };
    let now = || Span::styled(" now", FAINT);
    if !is_wide {
        lines.push(
            label("Trend") + Span::styled(sparkline(&group.lag_trend, columns), style) + now(),
        );
    }
    let mut strip = label("Rebal");
    strip.extend(timeline(
        data,
        report(data, id).map_or(&[], |report| &report.rebalances),
        columns,
    ));
    lines.push(strip + now());

    let height = (lines.len() as u16 + 2).max(if is_wide { canvas.area.height / 5 } else { 0 });
    let row = take_top(&mut canvas.area, height);
    let block = panel("Diagnosis").title(Span::styled(format!(" {word} "), style.not_dim()));
    boxed(block, lines, Rect { width, ..row }, canvas.buffer);
    if is_wide {
        let trend = group.lag_trend.iter().flat_map(|&lag| [lag as f64; TREND_STEP_S]).collect();
        Card::new("Lag", Color::Yellow, Count, trend)
            .headline(format!("{} records", Count.show(group.lag_records as f64)), PLAIN)
            .draw(true, Rect { x: row.x + width, width: row.width - width, ..row }, canvas.buffer);
    }
}

/// The last ten minutes, with a mark for as long as each rebalance took.
fn timeline(data: &Data, rebalances: &[Rebalance], columns: usize) -> Vec<Span<'static>> {
    let mut marks = vec![Span::styled("─", FAINT); columns];
    let back = |time_ms| (data.age(time_ms) / TIMELINE_S * columns as f64) as usize;
    for rebalance in rebalances {
        let end_ms = rebalance
            .duration_ms
            .map_or(i64::MAX, |ms| rebalance.time_ms.saturating_add_unsigned(ms));
        let during = marks.iter_mut().rev().take(back(rebalance.time_ms) + 1).skip(back(end_ms));
        during.for_each(|mark| *mark = Span::styled("■", Color::Magenta));
    }
    marks
}

/// The sum of a member's partitions.
#[derive(Clone, Copy, Default)]
struct Load {
    partitions: usize,
    lag_records: i64,
    lag_seconds: f64,
    consume_rate: f64,
    is_stuck: bool,
}

fn loads(partitions: &[PartitionReport]) -> HashMap<&str, Load> {
    let mut loads = HashMap::<&str, Load>::new();
    for partition in partitions {
        let Some(owner) = &partition.owner else { continue };
        let load = loads.entry(owner).or_default();
        load.partitions += 1;
        load.lag_records += partition.lag_records.unwrap_or(0);
        load.lag_seconds = load.lag_seconds.max(partition.lag_seconds.unwrap_or(0.0));
        load.consume_rate += partition.consume_rate;
        load.is_stuck |= partition.stuck;
    }
    loads
}

pub fn members<'a>(data: &'a Data, id: &str) -> Table<'a> {
    let (report, group_id) = (report(data, id), id.to_owned());
    let loads = loads(report.map_or(&[], |report| &report.partitions));
    let reads_topics =
        report.is_some_and(|report| report.listing.protocol_type == CONSUMER_PROTOCOL);
    let diagnosis = data
        .status
        .groups
        .iter()
        .find(|group| group.listing.id == id)
        .map(|group| &group.diagnosis);
    let rows = report.iter().flat_map(|report| &report.roster);
    let rows = rows
        .map(|member| (member, loads.get(member.member_id.as_str()).copied().unwrap_or_default()));
    Table::of("Members", rows, |(member, _)| (&member.member_id, 0))
        .left("MEMBER", 14, |(member, _)| text(short_member(&member.member_id)))
        .left("STATE", 7, move |(member, load)| match diagnosis {
            _ if load.is_stuck => text("STUCK").styled(BAD),
            Some(Diagnosis::Rebalancing) if load.partitions == 0 => text("joining").styled(ACCENT),
            _ if load.partitions == 0 && reads_topics => text("idle").styled(WARN),
            Some(Diagnosis::SlowMember(id)) if *id == member.member_id => text("slow").styled(WARN),
            Some(Diagnosis::AllMembersSlow) => text("slow").styled(WARN),
            _ => text("ok").styled(GOOD),
        })
        .right("PARTS", 6, |(_, load)| number(Count, load.partitions as f64))
        .right("LAG", 6, |(_, load)| number(Count, load.lag_records as f64))
        .right("BEHIND", 7, |(_, load)| number(Seconds, load.lag_seconds))
        .largest_first()
        .right("READ", 7, |(_, load)| number(Rate, load.consume_rate))
        .left("HOST", 10, |(member, _)| text(member.client.host.trim_start_matches('/')))
        .left("CLIENT ID", 12, |(member, _)| text(&member.client.id))
        .optional()
        .left("INSTANCE", 9, |(member, _)| text(member.instance_id.as_deref().unwrap_or("-")))
        .optional()
        .opens(move |(member, _)| Page::Member(group_id.clone(), member.member_id.clone()))
        .or_else(if report.is_some() { "No members." } else { "This group no longer exists." })
}

/// Those of the group, or of one of its members.
pub fn partitions<'a>(data: &'a Data, id: &str, member: Option<&String>) -> Table<'a> {
    let rows = report(data, id).into_iter().flat_map(|report| &report.partitions);
    let rows = rows.filter(|one| member.is_none() || one.owner.as_ref() == member);
    Table::of("Partitions", rows, |one| (&one.topic, one.partition.into()))
        .left("TOPIC", 8, |one| text(&one.topic))
        .right("PART", 5, |one| number(Exact, f64::from(one.partition)))
        .left("MEMBER", 10, |one| text(one.owner.as_deref().map_or("-", short_member)))
        .right("COMMITTED", 10, |one| number(Exact, one.committed.map(|offset| offset as f64)))
        .right("LAG", 7, |one| number(Exact, one.lag_records.map(|lag| lag as f64)))
        .right("BEHIND", 7, |one| number(Seconds, one.lag_seconds))
        .largest_first()
        .right("CATCH UP", 9, |one| match one.stuck {
            true => text("STUCK").styled(BAD),
            false if one.held_by.is_some() => text("held").styled(WARN),
            false => number(Seconds, one.catch_up_seconds),
        })
        .right("EXPIRES", 8, |one| {
            number(Seconds, one.unread_expires_seconds).styled_if(one.is_expiring(), BAD)
        })
        .optional()
        .right("DELETED", 8, |one| number(Count, one.deleted_unread_records as f64).styled(BAD))
        .optional()
        .right("END", 10, |one| number(Exact, one.end_offset as f64))
        .optional()
        .right("WRITTEN", 8, |one| number(Rate, one.produce_rate))
        .optional()
        .right("READ", 8, |one| number(Rate, one.consume_rate))
        .optional()
        .opens(|one| Page::Records(next_record(one)))
        .or_else("No partitions are assigned.")
}

pub fn rebalances<'a>(data: &'a Data, id: &str) -> Table<'a> {
    let rows = report(data, id).into_iter().flat_map(|report| report.rebalances.iter().rev());
    Table::of("Rebalances", rows, |one| ("", one.time_ms))
        .right("TIME", 8, |one| number(Clock, data.local(one.time_ms)))
        .largest_first()
        .right("TOOK", 7, |one| match one.duration_ms {
            Some(ms) => number(Seconds, ms as f64 / 1000.0),
            None => text("ongoing").styled(WARN),
        })
        .right("PAUSE", 6, |one| number(Seconds, one.paused_ms as f64 / 1000.0))
        .right("MOVED", 6, |one| number(Count, one.moved_count as f64))
        .left("CAUSE", 20, |one| {
            let is_missed = |cause: &Cause| {
                matches!(cause.kind, CauseKind::MissedSession | CauseKind::MissedPollInterval)
            };
            text(causes(one)).styled_if(one.causes.iter().any(is_missed), WARN)
        })
        .facts(rebalance_facts)
        .or_else("No rebalance since the broker started.")
}

/// The items that were kept, and how many of `count` were not.
pub fn listed(items: impl ExactSizeIterator<Item = String>, count: usize) -> String {
    let more = count.saturating_sub(items.len());
    let items: Vec<_> = items.chain((more > 0).then(|| format!("and {more} more"))).collect();
    if items.is_empty() { "nothing".into() } else { items.join("; ") }
}

fn causes(rebalance: &Rebalance) -> String {
    let short = |cause: &Cause| {
        Cause { subject: short_member(&cause.subject).into(), ..cause.clone() }.to_string()
    };
    listed(rebalance.causes.iter().map(short), rebalance.cause_count)
}

fn rebalance_facts(rebalance: &Rebalance) -> Facts {
    let moves = rebalance.moved.iter().map(|moved| {
        let [from, to] =
            [&moved.from, &moved.to].map(|id| id.as_deref().map_or("nobody", short_member));
        format!("{}-{} {from} → {to}", moved.topic, moved.partition)
    });
    vec![("Cause", causes(rebalance)), ("Moved", listed(moves, rebalance.moved_count))]
}
