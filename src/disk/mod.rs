//! The file I/O seam. [`FileSystem`] and [`File`] block, and serve start-up and the I/O threads;
//! [`Io`] is how a shard reaches them without blocking.

mod background;
mod heap;
mod io;
mod page;
mod pool;
mod real;
mod release;
mod ring;
#[cfg(any(test, fuzzing))]
pub mod sim;

use std::io::{ErrorKind, Result};
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::panic::Location;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;

pub use background::wake_promptly;
pub use io::{Io, Runtime};
pub use page::Page;
pub use pool::{allow_huge_pages, trim_pages};
pub use real::RealFileSystem;

/// The alignment of direct I/O, in memory and in the file.
pub const BLOCK: usize = 4096;

pub fn block_floor(position: u64) -> u64 {
    position - position % BLOCK as u64
}

/// Writes to a file that is past the page cache, in small pieces so that the disk's queue stays
/// short for the journal. `position` is aligned, and the last block is filled with zeros.
pub fn write_padded(file: &dyn File, bytes: &[u8], position: u64) -> Result<()> {
    const PIECE_BYTES: usize = 1 << 20;
    for (piece, position) in bytes.chunks(PIECE_BYTES).zip((position..).step_by(PIECE_BYTES)) {
        let padded = piece.len().next_multiple_of(BLOCK);
        let mut page = Page::new(padded);
        page.push(piece);
        page.pad_to(padded);
        file.write_at(&[page.share(0..padded)], position)?;
    }
    Ok(())
}

/// The place in the source that asks for a sync. The simulated disk ignores one place at a time,
/// to prove that the power-cut test depends on each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SyncSite(&'static Location<'static>);

impl SyncSite {
    #[track_caller]
    pub fn here() -> SyncSite {
        SyncSite(Location::caller())
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Open {
    Existing,
    Create,
    /// As `Create`, and past the page cache where the file system allows it. Transfers must be
    /// aligned to [`BLOCK`].
    Direct,
}

/// Of a whole file system, in bytes.
#[derive(Clone, Copy, Default)]
pub struct Space {
    pub total: u64,
    /// What an ordinary user can still take.
    pub free: u64,
}

/// One data directory. Paths are relative to it.
pub trait FileSystem: Send + Sync {
    fn root(&self) -> &Path;
    fn open(&self, path: &Path, how: Open) -> Result<Arc<dyn File>>;
    /// Succeeds if the directory exists.
    fn create_dir(&self, path: &Path) -> Result<()>;
    fn list(&self, dir: &Path) -> Result<Vec<String>>;
    fn rename(&self, from: &Path, to: &Path) -> Result<()>;
    fn remove_file(&self, path: &Path) -> Result<()>;
    fn remove_dir_all(&self, path: &Path) -> Result<()>;
    fn sync_dir(&self, path: &Path, site: SyncSite) -> Result<()>;
    /// Makes every file and directory durable, for the price of about one sync.
    fn sync_everything(&self, site: SyncSite) -> Result<()>;
    fn space(&self) -> Result<Space>;
    /// A directory that does not exist holds nothing.
    fn list_if_found(&self, dir: &Path) -> Result<Vec<String>> {
        Ok(if_found(self.list(dir))?.unwrap_or_default())
    }
    /// A random id. It comes through this seam so that a simulation repeats from its seed.
    fn new_id(&self) -> uuid::Uuid;
    #[cfg(any(test, fuzzing))]
    fn simulated(&self) -> Option<Arc<sim::SimulatedDisk>> {
        None
    }
}

pub trait File: Send + Sync {
    /// Fills `buffer`, or as much of it as the file holds.
    fn read_at(&self, buffer: &mut [u8], position: u64) -> Result<usize>;
    fn write_at(&self, parts: &[Bytes], position: u64) -> Result<()>;
    fn sync(&self, site: SyncSite) -> Result<()>;
    /// Only a hint, which makes nothing durable.
    fn start_writeback(&self, _range: Range<u64>) {}
    /// Only a hint, that the next read of these bytes should come from the device.
    fn forget_cached(&self, _range: Range<u64>) {}
    /// Only a hint, that from now on the device should be asked for no more than is read.
    fn stop_reading_ahead(&self) {}
    fn size(&self) -> Result<u64>;
    fn set_size(&self, size: u64) -> Result<()>;
    /// Reserves blocks, so that writing the first `size` bytes cannot run out of space.
    fn allocate(&self, size: u64) -> Result<()>;
    /// Whether the page cache is known to hold all of `range`.
    fn is_resident(&self, range: Range<u64>) -> bool;
    /// Maps the file and brings in its pages. The file must never shrink while it is mapped.
    fn map(&self) -> Result<Bytes>;
    /// `None` on the simulated disk.
    fn descriptor(&self) -> Option<BorrowedFd<'_>>;

    /// As `read_at`, but a block that the device cannot read comes back as zeros, so that checksums
    /// take it for damage and its neighbours stay readable. Also returns whether all were read.
    fn read_around_faults(&self, buffer: &mut [u8], position: u64) -> Result<(usize, bool)> {
        let is_fault = |error: &std::io::Error| error.raw_os_error() == Some(libc::EIO);
        match self.read_at(buffer, position) {
            Err(error) if is_fault(&error) => {}
            result => return result.map(|length| (length, true)),
        }
        let length = buffer.len().min(self.size()?.saturating_sub(position) as usize);
        let (mut filled, mut all_read) = (0, true);
        while filled < length {
            let end = length.min(filled + BLOCK - (position as usize + filled) % BLOCK);
            match self.read_at(&mut buffer[filled..end], position + filled as u64) {
                Err(error) if is_fault(&error) => {
                    buffer[filled..end].fill(0);
                    all_read = false;
                }
                result => drop(result?),
            }
            filled = end;
        }
        Ok((length, all_read))
    }

    /// As much of `range` as the file holds, and whether the device read all of that.
    fn read_range(&self, range: Range<u64>) -> Result<(Bytes, bool)> {
        let mut bytes = vec![0; range.end.saturating_sub(range.start) as usize];
        let (length, all_read) = self.read_around_faults(&mut bytes, range.start)?;
        bytes.truncate(length);
        Ok((bytes.into(), all_read))
    }
}

/// Turns "no such file" into `None`.
pub fn if_found<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

/// Whether an open or a write failed for want of space or descriptors, and may succeed later.
pub fn is_shortage(error: &std::io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::ENOSPC | libc::EDQUOT | libc::EMFILE | libc::ENFILE))
}
