use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const PAGE: &str = include_str!("../../docs/configuration.md");
const FULL: &str = r#"profile = "throughput"
shards = 3
log_level = "warn"

[metrics]
address = "localhost:9464"
allow_anonymous = true
tls_cert = "/c"
tls_key = "/k"
tls_client_ca = "/a"
sasl = "plain"

[status]
site = "plant 7"
topic = "health"
interval = "10s"

[storage]
write_size = "1MiB"
dirs = ["/var/lib/weirlog", "/mnt/b"]
witness = "/var/lib/w"
stall_timeout = "2s"
move_rate = "1MiB"
scrub_rate = "unlimited"
scrub_interval = "Never"
commit_delay = "5ms"
io = "threads"
keep_free = "2 GB"
max_size = "40GiB"

[compaction]
io_rate = "Unlimited"

[limits]
memory = "64 MiB"
request_size = "2MB"
connections = 1_000
connections_per_address = 50
topics = 40
producer_ids = 900
idle_time = "1min"
login_time = "3s"
partitions = 500
open_segments = 64
index_maps = 32

[[listener]]
address = "localhost:9000"

[[listener]]
address = "0.0.0.0:9001"
advertise = "gateway.local:19001"
allow_anonymous = true
tls_cert = "/c"
tls_key = "/k"
tls_client_ca = "/a"
sasl = ["plain", "scram-sha-512"]

[[listener]]
address = "localhost:514"
protocol = "Syslog"
topic = "logs"

[security]
super_users = ["User:root", "CN=x"]
session_lifetime = "1h"

[[uplink]]
name = "central"
bootstrap = "localhost:19092"
topics = ["a*"]
priority = ["ab"]
status = false
prefix = "site."
delivery = "at_least_once"
rate = "1MiB"
linger = "1min"
compression = "zstd"
timeout = "5s"
tls_ca = "/a"
tls_cert = "/c"
tls_key = "/k"
user = "site"
password_file = "/p"
sasl = "plain"

[topic_defaults]
partitions = 4
retention = "Forever"
segment_size = "1GiB"
auto_create = false

[groups]
max = 50
offsets_retention = "30 days"
min_session_timeout = "1s"
max_session_timeout = "5 min"
initial_delay = "2s"
session_timeout = "20s"
heartbeat_interval = "500ms"

[transactions]
max_ids = 9
max_timeout = "1h"
id_expiry = "2 days"

[mqtt]
max_sessions = 7
session_expiry = "1h"

[[mqtt.rule]]
filter = "a/+"
topic = "t"
"#;

pub fn seeded() -> ProptestConfig {
    ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() }
}

fn load_with(content: impl AsRef<[u8]>, overrides: &Overrides) -> Result<Config, String> {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("weirlog.toml");
    std::fs::write(&path, content).unwrap();
    Config::load(Some(&path), overrides).map_err(|error| error.to_string())
}

fn load(content: impl AsRef<[u8]>) -> Result<Config, String> {
    load_with(content, &Overrides::default())
}

