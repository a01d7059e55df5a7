//! What can be asked over the admin socket. A client sends one line of JSON and reads one back.

use std::io::{self, BufRead, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};
use uuid::Uuid;

use super::Node;
use super::access::Edit;
use super::desk::{Clerk, MANIFEST_BYTES_MAX, REQUEST_BYTES_MAX};
use super::reload::Trigger;
use super::status::Scope;
use crate::auth::Filter;
use crate::broker::{Broker, Consent, Order};
use crate::config::keys;
use crate::provision::Manifest;

pub const SOCKET_NAME: &str = "admin.sock";

pub(super) const EXCHANGE_TIME_MAX: Duration = Duration::from_secs(10);
/// An order may wait for checkpoints, and for a new disk's first files.
const ORDER_TIME_MAX: Duration = Duration::from_secs(300);

#[derive(Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "snake_case")]
pub enum Request {
    /// Answered by a [`super::status::Status`].
    Status { scope: Scope },
    /// Answered by a list of [`super::history::Point`], oldest first.
    History,
    /// Answered by the settings in effect, as the text of a config file.
    Config,
    /// Answered by a list of [`super::Change`].
    Reload,
    /// Answered by a list of [`crate::group::GroupReport`], of one group or of all.
    Groups { only: Option<String> },
    /// Answered at once, by an id.
    Compact { topic: String },
    /// Answered by a [`super::compactions::State`].
    Compaction { id: Uuid },
    /// Answered by [`super::disks::Disks`].
    Disks,
    /// Answered by [`super::disks::Ordered`].
    Order { order: Order },
    /// Answered by [`super::disks::Work`], on one topic or on all.
    Work { topic: Option<String> },
    /// Answered by [`super::disks::TopicCopies`].
    Copies { topic: String },
    /// Answered by a list of [`super::access::ListedUser`].
    Users,
    /// Answered by a list of the [`crate::auth::Acl`]s that match any of the filters.
    Acls { filters: Vec<Filter> },
    /// Answered by a list of entities, each with its rates.
    Quotas,
    /// Answered by [`super::access::Edited`].
    Edit { edit: Edit },
    /// Answered by a [`Manifest`].
    Export { users: bool },
    /// Answered by [`crate::broker::Applied`].
    Apply { manifest: Manifest, consent: Consent },
    /// Answered by a list of [`super::status::UplinkStatus`].
    Uplinks,
    /// Answered as each [`super::backups::Step`] says.
    Backup { step: super::backups::Step },
    /// Answered by the offset of the record.
    Skip { uplink: String, topic: String, partition: i32 },
}

impl Request {
    /// What it would do that only root and the broker's own user may.
    pub(super) fn privilege(&self) -> Option<&'static str> {
        match self {
            Request::Reload => Some("reload it"),
            Request::Compact { .. } => Some("compact a topic"),
            Request::Export { .. } | Request::Apply { .. } => Some("export or apply a file"),
            Request::Backup { .. } => Some("back it up"),
            Request::Skip { .. } => Some("give up a record"),
            Request::Order { .. } => Some("give orders to its disks"),
            Request::Users | Request::Acls { .. } | Request::Quotas | Request::Edit { .. } => {
                Some("see or change users, ACLs and quotas")
            }
            Request::Status { .. }
            | Request::History
            | Request::Config
            | Request::Groups { .. }
            | Request::Compaction { .. }
            | Request::Disks
            | Request::Uplinks
            | Request::Work { .. }
            | Request::Copies { .. } => None,
        }
    }

    fn bytes_max(&self) -> u64 {
        if matches!(self, Request::Apply { .. }) { MANIFEST_BYTES_MAX } else { REQUEST_BYTES_MAX }
    }

    pub(super) fn patience(&self) -> Duration {
        if matches!(
            self,
            Request::Order { .. }
                | Request::Reload
                | Request::Backup { .. }
                | Request::Export { .. }
                | Request::Apply { .. }
        ) {
            ORDER_TIME_MAX
        } else {
            EXCHANGE_TIME_MAX
        }
    }
}

