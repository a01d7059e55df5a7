//! The time to compact a log, and what that does to a producer beside it. It sees the broker only
//! as a client does. Each run makes its own two topics, and deletes them.

mod history;

use std::collections::BTreeMap;
use std::ops::{ControlFlow, Range};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::value_parser;
use jiff::Timestamp;

use super::bystander::{Bystander, quiet_p99};
use super::readings::{self, Metric, Reading};
use super::workload::run_time;
use super::{delete_topic, interrupt, topic_name, usage};
use crate::cli::args::BrokerArgs;
use crate::client::{Client, ClientError, Mode, NewTopic, Topic, fetch_request};
use crate::record::{self, Header, Record};
use history::History;
pub use history::Size;

const SECONDS: Metric = Metric::new("seconds", "`compaction` time, s");
const P99: Metric = Metric::new("p99_ms", "`compaction` produce p99 meanwhile, ms");
const QUIET_P99: Metric = Metric::new("quiet_p99_ms", "`compaction` produce p99 without it, ms");
const PEAK: Metric = Metric::new("peak_resident_mib", "`compaction` peak resident MiB");

/// The same on every broker. With no dirty ratio, one that needs several passes makes them all.
const SETTINGS: [(&str, &str); 4] = [
    ("cleanup.policy", "delete"),
    ("retention.ms", "-1"),
    ("segment.bytes", "268435456"),
    ("min.cleanable.dirty.ratio", "0"),
];
/// Kafka applies a topic's new setting a moment after it has answered.
const SETTING_DELAY: Duration = Duration::from_millis(500);
const LOOK_INTERVAL: Duration = Duration::from_millis(25);
const COMPACTION_TIME_MAX: Duration = Duration::from_secs(3600);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    size: Size,
    /// How long the paced producer is timed without compaction
    #[arg(short, long, value_name = "DURATION", default_value = "10s", value_parser = run_time)]
    duration: Duration,
    #[command(flatten)]
    broker: BrokerArgs,
    /// The broker's process, to report its memory
    #[arg(long, value_parser = value_parser!(i32).range(1..))]
    pid: Option<i32>,
    /// Print the figures as JSON
    #[arg(long)]
    json: bool,
}

pub async fn bench(args: &Args) -> Result<()> {
    args.pid.map(usage::cpu).transpose()?;
    let plan =
        Plan { broker: &args.broker, broker_pid: args.pid, size: args.size, quiet: args.duration };
    readings::print("compaction", &plan.run(|| Ok(())).await?, args.json)
}

pub struct Plan<'a> {
    pub broker: &'a BrokerArgs,
    pub broker_pid: Option<i32>,
    pub size: Size,
    /// How long the paced producer is timed without compaction.
    pub quiet: Duration,
}

impl Plan<'_> {
    /// `once_loaded` is called before anything is timed.
    pub async fn run(&self, once_loaded: impl FnOnce() -> Result<()>) -> Result<Vec<Reading>> {
        self.size.check()?;
        let mut client = self.broker.connect().await?;
        let mut created = Vec::new();
        let outcome = async {
            for (name, settings) in [("compaction", &SETTINGS[..]), ("bystander", &[])] {
                let settings =
                    settings.iter().map(|&(name, to)| (name.into(), to.into())).collect();
                let name = &topic_name(name);
                let new = NewTopic { name, partitions: 1, replication_factor: 1, settings };
                created.push(client.create_topic(&new).await?);
            }
            let history = History::new(&self.size);
            let log = Log { client: &mut client, topic: created[0].clone(), history: &history };
            self.measure(log, &created[1], once_loaded).await
        };
        let outcome = outcome.await;
        for topic in created {
            delete_topic(&mut client, &topic.name).await;
        }
        outcome
    }

    async fn measure(
        &self,
        mut log: Log<'_>,
        other: &Topic,
        once_loaded: impl FnOnce() -> Result<()>,
    ) -> Result<Vec<Reading>> {
        log.load().await?;
        once_loaded()?;
        let quiet_p99 = quiet_p99(self.broker, other, self.quiet).await?;

        let (bystander, started) = (Bystander::start(self.broker, other), Instant::now());
        log.set("cleanup.policy", Some("compact")).await?;
        log.await_compaction().await?;
        let seconds = started.elapsed().as_secs_f64();
        let mut figures =
            vec![(SECONDS, seconds), (P99, bystander.finish()?), (QUIET_P99, quiet_p99)];
        if let Some(pid) = self.broker_pid {
            figures.push((PEAK, usage::peak_resident_mib(pid)?));
        }
        log.verify().await?;
        Ok(figures.into_iter().map(|(metric, value)| Reading::new(metric, value)).collect())
    }
}

