//! The clock that records age by. It follows the monotonic clock and resumes where the last run
//! left it, so no step of the wall clock moves it.
//!
//! Time that it did not see, such as downtime, is learned from two readings of a synchronised wall
//! clock, and ages only what had arrived by the first.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::Relaxed};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::stats::wall_clock_ms;

/// A smaller difference between the clocks waits until it has grown.
const UNSEEN_MS_MIN: i64 = 1000;
const UNSEEN_KEPT: usize = 64;

#[derive(Clone, Copy, Default)]
pub struct Wall {
    pub ms: i64,
    /// By the kernel's word.
    pub synchronised: bool,
}

impl Wall {
    pub fn now() -> Wall {
        // Setting the clock ends its synchronisation, so the time is read first.
        Wall { ms: wall_clock_ms(), synchronised: clock_is_synchronised() }
    }
}

#[allow(unsafe_code)]
pub fn clock_is_synchronised() -> bool {
    // SAFETY: `timex` is plain integers, and with `modes` zero the call only fills it in.
    let state = unsafe { libc::adjtimex(&mut std::mem::zeroed()) };
    (libc::TIME_OK..libc::TIME_ERROR).contains(&state)
}

/// What checkpoints keep of the clock. All its times are steady ones.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Timeline {
    now_ms: i64,
    /// Arrivals before this are not to be relied on, and count as this.
    known_since_ms: i64,
    /// When a synchronised wall clock was last read, and the most that it has ever led by.
    anchor: Option<(i64, i64)>,
    /// Rising times, each with an amount that passed unseen after it.
    unseen: Vec<(i64, i64)>,
}

impl Timeline {
    /// The time until the next reading will age nothing.
    pub fn paused(&self) -> Timeline {
        Timeline { anchor: None, ..self.clone() }
    }

    fn observe(&mut self, now_ms: i64, wall: Wall) {
        self.now_ms = now_ms;
        if !wall.synchronised {
            return;
        }
        let lead_ms = wall.ms - now_ms;
        let (at_ms, known_lead_ms) = self.anchor.unwrap_or((now_ms, lead_ms));
        if lead_ms - known_lead_ms < UNSEEN_MS_MIN {
            self.anchor = Some((now_ms, known_lead_ms));
            return;
        }
        self.anchor = Some((now_ms, lead_ms));
        self.unseen.push((at_ms, lead_ms - known_lead_ms));
        if self.unseen.len() > UNSEEN_KEPT {
            // Moving an amount earlier ages fewer records, never more.
            let least = (1..self.unseen.len()).min_by_key(|&index| self.unseen[index].1);
            let index = least.expect("there are many");
            self.unseen[index - 1].1 += self.unseen.remove(index).1;
        }
    }
}

/// One reading of the clock, for decisions.
#[derive(Clone)]
pub struct Moment {
    pub now_ms: i64,
    wall: Wall,
    timeline: Arc<Timeline>,
}

impl Moment {
    /// When something that happened at `at_ms` is `age_ms` old.
    pub fn due(&self, at_ms: i64, age_ms: i64) -> i64 {
        let at_ms = at_ms.max(self.timeline.known_since_ms);
        let after = self.timeline.unseen.iter().filter(|&&(since_ms, _)| at_ms <= since_ms);
        (at_ms - after.map(|&(_, amount)| amount).sum::<i64>()).saturating_add(age_ms)
    }

    pub fn age_ms(&self, at_ms: i64) -> i64 {
        (self.now_ms - self.due(at_ms, 0)).max(0)
    }

    /// As [`Self::due`], by a record's own time. A wall clock that may have been stepped is believed
    /// only as far as the steady clock or the record's arrival bears it out.
    pub fn due_by_timestamp(&self, timestamp: i64, arrival_ms: i64, age_ms: i64) -> i64 {
        let due = |lead_ms: i64| timestamp.saturating_add(age_ms).saturating_sub(lead_ms);
        let by_wall = due(self.wall.ms - self.now_ms);
        if self.wall.synchronised {
            return by_wall;
        }
        let by_steady = due(self.timeline.anchor.map_or(0, |(_, lead_ms)| lead_ms));
        by_wall.max(by_steady.min(self.due(arrival_ms, age_ms)))
    }

    /// When it changes, deadlines that were worked out before are late.
    pub fn unseen_ms(&self) -> i64 {
        self.timeline.unseen.iter().map(|&(_, amount)| amount).sum()
    }

    pub fn timeline(&self) -> Timeline {
        Timeline::clone(&self.timeline)
    }
}

pub struct Clock {
    started: Instant,
    started_ms: AtomicI64,
    read_wall: fn() -> Wall,
    timeline: Mutex<Arc<Timeline>>,
    has_resumed: AtomicBool,
}

