//! What load to make: the named workloads, and the flags that change them.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::{ValueEnum, value_parser};
use serde::Serialize;

use crate::cli::args;
use crate::record::Codec;

const KIB: u64 = 1 << 10;
const REQUEST_BYTES_MAX: u64 = 64 << 20;
/// Brokers remember this many batches of an idempotent producer.
const IDEMPOTENT_IN_FLIGHT_MAX: u32 = 5;

#[derive(Clone, Copy, PartialEq, Debug, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Preset {
    /// Many small devices
    Fleet,
    /// Producers on default settings
    Stream,
    /// A backfill
    Bulk,
    /// Agents that compress
    Lz4,
    /// Gateways that send 100 batches a request
    Wide,
    /// 187.5 MB/s with 4 readers at the tail
    Tail,
    /// 25 MB/s with 1 reader at the tail
    Light,
    /// 4 readers of a cached 1 GB
    Replay,
}

impl Preset {
    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    pub fn workload(self) -> Workload {
        let shape = |connections, in_flight, partitions, batch_bytes, record_bytes| Workload {
            preset: self,
            connections,
            in_flight,
            partitions,
            batches_per_request: 1,
            batch_bytes,
            record_bytes,
            codec: Codec::None,
            rate: None,
            readers: 0,
            replay_bytes: None,
            retention_bytes: None,
            acks: Acks::All,
            idempotent: false,
        };
        let stream = shape(16, 5, 64, 16 * KIB, KIB);
        let paced = |rate, readers, batch_bytes| Workload {
            rate: Some(rate),
            readers,
            ..shape(16, 5, 16, batch_bytes, KIB)
        };
        match self {
            Preset::Fleet => shape(1000, 1, 256, KIB, 256),
            Preset::Stream => stream,
            Preset::Bulk => shape(8, 5, 8, 1000 * KIB, KIB),
            Preset::Lz4 => Workload { codec: Codec::Lz4, ..shape(16, 5, 64, 64 * KIB, 256) },
            Preset::Wide => Workload { batches_per_request: 100, ..shape(20, 5, 2000, KIB, 256) },
            Preset::Tail => paced(187_500_000, 4, 128 * KIB),
            Preset::Light => paced(25_000_000, 1, 16 * KIB),
            Preset::Replay => Workload { readers: 4, replay_bytes: Some(1_000_000_000), ..stream },
        }
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize)]
pub enum Acks {
    #[value(name = "0")]
    #[serde(rename = "0")]
    None = 0,
    #[value(name = "1")]
    #[serde(rename = "1")]
    Leader = 1,
    #[value(alias = "-1")]
    #[serde(rename = "all")]
    All = -1,
}

/// Sizes and rates count values, before compression.
#[derive(Clone, Copy, Serialize)]
pub struct Workload {
    pub preset: Preset,
    pub connections: u32,
    pub in_flight: u32,
    pub partitions: i32,
    pub batches_per_request: u32,
    pub batch_bytes: u64,
    pub record_bytes: u64,
    #[serde(serialize_with = "codec_name")]
    pub codec: Codec,
    /// Bytes a second over all connections. None is as fast as the broker goes.
    pub rate: Option<u64>,
    pub readers: u32,
    /// If set, this much is written first, and the run only reads it, over and over.
    pub replay_bytes: Option<u64>,
    /// If set, the topic keeps about this much, so that a long run fits on the disk.
    pub retention_bytes: Option<u64>,
    pub acks: Acks,
    pub idempotent: bool,
}

fn codec_name<S: serde::Serializer>(codec: &Codec, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(codec)
}

impl Workload {
    pub fn records_per_batch(&self) -> u64 {
        (self.batch_bytes / self.record_bytes).max(1)
    }

    pub fn records_per_request(&self) -> u64 {
        self.records_per_batch() * u64::from(self.batches_per_request)
    }

    pub fn topic_settings(&self) -> BTreeMap<String, String> {
        let segment = |bytes: u64| (bytes / 2 / self.partitions as u64).clamp(1 << 20, 1 << 30);
        let sizes = self.retention_bytes.into_iter().flat_map(|bytes| {
            let kept = (bytes / self.partitions as u64).saturating_sub(segment(bytes));
            [("segment.bytes", segment(bytes)), ("retention.bytes", kept.max(segment(bytes)))]
        });
        sizes.map(|(name, bytes)| (name.into(), bytes.to_string())).collect()
    }

