//! Each thread has its own part of the heap, and looks for unused pages in it only after thousands of
//! allocations. An I/O thread seldom makes that many, and there can be dozens of them.

use std::cell::Cell;
use std::time::{Duration, Instant};

use tokio::runtime::Builder;

/// A busy thread needs its pages again at once.
const PERIOD: Duration = Duration::from_millis(100);

thread_local! {
    static TIDIED: Cell<Option<Instant>> = const { Cell::new(None) };
}

/// A runtime of which only the blocking threads are used. They take work in turn, so with a long life
/// a trickle of it would keep all those of a past burst, each with a heap that slowly fills.
pub(super) fn short_lived_threads(name: &str) -> Builder {
    let mut builder = Builder::new_current_thread();
    builder.thread_name(name).thread_keep_alive(PERIOD);
    builder
}

/// The same work, after which its thread hands back the pages that it does not use.
pub(super) fn tidily<T>(work: impl FnOnce() -> T) -> impl FnOnce() -> T {
    || {
        let result = work();
        if TIDIED.get().is_none_or(|last| last.elapsed() >= PERIOD) {
            TIDIED.set(Some(Instant::now()));
            mimalloc::collect(false);
        }
        result
    }
}
