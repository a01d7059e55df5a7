//! Keeps the writes that nobody waits for in step with the journal.
//!
//! A sync waits for all that the disk took before it. Partitions tend to fill together, and a
//! checkpoint writes them all, so without this one round would pay for many megabytes.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

/// With no round for this long there is none to make way for.
const LULL: Duration = Duration::from_millis(5);
/// What may follow a round, however small that was.
const ALLOWANCE_MIN: u64 = 128 << 10;

#[derive(Default)]
pub struct Stride {
    last_round: Cell<Option<Instant>>,
    allowance: Cell<u64>,
    renewed: Notify,
    /// Has a clone for each [`Hurry`].
    hurries: Rc<()>,
}

/// While one exists, somebody is waiting for these writes, and they go at full speed.
pub struct Hurry {
    _counted: Rc<()>,
}

impl Stride {
    /// Twice the round's size may follow it, so that the segments always catch up.
    pub fn note_round(&self, bytes: u64) {
        self.last_round.set(Some(Instant::now()));
        self.allowance.set((2 * bytes).max(ALLOWANCE_MIN));
        self.renewed.notify_waiters();
    }

    pub fn hurry(&self) -> Hurry {
        Hurry { _counted: self.hurries.clone() }
    }

    /// Waits until a write of `bytes` may start. The last one after a round may overdraw.
    pub async fn admit(&self, bytes: u64) {
        while self.allowance.get() == 0
            && Rc::strong_count(&self.hurries) == 1
            && let Some(lull) = self.last_round.get().map(|at| at + LULL)
            && Instant::now() < lull
        {
            let _ = timeout_at(lull, self.renewed.notified()).await;
        }
        self.allowance.update(|left| left.saturating_sub(bytes));
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn writes_take_twice_a_round_and_all_they_like_in_a_lull_or_a_hurry() {
        let stride = Stride::default();
        let admitted =
            || (0..9).take_while(|_| stride.admit(1 << 20).now_or_never().is_some()).count();
        assert_eq!(admitted(), 9);
        for (round, writes) in [(4096, 1), (2 << 20, 4)] {
            stride.note_round(round);
            assert_eq!(admitted(), writes);
        }
        let hurry = stride.hurry();
        assert_eq!(admitted(), 9);
        drop(hurry);
        let began = Instant::now();
        stride.admit(1).await;
        assert_eq!((began.elapsed(), admitted()), (LULL, 9));
    }
}
