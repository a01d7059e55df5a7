//! Checks a data directory that no broker is using, and repairs it. Everything here blocks.
//!
//! A check runs the real recovery over an [`overlay`], and so sees the data as the next start will
//! leave them. A repair follows a check that found faults: it recovers the directory itself, and
//! reads again only the segments that had any.

mod overlay;
mod pass;
mod repair;
mod report;
mod stored;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;

use uuid::Uuid;

use super::checkpoint;
use super::{Clock, LogId, Recovery, StartError, Store, Tuning, Wall, layout};
use crate::config::{Config, Limits};
use crate::disk::{FileSystem, Open};
use crate::stats::{EventKind, Stats};
use overlay::Overlay;
use pass::{Pass, Suspects};
use report::Owner;
pub use report::{Fault, Kind, Report};

/// Few enough for any descriptor limit.
const OPEN_SEGMENTS_MAX: usize = 16;

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Check,
    Repair,
}

/// In bytes of segments.
#[derive(Clone, Copy)]
pub struct Progress {
    pub mode: Mode,
    pub done: u64,
    pub total: u64,
}

/// What the catalog says.
#[derive(Clone, Default)]
pub struct Topics {
    /// The name of each, and its number of partitions.
    pub live: BTreeMap<Uuid, (Arc<str>, usize)>,
    pub deleted: BTreeSet<Uuid>,
    /// Otherwise a log may be of a topic that only a disk which was not given knows.
    pub is_complete: bool,
}

type ReadTopics = fn(&Store, &Stats) -> Result<Topics, StartError>;

/// What is known of the node that a directory belongs to.
pub enum Knowledge<'a> {
    /// It has only ever had this disk.
    Alone(ReadTopics),
    Among {
        topics: Topics,
        has_other_copy: &'a dyn Fn(LogId) -> bool,
    },
}

impl Knowledge<'_> {
    fn has_other_copy(&self, log: LogId) -> bool {
        matches!(self, Knowledge::Among { has_other_copy, .. } if has_other_copy(log))
    }
}

/// A view of the directory in which changes stay in memory.
pub fn untouched(fs: Arc<dyn FileSystem>) -> Arc<dyn FileSystem> {
    Arc::new(Overlay::new(fs))
}

/// Reads the directory's copy of the catalog, and changes nothing.
pub fn peek(fs: Arc<dyn FileSystem>, read_topics: ReadTopics) -> Result<Topics, StartError> {
    recover(untouched(fs), Mode::Check, &Knowledge::Alone(read_topics)).map(|(_, topics, _)| topics)
}

pub fn run(
    fs: Arc<dyn FileSystem>,
    mode: Mode,
    known: &Knowledge,
    show: &mut dyn FnMut(Progress),
) -> Result<Report, StartError> {
    let (store, topics, report) = recover(untouched(fs.clone()), Mode::Check, known)?;
    let (found, suspects) =
        Pass::new(&store, Mode::Check, known, report, Suspects::new(), show).run(&topics)?;
    if mode == Mode::Check || found.fault_count == found.left_count {
        return Ok(found);
    }
    drop(store);
    let (store, topics, report) = recover(fs, Mode::Repair, known)?;
    // A repair may need the room, and the next start takes it back.
    store.release_reserve(u64::MAX, 0);
    let (report, _) =
        Pass::new(&store, Mode::Repair, known, report, suspects, show).run(&topics)?;
    repair::sync(&store)?;
    // A start must still learn of a crash, after which this disk's copies may differ from the others.
    if report.stopped_cleanly || matches!(known, Knowledge::Alone(_)) {
        store.close()?;
    }
    Ok(Report { repaired: true, ..report })
}

/// Does what a start does, and reports on the checkpoints and the journals.
fn recover(
    fs: Arc<dyn FileSystem>,
    mode: Mode,
    known: &Knowledge,
) -> Result<(Store, Topics, Report), StartError> {
    let loaded = checkpoint::load(&*fs)?;
    if loaded.newest.is_none() && !holds_data(&*fs) {
        return Err(io::Error::other("it is not a weirlog data directory").into());
    }
    let describe = |name: &&str| fs.root().join(name).display().to_string();
    let unreadable = Vec::from_iter(loaded.unreadable.iter().map(describe));
    let stopped_cleanly = loaded.newest.is_some_and(|checkpoint| checkpoint.clean);
    let mut report = Report { stopped_cleanly, ..Report::default() };
    for path in &unreadable {
        report.add(Fault::new(Kind::Checkpoint, &Owner::default(), path.clone()));
    }

    // The broker's settings are not known here, so no journal file counts as spare.
    let tuning = Tuning { journal_files_max: u32::MAX, ..Tuning::new(0, 0, 1) };
    let limits = Limits { open_segments: OPEN_SEGMENTS_MAX, ..Config::default().limits };
    let stats = Stats::new(None);
    let messages = |kind| {
        let events = stats.events().into_iter().filter(move |event| event.kind == kind);
        let is_new = |message: &String| !unreadable.iter().any(|path| message.starts_with(path));
        events.map(|event| event.message).filter(is_new)
    };
    let mut recovery = Recovery::begin(fs, tuning, &limits, &stats, Clock::new(Wall::now))?;
    // Later reports are of segments, in which a pass finds the same.
    messages(EventKind::Damage).for_each(|message| report.add(Fault::of_journal(message)));
    recovery.store().clock.begin_if_new();
    recovery.check(LogId::CATALOG)?;
    let topics = match known {
        Knowledge::Alone(read_topics) => read_topics(recovery.store(), &stats)?,
        Knowledge::Among { topics, .. } => topics.clone(),
    };
    let first_epoch = recovery.store().first_epoch() + i32::from(recovery.has_lost_rounds());
    let store = recovery.finish(&topics.deleted, usize::MAX, first_epoch)?;
    let when = if mode == Mode::Check { "at the next start" } else { "after a crash" };
    messages(EventKind::Recovery).for_each(|message| report.note(format!("{when}: {message}")));
    Ok((store, topics, report))
}

fn holds_data(fs: &dyn FileSystem) -> bool {
    // Another program's directory may have a file called `logs`.
    let list = |dir| fs.list(dir).unwrap_or_default();
    layout::CHECKPOINTS.iter().any(|name| fs.open(name.as_ref(), Open::Existing).is_ok())
        || list(layout::logs()).iter().any(|name| layout::parse_log_dir(name).is_some())
        || list(layout::journals()).iter().any(|name| layout::parse_journal(name).is_some())
}
