//! Compaction: what runs, what waits and what fails.

use ratatui::prelude::*;

use super::Canvas;
use crate::node::status::CleanerStatus;
use crate::text::counted;
use crate::top::format::{Unit::*, share};
use crate::top::look::*;
use crate::top::table::Facts;

const LISTED_MAX: usize = 3;

/// Takes no room while there is nothing to compact.
pub fn draw(canvas: &mut Canvas) {
    let cleaner = &canvas.data.status.cleaner;
    let (word, style) = match cleaner {
        CleanerStatus { failing_partitions: 1.., .. } => ("FAILING", BAD),
        _ if !cleaner.running.is_empty() => ("running", ACCENT),
        CleanerStatus { queued: 0, dirty_bytes: 0, .. } => return,
        _ => ("idle", GOOD),
    };
    canvas.notice(
        "Compaction",
        Span::styled(format!(" {word} "), style.not_dim()),
        &facts(cleaner),
    );
}

fn facts(cleaner: &CleanerStatus) -> Facts {
    let backlog = format!(
        "{} not yet compacted; {} waiting, {} failing",
        Bytes.show(cleaner.dirty_bytes as f64),
        counted(cleaner.queued, "partition"),
        cleaner.failing_partitions
    );
    let running = cleaner.running.iter().take(LISTED_MAX).map(|run| {
        let percent = Percent.show(share(run.done_bytes, run.total_bytes));
        let [done, total] = [run.done_bytes, run.total_bytes].map(|bytes| Bytes.show(bytes as f64));
        ("Running", format!("{}-{}: {percent}, {done} of {total}", run.topic, run.partition))
    });
    let failing = cleaner.failing.iter().take(LISTED_MAX);
    let failing =
        failing.map(|one| ("Failing", format!("{}-{}: {}", one.topic, one.partition, one.cause)));
    std::iter::once(("Backlog", backlog)).chain(running).chain(failing).collect()
}
