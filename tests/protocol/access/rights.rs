//! Every served API at every version, for a user with no rights, with the least rights, and with all
//! of those but one. The table holds the answers of Kafka 4.4 with its StandardAuthorizer.

use std::collections::HashMap;
use std::ops::RangeInclusive;

use weirlog::auth::Operation::*;
use weirlog::wire::api::SERVED;

use super::requests::Told::{Error, Fine, Nothing};
use super::requests::{Scene, Told, commit_request, init_request};
use super::*;

type Right = (Operation, ResourceType);
/// A right, and the answer to a user who lacks it. One who lacks all gets the first.
type Need = (Right, Told);

struct Row {
    api: ApiKey,
    versions: RangeInclusive<i16>,
    case: &'static str,
    ask: fn(&mut Scene) -> Told,
    needs: Vec<Need>,
    /// Some requests are wrong in another way, so that they need nothing prepared.
    allowed: Told,
}

fn topic(operation: Operation) -> Need {
    ((operation, ResourceType::Topic), Error(TopicAuthorizationFailed))
}

fn group(operation: Operation) -> Need {
    ((operation, ResourceType::Group), Error(GroupAuthorizationFailed))
}

fn id(operation: Operation) -> Need {
    ((operation, ResourceType::TransactionalId), Error(TransactionalIdAuthorizationFailed))
}

fn cluster(operation: Operation) -> Need {
    ((operation, ResourceType::Cluster), Error(ClusterAuthorizationFailed))
}

/// Without it, the list is shorter.
fn to_see((right, _): Need) -> Need {
    (right, Nothing)
}

/// A right on the cluster that stands for one on the topic.
fn for_any_topic(operation: Operation) -> Need {
    (cluster(operation).0, Error(TopicAuthorizationFailed))
}

macro_rules! rows {
    ($($api:ident $(($versions:expr))?, $ask:ident $(<$kind:tt>)?: [$($need:expr),*] => $allowed:expr;)*) => {
        vec![$(Row {
            api: ApiKey::$api,
            versions: [$($versions,)? 0..=i16::MAX][0].clone(),
            case: stringify!($ask $($kind)? [$($need),*]),
            ask: |scene| scene.$ask $(::<$kind>)? (),
            needs: vec![$($need),*],
            allowed: $allowed,
        }),*]
    };
}

const ON: i16 = i16::MAX;
const TOPIC: i8 = 2;
const BROKER: i8 = 4;
const GROUP: i8 = 32;

fn records_and_topics() -> Vec<Row> {
    rows! {
        Produce, produce: [topic(Write)] => Fine;
        Produce, produce_in_transaction: [id(Write), topic(Write)] => Error(InvalidProducerIdMapping);
        Fetch, fetch: [topic(Read)] => Fine;
        ListOffsets, list_offsets: [topic(Describe)] => Fine;
        OffsetForLeaderEpoch, offset_for_leader_epoch: [topic(Describe)] => Fine;
        OffsetForLeaderEpoch, offset_for_leader_epoch: [for_any_topic(ClusterAction)] => Fine;
        DeleteRecords, delete_records: [topic(Delete)] => Fine;
        Metadata, metadata: [topic(Describe)] => Fine;
        Metadata(12..=ON), metadata_by_id: [topic(Describe)] => Fine;
        Metadata, metadata_of_all: [to_see(topic(Describe))] => Fine;
        Metadata, metadata_that_creates: [topic(Describe), topic(Create)] => Fine;
        Metadata(12..=ON), metadata_that_creates: [topic(Describe), for_any_topic(Create)] => Fine;
        DescribeTopicPartitions, describe_topic_partitions: [topic(Describe)] => Fine;
        DescribeTopicPartitions, describe_all_topic_partitions: [to_see(topic(Describe))] => Fine;
        CreateTopics(0..=4), create_topics: [topic(Create)] => Fine;
        CreateTopics(5..=ON), create_topics: [topic(Create), topic(DescribeConfigs)] => Fine;
        CreateTopics, create_existing_topic: [topic(Create)] => Error(TopicAlreadyExists);
        CreateTopics, create_existing_topic: [for_any_topic(Create)] => Error(TopicAlreadyExists);
        DeleteTopics, delete_topics: [topic(Delete)] => Fine;
        DeleteTopics(5..=ON), delete_topics: [for_any_topic(Delete)] => Fine;
        CreatePartitions, create_partitions: [topic(Alter)] => Fine;
    }
}

