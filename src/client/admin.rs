//! Describing topics, and changing their settings and their number of partitions.

use std::collections::{BTreeMap, BTreeSet};

use kafka_protocol::ResponseError;
use kafka_protocol::messages::create_partitions_request::CreatePartitionsTopic;
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::describe_configs_response::DescribeConfigsResourceResult;
use kafka_protocol::messages::incremental_alter_configs_request::{
    AlterConfigsResource, AlterableConfig,
};
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::metadata_response::MetadataResponseTopic;
use kafka_protocol::messages::{
    BrokerId, CreatePartitionsRequest, DescribeConfigsRequest, IncrementalAlterConfigsRequest,
    MetadataRequest, TopicName,
};
use serde::Serialize;

use super::{Client, ClientError, text};

const TOPIC_RESOURCE: i8 = 2;
const TOPIC_SOURCE: i8 = 1;
const DEFAULT_SOURCE: i8 = 5;
const SET: i8 = 0;
const DELETE: i8 = 1;

/// Where a partition's copies are, as broker ids.
#[derive(Serialize)]
pub struct Placement {
    pub partition: i32,
    pub leader: Option<i32>,
    pub replicas: Vec<i32>,
    pub in_sync: Vec<i32>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Source {
    Topic,
    Broker,
    Default,
}

#[derive(Serialize)]
pub struct Setting {
    pub value: Option<String>,
    pub source: Source,
    /// What holds without the topic's own value, if the broker tells.
    #[serde(skip)]
    pub fallback: Option<String>,
}

/// A new value for each name, or `None` to remove the topic's own.
pub type SettingChanges = BTreeMap<String, Option<String>>;

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Check,
    Apply,
}

impl Client {
    /// The partitions of those of `names` that exist, or of all topics.
    pub async fn placements(
        &mut self,
        names: Option<&BTreeSet<String>>,
    ) -> Result<BTreeMap<String, Vec<Placement>>, ClientError> {
        let topic = |name| MetadataRequestTopic::default().with_name(Some(TopicName(text(name))));
        let request = MetadataRequest::default()
            .with_topics(names.map(|names| names.iter().map(String::as_str).map(topic).collect()))
            .with_allow_auto_topic_creation(false);
        let reply = self.retry(async |client| client.call_any(|_| request.clone()).await).await?;
        ClientError::check(reply.error_code, None, || "list topics".into())?;
        let found = reply.topics.into_iter().filter(|topic| !topic.partitions.is_empty());
        Ok(found.map(placements).collect())
    }

    pub(super) async fn partition_counts(
        &mut self,
        names: &BTreeSet<String>,
    ) -> Result<BTreeMap<String, i32>, ClientError> {
        let found = self.placements(Some(names)).await?.into_iter();
        Ok(found.map(|(name, partitions)| (name, partitions.len() as i32)).collect())
    }

    /// Every setting of a topic, defaults included.
    pub async fn settings(
        &mut self,
        topic: &str,
    ) -> Result<BTreeMap<String, Setting>, ClientError> {
        let resource = DescribeConfigsResource::default()
            .with_resource_type(TOPIC_RESOURCE)
            .with_resource_name(text(topic))
            .with_configuration_keys(None);
        let request = DescribeConfigsRequest::default()
            .with_resources(vec![resource])
            .with_include_synonyms(true);
        let found = self.call_any(|_| request).await?.results.pop().unwrap_or_default();
        if found.error_code == ResponseError::UnknownTopicOrPartition.code() {
            return Err(ClientError::UnknownTopic(topic.into()));
        }
        let action = || format!("read the settings of topic {topic:?}");
        ClientError::check(found.error_code, found.error_message.as_ref(), action)?;
        Ok(found.configs.iter().map(|config| (config.name.to_string(), setting(config))).collect())
    }

    pub async fn alter_settings(
        &mut self,
        topic: &str,
        changes: &SettingChanges,
        mode: Mode,
    ) -> Result<(), ClientError> {
        let configs = changes.iter().map(|(name, value)| {
            AlterableConfig::default()
                .with_name(text(name))
                .with_config_operation(if value.is_some() { SET } else { DELETE })
                .with_value(value.as_deref().map(text))
        });
        let resource = AlterConfigsResource::default()
            .with_resource_type(TOPIC_RESOURCE)
            .with_resource_name(text(topic))
            .with_configs(configs.collect());
        let request = IncrementalAlterConfigsRequest::default()
            .with_resources(vec![resource])
            .with_validate_only(mode == Mode::Check);
        self.call_controller(|_| request).await?.responses.iter().try_for_each(|result| {
            let action = || format!("change the settings of topic {topic:?}");
            ClientError::check(result.error_code, result.error_message.as_ref(), action)
        })
    }

    /// Raises the number of partitions to `count`.
    pub async fn grow(&mut self, topic: &str, count: i32, mode: Mode) -> Result<(), ClientError> {
        let wanted = CreatePartitionsTopic::default()
            .with_name(TopicName(text(topic)))
            .with_count(count)
            .with_assignments(None);
        let request = CreatePartitionsRequest::default()
            .with_topics(vec![wanted])
            .with_timeout_ms(self.timeout_ms())
            .with_validate_only(mode == Mode::Check);
        self.call_controller(|_| request).await?.results.iter().try_for_each(|result| {
            let action = || format!("add partitions to topic {topic:?}");
            ClientError::check(result.error_code, result.error_message.as_ref(), action)
        })
    }
}

fn placements(topic: MetadataResponseTopic) -> (String, Vec<Placement>) {
    let ids = |brokers: &[BrokerId]| brokers.iter().map(|id| id.0).collect();
    let partitions = topic.partitions.iter().map(|each| Placement {
        partition: each.partition_index,
        leader: Some(each.leader_id.0).filter(|&id| id >= 0),
        replicas: ids(&each.replica_nodes),
        in_sync: ids(&each.isr_nodes),
    });
    let mut partitions: Vec<_> = partitions.collect();
    partitions.sort_by_key(|each| each.partition);
    (topic.name.unwrap_or_default().to_string(), partitions)
}

fn setting(config: &DescribeConfigsResourceResult) -> Setting {
    // Synonyms come in order of precedence. One such as log.retention.hours has another unit.
    let beneath = config.synonyms.iter().find(|synonym| synonym.source != TOPIC_SOURCE);
    let beneath = beneath.filter(|synonym| synonym.name.ends_with(config.name.as_str()));
    Setting {
        value: config.value.as_ref().map(ToString::to_string),
        source: match config.config_source {
            TOPIC_SOURCE => Source::Topic,
            DEFAULT_SOURCE => Source::Default,
            _ => Source::Broker,
        },
        fallback: beneath.and_then(|synonym| synonym.value.as_ref()).map(ToString::to_string),
    }
}
