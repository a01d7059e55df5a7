//! `weirlog bench mqtt`: the same publishers against weirlog and Mosquitto in turn, counted at one reader.

mod publishers;
mod readers;

use std::io::{self, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::value_parser;

use super::super::readings::{Metric, Reading};
use super::super::workload::run_time;
use super::super::{interrupt, usage};
use super::contender::Kind;
use super::host::{self, Process};
use super::make_work_dir;
use super::table::Table;
use crate::cli::note;
use publishers::{PAYLOAD_BYTES, Publishers};

const LEAD_IN: Duration = Duration::from_millis(500);
const PATIENCE: Duration = Duration::from_secs(30);
/// For each second of a run, and one more.
const DISK_BYTES: u64 = 1 << 30;
/// Messages in flight on each connection, and the titles of the rate and the cost. 20 is the
/// default of paho and of libmosquitto.
const ROWS: [(u16, [&str; 2]); 2] = [
    (1, ["messages a second, 1 in flight", "broker CPU µs a message, 1 in flight"]),
    (20, ["messages a second, 20 in flight", "broker CPU µs a message, 20 in flight"]),
];
/// Without these it drops what its subscriber has not yet acknowledged.
const MOSQUITTO_SETTINGS: &str = "allow_anonymous true\nuser root\nmax_inflight_messages 0\nmax_queued_messages 0\n\
     connection_messages false\n";

#[derive(clap::Args)]
pub struct Args {
    /// Publishers, each on its own connection
    #[arg(long, value_name = "N", default_value = "5000", value_parser = value_parser!(u32).range(1..=9000))]
    connections: u32,
    /// Runs on each broker
    #[arg(long, value_name = "N", default_value = "3", value_parser = value_parser!(u32).range(1..=100))]
    runs: u32,
    /// The timed part of each run
    #[arg(short, long, value_name = "DURATION", default_value = "2s", value_parser = run_time)]
    duration: Duration,
    /// Mosquitto's program
    #[arg(long, value_name = "PATH", default_value = "/usr/sbin/mosquitto")]
    mosquitto: PathBuf,
    /// Run weirlog alone
    #[arg(long, conflicts_with = "mosquitto")]
    alone: bool,
    /// Keep weirlog's data in a temporary directory under this one
    #[arg(long, value_name = "DIR", default_value = ".")]
    work_dir: PathBuf,
}

/// A broker for one run.
struct Peer {
    process: Process,
    mqtt: SocketAddr,
    kafka: SocketAddr,
    dir: tempfile::TempDir,
}

pub fn run(args: &Args) -> Result<()> {
    let mut kinds = vec![Kind::Weirlog];
    if !args.alone {
        let program = args.mosquitto.display();
        ensure!(args.mosquitto.is_file(), "there is no {program}: pass --mosquitto, or --alone");
        kinds.extend([Kind::MosquittoQos1, Kind::MosquittoQos0]);
    }
    let (client_core, broker_cores) = host::choose_cores(1)?;
    let broker_core = broker_cores[0];
    let work_dir = make_work_dir(&args.work_dir, DISK_BYTES * (args.duration.as_secs() + 1))?;
    let conditions = format!(
        "Median (lowest to highest) of {} run(s) of {:?}: {} connections publish {PAYLOAD_BYTES} bytes at QoS 1, \
         counted at one reader. Broker on core {broker_core}, clients on core {client_core}; {}.",
        args.runs,
        args.duration,
        args.connections,
        host::choose_network(),
    );
    note(&conditions);
    host::pin_to(&[client_core])?;
    let mut table = Table::new(kinds.clone());
    for (window, titles) in ROWS {
        for &kind in (0..args.runs).flat_map(|_| &kinds) {
            let mut peer = Peer::start(kind, &args.mosquitto, work_dir.path(), broker_core)?;
            let readings = peer.measure(kind, args, window, titles);
            peer.check_alive().and(readings).context(kind.title()).map(|readings| {
                table.add_readings(kind, &readings);
            })?;
        }
    }
    Ok(write!(io::stdout(), "{table}\n{conditions}\n")?)
}

impl Peer {
    fn start(kind: Kind, mosquitto: &Path, work_dir: &Path, core: usize) -> Result<Peer> {
        let dir = tempfile::tempdir_in(work_dir)?;
        let held = [TcpListener::bind("127.0.0.1:0")?, TcpListener::bind("127.0.0.1:0")?];
        let (mqtt, kafka, file) =
            (held[0].local_addr()?, held[1].local_addr()?, dir.path().join("config"));
        drop(held);
        let mut command;
        if kind == Kind::Weirlog {
            std::fs::write(
                &file,
                format!("[[listener]]\nprotocol = 'mqtt'\naddress = '{mqtt}'\n"),
            )?;
            command = Command::new(std::env::current_exe()?);
            command.args(["serve", "--shards", "1", "--listen", &kafka.to_string()]);
            command.arg("--data-dir").arg(dir.path().join("data")).arg("--config").arg(file);
        } else {
            let listener = format!("listener {} {}\n", mqtt.port(), mqtt.ip());
            std::fs::write(&file, listener + MOSQUITTO_SETTINGS)?;
            command = Command::new(mosquitto);
            command.arg("-c").arg(file);
        }
        let process = Process::start(command, &dir.path().join("log"), Some(&[core]))?;
        let (mut peer, started) = (Peer { process, mqtt, kafka, dir }, Instant::now());
        while TcpStream::connect(mqtt).is_err() {
            peer.check_alive().and(interrupt::check())?;
            ensure!(started.elapsed() < PATIENCE, "{} did not start", kind.title());
            std::thread::sleep(Duration::from_millis(5));
        }
        Ok(peer)
    }

    fn check_alive(&mut self) -> Result<()> {
        let last_words = || host::last_words(&self.dir.path().join("log"));
        ensure!(self.process.0.try_wait()?.is_none(), "the broker ended: {}", last_words());
        Ok(())
    }

    fn measure(
        &self,
        kind: Kind,
        args: &Args,
        window: u16,
        titles: [&'static str; 2],
    ) -> Result<[Reading; 2]> {
        let (read, pid) = (Arc::new(AtomicU64::new(0)), self.process.0.id() as i32);
        let reader = match kind {
            Kind::Weirlog => readers::consume(self.kafka, read.clone()),
            _ => readers::subscribe(self.mqtt, (kind == Kind::MosquittoQos1).into(), read.clone())?,
        };
        let mut publishers = Publishers::connect(self.mqtt, args.connections, window)?;
        host::sync(self.dir.path())?;
        publishers.run(LEAD_IN)?;
        let look = || anyhow::Ok((read.load(Relaxed), usage::cpu(pid)?, usage::own_cpu()));
        let (started, before) = (Instant::now(), look()?);
        publishers.run(args.duration)?;
        let (seconds, after) = (started.elapsed().as_secs_f64(), look()?);
        // It ends only with the broker.
        if reader.is_finished() {
            reader.join().expect("a reader does not panic").context("the reader failed")?;
        }
        let count = (after.0 - before.0) as f64;
        ensure!(count > 0.0, "the reader got no message");
        let client_busy = Some((after.2 - before.2).as_secs_f64() / seconds);
        let reading =
            |title, value| Reading { metric: Metric::new(title, title), value, client_busy };
        let cpu_us = (after.1 - before.1).as_secs_f64() * 1e6;
        Ok([reading(titles[0], count / seconds), reading(titles[1], cpu_us / count)])
    }
}
