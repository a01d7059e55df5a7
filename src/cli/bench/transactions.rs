//! `bench transactions`: producers that each commit one small transaction after another.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::value_parser;
use futures_util::future::join_all;
use hdrhistogram::Histogram;
use jiff::Timestamp;

use super::readings::{self, Metric, Reading};
use super::report::CpuTimes;
use super::workload::run_time;
use super::{payload, usage};
use crate::cli::args::BrokerArgs;
use crate::cli::interrupt;
use crate::client::{
    Client, NewTopic, Position, Topic, TransactionProtocol, TransactionalProducer,
};
use crate::record::{Builder, Codec, Verdict};

const TOPIC_PARTITIONS: u32 = 16;
const RECORD_BYTES: usize = 100;
/// The Java producer's default.
const TRANSACTION_TIMEOUT: Duration = Duration::from_secs(60);

pub const RATE: Metric = Metric::new("transactions_per_s", "transactions a second");
const P50: Metric = Metric::new("p50_ms", "p50, ms");
pub const P99: Metric = Metric::new("p99_ms", "p99, ms");
const BROKER_CPU: Metric = Metric::new("broker_cpu_us", "broker CPU for each, µs");

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Protocol {
    /// Version 2 where the broker offers it
    Newest,
    /// With AddPartitionsToTxn, as librdkafka speaks it
    Original,
    /// Version 2, of KIP-890
    V2,
}

#[derive(clap::Args)]
pub struct Args {
    /// How many producers, each with its own transactional id and connection
    #[arg(long, value_name = "N", default_value = "1", value_parser = value_parser!(u32).range(1..=10_000))]
    producers: u32,
    /// A transaction writes one record of 100 bytes to each of this many partitions
    #[arg(long, value_name = "N", default_value = "2", value_parser = value_parser!(u32).range(1..=i64::from(TOPIC_PARTITIONS)))]
    partitions: u32,
    /// The protocol of transactions
    #[arg(long, default_value = "newest", ignore_case = true)]
    protocol: Protocol,
    /// The length of the timed part
    #[arg(short, long, value_name = "DURATION", default_value = "10s", value_parser = run_time)]
    duration: Duration,
    /// The same load before it, not counted. A Kafka that has just started needs about 40s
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

pub async fn bench(args: &Args) -> Result<()> {
    args.pid.map(usage::cpu).transpose()?;
    let plan = Plan {
        broker: &args.broker,
        broker_pid: args.pid,
        producers: args.producers,
        partitions: args.partitions,
        protocol: args.protocol,
        warm_up: args.warm_up,
        timed: args.duration,
    };
    readings::print("transactions", &plan.run().await?, args.json)
}

pub struct Plan<'a> {
    pub broker: &'a BrokerArgs,
    pub broker_pid: Option<i32>,
    pub producers: u32,
    /// Of each transaction.
    pub partitions: u32,
    pub protocol: Protocol,
    pub warm_up: Duration,
    pub timed: Duration,
}

