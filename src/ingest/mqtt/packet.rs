//! Reads the packets that an MQTT 3.1.1 or 5 client sends. Nothing is copied.

use super::reason::{Reason, Refusal};

/// A type and four bytes of length.
pub const HEADER_LEN_MAX: usize = 5;
pub const PACKET_BYTES_MAX: usize = (1 << 28) - 1;

pub mod kind {
    pub const CONNECT: u8 = 0x10;
    pub const CONNACK: u8 = 0x20;
    pub const PUBLISH: u8 = 0x30;
    pub const PUBACK: u8 = 0x40;
    pub const PUBREC: u8 = 0x50;
    pub const PUBREL: u8 = 0x62;
    pub const PUBCOMP: u8 = 0x70;
    pub const SUBSCRIBE: u8 = 0x82;
    pub const SUBACK: u8 = 0x90;
    pub const UNSUBSCRIBE: u8 = 0xa2;
    pub const UNSUBACK: u8 = 0xb0;
    pub const PINGREQ: u8 = 0xc0;
    pub const PINGRESP: u8 = 0xd0;
    pub const DISCONNECT: u8 = 0xe0;
}

pub mod property {
    pub const PAYLOAD_FORMAT: u8 = 0x01;
    pub const MESSAGE_EXPIRY: u8 = 0x02;
    pub const CONTENT_TYPE: u8 = 0x03;
    pub const RESPONSE_TOPIC: u8 = 0x08;
    pub const CORRELATION_DATA: u8 = 0x09;
    pub const SUBSCRIPTION_ID: u8 = 0x0b;
    pub const SESSION_EXPIRY: u8 = 0x11;
    pub const ASSIGNED_CLIENT_ID: u8 = 0x12;
    pub const SERVER_KEEP_ALIVE: u8 = 0x13;
    pub const AUTH_METHOD: u8 = 0x15;
    pub const AUTH_DATA: u8 = 0x16;
    pub const WANTS_PROBLEMS: u8 = 0x17;
    pub const WILL_DELAY: u8 = 0x18;
    pub const WANTS_RESPONSES: u8 = 0x19;
    pub const SERVER_REFERENCE: u8 = 0x1c;
    pub const REASON_STRING: u8 = 0x1f;
    pub const RECEIVE_MAX: u8 = 0x21;
    pub const TOPIC_ALIAS_MAX: u8 = 0x22;
    pub const TOPIC_ALIAS: u8 = 0x23;
    pub const USER: u8 = 0x26;
    pub const PACKET_SIZE_MAX: u8 = 0x27;
}
use property::*;

/// Sets of properties, a bit for each.
const fn set(mut ids: &[u8]) -> u64 {
    let mut bits = 1 << USER;
    while let [id, rest @ ..] = ids {
        (bits, ids) = (bits | 1 << *id, rest);
    }
    bits
}

const OF_MESSAGE: u64 =
    set(&[PAYLOAD_FORMAT, MESSAGE_EXPIRY, CONTENT_TYPE, RESPONSE_TOPIC, CORRELATION_DATA]);
const OF_CONNECT: u64 = set(&[
    SESSION_EXPIRY,
    AUTH_METHOD,
    AUTH_DATA,
    WANTS_PROBLEMS,
    WANTS_RESPONSES,
    RECEIVE_MAX,
    TOPIC_ALIAS_MAX,
    PACKET_SIZE_MAX,
]);
const USER_PROPERTIES_MAX: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Version {
    V3,
    V5,
}

#[derive(Debug)]
pub struct Connect<'a> {
    pub is_clean: bool,
    pub keep_alive_s: u16,
    pub client_id: &'a str,
    pub user: Option<&'a str>,
    pub password: Option<&'a [u8]>,
    pub will: Option<Message<'a>>,
    pub properties: Properties<'a>,
}

#[derive(Clone, Copy, Debug)]
pub struct Message<'a> {
    /// Empty if an alias stands for it.
    pub topic: &'a str,
    pub payload: &'a [u8],
    pub qos: u8,
    pub is_retained: bool,
    pub properties: Properties<'a>,
}

