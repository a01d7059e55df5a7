//! Cuts the power after every file operation of a busy node, and of its recovery.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use fastrand::Rng;

use super::ledger::Ledger;
use super::run;
use super::workload::Workload;
use crate::disk::SyncSite;
use crate::disk::sim::{Image, SimulatedDisk};

/// One in this many crashes is followed by a second, at every step of the recovery.
const SECOND_CRASH_ODDS: usize = 16;

pub struct Campaign {
    pub seed: u64,
    pub rng: Rng,
    ignored_sync: Option<SyncSite>,
    sync_sites: BTreeSet<SyncSite>,
    pub cuts: usize,
}

impl Campaign {
    pub fn new(seed: u64, ignored_sync: Option<SyncSite>) -> Campaign {
        Campaign {
            seed,
            rng: Rng::with_seed(seed),
            ignored_sync,
            sync_sites: BTreeSet::new(),
            cuts: 0,
        }
    }

    pub fn disk(&mut self, image: Image) -> Arc<SimulatedDisk> {
        if self.ignored_sync.is_none() && self.cuts % 16 == 1 {
            super::repair::assert_no_false_alarm(&image);
        }
        let disk = SimulatedDisk::new(image, self.rng.u64(..));
        disk.state().ignored_sync = self.ignored_sync;
        disk
    }

    pub fn history(&mut self, disk: &SimulatedDisk) -> Vec<Image> {
        self.sync_sites.append(&mut disk.state().sync_sites);
        std::mem::take(&mut disk.state().history)
    }

    /// Three lives on one disk: the first ends in a power cut, the second in a kill, and the third
    /// in a clean stop.
    fn run(&mut self) -> Result<(), String> {
        let (mut image, mut ledger) = (Image::default(), Ledger::default());
        for life in 0..3 {
            let (disk, seed, shards) = (self.disk(image), self.rng.u64(..), self.rng.usize(1..=3));
            run(&disk, self.seed, shards, async |node| {
                Workload::new(node, &|| disk.state().history.len(), &mut ledger, seed).run().await;
                if life == 2 {
                    node.stop().await;
                }
            })?;
            let history = self.history(&disk);
            for (index, image) in history.iter().enumerate() {
                self.crash(image, &ledger.until(index + 1)).map_err(|error| {
                    format!("seed {}, life {life}, operation {index}: {error}", self.seed)
                })?;
            }
            let end = self.rng.usize(history.len() / 2..history.len());
            image = if life == 0 {
                history[end].cut_power(&mut self.rng)
            } else {
                history[end].clone()
            };
            ledger = ledger.until(end + 1);
        }
        Ok(())
    }

    fn crash(&mut self, image: &Image, ledger: &Ledger) -> Result<(), String> {
        self.cut_and_check(image, ledger)?;
        if self.rng.usize(..SECOND_CRASH_ODDS) > 0 {
            return Ok(());
        }
        let first = if self.rng.bool() { image.clone() } else { image.cut_power(&mut self.rng) };
        let disk = self.disk(first);
        run(&disk, self.seed, 1, async |_| ())?;
        self.history(&disk).iter().try_for_each(|image| self.cut_and_check(image, ledger))
    }

    fn cut_and_check(&mut self, image: &Image, ledger: &Ledger) -> Result<(), String> {
        self.cuts += 1;
        let after = image.cut_power(&mut self.rng);
        let (disk, shards) = (self.disk(after), self.rng.usize(1..=2));
        run(&disk, self.seed, shards, async |node| ledger.check(node).await)?
    }
}

#[test]
fn nothing_acknowledged_is_lost_duplicated_or_moved() {
    let mut cuts = 0;
    for seed in 0..super::seeds(4) {
        let mut campaign = Campaign::new(seed, None);
        campaign.run().unwrap();
        cuts += campaign.cuts;
    }
    println!("{cuts} power cuts");
}

#[test]
fn without_any_one_sync_something_is() {
    let mut sites = BTreeSet::new();
    for seed in 0..2 {
        let mut campaign = Campaign::new(seed, None);
        campaign.run().unwrap();
        sites.append(&mut campaign.sync_sites);
    }
    let mut campaign = Campaign::new(0, None);
    campaign.run_lifecycle(usize::MAX).unwrap();
    let of_upkeep = &campaign.sync_sites - &sites;
    sites.extend(&of_upkeep);
    assert_eq!(
        sites.len(),
        syncs_in(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src")),
        "{sites:#?}"
    );
    for site in sites {
        let run = |mut campaign: Campaign| {
            if of_upkeep.contains(&site) { campaign.run_lifecycle(1) } else { campaign.run() }
        };
        let failure = (0..30).find_map(|seed| run(Campaign::new(seed, Some(site))).err());
        println!(
            "without {site:?}: {}",
            failure.unwrap_or_else(|| panic!("{site:?} is not missed"))
        );
    }
}

fn syncs_in(path: &Path) -> usize {
    // A simulated broker runs neither, so each has its own tests of its syncs.
    if path.ends_with("src/backup") || path.ends_with("src/node/history") {
        return 0;
    }
    match std::fs::read_dir(path) {
        Ok(entries) => entries.map(|entry| syncs_in(&entry.unwrap().path())).sum(),
        Err(_) => {
            std::fs::read_to_string(path).unwrap().matches(concat!("SyncSite", "::here()")).count()
        }
    }
}
