//! OffsetCommit and OffsetFetch.

use kafka_protocol::messages::ProduceRequest;
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestTopic;

use super::*;

/// Index, offset, leader epoch, metadata and error.
type Found = (i32, i64, i32, String, Outcome);

fn fetch_at(group: &mut Group, version: i16, asked: Option<(&Topic, &[i32])>) -> Vec<Found> {
    // The old and the new versions have the same fields in different types.
    macro_rules! found {
        ($reply:expr) => {{
            let reply = $reply;
            assert_eq!(error(reply.error_code), None);
            sorted_by_index(reply.topics.into_iter().flat_map(|t| t.partitions).map(|p| {
                let (metadata, outcome) = (p.metadata.unwrap().to_string(), error(p.error_code));
                (p.partition_index, p.committed_offset, p.committed_leader_epoch, metadata, outcome)
            }))
        }};
    }
    if version >= 8 {
        return found!(group.fetch(version, asked));
    }
    let topic = |(topic, indexes): (&Topic, &[i32])| {
        let named = OffsetFetchRequestTopic::default().with_name(topic.name.clone());
        vec![named.with_partition_indexes(indexes.into())]
    };
    let request = OffsetFetchRequest::default().with_group_id(group.id.clone());
    found!(group.c.call(version, &request.with_topics(asked.map(topic))))
}

fn sorted_by_index(found: impl Iterator<Item = Found>) -> Vec<Found> {
    let mut found = Vec::from_iter(found);
    found.sort_by_key(|found| found.0);
    found
}

fn nothing(index: i32) -> Found {
    (index, -1, -1, String::new(), None)
}

#[test]
fn what_is_committed_at_any_version_is_fetched_at_every_version() {
    let (_peer, topic, mut group) = start();
    for committed_at in versions::<OffsetCommitRequest>() {
        let (offset, note) = (i64::from(committed_at), format!("né {committed_at}"));
        let mut request = group.commit_request(&topic, &[(1, offset)]);
        let partition = &mut request.topics[0].partitions[0];
        (partition.committed_leader_epoch, partition.committed_metadata) = (3, Some(text(&note)));
        assert_eq!(group.send_commit(committed_at, &request), [None]);
        for version in versions::<OffsetFetchRequest>() {
            let epoch = if committed_at >= 6 && version >= 5 { 3 } else { -1 };
            let expected = (1, offset, epoch, note.clone(), None);
            let found = fetch_at(&mut group, version, Some((&topic, &[0, 1])));
            assert_eq!(found, [nothing(0), expected.clone()]);
            if version >= 2 {
                assert_eq!(fetch_at(&mut group, version, None), [expected]);
            }
        }
    }
}

#[test]
fn an_unknown_group_topic_or_partition_has_nothing_committed() {
    let (peer, topic, mut group) = start();
    let missing = peer.missing_topic();
    for version in versions::<OffsetFetchRequest>() {
        let found = fetch_at(&mut group, version, Some((&topic, &[0, 99])));
        assert_eq!(found, [nothing(0), nothing(99)]);
        let outcome = (version >= 10).then_some(UnknownTopicId);
        let found = fetch_at(&mut group, version, Some((&missing, &[0])));
        assert_eq!(found, [(0, -1, -1, String::new(), outcome)]);
    }
    assert_eq!((group.offsets(), group.listed()), (Vec::new(), String::new()));
}

