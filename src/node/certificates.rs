//! Takes up a listener's certificates when their files change. Open connections keep the old ones.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::spawn_blocking;

use super::Node;
use crate::door::{Credentials, Entrance};
use crate::stats::EventKind;

/// Renewal replaces files, links or whole directories, so they are read and not watched.
const LOOK_PERIOD: Duration = Duration::from_secs(5);

/// Whether every user can read it. It blocks.
fn is_exposed(file: &Path) -> bool {
    let has = |path: &Path, bit| path.metadata().is_ok_and(|it| it.permissions().mode() & bit != 0);
    file.canonicalize()
        .is_ok_and(|file| has(&file, 0o004) && file.ancestors().skip(1).all(|dir| has(dir, 0o001)))
}

impl Node {
    async fn look_at_keys(&self) {
        let secured = self.doors.secured().into_iter();
        let mut keys =
            BTreeSet::from_iter(secured.filter_map(|it| it.load().listener.tls_key.clone()));
        if !keys.is_empty() {
            let exposed =
                spawn_blocking(|| keys.into_iter().filter(|key| is_exposed(key)).collect());
            keys = exposed.await.unwrap_or_default();
        }
        self.exposed_keys.replace(keys);
    }

    /// Each file of certificates that is in use, with when the first of them ends.
    pub(super) fn certificate_expiries(&self) -> BTreeMap<PathBuf, i64> {
        let credentials = self
            .doors
            .secured()
            .into_iter()
            .filter_map(|entrance| entrance.load().credentials.clone());
        credentials.flat_map(|credentials| credentials.expiries.clone()).collect()
    }

    pub(super) async fn follow_certificates(self: Rc<Self>) {
        let mut troubles = Vec::new();
        loop {
            self.look_at_keys().await;
            tokio::time::sleep(LOOK_PERIOD).await;
            let earlier = std::mem::take(&mut troubles);
            for entrance in self.doors.secured() {
                let (old, read) = (entrance.load_full(), entrance.load_full());
                let Ok(loaded) = spawn_blocking(move || {
                    Credentials::load(&read.listener, read.credentials.as_ref())
                })
                .await
                else {
                    continue;
                };
                match loaded {
                    Ok(Some(new))
                        if old
                            .credentials
                            .as_ref()
                            .is_some_and(|known| !Arc::ptr_eq(known, &new)) =>
                    {
                        // A reload may have come first.
                        entrance.compare_and_swap(
                            &old,
                            Arc::new(Entrance {
                                listener: old.listener.clone(),
                                credentials: Some(new),
                            }),
                        );
                        self.report(format_args!(
                            "the listener on {} has new certificates",
                            old.listener.address
                        ));
                    }
                    Ok(_) => {}
                    Err(error) => troubles.push(error.to_string()),
                }
            }
            // The first time, a renewal may have written only one of two files.
            for trouble in troubles.iter().filter(|&trouble| earlier.contains(trouble)) {
                self.report_as(
                    EventKind::BadConfig,
                    format_args!("the old certificates stay in use: {trouble}"),
                );
            }
        }
    }
}
