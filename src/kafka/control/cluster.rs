//! DescribeCluster, and the facts about this one-node cluster that other replies repeat.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_cluster_response::DescribeClusterBroker;
use kafka_protocol::messages::{BrokerId, DescribeClusterRequest, DescribeClusterResponse};

use super::text;
use crate::kafka::{Context, NODE_ID};

/// The only broker, the controller and the leader of every partition.
pub const NODE: BrokerId = BrokerId(NODE_ID);

// Authorized operations are a bit set over Kafka's ACL operation codes.
const READ: i32 = 1 << 3;
const WRITE: i32 = 1 << 4;
const CREATE: i32 = 1 << 5;
const DELETE: i32 = 1 << 6;
const ALTER: i32 = 1 << 7;
const DESCRIBE: i32 = 1 << 8;
const CLUSTER_ACTION: i32 = 1 << 9;
const DESCRIBE_CONFIGS: i32 = 1 << 10;
const ALTER_CONFIGS: i32 = 1 << 11;
const IDEMPOTENT_WRITE: i32 = 1 << 12;
const COMMON_OPERATIONS: i32 = CREATE | ALTER | DESCRIBE | DESCRIBE_CONFIGS | ALTER_CONFIGS;

// There are no ACLs, so every caller may do all that applies to a resource.
pub const TOPIC_OPERATIONS: i32 = COMMON_OPERATIONS | READ | WRITE | DELETE;
pub const GROUP_OPERATIONS: i32 = READ | DELETE | DESCRIBE | DESCRIBE_CONFIGS | ALTER_CONFIGS;
pub const CLUSTER_OPERATIONS: i32 = COMMON_OPERATIONS | CLUSTER_ACTION | IDEMPOTENT_WRITE;

const BROKER_ENDPOINT: i8 = 1;
const CONTROLLER_ENDPOINT: i8 = 2;

pub async fn describe(
    context: &Context<'_>,
    request: DescribeClusterRequest,
) -> DescribeClusterResponse {
    let mut response = DescribeClusterResponse::default();
    if request.endpoint_type != BROKER_ENDPOINT {
        let error = match request.endpoint_type {
            CONTROLLER_ENDPOINT => ResponseError::MismatchedEndpointType,
            _ => ResponseError::UnsupportedEndpointType,
        };
        let message = text("this listener is a broker endpoint, and there is no other kind");
        return response.with_error_code(error.code()).with_error_message(Some(message));
    }
    if request.include_cluster_authorized_operations {
        response.cluster_authorized_operations = CLUSTER_OPERATIONS;
    }
    let broker = DescribeClusterBroker::default()
        .with_broker_id(NODE)
        .with_host(text(context.host))
        .with_port(context.port.into());
    response
        .with_cluster_id(text(context.broker.cluster_id()))
        .with_controller_id(NODE)
        .with_brokers(vec![broker])
}
