//! Transaction requests. Each goes to the shard that owns its id's state log, and waits for its turn.

use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

use futures_util::future::join_all;
use rustc_hash::FxHashSet;

use super::group_log::Needs;
use super::logs::{log_of, shard_of};
use super::txn_log::{Turn, unavailable};
use super::{AppendError, Broker, Caller, ReadError, Shared};
use crate::catalog::Topic;
use crate::group::{self, GroupError};
use crate::log::{LogId, ProducerFacts};
use crate::stats::EventKind;
use crate::txn::{
    Description, Participant, Phase, Producer, Protocol, Repeatable, TxnError, Verdict,
};

/// The partitions that a connection's writes have already added to their transaction.
#[derive(Default)]
pub struct Added {
    /// The producer, and how many transactions had ended without a new epoch.
    as_of: Option<(Producer, u64)>,
    logs: FxHashSet<LogId>,
    /// A producer id that was found to belong to a transactional id of the caller's.
    owned: Option<i64>,
}

impl Shared {
    /// `work` runs to its end, whatever becomes of the caller.
    async fn in_turn<T, F>(
        &self,
        id: String,
        work: impl FnOnce(Rc<Broker>, Turn) -> F + Send + 'static,
    ) -> Result<T, TxnError>
    where
        T: Send + 'static,
        F: Future<Output = Result<T, TxnError>> + 'static,
    {
        let log = log_of(&id);
        let start = async move |broker: Rc<Broker>| {
            let turn = broker.txn_logs[&log].turn(broker.clone(), &id).await?;
            work(broker, turn).await
        };
        let reply = self.send(shard_of(log, self.shard_count()), start).await;
        reply.await.unwrap_or_else(|_| Err(unavailable(AppendError::Stopping)))
    }
}

impl Broker {
    /// Fences the id's earlier producers, and returns once their transaction is over.
    pub async fn init_transactions(
        &self,
        id: String,
        timeout_ms: i32,
        claimed: Option<Producer>,
    ) -> Result<Producer, TxnError> {
        self.shared
            .in_turn(id, async move |_, mut turn: Turn| {
                loop {
                    turn.bring_producer_id(true).await?;
                    match turn.decide(|all, id, env| all.init(id, timeout_ms, claimed, env)).await?
                    {
                        Some(producer) => return Ok(producer),
                        None => turn.finish().await?,
                    }
                }
            })
            .await
    }

    /// Partitions must exist. They take the producer's batches once this returns.
    pub async fn add_to_transaction(
        &self,
        id: String,
        producer: Producer,
        participants: Vec<Participant>,
        protocol: Protocol,
    ) -> Result<(), TxnError> {
        self.shared
            .in_turn(id, async move |broker: Rc<Broker>, mut turn: Turn| {
                turn.decide(|all, id, env| all.add(id, producer, &participants, env)).await?;
                broker.enlist(&participants, producer, protocol == Protocol::Version2).await;
                Ok(())
            })
            .await
    }

    /// Version 2 adds a partition by writing to it. Only its first write waits for that.
    pub async fn add_for_writing(
        &self,
        caller: &Caller,
        id: &str,
        producer: Producer,
        mut logs: Vec<LogId>,
    ) -> Result<(), TxnError> {
        let as_of = Some((producer, self.shared.ends_within_epoch.load(Acquire)));
        {
            let mut added = caller.added.borrow_mut();
            if added.as_of != as_of {
                (added.as_of, added.logs) = (as_of, FxHashSet::default());
            }
            logs.retain(|log| !added.logs.contains(log));
        }
        if !logs.is_empty() {
            let participants =
                logs.iter().map(|log| Participant::Partition(log.topic, log.partition));
            self.add_to_transaction(
                id.into(),
                producer,
                participants.collect(),
                Protocol::Version2,
            )
            .await?;
            caller.added.borrow_mut().logs.extend(logs);
        }
        Ok(())
    }

    pub async fn verify_in_transaction(
        &self,
        id: String,
        producer: Producer,
        participants: Vec<Participant>,
    ) -> Result<Vec<bool>, TxnError> {
        self.shared
            .in_turn(id, async move |_, mut turn: Turn| {
                turn.decide(|all, id, env| all.verify(id, producer, &participants, env)).await
            })
            .await
    }

    /// Whether the producer still holds the id. Nothing is asked until the future is polled.
    pub fn check_producer(
        &self,
        id: String,
        producer: Producer,
    ) -> impl Future<Output = Result<(), TxnError>> + use<> {
        let shared = self.shared.clone();
        let check = async move |_, mut turn: Turn| {
            turn.decide(|all, id, env| all.verify(id, producer, &[], env).map(drop)).await
        };
        async move { shared.in_turn(id, check).await }
    }

    /// A right to one transactional id must not let a caller write into the transaction of another.
    pub async fn check_ownership(
        &self,
        caller: &Caller,
        id: &str,
        producers: impl Iterator<Item = Producer>,
    ) -> Result<(), TxnError> {
        for producer in producers.filter(|producer| {
            !caller.is_anonymous() && caller.added.borrow().owned != Some(producer.id)
        }) {
            self.check_producer(id.into(), producer).await?;
            caller.added.borrow_mut().owned = Some(producer.id);
        }
        Ok(())
    }

