//! The classic protocol.

use bytes::Bytes;
use kafka_protocol::messages::leave_group_request::MemberIdentity;
use kafka_protocol::messages::{
    JoinGroupRequest, LeaveGroupRequest, MetadataRequest, ProduceRequest, SyncGroupRequest,
};

use super::*;
use crate::storage_faults::with_a_hanging_write;

#[test]
fn every_group_is_coordinated_here() {
    let (peer, _, mut group) = start();
    for version in versions::<FindCoordinatorRequest>() {
        let (request, key) = (FindCoordinatorRequest::default(), group.id.0.clone());
        let (code, node, host, port) = if version < 4 {
            let found = group.c.call(version, &request.with_key(key));
            (found.error_code, found.node_id, found.host, found.port)
        } else {
            let mut reply = group.c.call(version, &request.with_coordinator_keys(vec![key]));
            let found = reply.coordinators.remove(0);
            assert_eq!(found.key, group.id.0);
            (found.error_code, found.node_id, found.host, found.port)
        };
        assert_eq!((code, node.0, format!("{host}:{port}").as_str()), (0, 1, peer.address()));
    }
}

#[test]
fn a_member_joins_syncs_beats_and_leaves_at_every_version() {
    let (peer, topic, _) = start();
    for version in versions::<JoinGroupRequest>() {
        let mut group = Group::new(&peer);
        let mut a = Classic::new(&group, &topic);
        if version >= 4 {
            let first = a.c.call(version, &a.join);
            assert_eq!(
                (error(first.error_code), first.generation_id),
                (Some(MemberIdRequired), -1)
            );
            assert_eq!(first.protocol_name, (version < 7).then(|| text("")));
            a.join.member_id = first.member_id;
        }
        a.c.send(version, &a.join);
        let joined = a.end_join();
        assert!(a.id().starts_with("tests-"), "{:?}", a.id());
        assert_eq!((joined.generation_id, &joined.leader), (1, &a.id()));
        assert_eq!(joined.protocol_name, Some(text("range")));
        assert_eq!(joined.protocol_type, (version >= 7).then(|| text("consumer")));
        assert_eq!(joined.members[0].metadata, subscription(&topic, &[]));

        let sync = a
            .sync_request(&[(a.id(), "mine".into())])
            .with_protocol_type(joined.protocol_type.or(Some(text("consumer"))))
            .with_protocol_name(joined.protocol_name);
        let synced = a.c.call(version.min(5), &sync);
        assert_eq!((synced.error_code, synced.assignment), (0, "mine".into()));
        assert_eq!(synced.protocol_name, (version >= 5).then(|| text("range")));
        assert_eq!(a.heartbeat_at(version.min(4)), None);
        assert_eq!(group.remove(version.min(5), &a.id(), None), None);
        assert_eq!(group.remove(version.min(5), &a.id(), None), Some(UnknownMemberId));
        assert_eq!(a.heartbeat(), Some(UnknownMemberId));
    }
}

#[test]
fn heartbeats_fail_while_joins_are_collected_and_commits_while_syncs_are() {
    let (_peer, topic, mut group) = start();
    let (mut a, mut b) = (Classic::new(&group, &topic).lead(&topic), Classic::new(&group, &topic));
    b.begin_join();
    a.await_heartbeat(RebalanceInProgress);
    assert_eq!(group.listed(), "classic PreparingRebalance");
    assert_eq!(group.commit_as(a.who(), &topic, 0, 1), None);
    assert_eq!(a.try_sync(&[]), Err(RebalanceInProgress));

    assert_eq!((a.join().members.len(), b.end_join().members.len()), (2, 0));
    assert_eq!(group.listed(), "classic CompletingRebalance");
    assert_eq!(a.heartbeat(), None);
    assert_eq!(group.commit_as(a.who(), &topic, 0, 2), Some(RebalanceInProgress));

    b.c.send(4, &b.sync_request(&[]));
    a.try_sync(&[(b.id(), "for b".into())]).unwrap();
    assert_eq!(b.c.receive::<SyncGroupRequest>().assignment, "for b");
    assert_eq!(group.commit_as(b.who(), &topic, 1, 3), None);
    assert_eq!(group.offsets(), [(0, 1), (1, 3)]);
}

