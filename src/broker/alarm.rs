//! Wakes a coordinator at its next deadline.

use std::cell::Cell;

use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

#[derive(Default)]
pub struct Alarm {
    set_ms: Cell<Option<i64>>,
    moved: Notify,
}

impl Alarm {
    /// It may ring sooner.
    pub fn ring_by(&self, deadline_ms: Option<i64>) {
        if deadline_ms.is_some_and(|deadline| self.set_ms.get().is_none_or(|set| deadline < set)) {
            self.set_ms.set(deadline_ms);
            self.moved.notify_one();
        }
    }

    /// `instant` is when the coordinator's clock shows a time.
    pub async fn rings(&self, instant: impl Fn(i64) -> Instant) {
        loop {
            match self.set_ms.get() {
                None => self.moved.notified().await,
                Some(ms) if timeout_at(instant(ms), self.moved.notified()).await.is_err() => {
                    return self.set_ms.set(None);
                }
                Some(_) => {}
            }
        }
    }
}
