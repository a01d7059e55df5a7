//! A topic to put load on: preparing it, one run against it, and checking that run's count.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use bytes::{BufMut, BytesMut};
use jiff::Timestamp;

use super::engine::Engine;
use super::meter::Meter;
use super::payload::Template;
use super::reader::Reader;
use super::report::{CpuTimes, Report};
use super::workload::{Acks, Length, Workload};
use super::writer::Writer;
use super::{interrupt, usage};
use crate::cli::args::BrokerArgs;
use crate::client::{Client, NewTopic, Position, Topic};

/// Limits on one request of `prepare`.
const PRIMED_AT_ONCE: usize = 256;
const PRIMING_BYTES_MAX: usize = 8 << 20;
/// Kafka's default.
const INDEX_INTERVAL_BYTES: u64 = 4096;
const FILL_TIME_MAX: Duration = Duration::from_secs(3600);

pub struct Target {
    workload: Workload,
    client: Client,
    topic: Topic,
    templates: Rc<[Template]>,
    timeout: Duration,
    broker_pid: Option<i32>,
    /// The size of the batches written so far.
    pub stored_bytes: u64,
}

impl Target {
    /// Creates the topic. An existing one is refused, so `delete` never takes anybody's data.
    pub async fn create(
        broker: &BrokerArgs,
        name: &str,
        workload: Workload,
        broker_pid: Option<i32>,
    ) -> Result<Target> {
        let (mut client, timeout) = (broker.connect().await?, broker.timeout);
        let (partitions, settings) = (workload.partitions, workload.topic_settings());
        let new = NewTopic { name, partitions, replication_factor: 1, settings };
        let topic = client.create_topic(&new).await?;
        let templates = Template::pool(&workload).into();
        Ok(Target { workload, client, topic, templates, timeout, broker_pid, stored_bytes: 0 })
    }

    pub fn name(&self) -> &str {
        &self.topic.name
    }

    pub async fn delete(mut self) -> Result<()> {
        Ok(self.client.delete_topic(&self.topic.name).await?)
    }

    /// Primes each partition, and then writes whatever a replay is to read.
    pub async fn prepare(&mut self) -> Result<()> {
        self.prime().await?;
        match self.workload.replay_bytes {
            Some(bytes) => self.fill(bytes).await,
            None => Ok(()),
        }
    }

    /// Writes until Kafka has touched the mapped indexes of each partition. If they are not in
    /// memory the kernel reads far ahead in them, which can take seconds.
    pub async fn touch_indexes(&mut self) -> Result<()> {
        let enough = self.stored_bytes + INDEX_INTERVAL_BYTES * self.workload.partitions as u64;
        while self.stored_bytes <= enough {
            self.prime().await?;
        }
        self.prime().await
    }

    /// Writes a batch to each partition, so that its leader is ready and its files exist.
    async fn prime(&mut self) -> Result<()> {
        let mut batch = BytesMut::new();
        self.templates[0].put_header(&mut batch, Timestamp::now().as_millisecond(), None);
        batch.put_slice(&self.templates[0].records);
        let batch = batch.freeze();
        let partitions: Vec<i32> = (0..self.workload.partitions).collect();
        for some in partitions.chunks((PRIMING_BYTES_MAX / batch.len()).clamp(1, PRIMED_AT_ONCE)) {
            interrupt::check()?;
            let batches = some.iter().map(|&partition| (partition, batch.clone())).collect();
            self.client.produce(&mut self.topic, batches).await?;
            self.stored_bytes += (some.len() * batch.len()) as u64;
        }
        Ok(())
    }

    /// Writes this many bytes of batches as fast as the broker takes them.
    pub async fn fill(&mut self, bytes: u64) -> Result<()> {
        let writes = Workload { readers: 0, replay_bytes: None, rate: None, ..self.workload };
        let length = Length::new(Duration::ZERO, FILL_TIME_MAX, bytes);
        self.run_workload(writes, length).await.map(drop)
    }

    pub async fn run(&mut self, length: Length) -> Result<Report> {
        self.run_workload(self.workload, length).await
    }

