//! An uplink as an operator sees it.

use std::cmp::Reverse;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::Desk;
use super::lane::{Gap, Sent};
use super::lanes::Lanes;
use crate::broker::{Shared, hold_at};
use crate::config::Uplink;
use crate::log::LogId;
use crate::stats::{Pace, wall_clock_ms};

/// Of the partitions that are held, and of the topics with a backlog.
const LISTED_MAX: usize = 100;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LinkState {
    #[default]
    Connecting,
    /// Its last exchange succeeded.
    Up,
    Down,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct UplinkStatus {
    pub name: String,
    pub bootstrap: String,
    /// Its transactional id and its group upstream. At least once, it has neither.
    pub id: Option<String>,
    pub state: LinkState,
    pub down_seconds: f64,
    pub topics: usize,
    pub partitions: usize,
    pub backlog_records: u64,
    /// As stored.
    pub backlog_bytes: u64,
    /// How long its oldest record has waited.
    pub backlog_seconds: f64,
    /// `None` unless the backlog shrinks.
    pub drain_seconds: Option<f64>,
    /// In stored bytes: what producers add, and what it forwards.
    pub in_rate: f64,
    pub out_rate: f64,
    pub rate_limit: Option<u64>,
    /// These three are since the start. The bytes are as sent.
    pub sent_records: u64,
    pub sent_bytes: u64,
    pub restamped_records: u64,
    /// Ever: dropped from a full disk, deleted with their topic, damaged, or skipped on request.
    pub lost_records: u64,
    /// Ever: deleted while their disk could not tell how many records had not gone.
    pub lost_partitions: u64,
    pub lost_ms: Option<i64>,
    /// When it found that another box used its id.
    pub twin_ms: Option<i64>,
    pub last_error: Option<String>,
    pub last_error_ms: Option<i64>,
    pub held_partitions: usize,
    /// Those that are refused first.
    pub held: Vec<HeldPartition>,
    /// The largest first.
    pub backlogs: Vec<TopicBacklog>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HeldPartition {
    pub topic: Arc<str>,
    pub partition: i32,
    pub cause: String,
    /// It will not pass by itself.
    pub is_refused: bool,
    /// It cannot be read on this box.
    pub is_local: bool,
    /// What a skip would give up: the one record that is refused, or those that are damaged.
    pub refused_offset: Option<i64>,
    pub refused_records: u64,
    pub since_ms: i64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TopicBacklog {
    pub topic: Arc<str>,
    pub records: u64,
    pub bytes: u64,
    pub seconds: f64,
}

impl UplinkStatus {
    /// To follow the number of lost records.
    pub fn uncounted(&self) -> String {
        match self.lost_partitions {
            0 => String::new(),
            count => format!(" and any backlog in {count} unreadable partition(s)"),
        }
    }

    /// In one word.
    pub fn condition(&self) -> &'static str {
        match self.state {
            LinkState::Connecting => "connecting",
            LinkState::Down => "down",
            LinkState::Up if self.held_partitions > 0 => "held",
            LinkState::Up => "up",
        }
    }
}

/// What only the forwarder knows.
#[derive(Clone, Default)]
pub(super) struct Report {
    pub state: LinkState,
    pub held: Vec<HeldPartition>,
    held_partitions: usize,
    down_since: Option<Instant>,
    last_error: Option<(String, i64)>,
    sent_records: u64,
    sent_bytes: u64,
    restamped_records: u64,
    stored_bytes: i64,
    pace: Pace,
    is_draining: bool,
    /// Where the time of `pace` begins.
    first_round: Option<Instant>,
}

impl Report {
    pub fn note_outage(&mut self, cause: String) {
        self.down_since.get_or_insert_with(Instant::now);
        self.is_draining = false;
        (self.state, self.last_error) = (LinkState::Down, Some((cause, wall_clock_ms())));
    }

    pub fn note_contact(&mut self) {
        (self.state, self.down_since) = (LinkState::Up, None);
    }

    /// The rate at which a backlog drains has nothing to do with the time before it.
    pub fn note_round(&mut self, is_full: bool) {
        if !std::mem::replace(&mut self.is_draining, is_full) && is_full {
            self.pace = Pace::default();
        }
        self.first_round.get_or_insert_with(Instant::now);
        if self.pace.per_second(self.now_ms()) == 0.0 {
            self.pace.note(self.now_ms(), self.stored_bytes);
        }
    }

    pub fn note_arrival<'a>(
        &mut self,
        batches: impl Iterator<Item = &'a Sent>,
        stored_bytes: usize,
    ) {
        for sent in batches {
            self.sent_records += sent.records as u64;
            self.sent_bytes += sent.bytes as u64;
            self.restamped_records += sent.restamped as u64;
        }
        self.stored_bytes += stored_bytes as i64;
        self.pace.note(self.now_ms(), self.stored_bytes);
    }

    fn now_ms(&self) -> i64 {
        self.first_round.map_or(0, |first| first.elapsed().as_millis() as i64)
    }

    pub fn show_held(&mut self, lanes: &Lanes, now: Instant) {
        let held = lanes
            .awake()
            .filter_map(|(log, route, lane)| Some((log, route, lane.trouble.as_ref()?)));
        let (mut held, wall_ms) = (Vec::from_iter(held), wall_clock_ms());
        held.sort_by_key(|(.., trouble)| (trouble.culprit.is_none(), !trouble.is_refusal));
        self.held_partitions = held.len();
        let listed = held.into_iter().take(LISTED_MAX).map(|(log, route, trouble)| HeldPartition {
            topic: route.name.clone(),
            partition: log.partition,
            cause: in_config_terms(&trouble.cause),
            is_refused: trouble.is_refusal,
            refused_offset: trouble.culprit.map(|gap| gap.first),
            refused_records: trouble.culprit.map_or(0, Gap::records),
            is_local: trouble.is_local,
            since_ms: wall_ms - (now - trouble.backoff.since).as_millis() as i64,
        });
        self.held = listed.collect();
        if let Some(first) = self.held.first().filter(|_| self.state != LinkState::Down)
            && self.last_error.as_ref().is_none_or(|(last, _)| *last != first.cause)
        {
            self.last_error = Some((first.cause.clone(), wall_ms));
        }
    }
}

/// A box that is wiped has a new cluster id, and so starts afresh.
pub(super) fn id_of(shared: &Shared, uplink: &Uplink) -> String {
    let alias = shared.catalog.load().uplinks().notes(&uplink.name).alias;
    let alias = alias.map(|(alias, _)| format!("-{alias:08x}")).unwrap_or_default();
    format!("weirlog-{}-{}{alias}", uplink.name, shared.cluster_id)
}

/// The client's advice names the flags of commands.
pub(super) fn in_config_terms(message: &str) -> String {
    let words = [("--tls-", "tls_"), ("--tls", "tls"), ("--user", "user"), ("--sasl", "sasl")];
    let message = message.replace("pass --", "set --");
    words.into_iter().fold(message, |message, (flag, key)| message.replace(flag, key))
}

pub(super) async fn status(shared: &Shared, uplink: &Uplink, desk: &Desk) -> UplinkStatus {
    let catalog = shared.catalog.load_full();
    let topics = Vec::from_iter(catalog.topics().filter(|topic| topic.goes_by(uplink)));
    let logs = topics.iter().flat_map(|topic| {
        (0..topic.partition_count()).map(|partition| LogId { topic: topic.id, partition })
    });
    let ask =
        |log: LogId| (log, hold_at(catalog.uplinks().mark(&uplink.name, log.topic, log.partition)));
    let mut found = shared.backlogs(logs.map(ask).collect()).await.into_iter();
    let (partitions, mut in_rate, mut backlogs) = (found.len(), 0.0, Vec::new());
    for topic in &topics {
        let mut sum = TopicBacklog { topic: topic.name.clone(), ..TopicBacklog::default() };
        // One that cannot be read shows as held.
        for one in found.by_ref().take(topic.partitions.len()).flatten() {
            (sum.records, sum.bytes) = (sum.records + one.records, sum.bytes + one.bytes);
            sum.seconds = sum.seconds.max(one.age_ms as f64 / 1000.0);
            in_rate += one.bytes_per_second;
        }
        backlogs.extend((sum.records > 0).then_some(sum));
    }
    backlogs.sort_by_key(|backlog| Reverse(backlog.bytes));
    let (report, notes) = (desk.report.lock().clone(), catalog.uplinks().notes(&uplink.name));
    let is_up = report.state == LinkState::Up;
    let out_rate = if is_up { report.pace.per_second(report.now_ms()) } else { 0.0 };
    let backlog_bytes = backlogs.iter().map(|backlog| backlog.bytes).sum();
    let (last_error, last_error_ms) = report.last_error.unzip();
    UplinkStatus {
        name: uplink.name.clone(),
        bootstrap: uplink.link.bootstrap.join(","),
        id: uplink.link.exactly_once.then(|| id_of(shared, uplink)),
        state: report.state,
        down_seconds: report.down_since.map_or(0.0, |since| since.elapsed().as_secs_f64()),
        topics: topics.len(),
        partitions,
        backlog_records: backlogs.iter().map(|backlog| backlog.records).sum(),
        backlog_bytes,
        backlog_seconds: backlogs.iter().map(|backlog| backlog.seconds).fold(0.0, f64::max),
        drain_seconds: match backlog_bytes {
            0 => Some(0.0),
            bytes => (out_rate > in_rate).then(|| bytes as f64 / (out_rate - in_rate)),
        },
        in_rate,
        out_rate,
        rate_limit: uplink.rate,
        sent_records: report.sent_records,
        sent_bytes: report.sent_bytes,
        restamped_records: report.restamped_records,
        lost_records: notes.lost_records,
        lost_partitions: notes.lost_partitions,
        lost_ms: (notes.lost_records + notes.lost_partitions > 0).then_some(notes.lost_ms),
        twin_ms: notes.alias.map(|(_, time_ms)| time_ms),
        last_error,
        last_error_ms,
        held_partitions: report.held_partitions,
        held: report.held,
        backlogs: backlogs.into_iter().take(LISTED_MAX).collect(),
    }
}
