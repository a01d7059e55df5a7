//! Whether the machine suits a broker. These checks also say what they found when they pass.

use serde::Serialize;

use super::{advice, size, span};
use crate::config::quoted;
use crate::node::status::Severity::{Critical, Hint, Warning};
use crate::node::status::{Advice, DiskStatus, Status};
use crate::text::counted;

/// Of descriptors and of maps.
const LIMIT_LOW: u64 = 16_384;
const NEAR_LIMIT_PERCENT: u64 = 90;
const SYNC_SLOW_US: u64 = 20_000;
/// Fewer have no median worth the name.
pub const SYNCS_MIN: u64 = 3;
const FREE_LOW_PERCENT: u64 = 10;
const FULL_SOON_S: u64 = 6 * 3600;
/// Before this, the trend of free space is mostly the making of the journals.
const TREND_KNOWN_S: u64 = 300;

#[derive(Debug)]
pub enum Check {
    Passed(Reading),
    Unmeasured(Reading),
    Failed(Advice),
}

#[derive(Debug, Serialize)]
pub struct Reading {
    pub code: &'static str,
    pub evidence: String,
}

impl Check {
    pub(super) fn into_advice(self) -> Option<Advice> {
        if let Check::Failed(advice) = self { Some(advice) } else { None }
    }
}

fn passed(code: &'static str, evidence: impl Into<String>) -> Check {
    Check::Passed(Reading { code, evidence: evidence.into() })
}

fn unmeasured(code: &'static str, why: impl Into<String>) -> Check {
    Check::Unmeasured(Reading { code, evidence: why.into() })
}

pub fn check_host(status: &Status) -> Vec<Check> {
    let process = &status.process;
    let descriptors = Limit {
        code: "descriptors",
        noun: "open files",
        used: process.descriptors,
        most: process.descriptors_max,
        remedy: "raise LimitNOFILE in the unit, or the hard limit (ulimit -Hn), to 65536 or more \
                 and restart; or lower limits.connections and limits.open_segments",
    };
    let maps = Limit {
        code: "maps",
        noun: "memory maps",
        used: process.maps,
        most: process.maps_max,
        remedy: "raise the sysctl vm.max_map_count to 262144, or lower limits.index_maps",
    };
    let mut checks = vec![io_uring(status), descriptors.check(), maps.check()];
    for disk in status.disks.iter().filter(|disk| disk.state.is_open()) {
        checks.extend([file_system(disk), sync_latency(disk), free_space(disk, status.uptime_s)]);
    }
    checks.push(clock(process.clock_synchronised));
    checks
}

fn io_uring(status: &Status) -> Check {
    match &status.uring_refusal {
        None if status.io == "threads" => passed("io_uring", "not used, as storage.io asks"),
        None => passed("io_uring", "the kernel allows it"),
        Some(refusal) => Check::Failed(advice(
            "io_uring",
            Hint,
            "io_uring is refused, so I/O threads do the writes",
            format!("making a ring failed: {refusal}"),
            "allow the io_uring calls in the container's seccomp profile and set the sysctl \
             kernel.io_uring_disabled to 0; or accept it with storage.io = \"threads\"",
        )),
    }
}

pub(super) fn is_near(used: u64, most: u64) -> bool {
    most > 0 && u128::from(used) * 100 >= u128::from(most) * u128::from(NEAR_LIMIT_PERCENT)
}

struct Limit {
    code: &'static str,
    noun: &'static str,
    used: u64,
    most: u64,
    remedy: &'static str,
}

impl Limit {
    fn check(self) -> Check {
        let Limit { code, noun, used, most, remedy } = self;
        let evidence = match used {
            0 => format!("{most} {noun} are allowed"),
            _ => format!("{used} of {most} {noun} are in use"),
        };
        let (severity, finding) = match most {
            0 => return unmeasured(code, "the kernel does not tell the limit"),
            _ if is_near(used, most) => (Warning, format!("{noun} are near their limit")),
            1..LIMIT_LOW => (Hint, format!("the limit on {noun} is low")),
            _ => return passed(code, evidence),
        };
        Check::Failed(advice(code, severity, finding, evidence, remedy))
    }
}

