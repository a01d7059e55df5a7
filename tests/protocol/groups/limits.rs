//! What weirlog refuses or bounds.

use kafka_protocol::messages::JoinGroupRequest;

use super::*;

#[test]
fn there_are_no_more_groups_than_the_setting_allows() {
    let Some((mut broker, topic, mut first)) = start_own("max = 2") else { return };
    assert_eq!(
        [first.commit(&topic, 0, 1), Group::on(&broker, "2").commit(&topic, 0, 1)],
        [None; 2]
    );
    broker.restart();
    let mut third = Group::on(&broker, "3");
    assert_eq!(third.commit(&topic, 0, 1), Some(PolicyViolation));
    assert_eq!(Classic::new(&third, &topic).try_join(), Some(PolicyViolation));
    let reply = third.c.call(1, &Consumer::new(&third, &topic).join);
    assert!(reply.error_message.unwrap().contains("groups.max"));
    assert_eq!([Group::on(&broker, "g").delete(2), third.commit(&topic, 0, 1)], [None; 2]);
}

#[test]
fn share_groups_get_errors_that_are_not_retried() {
    let Some((_broker, _, mut group)) = start_own("") else { return };
    let cases = [(2, InvalidRequest), (9, InvalidRequest)];
    for (key_type, expected) in cases {
        let request = FindCoordinatorRequest::default().with_key_type(key_type);
        let old = group.c.call(3, &request.clone().with_key(text("k")));
        let new = &group.c.call(6, &request.with_coordinator_keys(vec![text("k")])).coordinators[0];
        assert_eq!([error(old.error_code), error(new.error_code)], [Some(expected); 2]);
        assert!(!expected.is_retriable() && !new.error_message.as_ref().unwrap().is_empty());
    }
}

#[test]
fn a_string_that_older_versions_could_not_repeat_closes_the_connection() {
    let (_peer, topic, mut group) = start();
    let long = text(&"x".repeat(32_768));
    let join = || Classic::new(&group, &topic).join;
    for request in [
        join().with_group_id(GroupId(long.clone())),
        join().with_group_instance_id(Some(long.clone())),
        join().with_protocol_type(long.clone()),
        join().with_protocols(vec![protocol(&long, "")]),
    ] {
        let mut c = Connection::open(&group.address);
        c.send(9, &request);
        assert!(c.closes());
    }
    let mut a = Consumer::new(&group, &topic);
    a.c.send(1, &a.join.clone().with_member_id(long.clone()));
    assert!(a.c.closes());
    group.c.send(9, &group.commit_request(&topic, &[(0, 1)]).with_group_id(GroupId(long)));
    assert!(group.c.closes());
}

#[test]
fn a_group_or_partition_that_is_named_many_times_is_answered_once() {
    let Some((_broker, topic, mut group)) = start_own("") else { return };
    assert_eq!(group.commit(&topic, 0, 1), None);
    let ids = vec![group.id.clone(); 1000];
    let describe = DescribeGroupsRequest::default().with_groups(ids.clone());
    assert_eq!(group.c.call(6, &describe).groups.len(), 1);
    let describe = ConsumerGroupDescribeRequest::default().with_group_ids(ids);
    assert_eq!(group.c.call(1, &describe).groups.len(), 1);
    let fetch = OffsetFetchRequest::default().with_groups(vec![group.query(None); 1000]);
    assert_eq!(group.c.call(9, &fetch).groups.len(), 1);
    assert_eq!(group.fetch(9, Some((&topic, &[0; 1000]))).topics[0].partitions.len(), 1);
}

#[test]
fn a_member_may_offer_only_so_many_protocols() {
    let Some((_broker, topic, group)) = start_own("") else { return };
    let mut a = Classic::new(&group, &topic);
    a.join.protocols = (0..65).map(|number| protocol(&number.to_string(), "")).collect();
    assert_eq!(a.try_join(), Some(InvalidRequest));
    a.join.protocols.pop();
    assert_eq!(a.join().protocol_name, Some(text("0")));
}

#[test]
fn large_joins_that_wait_do_not_keep_out_the_join_that_they_wait_for() {
    let Some((_broker, topic, mut group)) = start_own("[limits]\nmemory = \"16MiB\"") else {
        return;
    };
    let large = |mut member: Classic| {
        member.join.protocols = vec![protocol("range", vec![0; 1_000_000])];
        member
    };
    let mut leader = large(Classic::new(&group, &topic)).lead(&topic);
    let mut crowd = Vec::from_iter((0..12).map(|_| large(Classic::new(&group, &topic))));
    crowd.iter_mut().for_each(Classic::begin_join);
    wait_for(|| group.describe_at(6).members.len() == 13);
    assert_eq!(leader.join().members.len(), 13);
    for mut member in crowd {
        assert_eq!(member.c.receive::<JoinGroupRequest>().generation_id, leader.generation);
    }
}
