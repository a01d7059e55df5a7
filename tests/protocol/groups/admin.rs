//! Listing, describing and deleting groups and their offsets.

use kafka_protocol::messages::OffsetDeleteRequest;
use kafka_protocol::messages::offset_delete_request::{
    OffsetDeleteRequestPartition, OffsetDeleteRequestTopic,
};

use super::*;

/// Read, delete, describe, and describe and alter settings.
const GROUP_OPERATIONS: i32 = 3400;

#[test]
fn groups_are_listed_and_filtered_in_any_letter_case() {
    let (peer, topic, mut simple) = start();
    let (classic, consumer) = (Group::new(&peer), Group::new(&peer));
    assert_eq!(simple.commit(&topic, 0, 1), None);
    Classic::new(&classic, &topic).lead(&topic);
    Consumer::new(&consumer, &topic).holding(4);
    let ids = [simple.id.clone(), classic.id, consumer.id];
    let mut list = |version, states: &[&str], types: &[&str]| {
        let request = ListGroupsRequest::default()
            .with_states_filter(states.iter().map(|name| text(name)).collect())
            .with_types_filter(types.iter().map(|name| text(name)).collect());
        let groups = simple.c.call(version, &request).groups;
        let ours = ids.iter().filter_map(|id| groups.iter().find(|group| group.group_id == *id));
        let words = ours.map(|g| format!("{}/{}/{}", g.protocol_type, g.group_state, g.group_type));
        Vec::from_iter(words)
    };
    for version in 0..=3 {
        assert_eq!(list(version, &[], &[]), ["//", "consumer//", "consumer//"]);
    }
    assert_eq!(list(4, &["EMPTY"], &[]), ["/Empty/"]);
    assert_eq!(list(5, &["stable"], &[]), ["consumer/Stable/classic", "consumer/Stable/consumer"]);
    assert_eq!(list(5, &["Stable", "Dead"], &["Consumer"]), ["consumer/Stable/consumer"]);
    assert_eq!(list(5, &[], &["share"]), [""; 0]);
}

#[test]
fn a_classic_group_is_described_at_every_version() {
    let (_peer, topic, mut group) = start();
    let mut a = Classic::new(&group, &topic).with_instance("a").lead(&topic);
    for version in versions::<DescribeGroupsRequest>() {
        let found = group.describe_at(version);
        let words = [&*found.group_state, &*found.protocol_type, &*found.protocol_data];
        assert_eq!((found.error_code, words), (0, ["Stable", "consumer", "range"]));
        let operations = if version >= 3 { GROUP_OPERATIONS } else { i32::MIN };
        assert_eq!(found.authorized_operations, operations);
        let [member] = &found.members[..] else { panic!("{found:?}") };
        assert_eq!(member.member_id, a.id());
        assert_eq!(member.group_instance_id, (version >= 4).then(|| text("a")));
        assert_eq!([&*member.client_id, &*member.client_host], ["tests", "/127.0.0.1"]);
        assert_eq!(member.member_metadata, subscription(&topic, &[]));
        assert_eq!(assigned(member.member_assignment.clone()), [0, 1, 2, 3]);
    }
    a.join();
    let found = group.describe_at(6);
    assert_eq!([&*found.group_state, &*found.protocol_data], ["CompletingRebalance", ""]);
    assert!(found.members[0].member_metadata.is_empty());
    assert_eq!(assigned(found.members[0].member_assignment.clone()), [0, 1, 2, 3]);
    assert_eq!(error(group.describe_consumers().error_code), Some(GroupIdNotFound));
}

#[test]
fn a_consumer_group_is_described() {
    let (_peer, topic, mut group) = start();
    let mut a = Consumer::new(&group, &topic).with_instance("a");
    a.join.rack_id = Some(text("rack"));
    a.await_share(4);
    for version in versions::<ConsumerGroupDescribeRequest>() {
        let request = ConsumerGroupDescribeRequest::default()
            .with_group_ids(vec![group.id.clone()])
            .with_include_authorized_operations(true);
        let found = group.c.call(version, &request).groups.remove(0);
        assert_eq!([&*found.group_state, &*found.assignor_name], ["Stable", "uniform"]);
        assert_eq!([found.group_epoch, found.assignment_epoch], [a.epoch; 2]);
        assert_eq!(found.authorized_operations, GROUP_OPERATIONS);
        let [member] = &found.members[..] else { panic!("{found:?}") };
        assert_eq!((&*member.member_id, member.member_epoch), a.who());
        assert_eq!((&member.instance_id, &member.rack_id), (&a.join.instance_id, &a.join.rack_id));
        assert_eq!([&*member.client_id, &*member.client_host], ["tests", "/127.0.0.1"]);
        assert_eq!(member.subscribed_topic_names, std::slice::from_ref(&topic.name));
        assert_eq!(member.subscribed_topic_regex, Some(text("")));
        assert_eq!(member.member_type, if version == 0 { -1 } else { 1 });
        for assignment in [&member.assignment, &member.target_assignment] {
            let [given] = &assignment.topic_partitions[..] else { panic!("{found:?}") };
            assert_eq!((given.topic_id, &given.topic_name), (topic.id, &topic.name));
            assert_eq!(sorted(given.partitions.clone()), [0, 1, 2, 3]);
        }
    }
    assert_eq!(error(group.describe_at(6).error_code), Some(GroupIdNotFound));
}

