//! Gives a large file's space back in pieces. On a file system that discards as it frees, a whole
//! segment at once keeps the journal's writes waiting for tens of milliseconds.

use std::fs::File;
use std::io::Result;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;

/// No folio is larger where pages have 4 KiB. A cut inside one would zero bytes that a socket still holds.
pub const PIECE_BYTES: u64 = 2 << 20;
/// `libc` lacks it.
const F_SETSIG: libc::c_int = 10;

/// Empties a file that has lost its name, unless anybody can still read it.
pub fn shrink(file: &File) -> Result<()> {
    let metadata = file.metadata()?;
    if metadata.nlink() > 0 || rustix::param::page_size() > 4096 || !is_open_only_here(file) {
        return Ok(());
    }
    (0..metadata.len().div_ceil(PIECE_BYTES))
        .rev()
        .try_for_each(|piece| file.set_len(piece * PIECE_BYTES))
}

/// The kernel grants a write lease only then. Maps count too.
#[allow(unsafe_code)]
fn is_open_only_here(file: &File) -> bool {
    // SAFETY: the descriptor is open, and these commands take a plain integer.
    let control =
        |command, value: libc::c_int| unsafe { libc::fcntl(file.as_raw_fd(), command, value) == 0 };
    // The usual signal of a broken lease would end the process. This one is ignored.
    control(F_SETSIG, libc::SIGURG)
        && control(libc::F_SETLEASE, libc::F_WRLCK)
        && control(libc::F_SETLEASE, libc::F_UNLCK)
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::PIECE_BYTES;
    use crate::disk::{FileSystem, Open, RealFileSystem};

    #[test]
    fn a_removed_file_stays_whole_for_its_readers_and_under_its_other_names() {
        let (dir, size) = (tempfile::tempdir().unwrap(), 9 * PIECE_BYTES + 1);
        let fs = RealFileSystem::open(dir.path()).unwrap();
        let [read, ..] = ["read", "linked", "alone"].map(|name| {
            fs.open(Path::new(name), Open::Create).unwrap().set_size(size).unwrap();
            (name == "read").then(|| fs.open(Path::new(name), Open::Existing).unwrap())
        });
        std::fs::hard_link(dir.path().join("linked"), dir.path().join("kept")).unwrap();
        for name in ["read", "linked", "alone"] {
            fs.remove_file(Path::new(name)).unwrap();
        }
        assert_eq!(fs.list(Path::new("")).unwrap(), ["kept"]);
        assert_eq!(read.unwrap().size().unwrap(), size);
        assert_eq!(dir.path().join("kept").metadata().unwrap().len(), size);
    }
}
