//! The broker's settings: defaults, then the TOML file, then the command line.
//! `docs/configuration.md` lists every key.

mod address;
pub mod broker;
pub(crate) mod document;
mod file;
pub mod given;
pub mod keys;
mod listener;
pub mod mqtt;
pub mod shown;
mod succession;
#[cfg(test)]
mod tests;
pub mod topic;
pub mod units;
mod uplink;
mod watching;

use std::fs::File;
use std::io::{self, Read};
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::Duration;

use bytesize::{KIB, MIB};

pub use listener::{Listener, Mechanism, Protocol};
pub use succession::Loaded;
pub use uplink::{Link, Uplink};
pub use watching::StatusTopic;

const FILE_BYTES_MAX: u64 = MIB;
const SHARDS: RangeInclusive<usize> = 1..=256;
const DIRS_MAX: usize = 32;

/// Everything that `weirlog serve` is told.
#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub profile: Profile,
    /// `None` is one shard for each core that the process may use.
    pub shards: Option<usize>,
    pub log_level: LogLevel,
    /// Where metrics and health are served, and to whom.
    pub metrics: Option<Listener>,
    pub status: StatusTopic,
    pub storage: Storage,
    pub limits: Limits,
    /// At least one speaks Kafka's protocol.
    pub listeners: Vec<Listener>,
    pub uplinks: Vec<Uplink>,
    pub topic_defaults: TopicDefaults,
    pub security: Security,
    pub groups: Groups,
    pub transactions: Transactions,
    pub mqtt: mqtt::Mqtt,
    /// Bytes a second that compaction may read and write on each disk. `None` is unlimited.
    pub compaction_rate: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum LogLevel {
    #[default]
    Info,
    Warn,
    Error,
}

