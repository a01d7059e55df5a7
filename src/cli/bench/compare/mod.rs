//! `weirlog bench compare`: the same benchmarks against weirlog and Apache Kafka in turn.
//! Every broker goes through the same steps; only `contender` knows which is which.

mod cases;
mod cold;
mod contender;
mod features;
mod host;
mod kafka;
mod loads;
pub mod mqtt;
mod rows;
mod table;
mod tls;
mod tools;
mod warm_memory;

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use clap::value_parser;

use super::compaction::Size;
use super::workload::{Length, Workload, run_time};
use crate::cli::{args, note};
use contender::{Contender, Kind, Program};
use features::Turns;
use kafka::Kafka;
use loads::Comparison;
use rows::{Row, Set};
use table::Table;
use tls::Certificate;
use warm_memory::WarmMemory;

/// Disk space for each broker beside the run in progress.
const SPARE_BYTES: u64 = 4 << 30;
/// Each gets brokers of its own, so that what one stores or holds is no part of another's figures.
/// `None` is the groups, and `Restart` comes with the named workloads.
const SITTINGS: [Option<Set>; 11] = [
    Some(Set::Restart),
    Some(Set::Tls),
    None,
    Some(Set::Transactions),
    Some(Set::Compaction),
    Some(Set::Admin),
    Some(Set::Cold),
    Some(Set::Shapes),
    Some(Set::Sizing),
    Some(Set::Ceiling),
    Some(Set::Tools),
];

#[derive(clap::Args)]
pub struct Args {
    /// Workloads, group benchmarks, `restart`, `compaction`, `transactions`, `tls`, `admin` and `cold`
    /// [default: all of those], and `shapes`, `sizing`, `ceiling` and `tools`
    #[arg(long, value_name = "ROW", value_delimiter = ',', value_parser = Row::parse)]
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
    /// Untimed load before each workload, for Kafka's JIT. `fleet` comes first, for three times as long
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = run_time)]
    warm_up: Duration,
    /// End a run early after writing this much
    #[arg(long, value_name = "SIZE", default_value = "4GiB", value_parser = args::size)]
    max_bytes: u64,
    /// The timed part of each `sizing` run, which stores up to 200 MB a second
    #[arg(long, value_name = "DURATION", default_value = "3m", value_parser = run_time)]
    sizing_time: Duration,
    /// Cores for each broker, and shards for weirlog. With all of them, the client shares one
    #[arg(long, value_name = "N", default_value = "1", value_parser = value_parser!(u32).range(1..=256))]
    cores: u32,
    /// librdkafka's rdkafka_performance, for the `tools` rows
    #[arg(long, value_name = "PATH")]
    rdkafka_performance: Option<PathBuf>,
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

impl Args {
    fn wants(&self, row: Row) -> bool {
        self.rows.contains(&row) || (self.rows.is_empty() && row.is_default())
    }

    fn wants_sitting(&self, sitting: Option<Set>) -> bool {
        let has =
            |is_meant: fn(&Row) -> bool| self.rows.is_empty() || self.rows.iter().any(is_meant);
        match sitting {
            None => has(|row| matches!(row, Row::Groups(_))),
            Some(Set::Restart) => {
                has(|row| matches!(row, Row::Workload(_) | Row::Set(Set::Restart)))
            }
            Some(set) => self.wants(Row::Set(set)),
        }
    }

    fn adapt(&self, workload: Workload) -> Workload {
        Workload { idempotent: workload.idempotent || self.idempotent, ..workload }
    }

    /// The most that one run stores.
    fn run_bytes(&self) -> Result<u64> {
        let mut bytes = self.max_bytes;
        if self.wants(Row::Set(Set::Compaction)) {
            self.size.check()?;
            bytes = bytes.max(self.size.log_size.saturating_mul(2));
        }
        if self.wants(Row::Set(Set::Sizing)) {
            bytes = bytes.max(cases::SIZING_RATE_MAX * self.sizing_time.as_secs());
        }
        Ok(bytes)
    }
}

