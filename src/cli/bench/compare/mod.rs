//! `weirlog bench compare`: the named workloads against weirlog and Apache Kafka in turn.
//! Every broker goes through the same steps; only `contender` knows which is which.

mod compaction;
mod contender;
mod host;
mod kafka;
pub mod mqtt;
mod table;
mod tls;
mod transactions;

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use clap::{ValueEnum, value_parser};

use super::compaction::Size;
use super::groups::{Benchmark, Plan};
use super::readings::Reading;
use super::report::{Figure, Report};
use super::target::Target;
use super::usage;
use super::workload::{Length, Preset, Workload, run_time};
use crate::cli::{args, note};
use contender::{Contender, Kind, Program};
use host::WarmMemory;
use kafka::Kafka;
use table::{Measure, Table};
use tls::Certificate;

/// Untimed load at the start of each run, in which connections fill their pipelines.
const LEAD_IN: Duration = Duration::from_millis(300);
const GROUP_LEAD_IN: Duration = Duration::from_secs(1);
/// A topic is used for the next run too until it holds this much.
const KEPT_BYTES_MAX: u64 = 1 << 30;
/// Disk space for each broker beside the run in progress.
const SPARE_BYTES: u64 = 4 << 30;
/// What each broker holds when it is killed.
const STORED_AT_CRASH: [(Preset, u64); 5] = [
    (Preset::Fleet, 64 << 20),
    (Preset::Stream, 512 << 20),
    (Preset::Bulk, 1 << 30),
    (Preset::Lz4, 256 << 20),
    (Preset::Wide, 192 << 20),
];

#[derive(clap::Args)]
pub struct Args {
    /// Workloads, group benchmarks, `compaction`, `transactions`, `tls`, and `restart` for the start after kill -9 [default: all]
    #[arg(long, value_name = "ROW", value_delimiter = ',', value_parser = row)]
    rows: Vec<Row>,
    /// Brokers to run
    #[arg(long, value_delimiter = ',', default_value = "weirlog,kafka")]
    brokers: Vec<Kind>,
    /// Runs of each workload on each broker
    #[arg(long, value_name = "N", default_value = "3", value_parser = value_parser!(u32).range(1..=100))]
    runs: u32,
    /// The timed part of each run
    #[arg(short, long, value_name = "DURATION", default_value = "2s", value_parser = run_time)]
    duration: Duration,
    /// Untimed load before each workload, for the JIT. `fleet` comes first, for four times as long
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = run_time)]
    warm_up: Duration,
    /// End a run early after writing this much
    #[arg(long, value_name = "SIZE", default_value = "4GiB", value_parser = args::size)]
    max_bytes: u64,
    #[command(flatten)]
    size: Size,
    /// Use idempotent producers
    #[arg(long)]
    idempotent: bool,
    /// A config file for weirlog
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Keep the brokers' data in a temporary directory under this one
    #[arg(long, value_name = "DIR", default_value = ".")]
    work_dir: PathBuf,
    /// Where to keep Kafka's jars [default: ~/.cache/weirlog]
    #[arg(long, value_name = "DIR")]
    cache_dir: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq)]
enum Row {
    Workload(Preset),
    Restart,
    Compaction,
    Transactions,
    Tls,
    Groups(Benchmark),
}

fn row(text: &str) -> Result<Row, String> {
    match text.to_lowercase().as_str() {
        "restart" => return Ok(Row::Restart),
        "compaction" => return Ok(Row::Compaction),
        "transactions" => return Ok(Row::Transactions),
        "tls" => return Ok(Row::Tls),
        _ => {}
    }
    let groups = |_| Benchmark::from_str(text, true).map(Row::Groups);
    Preset::from_str(text, true).map(Row::Workload).or_else(groups).map_err(|_| {
        let presets = Preset::value_variants().iter().map(|preset| preset.name());
        let groups = Benchmark::value_variants().iter().map(|each| each.name().into());
        format!(
            "expected {}, compaction, transactions, tls or restart",
            presets.chain(groups).collect::<Vec<_>>().join(", ")
        )
    })
}

impl Args {
    fn wants(&self, row: Row) -> bool {
        self.rows.is_empty() || self.rows.contains(&row)
    }

    fn wants_any(&self, is_meant: impl Fn(&Row) -> bool) -> bool {
        self.rows.is_empty() || self.rows.iter().any(is_meant)
    }

    fn workload(&self, preset: Preset) -> Workload {
        Workload { idempotent: self.idempotent, ..preset.workload() }
    }
}

