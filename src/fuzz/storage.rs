//! The files of a data directory. Checksums are put right first, so that an input gets past them.

use std::path::Path;
use std::sync::Arc;

use uuid::Uuid;

use super::{Parser, Target, batches::batch, texts};
use crate::backup::manifest::{Log, Manifest};
use crate::disk::sim::{Image, SimulatedDisk};
use crate::disk::{File, FileSystem, Open};
use crate::log::fuzz::{self as log, reseal};
use crate::log::journal::fuzz as journal;
use crate::log::{DiskId, DiskSet, LogId, LogState, Seats};
use crate::node::history::{Point, ring};
use crate::placement::{Member, Membership, Roster, RosterFile};
use crate::record::Codec;

pub const STORAGE: Target = Target(&[
    Parser { parse: log::checkpoint, seeds: || log::checkpoint_seeds(&batch(Codec::None)) },
    Parser { parse: log::log_state, seeds: || log::log_state_seeds(&batch(Codec::None)) },
    Parser { parse: manifest, seeds: manifest_seeds },
    Parser { parse: roster, seeds: roster_seeds },
    Parser { parse: history, seeds: || vec![ring::seal(&Point::default()).into()] },
    Parser { parse: journal::file_header, seeds: journal::file_header_seeds },
    Parser { parse: journal::rounds, seeds: journal::round_seeds },
    Parser { parse: log::index, seeds: log::index_seeds },
    Parser { parse: segment, seeds: || log::segment_seeds(&batch(Codec::None)) },
    Parser {
        parse: log::file_name,
        seeds: || {
            let dir = LogId::CATALOG.to_string();
            texts(&["00000000000000000090.7.log", "00000000000000000000.idx", "1-2.journal", &dir])
        },
    },
]);

const ROSTER: &str = "roster.a";

fn disk_with(name: &str, bytes: Vec<u8>) -> (Arc<SimulatedDisk>, Arc<dyn File>) {
    let disk = SimulatedDisk::new(Image::default(), 0);
    disk.state().keeps_no_history = true;
    let file = disk.open(Path::new(name), Open::Create).expect("the disk works");
    file.write_at(&[bytes.into()], 0).expect("the disk works");
    (disk, file)
}

/// An accepted point can be stored again.
fn history(bytes: &[u8]) -> bool {
    let points = ring::points_in(&reseal(bytes));
    assert!(points.iter().all(|point| ring::seal(point).len() <= ring::SLOT_BYTES));
    !points.is_empty()
}

fn segment(bytes: &[u8]) -> bool {
    log::segment(&*disk_with("segment", log::reseal_batches(bytes)).1)
}

/// A backup's files lie within it.
fn manifest(bytes: &[u8]) -> bool {
    let Ok(manifest) = Manifest::decode(&reseal(bytes)) else { return false };
    let files = Vec::from_iter(manifest.logs.iter().flat_map(Log::files));
    assert!(files.iter().all(|(_, path, _)| path.components().count() == 3));
    assert_eq!(manifest.summary(0).bytes, files.iter().map(|(piece, ..)| piece.bytes).sum::<u64>());
    true
}

fn manifest_seeds() -> Vec<Vec<u8>> {
    let state =
        LogState::decode(&log::log_state_seeds(&batch(Codec::None))[0]).expect("it is sound");
    let mut log = Log::new(LogId::CATALOG, "t-0".into(), &state);
    log.pieces[0][0].bytes = state.size_bytes();
    vec![Manifest { number: 1, logs: vec![log], ..Manifest::default() }.sealed()]
}

/// Every disk that an accepted roster names is one of its members.
fn roster(bytes: &[u8]) -> bool {
    let loaded = RosterFile::load(&*disk_with(ROSTER, reseal(bytes)).0);
    let Ok((_, Some(ballot))) = loaded else { return false };
    let (mut roster, mut named) = (ballot.roster, DiskSet::default());
    for (log, seats) in roster.listed() {
        assert_eq!(roster.seats(log), seats);
        named = named | seats.in_sync | seats.wanted;
    }
    (named | roster.disks()).iter().for_each(|disk| _ = roster.path(disk));
    roster.drop_disks(roster.named("b"));
    true
}

fn roster_seeds() -> Vec<Vec<u8>> {
    let member =
        |path: &str| Member { id: Uuid::max(), path: path.into(), membership: Membership::Active };
    let mut roster = Roster { members: vec![member("/a"), member("/b")], ..Roster::default() };
    let both = DiskSet::of(DiskId(0)).with(DiskId(1));
    roster.seat(LogId::groups(2), Seats { wanted: both, in_sync: both, reached: 2 });
    let (disk, file) = disk_with(ROSTER, Vec::new());
    let (mut voter, _) = RosterFile::load(&*disk).expect("the disk works");
    voter.write(&*disk, Uuid::max(), &roster).flatten().expect("the disk works");
    vec![file.read_range(0..256).expect("the disk works").0.into()]
}
