//! Decides when a point ends, when the history is worth a write, and what a time of day is worth.

use super::point::{POINT_SECONDS, Point};
use super::ring::{Ring, SLOTS};
use crate::log::Wall;
use crate::stats::{Event, EventKind, Urgency};

/// The wall clock has been stepped if it gains or loses this much in a second.
const STEP_MS_MIN: u64 = 10_000;
/// After a shorter stop the last point goes on, so that restarts in a loop do not use up the ring.
const RESUMED_WITHIN_MS: u64 = 600_000;
/// An event is noticed within this time.
const NOTICE_MS_MAX: i64 = 10_000;

#[derive(Clone, Copy)]
pub struct Now {
    /// Since the start, by the monotonic clock.
    pub steady_ms: i64,
    pub wall: Wall,
}

impl Now {
    fn lead_ms(self) -> i64 {
        self.wall.ms - self.steady_ms
    }
}

pub struct Recorder {
    ring: Ring,
    pub open: Point,
    last: Now,
    /// Points of this run that were dated by a clock that was not synchronised, each with its lead.
    doubted: Vec<(u64, i64)>,
    is_worth_writing: bool,
    has_hurried: bool,
}

impl Recorder {
    pub fn new(ring: Ring, now: Now) -> Recorder {
        let is_recent = |last: &Point| last.end_ms.abs_diff(now.wall.ms) < RESUMED_WITHIN_MS;
        let mut open = match ring.last() {
            Some(last) if last.seconds < POINT_SECONDS && is_recent(&last) => last,
            last => Point { serial: last.map_or(0, |last| last.serial + 1), ..Point::default() },
        };
        open.starts = open.starts.saturating_add(1);
        (open.end_ms, open.clock_synchronised) = (now.wall.ms, now.wall.synchronised);
        let doubted = Vec::new();
        Recorder { ring, open, last: now, doubted, is_worth_writing: false, has_hurried: false }
    }

    /// With the point that is still open.
    pub fn ring(&self) -> Ring {
        let mut ring = self.ring.clone();
        ring.put(&self.open);
        ring
    }

    /// `events` are those since the last call. Returns whether to write the ring now: when a point
    /// has ended, and once before that if it tells of something that the box may not outlive.
    pub fn advance(&mut self, now: Now, events: Vec<Event>) -> bool {
        self.follow_clock(now);
        for mut event in events {
            // It may have been dated before a step.
            event.time_ms = event.time_ms.clamp(now.wall.ms - NOTICE_MS_MAX, now.wall.ms);
            let is_urgent =
                event.kind.urgency() == Urgency::Error || event.kind == EventKind::Recovery;
            if self.open.note_event(event) && is_urgent && !self.has_hurried {
                (self.is_worth_writing, self.has_hurried) = (true, true);
            }
        }
        if self.open.seconds >= POINT_SECONDS {
            self.end_point(now);
        }
        std::mem::take(&mut self.is_worth_writing)
    }

    fn follow_clock(&mut self, now: Now) {
        let last = std::mem::replace(&mut self.last, now);
        let step_ms = now.lead_ms() - last.lead_ms();
        if step_ms.unsigned_abs() >= STEP_MS_MIN {
            self.open.shift(step_ms);
            let message = format!("the clock has stepped by {:+} s", step_ms / 1000);
            let (kind, time_ms) = (EventKind::Node, now.wall.ms);
            self.open.note_event(Event { kind, message, time_ms, count: 1 });
        }
        self.open.seconds += (now.steady_ms / 1000 - last.steady_ms / 1000) as u32;
        (self.open.end_ms, self.open.clock_synchronised) = (now.wall.ms, now.wall.synchronised);
        if !now.wall.synchronised {
            return;
        }
        // The monotonic clock tells when they really were.
        for (serial, lead_ms) in std::mem::take(&mut self.doubted) {
            let error_ms = now.lead_ms() - lead_ms;
            let wrong = self.ring.get(serial).filter(|_| error_ms.unsigned_abs() >= STEP_MS_MIN);
            if let Some(mut point) = wrong {
                point.shift(error_ms);
                self.ring.put(&Point { clock_synchronised: true, ..point });
            }
        }
    }

    fn end_point(&mut self, now: Now) {
        self.ring.put(&self.open);
        let serial = self.open.serial;
        if !now.wall.synchronised {
            self.doubted.retain(|&(earlier, _)| earlier + SLOTS > serial);
            self.doubted.push((serial, now.lead_ms()));
        }
        self.open = Point { serial: serial + 1, end_ms: now.wall.ms, ..Point::default() };
        (self.is_worth_writing, self.has_hurried) = (true, false);
    }

    /// What to write: an open point that has not yet had a second is not worth a slot.
    pub fn to_write(&self) -> Ring {
        let is_blank = self.open.seconds == 0 && self.open.events.is_empty();
        if is_blank { self.ring.clone() } else { self.ring() }
    }
}
