//! Typed reading of a TOML document, where every problem keeps its place in the text.

use std::borrow::Cow;
use std::ops::RangeInclusive;
use std::time::Duration;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::{closest, keys, quoted, units};

/// What is wrong, and at which byte of the text.
pub struct Problem {
    pub position: usize,
    pub message: String,
}

/// A table whose keys are all known.
pub struct Table<'a>(&'a DeTable<'a>);

/// The value of one key, or one element of it.
#[derive(Clone, Copy)]
pub struct Value<'a> {
    key: &'a str,
    value: &'a Spanned<DeValue<'a>>,
}

pub fn parse(text: &str) -> Result<DeTable<'_>, Problem> {
    parse_naming(text, |position| {
        let line = text.split('\n').nth(line_at(text, position) - 1).unwrap_or_default();
        // The message is logged, shown and sent on.
        let may_be_secret = line.contains('@') || line.to_lowercase().contains("pass");
        if may_be_secret { "this".into() } else { quoted(line.trim()) }
    })
}

/// For a text that holds secrets.
pub fn parse_unquoted(text: &str) -> Result<DeTable<'_>, Problem> {
    parse_naming(text, |_| "this".into())
}

fn parse_naming(text: &str, line: impl FnOnce(usize) -> String) -> Result<DeTable<'_>, Problem> {
    DeTable::parse(text).map(Spanned::into_inner).map_err(|error| {
        let position = error.span().map_or(0, |span| span.start);
        let cause = error.message().replace(char::is_control, " ");
        Problem { position, message: format!("{} is not valid TOML: {cause}", line(position)) }
    })
}

/// The values of a table whose keys the caller checks.
pub fn members<'a>(table: &'a DeTable<'a>) -> Vec<Value<'a>> {
    table.iter().map(|(key, value)| Value { key: key.get_ref(), value }).collect()
}

/// The number, from 1, of the line that holds the byte at `position`.
pub fn line_at(text: &str, position: usize) -> usize {
    1 + text.bytes().take(position).filter(|byte| *byte == b'\n').count()
}

impl<'a> Table<'a> {
    /// Checks the keys of the table called `name`, which is empty for the top level.
    pub fn new(table: &'a DeTable<'a>, name: &str) -> Result<Self, Problem> {
        Table::with_keys(table, &keys::names_in(name))
    }

    fn with_keys(table: &'a DeTable<'a>, known: &[&str]) -> Result<Self, Problem> {
        let unknown = table.keys().filter(|key| !known.contains(&key.get_ref().as_ref()));
        match unknown.min_by_key(|key| key.span().start) {
            None => Ok(Table(table)),
            Some(key) => Err(Problem {
                position: key.span().start,
                message: unknown_key(key.get_ref(), known),
            }),
        }
    }

    pub fn get(&self, key: &'a str) -> Option<Value<'a>> {
        self.0.get(key).map(|value| Value { key, value })
    }

    /// Replaces `target` with what `read` makes of the key's value, if the key is there.
    pub fn set<T>(
        &self,
        key: &'a str,
        target: &mut T,
        read: impl FnOnce(Value<'a>) -> Result<T, Problem>,
    ) -> Result<(), Problem> {
        if let Some(value) = self.get(key) {
            *target = read(value)?;
        }
        Ok(())
    }
}

fn unknown_key(key: &str, known: &[&str]) -> String {
    let advice = match keys::KEYS
        .iter()
        .find(|known| known.name == key)
        .map(|known| known.table)
        .or(keys::names_in("").contains(&key).then_some(""))
    {
        Some("") => "it belongs at the top of the file, before any [table]".to_owned(),
        Some(table) => format!("did you mean to put it under {}?", keys::heading(table)),
        None => spelling_advice(key, known),
    };
    format!("unknown key {}; {advice}", quoted(key))
}

/// For a key that is none of `known`.
pub fn spelling_advice(key: &str, known: &[&str]) -> String {
    match closest(key, known.iter().copied()) {
        Some(name) => format!("did you mean \"{name}\"?"),
        None => format!("the keys here are {}", known.join(", ")),
    }
}

impl<'a> Value<'a> {
    pub fn key(self) -> &'a str {
        self.key
    }

    /// Its problems go under `key` from now on.
    pub fn named(self, key: &'a str) -> Value<'a> {
        Value { key, ..self }
    }

    pub fn position(self) -> usize {
        self.value.span().start
    }

    /// `None` unless it is a table.
    pub fn members(self) -> Option<Vec<Value<'a>>> {
        self.value.get_ref().as_table().map(members)
    }

    /// For a name, which would not keep its spelling as a number.
    pub fn text(self) -> Result<&'a str, Problem> {
        self.value.get_ref().as_str().ok_or_else(|| self.mismatch("text in quotes"))
    }

