//! DeleteTopics, by name or by id.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::delete_topics_response::DeletableTopicResult;
use kafka_protocol::messages::{DeleteTopicsRequest, DeleteTopicsResponse};
use uuid::Uuid;

use super::refusal::Refusal;
use super::{distinct, topic_name};
use crate::catalog::TopicRef;
use crate::kafka::Context;

pub async fn answer(context: &Context<'_>, request: DeleteTopicsRequest) -> DeleteTopicsResponse {
    // Version 6 fills the second list, and older ones the first.
    let by_name = request.topic_names.into_iter().map(|name| (Some(name), Uuid::nil()));
    let asked = by_name.chain(request.topics.into_iter().map(|t| (t.name, t.topic_id)));

    let (mut responses, mut pending, mut targets) = (Vec::new(), Vec::new(), Vec::new());
    let ambiguous = Refusal::new(ResponseError::InvalidRequest, "give either a name or an id");
    for (name, id) in asked {
        let target = match (&name, id.is_nil()) {
            (Some(name), true) => Some(TopicRef::Name(name.to_string())),
            (None, false) => Some(TopicRef::Id(id)),
            _ => None,
        };
        let result = DeletableTopicResult::default().with_name(name).with_topic_id(id);
        match target {
            Some(target) => {
                pending.push(result);
                targets.push(target);
            }
            None => responses.push(refused(result, ambiguous.clone())),
        }
    }

    let catalog = context.broker.catalog();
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

fn refused(result: DeletableTopicResult, refusal: Refusal) -> DeletableTopicResult {
    result.with_error_code(refusal.code).with_error_message(Some(refusal.message))
}
