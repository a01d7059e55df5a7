//! The consumer protocol.

use super::*;
use crate::delete_and_grow::{grow_request, growth};

#[test]
fn a_lone_member_gets_everything_and_is_then_told_nothing_new() {
    let (_peer, topic, mut group) = start();
    let mut a = Consumer::new(&group, &topic).holding(4);
    assert_eq!(Vec::from_iter(a.owned.clone()), [0, 1, 2, 3].map(|index| (topic.id, index)));
    let reply = a.c.call(1, &a.bare());
    assert_eq!((reply.error_code, reply.member_epoch, reply.assignment), (0, a.epoch, None));
    assert!(reply.heartbeat_interval_ms > 0);
    group.await_listed("consumer Stable");
    assert_eq!((a.leave(-1), a.epoch), (None, -1));
    group.await_listed("consumer Empty");
}

#[test]
fn at_version_0_the_broker_chooses_the_member_id() {
    let (_peer, topic, group) = start();
    let mut a = Consumer::new(&group, &topic);
    let reply = a.c.call(0, &a.join.clone().with_member_id(text("")));
    (a.join.member_id, a.epoch) = (reply.member_id.unwrap(), reply.member_epoch);
    assert!(a.epoch > 0);
    a.await_share(4);
}

#[test]
fn wrong_heartbeats_are_refused() {
    let (_peer, topic, mut group) = start();
    let a = Consumer::new(&group, &topic);
    let join = || a.join.clone();
    let owning = Consumer { owned: [(topic.id, 0)].into(), ..Consumer::new(&group, &topic) };
    let cases = [
        (join().with_member_id(text("")), InvalidRequest),
        (join().with_group_id(GroupId(text(" "))), InvalidRequest),
        (join().with_instance_id(Some(text(""))), InvalidRequest),
        (join().with_rack_id(Some(text(""))), InvalidRequest),
        (join().with_rebalance_timeout_ms(-1), InvalidRequest),
        (join().with_topic_partitions(None), InvalidRequest),
        (owning.full(), InvalidRequest),
        (join().with_subscribed_topic_names(None), InvalidRequest),
        (join().with_member_epoch(-2), InvalidRequest),
        (join().with_member_epoch(-3), InvalidRequest),
        (join().with_server_assignor(Some(text("sticky"))), UnsupportedAssignor),
        (join().with_member_epoch(1), GroupIdNotFound),
        (join().with_member_epoch(-1), GroupIdNotFound),
        (join().with_subscribed_topic_regex(Some(text("a)(b"))), InvalidRegularExpression),
    ];
    for (request, expected) in cases {
        let reply = group.c.call(1, &request);
        assert_eq!(error(reply.error_code), Some(expected), "{request:?}");
        assert!(reply.error_message.is_some_and(|message| !message.is_empty()));
    }
}

#[test]
fn a_partition_moves_only_once_its_owner_has_given_it_up() {
    let (_peer, topic, mut group) = start();
    let (mut a, mut b) = (Consumer::new(&group, &topic).holding(4), Consumer::new(&group, &topic));
    let (epoch, owning_all) = (a.epoch, a.full());
    assert_eq!(b.beat(), None);
    wait_for(|| a.send(a.bare()).is_none() && a.owned.len() == 2);
    for unconfirmed in [a.bare(), owning_all] {
        assert_eq!((a.send(unconfirmed), a.epoch), (None, epoch));
        assert_eq!((b.beat(), b.owned.len()), (None, 0));
    }
    group.await_listed("consumer Reconciling");
    let revoked = (0..4).find(|index| !a.indexes().contains(index)).unwrap();
    assert_eq!(group.commit_as(a.who(), &topic, revoked, 7), None);

    settle([&mut a, &mut b], [2, 2]);
    assert!(a.epoch > epoch && a.epoch == b.epoch);
    assert_eq!(b.leave(-1), None);
    a.await_share(4);
}

