//! `weirlog bench`: a load generator for any Kafka broker, light enough to saturate one.

mod admin;
mod bystander;
mod compaction;
mod compare;
mod engine;
mod frames;
mod groups;
mod link;
mod meter;
mod payload;
mod reader;
mod readings;
mod report;
mod socket;
mod target;
mod transactions;
mod usage;
mod workload;
mod writer;

use std::io::{self, Write};
use std::time::Duration;

use anyhow::Result;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use super::args::{self, BrokerArgs};
use super::interrupt;
use crate::client::Client;
use groups::Benchmark;
use target::Target;
use workload::{Changes, Length, Preset, run_time};

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Args {
    #[command(subcommand)]
    command: Option<Command>,
    /// The workload to start from
    #[arg(default_value = "stream", ignore_case = true)]
    workload: Preset,
    #[command(flatten)]
    broker: BrokerArgs,
    /// The length of the timed part
    #[arg(short, long, value_name = "DURATION", default_value = "10s", value_parser = run_time)]
    duration: Duration,
    /// The same load before it, not counted
    #[arg(long, value_name = "DURATION", default_value = "1s", value_parser = run_time)]
    warm_up: Duration,
    /// End early after writing this much, of which the warm-up takes at most a quarter
    #[arg(long, value_name = "SIZE", default_value = "8GiB", value_parser = args::size)]
    max_bytes: u64,
    /// The broker's process, to report its CPU time and memory
    #[arg(long, value_parser = clap::value_parser!(i32).range(1..))]
    pid: Option<i32>,
    /// Name the topic, which must not exist yet, and keep it afterwards
    #[arg(long, value_name = "NAME")]
    topic: Option<String>,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    changes: Changes,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Time new groups of each protocol from their start to their first record
    FirstRecord(groups::Args),
    /// Have many groups commit offsets, each as fast as it is answered
    Commits(groups::Args),
    /// Have many groups heartbeat, flat out and then every 3 s
    Heartbeats(groups::Args),
    /// Time the compaction of a large log, and a light producer beside it
    ///
    /// Kafka's cleaner first sleeps for up to 15 s, unless its log.cleaner.backoff.ms is lowered.
    Compaction(compaction::Args),
    /// Have producers commit small transactions, each as fast as it is answered
    Transactions(transactions::Args),
    /// Time the creation and deletion of a topic, metadata, offset lookups and a group's description
    Admin(admin::Args),
    /// Run the workloads against weirlog and Apache Kafka in turn, and print the ratios
    Compare(compare::Args),
    /// Have many MQTT clients publish to weirlog and to Mosquitto in turn, and print the ratios
    Mqtt(compare::mqtt::Args),
}

pub fn run(args: Args) -> Result<()> {
    interrupt::watch(&[SIGINT, SIGTERM, SIGHUP])?;
    // `fleet` needs about as many descriptors as the usual soft limit allows.
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files })?;
    let groups = |benchmark, args| super::runtime()?.block_on(groups::bench(benchmark, args));
    match &args.command {
        Some(Command::FirstRecord(args)) => groups(Benchmark::FirstRecord, args),
        Some(Command::Commits(args)) => groups(Benchmark::Commits, args),
        Some(Command::Heartbeats(args)) => groups(Benchmark::Heartbeats, args),
        Some(Command::Compaction(args)) => super::runtime()?.block_on(compaction::bench(args)),
        Some(Command::Transactions(args)) => super::runtime()?.block_on(transactions::bench(args)),
        Some(Command::Admin(args)) => super::runtime()?.block_on(admin::bench(args)),
        Some(Command::Compare(args)) => compare::run(args),
        Some(Command::Mqtt(args)) => compare::mqtt::run(args),
        None => super::runtime()?.block_on(bench(&args)),
    }
}

async fn bench(args: &Args) -> Result<()> {
    let workload = args.changes.apply(args.workload.workload())?;
    let length = Length::new(args.warm_up, args.duration, args.max_bytes);
    args.pid.map(usage::cpu).transpose()?;
    let name = args.topic.clone().unwrap_or_else(|| topic_name(&args.workload.name()));
    let mut target = Target::create(&args.broker, &name, workload, args.pid).await?;

    let outcome = async {
        target.prepare().await?;
        target.run(length).await
    };
    let outcome = outcome.await;
    if args.topic.is_none()
        && let Err(error) = target.delete().await
    {
        super::note(format_args!("Topic {name} is left behind: {error:#}"));
    }
    let report = outcome?;
    let text = if args.json { serde_json::to_string(&report)? + "\n" } else { report.to_string() };
    Ok(io::stdout().write_all(text.as_bytes())?)
}

async fn delete_topic(client: &mut Client, name: &str) {
    if let Err(error) = client.delete_topic(name).await {
        super::note(format_args!("Topic {name} is left behind: {error:#}"));
    }
}

fn topic_name(workload: &str) -> String {
    format!("weirlog-bench-{workload}-{:08x}", fastrand::u32(..))
}