impl Clock {
    pub fn new(read_wall: fn() -> Wall) -> Arc<Clock> {
        let (started, timeline) = (Instant::now(), Mutex::default());
        Arc::new(Clock {
            started,
            started_ms: AtomicI64::new(0),
            read_wall,
            timeline,
            has_resumed: false.into(),
        })
    }

    pub fn now_ms(&self) -> i64 {
        self.started_ms.load(Relaxed) + self.started.elapsed().as_millis() as i64
    }

    pub fn moment(&self) -> Moment {
        let mut timeline = self.timeline.lock();
        let (wall, now_ms) = ((self.read_wall)(), self.now_ms());
        Arc::make_mut(&mut timeline).observe(now_ms, wall);
        Moment { now_ms, wall, timeline: timeline.clone() }
    }

    /// Takes up a stored timeline, unless it has a later one.
    pub(super) fn resume(&self, stored: &Timeline) {
        self.pass(stored.now_ms);
        self.has_resumed.store(true, Relaxed);
        let mut timeline = self.timeline.lock();
        if stored.now_ms >= timeline.now_ms {
            *timeline = Arc::new(stored.clone());
        }
    }

    /// Moves on to just after a time that was found stored.
    pub(crate) fn pass(&self, stored_ms: i64) {
        self.started_ms.fetch_add((stored_ms + 1 - self.now_ms()).max(0), Relaxed);
    }

    /// If no disk had a timeline, all that they hold counts as arriving now.
    pub fn begin_if_new(&self) {
        if self.has_resumed.swap(true, Relaxed) {
            return;
        }
        self.pass((self.read_wall)().ms);
        Arc::make_mut(&mut self.timeline.lock()).known_since_ms = self.now_ms();
    }
}

#[cfg(test)]
impl Moment {
    pub fn at(now_ms: i64) -> Moment {
        Moment { now_ms, wall: Wall { ms: now_ms, synchronised: true }, timeline: Arc::default() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const YEAR: i64 = 365 * 86_400_000;

    /// After readings of the steady time, the wall time and whether that was synchronised.
    fn after(readings: &[(i64, i64, bool)]) -> Moment {
        let (mut timeline, mut wall) = (Timeline::default(), Wall::default());
        for &(now_ms, ms, synchronised) in readings {
            wall = Wall { ms, synchronised };
            timeline.observe(now_ms, wall);
        }
        Moment { now_ms: timeline.now_ms, wall, timeline: Arc::new(timeline) }
    }

    #[test]
    fn a_step_ages_nothing_unless_the_clock_is_synchronised_on_both_sides() {
        for (before, since) in [(true, false), (false, false), (false, true)] {
            assert_eq!(after(&[(10, 10, before), (30, 5 * YEAR, since)]).age_ms(10), 20);
        }
        assert_eq!(after(&[(10, 10, true), (30, YEAR + 30, true)]).age_ms(10), YEAR + 20);
    }

    #[test]
    fn downtime_does_not_age_what_arrived_before_the_clock_was_synchronised_again() {
        let moment = after(&[(10, 10, true), (20, 0, false), (30, YEAR + 30, true)]);
        assert_eq!([10, 20].map(|arrival| moment.age_ms(arrival)), [YEAR + 20, 10]);
    }

    #[test]
    fn the_time_in_a_backup_ages_nothing() {
        let mut timeline = after(&[(10, 10, true), (20, 20, true)]).timeline.paused();
        let wall = Wall { ms: YEAR, synchronised: true };
        timeline.observe(30, wall);
        assert_eq!(Moment { now_ms: 30, wall, timeline: Arc::new(timeline) }.age_ms(10), 20);
    }

    #[test]
    fn a_step_back_and_forth_ages_nothing() {
        let moment = after(&[(10, YEAR, true), (20, 0, true), (30, YEAR + 20, true)]);
        assert_eq!(moment.age_ms(10), 20);
    }

    #[test]
    fn a_long_history_is_bounded_and_never_overstates_an_age() {
        let readings = Vec::from_iter((0..1000).map(|day| (day * 10, day * 5010, true)));
        let moment = after(&readings);
        assert_eq!((moment.timeline.unseen.len(), moment.age_ms(0)), (UNSEEN_KEPT, 999 * 5010));
        assert!((0..1000).all(|day| moment.age_ms(day * 10) <= (999 - day) * 5010));
    }

    #[test]
    fn by_timestamp_an_unsynchronised_step_expires_no_fresh_record() {
        let stepped = after(&[(YEAR, YEAR, false), (YEAR + 5, 9 * YEAR, false)]);
        assert_eq!(stepped.due_by_timestamp(YEAR, YEAR, 100), YEAR + 100);
        assert!(stepped.due_by_timestamp(0, YEAR, 100) < stepped.now_ms);
        // The box first started in 1970, and its clock was then set by hand.
        let corrected = after(&[(10, 57 * YEAR, false)]);
        assert_eq!(corrected.due_by_timestamp(57 * YEAR, 10, 100), 110);
    }
}
