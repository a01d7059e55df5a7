//! A group's offsets inside a transaction.

use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::offset_delete_request::*;

use super::*;

#[test]
fn at_every_version_an_offset_counts_only_once_its_transaction_commits() {
    let (peer, mut c, topic) = start();
    for version in versions::<TxnOffsetCommitRequest>() {
        let (mut t, group) =
            (peer.transactor(if version < 5 { Original } else { Second }), peer.name());
        for (offset, commit, before, after) in
            [(3, false, -1, -1), (5, true, -1, 5), (9, false, 5, 5)]
        {
            if version < 5 {
                assert_eq!(t.try_add_group(version, &group), Ok(()));
            }
            assert_eq!(t.try_offset(version, &group, &topic, offset), Ok(()), "v{version}");
            assert_eq!(c.group_offset(&group, &topic, false), Ok(before));
            assert_eq!(c.group_offset(&group, &topic, true), Err(UnstableOffsetCommit));
            if commit {
                t.commit()
            } else {
                t.abort()
            }
            assert_eq!(c.group_offset(&group, &topic, true), Ok(after));
        }
    }
}

#[test]
fn only_the_pending_partition_is_unstable_and_its_metadata_comes_with_the_commit() {
    let (peer, mut c, topic) = start();
    let (mut t, group) = (peer.transactor(Second), peer.name());
    c.commit_plainly(&group, &topic, 2);
    let mut request = t.offset_request(&group, &topic, 7);
    let partition = &mut request.topics[0].partitions[0];
    (partition.committed_leader_epoch, partition.committed_metadata) = (3, Some(text("note")));
    t.send_offset(5, &request).unwrap();

    let named = OffsetFetchRequestTopics::default().with_name(topic.name.clone());
    let both = vec![named.with_topic_id(topic.id).with_partition_indexes(vec![0, 1])];
    let mut fetch = |version, topics: Option<&Vec<_>>| {
        let query = OffsetFetchRequestGroup::default().with_group_id(GroupId(text(&group)));
        let groups = vec![query.with_topics(topics.cloned())];
        let request = OffsetFetchRequest::default().with_groups(groups).with_require_stable(true);
        let got = c.call(version, &request).groups.remove(0).topics.remove(0).partitions;
        let fields = got.into_iter().map(|one| {
            let note = one.metadata.unwrap().to_string();
            reply(one.error_code, (one.committed_offset, one.committed_leader_epoch, note))
        });
        fields.collect::<Vec<_>>()
    };
    for version in 8..=*versions::<OffsetFetchRequest>().end() {
        assert_eq!(
            fetch(version, Some(&both)),
            [Err(UnstableOffsetCommit), Ok((-1, -1, "".into()))]
        );
        assert_eq!(fetch(version, None), [Err(UnstableOffsetCommit)]);
    }
    t.commit();
    assert_eq!(fetch(9, None), [Ok((7, 3, "note".into()))]);
}

#[test]
fn before_version_5_an_offset_needs_its_group_added() {
    let (peer, mut c, topic) = start();
    let (mut t, group) = (peer.transactor(Original), peer.name());
    for version in 0..=4 {
        let early = t.try_offset(version, &group, &topic, 1);
        t.assert_outside(early, version == 4);
        t.try_add(3, &topic, 0).unwrap();
        let astray = t.try_offset(version, &group, &topic, 2);
        t.assert_outside(astray, version == 4);
        t.offset(&group, &topic, 3);
        t.commit();
        let late = t.try_offset(version, &group, &topic, 4);
        t.assert_outside(late, version == 4);
        assert_eq!(c.group_offset(&group, &topic, true), Ok(3));
    }
}

#[test]
fn of_several_commits_to_one_partition_the_last_written_stands() {
    let (peer, mut c, topic) = start();
    let (mut a, mut b, group) = (peer.transactor(Original), peer.transactor(Second), peer.name());
    a.offset(&group, &topic, 1);
    c.commit_plainly(&group, &topic, 2);
    a.commit();
    assert_eq!(c.group_offset(&group, &topic, true), Ok(2));

    a.offset(&group, &topic, 3);
    b.offset(&group, &topic, 4);
    b.offset(&group, &topic, 5);
    b.commit();
    assert_eq!(c.group_offset(&group, &topic, false), Ok(5));
    assert_eq!(c.group_offset(&group, &topic, true), Err(UnstableOffsetCommit));
    a.commit();
    assert_eq!(c.group_offset(&group, &topic, true), Ok(5));
}

