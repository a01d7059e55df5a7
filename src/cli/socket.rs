//! Finds the running broker's admin socket, and asks it.

use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, ensure};
use serde::de::DeserializeOwned;

use super::output;
use crate::client::Client;
use crate::config::Config;
use crate::node::access::{Edit, Edited};
use crate::node::admin::{self, Request, SOCKET_NAME};
use crate::node::status::{Scope, Status};

const PACKAGED: &str = "/run/weirlog/admin.sock";
pub const PACKAGED_DATA: &str = "/var/lib/weirlog";

#[derive(Clone, clap::Args)]
pub struct Socket {
    /// The broker's admin socket [default: weirlog-data/admin.sock if it exists, else /run/weirlog/admin.sock]
    #[arg(long, value_name = "PATH")]
    pub socket: Option<PathBuf>,
}

/// The flags of the commands for users, ACLs and quotas.
#[derive(clap::Args)]
pub struct Asking {
    #[command(flatten)]
    pub socket: Socket,
    /// Print the result as JSON
    #[arg(long)]
    pub json: bool,
}

impl Asking {
    pub fn edit(&self, edit: Edit) -> anyhow::Result<Edited> {
        self.socket.ask(&Request::Edit { edit })
    }

    pub fn tell(&self, value: &serde_json::Value, words: String) -> anyhow::Result<()> {
        if self.json { output::json(value) } else { output::line(words) }
    }
}

impl Socket {
    pub fn path(&self) -> PathBuf {
        let local = Config::default().storage.dirs[0].join(SOCKET_NAME);
        let is_packaged = !local.exists() && Path::new(PACKAGED).parent().is_some_and(Path::exists);
        self.socket.clone().unwrap_or(if is_packaged { PACKAGED.into() } else { local })
    }

    /// Where the broker of this socket keeps its data, as far as the path tells.
    pub fn data_dir(&self) -> Option<PathBuf> {
        let path = std::path::absolute(self.path()).ok()?;
        if path == Path::new(PACKAGED) {
            Some(PACKAGED_DATA.into())
        } else {
            path.parent().map(Into::into)
        }
    }

    pub fn ask<T: DeserializeOwned>(&self, request: &Request) -> anyhow::Result<T> {
        let path = self.path();
        let answer = admin::ask(&path, request).map_err(|error| match error.kind() {
            std::io::ErrorKind::PermissionDenied => {
                anyhow!("run as the broker's user, or join its group")
            }
            _ => error.into(),
        });
        let answer = answer.with_context(|| {
            format!("no broker answers on {path:?} (--socket names another path)")
        })?;
        answer.map_err(|refusal| anyhow!(refusal))
    }

    /// Fails unless the socket's broker is the one that `client` reached at `address`.
    pub async fn check_cluster(&self, client: &mut Client, address: &str) -> anyhow::Result<()> {
        let status: Status = self.ask(&Request::Status { scope: Scope::brief() })?;
        ensure!(
            client.cluster().await?.cluster_id.as_deref() == Some(&status.cluster_id),
            "{:?} belongs to another cluster than {address}",
            self.path()
        );
        Ok(())
    }
}
