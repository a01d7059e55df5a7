//! Rebalances, expiry and lag, where time matters.

use super::*;
use crate::log::LogPosition;

const DAY_MS: i64 = 86_400_000;

/// Completes a round that all of `tickets` have joined, and returns the members and the generation.
fn settle(world: &mut World, tickets: &[Ticket]) -> (Vec<String>, i32) {
    let replies: Vec<_> =
        tickets.iter().map(|&ticket| world.joined(ticket).expect("the round is over")).collect();
    for reply in &replies {
        world.sync(&reply.member_id, reply.outcome.as_ref().unwrap());
    }
    let generation = replies[0].outcome.as_ref().unwrap().generation;
    (replies.into_iter().map(|reply| reply.member_id).collect(), generation)
}

/// Members `a` and `b` in generation 2, each with two partitions.
fn pair() -> (World, Vec<String>) {
    let mut world = World::new(4);
    let ticket = world.join("a", "");
    let (first, _) = settle(&mut world, &[ticket]);
    world.pass(5000);
    let tickets = [world.join("b", ""), world.join("a", &first[0])];
    let (mut members, _) = settle(&mut world, &tickets);
    members.reverse();
    (world, members)
}

fn last_rebalance(world: &mut World) -> Rebalance {
    world.report().0.rebalances.pop().unwrap()
}

#[test]
fn a_lone_member_is_let_in_at_once_and_a_crowd_in_one_more_round() {
    let mut world = World::new(4);
    let ticket = world.join("first", "");
    let (first, _) = settle(&mut world, &[ticket]);
    let mut tickets = vec![world.join("crowd", ""), world.join("first", &first[0])];
    for _ in 0..20 {
        world.pass(100);
        tickets.push(world.join("crowd", ""));
    }
    world.pass(500);
    assert_eq!(settle(&mut world, &tickets).1, 2);
    let rebalance = last_rebalance(&mut world);
    assert_eq!((rebalance.cause_count, rebalance.paused_ms), (21, 2500));
}

#[test]
fn an_initial_delay_gathers_an_empty_groups_members_and_holds_up_no_later_round() {
    let mut world = World::new(4);
    world.settings.initial_delay = std::time::Duration::from_secs(3);
    let first = world.join("a", "");
    world.pass(2900);
    let second = world.join("b", "");
    world.pass(2999);
    assert!(world.joined(first).is_none());
    world.pass(1);
    let (members, generation) = settle(&mut world, &[first, second]);
    assert_eq!(generation, 1);
    let tickets = [world.join("c", ""), world.join("a", &members[0]), world.join("b", &members[1])];
    assert_eq!(settle(&mut world, &tickets).1, 2);
}

#[test]
fn members_are_in_nobodys_way_once_their_sessions_end_though_the_timer_is_late() {
    let calls: [fn(&mut World) -> bool; 3] = [
        |world| world.call(|groups, env| groups.delete(GROUP, env)).is_ok(),
        |world| world.commit(identity("", -1), 7).is_ok(),
        |world| {
            let deleted =
                world.call(|groups, env| groups.delete_offsets(GROUP, &[(TOPIC, 0)], env));
            deleted.unwrap()[0].is_ok()
        },
    ];
    for succeeds in calls {
        let (mut world, _) = pair();
        world.pass(i64::from(SESSION_MS) - 1);
        assert!(!succeeds(&mut world));
        world.now.ms += 1;
        assert!(succeeds(&mut world));
    }
}

#[test]
fn a_silent_member_is_named_with_the_pause_and_the_partitions_that_moved() {
    let (mut world, members) = pair();
    world.pass(9000);
    world.heartbeat(&members[0], 2).unwrap();
    world.pass(2000);
    assert_eq!(world.heartbeat(&members[0], 2), Err(GroupError::RebalanceInProgress));
    let ticket = world.join("a", &members[0]);
    settle(&mut world, &[ticket]);
    let Rebalance { causes, paused_ms, duration_ms, moved, .. } = last_rebalance(&mut world);
    assert_eq!((causes[0].kind, &causes[0].subject), (CauseKind::MissedSession, &members[1]));
    assert_eq!((paused_ms, duration_ms), (11_000, Some(1000)));
    let (from, to) = (Some(members[1].clone()), Some(members[0].clone()));
    assert_eq!(
        moved,
        [1, 3].map(|partition| Move {
            topic: "t".into(),
            partition,
            from: from.clone(),
            to: to.clone()
        })
    );
}

#[test]
fn a_member_that_heartbeats_but_never_joins_has_missed_its_poll_interval() {
    let (mut world, members) = pair();
    world.topic.0 = 6;
    let ticket = world.join("a", &members[0]);
    for _ in 0..POLL_MS / 1000 {
        assert_eq!(world.heartbeat(&members[1], 2), Err(GroupError::RebalanceInProgress));
        world.pass(1000);
    }
    settle(&mut world, &[ticket]);
    let causes: Vec<_> = last_rebalance(&mut world)
        .causes
        .into_iter()
        .map(|cause| (cause.kind, cause.subject))
        .collect();
    assert_eq!(
        causes,
        [
            (CauseKind::TopicChanged, "t".into()),
            (CauseKind::MissedPollInterval, members[1].clone())
        ]
    );
}

