//! Kafka's error code and a message, for the replies that carry both.

use kafka_protocol::ResponseError;
use kafka_protocol::protocol::StrBytes;

use super::text;
use crate::catalog::CatalogError;
use crate::text::clipped;

/// A message may quote a client's text, and older versions cannot encode a long string.
const MESSAGE_BYTES_MAX: usize = 1024;

#[derive(Clone)]
pub struct Refusal {
    pub code: i16,
    pub message: StrBytes,
}

impl Refusal {
    pub fn new(error: ResponseError, message: &str) -> Refusal {
        let message = text(clipped(message, MESSAGE_BYTES_MAX));
        Refusal { code: error.code(), message }
    }

    pub fn invalid(message: &str) -> Refusal {
        Refusal::new(ResponseError::InvalidRequest, message)
    }
}

/// Gives a part of a reply the `error_code` and the `error_message` of a `Result<_, Refusal>`.
macro_rules! with_outcome {
    ($part:expr, $outcome:expr) => {{
        let (part, no): (_, Option<Refusal>) = ($part, Result::err($outcome));
        part.with_error_code(no.as_ref().map_or(0, |no| no.code))
            .with_error_message(no.map(|no| no.message))
    }};
}
pub(super) use with_outcome;

impl From<CatalogError> for Refusal {
    fn from(error: CatalogError) -> Refusal {
        Refusal::new(catalog_error(&error), &error.to_string())
    }
}

pub fn catalog_error(error: &CatalogError) -> ResponseError {
    use CatalogError::*;
    match error {
        InvalidName(_) | NameCollision(_) => ResponseError::InvalidTopicException,
        AlreadyExists(_) => ResponseError::TopicAlreadyExists,
        UnknownName => ResponseError::UnknownTopicOrPartition,
        UnknownId => ResponseError::UnknownTopicId,
        Duplicate | AssignmentWithCounts => ResponseError::InvalidRequest,
        InvalidPartitions(_) | NoGrowth(_) | Shrinkage { .. } => ResponseError::InvalidPartitions,
        InvalidReplicationFactor(_) => ResponseError::InvalidReplicationFactor,
        InvalidAssignment(_) => ResponseError::InvalidReplicaAssignment,
        InvalidSetting(_) => ResponseError::InvalidConfig,
        PartitionLimit { .. } | TopicLimit(_) => ResponseError::PolicyViolation,
        Storage(_) => ResponseError::KafkaStorageError,
    }
}

impl From<ResponseError> for Refusal {
    fn from(error: ResponseError) -> Refusal {
        Refusal::new(error, &error.to_string())
    }
}