fn settings_and_the_cluster() -> Vec<Row> {
    rows! {
        ApiVersions, api_versions: [] => Fine;
        SaslHandshake, handshake: [] => Fine;
        SaslAuthenticate, authenticate: [] => Fine;
        DescribeCluster, plain<DescribeClusterRequest>: [] => Fine;
        DescribeConfigs, describe_configs<TOPIC>: [topic(DescribeConfigs)] => Fine;
        DescribeConfigs, describe_configs<GROUP>: [group(DescribeConfigs)] => Fine;
        DescribeConfigs, describe_configs<BROKER>: [cluster(DescribeConfigs)] => Fine;
        AlterConfigs, alter_configs<TOPIC>: [topic(AlterConfigs)] => Fine;
        AlterConfigs, alter_configs<GROUP>: [group(AlterConfigs)] => Fine;
        AlterConfigs, alter_configs<BROKER>: [cluster(AlterConfigs)] => Fine;
        IncrementalAlterConfigs, edit_configs<TOPIC>: [topic(AlterConfigs)] => Fine;
        IncrementalAlterConfigs, edit_configs<GROUP>: [group(AlterConfigs)] => Fine;
        IncrementalAlterConfigs, edit_configs<BROKER>: [cluster(AlterConfigs)] => Fine;
        ListConfigResources, plain<ListConfigResourcesRequest>: [cluster(DescribeConfigs)] => Fine;
        DescribeLogDirs(0..=2), describe_log_dirs: [to_see(cluster(Describe))] => Fine;
        DescribeLogDirs(3..=ON), describe_log_dirs: [cluster(Describe)] => Fine;
        AlterReplicaLogDirs, alter_log_dirs: [cluster(Alter)] => Error(LogDirNotFound);
        AlterPartitionReassignments, reassign: [cluster(Alter)] => Fine;
        ListPartitionReassignments, plain<ListPartitionReassignmentsRequest>: [cluster(Describe)] => Fine;
        ElectLeaders, elect: [cluster(Alter)] => Error(ElectionNotNeeded);
        ElectLeaders(1..=ON), elect_all: [cluster(Alter)] => Fine;
        DescribeQuorum, describe_quorum: [cluster(Describe)] => Fine;
        DescribeAcls, describe_acls: [cluster(Describe)] => Fine;
        CreateAcls, create_acls: [cluster(Alter)] => Fine;
        DeleteAcls, delete_acls: [cluster(Alter)] => Fine;
        DescribeUserScramCredentials, describe_users: [cluster(Describe)] => Fine;
        AlterUserScramCredentials, alter_users: [cluster(Alter)] => Fine;
        DescribeClientQuotas, plain<DescribeClientQuotasRequest>: [cluster(DescribeConfigs)] => Fine;
        AlterClientQuotas, alter_quotas: [cluster(AlterConfigs)] => Fine;
    }
}

fn groups() -> Vec<Row> {
    rows! {
        FindCoordinator, find_coordinator<0>: [group(Describe)] => Fine;
        JoinGroup, join: [group(Read)] => Error(UnknownMemberId);
        SyncGroup, sync: [group(Read)] => Error(UnknownMemberId);
        Heartbeat, heartbeat: [group(Read)] => Error(UnknownMemberId);
        LeaveGroup, leave: [group(Read)] => Error(UnknownMemberId);
        ConsumerGroupHeartbeat, consumer_heartbeat: [group(Read), topic(Describe)] => Fine;
        ConsumerGroupDescribe, describe_consumers: [group(Describe), topic(Describe)] => Fine;
        DescribeGroups, describe_groups: [group(Describe)] => Fine;
        ListGroups, list_groups: [to_see(group(Describe))] => Fine;
        ListGroups, list_groups: [to_see(cluster(Describe))] => Fine;
        DeleteGroups, delete_groups: [group(Delete)] => Fine;
        OffsetCommit, commit: [group(Read), topic(Read)] => Fine;
        OffsetFetch, fetch_offsets: [group(Describe), topic(Describe)] => Fine;
        OffsetFetch(2..=ON), fetch_all_offsets: [group(Describe), to_see(topic(Describe))] => Fine;
        OffsetDelete, delete_offsets: [group(Delete), topic(Read)] => Fine;
    }
}

fn transactions() -> Vec<Row> {
    let unknown = || Error(InvalidProducerIdMapping);
    rows! {
        FindCoordinator(1..=ON), find_coordinator<1>: [id(Describe)] => Fine;
        InitProducerId, init_idempotence: [cluster(IdempotentWrite)] => Fine;
        InitProducerId, init_idempotence: [(topic(Write).0, Error(ClusterAuthorizationFailed))] => Fine;
        InitProducerId, init_transactions: [id(Write)] => Fine;
        AddPartitionsToTxn(0..=3), add_partitions: [id(Write), topic(Write)] => unknown();
        AddPartitionsToTxn(4..=ON), add_partitions: [cluster(ClusterAction)] => unknown();
        AddOffsetsToTxn, add_offsets: [id(Write), group(Read)] => unknown();
        TxnOffsetCommit, commit_in_transaction: [id(Write), group(Read), topic(Read)] => unknown();
        EndTxn, end_transaction: [id(Write)] => unknown();
        WriteTxnMarkers, write_markers: [cluster(Alter)] => Error(UnknownTopicOrPartition);
        WriteTxnMarkers, write_markers: [cluster(ClusterAction)] => Error(UnknownTopicOrPartition);
        DescribeProducers, describe_producers: [topic(Read)] => Fine;
        DescribeTransactions, describe_transactions: [id(Describe)] => Fine;
        ListTransactions, list_transactions: [to_see(id(Describe))] => Fine;
    }
}

