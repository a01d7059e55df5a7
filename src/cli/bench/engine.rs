//! The load generator's event loop: one thread, edge-triggered epoll and a timerfd. Tokio's timers
//! tick in milliseconds, which is coarser than the latencies measured here.

use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};

use super::interrupt;
use super::meter::Meter;
use super::reader::Reader;
use super::writer::Writer;

const TIMER: u64 = u64::MAX;
pub const EVENTS_MAX: usize = 256;
/// How often a silent run looks for a stall or a signal.
pub const WATCH_INTERVAL: Duration = Duration::from_millis(200);

/// Adds to `events` what happens within `limit`. A signal ends the wait early.
pub fn wait(epoll: &OwnedFd, events: &mut Vec<epoll::Event>, limit: Duration) -> Result<()> {
    match epoll::wait(epoll, spare_capacity(events), Some(&limit.try_into()?)) {
        Ok(_) | Err(Errno::INTR) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

/// Deals the requests of a paced workload to the writers in turn.
struct Pacer {
    due: Instant,
    writer: usize,
    interval: Duration,
}

pub struct Engine {
    writers: Vec<Writer>,
    readers: Vec<Reader>,
    epoll: OwnedFd,
    timer: OwnedFd,
    timer_due: Option<Instant>,
    /// Writers that can send without any news from their sockets.
    runnable: Vec<usize>,
}

impl Engine {
    pub fn new(writers: Vec<Writer>, readers: Vec<Reader>) -> Result<Engine> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
        let sockets =
            writers.iter().map(|each| &each.socket).chain(readers.iter().map(|each| &each.socket));
        let sources = (0..).zip(sockets.map(|socket| socket.link.tcp.as_fd()));
        for (token, source) in sources.chain([(TIMER, timer.as_fd())]) {
            let interest = EventFlags::IN | EventFlags::OUT | EventFlags::ET;
            epoll::add(&epoll, source, EventData::new_u64(token), interest)?;
        }
        let runnable = (0..writers.len()).collect();
        Ok(Engine { writers, readers, epoll, timer, timer_due: None, runnable })
    }

    /// Runs until the timed part is over and everything sent has been acknowledged and read.
    /// `on_phase` is called as the timed part starts, and as it ends.
    pub fn run(
        &mut self,
        meter: &mut Meter,
        interval: Option<Duration>,
        stall_max: Duration,
        mut on_phase: impl FnMut() -> Result<()>,
    ) -> Result<()> {
        let mut pacer = interval.map(|interval| self.start_pacing(interval));
        self.readers.iter_mut().try_for_each(Reader::send_fetch)?;
        let mut events = Vec::with_capacity(EVENTS_MAX);
        loop {
            let now = Instant::now();
            interrupt::check()?;
            ensure!(
                meter.stalled_for(now) < stall_max,
                "the broker has not answered for {stall_max:?}"
            );
            while meter.advance(now) {
                on_phase()?;
            }
            if let Some(pacer) = &mut pacer {
                self.wake_due_writers(pacer, now);
            }
            for index in std::mem::take(&mut self.runnable) {
                self.send(index, meter)?;
            }
            let phase_end = meter.phase_end();
            if phase_end.is_none() && !meter.is_waiting() {
                return Ok(());
            }
            if let Some(end) = phase_end {
                self.set_timer(pacer.as_ref().map_or(end, |pacer| pacer.due.min(end)))?;
            }
            let limit = if self.runnable.is_empty() { WATCH_INTERVAL } else { Duration::ZERO };
            wait(&self.epoll, &mut events, limit)?;
            for event in events.drain(..) {
                self.handle(event, meter)?;
            }
        }
    }

    fn start_pacing(&mut self, interval: Duration) -> Pacer {
        let (start, count) = (Instant::now(), self.writers.len() as u32);
        for (writer, turn) in self.writers.iter_mut().zip(0..) {
            writer.pace(start + interval * turn, interval * count);
        }
        Pacer { due: start, writer: 0, interval }
    }

    fn wake_due_writers(&mut self, pacer: &mut Pacer, now: Instant) {
        while pacer.due <= now {
            self.runnable.push(pacer.writer);
            pacer.writer = (pacer.writer + 1) % self.writers.len();
            pacer.due += pacer.interval;
        }
    }

    fn send(&mut self, index: usize, meter: &mut Meter) -> Result<()> {
        if self.writers[index].send(meter, Instant::now())? {
            self.runnable.push(index);
        }
        Ok(())
    }

    fn handle(&mut self, event: epoll::Event, meter: &mut Meter) -> Result<()> {
        let (token, flags) = (event.data.u64(), event.flags);
        if token == TIMER {
            self.timer_due = None;
            return Ok(());
        }
        let index = token as usize;
        let readable = flags.intersects(EventFlags::IN | EventFlags::ERR | EventFlags::HUP);
        let writable = flags.contains(EventFlags::OUT);
        if let Some(writer) = self.writers.get_mut(index) {
            writer.socket.note_writable(writable);
            if readable {
                writer.read_replies(meter)?;
            }
            return self.send(index, meter);
        }
        let reader = &mut self.readers[index - self.writers.len()];
        reader.socket.note_writable(writable);
        if readable {
            reader.read_reply(meter)?;
        }
        reader.socket.flush()
    }

    fn set_timer(&mut self, due: Instant) -> Result<()> {
        if self.timer_due.replace(due) != Some(due) {
            // Zero would disarm it.
            let wait = (due - Instant::now()).max(Duration::from_nanos(1));
            let setting =
                Itimerspec { it_interval: Timespec::default(), it_value: wait.try_into()? };
            timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &setting)?;
        }
        Ok(())
    }
}
