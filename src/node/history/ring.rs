//! The file `history`: a ring of slots, each with one point. A write touches no other slot, so a
//! power cut can cost only the point that was being written. Reading and writing block.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;

use bytes::Bytes;

use super::point::Point;
use crate::disk::{FileSystem, Open, SyncSite, if_found};
use crate::log::envelope;

pub const FILE_NAME: &str = "history";
/// Eight days.
pub const SLOTS: u64 = 2304;
pub const SLOT_BYTES: usize = 2048;
/// Of a point as JSON, which bounds an answer with all of them.
const PLAIN_BYTES_MAX: usize = 6 << 10;
/// Far from overflow, and beyond any real count.
const SERIAL_MAX: u64 = 1 << 48;
const KIND: &envelope::Kind = b"wlhistry";

/// Sealed points by serial, no two of them for the same slot.
#[derive(Clone, Default, PartialEq)]
pub struct Ring(BTreeMap<u64, Bytes>);

/// The body is JSON, so that fields and kinds of event can be added.
pub fn seal(point: &Point) -> Bytes {
    let mut point = point.clone();
    loop {
        let plain = serde_json::to_vec(&point).expect("a point is plain data");
        if plain.len() <= PLAIN_BYTES_MAX {
            let packed = zstd::bulk::compress(&plain, 1).expect("zstd has its memory");
            let sealed = envelope::seal(KIND, &packed);
            if sealed.len() <= SLOT_BYTES {
                return sealed.into();
            }
        }
        assert!(point.shrink(), "a point without its lists fits a slot");
    }
}

pub fn unseal(slot: &[u8]) -> Option<Point> {
    let packed: Vec<u8> = envelope::open(KIND, slot).ok()?;
    let plain = zstd::bulk::decompress(&packed, PLAIN_BYTES_MAX).ok()?;
    serde_json::from_slice(&plain).ok().filter(|point: &Point| point.serial < SERIAL_MAX)
}

/// The points in the contents of a file, oldest first.
pub fn points_in(file: &[u8]) -> Vec<Point> {
    Ring::parse(file).points()
}

impl Ring {
    pub fn read(fs: &dyn FileSystem) -> io::Result<Ring> {
        let file = if_found(fs.open(Path::new(FILE_NAME), Open::Existing))?;
        let Some(file) = file else { return Ok(Ring::default()) };
        let size = file.size()?.min(SLOTS * SLOT_BYTES as u64);
        Ok(Ring::parse(&file.read_range(0..size)?.0))
    }

    fn parse(file: &[u8]) -> Ring {
        let mut ring = Ring::default();
        let slots = file.chunks(SLOT_BYTES).take(SLOTS as usize);
        slots.filter_map(unseal).for_each(|point| ring.put(&point));
        ring
    }

    pub fn put(&mut self, point: &Point) {
        self.0.insert(point.serial, seal(point));
        self.trim();
    }

    /// Of two versions of a point, it keeps the one that covers more.
    pub fn merge(&mut self, other: &Ring) {
        let seconds = |sealed: &Bytes| unseal(sealed).map(|point| point.seconds);
        for (&serial, theirs) in &other.0 {
            let ours = self.0.entry(serial).or_insert_with(|| theirs.clone());
            if ours != theirs && seconds(ours) < seconds(theirs) {
                *ours = theirs.clone();
            }
        }
        self.trim();
    }

    fn trim(&mut self) {
        let next = self.0.last_key_value().map_or(0, |(serial, _)| serial + 1);
        self.0 = self.0.split_off(&next.saturating_sub(SLOTS));
    }

    pub fn get(&self, serial: u64) -> Option<Point> {
        unseal(self.0.get(&serial)?)
    }

    pub fn last(&self) -> Option<Point> {
        unseal(self.0.last_key_value()?.1)
    }

    pub fn points(&self) -> Vec<Point> {
        self.0.values().filter_map(|sealed| unseal(sealed)).collect()
    }

    /// Makes the file hold this ring, given that it holds `written`.
    pub fn write(&self, written: &Ring, fs: &dyn FileSystem) -> io::Result<()> {
        let file = fs.open(Path::new(FILE_NAME), Open::Create)?;
        for (serial, sealed) in &self.0 {
            if written.0.get(serial) != Some(sealed) {
                file.write_at(std::slice::from_ref(sealed), serial % SLOTS * SLOT_BYTES as u64)?;
            }
        }
        file.sync(SyncSite::here())?;
        match written.0.is_empty() {
            true => fs.sync_dir(Path::new(""), SyncSite::here()),
            false => Ok(()),
        }
    }
}
