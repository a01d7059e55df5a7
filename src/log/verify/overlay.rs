//! A data directory as it would be after some changes, which stay in memory. Recovery runs over it
//! unchanged, and the directory beneath is only ever read.
//!
//! A block is kept only where it differs from the one beneath, so replaying a journal costs the
//! memory of the records that have not reached their segments.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{ErrorKind, Result};
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use rustix::fs::{Advice, fadvise};

use crate::disk::{BLOCK, File, FileSystem, Open, Space, SyncSite, block_floor, if_found};

pub struct Overlay {
    beneath: Arc<dyn FileSystem>,
    /// Only the names that have been used.
    names: Mutex<BTreeMap<PathBuf, Node>>,
}

#[derive(Clone)]
enum Node {
    Removed,
    Directory,
    File { origin: Option<PathBuf>, changes: Arc<Mutex<Changes>> },
}

#[derive(Default)]
struct Changes {
    size: u64,
    /// How much of the file beneath still shows.
    inherited: u64,
    /// By position.
    blocks: BTreeMap<u64, Vec<u8>>,
}

impl Overlay {
    pub fn new(beneath: Arc<dyn FileSystem>) -> Overlay {
        Overlay { beneath, names: Mutex::default() }
    }

    fn open_beneath(&self, path: &Path) -> Result<Arc<dyn File>> {
        let file = self.beneath.open(path, Open::Existing)?;
        // A check is of the disk, and not of what the page cache remembers. Both are only hints.
        if let Some(descriptor) = file.descriptor() {
            let _ = fadvise(descriptor, 0, None, Advice::DontNeed);
            let _ = fadvise(descriptor, 0, None, Advice::Sequential);
        }
        Ok(file)
    }

    fn node(&self, path: &Path) -> Result<Node> {
        if let Some(node) = self.names.lock().get(path) {
            return Ok(node.clone());
        }
        let Some(file) = if_found(self.beneath.open(path, Open::Existing))? else {
            return Ok(Node::Removed);
        };
        let size = file.size()?;
        let changes = Arc::new(Mutex::new(Changes { size, inherited: size, ..Changes::default() }));
        Ok(Node::File { origin: Some(path.into()), changes })
    }

    fn set(&self, path: &Path, node: Node) {
        self.names.lock().insert(path.into(), node);
    }
}

impl FileSystem for Overlay {
    fn root(&self) -> &Path {
        self.beneath.root()
    }

    fn open(&self, path: &Path, how: Open) -> Result<Arc<dyn File>> {
        let (origin, changes) = match self.node(path)? {
            Node::File { origin, changes } => (origin, changes),
            Node::Directory => return Err(ErrorKind::IsADirectory.into()),
            Node::Removed if how == Open::Existing => return Err(ErrorKind::NotFound.into()),
            Node::Removed => (None, Arc::default()),
        };
        let beneath = origin.as_ref().map(|origin| self.open_beneath(origin)).transpose()?;
        self.set(path, Node::File { origin, changes: changes.clone() });
        Ok(Arc::new(OverlaidFile { beneath, changes }))
    }

    fn create_dir(&self, path: &Path) -> Result<()> {
        self.set(path, Node::Directory);
        Ok(())
    }

    fn list(&self, dir: &Path) -> Result<Vec<String>> {
        let names = self.names.lock();
        let mut listed = BTreeSet::from_iter(match names.get(dir) {
            Some(Node::Removed) => return Err(ErrorKind::NotFound.into()),
            Some(Node::Directory) => self.beneath.list_if_found(dir)?,
            _ => self.beneath.list(dir)?,
        });
        let within = names.range(dir.to_owned()..).take_while(|(path, _)| path.starts_with(dir));
        for (path, node) in within.filter(|(path, _)| path.parent() == Some(dir)) {
            let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
            match node {
                Node::Removed => listed.remove(&name),
                _ => listed.insert(name),
            };
        }
        Ok(listed.into_iter().collect())
    }

    fn rename(&self, from: &Path, to: &Path) -> Result<()> {
        let node = self.node(from)?;
        self.remove_file(from)?;
        self.set(to, node);
        Ok(())
    }

    fn remove_file(&self, path: &Path) -> Result<()> {
        if let Node::Removed = self.node(path)? {
            return Err(ErrorKind::NotFound.into());
        }
        self.set(path, Node::Removed);
        Ok(())
    }

    fn remove_dir_all(&self, path: &Path) -> Result<()> {
        self.list(path)?.iter().for_each(|name| self.set(&path.join(name), Node::Removed));
        self.set(path, Node::Removed);
        Ok(())
    }

    fn sync_dir(&self, _: &Path, _: SyncSite) -> Result<()> {
        Ok(())
    }

    fn sync_everything(&self, _: SyncSite) -> Result<()> {
        Ok(())
    }

    fn space(&self) -> Result<Space> {
        self.beneath.space()
    }

    fn new_id(&self) -> uuid::Uuid {
        self.beneath.new_id()
    }
}

