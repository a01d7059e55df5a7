//! The broker's end of the admin socket: where it lies, and one exchange with each client.

use std::io;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::mpsc;
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::{sleep, timeout};

use super::NodeError;
use super::admin::{Answer, EXCHANGE_TIME_MAX, Request, SOCKET_NAME, with_short_path};

pub(super) const REQUEST_BYTES_MAX: u64 = 64 << 10;
/// Only those who may apply a file can send this much.
pub(super) const MANIFEST_BYTES_MAX: u64 = 256 << 20;
const CLIENTS_MAX: usize = 32;
const PAUSE: Duration = Duration::from_millis(100);
const REMOVAL_TIME_MAX: Duration = Duration::from_millis(250);

pub(super) trait Clerk: 'static {
    async fn answer(self: Rc<Self>, request: Request) -> Answer;
}

pub(super) struct Desk {
    /// From `--socket`. Without it the socket lies in a data directory.
    named: Option<PathBuf>,
    socket: Option<(UnixListener, SocketFile)>,
    clients: JoinSet<io::Result<()>>,
}

/// Removed when dropped.
struct SocketFile(PathBuf);

impl Drop for SocketFile {
    fn drop(&mut self) {
        // Its disk may hang.
        let ((done, removal), path) = (mpsc::channel(), self.0.clone());
        let _ = std::thread::Builder::new().spawn(move || done.send(std::fs::remove_file(path)));
        let _ = removal.recv_timeout(REMOVAL_TIME_MAX);
    }
}

impl Desk {
    pub fn new(named: Option<PathBuf>) -> Desk {
        Desk { named, socket: None, clients: JoinSet::new() }
    }

    /// Whether the socket lies in this data directory for want of `--socket`.
    pub fn lies_in(&self, dir: &Path) -> bool {
        let is_there = |(_, file): &(_, SocketFile)| file.0.parent() == Some(dir);
        self.named.is_none() && self.socket.as_ref().is_some_and(is_there)
    }

    /// Makes the socket, unless it is there already. `home` is a data directory that is in use.
    pub async fn open(&mut self, home: Option<&Path>) -> Result<(), NodeError> {
        let wanted = self.named.clone().or(home.map(|dir| dir.join(SOCKET_NAME)));
        let is_new = |path: &PathBuf| self.socket.as_ref().is_none_or(|(_, file)| file.0 != *path);
        let Some(path) = wanted.filter(is_new) else { return Ok(()) };
        let target = path.clone();
        let bound = async {
            let binding = timeout(EXCHANGE_TIME_MAX, spawn_blocking(move || bind(&target)));
            UnixListener::from_std(binding.await???)
        };
        let listener = bound.await.map_err(|error| NodeError::Socket(path.clone(), error))?;
        self.socket = Some((listener, SocketFile(path)));
        Ok(())
    }

    /// Answers clients until `work` ends. Exchanges that have begun by then go on.
    pub async fn serve_during<T>(
        &mut self,
        clerk: &Rc<impl Clerk>,
        work: impl Future<Output = T>,
    ) -> T {
        let Some((listener, _)) = &self.socket else { return work.await };
        let mut work = std::pin::pin!(work);
        loop {
            tokio::select! {
                done = &mut work => return done,
                accepted = listener.accept(), if self.clients.len() < CLIENTS_MAX => match accepted {
                    Ok((stream, _)) => drop(self.clients.spawn_local(exchange(stream, clerk.clone()))),
                    Err(_) => sleep(PAUSE).await,
                },
                Some(_) = self.clients.join_next() => {}
            }
        }
    }

    /// Gives the exchanges that have begun a moment to end.
    pub async fn finish(&mut self) {
        let all = async { while self.clients.join_next().await.is_some() {} };
        let _ = timeout(PAUSE, all).await;
    }
}

fn bind(path: &Path) -> io::Result<net::UnixListener> {
    with_short_path(path, |short| {
        // A socket that nobody answers was left by a crash.
        let is_socket = path.symlink_metadata().is_ok_and(|found| found.file_type().is_socket());
        if is_socket && net::UnixStream::connect(short).is_err() {
            std::fs::remove_file(path)?;
        }
        let listener = net::UnixListener::bind(short)?;
        // The broker's group may look, and only that.
        std::fs::set_permissions(path, PermissionsExt::from_mode(0o660))?;
        listener.set_nonblocking(true).map(|()| listener)
    })
}

async fn exchange(mut stream: UnixStream, clerk: Rc<impl Clerk>) -> io::Result<()> {
    let (mut line, user) = (String::new(), stream.peer_cred()?.uid());
    let is_privileged = [0, rustix::process::geteuid().as_raw()].contains(&user);
    let most = if is_privileged { MANIFEST_BYTES_MAX } else { REQUEST_BYTES_MAX };
    let mut reader = BufReader::new((&mut stream).take(most));
    timeout(EXCHANGE_TIME_MAX, reader.read_line(&mut line)).await??;
    let reply = match serde_json::from_str::<Request>(&line) {
        Ok(request) => match request.privilege().filter(|_| !is_privileged) {
            Some(deed) => Err(format!("only root and the broker's own user may {deed}")),
            None => timeout(request.patience(), clerk.answer(request)).await?,
        },
        Err(_) if !is_privileged && line.len() as u64 == most => {
            Err("only root and the broker's own user may send a request this large".into())
        }
        Err(error) => Err(format!("the request is not understood: {error}")),
    };
    let reply = format!("{}\n", serde_json::to_string(&reply)?);
    timeout(EXCHANGE_TIME_MAX, stream.write_all(reply.as_bytes())).await?
}
