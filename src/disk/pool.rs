//! The memory behind pages. Under load it comes in huge pages, which a device takes in one piece. It
//! is dealt out by a buddy allocator, so that what pages of one size free serves those of any other.

use std::alloc::{Layout, handle_alloc_error};
use std::collections::BTreeMap;
use std::sync::Arc;

use buddy_system_allocator::FrameAllocator;
use memmap2::{Advice, MmapMut, MmapRaw};
use parking_lot::Mutex;

use super::BLOCK;

const SLAB_BYTES: usize = 2 << 20;
const SLAB_BLOCKS: usize = SLAB_BYTES / BLOCK;
const SIZES: usize = SLAB_BLOCKS.ilog2() as usize + 1;

thread_local! {
    /// Locked only because a reader on another shard may be the last to hold a page.
    static POOL: Arc<Mutex<Pool>> = Arc::default();
}

#[derive(Default)]
struct Pool {
    /// Blocks are numbered by their addresses.
    free: FrameAllocator<SIZES>,
    /// By their first block.
    slabs: BTreeMap<usize, MmapRaw>,
}

/// Block-aligned memory that nobody else uses until this is dropped.
pub struct Blocks {
    first: usize,
    count: usize,
    owner: Owner,
}

enum Owner {
    Pool(Arc<Mutex<Pool>>),
    /// More than a slab holds.
    Alone {
        _map: MmapRaw,
    },
}

impl Blocks {
    /// At least `bytes`.
    pub fn new(bytes: usize) -> Blocks {
        let count = bytes.div_ceil(BLOCK).next_power_of_two();
        if count > SLAB_BLOCKS {
            let (first, map) = map_aligned(count * BLOCK);
            return Blocks { first, count, owner: Owner::Alone { _map: map } };
        }
        let shared = POOL.with(Arc::clone);
        let mut pool = shared.lock();
        let first = loop {
            if let Some(first) = pool.free.alloc(count) {
                break first;
            }
            let (first, map) = map_aligned(SLAB_BYTES);
            pool.slabs.insert(first, map);
            pool.free.add_frame(first, first + SLAB_BLOCKS);
        };
        drop(pool);
        Blocks { first, count, owner: Owner::Pool(shared) }
    }

    pub fn start(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.first * BLOCK)
    }

    pub fn size(&self) -> usize {
        self.count * BLOCK
    }
}

impl Drop for Blocks {
    fn drop(&mut self) {
        if let Owner::Pool(pool) = &self.owner {
            pool.lock().free.dealloc(self.first, self.count);
        }
    }
}

/// Gives this thread's unused slabs back to the system.
pub fn trim_pages() {
    POOL.with(|pool| {
        let mut pool = pool.lock();
        while let Some(first) = pool.free.alloc(SLAB_BLOCKS) {
            pool.slabs.remove(&first);
        }
    });
}

/// For slabs that are first touched from now on. The heap has turned huge pages off for the whole
/// process, and Linux before 6.18 cannot turn them on for the slabs alone.
#[allow(unsafe_code)]
pub fn allow_huge_pages(are_allowed: bool) {
    const OFF: libc::c_ulong = 1;
    const EXCEPT_ADVISED: libc::c_ulong = 1 << 1;
    const NONE: libc::c_ulong = 0;
    let exception = if are_allowed { EXCEPT_ADVISED } else { NONE };
    // SAFETY: the arguments are plain numbers, and the call changes no memory's content.
    unsafe { libc::prctl(libc::PR_SET_THP_DISABLE, OFF, exception, NONE, NONE) };
}

/// Returns the first block of `bytes` that start on a huge page. The rest is never touched.
fn map_aligned(bytes: usize) -> (usize, MmapRaw) {
    let Ok(map) = MmapMut::map_anon(bytes + SLAB_BYTES).map(MmapRaw::from) else {
        handle_alloc_error(Layout::array::<u8>(bytes).unwrap_or(Layout::new::<u8>()))
    };
    // Without huge pages it works the same, more slowly.
    let _ = map.advise(Advice::HugePage);
    (map.as_mut_ptr().expose_provenance().next_multiple_of(SLAB_BYTES) / BLOCK, map)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn freed_blocks_of_one_size_serve_another_and_trimming_keeps_only_those_in_use() {
        let slabs = || POOL.with(|pool| pool.lock().slabs.len());
        drop(Vec::from_iter((0..2 * SLAB_BLOCKS).map(|_| Blocks::new(BLOCK))));
        let (kept, dropped) = (Blocks::new(SLAB_BYTES), Blocks::new(SLAB_BYTES / 2 + 1));
        assert_eq!((slabs(), kept.size(), dropped.size()), (2, SLAB_BYTES, SLAB_BYTES));
        drop(dropped);
        trim_pages();
        assert_eq!(slabs(), 1);
    }
}
