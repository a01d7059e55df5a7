//! ElectLeaders and DescribeQuorum.

use kafka_protocol::messages::*;

use crate::peer::*;

const UNCLEAN: i8 = 1;

/// Each partition of the reply, in its order.
fn outcomes(response: &ElectLeadersResponse) -> Vec<(&str, i32, Option<ResponseError>)> {
    let topics = response.replica_election_results.iter();
    Vec::from_iter(topics.flat_map(|topic| {
        let partitions = topic.partition_result.iter();
        partitions.map(|one| (topic.topic.as_str(), one.partition_id, error(one.error_code)))
    }))
}

#[test]
fn no_partition_needs_an_election_of_either_kind() {
    let (peer, mut c) = Peer::start();
    let (topic, missing) = (peer.topic(2), peer.missing_topic());
    let named = election_request(&[(&topic, &[1, 0, 2, -1]), (&missing, &[0])]);
    let (name, unknown) = (topic.name.as_str(), Some(UnknownTopicOrPartition));
    let expected = [
        (name, 1, Some(ElectionNotNeeded)),
        (name, 0, Some(ElectionNotNeeded)),
        (name, 2, unknown),
        (name, -1, unknown),
        (missing.name.as_str(), 0, unknown),
    ];
    for version in versions::<ElectLeadersRequest>() {
        for kind in 0..=if version == 0 { 0 } else { UNCLEAN } {
            let request = with!(named, election_type = kind);
            let response = c.call(version, &request);
            assert_eq!(
                (error(response.error_code), &outcomes(&response)[..]),
                (None, &expected[..])
            );

            let all = c.call(version, &with!(request, topic_partitions = None));
            assert_eq!((error(all.error_code), outcomes(&all)), (None, vec![]));
            assert!(all.replica_election_results.iter().any(|one| one.topic == topic.name));
        }
    }
}

#[test]
fn an_unknown_kind_of_election_is_refused() {
    let (peer, mut c) = Peer::start();
    let topic = peer.topic(1);
    let response = c.call(2, &with!(election_request(&[(&topic, &[0])]), election_type = 2));
    assert_eq!(error(response.error_code), Some(InvalidRequest));
    assert_eq!(outcomes(&response), [(topic.name.as_str(), 0, Some(InvalidRequest))]);
}

#[test]
fn an_election_that_is_not_needed_is_no_fault() {
    let Some(broker) = own_broker("") else { return };
    let mut c = broker.connect();
    let topic = c.create_topic("t", 1, &[]);
    let is_noted = || broker.status().to_string().contains("ElectLeaders: ");
    c.call(2, &election_request(&[(&topic, &[0])]));
    assert!(!is_noted());
    c.call(2, &election_request(&[(&topic, &[1])]));
    wait_for(is_noted);
}

fn quorum(c: &mut Connection, version: i16) -> describe_quorum_response::PartitionData {
    let mut response = c.call(version, &quorum_request(&[(METADATA_LOG, &[0])]));
    assert_eq!((error(response.error_code), response.topics.len()), (None, 1));
    assert_eq!(response.topics[0].topic_name.as_str(), METADATA_LOG);
    let log = response.topics[0].partitions.remove(0);
    assert_eq!((error(log.error_code), log.partition_index), (None, 0));
    log
}

#[test]
fn the_node_is_the_leader_and_the_only_voter() {
    let (peer, mut c) = Peer::start();
    for version in versions::<DescribeQuorumRequest>() {
        let before = quorum(&mut c, version).high_watermark;
        peer.topic(1);
        let (asked_ms, log, answered_ms) = (now_ms(), quorum(&mut c, version), now_ms());
        assert!(log.high_watermark > before, "a new topic is in the log");
        let [voter] = &log.current_voters[..] else { panic!("{log:?}") };
        assert_eq!((log.leader_id.0, voter.replica_id.0, log.observers.len()), (1, 1, 0));
        assert!(voter.log_end_offset >= log.high_watermark);
        assert_eq!(voter.replica_directory_id.is_nil(), version < 2);
        let times = if version == 0 { -1..=-1 } else { asked_ms..=answered_ms };
        assert!(times.contains(&voter.last_fetch_timestamp), "{voter:?}");
        assert!(times.contains(&voter.last_caught_up_timestamp), "{voter:?}");
    }
}

#[test]
fn the_quorum_is_at_the_brokers_address_and_outlasts_a_kill() {
    let Some(mut broker) = own_broker("") else { return };
    let mut c = broker.connect();
    let nodes = c.call(2, &quorum_request(&[(METADATA_LOG, &[0])])).nodes;
    let [listener] = &nodes[0].listeners[..] else { panic!("{nodes:?}") };
    assert_eq!((nodes.len(), nodes[0].node_id.0), (1, 1));
    assert_eq!(format!("{}:{}", listener.host, listener.port), broker.address());

    c.create_topic("t", 1, &[]);
    let before = quorum(&mut c, 2);
    broker.kill();
    broker.restart();
    let after = quorum(&mut broker.connect(), 2);
    assert!(after.high_watermark >= before.high_watermark && before.high_watermark > 0);
    assert!(after.leader_epoch >= before.leader_epoch);
    let [before, after] = [before, after].map(|log| log.current_voters[0].replica_directory_id);
    assert_eq!(before, after);
}

#[test]
fn no_other_log_has_a_quorum() {
    let (peer, mut c) = Peer::start();
    let topic = peer.topic(1);
    let cases: [&[(&str, &[i32])]; 4] = [
        &[(&topic.name, &[0])],
        &[(METADATA_LOG, &[1])],
        &[(METADATA_LOG, &[0, 0])],
        &[(METADATA_LOG, &[0]), (&topic.name, &[0])],
    ];
    for version in versions::<DescribeQuorumRequest>() {
        for asked in cases {
            let response = c.call(version, &quorum_request(asked));
            let partitions = response.topics.iter().flat_map(|topic| &topic.partitions);
            let errors = Vec::from_iter(partitions.map(|one| error(one.error_code)));
            let count = asked.iter().map(|(_, indexes)| indexes.len()).sum();
            assert_eq!(errors, vec![Some(UnknownTopicOrPartition); count], "{asked:?}");
        }
    }
}
