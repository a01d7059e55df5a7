//! How fast an offset has risen lately, without a timer.

/// The rate is taken over one to two of these.
const WINDOW_MS: i64 = 10_000;
/// Consumers commit every 5 s by default, so a shorter silence is no slowing down.
const PATIENCE_MS: i64 = 6_000;
const SILENT_MS: i64 = 30_000;

/// After a longer gap, earlier samples say nothing.
const GAP_MS_MAX: i64 = 600_000;

#[derive(Clone, Copy, Default)]
pub struct Pace {
    /// Times and offsets: the start of the last window, of this one, and the latest.
    samples: Option<[(i64, i64); 3]>,
    gap_ms: i64,
}

impl Pace {
    pub fn note(&mut self, now_ms: i64, offset: i64) {
        let sample = (now_ms, offset);
        let follows = |[_, _, last]: &[(i64, i64); 3]| {
            offset >= last.1 && (0..=GAP_MS_MAX).contains(&(now_ms - last.0))
        };
        let (samples, gap_ms) = match self.samples.filter(follows) {
            Some([_, start, last]) if now_ms - start.0 > WINDOW_MS => {
                ([start, last, sample], now_ms - last.0)
            }
            Some([earlier, start, last]) => ([earlier, start, sample], now_ms - last.0),
            None => ([sample; 3], 0),
        };
        *self = Pace { samples: Some(samples), gap_ms };
    }

    /// Between the last two samples.
    pub fn gap_ms(self) -> i64 {
        self.gap_ms
    }

    pub fn per_second(self, now_ms: i64) -> f64 {
        let is_live =
            |[_, _, last]: &[(i64, i64); 3]| now_ms - last.0 <= SILENT_MS.max(2 * self.gap_ms);
        let Some([first, _, last]) = self.samples.filter(is_live) else { return 0.0 };
        let span_ms = (last.0 - first.0) + (now_ms - last.0 - PATIENCE_MS.max(self.gap_ms)).max(0);
        (last.1 as f64 - first.1 as f64) * 1000.0 / span_ms.max(1000) as f64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rate_follows_a_change_and_falls_to_zero_in_silence() {
        let mut pace = Pace::default();
        (0..=10).for_each(|commit| pace.note(commit * 5000, commit * 500));
        assert_eq!(pace.per_second(54_000), 100.0);
        (1..=6).for_each(|commit| pace.note(50_000 + commit * 5000, 5000 + commit * 50));
        assert_eq!([80_000, 111_000].map(|now_ms| pace.per_second(now_ms)), [10.0, 0.0]);
    }

    #[test]
    fn commits_once_a_minute_give_a_steady_rate() {
        let mut pace = Pace::default();
        (0..5).for_each(|commit| pace.note(commit * 61_000, commit * 610));
        assert_eq!([245_000, 300_000].map(|now_ms| pace.per_second(now_ms)), [10.0, 10.0]);
    }
}