/// One that follows CONNECT. The numbers are packet ids, and 0 for QoS 0.
#[derive(Debug)]
pub enum Packet<'a> {
    Publish(u16, Message<'a>),
    Release(u16),
    Subscribe { packet_id: u16, filters: usize },
    Unsubscribe { packet_id: u16, filters: usize },
    Ping,
    Disconnect { keeps_will: bool, expiry_s: Option<u32> },
}

/// They have been checked.
#[derive(Clone, Copy, Debug, Default)]
pub struct Properties<'a>(&'a [u8]);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Value<'a> {
    Number(u32),
    Bytes(&'a [u8]),
    Pair(&'a str, &'a str),
}

/// A message that outlives its packet.
pub struct KeptMessage {
    topic: Box<str>,
    payload: Box<[u8]>,
    qos: u8,
    is_retained: bool,
    properties: Box<[u8]>,
}

impl Version {
    pub fn name(self) -> &'static str {
        if self == Version::V3 { "MQTT 3.1.1" } else { "MQTT 5" }
    }
}

impl Message<'_> {
    pub fn keep(self) -> KeptMessage {
        let Message { topic, payload, qos, is_retained, properties } = self;
        let (topic, payload, properties) = (topic.into(), payload.into(), properties.0.into());
        KeptMessage { topic, payload, qos, is_retained, properties }
    }
}

impl KeptMessage {
    pub fn view(&self) -> Message<'_> {
        let KeptMessage { topic, payload, qos, is_retained, properties } = self;
        let (qos, is_retained, properties) = (*qos, *is_retained, Properties(properties));
        Message { topic, payload, qos, is_retained, properties }
    }

    pub fn bytes(&self) -> usize {
        self.topic.len() + self.payload.len() + self.properties.len()
    }
}

impl<'a> Properties<'a> {
    pub fn iter(self) -> impl Iterator<Item = (u8, Value<'a>)> {
        let mut reader = Reader(self.0);
        std::iter::from_fn(move || reader.property().ok())
    }

    pub fn get(self, id: u8) -> Option<Value<'a>> {
        self.iter().find(|found| found.0 == id).map(|(_, value)| value)
    }

    pub fn number(self, id: u8) -> Option<u32> {
        if let Value::Number(number) = self.get(id)? { Some(number) } else { None }
    }
}

const fn malformed(cause: &'static str) -> Refusal {
    Refusal::of(Reason::Malformed, cause)
}

const SHORT: Refusal = malformed("a packet ends in the middle of a field");

struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn take(&mut self, length: usize) -> Result<&'a [u8], Refusal> {
        self.0.split_off(..length).ok_or(SHORT)
    }

    fn number(&mut self, length: usize) -> Result<u32, Refusal> {
        Ok(self.take(length)?.iter().fold(0, |number, &byte| number << 8 | u32::from(byte)))
    }

    fn byte(&mut self) -> Result<u8, Refusal> {
        self.0.split_off_first().copied().ok_or(SHORT)
    }

    fn varint(&mut self) -> Result<usize, Refusal> {
        let (number, length) = varint(self.0)?.ok_or(SHORT)?;
        self.0 = &self.0[length..];
        Ok(number)
    }

    fn binary(&mut self) -> Result<&'a [u8], Refusal> {
        let length = self.number(2)?;
        self.take(length as usize)
    }

    fn text(&mut self) -> Result<&'a str, Refusal> {
        let text = str::from_utf8(self.binary()?).ok().filter(|text| !text.contains('\0'));
        text.ok_or(malformed("a string is not UTF-8, or holds a NUL"))
    }

    fn topic(&mut self) -> Result<&'a str, Refusal> {
        let topic = self.text()?;
        match memchr::memchr2(b'+', b'#', topic.as_bytes()) {
            Some(_) => Err(Refusal::of(Reason::BadTopic, "a message's topic holds + or #")),
            None => Ok(topic),
        }
    }

    fn packet_id(&mut self) -> Result<u16, Refusal> {
        match self.number(2)? {
            0 => Err(malformed("a packet id is 0")),
            id => Ok(id as u16),
        }
    }

    fn property(&mut self) -> Result<(u8, Value<'a>), Refusal> {
        let id = self.byte()?;
        let value = match id {
            PAYLOAD_FORMAT | WANTS_PROBLEMS | WANTS_RESPONSES => Value::Number(self.number(1)?),
            RECEIVE_MAX | TOPIC_ALIAS_MAX | TOPIC_ALIAS => Value::Number(self.number(2)?),
            MESSAGE_EXPIRY | SESSION_EXPIRY | WILL_DELAY | PACKET_SIZE_MAX => {
                Value::Number(self.number(4)?)
            }
            SUBSCRIPTION_ID => Value::Number(self.varint()? as u32),
            CORRELATION_DATA | AUTH_DATA => Value::Bytes(self.binary()?),
            CONTENT_TYPE | RESPONSE_TOPIC | AUTH_METHOD | SERVER_REFERENCE | REASON_STRING => {
                Value::Bytes(self.text()?.as_bytes())
            }
            USER => Value::Pair(self.text()?, self.text()?),
            _ => return Err(malformed("a property is unknown")),
        };
        Ok((id, value))
    }

    fn properties(&mut self, version: Version, allowed: u64) -> Result<Properties<'a>, Refusal> {
        if version == Version::V3 {
            return Ok(Properties::default());
        }
        let length = self.varint()?;
        let all = self.take(length)?;
        let (mut reader, mut left, mut users) = (Reader(all), allowed, 0);
        while !reader.0.is_empty() {
            match reader.property()? {
                (USER, _) if users == USER_PROPERTIES_MAX => {
                    return Err(Refusal::of(Reason::Quota, "a packet has over 1,024 properties"));
                }
                (USER, _) => users += 1,
                (RECEIVE_MAX | PACKET_SIZE_MAX, Value::Number(0)) => {
                    return Err(Refusal::of(Reason::Protocol, "a maximum is 0"));
                }
                (id, _) if left >> id & 1 == 1 => left &= !(1 << id),
                _ => return Err(malformed("a property is repeated, or in the wrong packet")),
            }
        }
        Ok(Properties(all))
    }

    /// A reason code and properties, of which version 5 may leave out the last or both.
    fn ending(&mut self, version: Version, allowed: u64) -> Result<(u8, Properties<'a>), Refusal> {
        let code = if version == Version::V3 || self.0.is_empty() { 0 } else { self.byte()? };
        match self.0.is_empty() {
            true => Ok((code, Properties::default())),
            false => Ok((code, self.properties(version, allowed)?)),
        }
    }

    /// Counts them.
    fn filters(&mut self, option_bytes: usize) -> Result<usize, Refusal> {
        let mut count = 0;
        while count == 0 || !self.0.is_empty() {
            self.text()?;
            self.take(option_bytes)?;
            count += 1;
        }
        Ok(count)
    }

    fn end<T>(self, packet: T) -> Result<T, Refusal> {
        self.0.is_empty().then_some(packet).ok_or(malformed("bytes follow a packet's last field"))
    }

    /// The first byte of a whole packet, and a reader of what follows its length.
    fn open(packet: &'a [u8]) -> Result<(u8, Reader<'a>), Refusal> {
        let mut reader = Reader(packet);
        let first = reader.byte()?;
        reader.varint()?;
        Ok((first, reader))
    }
}

/// The number and its length, once all of it is there.
fn varint(bytes: &[u8]) -> Result<Option<(usize, usize)>, Refusal> {
    let mut number = 0;
    for (index, &byte) in bytes.iter().take(4).enumerate() {
        number |= usize::from(byte & 0x7f) << (7 * index);
        if byte < 0x80 {
            return Ok(Some((number, index + 1)));
        }
    }
    if bytes.len() < 4 { Ok(None) } else { Err(malformed("a length has more than four bytes")) }
}

/// Of the packet that `bytes` begin with, once that shows.
pub fn size(bytes: &[u8]) -> Result<Option<usize>, Refusal> {
    Ok(varint(bytes.get(1..).unwrap_or_default())?.map(|(rest, length)| 1 + length + rest))
}

fn connect_start(packet: &[u8]) -> Result<(Version, Reader<'_>), Refusal> {
    let (first, mut reader) = Reader::open(packet)?;
    // A bridge sets the top bit, to ask that its messages do not come back. None do.
    match (first, reader.binary()?, reader.byte()? & 0x7f) {
        (kind::CONNECT, b"MQTT", 4) => Ok((Version::V3, reader)),
        (kind::CONNECT, b"MQTT", 5) => Ok((Version::V5, reader)),
        (kind::CONNECT, b"MQTT" | b"MQIsdp", _) => {
            Err(Refusal::of(Reason::Version, "it speaks neither MQTT 3.1.1 nor 5"))
        }
        _ => Err(NOT_MQTT),
    }
}

