//! The one definition of the config file's keys. The reference in the manual, the default file, the
//! output of `weirlog config show` and the list of what a reload changed all come from it.

use std::fmt::Write;
use std::time::Duration;

use super::file::{IO_CHOICES, LOG_LEVELS, PROFILES};
use super::uplink::{CODECS, DELIVERIES};
use super::{Config, Listener, Uplink, units};

const LISTENER: &str = "listener";
const UPLINK: &str = "uplink";

pub struct Key {
    /// Empty at the top level.
    pub table: &'static str,
    pub name: &'static str,
    /// A reload applies it.
    pub live: bool,
    allowed: &'static str,
    meaning: &'static str,
    /// Said in place of the default's value, where that would mislead.
    default_note: Option<&'static str>,
    value: Show,
}

/// The key's value as TOML, or `None` if it is not set.
enum Show {
    Once(fn(&Config) -> Option<String>),
    PerListener(fn(&Listener) -> Option<String>),
    PerUplink(fn(&Uplink) -> Option<String>),
}

const fn key(
    table: &'static str,
    name: &'static str,
    allowed: &'static str,
    meaning: &'static str,
    value: fn(&Config) -> Option<String>,
) -> Key {
    Key { table, name, live: true, allowed, meaning, default_note: None, value: Show::Once(value) }
}

const fn listener(
    name: &'static str,
    allowed: &'static str,
    meaning: &'static str,
    value: fn(&Listener) -> Option<String>,
) -> Key {
    Key { value: Show::PerListener(value), ..key(LISTENER, name, allowed, meaning, |_| None) }
}

const fn uplink(
    name: &'static str,
    allowed: &'static str,
    meaning: &'static str,
    value: fn(&Uplink) -> Option<String>,
) -> Key {
    Key { value: Show::PerUplink(value), ..key(UPLINK, name, allowed, meaning, |_| None) }
}

impl Key {
    const fn at_restart(self) -> Key {
        Key { live: false, ..self }
    }

    const fn by_default(self, note: &'static str) -> Key {
        Key { default_note: Some(note), ..self }
    }
}

const RETENTIONS: &str = "1 s to 36,500 days, or forever";
const RATES: &str = "64 KiB to 1 TiB, or unlimited";
const TIMEOUTS: &str = "10 ms to 24 h";

