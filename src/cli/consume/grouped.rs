//! `consume --group`: reads the partitions that the group assigns, and commits what was printed.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use signal_hook::consts::{SIGINT, SIGTERM};
use tokio::time::{Instant, sleep, timeout};

use super::Reader;
use super::printer::Progress;
use crate::cli::position::{self, Bounds};
use crate::cli::{interrupt, is_closed_output, note};
use crate::client::{ClientError, Member, is_rebalance};

/// Between heartbeats, each of which follows a commit if there is something new.
const BEAT_INTERVAL: Duration = Duration::from_secs(1);
const TOPIC_CHECK_INTERVAL: Duration = Duration::from_secs(5);
/// For a write under way, before the member commits without it.
const WRITE_GRACE: Duration = Duration::from_millis(500);
/// Cooperative members hand partitions over in a second rebalance, up to two heartbeats later.
const HAND_OVER_WAIT: Duration = Duration::from_secs(10);

pub async fn consume(mut reader: Reader<'_>, group: &str) -> Result<()> {
    let args = reader.args;
    let member =
        Member::new(args.broker.connect().await?, group, &args.topic, args.session_timeout);
    let mut session = Session {
        member,
        progress: reader.output.progress.clone(),
        beat_interval: BEAT_INTERVAL.min(args.session_timeout / 3),
        committed: BTreeMap::new(),
        read_as: String::new(),
    };
    interrupt::watch(&[SIGINT, SIGTERM])?;
    let outcome = session.run(&mut reader).await;
    let is_unreachable = |error: &anyhow::Error| {
        error.downcast_ref().is_some_and(|error: &ClientError| error.is_retriable())
    };
    if outcome.as_ref().is_err_and(is_unreachable) {
        return outcome;
    }
    outcome.and(session.member.leave().await.map_err(Into::into))
}

struct Session {
    member: Member,
    progress: Arc<Progress>,
    beat_interval: Duration,
    /// What it has committed in this generation.
    committed: BTreeMap<i32, i64>,
    /// The member id under which the progress was made.
    read_as: String,
}

#[derive(PartialEq)]
enum Ending {
    Rebalance,
    Done,
}

impl Session {
    async fn run(&mut self, reader: &mut Reader<'_>) -> Result<()> {
        loop {
            let partitions = tokio::select! {
                joined = self.member.join() => joined?,
                () = interrupt::arrived() => return Ok(()),
            };
            self.committed.clear();
            let has_started = Cell::new(false);
            // While it was out of the group, the offsets may have been reset.
            let resumes = self.read_as == self.member.id();
            let group = self.member.group().to_owned();
            let reading = reader.read_share(&group, partitions, resumes, &has_started);
            let ending = self.stay_during(reading, &has_started).await;

            self.progress.halt();
            let written = timeout(WRITE_GRACE, reader.output.finish()).await.unwrap_or(Ok(()));
            let ending = ending.and_then(|ending| written.map(|()| ending));
            let ending = match ending {
                Err(error) if is_closed_output(&error) => Ok(Ending::Done),
                other => other,
            };
            let mut committed = Ok(());
            if has_started.get() {
                self.read_as = self.member.id().into();
                committed = self.commit().await;
            }
            match (ending?, committed) {
                (Ending::Rebalance, Ok(())) => {}
                (Ending::Rebalance, Err(error)) if is_rebalance(&error) => {}
                (_, last) => return last.context("the last records printed will be read again"),
            }
        }
    }

    /// Heartbeats and commits until `reading` ends, the group rebalances or a signal arrives.
    /// A commit is never cancelled, since it could then land after a later one.
    async fn stay_during(
        &mut self,
        reading: impl Future<Output = Result<()>>,
        has_started: &Cell<bool>,
    ) -> Result<Ending> {
        let mut reading = pin!(reading);
        let mut topics_checked = Instant::now();
        loop {
            tokio::select! {
                outcome = &mut reading => return outcome.map(|()| Ending::Done),
                () = interrupt::arrived() => return Ok(Ending::Done),
                () = sleep(self.beat_interval) => {}
            }
            let beat = async {
                if has_started.get() {
                    self.commit().await?;
                }
                self.member.heartbeat().await
            };
            match beat.await {
                Err(error) if is_rebalance(&error) => return Ok(Ending::Rebalance),
                other => other?,
            }
            if topics_checked.elapsed() >= TOPIC_CHECK_INTERVAL {
                topics_checked = Instant::now();
                if self.member.topics_changed().await? {
                    return Ok(Ending::Rebalance);
                }
            }
        }
    }

    async fn commit(&mut self) -> Result<(), ClientError> {
        let mut moved = self.progress.offsets();
        moved.retain(|partition, offset| self.committed.get(partition) != Some(offset));
        if !moved.is_empty() {
            self.member.commit(moved.clone()).await?;
            self.committed.extend(moved);
        }
        Ok(())
    }
}

impl Reader<'_> {
    /// Sets `has_started` once the progress describes `partitions`, and so may be committed.
    async fn read_share(
        &mut self,
        group: &str,
        partitions: Vec<i32>,
        resumes: bool,
        has_started: &Cell<bool>,
    ) -> Result<()> {
        self.output.finish().await?;
        if partitions.iter().any(|&partition| self.topic.check_partition(partition).is_err()) {
            self.topic = self.client.topic(&self.args.topic, false).await?;
        }
        let mut known =
            self.client.committed(group).await?.remove(&self.args.topic).unwrap_or_default();
        // What was printed too late for the last commit need not be printed again.
        for (partition, printed) in self.output.progress.offsets().into_iter().filter(|_| resumes) {
            known.insert(partition, known.get(&partition).map_or(printed, |&at| at.max(printed)));
        }
        let bounds = position::bounds(&mut self.client, &mut self.topic, partitions).await?;
        let starts = self.starts(&bounds, &known).await?;
        self.output.progress.start_at(starts);
        has_started.set(true);
        if bounds.is_empty() && !self.output.progress.is_counted_out() {
            if self.args.follows() {
                return std::future::pending().await;
            }
            sleep(HAND_OVER_WAIT).await;
            note(format_args!("Other members of group {group:?} hold every partition."));
        }
        self.read(&bounds).await
    }

    async fn starts(
        &mut self,
        bounds: &BTreeMap<i32, Bounds>,
        committed: &BTreeMap<i32, i64>,
    ) -> Result<BTreeMap<i32, i64>> {
        let (mut starts, mut unknown) = (BTreeMap::new(), BTreeMap::new());
        for (&partition, &bounds) in bounds {
            let Bounds { first, end, .. } = bounds;
            let offset = committed.get(&partition).copied();
            if let Some(offset) = offset.filter(|offset| !(first..=end).contains(offset)) {
                let name = self.topic.describe(partition);
                note(format_args!(
                    "The group's offset {offset} is outside {name}, which starts at {first} and \
                     ends at {end}."
                ));
            }
            match offset.filter(|&offset| offset <= end) {
                Some(offset) => starts.extend([(partition, offset.max(first))]),
                None => unknown.extend([(partition, bounds)]),
            }
        }
        starts
            .extend(self.args.start().offsets(&mut self.client, &mut self.topic, &unknown).await?);
        Ok(starts)
    }
}
