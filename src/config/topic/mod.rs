//! Topic settings, under Kafka's names: checking what a client sets, and what then holds.

mod table;
#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::collections::BTreeMap;

use super::{TopicDefaults, closest, quoted};
use table::{Definition, TABLE};

/// The settings that a topic was given, as the client spelled them.
pub type Overrides = BTreeMap<String, String>;

/// Values are kept with their topic, in memory and in the state log.
const VALUE_BYTES_MAX: usize = 32_767;

/// What the log and the produce path need to know about a topic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Settings {
    pub segment_bytes: u64,
    pub segment_ms: i64,
    pub max_message_bytes: usize,
    pub compact: bool,
    pub log_append_time: bool,
    pub timestamp_before_max_ms: i64,
    pub timestamp_after_max_ms: i64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Described {
    pub name: &'static str,
    pub value: String,
    pub source: Source,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Topic,
    /// From `[topic_defaults]`, where that differs from Kafka's default.
    Broker,
    Default,
}

/// Kafka answers each of these with INVALID_CONFIG. Users' text is held quoted and escaped.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SettingError {
    #[error("Unknown topic config name: {name}{}", guess.map(|name| format!("; did you mean {name}?")).unwrap_or_default())]
    Unknown { name: String, guess: Option<&'static str> },
    #[error("Invalid value {value} for configuration {name}: {cause}")]
    Invalid { name: &'static str, value: String, cause: String },
    #[error("{name} can only be {default} in weirlog, because {because}")]
    Unsupported { name: &'static str, default: &'static str, because: &'static str },
    #[error("min.compaction.lag.ms ({min}) is greater than max.compaction.lag.ms ({max})")]
    CompactionLags { min: i64, max: i64 },
}

/// Refuses what Kafka refuses, and what Kafka accepts but weirlog cannot honour.
pub fn check(overrides: &Overrides) -> Result<(), SettingError> {
    for (name, value) in overrides {
        let definition = table::find(name).ok_or_else(|| SettingError::Unknown {
            name: quoted(name),
            guess: closest(name, TABLE.iter().map(|definition| definition.name)),
        })?;
        check_value(definition, value)?;
    }
    let values = Values { defaults: &TopicDefaults::default(), overrides };
    let (min, max) =
        (values.number("min.compaction.lag.ms"), values.number("max.compaction.lag.ms"));
    if min > max {
        return Err(SettingError::CompactionLags { min, max });
    }
    Ok(())
}

fn check_value(definition: &Definition, value: &str) -> Result<(), SettingError> {
    let name = definition.name;
    let invalid = |cause| SettingError::Invalid { name, value: quoted(value), cause };
    if value.len() > VALUE_BYTES_MAX {
        return Err(invalid(format!("Value must be no longer than {VALUE_BYTES_MAX} bytes")));
    }
    definition.kind.check(value.trim()).map_err(invalid)?;
    match (definition.fixed_because, definition.default) {
        (Some(because), Some(default)) if !value.trim().eq_ignore_ascii_case(default) => {
            Err(SettingError::Unsupported { name, default, because })
        }
        _ => Ok(()),
    }
}

/// Every setting that Kafka lists for a topic, in name order.
pub fn describe(defaults: &TopicDefaults, overrides: &Overrides) -> Vec<Described> {
    let values = Values { defaults, overrides };
    let described = TABLE.iter().filter_map(|definition| {
        let (value, source) = values.lookup(definition)?;
        Some(Described { name: definition.name, value: value.into_owned(), source })
    });
    described.collect()
}

impl Settings {
    /// A value that `check` would refuse counts as not set.
    pub fn resolve(defaults: &TopicDefaults, overrides: &Overrides) -> Settings {
        let values = Values { defaults, overrides };
        let segment_bytes = values.text("internal.segment.bytes").trim().parse();
        Settings {
            segment_bytes: segment_bytes.unwrap_or_else(|_| values.number("segment.bytes") as u64),
            segment_ms: values.number("segment.ms"),
            max_message_bytes: values.number("max.message.bytes") as usize,
            compact: table::list_items(&values.text("cleanup.policy"))
                .any(|item| item == "compact"),
            log_append_time: values.text("message.timestamp.type").trim() == "LogAppendTime",
            timestamp_before_max_ms: values.number("message.timestamp.before.max.ms"),
            timestamp_after_max_ms: values.number("message.timestamp.after.max.ms"),
        }
    }
}

/// The three layers of a topic's settings: its own, the broker's and the table's.
struct Values<'a> {
    defaults: &'a TopicDefaults,
    overrides: &'a Overrides,
}

impl<'a> Values<'a> {
    fn lookup(&self, definition: &Definition) -> Option<(Cow<'a, str>, Source)> {
        if let Some(value) = self.overrides.get(definition.name)
            && check_value(definition, value).is_ok()
        {
            return Some((value.into(), Source::Topic));
        }
        let default = definition.default?;
        let configured = match (definition.name, self.defaults.retention) {
            ("retention.ms", Some(retention)) => Some(retention.as_millis().to_string()),
            ("retention.ms", None) => Some("-1".to_owned()),
            ("segment.bytes", _) => Some(self.defaults.segment_size.to_string()),
            _ => None,
        };
        Some(match configured {
            Some(value) if value != default => (value.into(), Source::Broker),
            _ => (default.into(), Source::Default),
        })
    }

    fn text(&self, name: &str) -> Cow<'a, str> {
        let definition = table::find(name).expect("the name is in the table");
        self.lookup(definition).map(|(value, _)| value).unwrap_or_default()
    }

    fn number(&self, name: &str) -> i64 {
        self.text(name).trim().parse().expect("a checked value of a whole-number setting")
    }
}
