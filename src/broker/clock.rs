//! The time that state machines are handed.

use std::cell::Cell;
use std::time::Duration;

use tokio::time::Instant;

use crate::group::Now;
use crate::log::clock_is_synchronised;
use crate::stats::wall_clock_ms;

/// How long the kernel's word on its clock is taken for.
const TRUST_MS: i64 = 1000;

pub struct Clock {
    started: Instant,
    /// When the kernel was last asked, and its answer.
    trusted: Cell<(i64, bool)>,
}

impl Clock {
    pub fn start() -> Clock {
        Clock { started: Instant::now(), trusted: Cell::new((0, clock_is_synchronised())) }
    }

    /// Monotonic time starts at 1, so that 0 can stand for all earlier runs.
    pub fn now(&self) -> Now {
        let ms = self.started.elapsed().as_millis() as i64 + 1;
        if ms - self.trusted.get().0 > TRUST_MS {
            self.trusted.set((ms, clock_is_synchronised()));
        }
        Now { ms, wall_ms: wall_clock_ms(), wall_trusted: self.trusted.get().1 }
    }

    pub fn instant(&self, ms: i64) -> Instant {
        self.started + Duration::from_millis(ms.max(0) as u64)
    }
}
