//! A steady tick that costs one wake-up. Tokio's timer wheel takes two or three for a second.

use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime,
};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

pub struct Ticks(AsyncFd<OwnedFd>);

impl Ticks {
    pub fn every(period: Duration) -> io::Result<Ticks> {
        let timer = timerfd_create(
            TimerfdClockId::Monotonic,
            TimerfdFlags::NONBLOCK | TimerfdFlags::CLOEXEC,
        )?;
        let period = period.try_into().map_err(io::Error::other)?;
        timerfd_settime(
            &timer,
            TimerfdTimerFlags::empty(),
            &Itimerspec { it_interval: period, it_value: period },
        )?;
        watch(timer).map(Ticks)
    }

    /// Ticks that were missed count as one.
    pub async fn next(&self) -> io::Result<()> {
        self.0
            .async_io(Interest::READABLE, |timer| {
                Ok(rustix::io::read(timer, &mut [0; 8]).map(drop)?)
            })
            .await
    }
}

/// Registers a descriptor with the current runtime.
#[allow(unsafe_code)]
pub fn watch(descriptor: OwnedFd) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an `OwnedFd` stays open, and the same, until it is dropped.
    Ok(unsafe { AsyncFd::register(descriptor)? })
}