struct OverlaidFile {
    beneath: Option<Arc<dyn File>>,
    changes: Arc<Mutex<Changes>>,
}

impl File for OverlaidFile {
    fn read_at(&self, buffer: &mut [u8], position: u64) -> Result<usize> {
        let changes = self.changes.lock();
        let end = changes.size.clamp(position, position + buffer.len() as u64);
        let mut at = position;
        while at < end {
            let (rest, first) = (&mut buffer[(at - position) as usize..], block_floor(at));
            at = match changes.blocks.range(first..end).next() {
                Some((&start, block)) if start == first => {
                    let until = end.min(start + BLOCK as u64);
                    let wanted = &block[(at - start) as usize..(until - start) as usize];
                    rest[..wanted.len()].copy_from_slice(wanted);
                    until
                }
                changed => {
                    let until = changed.map_or(end, |(&start, _)| start);
                    let shown = (changes.inherited.clamp(at, until) - at) as usize;
                    let read = match &self.beneath {
                        Some(file) if shown > 0 => file.read_at(&mut rest[..shown], at)?,
                        _ => 0,
                    };
                    rest[read..(until - at) as usize].fill(0);
                    until
                }
            };
        }
        Ok((end - position) as usize)
    }

    fn write_at(&self, parts: &[Bytes], mut position: u64) -> Result<()> {
        let end = position + parts.iter().map(|part| part.len() as u64).sum::<u64>();
        self.allocate(end)?;
        let mut bytes = parts.iter().flat_map(|part| part.iter());
        while position < end {
            let start = block_floor(position);
            let mut before = vec![0; BLOCK];
            let (_, all_read) = self.read_around_faults(&mut before, start)?;
            let mut block = before.clone();
            let places = block[(position - start) as usize..].iter_mut();
            places.zip(&mut bytes).for_each(|(place, byte)| *place = *byte);
            if block != before || !all_read {
                self.changes.lock().blocks.insert(start, block);
            }
            position = start + BLOCK as u64;
        }
        Ok(())
    }

    fn sync(&self, _: SyncSite) -> Result<()> {
        Ok(())
    }

    fn size(&self) -> Result<u64> {
        Ok(self.changes.lock().size)
    }

    fn set_size(&self, size: u64) -> Result<()> {
        let mut changes = self.changes.lock();
        (changes.size, changes.inherited) = (size, changes.inherited.min(size));
        changes.blocks.split_off(&size);
        if let Some(last) = changes.blocks.get_mut(&block_floor(size)) {
            last[size as usize % BLOCK..].fill(0);
        }
        Ok(())
    }

    fn allocate(&self, size: u64) -> Result<()> {
        let mut changes = self.changes.lock();
        changes.size = changes.size.max(size);
        Ok(())
    }

    fn is_resident(&self, _: Range<u64>) -> bool {
        false
    }

    fn map(&self) -> Result<Bytes> {
        let mut bytes = vec![0; self.size()? as usize];
        self.read_at(&mut bytes, 0)?;
        Ok(bytes.into())
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::disk::sim::{Image, SimulatedDisk};

    /// Does one random thing, and returns all that can be seen of it.
    fn step(fs: &dyn FileSystem, seed: u64) -> Result<(Vec<String>, Bytes)> {
        let mut rng = fastrand::Rng::with_seed(seed);
        let [path, other] = [(); 2].map(|()| Path::new("d").join(rng.u8(..3).to_string()));
        let mut bytes = vec![0; rng.usize(1..3 * BLOCK)];
        rng.fill(&mut bytes);
        let position = rng.u64(..4 * BLOCK as u64);
        match rng.u8(..8) {
            0 => fs.rename(&other, &path)?,
            1 => fs.remove_file(&other)?,
            2 | 3 => fs.open(&path, Open::Existing)?.set_size(position)?,
            _ => fs.open(&path, Open::Create)?.write_at(&[bytes.into()], position)?,
        }
        let from = rng.u64(..2 * BLOCK as u64);
        let (read, _) = fs.open(&path, Open::Existing)?.read_range(from..from + 20_000)?;
        Ok((fs.list(Path::new("d"))?, read))
    }

    #[test]
    fn it_behaves_as_a_disk_and_leaves_the_one_beneath_alone() {
        for first in (0..3000).step_by(30) {
            let disk = SimulatedDisk::new(Image::default(), 0);
            disk.create_dir(Path::new("d")).unwrap();
            (first..first + 10).for_each(|seed| drop(step(&*disk, seed)));
            let beneath = SimulatedDisk::new(disk.state().image.clone(), 0);
            let overlay = Overlay::new(beneath.clone());
            for seed in first + 10..first + 30 {
                let [seen, expected] = [&overlay as &dyn FileSystem, &*disk]
                    .map(|fs| step(fs, seed).map_err(|error| error.kind()));
                assert!(seen == expected, "seed {seed}");
            }
            assert!(beneath.state().history.is_empty());
        }
    }
}
