//! Starts, wires and stops everything. The main thread accepts connections and answers the admin
//! socket; the shards do the rest.

pub mod admin;
mod host;
mod listen;
mod logging;
mod shards;
mod status;

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinSet;

use crate::broker::{self, AppendError, Broker, Shared};
use crate::config::Config;
use crate::disk::{FileSystem, RealFileSystem};
use crate::log::{StartError, Tuning};
use crate::stats::{EventKind, Stats};
use shards::Shards;

pub use status::Status;

/// How long a stop waits for the disk. What was acknowledged is safe either way.
const STOP_TIME_MAX: Duration = Duration::from_secs(60);

/// Each displays as one sentence.
#[derive(Debug, thiserror::Error)]
pub enum NodeError {
    #[error("cannot listen on {0}: another program is using that port")]
    PortTaken(SocketAddr),
    #[error("cannot listen on {0}: {1}")]
    Listen(SocketAddr, io::Error),
    #[error("the data directory {0:?} is in use by another weirlog")]
    Locked(PathBuf),
    #[error("cannot use the data directory {0:?}: {1}")]
    Data(PathBuf, StartError),
    #[error("cannot make the admin socket {0:?}: {1}")]
    Socket(PathBuf, io::Error),
    #[error("io_uring is refused here ({0}); set storage.io to \"auto\" or \"threads\"")]
    Uring(io::Error),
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
    addresses: Vec<SocketAddr>,
    started: Instant,
}

/// Serves until SIGTERM or SIGINT. `ready` is called with the addresses once clients can connect.
pub fn run(
    mut config: Config,
    socket: Option<PathBuf>,
    ready: impl FnOnce(&[SocketAddr]),
) -> Result<(), NodeError> {
    let (started, log) = (Instant::now(), logging::Log::start());
    let cores = host::cores().map_err(NodeError::Host)?;
    let shard_count = config.shards.unwrap_or_else(|| host::usable_core_count(&cores));
    let stats: Vec<_> =
        (0..shard_count).map(|_| Arc::new(Stats::new(Some(log.sender())))).collect();
    let lowered = host::fit_descriptors(&mut config.limits, shard_count);
    let dir = config.storage.dirs[0].clone();
    let listeners = listen::bind(&config.listeners)?;
    let (fs, tuning) = open_data_dir(&dir, &config, shard_count)?;
    let (choice, socket) =
        (config.storage.io, socket.unwrap_or_else(|| dir.join(admin::SOCKET_NAME)));

    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    runtime.map_err(NodeError::Host)?.block_on(tokio::task::LocalSet::new().run_until(async {
        let signals = [SignalKind::terminate(), SignalKind::interrupt()].map(signal);
        let [Ok(mut terminate), Ok(mut interrupt)] = signals else {
            return Err(NodeError::Host(io::Error::other("signals cannot be handled")));
        };
        let mut stop_asked = async || tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} };
        let (shared, seeds) =
            broker::boot(config, fs, tuning, stats).map_err(|error| NodeError::Data(dir, error))?;
        let admin = admin::Socket::bind(socket)?;
        let shards = Shards::start(seeds, &cores, choice, &shared.stats[0])?;
        let addresses = listeners.iter().map(|listener| listener.address).collect();
        let node = Rc::new(Node { shared, uses_uring: shards.use_uring, addresses, started });
        let mut doors = JoinSet::new();
        listen::accept_all(listeners, &node, &mut doors)?;
        doors.spawn_local(admin.serve(node.clone()));
        lowered.inspect(|message| node.report(message));
        let io = node.io_name();
        node.report(format_args!("serving with {shard_count} shard(s), on {io}"));
        ready(&node.addresses);

        stop_asked().await;
        doors.shutdown().await;
        tokio::select! {
            stopped = node.stop(shards) => stopped,
            () = stop_asked() => Err(NodeError::Unclean("asked twice to stop".into())),
            () = tokio::time::sleep(STOP_TIME_MAX) => Err(NodeError::Unclean("the disk does not answer".into())),
        }
    }))
}

fn open_data_dir(
    dir: &Path,
    config: &Config,
    shards: usize,
) -> Result<(Arc<dyn FileSystem>, Tuning), NodeError> {
    let explain = |error: io::Error| match error.kind() {
        ErrorKind::WouldBlock => NodeError::Locked(dir.into()),
        ErrorKind::AlreadyExists => {
            NodeError::Data(dir.into(), io::Error::other("it is a file").into())
        }
        _ => NodeError::Data(dir.into(), error.into()),
    };
    let fs = RealFileSystem::open(dir).map_err(explain)?;
    let tuning = Tuning::new(fs.capacity().map_err(explain)?, config.limits.memory, shards);
    Ok((Arc::new(fs), tuning))
}

impl Node {
    fn io_name(&self) -> &'static str {
        if self.uses_uring { "io_uring" } else { "threads" }
    }

    fn report(&self, message: impl std::fmt::Display) {
        self.shared.stats[0].report(EventKind::Node, message);
    }

    async fn stop(&self, shards: Shards) -> Result<(), NodeError> {
        let mut replies = Vec::new();
        for shard in 0..self.shared.shard_count() as u16 {
            replies.push(
                self.shared.send(shard, async |broker: Rc<Broker>| broker.shard.stop().await).await,
            );
        }
        for reply in replies {
            let stopped = reply.await.unwrap_or(Err(AppendError::Stopping));
            stopped.map_err(|error| NodeError::Unclean(error.to_string()))?;
        }
        shards.join().await;
        for store in &self.shared.stores {
            store.close().map_err(|error| NodeError::Unclean(error.to_string()))?;
        }
        self.report("stopped");
        Ok(())
    }
}
