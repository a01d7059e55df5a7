//! A transaction coordinator on its shard: gives each id's requests their turns, stores its records
//! and keeps its deadlines.
//!
//! All that a transaction tells its participants is sent from here during its turn, so a write can
//! never be let in after the marker.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use tokio::sync::{Mutex, OwnedMutexGuard};
use tokio::task::spawn_local;

use super::alarm::Alarm;
use super::{AppendError, Broker};
use crate::log::LogId;
use crate::shard::{Commit, Copies, Shard, StateLog};
use crate::stats::{Counter, EventKind, wall_clock_ms};
use crate::txn::{Coordinator, Env, Producer, TxnError, Verdict};

/// How soon markers or a timeout are tried again, if the disk would not take them.
const RETRY_MS: i64 = 1000;

pub fn unavailable(error: impl ToString) -> TxnError {
    TxnError::Unavailable(error.to_string())
}

pub struct TxnLog {
    pub coordinator: RefCell<Coordinator>,
    log: StateLog,
    /// Only of the ids that have a turn taken or awaited.
    turns: RefCell<HashMap<Rc<str>, std::sync::Arc<Mutex<()>>>>,
    alarm: Alarm,
}

/// The sole right to act for one transactional id.
pub struct Turn {
    broker: Rc<Broker>,
    log: Rc<TxnLog>,
    id: Rc<str>,
    guard: Option<OwnedMutexGuard<()>>,
    new_producer_id: Option<i64>,
}

impl TxnLog {
    pub fn new(shard: &Rc<Shard>, log: i32, coordinator: Coordinator) -> Rc<TxnLog> {
        Rc::new(TxnLog {
            coordinator: RefCell::new(coordinator),
            log: StateLog::open(shard.clone(), LogId::transactions(log)),
            turns: RefCell::default(),
            alarm: Alarm::default(),
        })
    }

    pub fn start(self: &Rc<Self>, broker: &Rc<Broker>) {
        self.reschedule(broker);
        spawn_local(self.clone().keep_deadlines(broker.clone()));
    }

    pub fn reschedule(&self, broker: &Broker) {
        self.run(broker, None, Coordinator::reschedule);
    }

    /// Waits for the id's earlier requests, and for the markers of its last transaction.
    pub async fn turn(self: &Rc<Self>, broker: Rc<Broker>, id: &str) -> Result<Turn, TxnError> {
        let id = Rc::<str>::from(id);
        let lock = self.turns.borrow_mut().entry(id.clone()).or_default().clone();
        let guard = Some(lock.lock_owned().await);
        let turn = Turn { broker, log: self.clone(), id, guard, new_producer_id: None };
        turn.write_markers(true).await?;
        Ok(turn)
    }

    fn run<T>(
        &self,
        broker: &Broker,
        new_producer_id: Option<i64>,
        work: impl FnOnce(&mut Coordinator, &Env) -> T,
    ) -> T {
        let (config, mut coordinator) =
            (broker.shared.config.load(), self.coordinator.borrow_mut());
        let (now_ms, wall_ms) = (broker.shard.now_ms(), wall_clock_ms());
        let result = work(
            &mut coordinator,
            &Env { now_ms, wall_ms, settings: &config.transactions, new_producer_id },
        );
        self.alarm.ring_by(coordinator.next_deadline());
        result
    }

    /// The log must have said, with no wait since, that it takes records.
    fn store(&self) -> Result<Option<Commit>, AppendError> {
        let records = self.coordinator.borrow_mut().take_records();
        if records.is_empty() {
            return Ok(None);
        }
        let commit = self.log.append(&records, Copies::One)?;
        self.log.snapshot_if_due(|| self.coordinator.borrow().snapshot());
        Ok(Some(commit))
    }

    async fn keep_deadlines(self: Rc<Self>, broker: Rc<Broker>) {
        loop {
            self.alarm.rings(|ms| broker.shard.instant(ms)).await;
            for id in self.run(&broker, None, |coordinator, env| coordinator.take_due(env.now_ms)) {
                spawn_local(self.clone().expire(broker.clone(), id));
            }
        }
    }