pub fn run(args: &Args) -> Result<()> {
    let mut kinds = args.brokers.clone();
    kinds.sort();
    kinds.dedup();
    let mut run_bytes = args.max_bytes;
    if args.wants(Row::Compaction) {
        args.size.check()?;
        run_bytes = run_bytes.max(args.size.log_size.saturating_mul(2));
    }
    let (client_core, broker_core) = host::two_cores()?;
    let work_dir =
        make_work_dir(&args.work_dir, run_bytes.saturating_add(SPARE_BYTES * kinds.len() as u64))?;
    let needs_kafka = kinds != [Kind::Weirlog];
    let kafka =
        needs_kafka.then(|| Kafka::fetch(args.cache_dir.as_deref()).map(Rc::new)).transpose()?;

    let network = host::choose_network();
    let java = kafka.as_ref().and_then(|kafka| kafka.java_version);
    let conditions = format!(
        "Median (lowest to highest) of {} run(s) of up to {:?}; memory and start are measured once. \
         Broker on core {broker_core}, client on core {client_core}; {}{network}.{}",
        args.runs,
        args.duration,
        java.map(|version| format!("Kafka 4.4 on JDK {version}; ")).unwrap_or_default(),
        if args.wants(Row::Tls) { tls::CONDITIONS } else { "" },
    );
    note(&conditions);
    host::pin_to(client_core)?;

    let certificate = args
        .wants(Row::Tls)
        .then(|| Certificate::make(work_dir.path()).map(Rc::new))
        .transpose()?;
    let start = |kind, properties, has_tls: bool| {
        let program = match &kafka {
            Some(kafka) if kind != Kind::Weirlog => Program::Kafka(kafka.clone(), properties),
            _ => Program::Weirlog { config: args.config.clone() },
        };
        let certificate = certificate.clone().filter(|_| has_tls);
        let contender = Contender::start(kind, program, certificate, work_dir.path(), broker_core)?;
        contender.settle()?;
        contender.pause()?;
        Ok(contender)
    };
    let start_all =
        |properties, has_tls| kinds.iter().map(|&kind| start(kind, properties, has_tls)).collect();
    let mut table = Table::new(kinds.clone());
    let outcome = crate::cli::runtime()?.block_on(measure(args, start_all, &mut table));
    // What was measured before a failure is still worth having.
    if !table.is_empty() {
        write!(io::stdout(), "{table}\n{conditions}\n")?;
    }
    outcome
}

/// Groups get brokers of their own, so that the offsets they store are no part of the restart.
/// So does compaction, whose peak memory is its own.
async fn measure(
    args: &Args,
    start_all: impl Fn(&'static str, bool) -> Result<Vec<Contender>>,
    table: &mut Table,
) -> Result<()> {
    if args.wants_any(|row| matches!(row, Row::Workload(_) | Row::Restart)) {
        let mut contenders = start_all("", false)?;
        let memory = WarmMemory::new(args.max_bytes)?;
        let outcome = Comparison { args, memory, table, has_tls: false }.run(&mut contenders).await;
        contenders.iter_mut().try_for_each(Contender::check_alive).and(outcome)?;
    }
    if args.wants(Row::Tls) {
        let mut contenders = start_all(Certificate::KAFKA_PROPERTIES, true)?;
        let memory = WarmMemory::new(args.max_bytes)?;
        let outcome = Comparison { args, memory, table, has_tls: true }.run_tls(&contenders).await;
        contenders.iter_mut().try_for_each(Contender::check_alive).and(outcome)?;
    }
    if args.wants_any(|row| matches!(row, Row::Groups(_))) {
        let mut contenders = start_all("", false)?;
        let outcome = group_rows(args, &contenders, table).await;
        contenders.iter_mut().try_for_each(Contender::check_alive).and(outcome)?;
    }
    if args.wants(Row::Transactions) {
        let mut contenders = start_all(transactions::KAFKA_PROPERTIES, false)?;
        let outcome = transactions::measure(args, &contenders, table).await;
        contenders.iter_mut().try_for_each(Contender::check_alive).and(outcome)?;
    }
    if args.wants(Row::Compaction) {
        let mut contenders = start_all(compaction::KAFKA_PROPERTIES, false)?;
        let outcome = compaction::measure(args, &contenders, table).await;
        contenders.iter_mut().try_for_each(Contender::check_alive).and(outcome)?;
    }
    Ok(())
}

fn record_readings(table: &mut Table, kind: Kind, label: &str, readings: &[Reading]) {
    for reading in readings {
        note(format_args!("{label}: {} ({})", Figure(reading.value), reading.metric.title));
        table.add_reading(kind, reading);
    }
}

async fn group_rows(args: &Args, contenders: &[Contender], table: &mut Table) -> Result<()> {
    let wanted = Benchmark::value_variants().iter().filter(|&&each| args.wants(Row::Groups(each)));
    for (index, &benchmark) in wanted.enumerate() {
        // As with `fleet`, the first row also has the request path to compile.
        let first_warm_up = args.warm_up * if index == 0 { 4 } else { 1 };
        for run in 0..args.runs {
            for contender in contenders {
                let label = format!("{}, {}", benchmark.name(), contender.kind.title());
                let plan = Plan {
                    benchmark,
                    broker: &contender.broker_args(),
                    broker_pid: Some(contender.pid()?),
                    groups: benchmark.default_groups(),
                    warm_up: if run == 0 { first_warm_up } else { GROUP_LEAD_IN },
                    timed: args.duration,
                };
                contender.resume()?;
                contender.settle()?;
                let readings = plan.run().await.context(label.clone())?;
                record_readings(table, contender.kind, &label, &readings);
                contender.pause()?;
            }
        }
    }
    Ok(())
}

fn make_work_dir(parent: &Path, bytes_needed: u64) -> Result<tempfile::TempDir> {
    let dir = std::fs::create_dir_all(parent)
        .and_then(|()| tempfile::TempDir::with_prefix_in("weirlog-compare-", parent))
        .with_context(|| format!("cannot write to {}", parent.display()))?;
    let disk = rustix::fs::statfs(dir.path())?;
    let (free, needed) = (ByteSize(disk.f_bavail * disk.f_bsize as u64), ByteSize(bytes_needed));
    ensure!(
        disk.f_type != libc::TMPFS_MAGIC,
        "{} is in memory: pass a --work-dir on a disk",
        parent.display()
    );
    ensure!(
        free >= needed,
        "{} has {free} free, and the comparison needs {needed}",
        parent.display()
    );
    Ok(dir)
}

struct Comparison<'a> {
    args: &'a Args,
    memory: WarmMemory,
    table: &'a mut Table,
    has_tls: bool,
}

