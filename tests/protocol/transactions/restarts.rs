//! A broker that stops or is killed between any two steps of a transaction.

use super::*;

const STEPS: usize = 7;

/// One request of a transaction over two partitions and a group.
fn step(t: &mut Transactor, index: usize, topic: &Topic, commit: bool) {
    let (name, write) = (t.id.to_string(), t.protocol.pick(11, 12));
    match (index, t.protocol) {
        (0 | 2 | 4, Second) => {}
        (0 | 2, _) => t.try_add(3, topic, index as i32 / 2).unwrap(),
        (1 | 3, _) => _ = t.try_write(write, topic, index as i32 / 2, &name).unwrap(),
        (4, _) => t.try_add_group(3, &name).unwrap(),
        (5, _) => t.try_offset(t.protocol.pick(4, 5), &name, topic, 7).unwrap(),
        _ => t.end(commit),
    }
}

fn await_stable(c: &mut Connection, topic: &Topic) {
    wait_for(|| (0..2).map(|partition| c.bounds(topic, partition)).all(|(lso, end)| lso == end));
}

fn sorted_committed(c: &mut Connection, topic: &Topic, partition: i32) -> Vec<String> {
    let mut seen = c.committed(topic, partition);
    seen.sort();
    seen
}

/// One restart finds a transaction after each step, for each protocol and each fate.
#[test]
fn records_and_offsets_commit_together_or_not_at_all() {
    for is_killed in [true, false] {
        let Some((mut broker, topic)) = start_own("") else { return };
        let mut all = Vec::new();
        for (protocol, done) in (0..=STEPS).flat_map(|done| PROTOCOLS.map(|p| (p, done))) {
            for fate in ["commit", "abort", "replace"] {
                let name = format!("{protocol:?}-{done}-{fate}");
                let mut t = Transactor::start(broker.address(), &name, protocol);
                (0..done).for_each(|index| step(&mut t, index, &topic, fate == "commit"));
                all.push((t, done, fate));
            }
        }
        if is_killed {
            broker.kill();
        }
        broker.restart_with_shards(3);
        let (mut c, mut expected) = (broker.connect(), Vec::new());
        for (t, done, fate) in all {
            let (mut t, name) = (t.twin_at(broker.address()), t.id.to_string());
            if done == STEPS - 1 {
                assert_eq!(
                    c.group_offset(&name, &topic, true),
                    Err(UnstableOffsetCommit),
                    "{name}"
                );
            }
            match fate {
                "replace" => t.init(),
                _ => (done..STEPS).for_each(|index| step(&mut t, index, &topic, fate == "commit")),
            }
            let offset = wait_for_some(|| c.group_offset(&name, &topic, true).ok());
            assert_eq!(offset, if fate == "commit" { 7 } else { -1 }, "{name}");
            expected.extend((fate == "commit").then_some(name));
        }
        expected.sort();
        await_stable(&mut c, &topic);
        broker.kill();
        broker.restart();
        for partition in [0, 1] {
            assert_eq!(sorted_committed(&mut broker.connect(), &topic, partition), expected);
        }
    }
}

#[test]
fn a_decided_transaction_finishes_unaided_though_one_of_its_topics_is_gone() {
    let Some((mut broker, topic)) = start_own("") else { return };
    let mut expected = Vec::new();
    for round in 0..8 {
        let (name, commit) = (format!("round-{round}"), round % 4 < 3);
        let mut t = Transactor::start(broker.address(), &name, PROTOCOLS[round % 2]);
        let doomed = t.c.create_topic(&name, 1, &[]);
        t.write(&doomed, 0, "gone");
        (0..STEPS - 1).for_each(|index| step(&mut t, index, &topic, commit));
        t.c.delete_topic(&doomed);
        let before = t.twin();
        t.end(commit);
        broker.kill();
        broker.restart();

        let mut c = broker.connect();
        await_stable(&mut c, &topic);
        expected.extend(commit.then(|| name.clone()));
        assert_eq!([c.committed(&topic, 0), c.committed(&topic, 1)], [&expected[..]; 2]);
        let offset = wait_for_some(|| c.group_offset(&name, &topic, true).ok());
        assert_eq!(offset, if commit { 7 } else { -1 });
        // The answer may have been lost with the broker.
        let (mut retry, version) = (before.twin_at(broker.address()), t.protocol.pick(4, 5));
        assert_eq!(retry.try_end(version, commit), Ok(t.identity()));
        assert_eq!(retry.try_end(version, !commit), Err(InvalidTxnState));
        assert!(retry.try_write(t.protocol.pick(11, 12), &topic, 0, "late").is_err());
    }
}

