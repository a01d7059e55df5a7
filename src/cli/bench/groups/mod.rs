//! The benchmarks of consumer groups. Each makes its own topic and groups, and deletes them.

mod crowd;
mod first_record;
mod load;

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use clap::value_parser;

use super::readings::{self, Metric, Reading};
use super::usage;
use super::workload::run_time;
use crate::cli::args::BrokerArgs;
use crate::client::{Client, NewTopic};

/// Of the topic, all of which each member is given and commits.
const PARTITIONS: i32 = 4;
/// Long enough for a slow broker to let a whole crowd join.
const SESSION_TIMEOUT: Duration = Duration::from_secs(300);

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Benchmark {
    Commits,
    Heartbeats,
    FirstRecord,
}

impl Benchmark {
    pub fn name(self) -> &'static str {
        match self {
            Benchmark::Commits => "commits",
            Benchmark::Heartbeats => "heartbeats",
            Benchmark::FirstRecord => "first-record",
        }
    }

    pub fn default_groups(self) -> u32 {
        match self {
            Benchmark::Commits => 200,
            Benchmark::Heartbeats => 1000,
            Benchmark::FirstRecord => 3,
        }
    }
}

#[derive(clap::Args)]
pub struct Args {
    /// How many groups [default: 200 commit, 1000 heartbeat, 3 of each protocol wait for a record]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=10_000))]
    groups: Option<u32>,
    /// The length of each timed load. Paced heartbeats take at least 6s
    #[arg(short, long, value_name = "DURATION", default_value = "10s", value_parser = run_time)]
    duration: Duration,
    /// The same requests before it, not counted
    #[arg(long, value_name = "DURATION", default_value = "1s", value_parser = run_time)]
    warm_up: Duration,
    #[command(flatten)]
    broker: BrokerArgs,
    /// The broker's process, to report its CPU time
    #[arg(long, value_parser = value_parser!(i32).range(1..))]
    pid: Option<i32>,
    /// Print the figures as JSON
    #[arg(long)]
    json: bool,
}

pub async fn bench(benchmark: Benchmark, args: &Args) -> Result<()> {
    args.pid.map(usage::cpu).transpose()?;
    let plan = Plan {
        benchmark,
        broker: &args.broker,
        broker_pid: args.pid,
        groups: args.groups.unwrap_or(benchmark.default_groups()),
        warm_up: args.warm_up,
        timed: args.duration,
    };
    readings::print(benchmark.name(), &plan.run().await?, args.json)
}

pub struct Plan<'a> {
    pub benchmark: Benchmark,
    pub broker: &'a BrokerArgs,
    pub broker_pid: Option<i32>,
    pub groups: u32,
    pub warm_up: Duration,
    pub timed: Duration,
}

impl Plan<'_> {
    pub async fn run(&self) -> Result<Vec<Reading>> {
        let name = super::topic_name(self.benchmark.name());
        let mut client = self.broker.connect().await?;
        let settings = BTreeMap::new();
        let new = NewTopic { name: &name, partitions: PARTITIONS, replication_factor: 1, settings };
        let mut topic = client.create_topic(&new).await?;
        let outcome = match self.benchmark {
            Benchmark::FirstRecord => first_record::run(self, &mut client, &mut topic).await,
            Benchmark::Commits | Benchmark::Heartbeats => {
                crowd::run(self, &mut client, &name).await
            }
        };
        super::delete_topic(&mut client, &name).await;
        outcome
    }
}

fn group_name(topic: &str) -> String {
    format!("{topic}-{:016x}", fastrand::u64(..))
}

/// A broker may already have dropped a group that holds nothing.
async fn delete_group(client: &mut Client, group: &str) -> Result<()> {
    match client.delete_group(group).await {
        Err(error) if error.code() == Some(kafka_protocol::ResponseError::GroupIdNotFound) => {
            Ok(())
        }
        other => Ok(other?),
    }
}
