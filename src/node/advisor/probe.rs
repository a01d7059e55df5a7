//! Measures the machine where no broker does. It blocks.

use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::process::{Resource, getrlimit};

use super::host::SYNCS_MIN;
use crate::broker::clock_is_synchronised;
use crate::disk::{BLOCK, Runtime};
use crate::node::status::{DiskStatus, ProcessStatus, Status, kernel};
use crate::stats::{Latency, LatencySummary, Times};

const SYNCS_MAX: u64 = 32;
const HUNG: Duration = Duration::from_secs(20);
/// A slow disk is asked for no more than [`SYNCS_MIN`] after this.
const SYNC_TIME_MAX: Duration = Duration::from_secs(1);

/// What a broker started here on `dir` would report of its host, but for the syncs.
pub fn probe_host(dir: &Path) -> Status {
    let (total_bytes, free_bytes) = kernel::space(dir);
    let disk = DiskStatus {
        path: dir.display().to_string(),
        file_system: kernel::Mount::of(dir).file_system,
        total_bytes,
        free_bytes,
        room_bytes: free_bytes,
        ..DiskStatus::default()
    };
    let process = ProcessStatus {
        maps_max: kernel::maps().1,
        // A broker raises its limit to the hard one.
        descriptors_max: getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX),
        clock_synchronised: clock_is_synchronised(),
        ..ProcessStatus::default()
    };
    let uring_refusal = Runtime::uring().err().map(|error| error.to_string());
    Status { uring_refusal, process, disks: vec![disk], ..Status::default() }
}

/// Times synced overwrites of one block, as a journal makes them. The file has no name, so not even
/// a kill leaves it behind.
pub fn probe_sync(dir: &Path) -> io::Result<LatencySummary> {
    let ((sender, receiver), dir) = (std::sync::mpsc::channel(), dir.to_owned());
    std::thread::Builder::new().spawn(move || sender.send(time_syncs(&dir)))?;
    let hung = |_| {
        io::Error::new(io::ErrorKind::TimedOut, format!("a few syncs did not end within {HUNG:?}"))
    };
    receiver.recv_timeout(HUNG).map_err(hung)?
}

fn time_syncs(dir: &Path) -> io::Result<LatencySummary> {
    let (file, times) = (tempfile::tempfile_in(dir)?, Latency::default());
    let commit =
        |fill: u64| file.write_all_at(&[fill as u8; BLOCK], 0).and_then(|()| file.sync_data());
    // The first also allocates the block.
    commit(u64::MAX)?;
    let began = Instant::now();
    for done in (0..SYNCS_MAX).take_while(|&n| n < SYNCS_MIN || began.elapsed() < SYNC_TIME_MAX) {
        let started = Instant::now();
        commit(done)?;
        times.record(started.elapsed());
    }
    Ok(Times::read([&times]).summary())
}