    async fn expire(self: Rc<Self>, broker: Rc<Broker>, id: String) {
        let expire = async {
            let mut turn = self.turn(broker.clone(), &id).await?;
            turn.bring_producer_id(false).await?;
            if turn.decide(|coordinator, id, env| Ok(coordinator.expire(id, env))).await? {
                broker.stats().add(Counter::TransactionTimeouts, 1);
                broker.stats().report(
                    EventKind::Transaction,
                    format_args!("the transaction of {id:?} timed out, and was aborted"),
                );
            }
            turn.finish().await
        };
        if expire.await.is_err() {
            self.look_again(&broker, &id);
        }
    }

    /// If the disk does not take it, the transaction times out.
    pub async fn abort(
        self: Rc<Self>,
        broker: Rc<Broker>,
        id: String,
        producer: Producer,
    ) -> Result<(), TxnError> {
        self.turn(broker, &id).await?.abort(producer).await
    }

    fn look_again(&self, broker: &Broker, id: &str) {
        self.run(broker, None, |coordinator, env| {
            coordinator.look_again(id, env.now_ms + RETRY_MS)
        });
    }
}

impl Turn {
    /// Must come before a decision that can begin an epoch.
    pub async fn bring_producer_id(&mut self, may_create: bool) -> Result<(), TxnError> {
        if self.log.coordinator.borrow().needs_producer_id(&self.id, may_create) {
            self.new_producer_id = Some(self.broker.new_producer_id().await.map_err(unavailable)?);
        }
        Ok(())
    }

    /// Returns once what `work` did is durable.
    pub async fn decide<T>(
        &mut self,
        work: impl FnOnce(&mut Coordinator, &str, &Env) -> Result<T, TxnError>,
    ) -> Result<T, TxnError> {
        self.log.log.admits().map_err(unavailable)?;
        let result = self.log.run(&self.broker, self.new_producer_id.take(), |coordinator, env| {
            work(coordinator, &self.id, env)
        });
        if let Some(commit) = self.log.store().map_err(unavailable)? {
            commit.await.map_err(unavailable)?;
        }
        result
    }

    /// Aborts the transaction of `producer` against its will, if it is going on.
    pub async fn abort(&mut self, producer: Producer) -> Result<(), TxnError> {
        self.bring_producer_id(false).await?;
        self.decide(|all, id, env| all.force_abort(id, producer, env)).await?;
        self.finish().await
    }

    /// Writes the markers that are owed, if any. If it cannot, they are tried again later.
    pub async fn finish(&self) -> Result<(), TxnError> {
        self.write_markers(false).await
    }

    /// `is_late` unless the decision was made in this turn.
    async fn write_markers(&self, is_late: bool) -> Result<(), TxnError> {
        let Some((verdict, producer, participants)) =
            self.log.coordinator.borrow().owed_markers(&self.id)
        else {
            return Ok(());
        };
        let finish = async {
            // A decision that a failed disk did not take must not be acted on.
            if is_late {
                self.log.log.commit(self.log.log.end()).await?;
            }
            self.broker.mark(participants, producer, verdict).await?;
            self.log.log.admits()?;
            self.log
                .run(&self.broker, None, |coordinator, env| coordinator.complete(&self.id, env));
            let counter = if verdict == Verdict::Commit {
                Counter::TransactionsCommitted
            } else {
                Counter::TransactionsAborted
            };
            self.broker.stats().add(counter, 1);
            self.log.store().map(drop)
        };
        finish
            .await
            .map_err(unavailable)
            .inspect_err(|_| self.log.look_again(&self.broker, &self.id))
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        self.guard = None;
        let mut turns = self.log.turns.borrow_mut();
        if turns.get(&self.id).is_some_and(|lock| std::sync::Arc::strong_count(lock) == 1) {
            turns.remove(&self.id);
        }
    }
}
