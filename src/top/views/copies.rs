//! Copies: those of one partition, and the moves and repairs of all.

use ratatui::prelude::*;

use super::Canvas;
use crate::node::status::{CopyState, CopyStatus, PartitionStatus, Redundancy, Status, held};
use crate::stats::Counter;
use crate::text::counted;
use crate::top::format::{Unit::*, share};
use crate::top::look::*;
use crate::top::table::{Cell, Facts, text};

const LISTED_MAX: usize = 3;

pub fn style(redundancy: Redundancy) -> Style {
    match redundancy {
        Redundancy::Whole => PLAIN,
        Redundancy::UnderReplicated => WARN,
        Redundancy::Offline => BAD,
    }
}

/// The disks by number, the leader first. One that catches up has a `+`, and one that is out a `!`.
pub fn disks<'a>(partition: &PartitionStatus) -> Cell<'a> {
    let mut copies = Vec::from_iter(&partition.copies);
    copies.sort_by_key(|copy| copy.state != CopyState::Leader);
    let marked = copies.iter().map(|copy| match copy.state {
        CopyState::Leader | CopyState::InSync => copy.disk_number.to_string(),
        CopyState::CatchingUp => format!("+{}", copy.disk_number),
        CopyState::Out => format!("!{}", copy.disk_number),
    });
    text(Vec::from_iter(marked).join(",")).styled(style(Redundancy::of(&partition.copies)))
}

pub fn of_partition(partition: &PartitionStatus) -> Facts {
    let copy = |copy: &CopyStatus| {
        let mut words = format!("{} {}: {}", copy.disk_number, copy.disk, copy.state.words());
        if let Some(end) = copy.end_offset {
            words += &format!(", ends at {end}");
        }
        match (copy.state, copy.size_bytes) {
            (CopyState::CatchingUp, Some(bytes)) => {
                words += &format!(", has {}", Percent.show(share(bytes, partition.size_bytes)));
            }
            (CopyState::Out, _) if copy.complete => words += ", and has every record",
            _ if !copy.wanted => words += ", leaving",
            _ => {}
        }
        ("Copy", words)
    };
    let summary = match Redundancy::of(&partition.copies) {
        Redundancy::Whole => None,
        Redundancy::UnderReplicated => {
            Some(format!("short of copies: {} in sync", held(&partition.copies)))
        }
        Redundancy::Offline => {
            Some("OFFLINE: no copy with every record is on a disk that is up".into())
        }
    };
    summary
        .map(|words| ("State", words))
        .into_iter()
        .chain(partition.copies.iter().map(copy))
        .collect()
}

/// Takes no room while every copy is in its place and none has been mended.
pub fn draw(canvas: &mut Canvas) {
    let status = &canvas.data.status;
    let (word, style) = match &status.copies {
        copies if copies.offline > 0 => ("OFFLINE", BAD),
        copies if copies.under_replicated > 0 => ("short", WARN),
        copies if copies.catching_up > 0 => ("moving", ACCENT),
        copies if copies.scrubs_left > 0 => ("scrubbing", ACCENT),
        _ if status.counter(Counter::MendedBytes) > 0 => ("in sync", GOOD),
        _ => return,
    };
    canvas.notice("Copies", Span::styled(format!(" {word} "), style.not_dim()), &facts(status));
}

fn facts(status: &Status) -> Facts {
    let copies = &status.copies;
    let [left, scrubbed, mended] = [
        copies.bytes_left,
        status.counter(Counter::ScrubbedBytes),
        status.counter(Counter::MendedBytes),
    ]
    .map(|bytes| Bytes.show(bytes as f64));
    let short = counted(copies.under_replicated, "partition");
    let state = format!(
        "{short} short, {} offline; {} catching up, {left} to go",
        copies.offline, copies.catching_up
    );
    let mut facts = vec![("State", state)];
    if copies.offline > 0 {
        let names = copies.offline_listed.iter().take(LISTED_MAX);
        let names = Vec::from_iter(names.map(|(topic, index)| format!("{topic}-{index}")));
        let more = if copies.offline > names.len() { ", …" } else { "" };
        facts.push(("Offline", names.join(", ") + more));
    }
    facts.extend(copies.listed.iter().take(LISTED_MAX).map(|run| {
        let (percent, total) = (
            Percent.show(share(run.done_bytes, run.total_bytes)),
            Bytes.show(run.total_bytes as f64),
        );
        let label = if run.from.is_some() { "Moving" } else { "Copying" };
        (label, format!("{}-{}: {percent} of {total}, to {}", run.topic, run.partition, run.to))
    }));
    if copies.scrubs_left > 0 || status.counter(Counter::MendedBytes) > 0 {
        facts.push((
            "Scrub",
            format!(
                "{} waiting; {scrubbed} checked and {mended} mended since start",
                copies.scrubs_left
            ),
        ));
    }
    facts
}