fn file_system(disk: &DiskStatus) -> Check {
    let (code, path) = ("file_system", quoted(&disk.path));
    let Some(kind) = disk.file_system.as_deref() else {
        return unmeasured(code, format!("no mount is listed for {path}"));
    };
    let evidence = format!("{path} is on {kind}");
    // A FUSE mount is named `fuse.PROGRAM`.
    let (severity, finding) = match kind.split('.').next().unwrap_or(kind) {
        "tmpfs" | "ramfs" | "devtmpfs" => {
            (Critical, "data is in memory, and a restart of the machine loses it")
        }
        "overlay" => (Warning, "data is in an overlay, which goes with its container"),
        "nfs" | "nfs4" | "cifs" | "smb3" | "ceph" | "9p" | "virtiofs" | "fuse" | "fuseblk" => {
            (Warning, "syncs and locks depend on another machine or program")
        }
        "vfat" | "msdos" | "exfat" | "ext2" => {
            (Warning, "the file system has no journal, so a power cut can wreck it")
        }
        _ => return passed(code, evidence),
    };
    let remedy = "point storage.dirs (--data-dir) at ext4 or XFS on a local disk";
    Check::Failed(advice(code, severity, finding, evidence, remedy))
}

fn sync_latency(disk: &DiskStatus) -> Check {
    let (code, path, sync) = ("sync_latency", quoted(&disk.path), disk.sync);
    if sync.count < SYNCS_MIN {
        return unmeasured(code, format!("too few syncs were seen on {path}"));
    }
    let [p50, p99] = [sync.p50_us, sync.p99_us].map(|us| us as f64 / 1000.0);
    let syncs = counted(sync.count as usize, "sync");
    let evidence = format!("{syncs} took {p50:.2} ms at the median and {p99:.2} ms at p99");
    if sync.p50_us < SYNC_SLOW_US {
        return passed(code, evidence);
    }
    Check::Failed(advice(
        code,
        Warning,
        "syncs are slow, and every acknowledgement waits for one",
        format!("{evidence} on {path}"),
        "point storage.dirs at an SSD; on this disk, raise producers' linger.ms and batch.size \
         so that each sync carries more",
    ))
}

fn free_space(disk: &DiskStatus, uptime_s: u64) -> Check {
    let (code, path) = ("free_space", quoted(&disk.path));
    let (free, total) = (disk.free_bytes as f64, disk.total_bytes as f64);
    let mut evidence = format!("{} of {} are free on {path}", size(free), size(total));
    if disk.room_bytes < disk.free_bytes {
        evidence += &format!(", with room for {} of records", size(disk.room_bytes as f64));
    }
    let full_soon = disk.full_in_s.filter(|&s| s < FULL_SOON_S && uptime_s >= TREND_KNOWN_S);
    let remedy = "lower a large topic's retention.ms or retention.bytes, or set its \
                  weirlog.disk.full=drop_oldest; delete topics or other files; grow the file \
                  system, or storage.max_size if that is the limit";
    let finding = if disk.full {
        let finding = "the disk is full, and producers are refused";
        return Check::Failed(advice("disk_full", Critical, finding, evidence, remedy));
    } else if disk.total_bytes == 0 {
        return unmeasured(code, format!("the file system of {path} does not tell its size"));
    } else if let Some(seconds) = full_soon {
        evidence += ", and that has shrunk steadily for five minutes";
        format!("the disk will be full in {}", span(seconds as f64))
    } else if free * 100.0 < total * FREE_LOW_PERCENT as f64 {
        format!("only {:.0}% of the disk is free", (free * 100.0 / total).floor())
    } else {
        return passed(code, evidence);
    };
    let remedy = format!("{remedy}; set compression.type in producers");
    Check::Failed(advice(code, Warning, finding, evidence, remedy))
}

fn clock(is_synchronised: bool) -> Check {
    if is_synchronised {
        return passed("clock", "the kernel reports it synchronised");
    }
    Check::Failed(advice(
        "clock",
        Hint,
        "this machine's clock is not synchronised",
        "adjtimex reports no time source, so arrival times and clients' skew may be wrong",
        "run chrony, or systemd-timesyncd (timedatectl set-ntp true)",
    ))
}
