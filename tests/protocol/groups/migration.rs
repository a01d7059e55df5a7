//! A live group that changes its protocol.

use super::*;

/// Takes a cooperative member through a round, if it is asked to, and returns what it then owns.
fn cooperate(member: &mut Classic, topic: &Topic, owned: Vec<i32>) -> Vec<i32> {
    if member.heartbeat().is_none() {
        return owned;
    }
    member.join.protocols = vec![protocol("range", subscription(topic, &owned))];
    assert_eq!(member.join().leader, text(""), "the broker assigns");
    member.try_sync(&[]).map_or(owned, assigned)
}

/// Drives both until each has half.
fn share(old: &mut Classic, mut owned: Vec<i32>, new: &mut Consumer, topic: &Topic) -> Vec<i32> {
    wait_for(|| {
        assert_eq!(new.beat(), None);
        assert!(!new.indexes().iter().any(|index| owned.contains(index)));
        owned = cooperate(old, topic, owned.clone());
        (owned.len(), new.owned.len()) == (2, 2)
    });
    assert_eq!(sorted(owned.iter().copied().chain(new.indexes())), [0, 1, 2, 3]);
    owned
}

#[test]
fn a_classic_group_becomes_a_consumer_group_and_goes_back() {
    let (_peer, topic, mut group) = start();
    let mut old = Classic::new(&group, &topic).lead(&topic);
    assert_eq!(group.commit_as(old.who(), &topic, 0, 5), None);
    let mut new = Consumer::new(&group, &topic);
    let owned = share(&mut old, vec![0, 1, 2, 3], &mut new, &topic);
    group.await_listed("consumer Stable");
    assert_eq!(sorted(group.describe_consumers().members.iter().map(|m| m.member_type)), [0, 1]);
    assert_eq!(group.offsets(), [(0, 5)]);
    assert_eq!(group.commit_as(old.who(), &topic, owned[0], 6), None);
    let ahead = (old.who().0, old.generation + 1);
    assert_eq!(group.commit_as(ahead, &topic, owned[0], 7), Some(IllegalGeneration));

    assert_eq!(new.leave(-1), None);
    old.await_heartbeat(RebalanceInProgress);
    old.lead(&topic);
    assert_eq!(group.listed(), "classic Stable");
    assert!(group.offsets().contains(&(owned[0], 6)));
}

#[test]
fn a_classic_member_joins_a_consumer_group_and_leaves_it() {
    let (_peer, topic, mut group) = start();
    let (mut new, mut old) =
        (Consumer::new(&group, &topic).holding(4), Classic::new(&group, &topic));
    old.join();
    assert_eq!(old.try_sync(&[]).map_or(Vec::new(), assigned), [0; 0]);
    share(&mut old, Vec::new(), &mut new, &topic);
    assert_eq!(group.remove(5, &old.id(), None), None);
    new.await_share(4);

    let mut worker = Classic::new(&group, &topic);
    worker.join.protocol_type = text("connect");
    assert_eq!(worker.try_join(), Some(InconsistentGroupProtocol));
}

#[test]
fn an_empty_group_takes_either_protocol_and_keeps_its_offsets() {
    let (_peer, topic, mut group) = start();
    assert_eq!(group.commit(&topic, 1, 9), None);
    for _ in 0..2 {
        assert_eq!(Consumer::new(&group, &topic).holding(4).leave(-1), None);
        group.await_listed("consumer Empty");
        let old = Classic::new(&group, &topic).lead(&topic);
        assert_eq!(group.remove(5, &old.id(), None), None);
        group.await_listed("classic Empty");
    }
    assert_eq!(group.offsets(), [(1, 9)]);
}

#[test]
fn a_static_member_that_changes_protocol_during_a_rebalance_leaves_nothing_unread() {
    let Some((_broker, topic, mut group)) = start_own("") else { return };
    let mut a = Classic::new(&group, &topic).with_instance("a").lead(&topic);
    let b = a.share_with(Classic::new(&group, &topic), &topic);
    assert_eq!(group.remove(5, &b.id(), None), None);
    let mut returned = Consumer::new(&group, &topic).with_instance("a");
    assert_eq!((returned.beat(), returned.indexes()), (None, vec![0, 1, 2, 3]));
    assert_eq!(a.heartbeat(), Some(FencedInstanceId));
}
