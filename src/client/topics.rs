//! Looking up, creating and deleting topics.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::create_topics_request::{CreatableTopic, CreatableTopicConfig};
use kafka_protocol::messages::delete_topics_request::DeleteTopicState;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::metadata_response::MetadataResponseTopic;
use kafka_protocol::messages::{
    BrokerId, CreateTopicsRequest, DeleteTopicsRequest, MetadataRequest, MetadataResponse,
    TopicName,
};
use kafka_protocol::protocol::Request;
use uuid::Uuid;

use super::{Client, ClientError, Retries, address, text};

/// In one request.
const TOPICS_ASKED_MAX: usize = 1000;
const SEEDS_MAX: usize = 16;

/// A topic and its leaders as last seen. Calls that take it mutably keep it fresh.
#[derive(Clone, Debug)]
#[cfg_attr(test, derive(Default))]
pub struct Topic {
    pub name: TopicName,
    /// Nil where the broker predates topic ids.
    pub id: Uuid,
    leaders: Vec<Option<Arc<str>>>,
}

impl Topic {
    pub fn partition_count(&self) -> i32 {
        self.leaders.len() as i32
    }

    pub fn check_partition(&self, partition: i32) -> Result<(), ClientError> {
        let last = self.partition_count() - 1;
        if (0..=last).contains(&partition) {
            return Ok(());
        }
        Err(ClientError::UnknownPartition { topic: self.name.to_string(), partition, last })
    }

    /// The `HOST:PORT` of the partition's leader.
    pub fn leader(&self, partition: i32) -> Result<&str, ClientError> {
        self.check_partition(partition)?;
        self.leaders[partition as usize].as_deref().ok_or_else(|| ClientError::Refused {
            action: format!("reach {}", self.describe(partition)),
            error: ResponseError::LeaderNotAvailable,
            message: None,
        })
    }

    /// Names a partition in a message.
    pub fn describe(&self, partition: i32) -> String {
        format!("partition {partition} of {:?}", self.name.as_str())
    }
}

pub struct NewTopic<'a> {
    pub name: &'a str,
    /// -1 takes the broker's default, here and for the replication factor.
    pub partitions: i32,
    pub replication_factor: i16,
    pub settings: BTreeMap<String, String>,
}

impl Client {
    /// Looks a topic up. With `create`, a broker that auto-creates topics is asked to.
    pub async fn topic(&mut self, name: &str, create: bool) -> Result<Topic, ClientError> {
        let mut retries = Retries::new(self.terms.timeout);
        let is_unknown =
            |error: &ClientError| error.code() == Some(ResponseError::UnknownTopicOrPartition);
        loop {
            let error = match self.metadata(name, create).await {
                Ok(topic) => return Ok(topic),
                Err(error) => error,
            };
            // Kafka also calls a topic unknown while it is auto-creating it.
            let outcome = if is_unknown(&error) && !create {
                Err(error)
            } else {
                retries.pause_after(error).await
            };
            match outcome {
                Err(error) if is_unknown(&error) => {
                    return Err(ClientError::UnknownTopic(name.into()));
                }
                other => other?,
            }
        }
    }

    /// Creates a topic and waits until metadata shows it.
    pub async fn create_topic(&mut self, new: &NewTopic<'_>) -> Result<Topic, ClientError> {
        let settings = new.settings.iter().map(|(name, value)| {
            CreatableTopicConfig::default().with_name(text(name)).with_value(Some(text(value)))
        });
        let topic = CreatableTopic::default()
            .with_name(TopicName(text(new.name)))
            .with_num_partitions(new.partitions)
            .with_replication_factor(new.replication_factor)
            .with_configs(settings.collect());
        let request = CreateTopicsRequest::default()
            .with_topics(vec![topic])
            .with_timeout_ms(self.timeout_ms());
        for result in self.call_controller(|_| request).await?.topics {
            let action = || format!("create topic {:?}", new.name);
            ClientError::check(result.error_code, result.error_message.as_ref(), action)?;
        }
        let mut retries = Retries::new(self.terms.timeout);
        loop {
            match self.metadata(new.name, false).await {
                Ok(topic) => return Ok(topic),
                Err(error) => retries.pause_after(error).await?,
            }
        }
    }

