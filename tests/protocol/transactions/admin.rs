//! What `kafka-transactions` asks: lists, descriptions and the forced abort.

use kafka_protocol::messages::describe_producers_request::TopicRequest;

use super::*;

#[test]
fn a_description_follows_the_transaction() {
    for protocol in PROTOCOLS {
        let (peer, _, topic) = start();
        let mut t = peer.transactor(protocol);
        let empty = t.describe();
        assert_eq!((&*empty.transaction_state, empty.transaction_start_time_ms), ("Empty", -1));
        assert_eq!((empty.transaction_timeout_ms, empty.topics), (t.timeout_ms, vec![]));

        let before = now_ms();
        t.write(&topic, 1, "value");
        let open = t.describe();
        assert_eq!((&*open.transaction_state, &open.transactional_id), ("Ongoing", &t.id));
        assert!((before - 1_000..now_ms() + 1_000).contains(&open.transaction_start_time_ms));
        assert_eq!((open.producer_id.0, open.producer_epoch), t.identity());
        let added: Vec<_> =
            open.topics.iter().map(|one| (&one.topic, &one.partitions[..])).collect();
        assert_eq!(added, [(&topic.name, &[1][..])]);

        t.commit();
        let ended = t.describe();
        assert_eq!((ended.producer_epoch, ended.topics), (protocol.pick(0, 1), vec![]));
        t.id = text(&peer.name()).into();
        assert_eq!(error(t.describe().error_code), Some(TransactionalIdNotFound));
    }
}

#[test]
fn transactions_are_listed_by_state_producer_age_and_pattern() {
    let (peer, mut c, topic) = start();
    let prefix = peer.name();
    let [_empty, mut open, mut done] = ["empty", "open", "done"]
        .map(|name| Transactor::start(peer.address(), &format!("{prefix}.{name}"), Second));
    done.write(&topic, 0, "value");
    done.commit();
    open.write(&topic, 0, "value");
    let mut list = |version, request: ListTransactionsRequest| {
        let got = c.call(version, &request);
        let own = got.transaction_states.iter().filter_map(|one| {
            let name = one.transactional_id.strip_prefix(&prefix)?;
            Some(format!("{}={}", &name[1..], one.transaction_state))
        });
        let unknown = got.unknown_state_filters.iter().map(|state| format!("{state}?"));
        reply(got.error_code, Vec::from_iter(own.chain(unknown).collect::<BTreeSet<_>>()).join(" "))
    };
    let all = ListTransactionsRequest::default;
    let states =
        |states: &[&str]| all().with_state_filters(states.iter().map(|s| text(s)).collect());
    for v in versions::<ListTransactionsRequest>() {
        assert_eq!(list(v, all()).unwrap(), "done=CompleteCommit empty=Empty open=Ongoing");
        assert_eq!(list(v, states(&["Ongoing", "Empty"])).unwrap(), "empty=Empty open=Ongoing");
        assert_eq!(list(v, states(&["ongoing", "PrepareAbort"])).unwrap(), "ongoing?");
        let producers = all().with_producer_id_filters(vec![done.producer_id.into()]);
        assert_eq!(list(v, producers).unwrap(), "done=CompleteCommit");
    }
    assert_eq!(list(1, states(&["Ongoing"]).with_duration_filter(3_600_000)).unwrap(), "");
    wait_for(|| list(1, states(&["Ongoing"]).with_duration_filter(20)).unwrap() == "open=Ongoing");
    let pattern = |pattern: &str| all().with_transactional_id_pattern(Some(text(pattern)));
    assert_eq!(list(2, pattern(r".*\.(open|absent)")).unwrap(), "open=Ongoing");
    assert_eq!(list(2, pattern("open")).unwrap(), "", "a pattern must match the whole id");
    assert_eq!(list(2, pattern("")), list(2, all()));
    assert_eq!(list(2, pattern("(")), Err(InvalidRegularExpression));
}