struct Log<'a> {
    client: &'a mut Client,
    topic: Topic,
    history: &'a History,
}

impl Log<'_> {
    /// Leaves all but the last record in closed segments, since Kafka compacts no others.
    async fn load(&mut self) -> Result<()> {
        for offsets in self.history.batches() {
            self.write(offsets).await?;
        }
        self.set("segment.ms", Some("1")).await?;
        tokio::time::sleep(SETTING_DELAY).await;
        self.write(self.history.end() - 1..self.history.end()).await?;
        self.set("segment.ms", None).await
    }

    async fn write(&mut self, offsets: Range<i64>) -> Result<()> {
        interrupt::check()?;
        let batch = self.history.batch(offsets.clone(), Timestamp::now().as_millisecond());
        let stored = self.client.produce(&mut self.topic, BTreeMap::from([(0, batch)])).await?;
        ensure!(stored[&0] == offsets.start, "a batch was stored twice");
        Ok(())
    }

    async fn set(&mut self, name: &str, value: Option<&str>) -> Result<()> {
        let changes = BTreeMap::from([(name.into(), value.map(Into::into))]);
        Ok(self.client.alter_settings(&self.topic.name, &changes, Mode::Apply).await?)
    }

    /// Reading the whole log again and again would slow the broker, so this watches a sample.
    async fn await_compaction(&mut self) -> Result<()> {
        let started = Instant::now();
        for witness in self.history.witnesses() {
            while self.holds(witness).await? {
                ensure!(started.elapsed() < COMPACTION_TIME_MAX, "an hour did not compact the log");
                tokio::time::sleep(LOOK_INTERVAL).await;
            }
        }
        Ok(())
    }

    async fn holds(&mut self, offset: i64) -> Result<bool> {
        let mut is_held = false;
        self.read(offset, 1, |record| is_held |= record.offset == offset).await?;
        Ok(is_held)
    }

    /// The log must hold exactly the latest record of each key.
    async fn verify(&mut self) -> Result<()> {
        let history = self.history;
        let (mut survivors, mut position, mut is_right) = (history.survivors(), 0, true);
        while position < history.end() {
            let check = |record: Record| {
                is_right &= survivors.next() == Some(record.offset)
                    && record.key == Some(&history.key(record.offset))
                    && record.value == Some(history.value(record.offset));
            };
            let next = self.read(position, i32::MAX, check).await?;
            ensure!(is_right, "offsets {position} to {next} are not the latest of their keys");
            position = next;
        }
        ensure!(survivors.next().is_none(), "the compacted log has lost its last records");
        Ok(())
    }

    /// One fetch, of at least a batch. Returns the offset to go on from.
    async fn read(&mut self, offset: i64, bytes: i32, mut each: impl FnMut(Record)) -> Result<i64> {
        interrupt::check()?;
        let request = fetch_request(&self.topic, [(0, offset)].into_iter(), Duration::ZERO);
        let reply =
            self.client.call(self.topic.leader(0)?, |_| request.with_max_bytes(bytes)).await?;
        let data = reply.responses.into_iter().flat_map(|topic| topic.partitions).next();
        let data = data.context("a fetch was answered without its partition")?;
        ClientError::check(data.error_code, None, || format!("read {}", self.topic.describe(0)))?;
        let mut next = offset;
        for batch in record::batches(&data.records.unwrap_or_default()) {
            next = Header::parse(batch).map_or(next, Header::next_offset);
            record::for_each_record(batch, |record| {
                each(record);
                ControlFlow::Continue(())
            })?;
        }
        ensure!(next > offset, "a fetch at offset {offset} returned nothing");
        Ok(next)
    }
}