#[rustfmt::skip]
pub const KEYS: &[Key] = &[
    key("", "profile", "balanced, throughput or latency", "A set of defaults. A key that is set wins over it.", |c| choice(PROFILES, c.profile)),
    key("", "shards", "1 to 256", "Pinned threads that own partitions and serve clients.", |c| c.shards.and_then(plain)).at_restart().by_default("one for each core"),
    key("", "log_level", "info, warn or error", "The least urgent events that are logged. The dashboard shows all.", |c| choice(LOG_LEVELS, c.log_level)),
    key("storage", "dirs", "1 to 32 directories", "Where data is kept: one for each disk. A relative path starts at the file's directory.", |c| list(c.storage.dirs.iter().map(|dir| dir.display()))),
    key("storage", "witness", "a directory", "On another device. With an even number of disks it breaks a tie, so that a start need not wait for a missing one.", |c| text(c.storage.witness.as_ref()?.display())).at_restart().by_default("none, or --witness"),
    key("storage", "commit_delay", "0 to 10 s", "How long a commit waits to gather 256 KiB: fewer syncs and less flash wear, later acknowledgements.", |c| duration(c.storage.commit_delay)).by_default("by profile"),
    key("storage", "write_size", "64 KiB to 8 MiB", "How much of a partition is gathered for one write to its segment. Smaller writes delay commits less.", |c| size(c.storage.write_size)).by_default("by profile"),
    key("storage", "keep_free", "0 to 1 PiB, or auto", "Producers are refused while less than this is free on the disk. auto is 5% of it, from 4 MiB to 1 GiB.", |c| c.storage.keep_free.map_or(text("auto"), size)),
    key("storage", "max_size", "4 MiB to 1 PiB, or unlimited", "Producers are refused while the segments on the disk take this much.", |c| c.storage.max_size.map_or(text("unlimited"), size)),
    key("storage", "stall_timeout", "100 ms to 1 h", "With several disks, one that keeps a commit waiting this long leaves the in-sync set.", |c| duration(c.storage.stall_timeout)),
    key("storage", "move_rate", RATES, "How much is copied onto each disk each second, for moves and for catching up.", |c| c.storage.move_rate.map_or(text("unlimited"), size)),
    key("storage", "scrub_interval", "1 s to 365 days, or never", "How often each stored copy is read and checked.", |c| c.storage.scrub_interval.map_or(text("never"), duration)),
    key("storage", "scrub_rate", RATES, "How much a scrub reads from each disk each second.", |c| c.storage.scrub_rate.map_or(text("unlimited"), size)),
    key("storage", "io", "auto, io_uring or threads", "How files are written. auto takes io_uring where the kernel allows it.", |c| choice(IO_CHOICES, c.storage.io)).at_restart(),
    key("limits", "memory", "16 MiB to 1 TiB", "Memory for connections, requests, replies, buffered records, fetch sessions, members of groups and compaction.", |c| size(c.limits.memory as u64)),
    key("limits", "request_size", "1 KiB to 1 GiB", "The largest request.", |c| size(c.limits.request_size as u64)),
    key("limits", "connections", "1 to 1,000,000", "Open client connections.", |c| plain(c.limits.connections)),
    key("limits", "connections_per_address", "1 to 1,000,000, or unlimited", "Open connections from one IP address. Behind NAT many devices share one.", |c| c.limits.connections_per_address.map_or(text("unlimited"), plain)),
    key("limits", "idle_time", "100 ms to 365 days", "A connection without a request for this long is closed. A waiting fetch or a throttled client is not idle.", |c| duration(c.limits.idle_time)),
    key("limits", "login_time", "100 ms to 365 days", "How long a connection may take for its TLS handshake and its login.", |c| duration(c.limits.login_time)),
    key("limits", "topics", "1 to 10,000,000", "Topics.", |c| plain(c.limits.topics)),
    key("limits", "partitions", "1 to 10,000,000", "Partitions over all topics.", |c| plain(c.limits.partitions)),
    key("limits", "producer_ids", "1 to 1,000,000,000", "Idempotent producers, each counted once for every partition that remembers it.", |c| plain(c.limits.producer_ids)),
    key("limits", "open_segments", "16 to 1,000,000", "Segment files that are kept open.", |c| plain(c.limits.open_segments)),
    key("limits", "index_maps", "16 to 32,768", "Index files that are kept mapped.", |c| plain(c.limits.index_maps)),
    listener("address", "IP:PORT, [IPv6]:PORT or localhost:PORT", "Where to listen. Port 0 takes a free port.", |l| text(l.address)).by_default("port 9092 of both loopbacks"),
    listener("protocol", "kafka, mqtt, http, otlp or syslog", "What its clients speak. Without any listener for kafka, the two defaults stay.", |l| text(l.protocol.name())),
    listener("topic", "a topic's name", "Where syslog goes, or MQTT that matches no rule.", |l| text(l.topic.as_ref()?)).by_default("syslog or mqtt"),
    listener("advertise", "HOST:PORT", "Where Kafka clients are told to connect.", advertised).by_default("the address that the client reached"),
    listener("allow_anonymous", "true or false", "Lets anyone read, write and delete. Required beyond loopback, unless the listener authenticates.", |l| plain(l.allow_anonymous)),
    listener("tls_cert", "a PEM file", "The certificate, and after it those that vouch for it. It is read again when it changes.", |l| text(l.tls_cert.as_ref()?.display())).by_default("no TLS"),
    listener("tls_key", "a PEM file", "Its private key, not encrypted.", |l| text(l.tls_key.as_ref()?.display())).by_default("no TLS"),
    listener("tls_client_ca", "a PEM file", "Every client needs a certificate from one of these. Without sasl, its subject is the user's name.", |l| text(l.tls_client_ca.as_ref()?.display())).by_default("none"),
    listener("sasl", "a list of PLAIN, SCRAM-SHA-256 and SCRAM-SHA-512", "Every client must log in with one of these. Beyond loopback, PLAIN needs TLS. For mqtt, http and otlp, PLAIN asks for a name and a password.", |l| list(l.sasl.iter().map(|mechanism| mechanism.name()))),
    uplink("bootstrap", "1 to 16 of HOST:PORT", "Brokers of the cluster to forward to.", |u| list(&u.link.bootstrap)).by_default("none: it is required"),
    uplink("topics", "1 to 1,000 names", "The topics to forward, now and when they appear. * stands for any text.", |u| list(&u.topics)).by_default("none: it is required"),
    uplink("name", "up to 64 letters, digits, dots, dashes and underscores", "Positions are kept under it, so with another name all that is stored goes again. There can be 16 uplinks.", |u| text(&u.name)),
    uplink("prefix", "the start of a topic's name", "Put before each topic's name there.", |u| text(&u.link.prefix)),
    uplink("delivery", "exactly_once or at_least_once", "The second is for clusters without transactions.", |u| choice(DELIVERIES, u.link.exactly_once)),
    uplink("priority", "up to 1,000 names", "Topics that go before others, the most urgent first. * stands for any text.", |u| list(&u.priority)),
    uplink("status", "true or false", "Whether it forwards the status topic, ahead of all others, once status.site is set.", |u| plain(u.sends_status)),
    uplink("rate", "1 KiB to 1 TiB, or unlimited", "How much it sends each second.", |u| u.rate.map_or(text("unlimited"), size)),
    uplink("linger", "0 to 24 h", "Without a backlog, it sends at most this often.", |u| duration(u.linger)),
    uplink("compression", "producer, gzip, snappy, lz4 or zstd", "With a codec, batches that are small or not compressed are merged and compressed.", |u| choice(CODECS, u.compression)),
    uplink("timeout", "1 s to 7 min", "How long a reply may take. A transaction may take twice that.", |u| duration(u.link.timeout)),
    uplink("tls", "true or false", "Whether to use TLS.", |u| plain(u.link.tls)).by_default("true with tls_ca or tls_cert"),
    uplink("tls_ca", "a PEM file", "The only authorities to trust.", |u| text(u.link.tls_ca.as_ref()?.display())).by_default("the system's"),
    uplink("tls_cert", "a PEM file", "A client certificate.", |u| text(u.link.tls_cert.as_ref()?.display())).by_default("none"),
    uplink("tls_key", "a PEM file", "Its private key, not encrypted.", |u| text(u.link.tls_key.as_ref()?.display())).by_default("none"),
    uplink("user", "a name", "Whom to log in as.", |u| text(u.link.user.as_ref()?)).by_default("no login"),
    uplink("password_file", "a file", "The user's password, on one line. Like the PEM files, it is read at each connection.", |u| text(u.link.password_file.as_ref()?.display())).by_default("no login"),
    uplink("sasl", "PLAIN, SCRAM-SHA-256 or SCRAM-SHA-512", "How to log in. Beyond loopback, PLAIN needs TLS.", |u| u.link.user.as_ref().and(text(u.link.sasl.name()))).by_default("SCRAM-SHA-512"),
    key("security", "super_users", "a list of names", "Users to whom ACLs do not apply.", |c| list(&c.security.super_users)),
    key("security", "session_lifetime", RETENTIONS, "After this, a SASL client must log in again or is closed.", |c| retention(c.security.session_lifetime)),
    key("metrics", "address", "IP:PORT, [IPv6]:PORT or localhost:PORT", "Where to serve /metrics, /health and /ready over HTTP.", |c| text(c.metrics.as_ref()?.address)).by_default("off"),
    key("metrics", "allow_anonymous", "true or false", "Lets anyone read them. Required beyond loopback, unless clients log in or have certificates.", |c| plain(c.metrics.as_ref()?.allow_anonymous)).by_default("false"),
    key("metrics", "tls_cert", "a PEM file", "As for a listener.", |c| text(c.metrics.as_ref()?.tls_cert.as_ref()?.display())).by_default("no TLS"),
    key("metrics", "tls_key", "a PEM file", "Its private key, not encrypted.", |c| text(c.metrics.as_ref()?.tls_key.as_ref()?.display())).by_default("no TLS"),
    key("metrics", "tls_client_ca", "a PEM file", "Every client needs a certificate from one of these, and Describe on the cluster.", |c| text(c.metrics.as_ref()?.tls_client_ca.as_ref()?.display())).by_default("none"),
    key("metrics", "sasl", "a list of PLAIN", "Every client needs a name and a password, and Describe on the cluster. Beyond loopback that needs TLS.", |c| list(c.metrics.as_ref()?.sasl.iter().map(|mechanism| mechanism.name()))).by_default("no login"),
    key("status", "site", "up to 255 bytes of text", "This box's name. With it, status and alerts are written to a topic, under that key.", |c| text(c.status.site.as_ref()?)).by_default("off"),
    key("status", "topic", "a topic's name", "It is made if it is missing, and keeps about 64 KiB.", |c| c.status.site.as_ref().and(text(&c.status.topic))).by_default("weirlog-status"),
    key("status", "interval", "1 s to 24 h", "The longest time between two reports.", |c| c.status.site.as_ref().and(duration(c.status.interval))).by_default("1min"),
    key("topic_defaults", "partitions", "1 to 10,000", "Partitions of a topic that is created without a count.", |c| plain(c.topic_defaults.partitions)),
    key("topic_defaults", "retention", RETENTIONS, "The default of retention.ms: how long records are kept after they arrive.", |c| retention(c.topic_defaults.retention)),
    key("topic_defaults", "segment_size", "1 MiB to 1 GiB", "The default of segment.bytes.", |c| size(c.topic_defaults.segment_size)),
    key("topic_defaults", "auto_create", "true or false", "Whether a client that asks for an unknown topic creates it.", |c| plain(c.topic_defaults.auto_create)),
    key("compaction", "io_rate", RATES, "How much compaction may read and write each second.", |c| c.compaction_rate.map_or(text("unlimited"), size)),
    key("groups", "max", "1 to 10,000,000", "Consumer groups.", |c| plain(c.groups.max)),
    key("groups", "offsets_retention", RETENTIONS, "How long the offsets of an unused group are kept.", |c| retention(c.groups.offsets_retention)),
    key("groups", "min_session_timeout", TIMEOUTS, "The shortest session that a classic member may ask for.", |c| duration(c.groups.min_session_timeout)),
    key("groups", "max_session_timeout", TIMEOUTS, "The longest session that a classic member may ask for.", |c| duration(c.groups.max_session_timeout)),
    key("groups", "initial_delay", "0 to 5 min", "How long an empty classic group waits after each new member before it assigns partitions.", |c| duration(c.groups.initial_delay)),
    key("groups", "session_timeout", TIMEOUTS, "The session of a member of the consumer protocol.", |c| duration(c.groups.session_timeout)),
    key("groups", "heartbeat_interval", TIMEOUTS, "How often such a member heartbeats, and so how soon it hears of a rebalance.", |c| duration(c.groups.heartbeat_interval)).by_default("by profile"),
    key("transactions", "max_ids", "1 to 10,000,000", "Transactional ids. At the limit, one that has been unused for an hour makes way.", |c| plain(c.transactions.max_ids)),
    key("transactions", "max_timeout", "1 s to 24 h", "The longest transaction.timeout.ms that a producer may ask for.", |c| duration(c.transactions.max_timeout)),
    key("transactions", "id_expiry", "1 s to 36,500 days", "How long an unused transactional id is kept.", |c| duration(c.transactions.id_expiry)),
    key("mqtt", "max_sessions", "1 to 10,000,000", "MQTT sessions that outlast their connection. At the limit, the same user's longest unused makes way.", |c| plain(c.mqtt.max_sessions)),
    key("mqtt", "session_expiry", "1 s to 365 days", "The longest that such a session is kept without a connection.", |c| duration(c.mqtt.session_expiry)),
    key("mqtt", "rule", "up to 1,000 [[mqtt.rule]] tables, each with filter, topic and optionally key", "The first whose filter matches an MQTT message gives it its topic and its key.", |c| Some(format!("[{}]", Vec::from_iter(c.mqtt.rules.iter().map(|rule| rule.shown())).join(", ")))),
];

