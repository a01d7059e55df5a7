//! Checks a backup, and copies it into empty data directories.

use std::cmp::Reverse;
use std::fs;
use std::os::unix::fs::{MetadataExt, lchown};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};

use super::copy::Copier;
use super::manifest::{Log, Manifest};
use super::succeed::succeed;
use super::{Progress, Summary, check_room, lock, names_in};
use crate::config::check_dirs;
use crate::disk::{FileSystem, Open, RealFileSystem, SyncSite};
use crate::log::{RESTORING, sync_root};

struct Source {
    fs: RealFileSystem,
    manifest: Manifest,
}

impl Source {
    /// Finds all that can be found without reading the files.
    fn open(dir: &Path) -> Result<Source> {
        let fs = lock(dir, false)?;
        let manifest = Manifest::load(&fs)?.context("it has no manifest, so it is not a backup")?;
        ensure!(manifest.number > 0, "the backup was interrupted, and none before it had finished");
        for log in &manifest.logs {
            for (piece, path, _) in log.files() {
                let (path, name) = (fs.root().join(path), &log.name);
                let found =
                    path.metadata().with_context(|| format!("{name}: {path:?} is missing"))?;
                ensure!(found.len() >= piece.bytes, "{name}: {path:?} is damaged: it is cut short");
            }
        }
        Ok(Source { fs, manifest })
    }

    /// Checks a log's files on their way to the data directory `home`, if there is one.
    fn copy(&self, log: &Log, home: Option<&Path>, copier: &mut Copier) -> Result<()> {
        for (piece, from, to) in log.files() {
            let (from, to) = (self.fs.root().join(from), home.map(|home| home.join(to)));
            let crc = copier.copy(&from, to.as_deref(), 0..piece.bytes, 0)?;
            ensure!(crc == piece.crc, "{}: {from:?} is damaged: its checksum is wrong", log.name);
        }
        Ok(())
    }
}

pub fn check(source: &Path, progress: Progress) -> Result<Summary> {
    let source = Source::open(source)?;
    let bytes = source.manifest.bytes();
    let mut copier = Copier::new(bytes, progress);
    source.manifest.logs.iter().try_for_each(|log| source.copy(log, None, &mut copier))?;
    Ok(source.manifest.summary(bytes))
}

pub fn restore(source: &Path, dirs: &[PathBuf], progress: Progress) -> Result<Summary> {
    check_dirs(dirs).map_err(anyhow::Error::msg)?;
    let source = Source::open(source)?;
    let claim = |dir: &PathBuf| claim(dir).with_context(|| format!("cannot use {dir:?}"));
    let disks = dirs.iter().map(claim).collect::<Result<Vec<_>>>()?;
    for fs in &disks {
        fs.open(RESTORING.as_ref(), Open::Create)?;
        sync_root(&**fs)?;
        clear(&**fs)?;
    }
    let (manifest, bytes) = (&source.manifest, source.manifest.bytes());
    let (homes, mut copier) = (place(&manifest.logs, &disks)?, Copier::new(bytes, progress));
    for (log, &home) in manifest.logs.iter().zip(&homes) {
        source.copy(log, Some(disks[home].root()), &mut copier)?;
    }
    succeed(manifest, &homes, &disks)?;
    for fs in &disks {
        hand_over(fs.root())?;
        fs.sync_everything(SyncSite::here())?;
    }
    for fs in &disks {
        fs.remove_file(RESTORING.as_ref())?;
        sync_root(&**fs)?;
    }
    Ok(manifest.summary(bytes))
}

fn claim(dir: &Path) -> Result<Arc<dyn FileSystem>> {
    let fs = lock(dir, true)?;
    let names = names_in(&fs)?;
    if let Some(name) = names.first().filter(|_| !names.iter().any(|name| name == RESTORING)) {
        bail!(
            "it holds {name:?}, and a restore overwrites nothing; give a directory that is new or empty"
        );
    }
    Ok(Arc::new(fs))
}

/// Removes what an interrupted restore has written.
fn clear(fs: &dyn FileSystem) -> Result<()> {
    for name in names_in(fs)? {
        match name.split('.').next() {
            Some("logs" | "journal") => fs.remove_dir_all(name.as_ref())?,
            Some("checkpoint" | "roster") => fs.remove_file(name.as_ref())?,
            _ => {}
        }
    }
    Ok(())
}

/// The disk of each log. State logs go to the first, and the others, largest first, to where they leave
/// the least share of the room used.
fn place(logs: &[Log], disks: &[Arc<dyn FileSystem>]) -> Result<Vec<usize>> {
    /// So that empty partitions are spread too.
    const LOG_BYTES: u64 = 4096;
    let room = disks.iter().map(|fs| Ok(fs.space()?.free)).collect::<Result<Vec<_>>>()?;
    let (mut homes, mut used) = (vec![0; logs.len()], vec![0; disks.len()]);
    let mut order = Vec::from_iter(logs.iter().enumerate());
    order.sort_by_cached_key(|(_, log)| (!log.id.is_state_log(), Reverse(log.bytes())));
    for (index, log) in order {
        let bytes = log.bytes() + LOG_BYTES;
        let share = |disk: usize| (used[disk] + bytes) as f64 / room[disk].max(1) as f64;
        let best = (0..disks.len()).min_by(|&a, &b| share(a).total_cmp(&share(b)));
        homes[index] = best.filter(|_| !log.id.is_state_log()).unwrap_or(0);
        used[homes[index]] += bytes;
    }
    disks.iter().zip(used).try_for_each(|(fs, bytes)| check_room(&**fs, bytes))?;
    Ok(homes)
}

/// What root has written goes to the owner of the directory, who is to run the broker.
fn hand_over(root: &Path) -> Result<()> {
    fn give(path: &Path, user: u32, group: u32) -> std::io::Result<()> {
        if path.symlink_metadata()?.is_dir() {
            fs::read_dir(path)?.try_for_each(|entry| give(&entry?.path(), user, group))?;
        }
        lchown(path, Some(user), Some(group))
    }
    let owner = root.metadata()?;
    if rustix::process::geteuid().is_root() && owner.uid() != 0 {
        for entry in fs::read_dir(root)? {
            let entry = entry?;
            if entry.file_name() != super::LOST_AND_FOUND {
                give(&entry.path(), owner.uid(), owner.gid())?;
            }
        }
    }
    Ok(())
}
