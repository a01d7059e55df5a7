//! A made-up broker with something on every page, and a dashboard that polls it.

use crossterm::event::{Event as Input, KeyCode};
use jiff::tz::TimeZone;
use ratatui::Terminal;
use ratatui::backend::TestBackend;
use ratatui::layout::Size;

use crate::broker::ClientUsage;
use crate::group::*;
use crate::node::status::*;
use crate::record::Codec;
use crate::stats::{Counter, Event, EventKind, LatencySummary};
use crate::top::data::{Data, Update};
use crate::top::look::Look;
use crate::top::state::App;
use crate::top::tail::{Excerpt, Record};
use crate::top::views;

pub const NOW_MS: i64 = 1_900_000_000_000;
const LATENCY: LatencySummary = LatencySummary { count: 900, p50_us: 640, p99_us: 2560 };

pub fn sample(second: i64) -> Sample {
    let wave = 1.0 + (second % 20 - 10).abs() as f64 / 10.0;
    let kernel = KernelRates {
        writes: 900.0 * wave,
        written_bytes: 13e6 * wave,
        busy_percent: 20.0 * wave,
        queue_depth: 0.4 * wave,
        ..KernelRates::default()
    };
    let sync = LatencySummary { p99_us: (900.0 * wave) as u64, ..LATENCY };
    Sample {
        time_ms: NOW_MS + (second - 599) * 1000,
        bytes_in: 6e6 * wave,
        records_in: 24e3 * wave,
        bytes_out: 4e6 * wave,
        records_out: 16e3 * wave,
        requests: 800.0 * wave,
        produce: LATENCY,
        sync,
        rebalances: u64::from(second % 97 == 0),
        lag_records: second * 70,
        maps: 214,
        cpu_percent: vec![20.0 * wave, 40.0 * wave],
        disks: vec![DiskRates {
            number: 0,
            sync,
            own_writes: 450.0 * wave,
            own_bytes: 12e6 * wave,
            kernel: Some(kernel),
        }],
        ..Sample::default()
    }
}

pub fn event(kind: EventKind, message: &str, age_s: i64, count: u64) -> Event {
    Event { kind, message: message.into(), time_ms: NOW_MS - age_s * 1000, count }
}

pub fn copy(disk_number: usize, state: CopyState, end_offset: Option<i64>) -> CopyStatus {
    let disk = ["/var/lib/weirlog", "/mnt/b/weirlog", "/mnt/c/weirlog"][disk_number].into();
    let (size_bytes, complete) = (end_offset.map(|_| 36_000_000), state.is_in_sync());
    CopyStatus { disk, disk_number, state, end_offset, size_bytes, wanted: true, complete }
}

pub fn partition(topic: &str, index: i32) -> PartitionStatus {
    let load = f64::from(index % 7 + 1);
    PartitionStatus {
        topic: topic.into(),
        index,
        core: index as usize % 2,
        copies: vec![copy(0, CopyState::Leader, Some(50_000 + i64::from(index)))],
        end_offset: 50_000 + i64::from(index),
        size_bytes: 90_000_000 * load as u64,
        segments: 3,
        records_rate: 400.0 * load,
        bytes_rate: 1e5 * load,
        ..PartitionStatus::default()
    }
}

fn group(id: &str, mark: &str, is_stuck: bool) -> (GroupStatus, GroupReport) {
    let (id, protocol_type) = (format!("{id}{mark}"), CONSUMER_PROTOCOL.into());
    let member_id = |n: i32| format!("worker{mark}-{n}a2b3c4d-0000-4000-8000-000000000000");
    let member = |n| MemberReport {
        member_id: member_id(n),
        instance_id: None,
        client: Client {
            id: format!("worker{mark}"),
            host: "/10.0.0.7".into(),
            viewer: Default::default(),
        },
    };
    let partition = |index| {
        let stuck = is_stuck && index == 1;
        let lag = if stuck { 42_000 } else { 0 };
        PartitionReport {
            commit_interval_seconds: 5.0,
            topic: format!("orders{mark}"),
            partition: index,
            owner: Some(member_id(index % 2)),
            committed: Some(50_000 - lag),
            end_offset: 50_000,
            lag_records: Some(lag),
            lag_seconds: Some(lag as f64 / 400.0),
            produce_rate: 400.0,
            consume_rate: if stuck { 0.0 } else { 400.0 },
            catch_up_seconds: (!stuck).then_some(0.0),
            stuck,
            held_by: None,
            unread_expires_seconds: stuck.then_some(95.0),
            deleted_unread_records: if stuck { 310 } else { 0 },
        }
    };
    let rebalance = |(age_s, kind): (i64, _)| Rebalance {
        time_ms: NOW_MS - age_s * 1000,
        causes: vec![Cause { kind, subject: member_id(1), reason: None }],
        cause_count: 1,
        duration_ms: Some(3100),
        paused_ms: 48_000,
        moved: vec![Move {
            topic: "orders".into(),
            partition: 1,
            from: None,
            to: Some(member_id(1)),
        }],
        moved_count: 2,
    };
    let listing = Listing { id, kind: Kind::Classic, state: State::Stable, protocol_type };
    let lag_records = if is_stuck { 42_000 } else { 0 };
    let status = GroupStatus {
        listing: listing.clone(),
        members: 3,
        idle_members: 1,
        partitions: 3,
        stuck_partitions: is_stuck.into(),
        lag_records,
        lag_seconds: lag_records as f64 / 400.0,
        lag_trend: (0..60).map(|step| lag_records * step / 59).collect(),
        produce_rate: 1200.0,
        consume_rate: if is_stuck { 800.0 } else { 1200.0 },
        catch_up_seconds: (!is_stuck).then_some(0.0),
        unread_expires_seconds: is_stuck.then_some(95.0),
        expiring_partitions: is_stuck.into(),
        deleted_unread_records: if is_stuck { 310 } else { 0 },
        recent_rebalances: 2,
        diagnosis: if is_stuck { Diagnosis::Stuck(member_id(1)) } else { Diagnosis::KeepingUp },
    };
    let (roster, partitions) = ((0..3).map(member).collect(), (0..3).map(partition).collect());
    let rebalances =
        [(400, CauseKind::Joined), (120, CauseKind::MissedSession)].map(rebalance).into();
    (status, GroupReport { listing, members: 3, roster, partitions, rebalances })
}