fn plain(value: impl ToString) -> Option<String> {
    Some(value.to_string())
}

fn text(value: impl ToString) -> Option<String> {
    plain(toml::Value::String(value.to_string()))
}

fn list(items: impl IntoIterator<Item = impl ToString>) -> Option<String> {
    Some(format!("[{}]", items.into_iter().map(text).collect::<Option<Vec<_>>>()?.join(", ")))
}

fn choice<T: PartialEq>(choices: &[(&str, T)], value: T) -> Option<String> {
    text(choices.iter().find(|(_, choice)| *choice == value)?.0)
}

fn size(bytes: u64) -> Option<String> {
    text(units::exact_size(bytes))
}

fn duration(time: Duration) -> Option<String> {
    text(units::exact_duration(time))
}

fn retention(time: Option<Duration>) -> Option<String> {
    time.map_or(text("forever"), duration)
}

fn advertised(listener: &Listener) -> Option<String> {
    let (host, port) = listener.advertise.as_ref()?;
    text(if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") })
}

impl Key {
    pub fn path(&self) -> String {
        if self.table.is_empty() {
            self.name.into()
        } else {
            format!("{}.{}", self.table, self.name)
        }
    }

    /// In a table that repeats, the values of all.
    pub fn value(&self, config: &Config) -> String {
        let value = |index| self.value_at(config, index).unwrap_or_else(|| "not set".into());
        Vec::from_iter((0..repeats(self.table, config).max(1)).map(value)).join(", ")
    }

    fn value_at(&self, config: &Config, index: usize) -> Option<String> {
        match self.value {
            Show::Once(show) => show(config),
            Show::PerListener(show) => show(config.listeners.get(index)?),
            Show::PerUplink(show) => show(config.uplinks.get(index)?),
        }
    }

    fn line(&self, config: &Config, index: usize) -> Option<String> {
        self.value_at(config, index).map(|value| format!("{} = {value}", self.name))
    }
}

fn repeats(table: &str, config: &Config) -> usize {
    match table {
        LISTENER => config.listeners.len(),
        UPLINK => config.uplinks.len(),
        _ => 1,
    }
}

pub fn find(path: &str) -> &'static Key {
    KEYS.iter().find(|key| key.path() == path).expect("the key is defined")
}