    /// The offsets count if the transaction commits. Version 2 adds the group by this.
    pub async fn commit_in_transaction(
        &self,
        caller: &Caller,
        (id, producer, protocol): (String, Producer, Protocol),
        group: String,
        commit: group::Commit,
    ) -> Result<Result<(), GroupError>, TxnError> {
        let connection = caller.connection;
        self.shared
            .in_turn(id, async move |broker: Rc<Broker>, mut turn: Turn| {
                let participant = [Participant::Group(group.clone())];
                turn.decide(|all, id, env| match protocol {
                    Protocol::Version2 => all.add(id, producer, &participant, env),
                    Protocol::Original => {
                        all.check_connection(id, producer, Repeatable::Offsets, connection)?;
                        all.verify(id, producer, &participant, env)?[0]
                            .then_some(())
                            .ok_or(TxnError::NotAdded)
                    }
                })
                .await?;
                let commit = group::Commit { transaction: Some(producer.id), ..commit };
                let stage = |groups: &mut group::Coordinator, id: &str, env: group::Env| {
                    groups.commit(id, commit, env)
                };
                Ok(broker.shared.send_to_group(group, Needs::CHANGE_ALL, stage).await.await)
            })
            .await
    }

    /// Returns once the decision is durable, with what the producer goes on as. The markers follow.
    pub async fn end_transaction(
        &self,
        caller: &Caller,
        id: String,
        producer: Producer,
        verdict: Verdict,
        protocol: Protocol,
    ) -> Result<Producer, TxnError> {
        let connection = caller.connection;
        self.shared
            .in_turn(id, async move |broker: Rc<Broker>, mut turn: Turn| {
                turn.bring_producer_id(false).await?;
                let next = turn.decide(|all, id, env| {
                    if protocol == Protocol::Original {
                        all.check_connection(id, producer, Repeatable::End, connection)?;
                    }
                    all.end(id, producer, verdict, protocol, env)
                });
                let next = next.await?;
                if protocol == Protocol::Original {
                    broker.shared.ends_within_epoch.fetch_add(1, Release);
                }
                tokio::task::spawn_local(async move { turn.finish().await });
                Ok(next)
            })
            .await
    }

    /// Aborts each producer's whole transaction, if it has one: a marker in one partition would tear it.
    pub async fn abort_transactions(
        &self,
        caller: &Caller,
        producers: Vec<Producer>,
    ) -> Vec<Result<(), TxnError>> {
        let named = Arc::new(FxHashSet::from_iter(producers.iter().map(|producer| producer.id)));
        let open = self.list_transactions(move |producer, phase| {
            phase.is_open() && named.contains(&producer.id)
        });
        let ids: HashMap<_, _> =
            open.await.into_iter().map(|found| (found.producer.id, found.id)).collect();
        let (mut results, address) = (Vec::new(), caller.address);
        for producer in producers {
            let Some(id) = ids.get(&producer.id) else {
                results.push(Ok(()));
                continue;
            };
            let abort = async move |_, mut turn: Turn| turn.abort(producer).await;
            let report = |(): &()| {
                self.stats().report(
                    EventKind::Transaction,
                    format_args!("{address} asked to abort the transaction of {id:?}"),
                )
            };
            results.push(self.shared.in_turn(id.clone(), abort).await.inspect(report));
        }
        results
    }

    /// `None` for an id that is not known.
    pub async fn describe_transactions(&self, ids: Vec<String>) -> Vec<Option<Description>> {
        let place = |id: String| (shard_of(log_of(&id), self.shared.shard_count()), id);
        let work = |broker: &Broker, ids: Vec<String>| {
            let describe = |id: &String| {
                Ok(broker.txn_logs[&log_of(id)]
                    .coordinator
                    .borrow()
                    .describe(id, broker.shard.now_ms()))
            };
            std::future::ready(ids.iter().map(describe).collect())
        };
        self.scatter(ids.into_iter().map(place).collect(), work)
            .await
            .into_iter()
            .map(|found| found.ok().flatten())
            .collect()
    }

    pub async fn list_transactions(
        &self,
        wanted: impl Fn(Producer, Phase) -> bool + Clone + Send + 'static,
    ) -> Vec<Description> {
        let list = move |broker: Rc<Broker>| std::future::ready(broker.transactions_here(&wanted));
        let mut found =
            Vec::from_iter(self.shared.ask_each_shard(list).await.into_iter().flatten().flatten());
        found.sort_by(|a, b| a.id.cmp(&b.id));
        found
    }

    /// Of this shard's ids. It shows accepted state, so that a hanging sync does not blind the operator.
    pub fn transactions_here(&self, wanted: impl Fn(Producer, Phase) -> bool) -> Vec<Description> {
        let now_ms = self.shard.now_ms();
        self.txn_logs
            .values()
            .flat_map(|log| Vec::from_iter(log.coordinator.borrow().list(now_ms, &wanted)))
            .collect()
    }

    pub async fn describe_producers(
        &self,
        partitions: Vec<(Arc<Topic>, i32)>,
    ) -> Vec<Result<Vec<ProducerFacts>, ReadError>> {
        let logs = partitions.iter().map(|(topic, partition)| self.place(topic, *partition));
        let work = |broker: &Broker, logs: Vec<LogId>| {
            join_all(Vec::from_iter(
                logs.into_iter().map(|log| std::future::ready(broker.shard.producers(log))),
            ))
        };
        self.scatter(logs.collect(), work).await
    }
}
