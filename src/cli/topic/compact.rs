//! `weirlog topic compact`.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use bytesize::ByteSize;
use uuid::Uuid;

use crate::cli::credentials::Credentials;
use crate::cli::gauge::{Gauge, pauses};
use crate::cli::socket::Socket;
use crate::cli::{args, output};
use crate::client::Client;
use crate::log::Amount;
use crate::node::admin::Request;
use crate::node::compactions::{Outcome, Progress, State};

const CONNECT_TIME_MAX: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub struct Args {
    topic: String,
    #[command(flatten)]
    admin: Socket,
    /// Go ahead only if the admin socket is that of this broker
    #[arg(short, long, value_name = "HOST:PORT", value_parser = args::address)]
    bootstrap: Option<String>,
    #[command(flatten)]
    credentials: Credentials,
    /// Print the result as JSON, and no progress
    #[arg(long)]
    json: bool,
}

pub async fn run(args: Args) -> Result<()> {
    if let Some(address) = &args.bootstrap {
        let mut client =
            Client::connect(address, args.credentials.load()?, CONNECT_TIME_MAX).await?;
        args.admin.check_cluster(&mut client, address).await.context(
            "Kafka's protocol cannot ask for a compaction, so run this on the broker's machine, \
             with its --socket",
        )?;
    }
    let id = args.admin.ask(&Request::Compact { topic: args.topic.clone() })?;
    let gauge = (!args.json).then(Gauge::new).transpose()?;
    let outcome = follow(&args.admin, id, gauge)
        .await
        .context("it is not known whether the compaction ended; run the command again")?;
    if args.json {
        output::json(&outcome)?;
    } else {
        describe(&outcome).into_iter().try_for_each(output::line)?;
    }
    if let Some(first) = outcome.failures.first() {
        bail!(
            "{} of {} partition(s) of {:?} could not be compacted; partition {}: {}",
            outcome.failed_partitions,
            outcome.partitions,
            args.topic,
            first.partition,
            first.cause
        );
    }
    Ok(())
}

async fn follow(admin: &Socket, id: Uuid, mut gauge: Option<Gauge>) -> Result<Outcome> {
    let mut pauses = pauses();
    loop {
        tokio::time::sleep(pauses.next().unwrap_or_default()).await;
        match (admin.ask(&Request::Compaction { id })?, &mut gauge) {
            (State::Ended(outcome), _) => return Ok(outcome),
            (
                State::Going(Some(Progress { partitions_left, bytes_left, has_turn })),
                Some(gauge),
            ) => {
                let waiting = if has_turn { "" } else { ", waiting for its turn" };
                gauge.show(bytes_left, &format!("in {partitions_left} partition(s){waiting}"));
            }
            (State::Going(_), _) => {}
        }
    }
}

fn describe(outcome: &Outcome) -> Vec<String> {
    let Outcome { topic, partitions, failed_partitions, held_by_lag, held_by_transaction, .. } =
        outcome;
    let amount = |Amount { records, bytes }| format!("{records} record(s) ({})", ByteSize(bytes));
    let took = output::span(Duration::from_millis((outcome.seconds * 1000.0) as u64));
    let mut lines = Vec::new();
    if failed_partitions < partitions {
        lines.push(format!(
            "Compacted {} partition(s) of {topic:?} from {} to {} in {took}.",
            partitions - failed_partitions,
            amount(outcome.before),
            amount(outcome.after)
        ));
    }
    let reasons = [
        (held_by_lag, "their segments have records younger than min.compaction.lag.ms"),
        (held_by_transaction, "a transaction is still open in or before their segments"),
        (&outcome.held_by_uplink, "their segments have records that an uplink has not forwarded"),
    ];
    lines.extend(reasons.into_iter().filter(|(count, _)| **count > 0).map(|(count, why)| {
        format!("Held back the last {count} offset(s), which are not counted above: {why}.")
    }));
    lines
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_open_transaction_is_named() {
        let lines =
            describe(&Outcome { partitions: 1, held_by_transaction: 7, ..Outcome::default() });
        assert_eq!(lines.len(), 2);
        assert!(lines[1].contains("7 offset(s)") && lines[1].contains("transaction is still open"));
    }
}
