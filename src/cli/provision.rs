//! `weirlog export` and `weirlog apply`.

use std::fs::{File, Permissions};
use std::io::{self, IsTerminal, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::json;

use super::socket::{Asking, Socket};
use super::{note, output};
use crate::broker::{Applied, Consent};
use crate::config;
use crate::node::admin::Request;
use crate::provision::{self, FILE_BYTES_MAX, Fault, Manifest, Step, Verb};

const FAULTS_SHOWN: usize = 50;

#[derive(clap::Args)]
pub struct Export {
    /// Write to this file, which only its owner can read [default: standard output]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Leave out the users, and so every secret
    #[arg(long)]
    no_users: bool,
    #[command(flatten)]
    socket: Socket,
}

#[derive(clap::Args)]
pub struct Apply {
    /// A file as `weirlog export` writes it, or - for standard input
    file: PathBuf,
    /// Check the file and show the changes, but make none
    #[arg(long)]
    dry_run: bool,
    /// Also make changes that can lose records sooner, such as a shorter retention
    #[arg(long)]
    allow_loss: bool,
    #[command(flatten)]
    asking: Asking,
}

pub fn export(args: Export) -> Result<()> {
    let manifest: Manifest = args.socket.ask(&Request::Export { users: !args.no_users })?;
    let text = provision::write(&manifest);
    if let Some(path) = args.output.filter(|path| path != Path::new("-")) {
        return save(&path, &text).with_context(|| format!("cannot write {path:?}"));
    }
    if !manifest.users.is_empty() {
        guard_stdout()?;
    }
    Ok(io::stdout().write_all(text.as_bytes())?)
}

/// Keeps verifiers out of a terminal's history, and out of a file that others can read.
fn guard_stdout() -> Result<()> {
    ensure!(
        !io::stdout().is_terminal(),
        "the users' verifiers are secret, so they are not shown on a terminal: \
         pass --output FILE, or --no-users"
    );
    let out = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    let found = out.metadata()?;
    if found.is_file() && found.permissions().mode() & 0o077 != 0 {
        out.set_permissions(Permissions::from_mode(0o600)).context(
            "others can read the file on standard output, and that cannot be changed: \
             pass --output FILE, or --no-users",
        )?;
    }
    Ok(())
}

/// Whole or not at all, since half of a file is still a valid one.
fn save(path: &Path, text: &str) -> Result<()> {
    let is_special = path.symlink_metadata().is_ok_and(|found| !found.is_file());
    ensure!(
        !is_special,
        "it is not a plain file; without --output the text goes to standard output"
    );
    let path = std::path::absolute(path)?;
    let dir = path.parent().unwrap_or(&path);
    let mut draft = tempfile::NamedTempFile::new_in(dir)?;
    draft.write_all(text.as_bytes())?;
    draft.as_file().sync_all()?;
    draft.persist(&path)?;
    Ok(File::open(dir)?.sync_all()?)
}

pub fn apply(Apply { file, dry_run, allow_loss, asking }: Apply) -> Result<()> {
    let text = match file == Path::new("-") {
        true => config::read_text_within(io::stdin(), FILE_BYTES_MAX),
        false => File::open(&file).and_then(|it| config::read_text_within(it, FILE_BYTES_MAX)),
    };
    let text = text.with_context(|| format!("cannot read {file:?}"))?;
    let manifest = provision::read(&text).map_err(|faults| refuse(&file, &faults))?;
    let request = Request::Apply { manifest, consent: Consent { dry_run, allow_loss } };
    let steps = asking.socket.ask::<Applied>(&request)?.map_err(|faults| refuse(&file, &faults))?;
    let count = |verb| steps.iter().filter(|step| step.verb == verb).count();
    let (changes, losses) = (count(Verb::Add) + count(Verb::Change), count(Verb::Loss));
    let is_refused = losses > 0 && !allow_loss;
    let shown = match asking.json {
        true => output::json(&json!({"applied": !dry_run && !is_refused, "steps": steps})),
        false => steps.iter().try_for_each(show),
    };
    // Before the outcome of printing, since a closed pipe counts as success.
    ensure!(
        !is_refused,
        "nothing was changed: records could be lost sooner, as the {losses} line(s) marked \"loss\" \
         say; pass --allow-loss to go ahead"
    );
    match (changes, dry_run) {
        _ if asking.json || shown.is_err() => shown,
        (0, _) => output::line("Nothing to change."),
        (_, true) => output::line(format!("Would make {changes} change(s).")),
        (_, false) => output::line(format!("Made {changes} change(s).")),
    }
}

fn show(Step { verb, subject, detail }: &Step) -> Result<()> {
    let verb = format!("{verb:?}").to_lowercase();
    output::line(format_args!("{verb:<6}  {subject}: {detail}"))
}

fn refuse(file: &Path, faults: &[Fault]) -> anyhow::Error {
    for Fault { line, cause } in faults.iter().take(FAULTS_SHOWN) {
        note(format_args!("{file:?}, line {line}: {cause}"));
    }
    anyhow!("nothing was changed: the file has {} fault(s)", faults.len())
}
