//! Breaks and mends disks and moves partitions, one thing at a time, and waits for each to settle.

use std::cell::Cell;
use std::path::PathBuf;
use std::time::Duration;

use fastrand::Rng;
use tokio::time::sleep;

use super::Node;
use super::bay::{Bay, Images, STALL_TIMEOUT, WITNESS};
use crate::broker::{DiskReport, DiskState, Order, Place};
use crate::catalog::{Reconfiguration, Topic};
use crate::config::topic::Edit;
use crate::disk::sim::Image;
use crate::log::{LogId, Store};

const DIRS: [&str; 4] = ["/a", "/b", "/c", "/d"];

/// With a witness.
pub fn empty_disks(count: usize) -> (&'static [&'static str], Images) {
    (
        &DIRS[..count],
        DIRS[..count].iter().chain(&[WITNESS]).map(|&dir| (dir.into(), Image::default())).collect(),
    )
}

pub fn cut_power(images: &Images, rng: &mut Rng) -> Images {
    images.iter().map(|(dir, image)| (dir.clone(), image.cut_power(rng))).collect()
}

impl Node {
    pub fn lacks_a_disk(&self) -> bool {
        self.broker().shared.stores().len() < self.broker().config().storage.dirs.len()
    }

    pub fn is_offline(&self, topic: &Topic, partition: i32) -> bool {
        let shared = &self.broker().shared;
        !shared
            .disks_up()
            .covers(shared.roster.load().seats(LogId { topic: topic.id, partition }).in_sync)
    }

    /// The directories of the copies that are in sync.
    pub fn in_sync(&self, topic: &Topic, partition: i32) -> Vec<PathBuf> {
        let roster = self.broker().shared.roster.load();
        roster
            .seats(LogId { topic: topic.id, partition })
            .in_sync
            .iter()
            .map(|disk| roster.path(disk).into())
            .collect()
    }

    pub async fn set(&self, topic: &str, name: &str, value: &str) {
        let edits = vec![(name.into(), Edit::Set(value.into()))];
        let asked = Reconfiguration { name: topic.into(), replace: false, edits };
        // A topic may be deleted at any time.
        let _ = self.broker().configure_topics(&self.caller, vec![asked], false).await;
    }

    /// Returns once every disk is in use, and every copy is where it is wanted and nowhere else.
    pub async fn settled(&self) {
        let is_settled = |disk: &DiskReport| {
            matches!(disk.state, DiskState::Online | DiskState::Draining)
                && disk.copies_arriving + disk.copies_leaving == 0
        };
        let mut calm = 0;
        // Twice over, since a change of settings takes a moment to reach the roster.
        while calm < 2 {
            sleep(Duration::from_millis(60)).await;
            calm = if self.broker().shared.report_disks().await.iter().all(is_settled) {
                calm + 1
            } else {
                0
            };
        }
    }

    /// Stops the node, once it has settled.
    pub async fn check_copies_are_equal(&self, bay: &Bay) -> Result<(), String> {
        self.settled().await;
        self.stop().await;
        let (shared, catalog) = (&self.broker().shared, self.broker().catalog());
        let (stores, roster) = (shared.stores(), shared.roster.load());
        for log in stores
            .iter()
            .flat_map(|store| store.logs())
            .filter(|log| log.is_state_log() || catalog.by_id(log.topic).is_some())
        {
            let contents = |store: &Store| {
                let (state, image) =
                    (store.log_state(log), bay.disk(store.fs.root()).state().image.clone());
                let start = state.sequencer.start_offset;
                let bytes = |segment: &crate::log::Segment| {
                    let revision = if segment.revision > 0 {
                        format!(".{}", segment.revision)
                    } else {
                        String::new()
                    };
                    let name = format!("{log}/{:020}{revision}.log", segment.base_offset);
                    image
                        .files()
                        .find(|(path, _)| path.ends_with(&name))
                        .map(|(_, bytes)| bytes.to_vec())
                };
                let live = state
                    .segments
                    .iter()
                    .filter(|segment| segment.end.offset > start && !segment.is_empty());
                (state.rank(), start, Vec::from_iter(live.map(bytes)))
            };
            let copies = Vec::from_iter(
                stores
                    .iter()
                    .filter(|store| roster.seats(log).in_sync.contains(store.disk))
                    .map(|store| contents(store)),
            );
            ensure!(copies.iter().all(|copy| *copy == copies[0]), "the copies of {log} differ");
            ensure!(copies[0].2.iter().all(Option::is_some), "{log} lacks a file");
        }
        for store in &stores {
            let listed: u64 =
                store.logs().into_iter().map(|log| store.log_state(log).size_bytes()).sum();
            let budgeted = store.budget.stored_bytes();
            ensure!(
                budgeted == listed,
                "the budget of {:?} counts {budgeted} bytes for {listed}",
                store.fs.root()
            );
        }
        Ok(())
    }
}

pub struct Operator<'a> {
    node: &'a Node,
    bay: &'a Bay,
    rng: Rng,
}

impl<'a> Operator<'a> {
    pub fn new(node: &'a Node, bay: &'a Bay, seed: u64) -> Self {
        Operator { node, bay, rng: Rng::with_seed(seed) }
    }

    pub async fn during<T>(mut self, work: impl Future<Output = T>) -> T {
        let is_done = Cell::new(false);
        let work = async {
            let result = work.await;
            is_done.set(true);
            result
        };
        let meddle = async {
            self.node.settled().await;
            while !is_done.get() {
                self.act().await;
                self.node.settled().await;
            }
        };
        tokio::join!(work, meddle).0
    }

    async fn act(&mut self) {
        let (shared, catalog) = (&self.node.broker().shared, self.node.broker().catalog());
        let dir = self.rng.choice(self.node.broker().config().storage.dirs.clone()).unwrap();
        let topic = self
            .rng
            .choice(Vec::from_iter(catalog.topics()))
            .map_or(String::new(), |topic| topic.name.to_string());
        let (disk, name) = (self.bay.disk(&dir), dir.display().to_string());
        let moved =
            |to| Order::Move { topic: topic.clone(), partitions: Vec::new(), from: None, to };
        let order = match self.rng.usize(..9) {
            0 | 1 => {
                disk.state().dead = true;
                sleep(Duration::from_millis(self.rng.u64(200..600))).await;
                // Nothing may have been written to it, and the node must find out before it is back.
                shared
                    .stores()
                    .iter()
                    .filter(|store| store.fs.root() == dir)
                    .for_each(|store| store.fail());
                let image = disk.state().image.cut_power(&mut self.rng);
                return self.bay.insert(&dir, image);
            }
            2 => {
                disk.state().stalled = true;
                sleep(STALL_TIMEOUT.mul_f64(self.rng.f64() * 3.0)).await;
                return disk.state().stalled = false;
            }
            3 => {
                return self
                    .node
                    .set(&topic, "weirlog.copies", ["2", "3"][self.rng.usize(..2)])
                    .await;
            }
            4 | 5 => moved(Place::Disk(name)),
            6 => moved(Place::Shard(self.rng.usize(..shared.shard_count()) as u16)),
            7 => Order::Balance { dry_run: false },
            _ => Order::Scrub,
        };
        // It may be refused, for a partition that is busy or gone.
        let _ = shared.order(order).await;
    }
}
