//! CreateTopics.

use std::collections::HashMap;
use std::sync::Arc;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::create_topics_request::{CreatableReplicaAssignment, CreatableTopic};
use kafka_protocol::messages::create_topics_response::{
    CreatableTopicConfigs, CreatableTopicResult,
};
use kafka_protocol::messages::{CreateTopicsRequest, CreateTopicsResponse, TopicName};
use kafka_protocol::protocol::StrBytes;

use super::refusal::Refusal;
use super::{NEW_TOPICS_MAX, distinct};
use crate::auth::{Operation, Resource};
use crate::catalog::{Assignment, CatalogError, NewTopic, Topic};
use crate::config::TopicDefaults;
use crate::config::topic;
use crate::kafka::Context;

const FIRST_VERSION_WITH_SETTINGS: i16 = 5;

pub async fn answer(context: &Context<'_>, request: CreateTopicsRequest) -> CreateTopicsResponse {
    let outcomes = create(context, &request).await;
    let config = context.broker.config();
    let result = |(name, outcome): (TopicName, Result<Arc<Topic>, Refusal>)| {
        let mut result = CreatableTopicResult::default().with_name(name);
        let topic = match outcome {
            Ok(topic) => topic,
            Err(no) => return result.with_error_code(no.code).with_error_message(Some(no.message)),
        };
        result = result.with_error_message(None).with_topic_id(topic.id);
        if context.version < FIRST_VERSION_WITH_SETTINGS {
            return result;
        }
        if !context.may(Operation::DescribeConfigs, Resource::topic(&topic.name)) {
            return result
                .with_topic_config_error_code(ResponseError::TopicAuthorizationFailed.code());
        }
        result
            .with_configs(Some(settings(&config.topic_defaults, &topic)))
            .with_num_partitions(topic.partition_count())
            .with_replication_factor(context.broker.replication_factor(&topic))
    };
    CreateTopicsResponse::default().with_topics(outcomes.into_iter().map(result).collect())
}

/// One outcome for each distinct name: first those refused here, then the catalog's.
async fn create(
    context: &Context<'_>,
    request: &CreateTopicsRequest,
) -> Vec<(TopicName, Result<Arc<Topic>, Refusal>)> {
    let mut mentions: HashMap<&TopicName, usize> = HashMap::new();
    for asked in &request.topics {
        *mentions.entry(&asked.name).or_default() += 1;
    }
    let too_many = (mentions.len() > NEW_TOPICS_MAX).then(|| {
        let message = format!("one request creates at most {NEW_TOPICS_MAX} topics");
        Refusal::new(ResponseError::PolicyViolation, &message)
    });

    let (mut outcomes, mut names, mut new_topics) = (Vec::new(), Vec::new(), Vec::new());
    for asked in distinct(&request.topics, |asked| &asked.name) {
        let new_topic = match &too_many {
            Some(refusal) => Err(refusal.clone()),
            None if mentions[&asked.name] > 1 => Err(CatalogError::Duplicate.into()),
            None => new_topic(context, asked),
        };
        match new_topic {
            Ok(new_topic) => {
                names.push(asked.name.clone());
                new_topics.push(new_topic);
            }
            Err(refusal) => outcomes.push((asked.name.clone(), Err(refusal))),
        }
    }
    let created = context.broker.create_topics(context.caller, new_topics, request.validate_only);
    let created = created.await.into_iter().map(|outcome| outcome.map_err(Refusal::from));
    outcomes.extend(names.into_iter().zip(created));
    outcomes
}

fn new_topic(context: &Context<'_>, asked: &CreatableTopic) -> Result<NewTopic, Refusal> {
    context.require_of_topic_or_cluster(Operation::Create, &asked.name)?;
    let mut overrides = topic::Overrides::new();
    for setting in &asked.configs {
        let Some(value) = &setting.value else {
            let message = format!("setting {:?} has no value", setting.name.as_str());
            return Err(CatalogError::InvalidSetting(message).into());
        };
        overrides.insert(setting.name.to_string(), value.to_string());
    }
    let assignment = |asked: &CreatableReplicaAssignment| Assignment {
        partition: asked.partition_index,
        nodes: asked.broker_ids.iter().map(|node| node.0).collect(),
    };
    Ok(NewTopic {
        name: asked.name.to_string(),
        partitions: Some(asked.num_partitions).filter(|&count| count != -1),
        replication_factor: Some(asked.replication_factor).filter(|&factor| factor != -1),
        assignments: asked.assignments.iter().map(assignment).collect(),
        overrides,
    })
}

fn settings(defaults: &TopicDefaults, topic: &Topic) -> Vec<CreatableTopicConfigs> {
    let entry = |setting: topic::Described| {
        CreatableTopicConfigs::default()
            .with_name(StrBytes::from_static_str(setting.name))
            .with_value(Some(StrBytes::from_string(setting.value)))
            .with_read_only(topic::is_own(setting.name))
            .with_config_source(setting.source as i8)
    };
    topic::describe(defaults, &topic.overrides).into_iter().map(entry).collect()
}
