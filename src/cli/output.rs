//! Tables, JSON and questions, all with other people's text escaped.

use std::fmt::Display;
use std::io::{self, BufRead, IsTerminal, Read, Write};
use std::time::Duration;

use anyhow::{Result, ensure};
use comfy_table::CellAlignment;
use comfy_table::presets::NOTHING;
use jiff::SignedDuration;
use serde::Serialize;

use crate::text::Escaped;

const ANSWER_BYTES_MAX: u64 = 1024;

pub fn json(value: &impl Serialize) -> Result<()> {
    Ok(super::json::write_line(value, &mut io::stdout().lock())?)
}

pub fn line(text: impl Display) -> Result<()> {
    Ok(writeln!(io::stdout(), "{}", escape(text))?)
}

/// A title that starts with `>` aligns its column to the right. Rows may be longer than `titles`,
/// and are then cut.
pub fn table(titles: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> Result<()> {
    let mut table = comfy_table::Table::new();
    table.load_style(NOTHING).set_header(titles.iter().map(|title| title.trim_start_matches('>')));
    let cell =
        |text: String| if text.is_empty() { "-".into() } else { escape(text).replace('\t', r"\t") };
    table.add_rows(rows.into_iter().map(|row| row.into_iter().take(titles.len()).map(cell)));
    for (column, title) in table.column_iter_mut().zip(titles) {
        column.set_padding((0, 2));
        if title.starts_with('>') {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    Ok(writeln!(io::stdout(), "{}", table.trim_fmt())?)
}

/// A table's cell, empty for `None`.
pub fn maybe(value: Option<impl Display>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

pub fn list(items: impl IntoIterator<Item = impl Display>, separator: &str) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(separator)
}

/// Such as `1h 5m` or `250ms`.
pub fn span(length: Duration) -> String {
    format!("{:#}", SignedDuration::try_from(length).unwrap_or(SignedDuration::MAX))
}

fn escape(text: impl Display) -> String {
    Escaped(text.to_string().as_bytes()).to_string()
}

#[derive(clap::Args)]
pub struct Confirmation {
    /// Do not ask before destroying anything
    #[arg(short, long)]
    yes: bool,
}

impl Confirmation {
    /// Fails unless the user agrees. `action` completes "This will ...".
    pub fn ask(&self, action: &str) -> Result<()> {
        if self.yes {
            return Ok(());
        }
        ensure!(
            io::stdin().is_terminal(),
            "this would {action}, and there is no terminal to ask on: pass --yes to go ahead"
        );
        write!(io::stderr(), "This will {}. Go ahead? [y/N] ", escape(action))?;
        let mut answer = Vec::new();
        io::stdin().lock().take(ANSWER_BYTES_MAX).read_until(b'\n', &mut answer)?;
        let agrees = matches!(answer.to_ascii_lowercase().trim_ascii(), b"y" | b"yes");
        ensure!(agrees, "nothing was changed");
        Ok(())
    }
}