#[test]
fn a_door_leaves_kafka_a_listener_and_is_closed_by_default() {
    let door = |address: &str, more: &str| format!("[[listener]]\naddress = {address:?}\n{more}\n");
    let shown = |config: Config| {
        let show = |it: &Listener| format!("{} {}", it.protocol.name(), it.address);
        Vec::from_iter(config.listeners.iter().map(show)).join(", ")
    };
    let mqtt = door("localhost:1883", "protocol = 'MQTT'");
    let with_defaults = "kafka 127.0.0.1:9092, kafka [::1]:9092, mqtt 127.0.0.1:1883";
    assert_eq!(shown(load(&mqtt).unwrap()), with_defaults);
    let both = door("localhost:1", "") + &mqtt;
    assert_eq!(shown(load(&both).unwrap()), "kafka 127.0.0.1:1, mqtt 127.0.0.1:1883");
    let flagged = load_with(&both, &listen("localhost:2")).unwrap();
    assert_eq!(shown(flagged), "kafka 127.0.0.1:2, mqtt 127.0.0.1:1883");

    let open = door("0.0.0.0:514", "protocol = 'syslog'");
    let refusal = load_with(&open, &listen("localhost:2")).unwrap_err();
    assert!(refusal.contains("write to topics; give this listener tls_client_ca"), "{refusal}");
    for (address, more, cause) in [
        ("localhost:9092", "protocol = 'http'", "port 9092 is for Kafka's protocol"),
        ("localhost:1", "protocol = 'mqt'", "did you mean \"mqtt\"?"),
        ("localhost:1", "topic = 'a'", "only an mqtt or a syslog listener"),
        ("localhost:1", "protocol = 'syslog'\ntopic = 'a/b'", "and not '/'"),
        ("localhost:1", "protocol = 'syslog'\nsasl = 'plain'", "syslog has no passwords"),
        ("localhost:1", "protocol = 'http'\nsasl = 'scram-sha-256'", "write sasl = [\"PLAIN\"]"),
        ("0.0.0.0:1", "protocol = 'mqtt'\nsasl = 'plain'", "in the clear"),
        ("localhost:1", "protocol = 'otlp'\nadvertise = 'a:1'", "only Kafka's protocol tells"),
    ] {
        let refusal = load(door(address, more)).unwrap_err();
        assert!(refusal.contains(cause), "{refusal}");
    }
}

fn listen(address: &str) -> Overrides {
    Overrides { listen: Some(address.into()), ..Default::default() }
}

#[test]
fn every_key_is_read_however_the_file_was_saved() {
    let expected = Config {
        compaction_rate: None,
        mqtt: mqtt::Mqtt {
            max_sessions: 7,
            session_expiry: Duration::from_hours(1),
            ..load("mqtt.rule = { filter = 'a/+', topic = 't', key = '{topic}' }").unwrap().mqtt
        },
        uplinks: vec![Uplink {
            name: "central".into(),
            topics: vec!["a*".into()],
            priority: vec!["ab".into()],
            rate: Some(1 << 20),
            linger: Duration::from_mins(1),
            compression: crate::record::Codec::Zstd,
            sends_status: false,
            status_topic: None,
            link: Link {
                exactly_once: false,
                timeout: Duration::from_secs(5),
                tls_ca: Some("/a".into()),
                tls_cert: Some("/c".into()),
                tls_key: Some("/k".into()),
                password_file: Some("/p".into()),
                sasl: Mechanism::Plain,
                ..Uplink::example().link
            },
        }],
        transactions: Transactions {
            max_ids: 9,
            max_timeout: Duration::from_hours(1),
            id_expiry: Duration::from_hours(48),
        },
        profile: Profile::Throughput,
        shards: Some(3),
        log_level: LogLevel::Warn,
        metrics: Some(Listener {
            protocol: Protocol::Http,
            allow_anonymous: true,
            tls_cert: Some("/c".into()),
            tls_key: Some("/k".into()),
            tls_client_ca: Some("/a".into()),
            sasl: vec![Mechanism::Plain],
            ..Listener::on("127.0.0.1:9464".parse().unwrap())
        }),
        status: StatusTopic {
            site: Some("plant 7".into()),
            topic: "health".into(),
            interval: Duration::from_secs(10),
        },
        storage: Storage {
            witness: Some("/var/lib/w".into()),
            stall_timeout: Duration::from_secs(2),
            move_rate: Some(1 << 20),
            scrub_rate: None,
            scrub_interval: None,
            keep_free: Some(2_000_000_000),
            max_size: Some(40 << 30),
            write_size: 1 << 20,
            dirs: vec!["/var/lib/weirlog".into(), "/mnt/b".into()],
            commit_delay: Duration::from_millis(5),
            io: IoChoice::Threads,
        },
        limits: Limits {
            memory: 64 << 20,
            request_size: 2_000_000,
            connections: 1000,
            connections_per_address: Some(50),
            topics: 40,
            producer_ids: 900,
            idle_time: Duration::from_mins(1),
            login_time: Duration::from_secs(3),
            partitions: 500,
            open_segments: 64,
            index_maps: 32,
        },
        listeners: vec![
            Listener::on("127.0.0.1:9000".parse().unwrap()),
            Listener {
                advertise: Some(("gateway.local".into(), 19001)),
                allow_anonymous: true,
                tls_cert: Some("/c".into()),
                tls_key: Some("/k".into()),
                tls_client_ca: Some("/a".into()),
                sasl: vec![Mechanism::Plain, Mechanism::ScramSha512],
                ..Listener::on("0.0.0.0:9001".parse().unwrap())
            },
            Listener {
                protocol: Protocol::Syslog,
                topic: Some("logs".into()),
                ..Listener::on("127.0.0.1:514".parse().unwrap())
            },
        ],
        security: Security {
            super_users: vec!["root".into(), "CN=x".into()],
            session_lifetime: Some(Duration::from_hours(1)),
        },
        topic_defaults: TopicDefaults {
            partitions: 4,
            retention: None,
            segment_size: 1 << 30,
            auto_create: false,
        },
        groups: Groups {
            max: 50,
            offsets_retention: Some(Duration::from_hours(30 * 24)),
            min_session_timeout: Duration::from_secs(1),
            max_session_timeout: Duration::from_mins(5),
            initial_delay: Duration::from_secs(2),
            session_timeout: Duration::from_secs(20),
            heartbeat_interval: Duration::from_millis(500),
        },
    };
    for text in [FULL, &FULL.replace('\n', "\r\n"), &format!("\u{feff}{FULL}"), FULL.trim_end()] {
        assert_eq!(load(text).as_ref(), Ok(&expected));
    }
}

