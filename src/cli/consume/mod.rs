//! `weirlog consume`: prints records, alone or as a member of a group.

mod grouped;
mod printer;

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use clap::builder::NonEmptyStringValueParser;

use super::args::{self, BrokerArgs};
use super::position::{self, Bounds, Start};
use crate::client::{Client, Topic};
use printer::{Output, Piece};

const FETCH_WAIT: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub struct Args {
    topic: String,
    #[command(flatten)]
    broker: BrokerArgs,
    /// Read only these partitions
    #[arg(short, long = "partition", value_name = "N", value_delimiter = ',')]
    partitions: Vec<i32>,
    /// Share the topic with this consumer group: start at its offsets, and commit what is printed
    #[arg(short, long, value_name = "NAME", conflicts_with = "partitions", value_parser = NonEmptyStringValueParser::new())]
    group: Option<String>,
    /// For how long the group keeps this member's partitions if it is killed
    #[arg(long, value_name = "DURATION", default_value = "45s", requires = "group", value_parser = args::positive_duration)]
    session_timeout: Duration,
    /// Where to start in each partition: beginning, end (implies --follow), an offset, or -N for
    /// N before the end
    #[arg(long, value_name = "WHERE", default_value = "beginning", allow_negative_numbers = true, value_parser = position::start)]
    from: Start,
    /// Start at a time: 2030-01-31T12:00:00Z, milliseconds since 1970, or an age such as 10m
    #[arg(long, value_name = "TIME", conflicts_with = "from", value_parser = position::since)]
    since: Option<Start>,
    /// Stop after this many records
    #[arg(short = 'n', long, value_name = "N")]
    count: Option<u64>,
    /// Wait for new records instead of stopping at the end
    #[arg(short, long)]
    follow: bool,
    /// Also print the records of open and aborted transactions
    #[arg(long)]
    uncommitted: bool,
    /// Print each record's key and this separator before its value
    #[arg(short = 'K', long, value_name = "TEXT", value_parser = args::separator)]
    key_separator: Option<String>,
    /// Print whole records as JSON Lines, which `produce --json` reads
    #[arg(long, conflicts_with = "key_separator")]
    json: bool,
}

impl Args {
    fn start(&self) -> Start {
        self.since.unwrap_or(self.from)
    }

    fn follows(&self) -> bool {
        self.follow || self.from == Start::End
    }
}

pub fn run(args: Args) -> Result<()> {
    let runtime = super::runtime()?;
    let outcome = runtime.block_on(async {
        let mut client = args.broker.connect().await?;
        client.reads_committed = !args.uncommitted;
        let topic = client.topic(&args.topic, false).await?;
        let mut reader = Reader { args: &args, client, topic, output: Output::new(&args) };
        match &args.group {
            Some(group) => grouped::consume(reader, group).await,
            None => reader.read_alone().await,
        }
    });
    // A write to stdout may never return.
    runtime.shutdown_background();
    outcome
}

struct Reader<'a> {
    args: &'a Args,
    client: Client,
    topic: Topic,
    output: Output,
}

impl Reader<'_> {
    async fn read_alone(&mut self) -> Result<()> {
        let partitions = match &self.args.partitions[..] {
            [] => (0..self.topic.partition_count()).collect(),
            chosen => chosen.to_vec(),
        };
        let bounds = position::bounds(&mut self.client, &mut self.topic, partitions).await?;
        let starts = self.args.start().offsets(&mut self.client, &mut self.topic, &bounds).await?;
        self.output.progress.start_at(starts);
        self.read(&bounds).await
    }

    /// Prints from where the output stands, until the count or the ends.
    async fn read(&mut self, bounds: &BTreeMap<i32, Bounds>) -> Result<()> {
        let follows = self.args.follows();
        let end_of =
            |partition: i32| if follows { i64::MAX } else { bounds[&partition].readable_end };
        let mut wait = Duration::ZERO;
        loop {
            let mut offsets = self.output.progress.offsets();
            offsets.retain(|&partition, offset| *offset < end_of(partition));
            if self.output.progress.is_counted_out() {
                return Ok(());
            } else if offsets.is_empty() {
                self.note_open_transactions(bounds);
                return Ok(());
            }
            let fetched = self.client.fetch(&mut self.topic, offsets.clone(), wait).await?;
            // While one leader has records, an idle one must not hold up the round.
            let idle = fetched.values().all(|each| each.records.is_empty());
            wait = if idle { FETCH_WAIT } else { Duration::ZERO };
            let pieces = fetched.into_iter().map(|(partition, each)| Piece {
                partition,
                records: each.records,
                aborted: each.aborted,
                wanted: offsets[&partition]..end_of(partition),
            });
            self.output.print(pieces.collect()).await?;
        }
    }

    fn note_open_transactions(&self, bounds: &BTreeMap<i32, Bounds>) {
        for (&partition, Bounds { end, readable_end, .. }) in bounds {
            if readable_end < end {
                super::note(format_args!(
                    "A transaction is open in {} from offset {readable_end}; --uncommitted reads \
                     on to {end}.",
                    self.topic.describe(partition)
                ));
            }
        }
    }
}
