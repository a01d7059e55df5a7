//! Transactional ids and their transactions, as a synchronous state machine that is handed the time.
//!
//! A [`Coordinator`] holds the ids of one state log. Its calls change accepted state at once and leave
//! records to store. The caller makes one call at a time for each id, and keeps this order:
//!
//! 1. A participant is durably in the transaction before it takes the producer's writes.
//! 2. A decision is durable before any of its markers is written.
//! 3. Every marker is durable before [`Coordinator::complete`], and that comes before the next call.

mod coordinator;
mod transaction;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::config;
pub use crate::record::Verdict;
pub use coordinator::Coordinator;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Producer {
    pub id: i64,
    pub epoch: i16,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Participant {
    Partition(Uuid, i32),
    /// For its offsets.
    Group(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Phase {
    Empty,
    Ongoing,
    /// Its markers are owed, and carry this producer.
    Decided(Verdict, Producer),
    Complete(Verdict),
}

/// KIP-890's version 2 begins a new epoch with every transaction, so no late request fits the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Original,
    Version2,
}

/// The requests that the original protocol cannot tell from a late copy of an earlier one.
#[derive(Clone, Copy)]
pub enum Repeatable {
    End,
    Offsets,
}

/// The world at the moment of a call.
#[derive(Clone, Copy)]
pub struct Env<'a> {
    /// By the steady clock, which goes on across restarts.
    pub now_ms: i64,
    pub wall_ms: i64,
    pub settings: &'a config::Transactions,
    /// Never given out before. It is there if [`Coordinator::needs_producer_id`] said so.
    pub new_producer_id: Option<i64>,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum TxnError {
    #[error("the transactional id is empty")]
    EmptyId,
    #[error("the transaction timeout must be from 1 ms to transactions.max_timeout")]
    InvalidTimeout,
    #[error("the broker has as many transactional ids as transactions.max_ids allows")]
    TooManyIds,
    #[error("the transaction commits offsets for too many groups")]
    TooManyGroups,
    #[error("the transactional id is not known, or has another producer id")]
    UnknownProducer,
    #[error("a newer producer has the transactional id, or the transaction has timed out")]
    Fenced,
    #[error("there is no transaction that can end that way")]
    InvalidState,
    #[error("the partition or group was not added to the transaction")]
    NotAdded,
    #[error("the request comes on a connection that its producer has since replaced")]
    OldConnection,
    #[error("{0}")]
    Unavailable(String),
}

#[derive(Clone, Debug)]
pub struct Description {
    pub id: String,
    pub producer: Producer,
    pub phase: Phase,
    pub timeout_ms: i32,
    /// Of the latest transaction, if there has been one: when it began by the wall clock, and its age.
    pub started: Option<(i64, i64)>,
    pub participants: Vec<Participant>,
}

impl Phase {
    /// Named as in Kafka.
    pub fn name(self) -> &'static str {
        match self {
            Phase::Empty => "Empty",
            Phase::Ongoing => "Ongoing",
            Phase::Decided(Verdict::Commit, _) => "PrepareCommit",
            Phase::Decided(Verdict::Abort, _) => "PrepareAbort",
            Phase::Complete(Verdict::Commit) => "CompleteCommit",
            Phase::Complete(Verdict::Abort) => "CompleteAbort",
        }
    }

    /// It can hold readers back.
    pub fn is_open(self) -> bool {
        matches!(self, Phase::Ongoing | Phase::Decided(..))
    }
}
