//! A small, well-formed request of every API, for the table of rights.

use std::fmt::Debug;

use kafka_protocol::messages::alter_client_quotas_request::{EntityData, EntryData, OpData};
use kafka_protocol::protocol::{Request, StrBytes};
use regex::Regex;
use weirlog::record::{Builder, Codec};

use super::*;

/// No coordinator has given it out.
const NO_PRODUCER: ProducerId = ProducerId(1 << 40);

/// What a reply amounts to.
#[derive(Clone, Debug, PartialEq)]
pub enum Told {
    Fine,
    /// A list without what is there.
    Nothing,
    Error(ResponseError),
    Several(Vec<i16>),
}

/// One request by one user.
pub struct Scene<'a> {
    pub site: &'a mut Site,
    pub c: &'a mut Connection,
    pub user: &'a str,
    pub version: i16,
    /// Its name is also that of a group with an offset, and of a transactional id.
    pub topic: Topic,
    /// As text.
    pub reply: String,
}

impl Scene<'_> {
    fn ask<R: Request<Response: Debug>>(&mut self, request: R) -> Told {
        static CODE: LazyLock<Regex> =
            LazyLock::new(|| Regex::new("error_code: (-?[0-9]+)").unwrap());
        self.reply = format!("{:?}", self.c.call(self.version, &request));
        let mut codes =
            sorted(CODE.captures_iter(&self.reply).map(|code| code[1].parse().unwrap()));
        codes.retain(|&code| code != 0);
        codes.dedup();
        match codes[..] {
            [] => Told::Fine,
            [code] => Told::Error(error(code).unwrap()),
            _ => Told::Several(codes),
        }
    }

    fn list<R: Request<Response: Debug>>(&mut self, request: R) -> Told {
        match self.ask(request) {
            Told::Fine if !self.reply.contains(self.topic.name.as_str()) => Told::Nothing,
            told => told,
        }
    }

    /// `newer` from the version, and nothing before it.
    fn since<T: Default>(&self, version: i16, newer: T) -> T {
        if self.version >= version { newer } else { T::default() }
    }

    fn before<T: Default>(&self, version: i16, older: T) -> T {
        if self.version < version { older } else { T::default() }
    }

    fn name(&self) -> TopicName {
        self.topic.name.clone()
    }

    fn group(&self) -> GroupId {
        GroupId(self.name().0)
    }

    fn id(&self) -> TransactionalId {
        TransactionalId(self.name().0)
    }

    fn new_group(&mut self) -> GroupId {
        let group = GroupId(text(&self.site.name()));
        self.site.admin.call(9, &commit_request(&group, &self.topic));
        group
    }
}

pub fn commit_request(group: &GroupId, topic: &Topic) -> OffsetCommitRequest {
    use offset_commit_request::*;
    let partitions = vec![OffsetCommitRequestPartition::default()];
    let topic = new!(
        OffsetCommitRequestTopic,
        name = topic.name.clone(),
        topic_id = topic.id,
        partitions = partitions
    );
    new!(OffsetCommitRequest, group_id = group.clone(), topics = vec![topic])
}

pub fn init_request(id: Option<&str>) -> InitProducerIdRequest {
    let id = id.map(|id| TransactionalId(text(id)));
    new!(InitProducerIdRequest, transactional_id = id, transaction_timeout_ms = 60_000)
}

pub fn joining(group: &str) -> ConsumerGroupHeartbeatRequest {
    new!(
        ConsumerGroupHeartbeatRequest,
        group_id = GroupId(text(group)),
        member_id = text(&Uuid::new_v4().to_string()),
        rebalance_timeout_ms = 60_000,
        topic_partitions = Some(Vec::new()),
    )
}

pub fn quota_request(
    kind: &str,
    name: &str,
    key: &str,
    value: Option<f64>,
) -> AlterClientQuotasRequest {
    let entity = new!(EntityData, entity_type = text(kind), entity_name = Some(text(name)));
    let op = new!(OpData, key = text(key), value = value.unwrap_or(0.0), remove = value.is_none());
    new!(
        AlterClientQuotasRequest,
        entries = vec![new!(EntryData, entity = vec![entity], ops = vec![op])]
    )
}

