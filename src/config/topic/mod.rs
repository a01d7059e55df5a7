//! Topic settings, under Kafka's names: checking what a client sets, and what then holds.

mod edit;
mod kind;
mod name;
mod table;
#[cfg(test)]
mod tests;
pub mod typed;

use std::borrow::Cow;
use std::collections::BTreeMap;

use super::shown::{Layer, Shown, Source};
use super::{TopicDefaults, closest, quoted};
use crate::record::{Codec, Levels};
pub use edit::{Edit, edit};
pub use name::{NAME_LEN_MAX, NameError, check_name};
use table::{Definition, TABLE};

/// The settings that a topic was given, as the client spelled them.
pub type Overrides = BTreeMap<String, String>;

/// Values are kept with their topic, in memory and in the state log.
const VALUE_BYTES_MAX: usize = 32_767;

/// Kafka leaves this unset by default, so a topic shows it as a layer only once it is configured.
pub(super) const RETENTION_ON_BROKER: &str = "log.retention.ms";

/// What the log and the produce path need to know about a topic.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Settings {
    pub segment_bytes: u64,
    pub segment_ms: i64,
    pub max_message_bytes: usize,
    /// `None` keeps the producer's.
    pub codec: Option<Codec>,
    pub levels: Levels,
    /// The policy includes `delete`. Without it, neither retention applies.
    pub delete: bool,
    pub retention_ms: Option<i64>,
    pub retention_bytes: Option<u64>,
    pub retention_by_timestamp: bool,
    pub drop_oldest: bool,
    pub copies: Option<usize>,
    pub min_in_sync: u8,
    pub unclean_election: bool,
    pub compact: bool,
    pub delete_retention_ms: i64,
    pub min_compaction_lag_ms: i64,
    pub max_compaction_lag_ms: i64,
    pub min_dirty_ratio: f64,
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

