//! File I/O for a shard, on whichever back end it runs.

use std::io::{ErrorKind, Result};
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use bytes::Bytes;
use rustix::pipe::SpliceFlags;
use tokio::runtime::Handle;
use tokio::sync::Semaphore;

use super::heap::{self, tidily};
use super::ring::{self, Ring};
use super::{File, SyncSite, background};

/// The most I/O threads that one shard has at work on one disk. They start on demand and end when idle.
const THREADS_MAX: usize = 32;

/// A single-threaded runtime for one shard, and its I/O threads.
pub struct Runtime(Engine, tokio::runtime::Runtime);

enum Engine {
    Uring(ring::Runtime, Ring),
    Threads(tokio::runtime::Runtime),
}

impl Runtime {
    /// Fails where the kernel or a sandbox refuses io_uring.
    pub fn uring() -> Result<Runtime> {
        Ring::start().and_then(|(runtime, ring)| Runtime::new(Engine::Uring(runtime, ring)))
    }

    pub fn threads() -> Result<Runtime> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        Runtime::new(Engine::Threads(runtime))
    }

    fn new(engine: Engine) -> Result<Runtime> {
        Ok(Runtime(engine, heap::short_lived_threads("weirlog-io").build()?))
    }

    /// Returns once the I/O threads have ended too.
    pub fn block_on<T>(self, main: impl AsyncFnOnce(Io) -> T) -> T {
        let main = |backend| main(Io::new(backend, self.1.handle().clone()));
        match self.0 {
            Engine::Uring(runtime, ring) => runtime.block_on(main(Backend::Uring(ring))),
            Engine::Threads(runtime) => {
                tokio::task::LocalSet::new().block_on(&runtime, main(Backend::Threads))
            }
        }
    }
}

#[derive(Clone)]
pub struct Io(Backend, Arc<Semaphore>, Handle);

#[derive(Clone)]
enum Backend {
    Uring(Ring),
    Threads,
    #[cfg(test)]
    Simulated(Arc<super::sim::SimulatedDisk>),
}

impl Io {
    fn new(backend: Backend, threads: Handle) -> Io {
        Io(backend, Arc::new(Semaphore::new(THREADS_MAX)), threads)
    }

    #[cfg(test)]
    pub fn simulated(disk: Arc<super::sim::SimulatedDisk>) -> Io {
        Io::new(Backend::Simulated(disk), background::threads().clone())
    }

    /// For work on `fs`, with threads of its own, so that a disk that hangs holds up no other.
    pub fn on(&self, #[cfg_attr(not(test), allow(unused))] fs: &dyn super::FileSystem) -> Io {
        #[cfg(test)]
        if let Some(disk) = fs.simulated() {
            return Io::simulated(disk);
        }
        Io::new(self.0.clone(), self.2.clone())
    }

    pub fn is_uring(&self) -> bool {
        matches!(self.0, Backend::Uring(_))
    }

    /// Runs blocking or lengthy work on an I/O thread.
    pub async fn run<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> T {
        self.run_on(&self.2, work).await
    }

    /// As `run`, at low priority. A stop does not wait for it, so the caller must.
    pub async fn run_in_background<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        #[cfg(test)]
        if let Backend::Simulated(disk) = &self.0 {
            let wait = disk.state().background_wait;
            if !wait.is_zero() {
                tokio::time::sleep(wait).await;
            }
        }
        self.run_on(background::threads(), work).await
    }

    async fn run_on<T: Send + 'static>(
        &self,
        threads: &Handle,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        #[cfg(test)]
        if let Backend::Simulated(disk) = &self.0 {
            disk.delay().await;
            let result = work();
            disk.delay().await;
            return result;
        }
        let _thread = self.1.acquire().await;
        match threads.spawn_blocking(tidily(work)).await {
            Ok(result) => result,
            Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
            // The runtime is shutting down, and is about to drop this task.
            Err(_) => std::future::pending().await,
        }
    }

    /// Writes all of `parts`, and with `sync` makes them durable in the same step.
    pub async fn write(
        &self,
        file: &Arc<dyn File>,
        parts: Vec<Bytes>,
        position: u64,
        sync: Option<SyncSite>,
    ) -> Result<()> {
        if let Backend::Uring(ring) = self.0 {
            return ring.write(file, parts, position, sync.is_some()).await;
        }
        let file = file.clone();
        self.run(move || {
            file.write_at(&parts, position)?;
            sync.map_or(Ok(()), |site| file.sync(site))
        })
        .await
    }

    pub async fn sync(&self, file: &Arc<dyn File>, site: SyncSite) -> Result<()> {
        if let Backend::Uring(ring) = self.0 {
            // Each takes one of the kernel's threads.
            let _thread = self.1.acquire().await;
            return ring.sync(file).await;
        }
        let file = file.clone();
        self.run(move || file.sync(site)).await
    }

    /// Asks the kernel to write cached pages now, so that they do not all go at the next sync and
    /// hold up the journal. That sync reports any error.
    pub async fn start_writeback(&self, file: &Arc<dyn File>, range: Range<u64>) {
        if let Backend::Uring(ring) = self.0 {
            return drop(ring.start_writeback(file, range).await);
        }
        let file = file.clone();
        self.run(move || file.start_writeback(range)).await;
    }

    /// Moves up to `length` bytes of `file` into an empty pipe, and returns how many it moved.
    pub async fn splice(
        &self,
        file: &Arc<dyn File>,
        mut position: u64,
        pipe: &Arc<OwnedFd>,
        length: usize,
    ) -> Result<usize> {
        if let Backend::Uring(ring) = self.0 {
            return ring.splice(file, position, pipe, length).await;
        }
        let (file, pipe) = (file.clone(), pipe.clone());
        self.run(move || {
            let source = file.descriptor().ok_or(ErrorKind::Unsupported)?;
            let flags = SpliceFlags::empty();
            Ok(rustix::pipe::splice(source, Some(&mut position), &*pipe, None, length, flags)?)
        })
        .await
    }
}
