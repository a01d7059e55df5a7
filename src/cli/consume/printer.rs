//! Prints records on a thread of its own, so that a blocked stdout holds up nothing else, and keeps
//! account of how far each partition has been written out.

use std::collections::BTreeMap;
use std::io::{self, IsTerminal, Write};
use std::ops::{ControlFlow, Range};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use parking_lot::Mutex;
use tokio::task::JoinHandle;

use super::Args;
use crate::cli::json::{self, Data};
use crate::client::Aborted;
use crate::record::{self, Record};
use crate::text::Escaped;

const WRITE_BYTES: usize = 64 << 10;
/// A pipe takes this much whole or not at all, so a member knows exactly what it has printed.
const GROUP_WRITE_BYTES: usize = libc::PIPE_BUF;

/// One partition's part of a fetch.
pub struct Piece {
    pub partition: i32,
    pub records: Bytes,
    pub aborted: Aborted,
    pub wanted: Range<i64>,
}

pub struct Progress {
    /// The first offset of each partition that has not been written out.
    offsets: Mutex<BTreeMap<i32, i64>>,
    remaining: AtomicU64,
    halted: AtomicBool,
}

impl Progress {
    pub fn offsets(&self) -> BTreeMap<i32, i64> {
        self.offsets.lock().clone()
    }

    /// Only while nothing is being printed.
    pub fn start_at(&self, offsets: BTreeMap<i32, i64>) {
        *self.offsets.lock() = offsets;
        self.halted.store(false, Relaxed);
    }

    /// Stops the printing after the write that is under way.
    pub fn halt(&self) {
        self.halted.store(true, Relaxed);
    }

    pub fn is_counted_out(&self) -> bool {
        self.remaining.load(Relaxed) == 0
    }

    fn is_stopped(&self) -> bool {
        self.is_counted_out() || self.halted.load(Relaxed)
    }
}

pub struct Output {
    pub progress: Arc<Progress>,
    format: Arc<Format>,
    printing: Option<JoinHandle<Result<()>>>,
}

impl Output {
    pub fn new(args: &Args) -> Output {
        let format = Format {
            topic: args.topic.clone(),
            json: args.json,
            key_separator: args.key_separator.clone(),
            to_terminal: io::stdout().is_terminal(),
            write_bytes: if args.group.is_some() { GROUP_WRITE_BYTES } else { WRITE_BYTES },
        };
        let remaining = args.count.unwrap_or(u64::MAX).into();
        let progress = Progress { offsets: Mutex::default(), remaining, halted: false.into() };
        Output { progress: progress.into(), format: format.into(), printing: None }
    }

    /// If this is cancelled the printing goes on, and `finish` must come before the next.
    pub async fn print(&mut self, pieces: Vec<Piece>) -> Result<()> {
        let (format, progress) = (self.format.clone(), self.progress.clone());
        self.printing = Some(tokio::task::spawn_blocking(move || {
            let mut printer = Printer { format: &format, progress: &progress, lines: Vec::new() };
            pieces.iter().try_for_each(|piece| printer.piece(piece))
        }));
        self.finish().await
    }

    pub async fn finish(&mut self) -> Result<()> {
        let Some(printing) = &mut self.printing else { return Ok(()) };
        let outcome = printing.await;
        self.printing = None;
        outcome?
    }
}

struct Printer<'a> {
    format: &'a Format,
    progress: &'a Progress,
    /// Whole records that have not been written yet.
    lines: Vec<u8>,
}

impl Printer<'_> {
    fn piece(&mut self, piece: &Piece) -> Result<()> {
        let mut next = piece.wanted.start;
        let outcome = self.batches(piece, &mut next);
        // The records before damage are still printed, but a failed write is not repeated.
        if !outcome.as_ref().is_err_and(|error| error.is::<io::Error>()) {
            self.write(self.lines.len(), piece.partition, next)?;
        }
        outcome
    }

    /// Moves `next` past all that is written or waits in `lines`.
    fn batches(&mut self, piece: &Piece, next: &mut i64) -> Result<()> {
        let Piece { partition, records, aborted, wanted } = piece;
        let (topic, mut aborted) = (&self.format.topic, aborted.clone());
        let damaged = |at| format!("partition {partition} of {topic:?} is damaged at offset {at}");
        for batch in record::batches(records) {
            if self.progress.is_stopped() || *next >= wanted.end {
                return Ok(());
            }
            let header = record::Header::parse(batch).with_context(|| damaged(*next))?;
            ensure!(record::crc_matches(batch), "{}: its CRC does not match", damaged(*next));
            let mut goes_on = Ok(true);
            // Transaction markers take offsets but are not data.
            if !aborted.covers(batch) && !header.is_control() {
                let walked = record::for_each_record(batch, |record| {
                    if wanted.contains(&record.offset) {
                        goes_on = self.record(*partition, &record, next);
                    }
                    match goes_on {
                        Ok(true) => ControlFlow::Continue(()),
                        _ => ControlFlow::Break(()),
                    }
                });
                walked.with_context(|| damaged(*next))?;
            }
            if !goes_on? {
                return Ok(());
            }
            *next = header.next_offset().clamp(*next, wanted.end);
        }
        ensure!(
            records.is_empty() || *next > wanted.start,
            "{}, or predates Kafka 0.11: the broker sent no whole batch",
            damaged(*next)
        );
        Ok(())
    }

    /// Returns whether to go on.
    fn record(&mut self, partition: i32, record: &Record, next: &mut i64) -> io::Result<bool> {
        let earlier = self.lines.len();
        self.format.render(partition, record, &mut self.lines)?;
        if self.lines.len() > self.format.write_bytes {
            self.write(earlier, partition, *next)?;
            if self.progress.is_stopped() {
                self.lines.clear();
                return Ok(false);
            }
        }
        *next = record.offset + 1;
        Ok(self.progress.remaining.fetch_sub(1, Relaxed) > 1)
    }

    /// Writes the first `length` bytes of `lines`, which end before offset `next`. After a failure
    /// the progress stays where it was.
    fn write(&mut self, length: usize, partition: i32, next: i64) -> io::Result<()> {
        let mut out = io::stdout().lock();
        out.write_all(&self.lines[..length]).and_then(|()| out.flush())?;
        self.lines.drain(..length);
        self.progress.offsets.lock().insert(partition, next);
        Ok(())
    }
}

struct Format {
    topic: String,
    json: bool,
    key_separator: Option<String>,
    to_terminal: bool,
    write_bytes: usize,
}

impl Format {
    fn render(&self, partition: i32, record: &Record, out: &mut Vec<u8>) -> io::Result<()> {
        if self.json {
            let header = |(key, value): (_, Option<_>)| json::Header {
                key: Data::new(key),
                value: value.map(Data::new),
            };
            let line = json::Line {
                topic: Some(self.topic.as_str().into()),
                partition: Some(partition),
                offset: Some(record.offset),
                timestamp: Some(record.timestamp),
                key: record.key.map(Data::new),
                value: record.value.map(Data::new),
                headers: record.headers().map(header).collect(),
            };
            return line.write(out);
        }
        if let Some(separator) = &self.key_separator {
            self.bytes(record.key.unwrap_or_default(), out)?;
            self.bytes(separator.as_bytes(), out)?;
        }
        self.bytes(record.value.unwrap_or_default(), out)?;
        out.write_all(b"\n")
    }

    fn bytes(&self, bytes: &[u8], out: &mut Vec<u8>) -> io::Result<()> {
        if self.to_terminal { write!(out, "{}", Escaped(bytes)) } else { out.write_all(bytes) }
    }
}
