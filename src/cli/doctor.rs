//! `weirlog doctor`.

use std::io::{self, ErrorKind, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, ensure};
use crossterm::style::{Color, Stylize};
use serde::Serialize;

use super::socket::{PACKAGED_DATA, Socket};
use super::{is_closed_output, note};
use crate::config::Config;
use crate::node::admin::{Request, SOCKET_NAME};
use crate::node::advisor::{self, Check, Reading};
use crate::node::status::{Advice, Scope, Severity, Status};
use crate::text::Escaped;

/// 1 is kept for a critical finding.
const NOT_CHECKED: u8 = 2;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    pub socket: Socket,
    /// Ask the broker of this directory, or check it if none runs [default: ./weirlog-data, /var/lib/weirlog or .]
    #[arg(long, value_name = "DIR")]
    pub data_dir: Option<PathBuf>,
    /// Print the report as JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Default, Serialize)]
pub struct Report {
    workload_seen: bool,
    /// What was looked at, or why the workload was not.
    workload: String,
    passed: Vec<Reading>,
    unmeasured: Vec<Reading>,
    /// The most urgent first.
    pub advice: Vec<Advice>,
}

pub fn run(args: Args) -> ExitCode {
    let outcome = examine(&args).and_then(|report| match show(&report, args.json) {
        Err(error) if !is_closed_output(&error) => Err(error),
        _ => Ok(report.advice.iter().any(|advice| advice.severity == Severity::Critical)),
    });
    outcome.map(|is_critical| u8::from(is_critical).into()).unwrap_or_else(|error| {
        note(format_args!("weirlog: {error:#}"));
        NOT_CHECKED.into()
    })
}

pub fn examine(args: &Args) -> anyhow::Result<Report> {
    let beside_data = args.data_dir.as_ref().map(|dir| dir.join(SOCKET_NAME));
    let socket = Socket { socket: args.socket.socket.clone().or(beside_data) };
    let error = match socket.ask::<Status>(&Request::Status { scope: Scope::brief() }) {
        Ok(status) => return Ok(report(status, None)),
        Err(error) => error,
    };
    let is_hung = match error.downcast_ref::<io::Error>().map(io::Error::kind) {
        Some(ErrorKind::NotFound | ErrorKind::NotADirectory | ErrorKind::ConnectionRefused) => {
            false
        }
        Some(ErrorKind::WouldBlock | ErrorKind::TimedOut) => true,
        _ => return Err(error),
    };
    let (mut status, path) = (advisor::probe_host(&data_dir(args)?), socket.path());
    status.advice.extend(is_hung.then(|| Advice {
        code: "broker_silent".into(),
        severity: Severity::Critical,
        finding: "the broker runs but does not answer".into(),
        evidence: format!("{path:?} took the request and gave no reply"),
        remedy: "see whether the process is stopped or its disk hangs; restart if it lasts".into(),
    }));
    Ok(report(status, Some(format!("not seen, as no broker answers on {path:?}"))))
}

fn data_dir(args: &Args) -> anyhow::Result<PathBuf> {
    let usual = || {
        let places = [Config::default().storage.dirs.remove(0), PACKAGED_DATA.into()];
        places.into_iter().find(|place| place.is_dir()).unwrap_or_else(|| ".".into())
    };
    let dir = args.data_dir.clone().unwrap_or_else(usual);
    let whole = dir.canonicalize().with_context(|| format!("cannot check {dir:?}"))?;
    ensure!(whole.is_dir(), "cannot check {dir:?}: it is not a directory");
    Ok(whole)
}

/// `unseen` says why `status` is not a broker's.
fn report(mut status: Status, unseen: Option<String>) -> Report {
    if status.waiting.is_some() {
        let workload = "not seen, as the broker has not started".into();
        return Report { workload, advice: status.advice, ..Report::default() };
    }
    let seen = || {
        let (totals, connections) = (&status.totals, status.process.connections);
        format!(
            "{connections} connection(s), {} topic(s), {} group(s)",
            totals.topics, totals.groups
        )
    };
    let mut report = Report {
        workload_seen: unseen.is_none(),
        workload: unseen.unwrap_or_else(seen),
        advice: std::mem::take(&mut status.advice),
        ..Report::default()
    };
    let mut obstacles = String::new();
    // An idle broker has no syncs to show either.
    for disk in status.disks.iter_mut().filter(|disk| disk.sync.count < advisor::SYNCS_MIN) {
        if !disk.state.is_up() || disk.full {
            continue;
        }
        match advisor::probe_sync(Path::new(&disk.path)) {
            Ok(sync) => disk.sync = sync,
            Err(error) if error.kind() == io::ErrorKind::TimedOut => report.advice.push(Advice {
                code: "disk_hung".into(),
                severity: Severity::Critical,
                finding: format!("the disk of {} does not answer", disk.path),
                evidence: error.to_string(),
                remedy: "look in the kernel's log, and at the device and its cable".into(),
            }),
            Err(error) => obstacles += &format!(", and a scratch file there failed: {error}"),
        }
    }
    for check in advisor::check_host(&status) {
        match check {
            Check::Passed(reading) => report.passed.push(reading),
            Check::Unmeasured(mut reading) => {
                if reading.code == "sync_latency" {
                    reading.evidence += &obstacles;
                }
                report.unmeasured.push(reading);
            }
            Check::Failed(advice) if report.advice.contains(&advice) => {}
            Check::Failed(advice) => report.advice.push(advice),
        }
    }
    report.advice.sort_by_key(|advice| advice.severity);
    report
}

fn show(report: &Report, json: bool) -> anyhow::Result<()> {
    if json {
        return super::output::json(report);
    }
    let mut out = io::stdout().lock();
    let is_coloured = out.is_terminal();
    let mut line = |label: &str, colour: Color, name: &str, text: &str| {
        let (label, text) = (format!("{label:9}"), Escaped(text.as_bytes()));
        let label = if is_coloured { label.with(colour).to_string() } else { label };
        writeln!(out, "{label}{name:19}{text}")
    };
    for (label, colour, readings) in
        [("ok", Color::Green, &report.passed), ("unknown", Color::Reset, &report.unmeasured)]
    {
        readings.iter().try_for_each(|one| line(label, colour, one.code, &one.evidence))?;
    }
    line(
        if report.workload_seen { "seen" } else { "unknown" },
        Color::Reset,
        "workload",
        &report.workload,
    )?;
    for advice in &report.advice {
        let (label, colour) = match advice.severity {
            Severity::Critical => ("CRITICAL", Color::Red),
            Severity::Warning => ("warning", Color::Yellow),
            Severity::Hint => ("hint", Color::Cyan),
        };
        writeln!(io::stdout())?;
        line(label, colour, &advice.code, &advice.finding)?;
        line("", Color::Reset, "  evidence", &advice.evidence)?;
        line("", Color::Reset, "  remedy", &advice.remedy)?;
    }
    if report.advice.is_empty() {
        writeln!(out, "\nNo advice.")?;
    }
    Ok(())
}
