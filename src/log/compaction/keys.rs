//! Finds the records whose key comes again later, in bounded memory and about linear time.
//! Everything here blocks.
//!
//! A key is known by a 128-bit SipHash under a secret that is new for each run, so keys cannot be
//! chosen to collide, and by chance a billion of them do in fewer than one run in 10^20. Hashes are
//! dealt into buckets, which overflow into a nameless file and are then settled one at a time.

use std::collections::hash_map::Entry;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use siphasher::sip128::SipHasher13;

use crate::disk::{File, Open};
use crate::log::{LogId, Store, layout};
use crate::record::crc32c;

const BUCKETS: usize = 256;
/// A hash, and the number of its record.
type Sighting = [u8; 24];
/// What the table takes for each key, at worst.
const TABLE_BYTES_EACH: usize = 64;

/// The records to remove, by their number in the run.
#[derive(Default)]
pub struct Doomed {
    bits: Vec<u64>,
}

impl Doomed {
    /// Only the records below the greatest `end` so far are noted.
    pub fn reach(&mut self, end: u64) {
        self.bits.resize(self.bits.len().max(end.div_ceil(64) as usize), 0);
    }

    pub fn insert(&mut self, number: u64) {
        if let Some(word) = self.bits.get_mut((number / 64) as usize) {
            *word |= 1 << (number % 64);
        }
    }

    pub fn contains(&self, number: u64) -> bool {
        self.bits.get((number / 64) as usize).is_some_and(|word| word >> (number % 64) & 1 == 1)
    }

    pub fn count(&self, numbers: Range<u64>) -> u64 {
        numbers.filter(|&number| self.contains(number)).count() as u64
    }
}

#[derive(Default)]
struct Bucket {
    held: Vec<Sighting>,
    /// Where in the file, and the checksum.
    spilled: Vec<(Range<u64>, u32)>,
}

pub struct Keys {
    log: LogId,
    hasher: SipHasher13,
    buckets: Vec<Bucket>,
    held_max: usize,
    /// The latest record of each key, for one bucket.
    latest: FxHashMap<[u8; 16], u64>,
    latest_max: usize,
    spill: Option<Arc<dyn File>>,
    spilled_bytes: u64,
}

impl Keys {
    pub fn new(store: &Store, log: LogId, memory: usize) -> Keys {
        let secret = store.fs.new_id().as_u128() ^ store.fs.new_id().as_u128().rotate_left(32);
        Keys {
            log,
            hasher: SipHasher13::new_with_key(&secret.to_le_bytes()),
            buckets: std::iter::repeat_with(Bucket::default).take(BUCKETS).collect(),
            held_max: (memory / 3 * 2 / BUCKETS / size_of::<Sighting>()).max(1),
            latest: FxHashMap::default(),
            latest_max: (memory / 3 / TABLE_BYTES_EACH).max(1),
            spill: None,
            spilled_bytes: 0,
        }
    }

    pub fn note(
        &mut self,
        store: &Store,
        key: &[u8],
        number: u64,
        doomed: &mut Doomed,
    ) -> io::Result<()> {
        let mut sighting = [0; 24];
        sighting[..16].copy_from_slice(&self.hasher.hash(key).as_bytes());
        sighting[16..].copy_from_slice(&number.to_le_bytes());
        let index = usize::from(sighting[0]);
        let held = &mut self.buckets[index].held;
        if held.len() == held.capacity() {
            held.reserve_exact(held.len().max(16).min(self.held_max - held.len()));
        }
        held.push(sighting);
        if held.len() == self.held_max { self.make_room(store, index, doomed) } else { Ok(()) }
    }

    /// A log of few keys never needs the file.
    #[cold]
    fn make_room(&mut self, store: &Store, index: usize, doomed: &mut Doomed) -> io::Result<()> {
        let Bucket { held, spilled } = &mut self.buckets[index];
        let mut latest = FxHashMap::with_capacity_and_hasher(held.len(), Default::default());
        held.iter().for_each(|sighting| keep_latest(&mut latest, sighting, doomed));
        if latest.len() < held.len() {
            held.retain(|sighting| latest[&split(sighting).0] == split(sighting).1);
        }
        if held.len() <= self.held_max / 2 {
            return Ok(());
        }
        let file = match &self.spill {
            Some(file) => file,
            None => {
                let path = layout::keys_draft(self.log);
                let file = store.fs.open(&path, Open::Create)?;
                store.fs.remove_file(&path)?;
                self.spill.insert(file)
            }
        };
        let (bytes, start) = (held.as_flattened(), self.spilled_bytes);
        file.write_at(&[bytes.to_vec().into()], start)?;
        self.spilled_bytes += bytes.len() as u64;
        spilled.push((start..self.spilled_bytes, crc32c(bytes)));
        held.clear();
        Ok(())
    }

    /// Settles one bucket, once every key is noted. Returns the bytes it went over, or `None` at the end.
    pub fn settle_next(&mut self, doomed: &mut Doomed) -> io::Result<Option<u64>> {
        let Some(Bucket { held, spilled }) = self.buckets.pop() else { return Ok(None) };
        let spilled_bytes: u64 = spilled.iter().map(|(range, _)| range.end - range.start).sum();
        let count = held.len() + spilled_bytes as usize / size_of::<Sighting>();
        let slices = count.div_ceil(self.latest_max) as u32;
        for slice in 0..slices {
            self.latest.clear();
            let mut take = |sightings: &[Sighting]| {
                let is_ours = |s: &&Sighting| {
                    slices == 1 || u32::from_le_bytes([s[1], s[2], s[3], s[4]]) % slices == slice
                };
                sightings
                    .iter()
                    .filter(is_ours)
                    .for_each(|s| keep_latest(&mut self.latest, s, doomed));
            };
            for ((range, crc), file) in spilled.iter().zip(self.spill.iter().cycle()) {
                let (bytes, _) = file.read_range(range.clone())?;
                if crc32c(&bytes) != *crc {
                    return Err(io::Error::other(
                        "its file of keys does not read back as it was written",
                    ));
                }
                take(bytes.as_chunks().0);
            }
            take(&held);
        }
        Ok(Some(count as u64 * size_of::<Sighting>() as u64 * u64::from(slices)))
    }
}

fn split(sighting: &Sighting) -> ([u8; 16], u64) {
    let hash = std::array::from_fn(|index| sighting[index]);
    (hash, u64::from_le_bytes(std::array::from_fn(|index| sighting[16 + index])))
}

/// Sightings must come in the order of their records.
fn keep_latest(latest: &mut FxHashMap<[u8; 16], u64>, sighting: &Sighting, doomed: &mut Doomed) {
    let (hash, number) = split(sighting);
    match latest.entry(hash) {
        Entry::Occupied(mut earlier) => doomed.insert(earlier.insert(number)),
        Entry::Vacant(first) => drop(first.insert(number)),
    }
}
