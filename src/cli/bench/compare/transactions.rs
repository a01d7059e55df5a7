//! The `transactions` rows of a comparison.

use anyhow::{Context, Result};

use super::super::readings::{Metric, Reading};
use super::super::transactions::{P99, Plan, Protocol, RATE};
use super::contender::Contender;
use super::table::Table;
use super::{Args, GROUP_LEAD_IN, record_readings};

/// In version 2, Kafka would otherwise hold a write for 20 ms whenever the markers of the last
/// transaction are not yet written. This way it refuses the write, and the client retries at once.
pub const KAFKA_PROPERTIES: &str = "add.partitions.to.txn.retry.backoff.max.ms=0\n";

/// Producers, protocol, and the titles of the rate and the p99.
const ROWS: [(u32, Protocol, [&str; 2]); 4] = [
    (64, Protocol::V2, ["transactions a second, 64 producers", "their p99, 64 producers, ms"]),
    (1, Protocol::V2, ["transactions a second, 1 producer", "their p99, 1 producer, ms"]),
    (
        64,
        Protocol::Original,
        [
            "transactions a second, 64 producers, original protocol",
            "their p99, 64 producers, original protocol, ms",
        ],
    ),
    (
        1,
        Protocol::Original,
        [
            "transactions a second, 1 producer, original protocol",
            "their p99, 1 producer, original protocol, ms",
        ],
    ),
];

pub async fn measure(args: &Args, contenders: &[Contender], table: &mut Table) -> Result<()> {
    for (index, (producers, protocol, titles)) in ROWS.into_iter().enumerate() {
        // The first row also has the request path to compile.
        let first_warm_up = args.warm_up * if index == 0 { 4 } else { 1 };
        for run in 0..args.runs {
            for contender in contenders {
                let label = format!("transactions, {}", contender.kind.title());
                let plan = Plan {
                    broker: &contender.broker_args(),
                    broker_pid: None,
                    producers,
                    partitions: 2,
                    protocol,
                    warm_up: if run == 0 { first_warm_up } else { GROUP_LEAD_IN },
                    timed: args.duration,
                };
                contender.resume()?;
                contender.settle()?;
                let mut readings = plan.run().await.context(label.clone())?;
                readings.retain(|reading| [RATE, P99].contains(&reading.metric));
                for (Reading { metric, .. }, title) in readings.iter_mut().zip(titles) {
                    *metric = Metric { title, ..*metric };
                }
                record_readings(table, contender.kind, &label, &readings);
                contender.pause()?;
            }
        }
    }
    Ok(())
}
