//! The things that have settings, and ListConfigResources.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::list_config_resources_response::ConfigResource;
use kafka_protocol::messages::{ListConfigResourcesRequest, ListConfigResourcesResponse};

use super::refusal::Refusal;
use super::text;
use crate::auth::{self, Operation};
use crate::config::Config;
use crate::config::broker::Running;
use crate::config::given::Owner;
use crate::kafka::{Context, NODE_ID};

const TOPIC: i8 = 2;
const BROKER: i8 = 4;
const BROKER_LOGGER: i8 = 8;
const CLIENT_METRICS: i8 = 16;
const GROUP: i8 = 32;

pub enum Resource<'a> {
    Topic(&'a str),
    Other(Owner),
}

impl Resource<'_> {
    pub fn identify(resource_type: i8, name: &str) -> Result<Resource<'_>, Refusal> {
        let cause = match resource_type {
            TOPIC => return Ok(Resource::Topic(name)),
            BROKER if name.is_empty() => return Ok(Resource::Other(Owner::AllBrokers)),
            BROKER if name.parse() == Ok(NODE_ID) => return Ok(Resource::Other(Owner::Broker)),
            GROUP if !name.is_empty() => return Ok(Resource::Other(Owner::Group(name.into()))),
            BROKER => format!("Unexpected broker id, expected {NODE_ID}, but received {name:?}"),
            GROUP => "Group name must not be empty".to_owned(),
            BROKER_LOGGER => "weirlog has no loggers to configure".to_owned(),
            CLIENT_METRICS => "weirlog does not collect metrics from clients".to_owned(),
            _ => format!("Unknown resource type {resource_type}"),
        };
        Err(Refusal::new(ResponseError::InvalidRequest, &cause))
    }
}

/// Whether the caller may so act on the resource, be there one or not.
pub fn authorize(
    context: &Context<'_>,
    operation: Operation,
    resource_type: i8,
    name: &str,
) -> Result<(), Refusal> {
    let resource = match resource_type {
        TOPIC => auth::Resource::topic(name),
        GROUP => auth::Resource::group(name),
        _ => auth::Resource::CLUSTER,
    };
    Ok(context.require(operation, resource)?)
}

pub fn running<'a>(context: &Context<'a>, config: &'a Config) -> Running<'a> {
    let shared = &context.broker.shared;
    Running {
        config,
        node_id: NODE_ID,
        shards: shared.shard_count(),
        dirs: shared.stores().iter().map(|store| store.fs.root().into()).collect(),
        advertised: (context.host, context.port),
        security_protocol: context.entrance.load().listener.security_protocol(),
    }
}

/// A group is listed while it has settings of its own.
pub async fn list(
    context: &Context<'_>,
    request: ListConfigResourcesRequest,
) -> ListConfigResourcesResponse {
    let (response, types) = (ListConfigResourcesResponse::default(), &request.resource_types);
    if !types.iter().all(|&t| matches!(t, TOPIC | BROKER | BROKER_LOGGER | CLIENT_METRICS | GROUP))
    {
        return response.with_error_code(ResponseError::UnsupportedVersion.code());
    }
    // Version 0 knows only metrics subscriptions.
    let wants = |wanted| context.version > 0 && (types.is_empty() || types.contains(&wanted));
    let resource = |resource_type, name: &str| {
        ConfigResource::default().with_resource_type(resource_type).with_resource_name(text(name))
    };
    let mut resources = Vec::new();
    if wants(BROKER) {
        resources.push(resource(BROKER, &NODE_ID.to_string()));
    }
    let catalog = context.broker.catalog();
    if wants(GROUP) {
        resources.extend(catalog.given().owners().filter_map(|owner| match owner {
            Owner::Group(name) => Some(resource(GROUP, &name)),
            _ => None,
        }));
    }
    if wants(TOPIC) {
        resources.extend(catalog.topics().map(|topic| resource(TOPIC, &topic.name)));
    }
    response.with_config_resources(resources)
}
