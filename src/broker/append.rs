//! Appends, in two stages: an ordered hand-off, and a completion that a door can wait for while it
//! takes in more.

use std::ops::RangeInclusive;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use smallvec::SmallVec;

use super::routes::Pass;
use super::{AppendError, Broker, Caller, Reply, Reservation};
use crate::catalog::Topic;
use crate::config::topic::Settings;
use crate::log::{LogId, Roll};
use crate::record::{self, Checked, Invalid, NO_TIMESTAMP, PLAIN_BYTES_MAX, Rules};
use crate::shard::{Commit, Terms};
use crate::stats::wall_clock_ms;

/// The most that a shard decompresses in one go. A batch that expands further is checked on an
/// I/O thread.
const PLAIN_BYTES_ON_SHARD: usize = 4 << 20;

#[derive(Clone, Copy, Debug)]
pub struct Appended {
    pub base_offset: i64,
    /// -1 unless the topic stamps records with the broker's time.
    pub log_append_time: i64,
    pub log_start_offset: i64,
}

type Outcome = Result<Appended, AppendError>;
type Outcomes = SmallVec<[Outcome; 1]>;

struct Append {
    log: LogId,
    batch: Checked,
    terms: Terms,
    stamped: bool,
}

/// The batches of one request, on their way to their partitions.
pub struct Appending<'a> {
    broker: &'a Broker,
    caller: &'a Caller,
    /// By the wall clock, and by the one that records age by.
    now_ms: i64,
    arrival_ms: i64,
    pending: Pending,
    /// For each other shard, its batches and their places in the request.
    remote: Vec<(u16, Vec<usize>, Vec<Append>)>,
    /// Held while any of those is unsent.
    pass: Option<Pass<'a>>,
}

/// Resolves to one outcome for each batch, in order, when all are durable or refused.
#[derive(Default)]
pub struct Pending {
    outcomes: Outcomes,
    commits: SmallVec<[(usize, Commit); 1]>,
    replies: Vec<(Vec<usize>, Reply<Outcomes>)>,
    /// What recompression has added to the size of the request.
    growth: Option<Reservation>,
}

impl Broker {
    pub fn begin_append<'a>(&'a self, caller: &'a Caller, batches: usize) -> Appending<'a> {
        let (outcomes, commits) =
            (SmallVec::with_capacity(batches), SmallVec::with_capacity(batches));
        let pending = Pending { outcomes, commits, ..Pending::default() };
        Appending {
            broker: self,
            caller,
            now_ms: wall_clock_ms(),
            arrival_ms: self.shard.now_ms(),
            pending,
            remote: Vec::new(),
            pass: None,
        }
    }

    fn append_here(&self, append: Append, now_ms: i64, pending: &mut Pending) {
        let Append { log, batch, terms, stamped } = append;
        let outcome = self.shard.partition(log).and_then(|partition| {
            let log_start_offset = partition.start_offset();
            let (admission, commit) = self.shard.append(partition, batch, terms, now_ms)?;
            pending.commits.push((pending.outcomes.len(), commit));
            let log_append_time = if stamped { admission.max_timestamp } else { NO_TIMESTAMP };
            Ok(Appended { base_offset: admission.base_offset, log_append_time, log_start_offset })
        });
        pending.outcomes.push(outcome);
    }
}

