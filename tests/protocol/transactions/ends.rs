//! EndTxn: its markers, its repeats, and what may follow it.

use super::*;

#[test]
fn every_version_commits_and_aborts_with_a_marker_that_takes_one_offset() {
    let (peer, mut c, topic) = start();
    let mut next = 0;
    for (version, commit) in versions::<EndTxnRequest>().flat_map(|v| [(v, true), (v, false)]) {
        let mut t = peer.transactor(if version < 5 { Original } else { Second });
        assert_eq!(t.write(&topic, 0, if commit { "committed" } else { "aborted" }), next);
        let after = (t.producer_id, t.protocol.pick(0, 1));
        assert_eq!(t.try_end(version, commit), Ok(after));
        next += 2;
        wait_for(|| c.bounds(&topic, 0) == (next, next));

        let marker = c.fetch(&topic, 0, next - 1).records.unwrap();
        let header = Header::parse(&marker).unwrap();
        assert!(header.is_control() && header.is_transactional());
        assert_eq!((header.producer_id(), header.producer_epoch()), after);
        assert_eq!((header.base_sequence(), header.record_count()), (-1, 1));
        let record = records_in(&marker).remove(0);
        assert_eq!(record.key, Some(vec![0, 0, 0, commit.into()]));
        assert_eq!(record.value.map(|value| value.len()), Some(6));
    }
    assert_eq!(c.committed(&topic, 0), ["committed"; 6]);
}

#[test]
fn a_repeat_succeeds_and_the_opposite_outcome_does_not() {
    let (peer, mut c, topic) = start();
    for (version, commit) in versions::<EndTxnRequest>().flat_map(|v| [(v, true), (v, false)]) {
        let mut t = peer.transactor(if version < 5 { Original } else { Second });
        let offset = t.write(&topic, 0, "value");
        let first = t.try_end(version, commit);
        assert!(first.is_ok());
        assert_eq!(t.try_end(version, !commit), Err(InvalidTxnState), "v{version}");
        assert_eq!(t.try_end(version, commit), first, "v{version}");
        wait_for(|| c.bounds(&topic, 0) == (offset + 2, offset + 2));
    }
    assert_eq!(c.committed(&topic, 0).len(), 6);
}

#[test]
fn with_nothing_open_only_the_second_protocols_abort_succeeds() {
    let (peer, _, topic) = start();
    let mut t = peer.transactor(Second);
    for version in 0..=4 {
        assert_eq!([true, false].map(|c| t.try_end(version, c)), [Err(InvalidTxnState); 2]);
    }
    // A client cannot know whether a write that failed had begun a transaction.
    for _ in 0..2 {
        assert_eq!(t.try_end(5, true), Err(InvalidTxnState));
        let mut late = t.twin();
        t.abort();
        assert_eq!(t.epoch, late.epoch + 1);
        assert_eq!(late.try_write(12, &topic, 0, "late"), Err(InvalidProducerEpoch));
        t.write(&topic, 0, "value");
        t.commit();
    }
}

#[test]
fn a_transaction_that_added_a_partition_and_wrote_nothing_ends() {
    let (peer, mut c, topic) = start();
    let mut t = peer.transactor(Original);
    t.try_add(3, &topic, 0).unwrap();
    assert_eq!(c.bounds(&topic, 0), (0, 0));
    t.commit();
    assert_eq!(c.bounds(&topic, 0), (1, 1));
    let got = t.try_write(11, &topic, 0, "late");
    t.assert_outside(got, true);
}

#[test]
fn a_held_end_cannot_end_the_next_transaction_of_the_second_protocol() {
    for commit in [true, false] {
        let (peer, mut c, topic) = start();
        let mut t = peer.transactor(Second);
        t.write(&topic, 0, "first");
        let mut held = t.twin();
        t.end(commit);
        t.write(&topic, 0, "half");
        assert_eq!(held.try_end(5, commit), Err(ProducerFenced));
        t.write(&topic, 0, "other half");
        assert_eq!(c.bounds(&topic, 0), (2, 4));
        if commit {
            t.abort()
        } else {
            t.commit()
        }
        let expected: &[&str] = if commit { &["first"] } else { &["half", "other half"] };
        assert_eq!(c.committed(&topic, 0), expected);
    }
}

/// Against weirlog, `Transactor` fails on CONCURRENT_TRANSACTIONS.
#[test]
fn the_next_transaction_can_begin_at_once() {
    for protocol in PROTOCOLS {
        let (peer, mut c, topic) = start();
        let (mut t, group) = (peer.transactor(protocol), peer.name());
        for round in 0..30 {
            // Each kind of request gets to be the first.
            match round % 5 {
                0 => t.init(),
                1 => t.offset(&group, &topic, round),
                _ => {}
            }
            t.write(&topic, 0, &round.to_string());
            t.write(&topic, 1, &round.to_string());
            t.offset(&group, &topic, round);
            t.end(round % 3 != 2);
        }
        t.await_state("CompleteAbort");
        let expected: Vec<_> = (0..30).filter(|n| n % 3 != 2).map(|n| n.to_string()).collect();
        assert_eq!([c.committed(&topic, 0), c.committed(&topic, 1)], [&expected[..]; 2]);
        assert_eq!(c.group_offset(&group, &topic, true), Ok(28));
    }
}

#[test]
fn of_a_commit_and_an_abort_that_race_one_wins_everywhere() {
    let (peer, mut c, topic) = start();
    let mut expected = Vec::new();
    for round in 0..20 {
        let mut t = peer.transactor(PROTOCOLS[round % 2]);
        let version = t.protocol.pick(4, 5);
        (0..2).for_each(|partition| _ = t.write(&topic, partition, &round.to_string()));
        let mut rival = t.twin();
        let abort = std::thread::spawn(move || rival.try_end(version, false).is_ok());
        let committed = t.try_end(version, true).is_ok();
        assert_ne!(committed, abort.join().unwrap());
        expected.extend(committed.then(|| round.to_string()));
        t.await_state(if committed { "CompleteCommit" } else { "CompleteAbort" });
    }
    assert_eq!([c.committed(&topic, 0), c.committed(&topic, 1)], [&expected[..]; 2]);
}

#[test]
fn a_write_that_races_an_abort_never_outlives_it() {
    let (peer, mut c, topic) = start();
    for round in 0..40 {
        let mut t = peer.transactor(PROTOCOLS[round % 2]);
        t.write(&topic, 0, "inside");
        let mut writer = t.twin();
        let (version, partition) = (t.protocol.pick(11, 12), (round / 2 % 2) as i32);
        let late = [(partition, writer.batch(&topic, partition, "racing"))];
        writer.c.send(version, &writer.produce_request(&topic, &late));
        t.abort();
        writer.c.receive::<ProduceRequest>();
        let (stable, end) = c.bounds(&topic, partition);
        assert_eq!(stable, end, "round {round} hangs");
    }
    assert_eq!([c.committed(&topic, 0), c.committed(&topic, 1)], [NOTHING; 2]);
}