/// Records and topics.
impl Scene<'_> {
    pub fn produce(&mut self) -> Told {
        self.ask(produce_request(&self.topic, &[(0, batch(&["a"]))]))
    }

    pub fn produce_in_transaction(&mut self) -> Told {
        let mut builder = Builder::new(Codec::None);
        builder.producer(NO_PRODUCER.0, 0, 0);
        builder.transactional();
        let request = produce_request(&self.topic, &[(0, batch_from(builder, &["a"]))]);
        self.ask(request.with_transactional_id(Some(self.id())))
    }

    pub fn fetch(&mut self) -> Told {
        self.ask(fetch_request(&self.topic, &[(0, 0)]))
    }

    pub fn list_offsets(&mut self) -> Told {
        self.ask(list_offsets_request(&self.topic, &[(0, LATEST)]))
    }

    pub fn offset_for_leader_epoch(&mut self) -> Told {
        use offset_for_leader_epoch_request::*;
        let topic =
            new!(OffsetForLeaderTopic, topic = self.name(), partitions = vec![Default::default()]);
        self.ask(new!(OffsetForLeaderEpochRequest, topics = vec![topic]))
    }

    pub fn delete_records(&mut self) -> Told {
        use delete_records_request::*;
        let topic =
            new!(DeleteRecordsTopic, name = self.name(), partitions = vec![Default::default()]);
        self.ask(new!(DeleteRecordsRequest, topics = vec![topic], timeout_ms = 30_000))
    }

    pub fn metadata(&mut self) -> Told {
        let request =
            metadata_request(&[&self.name()]).with_allow_auto_topic_creation(self.version < 4);
        self.ask(request.with_include_topic_authorized_operations(self.version >= 8))
    }

    pub fn metadata_by_id(&mut self) -> Told {
        let topic =
            new!(metadata_request::MetadataRequestTopic, name = None, topic_id = self.topic.id);
        self.ask(new!(MetadataRequest, topics = Some(vec![topic])))
    }

    pub fn metadata_of_all(&mut self) -> Told {
        self.list(new!(MetadataRequest, topics = (self.version == 0).then(Vec::new)))
    }

    pub fn metadata_that_creates(&mut self) -> Told {
        let name = self.site.name();
        match self.ask(metadata_request(&[&name]).with_allow_auto_topic_creation(true)) {
            // Kafka's answer while it creates the topic.
            Told::Error(UnknownTopicOrPartition) | Told::Fine => {
                self.site.admin.await_partitions(&name, 1)
            }
            refused => return refused,
        }
        Told::Fine
    }

    pub fn describe_topic_partitions(&mut self) -> Told {
        let topic = new!(describe_topic_partitions_request::TopicRequest, name = self.name());
        self.ask(new!(DescribeTopicPartitionsRequest, topics = vec![topic]))
    }

    pub fn describe_all_topic_partitions(&mut self) -> Told {
        self.list(DescribeTopicPartitionsRequest::default())
    }

    pub fn create_topics(&mut self) -> Told {
        let topics = vec![new_topic(&self.site.name(), 1, &[])];
        self.ask(new!(CreateTopicsRequest, topics = topics, validate_only = true))
    }

    pub fn create_existing_topic(&mut self) -> Told {
        self.ask(new!(CreateTopicsRequest, topics = vec![new_topic(&self.name(), 1, &[])]))
    }

    pub fn delete_topics(&mut self) -> Told {
        let topic = self.site.topic();
        let by_id = new!(delete_topics_request::DeleteTopicState, name = None, topic_id = topic.id);
        self.ask(
            delete_request(self.before(6, vec![topic.name]))
                .with_topics(self.since(6, vec![by_id])),
        )
    }

    pub fn create_partitions(&mut self) -> Told {
        let topic = new!(
            create_partitions_request::CreatePartitionsTopic,
            name = self.name(),
            count = 2,
            assignments = None
        );
        self.ask(new!(
            CreatePartitionsRequest,
            topics = vec![topic],
            validate_only = true,
            timeout_ms = 30_000
        ))
    }
}

