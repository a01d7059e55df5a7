//! Threads for long work that nobody waits for. They run on any core, and give way to the shards.

use std::sync::LazyLock;

use rustix::process::getpid;
use rustix::thread::{sched_getaffinity, sched_setaffinity};
use tokio::runtime::{Handle, Runtime};

use super::heap::short_lived_threads;

/// Beside a shard that never rests, this leaves about a tenth of its core.
const NICENESS: i32 = 10;
/// Whatever wakes on the same core waits no longer than this, from Linux 6.12. It is the least allowed.
const SLICE_NANOS: u64 = 100_000;

static POOL: LazyLock<Runtime> = LazyLock::new(|| {
    let pool = short_lived_threads("weirlog-upkeep").on_thread_start(step_back).build();
    pool.expect("a runtime without drivers asks nothing of the kernel")
});

pub(super) fn threads() -> &'static Handle {
    POOL.handle()
}

/// Lets this thread interrupt a busy one on its core as soon as it wakes.
pub fn wake_promptly() {
    schedule(libc::SCHED_OTHER, 0);
}

/// Where a sandbox refuses either, the work is merely less polite.
fn step_back() {
    let _ = sched_getaffinity(Some(getpid())).and_then(|cores| sched_setaffinity(None, &cores));
    schedule(libc::SCHED_BATCH, NICENESS);
}

#[allow(unsafe_code)]
fn schedule(class: i32, niceness: i32) {
    let policy = libc::sched_attr {
        size: size_of::<libc::sched_attr>() as u32,
        sched_policy: class as u32,
        sched_flags: 0,
        sched_nice: niceness,
        sched_priority: 0,
        sched_runtime: SLICE_NANOS,
        sched_deadline: 0,
        sched_period: 0,
    };
    // SAFETY: the call only reads `policy`, which states its own size. Thread 0 is the caller.
    unsafe { libc::syscall(libc::SYS_sched_setattr, 0, &raw const policy, 0) };
}
