//! Second names for the files of a backup's cut. They keep the bytes while retention, compaction, moves
//! and deletions go on, and need no descriptors. Everything here blocks.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use uuid::Uuid;

use super::{LogId, Segment, SegmentId, Store, layout};
use crate::disk::if_found;

const HELD: &str = "held";

/// Where a cut has a segment and its index, in the data directory `root`.
pub fn held_files(root: &Path, cut: Uuid, log: LogId, id: SegmentId) -> [PathBuf; 2] {
    let (dir, stem) = (root.join(HELD).join(cut.to_string()), layout::stem(id));
    ["log", "idx"].map(|kind| dir.join(format!("{log}-{stem}.{kind}")))
}

impl Store {
    pub fn hold_files(&self, cut: Uuid, logs: &[(LogId, Vec<Segment>)]) -> io::Result<()> {
        let root = self.fs.root();
        let dir = root.join(HELD).join(cut.to_string());
        DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
        for (log, segments) in logs {
            for segment in segments.iter().filter(|segment| segment.end.position > 0) {
                let [held, held_index] = held_files(root, cut, *log, segment.id());
                let path = root.join(layout::segment(*log, segment.id()));
                fs::hard_link(&path, held).map_err(|error| {
                    io::Error::new(error.kind(), format!("cannot link to {path:?}: {error}"))
                })?;
                // One that is missing is rebuilt by its first reader.
                if_found(fs::hard_link(root.join(layout::index(*log, segment.id())), held_index))?;
            }
        }
        Ok(())
    }

    /// Anything else in that directory is not ours.
    pub(super) fn cuts(&self) -> impl Iterator<Item = (Uuid, PathBuf)> {
        let dirs = fs::read_dir(self.fs.root().join(HELD)).into_iter().flatten().flatten();
        dirs.filter_map(|dir| Some((dir.file_name().to_str()?.parse().ok()?, dir.path())))
    }

    /// What cannot be removed now is found again the next time.
    pub fn release_cuts(&self, is_wanted: impl Fn(Uuid) -> bool) {
        for (_, dir) in self.cuts().filter(|&(cut, _)| !is_wanted(cut)) {
            let _ = fs::remove_dir_all(dir);
        }
    }

    /// Frees what only backups still hold, so that no other records are dropped or refused for its
    /// sake. Returns whether there was any.
    pub(super) fn release_deleted(&self) -> bool {
        let files = self.cuts().filter_map(|(_, dir)| fs::read_dir(dir).ok()).flatten().flatten();
        let deleted = files.filter(|file| file.metadata().is_ok_and(|found| found.nlink() == 1));
        deleted.filter(|file| fs::remove_file(file.path()).is_ok()).count() > 0
    }
}
