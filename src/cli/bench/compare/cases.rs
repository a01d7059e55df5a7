//! The workloads of a comparison, each with its title and the figures that the table shows of it.

use super::super::report::Report;
use super::super::workload::{Preset, Workload};
use crate::record::Codec;

const KIB: u64 = 1 << 10;
/// The highest of the sizing rates, in bytes a second.
pub const SIZING_RATE_MAX: u64 = 200_000_000;

#[derive(Clone, Copy)]
pub enum Shown {
    Rate,
    Cpu,
    ReaderP99,
}

impl Shown {
    pub fn unit(self) -> &'static str {
        match self {
            Shown::Rate => "MB/s",
            Shown::Cpu => "CPU s/GiB",
            Shown::ReaderP99 => "p99 to the reader, ms",
        }
    }

    pub fn read(self, report: &Report) -> Option<f64> {
        match self {
            Shown::Rate => Some(report.mb_per_s),
            Shown::Cpu => report.broker.as_ref().map(|broker| broker.cpu_s_per_gib),
            Shown::ReaderP99 => report.reader_latency_ms.as_ref().map(|latency| latency.p99),
        }
    }
}

pub struct Case {
    pub title: String,
    pub workload: Workload,
    pub shown: &'static [Shown],
}

pub fn named(preset: Preset) -> Case {
    let shown: &[Shown] = match preset {
        Preset::Bulk | Preset::Replay => &[Shown::Rate, Shown::Cpu],
        Preset::Tail => &[Shown::ReaderP99, Shown::Cpu],
        Preset::Light => &[Shown::ReaderP99],
        _ => &[Shown::Rate],
    };
    Case { title: format!("`{}`", preset.name()), workload: preset.workload(), shown }
}

pub fn over_tls() -> [Case; 3] {
    [Preset::Stream, Preset::Bulk, Preset::Replay].map(|preset| Case {
        title: format!("`{}` over TLS,", preset.name()),
        workload: preset.workload(),
        shown: &[Shown::Rate, Shown::Cpu],
    })
}

/// The named workloads with one thing changed.
pub fn shapes() -> Vec<Case> {
    let [fleet, stream, lz4] = [Preset::Fleet, Preset::Stream, Preset::Lz4].map(Preset::workload);
    let large = 100 * KIB;
    let changed = [
        ("`stream`, records of 50 B", Workload { record_bytes: 50, ..stream }),
        (
            "`stream`, records of 100 KiB",
            Workload { record_bytes: large, batch_bytes: large, ..stream },
        ),
        ("`stream`, 1 partition", Workload { partitions: 1, ..stream }),
        ("`stream`, 1,000 partitions", Workload { partitions: 1000, ..stream }),
        ("`stream`, 1 connection", Workload { connections: 1, ..stream }),
        ("`stream`, 500 connections", Workload { connections: 500, ..stream }),
        ("`stream`, idempotent", Workload { idempotent: true, ..stream }),
        ("`stream`, 1 reader", Workload { readers: 1, ..stream }),
        ("`fleet`, idempotent", Workload { idempotent: true, ..fleet }),
        ("`fleet`, 5,000 connections", Workload { connections: 5000, ..fleet }),
        ("`lz4` with gzip", Workload { codec: Codec::Gzip, ..lz4 }),
        ("`lz4` with snappy", Workload { codec: Codec::Snappy, ..lz4 }),
        ("`lz4` with zstd", Workload { codec: Codec::Zstd, ..lz4 }),
    ];
    let case =
        |(title, workload)| Case { title: format!("{title},"), workload, shown: &[Shown::Rate] };
    changed.map(case).into()
}

/// The loads that people size a broker for.
pub fn sizing() -> [Case; 3] {
    let loads = [
        ("187.5 MB/s, 1 reader:", 187_500_000, 1),
        ("200 MB/s, 4 readers:", SIZING_RATE_MAX, 4),
        ("25 MB/s, 1 reader:", 25_000_000, 1),
    ];
    loads.map(|(title, rate, readers)| Case {
        title: title.into(),
        workload: sized(Some(rate), readers),
        shown: &[Shown::ReaderP99, Shown::Rate],
    })
}

/// Records of 1 KiB in 64 partitions. A producer's batches grow with its rate, and these are of the
/// size that `light` and `tail` have at theirs.
pub fn sized(rate: Option<u64>, readers: u32) -> Workload {
    let is_light = rate.is_some_and(|rate| Some(rate) <= Preset::Light.workload().rate);
    let like = if is_light { Preset::Light } else { Preset::Tail };
    Workload { rate, readers, partitions: 64, ..like.workload() }
}