#[test]
fn any_protocol_type_is_opaque_and_a_member_left_out_gets_no_bytes() {
    let (_peer, topic, mut group) = start();
    let worker = |names: &[&str]| {
        let mut member = Classic::new(&group, &topic);
        member.join.protocol_type = text("connect");
        member.join.protocols = names.iter().map(|name| protocol(name, vec![0xff; 3])).collect();
        member
    };
    let (mut a, mut b) = (worker(&["new", "old"]).lead(&topic), worker(&["old"]));
    assert_eq!(worker(&["other"]).try_join(), Some(InconsistentGroupProtocol));
    assert_eq!(Classic::new(&group, &topic).try_join(), Some(InconsistentGroupProtocol));
    let joined = a.admit(&mut b);
    assert_eq!(joined.protocol_name, Some(text("old")));
    assert!(joined.members.iter().all(|member| member.metadata == [0xff; 3][..]));
    let odd = Bytes::from_static(&[0xfe, 0]);
    assert_eq!(a.try_sync(&[(a.id(), odd.clone()), (text("nobody"), odd.clone())]), Ok(odd));
    assert_eq!(b.try_sync(&[]), Ok(Bytes::new()));
    assert_eq!(group.describe_at(6).protocol_type, text("connect"));
    assert_eq!(Consumer::new(&group, &topic).beat(), Some(GroupIdNotFound));
}

#[test]
fn wrong_joins_are_refused() {
    let (_peer, topic, mut group) = start();
    let join = || Classic::new(&group, &topic).join;
    let cases = [
        (join().with_group_id(GroupId::default()), InvalidGroupId),
        (join().with_session_timeout_ms(5999), InvalidSessionTimeout),
        (join().with_session_timeout_ms(1_800_001), InvalidSessionTimeout),
        (join().with_member_id(text("stranger")), UnknownMemberId),
        (join().with_protocols(Vec::new()), InconsistentGroupProtocol),
        (join().with_protocol_type(text("")), InconsistentGroupProtocol),
    ];
    for (request, expected) in cases {
        for version in [0, 9] {
            assert_eq!(error(group.c.call(version, &request).error_code), Some(expected));
        }
    }
    assert_eq!(group.remove(5, "stranger", None), Some(UnknownMemberId));
}

#[test]
fn an_old_generation_or_another_protocol_is_refused() {
    let (_peer, topic, mut group) = start();
    let mut a = Classic::new(&group, &topic).lead(&topic);
    let sync = a.sync_request(&[]).with_protocol_type(Some(text("consumer")));
    let reply = a.c.call(5, &sync.with_protocol_name(Some(text("sticky"))));
    assert_eq!(error(reply.error_code), Some(InconsistentGroupProtocol));
    let reply = a.c.call(5, &a.sync_request(&[]));
    assert_eq!(error(reply.error_code), Some(InconsistentGroupProtocol));
    a.generation -= 1;
    assert_eq!(a.heartbeat(), Some(IllegalGeneration));
    assert_eq!(a.try_sync(&[]), Err(IllegalGeneration));
    assert_eq!(group.commit_as(a.who(), &topic, 0, 1), Some(IllegalGeneration));
}

#[test]
fn a_follower_that_joins_again_unchanged_starts_no_round_but_the_leader_does() {
    let (_peer, topic, group) = start();
    let mut a = Classic::new(&group, &topic).lead(&topic);
    let mut b = a.share_with(Classic::new(&group, &topic), &topic);
    assert_eq!(b.join().generation_id, a.generation);
    assert_eq!(a.heartbeat(), None);
    assert_eq!(a.generation + 1, b.admit(&mut a).generation_id);
}

#[test]
fn when_the_leader_leaves_a_waiting_sync_ends_and_another_leads() {
    let (_peer, topic, mut group) = start();
    let (mut a, mut b) = (Classic::new(&group, &topic).lead(&topic), Classic::new(&group, &topic));
    a.admit(&mut b);
    b.c.send(4, &b.sync_request(&[]));
    assert_eq!(group.remove(5, &a.id(), None), None);
    assert_eq!(error(b.c.receive::<SyncGroupRequest>().error_code), Some(RebalanceInProgress));
    assert_eq!(b.join().leader, b.id());
}

#[test]
fn members_that_are_removed_together_all_go_before_the_round_closes() {
    let (_peer, topic, mut group) = start();
    let (a, mut b) = (Classic::new(&group, &topic).lead(&topic), Classic::new(&group, &topic));
    b.begin_join();
    group.await_listed("classic PreparingRebalance");
    let members = [a.id(), text("stranger"), b.id()];
    let request = LeaveGroupRequest::default()
        .with_group_id(group.id.clone())
        .with_members(members.map(|id| MemberIdentity::default().with_member_id(id)).into());
    let outcomes = group.c.call(5, &request).members.into_iter().map(|m| error(m.error_code));
    assert_eq!(Vec::from_iter(outcomes), [None, Some(UnknownMemberId), None]);
    assert_eq!(error(b.c.receive::<JoinGroupRequest>().error_code), Some(UnknownMemberId));
    assert_eq!(group.listed(), "classic Empty");
}