pub fn run(args: &Args) -> Result<()> {
    let mut kinds = args.brokers.clone();
    kinds.sort();
    kinds.dedup();
    let (client_core, broker_cores) = host::choose_cores(args.cores as usize)?;
    let bytes = args.run_bytes()?.saturating_add(SPARE_BYTES * kinds.len() as u64);
    let work_dir = make_work_dir(&args.work_dir, bytes)?;
    let needs_kafka = kinds != [Kind::Weirlog] || args.wants(Row::Set(Set::Tools));
    let kafka =
        needs_kafka.then(|| Kafka::fetch(args.cache_dir.as_deref()).map(Rc::new)).transpose()?;

    let network = host::choose_network();
    let java = kafka.as_ref().and_then(|kafka| kafka.java_version);
    let has_tls = args.wants(Row::Set(Set::Tls));
    let sizing = match args.wants(Row::Set(Set::Sizing)) {
        true => format!(", or {:?} for sizing", args.sizing_time),
        false => String::new(),
    };
    let conditions = format!(
        "Median (lowest to highest) of {} run(s) of up to {:?}{sizing}; memory and start are measured once. \
         Broker on cores {broker_cores:?}, client on core {client_core}; {}{network}.{}",
        args.runs,
        args.duration,
        java.map(|version| format!("Kafka 4.4 on JDK {version}; ")).unwrap_or_default(),
        if has_tls { tls::CONDITIONS } else { "" },
    );
    note(&conditions);
    host::pin_to(&[client_core])?;
    let mut memory = WarmMemory::new()?;

    let certificate =
        has_tls.then(|| Certificate::make(work_dir.path()).map(Rc::new)).transpose()?;
    let start = |kind, sitting| {
        let program = match &kafka {
            Some(kafka) if kind != Kind::Weirlog => {
                Program::Kafka(kafka.clone(), kafka_properties(sitting))
            }
            _ => Program::Weirlog { config: args.config.clone() },
        };
        let certificate = certificate.clone().filter(|_| sitting == Some(Set::Tls));
        let contender =
            Contender::start(kind, program, certificate, work_dir.path(), &broker_cores)?;
        contender.settle()?;
        contender.pause()?;
        anyhow::Ok(contender)
    };
    let (mut table, runtime) = (Table::new(kinds.clone()), crate::cli::runtime()?);
    let outcome =
        SITTINGS.into_iter().filter(|&it| args.wants_sitting(it)).try_for_each(|sitting| {
            let mut contenders: Vec<_> =
                kinds.iter().map(|&kind| start(kind, sitting)).collect::<Result<_>>()?;
            let measuring =
                measure(args, sitting, kafka.as_deref(), &mut contenders, &mut memory, &mut table);
            let outcome = runtime.block_on(measuring);
            contenders.iter_mut().try_for_each(Contender::check_alive).and(outcome)
        });
    // What was measured before a failure is still worth having.
    if !table.is_empty() {
        write!(io::stdout(), "{table}\n{conditions}\n")?;
    }
    outcome
}

/// What keeps a wait of Kafka's, or a thing that it cannot do by default, out of the figures.
fn kafka_properties(sitting: Option<Set>) -> &'static str {
    match sitting {
        Some(Set::Tls) => Certificate::KAFKA_PROPERTIES,
        // In version 2 it would hold a write for 20 ms whenever the markers of the last transaction
        // are not yet written. This way it refuses the write, and the client retries at once.
        Some(Set::Transactions) => "add.partitions.to.txn.retry.backoff.max.ms=0\n",
        // Its cleaner would sleep for up to 15 s before it starts.
        Some(Set::Compaction) => "log.cleaner.backoff.ms=20\n",
        // It would fill the disk in the five minutes between two checks.
        Some(Set::Ceiling) => "log.retention.check.interval.ms=1000\n",
        _ => "",
    }
}

async fn measure(
    args: &Args,
    sitting: Option<Set>,
    kafka: Option<&Kafka>,
    contenders: &mut [Contender],
    memory: &mut WarmMemory,
    table: &mut Table,
) -> Result<()> {
    let Some(set) = sitting else { return Turns { args, contenders, table }.groups().await };
    let (cases, sizing_time) = match set {
        Set::Restart => return Comparison::new(args, memory, table).run(contenders).await,
        Set::Ceiling => return Comparison::new(args, memory, table).ceiling(contenders).await,
        Set::Transactions => return Turns { args, contenders, table }.transactions().await,
        Set::Compaction => return Turns { args, contenders, table }.compaction().await,
        Set::Admin => return Turns { args, contenders, table }.admin().await,
        Set::Cold => return cold::measure(Turns { args, contenders, table }).await,
        Set::Tools => {
            let kafka = kafka.context("Kafka's tools are missing")?;
            return tools::measure(Turns { args, contenders, table }, kafka).await;
        }
        Set::Tls => (cases::over_tls().into(), None),
        Set::Shapes => (cases::shapes(), None),
        Set::Sizing => (cases::sizing().into(), Some(args.sizing_time)),
    };
    let mut comparison = Comparison::new(args, memory, table);
    let usual = comparison.length();
    let length = sizing_time.map_or(usual, |timed| Length { timed, bytes_max: u64::MAX, ..usual });
    comparison.rows(contenders, &cases, length).await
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
