//! When a failed operation is tried again.

use std::time::Duration;

use tokio::time::Instant;

use super::ClientError;

/// The retry budget of one operation.
pub(super) struct Retries {
    started: Instant,
    timeout: Duration,
    pause: Duration,
}

impl Retries {
    const PAUSE_MIN: Duration = Duration::from_millis(2);
    const PAUSE_MAX: Duration = Duration::from_millis(200);
    /// Markers mostly take less than the shortest pause, so for this long there is none.
    const MARKERS_TIME: Duration = Duration::from_millis(100);

    pub fn new(timeout: Duration) -> Retries {
        Retries { started: Instant::now(), timeout, pause: Self::PAUSE_MIN }
    }

    /// Pauses before another try, or hands the error back if there is to be none.
    pub async fn pause_after(&mut self, error: ClientError) -> Result<(), ClientError> {
        let waited = self.started.elapsed();
        if !error.is_retriable() || waited >= self.timeout {
            return Err(error);
        }
        if error.awaits_markers() && waited < Self::MARKERS_TIME {
            return Ok(());
        }
        tokio::time::sleep(self.pause).await;
        self.pause = (self.pause * 2).min(Self::PAUSE_MAX);
        Ok(())
    }
}
