//! How slowly a client may send a request that it has begun.

use std::io;
use std::time::Duration;

use tokio::time::Instant;

use crate::broker::Reservation;

/// How long it may pause.
const STALL: Duration = Duration::from_secs(30);
/// While memory is short, one that holds more than this must send as much again in each `STRIDE`.
pub const STRIDE_BYTES: usize = 8 << 10;
const STRIDE: Duration = Duration::from_secs(2);
/// One that has a turn keeps others waiting. It may fall this far behind a pace of 1 MB/s.
const TURN_SLACK: Duration = Duration::from_secs(2);
const TURN_NANOS_PER_BYTE: u64 = 1000;

/// Its clocks start only when we have to wait, so a client that keeps up costs no reading of the time.
#[derive(Default)]
pub struct Pace {
    silent_since: Option<Instant>,
    stride_since: Option<Instant>,
    stride_bytes: usize,
    turn_ends: Option<Instant>,
}

#[derive(Clone, Copy)]
pub struct Standing {
    pub has_turn: bool,
    pub is_memory_short: bool,
    pub held_bytes: usize,
}

impl Standing {
    /// It first gives up a turn that it no longer needs.
    pub fn of(held: &mut Reservation, held_bytes: usize) -> Standing {
        held.end_needless_turn();
        let (has_turn, is_memory_short) = (held.has_turn(), held.memory().is_nearly_full());
        Standing { has_turn, is_memory_short, held_bytes }
    }
}

impl Pace {
    /// Returns whether they complete a stride.
    pub fn note_bytes(&mut self, bytes: usize) -> bool {
        let earned = Duration::from_nanos(bytes as u64 * TURN_NANOS_PER_BYTE);
        (self.silent_since, self.turn_ends) = (None, self.turn_ends.map(|ends| ends + earned));
        self.stride_bytes += bytes;
        let is_complete = self.stride_bytes >= STRIDE_BYTES;
        if is_complete {
            (self.stride_since, self.stride_bytes) = (None, 0);
        }
        is_complete
    }

    pub fn begin_turn(&mut self, now: Instant) {
        self.turn_ends = Some(now + TURN_SLACK);
    }

    /// When to [`Self::enforce`] it, if nothing more has come.
    pub fn next_look(&mut self, now: impl FnOnce() -> Instant) -> Instant {
        let silent_since = *self.silent_since.get_or_insert_with(now);
        let stride_ends = *self.stride_since.get_or_insert(silent_since) + STRIDE;
        self.turn_ends = self.turn_ends.map(|ends| ends.min(silent_since + TURN_SLACK));
        self.turn_ends.map_or(stride_ends, |ends| ends.min(stride_ends))
    }

    pub fn lags(&self, now: Instant) -> bool {
        self.stride_since.is_some_and(|since| since + STRIDE <= now)
    }

    pub fn enforce(&mut self, standing: Standing) -> io::Result<()> {
        let verdict = self.judge(Instant::now(), standing);
        verdict.map_err(|cause| io::Error::new(io::ErrorKind::TimedOut, cause))
    }

    /// The error says why the connection must close.
    fn judge(&mut self, now: Instant, standing: Standing) -> Result<(), &'static str> {
        if self.silent_since.is_some_and(|since| since + STALL <= now) {
            return Err("it stalled in the middle of a request");
        }
        self.turn_ends.take_if(|_| !standing.has_turn);
        let hoards = standing.is_memory_short && standing.held_bytes > STRIDE_BYTES;
        if self.turn_ends.is_some_and(|ends| ends <= now) || (hoards && self.lags(now)) {
            return Err("it stalled in the middle of a request while limits.memory was short");
        }
        if self.lags(now) {
            self.stride_since = Some(now);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// After how many seconds a client that sends `rate` bytes in each is closed, within a minute.
    fn closed_after(rate: usize, standing: Standing) -> Option<u64> {
        let (start, mut pace) = (Instant::now(), Pace::default());
        if standing.has_turn {
            pace.begin_turn(start);
        }
        (0..60).find(|&second| {
            let now = start + Duration::from_secs(second);
            if rate > 0 {
                pace.note_bytes(rate);
            }
            let is_closed = pace.next_look(|| now) <= now && pace.judge(now, standing).is_err();
            assert!(is_closed || pace.next_look(|| now) > now, "the timer spins");
            is_closed
        })
    }

    #[test]
    fn a_slow_client_is_closed_only_when_it_is_silent_or_holds_what_others_need() {
        let calm = Standing { has_turn: false, is_memory_short: false, held_bytes: 1 << 20 };
        let short = Standing { is_memory_short: true, ..calm };
        let (frugal, ahead) =
            (Standing { held_bytes: 100, ..short }, Standing { has_turn: true, ..short });
        assert_eq!([0, 1].map(|rate| closed_after(rate, calm)), [Some(30), None]);
        assert_eq!([0, 1].map(|rate| closed_after(rate, frugal)), [Some(30), None]);
        assert_eq!([0, 1, 10_000].map(|rate| closed_after(rate, short)), [Some(2), Some(2), None]);
        assert_eq!([10_000, 5_000_000].map(|rate| closed_after(rate, ahead)), [Some(3), None]);
    }
}