#[test]
fn fences_sequences_and_timeouts_outlive_a_kill() {
    let Some((mut broker, topic)) = start_own("") else { return };
    let old = Transactor::start(broker.address(), "replaced", Second);
    let mut new = Transactor::start(broker.address(), "replaced", Second);
    let repeated = (0, new.batch(&topic, 0, "once"));
    assert_eq!(new.send_batch(12, &topic, repeated.clone()), Ok(0));
    let mut silent = Transactor::new(broker.address(), "silent", Second);
    silent.timeout_ms = 1_500;
    silent.init();
    silent.write(&topic, 1, "overdue");
    broker.kill();
    broker.restart();

    let (mut old, mut new) = (old.twin_at(broker.address()), new.twin_at(broker.address()));
    assert_eq!(old.try_write(12, &topic, 1, "late"), Err(InvalidProducerEpoch));
    assert_eq!(new.c.bounds(&topic, 0), (0, 1));
    assert_eq!(new.send_batch(12, &topic, repeated), Ok(0));
    new.commit();
    await_stable(&mut new.c, &topic);
    assert_eq!(new.c.committed(&topic, 0), ["once"]);
    assert_eq!(new.c.committed(&topic, 1), NOTHING);
    assert!(Transactor::start(broker.address(), "next", Second).producer_id > silent.producer_id);
}

#[test]
fn offsets_are_the_same_before_and_after_a_kill_however_commits_were_mixed() {
    let Some((mut broker, topic)) = start_own("") else { return };
    let (mut random, groups) = (fastrand::Rng::with_seed(3), ["a", "b", "c"]);
    let mut producers: Vec<_> =
        (0..3).map(|n| (Transactor::start(broker.address(), groups[n], Second), false)).collect();
    for round in 0..6 {
        let mut c = broker.connect();
        for offset in round * 20..round * 20 + 20 {
            let (group, (t, is_open)) =
                (groups[random.usize(..3)], &mut producers[random.usize(..3)]);
            match random.u8(..8) {
                0 => c.commit_plainly(group, &topic, offset),
                1 => {
                    let names = vec![GroupId(text(group))];
                    c.call(2, &DeleteGroupsRequest::default().with_groups_names(names));
                }
                2..=4 if std::mem::take(is_open) => {
                    if random.u8(..3) > 0 {
                        t.commit()
                    } else {
                        t.abort()
                    }
                }
                _ => {
                    t.offset(group, &topic, offset);
                    *is_open = true;
                }
            }
        }
        let view = |c: &mut Connection| {
            groups.map(|group| [false, true].map(|stable| c.group_offset(group, &topic, stable)))
        };
        let before = view(&mut c);
        broker.kill();
        broker.restart();
        assert_eq!(view(&mut broker.connect()), before, "round {round}");
        producers.iter_mut().for_each(|(t, _)| *t = t.twin_at(broker.address()));
    }
}

#[test]
fn offsets_that_expire_around_a_pending_one_are_the_same_after_a_kill() {
    let Some((mut broker, topic)) = start_own("[groups]\noffsets_retention = \"1s\"") else {
        return;
    };
    let (mut c, groups) = (broker.connect(), ["committing", "aborting", "idle"]);
    let open = [0, 1].map(|n| {
        let mut t = Transactor::start(broker.address(), groups[n], PROTOCOLS[n]);
        t.offset(groups[n], &topic, 7);
        t
    });
    groups.iter().for_each(|group| c.commit_plainly(group, &topic, 1));
    wait_for(|| c.group_offset("idle", &topic, true) == Ok(-1));
    // Nothing more expires, so whatever differs from here on is the restart's doing.
    broker.reload_with("[groups]\noffsets_retention = \"1d\"".into()).unwrap();
    let view = |broker: &Broker| {
        let mut c = broker.connect();
        groups.map(|group| [false, true].map(|stable| c.group_offset(group, &topic, stable)))
    };
    let view_across_a_kill = |broker: &mut Broker| {
        let before = view(broker);
        broker.kill();
        broker.restart();
        assert_eq!(view(broker), before);
        before.map(|[_, stable]| stable)
    };
    let pending = Err(UnstableOffsetCommit);
    assert_eq!(view_across_a_kill(&mut broker), [pending, pending, Ok(-1)]);
    let [mut committing, mut aborting] = open.map(|t| t.twin_at(broker.address()));
    committing.offset(groups[0], &topic, 8);
    committing.commit();
    aborting.abort();
    assert!(matches!(view_across_a_kill(&mut broker), [Ok(8), Ok(-1 | 1), Ok(-1)]));
}