fn table() -> Vec<Row> {
    [records_and_topics(), settings_and_the_cluster(), groups(), transactions()]
        .into_iter()
        .flatten()
        .collect()
}

impl Row {
    fn served_versions(&self) -> impl Iterator<Item = i16> {
        let api = SERVED.iter().find(|api| api.key == self.api).expect("the API is served");
        api.versions.clone().filter(|version| self.versions.contains(version))
    }

    /// Sets of rights, each with its answer.
    fn trials(&self) -> Vec<(Vec<Right>, &Told)> {
        let all = Vec::from_iter(self.needs.iter().map(|&(right, _)| right));
        let but = |lacked| all.iter().copied().filter(|&right| right != lacked).collect();
        let mut trials = Vec::from_iter(self.needs.first().map(|(_, told)| (Vec::new(), told)));
        trials.extend(self.needs.iter().map(|(right, told)| (but(*right), told)));
        trials.push((all, &self.allowed));
        trials.dedup();
        trials
    }
}

/// A user for each set of rights.
struct Cast {
    site: Site,
    users: HashMap<String, (String, Connection)>,
    topic: Topic,
}

impl Cast {
    fn new() -> Option<Cast> {
        let mut site = Site::start("")?;
        let topic = site.topic();
        site.admin.call(9, &commit_request(&GroupId(topic.name.0.clone()), &topic));
        site.admin.call(4, &init_request(Some(&topic.name)));
        Some(Cast { site, users: HashMap::new(), topic })
    }

    fn ask(&mut self, row: &Row, version: i16, rights: &[Right], topic: Topic) -> (Told, String) {
        let site = &mut self.site;
        let (user, c) = self.users.entry(format!("{rights:?}")).or_insert_with(|| {
            let user = site.user(rights);
            (user.clone(), site.log_in(&user))
        });
        let mut scene = Scene { site, c, user, version, topic, reply: String::new() };
        ((row.ask)(&mut scene), scene.reply)
    }
}

#[test]
fn every_version_of_every_served_api_has_a_row() {
    let table = table();
    for api in SERVED {
        for version in api.versions.clone() {
            let has_row =
                table.iter().any(|row| row.api == api.key && row.versions.contains(&version));
            assert!(has_row, "{} version {version} has no row", api.name);
        }
    }
}

#[test]
fn each_api_needs_the_rights_that_kafka_asks_for_and_no_more() {
    let Some(mut cast) = Cast::new() else { return };
    let mut faults = Vec::new();
    for row in table() {
        for version in row.served_versions() {
            for (rights, expected) in row.trials() {
                let (told, reply) = cast.ask(&row, version, &rights, cast.topic.clone());
                let trial = format!("{:?} v{version}, {}, with {rights:?}", row.api, row.case);
                println!("{trial}: {reply}");
                if told != *expected {
                    faults.push(format!("{trial}: {told:?} and not {expected:?}"));
                }
            }
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

#[test]
fn a_user_without_rights_gets_the_same_reply_whether_or_not_a_name_exists() {
    let Some(mut cast) = Cast::new() else { return };
    // Names and ids, and Kafka's account of the request in a message.
    let varying = format!(r#"{}[0-9]+|[-0-9a-f]{{36}}|Request\(processor[^"]*"#, cast.site.prefix);
    let names = regex::Regex::new(&varying).unwrap();
    let missing = Topic { name: topic_name(&cast.site.name()), id: cast.topic.id };
    // That one prepares a group that is assigned the topic, which must then exist.
    let is_apt = |row: &Row| !row.needs.is_empty() && row.api != ApiKey::ConsumerGroupDescribe;
    for row in table().into_iter().filter(is_apt) {
        for version in row.served_versions() {
            let [real, unreal] = [cast.topic.clone(), missing.clone()].map(|topic| {
                names.replace_all(&cast.ask(&row, version, &[], topic).1, "NAME").into_owned()
            });
            assert_eq!(real, unreal, "{:?} v{version}, {}", row.api, row.case);
        }
    }
}
