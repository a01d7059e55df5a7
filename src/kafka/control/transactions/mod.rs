//! The transaction APIs.

pub(super) mod admin;
pub(super) mod producer;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::ProducerId;

use crate::kafka::errors::txn_error;
use crate::txn::{Producer, TxnError};
use crate::wire::Malformed;

pub use admin::marked;
pub use producer::{MANY_TRANSACTIONS_SINCE, added, init};

pub(super) fn producer(id: ProducerId, epoch: i16) -> Producer {
    Producer { id: id.0, epoch }
}

/// The error's code for a client that may be too old to know of fencing. A request on a connection
/// that has been replaced closes it, so that a client which still wants it sends it again.
pub(super) fn code(error: &TxnError, knows_fencing: bool) -> Result<i16, Malformed> {
    match (error, txn_error(error)) {
        (TxnError::OldConnection, _) => Err(Malformed::new(error.to_string())),
        (_, ResponseError::ProducerFenced) if !knows_fencing => {
            Ok(ResponseError::InvalidProducerEpoch.code())
        }
        (_, error) => Ok(error.code()),
    }
}