/// Settings and the cluster. `KIND` is the code of a type of resource.
impl Scene<'_> {
    fn resource<const KIND: i8>(&self) -> StrBytes {
        if KIND == 4 { text("1") } else { self.name().0 }
    }

    pub fn describe_configs<const KIND: i8>(&mut self) -> Told {
        let resource = new!(
            describe_configs_request::DescribeConfigsResource,
            resource_type = KIND,
            resource_name = self.resource::<KIND>(),
            configuration_keys = Some(vec![text("retention.ms")]),
        );
        self.ask(new!(DescribeConfigsRequest, resources = vec![resource]))
    }

    pub fn alter_configs<const KIND: i8>(&mut self) -> Told {
        use alter_configs_request::*;
        let resource = new!(
            AlterConfigsResource,
            resource_type = KIND,
            resource_name = self.resource::<KIND>()
        );
        self.ask(new!(AlterConfigsRequest, resources = vec![resource], validate_only = true))
    }

    pub fn edit_configs<const KIND: i8>(&mut self) -> Told {
        use incremental_alter_configs_request::*;
        let resource = new!(
            AlterConfigsResource,
            resource_type = KIND,
            resource_name = self.resource::<KIND>()
        );
        self.ask(new!(
            IncrementalAlterConfigsRequest,
            resources = vec![resource],
            validate_only = true
        ))
    }

    pub fn plain<R: Request<Response: Debug> + Default>(&mut self) -> Told {
        self.ask(R::default())
    }

    pub fn api_versions(&mut self) -> Told {
        self.ask(crate::cluster::api_versions_request())
    }

    pub fn handshake(&mut self) -> Told {
        let request = new!(SaslHandshakeRequest, mechanism = text("PLAIN"));
        error(self.site.connect().call(self.version, &request).error_code)
            .map_or(Told::Fine, Told::Error)
    }

    pub fn authenticate(&mut self) -> Told {
        let carrier = Carrier::Wrapped(self.version);
        let login = self.site.connect().log_in(carrier, "SCRAM-SHA-256", (self.user, &PASSWORD));
        login.map_or(Told::Error(SaslAuthenticationFailed), |_| Told::Fine)
    }

    pub fn describe_log_dirs(&mut self) -> Told {
        let topic = new!(
            describe_log_dirs_request::DescribableLogDirTopic,
            topic = self.name(),
            partitions = vec![0]
        );
        self.list(new!(DescribeLogDirsRequest, topics = Some(vec![topic])))
    }

    pub fn alter_log_dirs(&mut self) -> Told {
        use alter_replica_log_dirs_request::*;
        let topic = new!(AlterReplicaLogDirTopic, name = self.name(), partitions = vec![0]);
        let dir = new!(AlterReplicaLogDir, path = text("/nowhere"), topics = vec![topic]);
        self.ask(new!(AlterReplicaLogDirsRequest, dirs = vec![dir]))
    }

    pub fn reassign(&mut self) -> Told {
        use alter_partition_reassignments_request::*;
        let partition = new!(ReassignablePartition, replicas = Some(vec![BrokerId(1)]));
        let topic = new!(ReassignableTopic, name = self.name(), partitions = vec![partition]);
        self.ask(new!(AlterPartitionReassignmentsRequest, topics = vec![topic]))
    }

    pub fn elect(&mut self) -> Told {
        self.ask(election_request(&[(&self.topic, &[0])]))
    }

    pub fn elect_all(&mut self) -> Told {
        self.list(new!(ElectLeadersRequest, topic_partitions = None))
    }

    pub fn describe_quorum(&mut self) -> Told {
        self.ask(quorum_request(&[(METADATA_LOG, &[0])]))
    }

    fn acl(&self) -> AclCreation {
        acl(&self.name(), (Operation::Read, ResourceType::Topic), &self.name(), LITERAL)
    }

    pub fn describe_acls(&mut self) -> Told {
        self.ask(describe_acls_request(&exactly(&self.acl())))
    }

    pub fn create_acls(&mut self) -> Told {
        self.ask(new!(CreateAclsRequest, creations = vec![self.acl()]))
    }

    pub fn delete_acls(&mut self) -> Told {
        self.ask(new!(DeleteAclsRequest, filters = vec![exactly(&self.acl())]))
    }

    pub fn describe_users(&mut self) -> Told {
        let user = new!(describe_user_scram_credentials_request::UserName, name = text(self.user));
        self.ask(new!(DescribeUserScramCredentialsRequest, users = Some(vec![user])))
    }

    pub fn alter_users(&mut self) -> Told {
        self.ask(new!(
            AlterUserScramCredentialsRequest,
            upsertions = vec![upsertion(&self.name(), Hash::Sha256)]
        ))
    }

    pub fn alter_quotas(&mut self) -> Told {
        self.ask(quota_request("user", &self.name(), "producer_byte_rate", None))
    }
}

