//! Framing, order and pipelining on one connection.

use kafka_protocol::messages::*;

use crate::batches::Producer;
use crate::cluster::api_versions_request;
use crate::peer::*;

#[test]
fn requests_behind_a_parked_fetch_are_applied_and_answered_after_it() {
    let (peer, mut c) = Peer::start();
    let (awaited, written) = (peer.topic(1), peer.topic(1));
    c.send(12, &fetch_request(&awaited, &[(0, 0)]).with_min_bytes(1).with_max_wait_ms(FOREVER_MS));
    c.send(9, &produce_request(&written, &[(0, batch(&["behind"]))]));
    c.send(0, &api_versions_request());

    let mut other = peer.connect();
    assert_eq!(other.produce(&written, 0, batch(&["ahead"])), 0);
    assert!(!c.has_input());
    other.produce(&awaited, 0, batch(&["wake"]));

    assert_eq!(values(&c.receive::<FetchRequest>().responses[0].partitions[0].records), ["wake"]);
    assert_eq!(c.receive::<ProduceRequest>().responses[0].partition_responses[0].base_offset, 1);
    assert_eq!(error(c.receive::<ApiVersionsRequest>().error_code), None);
}

#[test]
fn pipelined_produces_keep_their_order_and_a_later_request_sees_them_all() {
    let (peer, mut c) = Peer::start();
    let topic = peer.topic(4);
    let producer = Producer::new(&mut c);
    // Some are large, so that they may take another way to the disk than their neighbours.
    let value = |n: i32| format!("{n}{}", " ".repeat(if n % 37 == 5 { 400_000 } else { 0 }));
    for n in 0..200 {
        let batch = batch_from(producer.builder(n / 4), &[value(n)]);
        c.send(9, &produce_request(&topic, &[(n % 4, batch)]));
    }
    c.send(7, &list_offsets_request(&topic, &[(3, LATEST)]));
    for n in 0..200 {
        let outcome = &c.receive::<ProduceRequest>().responses[0].partition_responses[0];
        assert_eq!(
            (outcome.index, error(outcome.error_code), outcome.base_offset),
            (n % 4, None, i64::from(n / 4))
        );
    }
    assert_eq!(c.receive::<ListOffsetsRequest>().topics[0].partitions[0].offset, 50);
    for partition in 0..4 {
        let expected: Vec<_> = (partition..200).step_by(4).map(value).collect();
        assert!(texts(c.fetch_all(&topic, partition)) == expected, "partition {partition}");
    }
}

#[test]
fn a_refusal_waits_its_turn_behind_a_write() {
    let (peer, mut c) = Peer::start();
    let (topic, missing) = (peer.topic(1), peer.missing_topic());
    let targets = [(&topic, None), (&missing, Some(UnknownTopicOrPartition))].repeat(10);
    for (target, _) in &targets {
        c.send(9, &produce_request(target, &[(0, batch(&["a"]))]));
    }
    for (_, expected) in targets {
        let response = c.receive::<ProduceRequest>();
        assert_eq!(error(response.responses[0].partition_responses[0].error_code), expected);
    }
}

#[test]
fn a_request_may_arrive_a_byte_at_a_time() {
    let (peer, mut c) = Peer::start();
    let topic = peer.topic(1);
    let frame = request_frame(9, 5, Some("slow"), &produce_request(&topic, &[(0, batch(&["a"]))]));
    let mut other = peer.connect();
    for byte in (frame.len() as i32).to_be_bytes().iter().chain(&frame) {
        c.send_bytes(&[*byte]);
        // A round trip gives the broker the time to read each byte by itself.
        other.call(0, &api_versions_request());
    }
    let response = c.read_reply::<ProduceRequest>(5, 9).unwrap();
    assert_eq!(response.responses[0].partition_responses[0].base_offset, 0);
}

