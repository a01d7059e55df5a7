//! AlterConfigs, which replaces all that a topic was given, and IncrementalAlterConfigs, which edits it.

use std::collections::{HashMap, HashSet};

use kafka_protocol::ResponseError;
use kafka_protocol::messages::{
    AlterConfigsRequest, AlterConfigsResponse, IncrementalAlterConfigsRequest,
    IncrementalAlterConfigsResponse, alter_configs_response, incremental_alter_configs_response,
};
use kafka_protocol::protocol::StrBytes;

use super::config_resource::{Resource, authorize, running};
use super::refusal::{Refusal, with_outcome};
use crate::auth::Operation;
use crate::catalog::{CatalogError, Reconfiguration};
use crate::config::broker::{Running, THROTTLES};
use crate::config::topic::Edit;
use crate::kafka::Context;

const SET: i8 = 0;
const DELETE: i8 = 1;
const APPEND: i8 = 2;
const SUBTRACT: i8 = 3;

/// What either request asks of one resource.
struct Asked {
    resource_type: i8,
    name: StrBytes,
    /// Each is a setting's name, an operation and a value.
    operations: Vec<(StrBytes, i8, Option<StrBytes>)>,
}

/// The two APIs have the same fields, in types of their own.
macro_rules! answer {
    ($context:ident, $request:ident, $replace:literal, $operation:expr, $result:ty) => {{
        let asked = Vec::from_iter($request.resources.into_iter().map(|resource| Asked {
            resource_type: resource.resource_type,
            name: resource.resource_name,
            operations: Vec::from_iter(resource.configs.iter().map($operation)),
        }));
        let refusals = alter($context, &asked, $replace, $request.validate_only).await;
        Vec::from_iter(asked.into_iter().zip(refusals).map(|(asked, refusal)| {
            let result = <$result>::default()
                .with_resource_type(asked.resource_type)
                .with_resource_name(asked.name);
            with_outcome!(result, refusal.map_or(Ok(()), Err))
        }))
    }};
}

pub async fn replace(context: &Context<'_>, request: AlterConfigsRequest) -> AlterConfigsResponse {
    AlterConfigsResponse::default().with_responses(answer!(
        context,
        request,
        true,
        |config| (config.name.clone(), SET, config.value.clone()),
        alter_configs_response::AlterConfigsResourceResponse
    ))
}

pub async fn edit(
    context: &Context<'_>,
    request: IncrementalAlterConfigsRequest,
) -> IncrementalAlterConfigsResponse {
    IncrementalAlterConfigsResponse::default().with_responses(answer!(
        context,
        request,
        false,
        |config| (config.name.clone(), config.config_operation, config.value.clone()),
        incremental_alter_configs_response::AlterConfigsResourceResponse
    ))
}

/// For each resource in order, why nothing of it was changed, if so.
async fn alter(
    context: &Context<'_>,
    resources: &[Asked],
    replace: bool,
    validate_only: bool,
) -> Vec<Option<Refusal>> {
    let mut mentions = HashMap::<_, usize>::new();
    for asked in resources {
        *mentions.entry((asked.resource_type, &asked.name)).or_default() += 1;
    }
    let config = context.broker.config();
    let broker = running(context, &config);
    let (mut refusals, mut places, mut topics) = (Vec::new(), Vec::new(), Vec::new());
    for (place, asked) in resources.iter().enumerate() {
        let decision = match mentions[&(asked.resource_type, &asked.name)] {
            1 => authorize(context, Operation::AlterConfigs, asked.resource_type, &asked.name)
                .and_then(|()| decide(&broker, asked, replace)),
            _ => Err(Refusal::invalid("Each resource must appear at most once.")),
        };
        refusals.push(decision.as_ref().err().cloned());
        if let Ok(Some(topic)) = decision {
            places.push(place);
            topics.push(topic);
        }
    }
    let outcomes = context.broker.configure_topics(context.caller, topics, validate_only).await;
    for (place, outcome) in places.into_iter().zip(outcomes) {
        refusals[place] = outcome.err().map(|error| match error {
            // kafka-configs shows nothing but this message.
            CatalogError::UnknownName => Refusal::new(
                ResponseError::UnknownTopicOrPartition,
                &format!("The topic '{}' does not exist.", resources[place].name.as_str()),
            ),
            error => error.into(),
        });
    }
    refusals
}

/// `None` if there is nothing to change.
fn decide(
    broker: &Running<'_>,
    asked: &Asked,
    replace: bool,
) -> Result<Option<Reconfiguration>, Refusal> {
    let (mut edits, resource) =
        (edits(asked)?, Resource::identify(asked.resource_type, &asked.name)?);
    if matches!(resource, Resource::Broker | Resource::AllBrokers) {
        // None of these is ever set.
        edits.retain(|(name, edit)| !(*edit == Edit::Delete && THROTTLES.contains(&name.as_str())));
    }
    match (resource, edits.first()) {
        (Resource::Topic(""), _) => {
            Err(Refusal::invalid("Default topic resources are not allowed."))
        }
        (Resource::Topic(name), _) => {
            Ok(Some(Reconfiguration { name: name.into(), replace, edits }))
        }
        (_, None) => Ok(None),
        (Resource::Broker | Resource::AllBrokers, Some((name, _))) => {
            Err(Refusal::invalid(&broker.refusal(name)))
        }
        (Resource::Group, Some((name, _))) => {
            Err(Refusal::new(ResponseError::InvalidConfig, &broker.group_refusal(name)))
        }
    }
}

fn edits(asked: &Asked) -> Result<Vec<(String, Edit)>, Refusal> {
    let (mut seen, mut edits) = (HashSet::new(), Vec::new());
    for (name, operation, value) in &asked.operations {
        let name = name.as_str();
        if !seen.insert(name) {
            return Err(Refusal::invalid(&format!("Error due to duplicate config keys: {name:?}")));
        }
        let edit = match (*operation, value.as_ref().map(StrBytes::to_string)) {
            (DELETE, _) => Edit::Delete,
            (_, None) => {
                return Err(Refusal::invalid(&format!("Null value not supported for {name:?}")));
            }
            (SET, Some(value)) => Edit::Set(value),
            (APPEND, Some(items)) => Edit::Append(items),
            (SUBTRACT, Some(items)) => Edit::Subtract(items),
            _ => {
                return Err(Refusal::invalid(&format!(
                    "Unknown operation {operation} for {name:?}"
                )));
            }
        };
        edits.push((name.to_owned(), edit));
    }
    Ok(edits)
}
