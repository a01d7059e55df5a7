//! Metadata: the broker's address, and topics by name or id, created on demand.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::metadata_response::{
    MetadataResponseBroker, MetadataResponsePartition, MetadataResponseTopic,
};
use kafka_protocol::messages::{MetadataRequest, MetadataResponse, TopicName};
use uuid::Uuid;

use super::cluster::NODE;
use super::refusal::catalog_error;
use super::{NEW_TOPICS_MAX, distinct, text, topic_name};
use crate::auth::{Operation, Resource};
use crate::catalog::{self, CatalogError, NewTopic, OFFSETS_TOPIC, Placement, Snapshot, Topic};
use crate::kafka::Context;
use crate::wire::TopicKey;

/// Versions 10 and 11 have the field, but Kafka refuses its use.
const FIRST_VERSION_WITH_IDS: i16 = 12;
const DENIED: ResponseError = ResponseError::TopicAuthorizationFailed;

pub async fn answer(context: &Context<'_>, request: MetadataRequest) -> MetadataResponse {
    if is_first_to_want_offsets(context, &request) {
        context.broker.open_offsets_topic(context.caller).await;
    }
    let catalog = context.broker.catalog();
    // Version 0 has no null list, and uses the empty one for "all".
    let asked = request.topics.filter(|topics| context.version > 0 || !topics.is_empty());
    let mut topics = match asked {
        None => {
            let visible = catalog.topics().filter(|topic| context.may_see_topic(&topic.name));
            visible.map(|topic| described(topic)).collect()
        }
        Some(asked) if asked.iter().all(|t| t.topic_id.is_nil() && t.name.is_some()) => {
            let names = distinct(asked.into_iter().filter_map(|t| t.name), TopicName::clone);
            let mut topics: Vec<_> = names.map(|name| by_name(context, &catalog, name)).collect();
            if request.allow_auto_topic_creation
                && context.broker.config().topic_defaults.auto_create
            {
                create_missing(context, &mut topics).await;
            }
            topics
        }
        Some(asked)
            if context.version >= FIRST_VERSION_WITH_IDS
                && asked.iter().any(|t| !t.topic_id.is_nil()) =>
        {
            // As in Kafka, names that come beside ids are ignored.
            let ids = asked.iter().map(|topic| topic.topic_id).filter(|id| !id.is_nil());
            distinct(ids, Uuid::clone).map(|id| by_id(context, &catalog, id)).collect()
        }
        Some(asked) => return invalid_request(asked),
    };
    if request.include_topic_authorized_operations {
        for topic in topics.iter_mut().filter(|topic| topic.error_code != DENIED.code()) {
            if let Some(name) = &topic.name {
                topic.topic_authorized_operations = context.operations(Resource::topic(name));
            }
        }
    }

    let broker = MetadataResponseBroker::default()
        .with_node_id(NODE)
        .with_host(text(context.host))
        .with_port(context.port.into());
    let mut response = MetadataResponse::default()
        .with_brokers(vec![broker])
        .with_cluster_id(Some(text(context.broker.cluster_id())))
        .with_controller_id(NODE)
        .with_topics(topics);
    if request.include_cluster_authorized_operations {
        response.cluster_authorized_operations = context.operations(Resource::CLUSTER);
    }
    response
}

/// Kafka has that topic whether or not clients may create any. Here it is made for its first reader.
fn is_first_to_want_offsets(context: &Context<'_>, request: &MetadataRequest) -> bool {
    let mut names = request.topics.iter().flatten().filter_map(|topic| topic.name.as_ref());
    names.any(|name| name.as_str() == OFFSETS_TOPIC)
        && context.broker.catalog().by_name(OFFSETS_TOPIC).is_none()
        && context.may(Operation::Read, Resource::topic(OFFSETS_TOPIC))
}

/// Why no topic has this name.
pub fn missing(name: &str) -> ResponseError {
    match catalog::check_name(name) {
        Ok(()) => ResponseError::UnknownTopicOrPartition,
        Err(_) => ResponseError::InvalidTopicException,
    }
}

fn by_name(context: &Context<'_>, catalog: &Snapshot, name: TopicName) -> MetadataResponseTopic {
    match context.find_named(catalog, &name, Operation::Describe) {
        Ok(topic) => described(topic),
        Err(DENIED) => failed(DENIED, Some(name), Uuid::nil()),
        Err(_) => failed(missing(&name), Some(name), Uuid::nil()),
    }
}

fn by_id(context: &Context<'_>, catalog: &Snapshot, id: Uuid) -> MetadataResponseTopic {
    match context.find_topic(catalog, &TopicKey::Id(id), Operation::Describe) {
        Ok(topic) => described(topic),
        Err(error) => failed(error, None, id),
    }
}

/// Replaces each "unknown topic" entry with the topic, newly created. Those past the limit of one
/// request stay unknown, and are created when the client asks again.
async fn create_missing(context: &Context<'_>, topics: &mut [MetadataResponseTopic]) {
    let (entries, new_topics): (Vec<_>, Vec<_>) = topics
        .iter_mut()
        .filter(|entry| entry.error_code == ResponseError::UnknownTopicOrPartition.code())
        .filter_map(|entry| {
            let name = entry.name.as_ref()?.as_str();
            if let Err(error) = context.require_of_topic_or_cluster(Operation::Create, name) {
                entry.error_code = error.code();
                return None;
            }
            let new_topic = NewTopic::named(name);
            Some((entry, new_topic))
        })
        .take(NEW_TOPICS_MAX)
        .unzip();
    if entries.is_empty() {
        return;
    }
    let outcomes = context.broker.create_topics(context.caller, new_topics, false).await;
    let catalog = context.broker.catalog();
    for (entry, outcome) in entries.into_iter().zip(outcomes) {
        match outcome {
            Ok(topic) => *entry = described(&topic),
            // Another client was first.
            Err(CatalogError::AlreadyExists(name)) => {
                *entry = by_name(context, &catalog, topic_name(&name))
            }
            // "Unknown" is the answer after which every client asks again.
            Err(CatalogError::Storage(_)) => {}
            Err(error) => entry.error_code = catalog_error(&error).code(),
        }
    }
}

fn described(topic: &Topic) -> MetadataResponseTopic {
    let partition = |(index, placement): (i32, &Placement)| {
        MetadataResponsePartition::default()
            .with_partition_index(index)
            .with_leader_id(NODE)
            .with_leader_epoch(placement.leader_epoch)
            .with_replica_nodes(vec![NODE])
            .with_isr_nodes(vec![NODE])
    };
    MetadataResponseTopic::default()
        .with_name(Some(topic_name(&topic.name)))
        .with_topic_id(topic.id)
        .with_is_internal(topic.is_internal())
        .with_partitions((0..).zip(&topic.partitions).map(partition).collect())
}

fn failed(error: ResponseError, name: Option<TopicName>, id: Uuid) -> MetadataResponseTopic {
    MetadataResponseTopic::default().with_error_code(error.code()).with_name(name).with_topic_id(id)
}

fn invalid_request(asked: Vec<MetadataRequestTopic>) -> MetadataResponse {
    let error = ResponseError::InvalidRequest;
    // A reply's name may be null only from version 12.
    let refuse = |topic: MetadataRequestTopic| {
        failed(error, Some(topic.name.unwrap_or_default()), topic.topic_id)
    };
    MetadataResponse::default()
        .with_error_code(error.code())
        .with_topics(asked.into_iter().map(refuse).collect())
}
