//! Starts, wires, reloads and stops everything. The main thread accepts connections, watches the
//! node and answers the admin socket; the shards do the rest.

pub mod access;
pub mod admin;
pub mod advisor;
pub mod backups;
mod bulletin;
mod certificates;
pub mod compactions;
mod datagrams;
mod desk;
mod directories;
pub mod disks;
mod file_watch;
pub mod history;
mod home;
mod host;
mod listen;
mod logging;
mod metrics;
mod mount_note;
mod places;
mod reload;
mod settings;
mod shards;
mod start;
pub mod status;
mod stop;
mod systemd;
mod ticks;
mod waiting;

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::Mutex;
use tokio::task::{JoinSet, LocalSet};

use crate::broker::{self, Shared};
use crate::stats::EventKind;
use desk::Desk;
use file_watch::FileWatch;
use settings::Settings;
use start::Start;

pub use logging::journal_priority;
pub use reload::Change;
pub use settings::{LAST_APPLIED, Source};

/// How long a stop waits for the disk. What was acknowledged is safe either way.
const STOP_TIME_MAX: Duration = Duration::from_secs(60);

/// Each displays as one sentence.
#[derive(Debug, thiserror::Error)]
pub enum NodeError {
    #[error("{0}")]
    Config(String),
    #[error("cannot listen on {0}: another program is using that port")]
    PortTaken(SocketAddr),
    #[error("cannot listen on {0}: {1}")]
    Listen(SocketAddr, io::Error),
    #[error(transparent)]
    Tls(#[from] crate::door::TlsError),
    #[error(transparent)]
    Boot(#[from] broker::BootError),
    #[error(
        "{mount_point:?} is not mounted, and the data directory {data_dir:?} was on it; \
         if that is meant, delete {note:?}"
    )]
    NotMounted { data_dir: PathBuf, mount_point: PathBuf, note: PathBuf },
    #[error("cannot read which mount the data was on from {0:?}: {1}")]
    MountNote(PathBuf, io::Error),
    #[error("cannot make the admin socket {0:?}: {1}")]
    Socket(PathBuf, io::Error),
    #[error("io_uring is refused here ({0}); set storage.io to \"auto\" or \"threads\"")]
    Uring(io::Error),
    #[error(
        "the data moved from {from:?} to {to:?}; set storage.dirs to that, or to go back delete {note:?}"
    )]
    MovedAway { from: PathBuf, to: PathBuf, note: PathBuf },
    #[error("cannot start: {0}")]
    Host(io::Error),
    #[error(
        "stopped without a last checkpoint ({0}); the next start recovers all that was acknowledged"
    )]
    Unclean(String),
}

/// What the main thread's tasks share.
struct Node {
    shared: Arc<Shared>,
    uses_uring: bool,
    uring_refusal: Option<String>,
    started: Instant,
    doors: listen::Doors,
    monitor: status::Monitor,
    history: history::History,
    compactions: compactions::Jobs,
    backups: backups::Leases,
    uplinks: crate::uplink::Uplinks,
    /// As of the last look at the certificates.
    exposed_keys: RefCell<BTreeSet<PathBuf>>,
    settings: RefCell<Settings>,
    reloading: Mutex<()>,
    log_level: logging::Level,
}

/// Serves until SIGTERM or SIGINT. Once clients can connect, `ready` is called with the addresses for
/// Kafka's protocol, and with words on each other protocol.
pub fn run(
    source: Source,
    socket: Option<PathBuf>,
    ready: impl FnOnce(&[SocketAddr], &[String]),
) -> Result<(), NodeError> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .map_err(NodeError::Host)?;
    let log = logging::Log::start();
    systemd::starting();
    let result = LocalSet::new().block_on(&runtime, serve(source, socket, &log, ready));
    // A read of the config file may hang with its file system.
    runtime.shutdown_background();
    result.inspect_err(systemd::failed)
}

async fn serve(
    source: Source,
    socket: Option<PathBuf>,
    log: &logging::Log,
    ready: impl FnOnce(&[SocketAddr], &[String]),
) -> Result<(), NodeError> {
    let handle = |kind| signal(kind).map_err(NodeError::Host);
    let mut stop_signals = [handle(SignalKind::terminate())?, handle(SignalKind::interrupt())?];
    // The watch begins before the file is read, so that no save falls between the two.
    let (hangup, watch) =
        (handle(SignalKind::hangup())?, source.file.as_deref().map(FileWatch::new));
    let ticks = ticks::Ticks::every(status::SAMPLE_PERIOD).map_err(NodeError::Host)?;
    let (start, mut desk) = (Start::new(Settings::at_start(source)?, log), Desk::new(socket));
    let Some((node, shards)) = start.run(&mut desk, either(&mut stop_signals)).await? else {
        return Ok(());
    };
    node.uplinks.follow(&node.shared);
    drop(node.backups.release_others(&node.shared));
    node.keep_applied().await;
    let mut tasks = JoinSet::new();
    tasks.spawn_local(node.clone().serve_desk(desk));
    tasks.spawn_local(node.clone().watch(ticks));
    tasks.spawn_local(node.clone().read_history());
    tasks.spawn_local(node.clone().issue_bulletins());
    tasks.spawn_local(node.clone().follow_certificates());
    tasks.spawn_local(node.clone().reload_on_hangup(hangup));
    match watch {
        Some(Ok(watch)) => drop(tasks.spawn_local(node.clone().reload_on_save(watch))),
        Some(Err(error)) => {
            node.report(format_args!("saving the config file will not apply it: {error}"))
        }
        None => {}
    }
    node.notify_ready();
    tasks.spawn_local(node.clone().feed_watchdog());
    ready(&node.doors.addresses(), &node.doors.describe_others());

    either(&mut stop_signals).await;
    systemd::stopping();
    tasks.shutdown().await;
    node.doors.close_all().await;
    tokio::join!(node.uplinks.stop(), node.close_history());
    tokio::select! {
        stopped = node.stop(shards) => stopped,
        () = either(&mut stop_signals) => Err(NodeError::Unclean("asked twice to stop".into())),
        () = tokio::time::sleep(STOP_TIME_MAX) => Err(NodeError::Unclean("the disk does not answer".into())),
    }
}

async fn either([first, second]: &mut [Signal; 2]) {
    tokio::select! { _ = first.recv() => {}, _ = second.recv() => {} }
}

impl Node {
    fn io_name(&self) -> &'static str {
        if self.uses_uring { "io_uring" } else { "threads" }
    }

    fn report(&self, message: impl std::fmt::Display) {
        self.report_as(EventKind::Node, message);
    }

    /// The main thread has no events of its own, and adds to those of the first shard.
    fn report_as(&self, kind: EventKind, message: impl std::fmt::Display) {
        self.shared.stats[0].report(kind, message);
    }
}
