//! The phases of a run and what is counted in them. It does no I/O and is handed the time.

use std::time::{Duration, Instant};

use hdrhistogram::Histogram;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::workload::{Acks, Length, Workload};

/// For how long after the timed part a paced run still sends requests that were due within it.
const BACKLOG_GRACE: Duration = Duration::from_secs(5);
/// Batches on their way to the readers. Beyond this many, further ones are not timed.
const DELIVERIES_MAX: usize = 1 << 20;
const LATENCY_MAX_US: u64 = 3600 * 1_000_000;

#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Phase {
    WarmUp,
    Timed { from: Instant },
    Over { from: Instant, until: Instant },
}

/// A batch's acknowledgement and its arrival at each reader, which come in any order.
#[derive(Default)]
struct Delivery {
    intended: Option<Instant>,
    read: SmallVec<[Instant; 4]>,
}

/// What happened in the timed part. Latencies are in microseconds.
pub struct Timed {
    pub requests: u64,
    pub records_read: u64,
    /// Records acknowledged, or in a replay read, in each second.
    pub records_by_second: Vec<u64>,
    pub to_acknowledgement: Histogram<u64>,
    pub to_reader: Histogram<u64>,
}

pub struct Meter {
    workload: Workload,
    length: Length,
    started: Instant,
    started_unix_ms: i64,
    pub phase: Phase,
    pub timed: Timed,
    /// Over the whole run.
    pub requests_acknowledged: u64,
    pub bytes_acknowledged: u64,
    bytes_sent: u64,
    records_read: u64,
    last_progress: Instant,
    deliveries: FxHashMap<(i32, i64), Delivery>,
}

impl Meter {
    pub fn new(workload: Workload, length: Length, now: Instant, now_unix_ms: i64) -> Meter {
        let histogram = || Histogram::new_with_max(LATENCY_MAX_US, 3).expect("constant bounds");
        Meter {
            workload,
            length,
            started: now,
            started_unix_ms: now_unix_ms,
            phase: Phase::WarmUp,
            timed: Timed {
                requests: 0,
                records_read: 0,
                records_by_second: Vec::new(),
                to_acknowledgement: histogram(),
                to_reader: histogram(),
            },
            requests_acknowledged: 0,
            bytes_acknowledged: 0,
            bytes_sent: 0,
            records_read: 0,
            last_progress: now,
            deliveries: FxHashMap::default(),
        }
    }

    pub fn unix_ms(&self, now: Instant) -> i64 {
        self.started_unix_ms + (now - self.started).as_millis() as i64
    }

    /// When the present phase ends at the latest.
    pub fn phase_end(&self) -> Option<Instant> {
        match self.phase {
            Phase::WarmUp => Some(self.started + self.length.warm_up),
            Phase::Timed { from } => Some(from + self.length.timed),
            Phase::Over { .. } => None,
        }
    }

    /// Moves to the next phase if it is time, and says whether it did.
    pub fn advance(&mut self, now: Instant) -> bool {
        let is_due = self.phase_end().is_some_and(|end| now >= end)
            || self.records_read >= self.length.reads_max;
        let written = self.bytes_acknowledged;
        self.phase = match self.phase {
            Phase::WarmUp if is_due || written > self.length.bytes_max / 4 => {
                Phase::Timed { from: now }
            }
            Phase::Timed { from } if is_due || written >= self.length.bytes_max => {
                Phase::Over { from, until: now }
            }
            _ => return false,
        };
        true
    }

    pub fn may_send(&self, intended: Instant, now: Instant) -> bool {
        self.bytes_sent < self.length.bytes_max
            && match self.phase {
                Phase::Over { until, .. } => intended < until && now < until + BACKLOG_GRACE,
                _ => true,
            }
    }

    /// Whether a reply, or records for a reader, are still to come.
    pub fn is_waiting(&self) -> bool {
        let written = self.requests_acknowledged * self.workload.records_per_request();
        self.bytes_acknowledged < self.bytes_sent
            || self.records_read < written * u64::from(self.workload.readers)
            || (self.workload.replay_bytes.is_some() && self.phase_end().is_some())
    }

    pub fn stalled_for(&self, now: Instant) -> Duration {
        if self.is_waiting() { now - self.last_progress } else { Duration::ZERO }
    }

