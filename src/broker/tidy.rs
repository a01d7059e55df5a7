//! Gives freed memory back while the process is near its limit, or has little to do.
//!
//! The heap and the page pool each keep what they once needed, and a burst fills first one and then
//! the other. Under a light load the heap puts small things on pages that large ones have touched,
//! and grows to ten times what it holds. Giving memory back at once doubles the cost of a heavy load.

use std::ffi::c_long;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use mimalloc::sys::mi_option_purge_delay as PURGE_DELAY;
use procfs::FromRead;
use procfs::process::StatM;

use super::Shared;
use crate::disk::{allow_huge_pages, trim_pages};

const PERIOD: Duration = Duration::from_millis(20);
/// Connections that hold much and do nothing are no reason to keep waking.
const PERIOD_AT_REST: Duration = Duration::from_millis(200);
/// In one second. Each is 4 MiB checked, or 512 KiB sent.
const HEAVY_TURNS: u32 = 3;

static IS_NEAR: AtomicBool = AtomicBool::new(false);
static IS_LIGHT: AtomicBool = AtomicBool::new(false);
static TURNS: AtomicU32 = AtomicU32::new(0);
static USUAL_DELAY: LazyLock<c_long> = LazyLock::new(|| mimalloc::option_get(PURGE_DELAY));

fn set_reason(reason: &AtomicBool, holds: bool) {
    let usual_delay = *USUAL_DELAY;
    reason.store(holds, Relaxed);
    let at_once = IS_NEAR.load(Relaxed) || IS_LIGHT.load(Relaxed);
    mimalloc::option_set(PURGE_DELAY, if at_once { 0 } else { usual_delay });
}

/// A shard has worked for a whole turn. A heavy load does not wait for the second's end.
pub(super) fn note_turn() {
    if TURNS.fetch_add(1, Relaxed) + 1 == HEAVY_TURNS {
        set_reason(&IS_LIGHT, false);
        allow_huge_pages(!IS_NEAR.load(Relaxed));
    }
}

/// To be called each second.
pub fn weigh_load() {
    let is_light = TURNS.swap(0, Relaxed) < HEAVY_TURNS;
    if is_light && !IS_LIGHT.load(Relaxed) {
        // Without a delay the heap no longer looks at what is waiting for one.
        mimalloc::collect(true);
        // A light load touches little of each slab.
        allow_huge_pages(false);
    }
    set_reason(&IS_LIGHT, is_light);
}

/// Without the pages of files, which the kernel takes back by itself.
fn resident_bytes() -> Option<usize> {
    let pages = StatM::from_file("/proc/self/statm").ok()?;
    Some(pages.resident.saturating_sub(pages.shared) as usize * rustix::param::page_size())
}

/// For the heap and the pool of the calling shard.
pub(super) async fn keep_tidy(shared: Arc<Shared>) {
    let (memory, mut used) = (&shared.memory, 0);
    loop {
        if !memory.is_busy() {
            set_reason(&IS_NEAR, false);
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
        set_reason(&IS_NEAR, is_near);
    }
}
