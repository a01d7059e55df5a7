//! `weirlog verify`.

use std::io::{self, ErrorKind, IsTerminal, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use bytesize::ByteSize;
use serde::Serialize;

use super::{is_closed_output, note, output};
use crate::broker;
use crate::disk::RealFileSystem;
use crate::log::verify::{Mode, Progress, Report};
use crate::node::advisor::counted;

const FAULTY: u8 = 1;
const NOT_CHECKED: u8 = 2;
const REDRAW_INTERVAL: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub struct Args {
    /// Data directories that no broker is using
    #[arg(required = true, value_name = "DIR")]
    dirs: Vec<PathBuf>,
    /// Copy what is damaged to set-aside/, and make the rest whole again
    #[arg(long)]
    repair: bool,
    /// Print one line of JSON for each directory
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Verdict<'a> {
    dir: std::borrow::Cow<'a, str>,
    sound: bool,
    #[serde(flatten)]
    report: Report,
}

/// The worst of the directories decides the status.
pub fn run(args: Args) -> ExitCode {
    let status = |dir: &PathBuf| match verify(dir, &args) {
        Ok(true) => 0,
        Ok(false) => FAULTY,
        Err(error) => {
            note(format_args!("weirlog: {error:#}"));
            NOT_CHECKED
        }
    };
    args.dirs.iter().map(status).max().unwrap_or_default().into()
}

/// Returns whether the directory is sound now.
fn verify(dir: &Path, args: &Args) -> Result<bool> {
    let (mode, verb) = if args.repair { (Mode::Repair, "repair") } else { (Mode::Check, "verify") };
    let work = || {
        let (fs, mut meter) = (Arc::new(open(dir, mode)?), Meter::new());
        anyhow::Ok(broker::verify(fs, mode, &mut |progress| meter.show(progress))?)
    };
    let report = work().with_context(|| format!("cannot {verb} {dir:?}"))?;
    let sound = report.fault_count == 0 || report.repaired;
    let verdict = Verdict { dir: dir.to_string_lossy(), sound, report };
    match if args.json { output::json(&verdict) } else { print(&verdict) } {
        Err(error) if !is_closed_output(&error) => Err(error),
        _ => Ok(sound),
    }
}

fn open(dir: &Path, mode: Mode) -> Result<RealFileSystem> {
    let explain = |error: io::Error| match error.kind() {
        ErrorKind::NotFound => anyhow!("there is no such directory"),
        ErrorKind::WouldBlock => anyhow!("a running weirlog is using it; stop that first"),
        _ => error.into(),
    };
    let metadata = dir.metadata().map_err(explain)?;
    ensure!(metadata.is_dir(), "it is a file, and not a data directory");
    let fs = RealFileSystem::open_existing(dir, mode == Mode::Repair).map_err(explain)?;
    // A data directory may be root's, as a mount point is. Its files are the broker's.
    let owner = dir.join("logs").metadata().ok().map(|logs| logs.uid());
    if let Some(owner) = owner.filter(|_| mode == Mode::Repair) {
        ensure!(
            owner == rustix::process::geteuid().as_raw(),
            "it belongs to user {owner}, who could not read files that another user writes; \
             run this with sudo -u '#{owner}'"
        );
    }
    Ok(fs)
}

fn print(Verdict { dir, report, .. }: &Verdict) -> Result<()> {
    report.faults.iter().try_for_each(output::line)?;
    if let unlisted @ 1.. = report.fault_count - report.faults.len() {
        output::line(format_args!("and {unlisted} more"))?;
    }
    report.notes.iter().try_for_each(output::line)?;
    if !report.stopped_cleanly && !report.repaired {
        output::line(format_args!(
            "{dir} was not stopped cleanly, so it was checked as the next start will leave it."
        ))?;
    }
    let (segments, logs) = (counted(report.segments, "segment"), counted(report.logs, "log"));
    let checked = format!("{} in {segments} of {logs}", ByteSize(report.bytes));
    let faults = counted(report.fault_count, "fault");
    output::line(match (report.fault_count, report.repaired) {
        (0, _) => format!("{dir} is sound: {checked}."),
        (_, true) => format!("{dir} had {faults}, and is sound now: {checked}."),
        (_, false) => format!("{dir} has {faults}: {checked}. Add --repair to mend it."),
    })
}

/// A line on a terminal, which is wiped at the end.
struct Meter {
    is_wanted: bool,
    drawn: Option<Instant>,
}

impl Meter {
    fn new() -> Meter {
        Meter { is_wanted: io::stderr().is_terminal(), drawn: None }
    }

    fn show(&mut self, Progress { mode, done, total }: Progress) {
        if !self.is_wanted || self.drawn.is_some_and(|drawn| drawn.elapsed() < REDRAW_INTERVAL) {
            return;
        }
        self.drawn = Some(Instant::now());
        let verb = if mode == Mode::Repair { "Repairing" } else { "Checking" };
        let (percent, done, total) = (done * 100 / total.max(1), ByteSize(done), ByteSize(total));
        let _ = write!(io::stderr(), "\r{verb}: {percent}%, {done} of {total}\x1b[K");
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        if self.drawn.is_some() {
            let _ = write!(io::stderr(), "\r\x1b[K");
        }
    }
}
