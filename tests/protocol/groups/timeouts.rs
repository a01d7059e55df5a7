//! Sessions and retention, with settings short enough to wait for.

use super::*;

const SHORT_SESSIONS: &str = r#"
min_session_timeout = "10ms"
session_timeout = "2s"
heartbeat_interval = "50ms"
"#;

#[test]
fn a_silent_classic_member_is_removed_even_if_static() {
    let Some((broker, topic, group)) = start_own(SHORT_SESSIONS) else { return };
    let (mut a, mut b) = (Classic::new(&group, &topic).lead(&topic), Classic::new(&group, &topic));
    b.join.session_timeout_ms = 2000;
    let mut b = a.share_with(b.with_instance("b"), &topic);
    a.await_heartbeat(RebalanceInProgress);
    assert_eq!(b.heartbeat(), Some(UnknownMemberId));
    a.lead(&topic);
    wait_for(|| broker.stderr().contains("missed its session"));
}

#[test]
fn a_member_id_that_is_never_used_expires_and_holds_up_no_round() {
    let Some((_broker, topic, group)) = start_own(SHORT_SESSIONS) else { return };
    let mut late = Classic::new(&group, &topic);
    late.join.session_timeout_ms = 200;
    late.join.member_id = late.c.call(9, &late.join).member_id;
    assert_eq!(Classic::new(&group, &topic).join().members.len(), 1);
    assert_eq!(late.try_join(), Some(UnknownMemberId));
}

#[test]
fn a_leader_that_beats_but_never_syncs_is_removed() {
    let Some((_broker, topic, mut group)) = start_own("") else { return };
    let mut a = Classic::new(&group, &topic);
    a.join.rebalance_timeout_ms = 200;
    a.join();
    a.await_heartbeat(UnknownMemberId);
    assert_eq!(group.listed(), "classic Empty");
}

#[test]
fn the_partitions_of_a_silent_or_absent_consumer_go_to_the_others() {
    let Some((_broker, topic, group)) = start_own(SHORT_SESSIONS) else { return };
    let [mut a, mut silent, mut away] =
        ["a", "silent", "away"].map(|name| Consumer::new(&group, &topic).with_instance(name));
    settle([&mut a, &mut silent, &mut away], [1, 1, 2]);
    assert_eq!(away.leave(-2), None);
    a.await_share(4);
    assert_eq!(silent.beat(), Some(UnknownMemberId));
}

#[test]
fn a_groups_own_timers_hold_for_its_present_members_and_for_no_other_group() {
    let Some((broker, topic, mut group)) = start_own(r#"min_session_timeout = "10ms""#) else {
        return;
    };
    let mut other = Group::on(&broker, "other");
    let [mut a, mut b] = [&group, &other].map(|group| Consumer::new(group, &topic).holding(4));
    group.c.set_for_group("g", "consumer.heartbeat.interval.ms", "200");
    group.c.set_for_group("g", "consumer.session.timeout.ms", "1000");
    let interval = |member: &mut Consumer| member.c.call(1, &member.full()).heartbeat_interval_ms;
    assert_eq!([interval(&mut b), interval(&mut a)], [3000, 200]);
    group.await_listed("consumer Empty");
    assert_eq!(other.listed(), "consumer Stable");
}

#[test]
fn a_shorter_session_holds_for_a_member_only_from_its_next_heartbeat() {
    let Some((_broker, topic, mut group)) = start_own(r#"min_session_timeout = "10ms""#) else {
        return;
    };
    let [mut told, mut untold] = [(); 2].map(|()| Consumer::new(&group, &topic));
    settle([&mut told, &mut untold], [2, 2]);
    group.c.set_for_group("g", "consumer.heartbeat.interval.ms", "200");
    group.c.set_for_group("g", "consumer.session.timeout.ms", "500");
    assert_eq!(told.beat(), None);
    wait_for(|| group.describe_consumers().members.len() < 2);
    assert_eq!([untold.beat(), told.beat()], [None, Some(UnknownMemberId)]);
}

#[test]
fn sessions_run_out_after_a_restart_too() {
    let Some((mut broker, topic, classic)) = start_own(SHORT_SESSIONS) else { return };
    let mut a = Classic::new(&classic, &topic);
    a.join.session_timeout_ms = 2000;
    a.lead(&topic);
    Consumer::new(&Group::on(&broker, "modern"), &topic).holding(4);
    broker.kill();
    broker.restart();
    Group::on(&broker, "g").await_listed("classic Empty");
    Group::on(&broker, "modern").await_listed("consumer Empty");
}

#[test]
fn offsets_expire_only_when_nobody_is_subscribed() {
    let Some((broker, topic, mut group)) = start_own(r#"offsets_retention = "1s""#) else { return };
    let (other, mut simple) = (group.c.create_topic("other", 2, &[]), Group::on(&broker, "simple"));
    let a = Classic::new(&group, &topic).lead(&topic);
    assert_eq!(group.commit_as(a.who(), &topic, 0, 1), None);
    assert_eq!([group.commit_as(a.who(), &other, 1, 2), simple.commit(&topic, 0, 3)], [None; 2]);
    simple.await_listed("");
    assert_eq!(group.offsets(), [(0, 1)]);
    assert_eq!(group.remove(5, &a.id(), None), None);
    group.await_listed("");
    assert_eq!(group.offsets(), []);
}