    pub fn problem(self, cause: impl AsRef<str>) -> Problem {
        let message = format!("{}: {}", self.key, cause.as_ref());
        Problem { position: self.position(), message }
    }

    fn mismatch(self, expected: &str) -> Problem {
        self.problem(format!(
            "expected {expected}, found a TOML {}",
            self.value.get_ref().type_str()
        ))
    }

    pub fn table(self, name: &str) -> Result<Table<'a>, Problem> {
        self.table_with(&keys::heading(name), &keys::names_in(name))
    }

    pub fn table_with(self, heading: &str, known: &[&str]) -> Result<Table<'a>, Problem> {
        let table = self.value.get_ref().as_table();
        Table::with_keys(table.ok_or_else(|| self.mismatch(&format!("a {heading} table")))?, known)
    }

    /// The elements of an array. Any other value is a list of one.
    pub fn elements(self) -> Vec<Value<'a>> {
        match self.value.get_ref().as_array() {
            Some(array) => array.iter().map(|value| Value { value, ..self }).collect(),
            None => vec![self],
        }
    }

    /// Hands a single value to `read` as text, so that `4` and `"4"` mean the same.
    pub fn read<T>(self, read: impl FnOnce(&str) -> Result<T, String>) -> Result<T, Problem> {
        let text: Cow<'_, str> = match self.value.get_ref() {
            DeValue::String(text) => text.as_ref().into(),
            DeValue::Integer(number) => i64::from_str_radix(number.as_str(), number.radix())
                .map_err(|_| self.problem("the number is too large"))?
                .to_string()
                .into(),
            DeValue::Float(number) => number.as_str().into(),
            DeValue::Boolean(flag) => flag.to_string().into(),
            _ => return Err(self.mismatch("a single value")),
        };
        read(&text).map_err(|cause| self.problem(cause))
    }

    /// One of `choices`, by its name in any letter case.
    pub fn choice<T: Copy>(self, choices: &[(&str, T)]) -> Result<T, Problem> {
        self.read(|text| {
            let names = || choices.iter().map(|choice| choice.0);
            let found = choices.iter().find(|choice| choice.0.eq_ignore_ascii_case(text.trim()));
            found.map(|choice| choice.1).ok_or_else(|| {
                let guess =
                    closest(text, names()).map(|name| format!("; did you mean \"{name}\"?"));
                let all = names().collect::<Vec<_>>().join(", ");
                format!("{} is not one of {all}{}", quoted(text), guess.unwrap_or_default())
            })
        })
    }

    /// In any letter case.
    pub fn is_word(self, word: &str) -> bool {
        self.choice(&[(word, ())]).is_ok()
    }

    pub fn flag(self) -> Result<bool, Problem> {
        self.choice(&[("true", true), ("false", false)])
    }

    pub fn count(self, range: RangeInclusive<usize>) -> Result<usize, Problem> {
        self.read(|text| {
            let count = text.trim().parse().map_err(|_| {
                let (low, high) = (range.start(), range.end());
                format!("{} is not a whole number from {low} to {high}", quoted(text))
            })?;
            units::within(count, &range, usize::to_string)
        })
    }

    pub fn size(self, range: RangeInclusive<u64>) -> Result<u64, Problem> {
        self.read(|text| units::within(units::size(text)?, &range, units::show_size))
    }

    pub fn duration(self, range: RangeInclusive<Duration>) -> Result<Duration, Problem> {
        self.read(|text| units::within(units::duration(text)?, &range, units::show_duration))
    }
}