#[test]
fn a_wrong_epoch_is_fenced_unless_only_a_reply_was_lost() {
    let (_peer, topic, group) = start();
    let (mut a, mut b) = (Consumer::new(&group, &topic).holding(4), Consumer::new(&group, &topic));
    let (old_epoch, owning_all) = (a.epoch, a.full());
    settle([&mut a, &mut b], [2, 2]);
    assert_eq!(a.send(a.full().with_member_epoch(a.epoch + 1)), Some(FencedMemberEpoch));
    assert_eq!(a.send(a.bare().with_member_epoch(old_epoch)), Some(FencedMemberEpoch));
    assert_eq!(a.send(owning_all), Some(FencedMemberEpoch));
    assert_eq!((a.send(a.full().with_member_epoch(old_epoch)), a.epoch), (None, b.epoch));
    assert_eq!(a.send(a.full().with_member_id(text("stranger"))), Some(UnknownMemberId));

    let before = std::mem::take(&mut a.owned);
    assert_eq!(a.send(a.join.clone()), None);
    assert_eq!(a.owned, before);
}

#[test]
fn an_older_epoch_commits_only_partitions_that_were_held_since() {
    let (_peer, topic, mut group) = start();
    let (mut a, mut b) = (Consumer::new(&group, &topic).holding(4), Consumer::new(&group, &topic));
    let old_epoch = a.epoch;
    settle([&mut a, &mut b], [2, 2]);
    let (id, kept, lost) = (a.who().0, a.indexes()[0], b.indexes()[0]);
    assert_eq!(group.commit_as((id, old_epoch), &topic, kept, 1), None);
    assert_eq!(group.commit_as((id, old_epoch), &topic, lost, 2), Some(StaleMemberEpoch));
    assert_eq!(group.commit_as((b.who().0, old_epoch), &topic, lost, 2), Some(StaleMemberEpoch));
    assert_eq!(group.commit_as((id, a.epoch + 1), &topic, kept, 3), Some(StaleMemberEpoch));
    assert_eq!(group.commit_as(("stranger", a.epoch), &topic, kept, 4), Some(UnknownMemberId));
    assert_eq!(group.commit(&topic, kept, 5), Some(UnknownMemberId));
    let old_version = group
        .commit_request(&topic, &[(kept, 6)])
        .with_member_id(text(id))
        .with_generation_id_or_member_epoch(a.epoch);
    assert_eq!(group.send_commit(8, &old_version), [Some(UnsupportedVersion)]);
    assert_eq!(group.offsets(), [(kept, 1)]);

    let askers = [
        (id, a.epoch, None),
        (id, old_epoch, Some(StaleMemberEpoch)),
        ("stranger", a.epoch, Some(UnknownMemberId)),
    ];
    for (id, epoch, expected) in askers {
        let query = group.query(None).with_member_id(Some(text(id))).with_member_epoch(epoch);
        let reply = group.c.call(9, &OffsetFetchRequest::default().with_groups(vec![query]));
        assert_eq!(error(reply.groups[0].error_code), expected);
    }
}

#[test]
fn uniform_evens_out_all_topics_and_range_lines_them_up() {
    let (peer, _, _) = start();
    let topics = [peer.topic(3), peer.topic(3)];
    for (assignor, counts) in [("uniform", [3, 3]), ("range", [2, 4])] {
        let mut group = Group::new(&peer);
        let [mut a, mut b] = [(); 2].map(|()| {
            let mut member = Consumer::new(&group, &topics[0]);
            member.join.subscribed_topic_names =
                Some(topics.each_ref().map(|t| t.name.clone()).into());
            member.join.server_assignor = Some(text(assignor));
            member
        });
        settle([&mut a, &mut b], counts);
        assert_eq!(group.describe_consumers().assignor_name, text(assignor));
        if assignor == "range" {
            let indexes = a.indexes();
            let (first, second) = indexes.split_at(indexes.len() / 2);
            assert_eq!(first, second);
        }
    }
}

#[test]
fn a_subscription_follows_its_topic_as_it_comes_grows_and_goes() {
    let (peer, _, mut group) = start();
    let name = peer.name();
    let mut a = Consumer::new(&group, &Topic::named(&name)).holding(0);
    let topic = group.c.create_topic(&name, 1, &[]);
    a.await_share(1);
    group.c.call(3, &grow_request(vec![growth(&topic, 3, None)]));
    a.await_share(3);
    group.c.delete_topic(&topic);
    a.await_share(0);
}