#[test]
fn an_empty_file_listens_on_both_loopbacks() {
    let config = load("").unwrap();
    assert_eq!(config, Config::default());
    let listeners = config.listeners.iter().map(|one| format!("{} {}", one.address, one.optional));
    assert_eq!(listeners.collect::<Vec<_>>(), ["127.0.0.1:9092 false", "[::1]:9092 true"]);
}

#[test]
fn a_key_wins_over_its_profile() {
    let delay = |text| load(text).unwrap().storage.commit_delay.as_millis();
    assert_eq!(delay("profile = 'latency'"), 0);
    assert_eq!(delay("profile = 'throughput'"), 2);
    assert_eq!(delay("profile = 'throughput'\nstorage.commit_delay = 0"), 0);
}

#[test]
fn a_relative_directory_starts_at_the_file() {
    let text = "storage.dirs = 'data'";
    let config = file::parse(Path::new("/etc/w/a.toml"), text, &Overrides::default()).unwrap();
    assert_eq!(config.storage.dirs, [Path::new("/etc/w/data")]);
}

#[test]
fn sizes_and_durations_are_read_as_people_type_them() {
    for (text, bytes) in [
        ("64MB", 64_000_000),
        (" 64 MiB ", 64 << 20),
        ("64mib", 64 << 20),
        ("1.5GiB", 3 << 29),
        ("268435456", 256 << 20),
    ] {
        assert_eq!(units::size(text), Ok(bytes), "{text}");
    }
    for text in ["7d", "7 days", "7 Days", "1w", "168h", "6d 24h", "6 days, 24 hours", "P7D"] {
        assert_eq!(units::duration(text), Ok(Duration::from_hours(168)), "{text}");
    }
    assert_eq!(units::duration("0.5 ms"), Ok(Duration::from_micros(500)));
}

