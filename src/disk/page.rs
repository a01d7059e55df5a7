//! Block-aligned memory that only grows, so that its filled part can be lent to the kernel and to
//! readers while more is appended.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

use super::pool::Blocks;

/// # Safety
/// `range` must have been filled. Such bytes never change while the memory is shared: the one
/// `Page` writes only past them, or when no view exists.
unsafe fn filled<'a>(memory: &'a Blocks, range: &Range<usize>) -> &'a [u8] {
    // SAFETY: filled bytes lie inside the memory, and are initialised.
    unsafe { std::slice::from_raw_parts(memory.start().add(range.start), range.len()) }
}

struct View(Arc<Blocks>, Range<usize>);

impl AsRef<[u8]> for View {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: `Page::share` checked the range.
        unsafe { filled(&self.0, &self.1) }
    }
}

pub struct Page {
    memory: Arc<Blocks>,
    filled: usize,
}

impl Page {
    /// A page of at least `capacity` bytes, in whole blocks.
    pub fn new(capacity: usize) -> Page {
        Page { memory: Arc::new(Blocks::new(capacity)), filled: 0 }
    }

    pub fn capacity(&self) -> usize {
        self.memory.size()
    }

    pub fn room(&self) -> usize {
        self.capacity() - self.filled
    }

    /// Appends as much as fits, and returns the rest.
    pub fn push<'a>(&mut self, bytes: &'a [u8]) -> &'a [u8] {
        let (taken, rest) = bytes.split_at(bytes.len().min(self.room()));
        // SAFETY: the target is inside the allocation, and past every byte that a view can see.
        unsafe {
            let target = self.memory.start().add(self.filled);
            target.copy_from_nonoverlapping(taken.as_ptr(), taken.len());
        }
        self.filled += taken.len();
        rest
    }

    /// Appends zeros until the page holds `length` bytes.
    pub fn pad_to(&mut self, length: usize) {
        assert!(self.filled <= length && length <= self.capacity());
        // SAFETY: as in `push`.
        unsafe { self.memory.start().add(self.filled).write_bytes(0, length - self.filled) }
        self.filled = length;
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: exactly the filled part.
        unsafe { filled(&self.memory, &(0..self.filled)) }
    }

    /// The filled part, for changing. Nothing may have been shared.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        let memory = Arc::get_mut(&mut self.memory).expect("a shared page is never changed");
        // SAFETY: no view exists, and the part is filled.
        unsafe { std::slice::from_raw_parts_mut(memory.start(), self.filled) }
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
    use crate::disk::BLOCK;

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
