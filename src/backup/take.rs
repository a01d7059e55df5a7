//! Brings a backup directory up to a cut. Until the new manifest is in place it only adds, so the
//! backup before stays whole.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::copy::{Copier, open};
use super::manifest::{DRAFT, FILES, Log, Manifest, NAME, Piece};
use super::{Progress, Summary, check_room, lock, names_in};
use crate::broker::Cut;
use crate::disk::{FileSystem, RealFileSystem, SyncSite, if_found};
use crate::log::{LogState, Segment, held_files, mend_tally};

/// So much of a file's end must be the same on both sides for it to be added to.
const OVERLAP_BYTES: u64 = 4096;

#[derive(Clone, Copy)]
pub struct Options {
    pub metadata_only: bool,
    /// Copies even what the directory has.
    pub full: bool,
    /// Goes on even if the directory would lose records that the broker has not deleted.
    pub overwrite: bool,
}

pub struct Destination {
    fs: RealFileSystem,
    earlier: Option<Manifest>,
    options: Options,
}

/// What is to be copied of one file.
struct Job {
    /// The log, the segment and the kind of file, as the manifest counts them.
    place: (usize, usize, usize),
    from: PathBuf,
    to: PathBuf,
    /// What is there already.
    start: Piece,
    end: u64,
    arrival_ms: i64,
}

impl Destination {
    pub fn open(dir: &Path, options: Options) -> Result<Destination> {
        let fs = lock(dir, true)?;
        let earlier = Manifest::load(&fs).map_err(|error| {
            anyhow::anyhow!("{error}; meanwhile, back up to a new or empty directory")
        })?;
        if let Some(name) = names_in(&fs)?.iter().find(|&name| earlier.is_none() && name != DRAFT) {
            bail!("it holds {name:?} and no backup; give a directory that is new or empty");
        }
        let has_records = earlier.as_ref().is_some_and(|old| old.number > 0 && !old.metadata_only);
        ensure!(
            !(options.metadata_only && has_records) || options.overwrite,
            "it holds a backup with records, which --metadata-only would remove; give another \
             directory, or add --overwrite"
        );
        Ok(Destination { fs, earlier, options })
    }

    /// Whether its file system has ignored that only the owner may read.
    pub fn is_exposed(&self) -> bool {
        let manifest = self.fs.root().join(NAME).metadata();
        manifest.is_ok_and(|found| found.permissions().mode() & 0o077 != 0)
    }

    pub fn take(&mut self, cut: Cut, progress: Progress) -> Result<Summary> {
        let earlier = match self.earlier.take() {
            Some(earlier) => earlier,
            None => {
                let begun = Manifest { origin: cut.origin.clone(), ..Manifest::default() };
                begun.store(&self.fs).map(|()| begun)?
            }
        };
        ensure!(
            earlier.origin.node_id == cut.origin.node_id,
            "it holds the backup of another node; give each node a directory of its own"
        );
        let (mut manifest, mut jobs) = self.plan(cut, &earlier)?;
        self.prune(&earlier)?;
        let bytes = jobs.iter().map(|job| job.end - job.start.bytes).sum();
        check_room(&self.fs, bytes)?;
        // Retention takes the oldest first.
        jobs.sort_by_key(|job| job.arrival_ms);
        let mut copier = Copier::new(bytes, progress);
        for Job { place: (log, segment, kind), from, to, start, end, .. } in jobs {
            let log = &mut manifest.logs[log];
            let copied = copier.copy(&from, Some(&to), start.bytes..end, start.crc);
            ensure!(
                copied.is_ok() || from.exists(),
                "the broker has let go of {}, as it does when it restarts or when its disk needs the \
                 room of deleted records; try again",
                log.name
            );
            let crc = copied.with_context(|| log.name.clone())?;
            log.pieces[segment][kind] = Piece { bytes: end, crc, ..start };
            release(&from);
        }
        self.fs.sync_everything(SyncSite::here())?;
        manifest.store(&self.fs)?;
        self.prune(&manifest)?;
        Ok(manifest.summary(bytes))
    }

