//! A disk in memory that knows what has been synced, and so what a power cut may leave.
//!
//! A cut leaves each unsynced sector old or new, in any combination, and may undo any unsynced
//! create, rename or unlink.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{Error, ErrorKind, Result};
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;
use fastrand::Rng;
use parking_lot::{Mutex, MutexGuard};

use super::{BLOCK, File, FileSystem, Open, Space, SyncSite};

const SECTOR: usize = 512;

#[derive(Clone, Copy, PartialEq)]
enum Node {
    Directory,
    File(usize),
}

#[derive(Clone, Default)]
struct Contents {
    live: Arc<Vec<u8>>,
    synced: Arc<Vec<u8>>,
    /// A position that the device cannot read.
    fault: Option<u64>,
    /// Blocks that a failed sync has left clean in the cache. No sync stores them until they are written again.
    dropped: BTreeSet<usize>,
}

/// The disk and its cache at one moment: what a killed process leaves behind.
#[derive(Clone, Default)]
pub struct Image {
    names: BTreeMap<PathBuf, Node>,
    synced_names: BTreeMap<PathBuf, Node>,
    files: Vec<Contents>,
}

impl Image {
    /// One of the states that a power cut could leave.
    pub fn cut_power(&self, rng: &mut Rng) -> Image {
        let mut after = Image::default();
        let paths: BTreeSet<_> = self.names.keys().chain(self.synced_names.keys()).collect();
        let survival = [0, 128, 128, 230][rng.usize(..4)];
        for path in paths {
            let names = if rng.u8(..) < survival { &self.names } else { &self.synced_names };
            let node = match names.get(path).filter(|_| after.has_parent(path)) {
                None => continue,
                Some(Node::Directory) => Node::Directory,
                Some(&Node::File(inode)) => {
                    let bytes = self.files[inode].torn(rng);
                    after.files.push(Contents {
                        live: bytes.clone(),
                        synced: bytes,
                        ..Contents::default()
                    });
                    Node::File(after.files.len() - 1)
                }
            };
            after.names.insert(path.clone(), node);
        }
        after.synced_names = after.names.clone();
        after
    }

    pub fn files(&self) -> impl Iterator<Item = (&Path, &[u8])> {
        self.names.iter().filter_map(|(path, node)| match node {
            Node::File(inode) => Some((path.as_path(), &self.files[*inode].live[..])),
            Node::Directory => None,
        })
    }

    /// Changes a file behind the broker's back.
    pub fn damage(&mut self, path: &Path, change: impl FnOnce(&mut Vec<u8>)) {
        let Node::File(inode) = self.names[path] else { panic!("{path:?} is a directory") };
        let contents = &mut self.files[inode];
        change(Arc::make_mut(&mut contents.live));
        contents.synced = contents.live.clone();
    }

    pub fn make_unreadable(&mut self, path: &Path, position: u64) {
        let Node::File(inode) = self.names[path] else { panic!("{path:?} is a directory") };
        self.files[inode].fault = Some(position);
    }

    pub fn lose(&mut self, path: &Path) {
        self.names.remove(path).expect("the file exists");
        self.synced_names.remove(path);
    }

    fn has_parent(&self, path: &Path) -> bool {
        path.parent().is_none_or(|up| up.as_os_str().is_empty() || self.names.contains_key(up))
    }
}

impl Contents {
    /// What a sync would leave on the disk.
    fn storable(&self) -> Arc<Vec<u8>> {
        let mut bytes = self.live.clone();
        for start in
            self.dropped.iter().map(|block| block * BLOCK).filter(|&at| at < self.live.len())
        {
            let block = &mut Arc::make_mut(&mut bytes)[start..self.live.len().min(start + BLOCK)];
            block.fill(0);
            copy_from(&self.synced, start, block);
        }
        bytes
    }

    fn drop_unsynced(&mut self) {
        let is_dirty = |&(index, block): &(usize, &[u8])| {
            self.synced.get(index * BLOCK..index * BLOCK + block.len()) != Some(block)
        };
        let dirty = self.live.chunks(BLOCK).enumerate().filter(is_dirty).map(|(index, _)| index);
        self.dropped = dirty.collect();
    }

    fn torn(&self, rng: &mut Rng) -> Arc<Vec<u8>> {
        if Arc::ptr_eq(&self.live, &self.synced) {
            return self.live.clone();
        }
        let (old, new) = (self.synced.len(), self.live.len());
        let size = [old, new, new, rng.usize(old.min(new)..=old.max(new))][rng.usize(..4)];
        let survival = [0, 128, 128, 240, 256][rng.usize(..5)];
        let (mut bytes, storable) = (vec![0; size], self.storable());
        for (index, sector) in bytes.chunks_mut(SECTOR).enumerate() {
            let source = if rng.u16(..256) < survival { &storable } else { &self.synced };
            copy_from(source, index * SECTOR, sector);
        }
        Arc::new(bytes)
    }
}

