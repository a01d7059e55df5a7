//! Recovers the disks at start, and makes the copies that are in sync equal. It blocks.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use uuid::Uuid;

use super::survey::{Survey, can_start_on, refusal, waiting};
use super::voters::Elector;
use super::{BootError, Mounts, Notes, Opened, wish};
use crate::broker::boot::read_catalog;
use crate::broker::logs::{partition_logs, state_logs};
use crate::catalog::{Catalog, Snapshot};
use crate::config::Config;
use crate::disk::FileSystem;
use crate::log::{Clock, DiskId, DiskSet, LogId, Recovery, Seats, StartError, Store};
use crate::placement::{Member, Membership, Role, Roster, RosterFile, Scale, Seating, Votes};
use crate::stats::{EventKind, Stats};

/// A disk that was given up may have seen more starts than the others, and must never outrank them.
const OVERRULING_LEAD: u32 = 100_000;

pub(in crate::broker) struct Recovered {
    pub roster: Roster,
    pub stores: BTreeMap<DiskId, Store>,
    pub catalog: Catalog,
    pub electors: Vec<Elector>,
    pub notes: Notes,
}

struct Start<'a> {
    mounts: &'a dyn Mounts,
    config: &'a Config,
    stats: &'a Stats,
    shards: usize,
    roster: Roster,
    notes: Notes,
}

pub(in crate::broker) fn recover(
    mounts: &dyn Mounts,
    survey: Survey,
    config: &Config,
    clock: &Arc<Clock>,
    stats: &Stats,
    shards: usize,
) -> Result<Recovered, BootError> {
    let Survey { roster, is_overruled, mut present, new, notes } = survey;
    let promised = roster.promised + if is_overruled { OVERRULING_LEAD } else { 1 };
    let (before, roster) = (
        Roster { promised, ..roster.clone() },
        Roster { promised, number: (promised, 0), ..roster },
    );
    let mut start = Start { mounts, config, stats, shards, roster, notes };
    start.roster.has_witness = config.storage.witness.is_some();
    for (path, id) in new {
        present.extend(start.enrol(path, id)?);
    }
    let (stores, catalog, crashed) =
        start.recover_disks(present, clock, before.members.is_empty())?;
    let topics = catalog.snapshot();
    if start.roster.is_stored() {
        start.reconcile(&stores, &topics, crashed, is_overruled)?;
    }
    let electors = start.vote(&stores, &before)?;
    start.notes.iter().for_each(|(dir, why)| {
        stats.report(EventKind::DiskFailed, format_args!("{dir:?} is not in use: {why}"))
    });
    Ok(Recovered { roster: start.roster, stores, catalog, electors, notes: start.notes })
}

impl<'a> Start<'a> {
    fn enrol(&mut self, path: PathBuf, id: Option<Uuid>) -> Result<Option<Opened>, BootError> {
        let opened = match self.roster.new_if_room() {
            Role::Unused(why) => Err(io::Error::other(why)),
            _ => self.mounts.open(&path, true),
        };
        let fs = match opened {
            Ok(fs) => fs,
            Err(error) if self.roster.is_stored() => {
                self.notes.push((path, error.to_string()));
                return Ok(None);
            }
            Err(error) => return Err(refusal(&path, error)),
        };
        if self.roster.members.is_empty() {
            self.roster.node_id = fs.new_id();
        }
        self.roster.members.push(Member {
            id: id.unwrap_or_else(|| fs.new_id()),
            path,
            membership: Membership::Active,
        });
        Ok(Some((DiskId(self.roster.members.len() - 1), fs)))
    }

    /// A disk that cannot be recovered counts as missing, if there are others.
    fn bear<T>(
        &mut self,
        disk: DiskId,
        result: Result<T, StartError>,
    ) -> Result<Option<T>, BootError> {
        match result {
            Ok(value) => Ok(Some(value)),
            Err(StartError::Io(error)) if self.roster.disks().len() > 1 => {
                self.notes.push((self.roster.path(disk).into(), error.to_string()));
                Ok(None)
            }
            Err(error) => Err(refusal(self.roster.path(disk), error)),
        }
    }

    fn require(&self, present: DiskSet) -> Result<(), BootError> {
        if can_start_on(&self.roster, present) {
            Ok(())
        } else {
            Err(waiting(&self.roster, present, &self.notes, self.config))
        }
    }

