//! Remembers which mount held the data directory. Until a late disk is mounted, the same path leads
//! to an empty directory or a stale copy, where offsets would be given out a second time.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, StatxAttributes, StatxFlags, statx};
use serde::{Deserialize, Serialize};

use super::NodeError;
use super::settings::replace_file;
use crate::config::absolute;
use crate::disk::if_found;

#[derive(Serialize, Deserialize)]
struct Note {
    data_dir: PathBuf,
    mount_point: PathBuf,
    /// The data directories before this one. What they still hold is stale.
    #[serde(default)]
    left: BTreeSet<PathBuf>,
}

fn read(file: &Path) -> io::Result<Option<Note>> {
    let bytes = if_found(std::fs::read(file))?;
    Ok(bytes.map(|bytes| serde_json::from_slice(&bytes)).transpose()?)
}

/// Fails if one of `dirs` was last used on a mount that is not there now, or has been given up.
pub fn check(file: &Path, dirs: &[PathBuf]) -> Result<(), NodeError> {
    let note = read(file).map_err(|error| NodeError::MountNote(file.into(), error))?;
    let Some(Note { data_dir, mount_point, left }) = note else { return Ok(()) };
    let names = |noted: &PathBuf| dirs.iter().any(|dir| absolute(dir) == absolute(noted));
    match (names(&data_dir), left.into_iter().find(names)) {
        (true, _) if !is_mount_point(&mount_point) => {
            Err(NodeError::NotMounted { data_dir, mount_point, note: file.into() })
        }
        (false, Some(from)) => Err(NodeError::MovedAway { from, to: data_dir, note: file.into() }),
        _ => Ok(()),
    }
}

/// Notes where `dir`, which exists, lies now.
pub fn keep(file: &Path, dir: &Path) -> io::Result<()> {
    let real = dir.canonicalize()?;
    let Some(mount_point) = real.ancestors().find(|path| is_mount_point(path)) else {
        return Err(io::Error::other("the kernel does not say where mounts begin"));
    };
    let earlier =
        read(file)?.into_iter().flat_map(|note| note.left.into_iter().chain([note.data_dir]));
    let left = earlier.filter(|earlier| earlier != dir).collect();
    let note = Note { data_dir: dir.into(), mount_point: mount_point.into(), left };
    replace_file(file, &(serde_json::to_string(&note)? + "\n"))
}

/// Unlike a comparison of device numbers, this sees bind mounts too. Linux 5.8 and later.
fn is_mount_point(path: &Path) -> bool {
    statx(CWD, path, AtFlags::empty(), StatxFlags::empty())
        .is_ok_and(|found| found.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
}
