//! Many classic groups of one member each, which commit or heartbeat.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures_util::future::{join_all, try_join_all};
use futures_util::{StreamExt, stream};

use super::load::{Load, Run, STAMP};
use super::{Benchmark, Metric, PARTITIONS, Plan, Reading, SESSION_TIMEOUT};
use crate::cli::{interrupt, note};
use crate::client::{Client, Member, check_commit, check_heartbeat};

const COMMITS: Metric = Metric::new("commits_per_s", "commits/s");
const COMMIT_P99: Metric = Metric::new("p99_ms", "commit p99, ms");
const COMMIT_CPU: Metric = Metric::new("broker_cpu_us", "broker CPU µs a commit");
const PACED_CPU: Metric =
    Metric::new("paced_broker_percent", "heartbeats every 3 s, broker % of a core");
const PACED_P99: Metric = Metric::new("paced_p99_ms", "heartbeats every 3 s, p99 ms");
const HEARTBEATS: Metric = Metric::new("heartbeats_per_s", "heartbeats/s, flat out");

/// The default of the Java client and of librdkafka.
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(3);
/// Few enough for the listen queue of any broker.
const LEAVING_AT_ONCE: usize = 32;

pub async fn run(plan: &Plan<'_>, client: &mut Client, topic: &str) -> Result<Vec<Reading>> {
    let mut members = Vec::new();
    let outcome = async {
        join(plan, topic, &mut members).await?;
        match plan.benchmark {
            Benchmark::Commits => commits(plan, client, topic, &mut members).await,
            _ => heartbeats(plan, &mut members).await,
        }
    };
    let outcome = outcome.await;
    let remove = async |mut member: Member| {
        member.leave().await?;
        let group = member.group().to_owned();
        super::delete_group(&mut member.client, &group).await
    };
    let mut removals = stream::iter(members).map(remove).buffer_unordered(LEAVING_AT_ONCE);
    while let Some(removal) = removals.next().await {
        if let Err(error) = removal {
            note(format_args!("Groups named {topic}-* are left behind: {error:#}"));
            break;
        }
    }
    outcome
}

/// They connect in turn and join together, so that a broker's initial delay is paid once.
async fn join(plan: &Plan<'_>, topic: &str, members: &mut Vec<Member>) -> Result<()> {
    for _ in 0..plan.groups {
        interrupt::check()?;
        let mut client = plan.broker.connect().await.context("cannot open every connection")?;
        let group = super::group_name(topic);
        client.committed(&group).await?;
        members.push(Member::new(client, &group, topic, SESSION_TIMEOUT));
    }
    for partitions in join_all(members.iter_mut().map(Member::join)).await {
        ensure!(partitions?.len() == PARTITIONS as usize, "a lone member lacks a partition");
    }
    Ok(())
}

async fn commits(
    plan: &Plan<'_>,
    client: &mut Client,
    topic: &str,
    members: &mut [Member],
) -> Result<Vec<Reading>> {
    let all_at = |offset| (0..PARTITIONS).map(|index| (index, offset)).collect();
    let connections = try_join_all(members.iter_mut().map(Member::detach)).await?;
    let requests = members.iter().map(|member| member.commit_request(all_at(STAMP)));
    let mut load = Load::new(plan, connections.into_iter().zip(requests), check_commit)?;
    load.run(plan.warm_up, None)?;
    let run = load.run(plan.timed, None)?;
    for (member, last) in members.iter().zip(load.last_stamps()) {
        let stored = client.committed(member.group()).await?.remove(topic);
        ensure!(
            stored == Some(all_at(last)),
            "group {} committed offset {last}, but the broker holds {stored:?}",
            member.group()
        );
    }
    let cpu_us = run.broker_busy.map(|busy| busy * 1e6 / run.per_second);
    let figures =
        [(COMMITS, Some(run.per_second)), (COMMIT_P99, Some(run.p99_ms)), (COMMIT_CPU, cpu_us)];
    Ok(readings(&run, figures).collect())
}

async fn heartbeats(plan: &Plan<'_>, members: &mut [Member]) -> Result<Vec<Reading>> {
    let connections = try_join_all(members.iter_mut().map(Member::detach)).await?;
    let requests = members.iter().map(Member::heartbeat_request);
    let mut load = Load::new(plan, connections.into_iter().zip(requests), check_heartbeat)?;
    load.run(plan.warm_up, None)?;
    let flat_out = load.run(plan.timed, None)?;
    // What the broker put off under full load is not charged to the paced part.
    load.run(plan.warm_up.min(HEARTBEAT_INTERVAL), Some(HEARTBEAT_INTERVAL))?;
    let paced = load.run(plan.timed.max(2 * HEARTBEAT_INTERVAL), Some(HEARTBEAT_INTERVAL))?;
    let percent = paced.broker_busy.map(|busy| busy * 100.0);
    let usual = readings(&paced, [(PACED_CPU, percent), (PACED_P99, Some(paced.p99_ms))]);
    Ok(usual.chain(readings(&flat_out, [(HEARTBEATS, Some(flat_out.per_second))])).collect())
}

fn readings(
    run: &Run,
    figures: impl IntoIterator<Item = (Metric, Option<f64>)>,
) -> impl Iterator<Item = Reading> {
    let client_busy = Some(run.client_busy);
    figures
        .into_iter()
        .filter_map(move |(metric, value)| Some(Reading { metric, value: value?, client_busy }))
}