    pub fn on_sent(&mut self, bytes: u64, now: Instant) {
        if !self.is_waiting() {
            self.last_progress = now;
        }
        self.bytes_sent += bytes;
    }

    /// A request is complete. With `acks=0` that only means written, and there is no latency.
    pub fn on_acknowledged(&mut self, bytes: u64, intended: Option<Instant>, now: Instant) {
        self.last_progress = now;
        self.requests_acknowledged += 1;
        self.bytes_acknowledged += bytes;
        if let Phase::Timed { from } = self.phase {
            self.timed.requests += 1;
            self.count(self.workload.records_per_request(), now - from);
        }
        if let Some(intended) = intended.filter(|&intended| self.is_timed(intended)) {
            self.timed.to_acknowledgement.saturating_record((now - intended).as_micros() as u64);
        }
    }

    /// The broker has named the offset of a batch that was meant to be sent at `intended`.
    pub fn on_offset(&mut self, partition: i32, offset: i64, intended: Instant) {
        self.update_delivery((partition, offset), |delivery| delivery.intended = Some(intended));
    }

    pub fn on_read(&mut self, partition: i32, offset: i64, records: u64, now: Instant) {
        self.last_progress = now;
        self.records_read += records;
        if let Phase::Timed { from } = self.phase {
            self.timed.records_read += records;
            if self.workload.replay_bytes.is_some() {
                self.count(records, now - from);
            }
        }
        self.update_delivery((partition, offset), |delivery| delivery.read.push(now));
    }

    fn update_delivery(&mut self, batch: (i32, i64), update: impl FnOnce(&mut Delivery)) {
        let Workload { readers, acks, replay_bytes, .. } = self.workload;
        if readers == 0 || acks == Acks::None || replay_bytes.is_some() {
            return;
        }
        let has_room = self.deliveries.len() < DELIVERIES_MAX;
        let Some(mut delivery) =
            self.deliveries.remove(&batch).or_else(|| has_room.then(Delivery::default))
        else {
            return;
        };
        update(&mut delivery);
        match delivery.intended.filter(|_| delivery.read.len() == readers as usize) {
            Some(intended) if self.is_timed(intended) => {
                for read in delivery.read {
                    self.timed.to_reader.saturating_record((read - intended).as_micros() as u64);
                }
            }
            Some(_) => {}
            None => drop(self.deliveries.insert(batch, delivery)),
        }
    }

    /// A slow reply counts even if it comes after the timed part.
    fn is_timed(&self, intended: Instant) -> bool {
        matches!(self.phase, Phase::Timed { from } | Phase::Over { from, .. } if intended >= from)
    }

    fn count(&mut self, records: u64, elapsed: Duration) {
        let second = elapsed.as_secs() as usize;
        let seconds = &mut self.timed.records_by_second;
        seconds.resize(seconds.len().max(second + 1), 0);
        seconds[second] += records;
    }
}

#[cfg(test)]
mod tests {
    use super::super::workload::Preset;
    use super::*;

    #[test]
    fn latency_runs_from_the_intended_time_and_outlives_the_timed_part() {
        let start = Instant::now();
        let at = |ms| start + Duration::from_millis(ms);
        let second = Duration::from_secs(1);
        let length = Length::new(second, second, u64::MAX);
        let mut meter = Meter::new(Preset::Light.workload(), length, start, 0);

        meter.on_sent(100, at(0));
        meter.on_offset(0, 0, at(0));
        meter.on_acknowledged(100, Some(at(0)), at(900));
        meter.on_read(0, 0, 16, at(900));
        assert!(meter.advance(at(1000)) && meter.advance(at(2000)));
        assert!(meter.may_send(at(1999), at(2000)) && !meter.may_send(at(2000), at(2000)));

        meter.on_sent(100, at(2000));
        meter.on_read(0, 16, 16, at(2000));
        assert!(meter.is_waiting());
        meter.on_offset(0, 16, at(1999));
        meter.on_acknowledged(100, Some(at(1999)), at(2001));
        assert!(!meter.is_waiting());

        let Timed { requests, to_acknowledgement, to_reader, .. } = meter.timed;
        assert_eq!(requests, 0);
        assert_eq!((to_acknowledgement.len(), to_acknowledgement.max()), (1, 2000));
        assert_eq!((to_reader.len(), to_reader.max()), (1, 1000));
    }
}
