//! Writes a running broker's cut to a backup directory, and makes data directories from one.
//! `docs/backup.md` has the format. It runs in the command's process, and everything here blocks.

mod copy;
pub(crate) mod manifest;
mod restore;
mod succeed;
mod take;

use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use bytesize::ByteSize;
use serde::Serialize;

use crate::disk::{FileSystem, RealFileSystem};
pub use restore::{check, restore};
pub use take::{Destination, Options};

/// What a file system makes for itself.
const LOST_AND_FOUND: &str = "lost+found";

/// Is told how many bytes are left, often. Its error ends the work.
pub type Progress<'a> = &'a mut dyn FnMut(u64) -> Result<()>;

#[derive(Serialize)]
pub struct Summary {
    /// When the cut was made, by the broker's clock.
    pub taken_ms: i64,
    pub metadata_only: bool,
    pub topics: usize,
    pub partitions: usize,
    /// Of all its files, and of what this run has copied or checked.
    pub bytes: u64,
    pub copied_bytes: u64,
}

/// Locks a directory. One that is to be written is made, but never its parent, which may be a mount
/// that is missing.
fn lock(dir: &Path, writable: bool) -> Result<RealFileSystem> {
    ensure!(!dir.is_file(), "it is a file");
    let has_parent = std::path::absolute(dir)?.parent().is_none_or(Path::exists);
    let opened = match writable && has_parent {
        true => RealFileSystem::open(dir),
        false => RealFileSystem::open_existing(dir, writable),
    };
    opened.map_err(|error| match error.kind() {
        ErrorKind::WouldBlock => anyhow!("another weirlog is using it"),
        ErrorKind::NotFound if writable => anyhow!("the directory above it does not exist"),
        ErrorKind::NotFound => anyhow!("there is no such directory"),
        _ => error.into(),
    })
}

fn names_in(fs: &dyn FileSystem) -> Result<Vec<String>> {
    let mut names = fs.list(Path::new(""))?;
    names.retain(|name| name != LOST_AND_FOUND);
    names.sort();
    Ok(names)
}

fn check_room(fs: &dyn FileSystem, bytes: u64) -> Result<()> {
    let space = fs.space()?;
    // Some network file systems tell no size.
    ensure!(
        space.total == 0 || bytes <= space.free,
        "{:?} needs room for {}, and has {}",
        fs.root(),
        ByteSize(bytes),
        ByteSize(space.free)
    );
    Ok(())
}
