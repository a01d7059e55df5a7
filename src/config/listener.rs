//! The `[[listener]]` tables: where each protocol is served, and to whom.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::document::{Problem, Table, Value};
use super::file::directory;
use super::{Overrides, address, topic};

const DEFAULT_PORT: u16 = 9092;
const LISTENERS_MAX: usize = 16;

#[derive(Clone, Debug, PartialEq)]
pub struct Listener {
    pub address: SocketAddr,
    pub protocol: Protocol,
    /// In place of the protocol's own name. See [`Listener::topic`].
    pub topic: Option<String>,
    /// The host (IPv6 without brackets) and port that clients are sent to. `None` is the local
    /// address on which the client arrived.
    pub advertise: Option<(String, u16)>,
    pub allow_anonymous: bool,
    /// PEM files. The first two come together, and with the third every client needs a certificate.
    pub tls_cert: Option<PathBuf>,
    pub tls_key: Option<PathBuf>,
    pub tls_client_ca: Option<PathBuf>,
    /// If there is any, every client must log in. Only Kafka's protocol has more than PLAIN.
    pub sasl: Vec<Mechanism>,
    /// Skipped where the address does not exist: the default `::1`, on a machine without IPv6.
    pub optional: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Protocol {
    #[default]
    Kafka,
    Mqtt,
    Http,
    Otlp,
    Syslog,
}

impl Protocol {
    pub const ALL: &[(&str, Protocol)] = &[
        ("kafka", Protocol::Kafka),
        ("mqtt", Protocol::Mqtt),
        ("http", Protocol::Http),
        ("otlp", Protocol::Otlp),
        ("syslog", Protocol::Syslog),
    ];

    pub fn name(self) -> &'static str {
        Protocol::ALL[self as usize].0
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mechanism {
    Plain,
    ScramSha256,
    ScramSha512,
}

impl Mechanism {
    pub const ALL: &[(&str, Mechanism)] = &[
        ("PLAIN", Mechanism::Plain),
        ("SCRAM-SHA-256", Mechanism::ScramSha256),
        ("SCRAM-SHA-512", Mechanism::ScramSha512),
    ];

    pub fn name(self) -> &'static str {
        Mechanism::ALL[self as usize].0
    }
}

impl Listener {
    pub(super) fn on(address: SocketAddr) -> Listener {
        Listener {
            address,
            protocol: Protocol::Kafka,
            topic: None,
            advertise: None,
            allow_anonymous: false,
            tls_cert: None,
            tls_key: None,
            tls_client_ca: None,
            sasl: Vec::new(),
            optional: false,
        }
    }

    /// Both loopbacks, because clients resolve `localhost` to either.
    pub(super) fn defaults() -> Vec<Listener> {
        vec![
            Listener::on((Ipv4Addr::LOCALHOST, DEFAULT_PORT).into()),
            Listener { optional: true, ..Listener::on((Ipv6Addr::LOCALHOST, DEFAULT_PORT).into()) },
        ]
    }

    /// If so, its clients may do only what ACLs allow.
    pub fn authenticates(&self) -> bool {
        self.tls_client_ca.is_some() || !self.sasl.is_empty()
    }

    pub fn is_kafka(&self) -> bool {
        self.protocol == Protocol::Kafka
    }

    /// Kafka's name for how its clients are protected.
    pub fn security_protocol(&self) -> &'static str {
        match (self.sasl.is_empty(), self.tls_cert.is_some()) {
            (true, false) => "PLAINTEXT",
            (true, true) => "SSL",
            (false, false) => "SASL_PLAINTEXT",
            (false, true) => "SASL_SSL",
        }
    }

    /// Where syslog goes, and MQTT that matches no rule.
    pub fn topic(&self) -> &str {
        self.topic.as_deref().unwrap_or(self.protocol.name())
    }

    /// Datagrams can be neither encrypted nor authenticated.
    pub fn takes_udp(&self) -> bool {
        self.protocol == Protocol::Syslog && self.tls_cert.is_none()
    }
}

