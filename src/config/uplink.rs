//! `[[uplink]]`: which topics go to which other cluster, and how.

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use bytesize::{KIB, TIB};

use super::document::{Problem, Table, Value};
use super::file::{directory, size_or};
use super::topic::{NAME_LEN_MAX, check_name};
use super::{Mechanism, address, quoted};
use crate::record::Codec;

pub const CODECS: &[(&str, Codec)] = &[
    ("producer", Codec::None),
    ("gzip", Codec::Gzip),
    ("snappy", Codec::Snappy),
    ("lz4", Codec::Lz4),
    ("zstd", Codec::Zstd),
];
pub const DELIVERIES: &[(&str, bool)] = &[("exactly_once", true), ("at_least_once", false)];
const UPLINKS_MAX: usize = 16;
const ADDRESSES_MAX: usize = 16;
const PATTERNS_MAX: usize = 1000;
const NAME_BYTES_MAX: usize = 64;

#[derive(Clone, Debug, PartialEq)]
pub struct Uplink {
    /// Its positions are kept under this.
    pub name: String,
    /// Names, in which `*` stands for any text.
    pub topics: Vec<String>,
    /// The same, the most urgent first.
    pub priority: Vec<String>,
    /// Bytes a second.
    pub rate: Option<u64>,
    pub linger: Duration,
    /// With [`Codec::None`], batches keep their producers' codecs.
    pub compression: Codec,
    pub sends_status: bool,
    /// If it does, and reports are written.
    pub status_topic: Option<String>,
    pub link: Link,
}

/// What cannot change without connecting anew.
#[derive(Clone, Debug, PartialEq)]
pub struct Link {
    /// Never empty.
    pub bootstrap: Vec<String>,
    pub prefix: String,
    pub exactly_once: bool,
    pub timeout: Duration,
    pub tls: bool,
    pub tls_ca: Option<PathBuf>,
    pub tls_cert: Option<PathBuf>,
    pub tls_key: Option<PathBuf>,
    /// These two come together.
    pub user: Option<String>,
    pub password_file: Option<PathBuf>,
    pub sasl: Mechanism,
}

impl Uplink {
    pub fn to(bootstrap: Vec<String>, topics: Vec<String>) -> Uplink {
        let link = Link {
            bootstrap,
            prefix: String::new(),
            exactly_once: true,
            timeout: Duration::from_secs(30),
            tls: false,
            tls_ca: None,
            tls_cert: None,
            tls_key: None,
            user: None,
            password_file: None,
            sasl: Mechanism::ScramSha512,
        };
        Uplink {
            name: "default".into(),
            topics,
            priority: Vec::new(),
            rate: None,
            linger: Duration::from_millis(200),
            compression: Codec::None,
            sends_status: true,
            status_topic: None,
            link,
        }
    }

    /// With every key set.
    pub(super) fn example() -> Uplink {
        let mut example = Uplink::to(vec!["localhost:19092".into()], vec!["readings*".into()]);
        let link = &mut example.link;
        [link.tls_ca, link.tls_cert, link.tls_key, link.password_file] =
            ["central.pem", "site.pem", "site.key", "password"].map(|name| Some(name.into()));
        (link.tls, link.user, link.prefix) = (true, Some("site".into()), "site.".into());
        example
    }

    pub fn forwards(&self, topic: &str) -> bool {
        self.is_status(topic) || self.topics.iter().any(|pattern| matches(pattern, topic))
    }

    /// The lowest goes first.
    pub fn rank(&self, topic: &str) -> usize {
        let ahead = self.priority.iter().take_while(|pattern| !matches(pattern, topic)).count();
        if self.is_status(topic) { 0 } else { 1 + ahead }
    }

    fn is_status(&self, topic: &str) -> bool {
        self.status_topic.as_deref() == Some(topic)
    }
}

fn matches(pattern: &str, name: &str) -> bool {
    let Some((first, others)) = pattern.split_once('*') else { return pattern == name };
    let (middle, last) = others.rsplit_once('*').unwrap_or(("", others));
    let between = name.strip_prefix(first).and_then(|rest| rest.strip_suffix(last));
    let after = |rest: &str, part: &str| Some(rest.find(part)? + part.len());
    between.is_some_and(|between| {
        middle.split('*').try_fold(between, |rest, part| rest.get(after(rest, part)?..)).is_some()
    })
}