    fn plan(&self, mut cut: Cut, earlier: &Manifest) -> Result<(Manifest, Vec<Job>)> {
        let (number, metadata_only) = (earlier.number + 1, self.options.metadata_only);
        let (mut logs, mut jobs) = (Vec::new(), Vec::new());
        cut.logs.sort_by_key(|&(id, ..)| id);
        for (id, name, disk, state) in cut.logs {
            let (root, mut state) =
                (cut.roots.get(disk).map(Path::new).zip(LogState::decode(&state)))
                    .context("the broker is of another version; restart it")?;
            if metadata_only && !id.is_state_log() {
                state = state.without_records(cut.origin.steady_ms);
            }
            let old = earlier.log(id).map(|old| (old, old.state()));
            let is_sequel = old.as_ref().is_none_or(|(_, old)| is_sequel(old, &state));
            ensure!(
                is_sequel || self.options.overwrite,
                "it holds records of {name} that the broker has lost, as after restoring another \
                 backup; give another directory, or add --overwrite"
            );
            let (mut log, old) = (Log::new(id, name, &state), old.filter(|_| is_sequel));
            for (index, segment) in state.segments.iter().enumerate() {
                let held = held_files(root, cut.id, id, segment.id());
                let mends = file_size(&root.join(mend_tally(id, segment.id())));
                let kept = old.as_ref().and_then(|old| self.kept(old, segment, &held[0]));
                let kept = kept.filter(|pieces| pieces[0].mends == mends);
                for (kind, from) in held.into_iter().enumerate() {
                    let kept = kept.map(|pieces| pieces[kind]).filter(|piece| piece.bytes > 0);
                    let start = kept.unwrap_or(Piece { number, mends, ..Piece::default() });
                    let end = match kind {
                        0 => segment.end.position,
                        _ if kept.is_some() => start.bytes,
                        _ => file_size(&from).min(segment.index_bytes()),
                    };
                    log.pieces[index][kind] = start;
                    if start.bytes == end {
                        release(&from);
                        continue;
                    }
                    let to = self.fs.root().join(log.path(segment, kind, start));
                    let (place, arrival_ms) = ((logs.len(), index, kind), segment.last_arrival);
                    jobs.push(Job { place, from, to, start, end, arrival_ms });
                }
            }
            logs.push(log);
        }
        Ok((Manifest { number, origin: cut.origin, metadata_only, logs }, jobs))
    }

    /// What the earlier backup has of a segment and its index. An index is kept only whole.
    fn kept(
        &self,
        (log, state): &(&Log, LogState),
        new: &Segment,
        held: &Path,
    ) -> Option<[Piece; 2]> {
        let index = state.segments.binary_search_by_key(&new.id(), Segment::id).ok()?;
        let (old, mut pieces) = (&state.segments[index], log.pieces[index]);
        let paths = [0, 1].map(|kind| self.fs.root().join(log.path(old, kind, pieces[kind])));
        let is_same = (old.end, old.last_arrival) == (new.end, new.last_arrival);
        if !is_same || file_size(&paths[1]) < pieces[1].bytes {
            pieces[1] = Piece::default();
        }
        let size = old.end.position;
        let has_grown = || {
            size < new.end.position
                && tail(&paths[0], size).is_some_and(|ours| Some(ours) == tail(held, size))
        };
        let is_there = old.first_arrival == new.first_arrival && file_size(&paths[0]) >= size;
        (!self.options.full && is_there && (is_same || has_grown())).then_some(pieces)
    }

    /// Removes the files that `manifest` does not name. Refuses a link, through which this and the
    /// copying would reach other directories.
    fn prune(&self, manifest: &Manifest) -> Result<()> {
        let root = self.fs.root();
        let named = manifest.logs.iter().flat_map(Log::files).map(|(_, path, _)| root.join(path));
        let named = HashSet::<PathBuf>::from_iter(named);
        refuse_link(&root.join(FILES))?;
        for dir in if_found(fs::read_dir(root.join(FILES)))?.into_iter().flatten() {
            let dir = dir?;
            refuse_link(&dir.path())?;
            if !dir.file_type()?.is_dir() {
                continue;
            }
            for file in fs::read_dir(dir.path())? {
                let path = file?.path();
                if !named.contains(&path)
                    && path.extension().is_some_and(|e| e == "log" || e == "idx")
                {
                    fs::remove_file(&path).with_context(|| format!("cannot remove {path:?}"))?;
                }
            }
            // Only an empty one goes.
            let _ = fs::remove_dir(dir.path());
        }
        Ok(())
    }
}

/// Whether `new` gives every offset that `old` has a record for to that same record.
fn is_sequel(old: &LogState, new: &LogState) -> bool {
    let (old, new) = (&old.sequencer, &new.sequencer);
    old.start_offset == old.next_offset
        || old.epochs.agreed_until(&new.epochs).min(new.next_offset) >= old.next_offset
}

fn refuse_link(path: &Path) -> Result<()> {
    ensure!(
        !path.is_symlink(),
        "{path:?} is a symbolic link; a backup needs a real directory there"
    );
    Ok(())
}

fn file_size(path: &Path) -> u64 {
    path.metadata().map_or(0, |found| found.len())
}

fn tail(path: &Path, end: u64) -> Option<Vec<u8>> {
    let mut bytes = vec![0; end.min(OVERLAP_BYTES) as usize];
    open(path).ok()?.read_exact_at(&mut bytes, end.saturating_sub(OVERLAP_BYTES)).ok()?;
    Some(bytes)
}

/// So that the room of a deleted segment comes free early. The broker removes what is left.
fn release(held: &Path) {
    let _ = fs::remove_file(held);
}
