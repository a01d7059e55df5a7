//! Carries a transaction's word to its partitions and groups, and at start makes them agree with it.

use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use futures_util::future::join_all;
use tokio::task::spawn_local;

use super::group_log::Needs;
use super::logs::{log_of, shard_of};
use super::{AppendError, Broker};
use crate::catalog::Snapshot;
use crate::log::LogId;
use crate::stats::EventKind;
use crate::txn::{Description, Participant, Phase, Producer, Verdict};

/// What a shard must do at start, before it takes a request.
pub(super) enum Resumption {
    Enlist(LogId, Producer),
    /// Only damage can leave records in a transaction that no coordinator has.
    Orphan(Participant, Producer, Verdict),
    /// A transaction that has lost a participant must not commit in the others.
    Abort(String, Producer),
}

impl Broker {
    /// The shard of a participant that still exists.
    fn shard_of(&self, catalog: &Snapshot, participant: &Participant) -> Option<u16> {
        home(catalog, self.shared.shard_count(), participant)
    }

    /// Lets the producer write to the partitions among `participants`.
    pub(super) async fn enlist(
        &self,
        participants: &[Participant],
        producer: Producer,
        from_zero: bool,
    ) {
        let catalog = self.catalog();
        let place = |participant: &Participant| match *participant {
            Participant::Partition(topic, partition) => {
                Some((self.shard_of(&catalog, participant)?, LogId { topic, partition }))
            }
            Participant::Group(_) => None,
        };
        let work = move |broker: &Broker, logs: Vec<LogId>| {
            let enlist = |&log: &LogId| {
                broker.shard.enlist(log, producer.id, producer.epoch, from_zero);
                Ok(())
            };
            std::future::ready(logs.iter().map(enlist).collect())
        };
        self.scatter(participants.iter().filter_map(place).collect(), work).await;
    }

    /// Returns once every participant durably has its marker, or has been deleted.
    pub(super) async fn mark(
        &self,
        participants: Vec<Participant>,
        producer: Producer,
        verdict: Verdict,
    ) -> Result<(), AppendError> {
        let catalog = self.catalog();
        let placed =
            participants.into_iter().filter_map(|p| Some((self.shard_of(&catalog, &p)?, p)));
        let work = move |broker: &Broker, participants: Vec<Participant>| {
            join_all(Vec::from_iter(
                participants.into_iter().map(|p| broker.mark_here(p, producer, verdict)),
            ))
        };
        self.scatter_or(placed.collect(), work, || AppendError::Stopping)
            .await
            .into_iter()
            .collect()
    }

    /// The marker is accepted when this returns.
    fn mark_here(
        &self,
        participant: Participant,
        producer: Producer,
        verdict: Verdict,
    ) -> impl Future<Output = Result<(), AppendError>> + use<> {
        let commit = match participant {
            Participant::Partition(topic, partition) => {
                self.shard.mark(LogId { topic, partition }, producer.id, producer.epoch, verdict)
            }
            Participant::Group(id) => self
                .group_log(log_of(&id))
                .change(self, Needs::CHANGE_ALL, |groups, env| {
                    groups.conclude_transaction(&id, producer.id, verdict == Verdict::Commit, env)
                })
                .map(|((), commit)| commit),
        };
        async move {
            match async { commit?.await }.await {
                Err(AppendError::UnknownPartition) => Ok(()),
                outcome => outcome,
            }
        }
    }

    pub(super) fn resume_transactions(self: &Rc<Self>, work: Vec<Resumption>) {
        for resumption in work {
            match resumption {
                Resumption::Enlist(log, producer) => {
                    self.shard.enlist(log, producer.id, producer.epoch, false)
                }
                Resumption::Abort(id, producer) => drop(spawn_local(
                    self.txn_logs[&log_of(&id)].clone().abort(self.clone(), id, producer),
                )),
                Resumption::Orphan(Participant::Partition(topic, partition), producer, _)
                    if !self.shard.is_orphaned(LogId { topic, partition }, producer.id) => {}
                Resumption::Orphan(participant, producer, verdict) => {
                    let message = format!(
                        "{participant:?} has records of producer {} in a transaction that is not open; it ends with {verdict:?}",
                        producer.id
                    );
                    self.stats().report(EventKind::Damage, message);
                    // If the disk does not take it, the next start finds it again.
                    drop(self.mark_here(participant, producer, verdict));
                }
            }
        }
    }
}

fn home(catalog: &Snapshot, shards: usize, participant: &Participant) -> Option<u16> {
    match participant {
        Participant::Partition(topic, index) => Some(catalog.placement(*topic, *index)?.shard),
        Participant::Group(id) => Some(shard_of(log_of(id), shards)),
    }
}

/// Each with its shard. `undecided` is every participant that holds undecided records, with their producer.
pub(super) fn resumptions(
    transactions: &[Description],
    undecided: Vec<(Participant, Producer)>,
    catalog: &Snapshot,
    shards: usize,
) -> Vec<(u16, Resumption)> {
    let (mut work, mut expected, mut verdicts) = (Vec::new(), HashSet::new(), HashMap::new());
    let mut ongoing = HashMap::new();
    for Description { id, producer, phase, participants, .. } in transactions {
        match *phase {
            Phase::Empty => {}
            // Under one epoch, the records may as well be of a later transaction that was never decided.
            Phase::Complete(verdict) => verdicts.extend([(producer.id, (verdict, producer.epoch))]),
            Phase::Decided(verdict, marker) => {
                verdicts.insert(marker.id, (verdict, marker.epoch.saturating_add(1)));
                expected.extend(participants.iter().map(|p| (marker.id, p)))
            }
            Phase::Ongoing => {
                ongoing.insert(producer.id, (id, *producer));
                expected.extend(participants.iter().map(|p| (producer.id, p)))
            }
        }
        for participant in participants.iter().filter(|_| *phase == Phase::Ongoing) {
            if let Participant::Partition(topic, partition) = *participant {
                let enlist = Resumption::Enlist(LogId { topic, partition }, *producer);
                work.extend(home(catalog, shards, participant).map(|shard| (shard, enlist)));
            }
        }
    }
    for (participant, producer) in undecided {
        if !expected.contains(&(producer.id, &participant)) {
            let known = verdicts
                .get(&producer.id)
                .filter(|&&(_, later_epoch)| producer.epoch < later_epoch);
            let verdict = known.map_or(Verdict::Abort, |&(verdict, _)| verdict);
            let abort = |(id, producer): (&String, _)| {
                (shard_of(log_of(id), shards), Resumption::Abort(id.clone(), producer))
            };
            work.extend(ongoing.remove(&producer.id).map(abort));
            let shard = home(catalog, shards, &participant);
            work.extend(
                shard.map(|shard| (shard, Resumption::Orphan(participant, producer, verdict))),
            );
        }
    }
    work
}