/// A table's heading as users write it.
pub fn heading(table: &str) -> String {
    match table {
        "" => String::new(),
        LISTENER | UPLINK => format!("[[{table}]]"),
        _ => format!("[{table}]"),
    }
}

/// What a table may hold. At the top level that includes the other tables.
pub fn names_in(table: &str) -> Vec<&'static str> {
    let name = |key: &Key| {
        if key.table == table { Some(key.name) } else { table.is_empty().then_some(key.table) }
    };
    let mut names: Vec<_> = KEYS.iter().filter_map(name).collect();
    names.dedup();
    names
}

fn tables() -> impl Iterator<Item = &'static [Key]> {
    KEYS.chunk_by(|a, b| a.table == b.table)
}

/// A file that gives exactly `config`.
pub fn show(config: &Config) -> String {
    let mut file = String::new();
    for keys in tables() {
        for index in 0..repeats(keys[0].table, config) {
            let lines: String = keys
                .iter()
                .filter_map(|key| key.line(config, index))
                .map(|line| line + "\n")
                .collect();
            if !lines.is_empty() {
                let _ = write!(file, "\n{}\n{lines}", heading(keys[0].table));
            }
        }
    }
    file.trim_start().to_owned()
}

/// A file with every key explained and commented out. With `data_dir`, that one is set.
pub fn default_file(data_dir: Option<&str>) -> String {
    let mut examples = Config {
        shards: Some(2),
        uplinks: vec![Uplink::example()],
        metrics: Some(Listener::on(([127, 0, 0, 1], 9464).into())),
        status: super::StatusTopic { site: Some("plant7".into()), ..Default::default() },
        ..Config::default()
    };
    examples.listeners[0].advertise = Some(("gateway.local".into(), 9092));
    let first = &mut examples.listeners[0];
    [first.tls_cert, first.tls_key, first.tls_client_ca] =
        ["cert.pem", "key.pem", "clients.pem"].map(|name| Some(name.into()));
    first.sasl = vec![super::Mechanism::ScramSha512];
    examples.storage.witness = Some("/var/lib/weirlog-witness".into());
    examples.storage.dirs = data_dir.map_or(examples.storage.dirs, |dir| vec![dir.into()]);
    let mut file = String::from(
        "# weirlog's settings. A running broker applies this file when it is saved.\n# To change a default, take the # from before its key.\n",
    );
    for keys in tables() {
        match keys[0].table {
            "" => {}
            LISTENER => {
                file += "\n# A listener for Kafka's protocol replaces both defaults. There can be several.\n#[[listener]]\n"
            }
            UPLINK => {
                file +=
                    "\n# Forwards topics to another cluster. There can be several.\n#[[uplink]]\n"
            }
            table => file += &format!("\n{}\n", heading(table)),
        }
        for key in keys {
            let default =
                key.default_note.map(|note| format!(" Default: {note}.")).unwrap_or_default();
            let restart = if key.live { "" } else { " Needs a restart." };
            let mark = if key.name == "dirs" && data_dir.is_some() { "" } else { "#" };
            // A key that does not go with the other examples stays a comment.
            let line = key.line(&examples, 0);
            let line = line.unwrap_or_else(|| format!(" {} = \"...\"", key.name));
            let _ = write!(
                file,
                "\n# {}\n# Allowed: {}.{default}{restart}\n{mark}{line}\n",
                key.meaning, key.allowed
            );
        }
    }
    file
}

/// The manual's table of keys.
#[cfg(test)]
pub(super) fn reference() -> String {
    let mut defaults = Config::default();
    defaults.listeners.truncate(1);
    defaults.uplinks.push(Uplink::to(Vec::new(), Vec::new()));
    let mut table = String::from("| Key | Default | Allowed | Meaning |\n|---|---|---|---|\n");
    for key in KEYS {
        let default =
            key.default_note.map_or_else(|| format!("`{}`", key.value(&defaults)), str::to_owned);
        let restart = if key.live { "" } else { " **Needs a restart.**" };
        let _ = writeln!(
            table,
            "| `{}` | {default} | {} | {}{restart} |",
            key.path(),
            key.allowed,
            key.meaning
        );
    }
    table
}
