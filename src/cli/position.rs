//! Places in a partition as people name them, and the offsets that they stand for.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use jiff::Timestamp;

use super::args;
use crate::client::{Client, Position, Topic};

/// A ten-digit time is far likelier to be seconds of this century than milliseconds of 1970.
const LOOKS_LIKE_SECONDS: std::ops::Range<i64> = 1_000_000_000..10_000_000_000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Start {
    Beginning,
    End,
    /// A negative one counts back from the end.
    Offset(i64),
    /// In milliseconds since 1970.
    Time(i64),
}

pub fn start(text: &str) -> Result<Start, &'static str> {
    match text.to_lowercase().as_str() {
        "beginning" | "earliest" => Ok(Start::Beginning),
        "end" | "latest" => Ok(Start::End),
        number => number
            .parse()
            .map(Start::Offset)
            .map_err(|_| "expected beginning, end or an offset (for a time, use --since)"),
    }
}

pub fn since(text: &str) -> Result<Start, String> {
    time(text, Timestamp::now()).map(Start::Time)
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

/// A partition's first offset, and the one that its next record will get.
#[derive(Clone, Copy)]
pub struct Bounds {
    pub first: i64,
    pub end: i64,
    /// Where reading stops for now. An open transaction may put it before the end.
    pub readable_end: i64,
}

pub async fn bounds(
    client: &mut Client,
    topic: &mut Topic,
    partitions: impl IntoIterator<Item = i32>,
) -> Result<BTreeMap<i32, Bounds>> {
    // In this order, no first offset is past its end.
    let firsts = client.list_offsets(topic, partitions, Position::Earliest).await?;
    let mut stable = BTreeMap::new();
    if client.reads_committed {
        stable = client.list_offsets(topic, firsts.keys().copied(), Position::Stable).await?;
    }
    let ends = client.list_offsets(topic, firsts.keys().copied(), Position::Latest).await?;
    let all = |(index, first)| {
        let end = ends[&index];
        (index, Bounds { first, end, readable_end: stable.get(&index).copied().unwrap_or(end) })
    };
    Ok(firsts.into_iter().map(all).collect())
}

impl Start {
    /// Its offset in each partition of `bounds`.
    pub async fn offsets(
        self,
        client: &mut Client,
        topic: &mut Topic,
        bounds: &BTreeMap<i32, Bounds>,
    ) -> Result<BTreeMap<i32, i64>> {
        let mut offsets = match self {
            Start::Time(ms) => {
                client.list_offsets(topic, bounds.keys().copied(), Position::Time(ms)).await?
            }
            _ => bounds.iter().map(|(&partition, bounds)| (partition, bounds.first)).collect(),
        };
        for (&partition, offset) in &mut offsets {
            let Bounds { first, end, readable_end } = bounds[&partition];
            *offset = match self {
                Start::Beginning | Start::Time(_) if *offset >= 0 => *offset,
                Start::Beginning | Start::Time(_) | Start::End => readable_end,
                Start::Offset(back @ ..0) => readable_end.saturating_add(back).max(first),
                Start::Offset(at) if (first..=end).contains(&at) => at,
                Start::Offset(at) => bail!(
                    "offset {at} is outside {}, which starts at {first} and ends at {end}",
                    topic.describe(partition)
                ),
            };
        }
        Ok(offsets)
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