    /// The time between two requests of a paced workload.
    pub fn interval(&self) -> Option<Duration> {
        let request_bytes = self.records_per_request() * self.record_bytes;
        let seconds = |rate| request_bytes as f64 / rate as f64;
        self.rate.map(|rate| Duration::from_secs_f64(seconds(rate)).max(Duration::from_micros(1)))
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Changes to the workload")]
pub struct Changes {
    /// Producer connections
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=100_000))]
    connections: Option<u32>,
    /// Requests in flight on each connection
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=1000))]
    in_flight: Option<u32>,
    /// Partitions, shared out among the connections
    #[arg(long, value_name = "N", value_parser = value_parser!(i32).range(1..=200_000))]
    partitions: Option<i32>,
    /// Batches in each request, each for another partition
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=10_000))]
    batches_per_request: Option<u32>,
    /// Values in one batch, before compression
    #[arg(long, value_name = "SIZE", value_parser = args::size)]
    batch_size: Option<u64>,
    /// One value
    #[arg(long, value_name = "SIZE", value_parser = args::size)]
    record_size: Option<u64>,
    /// none, gzip, snappy, lz4 or zstd
    #[arg(short = 'z', long, value_name = "CODEC")]
    compression: Option<Codec>,
    /// Pace the producers at this much a second, such as 25MB
    #[arg(long, value_name = "SIZE", value_parser = args::rate)]
    rate: Option<u64>,
    /// Readers, each of which takes every partition
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(..=100))]
    readers: Option<u32>,
    /// Write this much first, then only read it, over and over
    #[arg(long, value_name = "SIZE", value_parser = args::size)]
    replay_size: Option<u64>,
    /// Have the topic keep only about this much, for long runs
    #[arg(long, value_name = "SIZE", value_parser = args::size, conflicts_with = "replay_size")]
    retention: Option<u64>,
    /// Acknowledgements to ask for
    #[arg(long, default_value = "all", allow_negative_numbers = true)]
    acks: Acks,
    /// Give each connection a producer id and number its batches
    #[arg(long)]
    idempotent: bool,
}

impl Changes {
    pub fn apply(&self, base: Workload) -> Result<Workload> {
        let workload = Workload {
            preset: base.preset,
            connections: self.connections.unwrap_or(base.connections),
            in_flight: self.in_flight.unwrap_or(base.in_flight),
            partitions: self.partitions.unwrap_or(base.partitions),
            batches_per_request: self.batches_per_request.unwrap_or(base.batches_per_request),
            batch_bytes: self.batch_size.unwrap_or(base.batch_bytes),
            record_bytes: self.record_size.unwrap_or(base.record_bytes),
            codec: self.compression.unwrap_or(base.codec),
            rate: self.rate.or(base.rate),
            readers: self.readers.unwrap_or(base.readers),
            replay_bytes: self.replay_size.or(base.replay_bytes),
            retention_bytes: self.retention,
            acks: self.acks,
            idempotent: self.idempotent,
        };
        let batch_bytes = workload.batch_bytes.max(workload.record_bytes);
        ensure!(
            batch_bytes.saturating_mul(workload.batches_per_request.into()) <= REQUEST_BYTES_MAX,
            "a request would hold more than 64 MiB of values"
        );
        ensure!(
            !workload.idempotent
                || (workload.acks == Acks::All && workload.in_flight <= IDEMPOTENT_IN_FLIGHT_MAX),
            "--idempotent needs --acks all and at most {IDEMPOTENT_IN_FLIGHT_MAX} requests in flight"
        );
        ensure!(
            workload.replay_bytes.is_none() || (workload.readers > 0 && workload.rate.is_none()),
            "a replay needs at least one reader and takes no --rate"
        );
        Ok(workload)
    }
}

/// How long one run lasts.
#[derive(Clone, Copy)]
pub struct Length {
    pub warm_up: Duration,
    pub timed: Duration,
    /// Batch bytes to write at most. The warm-up ends early once it has used a quarter.
    pub bytes_max: u64,
    /// Records that a replay reads at most.
    pub reads_max: u64,
}

impl Length {
    pub fn new(warm_up: Duration, timed: Duration, bytes_max: u64) -> Length {
        Length { warm_up, timed, bytes_max, reads_max: u64::MAX }
    }
}

/// A time for `Length`: at most a day, which keeps the per-second rates small.
pub fn run_time(text: &str) -> Result<Duration, String> {
    let is_short = |time: &Duration| *time <= Duration::from_secs(24 * 60 * 60);
    Some(args::duration(text)?).filter(is_short).ok_or("it must be at most a day".into())
}
