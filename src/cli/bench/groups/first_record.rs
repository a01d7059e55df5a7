//! The time from a new consumer's start to its first record, by the steps of a stock client.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures_util::future::join_all;
use jiff::Timestamp;
use kafka_protocol::messages::{
    ConsumerGroupHeartbeatRequest, ConsumerGroupHeartbeatResponse, GroupId,
};
use kafka_protocol::protocol::StrBytes;
use uuid::Uuid;

use super::super::report::median;
use super::{Metric, PARTITIONS, Plan, Reading, SESSION_TIMEOUT, delete_group, group_name};
use crate::cli::interrupt;
use crate::client::{Client, ClientError, Member, Position, Topic};
use crate::record::{self, Builder, Codec};

const CLASSIC: Metric = Metric::new("classic_ms", "first record, classic protocol, ms");
const CONSUMER: Metric = Metric::new("consumer_ms", "first record, consumer protocol, ms");
/// Side by side, so that a broker that delays each group still gets warm.
const WARMING_GROUPS: usize = 32;
const FETCH_WAIT: Duration = Duration::from_millis(500);
const LEAVING_EPOCH: i32 = -1;

pub async fn run(plan: &Plan<'_>, client: &mut Client, topic: &mut Topic) -> Result<Vec<Reading>> {
    let mut batch = Builder::new(Codec::None);
    batch.push(Timestamp::now().as_millisecond(), None, Some(b"first"), &[]);
    let batch = batch.finish();
    client.produce(topic, (0..PARTITIONS).map(|index| (index, batch.clone())).collect()).await?;
    // Kafka creates its offsets topic when a coordinator is first asked for.
    client.committed(&group_name(&topic.name)).await?;

    let mut readings = Vec::new();
    for (metric, is_classic) in [(CLASSIC, true), (CONSUMER, false)] {
        let once = async || {
            interrupt::check()?;
            let group = group_name(&topic.name);
            match is_classic {
                true => classic(plan, &topic.name, &group).await,
                false => consumer(plan, &topic.name, &group).await,
            }
        };
        let warming = Instant::now();
        while warming.elapsed() < plan.warm_up / 2 {
            let outcomes = join_all((0..WARMING_GROUPS).map(|_| once())).await;
            outcomes.into_iter().try_for_each(|outcome| outcome.map(drop))?;
        }
        let mut times = Vec::new();
        for _ in 0..plan.groups {
            times.push(once().await?.as_secs_f64() * 1000.0);
        }
        times.sort_by(f64::total_cmp);
        readings.extend(median(&times).map(|value| Reading::new(metric, value)));
    }
    Ok(readings)
}

async fn classic(plan: &Plan<'_>, name: &str, group: &str) -> Result<Duration> {
    let started = Instant::now();
    let mut member = Member::new(plan.broker.connect().await?, group, name, SESSION_TIMEOUT);
    let mut topic = member.client.topic(name, false).await?;
    let partitions = member.join().await?;
    read_first(&mut member.client, &mut topic, group, partitions).await?;
    let time = started.elapsed();
    member.leave().await?;
    delete_group(&mut member.client, group).await?;
    Ok(time)
}

async fn consumer(plan: &Plan<'_>, name: &str, group: &str) -> Result<Duration> {
    let started = Instant::now();
    let mut client = plan.broker.connect().await?;
    let mut topic = client.topic(name, false).await?;
    let mut request = ConsumerGroupHeartbeatRequest::default()
        .with_group_id(GroupId(StrBytes::from_string(group.into())))
        .with_member_id(StrBytes::from_string(Uuid::new_v4().to_string()))
        .with_rebalance_timeout_ms(SESSION_TIMEOUT.as_millis() as i32)
        .with_subscribed_topic_names(Some(vec![topic.name.clone()]))
        .with_topic_partitions(Some(Vec::new()));
    let partitions = loop {
        let reply = beat(&mut client, &request).await?;
        let topics = reply.assignment.into_iter().flat_map(|given| given.topic_partitions);
        let partitions: Vec<_> = topics.flat_map(|topic| topic.partitions).collect();
        if !partitions.is_empty() {
            break partitions;
        }
        ensure!(started.elapsed() < plan.broker.timeout, "group {group} was assigned nothing");
        // A stock client acknowledges a new epoch at once, and otherwise waits as it is told.
        if std::mem::replace(&mut request.member_epoch, reply.member_epoch) == reply.member_epoch {
            let interval = Duration::from_millis(reply.heartbeat_interval_ms.max(1) as u64);
            tokio::time::sleep(interval.min(plan.broker.timeout)).await;
        }
    };
    read_first(&mut client, &mut topic, group, partitions).await?;
    let time = started.elapsed();
    beat(&mut client, &request.with_member_epoch(LEAVING_EPOCH)).await?;
    delete_group(&mut client, group).await?;
    Ok(time)
}

async fn beat(
    client: &mut Client,
    request: &ConsumerGroupHeartbeatRequest,
) -> Result<ConsumerGroupHeartbeatResponse, ClientError> {
    let check = |reply: ConsumerGroupHeartbeatResponse| {
        let action = || format!("heartbeat in group {:?}", request.group_id.as_str());
        ClientError::check(reply.error_code, reply.error_message.as_ref(), action).map(|()| reply)
    };
    client.call_coordinator(&request.group_id, |_| request.clone(), check).await
}

async fn read_first(
    client: &mut Client,
    topic: &mut Topic,
    group: &str,
    partitions: Vec<i32>,
) -> Result<()> {
    ensure!(client.committed(group).await?.is_empty(), "the new group {group} has offsets");
    let offsets = client.list_offsets(topic, partitions, Position::Earliest).await?;
    let fetched = client.fetch(topic, offsets, FETCH_WAIT).await?;
    let has_record = fetched.values().any(|each| record::batches(&each.records).next().is_some());
    ensure!(has_record, "the first fetch of group {group} held no record");
    Ok(())
}
