//! The `cold` rows of a comparison: what a replay from the disk does to a producer beside it.

use std::collections::BTreeMap;

use anyhow::Result;

use super::super::bystander::{Bystander, quiet_p99};
use super::super::readings::{Metric, Reading};
use super::super::workload::{Preset, Workload};
use super::super::{delete_topic, topic_name};
use super::contender::Contender;
use super::features::{QUIET_MIN, Turns};
use crate::client::NewTopic;

const RATE: Metric = Metric::new("mb_per_s", "`cold` replay, MB/s");
const P99: Metric = Metric::new("p99_ms", "`cold` produce p99 meanwhile, ms");
const QUIET_P99: Metric = Metric::new("quiet_p99_ms", "`cold` produce p99 without it, ms");

pub async fn measure(mut turns: Turns<'_>) -> Result<()> {
    let args = turns.args;
    let workload = Workload { replay_bytes: Some(args.max_bytes), ..Preset::Replay.workload() };
    let measure = async |contender: &Contender, _| {
        let (broker, name) = (&contender.broker_args(), &topic_name("bystander"));
        let mut client = broker.connect().await?;
        let new =
            NewTopic { name, partitions: 1, replication_factor: 1, settings: BTreeMap::new() };
        let other = client.create_topic(&new).await?;
        let mut log = contender.new_target(workload).await?;
        contender.settle()?;
        contender.drop_cache()?;
        let quiet = quiet_p99(broker, &other, args.duration.max(QUIET_MIN)).await?;

        let bystander = Bystander::start(broker, &other);
        let report = log.read_through().await?;
        let p99 = bystander.finish()?;
        contender.delete(log).await?;
        delete_topic(&mut client, name).await;
        let rate =
            Reading { metric: RATE, value: report.mb_per_s, client_busy: Some(report.client_busy) };
        Ok(vec![rate, Reading::new(P99, p99), Reading::new(QUIET_P99, quiet)])
    };
    turns.take("cold", true, measure).await
}