/// Groups.
impl Scene<'_> {
    pub fn find_coordinator<const KIND: i8>(&mut self) -> Told {
        let (key, keys) = (self.before(4, self.name().0), self.since(4, vec![self.name().0]));
        self.ask(new!(FindCoordinatorRequest, key_type = KIND, key = key, coordinator_keys = keys))
    }

    pub fn join(&mut self) -> Told {
        self.ask(new!(
            JoinGroupRequest,
            group_id = self.group(),
            member_id = text("stranger"),
            session_timeout_ms = 30_000,
            protocol_type = text("consumer"),
            protocols =
                vec![new!(join_group_request::JoinGroupRequestProtocol, name = text("range"))],
        ))
    }

    pub fn sync(&mut self) -> Told {
        let (kind, name) = (Some(text("consumer")), Some(text("range")));
        self.ask(new!(
            SyncGroupRequest,
            group_id = self.group(),
            protocol_type = kind,
            protocol_name = name
        ))
    }

    pub fn heartbeat(&mut self) -> Told {
        self.ask(new!(HeartbeatRequest, group_id = self.group()))
    }

    pub fn leave(&mut self) -> Told {
        let member = new!(leave_group_request::MemberIdentity, member_id = text("stranger"));
        let (id, members) = (self.before(3, member.member_id.clone()), self.since(3, vec![member]));
        self.ask(new!(
            LeaveGroupRequest,
            group_id = self.group(),
            member_id = id,
            members = members
        ))
    }

    pub fn consumer_heartbeat(&mut self) -> Told {
        let request = joining(&self.site.name());
        self.ask(request.with_subscribed_topic_names(Some(vec![self.name()])))
    }

    pub fn describe_consumers(&mut self) -> Told {
        let join = joining(&self.site.name()).with_subscribed_topic_names(Some(vec![self.name()]));
        wait_for(|| {
            let assignment = self.site.admin.call(1, &join).assignment;
            assignment.is_some_and(|given| !given.topic_partitions.is_empty())
        });
        self.ask(new!(
            ConsumerGroupDescribeRequest,
            group_ids = vec![join.group_id],
            include_authorized_operations = true
        ))
    }

    pub fn describe_groups(&mut self) -> Told {
        self.ask(new!(
            DescribeGroupsRequest,
            groups = vec![self.group()],
            include_authorized_operations = self.version >= 3
        ))
    }

    pub fn list_groups(&mut self) -> Told {
        self.list(ListGroupsRequest::default())
    }

    pub fn delete_groups(&mut self) -> Told {
        let group = self.new_group();
        self.ask(new!(DeleteGroupsRequest, groups_names = vec![group]))
    }

    pub fn commit(&mut self) -> Told {
        self.ask(commit_request(&self.group(), &self.topic))
    }

    fn offset_query(&self, is_named: bool) -> OffsetFetchRequest {
        use offset_fetch_request::*;
        if self.version < 8 {
            let topic =
                new!(OffsetFetchRequestTopic, name = self.name(), partition_indexes = vec![0]);
            return new!(
                OffsetFetchRequest,
                group_id = self.group(),
                topics = is_named.then(|| vec![topic])
            );
        }
        let topic = new!(
            OffsetFetchRequestTopics,
            name = self.name(),
            topic_id = self.topic.id,
            partition_indexes = vec![0]
        );
        let group = new!(
            OffsetFetchRequestGroup,
            group_id = self.group(),
            topics = is_named.then(|| vec![topic])
        );
        new!(OffsetFetchRequest, groups = vec![group])
    }

    pub fn fetch_offsets(&mut self) -> Told {
        self.ask(self.offset_query(true))
    }

    pub fn fetch_all_offsets(&mut self) -> Told {
        match self.ask(self.offset_query(false)) {
            Told::Fine if !self.reply.contains("committed_offset") => Told::Nothing,
            told => told,
        }
    }

    pub fn delete_offsets(&mut self) -> Told {
        use offset_delete_request::*;
        let topic = new!(
            OffsetDeleteRequestTopic,
            name = self.name(),
            partitions = vec![Default::default()]
        );
        let group = self.new_group();
        self.ask(new!(OffsetDeleteRequest, group_id = group, topics = vec![topic]))
    }
}

