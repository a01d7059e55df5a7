//! InitProducerId, for idempotent producers.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::{InitProducerIdRequest, InitProducerIdResponse};

use crate::kafka::Context;

pub async fn answer(
    context: &Context<'_>,
    request: InitProducerIdRequest,
) -> InitProducerIdResponse {
    let response = InitProducerIdResponse::default();
    match new_id(context, request).await {
        Ok(id) => response.with_producer_id(id.into()).with_producer_epoch(0),
        Err(error) => response.with_error_code(error.code()).with_producer_epoch(-1),
    }
}

/// A producer without a transactional id always gets a new id, whichever it held before.
async fn new_id(
    context: &Context<'_>,
    request: InitProducerIdRequest,
) -> Result<i64, ResponseError> {
    if (request.producer_id.0 == -1) != (request.producer_epoch == -1) {
        return Err(ResponseError::InvalidRequest);
    }
    match request.transactional_id {
        Some(id) if id.is_empty() => Err(ResponseError::InvalidRequest),
        // Transactions are not served. Clients would retry a coordinator error for ever.
        Some(_) => Err(ResponseError::UnsupportedVersion),
        // Kafka's answer while it has no block of ids, which clients retry.
        None => {
            let id = context.broker.new_producer_id(context.caller).await;
            id.map_err(|_| ResponseError::CoordinatorLoadInProgress)
        }
    }
}
