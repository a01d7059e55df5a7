//! The keys of the config file and their ranges.

use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::Duration;

use bytesize::{GIB, KIB, MIB, PIB, TIB};

use super::document::{self, Problem, Table, Value};
use super::{
    Config, ConfigError, Groups, IoChoice, Limits, LogLevel, Overrides, Profile, SHARDS, Security,
    Storage, TopicDefaults, Transactions, listener, quoted, watching,
};

pub const LOG_LEVELS: &[(&str, LogLevel)] =
    &[("info", LogLevel::Info), ("warn", LogLevel::Warn), ("error", LogLevel::Error)];
pub const PROFILES: &[(&str, Profile)] = &[
    ("balanced", Profile::Balanced),
    ("throughput", Profile::Throughput),
    ("latency", Profile::Latency),
];
pub const IO_CHOICES: &[(&str, IoChoice)] =
    &[("auto", IoChoice::Auto), ("io_uring", IoChoice::Uring), ("threads", IoChoice::Threads)];
const RETENTION_MAX: Duration = Duration::from_hours(36_500 * 24);

/// Reads `text`, which came from `path`. The flags are consulted only for what they permit.
pub fn parse(path: &Path, text: &str, overrides: &Overrides) -> Result<Config, ConfigError> {
    let home = path.parent().unwrap_or(path);
    read_config(text, home, overrides).map_err(|problem| ConfigError::File {
        path: path.into(),
        line: document::line_at(text, problem.position),
        problem: problem.message,
    })
}

fn read_config(text: &str, home: &Path, overrides: &Overrides) -> Result<Config, Problem> {
    let root = document::parse(text)?;
    let root = Table::new(&root, "")?;
    let mut config = Config::default();
    root.set("profile", &mut config.profile, |value| value.choice(PROFILES))?;
    config.profile.apply(&mut config);
    root.set("log_level", &mut config.log_level, |value| value.choice(LOG_LEVELS))?;
    root.set("shards", &mut config.shards, |value| value.count(SHARDS).map(Some))?;
    if let Some(value) = root.get("storage") {
        read_storage(&value.table("storage")?, home, &mut config.storage)?;
    }
    if let Some(value) = root.get("limits") {
        read_limits(&value.table("limits")?, &mut config.limits)?;
    }
    root.set("listener", &mut config.listeners, |value| {
        listener::read_all(value, home, overrides)
    })?;
    root.set("uplink", &mut config.uplinks, |value| super::uplink::read_all(value, home))?;
    if let Some(value) = root.get("topic_defaults") {
        let table = value.table("topic_defaults")?;
        read_topic_defaults(&table, &config.limits, &mut config.topic_defaults)?;
    }
    if let Some(value) = root.get("metrics") {
        config.metrics = watching::read_metrics(value, home)?;
    }
    if let Some(value) = root.get("status") {
        watching::read_status(value, &mut config)?;
    }
    if let Some(value) = root.get("compaction") {
        value.table("compaction")?.set("io_rate", &mut config.compaction_rate, |value| {
            size_or("unlimited", value, 64 * KIB..=TIB)
        })?;
    }
    if let Some(value) = root.get("security") {
        read_security(&value.table("security")?, &mut config.security)?;
    }
    if let Some(value) = root.get("groups") {
        read_groups(value, &mut config.groups)?;
    }
    if let Some(value) = root.get("transactions") {
        read_transactions(&value.table("transactions")?, &mut config.transactions)?;
    }
    if let Some(value) = root.get("mqtt") {
        super::mqtt::read(&value.table("mqtt")?, &mut config.mqtt)?;
    }
    Ok(config)
}

fn read_storage(table: &Table<'_>, home: &Path, storage: &mut Storage) -> Result<(), Problem> {
    table.set("dirs", &mut storage.dirs, |value| {
        let dirs = value.elements().into_iter().map(|dir| dir.read(|text| directory(text, home)));
        let dirs = dirs.collect::<Result<Vec<_>, _>>()?;
        super::check_dirs(&dirs).map(|()| dirs).map_err(|problem| value.problem(&problem))
    })?;
    table.set("witness", &mut storage.witness, |value| {
        value.read(|text| directory(text, home)).map(Some)
    })?;
    table.set("stall_timeout", &mut storage.stall_timeout, |value| {
        value.duration(Duration::from_millis(100)..=Duration::from_hours(1))
    })?;
    for (key, rate) in
        [("move_rate", &mut storage.move_rate), ("scrub_rate", &mut storage.scrub_rate)]
    {
        table.set(key, rate, |value| size_or("unlimited", value, 64 * KIB..=TIB))?;
    }
    table.set("scrub_interval", &mut storage.scrub_interval, |value| {
        word_or("never", value, || {
            value.duration(Duration::from_secs(1)..=Duration::from_hours(365 * 24))
        })
    })?;
    table.set("commit_delay", &mut storage.commit_delay, |value| {
        value.duration(Duration::ZERO..=Duration::from_secs(10))
    })?;
    table.set("write_size", &mut storage.write_size, |value| value.size(64 * KIB..=8 * MIB))?;
    table.set("keep_free", &mut storage.keep_free, |value| size_or("auto", value, 0..=PIB))?;
    table.set("max_size", &mut storage.max_size, |value| {
        size_or("unlimited", value, 4 * MIB..=PIB)
    })?;
    table.set("io", &mut storage.io, |value| value.choice(IO_CHOICES))
}

pub(super) fn size_or(
    word: &str,
    value: Value<'_>,
    range: RangeInclusive<u64>,
) -> Result<Option<u64>, Problem> {
    word_or(word, value, || value.size(range))
}