impl Plan<'_> {
    pub async fn run(&self) -> Result<Vec<Reading>> {
        let mut client = self.broker.connect().await?;
        let protocol = self.choose_protocol(client.transaction_protocol().await?)?;
        let name = super::topic_name("transactions");
        let (partitions, settings) = (TOPIC_PARTITIONS as i32, BTreeMap::new());
        let new = NewTopic { name: &name, partitions, replication_factor: 1, settings };
        let mut topic = client.create_topic(&new).await?;
        let outcome = self.measure(&mut client, &mut topic, protocol).await;
        super::delete_topic(&mut client, &name).await;
        outcome
    }

    fn choose_protocol(&self, offered: TransactionProtocol) -> Result<TransactionProtocol> {
        match self.protocol {
            Protocol::Original => return Ok(TransactionProtocol::Original),
            Protocol::V2 => ensure!(
                offered == TransactionProtocol::Version2,
                "{} does not offer version 2 of transactions",
                self.broker.bootstrap
            ),
            Protocol::Newest => {}
        }
        Ok(offered)
    }

    async fn measure(
        &self,
        client: &mut Client,
        topic: &mut Topic,
        protocol: TransactionProtocol,
    ) -> Result<Vec<Reading>> {
        let mut writers = Vec::new();
        for index in 0..self.producers {
            interrupt::check()?;
            writers.push(Writer::start(self, index, topic.clone(), protocol).await?);
        }
        // Each commits at least one, so the broker's files exist before the timed part.
        let warming = run_all(&mut writers, self.warm_up).await?;

        let (started, cpu_before) = (Instant::now(), CpuTimes::now(self.broker_pid)?);
        let latencies_us = run_all(&mut writers, self.timed).await?;
        let cpu = CpuTimes::now(self.broker_pid)?.since(&cpu_before);
        let (seconds, count) = (started.elapsed().as_secs_f64(), latencies_us.len() as f64);
        self.verify(client, topic, warming.len() + latencies_us.len()).await?;

        let client_busy = Some(cpu.client.as_secs_f64() / seconds);
        let ms = |quantile| latencies_us.value_at_quantile(quantile) as f64 / 1000.0;
        let broker_cpu = cpu.broker.map(|cpu| (BROKER_CPU, cpu.as_secs_f64() * 1e6 / count));
        let figures = [(RATE, count / seconds), (P50, ms(0.5)), (P99, ms(0.99))];
        let readings = figures.into_iter().chain(broker_cpu);
        Ok(readings.map(|(metric, value)| Reading { metric, value, client_busy }).collect())
    }

    /// Each transaction must have left a record and a marker in each of its partitions.
    async fn verify(&self, client: &mut Client, topic: &mut Topic, counted: u64) -> Result<()> {
        let expected = 2 * i64::from(self.partitions) * counted as i64;
        let deadline = Instant::now() + self.broker.timeout;
        loop {
            let ends = client.list_offsets(topic, 0..TOPIC_PARTITIONS as i32, Position::Latest);
            let stored: i64 = ends.await?.values().sum();
            if stored == expected {
                return Ok(());
            }
            // The last markers may still be on their way.
            ensure!(
                stored < expected && Instant::now() < deadline,
                "{counted} transactions make {expected} records and markers, but {stored} are stored"
            );
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }
}

/// All end their transactions even if one fails, so that no reader is left waiting.
async fn run_all(writers: &mut [Writer], length: Duration) -> Result<Histogram<u64>> {
    let latencies_us = std::cell::RefCell::new(Histogram::new(3)?);
    let end = Instant::now() + length;
    let run = async |writer: &mut Writer| loop {
        interrupt::check()?;
        let started = Instant::now();
        writer.transact().await?;
        latencies_us.borrow_mut().record(started.elapsed().as_micros() as u64)?;
        if Instant::now() >= end {
            return anyhow::Ok(());
        }
    };
    join_all(writers.iter_mut().map(run)).await.into_iter().collect::<Result<()>>()?;
    Ok(latencies_us.into_inner())
}

struct Writer {
    producer: TransactionalProducer,
    topic: Topic,
    partitions: Vec<i32>,
    value: Vec<u8>,
}

impl Writer {
    async fn start(
        plan: &Plan<'_>,
        index: u32,
        topic: Topic,
        protocol: TransactionProtocol,
    ) -> Result<Writer> {
        let (client, id) =
            (plan.broker.connect().await?, format!("{}-{index}", topic.name.as_str()));
        let own = index * plan.partitions..(index + 1) * plan.partitions;
        Ok(Writer {
            producer: TransactionalProducer::start(client, &id, protocol, TRANSACTION_TIMEOUT)
                .await?,
            topic,
            partitions: own.map(|each| (each % TOPIC_PARTITIONS) as i32).collect(),
            value: payload::value(RECORD_BYTES, &mut fastrand::Rng::with_seed(index.into())),
        })
    }

    async fn transact(&mut self) -> Result<()> {
        let mut batch = Builder::new(Codec::None);
        batch.push(Timestamp::now().as_millisecond(), None, Some(&self.value), &[]);
        let batches = self.partitions.iter().map(|&each| (each, batch.clone())).collect();
        self.producer.write(&mut self.topic, batches).await?;
        Ok(self.producer.end(Verdict::Commit).await?)
    }
}
