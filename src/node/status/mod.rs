//! Watches the running node from the main thread, and keeps a bounded history.

mod copies;
mod disks;
mod doors;
mod groups;
pub(super) mod kernel;
mod model;
mod readings;
mod security;
mod survey;
mod transactions;

use std::cell::{Cell, Ref, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::{Mutex, Notify};
use tokio::time::timeout;

use super::directories::Directories;
use super::shards::Thread;
use super::ticks::Ticks;
use super::{Node, advisor};
use crate::broker::{Broker, DiskReport, Shared, clock_is_synchronised};
use crate::stats::{Counter, wall_clock_ms};
use readings::Readings;
use survey::{Answers, Survey};

pub use crate::uplink::{HeldPartition, LinkState, UplinkStatus};
pub use copies::*;
pub use doors::DoorStatus;
pub(super) use groups::RECENT_MS;
pub use model::*;
pub use security::*;

pub(super) const SAMPLE_PERIOD: Duration = Duration::from_secs(1);
/// How often the shards are surveyed while nobody watches.
const SURVEY_PERIOD: Duration = Duration::from_secs(10);
/// After a survey the shards are left alone for this many times as long as it took.
const SURVEY_REST: u32 = 150;
const SURVEY_REST_MAX: Duration = Duration::from_secs(30);
/// How long a status waits for a survey before it makes do with the last.
const SURVEY_PATIENCE: Duration = Duration::from_secs(2);

pub(super) struct Monitor {
    readings: RefCell<Readings>,
    survey: RefCell<Survey>,
    advice: RefCell<Vec<Advice>>,
    uplinks: RefCell<Vec<UplinkStatus>>,
    /// The count and its limit, as of the last survey: counting takes time.
    maps: Cell<(u64, u64)>,
    /// Held during a survey. It has the earliest time for the next.
    next_survey: Mutex<Instant>,
    /// An operator has changed something, and should not have to wait to see it.
    is_outdated: Cell<bool>,
    pub outdated: Notify,
}

impl Monitor {
    pub fn new(shared: &Shared, directories: Arc<Directories>, threads: &[Thread]) -> Monitor {
        Monitor {
            readings: RefCell::new(Readings::new(shared, directories, threads.into())),
            survey: RefCell::default(),
            advice: RefCell::default(),
            uplinks: RefCell::default(),
            maps: Cell::new(kernel::maps()),
            next_survey: Mutex::new(Instant::now()),
            is_outdated: Cell::new(false),
            outdated: Notify::new(),
        }
    }

    pub fn outdate(&self) {
        self.is_outdated.set(true);
        self.outdated.notify_one();
    }

    pub fn surveyed(&self) -> Ref<'_, Survey> {
        self.survey.borrow()
    }
}

impl Node {
    /// One wake-up a second. An idle node's shards have nothing to tell, and sleep on.
    pub(super) async fn watch(self: Rc<Self>, ticks: Ticks) {
        let mut surveyed_activity = None;
        while ticks.next().await.is_ok() {
            crate::broker::weigh_load();
            let survey = self.monitor.survey.borrow();
            self.monitor.readings.borrow_mut().take_sample(
                &self.shared,
                &survey.totals,
                self.monitor.maps.get().0,
            );
            self.record_second();
            // Datagrams come without a connection.
            let activity =
                Some(self.total(Counter::ConnectionsOpened) + self.total(Counter::RecordsIn));
            let is_idle = self.doors.connections() == 0
                && survey.totals.lag_records == 0
                && survey.transactions.open == 0
                && activity == surveyed_activity;
            if !is_idle
                && survey.at.is_none_or(|at| at.elapsed() >= SURVEY_PERIOD)
                && self.monitor.next_survey.try_lock().is_ok()
            {
                surveyed_activity = activity.filter(|_| self.doors.connections() == 0);
                tokio::task::spawn_local(self.clone().survey());
            }
        }
    }

