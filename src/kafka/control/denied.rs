//! The reply to a request that is refused as a whole, with the error where Kafka puts it.

use std::collections::BTreeSet;

use kafka_protocol::messages::*;
use kafka_protocol::protocol::{Request, StrBytes};

use super::access::quotas;
use super::groups::NULL_PROTOCOL_SINCE;
use super::refusal::{Refusal, with_outcome};
use super::transactions::MANY_TRANSACTIONS_SINCE;

pub trait Deniable: Request {
    fn denied(&self, no: Refusal, version: i16) -> Self::Response;
}

macro_rules! denials {
    (
        only_a_code { $($plain:ident),* $(,)? }
        |$request:ident, $no:ident, $version:ident| { $($other:ident => $reply:expr;)* }
    ) => {
        $(impl Deniable for $plain {
            fn denied(&self, no: Refusal, _: i16) -> Self::Response {
                Self::Response::default().with_error_code(no.code)
            }
        })*
        $(impl Deniable for $other {
            #[allow(unused_variables)]
            fn denied(&self, $no: Refusal, $version: i16) -> Self::Response {
                let $request = self;
                $reply
            }
        })*
    };
}

/// A part of a reply with the refusal's code and message.
macro_rules! refused {
    ($part:ty, $no:ident) => {
        with_outcome!(<$part>::default(), Err::<(), _>($no.clone()))
    };
}

/// The topics of an OffsetCommit or a TxnOffsetCommit, with the code in each partition.
macro_rules! uncommitted {
    ($request:ident, $no:ident, $topic:ty, $partition:ty) => {
        each(&$request.topics, |topic| {
            let partitions = each(&topic.partitions, |asked| {
                <$partition>::default()
                    .with_partition_index(asked.partition_index)
                    .with_error_code($no.code)
            });
            <$topic>::default()
                .with_name(topic.name.clone())
                .with_topic_id(topic.topic_id)
                .with_partitions(partitions)
        })
    };
}

fn each<T, U>(items: impl IntoIterator<Item = T>, answer: impl Fn(T) -> U) -> Vec<U> {
    items.into_iter().map(answer).collect()
}

denials! {
    only_a_code {
        SyncGroupRequest, HeartbeatRequest, LeaveGroupRequest, OffsetDeleteRequest,
        AddOffsetsToTxnRequest, EndTxnRequest, DescribeLogDirsRequest, ListConfigResourcesRequest,
    }
    |request, no, version| {
        JoinGroupRequest => JoinGroupResponse::default()
            .with_error_code(no.code)
            .with_protocol_name((version < NULL_PROTOCOL_SINCE).then(StrBytes::default));
        ConsumerGroupHeartbeatRequest => refused!(ConsumerGroupHeartbeatResponse, no);
        OffsetCommitRequest => OffsetCommitResponse::default().with_topics(uncommitted!(
            request,
            no,
            offset_commit_response::OffsetCommitResponseTopic,
            offset_commit_response::OffsetCommitResponsePartition
        ));
        TxnOffsetCommitRequest => TxnOffsetCommitResponse::default().with_topics(uncommitted!(
            request,
            no,
            txn_offset_commit_response::TxnOffsetCommitResponseTopic,
            txn_offset_commit_response::TxnOffsetCommitResponsePartition
        ));
        InitProducerIdRequest =>
            InitProducerIdResponse::default().with_error_code(no.code).with_producer_epoch(-1);
        AddPartitionsToTxnRequest => unadded(request, no.code, version);
        WriteTxnMarkersRequest => super::transactions::marked(request, std::iter::repeat(no.code), |_, _| true);
        AlterReplicaLogDirsRequest => unmoved(request, no.code);
        ListPartitionReassignmentsRequest => refused!(ListPartitionReassignmentsResponse, no);
        AlterPartitionReassignmentsRequest => with_outcome!(
            super::replicas::reassigned(request, |_, _| Err(no.clone())),
            Err::<(), _>(no)
        );
        ElectLeadersRequest => super::leaders::unelected(request, &no, version);
        DescribeQuorumRequest => refused!(DescribeQuorumResponse, no);
        DescribeAclsRequest => refused!(DescribeAclsResponse, no);
        CreateAclsRequest => CreateAclsResponse::default().with_results(
            each(&request.creations, |_| refused!(create_acls_response::AclCreationResult, no))
        );
        DeleteAclsRequest => DeleteAclsResponse::default().with_filter_results(
            each(&request.filters, |_| refused!(delete_acls_response::DeleteAclsFilterResult, no))
        );
        DescribeUserScramCredentialsRequest => undescribed_users(request, &no);
        AlterUserScramCredentialsRequest => unaltered_users(request, &no);
        DescribeClientQuotasRequest => refused!(DescribeClientQuotasResponse, no).with_entries(None);
        AlterClientQuotasRequest => quotas::altered(request, std::iter::repeat(Err(no)));
    }
}

fn unadded(
    request: &AddPartitionsToTxnRequest,
    code: i16,
    version: i16,
) -> AddPartitionsToTxnResponse {
    let response = AddPartitionsToTxnResponse::default();
    match version {
        MANY_TRANSACTIONS_SINCE.. => response.with_error_code(code),
        _ => response.with_results_by_topic_v3_and_below(super::transactions::added(
            &request.v3_and_below_topics,
            std::iter::repeat(code),
        )),
    }
}

fn unmoved(request: &AlterReplicaLogDirsRequest, code: i16) -> AlterReplicaLogDirsResponse {
    use alter_replica_log_dirs_response::*;
    let topics = request.dirs.iter().flat_map(|dir| &dir.topics);
    AlterReplicaLogDirsResponse::default().with_results(each(topics, |topic| {
        let partitions = each(&topic.partitions, |&index| {
            AlterReplicaLogDirPartitionResult::default()
                .with_partition_index(index)
                .with_error_code(code)
        });
        AlterReplicaLogDirTopicResult::default()
            .with_topic_name(topic.name.clone())
            .with_partitions(partitions)
    }))
}

fn undescribed_users(
    request: &DescribeUserScramCredentialsRequest,
    no: &Refusal,
) -> DescribeUserScramCredentialsResponse {
    use describe_user_scram_credentials_response::DescribeUserScramCredentialsResult as Entry;
    let results = each(request.users.iter().flatten(), |user| {
        refused!(Entry, no).with_user(user.name.clone())
    });
    refused!(DescribeUserScramCredentialsResponse, no).with_results(results)
}

fn unaltered_users(
    request: &AlterUserScramCredentialsRequest,
    no: &Refusal,
) -> AlterUserScramCredentialsResponse {
    use alter_user_scram_credentials_response::AlterUserScramCredentialsResult as Entry;
    let deleted = request.deletions.iter().map(|asked| &asked.name);
    let names =
        BTreeSet::from_iter(deleted.chain(request.upsertions.iter().map(|asked| &asked.name)));
    AlterUserScramCredentialsResponse::default()
        .with_results(each(names, |name| refused!(Entry, no).with_user(name.clone())))
}
