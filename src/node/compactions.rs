//! Compactions that an operator has asked for. One may take hours, so it runs to its end by itself,
//! and whoever started it asks how it goes.

use std::cell::{OnceCell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::Node;
use super::status::CleanerFailure;
use crate::broker::Broker;
use crate::catalog::Topic;
use crate::config::quoted;
use crate::log::Amount;
use crate::shard::{CleanerError, Compacted};

/// Running and ended together. The oldest that has ended makes room.
const JOBS_MAX: usize = 16;
const FAILURES_LISTED_MAX: usize = 10;
/// A shard that keeps a question waiting is no reason to give up on the compaction.
const PROGRESS_PATIENCE: Duration = Duration::from_secs(2);

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    /// Nothing is known while it starts and while it saves its result.
    Going(Option<Progress>),
    Ended(Outcome),
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Progress {
    pub partitions_left: usize,
    pub bytes_left: u64,
    /// Otherwise another topic has the disk's turn.
    pub has_turn: bool,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Outcome {
    pub topic: Arc<str>,
    pub partitions: usize,
    /// Neither includes what was held back, nor partitions that failed.
    pub before: Amount,
    pub after: Amount,
    pub seconds: f64,
    /// Offsets that were left as they are.
    pub held_by_lag: i64,
    pub held_by_transaction: i64,
    pub held_by_uplink: i64,
    pub failed_partitions: usize,
    /// The first few.
    pub failures: Vec<CleanerFailure>,
}

struct Job {
    /// Random, so that it means nothing after a restart.
    id: Uuid,
    topic: Uuid,
    outcome: OnceCell<Outcome>,
}

/// Oldest first.
#[derive(Default)]
pub(super) struct Jobs(RefCell<Vec<Rc<Job>>>);

impl Jobs {
    fn add(&self, topic: Uuid) -> Result<Rc<Job>, String> {
        let mut jobs = self.0.borrow_mut();
        if jobs.len() == JOBS_MAX {
            let ended = jobs.iter().position(|job| job.outcome.get().is_some());
            let busy = || format!("{JOBS_MAX} compactions are under way already; wait for one");
            jobs.remove(ended.ok_or_else(busy)?);
        }
        let job = Job { id: Uuid::new_v4(), topic, outcome: OnceCell::new() };
        Ok(jobs.push_mut(Rc::new(job)).clone())
    }

    fn find(&self, id: Uuid) -> Option<Rc<Job>> {
        self.0.borrow().iter().find(|job| job.id == id).cloned()
    }
}

impl Node {
    pub(super) fn start_compaction(&self, name: &str) -> Result<Uuid, String> {
        let topic = self.shared.catalog.load().by_name(name).cloned();
        let topic = topic.ok_or_else(|| format!("topic {} does not exist", quoted(name)))?;
        if !topic.settings.compact {
            let cause = CleanerError::NotCompacted;
            return Err(format!("topic {} cannot be compacted: {cause}", quoted(name)));
        }
        let (job, shared) = (self.compactions.add(topic.id)?, self.shared.clone());
        let (id, started) = (job.id, Instant::now());
        tokio::task::spawn_local(async move {
            let compact = async move |broker: Rc<Broker>| {
                let results = broker.compact(&topic).await;
                sum_up(&topic, results, started.elapsed())
            };
            // A shard fails to answer only when the node is stopping.
            if let Ok(outcome) = shared.send(0, compact).await.await {
                job.outcome.get_or_init(|| outcome);
            }
        });
        Ok(id)
    }

    pub(super) async fn compaction(&self, id: Uuid) -> Result<State, String> {
        let job = self.compactions.find(id).ok_or_else(|| {
            format!("the broker has restarted, or was asked for {JOBS_MAX} compactions since")
        })?;
        if let Some(outcome) = job.outcome.get() {
            return Ok(State::Ended(outcome.clone()));
        }
        let topic = job.topic;
        let shards =
            self.shared.ask_each_shard(move |broker| std::future::ready(progress(&broker, topic)));
        let shards = tokio::time::timeout(PROGRESS_PATIENCE, shards).await.unwrap_or_default();
        Ok(State::Going(shards.into_iter().flatten().flatten().reduce(Progress::plus)))
    }
}

impl Progress {
    fn plus(self, other: Progress) -> Progress {
        Progress {
            partitions_left: self.partitions_left + other.partitions_left,
            bytes_left: self.bytes_left + other.bytes_left,
            has_turn: self.has_turn || other.has_turn,
        }
    }
}

/// Of the topic's partitions on one shard, unless none is waiting or running.
fn progress(broker: &Broker, topic: Uuid) -> Option<Progress> {
    let all = broker.shard.cleaner_facts().into_iter();
    let left = all.filter(|(log, facts)| log.topic == topic && facts.runs > 0);
    let each = left.map(|(log, facts)| Progress {
        partitions_left: 1,
        bytes_left: match facts.progress {
            // A run goes over each byte twice.
            Some((done, total)) => total.saturating_sub(done) / 2,
            None => broker.shard.size(log).unwrap_or(0),
        },
        has_turn: facts.progress.is_some(),
    });
    each.reduce(Progress::plus)
}

fn sum_up(topic: &Topic, results: Vec<Result<Compacted, CleanerError>>, took: Duration) -> Outcome {
    let mut sum = Outcome {
        topic: topic.name.clone(),
        partitions: results.len(),
        seconds: took.as_secs_f64(),
        ..Outcome::default()
    };
    for (partition, result) in (0..).zip(results) {
        match result {
            Ok(done) => {
                sum.before += done.before;
                sum.after += done.after;
                sum.held_by_lag += done.held_by_lag;
                sum.held_by_transaction += done.held_by_transaction;
                sum.held_by_uplink += done.held_by_uplink;
            }
            Err(error) => {
                sum.failed_partitions += 1;
                if sum.failures.len() < FAILURES_LISTED_MAX {
                    let (topic, cause) = (topic.name.clone(), error.to_string());
                    sum.failures.push(CleanerFailure { topic, partition, cause });
                }
            }
        }
    }
    sum
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_ended_job_makes_room_for_another() {
        let jobs = Jobs::default();
        let all = Vec::from_iter((0..JOBS_MAX).map(|_| jobs.add(Uuid::nil()).unwrap()));
        assert!(jobs.add(Uuid::nil()).is_err());
        all[3].outcome.get_or_init(Outcome::default);
        assert!(jobs.find(all[3].id).is_some());
        assert!(jobs.add(Uuid::nil()).is_ok() && jobs.add(Uuid::nil()).is_err());
        assert!(jobs.find(all[3].id).is_none() && jobs.find(all[0].id).is_some());
    }
}