fn copy_from(source: &[u8], position: usize, target: &mut [u8]) -> usize {
    let source = source.get(position..).unwrap_or_default();
    let length = source.len().min(target.len());
    target[..length].copy_from_slice(&source[..length]);
    length
}

/// After each operation, the directory of the disk that it changed and its image.
pub type Timeline = Arc<Mutex<Vec<(PathBuf, Image)>>>;

#[derive(Default)]
pub struct State {
    pub image: Image,
    /// The image after each operation that changed it.
    pub history: Vec<Image>,
    /// For large files, each of whose versions would be a copy.
    pub keeps_no_history: bool,
    pub sync_sites: BTreeSet<SyncSite>,
    /// Syncs from this place succeed and do nothing.
    pub ignored_sync: Option<SyncSite>,
    /// One sync fails after this many. Those after it succeed, as they do on Linux.
    pub syncs_before_failure: Option<usize>,
    /// No file can be made or grown.
    pub full: bool,
    /// No operation from a shard completes.
    pub stalled: bool,
    /// How long work of low priority waits for a core.
    pub background_wait: Duration,
    /// Every operation fails.
    pub dead: bool,
    /// Takes the place of `history` where several disks lose power together.
    pub timeline: Option<Timeline>,
    rng: Rng,
}

pub struct SimulatedDisk {
    state: Mutex<State>,
    root: PathBuf,
    this: Weak<SimulatedDisk>,
}

impl SimulatedDisk {
    pub fn new(image: Image, seed: u64) -> Arc<SimulatedDisk> {
        SimulatedDisk::at("/simulated".into(), image, seed)
    }

    pub fn at(root: PathBuf, image: Image, seed: u64) -> Arc<SimulatedDisk> {
        let state = Mutex::new(State { image, rng: Rng::with_seed(seed), ..State::default() });
        Arc::new_cyclic(|this| SimulatedDisk { state, root, this: this.clone() })
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// Lets simulated time pass, so that operations overlap and finish out of order.
    pub(super) async fn delay(&self) {
        loop {
            let pause = Duration::from_millis(self.state().rng.u64(0..3));
            tokio::time::sleep(pause).await;
            if !self.state().stalled {
                return;
            }
        }
    }

    fn alive(&self) -> Result<MutexGuard<'_, State>> {
        Some(self.state()).filter(|state| !state.dead).ok_or(Error::from_raw_os_error(libc::EIO))
    }

    fn change<T>(&self, operation: impl FnOnce(&mut State) -> Result<T>) -> Result<T> {
        let mut state = self.alive()?;
        let result = operation(&mut state);
        if let Some(timeline) = &state.timeline {
            timeline.lock().push((self.root.clone(), state.image.clone()));
        } else if !state.keeps_no_history {
            let image = state.image.clone();
            state.history.push(image);
        }
        result
    }

    /// If it fails, it is `inode` that loses what was unsynced.
    fn sync(
        &self,
        site: SyncSite,
        inode: Option<usize>,
        operation: impl FnOnce(&mut Image),
    ) -> Result<()> {
        self.change(|state| {
            state.sync_sites.insert(site);
            let left = state.syncs_before_failure;
            state.syncs_before_failure = left.and_then(|left| left.checked_sub(1));
            if left == Some(0) {
                inode.inspect(|&inode| state.image.files[inode].drop_unsynced());
                return Err(Error::from_raw_os_error(libc::EIO));
            }
            if state.ignored_sync != Some(site) {
                operation(&mut state.image);
            }
            Ok(())
        })
    }

    fn create(&self, path: &Path, node: impl FnOnce(&mut Image) -> Node) -> Result<Node> {
        if let Some(&existing) = self.state().image.names.get(path) {
            return Ok(existing);
        }
        self.change(|state| {
            if !state.image.has_parent(path) {
                return Err(ErrorKind::NotFound.into());
            }
            if state.full {
                return Err(Error::from_raw_os_error(libc::ENOSPC));
            }
            let node = node(&mut state.image);
            state.image.names.insert(path.into(), node);
            Ok(node)
        })
    }
}

impl FileSystem for SimulatedDisk {
    fn root(&self) -> &Path {
        &self.root
    }

    fn open(&self, path: &Path, how: Open) -> Result<Arc<dyn File>> {
        let node = match how {
            Open::Existing => *self.alive()?.image.names.get(path).ok_or(ErrorKind::NotFound)?,
            Open::Create | Open::Direct => self.create(path, |image| {
                image.files.push(Contents::default());
                Node::File(image.files.len() - 1)
            })?,
        };
        let Node::File(inode) = node else { return Err(ErrorKind::IsADirectory.into()) };
        let disk = self.this.upgrade().expect("the disk is in use");
        Ok(Arc::new(SimulatedFile { disk, inode, direct: how == Open::Direct }))
    }

    fn create_dir(&self, path: &Path) -> Result<()> {
        self.create(path, |_| Node::Directory).map(drop)
    }