#[test]
fn spare_bytes_after_a_request_are_ignored() {
    let (peer, mut c) = Peer::start();
    let topic = peer.topic(1);
    let padded = |frame: Vec<u8>| [frame, vec![0, 7, 0xff]].concat();
    for (offset, version) in [(0, 7), (1, 12)] {
        let request = produce_request(&topic, &[(0, batch(&["a"]))]);
        c.send_frame(&padded(request_frame(version, 1, None, &request)));
        let response = c.read_reply::<ProduceRequest>(1, version).unwrap();
        assert_eq!(response.responses[0].partition_responses[0].base_offset, offset);

        c.send_frame(&padded(request_frame(
            version,
            2,
            None,
            &fetch_request(&topic, &[(0, offset)]),
        )));
        let response = c.read_reply::<FetchRequest>(2, version).unwrap();
        assert_eq!(values(&response.responses[0].partitions[0].records), ["a"]);
    }

    // librdkafka writes the null topic list as four zero bytes instead of one.
    let all = MetadataRequest::default().with_topics(None).with_allow_auto_topic_creation(false);
    c.send_frame(&[request_frame(12, 3, Some("rdkafka"), &all), vec![0; 3]].concat());
    let response = c.read_reply::<MetadataRequest>(3, 12).unwrap();
    assert!(response.topics.iter().any(|listed| listed.topic_id == topic.id));
}

#[test]
fn any_client_id_and_any_correlation_id_will_do() {
    let (_peer, mut c) = Peer::start();
    let long = "x".repeat(i16::MAX as usize);
    for client_id in [None, Some(""), Some("\x1b[2J\n../é"), Some(&long)] {
        for (version, id) in [(4, i32::MAX), (12, i32::MIN), (12, -1), (4, 0), (4, 0)] {
            c.send_frame(&request_frame(version, id, client_id, &metadata_request(&[])));
            assert_eq!(c.read_reply::<MetadataRequest>(id, version).unwrap().brokers.len(), 1);
        }
    }
}

#[test]
fn acks_zero_gets_no_reply() {
    let (peer, mut c) = Peer::start();
    let topic = peer.topic(1);
    for version in versions::<ProduceRequest>() {
        c.send_unanswered(version, &produce_request(&topic, &[(0, batch(&["a"]))]).with_acks(0));
    }
    // The next reply on the wire must be this call's.
    wait_for(|| c.end_offset(&topic, 0) == versions::<ProduceRequest>().len() as i64);
}

#[test]
fn a_failure_under_acks_zero_closes_the_connection_and_the_rest_is_written() {
    let (peer, mut c) = Peer::start();
    let topic = peer.topic(1);
    let request = produce_request(&topic, &[(0, batch(&["kept"])), (1, batch(&["lost"]))]);
    c.send_unanswered(9, &request.with_acks(0));
    assert!(c.closes());
    let mut c = peer.connect();
    wait_for(|| texts(c.fetch_all(&topic, 0)) == ["kept"]);
}

#[test]
fn a_version_or_key_that_is_not_served_closes_the_connection() {
    let (peer, _) = Peer::start();
    let topic = peer.topic(1);
    let produce = request_frame(3, 1, None, &produce_request(&topic, &[(0, batch(&["a"]))]));
    // Produce 0 to 2 are advertised, yet refused.
    let unserved: [(i16, i16); 11] = [
        (0, 0),
        (0, 1),
        (0, 2),
        (0, 14),
        (0, -1),
        (1, 3),
        (1, 19),
        (2, 0),
        (3, 14),
        (999, 0),
        (-1, 0),
    ];
    for (key, version) in unserved {
        let mut c = peer.connect();
        c.send_frame(&[&key.to_be_bytes(), &version.to_be_bytes(), &produce[4..]].concat());
        assert!(c.closes(), "key {key} version {version}");
    }
    assert_eq!(peer.connect().end_offset(&topic, 0), 0);
}

#[test]
fn an_old_produce_version_is_reported_with_the_clients_name() {
    let Some(broker) = own_broker("") else { return };
    let request = produce_request(&Topic::named("t"), &[(0, batch(&["a"]))]);
    let mut frame = request_frame(3, 1, Some("antique-sensor"), &request);
    frame[2..4].copy_from_slice(&2i16.to_be_bytes());
    let mut c = broker.connect();
    c.send_frame(&frame);
    assert!(c.closes());
    wait_for(|| broker.status()["events"].to_string().contains("antique-sensor"));
    assert!(broker.status()["events"].to_string().contains("use a client made for Kafka 0.11"));
}

#[test]
fn a_write_is_kept_when_its_sender_leaves_at_once() {
    let (peer, mut c) = Peer::start();
    let topic = peer.topic(1);
    let mut leaving = peer.connect();
    leaving.send_unanswered(9, &produce_request(&topic, &[(0, batch(&["bye"]))]).with_acks(0));
    drop(leaving);
    wait_for(|| texts(c.fetch_all(&topic, 0)) == ["bye"]);
}