#[test]
fn each_partition_of_a_commit_is_judged_alone() {
    let (peer, topic, mut group) = start();
    let mut request = group.commit_request(&topic, &[(0, 1), (1, 1), (2, 1), (4, 1)]);
    let metadata = [Some("m".repeat(4096)), Some("m".repeat(4097)), None];
    for (partition, metadata) in request.topics[0].partitions.iter_mut().zip(metadata) {
        partition.committed_metadata = metadata.as_deref().map(text);
    }
    let unknown = Some(UnknownTopicOrPartition);
    assert_eq!(group.send_commit(9, &request), [None, Some(OffsetMetadataTooLarge), None, unknown]);
    let lengths = fetch_at(&mut group, 9, None).into_iter().map(|f| (f.0, f.3.len()));
    assert_eq!(Vec::from_iter(lengths), [(0, 4096), (2, 0)]);

    let stranger = Some(UnknownMemberId);
    let request = request.with_member_id(text("stranger")).with_generation_id_or_member_epoch(1);
    assert_eq!(group.send_commit(9, &request), [stranger, stranger, stranger, unknown]);
    let missing = group.commit_request(&peer.missing_topic(), &[(0, 1)]);
    assert_eq!(group.send_commit(9, &missing), [unknown]);
    assert_eq!(group.send_commit(10, &missing), [Some(UnknownTopicId)]);
}

#[test]
fn only_an_empty_group_takes_a_commit_from_no_member() {
    let (_peer, topic, mut group) = start();
    let claim = group.commit_request(&topic, &[(0, 1)]).with_generation_id_or_member_epoch(1);
    assert_eq!(group.send_commit(8, &claim), [Some(IllegalGeneration)]);
    assert_eq!(group.send_commit(9, &claim), [Some(GroupIdNotFound)]);
    assert_eq!(group.commit(&topic, 0, 2), None);
    let a = Classic::new(&group, &topic).lead(&topic);
    assert_eq!(group.commit(&topic, 0, 3), Some(UnknownMemberId));
    assert_eq!(group.offsets(), [(0, 2)]);
    assert_eq!(group.remove(5, &a.id(), None), None);
    assert_eq!(group.commit(&topic, 0, 0), None);
    assert_eq!(group.offsets(), [(0, 0)]);
}

#[test]
fn one_fetch_serves_many_groups() {
    let (peer, topic, mut first) = start();
    let mut second = Group::new(&peer);
    assert_eq!([first.commit(&topic, 0, 1), second.commit(&topic, 0, 2)], [None; 2]);
    let queries = vec![first.query(None), second.query(Some((&topic, &[0])))];
    let groups = first.c.call(8, &OffsetFetchRequest::default().with_groups(queries)).groups;
    let found =
        groups.into_iter().map(|g| (g.group_id, g.topics[0].partitions[0].committed_offset));
    assert_eq!(Vec::from_iter(found), [(first.id, 1), (second.id, 2)]);
}

#[test]
fn pipelined_commits_and_produces_take_effect_and_are_answered_in_order() {
    let (_peer, topic, mut group) = start();
    let produces = |step: i64| step % 100 > 95;
    let mut c = Connection::open(&group.address);
    for step in 0..=1500 {
        match produces(step) {
            true => c.send(9, &produce_request(&topic, &[(0, batch(&["x"]))])),
            false => c.send(9, &group.commit_request(&topic, &[(0, step)])),
        }
    }
    c.send(9, &OffsetFetchRequest::default().with_groups(vec![group.query(None)]));
    for step in 0..=1500 {
        let code = match produces(step) {
            true => c.receive::<ProduceRequest>().responses[0].partition_responses[0].error_code,
            false => c.receive::<OffsetCommitRequest>().topics[0].partitions[0].error_code,
        };
        assert_eq!(error(code), None);
    }
    let last = c.receive::<OffsetFetchRequest>().groups.remove(0);
    assert_eq!(last.topics[0].partitions[0].committed_offset, 1500);
    assert_eq!(group.c.end_offset(&topic, 0), 60);
}

#[test]
fn a_topic_that_is_made_again_has_none_of_its_old_offsets() {
    let (_peer, topic, mut group) = start();
    assert_eq!(group.commit(&topic, 0, 100), None);
    group.c.delete_topic(&topic);
    wait_for(|| group.offsets().is_empty());
    let again = group.c.create_topic(&topic.name, 1, &[]);
    assert_eq!(fetch_at(&mut group, 9, Some((&again, &[0]))), [nothing(0)]);
    let by_old_id = group.commit_request(&topic, &[(0, 101)]);
    assert_eq!(group.send_commit(10, &by_old_id), [Some(UnknownTopicId)]);
}
