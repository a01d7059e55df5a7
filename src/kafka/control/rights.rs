//! What each API asks of its caller. The rules are Kafka's, and the broker decides.
//!
//! A right is checked by name before anything is looked up, so a denial does not show what exists.

use std::sync::Arc;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::Request;

use super::denied::Deniable;
use super::transactions::MANY_TRANSACTIONS_SINCE;
use crate::auth::Operation::{self, *};
use crate::auth::{Resource, ResourceType};
use crate::catalog::{Snapshot, Topic};
use crate::kafka::Context;

const CLUSTER: Resource = Resource::CLUSTER;

/// An API cannot be served until its request is in the table below.
pub trait Guarded: Request {
    /// The reply, if the request is refused as a whole. Its handler is then not run.
    fn denial(&self, context: &Context<'_>) -> Option<Self::Response>;
}

macro_rules! rights {
    (
        whole |$context:ident, $request:ident| { $($guarded:ident => $rule:expr;)* }
        by_item { $($itemised:ident;)* }
        open { $($open:ident;)* }
    ) => {
        $(impl Guarded for $guarded {
            fn denial(&self, $context: &Context<'_>) -> Option<Self::Response> {
                let $request = self;
                Result::err($rule).map(|error| $request.denied(error.into(), $context.version))
            }
        })*
        $(rights!($itemised);)*
        $(rights!($open);)*
    };
    ($unguarded:ident) => {
        impl Guarded for $unguarded {
            fn denial(&self, _: &Context<'_>) -> Option<Self::Response> {
                None
            }
        }
    };
}

// A comment gives what the handler asks for each item. Produce asks Write of each topic and of a
// transactional id. Fetch asks Read of each topic, and ClusterAction of one that claims to be a replica.
rights! {
    whole |c, r| {
        JoinGroupRequest => c.require(Read, Resource::group(&r.group_id));
        SyncGroupRequest => c.require(Read, Resource::group(&r.group_id));
        HeartbeatRequest => c.require(Read, Resource::group(&r.group_id));
        LeaveGroupRequest => c.require(Read, Resource::group(&r.group_id));
        // A pattern matches only topics with Describe.
        ConsumerGroupHeartbeatRequest => c.require(Read, Resource::group(&r.group_id)).and_then(|()| {
            let mut names = r.subscribed_topic_names.iter().flatten();
            names.try_for_each(|name| c.require(Describe, Resource::topic(name)))
        });
        // Read of each topic.
        OffsetCommitRequest => c.require(Read, Resource::group(&r.group_id));
        // Read of each topic.
        OffsetDeleteRequest => c.require(Delete, Resource::group(&r.group_id));

        InitProducerIdRequest => match &r.transactional_id {
            Some(id) => c.require_transaction(id),
            None => c.require_some_writing(),
        };
        // Write of each topic, in the versions that clients send.
        AddPartitionsToTxnRequest => match c.version {
            MANY_TRANSACTIONS_SINCE.. => c.require(ClusterAction, CLUSTER),
            _ => c.require_transaction(&r.v3_and_below_transactional_id),
        };
        AddOffsetsToTxnRequest => c.require_transaction(&r.transactional_id)
            .and_then(|()| c.require(Read, Resource::group(&r.group_id)));
        // Read of each topic.
        TxnOffsetCommitRequest => c.require_transaction(&r.transactional_id)
            .and_then(|()| c.require(Read, Resource::group(&r.group_id)));
        EndTxnRequest => c.require_transaction(&r.transactional_id);
        WriteTxnMarkersRequest => c.require_either(ClusterAction, Alter, CLUSTER);

        DescribeLogDirsRequest => c.require(Describe, CLUSTER);
        AlterReplicaLogDirsRequest => c.require(Alter, CLUSTER);
        ListPartitionReassignmentsRequest => c.require(Describe, CLUSTER);
        AlterPartitionReassignmentsRequest => c.require(Alter, CLUSTER);
        ElectLeadersRequest => c.require(Alter, CLUSTER);
        DescribeQuorumRequest => c.require(Describe, CLUSTER);
        ListConfigResourcesRequest => c.require(DescribeConfigs, CLUSTER);
        DescribeAclsRequest => c.require(Describe, CLUSTER);
        CreateAclsRequest => c.require(Alter, CLUSTER);
        DeleteAclsRequest => c.require(Alter, CLUSTER);
        DescribeUserScramCredentialsRequest => c.require(Describe, CLUSTER);
        AlterUserScramCredentialsRequest => c.require(Alter, CLUSTER);
        DescribeClientQuotasRequest => c.require(DescribeConfigs, CLUSTER);
        AlterClientQuotasRequest => c.require(AlterConfigs, CLUSTER);
    }
    by_item {
        MetadataRequest;                // Describe; to create, Create of the topic or the cluster.
        DescribeTopicPartitionsRequest; // Describe.
        ListOffsetsRequest;             // Describe.
        OffsetForLeaderEpochRequest;    // Describe, or ClusterAction.
        DescribeProducersRequest;       // Read.
        CreateTopicsRequest;            // Create of the topic or the cluster; DescribeConfigs to see its settings.
        DeleteTopicsRequest;            // Delete of the topic or the cluster; Describe to learn anything.
        CreatePartitionsRequest;        // Alter.
        DeleteRecordsRequest;           // Delete.
        DescribeConfigsRequest;         // DescribeConfigs of the topic, the group or the cluster.
        AlterConfigsRequest;            // AlterConfigs of the topic, the group or the cluster.
        IncrementalAlterConfigsRequest; // The same.
        FindCoordinatorRequest;         // Describe of the group or the transactional id.
        OffsetFetchRequest;             // Describe of the group and of each topic.
        ListGroupsRequest;              // Describe of the group or the cluster.
        DescribeGroupsRequest;          // Describe.
        ConsumerGroupDescribeRequest;   // Describe of the group and of every topic assigned in it.
        DeleteGroupsRequest;            // Delete.
        ListTransactionsRequest;        // Describe.
        DescribeTransactionsRequest;    // Describe of the id, and of each topic to be shown.
    }
    open {
        ApiVersionsRequest;
        DescribeClusterRequest;
    }
}

const TOPIC_OPERATIONS: &[Operation] =
    &[Read, Write, Create, Delete, Alter, Describe, DescribeConfigs, AlterConfigs];
const GROUP_OPERATIONS: &[Operation] = &[Read, Delete, Describe, DescribeConfigs, AlterConfigs];
const CLUSTER_OPERATIONS: &[Operation] =
    &[Create, Alter, Describe, ClusterAction, DescribeConfigs, AlterConfigs, IdempotentWrite];

impl Context<'_> {
    /// For what is left out of a reply without a word.
    pub(super) fn may(&self, operation: Operation, resource: Resource) -> bool {
        self.broker.may(self.caller, operation, resource)
    }

