//! What a log's settings call for at a given time: a roll, a later start, or compaction.

use super::{Cleaning, Moment, Segment};
use crate::config::topic::Settings;

/// However short a retention is, the active segment is not rolled more often than this for it.
const ROLL_MS_MIN: i64 = 1000;
const SQUEEZED_BYTES_MIN: u64 = 64 << 10;

/// One copy of a log as it stands, with its topic's settings.
pub struct Upkeep<'a> {
    pub segments: &'a [Segment],
    pub size_bytes: u64,
    pub cleaning: &'a Cleaning,
    pub start_offset: i64,
    /// Nothing from here on is deleted or compacted: it is not durable, decided or forwarded.
    pub stable_offset: i64,
    pub settings: &'a Settings,
    pub moment: &'a Moment,
}

impl Upkeep<'_> {
    /// The segments that still hold records of the log, and their size.
    fn live(&self) -> (&[Segment], u64) {
        let gone = self.segments.partition_point(|s| s.end.offset <= self.start_offset);
        (&self.segments[gone..], self.size_bytes - bytes(&self.segments[..gone]))
    }

    fn expires_ms(&self, segment: &Segment) -> Option<i64> {
        let (retention_ms, arrival) = (self.settings.retention_ms?, segment.last_arrival);
        Some(if self.settings.retention_by_timestamp && segment.max_timestamp >= 0 {
            self.moment.due_by_timestamp(segment.max_timestamp, arrival, retention_ms)
        } else {
            self.moment.due(arrival, retention_ms)
        })
    }

    /// Where the log starts once retention has had its way. As in Kafka, a size keeps at least that.
    pub fn retained_from(&self) -> i64 {
        let (segments, mut size) = self.live();
        let goes = |segment: &&Segment| {
            size -= segment.end.position;
            let too_large = self.settings.retention_bytes.is_some_and(|most| size >= most);
            let too_old = self.expires_ms(segment).is_some_and(|due| due <= self.moment.now_ms);
            segment.end.offset <= self.stable_offset && (too_large || too_old)
        };
        segments.iter().take_while(goes).last().map_or(self.start_offset, |last| last.end.offset)
    }

    /// How long the record at `offset` has left, while the log grows by `bytes_per_second`.
    pub fn time_left_ms(&self, offset: i64, bytes_per_second: f64) -> Option<i64> {
        let from = &self.segments[self.segments.partition_point(|s| s.end.offset <= offset)..];
        let (holder, later) = from.split_first()?;
        let by_time = self.expires_ms(holder).map(|due| due.saturating_sub(self.moment.now_ms));
        let by_size =
            self.settings.retention_bytes.filter(|_| bytes_per_second > 0.0).map(|most| {
                (most.saturating_sub(bytes(later)) as f64 / bytes_per_second * 1000.0) as i64
            });
        by_time.into_iter().chain(by_size).min().map(|ms| ms.max(0))
    }

    /// Without these rolls a quiet log would never be compacted, and a slow one would keep its first
    /// records for as long as a segment takes to fill.
    fn rolls_ms(&self) -> Option<i64> {
        let Settings { compact, segment_ms, max_compaction_lag_ms, retention_ms, .. } =
            *self.settings;
        let active = self.segments.last().filter(|active| !active.is_empty())?;
        let for_compaction = compact.then_some(segment_ms.min(max_compaction_lag_ms));
        let age_ms =
            for_compaction.into_iter().chain(retention_ms.map(|ms| ms.max(ROLL_MS_MIN))).min()?;
        Some(self.moment.due(active.first_arrival, age_ms))
    }

    pub fn wants_roll(&self) -> bool {
        self.rolls_ms().is_some_and(|due| due <= self.moment.now_ms)
    }

    fn cleanable_ms(&self, segment: &Segment) -> i64 {
        self.moment.due(segment.last_arrival, self.settings.min_compaction_lag_ms)
    }

    /// The live segments that take no more writes.
    fn sealed(&self) -> &[Segment] {
        let (live, active) = (self.live().0, self.segments.last().map(|last| last.base_offset));
        &live[..live.partition_point(|segment| Some(segment.base_offset) < active)]
    }

    /// The segments that compaction may rewrite.
    pub fn cleanable(&self) -> &[Segment] {
        let sealed = if self.settings.compact { self.sealed() } else { &[] };
        let is_ready = |segment: &&Segment| {
            segment.end.offset <= self.stable_offset
                && self.cleanable_ms(segment) <= self.moment.now_ms
        };
        &sealed[..sealed.iter().take_while(is_ready).count()]
    }

    fn dirty<'s>(&self, segments: &'s [Segment]) -> &'s [Segment] {
        &segments[segments.partition_point(|s| s.end.offset <= self.cleaning.clean_offset())..]
    }

    /// The bytes that no compaction has been over, the active segment's included.
    pub fn dirty_bytes(&self) -> u64 {
        if self.settings.compact { bytes(self.dirty(self.live().0)) } else { 0 }
    }

    /// When compaction is due whatever the dirty ratio: for the maximum lag, or for tombstones.
    fn overdue_ms(&self, cleanable: &[Segment]) -> Option<i64> {
        let lagging = self.dirty(cleanable).first().map(|oldest| {
            self.moment.due(oldest.first_arrival, self.settings.max_compaction_lag_ms)
        });
        let tombstones =
            self.cleaning.first_expiry_ms(cleanable.last()?.end.offset, self.settings, self.moment);
        lagging.into_iter().chain(tombstones).min()
    }

    /// The least that is worth a compaction on a disk that is short of room.
    fn squeezed_bytes_min(&self) -> u64 {
        (self.size_bytes / 16).max(SQUEEZED_BYTES_MIN)
    }

    pub fn wants_roll_for_room(&self) -> bool {
        let active = self.segments.last().filter(|_| self.settings.compact);
        active.is_some_and(|active| active.end.position >= self.squeezed_bytes_min())
    }

    pub fn wants_compaction_for_room(&self) -> bool {
        bytes(self.dirty(self.cleanable())) >= self.squeezed_bytes_min()
    }

    pub fn wants_compaction(&self) -> bool {
        let cleanable = self.cleanable();
        let dirty = bytes(self.dirty(cleanable)) as f64;
        (dirty > 0.0 && dirty >= self.settings.min_dirty_ratio * bytes(cleanable) as f64)
            || self.overdue_ms(cleanable).is_some_and(|due| due <= self.moment.now_ms)
    }

    /// When time alone next changes any of these answers.
    pub fn next_ms(&self) -> Option<i64> {
        let cleanable = self.cleanable();
        let held_back = self.sealed().get(cleanable.len()).filter(|_| self.settings.compact);
        let deadlines = [
            self.live().0.first().and_then(|oldest| self.expires_ms(oldest)),
            self.rolls_ms(),
            held_back.map(|segment| self.cleanable_ms(segment)),
            self.overdue_ms(cleanable),
        ];
        deadlines
            .into_iter()
            .flatten()
            .filter(|&due| due > self.moment.now_ms && due < i64::MAX)
            .min()
    }
}

