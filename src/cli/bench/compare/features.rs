//! The rows of a comparison that come from another benchmark: groups, transactions, compaction
//! and administration.

use std::time::Duration;

use anyhow::{Context, Result};
use clap::ValueEnum;

use super::super::admin;
use super::super::compaction;
use super::super::groups::{self, Benchmark};
use super::super::readings::Reading;
use super::super::transactions::{self, Protocol};
use super::Args;
use super::contender::Contender;
use super::rows::Row;
use super::table::Table;

const LEAD_IN: Duration = Duration::from_secs(1);
/// Enough of a paced producer's requests for a p99.
pub const QUIET_MIN: Duration = Duration::from_secs(5);
const TRANSACTIONS: [(u32, Protocol, &str); 4] = [
    (64, Protocol::V2, "64 producers"),
    (1, Protocol::V2, "1 producer"),
    (64, Protocol::Original, "64 producers, original protocol"),
    (1, Protocol::Original, "1 producer, original protocol"),
];
/// Kafka holds three descriptors for each partition.
const ADMIN_PARTITIONS: [(i32, &str); 2] = [(10, "10 partitions"), (2000, "2,000 partitions")];

pub struct Turns<'a> {
    pub args: &'a Args,
    pub contenders: &'a [Contender],
    pub table: &'a mut Table,
}

impl Turns<'_> {
    /// Gives each broker its turn in each run, numbered from 1. Run 0, if asked for, is not recorded.
    pub async fn take(
        &mut self,
        name: &str,
        has_trial: bool,
        mut measure: impl AsyncFnMut(&Contender, u32) -> Result<Vec<Reading>>,
    ) -> Result<()> {
        for run in u32::from(!has_trial || self.args.warm_up.is_zero())..=self.args.runs {
            for contender in self.contenders {
                contender.resume()?;
                contender.settle()?;
                let readings = measure(contender, run).await;
                let readings = readings.context(format!("{name}, {}", contender.kind.title()))?;
                if run > 0 {
                    self.table.add_readings(contender.kind, &readings);
                }
                contender.settle()?;
                contender.pause()?;
            }
        }
        Ok(())
    }

    pub async fn groups(mut self) -> Result<()> {
        let args = self.args;
        let wanted = Benchmark::value_variants().iter().filter(|&&it| args.wants(Row::Groups(it)));
        for (index, &benchmark) in wanted.enumerate() {
            let measure = async |contender: &Contender, run| {
                let plan = groups::Plan {
                    benchmark,
                    broker: &contender.broker_args(),
                    broker_pid: Some(contender.pid()?),
                    groups: benchmark.default_groups(),
                    warm_up: warm_up(args, contender, index, run),
                    timed: args.duration,
                };
                plan.run().await
            };
            self.take(benchmark.name(), false, measure).await?;
        }
        Ok(())
    }

    pub async fn transactions(mut self) -> Result<()> {
        let args = self.args;
        for (index, (producers, protocol, title)) in TRANSACTIONS.into_iter().enumerate() {
            let measure = async |contender: &Contender, run| {
                let plan = transactions::Plan {
                    broker: &contender.broker_args(),
                    broker_pid: None,
                    producers,
                    partitions: 2,
                    protocol,
                    warm_up: warm_up(args, contender, index, run),
                    timed: args.duration,
                };
                let mut readings = plan.run().await?;
                readings.retain(|it| [transactions::RATE, transactions::P99].contains(&it.metric));
                Ok(readings.into_iter().map(|reading| reading.under(title)).collect())
            };
            self.take("transactions", false, measure).await?;
        }
        Ok(())
    }

    pub async fn compaction(mut self) -> Result<()> {
        let args = self.args;
        let measure = async |contender: &Contender, run| {
            let plan = compaction::Plan {
                broker: &contender.broker_args(),
                broker_pid: Some(contender.pid()?),
                size: if run == 0 { args.size.reduced() } else { args.size },
                quiet: match run {
                    0 => contender.kind.warm_up(args.warm_up),
                    _ => args.duration.max(QUIET_MIN),
                },
            };
            plan.run(|| contender.settle()).await
        };
        self.take("compaction", true, measure).await
    }

    pub async fn admin(mut self) -> Result<()> {
        for (partitions, title) in ADMIN_PARTITIONS {
            let measure = async |contender: &Contender, _| {
                let readings = admin::run(&contender.broker_args(), partitions).await?;
                Ok(readings.into_iter().map(|reading| reading.under(title)).collect())
            };
            self.take("admin", true, measure).await?;
        }
        Ok(())
    }
}

/// The untimed load before a run. The first row of a broker also has the request path to compile.
fn warm_up(args: &Args, contender: &Contender, row: usize, run: u32) -> Duration {
    match (row, run) {
        (0, 1) => contender.kind.warm_up(args.warm_up * 4),
        (_, 1) => contender.kind.warm_up(args.warm_up),
        _ => LEAD_IN,
    }
}