#[test]
fn a_classic_member_must_be_current_but_a_commit_from_no_member_is_let_in() {
    let (peer, mut c, topic) = start();
    let (mut t, group) = (peer.transactor(Second), peer.name());
    let join = JoinGroupRequest::default()
        .with_group_id(GroupId(text(&group)))
        .with_group_instance_id(Some(text("i")))
        .with_session_timeout_ms(120_000)
        .with_rebalance_timeout_ms(120_000)
        .with_protocol_type(text("other"))
        .with_protocols(vec![JoinGroupRequestProtocol::default().with_name(text("any"))]);
    let member = c.call(9, &join).member_id;
    t.try_add_group(3, &group).unwrap();
    for version in 3..=6 {
        for (id, instance, generation, expected) in [
            (&*member, Some("i"), 1, Ok(())),
            (&*member, None, 0, Err(IllegalGeneration)),
            ("stranger", None, 1, Err(UnknownMemberId)),
            ("stranger", Some("i"), 1, Err(FencedInstanceId)),
            ("", None, -1, Ok(())),
        ] {
            let request = t
                .offset_request(&group, &topic, if expected.is_ok() { 1 } else { 99 })
                .with_member_id(text(id))
                .with_group_instance_id(instance.map(text))
                .with_generation_id_or_member_epoch(generation);
            assert_eq!(t.send_offset(version, &request), expected, "v{version} from {id:?}");
        }
    }
    t.commit();
    assert_eq!(c.group_offset(&group, &topic, true), Ok(1));
}

#[test]
fn a_bad_offset_is_refused_alone() {
    let (peer, mut c, topic) = start();
    let (mut t, group, missing) = (peer.transactor(Second), peer.name(), peer.missing_topic());
    assert_eq!(t.try_offset(5, &group, &missing, 1), Err(UnknownTopicOrPartition));
    assert_eq!(t.try_offset(6, &group, &missing, 1), Err(UnknownTopicId));
    assert_eq!(t.try_offset(5, "", &topic, 1), Err(InvalidGroupId));

    let mut request = t.offset_request(&group, &topic, 7);
    let good = request.topics[0].partitions[0].clone();
    let wordy = good.clone().with_committed_metadata(Some(text(&"x".repeat(4097))));
    request.topics[0]
        .partitions
        .extend([wordy.with_partition_index(1), good.with_partition_index(2)]);
    let mut got = t.c.call(5, &request).topics.remove(0).partitions;
    got.sort_by_key(|partition| partition.partition_index);
    let errors: Vec<_> = got.iter().map(|partition| error(partition.error_code)).collect();
    assert_eq!(errors, [None, Some(OffsetMetadataTooLarge), Some(UnknownTopicOrPartition)]);
    t.commit();
    assert_eq!(c.group_offset(&group, &topic, true), Ok(7));
}

#[test]
fn a_pending_offset_goes_with_its_group_its_offset_or_its_topic() {
    let (peer, mut c) = Peer::start();
    for deleted in ["group", "offset", "topic"] {
        let (mut t, group, topic) = (peer.transactor(Second), peer.name(), peer.topic(1));
        let id = GroupId(text(&group));
        t.offset(&group, &topic, 7);
        match deleted {
            "group" => {
                let request = DeleteGroupsRequest::default().with_groups_names(vec![id]);
                assert_eq!(error(c.call(2, &request).results[0].error_code), None);
            }
            "offset" => {
                let one = OffsetDeleteRequestTopic::default().with_name(topic.name.clone());
                let topics = vec![one.with_partitions(vec![Default::default()])];
                let request = OffsetDeleteRequest::default().with_group_id(id).with_topics(topics);
                assert_eq!(error(c.call(0, &request).error_code), None);
            }
            _ => {
                c.delete_topic(&topic);
                c.create_topic(&topic.name, 1, &[]);
            }
        }
        wait_for(|| c.group_offset(&group, &topic, true) == Ok(-1));
        t.commit();
        assert_eq!(c.group_offset(&group, &topic, true), Ok(-1), "a deleted {deleted} is back");
    }
}