/// Asks the node that listens on `socket`. It blocks. The inner error is the node's refusal.
pub fn ask<T: DeserializeOwned>(socket: &Path, request: &Request) -> io::Result<Result<T, String>> {
    let line = serde_json::to_string(request)? + "\n";
    let most = request.bytes_max();
    if line.len() as u64 > most {
        return Ok(Err(format!("the request has over {most} bytes; ask for less at once")));
    }
    let mut stream = with_short_path(socket, |path| net::UnixStream::connect(path))?;
    stream.set_read_timeout(Some(request.patience()))?;
    // A node that refuses a large request does not read all of it, and has then said why.
    let (sent, mut reply) = (stream.write_all(line.as_bytes()), String::new());
    if io::BufReader::new(stream).read_line(&mut reply)? == 0 {
        sent?;
    }
    Ok(serde_json::from_str(&reply)?)
}

/// A socket's address holds only 108 bytes, which a deep data directory exceeds.
pub(super) fn with_short_path<T>(
    path: &Path,
    open: impl FnOnce(&Path) -> io::Result<T>,
) -> io::Result<T> {
    match (path.parent(), path.file_name()) {
        (Some(parent), Some(name)) if net::SocketAddr::from_pathname(path).is_err() => {
            let directory = std::fs::File::open(parent)?;
            open(&Path::new("/proc/self/fd").join(directory.as_raw_fd().to_string()).join(name))
        }
        _ => open(path),
    }
}

/// The error is a refusal.
pub(super) type Answer = Result<Box<RawValue>, String>;

pub(super) fn encoded(value: impl Serialize) -> Answer {
    to_raw_value(&value).map_err(|error| error.to_string())
}

impl Clerk for Node {
    async fn answer(self: Rc<Self>, request: Request) -> Answer {
        match request {
            Request::Status { scope } => encoded(self.status(&scope).await),
            Request::History => self.tell_history().await,
            Request::Config => encoded(keys::show(&self.shared.config.load())),
            Request::Reload => {
                // A reload runs to its end, whatever becomes of this client.
                let reload = async move { self.reload(Trigger::Asked).await };
                let ended = tokio::task::spawn_local(reload).await;
                let changes = ended.map_err(|error| error.to_string())?;
                encoded(changes.map_err(|error| format!("nothing changed: {error}"))?)
            }
            Request::Groups { only } => {
                let report = async |broker: Rc<Broker>| broker.report_groups(only).await;
                let reply = self.shared.send(0, report).await.await;
                encoded(reply.or(Err("the broker is stopping"))?.map_err(|no| no.to_string())?)
            }
            Request::Compact { topic } => encoded(self.start_compaction(&topic)?),
            Request::Compaction { id } => encoded(self.compaction(id).await?),
            Request::Backup { step } => self.back_up(step).await,
            Request::Disks => encoded(self.list_disks().await),
            Request::Order { order } => encoded(self.order(order).await?),
            Request::Work { topic } => encoded(self.work(topic.as_deref()).await),
            Request::Copies { topic } => encoded(self.copies_of(&topic)?),
            Request::Uplinks => encoded(self.uplinks.status(&self.shared).await),
            Request::Skip { uplink, topic, partition } => {
                encoded(self.uplinks.skip(&uplink, &topic, partition)?)
            }
            Request::Export { users } => {
                let catalog = self.shared.catalog.load_full();
                let export = move || encoded(Manifest::of(&catalog, users));
                tokio::task::spawn_blocking(export).await.map_err(|error| error.to_string())?
            }
            Request::Apply { manifest, consent } => encoded(
                self.shared.provision(manifest, consent).await.map_err(|no| no.to_string())?,
            ),
            Request::Users => encoded(self.list_users()),
            Request::Acls { filters } => encoded(self.list_acls(&filters)),
            Request::Quotas => encoded(self.list_quotas()),
            Request::Edit { edit } => encoded(self.edit_access(edit).await?),
        }
    }
}
