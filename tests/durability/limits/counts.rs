use kafka_protocol::messages::{ApiVersionsRequest, CreateTopicsRequest};
use weirlog::record::{Builder, Codec};

use super::{POLICY_VIOLATION, await_refusal, set_limits, with_limits};
use crate::common::*;

fn is_served(connection: &mut Connection) -> bool {
    connection.send(0, &ApiVersionsRequest::default());
    connection.try_receive::<ApiVersionsRequest>().is_some()
}

#[test]
fn an_address_has_only_so_many_connections() {
    let broker = with_limits("connections_per_address = 2");
    let mut held = Vec::from_iter((0..3).map(|_| broker.connect()));
    assert_eq!(Vec::from_iter(held.iter_mut().map(is_served)), [true, true, false]);
    await_refusal(&broker, "limits.connections_per_address is 2");
    held.remove(0);
    held.push(wait_for_some(|| {
        let mut connection = broker.connect();
        is_served(&mut connection).then_some(connection)
    }));
    set_limits(&broker, "connections_per_address = \"Unlimited\"");
    assert!(is_served(&mut broker.connect()));
}

#[test]
fn topics_are_limited_within_a_request_too() {
    let broker = with_limits("topics = 2");
    let mut connection = broker.connect();
    let mut create = |names: &[&str]| {
        let topics = names.iter().map(|name| new_topic(name, 1, &[])).collect();
        let reply = connection.call(7, &CreateTopicsRequest::default().with_topics(topics));
        Vec::from_iter(reply.topics.iter().map(|topic| topic.error_code))
    };
    assert_eq!(create(&["a", "b", "c"]), [0, 0, POLICY_VIOLATION]);
    await_refusal(&broker, "limits.topics");
    set_limits(&broker, "topics = 3");
    assert_eq!(create(&["c", "d"]), [0, POLICY_VIOLATION]);
}

fn produce_as(connection: &mut Connection, topic: &Topic, producer: i64, sequence: i32) -> i16 {
    let mut builder = Builder::new(Codec::None);
    builder.producer(producer, 0, sequence);
    connection.try_produce(topic, 0, batch_from(builder, &["value"])).error_code
}

#[test]
fn producer_ids_are_limited_over_all_partitions_and_across_a_restart() {
    let mut broker = with_limits("producer_ids = 10");
    let mut connection = broker.connect();
    let [a, b] = ["a", "b"].map(|name| connection.create_topic(name, 1, &[]));
    for (topic, producer) in (0..5).flat_map(|producer| [(&a, producer), (&b, producer)]) {
        assert_eq!(produce_as(&mut connection, topic, producer, 0), 0);
    }
    assert_eq!(produce_as(&mut connection, &a, 5, 0), POLICY_VIOLATION);
    await_refusal(&broker, "limits.producer_ids");
    broker.restart();
    let mut connection = broker.connect();
    // Those that are known go on, and so do those that are not idempotent.
    assert_eq!([&a, &b].map(|topic| produce_as(&mut connection, topic, 4, 1)), [0, 0]);
    connection.produce(&a, 0, batch(&["plain"]));
    assert_eq!(produce_as(&mut connection, &b, 5, 0), POLICY_VIOLATION);
    set_limits(&broker, "producer_ids = 11");
    assert_eq!([5, 6].map(|id| produce_as(&mut connection, &b, id, 0)), [0, POLICY_VIOLATION]);
}