    /// Asks the shards, unless that was done a moment ago.
    async fn survey(self: Rc<Self>) {
        let mut next = self.monitor.next_survey.lock().await;
        let started = Instant::now();
        if !self.monitor.is_outdated.take() && started < *next {
            return;
        }
        // A copy that this has in sync was in sync when the shards answered.
        let (layout, disks) = (Layout::of(&self.shared), self.shared.report_disks().await);
        let shards =
            self.shared.ask_each_shard(async |broker: Rc<Broker>| broker.census().await).await;
        let groups =
            self.shared.send(0, async |broker: Rc<Broker>| broker.report_groups(None).await).await;
        self.monitor.uplinks.replace(self.uplinks.status(&self.shared).await);
        let Some(shards) = shards.into_iter().collect() else { return };
        // Groups that cannot be asked, as after a disk fails, have not caught up.
        let last_known = || self.monitor.survey.borrow().group_details.clone();
        let groups = groups.await.ok().and_then(Result::ok).unwrap_or_else(last_known);
        let (cores, busy) = (self.monitor.readings.borrow().cores(), self.is_saturated());
        let (answers, catalog) =
            (Answers { shards, groups, disks, layout }, self.shared.catalog.load());
        self.monitor.survey.borrow_mut().update(
            answers,
            &catalog,
            &cores,
            busy,
            started,
            wall_clock_ms(),
        );
        self.monitor.maps.set(kernel::maps());
        self.monitor.advice.replace(advisor::of_workload(&self.status_now(&Scope::everything())));
        *next = Instant::now()
            + (started.elapsed() * SURVEY_REST).clamp(SAMPLE_PERIOD * 3 / 4, SURVEY_REST_MAX);
    }

    fn is_saturated(&self) -> bool {
        let busiest = |sample: &Sample| {
            let waits = |disk: &&KernelRates| {
                disk.queue_depth * 1000.0 >= advisor::SATURATED_WAIT_MS * (disk.reads + disk.writes)
            };
            let disks = sample
                .disks
                .iter()
                .filter_map(|disk| disk.kernel.as_ref().filter(waits))
                .map(|disk| disk.busy_percent);
            disks.chain(sample.cpu_percent.iter().copied()).fold(0.0, f64::max)
        };
        let history = &self.monitor.readings.borrow().history;
        history.iter().rev().take(10).map(busiest).sum::<f64>() / 10.0 > advisor::SATURATED_PERCENT
    }

    pub(super) async fn refresh_survey(self: &Rc<Self>) {
        // It goes on by itself if a shard keeps it waiting, and no others queue up behind it.
        let survey = async {
            drop(self.monitor.next_survey.lock().await);
            tokio::task::spawn_local(self.clone().survey()).await
        };
        let _ = timeout(SURVEY_PATIENCE, survey).await;
    }

    pub(super) async fn status(self: &Rc<Self>, scope: &Scope) -> Status {
        tokio::join!(self.refresh_survey(), self.shared.measure_disks());
        self.advised(scope)
    }

    /// As of the last survey.
    pub(super) fn advised(&self, scope: &Scope) -> Status {
        let mut status = self.status_now(scope);
        status.advice =
            advisor::of_host(&status, &self.monitor.readings.borrow().history, &self.events());
        status.advice.extend(self.monitor.advice.borrow().iter().cloned());
        status.advice.sort_by_key(|advice| advice.severity);
        status
    }

    pub(super) fn note_second_in(&self, point: &mut super::history::Point) {
        if let Some(sample) = self.monitor.readings.borrow().history.back() {
            point.note_second(sample, &self.disks_now(None), &self.monitor.uplinks.borrow());
        }
    }

    /// Without `reports`, those of the last survey are used.
    pub(super) fn disks_now(&self, reports: Option<&[DiskReport]>) -> Vec<DiskStatus> {
        let (readings, survey) = (self.monitor.readings.borrow(), self.monitor.survey.borrow());
        readings.gauges.disks(&self.shared, reports.unwrap_or(&survey.disks), survey.full_disks)
    }