#[test]
fn a_regular_expression_matches_whole_names_now_and_later() {
    let (peer, topic, mut group) = start();
    let (early, late) = (peer.name_ending(".in"), peer.name_ending(".in"));
    group.c.create_topic(&early, 1, &[]);
    group.c.create_topic(&peer.name_ending(".in.dead"), 8, &[]);
    let mut a = Consumer::new(&group, &topic);
    let prefix = &early[..early.len() - "0000.in".len()];
    a.join.subscribed_topic_names = None;
    a.join.subscribed_topic_regex = Some(text(&format!(r"\Q{prefix}\E\w{{1,200}}\.in")));
    a.await_share(1);
    group.c.create_topic(&late, 2, &[]);
    a.await_share(3);
    a.join.subscribed_topic_names = Some(vec![topic.name.clone()]);
    a.await_share(7);
    a.join.subscribed_topic_regex = Some(text(""));
    a.await_share(4);
}

#[test]
fn a_static_member_keeps_its_partitions_while_it_is_away() {
    let (_peer, topic, mut group) = start();
    let member = |name| Consumer::new(&group, &topic).with_instance(name);
    let (mut a, mut b, mut returned) = (member("a"), member("b"), member("b"));
    settle([&mut a, &mut b], [2, 2]);
    assert_eq!(returned.beat(), Some(UnreleasedInstanceId));
    let (epoch, old_self) = (b.epoch, b.full());
    assert_eq!((b.leave(-2), b.epoch), (None, -2));
    assert_eq!((a.beat(), a.owned.len()), (None, 2));
    assert_eq!(returned.beat(), None);
    assert_eq!((returned.epoch, &returned.owned), (epoch, &b.owned));
    assert_eq!(b.send(old_self), Some(FencedInstanceId));
    assert_eq!(group.remove(5, "", Some("b")), None);
    a.await_share(4);
}

#[test]
fn a_member_that_does_not_revoke_in_time_is_removed() {
    let (_peer, topic, group) = start();
    let (mut a, mut b) = (Consumer::new(&group, &topic), Consumer::new(&group, &topic));
    a.join.rebalance_timeout_ms = 200;
    a.await_share(4);
    assert_eq!(b.beat(), None);
    wait_for(|| a.send(a.bare()) == Some(UnknownMemberId));
    b.await_share(4);
}

/// Kafka lets it inherit what it does not mention.
#[test]
fn a_static_member_that_returns_with_names_drops_its_regular_expression() {
    let Some((_broker, topic, mut group)) = start_own("") else { return };
    group.c.create_topic("other", 1, &[]);
    let mut a = Consumer::new(&group, &topic).with_instance("a");
    a.join.subscribed_topic_regex = Some(text(r"o\pL+"));
    assert_eq!(a.holding(5).leave(-2), None);
    let mut returned = Consumer::new(&group, &topic).with_instance("a");
    assert_eq!((returned.beat(), returned.indexes()), (None, vec![0, 1, 2, 3]));
}

#[test]
fn a_new_member_gets_its_named_topics_before_those_of_its_pattern() {
    let Some((_broker, topic, mut group)) = start_own("") else { return };
    let matched = group.c.create_topic("matched", 2, &[]);
    assert_eq!(group.commit(&matched, 0, 1), None);
    let mut a = Consumer::new(&group, &topic);
    a.join.subscribed_topic_regex = Some(text("match.*"));
    assert_eq!((a.beat(), a.owned.len()), (None, 4));
    assert_eq!(group.delete_offset(&matched, 0), Ok(Some(GroupSubscribedToTopic)));
    assert_eq!((a.beat(), a.owned.len()), (None, 6));
}

#[test]
fn an_assignment_is_repeated_until_it_is_confirmed_and_only_then_taken_back() {
    let Some((_broker, topic, group)) = start_own("") else { return };
    let [mut a, mut b] = [(); 2].map(|()| Consumer::new(&group, &topic));
    assert_eq!([a.beat(), b.beat()], [None, None]);
    // Each reply is lost, and the next heartbeat is a bare or a full one.
    for next in [Consumer::bare, Consumer::full] {
        a.owned.clear();
        assert_eq!((a.send(next(&a)), a.owned.len()), (None, 4));
        assert_eq!((b.beat(), b.owned.len()), (None, 0));
    }
    let all = a.owned.clone();
    assert_eq!((a.beat(), a.owned.len()), (None, 2));
    a.owned = all;
    assert_eq!((a.send(a.bare()), a.owned.len()), (None, 2));
    settle([&mut a, &mut b], [2, 2]);
}
