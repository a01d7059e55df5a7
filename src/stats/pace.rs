//! How fast an offset has risen lately, without a timer.

/// The rate is taken over one to two of these.
const WINDOW_MS: i64 = 10_000;
/// Consumers commit every 5 s by default, so a shorter silence is no slowing down.
const PATIENCE_MS: i64 = 6_000;
const SILENT_MS: i64 = 30_000;

/// Samples of time and offset: the start of the last window, of this one, and the latest.
#[derive(Clone, Copy, Default)]
pub struct Pace(Option<[(i64, i64); 3]>);

impl Pace {
    pub fn note(&mut self, now_ms: i64, offset: i64) {
        let sample = (now_ms, offset);
        self.0 = Some(match self.0 {
            Some([_, _, last])
                if offset < last.1 || !(0..=2 * SILENT_MS).contains(&(now_ms - last.0)) =>
            {
                [sample; 3]
            }
            Some([_, start, last]) if now_ms - start.0 > WINDOW_MS => [start, last, sample],
            Some([earlier, start, _]) => [earlier, start, sample],
            None => [sample; 3],
        });
    }

    pub fn per_second(self, now_ms: i64) -> f64 {
        let Some([first, _, last]) = self.0.filter(|[_, _, last]| now_ms - last.0 <= SILENT_MS)
        else {
            return 0.0;
        };
        let span_ms = (last.0 - first.0) + (now_ms - last.0 - PATIENCE_MS).max(0);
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
}
