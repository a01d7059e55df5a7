//! DeleteTopics, by name or by id.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::delete_topics_response::DeletableTopicResult;
use kafka_protocol::messages::{DeleteTopicsRequest, DeleteTopicsResponse};
use uuid::Uuid;

use super::refusal::Refusal;
use super::{distinct, topic_name};
use crate::auth::{Operation, Resource};
use crate::catalog::{CatalogError, Snapshot, TopicRef};
use crate::kafka::Context;

pub async fn answer(context: &Context<'_>, request: DeleteTopicsRequest) -> DeleteTopicsResponse {
    // Version 6 fills the second list, and older ones the first.
    let by_name = request.topic_names.into_iter().map(|name| (Some(name), Uuid::nil()));
    let asked = by_name.chain(request.topics.into_iter().map(|t| (t.name, t.topic_id)));

    let catalog = context.broker.catalog();
    let (mut refusals, mut pending, mut targets) = (Vec::new(), Vec::new(), Vec::new());
    for (name, id) in asked {
        let mut result = DeletableTopicResult::default().with_name(name).with_topic_id(id);
        match target(context, &catalog, &mut result) {
            Ok(target) => {
                pending.push(result);
                targets.push(target);
            }
            Err(refusal) => refusals.push(refused(result, refusal)),
        }
    }
    let mut responses = Vec::from_iter(distinct(refusals, |one| (one.name.clone(), one.topic_id)));

    let outcomes = context.broker.delete_topics(context.caller, targets).await;
    // Every mention of one topic has the same outcome, whether by its name or by its id.
    let identity = |(result, _): &(DeletableTopicResult, _)| match result
        .name
        .as_ref()
        .and_then(|name| catalog.by_name(name))
    {
        Some(topic) => (None, topic.id),
        None => (result.name.clone(), result.topic_id),
    };
    for (result, outcome) in distinct(pending.into_iter().zip(outcomes), identity) {
        responses.push(match outcome {
            Ok(topic) => result.with_name(Some(topic_name(&topic.name))).with_topic_id(topic.id),
            Err(error) => refused(result, error.into()),
        });
    }
    DeleteTopicsResponse::default().with_responses(responses)
}

/// What the entry names, if the caller may delete it. One who may only describe it is told its name,
/// or that it does not exist.
fn target(
    context: &Context<'_>,
    catalog: &Snapshot,
    entry: &mut DeletableTopicResult,
) -> Result<TopicRef, Refusal> {
    match (&entry.name, entry.topic_id.is_nil()) {
        (Some(name), true) => {
            match context.require_of_topic_or_cluster(Operation::Delete, name) {
                Err(_) if context.may_see_topic(name) && catalog.by_name(name).is_none() => {
                    return Err(CatalogError::UnknownName.into());
                }
                verdict => verdict?,
            }
            if !context.may(Operation::Delete, Resource::CLUSTER) {
                context.require(Operation::Describe, Resource::topic(name))?;
            }
            Ok(TopicRef::Name(name.to_string()))
        }
        (None, false) => {
            let topic = catalog.by_id(entry.topic_id).ok_or(CatalogError::UnknownId)?;
            context.require_of_topic_or_cluster(Operation::Delete, &topic.name).inspect_err(
                |_| {
                    entry.name =
                        context.may_see_topic(&topic.name).then(|| topic_name(&topic.name));
                },
            )?;
            Ok(TopicRef::Id(topic.id))
        }
        _ => Err(Refusal::new(ResponseError::InvalidRequest, "give either a name or an id")),
    }
}

fn refused(result: DeletableTopicResult, refusal: Refusal) -> DeletableTopicResult {
    result.with_error_code(refusal.code).with_error_message(Some(refusal.message))
}
