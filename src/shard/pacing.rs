//! Holds background work to its I/O budget.

use std::time::Duration;

use tokio::time::{Instant, sleep_until};

/// Work that waits for its budget notices a stop or a new budget this soon.
const PAUSE_MAX: Duration = Duration::from_millis(200);

/// Waits until `bytes` since `began` are within `rate`, unless the work may no longer go on.
pub async fn pace<E>(
    began: Instant,
    bytes: u64,
    rate: impl Fn() -> Option<u64>,
    may_go_on: impl Fn() -> Result<(), E>,
) -> Result<(), E> {
    loop {
        may_go_on()?;
        let due = rate().map(|rate| began + Duration::from_secs_f64(bytes as f64 / rate as f64));
        match due.filter(|&due| due > Instant::now()) {
            Some(due) => sleep_until(due.min(Instant::now() + PAUSE_MAX)).await,
            None => return Ok(()),
        }
    }
}
