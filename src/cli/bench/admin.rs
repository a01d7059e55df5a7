//! The times of the requests that tools and starting clients make, for a topic of a given size.
//! Each run makes its own topic and group, and deletes them.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::value_parser;

use super::readings::{self, Metric, Reading};
use super::report::median;
use super::{delete_topic, interrupt, topic_name};
use crate::cli::args::BrokerArgs;
use crate::client::{Client, NewTopic, Offsets, Position, Topic};
use crate::record::{Builder, Codec};

const CREATE: Metric = Metric::new("create_ms", "create the topic, until all of it is served, ms");
const FIRST_WRITE: Metric = Metric::new("first_write_ms", "first write to each partition, ms");
const METADATA: Metric = Metric::new("metadata_ms", "metadata, ms");
const ENDS: Metric = Metric::new("end_offsets_ms", "end offsets, ms");
const BY_TIME: Metric = Metric::new("offsets_by_time_ms", "offsets by time, ms");
const COMMIT: Metric = Metric::new("commit_ms", "commit an offset for each, ms");
const DESCRIBE: Metric = Metric::new("describe_group_ms", "describe the group and its offsets, ms");
const DELETE: Metric = Metric::new("delete_ms", "delete the topic, ms");

const RECORDS: i64 = 10;
/// Partitions in one Produce.
const WRITTEN_AT_ONCE: usize = 5000;
/// A request that can be repeated is, for this long and at least three times.
const REPEAT_TIME: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub struct Args {
    /// The size of the topic
    #[arg(long, value_name = "N", default_value = "1000", value_parser = value_parser!(i32).range(1..=10_000))]
    partitions: i32,
    #[command(flatten)]
    broker: BrokerArgs,
    /// Print the figures as JSON
    #[arg(long)]
    json: bool,
}

pub async fn bench(args: &Args) -> Result<()> {
    readings::print("admin", &run(&args.broker, args.partitions).await?, args.json)
}

pub async fn run(broker: &BrokerArgs, partitions: i32) -> Result<Vec<Reading>> {
    let (mut client, name) = (broker.connect().await?, &topic_name("admin"));
    let new = NewTopic { name, partitions, replication_factor: 1, settings: BTreeMap::new() };
    let started = Instant::now();
    let mut topic = client.create_topic(&new).await?;
    let outcome = measure(&mut client, &mut topic, partitions, started).await;
    let started = Instant::now();
    delete_topic(&mut client, name).await;
    let deletion = Reading::new(DELETE, ms_since(started));
    Ok(outcome?.into_iter().chain([deletion]).collect())
}

async fn measure(
    client: &mut Client,
    topic: &mut Topic,
    partitions: i32,
    created: Instant,
) -> Result<Vec<Reading>> {
    let (name, all) = (topic.name.to_string(), 0..partitions);
    client.list_offsets(topic, all.clone(), Position::Latest).await?;
    let mut readings = vec![Reading::new(CREATE, ms_since(created))];

    let (mut builder, first_ms) =
        (Builder::new(Codec::None), jiff::Timestamp::now().as_millisecond());
    (0..RECORDS).for_each(|at| builder.push(first_ms + at, None, Some(b"value"), &[]));
    let (batch, started) = (builder.finish(), Instant::now());
    for first in all.clone().step_by(WRITTEN_AT_ONCE) {
        let batches = (first..partitions).take(WRITTEN_AT_ONCE).map(|index| (index, batch.clone()));
        client.produce(topic, batches.collect()).await?;
    }
    readings.push(Reading::new(FIRST_WRITE, ms_since(started)));

    readings
        .push(repeat(METADATA, async || Ok(client.topic(&name, false).await.map(drop)?)).await?);
    for (metric, position, expected) in
        [(ENDS, Position::Latest, RECORDS), (BY_TIME, Position::Time(first_ms + 7), 7)]
    {
        let look_up = async || {
            let offsets = client.list_offsets(topic, all.clone(), position).await?;
            ensure!(offsets.values().all(|&offset| offset == expected), "an offset is wrong");
            Ok(())
        };
        readings.push(repeat(metric, look_up).await?);
    }

    let offsets = Offsets::from([(name.clone(), all.map(|index| (index, RECORDS)).collect())]);
    readings.push(repeat(COMMIT, async || Ok(client.commit(&name, &offsets).await?)).await?);
    let describe = async || {
        let is_known = client.describe_group(&name).await?.is_some();
        ensure!(is_known && client.committed(&name).await? == offsets, "the group lost offsets");
        Ok(())
    };
    readings.push(repeat(DESCRIBE, describe).await?);
    client.delete_group(&name).await?;
    Ok(readings)
}

/// The median time of `request`.
async fn repeat(metric: Metric, mut request: impl AsyncFnMut() -> Result<()>) -> Result<Reading> {
    let (began, mut times) = (Instant::now(), Vec::new());
    while times.len() < 3 || began.elapsed() < REPEAT_TIME {
        interrupt::check()?;
        let started = Instant::now();
        request().await?;
        times.push(ms_since(started));
    }
    times.sort_by(f64::total_cmp);
    Ok(Reading::new(metric, median(&times).unwrap_or_default()))
}

fn ms_since(started: Instant) -> f64 {
    started.elapsed().as_secs_f64() * 1000.0
}
