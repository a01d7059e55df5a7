//! Cutting the input into lines, and lines into records.

use std::fs::File;
use std::io::{self, Read};
use std::time::Instant;

use anyhow::{Context, Result, anyhow, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::Args;
use crate::cli::json::{Data, Line};

const READ_BYTES: usize = 64 << 10;
const LINE_BYTES_MAX: usize = 100 << 20;

/// Unlike `BufRead::lines` it never blocks unasked, so a half-typed line holds back no others.
pub struct Lines {
    source: File,
    buffer: Vec<u8>,
    /// Where the next line starts, and up to where it is known to have no newline.
    start: usize,
    searched: usize,
    count: u64,
    ended: bool,
}

impl Lines {
    pub fn new(source: File) -> Lines {
        Lines { source, buffer: Vec::new(), start: 0, searched: 0, count: 0, ended: false }
    }

    /// Waits until `deadline` at most for `fill` to have something to read.
    pub fn is_ready_by(&self, deadline: Instant) -> Result<bool> {
        let wait = Timespec::try_from(deadline.saturating_duration_since(Instant::now()))?;
        let ready = rustix::io::retry_on_intr(|| {
            poll(&mut [PollFd::new(&self.source, PollFlags::IN)], Some(&wait))
        });
        Ok(ready.context("cannot wait for input")? > 0)
    }

    /// Reads once. Call it when `next_line` has no more.
    pub fn fill(&mut self) -> Result<()> {
        self.buffer.drain(..self.start);
        self.searched -= self.start;
        self.start = 0;
        let kept = self.buffer.len();
        ensure!(kept <= LINE_BYTES_MAX, "line {} is longer than 100 MiB", self.count + 1);
        self.buffer.resize(kept + READ_BYTES, 0);
        let read = loop {
            match self.source.read(&mut self.buffer[kept..]) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                other => break other.context("cannot read the input")?,
            }
        };
        self.buffer.truncate(kept + read);
        self.ended = read == 0;
        Ok(())
    }

    /// The next line that has been read whole, without its newline, and its number.
    pub fn next_line(&mut self) -> Option<(u64, &[u8])> {
        let newline =
            memchr::memchr(b'\n', &self.buffer[self.searched..]).map(|at| self.searched + at);
        self.searched = newline.map_or(self.buffer.len(), |at| at + 1);
        let last = (self.ended && self.start < self.buffer.len()).then_some(self.buffer.len());
        let line = self.start..newline.or(last)?;
        self.start = self.searched;
        self.count += 1;
        Some((self.count, &self.buffer[line]))
    }

    pub fn has_ended(&self) -> bool {
        self.ended
    }
}

/// The record that a line and the flags ask for, or none for a blank line.
pub fn parse<'a>(args: &'a Args, mut line: &'a [u8], is_first: bool) -> Result<Option<Line<'a>>> {
    if !args.raw {
        let remedy = if args.json { "convert it" } else { "convert it, or pass --raw" };
        let text = str::from_utf8(line).map_err(|_| anyhow!("it is not UTF-8 text ({remedy})"))?;
        let text = text.strip_prefix('\u{feff}').filter(|_| is_first).unwrap_or(text);
        if text.trim().is_empty() {
            return Ok(None);
        }
        line = text.trim_end_matches('\r').as_bytes();
        ensure!(!line.contains(&b'\r'), "it has a carriage return with no newline ({remedy})");
    }
    let mut record = if args.json { from_json(line)? } else { from_text(args, line)? };
    record.partition = args.partition.or(record.partition.filter(|_| !args.repartition));
    record.headers.extend(args.headers.iter().cloned());
    Ok(Some(record))
}

fn from_json(line: &[u8]) -> Result<Line<'static>> {
    // Serde would also take an array, as the fields in order.
    ensure!(line.trim_ascii_start().starts_with(b"{"), "expected one JSON object on each line");
    serde_json::from_slice(line).map_err(|error| {
        // Every line is serde's line 1.
        anyhow!("{}", error.to_string().replace(" at line 1 column ", " at column "))
    })
}

fn from_text<'a>(args: &'a Args, line: &'a [u8]) -> Result<Line<'a>> {
    let (key, value) = match &args.key_separator {
        None => (args.key.as_deref().map(str::as_bytes), line),
        Some(separator) => {
            let at = memchr::memmem::find(line, separator.as_bytes())
                .with_context(|| format!("it has no key separator {separator:?}"))?;
            (Some(&line[..at]), &line[at + separator.len()..])
        }
    };
    Ok(Line { key: key.map(Data::new), value: Some(Data::new(value)), ..Line::default() })
}
