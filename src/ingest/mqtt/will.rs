//! What follows a connection: its will, and the end of its hold on its session.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use tokio::time::timeout;

use super::ending::Takeover;
use super::fields::Fields;
use super::packet::{KeptMessage, Message, property};
use super::publish::check_room;
use super::reason::Refusal;
use super::route::Routing;
use crate::broker::{Reservation, Seat};
use crate::ingest::Sender;
use crate::stats::wall_clock_ms;

thread_local! {
    /// What the shard's wills hold while they wait out their delays.
    static WAITING_BYTES: Cell<usize> = const { Cell::new(0) };
}

pub struct Will {
    message: KeptMessage,
    client_id: Box<str>,
    delay_s: u32,
    held: Reservation,
}

pub struct Parting {
    pub sender: Rc<Sender>,
    pub seat: Seat,
    pub expiry_s: u32,
    pub takeover: Takeover,
}

impl Will {
    /// A will that could not be stored is refused now, while the client can hear it.
    pub async fn new(
        sender: &Sender,
        client_id: &str,
        will: Message<'_>,
    ) -> Result<Box<Will>, Refusal> {
        let (broker, routing) = (&sender.broker, Routing::of(sender));
        let fields = fields(&routing, client_id, will);
        let headers = fields.headers();
        let checked = sender.check_storable(&fields.route.topic, fields.record(&headers)).await;
        checked.map_err(|cause| fields.failure(cause).refusal)?;
        let (message, mut held) = (will.keep(), broker.shared.memory.reservation());
        check_room(held.memory(), message.bytes())?;
        held.grow(size_of::<Will>() + message.bytes() + client_id.len());
        let delay_s = will.properties.number(property::WILL_DELAY).unwrap_or(0);
        Ok(Box::new(Will { message, client_id: client_id.into(), delay_s, held }))
    }

    async fn publish(&self, sender: &Sender) {
        let (caller, routing) = (&sender.caller, Routing::of(sender));
        if caller.is_revoked() || caller.is_anonymous() && routing.entrance.listener.authenticates()
        {
            return;
        }
        let fields = fields(&routing, &self.client_id, self.message.view());
        let store = async {
            let receipt = fields.submit(sender).await?;
            sender.charge(receipt.bytes());
            receipt.await
        };
        if let Some(cause) = store.await.err().filter(|cause| !cause.is_stored()) {
            sender.note_dropped(1, fields.failure(cause).refusal);
        }
    }
}

fn fields<'a>(routing: &'a Routing, client_id: &'a str, will: Message<'a>) -> Fields<'a> {
    let mut fields = Fields::new(routing, client_id, will);
    fields.is_will = true;
    fields
}

impl Parting {
    pub async fn leave(self, will: Option<Box<Will>>) {
        let broker = &self.sender.broker;
        broker.part_session(&self.seat, self.expiry_s).await;
        let delay_s = will.as_ref().map_or(0, |will| will.delay_s.min(self.expiry_s));
        match will {
            Some(will) if delay_s > 0 && (self.takeover.has_begun() || self.has_room_to_wait()) => {
                self.sender.caller.usage.borrow_mut().closed_ms = Some(wall_clock_ms());
                let bytes = will.held.bytes() + self.sender.entrance().connection_bytes();
                WAITING_BYTES.set(WAITING_BYTES.get() + bytes);
                // A task of its own, since the connection's counts against `limits.connections`.
                tokio::task::spawn_local(async move {
                    self.await_return(will, delay_s).await;
                    WAITING_BYTES.set(WAITING_BYTES.get() - bytes);
                });
            }
            will => self.conclude(will).await,
        }
    }

    /// Wills that wait must not crowd out the clients that are connected.
    fn has_room_to_wait(&self) -> bool {
        let shared = &self.sender.broker.shared;
        WAITING_BYTES.get() < shared.memory.limit() / 2 / shared.shard_count()
    }

    async fn await_return(mut self, will: Box<Will>, delay_s: u32) {
        let _ = timeout(Duration::from_secs(delay_s.into()), self.takeover.begun()).await;
        let has_returned = self.takeover.resumes_session();
        self.conclude((!has_returned).then_some(will)).await
    }

    /// A connection that takes the session over waits until this ends.
    async fn conclude(self, will: Option<Box<Will>>) {
        if let Some(will) = will {
            will.publish(&self.sender).await;
        }
        self.sender.broker.vacate_session(self.seat).await;
    }
}
