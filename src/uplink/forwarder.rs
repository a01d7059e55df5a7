//! One uplink's loop: wait for work, make a round, and deal with how it ended.

use std::fmt::Display;
use std::time::Duration;

use anyhow::{Context, anyhow};
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use super::Desk;
use super::gather::Round;
use super::lane::{PAUSE_MAX, Trouble};
use super::lanes::Lanes;
use super::pace::{Backoff, Debt, WINDOW_BYTES_FIRST, Window};
use super::report::{self, LinkState};
use super::shipping::Failure;
use super::upstream::{Upstream, transaction_timeout};
use crate::broker::Shared;
use crate::catalog::Notes;
use crate::client::{ClientError, IDLE_TIME_MAX};
use crate::config::Uplink;
use crate::stats::{EventKind, wall_clock_ms};

/// Fewer failures in a row, as at a change of leader, are worth no event.
const FAILURES_QUIET: u32 = 4;
/// One fence may come from a late request of our own. Two within this time come from another box.
const FENCE_MEMORY: Duration = Duration::from_hours(1);
/// All uplinks together keep their rounds within this part of `limits.memory`.
const MEMORY_DIVISOR: usize = 16;
const ROUND_PARTITIONS_MAX: usize = 2000;
/// Of those that the cluster names, this many are tried.
const BROKERS_MAX: usize = 8;

/// A bad file, a wrong password or a missing right would be the same at the next.
fn is_of_one_broker(error: &ClientError) -> bool {
    use ClientError::{NeedsLogin, Protocol, Tls, Unsupported};
    error.is_retriable()
        || matches!(error, Tls { .. } | Protocol { .. } | NeedsLogin { .. } | Unsupported { .. })
}

pub struct Forwarder<'a> {
    pub shared: &'a Shared,
    pub desk: &'a Desk,
    pub uplink: Uplink,
    pub lanes: Lanes,
    pub window: Window,
    pub rounds: u64,
    /// Another box uses our id.
    pub has_twin: bool,
    settings: watch::Receiver<Uplink>,
    session: Option<Upstream>,
    /// As the cluster last named them, for when the bootstrap address is down.
    brokers: Vec<String>,
    /// Where the last try to connect succeeded, if it did.
    answered: Option<String>,
    /// Even with nothing to send: to show a bad setting, or to abort what a failure left open.
    must_connect: bool,
    outage: Option<Backoff>,
    last_fenced: Option<Instant>,
    last_used: Instant,
    /// When the last round began, if it left nothing to send.
    emptied: Option<Instant>,
    debt: Debt,
}

impl<'a> Forwarder<'a> {
    pub fn new(shared: &'a Shared, desk: &'a Desk, mut settings: watch::Receiver<Uplink>) -> Self {
        let (uplink, now) = (settings.borrow_and_update().clone(), Instant::now());
        let mut debt = Debt::none(now);
        debt.set_rate(uplink.rate, now);
        desk.report.lock().state = LinkState::Connecting;
        Forwarder {
            shared,
            desk,
            uplink,
            lanes: Lanes::default(),
            window: Window::default(),
            rounds: 0,
            has_twin: false,
            settings,
            session: None,
            brokers: Vec::new(),
            answered: None,
            must_connect: true,
            outage: None,
            last_fenced: None,
            last_used: now,
            emptied: None,
            debt,
        }
    }

    /// Returns once the uplink is removed, or its link is another.
    pub async fn run(mut self) {
        let (mut topics, mut settings) = (self.shared.changes(), self.settings.clone());
        topics.mark_changed();
        while self.follow(&mut topics) {
            let (now, mailbox) = (Instant::now(), self.lanes.mailbox.clone());
            self.lanes.review();
            let due = self.next_round(now);
            if due.is_some_and(|due| due <= now) {
                let outcome = self.step(now).await;
                self.conclude(outcome, now);
                continue;
            }
            self.session.take_if(|_| self.last_used + IDLE_TIME_MAX <= now);
            let idle = self.session.as_ref().map(|_| self.last_used + IDLE_TIME_MAX);
            let alarm = due.into_iter().chain(idle).min();
            // While a round waits for its time, further records make no difference.
            let wants_records = due.is_none_or(|due| due > self.earliest_round(now));
            tokio::select! {
                () = sleep_until(alarm.unwrap_or(now)), if alarm.is_some() => {}
                () = mailbox.wait(), if wants_records => {}
                () = self.desk.rung.notified() => {}
                _ = settings.changed() => {}
                _ = topics.changed() => topics.mark_changed(),
            }
        }
    }

