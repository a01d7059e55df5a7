//! Tells systemd how the node is doing. Without `NOTIFY_SOCKET` all of this does nothing.

use std::fmt::{Display, Write};
use std::rc::Rc;

use sd_notify::NotifyState;

use super::Node;

/// So a shard may be silent for three quarters of the watchdog's time.
const FEEDS_PER_TIMEOUT: u32 = 4;
/// Time for a look at a disk that hangs, and for a recovery after it.
const NEXT_LOOK_US_MAX: u32 = 600_000_000;

pub fn starting() {
    notify(&[], "Recovering the data directory");
}

/// Each time that it has looked in vain.
pub fn waiting(why: &impl Display) {
    notify(&[NotifyState::ExtendTimeoutUsec(NEXT_LOOK_US_MAX)], &format!("Not started: {why}"));
}

pub fn reloading() {
    let now = NotifyState::monotonic_usec_now();
    let states = Vec::from_iter([NotifyState::Reloading].into_iter().chain(now));
    notify(&states, "Applying the config file");
}

pub fn stopping() {
    notify(&[NotifyState::Stopping], "Writing the last checkpoint");
}

pub fn failed(error: &impl Display) {
    notify(&[], &error.to_string());
}

fn notify(states: &[NotifyState<'_>], status: &str) {
    // A line break would begin another field.
    let status = status.replace(char::is_control, " ");
    // A broker that systemd cannot hear still serves.
    let _ = sd_notify::notify(&[states, &[NotifyState::Status(&status)]].concat());
}

impl Node {
    /// Ends the start, and each reload whatever its outcome.
    pub(super) fn notify_ready(&self) {
        let addresses = Vec::from_iter(self.doors.addresses().iter().map(ToString::to_string));
        let mut status = format!("Serving on {}", addresses.join(", "));
        status.extend(self.doors.describe_others().iter().map(|door| format!("; {door}")));
        let settings = self.settings.borrow();
        if let Some(error) = &settings.error {
            let _ = write!(status, "; THE CONFIG FILE IS NOT IN EFFECT: {error}");
        }
        if !settings.needs_restart.is_empty() {
            let _ = write!(status, "; restart to apply {}", settings.needs_restart.join(", "));
        }
        notify(&[NotifyState::Ready], &status);
    }

    /// The question touches no file, since a restart cures a hung shard but not a hung disk.
    pub(super) async fn feed_watchdog(self: Rc<Self>) {
        let Some(timeout) = sd_notify::watchdog_enabled() else { return };
        while self.shared.ask_each_shard(async |_| ()).await.iter().all(Option::is_some) {
            let _ = sd_notify::notify(&[NotifyState::Watchdog]);
            tokio::time::sleep(timeout / FEEDS_PER_TIMEOUT).await;
        }
    }
}
