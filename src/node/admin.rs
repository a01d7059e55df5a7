//! The admin socket, from both ends. A client sends one line of JSON and reads one back.

use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::task::JoinSet;
use uuid::Uuid;

use super::reload::Trigger;
use super::status::Scope;
use super::{Node, NodeError};
use crate::broker::Broker;
use crate::config::keys;

pub const SOCKET_NAME: &str = "admin.sock";

const REQUEST_BYTES_MAX: u64 = 64 << 10;
const CLIENTS_MAX: usize = 32;
const EXCHANGE_TIME_MAX: Duration = Duration::from_secs(10);

#[derive(Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "snake_case")]
pub enum Request {
    /// Answered by a [`super::status::Status`].
    Status { scope: Scope },
    /// Answered by the settings in effect, as the text of a config file.
    Config,
    /// Answered by a list of [`super::Change`]. Only root and the broker's own user may ask.
    Reload,
    /// Answered by a list of [`crate::group::GroupReport`], of one group or of all.
    Groups { only: Option<String> },
    /// Answered at once, by an id. Only root and the broker's own user may ask.
    Compact { topic: String },
    /// Answered by a [`super::compactions::State`].
    Compaction { id: Uuid },
}

/// Asks the node that listens on `socket`. It blocks. The inner error is the node's refusal.
pub fn ask<T: DeserializeOwned>(socket: &Path, request: &Request) -> io::Result<Result<T, String>> {
    let mut stream = with_short_path(socket, |path| net::UnixStream::connect(path))?;
    stream.set_read_timeout(Some(EXCHANGE_TIME_MAX))?;
    writeln!(stream, "{}", serde_json::to_string(request)?)?;
    Ok(serde_json::from_str(&io::read_to_string(stream)?)?)
}

/// A socket's address holds only 108 bytes, which a deep data directory exceeds.
fn with_short_path<T>(path: &Path, open: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    match (path.parent(), path.file_name()) {
        (Some(parent), Some(name)) if net::SocketAddr::from_pathname(path).is_err() => {
            let directory = std::fs::File::open(parent)?;
            open(&Path::new("/proc/self/fd").join(directory.as_raw_fd().to_string()).join(name))
        }
        _ => open(path),
    }
}

/// Removes its file when dropped.
pub(super) struct Socket {
    path: PathBuf,
    listener: UnixListener,
}

impl Socket {
    pub fn bind(path: PathBuf) -> Result<Socket, NodeError> {
        let bind = |short: &Path| {
            // A socket that nobody answers was left by a crash.
            let is_socket =
                path.symlink_metadata().is_ok_and(|found| found.file_type().is_socket());
            if is_socket && net::UnixStream::connect(short).is_err() {
                std::fs::remove_file(&path)?;
            }
            let listener = UnixListener::bind(short)?;
            // The broker's group may look, and only that.
            std::fs::set_permissions(&path, PermissionsExt::from_mode(0o660))?;
            Ok(listener)
        };
        match with_short_path(&path, bind) {
            Ok(listener) => Ok(Socket { path, listener }),
            Err(error) => Err(NodeError::Socket(path, error)),
        }
    }

    pub async fn serve(self, node: Rc<Node>) {
        let mut clients = JoinSet::new();
        loop {
            tokio::select! {
                accepted = self.listener.accept(), if clients.len() < CLIENTS_MAX => match accepted {
                    Ok((stream, _)) => {
                        clients.spawn_local(tokio::time::timeout(EXCHANGE_TIME_MAX, answer(stream, node.clone())));
                    }
                    Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
                },
                Some(_) = clients.join_next() => {}
            }
        }
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.path);
    }
}

async fn answer(mut stream: UnixStream, node: Rc<Node>) -> io::Result<()> {
    let mut line = String::new();
    tokio::io::BufReader::new((&mut stream).take(REQUEST_BYTES_MAX)).read_line(&mut line).await?;
    let may_change = [0, rustix::process::geteuid().as_raw()].contains(&stream.peer_cred()?.uid());
    let reply = match serde_json::from_str(&line) {
        Ok(Request::Status { scope }) => Ok(to_raw_value(&node.status(&scope).await)?),
        Ok(Request::Config) => Ok(to_raw_value(&keys::show(&node.shared.config.load()))?),
        Ok(Request::Reload) if !may_change => {
            Err("only root and the broker's own user may reload it".into())
        }
        Ok(Request::Reload) => {
            // A reload runs to its end, whatever becomes of this client.
            let reload = tokio::task::spawn_local(async move { node.reload(Trigger::Asked).await });
            match reload.await? {
                Ok(changes) => Ok(to_raw_value(&changes)?),
                Err(error) => Err(format!("nothing changed: {error}")),
            }
        }
        Ok(Request::Groups { only }) => {
            let report = async |broker: Rc<Broker>| broker.report_groups(only).await;
            match node.shared.send(0, report).await.await.map_err(io::Error::other)? {
                Ok(reports) => Ok(to_raw_value(&reports)?),
                Err(error) => Err(error.to_string()),
            }
        }
        Ok(Request::Compact { .. }) if !may_change => {
            Err("only root and the broker's own user may compact a topic".into())
        }
        Ok(Request::Compact { topic }) => encoded(node.start_compaction(&topic))?,
        Ok(Request::Compaction { id }) => encoded(node.compaction(id).await)?,
        Err(error) => Err(format!("the request is not understood: {error}")),
    };
    stream.write_all(format!("{}\n", serde_json::to_string(&reply)?).as_bytes()).await
}

fn encoded(answer: Result<impl Serialize, String>) -> io::Result<Result<Box<RawValue>, String>> {
    Ok(match answer {
        Ok(value) => Ok(to_raw_value(&value)?),
        Err(refusal) => Err(refusal),
    })
}
