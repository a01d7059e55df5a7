//! Why a change to the catalog was refused.

use std::sync::Arc;

use super::NameError;
use crate::config::topic::SettingError;

/// An outcome stands beside the topic it is about, so a message repeats only a checked name.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CatalogError {
    #[error(transparent)]
    InvalidName(#[from] NameError),
    #[error("the name differs from that of topic '{0}' only in '.' and '_'")]
    NameCollision(Arc<str>),
    // Kafka Connect and Streams look for these words in the message.
    #[error("Topic '{0}' already exists.")]
    AlreadyExists(Arc<str>),
    #[error("no topic has this name")]
    UnknownName,
    #[error("no topic has this id")]
    UnknownId,
    #[error("the request names this topic more than once")]
    Duplicate,
    #[error("a topic needs at least 1 partition, not {0}")]
    InvalidPartitions(i32),
    // These two are in Kafka's words, which scripts around kafka-topics look for.
    #[error("Topic already has {0} partition(s).")]
    NoGrowth(i32),
    #[error(
        "The topic {name} currently has {current} partition(s); {asked} would not be an increase."
    )]
    Shrinkage { name: Arc<str>, current: i32, asked: i32 },
    #[error("the replication factor must be at least 1, not {0}")]
    InvalidReplicationFactor(i16),
    #[error("give either a manual assignment or a partition count and a replication factor")]
    AssignmentWithCounts,
    #[error("the manual assignment {0}")]
    InvalidAssignment(String),
    #[error("{0}")]
    InvalidSetting(String),
    #[error("{added} more partitions beside the present {held} exceed limits.partitions, {limit}")]
    PartitionLimit { added: usize, held: usize, limit: usize },
    #[error("there are as many topics as limits.topics allows, {0}")]
    TopicLimit(usize),
    #[error("the change could not be stored: {0}")]
    Storage(String),
}

impl From<SettingError> for CatalogError {
    fn from(error: SettingError) -> CatalogError {
        CatalogError::InvalidSetting(error.to_string())
    }
}

pub fn unknown_pin(name: &str) -> CatalogError {
    let name = crate::config::quoted(name);
    CatalogError::InvalidSetting(format!(
        "weirlog.disks names {name}, which is none of the disks in `weirlog disk list`"
    ))
}
