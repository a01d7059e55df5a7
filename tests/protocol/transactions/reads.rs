//! What readers of each isolation level see.

use super::*;

#[test]
fn an_open_transaction_hides_itself_and_all_that_follows_it() {
    for (protocol, before) in [(Original, 0), (Second, 0), (Original, 2), (Second, 2)] {
        let (peer, mut c, topic) = start();
        let (mut t, mut expected) = (peer.transactor(protocol), vec!["before"; before]);
        expected.iter().for_each(|value| _ = c.produce(&topic, 0, batch(&[value])));
        let first = t.write(&topic, 0, "inside");
        c.produce(&topic, 0, batch(&["after"]));
        for version in versions::<FetchRequest>() {
            let data = only(c.call(version, &committed_request(&topic, 0, 0)));
            assert_eq!((data.last_stable_offset, data.high_watermark), (first, first + 2));
            assert_eq!(values(&data.records), expected, "v{version}");
            // A reader that stands between the two bounds is in range.
            let data = only(c.call(version, &committed_request(&topic, 0, first + 1)));
            assert_eq!((error(data.error_code), values(&data.records).len()), (None, 0));
        }
        let uncommitted = c.fetch(&topic, 0, first);
        assert_eq!(values(&uncommitted.records), ["inside", "after"]);
        assert_eq!(uncommitted.last_stable_offset, first);
        t.commit();
        expected.extend(["inside", "after"]);
        assert_eq!(c.committed(&topic, 0), expected);
    }
}

#[test]
fn aborted_transactions_are_listed_to_committed_readers_only_where_they_overlap() {
    let (peer, mut c, topic) = start();
    let [mut a, mut b] = PROTOCOLS.map(|protocol| peer.transactor(protocol));
    a.write(&topic, 0, "a0");
    a.abort();
    a.write(&topic, 0, "a2");
    b.write(&topic, 0, "b3");
    b.abort();
    b.write(&topic, 0, "b5");
    b.commit();
    a.abort();
    c.produce(&topic, 0, batch(&["p8"]));
    let (is_kafka, a, b) = (a.is_on_kafka(), a.producer_id, b.producer_id);
    for version in versions::<FetchRequest>() {
        for (from, expected) in
            [(0, &[(a, 0), (a, 2), (b, 3)][..]), (2, &[(a, 2), (b, 3)]), (5, &[(a, 2)]), (8, &[])]
        {
            let mut listed = aborted(&only(c.call(version, &committed_request(&topic, 0, from))));
            // Kafka lists them by their markers, which misleads older franz-go.
            assert!(is_kafka || listed.is_sorted_by_key(|&(_, first)| first), "{listed:?}");
            listed.sort_by_key(|&(_, first)| first);
            assert_eq!(listed, expected, "v{version} from {from}");
        }
        let uncommitted = only(c.call(version, &fetch_request(&topic, &[(0, 0)])));
        assert_eq!(uncommitted.aborted_transactions, None);
        assert_eq!(records_in(&uncommitted.records.unwrap()).len(), 9);
    }
    assert_eq!(c.committed(&topic, 0), ["b5", "p8"]);
}

#[test]
fn offsets_listed_to_a_committed_reader_stop_at_the_stable_offset() {
    let (peer, mut c, topic) = start();
    let mut t = peer.transactor(Second);
    let stamped = |mut builder: record::Builder, time| {
        builder.push(time, None, Some(b"value"), &[]);
        builder.finish()
    };
    let time = now_ms() - 10_000;
    c.produce(&topic, 0, stamped(record::Builder::new(record::Codec::None), time));
    let inside = stamped(t.builder(0), time + 10);
    t.send_batch(12, &topic, (0, inside)).unwrap();
    let mut list = |version, isolation, time| {
        let request = list_offsets_request(&topic, &[(0, time)]).with_isolation_level(isolation);
        let found = c.call(version, &request).topics.remove(0).partitions.remove(0);
        reply(found.error_code, found.offset).unwrap()
    };
    for version in 2..=*versions::<ListOffsetsRequest>().end() {
        let times = [EARLIEST, time, time + 5, LATEST];
        assert_eq!(times.map(|time| list(version, 0, time)), [0, 0, 1, 2], "v{version}");
        assert_eq!(times.map(|time| list(version, 1, time)), [0, 0, -1, 1], "v{version}");
    }
    t.commit();
    assert_eq!([time + 5, LATEST].map(|time| list(9, 1, time)), [1, 3]);
}

