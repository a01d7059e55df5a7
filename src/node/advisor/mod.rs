//! Advice from what the node measures. Plain functions of a status, so advice ends with its cause.
//! `docs/tuning.md` lists every code and threshold.

mod clients;
mod disks;
mod groups;
mod host;
mod probe;
mod records;
mod security;
#[cfg(test)]
mod tests;
mod transactions;
mod trouble;
mod uplinks;

use std::collections::VecDeque;

use bytesize::ByteSize;

use super::status::{Advice, Sample, Severity, Status};
use crate::stats::Event;

pub(super) use disks::start_waits;
pub use host::{Check, Reading, SYNCS_MIN, check_host};
pub use probe::{probe_host, probe_sync};
pub(super) use trouble::{SATURATED_PERCENT, SATURATED_WAIT_MS};

/// With more subjects than this, a code gets one item: the worst, and a count of the others.
const ITEMS_PER_CODE_MAX: usize = 3;
/// A load counts only if the node has carried it for most of this many seconds.
const SUSTAINED_SAMPLES: usize = 10;

/// What needs attention in the process and its machine. `status` may lack its long parts.
pub fn of_host(status: &Status, history: &VecDeque<Sample>, events: &[Event]) -> Vec<Advice> {
    let mut all = disks::find(status);
    all.extend(trouble::find(status, &Recent::of(history), events));
    all.extend(security::find(status));
    all.extend(uplinks::find(status));
    all.extend(check_host(status).into_iter().filter_map(Check::into_advice));
    all
}

/// What becomes of records, and what clients could do better. `status` is whole.
pub fn of_workload(status: &Status) -> Vec<Advice> {
    let mut all = records::find(status);
    all.extend(transactions::find(status));
    all.extend(groups::find(status));
    all.extend(clients::find(status, &Recent::of(&status.history)));
    all
}

fn advice(
    code: &str,
    severity: Severity,
    finding: impl Into<String>,
    evidence: impl Into<String>,
    remedy: impl Into<String>,
) -> Advice {
    let (finding, evidence, remedy) = (finding.into(), evidence.into(), remedy.into());
    Advice { code: code.into(), severity, finding, evidence, remedy }
}

/// Bounds the items of one code. Each comes with a measure of how bad it is.
fn worst_of(items: impl IntoIterator<Item = (f64, Advice)>) -> Vec<Advice> {
    let mut items = Vec::from_iter(items);
    items.sort_by(|a, b| b.0.total_cmp(&a.0));
    if items.len() > ITEMS_PER_CODE_MAX {
        let others = items.drain(1..).len();
        items[0].1.finding += &format!(" (and {others} more like it)");
    }
    items.into_iter().map(|(_, advice)| advice).collect()
}

/// The last few seconds of the node.
struct Recent<'a>(Vec<&'a Sample>);

impl<'a> Recent<'a> {
    fn of(history: impl IntoIterator<Item = &'a Sample, IntoIter: DoubleEndedIterator>) -> Self {
        Recent(history.into_iter().rev().take(SUSTAINED_SAMPLES).collect())
    }

    /// What `figure` reached in more than half of them, so that a burst counts for nothing.
    fn sustained(&self, figure: impl Fn(&Sample) -> f64) -> f64 {
        let mut figures = Vec::from_iter(self.0.iter().map(|sample| figure(sample)));
        figures.sort_by(|a, b| b.total_cmp(a));
        figures.get(SUSTAINED_SAMPLES / 2).copied().unwrap_or(0.0)
    }
}

fn size(bytes: f64) -> ByteSize {
    ByteSize(bytes as u64)
}

/// Rounded to one unit.
fn span(seconds: f64) -> String {
    let units = [("years", 31_557_600.0), ("days", 86_400.0), ("h", 3600.0), ("min", 60.0)];
    let (name, unit) =
        units.into_iter().find(|(_, unit)| seconds >= 2.0 * unit).unwrap_or(("s", 1.0));
    format!("{:.0} {name}", seconds / unit)
}
