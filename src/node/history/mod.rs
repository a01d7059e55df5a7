//! A week of coarse history. It lives in memory, and each disk that works gets a copy in the
//! background, so no disk's trouble holds up anything else.

mod point;
mod recorder;
pub(crate) mod ring;
#[cfg(test)]
mod tests;

use std::cell::{Cell, RefCell};
use std::io;
use std::rc::Rc;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::future::join_all;
use tokio::sync::Mutex;
use tokio::task::{JoinHandle, spawn_blocking, spawn_local};
use tokio::time::timeout;

use super::Node;
use super::admin::{Answer, encoded};
use crate::log::{Store, Wall};
use crate::stats::{Event, EventKind};
use recorder::{Now, Recorder};
use ring::Ring;

pub(super) use point::Fresh;
pub use point::{DiskFigures, GroupLag, POINT_SECONDS, Point};
pub use ring::{FILE_NAME, points_in};

const READ_TIME_MAX: Duration = Duration::from_secs(5);
const LAST_WRITE_TIME_MAX: Duration = Duration::from_secs(1);
/// A flood of events is looked at less often than each second, to bound the cost.
const EVENTS_PER_SECOND_MAX: usize = 500;

#[derive(Default)]
pub(super) struct History {
    /// `None` until the disks have been read.
    recorder: RefCell<Option<Recorder>>,
    reading: Mutex<()>,
    copies: RefCell<Vec<Rc<DiskCopy>>>,
    fresh: RefCell<Fresh>,
    /// How many events there had been at the last look, and the seconds until the next.
    events_seen: Cell<(u64, usize)>,
    surveyed_ms: Cell<i64>,
}

/// The file on one disk.
struct DiskCopy {
    store: Weak<Store>,
    /// Locked during a write. `None` if the file could not be read, and so must be left alone.
    written: Mutex<Option<Ring>>,
}

impl DiskCopy {
    fn of(store: &Arc<Store>, written: Option<Ring>) -> Rc<DiskCopy> {
        Rc::new(DiskCopy { store: Arc::downgrade(store), written: Mutex::new(written) })
    }

    /// A write that fails is made up for by the next.
    async fn write(&self, ring: Ring) -> io::Result<()> {
        let mut written = self.written.lock().await;
        let (Some(before), Some(store)) = (written.clone(), self.store.upgrade()) else {
            return Ok(());
        };
        let write = move || ring.write(&before, &*store.fs).map(|()| ring);
        *written = Some(spawn_blocking(write).await??);
        Ok(())
    }
}

impl Node {
    fn now(&self) -> Now {
        Now { steady_ms: self.started.elapsed().as_millis() as i64, wall: Wall::now() }
    }

    /// It does nothing the second time.
    pub(super) async fn read_history(self: Rc<Self>) {
        let _alone = self.history.reading.lock().await;
        if self.history.recorder.borrow().is_some() {
            return;
        }
        let read = async |store: &Arc<Store>| {
            let fs = store.fs.clone();
            let ring = timeout(READ_TIME_MAX, spawn_blocking(move || Ring::read(&*fs)));
            let ring: io::Result<Ring> = async { ring.await?? }.await;
            ring.inspect_err(|error| self.complain("read", store, error)).ok()
        };
        let mut stores = self.shared.stores();
        stores.retain(|store| !store.health.is_down());
        let (rings, mut all) = (join_all(stores.iter().map(read)).await, Ring::default());
        rings.iter().flatten().for_each(|ring| all.merge(ring));
        let copies = stores.iter().zip(rings).map(|(store, ring)| DiskCopy::of(store, ring));
        self.history.copies.replace(copies.collect());
        self.history.recorder.replace(Some(Recorder::new(all, self.now())));
    }

    fn complain(&self, verb: &str, store: &Store, error: &io::Error) {
        self.report(format_args!("cannot {verb} the history in {:?}: {error}", store.fs.root()));
    }

    /// After each sample.
    pub(super) fn record_second(self: &Rc<Self>) {
        if let Some(recorder) = &mut *self.history.recorder.borrow_mut() {
            let survey = self.monitor.surveyed();
            // An idle node is not surveyed, and its groups stay as they were.
            if self.history.surveyed_ms.replace(survey.time_ms) != survey.time_ms
                || recorder.open.seconds == 0
            {
                recorder.open.note_groups(&survey.groups);
            }
            self.note_second_in(&mut recorder.open);
            if recorder.advance(self.now(), self.fresh_events()) {
                self.write_history(&recorder.to_write());
            }
        }
    }

    fn fresh_events(&self) -> Vec<Event> {
        let reported = self.shared.stats.iter().map(|stats| stats.reported()).sum();
        let (seen, rest) = self.history.events_seen.get();
        if reported == seen || rest > 0 {
            self.history.events_seen.set((seen, rest.saturating_sub(1)));
            return Vec::new();
        }
        let events = self.events();
        self.history.events_seen.set((reported, events.len() / EVENTS_PER_SECOND_MAX));
        self.history.fresh.borrow_mut().among(events)
    }

    /// A disk that is still busy with an earlier write is left out.
    fn write_history(self: &Rc<Self>, ring: &Ring) -> Vec<JoinHandle<()>> {
        let (mut copies, mut writes) = (self.history.copies.borrow_mut(), Vec::new());
        copies.retain(|copy| copy.store.strong_count() > 0);
        for store in self.shared.stores().into_iter().filter(|store| !store.health.is_down()) {
            let is_its = |copy: &&Rc<DiskCopy>| copy.store.as_ptr() == Arc::as_ptr(&store);
            let copy = copies.iter().find(is_its).cloned().unwrap_or_else(|| {
                copies.push(DiskCopy::of(&store, Some(Ring::default())));
                copies[copies.len() - 1].clone()
            });
            if copy.written.try_lock().is_ok() {
                let (node, ring) = (self.clone(), ring.clone());
                writes.push(spawn_local(async move {
                    if let Err(error) = copy.write(ring).await {
                        node.complain("write", &store, &error);
                    }
                }));
            }
        }
        writes
    }

    /// At a stop.
    pub(super) async fn close_history(self: &Rc<Self>) {
        self.history.events_seen.update(|(seen, _)| (seen, 0));
        let close = |recorder: &mut Recorder| {
            recorder.advance(self.now(), self.fresh_events());
            let (kind, message) = (EventKind::Node, "stopping on request".into());
            let time_ms = recorder.open.end_ms;
            recorder.open.note_event(Event { kind, message, time_ms, count: 1 });
            recorder.to_write()
        };
        let ring = self.history.recorder.borrow_mut().as_mut().map(close);
        let writes = ring.map(|ring| self.write_history(&ring)).unwrap_or_default();
        let _ = timeout(LAST_WRITE_TIME_MAX, join_all(writes)).await;
    }

    pub(super) async fn tell_history(self: &Rc<Self>) -> Answer {
        self.clone().read_history().await;
        let ring = self.history.recorder.borrow().as_ref().map(Recorder::ring).unwrap_or_default();
        spawn_blocking(move || encoded(ring.points())).await.map_err(|error| error.to_string())?
    }
}
