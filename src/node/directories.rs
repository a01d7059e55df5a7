//! Opens the machine's directories for the broker, and remembers where each lies.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::status::kernel::Mount;
use crate::broker::Mounts;
use crate::config::{Config, absolute};
use crate::disk::{FileSystem, RealFileSystem};
use crate::log::Tuning;

enum Use {
    Opening,
    Opened(Weak<RealFileSystem>, Mount),
}

#[derive(Default)]
pub struct Directories(Mutex<BTreeMap<PathBuf, Use>>);

impl Directories {
    /// As of when it was opened, for as long as it is open. It touches no disk.
    pub fn mount_of(&self, dir: &Path) -> Option<Mount> {
        match self.0.lock().get(&absolute(dir))? {
            Use::Opened(fs, mount) if fs.strong_count() > 0 => Some(mount.clone()),
            _ => None,
        }
    }

    /// A hung disk keeps its lock, which must not be taken for another weirlog's.
    fn claim(&self, dir: &Path) -> io::Result<()> {
        let mut uses = self.0.lock();
        uses.retain(|_, held| !matches!(held, Use::Opened(fs, _) if fs.strong_count() == 0));
        if uses.contains_key(dir) {
            return Err(io::Error::other("it has not answered earlier requests"));
        }
        uses.insert(dir.into(), Use::Opening);
        Ok(())
    }
}

impl Mounts for Directories {
    fn open(&self, path: &Path, create: bool) -> io::Result<Arc<dyn FileSystem>> {
        let dir = absolute(path);
        self.claim(&dir)?;
        let opened = match create {
            _ if dir.is_file() => Err(io::Error::other("it is a file")),
            true => RealFileSystem::open(&dir),
            false => RealFileSystem::open_existing(&dir, true),
        };
        let fs = Arc::new(opened.inspect_err(|_| drop(self.0.lock().remove(&dir)))?);
        let opened = Use::Opened(Arc::downgrade(&fs), Mount::of(&dir));
        self.0.lock().insert(dir, opened);
        Ok(fs)
    }

    fn tuning(&self, fs: &dyn FileSystem, config: &Config, shards: usize) -> io::Result<Tuning> {
        Ok(Tuning::new(fs.space()?.total, config.limits.memory / config.storage.dirs.len(), shards))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lock_that_we_still_hold_is_not_blamed_on_another_process() {
        let (dir, ours) = (tempfile::tempdir().unwrap(), Directories::default());
        let refusal = |by: &Directories| by.open(dir.path(), false).err().map(|error| error.kind());
        let held = ours.open(dir.path(), false).unwrap();
        assert_eq!(refusal(&ours), Some(io::ErrorKind::Other));
        assert_eq!(refusal(&Directories::default()), Some(io::ErrorKind::WouldBlock));
        assert!(ours.mount_of(dir.path()).is_some());
        drop(held);
        assert!(ours.mount_of(dir.path()).is_none() && refusal(&ours).is_none());
    }
}
