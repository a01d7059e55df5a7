//! `weirlog verify`.

use std::collections::HashSet;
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
use crate::broker::Siblings;
use crate::disk::{FileSystem, RealFileSystem};
use crate::log::verify::{Mode, Progress, Report};
use crate::text::counted;

const FAULTY: u8 = 1;
const NOT_CHECKED: u8 = 2;
const REDRAW_INTERVAL: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub struct Args {
    /// Data directories that no broker is using. Give all of a node's, since they explain each other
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
    let mode = if args.repair { Mode::Repair } else { Mode::Check };
    let mut seen = HashSet::new();
    let dirs = args.dirs.iter().filter(|dir| seen.insert(dir.canonicalize().unwrap_or(dir.into())));
    let opened = Vec::from_iter(dirs.map(|dir| (dir, open(dir, mode))));
    let siblings = Siblings::gather(&Vec::from_iter(opened.iter().flat_map(|(_, fs)| fs).cloned()));
    let status = |(dir, fs): (&PathBuf, _)| match verify(dir, fs, &siblings, mode, args.json) {
        Ok(true) => 0,
        Ok(false) => FAULTY,
        Err(error) => {
            note(format_args!("weirlog: {error:#}"));
            NOT_CHECKED
        }
    };
    opened.into_iter().map(status).max().unwrap_or_default().into()
}

/// Returns whether the directory is sound now.
fn verify(
    dir: &Path,
    fs: Result<Arc<dyn FileSystem>>,
    siblings: &Siblings,
    mode: Mode,
    json: bool,
) -> Result<bool> {
    let verb = if mode == Mode::Repair { "repair" } else { "verify" };
    let work = || {
        let mut meter = Meter::new();
        anyhow::Ok(siblings.verify(fs?, mode, &mut |progress| meter.show(progress))?)
    };
    let report = work().with_context(|| format!("cannot {verb} {dir:?}"))?;
    let sound = report.fault_count == 0 || (report.repaired && report.left_count == 0);
    let verdict = Verdict { dir: dir.to_string_lossy(), sound, report };
    match if json { output::json(&verdict) } else { print(&verdict) } {
        Err(error) if !is_closed_output(&error) => Err(error),
        _ => Ok(sound),
    }
}

fn open(dir: &Path, mode: Mode) -> Result<Arc<dyn FileSystem>> {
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
    Ok(Arc::new(fs))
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
        (count, repaired) if report.left_count > 0 => {
            let rest = match (count - report.left_count, repaired) {
                (0, _) => "",
                (_, true) => " The rest has been repaired.",
                (_, false) => " Add --repair to mend the rest.",
            };
            format!(
                "{dir} has {faults}: {checked}. A repair gives up nothing that another disk has: start \
                 the broker and run `weirlog disk scrub`.{rest}"
            )
        }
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
