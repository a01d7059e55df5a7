//! Why a message was not stored.

use crate::broker::AppendError;
use crate::catalog::{CatalogError, NameError};

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Refusal {
    #[error("no ACL allows writing to the topic, or creating it")]
    Denied,
    #[error(transparent)]
    BadName(#[from] NameError),
    #[error("the topic does not exist, and topic_defaults.auto_create is off")]
    UnknownTopic,
    /// A limit is reached, or the name is too like another.
    #[error("the topic cannot be created: {0}")]
    NotCreated(CatalogError),
    #[error("it would take {size} bytes, over the limit of {limit} ({setting})")]
    TooLarge { size: usize, limit: usize, setting: &'static str },
    #[error("a request may have at most {} records", super::RECORDS_MAX)]
    TooMany,
    /// It breaks another rule of its topic.
    #[error("{0}")]
    Unfit(String),
    /// The disk is full, failed or stalled, or the broker is stopping. A message that was on its
    /// way to the disk just then may turn out to be stored.
    #[error(transparent)]
    Unavailable(AppendError),
}

/// Why a request of many records was not stored, or not all of it.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{cause}")]
pub struct RequestRefusal {
    /// The record at fault, from 0, if one is.
    pub index: Option<usize>,
    pub cause: Refusal,
}

impl Refusal {
    /// Whether the same message may well be taken later.
    pub fn is_retriable(&self) -> bool {
        matches!(self, Refusal::Unavailable(_))
    }

    /// It must not be acknowledged, and yet is not lost.
    pub fn is_stored(&self) -> bool {
        *self == Refusal::Unavailable(AppendError::TooFewCopiesTookIt)
    }

    /// Whether the topic would take other messages.
    pub fn is_about_message(&self) -> bool {
        matches!(self, Refusal::TooLarge { .. } | Refusal::TooMany | Refusal::Unfit(_))
    }
}

impl From<AppendError> for Refusal {
    fn from(error: AppendError) -> Refusal {
        match error {
            AppendError::Invalid(invalid) => Refusal::Unfit(invalid.to_string()),
            error => Refusal::Unavailable(error),
        }
    }
}

impl From<Refusal> for RequestRefusal {
    fn from(cause: Refusal) -> RequestRefusal {
        RequestRefusal { index: None, cause }
    }
}
