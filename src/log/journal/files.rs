//! Which of a journal's files is being written, which are still needed and which are free.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use bytes::Bytes;

use super::format::FileHeader;
use super::{Floor, RoundWriter};
use crate::disk::{BLOCK, File, Open, Page, SyncSite};
use crate::log::{Store, layout};

const PREWRITE_BYTES: usize = 256 << 10;

/// A file that no round is needed from.
#[derive(Clone, Copy)]
pub struct Slot {
    shard: u16,
    number: u32,
    exists: bool,
}

/// A file that is ready to be taken into use.
pub struct Spare {
    slot: Slot,
    file: Arc<dyn File>,
    salt: u64,
    /// Syncing a block that was written before needs no update of the file system's metadata.
    pub prewritten: bool,
}

impl Slot {
    /// Opens the file, or makes it. It blocks.
    pub fn prepare(self, store: &Store, prewrite: bool) -> io::Result<Spare> {
        self.open(store, prewrite).inspect_err(|_| {
            // A later start would take its name for durable.
            if !self.exists {
                let _ = store.fs.remove_file(&layout::journal(self.shard, self.number));
            }
        })
    }

    fn open(self, store: &Store, prewrite: bool) -> io::Result<Spare> {
        let size = store.tuning.journal_file_bytes;
        let file = store.fs.open(&layout::journal(self.shard, self.number), Open::Direct)?;
        file.allocate(size)?;
        if !self.exists {
            if prewrite {
                let length = PREWRITE_BYTES.min(size as usize);
                let mut zeros = Page::new(length);
                zeros.pad_to(length);
                for position in (0..size).step_by(length) {
                    file.write_at(&[zeros.share(0..length)], position)?;
                }
            }
            store.synced(store.fs.sync_dir(layout::journals(), SyncSite::here()))?;
        }
        let (high, low) = store.fs.new_id().as_u64_pair();
        let slot = Slot { exists: true, ..self };
        Ok(Spare { slot, file, salt: high ^ low, prewritten: prewrite || self.exists })
    }
}

pub struct Journal {
    shard: u16,
    generation: u64,
    file_bytes: u64,
    files_max: usize,
    /// Files that exist come first, so that the journal grows only under load.
    free: VecDeque<Slot>,
    /// Each with the number of its first round, oldest first. The last is `current`.
    needed: VecDeque<(Slot, u64)>,
    current: Option<Spare>,
    position: u64,
    next_round: u64,
}

/// The one write that commits a round.
pub struct RoundWrite {
    pub file: Arc<dyn File>,
    pub position: u64,
    pub parts: Vec<Bytes>,
    pub page: Page,
}

impl Journal {
    pub fn new(store: &Store, shard: u16) -> Journal {
        let slot =
            |number| Slot { shard, number, exists: store.journal_files.contains(&(shard, number)) };
        let mut free: Vec<_> = (0..store.tuning.journal_files_max).map(slot).collect();
        free.sort_by_key(|slot| !slot.exists);
        Journal {
            shard,
            generation: store.checkpoint.lock().generation,
            file_bytes: store.tuning.journal_file_bytes,
            files_max: free.len(),
            free: free.into(),
            needed: VecDeque::new(),
            current: None,
            position: 0,
            next_round: 0,
        }
    }

    pub fn fits(&self, round_bytes: usize) -> bool {
        self.current.is_some()
            && self.position.max(BLOCK as u64) + round_bytes as u64 <= self.file_bytes
    }

    pub fn is_prewritten(&self) -> bool {
        self.current.as_ref().is_some_and(|current| current.prewritten)
    }

    pub fn is_half_full(&self) -> bool {
        self.needed.len() > self.files_max / 2
    }

    pub fn take_slot(&mut self) -> Option<Slot> {
        self.free.pop_front()
    }

    /// Gives back a slot that could not be prepared.
    pub fn return_slot(&mut self, slot: Slot) {
        self.free.push_back(slot);
    }

    /// A round must be written before anything else is asked of the journal.
    pub fn switch_to(&mut self, spare: Spare) {
        self.needed.push_back((spare.slot, self.next_round));
        (self.current, self.position) = (Some(spare), 0);
    }

    /// Places a round that fits. No floor may be taken until its write has completed.
    pub fn place(&mut self, round: RoundWriter, now_ms: i64) -> RoundWrite {
        let Spare { file, salt, .. } = self.current.as_ref().expect("the round fits");
        let page = round.finish(*salt, self.generation, self.next_round, now_ms);
        let header = (self.position == 0).then(|| {
            let (generation, shard) = (self.generation, self.shard);
            FileHeader { generation, shard, first_round: self.next_round, salt: *salt }.encode()
        });
        let parts: Vec<_> = header.into_iter().chain([page.share(0..page.bytes().len())]).collect();
        let position = self.position;
        self.position += parts.iter().map(|part| part.len() as u64).sum::<u64>();
        self.next_round += 1;
        RoundWrite { file: file.clone(), position, parts, page }
    }

    /// Where the next round would go.
    pub fn floor(&self) -> Option<(u16, Floor)> {
        let &(_, file) = self.needed.back()?;
        Some((self.shard, Floor { file, position: self.position, round: self.next_round }))
    }

    /// Frees the files before a floor that a durable checkpoint holds.
    pub fn release(&mut self, floor: Floor) {
        while let Some((slot, _)) = self.needed.pop_front_if(|(_, first)| *first < floor.file) {
            self.free.insert(self.free.iter().take_while(|slot| slot.exists).count(), slot);
        }
    }
}
