//! DescribeConfigs.

use std::borrow::Cow;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::describe_configs_response::{
    DescribeConfigsResourceResult, DescribeConfigsResult, DescribeConfigsSynonym,
};
use kafka_protocol::messages::{DescribeConfigsRequest, DescribeConfigsResponse};
use kafka_protocol::protocol::StrBytes;

use super::config_resource::{Resource, authorize, running};
use super::distinct;
use super::refusal::Refusal;
use crate::auth::Operation;
use crate::catalog::{self, CatalogError, Snapshot};
use crate::config::broker::Running;
use crate::config::given::Owner;
use crate::config::shown::{Layer, Shown};
use crate::config::topic;
use crate::kafka::Context;

/// The most resources that one reply describes. Each takes several kilobytes.
const RESOURCES_MAX: usize = 20_000;
/// Resources that are described before other tasks get a turn.
const RESOURCES_PER_TURN: usize = 64;

pub async fn answer(
    context: &Context<'_>,
    request: DescribeConfigsRequest,
) -> DescribeConfigsResponse {
    let (config, catalog) = (context.broker.config(), context.broker.catalog());
    let broker = running(context, &config);
    let mut results = Vec::new();
    for asked in distinct(&request.resources, |asked| (asked.resource_type, &asked.resource_name)) {
        let outcome = if results.len() < RESOURCES_MAX {
            authorize(
                context,
                Operation::DescribeConfigs,
                asked.resource_type,
                &asked.resource_name,
            )
            .and_then(|()| describe(&broker, &catalog, &request, asked))
        } else {
            let message = format!("one request describes at most {RESOURCES_MAX} resources");
            Err(Refusal::new(ResponseError::PolicyViolation, &message))
        };
        let result = DescribeConfigsResult::default()
            .with_resource_type(asked.resource_type)
            .with_resource_name(asked.resource_name.clone());
        results.push(match outcome {
            Ok(configs) => result.with_configs(configs),
            Err(no) => result.with_error_code(no.code).with_error_message(Some(no.message)),
        });
        if results.len().is_multiple_of(RESOURCES_PER_TURN) {
            tokio::task::yield_now().await;
        }
    }
    DescribeConfigsResponse::default().with_results(results)
}

fn describe(
    broker: &Running<'_>,
    catalog: &Snapshot,
    request: &DescribeConfigsRequest,
    asked: &DescribeConfigsResource,
) -> Result<Vec<DescribeConfigsResourceResult>, Refusal> {
    let resource = Resource::identify(asked.resource_type, &asked.resource_name)?;
    let mut settings = match &resource {
        Resource::Topic(name) => {
            catalog::check_name(name).map_err(CatalogError::from)?;
            let topic = catalog.by_name(name).ok_or(CatalogError::UnknownName)?;
            topic::show(&broker.config.topic_defaults, &topic.overrides)
        }
        Resource::Other(owner) => {
            let inherited = match owner {
                Owner::Broker => broker.show(),
                Owner::AllBrokers => Vec::new(),
                Owner::Group(_) => broker.show_group(),
            };
            catalog.given().show(owner, inherited)
        }
    };
    if let Some(names) = asked.configuration_keys.as_ref().filter(|names| !names.is_empty()) {
        settings.retain(|setting| names.iter().any(|name| name.as_str() == setting.name));
    }
    let entry = |setting: Shown| {
        let read_only = match &resource {
            // MirrorMaker copies no setting that is read-only, and Kafka would refuse these.
            Resource::Topic(_) => topic::is_own(setting.name),
            Resource::Other(owner) => !owner.takes(setting.name),
        };
        entry(request, setting).with_read_only(read_only)
    };
    Ok(settings.into_iter().map(entry).collect())
}

fn entry(request: &DescribeConfigsRequest, setting: Shown) -> DescribeConfigsResourceResult {
    let synonym = |layer: Layer| {
        DescribeConfigsSynonym::default()
            .with_name(StrBytes::from_static_str(layer.name))
            .with_value(Some(StrBytes::from_string(layer.value)))
            .with_source(layer.source as i8)
    };
    let layers = if request.include_synonyms { setting.layers } else { Vec::new() };
    let documentation = request.include_documentation.then(|| match setting.about {
        Cow::Borrowed(about) => StrBytes::from_static_str(about),
        Cow::Owned(about) => StrBytes::from_string(about),
    });
    DescribeConfigsResourceResult::default()
        .with_name(StrBytes::from_static_str(setting.name))
        .with_value(Some(StrBytes::from_string(setting.value)))
        .with_config_source(setting.source as i8)
        .with_config_type(setting.value_type as i8)
        .with_synonyms(layers.into_iter().map(synonym).collect())
        .with_documentation(documentation)
}
