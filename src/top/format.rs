//! Numbers in few characters, and other people's text made safe to show.

use jiff::Timestamp;
use ratatui::text::Span;

use crate::text::Escaped;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Unit {
    /// Every digit, as for an offset.
    Exact,
    Count,
    Rate,
    Bytes,
    ByteRate,
    Percent,
    Ratio,
    Micros,
    Seconds,
    /// Seconds, with a sign.
    Skew,
    /// These three take milliseconds since 1970.
    Clock,
    Minute,
    Date,
}

impl Unit {
    pub fn show(self, value: f64) -> String {
        match self {
            Unit::Exact => format!("{value:.0}"),
            Unit::Count => scaled(value, &["", "k", "M", "G", "T", "P"]),
            Unit::Rate => Unit::Count.show(value) + "/s",
            Unit::Bytes => scaled(value.round(), &[" B", " kB", " MB", " GB", " TB", " PB"]),
            Unit::ByteRate => Unit::Bytes.show(value) + "/s",
            Unit::Percent if value > 0.0 && value < 0.95 => format!("{:.1}%", value.max(0.1)),
            Unit::Percent => format!("{value:.0}%"),
            Unit::Ratio => format!("{value:.1}x"),
            Unit::Micros => scaled(value, &[" µs", " ms", " s"]),
            Unit::Seconds => duration(value),
            Unit::Skew if value.abs() < 1.0 => "<1s".into(),
            Unit::Skew => {
                format!("{}{}", if value < 0.0 { '-' } else { '+' }, duration(value.abs()))
            }
            Unit::Clock => time(value, "%H:%M:%S"),
            Unit::Minute => time(value, "%Y-%m-%d %H:%M"),
            Unit::Date => time(value, "%Y-%m-%d %H:%M:%S"),
        }
    }
}

/// Three digits, in steps of a thousand.
fn scaled(mut value: f64, suffixes: &[&str]) -> String {
    let mut step = 0;
    while value.abs() >= 999.5 && step + 1 < suffixes.len() {
        (value, step) = (value / 1000.0, step + 1);
    }
    let decimals = match value.abs() {
        size if step == 0 => usize::from(size < 9.95 && (size * 10.0).round() % 10.0 != 0.0),
        ..9.995 => 2,
        ..99.95 => 1,
        _ => 0,
    };
    format!("{value:.decimals$}{}", suffixes[step])
}

fn duration(seconds: f64) -> String {
    match seconds.round() as u64 {
        _ if (0.0005..0.9995).contains(&seconds) => format!("{:.0}ms", seconds * 1000.0),
        whole @ ..60 => format!("{whole}s"),
        whole @ ..3600 => format!("{}m{:02}s", whole / 60, whole % 60),
        whole @ ..86_400 => format!("{}h{:02}m", whole / 3600, whole / 60 % 60),
        whole @ ..8_640_000 => format!("{}d{:02}h", whole / 86_400, whole / 3600 % 24),
        whole => format!("{}d", whole / 86_400),
    }
}

fn time(ms: f64, pattern: &str) -> String {
    let time = Timestamp::from_millisecond(ms as i64);
    time.map_or_else(|_| format!("{ms:.0}"), |time| time.strftime(pattern).to_string())
}

pub fn share(part: u64, whole: u64) -> f64 {
    if whole == 0 { 0.0 } else { part as f64 * 100.0 / whole as f64 }
}

/// With control characters and invalid UTF-8 spelled out.
pub fn safe(text: impl AsRef<[u8]>) -> String {
    Escaped(text.as_ref()).to_string().replace('\t', "\\t")
}

pub fn width(text: &str) -> usize {
    Span::raw(text).width()
}

/// The length in bytes of the longest start of `text` that fits `columns`.
fn fitting(text: &str, columns: usize) -> usize {
    let mut used = 0;
    let past = text.char_indices().find(|(at, character)| {
        used += width(&text[*at..at + character.len_utf8()]);
        used > columns
    });
    past.map_or(text.len(), |(at, _)| at)
}

/// Ends with an ellipsis if it had to be cut.
pub fn clip(text: &str, columns: usize) -> String {
    if fitting(text, columns) == text.len() {
        return text.to_owned();
    }
    format!("{}…", &text[..fitting(text, columns.saturating_sub(1))])
}

/// Breaks at spaces where there are any.
pub fn wrap(mut text: &str, columns: usize) -> Vec<&str> {
    let mut lines = Vec::new();
    loop {
        let end = fitting(text, columns).max(text.ceil_char_boundary(1));
        if end == text.len() {
            lines.push(text);
            return lines;
        }
        let space = text[..text.ceil_char_boundary(end + 1)].rfind(' ');
        let (line, rest) = text.split_at(space.filter(|&at| at > end / 2).unwrap_or(end));
        lines.push(line);
        text = rest.strip_prefix(' ').unwrap_or(rest);
    }
}

/// A member id without most of the UUID at its end.
pub fn short_member(id: &str) -> &str {
    let suffix = id.len().checked_sub(36).and_then(|at| id.get(at..));
    let has_uuid = suffix.is_some_and(|suffix| uuid::Uuid::try_parse(suffix).is_ok());
    if has_uuid { &id[..id.len() - 32] } else { id }
}