fn client(id: String, serial: u64) -> ClientStatus {
    let usage = ClientUsage {
        serial,
        address: format!("10.0.0.{serial}:40100"),
        id,
        software: "librdkafka 2.12.0".into(),
        connected_ms: NOW_MS - 90_000,
        batches: 1000,
        records_in: 64_000,
        bytes_in: 16_000_000 * serial,
        codec: Some(Codec::Lz4),
        acks: Some(-1),
        skew_ms: Some((serial as i64 - 1) * -3_600_000),
        refusals: serial - 1,
        last_refusal: (serial > 1).then(|| "a batch is too large".into()),
        ..ClientUsage::default()
    };
    let (bytes_in_rate, requests_rate, batches_rate) = (3e6 * serial as f64, 180.0, 180.0);
    let (fetches_rate, bytes_out_rate) = (0.0, 0.0);
    ClientStatus {
        usage,
        shard: 0,
        requests_rate,
        batches_rate,
        bytes_in_rate,
        fetches_rate,
        bytes_out_rate,
    }
}

fn cleaner(mark: &str) -> CleanerStatus {
    let (topic, cause) = (format!("sensors{mark}").into(), format!("offset 7 is damaged{mark}"));
    let (done_bytes, total_bytes) = (74_000_000, 180_000_000);
    CleanerStatus {
        running: vec![CleanerRun { topic: "orders".into(), partition: 1, done_bytes, total_bytes }],
        queued: 2,
        dirty_bytes: 410_000_000,
        failing_partitions: 1,
        failing: vec![CleanerFailure { topic, partition: 0, cause }],
    }
}

/// The parts that hold no text of a client's.
fn host() -> Status {
    let shard = |core| ShardStatus {
        core,
        partitions: 3,
        connections: 4,
        cpu_percent: 38.0 * (core + 1) as f64,
        requests_rate: 760.0,
        bytes_in_rate: 5.7e6,
        bytes_out_rate: 3.8e6,
    };
    let api = |(name, requests_rate): (&str, f64)| {
        let (name, requests) = (name.into(), requests_rate as u64 * 600);
        ApiStatus { name, requests, errors: 2, requests_rate, errors_rate: 0.0, latency: LATENCY }
    };
    let mut status =
        Status { version: "1.2.3".into(), pid: 700, time_ms: NOW_MS, ..Status::default() };
    (status.uptime_s, status.surveyed_ms, status.io) = (93_000, NOW_MS, "io_uring".into());
    status.listeners = vec!["0.0.0.0:9092".parse().unwrap()];
    status.config.profile = "balanced".into();
    status.process = ProcessStatus {
        resident_bytes: 88_000_000,
        request_bytes: 2_000_000,
        memory_limit: 256_000_000,
        maps: 214,
        maps_max: 65_530,
        descriptors: 61,
        descriptors_max: 1024,
        connections: 8,
        connections_max: 10,
        clock_synchronised: true,
    };
    status.shards = (0..2).map(shard).collect();
    status.apis = [("Fetch", 300.0), ("Produce", 1200.0), ("Heartbeat", 2.0)].map(api).into();
    status.disks = vec![DiskStatus {
        number: Some(0),
        path: "/var/lib/weirlog".into(),
        device: Some("nvme0n1".into()),
        file_system: Some("ext4".into()),
        total_bytes: 500_000_000_000,
        free_bytes: 120_000_000_000,
        room_bytes: 119_000_000_000,
        full_in_s: Some(20_000),
        sync: LATENCY,
        ..DiskStatus::default()
    }];
    status.counters.insert(Counter::DroppedBytes.name().into(), 3_200_000_000);
    status.history = (0..600).map(sample).collect();
    status
}