/// One broker's runs of one workload.
struct Series<'a> {
    contender: &'a Contender,
    workload: Workload,
    target: Option<Target>,
    /// The bytes a second that its next run is expected to write.
    write_rate: Option<f64>,
}

impl Comparison<'_> {
    async fn run(&mut self, contenders: &mut [Contender]) -> Result<()> {
        for &preset in Preset::value_variants() {
            let is_wanted = self.args.wants(Row::Workload(preset));
            // Small requests compile the request path soonest, so `fleet` always warms up first.
            let warm_up = match preset {
                Preset::Fleet if self.args.wants_any(|row| matches!(row, Row::Workload(_))) => {
                    self.args.warm_up * 4
                }
                _ if is_wanted => self.args.warm_up,
                _ => Duration::ZERO,
            };
            let runs = if is_wanted { self.args.runs } else { 0 };
            self.row(contenders, self.args.workload(preset), warm_up, runs).await?;
        }
        for contender in contenders.iter() {
            let peak = usage::peak_resident_mib(contender.pid()?)?;
            self.table.add(Measure::PeakResident, contender.kind, peak);
        }
        for contender in contenders.iter_mut().filter(|_| self.args.wants(Row::Restart)) {
            let label = format!("restart, {}", contender.kind.title());
            let seconds = self.restart(contender).await.context(label.clone())?.as_secs_f64();
            note(format_args!("{label}: {} s", Figure(seconds)));
            self.table.add(Measure::Restart, contender.kind, seconds);
        }
        Ok(())
    }

    async fn run_tls(&mut self, contenders: &[Contender]) -> Result<()> {
        let args = self.args;
        // Small requests compile the request path soonest, and the JDK's fast ciphers too.
        self.row(contenders, args.workload(Preset::Fleet), args.warm_up * 4, 0).await?;
        for preset in tls::WORKLOADS {
            self.row(contenders, args.workload(preset), args.warm_up, args.runs).await?;
        }
        Ok(())
    }

    async fn row(
        &mut self,
        contenders: &[Contender],
        workload: Workload,
        warm_up: Duration,
        runs: u32,
    ) -> Result<()> {
        let new = |contender| Series { contender, workload, target: None, write_rate: None };
        let mut all: Vec<Series> = contenders.iter().map(new).collect();
        for series in all.iter_mut().filter(|_| !warm_up.is_zero()) {
            note(format_args!("{}: warming up for {warm_up:?}", series.label()));
            self.warm_up(series, warm_up, runs == 0).await.context(series.label())?;
        }
        for run in 1..=runs {
            for series in &mut all {
                let report = self.timed_run(series, run == runs).await.context(series.label())?;
                note(format_args!("{}: {}", series.label(), summary(&report)));
                self.table.add_run(series.contender.kind, &report, self.has_tls);
            }
        }
        Ok(())
    }

    async fn warm_up(
        &mut self,
        series: &mut Series<'_>,
        time: Duration,
        is_last: bool,
    ) -> Result<()> {
        series.contender.resume()?;
        let mut left = time;
        // The byte limit may cut it into several runs.
        while left > LEAD_IN || left == time {
            let length = Length {
                warm_up: Duration::ZERO,
                timed: left.max(LEAD_IN),
                bytes_max: self.args.max_bytes,
            };
            series.open().await?;
            left = left.saturating_sub(Duration::from_secs_f64(
                series.run(length, || Ok(())).await?.seconds,
            ));
            series.close(false).await?;
        }
        // It ran in cold memory, and may be much faster in warm.
        series.write_rate = series.write_rate.map(|rate| rate * 2.0);
        series.close(is_last).await?;
        self.memory.refill()?;
        series.contender.pause()
    }

    async fn timed_run(&mut self, series: &mut Series<'_>, is_last: bool) -> Result<Report> {
        let length =
            Length { warm_up: LEAD_IN, timed: self.args.duration, bytes_max: self.args.max_bytes };
        // Memory that is freed and then not used goes cold, and takes seconds to warm again.
        let seconds = (length.warm_up + length.timed).as_secs_f64();
        let expected =
            series.write_rate.map_or(u64::MAX, |rate| (2.0 * rate * seconds) as u64 + (128 << 20));
        series.contender.resume()?;
        series.open().await?;
        self.memory.refill()?;
        series.contender.settle()?;
        let report = series.run(length, || self.memory.release(expected)).await?;
        series.close(is_last).await?;
        self.memory.refill()?;
        series.contender.pause()?;
        Ok(report)
    }

    async fn restart(&mut self, contender: &mut Contender) -> Result<Duration> {
        self.memory.release(u64::MAX)?;
        contender.resume()?;
        let mut targets = Vec::new();
        for (preset, _) in STORED_AT_CRASH {
            targets.push(contender.new_target(self.args.workload(preset)).await?);
        }
        for (target, (_, bytes)) in targets.iter_mut().zip(STORED_AT_CRASH) {
            target.fill(bytes.min(self.args.max_bytes)).await?;
        }
        let time = contender.crash_and_recover(&mut targets).await?;
        contender.pause()?;
        Ok(time)
    }
}

