//! `weirlog consume`: prints records, without joining a group or committing offsets.

use std::collections::BTreeMap;
use std::io::{self, BufWriter, IsTerminal, StdoutLock, Write};
use std::ops::ControlFlow;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use jiff::Timestamp;

use super::args::{self, BrokerArgs};
use super::json::{self, Data};
use super::text::Escaped;
use crate::client::{Client, Position, Topic};
use crate::record::{self, Record};

const FETCH_WAIT: Duration = Duration::from_millis(500);
/// A ten-digit time is far likelier to be seconds of this century than milliseconds of 1970.
const LOOKS_LIKE_SECONDS: std::ops::Range<i64> = 1_000_000_000..10_000_000_000;

#[derive(clap::Args)]
pub struct Args {
    topic: String,
    #[command(flatten)]
    broker: BrokerArgs,
    /// Read only these partitions
    #[arg(short, long = "partition", value_name = "N", value_delimiter = ',')]
    partitions: Vec<i32>,
    /// Where to start in each partition: beginning, end (implies --follow), an offset, or -N for
    /// N before the end
    #[arg(long, value_name = "WHERE", default_value = "beginning", allow_negative_numbers = true, value_parser = start)]
    from: Start,
    /// Start at a time: 2030-01-31T12:00:00Z, milliseconds since 1970, or an age such as 10m
    #[arg(long, value_name = "TIME", conflicts_with = "from", value_parser = |text: &str| time(text, Timestamp::now()))]
    since: Option<i64>,
    /// Stop after this many records
    #[arg(short = 'n', long, value_name = "N")]
    count: Option<u64>,
    /// Wait for new records instead of stopping at the end
    #[arg(short, long)]
    follow: bool,
    /// Print each record's key and this separator before its value
    #[arg(short = 'K', long, value_name = "TEXT", value_parser = args::separator)]
    key_separator: Option<String>,
    /// Print whole records as JSON Lines, which `produce --json` reads
    #[arg(long, conflicts_with = "key_separator")]
    json: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Start {
    Beginning,
    End,
    Offset(i64),
}

fn start(text: &str) -> Result<Start, &'static str> {
    match text.to_lowercase().as_str() {
        "beginning" | "earliest" => Ok(Start::Beginning),
        "end" | "latest" => Ok(Start::End),
        number => number
            .parse()
            .map(Start::Offset)
            .map_err(|_| "expected beginning, end or an offset (for a time, use --since)"),
    }
}

fn time(text: &str, now: Timestamp) -> Result<i64, String> {
    if let Ok(ms) = text.parse::<i64>() {
        return match ms {
            ..0 => Err("it is before 1970".into()),
            _ if LOOKS_LIKE_SECONDS.contains(&ms) => {
                Err(format!("it looks like seconds; in milliseconds that is {ms}000"))
            }
            _ => Ok(ms),
        };
    }
    if let Ok(instant) = text.parse::<Timestamp>() {
        return Ok(instant.as_millisecond());
    }
    let age = args::duration(text.strip_suffix("ago").unwrap_or(text)).map_err(|_| {
        "expected a time with its zone (2030-01-31T12:00:00Z), milliseconds since 1970, or an age \
         (10m)"
    })?;
    Ok(now.as_millisecond().saturating_sub(age.as_millis() as i64))
}

pub fn run(args: Args) -> Result<()> {
    super::runtime()?.block_on(consume(&args))
}

async fn consume(args: &Args) -> Result<()> {
    let mut client = args.broker.connect().await?;
    let mut topic = client.topic(&args.topic, false).await?;
    let partitions = match &args.partitions[..] {
        [] => (0..topic.partition_count()).collect(),
        chosen => chosen.to_vec(),
    };
    let ends = client.list_offsets(&mut topic, partitions, Position::Latest).await?;
    let mut offsets = first_offsets(&mut client, &mut topic, args, &ends).await?;
    let follow = args.follow || args.from == Start::End;
    let end_of = |partition: i32| if follow { i64::MAX } else { ends[&partition] };

    let mut printer = Printer::new(args);
    let mut wait = Duration::ZERO;
    loop {
        offsets.retain(|&partition, offset| *offset < end_of(partition));
        if offsets.is_empty() || printer.remaining == 0 {
            return Ok(());
        }
        let fetched = client.fetch(&mut topic, offsets.clone(), wait).await?;
        // While one leader has records, an idle one must not hold up the round.
        let idle = fetched.values().all(|each| each.records.is_empty());
        wait = if idle { FETCH_WAIT } else { Duration::ZERO };
        for (partition, each) in fetched {
            let wanted = offsets[&partition]..end_of(partition);
            offsets.insert(partition, printer.batches(&topic, partition, &each.records, wanted)?);
        }
        printer.out.flush()?;
    }
}

