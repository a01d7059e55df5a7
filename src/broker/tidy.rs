//! Gives freed memory back while the process is near its limit.
//!
//! The heap and the page pool each keep what they once needed, and a burst fills first one and then
//! the other. Giving it back costs page faults later, so it is done only when it must be.

use std::ffi::c_long;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use mimalloc::sys::mi_option_purge_delay as PURGE_DELAY;
use procfs::FromRead;
use procfs::process::StatM;

use super::Shared;
use crate::disk::trim_pages;

const PERIOD: Duration = Duration::from_millis(20);
/// Connections that hold much and do nothing are no reason to keep waking.
const PERIOD_AT_REST: Duration = Duration::from_millis(200);

static USUAL_DELAY: LazyLock<c_long> = LazyLock::new(|| mimalloc::option_get(PURGE_DELAY));

/// Without the pages of files, which the kernel takes back by itself.
fn resident_bytes() -> Option<usize> {
    let pages = StatM::from_file("/proc/self/statm").ok()?;
    Some(pages.resident.saturating_sub(pages.shared) as usize * rustix::param::page_size())
}

/// For the heap and the pool of the calling shard.
pub(super) async fn keep_tidy(shared: Arc<Shared>) {
    let (memory, mut used) = (&shared.memory, 0);
    let usual_delay = *USUAL_DELAY;
    loop {
        if !memory.is_busy() {
            mimalloc::option_set(PURGE_DELAY, usual_delay);
            memory.until_busy().await;
        }
        let has_moved = std::mem::replace(&mut used, memory.used()) != used;
        tokio::time::sleep(if has_moved { PERIOD } else { PERIOD_AT_REST }).await;
        let is_near = resident_bytes() > Some(shared.config.load().limits.memory / 4 * 3);
        if is_near {
            trim_pages();
            mimalloc::collect(true);
        }
        // A crowded shard comes here late, so meanwhile the heap gives back at every free.
        mimalloc::option_set(PURGE_DELAY, if is_near { 0 } else { usual_delay });
    }
}
