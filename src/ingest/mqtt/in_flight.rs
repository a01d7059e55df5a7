//! Messages on their way to the disk, and what the client hears of each.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use super::End;
use super::connection::Connection;
use super::packet::kind;
use super::reason::{Reason, Refusal};
use crate::broker::{AppendError, Reply, Reservation, SessionError};
use crate::ingest::{self, Receipt};

/// What an idle connection keeps room for.
const IN_FLIGHT_KEPT: usize = 32;

pub struct InFlight {
    pub packet_id: u16,
    /// The kind of packet that answers it. QoS 0 has none.
    pub ack: Option<u8>,
    pub wait: Wait,
    /// Of its record.
    pub bytes: usize,
    pub _memory: Option<Reservation>,
}

pub enum Wait {
    Gathered(Receipt),
    Session(Reply<Result<(), SessionError>>),
    /// It has been sent before on this connection, and shares that outcome.
    Repeat,
    Failed(Box<Failure>),
}

#[derive(Clone)]
pub struct Failure {
    pub refusal: Refusal,
    pub is_retriable: bool,
    /// On too few copies.
    is_stored: bool,
}

impl From<ingest::Refusal> for Failure {
    fn from(cause: ingest::Refusal) -> Failure {
        use ingest::Refusal::*;
        let reason = match cause {
            Denied => Reason::NotAuthorized,
            BadName(_) | UnknownTopic | NotCreated(_) => Reason::BadTopic,
            Unavailable(AppendError::DiskFull) => Reason::Quota,
            Unavailable(_) => Reason::Busy,
            _ => Reason::Specific,
        };
        let (is_retriable, is_stored) = (cause.is_retriable(), cause.is_stored());
        Failure { refusal: Refusal::new(reason, cause), is_retriable, is_stored }
    }
}

impl From<SessionError> for Failure {
    fn from(error: SessionError) -> Failure {
        let reason = match error {
            SessionError::Append(error) => return ingest::Refusal::from(error).into(),
            SessionError::TakenOver => Reason::TakenOver,
            SessionError::TooManyHeld => Reason::Quota,
            _ => Reason::Busy,
        };
        Failure { refusal: Refusal::new(reason, error), is_retriable: true, is_stored: false }
    }
}

impl Wait {
    fn poll(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Failure>> {
        Poll::Ready(match self {
            Wait::Gathered(receipt) => Ok(ready!(Pin::new(receipt).poll(context)).map(drop)?),
            Wait::Session(reply) => Ok(ready!(Pin::new(reply).poll(context))
                .unwrap_or(Err(AppendError::Stopping.into()))?),
            Wait::Repeat => Ok(()),
            Wait::Failed(failure) => Err((**failure).clone()),
        })
    }
}

impl Connection {
    pub fn await_outcome(&mut self, message: InFlight) {
        let is_growing = self.in_flight.len() == self.in_flight.capacity();
        self.in_flight_bytes += message.bytes;
        self.in_flight.push_back(message);
        if is_growing {
            self.count_memory();
        }
    }

    /// Answers the oldest messages. It is ready if there were any.
    pub fn poll_complete(&mut self, context: &mut Context<'_>) -> Poll<Result<(), End>> {
        let mut progress = Poll::Pending;
        while let Poll::Ready(Some((message, outcome))) = self.poll_oldest(context) {
            self.answer(message, outcome)?;
            progress = Poll::Ready(Ok(()));
        }
        if self.in_flight.is_empty() && self.in_flight.capacity() > IN_FLIGHT_KEPT {
            self.in_flight = Default::default();
            self.count_memory();
        }
        progress
    }

    fn poll_oldest(
        &mut self,
        context: &mut Context<'_>,
    ) -> Poll<Option<(InFlight, Result<(), Failure>)>> {
        let Some(oldest) = self.in_flight.front_mut() else { return Poll::Ready(None) };
        let outcome = ready!(oldest.wait.poll(context));
        self.in_flight_bytes -= oldest.bytes;
        Poll::Ready(self.in_flight.pop_front().map(|message| (message, outcome)))
    }

    /// The will must not overtake them, and their memory counts until they are durable.
    pub async fn finish_in_flight(&mut self) {
        while let Some((message, outcome)) = poll_fn(|context| self.poll_oldest(context)).await {
            let _ = self.answer(message, outcome);
        }
    }

    fn answer(&mut self, message: InFlight, outcome: Result<(), Failure>) -> Result<(), End> {
        let InFlight { packet_id, ack, wait, .. } = message;
        if outcome.is_err() && ack == Some(kind::PUBREC) {
            self.unreleased.remove(&packet_id);
        }
        match (outcome, ack) {
            (Ok(()), None) => {}
            (Ok(()), _)
                if matches!(wait, Wait::Repeat) && !self.unreleased.contains(&packet_id) => {}
            // It is sent again behind the one that failed, so the last value of its key is right.
            (Ok(()), Some(kind::PUBACK)) if self.has_failed => {}
            (Ok(()), Some(ack)) => self.replies.acknowledge(ack, packet_id),
            (Err(failure), None) if failure.is_stored => {}
            (Err(failure), None) => self.sender.note_dropped(1, failure.refusal),
            (Err(failure), _) if self.is_fatal(ack, &failure) => {
                self.has_failed = true;
                return Err(self.fail(failure));
            }
            (Err(failure), Some(ack)) => {
                self.sender.note_refused(&failure.refusal);
                self.replies.refuse_message(ack, packet_id, &failure.refusal);
            }
        }
        Ok(())
    }

    pub fn fail(&self, failure: Failure) -> End {
        self.sender.note_refused(&failure.refusal);
        End::Reported(failure.refusal)
    }
}