    /// Also returns the disks that were not stopped in good order.
    fn recover_disks(
        &mut self,
        present: Vec<Opened>,
        clock: &Arc<Clock>,
        is_fresh: bool,
    ) -> Result<(BTreeMap<DiskId, Store>, Catalog, DiskSet), BootError> {
        let mut recoveries = BTreeMap::new();
        for (disk, fs) in present {
            let begun = begin(
                self.mounts,
                fs,
                (disk, &self.roster),
                self.config,
                self.shards,
                clock,
                self.stats,
            );
            let checked = begun.and_then(|mut recovery| {
                recovery.check(LogId::CATALOG).map(|()| recovery).map_err(Into::into)
            });
            recoveries.extend(self.bear(disk, checked)?.map(|recovery| (disk, recovery)));
        }
        clock.begin_if_new();
        let disks = DiskSet::from_iter(recoveries.keys().copied());
        if is_fresh {
            self.seat_state_logs(disks);
        }
        self.require(disks)?;
        let lost_rounds = recoveries.values().any(Recovery::has_lost_rounds);
        self.roster.first_epoch = recoveries
            .values()
            .map(|recovery| recovery.store().first_epoch())
            .fold(self.roster.first_epoch, i32::max)
            + i32::from(lost_rounds);
        let crashed = recoveries
            .iter()
            .filter(|(_, recovery)| recovery.has_crashed())
            .map(|(&disk, _)| disk)
            .collect();
        let (source, catalog) = self.read_best_catalog(&recoveries)?;
        let (deleted, mut stores) = (BTreeSet::from_iter(catalog.deleting()), BTreeMap::new());
        for (disk, recovery) in recoveries {
            let finished = recovery.finish(&deleted, self.shards, self.roster.first_epoch);
            let measured = finished
                .and_then(|store| Ok(store.measure(&self.config.storage).map(|()| store)?));
            stores.extend(self.bear(disk, measured)?.map(|store| (disk, store)));
        }
        // The others may not have all that the catalog was read with.
        self.require(if stores.contains_key(&source) {
            stores.keys().copied().collect()
        } else {
            DiskSet::default()
        })?;
        Ok((stores, catalog, crashed))
    }

    fn seat_state_logs(&mut self, disks: DiskSet) {
        let mut seating = Seating {
            active: disks,
            up: disks,
            short_of_room: DiskSet::default(),
            scale: Scale::new(&vec![0; self.roster.members.len()]),
        };
        for log in state_logs() {
            self.roster.seat(log, seating.seat_new(wish(&self.roster, None)));
        }
    }

    /// With the disk that it was read from.
    fn read_best_catalog(
        &self,
        recoveries: &BTreeMap<DiskId, Recovery>,
    ) -> Result<(DiskId, Catalog), BootError> {
        let disks = DiskSet::from_iter(recoveries.keys().copied());
        let holders = Some(self.roster.seats(LogId::CATALOG).in_sync & disks)
            .filter(|holders| !holders.is_empty())
            .unwrap_or(disks);
        let source = holders
            .iter()
            .max_by_key(|disk| recoveries[disk].store().log_state(LogId::CATALOG).rank())
            .expect("one is present");
        let others =
            Vec::from_iter(holders.without(source).iter().map(|disk| recoveries[&disk].store()));
        mend(recoveries[&source].store(), LogId::CATALOG, &others, self.stats);
        let catalog = read_catalog(
            recoveries[&source].store(),
            self.stats,
            self.config,
            self.shards,
            self.roster.first_epoch,
        );
        let catalog = catalog.map_err(|error| refusal(self.roster.path(source), error))?;
        Ok((source, catalog))
    }

    /// The best copy that is left leads a state log that has none in sync.
    fn replace_lost_state_logs(
        &mut self,
        stores: &BTreeMap<DiskId, Store>,
        present: DiskSet,
    ) -> Result<(), BootError> {
        for log in state_logs() {
            let seats = self.roster.seats(log);
            if present.covers(seats.in_sync) {
                continue;
            }
            let best = present
                .iter()
                .max_by_key(|disk| stores[disk].log_state(log).rank())
                .expect("one is present");
            stores[&best]
                .elect(&[log], unclean_epoch(&self.roster))
                .map_err(|error| refusal(self.roster.path(best), error))?;
            let message = format!(
                "every copy of state log {log} that was in sync is gone, so an older one is used"
            );
            self.stats.report(EventKind::Damage, message);
            self.roster.seat(log, Seats { in_sync: DiskSet::of(best), ..seats });
        }
        Ok(())
    }

