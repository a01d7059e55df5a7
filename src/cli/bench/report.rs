//! The figures of one run. A megabyte is a million bytes of values, before compression.

use std::fmt;
use std::time::Duration;

use anyhow::{Result, bail};
use hdrhistogram::Histogram;
use serde::Serialize;

use super::meter::{Meter, Phase};
use super::usage;
use super::workload::Workload;

const MB: f64 = 1e6;
const GIB: f64 = (1u64 << 30) as f64;

pub struct CpuTimes {
    pub client: Duration,
    pub broker: Option<Duration>,
}

impl CpuTimes {
    pub fn now(broker_pid: Option<i32>) -> Result<CpuTimes> {
        Ok(CpuTimes { broker: broker_pid.map(usage::cpu).transpose()?, client: usage::own_cpu() })
    }

    pub fn since(&self, earlier: &CpuTimes) -> CpuTimes {
        CpuTimes {
            client: self.client.saturating_sub(earlier.client),
            broker: self.broker.zip(earlier.broker).map(|(now, then)| now.saturating_sub(then)),
        }
    }
}

#[derive(Serialize)]
pub struct Report {
    pub workload: Workload,
    pub seconds: f64,
    /// Acknowledged, or in a replay read.
    pub mb_per_s: f64,
    pub mb_per_s_each_second: Vec<f64>,
    pub records_per_s: f64,
    pub requests_per_s: f64,
    /// By all readers together.
    pub read_mb_per_s: f64,
    pub ack_latency_ms: Option<Latency>,
    pub reader_latency_ms: Option<Latency>,
    /// In cores.
    pub client_busy: f64,
    pub broker: Option<BrokerUse>,
}

#[derive(Serialize)]
pub struct Latency {
    pub p50: f64,
    pub p90: f64,
    pub p99: f64,
    pub p999: f64,
    pub max: f64,
}

#[derive(Serialize)]
pub struct BrokerUse {
    pub busy: f64,
    pub cpu_s_per_gib: f64,
    pub peak_resident_mib: f64,
}

impl Latency {
    fn of(microseconds: &Histogram<u64>) -> Option<Latency> {
        let at = |quantile| microseconds.value_at_quantile(quantile) as f64 / 1000.0;
        let latency =
            Latency { p50: at(0.5), p90: at(0.9), p99: at(0.99), p999: at(0.999), max: at(1.0) };
        (!microseconds.is_empty()).then_some(latency)
    }
}

impl Report {
    pub fn new(
        workload: Workload,
        meter: &Meter,
        cpu: CpuTimes,
        peak_mib: Option<f64>,
    ) -> Result<Report> {
        let timed = &meter.timed;
        let records: u64 = timed.records_by_second.iter().sum();
        let (Phase::Over { from, until }, 1..) = (meter.phase, records) else {
            bail!("nothing completed in the timed part: raise --duration or --max-bytes");
        };
        let seconds = (until - from).as_secs_f64();
        let bytes = |records: u64| (records * workload.record_bytes) as f64;
        let in_second = |second| timed.records_by_second.get(second).copied().unwrap_or(0);
        let broker = cpu.broker.zip(peak_mib).map(|(cpu, peak_resident_mib)| BrokerUse {
            busy: cpu.as_secs_f64() / seconds,
            cpu_s_per_gib: cpu.as_secs_f64() / (bytes(records) / GIB),
            peak_resident_mib,
        });
        Ok(Report {
            workload,
            seconds,
            mb_per_s: bytes(records) / MB / seconds,
            mb_per_s_each_second: (0..seconds as usize)
                .map(|at| bytes(in_second(at)) / MB)
                .collect(),
            records_per_s: records as f64 / seconds,
            requests_per_s: timed.requests as f64 / seconds,
            read_mb_per_s: bytes(timed.records_read) / MB / seconds,
            ack_latency_ms: Latency::of(&timed.to_acknowledgement),
            reader_latency_ms: Latency::of(&timed.to_reader),
            client_busy: cpu.client.as_secs_f64() / seconds,
            broker,
        })
    }
}

pub fn median(sorted: &[f64]) -> Option<f64> {
    Some((sorted.get(sorted.len() / 2)? + sorted[(sorted.len() - 1) / 2]) / 2.0)
}

/// Displays a measurement with three significant digits, or as a whole number if it has more.
pub struct Figure(pub f64);

impl fmt::Display for Figure {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let decimals = [0.1, 10.0, 100.0].iter().filter(|&&limit| self.0 < limit).count();
        write!(out, "{:.decimals$}", self.0)
    }
}

impl fmt::Display for Latency {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [p50, p90, p99, p999, max] =
            [self.p50, self.p90, self.p99, self.p999, self.max].map(Figure);
        write!(out, "p50 {p50}  p90 {p90}  p99 {p99}  p99.9 {p999}  max {max} ms")
    }
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(out, "{:<13}{} s", self.workload.preset.name(), Figure(self.seconds))?;
        if self.workload.replay_bytes.is_none() {
            let (records, requests) = (self.records_per_s, self.requests_per_s);
            let rate = Figure(self.mb_per_s);
            writeln!(
                out,
                "written      {rate} MB/s, {records:.0} records/s, {requests:.0} requests/s"
            )?;
        }
        if self.workload.readers > 0 {
            let readers = self.workload.readers;
            writeln!(
                out,
                "read         {} MB/s by {readers} reader(s)",
                Figure(self.read_mb_per_s)
            )?;
        }
        if !self.mb_per_s_each_second.is_empty() {
            let rates = self.mb_per_s_each_second.iter().map(|&rate| Figure(rate).to_string());
            writeln!(out, "each second  {} MB/s", rates.collect::<Vec<_>>().join(" "))?;
        }
        if let Some(latency) = &self.ack_latency_ms {
            writeln!(out, "to ack       {latency}")?;
        }
        if let Some(latency) = &self.reader_latency_ms {
            writeln!(out, "to reader    {latency}")?;
        }
        if let Some(broker) = &self.broker {
            let (busy, peak) = (broker.busy * 100.0, broker.peak_resident_mib);
            let cost = Figure(broker.cpu_s_per_gib);
            writeln!(
                out,
                "broker       {busy:.0}% of a core, {cost} CPU s/GiB, peak resident {peak:.0} MiB"
            )?;
        }
        writeln!(out, "client       {:.0}% of a core", self.client_busy * 100.0)
    }
}
