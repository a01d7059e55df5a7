//! A small document that is stored twice. Each copy is overwritten in place and synced before the
//! other is touched, so a power cut or a flipped bit always leaves one. Everything here blocks.

use std::io;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;

use super::envelope::Unreadable;
use super::{StartError, layout};
use crate::disk::{File, FileSystem, Open, SyncSite, if_found};

const SLACK_BYTES: u64 = 16 << 10;

pub struct Twins {
    names: [&'static str; 2],
    /// The one that is older or broken, and so is written first.
    spare: usize,
}

pub struct Loaded<T> {
    pub twins: Twins,
    pub newest: Option<T>,
    pub unreadable: Vec<&'static str>,
}

impl Twins {
    /// `number` rises with every write.
    pub fn load<T, N: Ord>(
        fs: &dyn FileSystem,
        names: [&'static str; 2],
        decode: impl Fn(&[u8]) -> Result<T, Unreadable>,
        number: impl Fn(&T) -> N,
    ) -> Result<Loaded<T>, StartError> {
        let mut loaded =
            Loaded { twins: Twins { names, spare: 0 }, newest: None, unreadable: Vec::new() };
        let mut chosen = None;
        for (copy, name) in names.into_iter().enumerate() {
            let file = if_found(fs.open(Path::new(name), Open::Existing))?;
            let bytes = file.as_ref().and_then(|file| file.read_range(0..file.size().ok()?).ok());
            match decode(&bytes.unwrap_or_default().0) {
                Err(Unreadable::Newer(version)) => return Err(StartError::Newer(version)),
                Err(Unreadable::Invalid) => loaded.unreadable.push(name),
                Ok(found)
                    if loaded
                        .newest
                        .as_ref()
                        .is_none_or(|newest| number(newest) < number(&found)) =>
                {
                    (loaded.newest, loaded.twins.spare, chosen) = (Some(found), 1 - copy, file);
                }
                Ok(_) => {}
            }
        }
        // A killed process may have left this copy unsynced, and the other is about to change.
        chosen.map_or(Ok(()), |file| file.sync(SyncSite::here()))?;
        Ok(loaded)
    }

    /// The inner error is from a write, which may be tried again. The outer is from a sync.
    pub fn write(&mut self, fs: &dyn FileSystem, sealed: Bytes) -> io::Result<io::Result<()>> {
        let write = |file: Arc<dyn File>| {
            // Room to grow, which a full disk would not give.
            let length = sealed.len() as u64;
            if file.size()? < length + length / 8 + SLACK_BYTES / 2 {
                let _ = file.allocate(length + length / 4 + SLACK_BYTES);
            }
            file.write_at(std::slice::from_ref(&sealed), 0).map(|()| file)
        };
        for _ in 0..2 {
            match fs.open(Path::new(self.names[self.spare]), Open::Create).and_then(write) {
                Ok(file) => file.sync(SyncSite::here())?,
                Err(error) => return Ok(Err(error)),
            }
            self.spare = 1 - self.spare;
        }
        Ok(Ok(()))
    }
}

/// Makes the names at the top of a directory durable.
pub fn sync_root(fs: &dyn FileSystem) -> io::Result<()> {
    fs.sync_dir(layout::root(), SyncSite::here())
}