pub const NOT_MQTT: Refusal = malformed("it does not begin with MQTT's CONNECT");

/// Of a CONNECT, so that even a bad one can be answered.
pub fn version(packet: &[u8]) -> Result<Version, Refusal> {
    connect_start(packet).map(|(version, _)| version)
}

pub fn connect(packet: &[u8]) -> Result<Connect<'_>, Refusal> {
    let (version, mut reader) = connect_start(packet)?;
    let (flags, keep_alive_s) = (reader.byte()?, reader.number(2)? as u16);
    let (has, qos) = (|bit: u8| flags >> bit & 1 == 1, flags >> 3 & 3);
    let is_nameless = version == Version::V3 && has(6) && !has(7);
    if has(0) || qos == 3 || !has(2) && (qos > 0 || has(5)) || is_nameless {
        return Err(malformed("the flags of CONNECT do not go together"));
    }
    let (properties, client_id) = (reader.properties(version, OF_CONNECT)?, reader.text()?);
    let mut will = None;
    if has(2) {
        let properties = reader.properties(version, OF_MESSAGE | 1 << WILL_DELAY)?;
        let (topic, payload) = (reader.topic()?, reader.binary()?);
        if topic.is_empty() {
            return Err(Refusal::of(Reason::BadTopic, "the will has no topic"));
        }
        will = Some(Message { topic, payload, qos, is_retained: has(5), properties });
    }
    let user = has(7).then(|| reader.text()).transpose()?;
    let password = has(6).then(|| reader.binary()).transpose()?;
    let is_clean = has(1);
    reader.end(Connect { is_clean, keep_alive_s, client_id, user, password, will, properties })
}

pub fn parse(packet: &[u8], version: Version) -> Result<Packet<'_>, Refusal> {
    let (first, mut reader) = Reader::open(packet)?;
    let packet = match first {
        _ if first & 0xf0 == kind::PUBLISH => return publish(first, reader, version),
        kind::PUBREL => {
            let packet_id = reader.packet_id()?;
            reader.ending(version, set(&[REASON_STRING]))?;
            Packet::Release(packet_id)
        }
        kind::SUBSCRIBE => {
            let packet_id = reader.packet_id()?;
            reader.properties(version, set(&[SUBSCRIPTION_ID]))?;
            Packet::Subscribe { packet_id, filters: reader.filters(1)? }
        }
        kind::UNSUBSCRIBE => {
            let packet_id = reader.packet_id()?;
            reader.properties(version, set(&[]))?;
            Packet::Unsubscribe { packet_id, filters: reader.filters(0)? }
        }
        kind::PINGREQ => Packet::Ping,
        kind::DISCONNECT => {
            let allowed = set(&[SESSION_EXPIRY, REASON_STRING, SERVER_REFERENCE]);
            let (code, properties) = reader.ending(version, allowed)?;
            let expiry_s = properties.number(SESSION_EXPIRY);
            Packet::Disconnect { keeps_will: code != 0, expiry_s }
        }
        _ => {
            let cause = format!("a connected publisher sends no packet that begins {first:#04x}");
            return Err(Refusal::new(Reason::Protocol, cause));
        }
    };
    reader.end(packet)
}

fn publish(first: u8, mut reader: Reader<'_>, version: Version) -> Result<Packet<'_>, Refusal> {
    let (qos, is_retained, topic) = (first >> 1 & 3, first & 1 == 1, reader.topic()?);
    let packet_id = match qos {
        0 => 0,
        3 => return Err(malformed("a message has QoS 3")),
        _ => reader.packet_id()?,
    };
    let properties = reader.properties(version, OF_MESSAGE | 1 << TOPIC_ALIAS)?;
    if topic.is_empty() && properties.get(TOPIC_ALIAS).is_none() {
        return Err(Refusal::of(Reason::Protocol, "a message has no topic"));
    }
    let message = Message { topic, payload: reader.0, qos, is_retained, properties };
    Ok(Packet::Publish(packet_id, message))
}
