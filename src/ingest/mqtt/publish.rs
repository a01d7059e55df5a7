//! A message's way from its packet to the gatherer, or to its session.

use std::time::Duration;

use super::End;
use super::connection::Connection;
use super::fields::Fields;
use super::in_flight::{Failure, InFlight, Wait};
use super::packet::{Message, Version, kind, property};
use super::reason::{Reason, Refusal};
use super::route::Routing;
use crate::broker::{Memory, Reservation};
use crate::record::crc32c;

pub const ALIASES_MAX: usize = 64;
/// What a connection may keep of each kind, whatever others do.
const KEPT_BYTES_ALWAYS: usize = 4 << 10;
/// What an idle connection costs more than one of Kafka's, as measured.
const OWN_BYTES: usize = 2 << 10;
/// With the set's own share.
const PACKET_ID_BYTES: usize = 4;
/// Of a client id: its connection's, its sender's, its quota's and its session's.
const ID_COPIES: usize = 4;
const HEAVY_TOPIC_BYTES: usize = 1 << 10;

pub fn check_room(memory: &Memory, kept_bytes: usize) -> Result<(), Refusal> {
    if kept_bytes > KEPT_BYTES_ALWAYS && memory.is_nearly_full() {
        let cause = "limits.memory has no room now for its will, topic aliases or packet ids";
        return Err(Refusal::of(Reason::Busy, cause));
    }
    Ok(())
}

impl Connection {
    pub fn stores_once(&self, message: &Message<'_>) -> bool {
        message.qos == 2 && self.seat.is_stored
    }

    /// Also charges its quota, for its packet or its record, whichever is larger.
    pub async fn publish(
        &mut self,
        packet_id: u16,
        message: Message<'_>,
        mut memory: Reservation,
        routing: &Routing,
    ) -> Result<Duration, End> {
        let packet_bytes = memory.bytes();
        let alias = message.properties.number(property::TOPIC_ALIAS);
        let aliased = alias.map(|alias| self.learn_alias(alias, message.topic)).transpose()?;
        let is_repeat = message.qos == 2 && !self.is_storing_once && !self.hold(packet_id)?;
        let topic = aliased.map_or(message.topic, |index| &self.aliases[index]);
        let fields = Fields::new(routing, &self.client_id, Message { topic, ..message });
        let submitted = match (is_repeat, self.is_storing_once) {
            (true, _) => Ok((0, Wait::Repeat)),
            (_, false) => {
                let receipt = fields.submit(&self.sender).await;
                receipt.map(|receipt| (receipt.bytes(), Wait::Gathered(receipt)))
            }
            // Boxed, so that it adds nothing to the size of every connection's task.
            (_, true) => Box::pin(self.publish_once(packet_id, &fields, &mut memory)).await,
        };
        let failed = |cause| (0, Wait::Failed(Box::new(fields.failure(cause))));
        let (bytes, wait) = submitted.unwrap_or_else(failed);
        let debt = self.sender.charge(bytes.max(packet_bytes));
        // Through an alias a few bytes make much work, even if they are refused.
        let is_heavy = topic.len() > packet_bytes + HEAVY_TOPIC_BYTES;
        drop(fields);
        let ack = [None, Some(kind::PUBACK), Some(kind::PUBREC)][usize::from(message.qos)];
        match wait {
            // Later messages would be stored at every attempt.
            Wait::Failed(failure) if self.is_fatal(ack, &failure) => Err(self.fail(*failure)),
            wait => {
                // The gatherer counts its own copy.
                let memory =
                    Some(memory).filter(|memory| self.is_storing_once || memory.has_turn());
                self.await_outcome(InFlight { packet_id, ack, wait, bytes, _memory: memory });
                if is_heavy {
                    tokio::task::consume_budget().await;
                }
                Ok(debt)
            }
        }
    }

    async fn publish_once(
        &self,
        packet_id: u16,
        fields: &Fields<'_>,
        memory: &mut Reservation,
    ) -> Result<(usize, Wait), crate::ingest::Refusal> {
        let Message { topic, payload, .. } = fields.message;
        let digest = crc32c(payload) ^ crc32c(topic.as_bytes()).rotate_left(13);
        let (headers, sticky) = (fields.headers(), self.client_id.as_bytes());
        let record = fields.record(&headers);
        let message = self.sender.prepare_once(&fields.route.topic, record, sticky, digest).await?;
        memory.resize(message.memory_bytes());
        let bytes = message.bytes;
        let outcome = self.sender.broker.publish_once(&self.seat, packet_id, message).await;
        Ok((bytes, Wait::Session(outcome)))
    }

    pub async fn release(&mut self, packet_id: u16) {
        if !self.seat.is_stored {
            self.unreleased.remove(&packet_id);
            return self.replies.acknowledge(kind::PUBCOMP, packet_id);
        }
        let released = Box::pin(self.sender.broker.release_packet_id(&self.seat, packet_id)).await;
        let (ack, wait) = (Some(kind::PUBCOMP), Wait::Session(released));
        self.await_outcome(InFlight { packet_id, ack, wait, bytes: 0, _memory: None });
    }

    /// Whether the client can be told only by closing. It sends again what was not acknowledged.
    pub fn is_fatal(&self, ack: Option<u8>, failure: &Failure) -> bool {
        ack.is_some() && (failure.is_retriable || self.replies.version == Version::V3)
    }

    /// Returns whether the packet id was free.
    fn hold(&mut self, packet_id: u16) -> Result<bool, Refusal> {
        check_room(self.held.memory(), self.unreleased.len() * PACKET_ID_BYTES)?;
        let capacity = self.unreleased.capacity();
        let is_new = self.unreleased.insert(packet_id);
        if self.unreleased.capacity() != capacity {
            self.count_memory();
        }
        Ok(is_new)
    }

    /// Returns where the alias's topic is.
    fn learn_alias(&mut self, alias: u32, topic: &str) -> Result<usize, Refusal> {
        let index = (alias as usize).checked_sub(1).filter(|&index| index < ALIASES_MAX);
        let out_of_range = || format!("topic alias {alias} is not from 1 to {ALIASES_MAX}");
        let index = index.ok_or_else(|| Refusal::new(Reason::Alias, out_of_range()))?;
        let known = self.aliases.get(index).map_or("", |known| known);
        if topic.is_empty() && known.is_empty() {
            return Err(Refusal::new(Reason::Protocol, format!("topic alias {alias} is not set")));
        }
        if !topic.is_empty() && topic != known {
            check_room(self.held.memory(), self.alias_bytes() + topic.len())?;
            self.aliases.resize(self.aliases.len().max(index + 1), "".into());
            self.aliases[index] = topic.into();
            self.count_memory();
        }
        Ok(index)
    }

    fn alias_bytes(&self) -> usize {
        self.aliases.iter().map(|topic| size_of::<Box<str>>() + topic.len()).sum()
    }

    pub fn count_memory(&mut self) {
        self.held.resize(
            OWN_BYTES
                + ID_COPIES * self.client_id.len()
                + self.alias_bytes()
                + self.unreleased.capacity() * PACKET_ID_BYTES
                + self.in_flight.capacity() * size_of::<InFlight>(),
        );
    }
}
