//! Limits, hostile requests, and requests that come on a connection long since replaced.

use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::protocol::Request;

use super::*;

#[test]
fn the_settings_hold_and_show_under_kafkas_names() {
    let settings = "max_ids = 2\nmax_timeout = \"2m\"\nid_expiry = \"1h\"";
    let Some((mut broker, _)) = start_own(settings) else { return };
    let mut t = Transactor::start(broker.address(), "one", Second);
    t.timeout_ms += 1;
    assert_eq!(t.try_init(4, NOBODY), Err(InvalidTransactionTimeout));
    Transactor::start(broker.address(), "two", Second);
    for _ in 0..2 {
        let got = Transactor::new(broker.address(), "three", Second).try_init(4, NOBODY);
        assert!(got.is_err_and(|error| !error.is_retriable()), "{got:?}");
        Transactor::start(broker.address(), "two", Second);
        broker.restart();
    }
    let names = ["transaction.max.timeout.ms", "transactional.id.expiration.ms"];
    let resource = DescribeConfigsResource::default()
        .with_resource_type(4)
        .with_resource_name(text("1"))
        .with_configuration_keys(Some(names.map(text).into()));
    let request = DescribeConfigsRequest::default().with_resources(vec![resource]);
    let shown = broker.connect().call(4, &request).results.remove(0).configs;
    let values = Vec::from_iter(shown.iter().map(|setting| setting.value.as_deref().unwrap()));
    assert_eq!(values, ["120000", "3600000"]);
}

#[test]
fn a_transaction_has_at_most_100_groups_and_can_still_commit() {
    let Some((broker, topic)) = start_own("") else { return };
    let mut t = Transactor::start(broker.address(), "t", Original);
    (0..100).for_each(|group| t.try_add_group(3, &group.to_string()).unwrap());
    assert_eq!(t.try_add_group(3, "100"), Err(PolicyViolation));
    assert_eq!(t.try_offset(5, "100", &topic, 7), Err(PolicyViolation));
    t.offset("99", &topic, 7);
    t.commit();
    assert_eq!(t.c.group_offset("99", &topic, true), Ok(7));
    t.offset("100", &topic, 7);
}

#[test]
fn an_id_that_older_versions_could_not_repeat_closes_the_connection() {
    fn closes<R: Request>(t: &Transactor, version: i16, request: R) -> bool {
        let mut c = t.twin().c;
        c.send(version, &request);
        c.closes()
    }
    let (peer, _, topic) = start();
    let mut t = peer.transactor(Second);
    assert!(closes(&t, 3, t.add_group_request(&"g".repeat(32_768))));
    t.id = text(&"x".repeat(32_768)).into();
    assert!(closes(&t, 4, t.init_request(NOBODY)));
    assert!(closes(&t, 3, t.add_request(3, &topic, &[0])));
    assert!(closes(&t, 5, t.offset_request("g", &topic, 1)));
    assert!(closes(&t, 5, t.end_request(true)));
}

#[test]
fn absurd_producers_and_strange_ids_disturb_no_transaction() {
    let Some((broker, topic)) = start_own("") else { return };
    let id = format!("../\x1b[2J\n\u{0}é{}", "x".repeat(32_000));
    let mut t = Transactor::start(broker.address(), &id, Second);
    t.write(&topic, 0, "value");
    let (own, far) = (t.producer_id, [i16::MIN, -1, i16::MAX]);
    let others = [i64::MIN, -1, i64::MAX].map(|id| (id, 0));
    for identity in far.map(|epoch| (own, epoch)).into_iter().chain(others) {
        let mut absurd = t.twin();
        absurd.adopt(identity);
        assert!(absurd.try_init(4, identity).is_err(), "{identity:?}");
        assert!(absurd.try_add(3, &topic, 1).is_err(), "{identity:?}");
        for newer in [0, 1] {
            assert!(absurd.try_write(11 + newer, &topic, 0, "x").is_err(), "{identity:?}");
            assert!(absurd.try_offset(4 + newer, "g", &topic, 1).is_err(), "{identity:?}");
            assert!(absurd.try_end(4 + newer, false).is_err(), "{identity:?}");
        }
        absurd.c.call(1, &absurd.forced_abort(&topic, 0));
    }
    t.commit();
    assert_eq!(t.c.committed(&topic, 0), ["value"]);
}

#[test]
fn a_batch_of_another_producer_does_not_ride_in_a_transaction() {
    let Some((broker, topic)) = start_own("") else { return };
    let [mut a, b] = ["a", "b"].map(|id| Transactor::start(broker.address(), id, Second));
    let batches = [(0, a.batch(&topic, 0, "a")), (1, b.batch(&topic, 1, "b"))];
    let got = a.c.call(12, &a.produce_request(&topic, &batches)).responses.remove(0);
    assert_eq!(Vec::from_iter(got.partition_responses.iter().map(|one| one.base_offset)), [0, -1]);
    a.commit();
    assert_eq!([a.c.bounds(&topic, 0), a.c.bounds(&topic, 1)], [(2, 2), (0, 0)]);
}

/// In Kafka such a request ends the next transaction, or puts an old offset into it.
#[test]
fn a_held_request_of_the_original_protocol_closes_its_replaced_connection() {
    let Some((broker, topic)) = start_own("") else { return };
    for commit in [true, false] {
        let mut ender = Transactor::start(broker.address(), "t", Original);
        let mut committer = ender.twin();
        committer.write(&topic, 1, "first");
        // The client gives up on both connections, and repeats their requests on a new one.
        let mut t = committer.twin();
        t.offset("g", &topic, 1);
        t.end(commit);
        let first = t.write(&topic, 0, "half");
        t.offset("g", &topic, 2);

        ender.c.send(4, &ender.end_request(commit));
        committer.c.send(4, &committer.offset_request("g", &topic, 1));
        assert!(ender.c.closes() && committer.c.closes());
        t.write(&topic, 0, "other half");
        assert_eq!(t.c.bounds(&topic, 0), (first, first + 2));
        t.commit();
        assert_eq!(t.c.group_offset("g", &topic, true), Ok(2));
    }
    assert_eq!(broker.connect().committed(&topic, 0), ["half", "other half"].repeat(2));
}
