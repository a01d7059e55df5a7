//! Kafka 4.4's topic settings: each one's name, type, range and default, and what weirlog makes of it.

use super::kind::Kind::{self, Boolean, GzipLevel, Int, List, Long, Names, OneOf, Ratio, Replicas};

pub struct Definition {
    pub name: &'static str,
    pub kind: Kind,
    /// `None` for our own settings and Kafka's internal ones, which are listed only where they are set.
    pub default: Option<&'static str>,
    /// Kafka's name for the broker's setting that gives the default.
    pub broker_name: Option<&'static str>,
    pub honoured: Honoured,
    /// What it does here or, where some values are refused, why.
    pub about: &'static str,
}

/// Which of the values that Kafka accepts weirlog accepts too.
#[derive(Clone, Copy)]
pub enum Honoured {
    All,
    UpToDefault,
    OnlyDefault,
}

const UNLIMITED: &str = "9223372036854775807";
const CODECS: &[&str] = &["uncompressed", "zstd", "lz4", "snappy", "gzip", "producer"];

const LEVEL: &str = "how hard the broker compresses, when it recompresses or compacts";
const NO_REMOTE: &str = "there is no remote storage";
const NO_REPLICATION: &str = "there is no replication between brokers";
const ALWAYS_SYNCED: &str = "always met, since every write is synced before it is acknowledged";
const HINT: &str = "a hint for the layout of Kafka's own files, which has no effect here";

/// In name order.
pub const TABLE: &[Definition] = &[
    setting("cleanup.policy", List(&["compact", "delete"]), "delete")
        .from("log.cleanup.policy")
        .about("delete applies retention; compact keeps the latest record of each key"),
    setting("compression.gzip.level", GzipLevel, "-1").shared_name().about(LEVEL),
    setting("compression.lz4.level", Int(1..=17), "9").shared_name().about(LEVEL),
    setting("compression.type", OneOf(CODECS), "producer")
        .shared_name()
        .about("the codec of stored batches; one that comes in another is recompressed"),
    setting("compression.zstd.level", Int(-131_072..=22), "3").shared_name().about(LEVEL),
    setting("delete.retention.ms", Long(0), "86400000")
        .from("log.cleaner.delete.retention.ms")
        .about("how long a tombstone is kept after its first compaction"),
    setting("errors.deadletterqueue.group.enable", Boolean, "false")
        .fixed("there are no share groups"),
    setting("file.delete.delay.ms", Long(0), "60000")
        .from("log.segment.delete.delay.ms")
        .capped("a deleted file is kept only for those who are reading it"),
    setting("flush.messages", Long(1), UNLIMITED)
        .from("log.flush.interval.messages")
        .about(ALWAYS_SYNCED),
    setting("flush.ms", Long(0), UNLIMITED).about(ALWAYS_SYNCED),
    setting("follower.replication.throttled.replicas", Replicas, "").fixed(NO_REPLICATION),
    setting("index.interval.bytes", Int(0..=i32::MAX), "4096")
        .from("log.index.interval.bytes")
        .about(HINT),
    own("internal.segment.bytes", Int(1..=i32::MAX))
        .about("wins over segment.bytes, for tests that need tiny segments"),
    setting("leader.replication.throttled.replicas", Replicas, "").fixed(NO_REPLICATION),
    setting("local.retention.bytes", Long(-2), "-2")
        .from("log.local.retention.bytes")
        .fixed(NO_REMOTE),
    setting("local.retention.ms", Long(-2), "-2").from("log.local.retention.ms").fixed(NO_REMOTE),
    setting("max.compaction.lag.ms", Long(1), UNLIMITED)
        .from("log.cleaner.max.compaction.lag.ms")
        .about("the longest that a record waits to be compacted"),
    setting("max.decompressed.message.bytes", Int(1..=2_147_483_639), "2147483639")
        .shared_name()
        .fixed("the limit on decompression is the same for every topic"),
    setting("max.message.bytes", Int(0..=i32::MAX), "1048588")
        .from("message.max.bytes")
        .about("the largest batch, as it is sent and as it is stored"),
    // Kafka allows one hour, which refuses every record of a device whose clock is wrong.
    setting("message.timestamp.after.max.ms", Long(0), UNLIMITED)
        .from("log.message.timestamp.after.max.ms")
        .about("how far a record's time may lie ahead of the broker's"),
    setting("message.timestamp.before.max.ms", Long(0), UNLIMITED)
        .from("log.message.timestamp.before.max.ms")
        .about("how far a record's time may lie behind the broker's"),
    setting("message.timestamp.type", OneOf(&["CreateTime", "LogAppendTime"]), "CreateTime")
        .from("log.message.timestamp.type")
        .about("whether records carry the producer's time or the broker's"),
    setting("min.cleanable.dirty.ratio", Ratio, "0.5")
        .from("log.cleaner.min.cleanable.ratio")
        .about("the share of a log that must be new for it to be compacted"),
    setting("min.compaction.lag.ms", Long(0), "0")
        .from("log.cleaner.min.compaction.lag.ms")
        .about("how long after its arrival a record is safe from compaction"),
    setting("min.insync.replicas", Int(1..=i32::MAX), "1")
        .shared_name()
        .about("with fewer copies in sync, producers are refused; it is capped at the number of copies"),
    setting("preallocate", Boolean, "false")
        .from("log.preallocate")
        .fixed("a segment grows as it is written"),
    setting("remote.copy.lag.bytes", Long(-1), "-1")
        .from("log.remote.copy.lag.bytes")
        .fixed(NO_REMOTE),
    setting("remote.copy.lag.ms", Long(-1), "0").from("log.remote.copy.lag.ms").fixed(NO_REMOTE),
    setting("remote.log.copy.disable", Boolean, "false").fixed(NO_REMOTE),
    setting("remote.log.delete.on.disable", Boolean, "false").fixed(NO_REMOTE),
    setting("remote.storage.enable", Boolean, "false").fixed(NO_REMOTE),
    setting("retention.bytes", Long(i64::MIN), "-1").from("log.retention.bytes").about("how much of each partition is kept, at least"),
    setting("retention.ms", Long(-1), "604800000").about("how long a record is kept after it arrives"),
    setting("segment.bytes", Int(1_048_576..=i32::MAX), "1073741824")
        .from("log.segment.bytes")
        .about("the size at which a new segment starts"),
    setting("segment.index.bytes", Int(4..=i32::MAX), "10485760")
        .from("log.index.size.max.bytes")
        .about(HINT),
    setting("segment.jitter.ms", Long(0), "0").about(HINT),
    setting("segment.ms", Long(1), "604800000").about("the age at which a new segment starts"),
    setting("unclean.leader.election.enable", Boolean, "false").shared_name().about("whether a copy that is out of sync may lead when no other is left, which loses records"),
    own("weirlog.copies", Int(1..=64)).about("how many disks hold each partition; it wins over the replication factor"),
    own("weirlog.disk.full", OneOf(&["refuse", "drop_oldest"])).about("whether a nearly full disk refuses producers, as by default, or drops this topic's oldest records"),
    own("weirlog.disks", Names).about("the disks that may hold the topic, by their directories or the last parts of those"),
    own("weirlog.retention.by", OneOf(&["arrival", "timestamp"])).about("whether records age from their arrival, as by default, or from their own time, as in Kafka"),
];

