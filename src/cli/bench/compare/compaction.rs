//! The `compaction` row of a comparison.

use std::time::Duration;

use anyhow::{Context, Result};

use super::super::compaction::{Plan, Stage};
use super::contender::Contender;
use super::host::WarmMemory;
use super::table::Table;
use super::{Args, record_readings};

/// Kafka's cleaner would otherwise sleep for up to 15 s before it starts.
pub const KAFKA_PROPERTIES: &str = "log.cleaner.backoff.ms=20\n";
/// Enough requests for a p99.
const QUIET_MIN: Duration = Duration::from_secs(5);

pub async fn measure(args: &Args, contenders: &[Contender], table: &mut Table) -> Result<()> {
    let mut memory = WarmMemory::new(args.max_bytes.min(args.size.log_size.saturating_mul(2)))?;
    // Run 0 is a smaller one, for the JIT.
    for run in u32::from(args.warm_up.is_zero())..=args.runs {
        for contender in contenders {
            let label = format!("compaction, {}", contender.kind.title());
            let plan = Plan {
                broker: &contender.broker_args(),
                broker_pid: Some(contender.pid()?),
                size: if run == 0 { args.size.reduced() } else { args.size },
                quiet: if run == 0 { args.warm_up } else { args.duration.max(QUIET_MIN) },
            };
            contender.resume()?;
            let prepare = |stage| match stage {
                Stage::Quiet => memory.refill().and_then(|()| contender.settle()),
                Stage::Compaction => memory.release(u64::MAX),
            };
            let readings = plan.run(prepare).await.context(label.clone())?;
            if run > 0 {
                record_readings(table, contender.kind, &label, &readings);
            }
            contender.settle()?;
            contender.pause()?;
        }
    }
    Ok(())
}
