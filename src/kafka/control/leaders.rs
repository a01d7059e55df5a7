//! ElectLeaders and DescribeQuorum. The one node leads every partition, and the catalog.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_quorum_response::{
    Listener, Node, PartitionData, ReplicaState, TopicData,
};
use kafka_protocol::messages::elect_leaders_request::TopicPartitions;
use kafka_protocol::messages::elect_leaders_response::{PartitionResult, ReplicaElectionResult};
use kafka_protocol::messages::{
    DescribeQuorumRequest, DescribeQuorumResponse, ElectLeadersRequest, ElectLeadersResponse,
    describe_quorum_request,
};

use super::cluster::NODE;
use super::refusal::{Refusal, with_outcome};
use super::{text, topic_name};
use crate::kafka::{Context, errors};
use crate::stats::wall_clock_ms;

const PREFERRED: i8 = 0;
const UNCLEAN: i8 = 1;
const ELECTION_CODE_SINCE: i16 = 1;

/// Kafka's name for the log that the catalog stands for.
const METADATA_LOG: &str = "__cluster_metadata";
const NODES_SINCE: i16 = 2;
/// Listeners have no names, so this is that of their protocol.
const LISTENER: &str = "KAFKA";

pub async fn elect(context: &Context<'_>, request: ElectLeadersRequest) -> ElectLeadersResponse {
    let names_nothing = request.topic_partitions.as_ref().is_some_and(Vec::is_empty);
    if !names_nothing && ![PREFERRED, UNCLEAN].contains(&request.election_type) {
        let no = Refusal::invalid(&format!("there is no election type {}", request.election_type));
        return unelected(&request, &no, context.version);
    }
    let (catalog, is_offline) = (context.broker.catalog(), context.broker.shared.offline());
    let error = match request.election_type {
        PREFERRED => ResponseError::PreferredLeaderNotAvailable,
        _ => ResponseError::EligibleLeadersNotAvailable,
    };
    let offline = Refusal::new(error, "no copy that is in sync is on a disk that is up");
    if request.topic_partitions.is_none() {
        // An election for all lists each topic, but only the partitions that need one.
        let topics = catalog.topics().map(|topic| {
            let needy = (0..topic.partition_count()).filter(|&index| is_offline(topic, index));
            ReplicaElectionResult::default()
                .with_topic(topic_name(&topic.name))
                .with_partition_result(needy.map(|index| result(index, &offline)).collect())
        });
        return ElectLeadersResponse::default().with_replica_election_results(topics.collect());
    }
    let led = Refusal::new(ResponseError::ElectionNotNeeded, "the only node leads it");
    let unknown = no_such_partition();
    elected(&request, |name, index| {
        match catalog.by_name(name).filter(|topic| topic.partition(index).is_some()) {
            Some(topic) if is_offline(topic, index) => &offline,
            Some(_) => &led,
            None => &unknown,
        }
    })
}

fn result(index: i32, no: &Refusal) -> PartitionResult {
    with_outcome!(PartitionResult::default().with_partition_id(index), Err::<(), _>(no.clone()))
}

/// The reply to an election that is refused as a whole.
pub fn unelected(
    request: &ElectLeadersRequest,
    no: &Refusal,
    version: i16,
) -> ElectLeadersResponse {
    let code = if version >= ELECTION_CODE_SINCE { no.code } else { 0 };
    elected(request, |_, _| no).with_error_code(code)
}

fn elected<'a>(
    request: &ElectLeadersRequest,
    outcome: impl Fn(&str, i32) -> &'a Refusal,
) -> ElectLeadersResponse {
    let answer = |asked: &TopicPartitions| {
        let answer = |&index: &i32| result(index, outcome(&asked.topic, index));
        ReplicaElectionResult::default()
            .with_topic(asked.topic.clone())
            .with_partition_result(asked.partitions.iter().map(answer).collect())
    };
    let topics = request.topic_partitions.iter().flatten().map(answer).collect();
    ElectLeadersResponse::default().with_replica_election_results(topics)
}

/// A quorum of one, whose log is the catalog's.
pub async fn describe_quorum(
    context: &Context<'_>,
    request: DescribeQuorumRequest,
) -> DescribeQuorumResponse {
    if !names_only_the_metadata_log(&request) {
        return undescribed(&request, &no_such_partition());
    }
    let log = match context.broker.catalog_log().await {
        Ok(log) => log,
        Err(error) => {
            let no = Refusal::new(errors::append_error(&error), &error.to_string());
            return undescribed(&request, &no);
        }
    };
    let now_ms = wall_clock_ms();
    let mut voter = ReplicaState::default()
        .with_replica_id(NODE)
        .with_log_end_offset(log.durable_end)
        .with_last_fetch_timestamp(now_ms)
        .with_last_caught_up_timestamp(now_ms);
    let mut response = DescribeQuorumResponse::default().with_error_message(None);
    if context.version >= NODES_SINCE {
        voter.replica_directory_id = context.broker.shared.roster.load().node_id;
        let listener = Listener::default()
            .with_name(text(LISTENER))
            .with_host(text(context.host))
            .with_port(context.port);
        response.nodes = vec![Node::default().with_node_id(NODE).with_listeners(vec![listener])];
    }
    let partition = PartitionData::default()
        .with_error_message(None)
        .with_leader_id(NODE)
        .with_leader_epoch(log.leader_epoch)
        .with_high_watermark(log.durable_end)
        .with_current_voters(vec![voter]);
    let topic = TopicData::default().with_topic_name(topic_name(METADATA_LOG));
    response.with_topics(vec![topic.with_partitions(vec![partition])])
}

fn names_only_the_metadata_log(request: &DescribeQuorumRequest) -> bool {
    let [topic] = &request.topics[..] else { return false };
    let [partition] = &topic.partitions[..] else { return false };
    topic.topic_name.as_str() == METADATA_LOG && partition.partition_index == 0
}

fn undescribed(request: &DescribeQuorumRequest, no: &Refusal) -> DescribeQuorumResponse {
    let answer = |asked: &describe_quorum_request::TopicData| {
        let partitions = asked.partitions.iter().map(|asked| {
            let entry = PartitionData::default().with_partition_index(asked.partition_index);
            with_outcome!(entry, Err::<(), _>(no.clone()))
        });
        let topic = TopicData::default().with_topic_name(asked.topic_name.clone());
        topic.with_partitions(partitions.collect())
    };
    let topics = request.topics.iter().map(answer).collect();
    DescribeQuorumResponse::default().with_error_message(None).with_topics(topics)
}

fn no_such_partition() -> Refusal {
    Refusal::new(ResponseError::UnknownTopicOrPartition, "no such partition")
}