#[test]
fn a_static_member_returns_without_a_rebalance_and_fences_its_old_self() {
    let (_peer, topic, mut group) = start();
    let member = |group: &Group, name| Classic::new(group, &topic).with_instance(name);
    let mut a = member(&group, "a").lead(&topic);
    let mut b = a.share_with(member(&group, "b"), &topic);
    let mut returned = member(&group, "b");
    let joined = returned.join();
    assert_eq!((joined.generation_id, joined.skip_assignment), (b.generation, false));
    assert_ne!(returned.id(), b.id());
    assert_eq!(assigned(returned.try_sync(&[]).unwrap()), [2, 3]);
    assert_eq!(a.heartbeat(), None);

    assert_eq!([b.heartbeat(), b.try_sync(&[]).err(), b.try_join()], [Some(FencedInstanceId); 3]);
    let commit = group
        .commit_request(&topic, &[(2, 1)])
        .with_member_id(b.id())
        .with_generation_id_or_member_epoch(b.generation)
        .with_group_instance_id(Some(text("b")));
    assert_eq!(group.send_commit(9, &commit), [Some(FencedInstanceId)]);
    assert_eq!(group.remove(5, &b.id(), Some("b")), Some(FencedInstanceId));
    assert_eq!(group.remove(5, "", Some("c")), Some(UnknownMemberId));
    assert_eq!(group.remove(5, "", Some("b")), None);
    assert_eq!(a.heartbeat(), Some(RebalanceInProgress));
}

#[test]
fn a_static_leader_that_returns_is_kept_from_assigning() {
    let (_peer, topic, group) = start();
    let member = || Classic::new(&group, &topic).with_instance("a");
    let (first, mut second, mut third) = (member().lead(&topic), member(), member());
    second.c.send(8, &second.join);
    let joined = second.end_join();
    assert_eq!((joined.leader, joined.members.len()), (first.id(), 0));
    let joined = third.join();
    assert_eq!((joined.leader, joined.members.len()), (third.id(), 1));
    assert_eq!((joined.skip_assignment, joined.generation_id), (true, first.generation));
    assert_eq!(assigned(third.try_sync(&[]).unwrap()), [0, 1, 2, 3]);
}

#[test]
fn a_member_that_misses_a_round_stays_only_if_it_is_static() {
    let (peer, topic, _) = start();
    for instance in [None, Some("absent")] {
        let group = Group::new(&peer);
        let [mut absent, mut b] = [instance, None].map(|instance| {
            let mut member = Classic::new(&group, &topic);
            member.join.group_instance_id = instance.map(text);
            member.join.rebalance_timeout_ms = 2000;
            member
        });
        absent = absent.lead(&topic);
        let joined = b.join();
        assert_eq!(joined.leader, b.id());
        let stayed = joined.members.iter().any(|member| member.member_id == absent.id());
        assert_eq!(stayed, instance.is_some());
    }
}

#[test]
fn a_static_member_that_returns_with_another_protocol_starts_a_round() {
    let (_peer, topic, group) = start();
    let member = |names: &[&str]| {
        let mut member = Classic::new(&group, &topic).with_instance("a");
        let offer = |name: &&str| protocol(name, subscription(&topic, &[]));
        member.join.protocols = names.iter().map(offer).collect();
        member
    };
    let first = member(&["range"]).lead(&topic);
    let joined = member(&["sticky", "range"]).join();
    assert_eq!((joined.generation_id, joined.skip_assignment), (first.generation + 1, false));
    assert_eq!(joined.protocol_name, Some(text("sticky")));
}

#[test]
fn requests_behind_a_parked_join_are_applied_and_answered_after_it() {
    let (_peer, topic, mut group) = start();
    let (mut a, mut b) = (Classic::new(&group, &topic).lead(&topic), Classic::new(&group, &topic));
    b.begin_join();
    b.c.send(9, &produce_request(&topic, &[(0, batch(&["behind"]))]));
    b.c.send(12, &metadata_request(&[]));
    a.await_heartbeat(RebalanceInProgress);
    assert_eq!(group.c.produce(&topic, 0, batch(&["ahead"])), 0);
    assert!(!b.c.has_input());
    assert_eq!(a.join().generation_id, b.end_join().generation_id);
    assert_eq!(b.c.receive::<ProduceRequest>().responses[0].partition_responses[0].base_offset, 1);
    assert_eq!(b.c.receive::<MetadataRequest>().brokers.len(), 1);
}

#[test]
fn heartbeats_metadata_and_reads_are_answered_while_a_sync_hangs() {
    if kafka_address().is_some() {
        return;
    }
    let scratch = tempfile::tempdir().unwrap();
    let join =
        |broker: &Broker, topic: &Topic| Classic::new(&Group::on(broker, "g"), topic).lead(topic);
    let (broker, topic, mut member, writer) = with_a_hanging_write(scratch.path(), join);
    let mut c = broker.connect();
    assert_eq!(member.heartbeat(), None);
    assert_eq!(c.describe("t").topic_id, topic.id);
    assert_eq!(texts(c.fetch_all(&topic, 0)), ["a"]);
    assert!(!writer.has_input());
}