/// Kafka answers each of these with INVALID_CONFIG. Users' text is held quoted and escaped.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SettingError {
    #[error("Unknown topic config name: {name}{}", guess.map(|name| format!("; did you mean {name}?")).unwrap_or_default())]
    Unknown { name: String, guess: Option<&'static str> },
    #[error("Invalid value {value} for configuration {name}: {cause}")]
    Invalid { name: &'static str, value: String, cause: String },
    #[error("{name} {restriction}")]
    Unsupported { name: &'static str, restriction: String },
    #[error("Can't {operation} to key {name} because its type is not LIST.")]
    NotAList { operation: &'static str, name: String },
    #[error("min.compaction.lag.ms ({min}) is greater than max.compaction.lag.ms ({max})")]
    CompactionLags { min: i64, max: i64 },
}

/// Refuses what Kafka refuses, and what Kafka accepts but weirlog cannot honour.
pub fn check(overrides: &Overrides) -> Result<(), SettingError> {
    for (name, value) in overrides {
        plain_value(name, value)?;
    }
    let values = Values { defaults: &TopicDefaults::default(), overrides };
    let (min, max) =
        (values.number("min.compaction.lag.ms"), values.number("max.compaction.lag.ms"));
    if min > max {
        return Err(SettingError::CompactionLags { min, max });
    }
    Ok(())
}

/// Checks one setting, and gives its one plain spelling.
pub fn plain_value(name: &str, value: &str) -> Result<String, SettingError> {
    check_value(known(name)?, value)
}

pub fn check_known(name: &str) -> Result<(), SettingError> {
    known(name).map(drop)
}

fn known(name: &str) -> Result<&'static Definition, SettingError> {
    table::find(name).ok_or_else(|| SettingError::Unknown {
        name: quoted(name),
        guess: closest(name, TABLE.iter().map(|definition| definition.name)),
    })
}

/// Whether a setting is weirlog's own, which Kafka would refuse.
pub fn is_own(name: &str) -> bool {
    name.starts_with("weirlog.") && table::find(name).is_some()
}

pub fn pins(overrides: &Overrides) -> impl Iterator<Item = &str> {
    overrides.get("weirlog.disks").into_iter().flat_map(|names| kind::list_items(names))
}

/// Returns the value in its plain spelling.
fn check_value(definition: &Definition, value: &str) -> Result<String, SettingError> {
    let name = definition.name;
    let invalid = |cause| SettingError::Invalid { name, value: quoted(value), cause };
    if value.len() > VALUE_BYTES_MAX {
        return Err(invalid(format!("Value must be no longer than {VALUE_BYTES_MAX} bytes")));
    }
    let plain = definition.kind.read(value).map_err(invalid)?;
    match definition.restriction().filter(|_| !definition.honours(&plain)) {
        Some(restriction) => Err(SettingError::Unsupported { name, restriction }),
        None => Ok(plain),
    }
}

/// Every setting that Kafka lists for a topic, in name order, as the client spelled it.
pub fn describe(defaults: &TopicDefaults, overrides: &Overrides) -> Vec<Described> {
    let values = Values { defaults, overrides };
    let described = TABLE.iter().filter_map(|definition| {
        let (value, source) = values.lookup(definition)?;
        Some(Described { name: definition.name, value: value.into_owned(), source })
    });
    described.collect()
}

/// As `describe`, in plain spellings and with all that DescribeConfigs tells.
pub fn show(defaults: &TopicDefaults, overrides: &Overrides) -> Vec<Shown> {
    let values = Values { defaults, overrides };
    let shown = TABLE.iter().filter_map(|definition| {
        let (name, (value, source)) = (definition.name, values.lookup(definition)?);
        let value = definition.kind.read(&value).ok()?;
        let own = (source == Source::Topic).then(|| Layer { name, value: value.clone(), source });
        let layers = own.into_iter().chain(broker_layers(defaults, definition)).collect();
        let about = definition.restriction().map_or(definition.about.into(), Cow::Owned);
        Some(Shown { name, value, source, value_type: definition.kind.value_type(), layers, about })
    });
    shown.collect()
}

fn broker_layers(defaults: &TopicDefaults, definition: &Definition) -> Vec<Layer> {
    match (inherit(defaults, definition), definition.broker_name) {
        (Some((value, _)), Some(name)) => Layer::of_broker(name, &value, definition.default),
        (Some((value, Source::Broker)), None) => {
            Layer::of_broker(RETENTION_ON_BROKER, &value, None)
        }
        _ => Vec::new(),
    }
}

/// What holds for a topic that was given no settings.
pub(super) fn inherited(
    defaults: &TopicDefaults,
) -> impl Iterator<Item = (&'static Definition, Cow<'static, str>)> {
    TABLE.iter().filter_map(|definition| Some((definition, inherit(defaults, definition)?.0)))
}

fn inherit(
    defaults: &TopicDefaults,
    definition: &Definition,
) -> Option<(Cow<'static, str>, Source)> {
    let default = definition.default?;
    let configured = match definition.name {
        "retention.ms" => Some(defaults.retention_ms().to_string()),
        "segment.bytes" => Some(defaults.segment_size.to_string()),
        _ => None,
    };
    Some(match configured {
        Some(value) if value != default => (value.into(), Source::Broker),
        _ => (default.into(), Source::Default),
    })
}

impl Settings {
    /// A value that `check` would refuse counts as not set.
    pub fn resolve(defaults: &TopicDefaults, overrides: &Overrides) -> Settings {
        let values = Values { defaults, overrides };
        let segment_bytes = values.text("internal.segment.bytes").trim().parse();
        let has_policy =
            |policy| kind::list_items(&values.text("cleanup.policy")).any(|item| item == policy);
        let retention =
            |name| Some(values.number(name)).filter(|&most| most >= 0 && has_policy("delete"));
        let level = |codec| values.number(&format!("compression.{codec}.level")) as i32;
        Settings {
            segment_bytes: segment_bytes.unwrap_or_else(|_| values.number("segment.bytes") as u64),
            segment_ms: values.number("segment.ms"),
            max_message_bytes: values.number("max.message.bytes") as usize,
            codec: match values.text("compression.type").trim() {
                "uncompressed" => Some(Codec::None),
                name => name.parse().ok(),
            },
            levels: Levels { gzip: level("gzip"), lz4: level("lz4"), zstd: level("zstd") },
            delete: has_policy("delete"),
            retention_ms: retention("retention.ms"),
            retention_bytes: retention("retention.bytes").map(|most| most as u64),
            retention_by_timestamp: values.text("weirlog.retention.by").trim() == "timestamp",
            drop_oldest: values.text("weirlog.disk.full").trim() == "drop_oldest"
                && has_policy("delete"),
            copies: values.text("weirlog.copies").trim().parse().ok(),
            min_in_sync: values.number("min.insync.replicas").try_into().unwrap_or(u8::MAX),
            unclean_election: values
                .text("unclean.leader.election.enable")
                .trim()
                .eq_ignore_ascii_case("true"),
            compact: has_policy("compact"),
            delete_retention_ms: values.number("delete.retention.ms"),
            min_compaction_lag_ms: values.number("min.compaction.lag.ms"),
            max_compaction_lag_ms: values.number("max.compaction.lag.ms"),
            min_dirty_ratio: values
                .text("min.cleanable.dirty.ratio")
                .trim()
                .parse()
                .expect("a checked ratio"),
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
        inherit(self.defaults, definition)
    }

    fn text(&self, name: &str) -> Cow<'a, str> {
        let definition = table::find(name).expect("the name is in the table");
        self.lookup(definition).map(|(value, _)| value).unwrap_or_default()
    }

    fn number(&self, name: &str) -> i64 {
        self.text(name).trim().parse().expect("a checked value of a whole-number setting")
    }
}
