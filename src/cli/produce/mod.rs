//! `weirlog produce`: one thread turns input into batches while another sends them.

mod batcher;
mod input;

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, anyhow};
use jiff::Timestamp;
use tokio::sync::mpsc;

use super::args::{self, BrokerArgs};
use super::json::{Data, Header};
use crate::record::Codec;
use batcher::{Batcher, Round};
use input::Lines;

#[derive(clap::Args)]
pub struct Args {
    topic: String,
    /// Read this file instead of standard input
    file: Option<PathBuf>,
    #[command(flatten)]
    broker: BrokerArgs,
    /// Write every record to this partition
    #[arg(short, long, value_name = "N")]
    partition: Option<i32>,
    /// Give every record this key
    #[arg(short, long, conflicts_with_all = ["key_separator", "json"])]
    key: Option<String>,
    /// Split each line into key and value at the first of these (\t is a tab)
    #[arg(short = 'K', long, value_name = "TEXT", conflicts_with = "json", value_parser = args::separator)]
    key_separator: Option<String>,
    /// Add a header to every record; repeatable
    #[arg(short = 'H', long = "header", value_name = "NAME=VALUE", value_parser = header)]
    headers: Vec<Header<'static>>,
    /// none, gzip, snappy, lz4 or zstd
    #[arg(short = 'z', long, value_name = "CODEC", default_value = "none")]
    compression: Codec,
    /// The most that one batch holds before compression
    #[arg(long, value_name = "SIZE", default_value = "512KiB", value_parser = args::size)]
    batch_size: u64,
    /// Read whole records as JSON Lines, as `consume --json` prints them
    #[arg(long)]
    json: bool,
    /// With --json, place records by key and ignore their "partition"
    #[arg(long, requires = "json", conflicts_with = "partition")]
    repartition: bool,
    /// Send each line's bytes as they are: not UTF-8, empty, or ending in a carriage return
    #[arg(long, conflicts_with = "json")]
    raw: bool,
}

fn header(text: &str) -> Result<Header<'static>, &'static str> {
    let (name, value) = text.split_once('=').ok_or("expected NAME=VALUE")?;
    let data = |text: &str| Data(text.as_bytes().to_vec().into());
    Ok(Header { key: data(name), value: Some(data(value)) })
}

pub fn run(args: Args) -> Result<()> {
    let source = match args.file.as_ref().filter(|path| path.as_os_str() != "-") {
        Some(path) => {
            File::open(path).with_context(|| format!("cannot open {}", path.display()))?
        }
        None => File::from(io::stdin().as_fd().try_clone_to_owned()?),
    };
    super::runtime()?.block_on(produce(args, source))
}

async fn produce(args: Args, source: File) -> Result<()> {
    let mut client = args.broker.connect().await?;
    let mut topic = client.topic(&args.topic, true).await?;
    if let Some(partition) = args.partition {
        topic.check_partition(partition)?;
    }
    let producer = client.new_producer_id().await?;
    let batcher =
        Batcher::new(topic.partition_count(), producer, args.compression, args.batch_size);
    let (sender, mut rounds) = mpsc::channel(1);
    // Left behind on a send error, since it may be blocked on a terminal.
    let reader = std::thread::spawn(move || read(&args, Lines::new(source), batcher, &sender));

    let mut written = 0;
    let mut outcome = Ok(());
    while outcome.is_ok()
        && let Some(round) = rounds.recv().await
    {
        outcome = client.produce(&mut topic, round.batches).await.map(|_| written += round.records);
    }
    match outcome {
        Err(error) if written == 0 => Err(error.into()),
        Err(error) => Err(anyhow!("{error}; at least the first {written} record(s) were written")),
        Ok(()) => reader
            .join()
            .map_err(|_| anyhow!("the input thread failed"))?
            .map_err(|error| anyhow!("{error:#}; {written} record(s) were written before it")),
    }
}

/// Hands on everything before the end of the input, or before its first bad line.
fn read(
    args: &Args,
    mut lines: Lines,
    mut batcher: Batcher,
    out: &mpsc::Sender<Round>,
) -> Result<()> {
    let send = |round: Option<Round>| match round {
        Some(round) => out.blocking_send(round).map_err(|_| anyhow!("sending has stopped")),
        None => Ok(()),
    };
    let mut pump = || loop {
        if let Some(due) = batcher.due()
            && !lines.is_ready_by(due)?
        {
            send(batcher.take())?;
        }
        let (now, now_ms) =
            lines.fill().map(|()| (Instant::now(), Timestamp::now().as_millisecond()))?;
        while let Some((number, line)) = lines.next_line() {
            let place = || format!("line {number}");
            if let Some(record) = input::parse(args, line, number == 1).with_context(place)? {
                send(batcher.push(&record, now, now_ms).with_context(place)?)?;
            }
        }
        if lines.has_ended() {
            return anyhow::Ok(());
        }
    };
    let outcome = pump();
    send(batcher.take()).and(outcome)
}
