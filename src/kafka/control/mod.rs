//! Every served API but Produce and Fetch: decode, ask the broker, encode.
//!
//! A reply grows only with its request and with the catalog, never with their product: a topic or
//! partition that is named many times is looked up once.

mod access;
mod alter_configs;
mod api_versions;
mod cluster;
mod config_resource;
mod create_partitions;
mod create_topics;
mod delete_records;
mod delete_topics;
mod denied;
mod describe_configs;
mod describe_topic_partitions;
mod find_coordinator;
pub mod groups;
mod leaders;
mod metadata;
mod offsets;
mod refusal;
mod replicas;
mod reply;
mod rights;
mod transactions;

use std::collections::HashSet;
use std::hash::Hash;

use bytes::{Bytes, BytesMut};
use futures_util::FutureExt;
use kafka_protocol::messages::{ApiKey, TopicName};
use kafka_protocol::protocol::StrBytes;

use super::Context;
use crate::wire::{Malformed, RequestHeader};
use reply::Reply;
use rights::Guarded;

/// The most topics that one request may create. The reply lists every setting of each.
const NEW_TOPICS_MAX: usize = 10_000;

/// Newer versions can carry a longer string, but older ones could not repeat it.
const STRING_BYTES_MAX: usize = i16::MAX as usize;

/// Appends the reply frame to `out`. An error means that the connection must be closed.
pub async fn answer(
    context: &Context<'_>,
    header: &RequestHeader,
    body: Bytes,
    out: &mut BytesMut,
) -> Result<(), Malformed> {
    let exchange = Exchange { context, header, body, out };
    match ApiKey::try_from(header.api_key) {
        Ok(ApiKey::ApiVersions) if !api_versions::is_served(header.version) => {
            // The body may have any shape, so it is not read. Every client can read version 0.
            exchange.reply(0, &api_versions::unsupported_version())
        }
        Ok(ApiKey::ApiVersions) => exchange.run(api_versions::answer).await,
        Ok(ApiKey::Metadata) => exchange.run(metadata::answer).await,
        Ok(ApiKey::ListOffsets) => exchange.run(offsets::list).await,
        Ok(ApiKey::OffsetForLeaderEpoch) => exchange.run(offsets::for_leader_epoch).await,
        Ok(ApiKey::FindCoordinator) => exchange.run(find_coordinator::answer).await,
        Ok(ApiKey::InitProducerId) => exchange.try_run(transactions::init).await,
        Ok(ApiKey::CreateTopics) => exchange.run(create_topics::answer).await,
        Ok(ApiKey::DeleteTopics) => exchange.run(delete_topics::answer).await,
        Ok(ApiKey::DeleteRecords) => exchange.run(delete_records::answer).await,
        Ok(ApiKey::CreatePartitions) => exchange.run(create_partitions::answer).await,
        Ok(ApiKey::DescribeConfigs) => exchange.run(describe_configs::answer).await,
        Ok(ApiKey::AlterConfigs) => exchange.run(alter_configs::replace).await,
        Ok(ApiKey::IncrementalAlterConfigs) => exchange.run(alter_configs::edit).await,
        Ok(ApiKey::ListConfigResources) => exchange.run(config_resource::list).await,
        Ok(ApiKey::DescribeLogDirs) => exchange.run(replicas::describe_log_dirs).await,
        Ok(ApiKey::AlterReplicaLogDirs) => exchange.run(replicas::alter_log_dirs).await,
        Ok(ApiKey::AlterPartitionReassignments) => {
            exchange.run(replicas::alter_reassignments).await
        }
        Ok(ApiKey::ListPartitionReassignments) => exchange.run(replicas::list_reassignments).await,
        Ok(ApiKey::ElectLeaders) => exchange.run(leaders::elect).await,
        Ok(ApiKey::DescribeQuorum) => exchange.run(leaders::describe_quorum).await,
        Ok(ApiKey::DescribeCluster) => exchange.run(cluster::describe).await,
        Ok(ApiKey::DescribeTopicPartitions) => {
            exchange.run(describe_topic_partitions::answer).await
        }
        Ok(ApiKey::DescribeAcls) => exchange.run(access::acls::describe).await,
        Ok(ApiKey::CreateAcls) => exchange.run(access::acls::create).await,
        Ok(ApiKey::DeleteAcls) => exchange.run(access::acls::delete).await,
        Ok(ApiKey::DescribeClientQuotas) => exchange.run(access::quotas::describe).await,
        Ok(ApiKey::AlterClientQuotas) => exchange.run(access::quotas::alter).await,
        Ok(ApiKey::DescribeUserScramCredentials) => exchange.run(access::users::describe).await,
        Ok(ApiKey::AlterUserScramCredentials) => exchange.run(access::users::alter).await,
        Ok(ApiKey::JoinGroup) => exchange.try_run(groups::classic::join).await,
        Ok(ApiKey::SyncGroup) => exchange.try_run(groups::classic::sync).await,
        Ok(ApiKey::Heartbeat) => exchange.try_run(groups::classic::heartbeat).await,
        Ok(ApiKey::LeaveGroup) => exchange.try_run(groups::classic::leave).await,
        Ok(ApiKey::ConsumerGroupHeartbeat) => exchange.try_run(groups::consumer::heartbeat).await,
        Ok(ApiKey::OffsetFetch) => exchange.try_run(groups::offsets::fetch).await,
        Ok(ApiKey::OffsetDelete) => exchange.try_run(groups::offsets::delete).await,
        Ok(ApiKey::ListGroups) => exchange.run(groups::admin::list).await,
        Ok(ApiKey::DescribeGroups) => exchange.try_run(groups::admin::describe_classic).await,
        Ok(ApiKey::ConsumerGroupDescribe) => {
            exchange.try_run(groups::admin::describe_consumer).await
        }
        Ok(ApiKey::DeleteGroups) => exchange.try_run(groups::admin::delete).await,
        Ok(ApiKey::AddPartitionsToTxn) => {
            exchange.try_run(transactions::producer::add_partitions).await
        }
        Ok(ApiKey::AddOffsetsToTxn) => exchange.try_run(transactions::producer::add_offsets).await,
        Ok(ApiKey::TxnOffsetCommit) => exchange.try_run(groups::txn_commit::answer).await,
        Ok(ApiKey::EndTxn) => exchange.try_run(transactions::producer::end).await,
        Ok(ApiKey::WriteTxnMarkers) => exchange.run(transactions::admin::write_markers).await,
        Ok(ApiKey::ListTransactions) => exchange.run(transactions::admin::list).await,
        Ok(ApiKey::DescribeTransactions) => exchange.try_run(transactions::admin::describe).await,
        Ok(ApiKey::DescribeProducers) => {
            exchange.run(transactions::admin::describe_producers).await
        }
        _ => Err(Malformed::new(format!("API key {} is not served", header.api_key))),
    }
}