impl Series<'_> {
    fn label(&self) -> String {
        format!("{}, {}", self.workload.preset.name(), self.contender.kind.title())
    }

    async fn open(&mut self) -> Result<()> {
        if self.target.is_none() {
            self.target = Some(self.contender.new_target(self.workload).await?);
        }
        Ok(())
    }

    async fn run(
        &mut self,
        length: Length,
        on_ready: impl FnOnce() -> Result<()>,
    ) -> Result<Report> {
        let target = self.target.as_mut().context("it has no topic")?;
        let stored = target.stored_bytes;
        let report = target.run(length, on_ready).await?;
        let rate =
            (target.stored_bytes - stored) as f64 / (report.seconds + length.warm_up.as_secs_f64());
        self.write_rate = Some(rate);
        Ok(report)
    }

    /// Deletes the topic if it is not needed again or has grown large.
    async fn close(&mut self, is_last: bool) -> Result<()> {
        let grows = self.workload.replay_bytes.is_none();
        match self
            .target
            .take_if(|target| is_last || (grows && target.stored_bytes > KEPT_BYTES_MAX))
        {
            Some(target) => self.contender.delete(target).await,
            None => Ok(()),
        }
    }
}

fn summary(report: &Report) -> String {
    let mut text = format!("{} MB/s for {} s", Figure(report.mb_per_s), Figure(report.seconds));
    if let Some(latency) = report.reader_latency_ms.as_ref().or(report.ack_latency_ms.as_ref()) {
        text += &format!(", p99 {} ms", Figure(latency.p99));
    }
    if let Some(broker) = &report.broker {
        text += &format!(
            ", {} CPU s/GiB, broker {:.0}%",
            Figure(broker.cpu_s_per_gib),
            broker.busy * 100.0
        );
    }
    text += &format!(", client {:.0}%", report.client_busy * 100.0);
    if report.mb_per_s_each_second.len() > 2 {
        text += &format!(", each second {:.0?}", report.mb_per_s_each_second);
    }
    text
}