    /// Reads all that a replay has stored, once, with one reader.
    pub async fn read_through(&mut self) -> Result<Report> {
        let once = Workload { readers: 1, ..self.workload };
        let reads_max = self.end_offsets().await?.values().sum::<i64>() as u64;
        let length = Length { reads_max, ..Length::new(Duration::ZERO, FILL_TIME_MAX, u64::MAX) };
        self.run_workload(once, length).await
    }

    pub async fn end_offsets(&mut self) -> Result<BTreeMap<i32, i64>> {
        let partitions = 0..self.workload.partitions;
        Ok(self.client.list_offsets(&mut self.topic, partitions, Position::Latest).await?)
    }

    async fn run_workload(&mut self, workload: Workload, length: Length) -> Result<Report> {
        let ends = self.end_offsets().await?;
        let mut engine = self.connect(&workload, &ends).await?;

        let mut meter =
            Meter::new(workload, length, Instant::now(), Timestamp::now().as_millisecond());
        let mut cpu = Vec::new();
        engine.run(&mut meter, workload.interval(), self.timeout, || {
            cpu.push(CpuTimes::now(self.broker_pid)?);
            Ok(())
        })?;
        self.stored_bytes += meter.bytes_acknowledged;

        let written = meter.requests_acknowledged * workload.records_per_request();
        self.verify(ends.values().sum(), written as i64, workload.acks).await?;
        let peak_mib = self.broker_pid.map(usage::peak_resident_mib).transpose()?;
        Report::new(workload, &meter, cpu[1].since(&cpu[0]), peak_mib)
    }

    /// The end offsets must have moved by exactly the records that were counted.
    async fn verify(&mut self, before: i64, written: i64, acks: Acks) -> Result<()> {
        let deadline = Instant::now() + self.timeout;
        loop {
            let stored = self.end_offsets().await?.values().sum::<i64>() - before;
            if stored == written {
                return Ok(());
            }
            // Without acknowledgements the last requests may still be on their way.
            if acks != Acks::None || Instant::now() > deadline {
                bail!("{written} records were counted, but the end offsets moved by {stored}");
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }

    async fn connect(&mut self, workload: &Workload, ends: &BTreeMap<i32, i64>) -> Result<Engine> {
        let mut by_leader = BTreeMap::<&str, Vec<i32>>::new();
        for &partition in ends.keys() {
            by_leader.entry(self.topic.leader(partition)?).or_default().push(partition);
        }
        let replay = workload.replay_bytes.is_some();
        let connections = if replay { 0 } else { workload.connections as usize };
        let leaders = by_leader.len();
        ensure!(replay || connections >= leaders, "{leaders} leaders need as many connections");

        let (mut writers, mut readers) = (Vec::new(), Vec::new());
        for (turn, (address, partitions)) in by_leader.into_iter().enumerate() {
            let open = async |client: &Client| {
                interrupt::check()?;
                client.open(address).await.context("cannot open every connection")
            };
            for own in share(&partitions, (turn..connections).step_by(leaders).len()) {
                let producer = if workload.idempotent {
                    Some(self.client.new_producer_id().await?)
                } else {
                    None
                };
                let templates = self.templates.clone();
                writers.push(Writer::new(
                    open(&self.client).await?,
                    workload,
                    &self.topic,
                    &own,
                    templates,
                    producer,
                )?);
            }
            for _ in 0..workload.readers {
                let ends =
                    partitions.iter().map(|&partition| (partition, ends[&partition])).collect();
                readers.push(Reader::new(open(&self.client).await?, &self.topic, ends, replay)?);
            }
        }
        Engine::new(writers, readers)
    }
}

/// Deals partitions out to connections. Where there are too few, connections have one in common.
fn share(partitions: &[i32], connections: usize) -> impl Iterator<Item = Vec<i32>> {
    (0..connections).map(move |connection| {
        partitions
            .iter()
            .copied()
            .skip(connection % partitions.len())
            .step_by(connections)
            .collect()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_partition_and_every_connection_has_work() {
        assert_eq!(share(&[0, 1, 2], 2).collect::<Vec<_>>(), [vec![0, 2], vec![1]]);
        assert_eq!(share(&[0, 1], 3).collect::<Vec<_>>(), [[0], [1], [0]]);
    }
}
