//! The CPU time and memory of the broker's process, and the CPU time of this one.

use std::time::Duration;

use anyhow::{Context, Result};
use procfs::process::Process;
use rustix::time::{ClockId, clock_gettime};

/// User and system time of all threads, to the kernel's tick.
pub fn cpu(pid: i32) -> Result<Duration> {
    let stat =
        Process::new(pid).and_then(|process| process.stat()).with_context(|| unreadable(pid))?;
    Ok(Duration::from_secs(stat.utime + stat.stime) / procfs::ticks_per_second() as u32)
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
