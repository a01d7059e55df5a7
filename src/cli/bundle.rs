//! `weirlog status --bundle`: all that someone far away needs to judge a node, in one file.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, bail};
use flate2::write::GzEncoder;
use serde::Serialize;

use super::socket::Socket;
use super::{doctor, note, output};
use crate::config::{Config, Overrides, keys};
use crate::node::admin::Request;
use crate::node::history::{self, Point};
use crate::node::status::{Advice, Scope, Status};
use crate::stats::{Event, without_quotations};
use crate::text::Escaped;

/// More than a history ever has.
const HISTORY_BYTES_MAX: u64 = 16 << 20;

type Part = anyhow::Result<Vec<u8>>;

/// A broker that does not answer leaves what can be read from `data_dir`.
pub fn write(
    path: Option<PathBuf>,
    socket: &Socket,
    data_dir: Option<&Path>,
) -> anyhow::Result<()> {
    let now = jiff::Timestamp::now();
    let name = format!("weirlog-bundle-{}", now.strftime("%Y%m%dT%H%M%SZ"));
    let path = path.unwrap_or_default();
    let is_dir = path.as_os_str().is_empty() || path.is_dir();
    let path = if is_dir { path.join(format!("{name}.tar.gz")) } else { path };
    let dir = data_dir.map(Path::to_owned).or_else(|| socket.data_dir());
    let (status, history) = (status(socket), history(socket, dir.as_deref()));
    if let (Err(unasked), Err(unread)) = (&status, &history) {
        bail!("{unasked:#}, and {unread:#}");
    }
    let parts = [
        ("status.json", status),
        ("history.json", history),
        ("config.toml", config(socket, dir.as_deref())),
        ("doctor.json", report(socket, dir.as_deref())),
    ];
    let file = File::options().write(true).create_new(true).mode(0o600).open(&path);
    let file = file.with_context(|| format!("cannot create {path:?}"))?;
    pack(file, &name, now.as_second() as u64, parts)
        .inspect_err(|_| drop(std::fs::remove_file(&path)))
        .with_context(|| format!("cannot write {path:?}"))?;
    output::line(Escaped(path.as_os_str().as_encoded_bytes()).to_string())
}

fn pack(file: File, dir: &str, time: u64, parts: [(&str, Part); 4]) -> io::Result<()> {
    let mut archive = tar::Builder::new(GzEncoder::new(file, Default::default()));
    for (name, part) in parts {
        let (name, bytes) = part.map(|bytes| (name.to_owned(), bytes)).unwrap_or_else(|error| {
            note(format_args!("weirlog: the bundle has no {name}: {error:#}"));
            (format!("{name}.missing"), format!("{error:#}\n").into())
        });
        let mut header = tar::Header::new_ustar();
        header.set_size(bytes.len() as u64);
        header.set_mode(0o600);
        header.set_mtime(time);
        header.set_uid(0);
        header.set_gid(0);
        archive.append_data(&mut header, format!("{dir}/{name}"), &*bytes)?;
    }
    archive.into_inner()?.finish().map(drop)
}

fn json(value: &impl Serialize) -> Part {
    Ok(serde_json::to_vec_pretty(value)?)
}

fn censor_events(events: &mut [Event]) {
    events.iter_mut().for_each(|event| event.message = event.kind.shareable(&event.message).into());
}

fn censor_advice(advice: &mut [Advice]) {
    advice.iter_mut().for_each(|advice| advice.evidence = advice.shareable_evidence());
}

fn status(socket: &Socket) -> Part {
    let mut status: Status = socket.ask(&Request::Status { scope: Scope::everything() })?;
    censor_events(&mut status.events);
    censor_advice(&mut status.advice);
    status.config.error = status.config.error.map(|error| without_quotations(&error).into());
    for refusal in status.clients.iter_mut().flat_map(|client| &mut client.usage.last_refusal) {
        *refusal = without_quotations(refusal).into();
    }
    json(&status)
}

fn history(socket: &Socket, dir: Option<&Path>) -> Part {
    let from_file = |_| -> anyhow::Result<_> {
        let dir = dir.context("no data directory is known (--data-dir names one)")?;
        let (path, mut bytes) = (dir.join(history::FILE_NAME), Vec::new());
        File::open(&path)
            .and_then(|file| file.take(HISTORY_BYTES_MAX).read_to_end(&mut bytes))
            .with_context(|| format!("cannot read {path:?}"))?;
        Ok(history::points_in(&bytes))
    };
    let mut points: Vec<Point> = socket.ask(&Request::History).or_else(from_file)?;
    points.iter_mut().for_each(|point| censor_events(&mut point.events));
    json(&points)
}

/// The settings, and never the file itself: its comments may hold anything.
fn config(socket: &Socket, dir: Option<&Path>) -> Part {
    let from_file = |unasked| -> anyhow::Result<String> {
        let kept = dir.map(|dir| dir.join(crate::node::LAST_APPLIED));
        let mut files = kept.into_iter().chain([super::config::PACKAGED.into()]);
        let file = files.find(|file| file.exists()).ok_or(unasked)?;
        let config = Config::load(Some(&file), &Overrides::default())
            .map_err(|error| anyhow!("{}", without_quotations(&error.to_string())))?;
        Ok(format!("# From {file:?}, without the command line's flags.\n{}", keys::show(&config)))
    };
    Ok(socket.ask(&Request::Config).or_else(from_file)?.into())
}

fn report(socket: &Socket, dir: Option<&Path>) -> Part {
    let (socket, data_dir) = (socket.clone(), dir.map(Path::to_owned));
    let mut report = doctor::examine(&doctor::Args { socket, data_dir, json: true })?;
    censor_advice(&mut report.advice);
    json(&report)
}
