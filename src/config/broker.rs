//! The broker's own settings under Kafka's names. Clients can read these and cannot change them.

use std::path::PathBuf;
use std::time::Duration;

use Origin::{Fixed, Key, TopicSetting};

use super::given::{HEARTBEAT, SESSION};
use super::shown::ValueType::{self, Boolean, Int, List, Long};
use super::shown::{Layer, Shown};
use super::{Config, Listener, closest, quoted, topic};

/// The configuration, and what only the running broker knows.
pub struct Running<'a> {
    pub config: &'a Config,
    pub node_id: i32,
    pub shards: usize,
    pub dirs: Vec<PathBuf>,
    /// The host and port to which the client that asks is sent.
    pub advertised: (&'a str, u16),
    /// Of that client's listener.
    pub security_protocol: &'static str,
}

/// What decides a setting's value.
#[derive(Clone, Copy)]
enum Origin {
    /// This key of the config file.
    Key(&'static str),
    /// It is the default of this topic setting, and the file has no key for it.
    TopicSetting(&'static str),
    /// Nothing, for this reason.
    Fixed(&'static str),
}

struct Setting {
    name: &'static str,
    value_type: ValueType,
    kafka_default: Option<&'static str>,
    origin: Origin,
    value: String,
}

const ONE_NODE: Origin = Fixed("there is one node");

/// Kafka's other names for the same settings.
const ALIASES: &[(&str, &str)] = &[
    ("log.retention.hours", "log.retention.ms"),
    ("log.retention.minutes", "log.retention.ms"),
    ("log.dir", "log.dirs"),
    ("num.io.threads", "num.network.threads"),
];

/// What kafka-reassign-partitions sets for a throttle, and deletes after every move.
pub const THROTTLES: [&str; 3] = [
    "replica.alter.log.dirs.io.max.bytes.per.second",
    "leader.replication.throttled.rate",
    "follower.replication.throttled.rate",
];

/// The settings of a group, each with the broker's setting that is its default.
const GROUP_SETTINGS: [(&str, &str); 2] = [
    (HEARTBEAT, "group.consumer.heartbeat.interval.ms"),
    (SESSION, "group.consumer.session.timeout.ms"),
];

impl Running<'_> {
    /// In name order.
    pub fn show(&self) -> Vec<Shown> {
        let mut shown: Vec<_> = self.settings().into_iter().map(Setting::show).collect();
        shown.sort_unstable_by_key(|setting| setting.name);
        shown
    }

    /// What holds for a group without settings of its own.
    pub fn show_group(&self) -> Vec<Shown> {
        let renamed = |setting: Setting| {
            let (name, default) = GROUP_SETTINGS.iter().find(|(_, name)| *name == setting.name)?;
            let about = format!("for this group, in place of the broker's {default}").into();
            Some(Shown { name, about, ..setting.show() })
        };
        self.group_settings().into_iter().filter_map(renamed).collect()
    }

    /// Why a client cannot change the broker's setting `name`, and what to do instead.
    pub fn refusal(&self, name: &str) -> String {
        let known = ALIASES.iter().find(|(alias, _)| *alias == name).map_or(name, |alias| alias.1);
        let settings = self.settings();
        match settings.iter().find(|setting| setting.name == known) {
            Some(setting) => setting.origin.refusal(name),
            None if THROTTLES.contains(&name) => Key("storage.move_rate").refusal(name),
            None => {
                let guess = closest(name, settings.iter().map(|setting| setting.name));
                let guess = guess.map(|name| format!("; did you mean {name}?")).unwrap_or_default();
                format!("weirlog has no broker setting {}{guess}", quoted(name))
            }
        }
    }

    fn settings(&self) -> Vec<Setting> {
        let mut all = self.node_settings();
        all.extend(self.limit_settings());
        all.extend(self.connection_settings());
        all.extend(self.topic_settings());
        all.extend(self.group_settings());
        all.extend(self.transaction_settings());
        all
    }

    fn node_settings(&self) -> Vec<Setting> {
        let listener = |one: &Listener| format!("{}://{}", one.security_protocol(), one.address);
        let kafka = self.config.listeners.iter().filter(|listener| listener.is_kafka());
        let listeners = Vec::from_iter(kafka.map(listener)).join(",");
        let protocol = self.security_protocol;
        let advertised = match self.advertised {
            (host, port) if host.contains(':') => format!("{protocol}://[{host}]:{port}"),
            (host, port) => format!("{protocol}://{host}:{port}"),
        };
        let dirs = Vec::from_iter(self.dirs.iter().map(|dir| dir.to_string_lossy())).join(",");
        vec![
            ONE_NODE.gives("broker.id", Int, Some("-1"), self.node_id),
            ONE_NODE.gives("node.id", Int, None, self.node_id),
            Key("listener.address").gives("listeners", List, Some("PLAINTEXT://:9092"), listeners),
            Key("listener.advertise").gives("advertised.listeners", List, None, advertised),
            Key("storage.dirs").gives("log.dirs", List, None, dirs),
            Key("shards").gives("num.network.threads", Int, Some("3"), self.shards),
        ]
    }

    fn limit_settings(&self) -> [Setting; 3] {
        let limits = &self.config.limits;
        let (connections, request_size) = (Key("limits.connections"), Key("limits.request_size"));
        [
            connections.gives("max.connections", Int, Some("2147483647"), limits.connections),
            request_size.gives(
                "socket.request.max.bytes",
                Int,
                Some("104857600"),
                limits.request_size,
            ),
            // Half of the memory is for requests and replies.
            Key("limits.memory").gives(
                "queued.max.request.bytes",
                Long,
                Some("-1"),
                limits.memory / 2,
            ),
        ]
    }

    fn connection_settings(&self) -> [Setting; 2] {
        let idle_ms = self.config.limits.idle_time.as_millis();
        let session_ms = self.config.security.session_lifetime.unwrap_or_default().as_millis();
        [
            ("limits.idle_time", "connections.max.idle.ms", "600000", idle_ms),
            ("security.session_lifetime", "connections.max.reauth.ms", "0", session_ms),
        ]
        .map(|(key, name, kafka_default, ms)| Key(key).gives(name, Long, Some(kafka_default), ms))
    }

    fn topic_settings(&self) -> Vec<Setting> {
        let defaults = &self.config.topic_defaults;
        let (partitions, auto_create, retention) = (
            Key("topic_defaults.partitions"),
            Key("topic_defaults.auto_create"),
            Key("topic_defaults.retention"),
        );
        let mut settings = vec![
            partitions.gives("num.partitions", Int, Some("1"), defaults.partitions),
            auto_create.gives(
                "auto.create.topics.enable",
                Boolean,
                Some("true"),
                defaults.auto_create,
            ),
            retention.gives(topic::RETENTION_ON_BROKER, Long, None, defaults.retention_ms()),
            ONE_NODE.gives("default.replication.factor", Int, Some("1"), 1),
            Fixed("topics can always be deleted").gives(
                "delete.topic.enable",
                Boolean,
                Some("true"),
                true,
            ),
        ];
        settings.extend(topic::inherited(defaults).filter_map(|(definition, value)| {
            let origin = match definition.name {
                "segment.bytes" => Key("topic_defaults.segment_size"),
                _ if definition.restriction().is_some() => Fixed(definition.about),
                name => TopicSetting(name),
            };
            let value_type = definition.kind.value_type();
            Some(origin.gives(definition.broker_name?, value_type, definition.default, value))
        }));
        settings
    }

    fn group_settings(&self) -> [Setting; 6] {
        let groups = &self.config.groups;
        let time = |key, name, kafka_default, value: Duration| {
            Key(key).gives(name, Int, Some(kafka_default), value.as_millis())
        };
        // Kafka cannot say "forever", and its largest number is 4,000 years.
        let minutes =
            groups.offsets_retention.map_or(i32::MAX as u64, |time| time.as_secs().div_ceil(60));
        [
            time(
                "groups.heartbeat_interval",
                "group.consumer.heartbeat.interval.ms",
                "5000",
                groups.heartbeat_interval,
            ),
            time(
                "groups.session_timeout",
                "group.consumer.session.timeout.ms",
                "45000",
                groups.session_timeout,
            ),
            time(
                "groups.initial_delay",
                "group.initial.rebalance.delay.ms",
                "3000",
                groups.initial_delay,
            ),
            time(
                "groups.min_session_timeout",
                "group.min.session.timeout.ms",
                "6000",
                groups.min_session_timeout,
            ),
            time(
                "groups.max_session_timeout",
                "group.max.session.timeout.ms",
                "1800000",
                groups.max_session_timeout,
            ),
            Key("groups.offsets_retention").gives(
                "offsets.retention.minutes",
                Int,
                Some("10080"),
                minutes,
            ),
        ]
    }

    fn transaction_settings(&self) -> [Setting; 2] {
        let super::Transactions { max_timeout, id_expiry, .. } = self.config.transactions;
        [
            ("transactions.max_timeout", "transaction.max.timeout.ms", "900000", max_timeout),
            ("transactions.id_expiry", "transactional.id.expiration.ms", "604800000", id_expiry),
        ]
        .map(|(key, name, kafka_default, value)| {
            // Kafka's largest number is under 25 days.
            let ms = value.as_millis().min(i32::MAX as u128);
            Key(key).gives(name, Int, Some(kafka_default), ms)
        })
    }
}

impl Origin {
    fn gives(
        self,
        name: &'static str,
        value_type: ValueType,
        kafka_default: Option<&'static str>,
        value: impl ToString,
    ) -> Setting {
        Setting { name, value_type, kafka_default, origin: self, value: value.to_string() }
    }

    fn advice(self) -> String {
        match self {
            Key(key) => format!("set {key} in weirlog's config file"),
            TopicSetting(name) => format!("set {name} on each topic"),
            Fixed(because) => format!("it is fixed, because {because}"),
        }
    }

    fn refusal(self, name: &str) -> String {
        format!("{name} cannot be changed by a client: {}", self.advice())
    }
}

impl Setting {
    fn show(self) -> Shown {
        let Setting { name, value_type, kafka_default, origin, value } = self;
        let layers = Layer::of_broker(name, &value, kafka_default);
        let about = format!("read-only: {}", origin.advice()).into();
        Shown { name, value, source: layers[0].source, value_type, layers, about }
    }
}
