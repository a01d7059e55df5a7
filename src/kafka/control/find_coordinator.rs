//! FindCoordinator. Nothing is coordinated yet, but librdkafka uses LZ4 only if this is served.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::find_coordinator_response::Coordinator;
use kafka_protocol::messages::{FindCoordinatorRequest, FindCoordinatorResponse};

use super::text;
use crate::kafka::Context;

const MANY_KEYS_SINCE: i16 = 4;

pub async fn answer(
    context: &Context<'_>,
    request: FindCoordinatorRequest,
) -> FindCoordinatorResponse {
    let code = ResponseError::CoordinatorNotAvailable.code();
    let message = Some(text("this broker has no consumer groups or transactions"));
    let response = FindCoordinatorResponse::default();
    if context.version < MANY_KEYS_SINCE {
        return response
            .with_error_code(code)
            .with_error_message(message)
            .with_node_id((-1).into())
            .with_port(-1);
    }
    let none = Coordinator::default()
        .with_error_code(code)
        .with_error_message(message)
        .with_node_id((-1).into())
        .with_port(-1);
    response.with_coordinators(
        request.coordinator_keys.into_iter().map(|key| none.clone().with_key(key)).collect(),
    )
}