#[test]
fn a_mistake_is_one_sentence_with_its_file_and_line() {
    for (text, expected) in [
        (
            "[storage]\ncomit_delay = '1ms'",
            "unknown key \"comit_delay\"; did you mean \"commit_delay\"?",
        ),
        ("\n[Storage]", "did you mean \"storage\"?"),
        ("\n[[listeners]]", "did you mean \"listener\"?"),
        ("[storage]\nmemory = '1GB'", "under [limits]"),
        ("[storage]\nshards = 2", "at the top of the file"),
        (
            "[storage]\n\"\\u001b\" = 2",
            r#""\u{1b}"; the keys here are dirs, witness, commit_delay, write_size, keep_free, max_size, stall_timeout, move_rate, scrub_interval, scrub_rate, io"#,
        ),
        ("\nprofile = 'througput'", "did you mean \"throughput\"?"),
        ("\nshards = 0", "shards: 0 is outside the allowed range of 1 to 256"),
        ("\nshards = 1.5", "not a whole number"),
        ("\nshards = [1]", "found a TOML array"),
        ("shards = 1\nshards = 2", "duplicate key"),
        ("[limits]\nmemory = 256MiB", "\"memory = 256MiB\" is not valid TOML"),
        ("[limits]\nmemory = 256", "256 needs a unit"),
        ("[limits]\nmemory = '1MiB'", "range of 16.0 MiB to 1.0 TiB"),
        ("[limits]\nmemory = '1,5GB'", "is not a size"),
        ("[storage]\ncommit_delay = 5", "needs a unit"),
        ("[storage]\ncommit_delay = '1,500ms'", "without a comma"),
        ("[storage]\ncommit_delay = '-1ms'", "is not a duration"),
        ("[storage]\ndirs = ['a', 'a/b']", "one is inside the other"),
        ("[[listener]]\nsasl = 'PLAIN'\naddress = '0.0.0.0:1'", "in the clear"),
        ("[[listener]]\ntls_cert = 'c'\naddress = '[::1]:1'", "needs tls_key too"),
        ("[[listener]]\naddress = '0.0.0.0:1'\ntls_cert = 'c'\ntls_key = 'k'", "would let anyone"),
        ("[storage]\ndirs = []", "give from 1 to 32"),
        ("[storage]\ndirs = ['~/data']", "write the full path"),
        ("[topic_defaults]\nretention = '1M'", "minutes or months"),
        ("[topic_defaults]\nretention = '1 year'", "number of days"),
        ("[topic_defaults]\nretention = 0", "\"forever\" is allowed"),
        ("limits.partitions = 2\ntopic_defaults.partitions = 3", "range of 1 to 2"),
        ("[groups]\nmax = 0", "range of 1 to 10000000"),
        ("[groups]\noffsets_retention = 0", "\"forever\" is allowed"),
        ("[groups]\nsession_timeout = 45000", "needs a unit"),
        ("[groups]\nheartbeat_interval = '1ms'", "outside the allowed range"),
        ("[groups]\nsesion_timeout = '9s'", "did you mean \"session_timeout\"?"),
        ("\n[groups]\nmin_session_timeout = '1h'", "longer than max_session_timeout"),
        ("\n[groups]\nsession_timeout = '3s'", "must be shorter than session_timeout"),
        ("\n[[listener]]", "\"address\" is missing"),
        ("[[listener]]\naddress = 9092", "such as 127.0.0.1:9092"),
        ("[[listener]]\naddress = '[::]:9092'", "set allow_anonymous = true"),
        ("listener = [{address = 'localhost:1'},\n{address = '127.0.0.1:1'}]", "already has"),
    ] {
        for text in [text.to_owned(), format!("\u{feff}{}", text.replace('\n', "\r\n"))] {
            let message = load(text).unwrap_err();
            assert!(message.contains("weirlog.toml\", line 2: "), "{message}");
            assert!(message.contains(expected) && !message.contains(char::is_control), "{message}");
        }
    }
}

#[test]
fn a_file_that_cannot_be_read_names_the_cause() {
    assert!(load(b"\xff\xfes\0").unwrap_err().contains("save it as UTF-8"));
    assert!(load(vec![b'#'; 2 << 20]).unwrap_err().contains("larger than"));
    let missing = tempfile::tempdir().unwrap().path().join("none.toml");
    let message = Config::load(Some(&missing), &Overrides::default()).unwrap_err().to_string();
    assert!(message.contains("none.toml\": No such file"), "{message}");
}

