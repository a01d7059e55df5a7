//! The cuts that backups are copying. The command does the copying, with its own rights, and says now
//! and then that it is still at it.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::task::{spawn_blocking, spawn_local};
use uuid::Uuid;

use super::Node;
use super::admin::{Answer, encoded};
use crate::broker::{Cut, Shared};
use crate::log::envelope;

/// A command that has been silent for this long has ended, and its files are released.
pub const LEASE: Duration = Duration::from_secs(30);
const CUTS_MAX: usize = 16;
/// A cut fails if a topic is deleted or a copy is moved before its files are held.
const ATTEMPTS: u32 = 4;
const ATTEMPT_PAUSE: Duration = Duration::from_millis(100);
const KIND: &envelope::Kind = b"weir-cut";

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Step {
    /// Answered by text for [`decode_cut`].
    Begin,
    Renew(Uuid),
    End(Uuid),
}

pub fn decode_cut(text: &str) -> Option<Cut> {
    envelope::open(KIND, &BASE64_STANDARD.decode(text).ok()?).ok()
}

/// Each with when it was last renewed, or `None` while it is being made.
#[derive(Clone, Default)]
pub(super) struct Leases(Arc<Mutex<BTreeMap<Uuid, Option<Instant>>>>);

impl Leases {
    /// Removes the held files of every cut without a lease, such as those from before a restart.
    pub fn release_others(&self, shared: &Shared) -> impl Future<Output = ()> + use<> {
        let up = shared.stores().into_iter().filter(|store| !store.health.is_down());
        let removals = Vec::from_iter(up.map(|store| {
            let leases = self.0.clone();
            spawn_blocking(move || store.release_cuts(|cut| leases.lock().contains_key(&cut)))
        }));
        async move { drop(futures_util::future::join_all(removals).await) }
    }
}

impl Node {
    pub(super) async fn back_up(self: Rc<Self>, step: Step) -> Answer {
        match step {
            // It runs to its end, whatever becomes of this client.
            Step::Begin => {
                spawn_local(self.begin_cut()).await.map_err(|error| error.to_string())?
            }
            Step::Renew(cut) => {
                let mut leases = self.backups.0.lock();
                *leases.get_mut(&cut).ok_or("the broker has restarted or let go of the cut")? =
                    Some(Instant::now());
                encoded(())
            }
            Step::End(cut) => {
                self.end_cut(cut).await;
                encoded(())
            }
        }
    }

    async fn begin_cut(self: Rc<Self>) -> Answer {
        if self.backups.0.lock().len() >= CUTS_MAX {
            return Err(format!("{CUTS_MAX} backups are under way already; wait for one"));
        }
        let mut attempt = 1;
        loop {
            let id = Uuid::new_v4();
            self.backups.0.lock().insert(id, None);
            let cause = match self.shared.cut(id).await {
                Ok(cut) => {
                    self.backups.0.lock().insert(id, Some(Instant::now()));
                    spawn_local(self.expire_cut(id));
                    return encoded(BASE64_STANDARD.encode(envelope::seal(KIND, &cut)));
                }
                Err(cause) => cause,
            };
            self.end_cut(id).await;
            if attempt == ATTEMPTS {
                return Err(cause);
            }
            tokio::time::sleep(ATTEMPT_PAUSE * attempt).await;
            attempt += 1;
        }
    }

    async fn expire_cut(self: Rc<Self>, cut: Uuid) {
        let deadline = || Some((*self.backups.0.lock().get(&cut)?)? + LEASE);
        while let Some(deadline) = deadline() {
            if deadline <= Instant::now() {
                self.report("a backup has gone silent, so the files held for it are released");
                return self.end_cut(cut).await;
            }
            tokio::time::sleep_until(deadline.into()).await;
        }
    }

    async fn end_cut(&self, cut: Uuid) {
        self.backups.0.lock().remove(&cut);
        self.backups.release_others(&self.shared).await;
    }
}
