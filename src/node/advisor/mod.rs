//! Advice from what the node measures. Plain functions of a status.

use std::collections::VecDeque;

use super::status::{Advice, Sample, Severity, Status};
use crate::stats::Event;

/// What needs attention in the process and its machine. `status` may lack its long parts.
pub fn of_host(status: &Status, _history: &VecDeque<Sample>, _events: &[Event]) -> Vec<Advice> {
    let broken = status.config.error.iter().map(|error| Advice {
        code: "config_not_applied".into(),
        severity: Severity::Critical,
        finding: "the config file is not in effect".into(),
        evidence: error.clone(),
        remedy: "mend the file; the last config that applied is still in use".into(),
    });
    broken.collect()
}

/// What clients could do better. `status` is whole.
pub fn of_workload(_status: &Status) -> Vec<Advice> {
    Vec::new()
}