#[test]
fn a_waiting_committed_fetch_is_answered_by_the_end_and_not_by_the_write() {
    for commit in [true, false] {
        let (peer, mut c, topic) = start();
        let mut t = peer.transactor(Second);
        let waiting =
            committed_request(&topic, 0, 0).with_min_bytes(1).with_max_wait_ms(FOREVER_MS);
        c.send(BY_NAME, &waiting);
        t.write(&topic, 0, "one");
        t.write(&topic, 0, "two");
        t.end(commit);
        let (data, mut next) = (only(c.receive::<FetchRequest>()), 0);
        assert_eq!(consume(&data, &mut next), ["one", "two"][..if commit { 2 } else { 0 }]);
        assert_eq!(next, 3);
    }
}

#[test]
fn a_session_hears_when_the_stable_offset_moves() {
    let (peer, mut c, topic) = start();
    let [mut a, mut b] = PROTOCOLS.map(|protocol| peer.transactor(protocol));
    a.write(&topic, 0, "a");
    b.write(&topic, 0, "b");
    let opened = c.call(BY_NAME, &committed_request(&topic, 0, 0).with_session_epoch(0));
    assert_ne!(opened.session_id, 0);
    let mut epochs = 1..;
    let mut poll = |moved_to: Option<i64>, wait_ms| {
        let mut request = committed_request(&topic, 0, moved_to.unwrap_or(0))
            .with_session_id(opened.session_id)
            .with_session_epoch(epochs.next().unwrap());
        request.topics.truncate(moved_to.iter().len());
        c.call(BY_NAME, &request.with_min_bytes(1).with_max_wait_ms(wait_ms))
    };
    assert_eq!(poll(None, 0).responses, []);
    let mut next = 0;
    a.end(true);
    assert_eq!(consume(&only(poll(None, FOREVER_MS)), &mut next), ["a"]);
    assert_eq!((next, poll(Some(next), 0).responses), (1, vec![]));
    b.end(false);
    assert_eq!(consume(&only(poll(None, FOREVER_MS)), &mut next), NOTHING);
    assert_eq!(next, 4);
}

#[test]
fn a_slow_reader_amid_commits_and_aborts_sees_each_committed_record_once() {
    let (peer, mut c, topic) = start();
    let writers: Vec<_> = (0..4)
        .map(|writer| {
            let (mut t, topic) = (peer.transactor(PROTOCOLS[writer % 2]), topic.clone());
            std::thread::spawn(move || {
                let (mut random, mut kept) = (fastrand::Rng::with_seed(writer as u64), Vec::new());
                for round in 0..15 {
                    let name = |n| format!("{writer}.{round:02}.{n}");
                    let values: Vec<_> = (0..random.usize(1..4)).map(name).collect();
                    values.iter().for_each(|value| _ = t.write(&topic, 0, value));
                    let commit = random.bool();
                    t.end(commit);
                    kept.extend(values.into_iter().filter(|_| commit));
                }
                wait_for(|| t.state().starts_with("Complete"));
                kept
            })
        })
        .collect();
    let (mut next, mut seen, mut random) = (0, Vec::new(), fastrand::Rng::with_seed(9));
    loop {
        let is_over = writers.iter().all(|writer| writer.is_finished());
        let mut request = committed_request(&topic, 0, next).with_min_bytes(1).with_max_wait_ms(20);
        request.topics[0].partitions[0].partition_max_bytes = random.i32(1..400);
        let data = only(c.call(BY_NAME, &request));
        seen.extend(consume(&data, &mut next));
        if is_over && next == data.last_stable_offset {
            break;
        }
    }
    // A stable sort by writer, which keeps each writer's order as it was read.
    seen.sort_by_key(|value| value.as_bytes()[0]);
    assert_eq!(seen, Vec::from_iter(writers.into_iter().flat_map(|w| w.join().unwrap())));
}
