//! The seam over a real directory.

use std::fs;
use std::io::{self, ErrorKind, IoSlice, Result};
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::RwLock;
use rustix::fs::{Access, FallocateFlags};
use rustix::io::{Errno, retry_on_intr};

use super::{File, FileSystem, Open, Space, SyncSite, release};

const DIRECTORY_MODE: u32 = 0o750;
const FILE_MODE: u32 = 0o600;

pub struct RealFileSystem {
    root: PathBuf,
    /// Holds the lock. `syncfs` reports the write errors that came after this was opened.
    directory: fs::File,
    writable: bool,
    /// Held to open a file, so that none is half opened when it is found to have no readers.
    opening: RwLock<()>,
}

impl RealFileSystem {
    /// Creates the directory if need be, and locks it. A lock held elsewhere is `WouldBlock`.
    pub fn open(root: &Path) -> Result<RealFileSystem> {
        let root = std::path::absolute(root)?;
        let missing = root.ancestors().take_while(|path| !path.exists()).count();
        fs::DirBuilder::new().recursive(true).mode(DIRECTORY_MODE).create(&root)?;
        for parent in root.ancestors().skip(1).take(missing) {
            fs::File::open(parent)?.sync_all()?;
        }
        RealFileSystem::open_existing(&root, true)
    }

    /// Locks a directory that exists. Unless `writable`, it may lie on a read-only file system.
    pub fn open_existing(root: &Path, writable: bool) -> Result<RealFileSystem> {
        let root = std::path::absolute(root)?;
        rustix::fs::access(&root, if writable { Access::WRITE_OK } else { Access::READ_OK })?;
        let directory = fs::File::open(&root)?;
        directory.try_lock()?;
        Ok(RealFileSystem { root, directory, writable, opening: RwLock::new(()) })
    }
}

impl Space {
    pub fn of(dir: &Path) -> Result<Space> {
        let statistics = rustix::fs::statvfs(dir)?;
        let bytes = |blocks: u64| blocks.saturating_mul(statistics.f_frsize);
        Ok(Space { total: bytes(statistics.f_blocks), free: bytes(statistics.f_bavail) })
    }
}

impl FileSystem for RealFileSystem {
    fn root(&self) -> &Path {
        &self.root
    }

    fn open(&self, path: &Path, how: Open) -> Result<Arc<dyn File>> {
        let mut options = fs::File::options();
        options.read(true).write(self.writable).create(how != Open::Existing).mode(FILE_MODE);
        if how == Open::Direct {
            options.custom_flags(libc::O_DIRECT);
        }
        let opened = {
            let _opening = self.opening.read();
            options.open(self.root.join(path))
        };
        match opened {
            Err(error) if how == Open::Direct && error.kind() == ErrorKind::InvalidInput => {
                self.open(path, Open::Create)
            }
            file => Ok(Arc::new(RealFile(file?))),
        }
    }

    fn create_dir(&self, path: &Path) -> Result<()> {
        fs::DirBuilder::new().recursive(true).mode(DIRECTORY_MODE).create(self.root.join(path))
    }

    fn list(&self, dir: &Path) -> Result<Vec<String>> {
        fs::read_dir(self.root.join(dir))?
            .map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()))
            .collect()
    }

    fn rename(&self, from: &Path, to: &Path) -> Result<()> {
        fs::rename(self.root.join(from), self.root.join(to))
    }

    fn remove_file(&self, path: &Path) -> Result<()> {
        let path = self.root.join(path);
        let is_large = path.metadata().is_ok_and(|file| file.len() > 4 * release::PIECE_BYTES);
        let large = is_large.then(|| fs::File::options().write(true).open(&path).ok()).flatten();
        fs::remove_file(&path)?;
        if let Some((file, dir)) = large.zip(path.parent()) {
            drop(self.opening.write());
            // A power cut must not bring the name back with half of the file. After a failure,
            // closing frees the rest.
            let synced = fs::File::open(dir).and_then(|dir| dir.sync_all());
            let _ = synced.and_then(|()| release::shrink(&file));
        }
        Ok(())
    }

    fn remove_dir_all(&self, path: &Path) -> Result<()> {
        fs::remove_dir_all(self.root.join(path))
    }

    fn sync_dir(&self, path: &Path, _: SyncSite) -> Result<()> {
        fs::File::open(self.root.join(path))?.sync_all()
    }

    fn sync_everything(&self, _: SyncSite) -> Result<()> {
        rustix::fs::syncfs(&self.directory)?;
        // On ext4 without a journal, syncfs writes the last metadata after it flushes the device.
        self.directory.sync_all()
    }

    fn space(&self) -> Result<Space> {
        Space::of(&self.root)
    }

    fn new_id(&self) -> uuid::Uuid {
        uuid::Uuid::new_v4()
    }
}

