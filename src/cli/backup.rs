//! `weirlog backup` and `weirlog restore`.

use std::path::PathBuf;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use bytesize::ByteSize;
use signal_hook::consts::{SIGINT, SIGTERM};

use super::gauge::Gauge;
use super::socket::Asking;
use super::{args, interrupt, note, output};
use crate::backup::{self, Destination, Options, Summary};
use crate::node::admin::Request;
use crate::node::backups::{LEASE, Step, decode_cut};
use crate::text::counted;

const REDRAW_INTERVAL: Duration = Duration::from_millis(100);
/// Linux derives the priority of I/O from it too.
const NICENESS: i32 = 10;

#[derive(clap::Args)]
pub struct BackupArgs {
    /// A directory that is new or empty, or holds an earlier backup of this node
    dest: PathBuf,
    /// Copy topics, offsets, users, ACLs and quotas, but no records
    #[arg(long)]
    metadata_only: bool,
    /// Copy at most this much a second, such as 20MB [default: no limit, at low priority]
    #[arg(long, value_name = "SIZE", value_parser = args::rate)]
    rate: Option<u64>,
    /// Copy everything again, even what DEST has
    #[arg(long)]
    full: bool,
    /// Go on even if DEST holds records that this backup would lack
    #[arg(long)]
    overwrite: bool,
    #[command(flatten)]
    asking: Asking,
}

#[derive(clap::Args)]
pub struct RestoreArgs {
    /// A directory that `weirlog backup` has written
    source: PathBuf,
    /// A directory that is new or empty. Repeat it to spread the partitions over several disks
    #[arg(long, value_name = "DIR", required_unless_present = "check")]
    data_dir: Vec<PathBuf>,
    /// Only read the backup and check its checksums
    #[arg(long, conflicts_with = "data_dir")]
    check: bool,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

pub fn backup(args: BackupArgs) -> Result<()> {
    let summary = take(&args).with_context(|| format!("cannot back up to {:?}", args.dest))?;
    let (what, copied) = (describe(&summary), ByteSize(summary.copied_bytes));
    let words = format!("Backed up {what}. {copied} had to be copied.");
    args.asking.tell(&serde_json::to_value(summary)?, words)
}

fn take(args: &BackupArgs) -> Result<Summary> {
    let (socket, &BackupArgs { metadata_only, full, overwrite, .. }) = (&args.asking.socket, args);
    let mut destination =
        Destination::open(&args.dest, Options { metadata_only, full, overwrite })?;
    let text: String = socket.ask(&Request::Backup { step: Step::Begin })?;
    let cut = decode_cut(&text).context("the broker is of another version; restart it")?;
    let (id, (copying, ended)) = (cut.id, mpsc::channel::<()>());
    // If the broker has gone, the copying finds out whether its files have too.
    let tell = |step| drop(socket.ask::<()>(&Request::Backup { step }));
    let summary = std::thread::scope(|scope| {
        scope.spawn(move || {
            while ended.recv_timeout(LEASE / 6) == Err(RecvTimeoutError::Timeout) {
                tell(Step::Renew(id));
            }
            tell(Step::End(id));
        });
        let (_copying, _) = (copying, rustix::process::nice(NICENESS));
        destination.take(cut, &mut progress("to copy", args.rate)?)
    })?;
    if destination.is_exposed() {
        note(
            "weirlog: other users can read the backup, which holds records and password verifiers",
        );
    }
    Ok(summary)
}

pub fn restore(RestoreArgs { source, data_dir, check, json }: RestoreArgs) -> Result<()> {
    let summary = match check {
        true => backup::check(&source, &mut progress("to check", None)?),
        false => backup::restore(&source, &data_dir, &mut progress("to restore", None)?),
    };
    let summary = summary.with_context(|| format!("cannot restore {source:?}"))?;
    match (json, check) {
        (true, _) => output::json(&summary),
        (_, true) => output::line(format_args!("The backup is sound: {}.", describe(&summary))),
        (_, false) => {
            output::line(format_args!("Restored {}.", describe(&summary)))?;
            output::line(
                "What was written later is lost. Restart transactional producers, and keep the old \
                 box off.",
            )
        }
    }
}

fn describe(summary: &Summary) -> String {
    let (topics, bytes) = (counted(summary.topics, "topic"), ByteSize(summary.bytes));
    let partitions = counted(summary.partitions, "partition");
    let records = if summary.metadata_only { " without their records" } else { "" };
    let taken = jiff::Timestamp::from_millisecond(summary.taken_ms).unwrap_or_default();
    format!("{topics} with {partitions}{records}, {bytes} in all, as of {taken:.0}")
}

/// Draws the bar, keeps to `rate`, and ends the work at a signal.
fn progress(what: &str, rate: Option<u64>) -> Result<impl FnMut(u64) -> Result<()>> {
    interrupt::watch(&[SIGINT, SIGTERM])?;
    let (mut gauge, mut last) = (Gauge::new()?, None);
    let (mut drawn, mut due) = (Instant::now(), Instant::now());
    Ok(move |bytes_left: u64| {
        let (earlier, now) = (last.replace(bytes_left), Instant::now());
        if earlier.is_none() || now - drawn >= REDRAW_INTERVAL {
            gauge.show(bytes_left, what);
            drawn = now;
        }
        if let Some(rate) = rate {
            let bytes = earlier.map_or(0, |earlier| earlier - bytes_left);
            // Time that a slow disk has lost is not made up in a burst.
            due = due.max(now - REDRAW_INTERVAL)
                + Duration::from_secs_f64(bytes as f64 / rate as f64);
            while interrupt::check().is_ok() && Instant::now() < due {
                std::thread::sleep((due - Instant::now()).min(REDRAW_INTERVAL));
            }
        }
        interrupt::check()
    })
}