    pub async fn delete_topic(&mut self, name: &str) -> Result<(), ClientError> {
        let request = DeleteTopicsRequest::default().with_timeout_ms(self.timeout_ms());
        let topic = TopicName(text(name));
        let build = |version| match version {
            ..6 => request.with_topic_names(vec![topic]),
            _ => request.with_topics(vec![DeleteTopicState::default().with_name(Some(topic))]),
        };
        for result in self.call_controller(build).await?.responses {
            let action = || format!("delete topic {name:?}");
            ClientError::check(result.error_code, result.error_message.as_ref(), action)?;
        }
        Ok(())
    }

    /// Sends one admin change. It is not retried, since a lost reply may hide a success.
    pub async fn call_controller<R: Request>(
        &mut self,
        build: impl FnOnce(i16) -> R,
    ) -> Result<R::Response, ClientError> {
        let cluster = self.cluster().await?;
        match cluster.brokers.iter().find(|broker| broker.node_id == cluster.controller_id) {
            Some(controller) => self.call(&address(&controller.host, controller.port), build).await,
            None => self.call_any(build).await,
        }
    }

    /// The brokers and the cluster's id, without any topic.
    pub async fn cluster(&mut self) -> Result<MetadataResponse, ClientError> {
        self.call_any(|_| MetadataRequest::default().with_topics(Some(Vec::new()))).await
    }

    /// Updates the leaders if it can. A passing failure is left for the next request to meet.
    pub(super) async fn refresh(&mut self, topic: &mut Topic) -> Result<(), ClientError> {
        match self.metadata(&topic.name, false).await {
            Ok(fresh) if fresh.id != topic.id => {
                return Err(ClientError::TopicReplaced(topic.name.to_string()));
            }
            Ok(fresh) => *topic = fresh,
            Err(error) if error.is_retriable() => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }

    async fn metadata(&mut self, name: &str, create: bool) -> Result<Topic, ClientError> {
        self.topics(&[name.into()], create).await?.remove(0)
    }

    /// Looks each of `names` up, without retries.
    pub async fn topics(
        &mut self,
        names: &[String],
        create: bool,
    ) -> Result<Vec<Result<Topic, ClientError>>, ClientError> {
        let mut topics = Vec::new();
        for names in names.chunks(TOPICS_ASKED_MAX) {
            let ask = |name: &String| {
                MetadataRequestTopic::default().with_name(Some(TopicName(text(name))))
            };
            let request = MetadataRequest::default()
                .with_topics(Some(names.iter().map(ask).collect()))
                .with_allow_auto_topic_creation(create);
            let reply = self.call_any(|_| request).await?;
            ClientError::check(reply.error_code, None, || format!("look up topic {:?}", names[0]))?;
            let ids = reply.brokers.iter().map(|broker| broker.node_id);
            let brokers: HashMap<_, Arc<str>> = ids.zip(addresses(&reply).map(Arc::from)).collect();
            for address in brokers.values() {
                if self.seeds.len() < SEEDS_MAX
                    && !self.seeds.iter().any(|seed| **seed == **address)
                {
                    self.seeds.push(address.to_string());
                }
            }
            let named = reply.topics.into_iter().map(|topic| (topic.name.clone(), topic));
            let mut found: HashMap<_, _> = named.collect();
            for name in names.iter().map(|name| TopicName(text(name))) {
                let listed = found.remove(&Some(name.clone())).unwrap_or_default();
                topics.push(with_leaders(name, listed, &brokers));
            }
        }
        Ok(topics)
    }
}

/// Of a cluster's brokers.
pub fn addresses(cluster: &MetadataResponse) -> impl Iterator<Item = String> {
    cluster.brokers.iter().map(|broker| address(&broker.host, broker.port))
}

fn with_leaders(
    name: TopicName,
    found: MetadataResponseTopic,
    brokers: &HashMap<BrokerId, Arc<str>>,
) -> Result<Topic, ClientError> {
    let action = || format!("look up topic {:?}", name.as_str());
    ClientError::check(found.error_code, None, action)?;
    if found.partitions.is_empty() {
        let error = ResponseError::LeaderNotAvailable;
        return Err(ClientError::Refused { action: action(), error, message: None });
    }
    let mut leaders = vec![None; found.partitions.len()];
    for partition in &found.partitions {
        if let Some(leader) = leaders.get_mut(partition.partition_index as usize) {
            *leader = brokers.get(&partition.leader_id).cloned();
        }
    }
    Ok(Topic { name, id: found.topic_id, leaders })
}