struct RealFile(fs::File);

impl File for RealFile {
    fn read_at(&self, buffer: &mut [u8], position: u64) -> Result<usize> {
        let mut filled = 0;
        while filled < buffer.len() {
            match self.0.read_at(&mut buffer[filled..], position + filled as u64) {
                Ok(0) => break,
                Ok(length) => filled += length,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(filled)
    }

    fn write_at(&self, parts: &[Bytes], mut position: u64) -> Result<()> {
        let mut slices: Vec<_> = parts.iter().map(|part| IoSlice::new(part)).collect();
        let mut slices = &mut slices[..];
        IoSlice::advance_slices(&mut slices, 0);
        while !slices.is_empty() {
            let written = retry_on_intr(|| rustix::io::pwritev(&self.0, slices, position))?;
            if written == 0 {
                return Err(ErrorKind::WriteZero.into());
            }
            position += written as u64;
            IoSlice::advance_slices(&mut slices, written);
        }
        Ok(())
    }

    fn sync(&self, _: SyncSite) -> Result<()> {
        self.0.sync_data()
    }

    #[allow(unsafe_code)]
    fn start_writeback(&self, range: Range<u64>) {
        let (start, length) = (range.start as i64, (range.end - range.start) as i64);
        // SAFETY: the call takes no memory.
        unsafe {
            libc::sync_file_range(self.0.as_raw_fd(), start, length, libc::SYNC_FILE_RANGE_WRITE)
        };
    }

    fn stop_reading_ahead(&self) {
        let _ = rustix::fs::fadvise(&self.0, 0, None, rustix::fs::Advice::Random);
    }

    fn forget_cached(&self, range: Range<u64>) {
        if let Some(length) = std::num::NonZero::new(range.end - range.start) {
            let _ = rustix::fs::fadvise(
                &self.0,
                range.start,
                Some(length),
                rustix::fs::Advice::DontNeed,
            );
        }
    }

    fn size(&self) -> Result<u64> {
        Ok(self.0.metadata()?.len())
    }

    fn set_size(&self, size: u64) -> Result<()> {
        self.0.set_len(size)
    }

    fn allocate(&self, size: u64) -> Result<()> {
        match retry_on_intr(|| rustix::fs::fallocate(&self.0, FallocateFlags::empty(), 0, size)) {
            Err(Errno::OPNOTSUPP) => Ok(()),
            other => Ok(other?),
        }
    }

    #[allow(unsafe_code)]
    fn is_resident(&self, range: Range<u64>) -> bool {
        /// The same on every architecture; Linux 6.5 and later.
        const SYS_CACHESTAT: libc::c_long = 451;
        let page = rustix::param::page_size() as u64;
        let asked = [range.start, range.end - range.start];
        let mut counts = [0u64; 5];
        // SAFETY: the arrays have the layouts of `struct cachestat_range` and `struct cachestat`.
        let result = unsafe {
            libc::syscall(SYS_CACHESTAT, self.0.as_raw_fd(), asked.as_ptr(), counts.as_mut_ptr(), 0)
        };
        result == 0 && counts[0] >= range.end.div_ceil(page) - range.start / page
    }

    #[allow(unsafe_code)]
    fn map(&self) -> Result<Bytes> {
        // SAFETY: the directory is locked, and mapped files only grow or are replaced by a rename.
        let map = unsafe { memmap2::Mmap::map(&self.0)? };
        // Unlike a page fault, this reports a bad disk as an error. Linux before 5.14 refuses it.
        match map.advise(memmap2::Advice::PopulateRead) {
            Err(error) if error.kind() != io::ErrorKind::InvalidInput => Err(error),
            _ => Ok(Bytes::from_owner(map)),
        }
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.0.as_fd())
    }
}
