//! AlterConfigs, which replaces all that a resource was given, and IncrementalAlterConfigs, which edits it.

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
use crate::config::given::{Amendment, Owner};
use crate::config::quoted;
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
    let (mut refusals, mut topics, mut others) = (Vec::new(), Vec::new(), Vec::new());
    for (place, asked) in resources.iter().enumerate() {
        let decision = match mentions[&(asked.resource_type, &asked.name)] {
            1 => authorize(context, Operation::AlterConfigs, asked.resource_type, &asked.name)
                .and_then(|()| decide(&broker, asked, replace)),
            _ => Err(Refusal::invalid("Each resource must appear at most once.")),
        };
        refusals.push(decision.as_ref().err().cloned());
        match decision {
            Ok(Decision::Topic(topic)) => topics.push((place, topic)),
            Ok(Decision::Other(other)) => others.push((place, other)),
            Err(_) => {}
        }
    }
    let (places, others): (Vec<_>, _) = others.into_iter().unzip();
    let outcomes = context.broker.amend_settings(context.caller, others, validate_only).await;
    for (place, outcome) in places.into_iter().zip(outcomes) {
        refusals[place] = outcome.err().map(Refusal::from);
    }
    let (places, topics): (Vec<_>, _) = topics.into_iter().unzip();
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

enum Decision {
    Topic(Reconfiguration),
    Other(Amendment),
}

fn decide(broker: &Running<'_>, asked: &Asked, replace: bool) -> Result<Decision, Refusal> {
    let mut edits = edits(asked)?;
    let owner = match Resource::identify(asked.resource_type, &asked.name)? {
        Resource::Topic("") => {
            return Err(Refusal::invalid("Default topic resources are not allowed."));
        }
        Resource::Topic(name) => {
            return Ok(Decision::Topic(Reconfiguration { name: name.into(), replace, edits }));
        }
        Resource::Other(owner) => owner,
    };
    // None of these is ever set.
    edits.retain(|(name, edit)| !(*edit == Edit::Delete && THROTTLES.contains(&name.as_str())));
    match (edits.iter().find(|(name, _)| !owner.takes(name)), &owner) {
        (None, _) => Ok(Decision::Other(Amendment { owner, replace, edits })),
        (Some((name, _)), Owner::Group(_)) => {
            let message = format!("weirlog has no group setting {}", quoted(name));
            Err(Refusal::new(ResponseError::InvalidConfig, &message))
        }
        (Some((name, _)), _) => Err(Refusal::invalid(&broker.refusal(name))),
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
