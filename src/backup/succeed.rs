//! Makes restored files the successor of a box that went on after its backup. Whatever that box may
//! have handed out since, in leader epochs, producer ids and producer epochs, is never used again.

use std::collections::BTreeMap;
use std::ops::RangeFrom;
use std::sync::Arc;

use anyhow::{Result, ensure};
use uuid::Uuid;

use super::manifest::Manifest;
use crate::broker::{STATE_LOGS, read_catalog};
use crate::catalog::Change;
use crate::config::Config;
use crate::disk::FileSystem;
use crate::log::{
    Clock, DiskId, DiskSet, LogId, LogState, Recovery, Seats, StartError, Store, Tuning, Wall,
    write_stopped,
};
use crate::placement::{Member, Membership, Roster, RosterFile};
use crate::shard::StateLog;
use crate::stats::{Stats, wall_clock_ms};
use crate::txn;

/// More than a box gains in its life, even by giving up disks.
const EPOCH_LEAP: i64 = 1_000_000;
const PRODUCER_LEAP: i64 = 1 << 32;
/// Both leaps grow with the backup's age, so that a second restore of it outruns the first.
const PRODUCERS_A_MS: i64 = 1000;
/// About three years, so that a wrong clock cannot use up the epochs.
const AGE_MS_MAX: i64 = 100_000_000_000;

/// `homes` has the disk of each log, whose files are there already. State logs are on the first.
pub fn succeed(manifest: &Manifest, homes: &[usize], disks: &[Arc<dyn FileSystem>]) -> Result<()> {
    let (origin, now_ms) = (&manifest.origin, wall_clock_ms());
    let age_ms = now_ms.saturating_sub(origin.wall_ms).clamp(0, AGE_MS_MAX);
    let mut states = BTreeMap::from_iter(manifest.logs.iter().map(|log| (log.id, log.state())));
    let epochs = states.values().map(|state| state.sequencer.epochs.current());
    let epoch = i64::from(epochs.fold(origin.first_epoch, i32::max)) + EPOCH_LEAP + age_ms / 1000;
    ensure!(epoch < i64::from(i32::MAX) - EPOCH_LEAP, "the node has used up its leader epochs");
    for LogState { sequencer, .. } in states.values_mut() {
        sequencer.epochs.raise_to(epoch as i32, sequencer.next_offset);
    }

    let member = |fs: &Arc<dyn FileSystem>| Member {
        id: Uuid::new_v4(),
        path: fs.root().into(),
        membership: Membership::Active,
    };
    let mut roster = Roster::default();
    (roster.node_id, roster.first_epoch) = (origin.node_id, epoch as i32);
    roster.members = disks.iter().map(member).collect();
    for (&log, &home) in states.keys().zip(homes) {
        let only = DiskSet::of(DiskId(home));
        roster.seat(log, Seats { wanted: only, in_sync: only, reached: 1 });
    }
    let write = |disk: usize, states: &BTreeMap<LogId, LogState>| {
        let here = states.iter().zip(homes).filter(|&(_, &home)| home == disk);
        write_stopped(
            &*disks[disk],
            (roster.node_id, roster.members[disk].id),
            // Or the first start would delete all of a backup that is older than the retention.
            (roster.first_epoch, &origin.timeline.paused()),
            here.map(|((&log, state), _)| (log, state.encoded())),
        )
    };

    write(0, &states)?;
    for (log, records) in renew_producers(disks[0].clone(), age_ms)? {
        if let Some(state) = states.get_mut(&log) {
            state.add_records((&*disks[0], log), &records, now_ms)?;
        }
    }
    for (disk, fs) in disks.iter().enumerate() {
        write(disk, &states)?;
        if roster.is_stored() {
            RosterFile::load(&**fs)?.0.write(&**fs, roster.members[disk].id, &roster).flatten()?;
        }
    }
    Ok(())
}

/// The records that the state logs on `fs` need.
fn renew_producers(fs: Arc<dyn FileSystem>, age_ms: i64) -> Result<Vec<(LogId, Vec<Vec<u8>>)>> {
    let (config, stats) = (Config::default(), Stats::new(None));
    let tuning = Tuning::new(fs.space()?.total, config.limits.memory, 1);
    let recovery = Recovery::begin(fs, tuning, &config.limits, &stats, Clock::new(Wall::now))?;
    let store = recovery.store();
    let reserved = read_catalog(store, &stats, &config, 1, 0)?.plan_producer_ids().0.start;
    let (mut ids, mut news) = (reserved + PRODUCER_LEAP + age_ms * PRODUCERS_A_MS.., Vec::new());
    for log in (0..STATE_LOGS).map(LogId::transactions) {
        news.push((log, fence(store, &stats, log, &mut ids)?));
    }
    let reservation = serde_json::to_vec(&Change::ProducerIdsReserved { end: ids.start })?;
    news.push((LogId::CATALOG, vec![reservation]));
    Ok(news)
}

fn fence(
    store: &Store,
    stats: &Stats,
    log: LogId,
    ids: &mut RangeFrom<i64>,
) -> Result<Vec<Vec<u8>>> {
    let mut coordinator = txn::Coordinator::new(Arc::default());
    StateLog::replay(store, stats, log, |record| {
        coordinator.replay(record).map_err(|error| StartError::UnknownRecord(error.to_string()))
    })?;
    Ok(coordinator.succession(ids))
}
