//! A disk's checkpoint: what its segments cannot tell, and how much of each journal is still needed.
//!
//! It is stored twice, and each copy is overwritten in place and synced before the other is touched.
//! So a power cut or a flipped bit always leaves one.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::clock::Timeline;
use super::envelope::{self, Unreadable};
use super::journal::Floor;
use super::segment::Segment;
use super::{Cleaning, LogId, Sequencer, StartError, layout, upgrade};
use crate::disk::{File, FileSystem, Open, SyncSite, if_found};

const KIND: &envelope::Kind = b"weirckpt";
const SLACK_BYTES: u64 = 16 << 10;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Checkpoint {
    /// Rises with every write.
    pub sequence: u64,
    pub node_id: Uuid,
    pub disk_id: Uuid,
    /// Rises with every start. Journal files of earlier generations are free.
    pub generation: u64,
    /// The process stopped in good order, so nothing needs replaying or checking.
    pub clean: bool,
    /// The leader epoch of a log that is not listed.
    pub first_epoch: i32,
    /// By shard. A journal that is not listed is needed whole.
    pub floors: BTreeMap<u16, Floor>,
    /// Each an encoded [`LogState`], so that a shard encodes only what has changed.
    pub logs: imbl::OrdMap<LogId, Bytes>,
    /// `None` until a start has given the disk one.
    pub timeline: Option<Timeline>,
}

#[derive(Deserialize)]
pub struct LogState {
    pub sequencer: Sequencer,
    pub segments: Vec<Segment>,
    pub cleaning: Cleaning,
}

impl LogState {
    pub fn new(leader_epoch: i32) -> LogState {
        LogState {
            sequencer: Sequencer::new(leader_epoch),
            segments: Vec::new(),
            cleaning: Cleaning::default(),
        }
    }

    pub(super) fn encoded(&self) -> Bytes {
        LogState::encode(&self.sequencer, &self.segments, &self.cleaning)
    }

    pub fn size_bytes(&self) -> u64 {
        self.segments.iter().map(|segment| segment.end.position).sum()
    }

    pub fn encode(sequencer: &Sequencer, segments: &[Segment], cleaning: &Cleaning) -> Bytes {
        let encoded = postcard::to_stdvec(&(sequencer, segments, cleaning));
        encoded.expect("stored types have a known length").into_boxed_slice().into()
    }

    pub(super) fn decode(encoded: &[u8]) -> Option<LogState> {
        postcard::from_bytes(encoded).ok()
    }
}

/// One shard's news for the checkpoint.
#[derive(Default)]
pub struct Update {
    pub floor: Option<(u16, Floor)>,
    pub logs: Vec<(LogId, Bytes)>,
    pub removed: Vec<LogId>,
}

impl Checkpoint {
    pub(super) fn decode(stored: &[u8]) -> Result<Checkpoint, Unreadable> {
        envelope::open_with(KIND, stored, |version, body| match version {
            1 => upgrade::checkpoint(body),
            _ => postcard::from_bytes(body).ok(),
        })
    }

    pub fn apply(&mut self, update: Update) {
        self.floors.extend(update.floor);
        self.logs.extend(update.logs);
        for log in &update.removed {
            self.logs.remove(log);
        }
    }
}

/// The two files.
pub struct Copies {
    /// The one that holds the older or the broken checkpoint, and so is written first.
    spare: usize,
}

pub struct Loaded {
    pub copies: Copies,
    pub newest: Option<Checkpoint>,
    pub unreadable: Vec<&'static str>,
}

impl Copies {
    pub fn load(fs: &dyn FileSystem) -> Result<Loaded, StartError> {
        let mut loaded =
            Loaded { copies: Copies { spare: 0 }, newest: None, unreadable: Vec::new() };
        let mut chosen = None;
        for (copy, name) in layout::CHECKPOINTS.into_iter().enumerate() {
            let file = if_found(fs.open(Path::new(name), Open::Existing))?;
            let bytes = file.as_ref().and_then(|file| file.read_range(0..file.size().ok()?).ok());
            match Checkpoint::decode(&bytes.unwrap_or_default().0) {
                Err(Unreadable::Newer(version)) => return Err(StartError::Newer(version)),
                Err(Unreadable::Invalid) => loaded.unreadable.push(name),
                Ok(found) if loaded.newest.as_ref().is_none_or(|n| n.sequence < found.sequence) => {
                    (loaded.newest, loaded.copies.spare, chosen) = (Some(found), 1 - copy, file);
                }
                Ok(_) => {}
            }
        }
        // A killed process may have left this copy unsynced, and the other is about to change.
        chosen.map_or(Ok(()), |file| file.sync(SyncSite::here()))?;
        Ok(loaded)
    }

    /// The inner error is from a write, which may be tried again. The outer is from a sync.
    pub fn write(
        &mut self,
        fs: &dyn FileSystem,
        checkpoint: &Checkpoint,
    ) -> io::Result<io::Result<()>> {
        let sealed = [Bytes::from(envelope::seal(KIND, checkpoint))];
        for _ in 0..2 {
            let path = Path::new(layout::CHECKPOINTS[self.spare]);
            let write = |file: Arc<dyn File>| {
                // Room to grow, which a full disk would not give.
                let length = sealed[0].len() as u64;
                if file.size()? < length + length / 8 + SLACK_BYTES / 2 {
                    let _ = file.allocate(length + length / 4 + SLACK_BYTES);
                }
                file.write_at(&sealed, 0).map(|()| file)
            };
            match fs.open(path, Open::Create).and_then(write) {
                Ok(file) => file.sync(SyncSite::here())?,
                Err(error) => return Ok(Err(error)),
            }
            self.spare = 1 - self.spare;
        }
        Ok(Ok(()))
    }
}
