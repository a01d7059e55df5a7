//! Sends the same requests, right and wrong, to weirlog and to Apache Kafka at every advertised
//! version of every advertised API, and compares the whole answers.
//!
//! `tests/clients/run -k differential` starts a Kafka and runs this. With your own, as node 1 and with an
//! authorizer that allows it all:
//! `WEIRLOG_TEST_KAFKA=HOST:PORT cargo test --test differential -- --include-ignored`.

#[macro_use]
#[path = "../common/messages.rs"]
mod messages;
#[path = "../common/mod.rs"]
mod common;

mod access;
mod answer;
mod classic;
mod cluster;
mod configs;
mod consumer;
mod intended;
mod offsets;
mod records;
mod side;
mod topics;
mod transactions;

use std::collections::BTreeMap;

use kafka_protocol::messages::{ApiKey, ApiVersionsRequest};
use regex::RegexSet;
use uuid::Uuid;

use common::Broker;
use intended::INTENDED;
use side::Side;

/// Asks one broker all that is asked of one API, at the side's version.
type Script = fn(&mut Side);

const SCRIPTS: &[(ApiKey, Script)] = &[
    (ApiKey::Produce, records::produce),
    (ApiKey::Fetch, records::fetch),
    (ApiKey::ListOffsets, records::list_offsets),
    (ApiKey::OffsetForLeaderEpoch, records::offset_for_leader_epoch),
    (ApiKey::DeleteRecords, records::delete_records),
    (ApiKey::InitProducerId, records::init_producer_id),
    (ApiKey::ApiVersions, cluster::api_versions),
    (ApiKey::DescribeCluster, cluster::describe_cluster),
    (ApiKey::FindCoordinator, cluster::find_coordinator),
    (ApiKey::DescribeLogDirs, cluster::describe_log_dirs),
    (ApiKey::AlterReplicaLogDirs, cluster::alter_replica_log_dirs),
    (ApiKey::AlterPartitionReassignments, cluster::alter_partition_reassignments),
    (ApiKey::ListPartitionReassignments, cluster::list_partition_reassignments),
    (ApiKey::ElectLeaders, cluster::elect_leaders),
    (ApiKey::DescribeQuorum, cluster::describe_quorum),
    (ApiKey::Metadata, topics::metadata),
    (ApiKey::DescribeTopicPartitions, topics::describe_topic_partitions),
    (ApiKey::CreateTopics, topics::create_topics),
    (ApiKey::DeleteTopics, topics::delete_topics),
    (ApiKey::CreatePartitions, topics::create_partitions),
    (ApiKey::DescribeConfigs, configs::describe_configs),
    (ApiKey::AlterConfigs, configs::alter_configs),
    (ApiKey::IncrementalAlterConfigs, configs::incremental_alter_configs),
    (ApiKey::ListConfigResources, configs::list_config_resources),
    (ApiKey::JoinGroup, classic::join_group),
    (ApiKey::SyncGroup, classic::sync_group),
    (ApiKey::Heartbeat, classic::heartbeat),
    (ApiKey::LeaveGroup, classic::leave_group),
    (ApiKey::DescribeGroups, classic::describe_groups),
    (ApiKey::ListGroups, classic::list_groups),
    (ApiKey::DeleteGroups, classic::delete_groups),
    (ApiKey::ConsumerGroupHeartbeat, consumer::heartbeat),
    (ApiKey::ConsumerGroupDescribe, consumer::describe),
    (ApiKey::OffsetCommit, offsets::commit),
    (ApiKey::OffsetFetch, offsets::fetch),
    (ApiKey::OffsetDelete, offsets::delete),
    (ApiKey::AddPartitionsToTxn, transactions::add_partitions),
    (ApiKey::AddOffsetsToTxn, transactions::add_offsets),
    (ApiKey::TxnOffsetCommit, transactions::commit_offsets),
    (ApiKey::EndTxn, transactions::end),
    (ApiKey::WriteTxnMarkers, transactions::write_markers),
    (ApiKey::ListTransactions, transactions::list),
    (ApiKey::DescribeTransactions, transactions::describe),
    (ApiKey::DescribeProducers, transactions::describe_producers),
    (ApiKey::SaslHandshake, access::handshake),
    (ApiKey::SaslAuthenticate, access::authenticate),
    (ApiKey::DescribeAcls, access::describe_acls),
    (ApiKey::CreateAcls, access::create_acls),
    (ApiKey::DeleteAcls, access::delete_acls),
    (ApiKey::DescribeUserScramCredentials, access::describe_users),
    (ApiKey::AlterUserScramCredentials, access::alter_users),
    (ApiKey::DescribeClientQuotas, access::describe_quotas),
    (ApiKey::AlterClientQuotas, access::alter_quotas),
];

