//! Tells when the config file has been saved.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use tokio::io::unix::AsyncFd;

/// Watches the file's directory, since editors replace files. For a link it watches the target's too.
pub(super) struct FileWatch {
    events: AsyncFd<OwnedFd>,
    path: std::path::PathBuf,
}

impl FileWatch {
    pub fn new(path: &Path) -> io::Result<FileWatch> {
        let descriptor = inotify::init(CreateFlags::NONBLOCK | CreateFlags::CLOEXEC)?;
        let events = super::ticks::watch(descriptor)?;
        let watch = FileWatch { events, path: std::path::absolute(path)? };
        watch.follow()?;
        Ok(watch)
    }

    /// Returns the names that matter.
    fn follow(&self) -> io::Result<Vec<std::ffi::OsString>> {
        let mut names = Vec::new();
        for path in std::iter::once(self.path.clone()).chain(self.path.canonicalize()) {
            inotify::add_watch(
                &self.events,
                path.parent().unwrap_or(&path),
                WatchFlags::CLOSE_WRITE | WatchFlags::MOVED_TO | WatchFlags::MOVE_SELF,
            )?;
            names.extend(path.file_name().map(ToOwned::to_owned));
        }
        Ok(names)
    }

    pub async fn saved(&self) -> io::Result<()> {
        let (names, mut buffer) = (self.follow()?, [MaybeUninit::uninit(); 4096]);
        loop {
            let mut ready = self.events.readable().await?;
            let (mut reader, mut ours) = (inotify::Reader::new(&self.events, &mut buffer), false);
            while let Ok(event) = reader.next() {
                // An overflow has no name, and may hide a save.
                ours |= event.file_name().is_none_or(|name| {
                    names.iter().any(|known| known.as_encoded_bytes() == name.to_bytes())
                });
            }
            ready.clear_ready();
            if ours {
                return Ok(());
            }
        }
    }
}