/// `mark` is added to every text that a client can choose.
pub fn status(mark: &str) -> Status {
    let topic = |(name, load): (&str, f64)| TopicStatus {
        name: format!("{name}{mark}").into(),
        partitions: 3,
        records: 150_003,
        size_bytes: 540_000_000,
        records_rate: 2400.0 * load,
        bytes_rate: 6e5 * load,
        compression_ratio: Some(load),
        ..TopicStatus::default()
    };
    let advice = |severity, code: &str, finding: &str| Advice {
        code: code.into(),
        severity,
        finding: format!("{finding}{mark}"),
        evidence: format!("It has been so for 1m45s{mark}."),
        remedy: format!("Look at the client's log{mark}."),
    };
    let mut status = host();
    status.topics = [("orders", 1.0), ("sensors", 4.2)].map(topic).into();
    status.partitions = (0..3).map(|index| partition(&status.topics[0].name, index)).collect();
    (status.groups, status.group_details) =
        [group("archive", mark, false), group("billing", mark, true)].into_iter().unzip();
    status.clients = vec![client(format!("till{mark}"), 1), client(format!("gateway{mark}"), 2)];
    status.cleaner = cleaner(mark);
    status.totals = Totals {
        stored_bytes: 1_080_000_000,
        lag_records: 42_000,
        lag_seconds: 105.0,
        most_lagging: Some(format!("billing{mark}")),
        ..Totals::default()
    };
    status.advice = vec![
        advice(Severity::Critical, "stuck", "Group billing is stuck on orders-1"),
        advice(Severity::Hint, "small_batches", "Client till sends small batches"),
    ];
    status.events = vec![
        event(EventKind::Topic, &format!("topic orders{mark} was created"), 500, 1),
        event(EventKind::Refused, &format!("gateway{mark}: a batch is too large"), 30, 4),
    ];
    status
}

pub struct Rig {
    pub app: App,
    pub broker: Status,
    pub value: Vec<u8>,
    pub look: Look,
    pub terminal: Terminal<TestBackend>,
}

impl Rig {
    pub fn new(broker: Status, width: u16, height: u16) -> Rig {
        let mut rig = Rig {
            app: App::new(Data::new(TimeZone::UTC), Size { width, height }),
            broker,
            value: br#"{"item":"flour","kilos":25}"#.into(),
            look: Look { has_colour: true, is_console: false },
            terminal: Terminal::new(TestBackend::new(width, height)).unwrap(),
        };
        rig.poll();
        rig
    }

    /// Answers with no more than the dashboard asks for, and draws.
    pub fn poll(&mut self) -> &mut Rig {
        let (scope, mut status) = (self.app.scope(), self.broker.clone());
        status.topics.retain(|_| scope.topics);
        status.groups.retain(|_| scope.groups);
        status.clients.retain(|_| scope.clients);
        status.partitions.retain(|partition| scope.partitions_of.includes(&partition.topic));
        status.group_details.retain(|group| scope.details_of.includes(&group.listing.id));
        self.app.update(Update::Status(scope, Box::new(status)));
        if self.app.shows_week() && self.app.figures.shown().week.is_none() {
            let mark = self.broker.config.error.as_deref().unwrap_or_default();
            self.app.update(Update::Week(Ok(super::week::points(mark))));
        }
        if let Some(source) = self.app.source() {
            let value = Excerpt::new(&self.value, usize::MAX);
            let record = |offset| Record {
                offset,
                time_ms: NOW_MS,
                key: Some(Excerpt::new(&self.value[2..6], usize::MAX)),
                value: Some(value.clone()),
                headers: vec![(Excerpt::new(b"trace", 5), Some(Excerpt::new(&self.value, 8)))],
            };
            let records = (source.target.from.unwrap_or(49_997)..).take(3).map(record).collect();
            self.app.update(Update::Records(source.target, Ok(records)));
        }
        self.draw()
    }

    pub fn draw(&mut self) -> &mut Rig {
        let Rig { app, look, terminal, .. } = self;
        terminal.draw(|frame| views::draw(app, *look, frame.buffer_mut())).unwrap();
        self
    }

    /// Types `keys`, with a newline for Enter, and polls until the scope stays the same.
    pub fn press(&mut self, keys: &str) -> &mut Rig {
        for key in keys.chars() {
            let code = match key {
                '\n' => KeyCode::Enter,
                '\t' => KeyCode::Tab,
                '\x1b' => KeyCode::Esc,
                '↓' => KeyCode::Down,
                '→' => KeyCode::Right,
                '⇟' => KeyCode::PageDown,
                other => KeyCode::Char(other),
            };
            self.app.handle(Input::Key(code.into()));
            let asked = self.app.scope();
            if self.poll().app.scope() != asked {
                self.poll();
            }
        }
        self
    }

    pub fn screen(&self) -> String {
        self.terminal.backend().to_string()
    }

    pub fn selected_row(&self) -> String {
        let screen = self.screen();
        screen.lines().find(|line| line.contains("│›")).expect("no row is selected").to_owned()
    }
}