pub(super) fn read_all(
    list: Value<'_>,
    home: &Path,
    overrides: &Overrides,
) -> Result<Vec<Listener>, Problem> {
    let entries = list.elements();
    if !(1..=LISTENERS_MAX).contains(&entries.len()) {
        return Err(list.problem(format!("give 1 to {LISTENERS_MAX} listeners")));
    }
    let mut listeners = Vec::new();
    for entry in entries {
        listeners.push(read_one(entry, home, overrides, &listeners)?);
    }
    // The other protocols only write, so without Kafka's nothing could be read.
    if !listeners.iter().any(Listener::is_kafka) && overrides.listen.is_none() {
        if listeners.iter().any(|listener| listener.address.port() == DEFAULT_PORT) {
            return Err(list.problem(format!(
                "port {DEFAULT_PORT} is for Kafka's protocol, unless that has a listener elsewhere"
            )));
        }
        listeners.splice(..0, Listener::defaults());
    }
    Ok(listeners)
}

fn read_one(
    entry: Value<'_>,
    home: &Path,
    overrides: &Overrides,
    earlier: &[Listener],
) -> Result<Listener, Problem> {
    let table = entry.table("listener")?;
    let place = table.get("address").ok_or_else(|| {
        entry.problem("the key \"address\" is missing, such as address = \"127.0.0.1:9092\"")
    })?;
    let address = place.read(address::listen)?;
    if address.port() != 0 && earlier.iter().any(|earlier| earlier.address == address) {
        return Err(place.problem(format!("{address} already has a listener")));
    }
    let mut listener = Listener::on(address);
    table.set("protocol", &mut listener.protocol, |value| value.choice(Protocol::ALL))?;
    let protocol = listener.protocol;
    table.set("topic", &mut listener.topic, |value| match protocol {
        Protocol::Mqtt | Protocol::Syslog => value.read(|name| {
            topic::check_name(name).map(|()| Some(name.into())).map_err(|error| error.to_string())
        }),
        _ => Err(value.problem("only an mqtt or a syslog listener has one")),
    })?;
    table.set("advertise", &mut listener.advertise, |value| match protocol {
        Protocol::Kafka => value.read(address::advertised).map(Some),
        _ => Err(value.problem("only Kafka's protocol tells its clients where to connect")),
    })?;
    table.set("allow_anonymous", &mut listener.allow_anonymous, Value::flag)?;
    read_protection(&table, home, &mut listener)?;
    // A listener that --listen replaces is never opened, so it needs no consent.
    let is_replaced = listener.is_kafka() && overrides.listen.is_some();
    let is_consented = listener.allow_anonymous || overrides.allow_anonymous || is_replaced;
    if !listener.authenticates() && !is_consented {
        let ways = if protocol == Protocol::Syslog { "" } else { "sasl or " };
        let remedy =
            format!("give this listener {ways}tls_client_ca, or set allow_anonymous = true on it");
        address::require_loopback(address, protocol, &remedy)
            .map_err(|cause| place.problem(cause))?;
    }
    Ok(listener)
}

pub(super) fn read_protection(
    table: &Table<'_>,
    home: &Path,
    listener: &mut Listener,
) -> Result<(), Problem> {
    let files = [
        ("tls_cert", &mut listener.tls_cert),
        ("tls_key", &mut listener.tls_key),
        ("tls_client_ca", &mut listener.tls_client_ca),
    ];
    for (key, file) in files {
        table.set(key, file, |value| {
            match ["tls_cert", "tls_key"].into_iter().find(|needed| table.get(needed).is_none()) {
                Some(missing) => Err(value.problem(format!("it needs {missing} too"))),
                None => value.read(|text| directory(text, home)).map(Some),
            }
        })?;
    }
    if let Some(list) = table.get("sasl") {
        let mechanisms = list.elements().into_iter().map(|value| value.choice(Mechanism::ALL));
        listener.sasl = mechanisms.collect::<Result<_, _>>()?;
        check_mechanisms(listener).map_err(|cause| list.problem(cause))?;
    }
    Ok(())
}

fn check_mechanisms(listener: &Listener) -> Result<(), String> {
    let is_exposed =
        listener.tls_cert.is_none() && !listener.address.ip().to_canonical().is_loopback();
    match (listener.protocol, &listener.sasl[..]) {
        (_, []) => Ok(()),
        (Protocol::Syslog, _) => Err("syslog has no passwords; use tls_client_ca".into()),
        (protocol, all) if !listener.is_kafka() && all != [Mechanism::Plain] => Err(format!(
            "{} clients log in with a name and a password; write sasl = [\"PLAIN\"]",
            protocol.name()
        )),
        (_, all) if is_exposed && all.contains(&Mechanism::Plain) => Err(format!(
            "PLAIN would send passwords over the network in the clear; set tls_cert and tls_key{}",
            if listener.is_kafka() { ", or use SCRAM" } else { "" }
        )),
        _ => Ok(()),
    }
}
