//! Writes the packets that a client is sent.

use bytes::{BufMut, BytesMut};

use super::packet::{HEADER_LEN_MAX, Version, kind, property};
use super::reason::{Reason, Refusal};
use crate::record::varint;
use crate::text::clipped;

const CAUSE_BYTES_MAX: usize = 300;
/// What a packet with a reason string takes beside that and its reason codes, at most.
const FRAMING_BYTES: usize = HEADER_LEN_MAX + 7;
const NO_SUBSCRIPTIONS: &str = "this broker only takes messages; read them with a Kafka consumer";
const SUBSCRIPTION_FAILED: u8 = 0x80;
const NO_SUCH_SUBSCRIPTION: u8 = 0x11;

pub struct Replies {
    pub out: BytesMut,
    pub version: Version,
    /// What the client takes.
    pub packet_bytes_max: usize,
    /// It takes a reason string in an acknowledgement too.
    pub wants_problems: bool,
}

/// What a client of version 5 is told as it connects.
pub struct Terms<'a> {
    pub receive_max: u16,
    pub aliases_max: u16,
    pub packet_bytes_max: u32,
    /// Each only where it is not what the client asked for.
    pub expiry_s: Option<u32>,
    pub keep_alive_s: Option<u16>,
    pub client_id: Option<&'a str>,
}

/// With its length, which must fit two bytes.
pub fn field(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u16).to_be_bytes(), bytes].concat()
}

pub fn put_packet(out: &mut impl BufMut, first: u8, parts: &[&[u8]]) {
    out.put_u8(first);
    varint::put(out, parts.iter().map(|part| part.len() as u64).sum());
    parts.iter().for_each(|part| out.put_slice(part));
}

impl Replies {
    pub fn new() -> Replies {
        Replies {
            out: BytesMut::new(),
            version: Version::V3,
            packet_bytes_max: usize::MAX,
            wants_problems: true,
        }
    }

    pub fn accept(&mut self, is_resumed: bool, terms: &Terms) {
        let mut all = Vec::new();
        let mut put = |id, value: &[u8]| all.extend([id].iter().chain(value));
        put(property::RECEIVE_MAX, &terms.receive_max.to_be_bytes());
        put(property::TOPIC_ALIAS_MAX, &terms.aliases_max.to_be_bytes());
        put(property::PACKET_SIZE_MAX, &terms.packet_bytes_max.to_be_bytes());
        terms.expiry_s.iter().for_each(|time| put(property::SESSION_EXPIRY, &time.to_be_bytes()));
        if let Some(time) = terms.keep_alive_s {
            put(property::SERVER_KEEP_ALIVE, &time.to_be_bytes());
        }
        if let Some(id) = terms.client_id {
            put(property::ASSIGNED_CLIENT_ID, &field(id.as_bytes()));
        }
        self.put(kind::CONNACK, &[is_resumed.into(), 0], &all, &[]);
    }

    pub fn refuse_connect(&mut self, refusal: &Refusal) {
        let code = match (self.version, refusal.reason.return_code()) {
            (Version::V5, _) => refusal.reason as u8,
            (Version::V3, Some(code)) => code,
            (Version::V3, None) => return,
        };
        self.put(kind::CONNACK, &[0, code], &self.reason_string(&refusal.cause, 1), &[]);
    }

    /// A PUBACK, a PUBREC or a PUBCOMP.
    pub fn acknowledge(&mut self, kind: u8, packet_id: u16) {
        let [high, low] = packet_id.to_be_bytes();
        self.out.put_slice(&[kind, 2, high, low]);
    }

    /// A PUBACK or a PUBREC, for version 5 only.
    pub fn refuse_message(&mut self, kind: u8, packet_id: u16, refusal: &Refusal) {
        let [high, low] = packet_id.to_be_bytes();
        self.put(kind, &[high, low, refusal.reason as u8], &self.problem(&refusal.cause, 1), &[]);
    }

    pub fn refuse_subscriptions(&mut self, packet_id: u16, filters: usize) {
        let code = match self.version {
            Version::V3 => SUBSCRIPTION_FAILED,
            Version::V5 => Reason::Specific as u8,
        };
        let problem = self.problem(NO_SUBSCRIPTIONS, filters);
        self.put(kind::SUBACK, &packet_id.to_be_bytes(), &problem, &vec![code; filters]);
    }

    pub fn unsubscribed(&mut self, packet_id: u16, filters: usize) {
        let codes = vec![NO_SUCH_SUBSCRIPTION; usize::from(self.version == Version::V5) * filters];
        self.put(kind::UNSUBACK, &packet_id.to_be_bytes(), &[], &codes);
    }

    pub fn pong(&mut self) {
        self.out.put_slice(&[kind::PINGRESP, 0]);
    }

    /// In version 3.1.1 a server just closes.
    pub fn disconnect(&mut self, refusal: &Refusal) {
        if self.version == Version::V5 {
            let cause = self.reason_string(&refusal.cause, 1);
            self.put(kind::DISCONNECT, &[refusal.reason as u8], &cause, &[]);
        }
    }

    fn problem(&self, cause: &str, codes: usize) -> Vec<u8> {
        if self.wants_problems { self.reason_string(cause, codes) } else { Vec::new() }
    }

    /// Nothing, if it would make the packet too large for the client.
    fn reason_string(&self, cause: &str, codes: usize) -> Vec<u8> {
        let cause = clipped(cause, CAUSE_BYTES_MAX);
        if FRAMING_BYTES + codes + cause.len() > self.packet_bytes_max {
            return Vec::new();
        }
        [vec![property::REASON_STRING], field(cause.as_bytes())].concat()
    }

    /// Version 3.1.1 has no `properties`.
    fn put(&mut self, kind: u8, head: &[u8], properties: &[u8], tail: &[u8]) {
        let mut counted = Vec::new();
        if self.version == Version::V5 {
            varint::put(&mut counted, properties.len() as u64);
            counted.extend_from_slice(properties);
        }
        put_packet(&mut self.out, kind, &[head, &counted, tail]);
    }
}
