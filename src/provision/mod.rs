//! A node's topics, users, ACLs and quotas as a file, and the changes that bring a node up to one.
//! `docs/provisioning.md` describes the file.

mod fields;
mod losses;
mod plan;
mod read;
#[cfg(test)]
mod tests;
mod write;

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::auth::{Acl, Entity, Rates, User};
use crate::catalog::{Snapshot, Topic, UNNAMED_FACTOR};
use crate::config::topic;
pub use plan::{Plan, Step, Verb, plan};
pub use read::read;
pub use write::write;

/// Room for all that the default limits let a node hold.
pub const FILE_BYTES_MAX: u64 = 128 << 20;

/// What a file asks for.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    pub topics: Vec<Entry<WantedTopic>>,
    pub users: Vec<Entry<(Arc<str>, User)>>,
    pub acls: Vec<Entry<Acl>>,
    pub quotas: Vec<Entry<(Entity, Rates)>>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry<T> {
    /// From 1, or 0 for what comes from no file.
    pub line: usize,
    pub wanted: T,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct WantedTopic {
    pub name: String,
    pub partitions: Option<i32>,
    pub replication_factor: Option<i16>,
    /// In their plain spellings. `None` is the default.
    pub settings: BTreeMap<String, Option<String>>,
}

/// Why a file cannot be applied. It never quotes a verifier.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Fault {
    pub line: usize,
    pub cause: String,
}

impl Manifest {
    /// All that a node has, in an order that does not depend on its history.
    pub fn of(catalog: &Snapshot, with_users: bool) -> Manifest {
        fn entries<T>(all: impl Iterator<Item = T>) -> Vec<Entry<T>> {
            all.map(|wanted| Entry { line: 0, wanted }).collect()
        }
        let topic = |topic: &Arc<Topic>| WantedTopic {
            name: topic.name.to_string(),
            partitions: Some(topic.partition_count()),
            replication_factor: Some(topic.replication_factor).filter(|&it| it != UNNAMED_FACTOR),
            settings: plain(&topic.overrides).into_iter().map(|(k, v)| (k, Some(v))).collect(),
        };
        let access = catalog.access();
        let users = access.users.iter().filter(|_| with_users);
        Manifest {
            topics: entries(catalog.topics().filter(|topic| !topic.is_internal()).map(topic)),
            users: entries(users.map(|(name, user)| (name.clone(), user.clone()))),
            acls: entries(access.acls.all()),
            quotas: entries(access.quotas.all().map(|(entity, rates)| (entity.clone(), rates))),
        }
    }
}

/// A value that today's checks refuse counts as not set, as it does for the topic itself.
fn plain(overrides: &topic::Overrides) -> topic::Overrides {
    let plain = |(name, value): (&String, &String)| {
        Some((name.clone(), topic::plain_value(name, value).ok()?))
    };
    overrides.iter().filter_map(plain).collect()
}

/// As the file spells a resource's type or an operation.
fn word(value: impl Serialize) -> String {
    serde_json::json!(value).as_str().unwrap_or_default().replace('_', "-")
}