/// One that Kafka does not list. A tool that copies every setting to Kafka must not meet it unasked.
const fn own(name: &'static str, kind: Kind) -> Definition {
    Definition { default: None, ..setting(name, kind, "") }
}

const fn setting(name: &'static str, kind: Kind, default: &'static str) -> Definition {
    let honoured = Honoured::All;
    Definition { name, kind, default: Some(default), broker_name: None, honoured, about: "" }
}

pub fn find(name: &str) -> Option<&'static Definition> {
    TABLE.binary_search_by_key(&name, |definition| definition.name).ok().map(|index| &TABLE[index])
}

impl Definition {
    const fn from(self, broker_name: &'static str) -> Definition {
        Definition { broker_name: Some(broker_name), ..self }
    }

    const fn shared_name(self) -> Definition {
        Definition { broker_name: Some(self.name), ..self }
    }

    const fn about(self, about: &'static str) -> Definition {
        Definition { about, ..self }
    }

    const fn capped(self, because: &'static str) -> Definition {
        Definition { honoured: Honoured::UpToDefault, ..self.about(because) }
    }

    const fn fixed(self, because: &'static str) -> Definition {
        Definition { honoured: Honoured::OnlyDefault, ..self.about(because) }
    }

    /// Whether weirlog accepts `value`, which is in its plain spelling.
    pub fn honours(&self, value: &str) -> bool {
        let (number, default) = (str::parse::<i64>, self.default.unwrap_or_default());
        match self.honoured {
            Honoured::All => true,
            Honoured::UpToDefault => number(value).ok() <= number(default).ok(),
            Honoured::OnlyDefault => value == default,
        }
    }

    /// Which values weirlog accepts and why, or `None` if it accepts all.
    pub fn restriction(&self) -> Option<String> {
        let default = self.default.filter(|default| !default.is_empty()).unwrap_or("empty");
        let bound = match self.honoured {
            Honoured::All => return None,
            Honoured::UpToDefault => "can be at most",
            Honoured::OnlyDefault => "can only be",
        };
        Some(format!("{bound} {default} in weirlog, because {}", self.about))
    }
}