fn bytes(segments: &[Segment]) -> u64 {
    segments.iter().map(|segment| segment.end.position).sum()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::log::Point;

    /// Judges four segments of 10 offsets and 100 bytes, which arrived 1,000 ms apart from time 0.
    fn judge<T>(
        given: &[(&str, &str)],
        stable_offset: i64,
        now_ms: i64,
        ask: impl Fn(&Upkeep) -> T,
    ) -> T {
        let segment = |index: i64| Segment {
            end: Point { position: 100, offset: index * 10 + 10 },
            max_timestamp: [0, 4_102_444_800_000, -1, 0][index as usize],
            ..Segment::new(index * 10, index * 1000)
        };
        let overrides = given.iter().map(|&(name, value)| (name.into(), value.into())).collect();
        ask(&Upkeep {
            segments: &[0, 1, 2, 3].map(segment),
            size_bytes: 400,
            cleaning: &Cleaning::default(),
            start_offset: 0,
            stable_offset,
            settings: &Settings::resolve(&Default::default(), &overrides),
            moment: &Moment::at(now_ms),
        })
    }

    #[test]
    fn age_goes_by_arrival_whatever_the_records_say() {
        let at = |now_ms| {
            judge(&[("retention.ms", "5000")], 40, now_ms, |log| {
                (log.retained_from(), log.next_ms())
            })
        };
        assert_eq!(at(4999), (0, Some(5000)));
        assert_eq!([5000, 7999, 8000].map(|now_ms| at(now_ms).0), [10, 30, 40]);
    }

    #[test]
    fn under_kafkas_rule_a_future_record_holds_the_log() {
        let given = [("retention.ms", "5000"), ("weirlog.retention.by", "timestamp")];
        assert_eq!(judge(&given, 40, 99_000, |log| log.retained_from()), 10);
    }

    #[test]
    fn a_size_keeps_at_least_that_much_and_all_that_is_undecided() {
        let start = |most, stable| {
            judge(&[("retention.bytes", most)], stable, 0, |log| log.retained_from())
        };
        assert_eq!(
            [start("301", 40), start("300", 40), start("0", 40), start("0", 25)],
            [0, 10, 40, 20]
        );
        let left = judge(&[("retention.bytes", "500")], 40, 0, |log| log.time_left_ms(15, 100.0));
        assert_eq!(left, Some(3000));
    }

    #[test]
    fn a_topic_that_is_only_compacted_keeps_its_records_and_its_lag() {
        let given = [
            ("cleanup.policy", "compact"),
            ("retention.ms", "1"),
            ("min.compaction.lag.ms", "2500"),
        ];
        let at = |stable, now_ms| {
            judge(&given, stable, now_ms, |log| {
                (log.retained_from(), log.cleanable().len(), log.wants_compaction())
            })
        };
        assert_eq!(
            [at(40, 2499), at(40, 3500), at(40, 9000), at(15, 9000)],
            [(0, 0, false), (0, 2, true), (0, 3, true), (0, 1, true)]
        );
        assert_eq!(judge(&given, 40, 3000, |log| log.next_ms()), Some(3500));
    }
}
