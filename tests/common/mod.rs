//! What the integration tests share: the real binary as a child process, and a raw connection.

// Each test binary uses only a part of this.
#![allow(dead_code, unused_imports)]

mod broker;
mod certificates;
mod cleanup;
mod connection;
mod disks;
mod requests;
mod transactions;

use std::time::{Duration, Instant};

pub use broker::{Broker, Builder, pid};
pub use certificates::{Files, TlsStream};
pub use cleanup::*;
pub use connection::{Connection, request_frame};
pub use disks::*;
pub use requests::*;
pub use transactions::*;

/// How long a test waits for anything before it fails.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Polls until `condition` holds, and panics at the caller's line if it never does.
#[track_caller]
pub fn wait_for(mut condition: impl FnMut() -> bool) {
    wait_for_some(|| condition().then_some(()));
}

/// Polls until `attempt` yields a value.
#[track_caller]
pub fn wait_for_some<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(Instant::now() < deadline, "the condition did not hold within {PATIENCE:?}");
        std::thread::sleep(Duration::from_millis(5));
    }
}
