//! The offline check, told by the catalog which topic each log belongs to.

use std::sync::Arc;

use super::boot::read_catalog;
use crate::config::Config;
use crate::disk::FileSystem;
use crate::log::verify::{self, Mode, Progress, Report, Topics};
use crate::log::{StartError, Store};
use crate::stats::Stats;

/// It blocks.
pub fn verify(
    fs: Arc<dyn FileSystem>,
    mode: Mode,
    show: &mut dyn FnMut(Progress),
) -> Result<Report, StartError> {
    verify::run(fs, mode, read_topics, show)
}

fn read_topics(store: &Store, stats: &Stats) -> Result<Topics, StartError> {
    let catalog = read_catalog(store, stats, &Config::default(), 1, 0)?;
    let snapshot = catalog.snapshot();
    let live =
        snapshot.topics().map(|topic| (topic.id, (topic.name.clone(), topic.partitions.len())));
    Ok(Topics { live: live.collect(), deleted: catalog.deleting().into_iter().collect() })
}
