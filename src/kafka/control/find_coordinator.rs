//! FindCoordinator: this node for every group and every transactional id.

use kafka_protocol::messages::find_coordinator_response::Coordinator;
use kafka_protocol::messages::{FindCoordinatorRequest, FindCoordinatorResponse};
use kafka_protocol::protocol::StrBytes;

use super::cluster::NODE;
use super::refusal::Refusal;
use super::{distinct, text};
use crate::auth::{Operation, Resource};
use crate::kafka::Context;

const MANY_KEYS_SINCE: i16 = 4;
const GROUP: i8 = 0;
const TRANSACTION: i8 = 1;
const SHARE: i8 = 2;

pub async fn answer(
    context: &Context<'_>,
    request: FindCoordinatorRequest,
) -> FindCoordinatorResponse {
    let response = FindCoordinatorResponse::default();
    if context.version < MANY_KEYS_SINCE {
        let found = find(context, request.key_type, &request.key);
        return response
            .with_error_code(found.error_code)
            .with_error_message(found.error_message)
            .with_node_id(found.node_id)
            .with_host(found.host)
            .with_port(found.port);
    }
    let keys = distinct(request.coordinator_keys, StrBytes::clone);
    response.with_coordinators(
        keys.map(|key| find(context, request.key_type, &key).with_key(key)).collect(),
    )
}

fn find(context: &Context<'_>, key_type: i8, key: &str) -> Coordinator {
    let resource = match key_type {
        GROUP => Ok(Resource::group(key)),
        TRANSACTION => Ok(Resource::transactional_id(key)),
        SHARE => Err(Refusal::invalid("this broker has no share groups")),
        _ => Err(Refusal::invalid("the key type is unknown")),
    };
    let entry = Coordinator::default();
    match resource.and_then(|resource| Ok(context.require(Operation::Describe, resource)?)) {
        Ok(()) => {
            entry.with_node_id(NODE).with_host(text(context.host)).with_port(context.port.into())
        }
        Err(Refusal { code, message }) => entry
            .with_error_code(code)
            .with_error_message(Some(message))
            .with_node_id((-1).into())
            .with_port(-1),
    }
}
