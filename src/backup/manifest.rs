//! What a backup holds. It is replaced in one step, after all that it names is durable.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::Summary;
use crate::broker::Origin;
use crate::disk::{FileSystem, Open, SyncSite, if_found};
use crate::log::envelope::{self, Unreadable};
use crate::log::{LogId, LogState, Segment, sync_root};

pub const NAME: &str = "manifest";
pub const DRAFT: &str = "manifest.draft";
/// Not `logs`, so that no broker takes a backup for its data.
pub const FILES: &str = "files";
const KIND: &envelope::Kind = b"weirback";

#[derive(Default, Serialize, Deserialize)]
pub struct Manifest {
    /// How many backups into this directory have been finished.
    pub number: u32,
    pub origin: Origin,
    pub metadata_only: bool,
    pub logs: Vec<Log>,
}

#[derive(Serialize, Deserialize)]
pub struct Log {
    pub id: LogId,
    pub name: String,
    state: Bytes,
    /// For each segment: itself and its index.
    pub pieces: Vec<[Piece; 2]>,
}

/// The start of a file, to which a later backup may add. Without bytes there is no file.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Piece {
    /// Of the backup that began the file. So no backup overwrites what an earlier one counts on.
    pub number: u32,
    pub bytes: u64,
    pub crc: u32,
    /// How often the broker had mended the segment when the file was begun.
    pub mends: u64,
}

impl Log {
    pub fn new(id: LogId, name: String, state: &LogState) -> Log {
        let pieces = vec![Default::default(); state.segments.len()];
        Log { id, name, state: state.encoded(), pieces }
    }

    pub fn state(&self) -> LogState {
        LogState::decode(&self.state).expect("it was checked when it was read")
    }

    pub fn bytes(&self) -> u64 {
        self.pieces.as_flattened().iter().map(|piece| piece.bytes).sum()
    }

    /// Within the backup. `kind` is 0 for the segment, and 1 for its index.
    pub fn path(&self, segment: &Segment, kind: usize, piece: Piece) -> PathBuf {
        let (base, ending) = (segment.base_offset, ["log", "idx"][kind]);
        Path::new(FILES).join(format!("{}/{base:020}.{}.{ending}", self.id, piece.number))
    }

    /// Each piece, with its path in the backup and its path in a data directory.
    pub fn files(&self) -> Vec<(Piece, PathBuf, PathBuf)> {
        let mut files = Vec::new();
        for (segment, pieces) in self.state().segments.iter().zip(&self.pieces) {
            for (kind, (&piece, home)) in pieces.iter().zip(segment.paths(self.id)).enumerate() {
                files.extend(
                    (piece.bytes > 0).then(|| (piece, self.path(segment, kind, piece), home)),
                );
            }
        }
        files
    }

    fn is_coherent(&self) -> bool {
        let fits = |(segment, [log, index]): (&Segment, &[Piece; 2])| {
            log.bytes == segment.end.position
                && log.bytes <= u32::MAX.into()
                && index.bytes <= segment.index_bytes()
        };
        LogState::decode(&self.state).is_some_and(|state| {
            state.segments.len() == self.pieces.len()
                && state.segments.iter().zip(&self.pieces).all(fits)
        })
    }
}

impl Manifest {
    pub fn decode(stored: &[u8]) -> Result<Manifest, Unreadable> {
        let manifest: Manifest = envelope::open(KIND, stored)?;
        let is_sound = manifest.number < u32::MAX
            && manifest.logs.is_sorted_by(|a, b| a.id < b.id)
            && manifest.logs.iter().all(Log::is_coherent);
        is_sound.then_some(manifest).ok_or(Unreadable::Invalid)
    }

    pub fn sealed(&self) -> Vec<u8> {
        envelope::seal(KIND, self)
    }

    pub fn load(fs: &dyn FileSystem) -> Result<Option<Manifest>> {
        let path = fs.root().join(NAME);
        let stored =
            if_found(std::fs::read(&path)).map_err(|error| anyhow!("{path:?}: {error}"))?;
        let explain = |unreadable| match unreadable {
            Unreadable::Invalid => anyhow!("{path:?} is damaged, or is not weirlog's"),
            Unreadable::Newer(format) => {
                anyhow!("it is in format {format}; run the version of weirlog that wrote it")
            }
        };
        stored.map(|stored| Manifest::decode(&stored).map_err(explain)).transpose()
    }

    pub fn store(&self, fs: &dyn FileSystem) -> Result<()> {
        if_found(fs.remove_file(DRAFT.as_ref()))?;
        let draft = fs.open(DRAFT.as_ref(), Open::Create)?;
        draft.write_at(&[self.sealed().into()], 0)?;
        draft.sync(SyncSite::here())?;
        fs.rename(DRAFT.as_ref(), NAME.as_ref())?;
        Ok(sync_root(fs)?)
    }

    pub fn log(&self, id: LogId) -> Option<&Log> {
        self.logs.binary_search_by_key(&id, |log| log.id).ok().map(|index| &self.logs[index])
    }

    pub fn bytes(&self) -> u64 {
        self.logs.iter().map(Log::bytes).sum()
    }

    pub fn summary(&self, copied_bytes: u64) -> Summary {
        let partitions = self.logs.iter().filter(|log| !log.id.is_state_log());
        Summary {
            taken_ms: self.origin.wall_ms,
            metadata_only: self.metadata_only,
            topics: BTreeSet::from_iter(partitions.clone().map(|log| log.id.topic)).len(),
            partitions: partitions.count(),
            bytes: self.bytes(),
            copied_bytes,
        }
    }
}
