//! What a transactional id is in, and what each request makes of that.

use serde::{Deserialize, Serialize};

use super::{Env, Phase, Producer, Protocol, TxnError, Verdict};

/// The one after it is left for the marker that fences it.
const EPOCH_MAX: i16 = i16::MAX - 1;

/// All that is stored of an id but its participants.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Transaction {
    pub producer: Producer,
    /// What the same producer was before its last new epoch, in case it did not hear of that.
    earlier: Option<Producer>,
    pub phase: Phase,
    pub timeout_ms: i32,
    /// By the wall clock and the steady one.
    pub started: Option<(i64, i64)>,
    changed_ms: i64,
}

impl Transaction {
    pub fn new(timeout_ms: i32, env: &Env) -> Transaction {
        let (producer, phase) = (new_producer(env), Phase::Empty);
        Transaction {
            producer,
            earlier: None,
            phase,
            timeout_ms,
            started: None,
            changed_ms: env.now_ms,
        }
    }

    pub fn is_exhausted(&self) -> bool {
        self.producer.epoch >= EPOCH_MAX
    }

    fn next_producer(&self, env: &Env) -> Producer {
        if self.is_exhausted() {
            new_producer(env)
        } else {
            Producer { epoch: self.producer.epoch + 1, ..self.producer }
        }
    }

    fn check(&self, claimed: Producer) -> Result<(), TxnError> {
        if claimed == self.producer {
            Ok(())
        } else if claimed.id == self.producer.id || Some(claimed) == self.earlier {
            Err(TxnError::Fenced)
        } else {
            Err(TxnError::UnknownProducer)
        }
    }

    /// Aborts a transaction that is going on, after which the producer is to ask again.
    pub fn init(
        self,
        timeout_ms: i32,
        claimed: Option<Producer>,
        env: &Env,
    ) -> Result<Transaction, TxnError> {
        let is_retry = claimed.is_some() && claimed == self.earlier && self.phase != Phase::Ongoing;
        if claimed.is_some_and(|claimed| claimed != self.producer) && !is_retry {
            return Err(TxnError::Fenced);
        }
        if self.phase == Phase::Ongoing {
            return Ok(Transaction { earlier: claimed, ..self.abort(env) });
        }
        let producer = if is_retry { self.producer } else { self.next_producer(env) };
        Ok(Transaction {
            producer,
            earlier: claimed,
            phase: Phase::Empty,
            timeout_ms,
            started: None,
            changed_ms: env.now_ms,
        })
    }

    /// The transaction that `claimed` writes in, which `may_begin` here.
    pub fn ongoing(
        self,
        claimed: Producer,
        may_begin: bool,
        env: &Env,
    ) -> Result<Transaction, TxnError> {
        self.check(claimed)?;
        match self.phase {
            Phase::Ongoing => Ok(self),
            _ if !may_begin => Err(TxnError::NotAdded),
            _ => Ok(Transaction {
                phase: Phase::Ongoing,
                started: Some((env.wall_ms, env.now_ms)),
                changed_ms: env.now_ms,
                ..self
            }),
        }
    }

    /// `None` for a repeat, which changes nothing.
    pub fn end(
        self,
        claimed: Producer,
        verdict: Verdict,
        protocol: Protocol,
        env: &Env,
    ) -> Result<Option<Transaction>, TxnError> {
        let is_repeat = match protocol {
            Protocol::Original => claimed == self.producer,
            Protocol::Version2 => Some(claimed) == self.earlier,
        };
        match self.phase {
            Phase::Complete(done) if is_repeat && done == verdict => return Ok(None),
            Phase::Complete(_) if is_repeat => return Err(TxnError::InvalidState),
            _ => self.check(claimed)?,
        }
        // A producer that cannot know whether its first write began a transaction may abort anyway.
        let may_be_empty = protocol == Protocol::Version2 && verdict == Verdict::Abort;
        if self.phase != Phase::Ongoing && !may_be_empty {
            return Err(TxnError::InvalidState);
        }
        Ok(Some(match protocol {
            Protocol::Original => Transaction {
                phase: Phase::Decided(verdict, self.producer),
                changed_ms: env.now_ms,
                ..self
            },
            Protocol::Version2 => self.ongoing(claimed, true, env)?.decide_and_fence(verdict, env),
        }))
    }

    /// Against the producer's will, so its epoch ends too.
    pub fn abort(self, env: &Env) -> Transaction {
        self.decide_and_fence(Verdict::Abort, env)
    }

    /// Its producer has gone on since the backup, to any epoch and any later transaction. So it is fenced
    /// by a new id, and what it had begun is aborted.
    pub fn restored(self, new_id: i64) -> Transaction {
        let marker = Producer { epoch: self.producer.epoch.saturating_add(1), ..self.producer };
        let phase = match self.phase {
            Phase::Ongoing => Phase::Decided(Verdict::Abort, marker),
            Phase::Complete(_) => Phase::Empty,
            other => other,
        };
        Transaction { producer: Producer { id: new_id, epoch: 0 }, earlier: None, phase, ..self }
    }

    fn decide_and_fence(self, verdict: Verdict, env: &Env) -> Transaction {
        let marker = Producer { epoch: self.producer.epoch + 1, ..self.producer };
        let (producer, earlier) = (self.next_producer(env), Some(self.producer));
        Transaction {
            producer,
            earlier,
            phase: Phase::Decided(verdict, marker),
            changed_ms: env.now_ms,
            ..self
        }
    }

    pub fn idle_ms(&self, env: &Env) -> Option<i64> {
        (!self.phase.is_open()).then_some(env.now_ms - self.changed_ms)
    }

    /// When it times out, is owed its markers, or expires.
    pub fn deadline_ms(&self, env: &Env) -> i64 {
        match (self.phase, self.started) {
            (Phase::Ongoing, Some((_, started_ms))) => started_ms + i64::from(self.timeout_ms),
            (Phase::Ongoing | Phase::Decided(..), _) => self.changed_ms,
            (Phase::Empty | Phase::Complete(_), _) => {
                self.changed_ms + env.settings.id_expiry.as_millis() as i64
            }
        }
    }
}

fn new_producer(env: &Env) -> Producer {
    Producer { id: env.new_producer_id.expect("the caller was told to bring one"), epoch: 0 }
}