/// Transactions.
impl Scene<'_> {
    pub fn init_idempotence(&mut self) -> Told {
        self.ask(init_request(None))
    }

    pub fn init_transactions(&mut self) -> Told {
        self.ask(init_request(Some(&self.name())))
    }

    pub fn add_partitions(&mut self) -> Told {
        use add_partitions_to_txn_request::*;
        let topics = vec![new!(AddPartitionsToTxnTopic, name = self.name(), partitions = vec![0])];
        let newer = new!(
            AddPartitionsToTxnTransaction,
            transactional_id = self.id(),
            producer_id = NO_PRODUCER,
            topics = topics.clone()
        );
        self.ask(new!(
            AddPartitionsToTxnRequest,
            transactions = self.since(4, vec![newer]),
            v3_and_below_transactional_id = self.before(4, self.id()),
            v3_and_below_producer_id = self.before(4, NO_PRODUCER),
            v3_and_below_topics = self.before(4, topics),
        ))
    }

    pub fn add_offsets(&mut self) -> Told {
        self.ask(new!(
            AddOffsetsToTxnRequest,
            transactional_id = self.id(),
            producer_id = NO_PRODUCER,
            group_id = self.group()
        ))
    }

    pub fn commit_in_transaction(&mut self) -> Told {
        use txn_offset_commit_request::*;
        let topic = new!(
            TxnOffsetCommitRequestTopic,
            name = self.name(),
            topic_id = self.topic.id,
            partitions = vec![Default::default()]
        );
        self.ask(new!(
            TxnOffsetCommitRequest,
            transactional_id = self.id(),
            producer_id = NO_PRODUCER,
            group_id = self.group(),
            topics = vec![topic]
        ))
    }

    pub fn end_transaction(&mut self) -> Told {
        self.ask(new!(EndTxnRequest, transactional_id = self.id(), producer_id = NO_PRODUCER))
    }

    pub fn write_markers(&mut self) -> Told {
        use write_txn_markers_request::*;
        let topic = new!(WritableTxnMarkerTopic, name = self.name(), partition_indexes = vec![9]);
        let marker = new!(WritableTxnMarker, producer_id = NO_PRODUCER, topics = vec![topic]);
        self.ask(new!(WriteTxnMarkersRequest, markers = vec![marker]))
    }

    pub fn describe_producers(&mut self) -> Told {
        let topic = new!(
            describe_producers_request::TopicRequest,
            name = self.name(),
            partition_indexes = vec![0]
        );
        self.ask(new!(DescribeProducersRequest, topics = vec![topic]))
    }

    pub fn describe_transactions(&mut self) -> Told {
        self.ask(new!(DescribeTransactionsRequest, transactional_ids = vec![self.id()]))
    }

    pub fn list_transactions(&mut self) -> Told {
        self.list(ListTransactionsRequest::default())
    }
}
