//! Kafka 4.4's topic settings: each one's name, type, range and default.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::str::FromStr;

use Kind::{Boolean, GzipLevel, Int, List, Long, OneOf, Ratio, Replicas};

pub struct Definition {
    pub name: &'static str,
    pub kind: Kind,
    /// `None` for Kafka's internal settings, which are listed only where they are set.
    pub default: Option<&'static str>,
    /// Why no value but the default can be honoured.
    pub fixed_because: Option<&'static str>,
}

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
}

const UNLIMITED: &str = "9223372036854775807";
const CODECS: &[&str] = &["uncompressed", "zstd", "lz4", "snappy", "gzip", "producer"];

/// In name order.
pub const TABLE: &[Definition] = &[
    setting("cleanup.policy", List(&["compact", "delete"]), "delete"),
    setting("compression.gzip.level", GzipLevel, "-1"),
    setting("compression.lz4.level", Int(1..=17), "9"),
    setting("compression.type", OneOf(CODECS), "producer")
        .fixed("batches are stored as their producer compressed them"),
    setting("compression.zstd.level", Int(-131_072..=22), "3"),
    setting("delete.retention.ms", Long(0), "86400000"),
    setting("errors.deadletterqueue.group.enable", Boolean, "false")
        .fixed("there are no share groups"),
    setting("file.delete.delay.ms", Long(0), "60000"),
    setting("flush.messages", Long(1), UNLIMITED),
    setting("flush.ms", Long(0), UNLIMITED),
    setting("follower.replication.throttled.replicas", Replicas, ""),
    setting("index.interval.bytes", Int(0..=i32::MAX), "4096"),
    Definition { default: None, ..setting("internal.segment.bytes", Int(1..=i32::MAX), "") },
    setting("leader.replication.throttled.replicas", Replicas, ""),
    setting("local.retention.bytes", Long(-2), "-2"),
    setting("local.retention.ms", Long(-2), "-2"),
    setting("max.compaction.lag.ms", Long(1), UNLIMITED),
    setting("max.decompressed.message.bytes", Int(1..=2_147_483_639), "2147483639")
        .fixed("the limit on decompression is the same for every topic"),
    setting("max.message.bytes", Int(0..=i32::MAX), "1048588"),
    // Kafka allows one hour, which refuses every record of a device whose clock is wrong.
    setting("message.timestamp.after.max.ms", Long(0), UNLIMITED),
    setting("message.timestamp.before.max.ms", Long(0), UNLIMITED),
    setting("message.timestamp.type", OneOf(&["CreateTime", "LogAppendTime"]), "CreateTime"),
    setting("min.cleanable.dirty.ratio", Ratio, "0.5"),
    setting("min.compaction.lag.ms", Long(0), "0"),
    setting("min.insync.replicas", Int(1..=i32::MAX), "1"),
    setting("preallocate", Boolean, "false"),
    setting("remote.copy.lag.bytes", Long(-1), "-1"),
    setting("remote.copy.lag.ms", Long(-1), "0"),
    setting("remote.log.copy.disable", Boolean, "false"),
    setting("remote.log.delete.on.disable", Boolean, "false"),
    setting("remote.storage.enable", Boolean, "false").fixed("there is no remote storage"),
    setting("retention.bytes", Long(i64::MIN), "-1"),
    setting("retention.ms", Long(-1), "604800000"),
    setting("segment.bytes", Int(1_048_576..=i32::MAX), "1073741824"),
    setting("segment.index.bytes", Int(4..=i32::MAX), "10485760"),
    setting("segment.jitter.ms", Long(0), "0"),
    setting("segment.ms", Long(1), "604800000"),
    setting("unclean.leader.election.enable", Boolean, "false"),
];

const fn setting(name: &'static str, kind: Kind, default: &'static str) -> Definition {
    Definition { name, kind, default: Some(default), fixed_because: None }
}

pub fn find(name: &str) -> Option<&'static Definition> {
    TABLE.binary_search_by_key(&name, |definition| definition.name).ok().map(|index| &TABLE[index])
}

impl Definition {
    const fn fixed(self, because: &'static str) -> Definition {
        Definition { fixed_because: Some(because), ..self }
    }
}

impl Kind {
    /// Checks a trimmed value. The causes are in Kafka's words, which people search for.
    pub fn check(&self, value: &str) -> Result<(), String> {
        match self {
            Boolean => require(
                value.eq_ignore_ascii_case("true") || value.eq_ignore_ascii_case("false"),
                "Expected value to be either true or false",
            ),
            Int(range) => bounded(number(value, "INT")?, range),
            Long(minimum) => bounded(number(value, "LONG")?, &(*minimum..=i64::MAX)),
            Ratio => bounded(number(value, "DOUBLE")?, &(0.0..=1.0)),
            GzipLevel => require(
                matches!(number(value, "INT")?, -1 | 1..=9),
                "Value must be between 1 and 9 or equal to -1",
            ),
            OneOf(words) => one_of(value, words),
            List(words) => list_items(value).try_for_each(|item| one_of(item, words)),
            Replicas => require(
                value == "*" || list_items(value).all(|item| item.is_empty() || is_replica(item)),
                "Value must be the literal '*' or a list of replicas in the format \
                 [partitionId]:[brokerId],[partitionId]:[brokerId],...",
            ),
        }
    }
}

/// The items of a trimmed list. An empty text has none.
pub fn list_items(value: &str) -> impl Iterator<Item = &str> {
    value.split(',').map(str::trim).filter(move |_| !value.is_empty())
}

fn require(holds: bool, otherwise: impl Display) -> Result<(), String> {
    if holds { Ok(()) } else { Err(otherwise.to_string()) }
}

fn number<T: FromStr>(value: &str, type_name: &str) -> Result<T, String> {
    value.parse().map_err(|_| format!("Not a number of type {type_name}"))
}

fn bounded<T: PartialOrd + Display>(value: T, range: &RangeInclusive<T>) -> Result<(), String> {
    require(value >= *range.start(), format_args!("Value must be at least {}", range.start()))?;
    require(value <= *range.end(), format_args!("Value must be no more than {}", range.end()))
}

fn one_of(value: &str, words: &[&str]) -> Result<(), String> {
    require(words.contains(&value), format_args!("String must be one of: {}", words.join(", ")))
}

fn is_replica(item: &str) -> bool {
    let is_id = |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit());
    item.split_once(':').is_some_and(|(partition, broker)| is_id(partition) && is_id(broker))
}
