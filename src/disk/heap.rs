//! Each thread has its own part of the heap, and looks for unused pages in it only after thousands of
//! allocations. An I/O thread seldom makes that many, and there can be dozens of them.

use std::cell::Cell;
use std::time::{Duration, Instant};

/// A busy thread needs its pages again at once.
const PERIOD: Duration = Duration::from_millis(100);

thread_local! {
    static TIDIED: Cell<Option<Instant>> = const { Cell::new(None) };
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
