//! A start that lacks a disk: what it tells those who ask, and the one order that it takes.

use std::cell::RefCell;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Instant;

use tokio::sync::{Notify, oneshot};

use super::admin::{Answer, Request, encoded};
use super::advisor;
use super::desk::Clerk;
use super::disks::{Disks, Ordered};
use super::status::{DiskStatus, Status};
use crate::broker::{Absence, DiskState, Order};
use crate::stats::wall_clock_ms;

/// Is told why the start still waits, or that it does not.
pub(super) type Asker = oneshot::Sender<Option<String>>;

pub(super) struct Waiting {
    since: Instant,
    pub absence: RefCell<Absence>,
    /// The directories of the disks that an operator has given up.
    pub forgotten: RefCell<Vec<PathBuf>>,
    /// Those who wait for the outcome of the next look.
    pub askers: RefCell<Vec<Asker>>,
    pub look_now: Notify,
}

impl Waiting {
    pub fn new() -> Rc<Waiting> {
        Rc::new(Waiting {
            since: Instant::now(),
            absence: RefCell::default(),
            forgotten: RefCell::default(),
            askers: RefCell::default(),
            look_now: Notify::new(),
        })
    }

    fn disks(&self) -> Disks {
        let absence = self.absence.borrow();
        let disk = |path: &Path, state, trouble| DiskStatus {
            path: path.display().to_string(),
            state,
            trouble,
            ..DiskStatus::default()
        };
        let present = absence.present.iter().map(|dir| disk(dir, DiskState::Online, None));
        let missing = absence.missing.iter();
        let missing = missing.map(|(dir, why)| disk(dir, DiskState::Missing, Some(why.clone())));
        Disks { waiting: Some(absence.to_string()), disks: present.chain(missing).collect() }
    }

    fn status(&self) -> Status {
        let Disks { waiting, disks } = self.disks();
        Status {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            pid: std::process::id(),
            time_ms: wall_clock_ms(),
            surveyed_ms: wall_clock_ms(),
            uptime_s: self.since.elapsed().as_secs(),
            advice: Vec::from_iter(waiting.as_deref().map(advisor::start_waits)),
            waiting,
            disks,
            ..Status::default()
        }
    }

    async fn forget(&self, name: &str) -> Result<Ordered, String> {
        let dir = {
            let absence = self.absence.borrow();
            let dir = absence.missing.iter().map(|(dir, _)| dir).find(|dir| **dir == *name);
            match dir {
                _ if absence.present.is_empty() => Err("no disk would be left".to_owned()),
                Some(dir) => Ok(dir.clone()),
                None => Err(format!("{name:?} is not the directory of a missing disk")),
            }
            .map_err(|cause| format!("{cause}; the broker is {absence}"))?
        };
        if !self.forgotten.borrow().contains(&dir) {
            self.forgotten.borrow_mut().push(dir);
        }
        let (asker, outcome) = oneshot::channel();
        self.askers.borrow_mut().push(asker);
        self.look_now.notify_one();
        let waiting =
            outcome.await.or(Err("the start has gone on meanwhile; see `weirlog disk list`"))?;
        Ok(Ordered { moves: Vec::new(), waiting })
    }
}

impl Clerk for Waiting {
    async fn answer(self: Rc<Self>, request: Request) -> Answer {
        match request {
            Request::Status { .. } => encoded(self.status()),
            Request::Disks => encoded(self.disks()),
            Request::Order { order: Order::Forget { disk } } => encoded(self.forget(&disk).await?),
            _ => Err(format!("the broker has not started, and is {}", self.absence.borrow())),
        }
    }
}
