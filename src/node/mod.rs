//! Starts, wires, reloads and stops everything. The main thread accepts connections, watches the
//! node and answers the admin socket; the shards do the rest.

pub mod admin;
pub mod advisor;
pub mod compactions;
mod host;
mod listen;
mod logging;
mod metrics;
mod mount_note;
mod reload;
mod settings;
mod shards;
pub mod status;
mod systemd;
mod ticks;

use std::cell::RefCell;
use std::io;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::Mutex;
use tokio::task::{JoinSet, LocalSet};

use crate::broker::{self, AppendError, Broker, Shared};
use crate::config::Config;
use crate::disk::{FileSystem, RealFileSystem};
use crate::log::{Clock, Tuning, Wall};
use crate::stats::{EventKind, Stats};
use reload::FileWatch;
use settings::Settings;
use shards::Shards;

pub use logging::journal_priority;
pub use reload::Change;
pub use settings::Source;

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
    compactions: compactions::Jobs,
    settings: RefCell<Settings>,
    reloading: Mutex<()>,
    log_level: logging::Level,
}

/// Serves until SIGTERM or SIGINT. `ready` is called with the addresses once clients can connect.
pub fn run(
    source: Source,
    socket: Option<PathBuf>,
    ready: impl FnOnce(&[SocketAddr]),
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
    ready: impl FnOnce(&[SocketAddr]),
) -> Result<(), NodeError> {
    let handle = |kind| signal(kind).map_err(NodeError::Host);
    let mut stop_signals = [handle(SignalKind::terminate())?, handle(SignalKind::interrupt())?];
    // The watch begins before the file is read, so that no save falls between the two.
    let (hangup, watch) =
        (handle(SignalKind::hangup())?, source.file.as_deref().map(FileWatch::new));
    let ticks = ticks::Ticks::every(status::SAMPLE_PERIOD).map_err(NodeError::Host)?;
    let (node, shards, admin) = Node::start(Settings::at_start(source)?, socket, log)?;
    node.keep_applied().await;
    let mut tasks = JoinSet::new();
    tasks.spawn_local(admin.serve(node.clone()));
    tasks.spawn_local(node.clone().watch(ticks));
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
    ready(&node.doors.addresses());

    either(&mut stop_signals).await;
    systemd::stopping();
    tasks.shutdown().await;
    node.doors.close_all().await;
    tokio::select! {
        stopped = node.stop(shards) => stopped,
        () = either(&mut stop_signals) => Err(NodeError::Unclean("asked twice to stop".into())),
        () = tokio::time::sleep(STOP_TIME_MAX) => Err(NodeError::Unclean("the disk does not answer".into())),
    }
}

async fn either([first, second]: &mut [Signal; 2]) {
    tokio::select! { _ = first.recv() => {}, _ = second.recv() => {} }
}

struct RealMounts;

impl broker::Mounts for RealMounts {
    fn open(&self, path: &Path, create: bool) -> io::Result<Arc<dyn FileSystem>> {
        Ok(Arc::new(if create {
            RealFileSystem::open(path)?
        } else {
            RealFileSystem::open_existing(path, true)?
        }))
    }

    fn tuning(&self, fs: &dyn FileSystem, config: &Config, shards: usize) -> io::Result<Tuning> {
        Ok(Tuning::new(fs.space()?.total, config.limits.memory / config.storage.dirs.len(), shards))
    }
}

impl Node {
    /// Recovers the disk and starts the shards. It blocks.
    fn start(
        mut settings: Settings,
        socket: Option<PathBuf>,
        log: &logging::Log,
    ) -> Result<(Rc<Node>, Shards, admin::Socket), NodeError> {
        let sockets = listen::bind_all(&settings.applied.config).or_else(|error| {
            settings.fall_back(error)?;
            listen::bind_all(&settings.applied.config)
        })?;
        let (started, mut config) = (Instant::now(), settings.applied.config.clone());
        log.level.set(config.log_level);
        let cores = host::cores().map_err(NodeError::Host)?;
        let shard_count = config.shards.unwrap_or_else(|| host::usable_core_count(&cores));
        let stats = (0..shard_count).map(|_| Arc::new(Stats::new(Some(log.sender())))).collect();
        let lowered = host::fit_descriptors(&mut config.limits, shard_count);
        let (dir, choice) = (config.storage.dirs[0].clone(), config.storage.io);
        let note = settings.source.mount_note.as_deref();
        note.map_or(Ok(()), |note| mount_note::check(note, &dir))?;
        let mounts: Arc<dyn broker::Mounts> = Arc::new(RealMounts);
        let survey = broker::survey(&mounts, &config, &[])?;
        let socket = socket.unwrap_or_else(|| dir.join(admin::SOCKET_NAME));
        let (shared, seeds) = broker::boot(config, mounts, survey, Clock::new(Wall::now), stats)?;
        let unnoted = note.and_then(|note| mount_note::keep(note, &dir).err());
        let admin = admin::Socket::bind(socket)?;
        let shards = Shards::start(seeds, &cores, choice, &shared.stats[0])?;
        let node = Rc::new(Node {
            monitor: status::Monitor::new(&shared, shards.threads.clone()),
            shared,
            uses_uring: shards.use_uring,
            uring_refusal: shards.uring_refusal.clone(),
            started,
            doors: listen::Doors::default(),
            compactions: compactions::Jobs::default(),
            settings: RefCell::new(settings),
            reloading: Mutex::new(()),
            log_level: log.level.clone(),
        });
        node.doors.accept_on(&node, sockets);
        lowered.inspect(|message| node.report(message));
        if let Some(error) = unnoted {
            node.report(format_args!("cannot note which mount the data is on: {error}"));
        }
        node.settings.borrow().error.iter().for_each(|error| node.report_bad_config(error));
        node.report(format_args!("serving with {shard_count} shard(s), on {}", node.io_name()));
        Ok((node, shards, admin))
    }

    fn io_name(&self) -> &'static str {
        if self.uses_uring { "io_uring" } else { "threads" }
    }

    fn report(&self, message: impl std::fmt::Display) {
        self.shared.stats[0].report(EventKind::Node, message);
    }

    async fn stop(&self, shards: Shards) -> Result<(), NodeError> {
        let stop = async |broker: Rc<Broker>| broker.shard.stop().await;
        for stopped in self.shared.ask_each_shard(stop).await {
            let saved = stopped.map_or(Err(AppendError::Stopping), |disks| {
                disks.into_iter().try_for_each(|(_, saved)| saved)
            });
            saved.map_err(|error| NodeError::Unclean(error.to_string()))?;
        }
        shards.join().await;
        for store in self.shared.stores() {
            store.close().map_err(|error| NodeError::Unclean(error.to_string()))?;
        }
        self.report("stopped");
        Ok(())
    }
}
