//! The types of topic settings: which texts each accepts, and how Kafka writes them back.

use std::collections::HashSet;
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::str::FromStr;

use Kind::{Boolean, GzipLevel, Int, List, Long, Names, OneOf, Ratio, Replicas};

use crate::config::shown::ValueType;

pub enum Kind {
    Boolean,
    Int(RangeInclusive<i32>),
    /// A 64-bit number with this minimum.
    Long(i64),
    Ratio,
    GzipLevel,
    OneOf(&'static [&'static str]),
    /// Any number of these words, with commas between them.
    List(&'static [&'static str]),
    Replicas,
    Names,
}

impl Kind {
    pub fn value_type(&self) -> ValueType {
        match self {
            Boolean => ValueType::Boolean,
            Int(_) | GzipLevel => ValueType::Int,
            Long(_) => ValueType::Long,
            Ratio => ValueType::Double,
            OneOf(_) => ValueType::String,
            List(_) | Replicas | Names => ValueType::List,
        }
    }

    /// Checks a value, and gives its one plain spelling. The causes are in Kafka's words, which
    /// people search for.
    pub fn read(&self, value: &str) -> Result<String, String> {
        let value = value.trim();
        match self {
            Boolean => {
                let value = value.to_ascii_lowercase();
                let is_known = value == "true" || value == "false";
                require(is_known, "Expected value to be either true or false").map(|()| value)
            }
            Int(range) => bounded(value, "INT", range).map(|number| number.to_string()),
            Long(minimum) => {
                bounded(value, "LONG", &(*minimum..=i64::MAX)).map(|number| number.to_string())
            }
            Ratio => bounded(value, "DOUBLE", &(0.0..=1.0)).map(as_java_prints),
            GzipLevel => match bounded(value, "INT", &(i32::MIN..=i32::MAX))? {
                level @ (-1 | 1..=9) => Ok(level.to_string()),
                _ => Err("Value must be between 1 and 9 or equal to -1".to_owned()),
            },
            OneOf(words) => one_of(value, words).map(|()| value.to_owned()),
            List(words) => {
                list_items(value).try_for_each(|item| one_of(item, words))?;
                Ok(joined(list_items(value)))
            }
            Names => require(list_items(value).all(|item| !item.is_empty()), "A name is empty")
                .map(|()| joined(list_items(value))),
            Replicas => require(
                value == "*" || list_items(value).all(|item| item.is_empty() || is_replica(item)),
                "Value must be the literal '*' or a list of replicas in the format \
                 [partitionId]:[brokerId],[partitionId]:[brokerId],...",
            )
            .map(|()| joined(list_items(value))),
        }
    }
}

/// The items of a list. A blank text has none.
pub fn list_items(value: &str) -> impl Iterator<Item = &str> {
    let is_blank = value.trim().is_empty();
    value.split(',').map(str::trim).filter(move |_| !is_blank)
}

/// A list of the items, each once.
pub fn joined<'a>(items: impl Iterator<Item = &'a str>) -> String {
    let mut seen = HashSet::new();
    Vec::from_iter(items.filter(|item| seen.insert(*item))).join(",")
}

/// Tools compare the text: `1.0`, `0.25`, `1.0E-4`.
fn as_java_prints(ratio: f64) -> String {
    if ratio == 0.0 || ratio >= 1e-3 {
        return format!("{ratio:?}");
    }
    let text = format!("{ratio:E}");
    if text.contains('.') { text } else { text.replace('E', ".0E") }
}

fn require(holds: bool, otherwise: impl Display) -> Result<(), String> {
    if holds { Ok(()) } else { Err(otherwise.to_string()) }
}

fn bounded<T: FromStr + PartialOrd + Display>(
    text: &str,
    type_name: &str,
    range: &RangeInclusive<T>,
) -> Result<T, String> {
    let value: T = text.parse().map_err(|_| format!("Not a number of type {type_name}"))?;
    require(value >= *range.start(), format_args!("Value must be at least {}", range.start()))?;
    require(value <= *range.end(), format_args!("Value must be no more than {}", range.end()))?;
    Ok(value)
}

fn one_of(value: &str, words: &[&str]) -> Result<(), String> {
    require(words.contains(&value), format_args!("String must be one of: {}", words.join(", ")))
}

fn is_replica(item: &str) -> bool {
    let is_id = |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit());
    item.split_once(':').is_some_and(|(partition, broker)| is_id(partition) && is_id(broker))
}
