//! The Kafka door: connections, and a handler for each API.

mod connection;
mod control;
mod errors;
mod fetch;
mod fetch_session;
mod frames;
mod produce;
mod send;

use std::sync::Arc;

use crate::broker::{Broker, Caller};
use crate::catalog::{NODE_ID, Snapshot, Topic};
use crate::wire::TopicKey;

pub use connection::serve;

/// What a handler knows besides its request.
pub struct Context<'a> {
    pub broker: &'a Broker,
    pub caller: &'a Caller,
    pub client_id: &'a [u8],
    pub version: i16,
    /// The address to advertise to this client.
    pub host: &'a str,
    pub port: u16,
}

fn find_topic<'a>(catalog: &'a Snapshot, key: &TopicKey) -> Option<&'a Arc<Topic>> {
    match key {
        TopicKey::Name(name) => catalog.by_name(str::from_utf8(name).ok()?),
        TopicKey::Id(id) => catalog.by_id(*id),
    }
}

/// A copy that does not keep the request's memory alive.
fn detached(key: &TopicKey) -> TopicKey {
    match key {
        TopicKey::Name(name) => TopicKey::Name(bytes::Bytes::copy_from_slice(name)),
        TopicKey::Id(id) => TopicKey::Id(*id),
    }
}