/// `None` if the value is `word`.
fn word_or<T>(
    word: &str,
    value: Value<'_>,
    read: impl FnOnce() -> Result<T, Problem>,
) -> Result<Option<T>, Problem> {
    if value.is_word(word) {
        return Ok(None);
    }
    read().map(Some).map_err(|problem| Problem {
        message: format!("{} ({word:?} is allowed too)", problem.message),
        ..problem
    })
}

/// A relative path starts at the file, so that the data is found from any working directory.
pub(super) fn directory(text: &str, home: &Path) -> Result<PathBuf, String> {
    if text.is_empty() || text.trim() != text {
        return Err(format!("{} is empty, or has a space at one end", quoted(text)));
    }
    if text.starts_with(['~', '$']) {
        return Err(format!("only a shell expands {}; write the full path", quoted(text)));
    }
    Ok(home.join(text))
}

fn read_limits(table: &Table<'_>, limits: &mut Limits) -> Result<(), Problem> {
    let bytes = |size| usize::try_from(size).unwrap_or(usize::MAX);
    table.set("memory", &mut limits.memory, |value| value.size(16 * MIB..=TIB).map(bytes))?;
    table
        .set("request_size", &mut limits.request_size, |value| value.size(KIB..=GIB).map(bytes))?;
    table.set("connections", &mut limits.connections, |value| value.count(1..=1_000_000))?;
    table.set(
        "connections_per_address",
        &mut limits.connections_per_address,
        |value| match value.is_word("unlimited") {
            true => Ok(None),
            false => value.count(1..=1_000_000).map(Some),
        },
    )?;
    for (key, time) in
        [("idle_time", &mut limits.idle_time), ("login_time", &mut limits.login_time)]
    {
        table.set(key, time, |value| {
            value.duration(Duration::from_millis(100)..=Duration::from_hours(365 * 24))
        })?;
    }
    table.set("partitions", &mut limits.partitions, |value| value.count(1..=10_000_000))?;
    table.set("topics", &mut limits.topics, |value| value.count(1..=10_000_000))?;
    table.set("producer_ids", &mut limits.producer_ids, |value| value.count(1..=1_000_000_000))?;
    table.set("open_segments", &mut limits.open_segments, |value| value.count(16..=1_000_000))?;
    // Half of the kernel's default vm.max_map_count, which the allocator shares.
    table.set("index_maps", &mut limits.index_maps, |value| value.count(16..=32_768))
}

fn read_topic_defaults(
    table: &Table<'_>,
    limits: &Limits,
    defaults: &mut TopicDefaults,
) -> Result<(), Problem> {
    table.set("partitions", &mut defaults.partitions, |value| {
        value.count(1..=limits.partitions.min(10_000)).map(|count| count as i32)
    })?;
    table.set("retention", &mut defaults.retention, retention)?;
    table.set("segment_size", &mut defaults.segment_size, |value| value.size(MIB..=GIB))?;
    table.set("auto_create", &mut defaults.auto_create, Value::flag)
}

fn retention(value: Value<'_>) -> Result<Option<Duration>, Problem> {
    // -1 is how Kafka spells it.
    if value.is_word("-1") {
        return Ok(None);
    }
    word_or("forever", value, || value.duration(Duration::from_secs(1)..=RETENTION_MAX))
}

fn read_groups(value: Value<'_>, groups: &mut Groups) -> Result<(), Problem> {
    let table = value.table("groups")?;
    table.set("max", &mut groups.max, |value| value.count(1..=10_000_000))?;
    table.set("offsets_retention", &mut groups.offsets_retention, retention)?;
    for (key, field) in [
        ("min_session_timeout", &mut groups.min_session_timeout),
        ("max_session_timeout", &mut groups.max_session_timeout),
        ("session_timeout", &mut groups.session_timeout),
        ("heartbeat_interval", &mut groups.heartbeat_interval),
    ] {
        table.set(key, field, |value| {
            value.duration(Duration::from_millis(10)..=Duration::from_hours(24))
        })?;
    }
    table.set("initial_delay", &mut groups.initial_delay, |value| {
        value.duration(Duration::ZERO..=Duration::from_mins(5))
    })?;
    if groups.min_session_timeout > groups.max_session_timeout {
        return Err(value.problem("min_session_timeout is longer than max_session_timeout"));
    }
    if groups.heartbeat_interval >= groups.session_timeout {
        return Err(value.problem("heartbeat_interval must be shorter than session_timeout"));
    }
    Ok(())
}

fn read_transactions(table: &Table<'_>, transactions: &mut Transactions) -> Result<(), Problem> {
    let second = Duration::from_secs(1);
    table.set("max_ids", &mut transactions.max_ids, |value| value.count(1..=10_000_000))?;
    table.set("max_timeout", &mut transactions.max_timeout, |value| {
        value.duration(second..=Duration::from_hours(24))
    })?;
    table.set("id_expiry", &mut transactions.id_expiry, |value| {
        value.duration(second..=RETENTION_MAX)
    })
}

fn read_security(table: &Table<'_>, security: &mut Security) -> Result<(), Problem> {
    let name = |text: &str| match text.strip_prefix("User:").unwrap_or(text) {
        "" | "*" => Err(format!("{} is not the name of one user", quoted(text))),
        name => Ok(name.to_owned()),
    };
    table.set("super_users", &mut security.super_users, |list| {
        list.elements().into_iter().map(|value| value.read(name)).collect()
    })?;
    table.set("session_lifetime", &mut security.session_lifetime, |value| {
        word_or("forever", value, || value.duration(Duration::from_secs(1)..=RETENTION_MAX))
    })
}
