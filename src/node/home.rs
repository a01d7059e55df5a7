//! The data directory that has the node's own files, and what happens when its disk fails.

use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use tokio::time::sleep;

use super::Node;
use super::desk::Desk;
use crate::broker::Shared;
use crate::config::absolute;
use crate::log::Health;

const HOME_RETRY: Duration = Duration::from_secs(2);

/// Where the node keeps its own files: the first directory that is in use, and whether its disk is up.
/// One that is up comes before any that is not.
pub(super) fn home(shared: &Shared) -> (PathBuf, bool) {
    let (config, stores) = (shared.config.load(), shared.stores());
    let place = |dir: &Path| config.storage.dirs.iter().position(|named| absolute(named) == dir);
    let first = stores.iter().min_by_key(|store| (store.health.is_down(), place(store.fs.root())));
    let first = first.expect("the disk with the last copy of the catalog is never let go of");
    (first.fs.root().into(), !first.health.is_down())
}

impl Node {
    /// A socket on a disk that is let go of would keep that from being unmounted, so it moves on.
    pub(super) async fn serve_desk(self: Rc<Self>, mut desk: Desk) {
        loop {
            let beneath =
                self.shared.stores().into_iter().find(|store| desk.lies_in(store.fs.root()));
            let Some(health) = beneath.map(|store| store.health.clone()) else { break };
            desk.serve_during(&self, health.until(Health::has_failed)).await;
            while !self.move_desk(&mut desk).await {
                desk.serve_during(&self, sleep(HOME_RETRY)).await;
            }
        }
        desk.serve_during(&self, std::future::pending()).await
    }

    /// Returns whether the socket is now on a disk that is up.
    async fn move_desk(&self, desk: &mut Desk) -> bool {
        let (dir, true) = home(&self.shared) else { return false };
        let opened = desk.open(Some(&dir)).await;
        match &opened {
            Ok(()) => self.report(format_args!("the admin socket is now in {dir:?}")),
            Err(error) => self.report(error),
        }
        opened.is_ok()
    }
}