    pub(super) fn total(&self, counter: Counter) -> u64 {
        self.shared.stats.iter().map(|shard| shard.get(counter)).sum()
    }

    pub(super) fn events(&self) -> Vec<crate::stats::Event> {
        let mut events: Vec<_> =
            self.shared.stats.iter().flat_map(|shard| shard.events()).collect();
        // Several shards may have seen the same.
        events.sort_by(|a, b| (a.kind, &a.message).cmp(&(b.kind, &b.message)));
        events.dedup_by(|repeat, kept| {
            let same = (repeat.kind, &repeat.message) == (kept.kind, &kept.message);
            if same {
                (kept.count, kept.time_ms) =
                    (kept.count + repeat.count, kept.time_ms.max(repeat.time_ms));
            }
            same
        });
        events.sort_by_key(|event| event.time_ms);
        events
    }

    fn status_now(&self, scope: &Scope) -> Status {
        fn chosen<'a, T: Clone + 'a>(
            all: impl IntoIterator<Item = &'a T>,
            wanted: impl Fn(&T) -> bool,
        ) -> Vec<T> {
            all.into_iter().filter(|item| wanted(item)).cloned().collect()
        }
        let (shared, readings, survey) =
            (&self.shared, self.monitor.readings.borrow(), self.monitor.survey.borrow());
        Status {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            cluster_id: shared.cluster_id.clone(),
            pid: std::process::id(),
            time_ms: wall_clock_ms(),
            uptime_s: self.started.elapsed().as_secs(),
            waiting: None,
            io: self.io_name().to_owned(),
            uring_refusal: self.uring_refusal.clone(),
            listeners: self.doors.addresses(),
            doors: self.doors_status(),
            security: self.security_status(),
            metrics_address: self.doors.metrics_address(),
            config: self.settings.borrow().status(),
            process: self.process_status(),
            totals: survey.totals.clone(),
            counters: Counter::ALL
                .iter()
                .map(|&counter| (counter.name().to_owned(), self.total(counter)))
                .collect(),
            shards: readings.shards(shared, &survey.partitions_by_shard),
            apis: readings.apis(shared),
            disks: self.disks_now(None),
            witness: readings.gauges.witness(shared),
            advice: Vec::new(),
            history: chosen(&readings.history, |sample| sample.time_ms > scope.after_ms),
            events: chosen(&self.events(), |event| event.time_ms > scope.after_ms),
            surveyed_ms: survey.time_ms,
            uplinks: self.monitor.uplinks.borrow().clone(),
            copies: survey.copies.clone(),
            cleaner: survey.cleaner.clone(),
            transactions: TransactionsStatus {
                listed: chosen(&survey.transactions.listed, |_| scope.groups),
                ..survey.transactions
            },
            topics: chosen(&survey.topics, |_| scope.topics),
            partitions: chosen(&survey.partitions, |partition| {
                scope.partitions_of.includes(&partition.topic)
            }),
            groups: chosen(&survey.groups, |_| scope.groups),
            group_details: chosen(&survey.group_details, |group| {
                scope.details_of.includes(&group.listing.id)
            }),
            clients: chosen(&survey.clients, |_| scope.clients),
        }
    }

    fn process_status(&self) -> ProcessStatus {
        let (limits, (maps, maps_max)) =
            (&self.shared.config.load().limits, self.monitor.maps.get());
        let (descriptors, descriptors_max) = kernel::descriptors();
        ProcessStatus {
            resident_bytes: kernel::resident_bytes(),
            request_bytes: self.shared.memory.used() as u64,
            memory_limit: limits.memory as u64,
            maps,
            maps_max,
            descriptors,
            descriptors_max,
            connections: self.doors.connections() as u64,
            connections_max: limits.connections as u64,
            clock_synchronised: clock_is_synchronised(),
        }
    }
}
