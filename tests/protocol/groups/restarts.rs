//! What groups keep across a clean stop, kill -9 and a change in the number of shards.

use super::*;
use crate::restarts::{RESTARTS, restart};

#[test]
fn members_and_offsets_survive_without_a_rebalance() {
    let Some((mut broker, topic, mut classic)) = start_own("") else { return };
    let mut a = Classic::new(&classic, &topic).lead(&topic);
    let mut b = a.share_with(Classic::new(&classic, &topic).with_instance("b"), &topic);
    let mut modern = Group::on(&broker, "modern");
    let (mut x, mut y) = (Consumer::new(&modern, &topic), Consumer::new(&modern, &topic));
    settle([&mut x, &mut y], [2, 2]);
    let before = (classic.describe_at(6), modern.describe_consumers());
    for (offset, how) in (1..).zip(RESTARTS) {
        assert_eq!(classic.commit_as(a.who(), &topic, 0, offset), None);
        assert_eq!(modern.commit_as(x.who(), &topic, 1, offset), None);
        classic.c = restart(&mut broker, how);
        for c in [&mut modern.c, &mut a.c, &mut b.c, &mut x.c, &mut y.c] {
            *c = broker.connect();
        }
        assert_eq!([a.heartbeat(), b.heartbeat(), x.beat(), y.send(y.bare())], [None; 4]);
        assert_eq!((classic.describe_at(6), modern.describe_consumers()), before);
        assert_eq!([classic.offsets(), modern.offsets()], [[(0, offset)], [(1, offset)]]);
    }
}

#[test]
fn a_rebalance_that_a_kill_interrupts_goes_on_safely() {
    let Some((mut broker, topic, mut classic)) = start_own("") else { return };
    let mut a = Classic::new(&classic, &topic).lead(&topic);
    let b = a.share_with(Classic::new(&classic, &topic), &topic);
    assert_eq!(classic.remove(5, &b.id(), None), None);
    let modern = Group::on(&broker, "modern");
    let (mut x, mut y) =
        (Consumer::new(&modern, &topic).holding(4), Consumer::new(&modern, &topic));
    assert_eq!([y.beat(), x.send(x.bare())], [None; 2]);

    broker.kill();
    broker.restart();
    [a.c, x.c, y.c] = [(); 3].map(|()| broker.connect());
    assert_eq!(a.heartbeat(), Some(RebalanceInProgress));
    assert_eq!(a.join().members.len(), 1);
    assert_eq!((y.beat(), y.owned.len()), (None, 0));
    settle([&mut x, &mut y], [2, 2]);
}

#[test]
fn a_static_member_that_returned_during_a_rebalance_is_not_fenced_by_a_kill() {
    let Some((mut broker, topic, group)) = start_own("") else { return };
    let member = || Classic::new(&group, &topic).with_instance("a");
    member().lead(&topic).join();
    let mut returned = member();
    returned.join();
    broker.kill();
    broker.restart();
    returned.c = broker.connect();
    assert_eq!(returned.lead(&topic).heartbeat(), None);
}

#[test]
fn what_was_deleted_stays_deleted() {
    let Some((mut broker, topic, mut group)) = start_own("") else { return };
    for how in RESTARTS {
        let (mut gone, short_lived) =
            (Group::on(&broker, "gone"), group.c.create_topic("s", 1, &[]));
        assert_eq!([gone.commit(&topic, 0, 1), gone.delete(2)], [None; 2]);
        assert_eq!([group.commit(&topic, 0, 1), group.commit(&topic, 1, 1)], [None; 2]);
        assert_eq!(group.commit(&short_lived, 0, 9), None);
        assert_eq!(group.delete_offset(&topic, 0), Ok(None));
        group.c.delete_topic(&short_lived);
        let again = group.c.create_topic("s", 1, &[]);

        group.c = restart(&mut broker, how);
        assert_eq!(group.offsets(), [(1, 1)]);
        assert_eq!(Group::on(&broker, "gone").listed(), "");
        group.c.delete_topic(&again);
    }
}

#[test]
fn stored_state_stays_small_however_often_a_group_commits() {
    let Some((mut broker, topic, mut group)) = start_own("") else { return };
    let mut member = Classic::new(&group, &topic).lead(&topic);
    let mut request = group
        .commit_request(&topic, &[(0, 0)])
        .with_member_id(member.id())
        .with_generation_id_or_member_epoch(member.generation);
    request.topics[0].partitions[0].committed_metadata = Some(text(&"m".repeat(4000)));
    // 32 MB in all.
    for round in 0..80 {
        for step in 0..100 {
            request.topics[0].partitions[0].committed_offset = round * 100 + step;
            group.c.send(9, &request);
        }
        for _ in 0..100 {
            assert_eq!(
                group.c.receive::<OffsetCommitRequest>().topics[0].partitions[0].error_code,
                0
            );
        }
    }
    let entries = |path: std::path::PathBuf| std::fs::read_dir(path).unwrap().flatten();
    wait_for(|| {
        let files = entries(broker.data_dir().join("logs")).flat_map(|log| entries(log.path()));
        files.filter_map(|file| Some(file.metadata().ok()?.len())).sum::<u64>() < 4 << 20
    });
    broker.kill();
    broker.restart();
    (group.c, member.c) = (broker.connect(), broker.connect());
    assert_eq!((group.offsets(), member.heartbeat()), (vec![(0, 7999)], None));
}