/// One request, and the place for its reply.
struct Exchange<'a> {
    context: &'a Context<'a>,
    header: &'a RequestHeader,
    body: Bytes,
    out: &'a mut BytesMut,
}

impl<'a> Exchange<'a> {
    async fn run<R: Guarded<Response: Reply>, F: Future<Output = R::Response>>(
        self,
        handler: impl FnOnce(&'a Context<'a>, R) -> F,
    ) -> Result<(), Malformed> {
        self.try_run(|context, request| handler(context, request).map(Ok)).await
    }

    /// For a handler that may find its request malformed.
    async fn try_run<
        R: Guarded<Response: Reply>,
        F: Future<Output = Result<R::Response, Malformed>>,
    >(
        mut self,
        handler: impl FnOnce(&'a Context<'a>, R) -> F,
    ) -> Result<(), Malformed> {
        let version = self.header.version;
        let request: R = self.context.decode(&mut self.body)?;
        let response = match request.denial(self.context) {
            Some(denial) => denial,
            None => handler(self.context, request).await?,
        };
        self.reply(version, &response)
    }

    fn reply(self, version: i16, response: &impl Reply) -> Result<(), Malformed> {
        let Context { broker, caller, .. } = self.context;
        reply::send(broker.stats(), caller, self.out, self.header.correlation_id, version, response)
    }
}

fn text(text: &str) -> StrBytes {
    StrBytes::from_string(text.to_owned())
}

/// A copy, since a slice would pin its request.
fn kept(text: &StrBytes) -> Result<String, Malformed> {
    match text.len() {
        0..=STRING_BYTES_MAX => Ok(text.as_str().to_owned()),
        length => Err(Malformed(format!(
            "a string of {length} bytes is over the limit of {STRING_BYTES_MAX}"
        ))),
    }
}

/// Each topic's indexes, from partitions that are in order.
fn by_topic<T>(partitions: impl IntoIterator<Item = (uuid::Uuid, T)>) -> Vec<(uuid::Uuid, Vec<T>)> {
    let mut topics: Vec<(_, Vec<T>)> = Vec::new();
    for (id, partition) in partitions {
        match topics.last_mut() {
            Some((last, list)) if *last == id => list.push(partition),
            _ => topics.push((id, vec![partition])),
        }
    }
    topics
}

fn topic_name(name: &str) -> TopicName {
    TopicName(text(name))
}

/// Keeps the first item with each key. Kafka answers once for a topic, however often it is named.
fn distinct<T, K: Eq + Hash>(
    items: impl IntoIterator<Item = T>,
    key: impl Fn(&T) -> K,
) -> impl Iterator<Item = T> {
    let mut seen = HashSet::new();
    items.into_iter().filter(move |item| seen.insert(key(item)))
}
