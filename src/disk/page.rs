//! Block-aligned memory that only grows, so that its filled part can be lent to the kernel and to
//! readers while more is appended.
#![allow(unsafe_code)]

use std::alloc::{self, Layout};
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use bytes::Bytes;

use super::BLOCK;

struct Allocation {
    start: NonNull<u8>,
    layout: Layout,
}

// SAFETY: views only read bytes that were filled before they were made, and the one `Page` writes
// only past those, or when no view exists.
unsafe impl Send for Allocation {}
// SAFETY: as above.
unsafe impl Sync for Allocation {}

impl Allocation {
    /// # Safety
    /// `range` must have been filled.
    unsafe fn filled(&self, range: &Range<usize>) -> &[u8] {
        // SAFETY: filled bytes lie inside the allocation and do not change while it is shared.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr().add(range.start), range.len()) }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: allocated in `Page::new` with this layout.
        unsafe { alloc::dealloc(self.start.as_ptr(), self.layout) }
    }
}

struct View(Arc<Allocation>, Range<usize>);

impl AsRef<[u8]> for View {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: `Page::share` checked the range.
        unsafe { self.0.filled(&self.1) }
    }
}

pub struct Page {
    memory: Arc<Allocation>,
    filled: usize,
}

impl Page {
    /// A page of at least `capacity` bytes, in whole blocks.
    pub fn new(capacity: usize) -> Page {
        let layout = Layout::from_size_align(capacity.max(1).next_multiple_of(BLOCK), BLOCK)
            .expect("pages are far smaller than the address space");
        // SAFETY: the size is not zero.
        let start = NonNull::new(unsafe { alloc::alloc(layout) })
            .unwrap_or_else(|| alloc::handle_alloc_error(layout));
        Page { memory: Arc::new(Allocation { start, layout }), filled: 0 }
    }

    pub fn capacity(&self) -> usize {
        self.memory.layout.size()
    }

    pub fn room(&self) -> usize {
        self.capacity() - self.filled
    }

    /// Appends as much as fits, and returns the rest.
    pub fn push<'a>(&mut self, bytes: &'a [u8]) -> &'a [u8] {
        let (taken, rest) = bytes.split_at(bytes.len().min(self.room()));
        // SAFETY: the target is inside the allocation, and past every byte that a view can see.
        unsafe {
            let target = self.memory.start.as_ptr().add(self.filled);
            target.copy_from_nonoverlapping(taken.as_ptr(), taken.len());
        }
        self.filled += taken.len();
        rest
    }

    /// Appends zeros until the page holds `length` bytes.
    pub fn pad_to(&mut self, length: usize) {
        assert!(self.filled <= length && length <= self.capacity());
        // SAFETY: as in `push`.
        unsafe { self.memory.start.as_ptr().add(self.filled).write_bytes(0, length - self.filled) }
        self.filled = length;
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: exactly the filled part.
        unsafe { self.memory.filled(&(0..self.filled)) }
    }

    /// The filled part, for changing. Nothing may have been shared.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        let memory = Arc::get_mut(&mut self.memory).expect("a shared page is never changed");
        // SAFETY: no view exists, and the part is filled.
        unsafe { std::slice::from_raw_parts_mut(memory.start.as_ptr(), self.filled) }
    }

    pub fn share(&self, range: Range<usize>) -> Bytes {
        assert!(range.start <= range.end && range.end <= self.filled);
        Bytes::from_owner(View(self.memory.clone(), range))
    }

    /// An empty page of at least `capacity` bytes, in this one's memory if that is free to use.
    pub fn recycle(mut self, capacity: usize) -> Page {
        if self.capacity() < capacity || Arc::get_mut(&mut self.memory).is_none() {
            return Page::new(capacity);
        }
        self.filled = 0;
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shared_bytes_outlive_appends_and_recycling() {
        let mut page = Page::new(1);
        assert!(page.push(b"first").is_empty());
        let shared = page.share(0..5);
        assert_eq!(shared.as_ptr() as usize % BLOCK, 0);
        assert_eq!(page.push(&[7; BLOCK]).len(), 5);
        let mut page = page.recycle(1);
        page.push(b"other");
        assert_eq!((&shared[..], page.bytes()), (&b"first"[..], &b"other"[..]));
    }
}