/// Each producer's id, epoch, last sequence and the start of its open transaction.
fn producers(c: &mut Connection, topic: &Topic, index: i32) -> Reply<Vec<(i64, i32, i32, i64)>> {
    let one = TopicRequest::default().with_name(topic.name.clone());
    let topics = vec![one.with_partition_indexes(vec![index])];
    let got = c.call(0, &DescribeProducersRequest::default().with_topics(topics));
    let got = &got.topics[0].partitions[0];
    let all = got.active_producers.iter().map(|one| {
        assert!((now_ms() - one.last_timestamp).abs() < 600_000, "{one:?}");
        (one.producer_id.0, one.producer_epoch, one.last_sequence, one.current_txn_start_offset)
    });
    reply(got.error_code, Vec::from_iter(all.collect::<BTreeSet<_>>()))
}

#[test]
fn a_partition_describes_its_producers_and_their_open_transactions() {
    let (peer, mut c, topic) = start();
    let plain = crate::batches::Producer::new(&mut c);
    plain.send(&mut c, &topic, 0, 3).unwrap();
    let mut t = peer.transactor(Original);
    t.write(&topic, 0, "one");
    t.write(&topic, 0, "two");
    let id = t.producer_id;
    assert_eq!(producers(&mut c, &topic, 0), Ok(vec![(plain.id, 0, 2, -1), (id, 0, 1, 3)]));
    t.commit();
    assert_eq!(producers(&mut c, &topic, 0), Ok(vec![(plain.id, 0, 2, -1), (id, 0, 1, -1)]));
    assert_eq!(producers(&mut c, &topic, 1), Ok(vec![]));
    assert_eq!(producers(&mut c, &topic, 2), Err(UnknownTopicOrPartition));
    assert_eq!(producers(&mut c, &peer.missing_topic(), 0), Err(UnknownTopicOrPartition));
}

fn force(c: &mut Connection, version: i16, request: &WriteTxnMarkersRequest) -> Reply {
    reply(c.call(version, request).markers[0].topics[0].partitions[0].error_code, ())
}

#[test]
fn a_forced_abort_frees_the_readers() {
    for (version, protocol) in versions::<WriteTxnMarkersRequest>().zip(PROTOCOLS) {
        let (peer, mut c, topic) = start();
        let mut t = peer.transactor(protocol);
        let stale = t.forced_abort(&topic, 0);
        t.init();
        t.write(&topic, 0, "stuck");
        c.produce(&topic, 0, batch(&["held back"]));
        assert_eq!(force(&mut c, version, &stale), Err(InvalidProducerEpoch));
        for (topic, partition) in [(&topic, 2), (&peer.missing_topic(), 0)] {
            let got = force(&mut c, version, &t.forced_abort(topic, partition));
            assert_eq!(got, Err(UnknownTopicOrPartition));
        }
        assert_eq!(c.bounds(&topic, 0), (0, 2));
        assert_eq!(force(&mut c, version, &t.forced_abort(&topic, 0)), Ok(()));
        assert_eq!(c.committed(&topic, 0), ["held back"]);
    }
}

/// Kafka writes whatever marker it is given, and so can tear a transaction.
#[test]
fn a_forced_abort_takes_the_whole_transaction_and_a_commit_cannot_be_forced() {
    let Some((broker, topic)) = start_own("") else { return };
    for protocol in PROTOCOLS {
        let (mut t, mut c) = (Transactor::start(broker.address(), "t", protocol), broker.connect());
        let first = t.write(&topic, 0, "half");
        t.write(&topic, 1, "other half");
        t.offset("g", &topic, 7);
        let mut commit = t.forced_abort(&topic, 0);
        commit.markers[0].transaction_result = true;
        assert!(force(&mut c, 1, &commit).is_err());
        assert_eq!(c.bounds(&topic, 0), (first, first + 1));

        assert_eq!(force(&mut c, 1, &t.forced_abort(&topic, 0)), Ok(()));
        assert!(t.try_end(protocol.pick(4, 5), true).is_err());
        assert_eq!(c.bounds(&topic, 1), (first + 2, first + 2));
        assert_eq!([c.committed(&topic, 0), c.committed(&topic, 1)], [NOTHING; 2]);
        assert_eq!(c.group_offset("g", &topic, true), Ok(-1));
    }
}
