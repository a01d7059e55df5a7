//! Takes a disk that has failed or stalled out of sync, and lets go of one that has failed.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};

use crate::broker::Broker;
use crate::broker::logs::state_logs;
use crate::log::{DiskId, Store};
use crate::stats::{Counter, EventKind};

/// How soon a roster that found no majority is tried again.
const RETRY: Duration = Duration::from_millis(500);
/// A disk that keeps going down waits longer and longer to come back, up to this.
const REST_MS_MAX: i64 = 300_000;

impl Broker {
    pub(super) async fn watch_health(self: Rc<Self>, store: Arc<Store>) {
        let (health, root, mut seen) = (&store.health, store.fs.root(), (false, false));
        let state = || (health.has_failed(), health.is_stalled());
        loop {
            health.until(|_| state() != seen).await;
            let was_down = std::mem::replace(&mut seen, state()) != (false, false);
            match (was_down, seen) {
                (false, (false, true)) => {
                    self.stats().add(Counter::DiskStalls, 1);
                    self.stats().report(EventKind::DiskFailed, format_args!("{root:?} has stalled: a write has taken longer than storage.stall_timeout"));
                }
                (true, (false, false)) => {
                    self.stats().report(EventKind::Copies, format_args!("{root:?} answers again"))
                }
                _ => {}
            }
            self.note_down(store.disk, !was_down);
            // With no other disk there is nothing to decide.
            while self.shared.roster.load().is_stored() && !self.drop_down_disks().await {
                let _ = timeout(RETRY, health.until(|_| state() != seen)).await;
                seen = state();
            }
            self.steward().work.notify_one();
            self.admin().topics_deleted.notify_one();
            if seen.0 && self.shared.roster.load().is_stored() {
                // That ends this task too.
                return drop(spawn_local(self.clone().let_go_of(store.disk)));
            }
        }
    }

    pub(super) fn note_down(&self, disk: DiskId, is_new: bool) {
        let (mut downs, now_ms) = (self.steward().downs.borrow_mut(), self.shard.now_ms());
        let (count, last_ms) = downs.entry(disk).or_default();
        *count = if now_ms - *last_ms > 2 * REST_MS_MAX { 0 } else { *count + u32::from(is_new) };
        *last_ms = now_ms;
    }

    /// Until when a disk that has been down is left alone.
    pub(super) fn rests_until(&self, disk: DiskId) -> i64 {
        self.steward()
            .downs
            .borrow()
            .get(&disk)
            .map_or(0, |&(count, last_ms)| last_ms + (500 << count.min(10)).min(REST_MS_MAX))
    }

    /// Returns whether the roster that counts is now the right one.
    pub(super) async fn drop_down_disks(&self) -> bool {
        let mut amending = self.amend_roster().await;
        let changed = amending.drop_down_disks();
        let result = if changed || !amending.is_sure() { amending.commit().await } else { Ok(()) };
        amending.tell_shards(None).await;
        result
            .inspect_err(|error| {
                self.stats().report(
                    EventKind::DiskFailed,
                    format_args!("writes to a disk that is down cannot go on without it: {error}"),
                )
            })
            .is_ok()
    }

    /// Closes all the files of a disk, so that it can be unmounted. One that holds the last copy of a
    /// state log stays until a restart, since what is in memory cannot be read anew.
    pub(super) async fn let_go_of(self: Rc<Self>, disk: DiskId) {
        let amending = loop {
            self.drop_down_disks().await;
            let amending = self.amend_roster().await;
            if amending.is_sure()
                && !state_logs().any(|log| amending.roster.seats(log).in_sync.contains(disk))
            {
                break amending;
            }
            drop(amending);
            sleep(10 * RETRY).await;
        };
        amending.tell_shards(None).await;
        if let Some(store) =
            self.shared.stores.rcu(|stores| stores.without(&disk)).get(&disk).cloned()
        {
            // Closing can block.
            let io = self.shard.io.on(&*store.fs);
            spawn_local(
                async move { io.run(move || store.files.close_idle(Duration::ZERO)).await },
            );
        }
        self.shared
            .ask_each_shard(move |broker: Rc<Broker>| {
                broker.shard.remove_disk(disk);
                std::future::ready(())
            })
            .await;
        let steward = self.steward();
        steward.voters.borrow_mut().remove(&Some(disk));
        steward
            .tasks
            .borrow_mut()
            .remove(&disk)
            .into_iter()
            .flatten()
            .for_each(|task| task.abort());
        if amending.roster.disks().contains(disk) {
            steward
                .notes
                .borrow_mut()
                .insert(amending.roster.path(disk).into(), "it has failed".into());
        }
        steward.review();
    }
}
