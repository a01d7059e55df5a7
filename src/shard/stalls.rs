//! Notices that a disk has stalled, and keeps work for other disks from waiting on it. A node with
//! one disk has nothing better to do than wait, and does neither.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::task::spawn_local;
use tokio::time::{Instant, sleep, sleep_until};

use super::lane::{Knobs, Lane};
use crate::log::{AppendError, Health, Store};

/// When each write that a commit waits for began. Long work such as a checkpoint proves nothing.
#[derive(Default)]
pub(super) struct Waits {
    began: RefCell<BTreeMap<u64, Instant>>,
    next: Cell<u64>,
    changed: Notify,
    is_watched: Cell<bool>,
}

pub(super) struct Wait<'a>(&'a Waits, u64);

impl Drop for Wait<'_> {
    fn drop(&mut self) {
        self.0.began.borrow_mut().remove(&self.1);
        if self.0.is_watched.get() {
            self.0.changed.notify_one();
        }
    }
}

impl Waits {
    fn oldest(&self) -> Option<Instant> {
        self.began.borrow().first_key_value().map(|(_, &began)| began)
    }

    pub fn longest(&self) -> Duration {
        self.oldest().map_or(Duration::ZERO, |began| began.elapsed())
    }

    async fn until(&self, holds: impl Fn() -> bool) {
        self.is_watched.set(true);
        while !holds() {
            self.changed.notified().await;
        }
        self.is_watched.set(false);
    }
}

impl Lane {
    pub fn begin_wait(&self) -> Option<Wait<'_>> {
        self.knobs.get().stall_timeout?;
        let (waits, number) = (&self.waits, self.waits.next.replace(self.waits.next.get() + 1));
        waits.began.borrow_mut().insert(number, Instant::now());
        if waits.is_watched.get() {
            waits.changed.notify_one();
        }
        Some(Wait(waits, number))
    }

    /// Requests for a disk that is about to count as stalled must not take the memory of all others.
    pub fn is_backed_up(&self) -> bool {
        let Knobs { stall_timeout, tail_bytes_max, .. } = self.knobs.get();
        self.tail_bytes.get() > tail_bytes_max
            && stall_timeout.is_some_and(|limit| self.waits.longest() > limit / 5)
    }

    pub async fn watch_for_stalls(self: Rc<Self>) {
        let limit = || self.knobs.get().stall_timeout.unwrap_or(Duration::MAX);
        loop {
            self.waits.until(|| self.waits.oldest().is_some()).await;
            let longest = self.waits.longest();
            if longest < limit() {
                // The limit can be lowered meanwhile.
                sleep_until(Instant::now() + (limit() - longest).min(Duration::from_secs(1))).await;
                continue;
            }
            let _stall = self.store.health.stall();
            self.waits.until(|| self.waits.longest() < limit()).await;
        }
    }

    /// If the disk stalls, `work` goes on unheeded, and the disk counts as stalled until it ends.
    pub async fn unless_stalled<T: 'static>(
        &self,
        work: impl Future<Output = T> + 'static,
    ) -> Result<T, AppendError> {
        let Some(limit) = self.knobs.get().stall_timeout else { return Ok(work.await) };
        let mut work = Box::pin(work);
        loop {
            tokio::select! {
                biased;
                done = &mut work => return Ok(done),
                () = self.store.health.until(Health::is_stalled) => break,
                () = sleep(limit) => self.probe(),
            }
        }
        let stall = self.store.health.stall();
        spawn_local(async move {
            work.await;
            drop(stall);
        });
        Err(AppendError::DiskStalled)
    }

    /// As [`Self::unless_stalled`], but nothing is begun on a disk that has stalled already.
    pub async fn attempt<T: 'static>(
        self: &Rc<Self>,
        work: impl AsyncFnOnce(Rc<Lane>) -> T + 'static,
    ) -> Result<T, AppendError> {
        if self.store.health.is_stalled() {
            return Err(AppendError::DiskStalled);
        }
        let lane = self.clone();
        self.unless_stalled(async move { work(lane).await }).await
    }

    pub async fn attempt_in_background<T: Send + 'static>(
        self: &Rc<Self>,
        work: impl FnOnce(&Store) -> T + Send + 'static,
    ) -> Result<T, AppendError> {
        self.attempt(async |lane| lane.run_in_background(work).await).await
    }

    /// For work whose error is the disk's trouble.
    pub async fn attempt_writing(
        self: &Rc<Self>,
        work: impl FnOnce(&Store) -> std::io::Result<()> + Send + 'static,
    ) -> Result<(), AppendError> {
        let in_turn = async |lane: Rc<Lane>| {
            let _turn = lane.urgent_checkpoint_turn().await;
            lane.run(work).await.map_err(|error| lane.trouble(error))
        };
        self.attempt(in_turn).await?
    }

    pub async fn attempt_checkpoint(self: &Rc<Self>) -> Result<(), AppendError> {
        self.attempt(async |lane| lane.checkpoint().await).await?
    }
}