/// Each advertised version of each advertised API, with its script.
fn advertised(broker: &Broker) -> Vec<(ApiKey, i16, Script)> {
    let mut all = Vec::new();
    for api in broker.connect().call(0, &ApiVersionsRequest::default()).api_keys {
        let key = ApiKey::try_from(api.api_key).unwrap();
        let script = SCRIPTS.iter().find(|(scripted, _)| *scripted == key);
        let (_, script) =
            script.unwrap_or_else(|| panic!("{key:?} is advertised but has no script"));
        all.extend((api.min_version..=api.max_version).map(|version| (key, version, *script)));
    }
    assert!(!all.is_empty(), "nothing is advertised");
    all
}

#[test]
fn the_scripts_are_those_of_the_advertised_apis() {
    let advertised = advertised(&Broker::start());
    for (key, _) in SCRIPTS {
        assert!(advertised.iter().any(|(api, ..)| api == key), "{key:?} is not advertised");
    }
}

#[test]
#[ignore = "needs Apache Kafka at WEIRLOG_TEST_KAFKA"]
fn answers_differ_from_kafkas_only_as_intended() {
    let kafka = std::env::var("WEIRLOG_TEST_KAFKA").expect("WEIRLOG_TEST_KAFKA is HOST:PORT");
    let weirlog = Broker::builder().shards(2).start();
    common::warm_up(&kafka);
    // Each difference, with the versions that show it.
    let mut differences = BTreeMap::<String, Vec<i16>>::new();
    let mut compared = 0;
    for (api, version, script) in advertised(&weirlog) {
        let prefix = format!("differential-{}-", Uuid::new_v4().simple());
        let run = |address: &str| {
            let mut side = Side::new(address, version, &prefix);
            script(&mut side);
            side.finish()
        };
        let (ours, theirs) = std::thread::scope(|scope| {
            let theirs = scope.spawn(|| run(&kafka));
            (run(weirlog.address()), theirs.join().expect("Kafka's side runs to its end"))
        });
        assert!(ours.iter().any(|answer| answer.api == api), "{api:?} v{version} has no case");
        assert_eq!(ours.len(), theirs.len(), "{api:?} v{version} must ask both the same");
        compared += ours.len();
        for (ours, theirs) in ours.iter().zip(&theirs) {
            for difference in ours.differences(theirs) {
                differences.entry(format!("{api:?}, {difference}")).or_default().push(version);
            }
        }
    }
    println!("{compared} answers compared");

    let intended =
        RegexSet::new(INTENDED.iter().map(|pattern| format!("^(?:{pattern})$"))).unwrap();
    let mut unseen: BTreeMap<_, _> = INTENDED.iter().enumerate().collect();
    let mut faults = Vec::new();
    for (difference, versions) in differences {
        let matches = intended.matches(&difference);
        unseen.retain(|&index, _| !matches.matched(index));
        if !matches.matched_any() {
            faults.push(format!("{difference} {versions:?}"));
        }
    }
    faults.extend(unseen.values().map(|pattern| format!("no longer occurs: {pattern}")));
    assert!(faults.is_empty(), "weirlog's answer | Kafka's [versions]\n{}", faults.join("\n"));
}
