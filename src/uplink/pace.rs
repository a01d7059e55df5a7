//! How much a round may take, and when the next may start.

use std::time::Duration;

use tokio::time::Instant;

const WINDOW_BYTES_MIN: usize = 16 << 10;
pub const WINDOW_BYTES_FIRST: usize = 256 << 10;
const WINDOW_BYTES_MAX: usize = 16 << 20;
/// A link that carries this in good time carries any ordinary batch.
const ROOMY_BYTES: usize = 1 << 20;

/// Pauses that double.
#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    pub failures: u32,
    pub since: Instant,
    pub due: Instant,
}

impl Backoff {
    const FIRST: Duration = Duration::from_millis(50);

    pub fn after(earlier: Option<Backoff>, longest: Duration, now: Instant) -> Backoff {
        let (failures, since) =
            earlier.map_or((0, now), |earlier| (earlier.failures, earlier.since));
        let pause = Self::FIRST.saturating_mul(1 << failures.min(20)).min(longest);
        // Many sites lose the same cluster at once, and should not all come back at once.
        let due = now + pause.mul_f64(1.0 - fastrand::f64() / 4.0);
        Backoff { failures: failures.saturating_add(1), since, due }
    }
}

/// The bytes of a round, fitted to the link so that its transaction ends in time.
pub struct Window {
    bytes: usize,
    /// The link has failed under a load, so stored batches are split to fit too.
    is_strict: bool,
}

impl Default for Window {
    fn default() -> Window {
        Window { bytes: WINDOW_BYTES_FIRST, is_strict: false }
    }
}

impl Window {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn batch_bytes_max(&self) -> usize {
        if self.is_strict { self.bytes } else { usize::MAX }
    }

    pub fn note_success(&mut self, bytes: usize, took: Duration, timeout: Duration) {
        if took > timeout / 4 {
            self.bytes = (self.bytes / 2).max(WINDOW_BYTES_MIN);
        } else if took < timeout / 10 {
            let factor = if took < timeout / 30 { 4 } else { 2 };
            self.bytes = self.bytes.max(bytes * factor).min(WINDOW_BYTES_MAX);
        }
        self.is_strict &= self.bytes < ROOMY_BYTES;
    }

    pub fn note_failure(&mut self) {
        self.bytes = (self.bytes / 4).max(WINDOW_BYTES_MIN);
        self.is_strict = self.bytes < ROOMY_BYTES;
    }
}

/// What has been sent ahead of the rate. It is paid off between rounds, at the rate that then holds.
pub struct Debt {
    bytes: f64,
    as_of: Instant,
    rate: Option<u64>,
}

impl Debt {
    pub fn none(now: Instant) -> Debt {
        Debt { bytes: 0.0, as_of: now, rate: None }
    }

    pub fn set_rate(&mut self, rate: Option<u64>, now: Instant) {
        self.add(0, now);
        self.rate = rate;
    }

    pub fn add(&mut self, bytes: usize, now: Instant) {
        let seconds = (now - std::mem::replace(&mut self.as_of, now)).as_secs_f64();
        let left = |rate| (self.bytes - rate as f64 * seconds).max(0.0) + bytes as f64;
        self.bytes = self.rate.map_or(0.0, left);
    }

    pub fn paid(&self) -> Instant {
        self.as_of + Duration::from_secs_f64(self.rate.map_or(0.0, |rate| self.bytes / rate as f64))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn days_of_failures_end_in_the_longest_pause() {
        let now = Instant::now();
        let last = (0..10_000).fold(None, |last, _| Some(Backoff::after(last, 30 * SECOND, now)));
        assert!((22 * SECOND..=30 * SECOND).contains(&(last.unwrap().due - now)));
    }

    #[test]
    fn a_slow_link_gets_rounds_that_it_can_carry_and_a_fast_one_large_ones() {
        let settled = |bytes_per_second: f64| {
            let mut window = Window::default();
            for _ in 0..30 {
                // The stored batches have a megabyte each.
                let sent = window.bytes().max(window.batch_bytes_max().min(1 << 20));
                match Duration::from_secs_f64(sent as f64 / bytes_per_second) {
                    took if took > 30 * SECOND => window.note_failure(),
                    took => window.note_success(sent, took, 30 * SECOND),
                }
            }
            (window.bytes(), window.batch_bytes_max())
        };
        assert_eq!(settled(8000.0), (32 << 10, 32 << 10));
        assert_eq!(settled(1e8), (WINDOW_BYTES_MAX, usize::MAX));
    }

    #[test]
    fn a_new_rate_applies_to_what_is_owed_and_idleness_saves_nothing_up() {
        let start = Instant::now();
        let mut debt = Debt::none(start);
        debt.set_rate(Some(1000), start);
        let later = start + 100 * SECOND;
        debt.add(10_000, later);
        assert_eq!(debt.paid(), later + 10 * SECOND);
        debt.set_rate(Some(4000), later + 2 * SECOND);
        assert_eq!(debt.paid(), later + 4 * SECOND);
        debt.set_rate(None, later + 3 * SECOND);
        assert_eq!(debt.paid(), later + 3 * SECOND);
    }
}
