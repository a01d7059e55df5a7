//! What is kept in memory, and in checkpoints, about every segment.

use serde::{Deserialize, Serialize};

use super::index::{Entry, IndexEnd};
use crate::record::{Header, NO_TIMESTAMP};

/// However slowly a log grows, its index tells when a record arrived to within this.
const INDEX_INTERVAL_MS: i64 = 1000;

/// A boundary between batches in a segment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Point {
    pub position: u64,
    /// The first offset at or after this point.
    pub offset: i64,
}

/// When a log starts a new segment.
#[derive(Clone, Copy, Debug)]
pub struct Roll {
    pub bytes: u64,
    pub age_ms: i64,
}

impl Roll {
    /// Only when the format demands it.
    pub const NEVER: Roll = Roll { bytes: u64::MAX, age_ms: i64::MAX };
    pub const NOW: Roll = Roll { bytes: 0, age_ms: 0 };
}

/// Names a segment's files within their log.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct SegmentId {
    pub base_offset: i64,
    pub revision: u64,
}

impl SegmentId {
    /// Of a segment as it was appended to.
    pub fn original(base_offset: i64) -> SegmentId {
        SegmentId { base_offset, revision: 0 }
    }

    /// `segments` are those of one copy, in order.
    pub fn find_in(self, segments: &[Segment]) -> Option<&Segment> {
        segments.binary_search_by_key(&self, Segment::id).ok().map(|index| &segments[index])
    }
}

/// Its arrival times are by the steady [`super::Clock`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Segment {
    pub base_offset: i64,
    /// Rises with each rewrite, by the steady clock, so that no two copies give one name to different
    /// bytes. Only revision 0 is appended to, or can be a log's last.
    pub revision: u64,
    pub end: Point,
    pub max_timestamp: i64,
    pub first_arrival: i64,
    pub last_arrival: i64,
    pub(super) index: IndexEnd,
}

impl Segment {
    pub fn new(base_offset: i64, now_ms: i64) -> Segment {
        let end = Point { position: 0, offset: base_offset };
        let last = Entry { point: end, max_timestamp_before: NO_TIMESTAMP, arrival: now_ms };
        Segment {
            base_offset,
            revision: 0,
            end,
            max_timestamp: NO_TIMESTAMP,
            first_arrival: now_ms,
            last_arrival: now_ms,
            index: IndexEnd { count: 0, last },
        }
    }

    pub fn id(&self) -> SegmentId {
        SegmentId { base_offset: self.base_offset, revision: self.revision }
    }

    pub fn is_empty(&self) -> bool {
        self.end.offset == self.base_offset
    }

    pub fn start(&self) -> Point {
        Point { position: 0, offset: self.base_offset }
    }

    pub fn must_roll(&self, batch_bytes: usize, roll: Roll, now_ms: i64) -> bool {
        // Positions are stored in 32 bits.
        let too_large = self.end.position + batch_bytes as u64 > roll.bytes.min(i32::MAX as u64);
        !self.is_empty() && (too_large || now_ms - self.first_arrival >= roll.age_ms)
    }

    /// Takes in the next batch, and returns its index entry if it gets one.
    pub(super) fn extend(
        &mut self,
        batch: Header,
        size: usize,
        arrival: i64,
        index_interval: u64,
    ) -> Option<Entry> {
        if self.is_empty() && self.revision == 0 {
            *self = Segment::new(self.base_offset, arrival);
        }
        let entry = Entry { point: self.end, max_timestamp_before: self.max_timestamp, arrival };
        self.end = Point { position: self.end.position + size as u64, offset: batch.next_offset() };
        self.max_timestamp = self.max_timestamp.max(batch.max_timestamp());
        self.last_arrival = self.last_arrival.max(arrival);
        let (last, position) = (self.index.last, entry.point.position);
        let is_late = position > 0 && arrival - last.arrival >= INDEX_INTERVAL_MS;
        if position - last.point.position < index_interval && !is_late {
            return None;
        }
        self.index = IndexEnd { count: self.index.count + 1, last: entry };
        Some(entry)
    }
}

/// Starts a new segment after a rewritten last one, since only an original is appended to.
pub(super) fn end_with_original(segments: &mut Vec<Segment>, now_ms: i64) {
    if let Some(last) = segments.last().filter(|last| last.revision > 0) {
        segments.push(Segment::new(last.end.offset, now_ms));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_segment_rolls_by_size_or_age_but_never_while_empty() {
        let roll = Roll { bytes: 1000, age_ms: 50 };
        let mut segment = Segment::new(7, 100);
        assert!(!segment.must_roll(5000, roll, 9999));
        segment.end = Point { position: 900, offset: 8 };
        let rolls = [(100, 149), (101, 149), (100, 150)];
        assert_eq!(
            rolls.map(|(size, now)| segment.must_roll(size, roll, now)),
            [false, true, true]
        );
    }
}
