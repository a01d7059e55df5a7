//! ApiVersions and DescribeCluster.

use kafka_protocol::messages::*;
use kafka_protocol::protocol::Request;

use crate::peer::*;

pub fn api_versions_request() -> ApiVersionsRequest {
    ApiVersionsRequest::default()
        .with_client_software_name(text("raw-tests"))
        .with_client_software_version(text("1.0"))
}

fn range<R: Request>() -> (i16, i16, i16) {
    (R::KEY, R::VERSIONS.min, R::VERSIONS.max)
}

fn ranges(response: &ApiVersionsResponse) -> Vec<(i16, i16, i16)> {
    response.api_keys.iter().map(|api| (api.api_key, api.min_version, api.max_version)).collect()
}

#[test]
fn every_version_of_each_api_is_advertised_and_produce_from_zero() {
    let (_peer, mut c) = Peer::start();
    let expected = [
        (ProduceRequest::KEY, 0, 13),
        range::<FetchRequest>(),
        range::<ListOffsetsRequest>(),
        range::<MetadataRequest>(),
        range::<ApiVersionsRequest>(),
        range::<CreateTopicsRequest>(),
        range::<DeleteTopicsRequest>(),
        range::<DeleteRecordsRequest>(),
        range::<InitProducerIdRequest>(),
        range::<FindCoordinatorRequest>(),
        range::<JoinGroupRequest>(),
        range::<SyncGroupRequest>(),
        range::<HeartbeatRequest>(),
        range::<LeaveGroupRequest>(),
        range::<OffsetCommitRequest>(),
        range::<OffsetFetchRequest>(),
        range::<DeleteGroupsRequest>(),
        range::<AddPartitionsToTxnRequest>(),
        range::<AddOffsetsToTxnRequest>(),
        range::<TxnOffsetCommitRequest>(),
        range::<EndTxnRequest>(),
        range::<WriteTxnMarkersRequest>(),
        range::<ListTransactionsRequest>(),
        range::<DescribeTransactionsRequest>(),
        range::<DescribeProducersRequest>(),
        range::<OffsetForLeaderEpochRequest>(),
        range::<CreatePartitionsRequest>(),
        range::<DescribeConfigsRequest>(),
        range::<AlterConfigsRequest>(),
        range::<IncrementalAlterConfigsRequest>(),
        range::<ListConfigResourcesRequest>(),
        range::<DescribeLogDirsRequest>(),
        range::<AlterReplicaLogDirsRequest>(),
        range::<AlterPartitionReassignmentsRequest>(),
        range::<ListPartitionReassignmentsRequest>(),
        range::<ElectLeadersRequest>(),
        range::<DescribeQuorumRequest>(),
        range::<SaslHandshakeRequest>(),
        range::<SaslAuthenticateRequest>(),
        range::<DescribeAclsRequest>(),
        range::<CreateAclsRequest>(),
        range::<DeleteAclsRequest>(),
        range::<DescribeUserScramCredentialsRequest>(),
        range::<AlterUserScramCredentialsRequest>(),
        range::<DescribeClientQuotasRequest>(),
        range::<AlterClientQuotasRequest>(),
        range::<DescribeClusterRequest>(),
        range::<DescribeTopicPartitionsRequest>(),
    ];
    for version in versions::<ApiVersionsRequest>() {
        let response = c.call(version, &api_versions_request());
        assert_eq!(error(response.error_code), None);
        for api in expected {
            assert!(
                ranges(&response).contains(&api),
                "v{version}: {api:?} in {:?}",
                ranges(&response)
            );
        }
    }
}

#[test]
fn a_too_new_api_versions_request_learns_the_range_and_may_ask_again() {
    let (_peer, mut c) = Peer::start();
    for version in [6, i16::MAX] {
        let mut frame = request_frame(3, 7, Some("new"), &api_versions_request());
        frame[2..4].copy_from_slice(&version.to_be_bytes());
        frame.extend(b"\xff\xff\xff a field of the future");
        c.send_frame(&frame);
        let response = c.read_reply::<ApiVersionsRequest>(7, 0).unwrap();
        assert_eq!(error(response.error_code), Some(UnsupportedVersion));
        assert_eq!(ranges(&response), [range::<ApiVersionsRequest>()]);
    }
    assert_eq!(error(c.call(3, &api_versions_request()).error_code), None);
}

#[test]
fn a_software_name_must_be_plain() {
    let (_peer, mut c) = Peer::start();
    for label in ["", "a b", "-a", "a.", "a_b", "é"] {
        let named = api_versions_request().with_client_software_name(text(label));
        let versioned = api_versions_request().with_client_software_version(text(label));
        for request in [named, versioned] {
            let response = c.call(3, &request);
            assert_eq!(error(response.error_code), Some(InvalidRequest), "{label:?}");
            assert!(response.api_keys.is_empty());
        }
    }
}

#[test]
fn a_client_that_meant_another_broker_is_told_to_bootstrap_again() {
    let (peer, mut c) = Peer::start();
    let ours = c.call(12, &metadata_request(&[])).cluster_id;
    for (cluster, node, expected) in [
        (ours.clone(), 1, None),
        (ours.clone(), 2, Some(RebootstrapRequired)),
        (Some(text("another")), 1, Some(RebootstrapRequired)),
        (ours.clone(), -1, Some(InvalidRequest)),
        (None, 1, Some(InvalidRequest)),
    ] {
        let request = api_versions_request().with_cluster_id(cluster).with_node_id(node);
        assert_eq!(error(peer.connect().call(5, &request).error_code), expected, "{request:?}");
    }
}

#[test]
fn the_cluster_is_one_broker_that_is_its_own_controller() {
    let (peer, mut c) = Peer::start();
    let cluster_id = c.call(12, &metadata_request(&[])).cluster_id.unwrap();
    for version in versions::<DescribeClusterRequest>() {
        for (asked, operations) in [(false, i32::MIN), (true, 0x1fa0)] {
            let request = DescribeClusterRequest::default()
                .with_include_cluster_authorized_operations(asked)
                .with_include_fenced_brokers(version >= 2);
            let response = c.call(version, &request);
            assert_eq!((error(response.error_code), &response.error_message), (None, &None));
            assert_eq!((&response.cluster_id, response.controller_id.0), (&cluster_id, 1));
            assert_eq!(response.cluster_authorized_operations, operations);
            let [broker] = &response.brokers[..] else { panic!("{response:?}") };
            assert_eq!(format!("{}:{}", broker.host, broker.port), peer.address());
            assert_eq!((broker.broker_id.0, broker.is_fenced), (1, false));
        }
    }
}

#[test]
fn only_the_broker_endpoint_is_described() {
    let (_peer, mut c) = Peer::start();
    for (endpoint, expected) in
        [(2, MismatchedEndpointType), (0, UnsupportedEndpointType), (9, UnsupportedEndpointType)]
    {
        for version in 1..=2 {
            let response =
                c.call(version, &DescribeClusterRequest::default().with_endpoint_type(endpoint));
            assert_eq!(error(response.error_code), Some(expected));
        }
    }
}