    /// Takes in what has changed. Returns whether to go on.
    fn follow(&mut self, topics: &mut watch::Receiver<()>) -> bool {
        let (Ok(is_reloaded), now) = (self.settings.has_changed(), Instant::now()) else {
            return false;
        };
        if is_reloaded {
            let fresh = self.settings.borrow_and_update().clone();
            if fresh.link != self.uplink.link {
                return false;
            }
            self.debt.set_rate(fresh.rate, now);
            self.lanes.retry_now(now);
            self.outage.iter_mut().for_each(|outage| outage.due = now);
            self.uplink = fresh;
        }
        if topics.borrow_and_update().has_changed() || is_reloaded {
            self.lanes.follow(&self.uplink, &self.shared.catalog.load());
        }
        for (topic, partition, offsets) in std::mem::take(&mut *self.desk.skips.lock()) {
            self.lanes.skip(&topic, partition, offsets, now);
        }
        self.desk.report.lock().show_held(&self.lanes, now);
        true
    }

    fn earliest_round(&self, now: Instant) -> Instant {
        let lingered = self.emptied.map(|began| began + self.uplink.linger);
        let retried = self.outage.map(|outage| outage.due);
        lingered.into_iter().chain(retried).fold(self.debt.paid().max(now), Instant::max)
    }

    fn next_round(&self, now: Instant) -> Option<Instant> {
        match self.must_connect {
            true => Some(self.outage.map_or(now, |outage| outage.due)),
            false => self.lanes.next_due(now).map(|due| due.max(self.earliest_round(now))),
        }
    }

    async fn step(&mut self, now: Instant) -> Result<(), Failure> {
        self.save().await.map_err(Failure::Link)?;
        let mut upstream = match self.session.take() {
            Some(upstream) => upstream,
            None => self.connect().await.map_err(Failure::Link)?,
        };
        self.find_routes(&mut upstream, now).await?;
        if self.has_twin {
            return self.part_from_twin().await.map_err(Failure::Link);
        }
        self.must_connect = false;
        let outcome = match self.earliest_round(now) <= Instant::now() {
            true => self.make_round(&mut upstream, now).await,
            false => Ok(()),
        };
        self.save().await.map_err(Failure::Link)?;
        outcome.map(|()| (self.session, self.last_used) = (Some(upstream), Instant::now()))
    }

    /// Tries each broker in turn, while the failure is one that another may not have.
    async fn connect(&mut self) -> anyhow::Result<Upstream> {
        self.lanes.forget_routes();
        let (link, mut addresses, mut first_error) = (&self.uplink.link, Vec::new(), None);
        for known in
            self.answered.iter().chain(&link.bootstrap).chain(self.brokers.iter().take(BROKERS_MAX))
        {
            addresses.extend((!addresses.contains(known)).then(|| known.clone()));
        }
        for address in addresses {
            let names = (report::id_of(self.shared, &self.uplink), self.shared.cluster_id.as_str());
            match Upstream::open(&address, link, names, &mut self.brokers).await {
                Ok(upstream) => {
                    // The long pauses were for a link that was not there.
                    if self.answered.replace(address).is_none() {
                        self.outage.iter_mut().for_each(|outage| {
                            outage.failures = outage.failures.min(FAILURES_QUIET)
                        });
                    }
                    return Ok(upstream);
                }
                Err(error) if error.downcast_ref().is_some_and(is_of_one_broker) => {
                    first_error.get_or_insert(error);
                }
                Err(error) => {
                    first_error = Some(error);
                    break;
                }
            }
        }
        self.answered = None;
        Err(first_error.expect("an uplink has an address"))
    }

    async fn make_round(&mut self, upstream: &mut Upstream, now: Instant) -> Result<(), Failure> {
        self.rounds += 1;
        let (mut chosen, budget) = (self.lanes.choose(now), self.budget());
        let is_retry =
            chosen.first().is_some_and(|&(_, log)| self.lanes.lane(log).trouble.is_some());
        let is_crowded = chosen.len() > ROUND_PARTITIONS_MAX;
        chosen.truncate(ROUND_PARTITIONS_MAX);
        let mut reservation = self.shared.memory.reservation();
        let mut round = self.gather(&chosen, budget).await;
        reservation.grow(round.bytes);
        for (log, load) in round.loads.extract_if(.., |_, load| load.mark.is_none()) {
            let lane = self.lanes.lane(log);
            (lane.trouble, lane.is_behind) = (None, load.has_more);
        }
        if round.loads.is_empty() {
            return Ok(());
        }
        self.count_losses(&round).await.map_err(Failure::Link)?;
        let parcels = round.loads.values().flat_map(|load| &load.parcels);
        let (bytes, began) = (parcels.map(|(sent, _)| sent.bytes).sum(), Instant::now());
        self.debt.add(bytes, began);
        self.desk.report.lock().note_round(round.bytes >= budget);
        let outcome = self.ship(upstream, &mut round).await;
        if is_retry && outcome.is_err() {
            let ended = Instant::now();
            let cost = self.debt.paid().max(ended) - began;
            self.lanes.give_way(round.loads.keys().copied(), cost, ended);
        }
        match outcome {
            Err(Failure::Fenced(cause))
                if began.elapsed() >= transaction_timeout(&self.uplink.link) =>
            {
                self.window.note_failure();
                return Err(Failure::Link(anyhow!("a transaction took too long: {cause}")));
            }
            other => other?,
        }
        self.window.note_success(round.bytes, began.elapsed(), self.uplink.link.timeout);
        let has_more = round.bytes >= budget || round.loads.values().any(|load| load.has_more);
        // A retry has not looked at the healthy lanes.
        self.emptied = (!has_more && !is_crowded && !is_retry).then_some(began);
        Ok(())
    }

