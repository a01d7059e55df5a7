//! Checks JSON and JSON Lines, and finds each record's key. Values are stored as they were spelt.

use std::borrow::Cow;
use std::fmt;
use std::ops::Range;

use serde::Deserialize;
use serde::de::{Deserializer, IgnoredAny, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::reply::Failure;
use crate::config::quoted;
use crate::ingest::{RECORDS_MAX, Refusal};

/// A JSON string: borrowed, unless it has escapes.
#[derive(Deserialize)]
pub struct Text<'a>(#[serde(borrow)] pub Cow<'a, str>);

#[derive(Debug, Default)]
pub struct Lines {
    pub all: Vec<Line>,
    pub keys: Vec<u8>,
}

#[derive(Debug)]
pub struct Line {
    /// From 1. Blank lines count.
    pub number: usize,
    /// In the body.
    pub value: Range<usize>,
    /// In `keys`.
    pub key: Range<usize>,
}

/// Without any byte order mark.
pub fn text(body: &[u8]) -> Result<&str, Failure> {
    let text = str::from_utf8(body).map_err(|error| {
        let line = 1 + memchr::memchr_iter(b'\n', &body[..error.valid_up_to()]).count();
        let cause =
            "it is not UTF-8 text (convert it, or if it is gzip say so in Content-Encoding)";
        Failure::bad(cause).at_line(line)
    })?;
    Ok(text.strip_prefix('\u{feff}').unwrap_or(text))
}

impl Lines {
    /// One JSON value on each line that is not blank.
    pub fn parse(body: &[u8], key_field: Option<&str>) -> Result<Lines, Failure> {
        let mut lines = Lines::default();
        for (number, line) in (1..).zip(text(body)?.lines()) {
            if line.trim_ascii().is_empty() {
                continue;
            }
            if lines.all.len() == RECORDS_MAX {
                return Err(Refusal::TooMany.into());
            }
            lines.push(body, number, line, key_field)?;
        }
        Ok(lines)
    }

    /// One JSON value, over any number of lines.
    pub fn parse_one(body: &[u8], key_field: Option<&str>) -> Result<Lines, Failure> {
        let mut lines = Lines::default();
        lines.push(body, 1, text(body)?, key_field).map_err(|mut failure| {
            if failure.line > Some(1) && Lines::parse(body, None).is_ok() {
                failure.message += "; for JSON Lines, Content-Type must be application/jsonl";
            }
            failure
        })?;
        Ok(lines)
    }

    /// `json` is a part of `body`, and starts on line `number`.
    fn push(
        &mut self,
        body: &[u8],
        number: usize,
        json: &str,
        key_field: Option<&str>,
    ) -> Result<(), Failure> {
        let (value, keys_before) = (json.trim_ascii(), self.keys.len());
        let mut input = serde_json::Deserializer::from_str(json);
        let found = match key_field {
            Some(name) if value.starts_with('{') => input.deserialize_map(FieldOf(name)),
            _ => IgnoredAny::deserialize(&mut input).map(|_| None),
        };
        let found = found.and_then(|found| input.end().map(|()| found)).map_err(|error| {
            // serde counts lines from where it began.
            let words = error.to_string().replace(&format!(" line {} ", error.line()), " ");
            Failure::bad(format!("it is not JSON: {words}"))
                .at_line(number + error.line().max(1) - 1)
        })?;
        if let Some(name) = key_field {
            let key = found.and_then(|found| key_from(found.get())).ok_or_else(|| {
                let cause = format!("it has no string or number in the field {}", quoted(name));
                Failure::bad(cause).at_line(number)
            })?;
            self.keys.extend_from_slice(key.as_bytes());
        }
        let start = value.as_ptr().addr() - body.as_ptr().addr();
        let (value, key) = (start..start + value.len(), keys_before..self.keys.len());
        self.all.push(Line { number, value, key });
        Ok(())
    }
}

fn key_from(json: &str) -> Option<Cow<'_, str>> {
    match json.starts_with(|first: char| first == '-' || first.is_ascii_digit()) {
        true => Some(json.into()),
        false => serde_json::from_str::<Text>(json).ok().map(|text| text.0),
    }
}

/// Finds one field of an object, and keeps nothing of the others.
struct FieldOf<'a>(&'a str);

impl<'de> Visitor<'de> for FieldOf<'_> {
    type Value = Option<&'de RawValue>;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut found = None;
        while let Some((Text(name), value)) = map.next_entry()? {
            found = if name == self.0 { Some(value) } else { found };
        }
        Ok(found)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn listing(body: &str, lines: Lines) -> Vec<String> {
        let keys = String::from_utf8(lines.keys).unwrap();
        let show =
            |line: Line| format!("{} {} {}", line.number, &keys[line.key], &body[line.value]);
        lines.all.into_iter().map(show).collect()
    }

    #[test]
    fn files_are_taken_as_editors_save_them() {
        let body = "\u{feff}{\"id\":\"a\\u00e9\"}\r\n\r\n  \n {\"x\":{\"id\":1}, \"id\":-1.50} ";
        let lines = Lines::parse(body.as_bytes(), Some("id")).unwrap();
        let expected = [r#"1 aé {"id":"a\u00e9"}"#, r#"4 -1.50 {"x":{"id":1}, "id":-1.50}"#];
        assert_eq!(listing(body, lines), expected);
        let body = "\u{feff}{\r\n\"id\": 7\r\n}\r\n";
        let lines = Lines::parse_one(body.as_bytes(), Some("id")).unwrap();
        assert_eq!(listing(body, lines), ["1 7 {\r\n\"id\": 7\r\n}"]);
    }

    #[test]
    fn a_bad_line_is_named_with_its_cause() {
        for (body, field, expected) in [
            (&b"1\n\n{\"a\":}"[..], None, "line 3: it is not JSON: expected value at column 6"),
            (b"{}\r{}\r", None, "line 1: it is not JSON: trailing characters at column 4"),
            (b"1\n\"\xe9\"", None, "line 2: it is not UTF-8 text"),
            (b"\xff\xfe1\0", None, "line 1: it is not UTF-8 text"),
            (b"{\"id\":1}\n{\"id\":null}", Some("id"), "line 2: it has no string or number in"),
            (b"[1]", Some("id"), "line 1: it has no string or number in the field \"id\""),
        ] {
            let message = Lines::parse(body, field).unwrap_err().message;
            assert!(message.starts_with(expected), "{message}");
        }
        let message = Lines::parse_one(b"{}\n{}\n", None).unwrap_err().message;
        assert!(message.starts_with("line 2: ") && message.ends_with("jsonl"), "{message}");
    }
}
