//! The one way out for a reply, which counts the error that it may carry.

use bytes::BytesMut;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{self, ApiKey};
use kafka_protocol::protocol::{Encodable, HeaderVersion, StrBytes};

use crate::broker::Caller;
use crate::stats::Stats;
use crate::wire::{self, Malformed};

/// An error, and the reply's own words for it.
type Fault<'a> = (ResponseError, Option<&'a StrBytes>);

/// An API cannot be served until its reply is in the table below.
pub trait Reply: Encodable + HeaderVersion {
    const API: ApiKey;

    fn first_fault(&self) -> Option<Fault<'_>>;
}

/// Appends the reply's frame to `out`.
pub fn send<R: Reply>(
    stats: &Stats,
    caller: &Caller,
    out: &mut BytesMut,
    correlation_id: i32,
    version: i16,
    reply: &R,
) -> Result<(), Malformed> {
    if let Some((error, words)) = reply.first_fault() {
        let words = words.map(|words| format!(" ({})", &**words)).unwrap_or_default();
        stats.add_error(R::API as i16);
        caller.usage.borrow_mut().note_refusal(format_args!("{:?}: {error}{words}", R::API));
    }
    wire::encode_response(out, correlation_id, version, reply)
}

/// The code's error, unless it is a step that a healthy client takes in its stride.
fn fault(api: ApiKey, code: i16) -> Option<ResponseError> {
    use ResponseError::*;
    match (api, ResponseError::try_from_code(code)?) {
        (_, MemberIdRequired | RebalanceInProgress | UnstableOffsetCommit) => None,
        (ApiKey::ElectLeaders, ElectionNotNeeded) => None,
        // The request crossed a heartbeat that raised the epoch, and is sent again.
        (ApiKey::OffsetCommit | ApiKey::OffsetFetch, StaleMemberEpoch) => None,
        // This is how a client finds our versions,
        (ApiKey::ApiVersions, UnsupportedVersion) => None,
        // and this how it finds that a group is a classic one.
        (ApiKey::ConsumerGroupDescribe, GroupIdNotFound) => None,
        (_, error) => Some(error),
    }
}

/// Follows lists down to an `error_code`, or to one that has an `error_message` beside it.
macro_rules! fault_at {

    ($part:expr, error_message) => {
        fault(Self::API, $part.error_code).map(|error| (error, $part.error_message.as_ref()))
    };
    ($part:expr, $code:ident) => {
        fault(Self::API, $part.$code).map(|error| (error, None))
    };
    ($part:expr, $list:ident . $($rest:ident).+) => {
        $part.$list.iter().find_map(|item| fault_at!(item, $($rest).+))
    };
}

macro_rules! replies {
    ($($api:ident, $reply:ident: $($($step:ident).+),+;)*) => {$(
        impl Reply for messages::$reply {
            const API: ApiKey = ApiKey::$api;

            fn first_fault(&self) -> Option<Fault<'_>> {
                None$(.or_else(|| fault_at!(self, $($step).+)))+
            }
        }
    )*};
}

// Every place where each reply can carry an error.
replies! {
    AddOffsetsToTxn, AddOffsetsToTxnResponse: error_code;
    AddPartitionsToTxn, AddPartitionsToTxnResponse:
        error_code, results_by_topic_v3_and_below.results_by_partition.partition_error_code,
        results_by_transaction.topic_results.results_by_partition.partition_error_code;
    AlterClientQuotas, AlterClientQuotasResponse: entries.error_message;
    AlterConfigs, AlterConfigsResponse: responses.error_message;
    AlterPartitionReassignments, AlterPartitionReassignmentsResponse:
        error_message, responses.partitions.error_message;
    AlterReplicaLogDirs, AlterReplicaLogDirsResponse: results.partitions.error_code;
    AlterUserScramCredentials, AlterUserScramCredentialsResponse: results.error_message;
    ApiVersions, ApiVersionsResponse: error_code;
    ConsumerGroupDescribe, ConsumerGroupDescribeResponse: groups.error_message;
    ConsumerGroupHeartbeat, ConsumerGroupHeartbeatResponse: error_message;
    CreateAcls, CreateAclsResponse: results.error_message;
    CreatePartitions, CreatePartitionsResponse: results.error_message;
    CreateTopics, CreateTopicsResponse: topics.error_message;
    DeleteAcls, DeleteAclsResponse: filter_results.error_message;
    DeleteGroups, DeleteGroupsResponse: results.error_message;
    DeleteRecords, DeleteRecordsResponse: topics.partitions.error_code;
    DeleteTopics, DeleteTopicsResponse: responses.error_message;
    DescribeAcls, DescribeAclsResponse: error_message;
    DescribeClientQuotas, DescribeClientQuotasResponse: error_message;
    DescribeCluster, DescribeClusterResponse: error_message;
    DescribeConfigs, DescribeConfigsResponse: results.error_message;
    DescribeGroups, DescribeGroupsResponse: groups.error_message;
    DescribeLogDirs, DescribeLogDirsResponse: error_code, results.error_code;
    DescribeProducers, DescribeProducersResponse: topics.partitions.error_code;
    DescribeQuorum, DescribeQuorumResponse: error_message, topics.partitions.error_message;
    DescribeTopicPartitions, DescribeTopicPartitionsResponse:
        topics.error_code, topics.partitions.error_code;
    DescribeTransactions, DescribeTransactionsResponse: transaction_states.error_code;
    DescribeUserScramCredentials, DescribeUserScramCredentialsResponse:
        error_message, results.error_message;
    ElectLeaders, ElectLeadersResponse:
        replica_election_results.partition_result.error_message, error_code;
    EndTxn, EndTxnResponse: error_code;
    FindCoordinator, FindCoordinatorResponse: error_message, coordinators.error_message;
    Heartbeat, HeartbeatResponse: error_code;
    IncrementalAlterConfigs, IncrementalAlterConfigsResponse: responses.error_message;
    InitProducerId, InitProducerIdResponse: error_code;
    JoinGroup, JoinGroupResponse: error_code;
    LeaveGroup, LeaveGroupResponse: error_code, members.error_code;
    ListConfigResources, ListConfigResourcesResponse: error_code;
    ListGroups, ListGroupsResponse: error_code;
    ListOffsets, ListOffsetsResponse: topics.partitions.error_code;
    ListPartitionReassignments, ListPartitionReassignmentsResponse: error_message;
    ListTransactions, ListTransactionsResponse: error_code;
    Metadata, MetadataResponse: error_code, topics.error_code, topics.partitions.error_code;
    OffsetCommit, OffsetCommitResponse: topics.partitions.error_code;
    OffsetDelete, OffsetDeleteResponse: error_code, topics.partitions.error_code;
    OffsetFetch, OffsetFetchResponse:
        error_code, topics.partitions.error_code,
        groups.error_code, groups.topics.partitions.error_code;
    OffsetForLeaderEpoch, OffsetForLeaderEpochResponse: topics.partitions.error_code;
    SyncGroup, SyncGroupResponse: error_code;
    TxnOffsetCommit, TxnOffsetCommitResponse: topics.partitions.error_code;
    WriteTxnMarkers, WriteTxnMarkersResponse: markers.topics.partitions.error_code;
}
