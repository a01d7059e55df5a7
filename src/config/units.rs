//! Sizes and durations as people type them. An error is a clause that names the value and the fix.

use std::ops::RangeInclusive;
use std::time::Duration;

use bytesize::{ByteSize, MIB};
use jiff::{SignedDuration, Span, SpanRelativeTo};

use super::quoted;

/// Reads `64MB` (powers of 1000), `64 MiB` (powers of 1024) or `1.5g`, in any letter case.
///
/// A bare number counts bytes only from 1 MiB up: `256` more likely means megabytes.
pub fn size(text: &str) -> Result<u64, String> {
    let text = text.trim();
    if let Ok(number) = text.parse::<f64>()
        && (1.0..MIB as f64).contains(&number)
    {
        return Err(format!("{text} needs a unit, such as \"{text}MiB\" or \"{text}KiB\""));
    }
    let size = text.parse::<ByteSize>().map(|size| size.as_u64());
    size.map_err(|_| format!("{} is not a size such as \"64MiB\" or \"1.5GB\"", quoted(text)))
}

/// Bytes a second, such as `25MB` or `25MB/s`.
pub fn rate(text: &str) -> Result<u64, String> {
    size(text.trim().trim_end_matches("/s"))
}

/// Reads `2ms`, `7d`, `7 Days` or `1h 30m`. Only zero needs no unit.
pub fn duration(text: &str) -> Result<Duration, String> {
    let text = text.trim();
    let refuse = |why: &str| format!("{} {why}", quoted(text));
    match text.parse::<f64>() {
        Ok(0.0) => return Ok(Duration::ZERO),
        Ok(number) if number.is_normal() && number > 0.0 => {
            return Err(refuse("needs a unit: ms, s, min, h or d"));
        }
        _ => {}
    }
    if text.as_bytes().windows(2).any(|pair| pair[0] == b',' && pair[1].is_ascii_digit()) {
        return Err(refuse("is ambiguous; write the number without a comma"));
    }
    if text.split(|letter: char| !letter.is_alphabetic()).any(|unit| unit == "M") {
        return Err(refuse("could mean minutes or months; write min, or a number of days"));
    }
    let malformed = || refuse("is not a duration such as \"2ms\", \"1.5h\" or \"7d\"");
    let span: Span = text.to_lowercase().parse().map_err(|_| malformed())?;
    let length = span
        .to_duration(SpanRelativeTo::days_are_24_hours())
        .map_err(|_| refuse("has no fixed length; write a number of days"))?;
    Duration::try_from(length).map_err(|_| malformed())
}

/// Returns `value` if it lies in `range`, and otherwise says what does, spelled by `show`.
pub(super) fn within<T: PartialOrd>(
    value: T,
    range: &RangeInclusive<T>,
    show: impl Fn(&T) -> String,
) -> Result<T, String> {
    if range.contains(&value) {
        return Ok(value);
    }
    let (low, high) = (show(range.start()), show(range.end()));
    Err(format!("{} is outside the allowed range of {low} to {high}", show(&value)))
}

pub(super) fn show_size(bytes: &u64) -> String {
    ByteSize(*bytes).to_string()
}

pub(super) fn show_duration(duration: &Duration) -> String {
    format!("{:#}", SignedDuration::try_from(*duration).unwrap_or(SignedDuration::MAX))
}

/// In the largest unit that divides it. The last of `units` is 1.
fn in_units(amount: u128, units: &[(&str, u128)]) -> String {
    let found = units.iter().find(|(_, unit)| amount.is_multiple_of(*unit));
    found.map(|(name, unit)| format!("{}{name}", amount / unit)).unwrap_or_default()
}

pub fn exact_size(bytes: u64) -> String {
    in_units(
        bytes.into(),
        &[("GiB", 1 << 30), ("MiB", 1 << 20), ("MB", 1_000_000), ("KiB", 1 << 10), ("B", 1)],
    )
}

pub fn exact_duration(time: Duration) -> String {
    const SECOND: u128 = 1_000_000_000;
    let units = [
        ("d", 86_400 * SECOND),
        ("h", 3600 * SECOND),
        ("min", 60 * SECOND),
        ("s", SECOND),
        ("ms", 1_000_000),
        ("us", 1000),
        ("ns", 1),
    ];
    if time.is_zero() { "0ms".into() } else { in_units(time.as_nanos(), &units) }
}