#[test]
fn an_address_that_no_client_can_use_is_never_advertised() {
    for text in ["0.0.0.0:9092", "[::]:9092", "[::ffff:0.0.0.0]:1", "0:1", "box:0", "box", "a b:1"]
    {
        assert!(address::advertised(text).is_err(), "{text}");
    }
    assert_eq!(address::advertised("[fd00::1]:9"), Ok(("fd00::1".into(), 9)));
}

#[test]
fn flags_win_over_the_file_and_are_checked_like_it() {
    let flags = Overrides { data_dirs: vec!["d".into()], shards: Some(2), ..listen("LocalHost:0") };
    let config = load_with(FULL, &flags).unwrap();
    assert_eq!((config.shards, config.storage.dirs), (Some(2), flags.data_dirs));
    let door = load_with(FULL, &Overrides::default()).unwrap().listeners.pop().unwrap();
    assert_eq!(config.listeners, [Listener::on("127.0.0.1:0".parse().unwrap()), door]);

    for (flags, expected) in [
        (listen("0.0.0.0:9092"), "add --allow-anonymous"),
        (listen("localhost:99999"), "--listen: \"localhost:99999\" is not"),
        (Overrides { shards: Some(0), ..Default::default() }, "--shards: 0 is outside"),
        (
            Overrides { data_dirs: vec!["a".into(), "./a/".into()], ..Default::default() },
            "are the same directory",
        ),
    ] {
        let message = load_with("", &flags).unwrap_err();
        assert!(message.contains(expected), "{message}");
    }
    for flags in [Overrides::default(), listen("0.0.0.0:9092")] {
        let flags = Overrides { allow_anonymous: true, ..flags };
        let config = load_with("[[listener]]\naddress = '[::]:1'", &flags).unwrap();
        assert!(config.listeners[0].allow_anonymous);
    }
}

#[test]
fn the_documented_examples_load_and_every_key_is_documented() {
    let examples: Vec<_> = PAGE.split("```toml").skip(1).collect();
    assert!(!examples.is_empty());
    for example in examples {
        load(example.split("```").next().unwrap()).unwrap();
    }
    assert!(
        PAGE.contains(&keys::reference()),
        "the table of keys should be:\n{}",
        keys::reference()
    );
}

#[test]
fn a_shown_config_reads_back_the_same_and_shows_every_key() {
    let full = load(FULL).unwrap();
    assert_eq!(load(keys::show(&full)).unwrap(), full);
    for key in keys::KEYS {
        assert_ne!(key.value(&full), key.value(&Config::default()), "{}", key.path());
    }
}

#[test]
fn the_default_file_gives_the_defaults_and_each_of_its_keys_can_be_switched_on() {
    let (file, mut expected) = (keys::default_file(Some("/data")), Config::default());
    expected.storage.dirs = vec!["/data".into()];
    assert_eq!(load(&file).unwrap(), expected);
    expected.storage.witness = Some("/var/lib/weirlog-witness".into());
    let on = |line: &str| {
        format!(
            "{}\n",
            line.strip_prefix('#').filter(|rest| !rest.starts_with(' ')).unwrap_or(line)
        )
    };
    let all = load(file.lines().map(on).collect::<String>()).unwrap();
    assert_eq!(
        (all.storage, all.limits, all.groups),
        (expected.storage, expected.limits, expected.groups)
    );
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_damaged_file_loads_or_gives_one_line(at in 0..FULL.len(), cut in 0..9usize, new in ".{0,4}") {
        let text = format!("{}{new}{}", &FULL[..at], &FULL[FULL.len().min(at + cut)..]);
        if let Err(message) = load(text) {
            prop_assert!(message.contains(", line ") && !message.contains(char::is_control));
        }
    }
}
