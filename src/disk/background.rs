//! Threads for long work that nobody waits for. They run on any core, and give way to the shards.

use std::sync::LazyLock;

use rustix::process::{getpid, setpriority_process};
use rustix::thread::{gettid, sched_getaffinity, sched_setaffinity};
use tokio::runtime::{Builder, Runtime};
use tokio::task::JoinHandle;

/// Beside a shard that never rests, this leaves about a tenth of its core.
const NICENESS: i32 = 10;

/// Only its pool of blocking threads is used. They start on demand and end when idle.
static POOL: LazyLock<Runtime> = LazyLock::new(|| {
    let mut builder = Builder::new_current_thread();
    builder.thread_name("weirlog-upkeep").on_thread_start(step_back);
    builder.build().expect("a runtime without drivers asks nothing of the kernel")
});

pub fn spawn<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    POOL.spawn_blocking(work)
}

/// Where a sandbox refuses either, the work is merely less polite.
fn step_back() {
    let _ = sched_getaffinity(Some(getpid())).and_then(|cores| sched_setaffinity(None, &cores));
    let _ = setpriority_process(Some(gettid()), NICENESS);
}
