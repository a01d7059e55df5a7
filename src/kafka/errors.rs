//! The broker's errors as Kafka's codes.

use kafka_protocol::ResponseError;

use crate::broker::{AppendError, ReadError};
use crate::txn::TxnError;
use crate::wire::{self, TopicKey};

pub fn append_error(error: &AppendError) -> ResponseError {
    match error {
        AppendError::UnknownPartition => ResponseError::UnknownTopicOrPartition,
        AppendError::OutOfOrder { .. } => ResponseError::OutOfOrderSequenceNumber,
        AppendError::OldProducerEpoch { .. } => ResponseError::InvalidProducerEpoch,
        AppendError::NoTransaction | AppendError::InTransaction => ResponseError::InvalidTxnState,
        AppendError::OutOfRange { .. } => ResponseError::OffsetOutOfRange,
        // Not retried, since a later batch that found room would overtake the retry.
        AppendError::NotDeletable
        | AppendError::NotForwarded(_)
        | AppendError::TooManyProducers => ResponseError::PolicyViolation,
        AppendError::DiskFull | AppendError::DiskFailed | AppendError::Offline => {
            ResponseError::KafkaStorageError
        }
        AppendError::DiskStalled | AppendError::Busy => ResponseError::RequestTimedOut,
        AppendError::TooFewCopies => ResponseError::NotEnoughReplicas,
        AppendError::TooFewCopiesTookIt => ResponseError::NotEnoughReplicasAfterAppend,
        AppendError::Stopping => ResponseError::NotLeaderOrFollower,
        AppendError::Invalid(invalid) => wire::error_code(invalid),
    }
}

pub fn read_error(error: &ReadError) -> ResponseError {
    match error {
        ReadError::UnknownPartition => ResponseError::UnknownTopicOrPartition,
        ReadError::OutOfRange => ResponseError::OffsetOutOfRange,
        ReadError::Damaged => ResponseError::CorruptMessage,
        ReadError::Storage(_) | ReadError::Unavailable(_) => ResponseError::KafkaStorageError,
        ReadError::Stopping => ResponseError::NotLeaderOrFollower,
    }
}

pub fn txn_error(error: &TxnError) -> ResponseError {
    match error {
        TxnError::EmptyId => ResponseError::InvalidRequest,
        TxnError::InvalidTimeout => ResponseError::InvalidTransactionTimeout,
        // librdkafka retries InitProducerId after every error but a few, such as this.
        TxnError::TooManyIds => ResponseError::TransactionalIdAuthorizationFailed,
        TxnError::TooManyGroups => ResponseError::PolicyViolation,
        TxnError::UnknownProducer => ResponseError::InvalidProducerIdMapping,
        TxnError::Fenced => ResponseError::ProducerFenced,
        TxnError::InvalidState => ResponseError::InvalidTxnState,
        TxnError::NotAdded => ResponseError::TransactionAbortable,
        TxnError::OldConnection | TxnError::Unavailable(_) => {
            ResponseError::CoordinatorNotAvailable
        }
    }
}

pub fn unknown_topic(key: &TopicKey) -> ResponseError {
    match key {
        TopicKey::Name(_) => ResponseError::UnknownTopicOrPartition,
        TopicKey::Id(_) => ResponseError::UnknownTopicId,
    }
}

/// Clients from before the storage error would take it for a fatal one.
pub fn code(error: ResponseError, knows_storage_error: bool) -> i16 {
    match error {
        ResponseError::KafkaStorageError if !knows_storage_error => {
            ResponseError::NotLeaderOrFollower.code()
        }
        _ => error.code(),
    }
}

/// A claim of -1 asks for no check.
pub fn check_leader_epoch(current: i32, claimed: i32) -> Result<(), ResponseError> {
    match claimed {
        -1 => Ok(()),
        _ if claimed < current => Err(ResponseError::FencedLeaderEpoch),
        _ if claimed > current => Err(ResponseError::UnknownLeaderEpoch),
        _ => Ok(()),
    }
}
