//! What a message is as a record.

use std::borrow::Cow;

use smallvec::{SmallVec, smallvec};

use super::in_flight::Failure;
use super::packet::{Message, Value, property};
use super::route::{Route, Routing};
use crate::config::quoted;
use crate::ingest::{Header, Receipt, Record, Refusal, Sender};

/// A user property with such a name could pass for a header of the broker's.
const RESERVED: [&str; 2] = ["mqtt.", "weirlog."];
const TRUE: &[u8] = b"true";

type Property<'a> = (Cow<'a, str>, Cow<'a, [u8]>);

pub struct Fields<'a> {
    pub message: Message<'a>,
    pub route: Route<'a>,
    pub is_will: bool,
    client_id: &'a str,
    properties: Vec<Property<'a>>,
}

impl<'a> Fields<'a> {
    pub fn new(routing: &'a Routing, client_id: &'a str, message: Message<'a>) -> Fields<'a> {
        let properties = message.properties.iter().filter_map(header_of).collect();
        let route = routing.route(message.topic, client_id);
        Fields { message, route, is_will: false, client_id, properties }
    }

    pub fn headers(&self) -> SmallVec<[Header<'_>; 4]> {
        let Message { topic, qos, is_retained, .. } = self.message;
        let mut headers: SmallVec<[Header; 4]> = smallvec![
            (&b"mqtt.topic"[..], Some(topic.as_bytes())),
            (&b"mqtt.client_id"[..], Some(self.client_id.as_bytes())),
            (&b"mqtt.qos"[..], Some(&b"012"[qos.into()..][..1])),
        ];
        let flags = [(&b"mqtt.retain"[..], is_retained), (b"mqtt.will", self.is_will)];
        headers.extend(flags.iter().filter(|flag| flag.1).map(|flag| (flag.0, Some(TRUE))));
        let properties = self.properties.iter();
        headers.extend(properties.map(|(name, value)| (name.as_bytes(), Some(&**value))));
        headers
    }

    /// An empty retained message is how MQTT deletes, so it is a tombstone.
    pub fn record<'b>(&'b self, headers: &'b [Header<'b>]) -> Record<'b> {
        let Message { payload, is_retained, .. } = self.message;
        let value = (!is_retained || !payload.is_empty()).then_some(payload);
        Record { key: self.route.key.as_deref().map(str::as_bytes), value, headers }
    }

    pub async fn submit(&self, sender: &Sender) -> Result<Receipt, Refusal> {
        sender.submit(&self.route.topic, self.record(&self.headers())).await
    }

    /// It names the message.
    pub fn failure(&self, cause: Refusal) -> Failure {
        let mut failure = Failure::from(cause);
        let (from, to) = (quoted(self.message.topic), quoted(&self.route.topic));
        let what = if self.is_will { "will" } else { "message" };
        failure.refusal.cause =
            format!("the {what} on {from}, for topic {to}: {}", failure.refusal).into();
        failure
    }
}

fn header_of((id, value): (u8, Value<'_>)) -> Option<Property<'_>> {
    let value = match value {
        Value::Pair(name, value) if RESERVED.iter().any(|start| name.starts_with(start)) => {
            return Some((format!("mqtt.property.{name}").into(), value.as_bytes().into()));
        }
        Value::Pair(name, value) => return Some((name.into(), value.as_bytes().into())),
        Value::Bytes(bytes) => bytes.into(),
        Value::Number(_) if matches!(id, property::TOPIC_ALIAS | property::WILL_DELAY) => {
            return None;
        }
        Value::Number(number) => number.to_string().into_bytes().into(),
    };
    let name = match id {
        property::PAYLOAD_FORMAT => "mqtt.payload_format",
        property::MESSAGE_EXPIRY => "mqtt.message_expiry",
        property::CONTENT_TYPE => "mqtt.content_type",
        property::RESPONSE_TOPIC => "mqtt.response_topic",
        property::CORRELATION_DATA => "mqtt.correlation_data",
        _ => return None,
    };
    Some((name.into(), value))
}
