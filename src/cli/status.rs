//! `weirlog status`.

use std::io::{self, Write};

use anyhow::Context;

use super::args::SocketArgs;
use super::output;
use super::text::Escaped;
use crate::node::Status;
use crate::node::admin::{self, Request};

const EVENTS_SHOWN: usize = 20;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    admin: SocketArgs,
    /// Print everything, as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let socket = args.admin.path();
    let status: Status = admin::ask(&socket, &Request::Status)
        .with_context(|| format!("no broker answers on {socket:?}; --socket names another path"))?;
    if args.json {
        return output::json(&status);
    }
    Ok(print(&mut io::stdout().lock(), &status)?)
}

fn print(out: &mut impl Write, status: &Status) -> io::Result<()> {
    let Status { version, uptime_s, io, topics, partitions, .. } = status;
    writeln!(out, "weirlog {version}, up {uptime_s} s, {} shard(s) on {io}", status.shards.len())?;
    writeln!(out, "{topics} topic(s), {partitions} partition(s)")?;
    for disk in &status.disks {
        let state = if disk.failed { "FAILED" } else { "ok" };
        writeln!(out, "disk {}: {state}", Escaped(disk.path.as_bytes()))?;
    }
    writeln!(out)?;
    for (name, value) in &status.counters {
        writeln!(out, "{name:24}{value:>16}")?;
    }
    writeln!(out, "\n{:24}{:>16}{:>12}{:>12}", "", "count", "p50 us <", "p99 us <")?;
    let requests = status.requests.iter().map(|(name, latency)| (name.as_str(), latency));
    for (name, latency) in requests.chain([("journal sync", &status.sync_latency)]) {
        if latency.count > 0 {
            writeln!(
                out,
                "{name:24}{:>16}{:>12}{:>12}",
                latency.count, latency.p50_us, latency.p99_us
            )?;
        }
    }
    writeln!(out)?;
    let recent = &status.events[status.events.len().saturating_sub(EVENTS_SHOWN)..];
    recent.iter().try_for_each(|event| writeln!(out, "{event}"))
}
