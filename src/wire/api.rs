//! The APIs that the broker serves, each at the versions that Kafka 4.4 does.

use std::ops::RangeInclusive;

use kafka_protocol::messages::ApiKey;

#[derive(Debug)]
pub struct Api {
    pub key: ApiKey,
    pub name: &'static str,
    /// The versions that are served.
    pub versions: RangeInclusive<i16>,
    /// The lowest version that ApiVersions names.
    pub advertised_min: i16,
}

const fn api(key: ApiKey, name: &'static str, versions: RangeInclusive<i16>) -> Api {
    Api { key, name, advertised_min: *versions.start(), versions }
}

/// In key order.
pub const SERVED: &[Api] = &[
    // librdkafka before 2.11.1 stops compressing unless it sees version 0 (KAFKA-18659).
    Api { advertised_min: 0, ..api(ApiKey::Produce, "Produce", 3..=13) },
    api(ApiKey::Fetch, "Fetch", 4..=18),
    api(ApiKey::ListOffsets, "ListOffsets", 1..=11),
    api(ApiKey::Metadata, "Metadata", 0..=13),
    api(ApiKey::OffsetCommit, "OffsetCommit", 2..=10),
    api(ApiKey::OffsetFetch, "OffsetFetch", 1..=10),
    api(ApiKey::FindCoordinator, "FindCoordinator", 0..=6),
    api(ApiKey::JoinGroup, "JoinGroup", 0..=9),
    api(ApiKey::Heartbeat, "Heartbeat", 0..=4),
    api(ApiKey::LeaveGroup, "LeaveGroup", 0..=5),
    api(ApiKey::SyncGroup, "SyncGroup", 0..=5),
    api(ApiKey::DescribeGroups, "DescribeGroups", 0..=6),
    api(ApiKey::ListGroups, "ListGroups", 0..=5),
    api(ApiKey::SaslHandshake, "SaslHandshake", 0..=1),
    api(ApiKey::ApiVersions, "ApiVersions", 0..=5),
    api(ApiKey::CreateTopics, "CreateTopics", 2..=7),
    api(ApiKey::DeleteTopics, "DeleteTopics", 1..=6),
    api(ApiKey::DeleteRecords, "DeleteRecords", 0..=2),
    api(ApiKey::InitProducerId, "InitProducerId", 0..=5),
    api(ApiKey::OffsetForLeaderEpoch, "OffsetForLeaderEpoch", 2..=4),
    api(ApiKey::AddPartitionsToTxn, "AddPartitionsToTxn", 0..=5),
    api(ApiKey::AddOffsetsToTxn, "AddOffsetsToTxn", 0..=4),
    api(ApiKey::EndTxn, "EndTxn", 0..=5),
    api(ApiKey::WriteTxnMarkers, "WriteTxnMarkers", 1..=2),
    api(ApiKey::TxnOffsetCommit, "TxnOffsetCommit", 0..=6),
    api(ApiKey::DescribeAcls, "DescribeAcls", 1..=3),
    api(ApiKey::CreateAcls, "CreateAcls", 1..=3),
    api(ApiKey::DeleteAcls, "DeleteAcls", 1..=3),
    api(ApiKey::DescribeConfigs, "DescribeConfigs", 1..=4),
    api(ApiKey::AlterConfigs, "AlterConfigs", 0..=2),
    api(ApiKey::AlterReplicaLogDirs, "AlterReplicaLogDirs", 1..=2),
    api(ApiKey::DescribeLogDirs, "DescribeLogDirs", 1..=5),
    api(ApiKey::SaslAuthenticate, "SaslAuthenticate", 0..=2),
    api(ApiKey::CreatePartitions, "CreatePartitions", 0..=3),
    api(ApiKey::DeleteGroups, "DeleteGroups", 0..=3),
    api(ApiKey::ElectLeaders, "ElectLeaders", 0..=2),
    api(ApiKey::IncrementalAlterConfigs, "IncrementalAlterConfigs", 0..=1),
    api(ApiKey::AlterPartitionReassignments, "AlterPartitionReassignments", 0..=1),
    api(ApiKey::ListPartitionReassignments, "ListPartitionReassignments", 0..=0),
    api(ApiKey::OffsetDelete, "OffsetDelete", 0..=0),
    api(ApiKey::DescribeClientQuotas, "DescribeClientQuotas", 0..=1),
    api(ApiKey::AlterClientQuotas, "AlterClientQuotas", 0..=1),
    api(ApiKey::DescribeUserScramCredentials, "DescribeUserScramCredentials", 0..=0),
    api(ApiKey::AlterUserScramCredentials, "AlterUserScramCredentials", 0..=0),
    api(ApiKey::DescribeQuorum, "DescribeQuorum", 0..=2),
    api(ApiKey::DescribeCluster, "DescribeCluster", 0..=2),
    api(ApiKey::DescribeProducers, "DescribeProducers", 0..=0),
    api(ApiKey::DescribeTransactions, "DescribeTransactions", 0..=0),
    api(ApiKey::ListTransactions, "ListTransactions", 0..=2),
    api(ApiKey::ConsumerGroupHeartbeat, "ConsumerGroupHeartbeat", 0..=1),
    api(ApiKey::ConsumerGroupDescribe, "ConsumerGroupDescribe", 0..=1),
    api(ApiKey::ListConfigResources, "ListConfigResources", 0..=1),
    api(ApiKey::DescribeTopicPartitions, "DescribeTopicPartitions", 0..=0),
];

pub fn find(key: i16) -> Option<&'static Api> {
    SERVED.iter().find(|api| api.key as i16 == key)
}
