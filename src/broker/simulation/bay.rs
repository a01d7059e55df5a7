//! The directories of a simulated machine, and a node that runs on them.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::{KIB, Node, tuning};
use crate::broker::{Mounts, boot, survey};
use crate::config::Config;
use crate::disk::sim::{Image, SimulatedDisk, Timeline};
use crate::disk::{FileSystem, Io};
use crate::log::{Clock, Tuning, Wall};
use crate::stats::Stats;

pub const WITNESS: &str = "/witness";
pub const STALL_TIMEOUT: Duration = Duration::from_millis(400);

pub type Images = BTreeMap<PathBuf, Image>;

pub struct Bay {
    seed: u64,
    dirs: Vec<PathBuf>,
    mounted: Mutex<BTreeMap<PathBuf, Arc<SimulatedDisk>>>,
    pub timeline: Timeline,
}

impl Bay {
    pub fn new(seed: u64, dirs: Vec<PathBuf>) -> Arc<Bay> {
        Arc::new(Bay { seed, dirs, mounted: Mutex::default(), timeline: Timeline::default() })
    }

    /// Of `images`, the one at [`WITNESS`] is the witness.
    pub fn with(seed: u64, dirs: &[&str], images: Images) -> Arc<Bay> {
        let bay = Bay::new(seed, dirs.iter().map(PathBuf::from).collect());
        images.into_iter().for_each(|(dir, image)| bay.insert(&dir, image));
        bay
    }

    pub fn mount(&self, disk: Arc<SimulatedDisk>) {
        self.mounted.lock().insert(disk.root().into(), disk);
    }

    pub fn insert(&self, dir: impl AsRef<Path>, image: Image) {
        // A later life must not draw the same salts and ids again.
        let past = image.files().fold(0, |all, (_, bytes)| {
            all ^ u64::from(crate::record::crc32c(&bytes[..bytes.len().min(64)]))
        });
        let mut timeline = self.timeline.lock();
        let disk = SimulatedDisk::at(
            dir.as_ref().into(),
            image.clone(),
            (self.seed << 48 | (timeline.len() as u64) << 32) ^ past,
        );
        disk.state().timeline = Some(self.timeline.clone());
        timeline.push((dir.as_ref().into(), image));
        self.mount(disk);
    }

    pub fn disk(&self, dir: impl AsRef<Path>) -> Arc<SimulatedDisk> {
        self.mounted.lock()[dir.as_ref()].clone()
    }

    /// As they were after `operations`.
    pub fn images_after(&self, operations: usize) -> Images {
        self.timeline.lock()[..operations]
            .iter()
            .map(|(dir, image)| (dir, image))
            .collect::<BTreeMap<_, _>>()
            .into_iter()
            .map(|(dir, image)| (dir.clone(), image.clone()))
            .collect()
    }

    pub fn operations(&self) -> usize {
        self.timeline.lock().len()
    }

    pub fn images(&self) -> Images {
        self.images_after(self.operations())
    }

    pub fn config(&self, shards: usize) -> Config {
        let mut config = Config::default();
        (config.topic_defaults.segment_size, config.storage.write_size) = (40 * KIB, 10 * KIB);
        config.limits.memory = shards * self.dirs.len() * (256 << 10);
        (config.limits.open_segments, config.limits.index_maps) =
            (3 * self.dirs.len(), 2 * self.dirs.len());
        (config.storage.dirs, config.storage.stall_timeout) = (self.dirs.clone(), STALL_TIMEOUT);
        config.storage.witness =
            self.mounted.lock().contains_key(Path::new(WITNESS)).then(|| WITNESS.into());
        config
    }

    /// Starts a node, runs `work`, and then drops the node as a kill would.
    pub fn run<T>(
        self: &Arc<Self>,
        shards: usize,
        forgotten: &[PathBuf],
        work: impl AsyncFnOnce(&Node) -> T,
    ) -> Result<T, String> {
        let (config, mounts) = (self.config(shards), self.clone() as Arc<dyn Mounts>);
        let stats = (0..shards).map(|_| Arc::new(Stats::new(None))).collect();
        let runtime =
            tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
        tokio::task::LocalSet::new().block_on(&runtime.unwrap(), async {
            let booted = survey(&mounts, &config, forgotten)
                .and_then(|found| boot(config, mounts, found, Clock::new(Wall::default), stats));
            let (_, seeds) = booted.map_err(|error| error.to_string())?;
            let io = Io::simulated(SimulatedDisk::new(Image::default(), self.seed));
            let brokers: Vec<_> = seeds.into_iter().map(|seed| seed.start(io.clone())).collect();
            let caller = brokers[0].connect(([127, 0, 0, 1], 0).into());
            let node = Node { brokers, caller };
            match tokio::time::timeout(Duration::from_secs(600), work(&node)).await {
                Ok(result) => Ok(result),
                Err(_) => Err(format!(
                    "it hangs, in seed {}: {:#?}",
                    self.seed,
                    node.broker().shared.report_disks().await
                )),
            }
        })
    }
}

impl Mounts for Bay {
    fn open(&self, path: &Path, _: bool) -> io::Result<Arc<dyn FileSystem>> {
        Ok(self.mounted.lock().get(path).ok_or(ErrorKind::NotFound)?.clone())
    }

    fn tuning(&self, _: &dyn FileSystem, _: &Config, _: usize) -> io::Result<Tuning> {
        Ok(tuning(self.seed))
    }
}