/// A named set of defaults. A key that is set wins over its profile.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Profile {
    #[default]
    Balanced,
    Throughput,
    Latency,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Storage {
    /// One for each disk. Never empty.
    pub dirs: Vec<PathBuf>,
    /// On another device, to break a tie between the disks.
    pub witness: Option<PathBuf>,
    pub stall_timeout: Duration,
    /// Bytes a second for each disk. `None` is unlimited.
    pub move_rate: Option<u64>,
    pub scrub_rate: Option<u64>,
    /// `None` is never.
    pub scrub_interval: Option<Duration>,
    /// How long a commit waits to gather more writes.
    pub commit_delay: Duration,
    /// How much of a partition is gathered for one write to its segment.
    pub write_size: u64,
    pub io: IoChoice,
    /// Producers are refused while less is free. `None` goes by the size of the disk.
    pub keep_free: Option<u64>,
    /// And while a disk's segments take this much.
    pub max_size: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum IoChoice {
    /// io_uring where the kernel allows it, otherwise threads.
    #[default]
    Auto,
    Uring,
    Threads,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Limits {
    /// Bytes for all that clients can make the process hold for a while.
    pub memory: usize,
    /// Bytes of one request.
    pub request_size: usize,
    pub connections: usize,
    /// `None` is unlimited, since NAT hides many devices behind one address.
    pub connections_per_address: Option<usize>,
    /// A connection is closed after this without a request.
    pub idle_time: Duration,
    /// For the TLS handshake and the login together.
    pub login_time: Duration,
    pub topics: usize,
    /// Over all topics.
    pub partitions: usize,
    /// An idempotent producer counts once for each partition that remembers it.
    pub producer_ids: usize,
    pub open_segments: usize,
    pub index_maps: usize,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Security {
    /// Names, without `User:`.
    pub super_users: Vec<String>,
    /// After this a SASL client must log in again.
    pub session_lifetime: Option<Duration>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct TopicDefaults {
    pub partitions: i32,
    /// `None` is forever.
    pub retention: Option<Duration>,
    pub segment_size: u64,
    pub auto_create: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Groups {
    /// How many there may be.
    pub max: usize,
    /// `None` is forever.
    pub offsets_retention: Option<Duration>,
    /// The range in which members of the classic protocol may choose.
    pub min_session_timeout: Duration,
    pub max_session_timeout: Duration,
    /// How long the first round of an empty classic group waits for further members.
    pub initial_delay: Duration,
    /// For members of the consumer protocol.
    pub session_timeout: Duration,
    pub heartbeat_interval: Duration,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Transactions {
    pub max_ids: usize,
    /// The longest timeout that a producer may ask for.
    pub max_timeout: Duration,
    /// How long an unused transactional id is kept.
    pub id_expiry: Duration,
}

impl Default for Transactions {
    fn default() -> Transactions {
        Transactions {
            max_ids: 100_000,
            max_timeout: Duration::from_mins(15),
            id_expiry: Duration::from_hours(7 * 24),
        }
    }
}

impl Default for Groups {
    fn default() -> Groups {
        Groups {
            max: 100_000,
            // Kafka's week would forget a site that is cut off for longer.
            offsets_retention: Some(Duration::from_hours(90 * 24)),
            min_session_timeout: Duration::from_secs(6),
            max_session_timeout: Duration::from_mins(30),
            initial_delay: Duration::ZERO,
            session_timeout: Duration::from_secs(45),
            heartbeat_interval: Duration::from_secs(3),
        }
    }
}

/// The command line's flags, which win over the file.
#[derive(Clone, Debug, Default)]
pub struct Overrides {
    pub data_dirs: Vec<PathBuf>,
    /// Unless the file names one.
    pub witness: Option<PathBuf>,
    /// Replaces the file's listeners for Kafka's protocol.
    pub listen: Option<String>,
    pub shards: Option<usize>,
    /// Applies to every listener.
    pub allow_anonymous: bool,
}

/// Displays as one sentence that names the place and the cause.
#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    #[error("cannot read the config file {path:?}: {cause}")]
    Unreadable { path: PathBuf, cause: io::Error },
    #[error("{path:?}, line {line}: {problem}")]
    File { path: PathBuf, line: usize, problem: String },
    #[error("{flag}: {problem}")]
    Flag { flag: &'static str, problem: String },
}

impl Config {
    /// Reads and checks `file`, if there is one, and applies the flags over it.
    pub fn load(file: Option<&Path>, overrides: &Overrides) -> Result<Config, ConfigError> {
        Config::read(file, overrides).map(|loaded| loaded.config)
    }

    /// As [`Config::load`], with the text. Without a file that is empty.
    pub fn read(file: Option<&Path>, overrides: &Overrides) -> Result<Loaded, ConfigError> {
        let read = |path: &Path| {
            read_text(path).map_err(|cause| ConfigError::Unreadable { path: path.into(), cause })
        };
        let text = file.map(read).transpose()?.unwrap_or_default();
        Ok(Loaded { config: Config::parse(file.unwrap_or(Path::new("")), &text, overrides)?, text })
    }

    /// Takes `text` for the contents of `path`.
    pub fn parse(path: &Path, text: &str, overrides: &Overrides) -> Result<Config, ConfigError> {
        let mut config = file::parse(path, text, overrides)?;
        config.apply(overrides)?;
        Ok(config)
    }

    fn apply(&mut self, overrides: &Overrides) -> Result<(), ConfigError> {
        let refuse = |flag, problem| ConfigError::Flag { flag, problem };
        if !overrides.data_dirs.is_empty() {
            check_dirs(&overrides.data_dirs).map_err(|problem| refuse("--data-dir", problem))?;
            self.storage.dirs = overrides.data_dirs.clone();
        }
        self.storage.witness = self.storage.witness.take().or(overrides.witness.clone());
        if let Some(witness) = self.storage.witness.as_ref().filter(|witness| {
            self.storage.dirs.iter().any(|dir| absolute(witness) == absolute(dir))
        }) {
            return Err(refuse(
                "the witness",
                format!("{witness:?} is a data directory; it must be on another device"),
            ));
        }
        if let Some(shards) = overrides.shards {
            let shards = units::within(shards, &SHARDS, usize::to_string);
            self.shards = Some(shards.map_err(|problem| refuse("--shards", problem))?);
        }
        if let Some(text) = &overrides.listen {
            let address = address::listen(text).map_err(|problem| refuse("--listen", problem))?;
            if !overrides.allow_anonymous {
                address::require_loopback(address, Protocol::Kafka, "add --allow-anonymous")
                    .map_err(|problem| refuse("--listen", problem))?;
            }
            self.listeners.retain(|listener| !listener.is_kafka());
            self.listeners.insert(0, Listener::on(address));
        }
        for listener in &mut self.listeners {
            listener.allow_anonymous |= overrides.allow_anonymous;
        }
        Ok(())
    }
}

pub fn absolute(dir: &Path) -> PathBuf {
    std::path::absolute(dir).map_or(dir.into(), |dir| dir.components().collect())
}

pub fn check_dirs(dirs: &[PathBuf]) -> Result<(), String> {
    if !(1..=DIRS_MAX).contains(&dirs.len()) {
        return Err(format!("give from 1 to {DIRS_MAX} directories"));
    }
    for (index, dir) in dirs.iter().enumerate() {
        let overlaps = |other: &&PathBuf| {
            absolute(dir).starts_with(absolute(other)) || absolute(other).starts_with(absolute(dir))
        };
        if let Some(other) = dirs[..index].iter().find(overlaps) {
            return Err(format!(
                "{dir:?} and {other:?} are the same directory, or one is inside the other"
            ));
        }
    }
    Ok(())
}

pub fn read_text(path: &Path) -> io::Result<String> {
    read_text_within(File::open(path)?, FILE_BYTES_MAX)
}

pub fn read_text_within(source: impl Read, bytes_max: u64) -> io::Result<String> {
    let mut bytes = Vec::new();
    if source.take(bytes_max + 1).read_to_end(&mut bytes)? as u64 > bytes_max {
        return Err(io::Error::other(format!("it is larger than {bytes_max} bytes")));
    }
    String::from_utf8(bytes).map_err(|_| io::Error::other("it is not UTF-8 text; save it as UTF-8"))
}

impl Profile {
    /// Sets the profile's values over the defaults, which are those of `Balanced`.
    fn apply(self, config: &mut Config) {
        match self {
            Profile::Balanced => {}
            Profile::Throughput => {
                config.storage.commit_delay = Duration::from_millis(2);
                config.storage.write_size = 2 * MIB;
            }
            Profile::Latency => {
                config.storage.write_size = 128 * KIB;
                config.groups.heartbeat_interval = Duration::from_secs(1);
            }
        }
    }
}

impl TopicDefaults {
    /// As Kafka spells it: -1 is forever.
    fn retention_ms(&self) -> i64 {
        self.retention.map_or(-1, |retention| retention.as_millis() as i64)
    }
}

impl Default for Config {
    fn default() -> Config {
        Config {
            profile: Profile::default(),
            shards: None,
            log_level: LogLevel::default(),
            metrics: None,
            status: StatusTopic::default(),
            storage: Storage::default(),
            limits: Limits::default(),
            listeners: Listener::defaults(),
            uplinks: Vec::new(),
            topic_defaults: TopicDefaults::default(),
            security: Security::default(),
            groups: Groups::default(),
            transactions: Transactions::default(),
            mqtt: mqtt::Mqtt::default(),
            compaction_rate: Some(1024 * MIB),
        }
    }
}

impl Default for Storage {
    fn default() -> Storage {
        Storage {
            dirs: vec!["./weirlog-data".into()],
            witness: None,
            stall_timeout: Duration::from_secs(5),
            move_rate: Some(128 * MIB),
            scrub_rate: Some(16 * MIB),
            scrub_interval: Some(Duration::from_hours(7 * 24)),
            commit_delay: Duration::ZERO,
            write_size: 512 * KIB,
            io: IoChoice::default(),
            keep_free: None,
            max_size: None,
        }
    }
}

impl Default for Limits {
    fn default() -> Limits {
        Limits {
            memory: 256 << 20,
            request_size: 100 << 20,
            connections: 10_000,
            connections_per_address: None,
            idle_time: Duration::from_mins(10),
            login_time: Duration::from_secs(10),
            topics: 100_000,
            partitions: 200_000,
            producer_ids: 1_000_000,
            open_segments: 8192,
            index_maps: 4096,
        }
    }
}

impl Default for TopicDefaults {
    fn default() -> TopicDefaults {
        TopicDefaults {
            partitions: 1,
            retention: Some(Duration::from_hours(7 * 24)),
            segment_size: 256 * MIB,
            auto_create: true,
        }
    }
}

/// The known name that `typed` most plausibly stands for.
pub(crate) fn closest<'a>(
    typed: &str,
    known: impl IntoIterator<Item = &'a str>,
) -> Option<&'a str> {
    // Names are short, so a prefix decides, and a huge input costs no more than a small one.
    let typed = typed.chars().take(64).collect::<String>().to_lowercase();
    known
        .into_iter()
        .map(|name| (strsim::normalized_damerau_levenshtein(&typed, name), name))
        .filter(|(likeness, _)| *likeness >= 0.6)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, name)| name)
}

/// Users' text for a message: quoted, with control characters escaped, and cut short.
pub(crate) fn quoted(text: &str) -> String {
    match text.char_indices().nth(80) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}
