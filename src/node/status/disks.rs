//! Each disk's figures, read each second without touching it. Disks come and go.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Weak};
use std::time::Instant;

use procfs::DiskStat;

use super::kernel::{self, Mount};
use super::readings::{WINDOW, push_bounded};
use super::{DiskRates, DiskStatus, WitnessStatus};
use crate::broker::{DiskReport, DiskState, Shared};
use crate::log::{DiskId, DiskSet, Store};
use crate::node::directories::Directories;
use crate::stats::Times;

/// The seconds over which the use of space is taken, at least and at most.
const SPACE_WINDOW: std::ops::Range<usize> = 10..300;

struct Reading {
    at: Instant,
    writes: u64,
    bytes: u64,
    syncs: Times,
    device: Option<DiskStat>,
}

/// Of one stay of a disk. One that comes back may be another device, and counts from zero.
struct Gauge {
    /// Weak, so that a disk that has failed can be closed.
    store: Weak<Store>,
    mount: Mount,
    /// Never empty.
    recent: VecDeque<Reading>,
    room: VecDeque<u64>,
}

pub struct Gauges {
    directories: Arc<Directories>,
    each: BTreeMap<DiskId, Gauge>,
}

impl Gauges {
    pub fn new(shared: &Shared, directories: Arc<Directories>) -> Gauges {
        let mut gauges = Gauges { directories, each: BTreeMap::new() };
        gauges.take_sample(shared);
        gauges
    }

    /// Returns the rates since the last.
    pub fn take_sample(&mut self, shared: &Shared) -> Vec<DiskRates> {
        let (mut earlier, devices) =
            (std::mem::take(&mut self.each), procfs::diskstats().unwrap_or_default());
        for store in shared.stores() {
            let kept = earlier.remove(&store.disk).filter(|gauge| gauge.is_of(&store));
            let mut gauge = kept.unwrap_or_else(|| Gauge {
                store: Arc::downgrade(&store),
                mount: self.directories.mount_of(store.fs.root()).unwrap_or_default(),
                recent: VecDeque::new(),
                room: VecDeque::new(),
            });
            let (writes, bytes) = store.activity.written();
            let (syncs, device) =
                (Times::read([&store.activity.syncs]), gauge.mount.among(&devices));
            let reading = Reading { at: Instant::now(), writes, bytes, syncs, device };
            push_bounded(&mut gauge.recent, WINDOW + 1, reading);
            push_bounded(&mut gauge.room, SPACE_WINDOW.end, room(&store));
            self.each.insert(store.disk, gauge);
        }
        self.each.iter().map(|(&disk, gauge)| gauge.rates(disk)).collect()
    }

    /// `reports` may be a little old, so they give only what cannot be seen from here.
    pub fn disks(&self, shared: &Shared, reports: &[DiskReport], full: DiskSet) -> Vec<DiskStatus> {
        let (stores, roster) = (shared.stores(), shared.roster.load());
        let member = |disk: DiskId| {
            let state = shared.disk_state(disk);
            let report = reports.iter().find(|report| report.number == Some(disk.0));
            let mut status = report.map(reported).unwrap_or_default();
            status.trouble = status.trouble.filter(|_| status.state.is_up() == state.is_up());
            (status.number, status.path) = (Some(disk.0), roster.path(disk).display().to_string());
            (status.state, status.failed) = (state, state == DiskState::Failed);
            match stores.iter().find(|store| store.disk == disk) {
                Some(store) => {
                    DiskStatus { full: full.contains(disk), ..self.measured(store, status) }
                }
                None => status,
            }
        };
        let mut all = Vec::from_iter(roster.disks().iter().map(member));
        let mut unused =
            Vec::from_iter(reports.iter().filter(|one| one.number.is_none()).map(reported));
        unused.retain(|unused| all.iter().all(|disk| disk.path != unused.path));
        all.append(&mut unused);
        all
    }

    fn measured(&self, store: &Arc<Store>, status: DiskStatus) -> DiskStatus {
        let (space, (open_segments, mapped_indexes)) = (store.budget.space(), store.files.counts());
        let mount = self.directories.mount_of(store.fs.root()).unwrap_or_default();
        let gauge = self.each.get(&store.disk).filter(|gauge| gauge.is_of(store));
        let window = gauge.map(|gauge| gauge.span(WINDOW));
        DiskStatus {
            device: window.and_then(|(_, now)| Some(now.device.as_ref()?.name.clone())),
            drive: mount.drive,
            file_system: mount.file_system,
            total_bytes: space.total,
            free_bytes: space.free,
            room_bytes: room(store),
            stored_bytes: store.budget.stored_bytes(),
            full_in_s: gauge.and_then(|gauge| seconds_until_full(&gauge.room)),
            open_segments,
            mapped_indexes,
            sync: window
                .map(|(before, now)| now.syncs.since(&before.syncs).summary())
                .unwrap_or_default(),
            ..status
        }
    }

    pub fn witness(&self, shared: &Shared) -> Option<WitnessStatus> {
        let dir = shared.config.load().storage.witness.clone()?;
        let mount = self.directories.mount_of(&dir);
        let (path, in_use) = (dir.display().to_string(), mount.is_some());
        Some(WitnessStatus { path, in_use, drive: mount.and_then(|mount| mount.drive) })
    }
}

impl Gauge {
    fn is_of(&self, store: &Arc<Store>) -> bool {
        self.store.as_ptr() == Arc::as_ptr(store)
    }

    /// The ends of the last `readings` intervals, or of as many as there have been.
    fn span(&self, readings: usize) -> (&Reading, &Reading) {
        let last = self.recent.len() - 1;
        (&self.recent[last.saturating_sub(readings)], &self.recent[last])
    }

    fn rates(&self, disk: DiskId) -> DiskRates {
        let (before, now) = self.span(1);
        let seconds = (now.at - before.at).as_secs_f64().max(0.001);
        let device = before.device.as_ref().zip(now.device.as_ref());
        DiskRates {
            number: disk.0,
            own_writes: (now.writes - before.writes) as f64 / seconds,
            own_bytes: (now.bytes - before.bytes) as f64 / seconds,
            sync: now.syncs.since(&before.syncs).summary(),
            kernel: device.map(|(before, now)| kernel::disk_rates(before, now, seconds)),
        }
    }
}

fn reported(report: &DiskReport) -> DiskStatus {
    DiskStatus {
        path: report.path.display().to_string(),
        state: report.state,
        trouble: report.trouble.clone(),
        copies_in_sync: report.copies_in_sync,
        copies_arriving: report.copies_arriving,
        copies_leaving: report.copies_leaving,
        sole_copies: report.sole_copies,
        ..DiskStatus::default()
    }
}

fn room(store: &Store) -> u64 {
    store.budget.room().max(0) as u64
}

/// Space must have shrunk in both halves of the window: one large file is no trend.
fn seconds_until_full(room: &VecDeque<u64>) -> Option<u64> {
    let last = room.len().checked_sub(1).filter(|&last| last >= SPACE_WINDOW.start)?;
    let (first, middle, now) = (room[0], room[last / 2], room[last]);
    let used = first.saturating_sub(middle).min(middle.saturating_sub(now));
    (used > 0).then(|| (now as f64 / used as f64 * last as f64 / 2.0) as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_steady_use_of_space_has_an_end_and_a_single_step_has_none() {
        let steady = (0..=20).map(|second| 10_000 - 50 * second).collect();
        let step = (0..=20).map(|second| if second < 3 { 10_000 } else { 5000 }).collect();
        assert_eq!([steady, step].map(|free| seconds_until_full(&free)), [Some(180), None]);
    }
}
