//! FindCoordinator: this node for every group and every transactional id.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::find_coordinator_response::Coordinator;
use kafka_protocol::messages::{FindCoordinatorRequest, FindCoordinatorResponse};
use kafka_protocol::protocol::StrBytes;

use super::cluster::NODE;
use super::{distinct, text};
use crate::kafka::Context;

const MANY_KEYS_SINCE: i16 = 4;
const GROUP: i8 = 0;
const TRANSACTION: i8 = 1;
const SHARE: i8 = 2;

pub async fn answer(
    context: &Context<'_>,
    request: FindCoordinatorRequest,
) -> FindCoordinatorResponse {
    let (found, response) = (find(context, request.key_type), FindCoordinatorResponse::default());
    if context.version < MANY_KEYS_SINCE {
        return response
            .with_error_code(found.error_code)
            .with_error_message(found.error_message)
            .with_node_id(found.node_id)
            .with_host(found.host)
            .with_port(found.port);
    }
    let keys = distinct(request.coordinator_keys, StrBytes::clone);
    response.with_coordinators(keys.map(|key| found.clone().with_key(key)).collect())
}

fn find(context: &Context<'_>, key_type: i8) -> Coordinator {
    let (error, message) = match key_type {
        GROUP | TRANSACTION => {
            let here = Coordinator::default().with_node_id(NODE);
            return here.with_host(text(context.host)).with_port(context.port.into());
        }

        SHARE => (ResponseError::InvalidRequest, "this broker has no share groups"),
        _ => (ResponseError::InvalidRequest, "the key type is unknown"),
    };
    Coordinator::default()
        .with_error_code(error.code())
        .with_error_message(Some(message.into()))
        .with_node_id((-1).into())
        .with_port(-1)
}
