//! Space that is held back in a file, so that what only the journal holds can be written out on a
//! disk that something else has filled. Everything here blocks.

use std::io;
use std::sync::atomic::Ordering::Relaxed;

use super::{Store, layout};
use crate::disk::{Open, block_floor};

/// Left over on a full disk, for a directory or a small file that needs another block.
const LEFT_FREE: u64 = 64 << 10;

impl Store {
    /// Takes as much of the reserve as there is space for.
    pub fn fill_reserve(&self) {
        let fill = || -> io::Result<bool> {
            let file = self.fs.open(layout::reserve(), Open::Create)?;
            let (held, wanted) = (file.size()?, self.tuning.reserve_bytes);
            if held >= wanted {
                return Ok(true);
            }
            let size =
                wanted.min(held + block_floor(self.fs.space()?.free.saturating_sub(LEFT_FREE)));
            if size > held {
                file.allocate(size)?;
            }
            Ok(size == wanted)
        };
        self.reserve_short.store(!fill().unwrap_or(false), Relaxed);
    }

    /// Frees up to `bytes`, unless that would leave less than `kept`. Returns whether it did.
    pub fn release_reserve(&self, bytes: u64, kept: u64) -> bool {
        let release = || -> io::Result<bool> {
            let file = self.fs.open(layout::reserve(), Open::Existing)?;
            let held = file.size()?;
            let left = block_floor(held.saturating_sub(bytes));
            let allowed = left < held && left >= kept;
            if allowed {
                file.set_size(left)?;
            }
            Ok(allowed)
        };
        release().unwrap_or(false)
    }
}
