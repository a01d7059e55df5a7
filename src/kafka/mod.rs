//! The Kafka door: connections, and a handler for each API.

mod connection;
mod control;
mod errors;
mod fetch;
mod fetch_session;
pub(crate) mod frame_size;
mod produce;
mod retried;
mod sasl;

use std::sync::Arc;
use std::time::Duration;

use kafka_protocol::ResponseError;
use kafka_protocol::protocol::Decodable;

use crate::auth::{Direction, Operation, Resource};
use crate::broker::{Broker, Caller, Missing};
use crate::catalog::{NODE_ID, Snapshot, Topic};
use crate::door::Entrances;
use crate::wire::{self, Malformed, TopicKey};

pub use connection::serve;

/// In one request. Enough for a Fetch of 130,000 partitions, or of 28,000 while memory is overrun.
const FIELDS_MAX: usize = 1 << 20;
const FIELDS_MAX_OVERRUN: usize = 200_000;

/// What a handler knows besides its request.
pub struct Context<'a> {
    pub broker: &'a Broker,
    pub caller: &'a Caller,
    pub client_id: &'a [u8],
    pub version: i16,
    /// The address to advertise to this client.
    pub host: &'a str,
    pub port: u16,
    /// Its listener.
    pub entrance: &'a Entrances,
    /// Whether memory is, with this request's decoding, and mostly by others.
    pub is_overrun: bool,
}

impl Context<'_> {
    fn decode<M: Decodable>(&self, body: &mut bytes::Bytes) -> Result<M, Malformed> {
        if !self.is_overrun {
            return wire::decode_request(body, self.version, FIELDS_MAX);
        }
        wire::decode_request(body, self.version, FIELDS_MAX_OVERRUN)
            .map_err(|cause| Malformed(format!("{cause}, while limits.memory was overrun")))
    }

    fn find_topic<'a>(
        &self,
        catalog: &'a Snapshot,
        key: &TopicKey,
        operation: Operation,
    ) -> Result<&'a Arc<Topic>, ResponseError> {
        self.broker.find_topic(self.caller, catalog, key, operation).map_err(
            |missing| match missing {
                Missing::Unknown => errors::unknown_topic(key),
                Missing::Denied => ResponseError::TopicAuthorizationFailed,
            },
        )
    }

    /// For what the client has asked for by name. The operator is told of a denial.
    fn authorize(&self, operation: Operation, resource: Resource) -> bool {
        self.broker.authorize(self.caller, operation, resource)
    }

    fn charge(&self, direction: Direction, bytes: u64) -> Duration {
        self.broker.charge(self.caller, self.client_id, direction, bytes)
    }
}

/// A copy that does not keep the request's memory alive.
fn detached(key: &TopicKey) -> TopicKey {
    match key {
        TopicKey::Name(name) => TopicKey::Name(bytes::Bytes::copy_from_slice(name)),
        TopicKey::Id(id) => TopicKey::Id(*id),
    }
}
