use bytes::Bytes;
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::list_offsets_request::ListOffsetsTopic;
use kafka_protocol::messages::{
    FetchRequest, GroupId, JoinGroupRequest, LeaveGroupRequest, ListOffsetsRequest,
};

use super::{MIB, announcement, await_refusal, framed_produce, process_figure, with_limits};
use crate::common::*;

const COORDINATOR_NOT_AVAILABLE: i16 = 15;

#[test]
fn an_announcement_takes_no_memory_and_those_who_trickle_are_dropped_together() {
    let broker = with_limits("memory = \"16MiB\"");
    let mut bystander = broker.connect();
    let topic = bystander.create_topic("t", 1, &[]);
    let mut crowd = Vec::from_iter((0..100).map(|_| broker.connect()));
    crowd.iter_mut().for_each(|one| one.send_bytes(&announcement(MIB, 10)));
    bystander.produce(&topic, 0, batch(&["small"]));
    assert!(process_figure(&broker, "request_bytes") < MIB);
    crowd.iter_mut().for_each(|one| one.send_bytes(&[0; 70_000]));
    wait_for(|| process_figure(&broker, "request_bytes") > 7 * MIB);
    let produce = framed_produce(&topic, 0, 50_000);
    bystander.send_bytes(&produce);
    assert!(!bystander.closes());
    wait_for(|| {
        crowd.iter_mut().for_each(|one| one.send_bytes(&[0]));
        process_figure(&broker, "request_bytes") < 7 * MIB
    });
    await_refusal(&broker, "while limits.memory was short");
}

#[test]
fn a_fetch_that_waits_with_records_in_hand_is_answered_when_memory_is_short() {
    let broker = with_limits("memory = \"16MiB\"");
    let (mut reader, mut hog) = (broker.connect(), broker.connect());
    let topic = reader.create_topic("t", 4, &[]);
    let positions = [0, 1, 2, 3].map(|partition| (partition, 0));
    for (partition, _) in positions {
        reader.produce(&topic, partition, batch(&[[0; 20_000]]));
    }
    let greedy =
        fetch_request(&topic, &positions).with_min_bytes(1 << 20).with_max_wait_ms(600_000);
    reader.send(BY_NAME, &greedy);
    wait_for(|| process_figure(&broker, "request_bytes") > 80_000);
    hog.send_bytes(&announcement(90 * MIB, 20 * MIB));
    assert_eq!(reader.receive::<FetchRequest>().responses[0].partitions.len(), 4);
}

#[test]
fn a_request_of_too_many_fields_is_not_decoded() {
    let broker = with_limits("");
    let mut connection = broker.connect();
    let mut frame = request_frame(
        6,
        1,
        None,
        &ListOffsetsRequest::default().with_topics(vec![ListOffsetsTopic::default()]),
    );
    // The count, one empty topic and the tags make way for 2^20 - 1 empty topics.
    frame.truncate(frame.len() - 5);
    frame.extend([&[0x80, 0x80, 0x40][..], &[1, 1, 0].repeat((1 << 20) - 1), &[0]].concat());
    connection.send_frame(&frame);
    assert!(connection.closes());
    await_refusal(&broker, "more than 1048576 fields");
}

pub fn large_join(group: &str) -> JoinGroupRequest {
    let metadata = Bytes::from(vec![0; 1_000_000]);
    JoinGroupRequest::default()
        .with_group_id(GroupId(text(group)))
        .with_session_timeout_ms(600_000)
        .with_rebalance_timeout_ms(600_000)
        .with_protocol_type(text("large"))
        .with_protocols(vec![
            JoinGroupRequestProtocol::default().with_name(text("p")).with_metadata(metadata),
        ])
}

#[test]
fn members_past_their_share_are_refused_until_one_leaves() {
    let broker = with_limits("");
    let mut connection = broker.connect();
    let mut joins = (0..40).map(|group| connection.call(3, &large_join(&group.to_string())));
    let first = joins.next().unwrap().member_id;
    assert_eq!(joins.position(|reply| reply.error_code == COORDINATOR_NOT_AVAILABLE), Some(16));
    await_refusal(&broker, "their share of limits.memory");
    assert_eq!(connection.call(3, &large_join("0").with_member_id(first.clone())).error_code, 0);
    let leave =
        LeaveGroupRequest::default().with_group_id(GroupId(text("0"))).with_member_id(first);
    assert_eq!(connection.call(1, &leave).error_code, 0);
    assert_eq!(connection.call(3, &large_join("late")).error_code, 0);
}
