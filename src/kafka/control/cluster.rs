//! DescribeCluster, and the facts about this one-node cluster that other replies repeat.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_cluster_response::DescribeClusterBroker;
use kafka_protocol::messages::{BrokerId, DescribeClusterRequest, DescribeClusterResponse};

use super::text;
use crate::auth::Resource;
use crate::kafka::{Context, NODE_ID};

/// The only broker, the controller and the leader of every partition.
pub const NODE: BrokerId = BrokerId(NODE_ID);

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
        response.cluster_authorized_operations = context.operations(Resource::CLUSTER);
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
