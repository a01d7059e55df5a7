//! Writes, syncs and splices on a shard's `tokio-uring` ring. Only this file knows that crate.
#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::io::{Error, ErrorKind, Result};
use std::marker::PhantomData;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::Arc;

use bytes::{Buf, Bytes};
use io_uring::{cqueue, opcode, squeue, types};
use parking_lot::Mutex;
use rustix::io_uring::{IoringEnterFlags, IoringRegisterOp, io_uring_enter, io_uring_register};
use rustix::thread::CpuSet;
use tokio_uring::{OneshotOutputTransform, UnsubmittedOneshot};

use super::File;

pub use tokio_uring::Runtime;

const ENTRIES: u32 = 256;
/// Kernel workers, which start on demand. One disk that hangs would take all of Linux's four a core.
const WORKERS_MAX: u32 = 1024;

/// The ring of the runtime that the current thread runs.
#[derive(Clone, Copy)]
pub struct Ring {
    descriptor: RawFd,
    _one_thread: PhantomData<*const ()>,
}

impl Ring {
    /// Makes a runtime whose kernel workers stay on the cores that this thread may use.
    pub fn start() -> Result<(Runtime, Ring)> {
        // tokio-uring submits only when its thread parks, and keeps its descriptor to itself. To
        // submit sooner, we see which ring is new.
        static STARTING: Mutex<()> = Mutex::new(());
        let _alone = STARTING.lock();
        let before = ring_descriptors()?;
        let runtime = Runtime::new(tokio_uring::builder().entries(ENTRIES))?;
        let descriptor = *ring_descriptors()?
            .difference(&before)
            .next()
            .ok_or_else(|| Error::other("the ring is not listed in /proc/self/fd"))?;
        let ring = Ring { descriptor, _one_thread: PhantomData };
        let cores = rustix::thread::sched_getaffinity(None)?;
        // SAFETY: the argument is a CPU set of the stated size. Linux before 5.14 refuses the call,
        // and its workers then roam, which is harmless.
        let _ = unsafe {
            let (set, size) = ((&raw const cores).cast(), size_of::<CpuSet>() as u32);
            io_uring_register(ring.borrow(), IoringRegisterOp::RegisterIowqAff, set, size)
        };
        let mut limits = [WORKERS_MAX, 0];
        // SAFETY: the argument is two limits, which the kernel overwrites with the old ones. Linux
        // before 5.15 refuses the call.
        let _ = unsafe {
            let limits = (&raw mut limits).cast_const().cast();
            io_uring_register(ring.borrow(), IoringRegisterOp::RegisterIowqMaxWorkers, limits, 2)
        };
        Ok((runtime, ring))
    }

    /// Writes all of `parts`. If `durable`, they are on the disk when this returns.
    pub async fn write(
        self,
        file: &Arc<dyn File>,
        mut parts: Vec<Bytes>,
        mut position: u64,
        durable: bool,
    ) -> Result<()> {
        while !parts.is_empty() {
            let vectors: Vec<_> = (parts.iter().take(libc::UIO_MAXIOV as usize))
                .map(|part| libc::iovec {
                    iov_base: part.as_ptr().cast_mut().cast(),
                    iov_len: part.len(),
                })
                .collect();
            let entry = opcode::Writev::new(target(file)?, vectors.as_ptr(), vectors.len() as u32)
                .offset(position)
                .rw_flags(if durable { libc::RWF_DSYNC } else { 0 })
                .build();
            let (mut written, kept) = self.run(entry, (parts, vectors, file.clone())).await?;
            if written == 0 {
                return Err(ErrorKind::WriteZero.into());
            }
            position += written as u64;
            parts = kept.0;
            parts.retain_mut(|part| {
                let taken = written.min(part.len());
                written -= taken;
                part.advance(taken);
                !part.is_empty()
            });
        }
        Ok(())
    }

    pub async fn sync(self, file: &Arc<dyn File>) -> Result<()> {
        let entry = opcode::Fsync::new(target(file)?).flags(types::FsyncFlags::DATASYNC).build();
        self.run(entry, file.clone()).await.map(drop)
    }

    pub async fn start_writeback(self, file: &Arc<dyn File>, range: Range<u64>) -> Result<()> {
        let entry = opcode::SyncFileRange::new(target(file)?, (range.end - range.start) as u32)
            .offset(range.start)
            .flags(libc::SYNC_FILE_RANGE_WRITE);
        self.run(entry.build(), file.clone()).await.map(drop)
    }

    pub async fn splice(
        self,
        file: &Arc<dyn File>,
        position: u64,
        pipe: &Arc<OwnedFd>,
        length: usize,
    ) -> Result<usize> {
        let sink = types::Fd(pipe.as_raw_fd());
        let entry = opcode::Splice::new(target(file)?, position as i64, sink, -1, length as u32);
        Ok(self.run(entry.build(), (file.clone(), pipe.clone())).await?.0)
    }

    /// `kept` owns all that `entry` points at. The ring holds it until the kernel is done, even if
    /// this future is dropped.
    async fn run<K: Unpin + 'static>(self, entry: squeue::Entry, kept: K) -> Result<(usize, K)> {
        let operation = UnsubmittedOneshot::new(kept, Completion(PhantomData), entry).submit();
        // SAFETY: every queued entry owns its memory. If the kernel is too busy to take them now,
        // they stay queued for the runtime to submit.
        let _ = unsafe { io_uring_enter(self.borrow(), ENTRIES, 0, IoringEnterFlags::empty()) };
        let (result, kept) = operation.await;
        let count = usize::try_from(result).map_err(|_| Error::from_raw_os_error(-result))?;
        Ok((count, kept))
    }

    fn borrow(&self) -> BorrowedFd<'_> {
        // SAFETY: a `Ring` is used only by tasks of the runtime that owns the descriptor.
        unsafe { BorrowedFd::borrow_raw(self.descriptor) }
    }
}

struct Completion<K>(PhantomData<K>);

impl<K> OneshotOutputTransform for Completion<K> {
    type Output = (i32, K);
    type StoredData = K;

    fn transform_oneshot_output(self, kept: K, completion: cqueue::Entry) -> (i32, K) {
        (completion.result(), kept)
    }
}

fn target(file: &Arc<dyn File>) -> Result<types::Fd> {
    Ok(types::Fd(file.descriptor().ok_or(ErrorKind::Unsupported)?.as_raw_fd()))
}

fn ring_descriptors() -> Result<BTreeSet<RawFd>> {
    let is_ring = |entry: &std::fs::DirEntry| {
        std::fs::read_link(entry.path()).is_ok_and(|to| to.as_os_str() == "anon_inode:[io_uring]")
    };
    let rings = std::fs::read_dir("/proc/self/fd")?.flatten().filter(is_ring);
    Ok(rings.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect())
}