    /// Leaves in sync only copies that are present and equal, wherever there is one.
    fn reconcile(
        &mut self,
        stores: &BTreeMap<DiskId, Store>,
        topics: &Snapshot,
        crashed: DiskSet,
        is_overruled: bool,
    ) -> Result<(), BootError> {
        let present = DiskSet::from_iter(stores.keys().copied());
        let all_present = present.covers(self.roster.disks());
        self.roster.drop_disks(self.roster.disks_that(|_| true) - present);
        self.replace_lost_state_logs(stores, present)?;
        let (mut raised, mut unequal) = (
            BTreeMap::<DiskId, Vec<LogId>>::new(),
            BTreeMap::<DiskId, Vec<(LogId, DiskId)>>::new(),
        );
        for log in state_logs().chain(partition_logs(topics)) {
            let seats = self.roster.seats(log);
            let states = Vec::from_iter(
                (seats.in_sync & present).iter().map(|disk| (disk, stores[&disk].log_state(log))),
            );
            let Some((source, longest)) = states.iter().max_by_key(|(_, state)| state.rank())
            else {
                continue;
            };
            // A copy that is not here may have batches whose offsets are about to be given out again.
            let is_raised = is_overruled
                || (crashed.contains(*source)
                    && !(all_present && seats.in_sync.covers(seats.wanted)));
            raised.entry(*source).or_default().extend(is_raised.then_some(log));
            for (disk, _) in states.iter().filter(|(disk, state)| {
                disk != source && (is_raised || !state.is_equal_to(longest))
            }) {
                unequal.entry(*disk).or_default().push((log, *source));
            }
        }
        let least = if is_overruled { unclean_epoch(&self.roster) } else { 0 };
        for (disk, logs) in raised {
            raise_epochs(&stores[&disk], &logs, least)
                .map_err(|error| refusal(self.roster.path(disk), error))?;
        }
        for (disk, logs) in unequal {
            let pairs = Vec::from_iter(logs.iter().map(|&(log, source)| (log, &stores[&source])));
            let all = |error: io::Error| {
                logs.iter().map(|&(log, _)| (log, io::Error::other(error.to_string()))).collect()
            };
            for (log, error) in stores[&disk].equalise(&pairs).unwrap_or_else(all) {
                let seats = self.roster.seats(log);
                self.roster.seat(log, Seats { in_sync: seats.in_sync.without(disk), ..seats });
                self.stats.report(
                    EventKind::DiskFailed,
                    format_args!("copies on {:?} are out of sync: {error}", self.roster.path(disk)),
                );
            }
        }
        for log in state_logs() {
            let copies =
                Vec::from_iter(self.roster.seats(log).in_sync.iter().map(|disk| &stores[&disk]));
            mend(copies[0], log, &copies[1..], self.stats);
        }
        Ok(())
    }

    /// First has a majority promise this start's number, beside the roster as it was. So a version that
    /// only a few took is outranked by those of every later start.
    fn vote(
        &mut self,
        stores: &BTreeMap<DiskId, Store>,
        before: &Roster,
    ) -> Result<Vec<Elector>, BootError> {
        let mut places =
            Vec::from_iter(stores.iter().map(|(&disk, store)| (Some(disk), store.fs.clone())));
        if self.roster.is_stored() {
            places.extend(open_witness(self.mounts, self.config, self.stats).map(|fs| (None, fs)));
        }
        let elector = |(disk, fs): (_, Arc<dyn FileSystem>)| {
            Some(Elector { file: RosterFile::load(&*fs).ok()?.0, disk, fs })
        };
        let mut electors = Vec::from_iter(places.into_iter().filter_map(elector));
        for roster in [before, &self.roster].into_iter().filter(|roster| roster.is_stored()) {
            let mut votes = Votes::default();
            for elector in electors
                .iter_mut()
                .filter(|elector| elector.disk.is_none_or(|disk| disk.0 < roster.members.len()))
            {
                match elector.vote(roster).flatten() {
                    Ok(()) => votes.add(elector.disk),
                    Err(error) => self.notes.push((elector.fs.root().into(), error.to_string())),
                }
            }
            if !(roster.is_carried_by(votes)
                && (before.members.is_empty() || before.is_carried_by(votes)))
            {
                return Err(waiting(&self.roster, votes.disks, &self.notes, self.config));
            }
        }
        Ok(electors)
    }
}

/// If it fails, reading the log reports the damage.
fn mend(store: &Store, log: LogId, others: &[&Store], stats: &Stats) {
    if !others.is_empty() {
        let _ = store.mend_from(log, others, stats);
    }
}

pub(super) fn open_witness(
    mounts: &dyn Mounts,
    config: &Config,
    stats: &Stats,
) -> Option<Arc<dyn FileSystem>> {
    let dir = config.storage.witness.as_ref()?;
    let report = |error: &io::Error| {
        stats.report(
            EventKind::DiskFailed,
            format_args!("the witness {dir:?} cannot be used: {error}"),
        )
    };
    mounts.open(dir, true).inspect_err(report).ok()
}

pub(super) fn begin<'a>(
    mounts: &dyn Mounts,
    fs: Arc<dyn FileSystem>,
    (disk, roster): (DiskId, &Roster),
    config: &Config,
    shards: usize,
    clock: &Arc<Clock>,
    stats: &'a Stats,
) -> Result<Recovery<'a>, StartError> {
    let tuning = mounts.tuning(&*fs, config, shards)?;
    let mut recovery = Recovery::begin(fs, tuning, &config.limits, stats, clock.clone())?;
    recovery.name(disk, roster.node_id, roster.members[disk.0].id);
    Ok(recovery)
}

pub(super) fn raise_epochs(store: &Store, logs: &[LogId], least: i32) -> io::Result<()> {
    store.edit_logs(logs, |_, state| {
        state.sequencer.epochs.raise_to(least, state.sequencer.next_offset);
        Ok(())
    })
}

/// Above any that a lost copy can have reached: no start or return raises an epoch by more than three.
pub(super) fn unclean_epoch(roster: &Roster) -> i32 {
    roster
        .first_epoch
        .saturating_add(
            (roster.number.0 + roster.returns).saturating_mul(4).min(i32::MAX as u32 / 2) as i32,
        )
        .saturating_add(1000)
}
