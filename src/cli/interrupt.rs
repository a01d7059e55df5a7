//! Turns Ctrl-C into an error, so that a command can clean up before it ends.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use anyhow::{Result, ensure};
use parking_lot::Mutex;

const LOOK_INTERVAL: Duration = Duration::from_millis(50);

static INTERRUPTED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

/// From here on the first signal fails `check`, and a second one ends the process at once.
pub fn watch(signals: &[i32]) -> Result<()> {
    static WATCHED: Mutex<BTreeSet<i32>> = Mutex::new(BTreeSet::new());
    // Watched twice, the first signal would pass for the second.
    for &signal in signals.iter().filter(|&&signal| WATCHED.lock().insert(signal)) {
        signal_hook::flag::register_conditional_shutdown(signal, 1, INTERRUPTED.clone())?;
        signal_hook::flag::register(signal, INTERRUPTED.clone())?;
    }
    Ok(())
}

pub fn check() -> Result<()> {
    ensure!(!INTERRUPTED.load(Ordering::Relaxed), "interrupted");
    Ok(())
}

/// Completes soon after the first signal.
pub async fn arrived() {
    while check().is_ok() {
        tokio::time::sleep(LOOK_INTERVAL).await;
    }
}
