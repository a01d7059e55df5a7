//! The records to load, and which of them compaction must leave.

use std::ops::Range;

use anyhow::{Result, ensure};
use bytes::Bytes;
use clap::value_parser;

use super::super::payload;
use crate::cli::args;
use crate::record::{Builder, Codec};

const KEY_BYTES: u64 = 16;
const RECORD_BYTES_MAX: u64 = 64 << 10;
const BATCH_BYTES: u64 = 128 << 10;
/// The client holds about five bytes for each.
const RECORDS_MAX: u64 = 500_000_000;
const WITNESSES: usize = 32;

#[derive(Clone, Copy, clap::Args)]
pub struct Size {
    /// Keys and values to load for compaction
    #[arg(long, value_name = "SIZE", default_value = "2GiB", value_parser = args::size)]
    pub log_size: u64,
    /// Different keys among them
    #[arg(long, value_name = "N", default_value = "10000000", value_parser = value_parser!(u32).range(1..))]
    keys: u32,
    /// One of those records: a key of 16 bytes and its value
    #[arg(long, value_name = "SIZE", default_value = "100B", value_parser = args::size)]
    keyed_record_size: u64,
}

impl Size {
    pub fn check(&self) -> Result<()> {
        ensure!(
            (KEY_BYTES..=RECORD_BYTES_MAX).contains(&self.keyed_record_size),
            "--keyed-record-size must be from 16 B to 64 KiB"
        );
        let (records, keys) = (self.records(), self.keys);
        ensure!(records <= RECORDS_MAX, "--log-size makes more than {RECORDS_MAX} records");
        ensure!(
            records > keys.into(),
            "--log-size makes {records} records, so with {keys} --keys none would be superseded"
        );
        Ok(())
    }

    /// The same shape at an eighth of the size.
    pub fn reduced(&self) -> Size {
        let keys = self.keys.div_ceil(8);
        let least = (u64::from(keys) + 1) * self.keyed_record_size;
        Size { log_size: least.max(self.log_size / 8), keys, ..*self }
    }

    fn records(&self) -> u64 {
        self.log_size / self.keyed_record_size
    }
}

/// Each key once, then updates of keys chosen at random, and last a record with a key of its own
/// that rolls the segment.
pub struct History {
    /// By offset.
    keys: Vec<u32>,
    survives: Vec<bool>,
    values: Vec<Vec<u8>>,
    batch_records: usize,
}

impl History {
    pub fn new(size: &Size) -> History {
        let mut random = fastrand::Rng::with_seed(1);
        let mut keys: Vec<u32> = (0..size.keys).collect();
        keys.resize_with(size.records() as usize - 1, || random.u32(..size.keys));
        // So the very end of the log has to be compacted too.
        keys.extend([keys[keys.len() - 1], size.keys]);

        let mut is_unseen = vec![true; size.keys as usize + 1];
        let is_latest = |&key: &u32| std::mem::take(&mut is_unseen[key as usize]);
        let mut survives: Vec<bool> = keys.iter().rev().map(is_latest).collect();
        survives.reverse();

        let value_bytes = (size.keyed_record_size - KEY_BYTES) as usize;
        let values = (0..251).map(|_| payload::value(value_bytes, &mut random)).collect();
        let batch_records = (BATCH_BYTES / size.keyed_record_size) as usize;
        History { keys, survives, values, batch_records }
    }

    pub fn end(&self) -> i64 {
        self.keys.len() as i64
    }

    /// The offsets of each batch, but for the last record.
    pub fn batches(&self) -> impl Iterator<Item = Range<i64>> {
        let (end, step) = (self.end() - 1, self.batch_records);
        (0..end).step_by(step).map(move |first| first..end.min(first + step as i64))
    }

    pub fn batch(&self, offsets: Range<i64>, now_ms: i64) -> Bytes {
        let mut builder = Builder::new(Codec::None);
        for offset in offsets {
            builder.push(now_ms, Some(&self.key(offset)), Some(self.value(offset)), &[]);
        }
        builder.finish()
    }

    pub fn key(&self, offset: i64) -> [u8; KEY_BYTES as usize] {
        let mut key = *b"plant/sensor....";
        key[12..].copy_from_slice(&self.keys[offset as usize].to_be_bytes());
        key
    }

    pub fn value(&self, offset: i64) -> &[u8] {
        &self.values[offset as usize % self.values.len()]
    }

    pub fn survivors(&self) -> impl Iterator<Item = i64> {
        (0..self.end()).filter(|&offset| self.survives[offset as usize])
    }

    /// Superseded records all along the log, in order. The last superseded one is among them.
    pub fn witnesses(&self) -> impl Iterator<Item = i64> {
        let stretch = self.keys.len().div_ceil(WITNESSES);
        self.survives.chunks(stretch).enumerate().filter_map(move |(index, survives)| {
            Some((index * stretch + survives.iter().rposition(|&survives| !survives)?) as i64)
        })
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn the_survivors_are_the_latest_of_each_key_and_no_witness_is_one() {
        for (log_size, keys) in [(200, 1), (100_100, 1000), (1 << 20, 3000)] {
            let size = Size { log_size, keys, keyed_record_size: 100 };
            size.check().and(size.reduced().check()).unwrap();
            let history = History::new(&size);
            let latest: BTreeMap<_, _> =
                (0..history.end()).map(|at| (history.key(at), at)).collect();
            let mut latest: Vec<_> = latest.into_values().collect();
            latest.sort();
            assert_eq!(latest.len(), keys as usize + 1);
            assert!(history.witnesses().all(|offset| !latest.contains(&offset)));
            assert_eq!(history.witnesses().last(), Some(history.end() - 3));
            assert!(history.survivors().eq(latest));
            assert!(history.batches().flatten().eq(0..history.end() - 1));
        }
    }
}