impl Appending<'_> {
    /// Checks a batch and hands it on. `zstd_allowed` is false for clients too old to know it.
    pub async fn add(&mut self, topic: &Topic, partition: i32, records: Bytes, zstd_allowed: bool) {
        let Some(placement) = topic.partition(partition) else {
            return self.refuse(AppendError::UnknownPartition);
        };
        let settings = &topic.settings;
        let mut rules = rules(settings, zstd_allowed, self.now_ms);
        let checked = match record::validate(&records, &rules) {
            Err(Invalid::ExpandsPastLimit { .. }) => {
                rules.plain_bytes_max = PLAIN_BYTES_MAX;
                let _alone = self.broker.shared.large_check.acquire().await;
                self.broker.shard.io.run(move || record::validate(&records, &rules)).await
            }
            checked => checked,
        };
        // A refused batch may have been expanded to its last byte.
        let work = checked.as_ref().map_or(PLAIN_BYTES_ON_SHARD, Checked::plain_bytes);
        if let Ok(batch) = &checked {
            self.caller.usage.borrow_mut().note_batch(batch, self.now_ms);
        }
        let (mut overdraft, broker) = (None, self.broker);
        let stored = match (checked, settings.codec) {
            (Ok(batch), Some(codec)) if batch.header().codec() != Some(codec) => {
                let sent = batch.size();
                // Boxed, so that it adds nothing to the size of every connection's task.
                Box::pin(broker.recompress(batch, codec, settings)).await.map(|done| {
                    self.note_growth(done.batch.size().saturating_sub(sent));
                    overdraft = done.overdraft;
                    done.batch
                })
            }
            (checked, _) => checked,
        };
        match stored {
            Ok(batch) => {
                let terms = Terms {
                    roll: Roll { bytes: settings.segment_bytes, age_ms: settings.segment_ms },
                    makes_room: settings.drop_oldest || settings.compact,
                    min_in_sync: Some(settings.min_in_sync),
                };
                if self.pass.is_none() {
                    self.pass = Some(broker.routes.pass().await);
                }
                let log = LogId { topic: topic.id, partition };
                self.route(
                    broker.routes.shard_of(log, placement.shard),
                    Append { log, batch, terms, stamped: settings.log_append_time },
                );
                self.pass.take_if(|_| self.remote.is_empty());
            }
            Err(invalid) => self.refuse(invalid.into()),
        }
        if overdraft.is_some() {
            Box::pin(self.settle()).await;
        }
        drop(overdraft);
        broker.fairness.give_way_after(work).await;
    }

    fn note_growth(&mut self, bytes: usize) {
        let memory = &self.broker.shared.memory;
        self.pending.growth.get_or_insert_with(|| memory.reservation()).grow(bytes);
    }

    /// Waits until the batches so far are durable or refused, which frees their memory.
    async fn settle(&mut self) {
        self.send_remote().await;
        self.pending.outcomes = (&mut self.pending).await;
    }

    /// Takes the place of a batch that cannot be appended.
    pub fn refuse(&mut self, error: AppendError) {
        self.pending.outcomes.push(Err(error));
    }

    fn route(&mut self, shard: u16, append: Append) {
        if shard == self.broker.index {
            return self.broker.append_here(append, self.arrival_ms, &mut self.pending);
        }
        let group = self.remote.iter().position(|group| group.0 == shard).unwrap_or_else(|| {
            self.remote.push((shard, Vec::new(), Vec::new()));
            self.remote.len() - 1
        });
        let (_, places, appends) = &mut self.remote[group];
        places.push(self.pending.outcomes.len());
        appends.push(append);
        // This stands if the other shard never answers.
        self.refuse(AppendError::Stopping);
    }

    /// The shard that gets all of the batches so far, if one does.
    pub fn sole_shard(&self) -> Option<u16> {
        match (&self.remote[..], self.pending.commits.is_empty()) {
            ([], false) => Some(self.broker.index),
            ([(shard, ..)], true) => Some(*shard),
            _ => None,
        }
    }

    /// Sends one message to each other shard. The next request may begin when this returns.
    pub async fn dispatch(mut self) -> Pending {
        self.send_remote().await;
        self.pending
    }

    async fn send_remote(&mut self) {
        let now_ms = self.arrival_ms;
        for (shard, places, appends) in std::mem::take(&mut self.remote) {
            let append_all = move |broker: Rc<Broker>| {
                let mut pending = Pending::default();
                for append in appends {
                    broker.append_here(append, now_ms, &mut pending);
                }
                pending
            };
            self.pending.replies.push((places, self.broker.shared.send(shard, append_all).await));
        }
        self.pass = None;
    }
}

fn allowed_timestamps(settings: &Settings, now_ms: i64) -> RangeInclusive<i64> {
    // The largest difference means no bound at all, even on a record from before 1970.
    let earliest = match settings.timestamp_before_max_ms {
        i64::MAX => i64::MIN,
        most => now_ms.saturating_sub(most),
    };
    earliest..=now_ms.saturating_add(settings.timestamp_after_max_ms)
}

fn rules(settings: &Settings, zstd_allowed: bool, now_ms: i64) -> Rules {
    Rules {
        batch_bytes_max: settings.max_message_bytes,
        plain_bytes_max: PLAIN_BYTES_ON_SHARD,
        keys_required: settings.compact,
        zstd_allowed,
        log_append_time: settings.log_append_time.then_some(now_ms),
        timestamps: allowed_timestamps(settings, now_ms),
    }
}

impl Future for Pending {
    type Output = Outcomes;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let Pending { outcomes, commits, replies, growth } = self.get_mut();
        while let Some((place, commit)) = commits.last_mut() {
            if let Err(error) = ready!(Pin::new(commit).poll(context)) {
                outcomes[*place] = Err(error);
            }
            commits.pop();
        }
        while let Some((places, reply)) = replies.last_mut() {
            let answers = ready!(Pin::new(reply).poll(context)).unwrap_or_default();
            for (&place, answer) in places.iter().zip(answers) {
                outcomes[place] = answer;
            }
            replies.pop();
        }
        *growth = None;
        Poll::Ready(std::mem::take(outcomes))
    }
}
