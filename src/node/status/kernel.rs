//! What the kernel says of this process and of its disks. A figure that it withholds is zero.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use procfs::DiskStat;
use procfs::process::Process;
use rustix::process::{Resource, getrlimit};

use super::KernelRates;
use crate::disk::Space;

pub const SECTOR_BYTES: f64 = 512.0;

pub fn thread_cpu_ns(thread: i32) -> u64 {
    let read = || Process::myself()?.task_from_tid(thread)?.schedstat();
    read().map_or(0, |stat| stat.sum_exec_runtime)
}

pub fn resident_bytes() -> u64 {
    Process::myself()
        .and_then(|me| me.statm())
        .map_or(0, |statm| statm.resident * procfs::page_size())
}

/// The count and its limit.
pub fn maps() -> (u64, u64) {
    let lines = std::fs::read("/proc/self/maps")
        .map_or(0, |text| memchr::memchr_iter(b'\n', &text).count());
    (lines as u64, procfs::sys::vm::max_map_count().unwrap_or(0))
}

/// The count and its limit.
pub fn descriptors() -> (u64, u64) {
    let open = Process::myself().and_then(|me| me.fd_count()).unwrap_or(0);
    (open as u64, getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX))
}

/// Total and free bytes.
pub fn space(dir: &Path) -> (u64, u64) {
    Space::of(dir).map_or((0, 0), |space| (space.total, space.free))
}

/// Where a directory lies.
#[derive(Clone, Default)]
pub struct Mount {
    pub file_system: Option<String>,
    /// What fails as one: the whole of a partitioned device, or else the device.
    pub drive: Option<String>,
    /// Major and minor.
    device: Option<(u32, u32)>,
}

impl Mount {
    pub fn of(dir: &Path) -> Mount {
        let find = || {
            let (dir, mounts) =
                (dir.canonicalize().ok()?, Process::myself().ok()?.mountinfo().ok()?);
            let above = mounts.into_iter().filter(|mount| dir.starts_with(&mount.mount_point));
            let mount = above.max_by_key(|mount| mount.mount_point.as_os_str().len())?;
            // btrfs gives its files a device number of its own, so the source comes first.
            let source = mount.mount_source.and_then(|path| std::fs::metadata(path).ok());
            let number = source
                .map(|found| found.rdev())
                .filter(|&number| number != 0)
                .or(dir.metadata().ok().map(|found| found.dev()))?;
            let (major, minor) = (rustix::fs::major(number), rustix::fs::minor(number));
            let drive =
                drive(major, minor).unwrap_or_else(|| format!("{} {major}:{minor}", mount.fs_type));
            Some(Mount {
                file_system: Some(mount.fs_type),
                drive: Some(drive),
                device: Some((major, minor)),
            })
        };
        find().unwrap_or_default()
    }

    pub fn among(&self, devices: &[DiskStat]) -> Option<DiskStat> {
        let is_ours =
            |disk: &&DiskStat| Some((disk.major as u32, disk.minor as u32)) == self.device;
        devices.iter().find(is_ours).cloned()
    }
}

fn drive(major: u32, minor: u32) -> Option<String> {
    let device = std::fs::canonicalize(format!("/sys/dev/block/{major}:{minor}")).ok()?;
    let whole = if device.join("partition").exists() { device.parent()? } else { &device };
    Some(whole.file_name()?.to_string_lossy().into())
}

pub fn disk_rates(before: &DiskStat, now: &DiskStat, seconds: f64) -> KernelRates {
    let rate =
        |field: fn(&DiskStat) -> u64| field(now).saturating_sub(field(before)) as f64 / seconds;
    KernelRates {
        reads: rate(|disk| disk.reads),
        writes: rate(|disk| disk.writes),
        flushes: rate(|disk| disk.flushes.unwrap_or(0)),
        read_bytes: rate(|disk| disk.sectors_read) * SECTOR_BYTES,
        written_bytes: rate(|disk| disk.sectors_written) * SECTOR_BYTES,
        busy_percent: (rate(|disk| disk.time_in_progress) / 10.0).min(100.0),
        queue_depth: rate(|disk| disk.weighted_time_in_progress) / 1000.0,
    }
}