async fn first_offsets(
    client: &mut Client,
    topic: &mut Topic,
    args: &Args,
    ends: &BTreeMap<i32, i64>,
) -> Result<BTreeMap<i32, i64>> {
    let position = args.since.map_or(Position::Earliest, Position::Time);
    let mut offsets = client.list_offsets(topic, ends.keys().copied(), position).await?;
    for (&partition, offset) in &mut offsets {
        let (first, end) = (*offset, ends[&partition]);
        *offset = match args.from {
            Start::Beginning if first >= 0 => first,
            Start::Beginning | Start::End => end,
            Start::Offset(back @ ..0) => end.saturating_add(back).max(first),
            Start::Offset(at) if (first..=end).contains(&at) => at,
            Start::Offset(at) => bail!(
                "offset {at} is outside {}, which starts at {first} and ends at {end}",
                topic.describe(partition)
            ),
        };
    }
    Ok(offsets)
}

struct Printer<'a> {
    args: &'a Args,
    out: BufWriter<StdoutLock<'static>>,
    to_terminal: bool,
    remaining: u64,
}

impl Printer<'_> {
    fn new(args: &Args) -> Printer<'_> {
        Printer {
            args,
            out: BufWriter::with_capacity(64 << 10, io::stdout().lock()),
            to_terminal: io::stdout().is_terminal(),
            remaining: args.count.unwrap_or(u64::MAX),
        }
    }

    /// Prints the `wanted` records of a fetch and returns the offset to fetch next.
    fn batches(
        &mut self,
        topic: &Topic,
        partition: i32,
        records: &[u8],
        mut wanted: std::ops::Range<i64>,
    ) -> Result<i64> {
        let damaged =
            |offset| format!("{} is damaged at offset {offset}", topic.describe(partition));
        let first = wanted.start;
        for batch in record::batches(records) {
            if self.remaining == 0 || wanted.is_empty() {
                return Ok(wanted.start);
            }
            let header = record::Header::parse(batch).with_context(|| damaged(wanted.start))?;
            ensure!(
                record::crc_matches(batch),
                "{}: its CRC does not match",
                damaged(wanted.start)
            );
            // Transaction markers take offsets but are not data.
            if !header.is_control() {
                let mut written = Ok(());
                record::for_each_record(batch, |record| {
                    if wanted.contains(&record.offset) {
                        written = self.record(partition, &record);
                        self.remaining -= 1;
                    }
                    match written {
                        Ok(()) if self.remaining > 0 => ControlFlow::Continue(()),
                        _ => ControlFlow::Break(()),
                    }
                })
                .with_context(|| damaged(wanted.start))?;
                written?;
            }
            wanted.start = wanted.start.max(header.next_offset());
        }
        ensure!(
            records.is_empty() || wanted.start > first,
            "{}, or predates Kafka 0.11: the broker sent no whole batch",
            damaged(first)
        );
        Ok(wanted.start)
    }

    fn record(&mut self, partition: i32, record: &Record) -> io::Result<()> {
        if self.args.json {
            let header = |(key, value): (_, Option<_>)| json::Header {
                key: Data::new(key),
                value: value.map(Data::new),
            };
            let line = json::Line {
                topic: Some(self.args.topic.as_str().into()),
                partition: Some(partition),
                offset: Some(record.offset),
                timestamp: Some(record.timestamp),
                key: record.key.map(Data::new),
                value: record.value.map(Data::new),
                headers: record.headers().map(header).collect(),
            };
            return line.write(&mut self.out);
        }
        if let Some(separator) = &self.args.key_separator {
            self.bytes(record.key.unwrap_or_default())?;
            self.bytes(separator.as_bytes())?;
        }
        self.bytes(record.value.unwrap_or_default())?;
        self.out.write_all(b"\n")
    }

    fn bytes(&mut self, bytes: &[u8]) -> io::Result<()> {
        if self.to_terminal {
            write!(self.out, "{}", Escaped(bytes))
        } else {
            self.out.write_all(bytes)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_are_instants_milliseconds_or_ages() {
        let now = Timestamp::from_millisecond(1_900_000_000_000).unwrap();
        for (text, ms) in [
            ("2001-09-09T03:46:40+02:00", 1_000_000_000_000),
            ("2001-09-09 01:46:40.5z", 1_000_000_000_500),
            ("1000000000000", 1_000_000_000_000),
            ("10m", 1_899_999_400_000),
            ("1 hour ago", 1_899_996_400_000),
        ] {
            assert_eq!(time(text, now), Ok(ms), "{text}");
        }
        assert!(time("1700000000", now).unwrap_err().contains("seconds"));
        assert!(time("2030-01-31T12:00:00", now).unwrap_err().contains("zone"));
    }
}