pub(super) fn read_all(list: Value<'_>, home: &Path) -> Result<Vec<Uplink>, Problem> {
    let mut uplinks = Vec::<Uplink>::new();
    for entry in list.elements() {
        let uplink = read(entry, home)?;
        if uplinks.iter().any(|earlier| earlier.name == uplink.name) {
            let name = quoted(&uplink.name);
            let remedy = "give the new one another name";
            return Err(
                entry.problem(format!("there is already an uplink called {name}; {remedy}"))
            );
        }
        if uplinks.len() == UPLINKS_MAX {
            return Err(entry.problem(format!("give at most {UPLINKS_MAX} uplinks")));
        }
        uplinks.push(uplink);
    }
    Ok(uplinks)
}

fn read(entry: Value<'_>, home: &Path) -> Result<Uplink, Problem> {
    let table = entry.table("uplink")?;
    let required = |key, example| {
        let missing = || format!("the key \"{key}\" is missing, such as {key} = {example}");
        table.get(key).ok_or_else(|| entry.problem(missing()))
    };
    let bootstrap =
        texts(required("bootstrap", "\"kafka.example:9092\"")?, 1, ADDRESSES_MAX, peer)?;
    let topics = texts(required("topics", "[\"readings\"]")?, 1, PATTERNS_MAX, pattern)?;
    let mut uplink = Uplink::to(bootstrap, topics);
    table.set("name", &mut uplink.name, |value| value.read(name))?;
    table.set("priority", &mut uplink.priority, |list| texts(list, 0, PATTERNS_MAX, pattern))?;
    table.set("rate", &mut uplink.rate, |value| size_or("unlimited", value, KIB..=TIB))?;
    table.set("linger", &mut uplink.linger, |value| {
        value.duration(Duration::ZERO..=Duration::from_hours(24))
    })?;
    table.set("compression", &mut uplink.compression, |value| value.choice(CODECS))?;
    table.set("status", &mut uplink.sends_status, Value::flag)?;
    let link = &mut uplink.link;
    table.set("prefix", &mut link.prefix, |value| value.read(prefix))?;
    table.set("delivery", &mut link.exactly_once, |value| value.choice(DELIVERIES))?;
    // A transaction may take twice this, and Kafka allows 15 minutes.
    table.set("timeout", &mut link.timeout, |value| {
        value.duration(Duration::from_secs(1)..=Duration::from_mins(7))
    })?;
    read_protection(&table, home, link)?;
    Ok(uplink)
}

fn read_protection(table: &Table<'_>, home: &Path, link: &mut Link) -> Result<(), Problem> {
    for (key, needed) in [
        ("tls_cert", "tls_key"),
        ("tls_key", "tls_cert"),
        ("user", "password_file"),
        ("password_file", "user"),
        ("sasl", "user"),
    ] {
        if let (Some(value), None) = (table.get(key), table.get(needed)) {
            return Err(value.problem(format!("it needs {needed} too")));
        }
    }
    for (key, file) in [
        ("tls_ca", &mut link.tls_ca),
        ("tls_cert", &mut link.tls_cert),
        ("tls_key", &mut link.tls_key),
        ("password_file", &mut link.password_file),
    ] {
        table.set(key, file, |value| value.read(|text| directory(text, home)).map(Some))?;
    }
    let has_files = link.tls_ca.is_some() || link.tls_cert.is_some();
    link.tls = has_files;
    table.set("tls", &mut link.tls, |value| match value.flag()? {
        false if has_files => Err(value.problem("it cannot be false beside tls_ca or tls_cert")),
        wanted => Ok(wanted),
    })?;
    table.set("user", &mut link.user, |value| {
        value.read(|text| (!text.is_empty()).then(|| Some(text.into())).ok_or("it is empty".into()))
    })?;
    let is_exposed = !link.tls && !link.bootstrap.iter().all(|address| is_loopback(address));
    table.set("sasl", &mut link.sasl, |value| match value.choice(Mechanism::ALL)? {
        Mechanism::Plain if is_exposed => Err(value.problem(
            "PLAIN would send the password over the network in the clear; set tls, or use SCRAM",
        )),
        mechanism => Ok(mechanism),
    })
}

/// A list, or one text with commas, as Kafka's own files have it.
fn texts(
    list: Value<'_>,
    least: usize,
    most: usize,
    read: fn(&str) -> Result<String, String>,
) -> Result<Vec<String>, Problem> {
    let mut all = Vec::new();
    for element in list.elements() {
        let items: Vec<_> =
            element.read(|text| text.split(',').map(|item| read(item.trim())).collect())?;
        all.extend(items);
    }
    if !(least..=most).contains(&all.len()) {
        return Err(list.problem(format!("give {least} to {most} of them")));
    }
    Ok(all)
}

