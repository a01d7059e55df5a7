//! Keeps a virtual machine's free memory from going back to its host.
//!
//! Linux reports each free huge page to the host after a few seconds. A buffered write into it then
//! costs several times as much, and the report itself can stall the disk for 100 ms. Smaller free
//! blocks are never reported, and are handed out first. So this touches free huge pages, and frees
//! all but 4 KiB of each.

use std::time::Duration;

use anyhow::{Context, Result};
use memmap2::{Advice, MmapMut, UncheckedAdvice};
use procfs::{Current, Meminfo};

use super::super::interrupt;
use super::host::nap;

/// Linux reports every 2 s, a sixteenth of the free huge pages at a time.
const REPORT_PERIOD: Duration = Duration::from_millis(2300);
const PERIODS_MAX: u32 = 24;
/// In one period. Each is of up to 128 MiB.
const REPORTS_OF_A_SPILL: u64 = 4;
const BYTES_MAX: u64 = 32 << 30;
const HUGE_PAGE_BYTES: usize = 2 << 20;

pub struct WarmMemory(MmapMut);

impl WarmMemory {
    pub fn new() -> Result<WarmMemory> {
        // The heap has turned them off.
        rustix::thread::disable_transparent_huge_pages(false)?;
        // The rest stays whole, for brokers that use huge pages.
        let bytes = (Meminfo::current()?.mem_free / 6 * 5).min(BYTES_MAX) as usize;
        let mut map = MmapMut::map_anon(bytes).context("cannot warm memory")?;
        let first = map.as_ptr().align_offset(HUGE_PAGE_BYTES);
        for start in (first..bytes.saturating_sub(HUGE_PAGE_BYTES)).step_by(HUGE_PAGE_BYTES) {
            interrupt::check()?;
            // A kernel without huge pages reports none.
            let _ = break_up(&mut map, start);
        }
        Ok(WarmMemory(map))
    }

    /// Waits until the host has been told all that it is going to be.
    pub fn settle(&mut self) -> Result<()> {
        for period in 0..PERIODS_MAX {
            let Some(before) = count_reports() else { break };
            nap(REPORT_PERIOD)?;
            match count_reports().map_or(0, |after| after - before) {
                0 => break,
                // A page cache that outgrew the warm memory has been freed.
                REPORTS_OF_A_SPILL.. if period == 0 => {
                    self.0 = MmapMut::map_anon(0)?;
                    *self = WarmMemory::new()?;
                }
                _ => {}
            }
        }
        Ok(())
    }
}

/// `None` unless the machine makes them, to virtio's balloon.
fn count_reports() -> Option<u64> {
    let interrupts = std::fs::read_to_string("/proc/interrupts").ok()?;
    let line = interrupts.lines().find(|line| line.ends_with("reporting_vq"))?;
    Some(line.split_whitespace().skip(1).map_while(|count| count.parse::<u64>().ok()).sum())
}

fn break_up(map: &mut MmapMut, start: usize) -> std::io::Result<()> {
    let kept = rustix::param::page_size();
    map.advise_range(Advice::HugePage, start, HUGE_PAGE_BYTES)?;
    map[start] = 1;
    map.advise_range(Advice::NoHugePage, start, HUGE_PAGE_BYTES)?;
    #[allow(unsafe_code)]
    // SAFETY: nothing borrows the map, and its content is never read.
    unsafe {
        // Only this splits the huge page at once.
        map.unchecked_advise_range(UncheckedAdvice::Free, start + kept, kept)?;
        map.unchecked_advise_range(UncheckedAdvice::DontNeed, start + kept, HUGE_PAGE_BYTES - kept)
    }
}
