//! The progress of work that the broker does by itself, on stderr.

use std::time::Duration;

use anyhow::Result;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::note;
use crate::text::Escaped;

/// The pause between two questions doubles from the first to the second.
const PAUSE: std::ops::Range<Duration> = Duration::from_millis(10)..Duration::from_millis(250);
const BAR: &str = "{elapsed_precise} {wide_bar} {percent:>3}% {msg}";

/// The pause before each question of how it goes.
pub fn pauses() -> impl Iterator<Item = Duration> {
    std::iter::successors(Some(PAUSE.start), |&pause| Some((pause * 2).min(PAUSE.end)))
}

/// A bar on a terminal, and otherwise a line for each tenth.
pub struct Gauge {
    bar: ProgressBar,
    total_bytes: u64,
    tenths_told: Option<u64>,
}

impl Gauge {
    pub fn new() -> Result<Gauge> {
        let bar = ProgressBar::new(100).with_style(ProgressStyle::with_template(BAR)?);
        Ok(Gauge {
            bar: bar.with_finish(ProgressFinish::AndClear),
            total_bytes: 0,
            tenths_told: None,
        })
    }

    /// The whole is the most that has ever been left. `whereof` follows "1 MiB left".
    pub fn show(&mut self, bytes_left: u64, whereof: &str) {
        self.total_bytes = self.total_bytes.max(bytes_left);
        let percent = (self.total_bytes - bytes_left) * 100 / self.total_bytes.max(1);
        let left = format!("{} left {whereof}", bytesize::ByteSize(bytes_left));
        if !self.bar.is_hidden() {
            self.bar.set_position(percent);
            self.bar.set_message(Escaped(left.as_bytes()).to_string());
        } else if self.tenths_told < Some(percent / 10) {
            self.tenths_told = Some(percent / 10);
            note(format_args!("{percent}% done, {left}"));
        }
    }

    /// Writes a line above the bar.
    pub fn note(&self, message: &str) {
        self.bar.suspend(|| note(message));
    }
}
