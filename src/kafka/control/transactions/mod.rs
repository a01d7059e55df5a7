//! The transaction APIs.

mod admin;
mod producer;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::{ApiKey, ProducerId};

use super::{Exchange, groups};
use crate::kafka::errors::txn_error;
use crate::txn::{Producer, TxnError};
use crate::wire::Malformed;

pub use admin::marked;
pub use producer::{MANY_TRANSACTIONS_SINCE, added, init};

pub(super) async fn answer(key: ApiKey, exchange: Exchange<'_>) -> Result<(), Malformed> {
    match key {
        ApiKey::AddPartitionsToTxn => exchange.try_run(producer::add_partitions).await,
        ApiKey::AddOffsetsToTxn => exchange.try_run(producer::add_offsets).await,
        ApiKey::TxnOffsetCommit => exchange.try_run(groups::txn_commit::answer).await,
        ApiKey::EndTxn => exchange.try_run(producer::end).await,
        ApiKey::WriteTxnMarkers => exchange.run(admin::write_markers).await,
        ApiKey::ListTransactions => exchange.run(admin::list).await,
        ApiKey::DescribeTransactions => exchange.try_run(admin::describe).await,
        ApiKey::DescribeProducers => exchange.run(admin::describe_producers).await,
        _ => groups::answer(key, exchange).await,
    }
}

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
