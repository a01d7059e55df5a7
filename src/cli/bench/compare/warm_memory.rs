//! Keeps a virtual machine's free memory from going back to its host.
//!
//! Linux reports each free huge page to the host after a few seconds. A buffered write into it then
//! costs several times as much, and the report itself can stall the disk for 100 ms. Smaller free
//! blocks are never reported, and are handed out first. So this touches free huge pages, and frees
//! all but 4 KiB of each.

use anyhow::{Context, Result};
use memmap2::{Advice, MmapMut, UncheckedAdvice};
use procfs::{Current, Meminfo};

use super::super::interrupt;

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

    /// To be called once a topic of this size is deleted, since a large one has spilled over.
    pub fn recover_from(&mut self, stored_bytes: u64) -> Result<()> {
        if stored_bytes > self.0.len() as u64 / 2 {
            self.0 = MmapMut::map_anon(0)?;
            *self = WarmMemory::new()?;
        }
        Ok(())
    }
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