#[test]
fn a_missing_group_is_dead_or_not_found() {
    let (_peer, _, mut group) = start();
    for version in versions::<DescribeGroupsRequest>() {
        let found = group.describe_at(version);
        let expected = (version >= 6).then_some(GroupIdNotFound);
        assert_eq!((error(found.error_code), &*found.group_state), (expected, "Dead"));
    }
    assert_eq!(error(group.describe_consumers().error_code), Some(GroupIdNotFound));
    group.id = GroupId::default();
    assert_eq!(error(group.describe_consumers().error_code), Some(InvalidGroupId));
}

#[test]
fn only_an_empty_group_is_deleted_and_its_offsets_with_it() {
    let (_peer, topic, mut group) = start();
    for version in versions::<DeleteGroupsRequest>() {
        assert_eq!(group.delete(version), Some(GroupIdNotFound));
        assert_eq!(group.commit(&topic, 0, 1), None);
        let old = Classic::new(&group, &topic).lead(&topic);
        assert_eq!(group.delete(version), Some(NonEmptyGroup));
        assert_eq!(group.remove(5, &old.id(), None), None);
        let mut new = Consumer::new(&group, &topic);
        assert_eq!((new.beat(), group.delete(version)), (None, Some(NonEmptyGroup)));
        assert_eq!((new.leave(-1), group.delete(version)), (None, None));
        assert_eq!((group.offsets(), group.listed()), (Vec::new(), String::new()));
    }
}

impl Group {
    /// The error of the whole request, or else of the partition.
    pub(super) fn delete_offset(
        &mut self,
        topic: &Topic,
        index: i32,
    ) -> Result<Outcome, ResponseError> {
        let topic =
            OffsetDeleteRequestTopic::default().with_name(topic.name.clone()).with_partitions(
                vec![OffsetDeleteRequestPartition::default().with_partition_index(index)],
            );
        let request = OffsetDeleteRequest::default().with_group_id(self.id.clone());
        let reply = self.c.call(0, &request.with_topics(vec![topic]));
        error(reply.error_code)
            .map_or_else(|| Ok(error(reply.topics[0].partitions[0].error_code)), Err)
    }
}

#[test]
fn an_offset_is_deleted_unless_a_member_may_be_reading_it() {
    let (peer, topic, mut group) = start();
    let other = peer.topic(2);
    assert_eq!(group.delete_offset(&topic, 0), Err(GroupIdNotFound));
    assert_eq!([group.commit(&topic, 0, 1), group.commit(&other, 1, 2)], [None; 2]);
    assert_eq!(group.delete_offset(&topic, 4), Ok(Some(UnknownTopicOrPartition)));
    assert_eq!(group.delete_offset(&peer.missing_topic(), 0), Ok(Some(UnknownTopicOrPartition)));

    let mut worker = Classic::new(&group, &topic);
    worker.join.protocol_type = text("connect");
    let worker = worker.lead(&topic);
    assert_eq!(group.delete_offset(&other, 1), Err(NonEmptyGroup));
    assert_eq!(group.remove(5, &worker.id(), None), None);
    let old = Classic::new(&group, &topic).lead(&topic);
    assert_eq!(group.delete_offset(&topic, 0), Ok(Some(GroupSubscribedToTopic)));
    assert_eq!(group.delete_offset(&other, 1), Ok(None));
    assert_eq!(group.remove(5, &old.id(), None), None);
    let mut new = Consumer::new(&group, &topic).holding(4);
    assert_eq!(group.delete_offset(&topic, 0), Ok(Some(GroupSubscribedToTopic)));
    assert_eq!((group.offsets(), new.leave(-1)), (vec![(0, 1)], None));
    assert_eq!((group.delete_offset(&topic, 0), group.offsets()), (Ok(None), Vec::new()));
}
