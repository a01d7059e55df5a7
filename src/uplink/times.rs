//! Which timestamps upstream takes, and what stands in for the others.

use std::ops::RangeInclusive;
use std::sync::LazyLock;

use regex::Regex;
use tokio::time::Instant;

use crate::record::NO_TIMESTAMP;

/// Keeps a replaced timestamp, as milliseconds since 1970 in decimal.
pub const HEADER: &[u8] = b"weirlog.timestamp";
/// Kafka's default `message.timestamp.after.max.ms`.
const AHEAD_MS_MAX: i64 = 3_600_000;
/// A clock that shows a time before 2026 has not been set, and cannot judge others.
const PLAUSIBLE_MS: i64 = 1_767_225_600_000;

#[derive(Clone, Debug, PartialEq)]
pub struct Times {
    pub accepted: RangeInclusive<i64>,
    /// The time of sending.
    pub stamp: i64,
}

/// What upstream said that it takes, when it refused a record. It outweighs this box's clock.
#[derive(Clone, Copy)]
pub struct Tolerance {
    earliest: i64,
    latest: i64,
    heard: Instant,
}

impl Tolerance {
    /// No field of the protocol has the range, but Kafka's message and weirlog's end with it.
    pub fn parse(message: &str, now: Instant) -> Option<Tolerance> {
        static RANGE: LazyLock<Regex> = LazyLock::new(|| {
            Regex::new(r"(-?[0-9]+)(?:, | to )(-?[0-9]+)\]?$").expect("the pattern is sound")
        });
        let [earliest, latest] = RANGE.captures(message)?.extract().1.map(|text| text.parse().ok());
        let (earliest, latest): (i64, i64) = (earliest?, latest?);
        // Kafka's sum overflows where there is no bound.
        let latest = if latest < earliest.max(0) { i64::MAX } else { latest };
        Some(Tolerance { earliest, latest, heard: now })
    }

    /// For a refusal that names no range: Kafka's default, by this box's clock.
    pub fn assume(wall_ms: i64, now: Instant) -> Option<Tolerance> {
        let latest = wall_ms + AHEAD_MS_MAX;
        (wall_ms >= PLAUSIBLE_MS).then_some(Tolerance { earliest: i64::MIN, latest, heard: now })
    }
}

impl Times {
    pub fn new(tolerance: Option<Tolerance>, now: Instant, wall_ms: i64) -> Times {
        let Some(Tolerance { earliest, latest, heard }) = tolerance else {
            // This box's clock may be the wrong one, so upstream judges first.
            return Times { accepted: i64::MIN..=i64::MAX, stamp: wall_ms };
        };
        let passed_ms = (now - heard).as_millis() as i64;
        let [earliest, latest] = [earliest, latest].map(|ms| ms.saturating_add(passed_ms));
        let inset = AHEAD_MS_MAX.min(latest.saturating_sub(earliest) / 2);
        // Records grow older on their way.
        let accepted = earliest.saturating_add(inset / 8)..=latest;
        let stamp = match accepted.contains(&wall_ms) {
            true => wall_ms,
            false => wall_ms.clamp(earliest + inset, latest - inset),
        };
        Times { accepted, stamp }
    }

    pub fn accepts(&self, timestamp: i64) -> bool {
        timestamp == NO_TIMESTAMP || self.accepted.contains(&timestamp)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::record::Invalid;

    const NOW: i64 = 1_800_000_000_000;

    #[test]
    fn this_clock_judges_only_after_a_refusal_and_only_if_it_was_ever_set() {
        let now = Instant::now();
        assert!(Times::new(None, now, NOW - 2 * AHEAD_MS_MAX).accepts(NOW));
        let at = |wall_ms| Times::new(Tolerance::assume(wall_ms, now), now, wall_ms);
        assert!(at(NOW).accepts(0) && at(NOW).stamp == NOW);
        assert!(at(NOW).accepts(NOW + AHEAD_MS_MAX) && !at(NOW).accepts(NOW + AHEAD_MS_MAX + 1));
        assert!(at(5000).accepts(NOW));
    }

    #[test]
    fn a_clock_that_is_ahead_gives_way_to_upstreams() {
        let (earliest, latest, heard) = (NOW - i64::MAX, NOW + AHEAD_MS_MAX, Instant::now());
        let kafka = format!(
            "Timestamp 9 of message with offset 0 is out of range. The timestamp should be within \
             [{earliest}, {latest}]"
        );
        let times =
            Times::new(Tolerance::parse(&kafka, heard), heard + Duration::from_secs(7), 2 * NOW);
        assert_eq!(times.stamp, NOW + 7000);
        assert!(times.accepts(0) && times.accepts(latest + 7000) && !times.accepts(2 * NOW));
        assert!(Tolerance::parse("The timestamp is out of range", heard).is_none());
    }

    #[test]
    fn weirlogs_own_refusal_names_the_range_however_many_records_are_at_fault() {
        let one = || Invalid::Timestamp { index: 0, timestamp: 1, min: 5, max: NOW };
        for refusal in [one(), Invalid::Several { cause: one().into(), indexes: [0, 1].into() }] {
            let tolerance = Tolerance::parse(&refusal.to_string(), Instant::now()).unwrap();
            assert_eq!((tolerance.earliest, tolerance.latest), (5, NOW));
        }
    }

    #[test]
    fn a_bound_on_the_past_alone_leaves_the_future_open() {
        let (message, heard) =
            (format!("[{}, {}]", NOW - 1000, NOW.wrapping_add(i64::MAX)), Instant::now());
        let times = Times::new(Tolerance::parse(&message, heard), heard, 0);
        assert!(times.accepts(times.stamp) && times.accepts(2 * NOW) && !times.accepts(0));
        assert!(times.accepts(NO_TIMESTAMP));
    }
}