fn peer(text: &str) -> Result<String, String> {
    match address::advertised(text) {
        Ok(_) => Ok(text.into()),
        Err(_) if text.contains('@') => Err("a login goes in user and password_file".into()),
        Err(_) => {
            Err(format!("{} is not a host and a port, such as kafka.example:9092", quoted(text)))
        }
    }
}

fn is_loopback(address: &str) -> bool {
    address::advertised(address).is_ok_and(|(host, _)| {
        host.eq_ignore_ascii_case("localhost")
            || host.parse::<IpAddr>().is_ok_and(|ip| ip.to_canonical().is_loopback())
    })
}

fn pattern(text: &str) -> Result<String, String> {
    check_name(&text.replace('*', "x")).map(|()| text.into()).map_err(|error| {
        format!("{} cannot match, as {error}; * stands for any text", quoted(text))
    })
}

fn prefix(text: &str) -> Result<String, String> {
    if text.len() >= NAME_LEN_MAX {
        return Err(format!("it leaves no room in a topic's name of {NAME_LEN_MAX} characters"));
    }
    check_name(&format!("{text}x")).map(|()| text.into()).map_err(|error| error.to_string())
}

fn name(text: &str) -> Result<String, String> {
    let is_fit = text.len() <= NAME_BYTES_MAX && check_name(text).is_ok();
    is_fit.then(|| text.into()).ok_or_else(|| {
        format!("{} is not 1 to {NAME_BYTES_MAX} letters, digits, '.', '_' and '-'", quoted(text))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::{Config, Overrides};

    const LEAST: &str = "[[uplink]]\nbootstrap = 'a:1, b:2'\ntopics = 't'\n";

    fn load(text: &str) -> Result<Vec<Uplink>, String> {
        let parsed = Config::parse(Path::new("/etc/w.toml"), text, &Overrides::default());
        parsed.map(|config| config.uplinks).map_err(|error| error.to_string())
    }

    #[test]
    fn two_keys_are_enough_and_a_certificate_implies_tls() {
        let least = Uplink::to(vec!["a:1".into(), "b:2".into()], vec!["t".into()]);
        assert_eq!(load(LEAST), Ok(vec![least]));
        let link = load(&format!("{LEAST}tls_ca = 'ca.pem'")).unwrap().remove(0).link;
        assert_eq!((link.tls, link.tls_ca), (true, Some("/etc/ca.pem".into())));
    }

    #[test]
    fn mistakes_are_named_and_no_secret_is() {
        for (text, cause) in [
            ("[[uplink]]\ntopics = 't'".into(), "\"bootstrap\" is missing"),
            ("[[uplink]]\nbootstrap = 'a:1'\ntopics = []".into(), "give 1 to 1000"),
            ("[[uplink]]\nbootstrap = 'a'\ntopics = 't'".into(), "not a host and a port"),
            ("[[uplink]]\nbootstrap = 'u:secret@a:1'\ntopics = 't'".into(), "password_file"),
            (format!("{LEAST}{LEAST}"), "line 4: uplink: there is already"),
            (format!("{LEAST}priority = ['a|b']"), "* stands for any text"),
            (format!("{LEAST}prefix = 'a/'"), "not '/'"),
            (format!("{LEAST}user = 'u'"), "needs password_file"),
            (format!("{LEAST}password = 'secret'"), "password_file"),
            (format!("{LEAST}tls = false\ntls_ca = 'c'"), "cannot be false"),
            (format!("{LEAST}user = 'u'\npassword_file = 'p'\nsasl = 'plain'"), "in the clear"),
        ] {
            let message = load(&text).unwrap_err();
            assert!(message.contains(cause) && !message.contains("secret"), "{message}");
        }
    }

    #[test]
    fn a_star_stands_for_any_text() {
        let names = ["a", "ab", "aba", "a.b.a", "ba"];
        let matching = |pattern| Vec::from_iter(names.into_iter().filter(|n| matches(pattern, n)));
        assert_eq!(matching("*"), names);
        assert_eq!(matching("a"), ["a"]);
        assert_eq!(matching("a*a"), ["aba", "a.b.a"]);
        assert_eq!(matching("*.*.*"), ["a.b.a"]);
        assert_eq!(matching("*b*a"), ["aba", "a.b.a", "ba"]);
    }
}
