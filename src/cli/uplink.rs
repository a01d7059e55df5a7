//! `weirlog uplink`.

use std::ops::Range;

use anyhow::Result;
use bytesize::ByteSize;
use serde_json::json;

use super::output::{self, Confirmation, maybe};
use super::socket::Asking;
use super::status::span;
use crate::node::admin::Request;
use crate::node::status::{HeldPartition, UplinkStatus};
use crate::stats::wall_clock_ms;
use crate::text::counted;

/// The most held partitions, and topics, that are listed for one uplink.
const LISTED_MAX: usize = 10;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show each uplink's backlog, its time to drain and its last error
    Status(Asking),
    /// Give up the refused or damaged records that hold a partition, and count them as lost
    Skip {
        topic: String,
        partition: i32,
        /// The uplink's name
        #[arg(long, value_name = "NAME", default_value = "default")]
        uplink: String,
        #[command(flatten)]
        confirmation: Confirmation,
        #[command(flatten)]
        asking: Asking,
    },
}

pub fn run(command: Command) -> Result<()> {
    match command {
        Command::Status(asking) => {
            let all: Vec<UplinkStatus> = asking.socket.ask(&Request::Uplinks)?;
            if asking.json { output::json(&all) } else { show(&all) }
        }
        Command::Skip { topic, partition, uplink, confirmation, asking } => {
            let place = format!("partition {partition} of {topic:?}");
            confirmation
                .ask(&format!("never forward the refused or damaged records that hold {place}"))?;
            let Range::<i64> { start, end } =
                asking.socket.ask(&Request::Skip { uplink, topic, partition })?;
            let words = format!(
                "{} from offset {start} of {place} will be passed over.",
                counted((end - start) as usize, "record")
            );
            asking.tell(&json!({ "offset": start, "records": end - start }), words)
        }
    }
}

fn show(all: &[UplinkStatus]) -> Result<()> {
    if all.is_empty() {
        return output::line("There is no uplink: add an [[uplink]] to the config file.");
    }
    let titles = [
        "UPLINK",
        "TO",
        "STATE",
        ">TOPICS",
        ">BACKLOG",
        ">RECORDS",
        ">OLDEST",
        ">RATE",
        ">DRAINS IN",
    ];
    let row = |one: &UplinkStatus| {
        vec![
            one.name.clone(),
            one.bootstrap.clone(),
            one.condition().into(),
            one.topics.to_string(),
            ByteSize(one.backlog_bytes).to_string(),
            one.backlog_records.to_string(),
            span(one.backlog_seconds),
            format!("{}/s", ByteSize(one.out_rate as u64)),
            maybe(one.drain_seconds.map(span)),
        ]
    };
    output::table(&titles, all.iter().map(row))?;
    for one in all {
        output::line("")?;
        for line in details(one) {
            output::line(format_args!("{}: {line}", one.name))?;
        }
    }
    Ok(())
}

fn details(one: &UplinkStatus) -> Vec<String> {
    let records = |number: u64| counted(number as usize, "record");
    let ago = |time_ms: i64| span((wall_clock_ms() - time_ms).max(0) as f64 / 1000.0);
    let delivery =
        one.id.as_ref().map_or("at least once".into(), |id| format!("exactly once as {id}"));
    let sent = format!("{} ({})", records(one.sent_records), ByteSize(one.sent_bytes));
    let mut lines = vec![format!("{sent} sent since the start, {delivery}")];
    lines.extend(one.rate_limit.map(|rate| format!("limited to {}/s", ByteSize(rate))));
    lines.extend(one.backlogs.iter().take(LISTED_MAX).map(|topic| {
        let (size, age) = (ByteSize(topic.bytes), span(topic.seconds));
        format!(
            "{} has {} waiting ({size}), the oldest for {age}",
            topic.topic,
            records(topic.records)
        )
    }));
    if one.restamped_records > 0 {
        lines.push(format!("{} got the time of sending", records(one.restamped_records)));
    }
    lines.extend(one.lost_ms.map(|time_ms| {
        format!(
            "LOST {}{}, the last {} ago",
            records(one.lost_records),
            one.uncounted(),
            ago(time_ms)
        )
    }));
    lines.extend(one.twin_ms.map(|time_ms| {
        format!(
            "took a new id {} ago, as another box or a later state of this one had used its own",
            ago(time_ms)
        )
    }));
    lines.extend(one.held.iter().take(LISTED_MAX).map(|held| {
        let HeldPartition { topic, partition, cause, since_ms, .. } = held;
        format!("HELD {topic}-{partition} for {}: {cause}", ago(*since_ms))
    }));
    if one.held_partitions > LISTED_MAX {
        lines.push(format!("HELD {} more", one.held_partitions - LISTED_MAX));
    }
    let last = one.last_error.as_ref().zip(one.last_error_ms);
    lines.extend(last.map(|(error, time_ms)| format!("last error {} ago: {error}", ago(time_ms))));
    lines
}

/// For `weirlog status`.
pub fn summary(one: &UplinkStatus) -> String {
    let (state, backlog) = (one.condition(), ByteSize(one.backlog_bytes));
    let age = span(one.backlog_seconds);
    format!("{} to {}: {state}, {backlog} and {age} behind", one.name, one.bootstrap)
}