    pub(super) fn may_see_topic(&self, name: &str) -> bool {
        self.may(Describe, Resource::topic(name))
    }

    /// The operator is told of a denial.
    pub(super) fn require(
        &self,
        operation: Operation,
        resource: Resource,
    ) -> Result<(), ResponseError> {
        self.authorize(operation, resource).then_some(()).ok_or(match resource.kind {
            ResourceType::Topic => ResponseError::TopicAuthorizationFailed,
            ResourceType::Group => ResponseError::GroupAuthorizationFailed,
            ResourceType::TransactionalId => ResponseError::TransactionalIdAuthorizationFailed,
            _ => ResponseError::ClusterAuthorizationFailed,
        })
    }

    /// The right on the cluster stands for that on every topic.
    pub(super) fn require_of_topic_or_cluster(
        &self,
        operation: Operation,
        name: &str,
    ) -> Result<(), ResponseError> {
        if self.may(operation, CLUSTER) {
            Ok(())
        } else {
            self.require(operation, Resource::topic(name))
        }
    }

    fn require_either(
        &self,
        rare: Operation,
        usual: Operation,
        resource: Resource,
    ) -> Result<(), ResponseError> {
        if self.may(rare, resource) { Ok(()) } else { self.require(usual, resource) }
    }

    fn require_transaction(&self, id: &str) -> Result<(), ResponseError> {
        self.require(Write, Resource::transactional_id(id))
    }

    fn require_some_writing(&self) -> Result<(), ResponseError> {
        if self.may(IdempotentWrite, CLUSTER)
            || self.broker.may_any(self.caller, Write, ResourceType::Topic)
        {
            return Ok(());
        }
        // The operator is told of the right that the producer would lack next.
        self.require(Write, Resource::topic("*")).or(Err(ResponseError::ClusterAuthorizationFailed))
    }

    pub(super) fn find_named<'a>(
        &self,
        catalog: &'a Snapshot,
        name: &str,
        operation: Operation,
    ) -> Result<&'a Arc<Topic>, ResponseError> {
        self.require(operation, Resource::topic(name))?;
        catalog.by_name(name).ok_or(ResponseError::UnknownTopicOrPartition)
    }

    /// What the caller may do, as a bit set over the codes of the operations.
    pub(super) fn operations(&self, resource: Resource) -> i32 {
        let all = match resource.kind {
            ResourceType::Topic => TOPIC_OPERATIONS,
            ResourceType::Group => GROUP_OPERATIONS,
            ResourceType::Cluster if self.may(Describe, resource) => CLUSTER_OPERATIONS,
            _ => &[],
        };
        all.iter().filter(|&&one| self.may(one, resource)).map(|&one| 1 << one as i32).sum()
    }
}

/// One outcome for each verdict in order. `work` gets the items that passed, and answers each.
pub async fn for_allowed<T, U>(
    verdicts: impl IntoIterator<Item = Result<T, ResponseError>>,
    work: impl AsyncFnOnce(Vec<T>) -> Vec<U>,
) -> Vec<Result<U, ResponseError>> {
    let mut allowed = Vec::new();
    let verdicts =
        Vec::from_iter(verdicts.into_iter().map(|one| one.map(|item| allowed.push(item))));
    let mut outcomes = work(allowed).await.into_iter();
    let mut next = |()| outcomes.next().expect("each item is answered");
    verdicts.into_iter().map(|verdict| verdict.map(&mut next)).collect()
}
