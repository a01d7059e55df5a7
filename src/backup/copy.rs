//! Copies files and sums them, with the source read ahead and the target written behind.

use std::fs::{DirBuilder, File};
use std::io::ErrorKind;
use std::num::NonZero;
use std::ops::Range;
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{SyncSender, sync_channel};

use anyhow::{Context, Result, anyhow};
use crc_fast::{CrcAlgorithm, checksum_combine};
use rustix::fs::{Advice, fadvise};

use super::Progress;
use crate::record::crc32c;

/// It stays in the core's cache from the read to the write.
const BUFFER_BYTES: usize = 256 << 10;
/// So much is handed to the disk at once.
const STRIDE_BYTES: u64 = 4 << 20;
const STRIDES_BEHIND_MAX: usize = 8;

pub struct Copier<'a> {
    buffer: Vec<u8>,
    bytes_left: u64,
    progress: Progress<'a>,
    /// Takes a target, and how far it is written.
    write_behind: SyncSender<(Arc<File>, u64)>,
}

/// Either side may be in a directory of another user, who must not lead us to other files.
pub fn open(path: &Path) -> std::io::Result<File> {
    File::options().read(true).custom_flags(libc::O_NOFOLLOW).open(path)
}

/// Keeps the first `kept` bytes.
fn create(path: &Path, kept: u64) -> std::io::Result<File> {
    DirBuilder::new().recursive(true).mode(0o700).create(path.parent().unwrap_or(path))?;
    let mut options = File::options();
    options.write(true).create(true).mode(0o600).custom_flags(libc::O_NOFOLLOW);
    let file = options.open(path)?;
    // ext4 would flush a file at its close if it had been cut to nothing.
    if file.metadata()?.len() != kept {
        file.set_len(kept)?;
    }
    Ok(file)
}

impl<'a> Copier<'a> {
    pub fn new(bytes_left: u64, progress: Progress<'a>) -> Copier<'a> {
        let (write_behind, written) = sync_channel::<(Arc<File>, u64)>(STRIDES_BEHIND_MAX);
        // It starts writing what is dirty, and leaves the rest of the cache to the broker. Without it,
        // the last sync only takes longer.
        let _ = std::thread::Builder::new().spawn(move || {
            for (file, end) in written {
                let _ = fadvise(&file, 0, NonZero::new(end), Advice::DontNeed);
            }
        });
        Copier { buffer: vec![0; BUFFER_BYTES], bytes_left, progress, write_behind }
    }

    /// Copies `range` to the same place in `to`. Given the checksum of the bytes before it, it returns
    /// that of the bytes up to its end.
    pub fn copy(
        &mut self,
        from: &Path,
        to: Option<&Path>,
        Range { start, end }: Range<u64>,
        mut crc: u32,
    ) -> Result<u32> {
        let unwritable = || format!("cannot write {:?}", to.unwrap_or(from));
        let source = open(from).with_context(|| format!("cannot read {from:?}"))?;
        let target =
            to.map(|to| create(to, start).map(Arc::new)).transpose().with_context(unwritable)?;
        let _ = fadvise(&source, 0, None, Advice::Sequential);
        (self.progress)(self.bytes_left)?;
        for stride in (start..end).step_by(STRIDE_BYTES as usize) {
            let stride_end = end.min(stride + STRIDE_BYTES);
            let mut sum = crc_fast::Digest::new(CrcAlgorithm::Crc32Iscsi);
            for position in (stride..stride_end).step_by(BUFFER_BYTES) {
                let bytes = &mut self.buffer[..BUFFER_BYTES.min((end - position) as usize)];
                source.read_exact_at(bytes, position).map_err(|error| match error.kind() {
                    ErrorKind::UnexpectedEof => anyhow!("{from:?} is damaged: it is cut short"),
                    _ => anyhow!("cannot read {from:?}: {error}"),
                })?;
                sum.update(bytes);
                if let Some(target) = &target {
                    target.write_all_at(bytes, position).with_context(unwritable)?;
                }
                self.bytes_left = self.bytes_left.saturating_sub(bytes.len() as u64);
                (self.progress)(self.bytes_left)?;
            }
            crc = join(crc, sum.finalize(), stride_end - stride);
            if let Some(target) = target.as_ref().filter(|_| end - start >= STRIDE_BYTES) {
                let _ = self.write_behind.send((target.clone(), stride_end));
            }
        }
        Ok(crc)
    }
}

/// The checksum of two stretches of bytes, one after the other.
fn join(first: u32, second: u64, second_bytes: u64) -> u32 {
    match first == crc32c(&[]) {
        true => second as u32,
        false => {
            checksum_combine(CrcAlgorithm::Crc32Iscsi, first.into(), second, second_bytes) as u32
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_is_copied_in_parts_has_the_sum_of_the_whole() {
        let (dir, mut bytes) = (tempfile::tempdir().unwrap(), vec![0; STRIDE_BYTES as usize + 999]);
        fastrand::Rng::with_seed(1).fill(&mut bytes);
        let [from, to] = ["from", "to"].map(|name| dir.path().join(name));
        std::fs::write(&from, &bytes).unwrap();
        let (size, mut progress) = (bytes.len() as u64, |_| Ok(()));
        let mut copier = Copier::new(size, &mut progress);
        let first = copier.copy(&from, Some(&to), 0..77, 0).unwrap();
        // As an interrupted backup leaves it.
        File::options().write(true).open(&to).unwrap().set_len(2 * size).unwrap();
        assert_eq!(copier.copy(&from, Some(&to), 77..size, first).unwrap(), crc32c(&bytes));
        assert!(std::fs::read(&to).unwrap() == bytes);
    }
}