    fn budget(&self) -> usize {
        let config = self.shared.config.load();
        let share = config.limits.memory / MEMORY_DIVISOR / config.uplinks.len().max(1);
        // Clients that use up the memory must not stop the one thing that frees the disk.
        let room =
            if self.shared.memory.has_room() { share } else { share.min(WINDOW_BYTES_FIRST) };
        let second = self.uplink.rate.map_or(usize::MAX, |rate| rate as usize);
        self.window.bytes().min(room).min(second)
    }

    /// Before the round, so that no crash hides one.
    async fn count_losses(&mut self, round: &Round) -> anyhow::Result<()> {
        for (&log, (gap, why)) in
            round.loads.iter().filter_map(|(log, load)| Some((log, load.loss?)))
        {
            if self.lanes.lane(log).counted != Some(gap) {
                let count = move |notes: &mut Notes| notes.lose(gap.records(), wall_clock_ms());
                self.shared
                    .edit_notes(&self.uplink.name, count)
                    .await
                    .context("cannot count a loss")?;
                self.lanes.lane(log).counted = Some(gap);
                let topic = self.lanes.route(log.topic).name.clone();
                let message = format!("{gap} of {topic}-{} will never go, as {why}", log.partition);
                self.tell(EventKind::UplinkTrouble, message);
            }
        }
        Ok(())
    }

    async fn save(&mut self) -> anyhow::Result<()> {
        let marks = self.lanes.unsaved();
        if !marks.is_empty() {
            let name = self.uplink.name.as_str().into();
            self.shared.save_marks(&name, marks).await.context("cannot save its positions here")?;
            self.lanes.note_saved();
        }
        Ok(())
    }

    /// Takes an id of its own, and goes on from the positions that it knows to be its own.
    async fn part_from_twin(&mut self) -> anyhow::Result<()> {
        self.lanes.forget_upstream();
        self.save().await?;
        let (old, alias) = (report::id_of(self.shared, &self.uplink), fastrand::u32(..));
        let rename = move |notes: &mut Notes| notes.alias = Some((alias, wall_clock_ms()));
        self.shared
            .edit_notes(&self.uplink.name, rename)
            .await
            .context("cannot save its new id")?;
        let message = format!(
            "another box from the same image has used the id {old}, or this one was restored from a \
             backup; it goes on as {} from its own positions, so nothing is skipped, but records \
             that both had may arrive twice",
            report::id_of(self.shared, &self.uplink)
        );
        self.tell(EventKind::UplinkTrouble, message);
        (self.has_twin, self.last_fenced, self.must_connect) = (false, None, true);
        Ok(())
    }

    fn conclude(&mut self, outcome: Result<(), Failure>, began: Instant) {
        self.must_connect |= outcome.is_err();
        let cause = match outcome {
            Ok(()) | Err(Failure::Partitions) => return self.note_contact(began),
            Err(Failure::Link(error)) => report::in_config_terms(&format!("{error:#}")),
            Err(Failure::Fenced(cause)) => {
                let earlier = self.last_fenced.replace(began);
                self.has_twin |= earlier.is_some_and(|earlier| began - earlier < FENCE_MEMORY);
                let cause = format!("another producer has taken its id: {cause}");
                self.tell(EventKind::UplinkTrouble, &cause);
                cause
            }
        };
        let outage = Backoff::after(self.outage, PAUSE_MAX, Instant::now());
        if outage.failures >= FAILURES_QUIET {
            self.tell(EventKind::UplinkTrouble, &cause);
        }
        self.outage = Some(outage);
        self.desk.report.lock().note_outage(cause);
    }

    fn note_contact(&mut self, began: Instant) {
        if let Some(outage) = self.outage.take().filter(|outage| outage.failures >= FAILURES_QUIET)
        {
            let seconds = outage.since.elapsed().as_secs();
            self.tell(EventKind::Uplink, format_args!("it is up again after {seconds} s"));
        }
        self.desk.report.lock().note_contact();
        for (log, route, lane) in self.lanes.awake() {
            let is_news = |trouble: &&Trouble| {
                trouble.backoff.due > began && trouble.backoff.failures == FAILURES_QUIET
            };
            if let Some(trouble) = lane.trouble.as_ref().filter(is_news) {
                let message =
                    format!("{}-{} is held: {}", route.name, log.partition, trouble.cause);
                self.tell(EventKind::UplinkTrouble, message);
            }
        }
    }

    pub fn tell(&self, kind: EventKind, message: impl Display) {
        self.shared.stats[0].report(kind, format_args!("uplink {}: {message}", self.uplink.name));
    }
}
