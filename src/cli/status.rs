//! `weirlog status`.

use std::io::{self, Write};

use super::socket::Socket;
use super::text::Escaped;
use crate::node::admin::Request;
use crate::node::status::{Scope, Status};

const EVENTS_SHOWN: usize = 20;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    socket: Socket,
    /// Print everything, as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let scope = if args.json { Scope::everything() } else { Scope::default() };
    let status: Status = args.socket.ask(&Request::Status { scope })?;
    if args.json {
        return super::output::json(&status);
    }
    Ok(print(&mut io::stdout().lock(), &status)?)
}

fn print(out: &mut impl Write, status: &Status) -> io::Result<()> {
    let Status { version, uptime_s, io, .. } = status;
    let (topics, partitions) = (status.totals.topics, status.totals.partitions);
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

    for (name, latency) in status.apis.iter().map(|api| (&api.name, api.latency)) {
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