    fn list(&self, dir: &Path) -> Result<Vec<String>> {
        let names = &self.alive()?.image.names;
        names.get(dir).ok_or(ErrorKind::NotFound)?;
        let children = names.keys().filter(|path| path.parent() == Some(dir));
        Ok(children.filter_map(|path| Some(path.file_name()?.to_str()?.to_owned())).collect())
    }

    fn rename(&self, from: &Path, to: &Path) -> Result<()> {
        self.change(|state| {
            let node = state.image.names.remove(from).ok_or(ErrorKind::NotFound)?;
            state.image.names.insert(to.into(), node);
            Ok(())
        })
    }

    fn remove_file(&self, path: &Path) -> Result<()> {
        self.change(|state| Ok(state.image.names.remove(path).ok_or(ErrorKind::NotFound)?))
            .map(drop)
    }

    fn remove_dir_all(&self, path: &Path) -> Result<()> {
        for name in self.list(path)? {
            self.remove_file(&path.join(name))?;
        }
        self.remove_file(path)
    }

    fn sync_dir(&self, dir: &Path, site: SyncSite) -> Result<()> {
        self.sync(site, None, |image| {
            image.synced_names.retain(|path, _| path.parent() != Some(dir));
            let children = image.names.iter().filter(|(path, _)| path.parent() == Some(dir));
            image.synced_names.extend(children.map(|(path, node)| (path.clone(), *node)));
        })
    }

    fn sync_everything(&self, site: SyncSite) -> Result<()> {
        self.sync(site, None, |image| {
            image.synced_names = image.names.clone();
            image.files.iter_mut().for_each(|file| file.synced = file.storable());
        })
    }

    fn space(&self) -> Result<Space> {
        Ok(Space { total: 1 << 30, free: if self.state().full { 0 } else { 1 << 29 } })
    }

    fn simulated(&self) -> Option<Arc<SimulatedDisk>> {
        self.this.upgrade()
    }

    fn new_id(&self) -> uuid::Uuid {
        uuid::Builder::from_random_bytes(self.state().rng.u128(..).to_le_bytes()).into_uuid()
    }
}

struct SimulatedFile {
    disk: Arc<SimulatedDisk>,
    inode: usize,
    direct: bool,
}

impl SimulatedFile {
    fn bytes(&self) -> Arc<Vec<u8>> {
        self.disk.state().image.files[self.inode].live.clone()
    }

    /// Grows the file to at least `size` bytes, then changes it.
    fn edit(&self, size: u64, change: impl FnOnce(&mut Vec<u8>)) -> Result<()> {
        self.disk.change(|state| {
            let bytes = Arc::make_mut(&mut state.image.files[self.inode].live);
            if state.full && size as usize > bytes.len().next_multiple_of(BLOCK) {
                return Err(Error::from_raw_os_error(libc::ENOSPC));
            }
            bytes.resize(bytes.len().max(size as usize), 0);
            change(bytes);
            Ok(())
        })
    }
}

impl File for SimulatedFile {
    fn read_at(&self, buffer: &mut [u8], position: u64) -> Result<usize> {
        let fault = self.disk.alive()?.image.files[self.inode].fault;
        if fault.is_some_and(|at| (position..position + buffer.len() as u64).contains(&at)) {
            return Err(Error::from_raw_os_error(libc::EIO));
        }
        Ok(copy_from(&self.bytes(), position as usize, buffer))
    }

    fn write_at(&self, parts: &[Bytes], position: u64) -> Result<()> {
        let aligned = |part: &Bytes| (part.as_ptr() as usize | part.len()).is_multiple_of(BLOCK);
        let start = position as usize;
        assert!(!self.direct || (start.is_multiple_of(BLOCK) && parts.iter().all(aligned)));
        let data = parts.concat();
        let end = start + data.len();
        let write = |end: usize| {
            let written = start / BLOCK..end.div_ceil(BLOCK);
            self.disk.state().image.files[self.inode].dropped.retain(|at| !written.contains(at));
            self.edit(end as u64, |bytes| bytes[start..end].copy_from_slice(&data[..end - start]))
        };
        // A full disk cuts a write short at the end of the blocks that the file has.
        let room = self.bytes().len().next_multiple_of(BLOCK);
        if self.disk.state().full && (start + 1..end).contains(&room) {
            write(room)?;
        }
        write(end)
    }

    fn sync(&self, site: SyncSite) -> Result<()> {
        self.disk.sync(site, Some(self.inode), |image| {
            let contents = &mut image.files[self.inode];
            contents.synced = contents.storable();
        })
    }

    fn size(&self) -> Result<u64> {
        Ok(self.bytes().len() as u64)
    }

    fn set_size(&self, size: u64) -> Result<()> {
        self.edit(size, |bytes| bytes.truncate(size as usize))
    }

    fn allocate(&self, size: u64) -> Result<()> {
        self.edit(size, |_| ())
    }

    fn is_resident(&self, _: Range<u64>) -> bool {
        false
    }

    fn map(&self) -> Result<Bytes> {
        Ok(Bytes::copy_from_slice(&self.bytes()))
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }
}
