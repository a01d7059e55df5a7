//! When a connection has been idle for too long, and when its quota lets it be heard again.

use std::time::Duration;

use tokio::time::Instant;

pub struct Patience {
    /// When it was last known not to be idle.
    heard: Instant,
    unheard_until: Option<Instant>,
}

impl Patience {
    pub fn new(now: Instant) -> Patience {
        Patience { heard: now, unheard_until: None }
    }

    /// A request has been dealt with, however long it waited.
    pub fn hear(&mut self, now: Instant, throttle: Duration) {
        (self.heard, self.unheard_until) = (now, (!throttle.is_zero()).then(|| now + throttle));
    }

    pub fn unheard_until(&self) -> Option<Instant> {
        self.unheard_until
    }

    /// When to look again, or `None` if the connection is to be closed.
    pub fn review(&mut self, now: Instant, is_busy: bool, idle_time: Duration) -> Option<Instant> {
        if is_busy || self.unheard_until.is_some() {
            self.heard = now;
        }
        self.unheard_until.take_if(|until| *until <= now);
        let idle_ends = self.heard + idle_time;
        (idle_ends > now).then(|| self.unheard_until.unwrap_or(idle_ends))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn idle_time_starts_when_work_and_throttling_have_ended() {
        let (start, idle_time) = (Instant::now(), Duration::from_secs(10));
        let (at, mut patience) = (|s| start + Duration::from_secs(s), Patience::new(start));
        assert_eq!(patience.review(at(10), true, idle_time), Some(at(20)));
        patience.hear(at(15), Duration::from_secs(60));
        let looks = [20, 75, 84, 85].map(|second| patience.review(at(second), false, idle_time));
        assert_eq!(looks, [Some(at(75)), Some(at(85)), Some(at(85)), None]);
    }
}