#[test]
fn a_consumer_that_never_revokes_is_fenced_and_its_partitions_move_on() {
    let (mut world, none) = (World::new(2), Partitions::new());
    let slow = world.beat("slow", 0, &none).unwrap();
    let (all, eager) = (slow.assignment.unwrap(), world.beat("eager", 0, &none).unwrap());
    for _ in 0..POLL_MS / 1000 {
        assert_eq!(world.beat("slow", slow.epoch, &all).unwrap().assignment.unwrap().len(), 1);
        assert_eq!(world.beat("eager", eager.epoch, &none).unwrap().assignment, Some(none.clone()));
        world.pass(1000);
    }
    assert_eq!(world.beat("slow", slow.epoch, &all), Err(GroupError::UnknownMemberId));
    assert_eq!(world.beat("eager", eager.epoch, &none).unwrap().assignment, Some(all));
    let rebalance = last_rebalance(&mut world);
    let kinds: Vec<_> = rebalance.causes.iter().map(|cause| cause.kind).collect();
    assert_eq!(
        (kinds, rebalance.moved_count),
        (vec![CauseKind::Joined, CauseKind::MissedPollInterval], 2)
    );
}

#[test]
fn a_step_of_the_wall_clock_fires_no_timeout() {
    let (mut world, members) = pair();
    world.now.wall_ms += 3650 * DAY_MS;
    world.pass(1000);
    assert_eq!(world.heartbeat(&members[0], 2), Ok(()));
}

#[test]
fn offsets_outlast_a_month_and_expire_after_the_retention_since_the_last_member() {
    let (mut world, members) = pair();
    world.commit(identity(&members[0], 2), 5).unwrap();
    world.pass(31 * DAY_MS);
    world.restart();
    assert_eq!((world.committed(), world.report().0.listing.state), (Some(5), State::Empty));
    world.pass(58 * DAY_MS);
    assert_eq!(world.committed(), Some(5));
    world.pass(2 * DAY_MS);
    assert_eq!((world.committed(), world.coordinator.list().count()), (None, 0));
    world.restart();
    assert_eq!((world.coordinator.list().count(), world.coordinator.next_deadline()), (0, None));
}

#[test]
fn unseen_time_expires_offsets_only_between_two_synchronised_readings() {
    for (before, after) in [(false, true), (true, false), (true, true)] {
        let mut world = World::new(1);
        world.now.wall_trusted = before;
        world.commit(identity("", -1), 5).unwrap();
        (world.now.wall_ms, world.now.wall_trusted) = (world.now.wall_ms + 3650 * DAY_MS, after);
        world.restart();
        world.pass(DAY_MS);
        assert_eq!(world.committed().is_none(), before && after);
    }
}

#[test]
fn lag_gives_the_time_to_catch_up_and_tells_when_a_member_is_stuck() {
    let (mut world, members) = pair();
    let commit_for = |world: &mut World, seconds: i64, offset: &dyn Fn(i64) -> i64| {
        for second in (5..=seconds).step_by(5) {
            world.pass(5000);
            world.heartbeat(&members[1], 2).unwrap();
            world.commit(identity(&members[0], 2), offset(second)).unwrap();
        }
        let log = LogPosition {
            unread_expires_ms: None,
            held_by: None,
            start_offset: 0,
            end_offset: 5001,
            records_end: 5000,
            rate: 60.0,
            unread_age_ms: Some(70_000),
        };
        world.report().1.remove(0).report(log)
    };
    let gaining = commit_for(&mut world, 30, &|second| second * 100);
    assert_eq!(
        (gaining.lag_records, gaining.lag_seconds, gaining.consume_rate),
        (Some(2000), Some(70.0), 100.0)
    );
    assert_eq!((gaining.catch_up_seconds, gaining.stuck), (Some(50.0), false));
    let stuck = commit_for(&mut world, 60, &|_| 3000);
    assert_eq!(
        (stuck.catch_up_seconds, stuck.stuck, stuck.owner.as_ref()),
        (None, true, Some(&members[0]))
    );
    let (unread_age_ms, held_by) = (Some(70_000), Some(7));
    let log = LogPosition { records_end: 5000, unread_age_ms, held_by, ..LogPosition::default() };
    assert!(!world.report().1.remove(0).report(log).stuck, "it waits for a transaction");
}

#[test]
fn a_large_group_keeps_its_deadlines_and_its_count_of_memory() {
    let (mut world, nothing) = (World::new(100), Partitions::new());
    let first = world.beat("slow", 0, &nothing).unwrap();
    for index in 1..100 {
        let before = world.coordinator.member_bytes();
        world.beat(&format!("m{index}"), 0, &nothing).unwrap();
        assert!(world.coordinator.member_bytes() > before, "a newcomer counts at once");
    }
    let slow = Beat {
        member_id: "slow".into(),
        epoch: first.epoch,
        rebalance_timeout_ms: Some(1000),
        owned: first.assignment,
        ..Beat::default()
    };
    world.call(|groups, env| groups.beat(GROUP, slow, env)).unwrap();
    world.pass(999);
    assert_eq!(world.report().0.members, 100);
    world.pass(1);
    assert_eq!(world.report().0.members, 99, "it has not let go of its partitions in time");

    let before = world.coordinator.member_bytes();
    world.beat("m1", -1, &nothing).unwrap();
    world.pass(100);
    assert!(world.coordinator.member_bytes() < before);
}

#[test]
fn a_member_cannot_rejoin_without_a_protocol_that_the_others_have() {
    let (mut world, members) = pair();
    let join = Join {
        member_id: members[0].clone(),
        session_timeout_ms: SESSION_MS,
        protocol_type: CONSUMER_PROTOCOL.into(),
        protocols: vec![("other".into(), Bytes::new())],
        ..Join::default()
    };
    let ticket = world.ticket();
    world.call(|groups, env| groups.join(GROUP, join, ticket, env));
    assert_eq!(world.joined(ticket).unwrap().outcome, Err(GroupError::InconsistentGroupProtocol));
}
