//! The CPU time and memory of the broker's process, and the CPU time of this one.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use procfs::process::Process;
use rustix::time::{ClockId, clock_gettime};

/// User and system time of all threads. The ticks in `/proc` are too coarse for a light load.
#[allow(unsafe_code)]
pub fn cpu(pid: i32) -> Result<Duration> {
    let (mut clock, mut time) = (0, libc::timespec::default());
    // SAFETY: each call writes only to the local that it is given.
    let is_read = unsafe {
        libc::clock_getcpuclockid(pid, &mut clock) == 0
            && libc::clock_gettime(clock, &mut time) == 0
    };
    ensure!(is_read, unreadable(pid));
    Ok(Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
}

/// The most that has been resident since the process started.
pub fn peak_resident_mib(pid: i32) -> Result<f64> {
    let status = Process::new(pid).and_then(|process| process.status());
    let kib = status.ok().and_then(|status| status.vmhwm).with_context(|| unreadable(pid))?;
    Ok(kib as f64 / 1024.0)
}

pub fn own_cpu() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap_or_default()
}

fn unreadable(pid: i32) -> String {
    format!("cannot read process {pid}")
}
