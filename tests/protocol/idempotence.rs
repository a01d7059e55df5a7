//! InitProducerId, and how sequences and epochs are checked.

use std::collections::HashSet;

use kafka_protocol::messages::{InitProducerIdRequest, ProduceRequest};

use crate::batches::*;
use crate::peer::*;

#[test]
fn every_request_gets_a_new_producer_id_at_epoch_zero() {
    let (_peer, mut c) = Peer::start();
    let first = Producer::new(&mut c);
    let mut ids = HashSet::from([first.id]);
    for version in versions::<InitProducerIdRequest>() {
        let mut request = Producer::request();
        if version >= 4 {
            request = request.with_producer_id(first.id.into()).with_producer_epoch(3);
        }
        let response = c.call(version, &request);
        assert_eq!((error(response.error_code), response.producer_epoch), (None, 0));
        assert!(response.producer_id.0 >= 0 && ids.insert(response.producer_id.0));
    }
}

#[test]
fn a_half_named_producer_or_an_empty_transactional_id_is_invalid() {
    let (_peer, mut c) = Peer::start();
    for request in [
        Producer::request().with_producer_id(5.into()),
        Producer::request().with_producer_epoch(0),
        Producer::request().with_transactional_id(Some(text("").into())),
    ] {
        let response = c.call(4, &request);
        assert_eq!(
            (error(response.error_code), response.producer_id.0, response.producer_epoch),
            (Some(InvalidRequest), -1, -1)
        );
    }
}

#[test]
fn a_retry_of_any_of_the_last_five_batches_gets_its_first_offset() {
    let (peer, mut c) = Peer::start();
    let (topic, producer) = (peer.topic(1), Producer::new(&mut c));
    for n in 0..7 {
        assert_eq!(producer.send(&mut c, &topic, 2 * n, 2), Ok(3 * i64::from(n)));
        c.produce(&topic, 0, batch(&["between"]));
    }
    let mut c = peer.connect();
    for n in [6, 2, 4, 3, 5, 2] {
        assert_eq!(producer.send(&mut c, &topic, 2 * n, 2), Ok(3 * i64::from(n)));
    }
    // Too old, and then overlapping a batch without being it.
    for (sequence, records) in [(2, 2), (0, 2), (12, 1), (12, 3), (13, 1)] {
        assert_eq!(producer.send(&mut c, &topic, sequence, records), Err(OutOfOrderSequenceNumber));
    }
    assert_eq!(producer.send(&mut c, &topic, 14, 1), Ok(21));
}

#[test]
fn a_retry_right_behind_the_original_shares_its_offset() {
    let (peer, mut c) = Peer::start();
    let (topic, producer) = (peer.topic(1), Producer::new(&mut c));
    let sequences = [0, 0, 1, 0, 2, 1, 2];
    for sequence in sequences {
        c.send(9, &produce_request(&topic, &[(0, producer.batch(sequence, 1))]));
    }
    for sequence in sequences {
        let outcome = &c.receive::<ProduceRequest>().responses[0].partition_responses[0];
        assert_eq!((error(outcome.error_code), outcome.base_offset), (None, sequence.into()));
    }
    assert_eq!(c.end_offset(&topic, 0), 3);
}

#[test]
fn a_gap_is_refused_until_it_is_filled() {
    let (peer, mut c) = Peer::start();
    let (topic, producer) = (peer.topic(1), Producer::new(&mut c));
    assert_eq!(producer.send(&mut c, &topic, 0, 2), Ok(0));
    let refused = c.try_produce(&topic, 0, producer.batch(3, 1));
    // Clients compare the log's start with their last offset, to tell retention from loss.
    assert_eq!(
        (error(refused.error_code), refused.log_start_offset),
        (Some(OutOfOrderSequenceNumber), 0)
    );
    assert_eq!(producer.send(&mut c, &topic, 2, 1), Ok(2));
    assert_eq!(producer.send(&mut c, &topic, 3, 1), Ok(3));
}

#[test]
fn a_refused_batch_takes_no_sequence() {
    let (peer, mut c) = Peer::start();
    let (topic, producer) =
        (peer.topic_with(1, &[("max.message.bytes", "200")]), Producer::new(&mut c));
    assert_eq!(producer.send(&mut c, &topic, 0, 1), Ok(0));
    assert_eq!(producer.send(&mut c, &topic, 1, 50), Err(MessageTooLarge));
    assert_eq!(producer.send(&mut c, &topic, 51, 1), Err(OutOfOrderSequenceNumber));
    assert_eq!(producer.send(&mut c, &topic, 1, 1), Ok(1));
}

#[test]
fn a_new_epoch_starts_at_zero_and_fences_the_old_one() {
    let (peer, mut c) = Peer::start();
    let (topic, old) = (peer.topic(1), Producer::new(&mut c));
    let new = old.at_epoch(5);
    assert_eq!(old.send(&mut c, &topic, 0, 1), Ok(0));
    assert_eq!(new.send(&mut c, &topic, 1, 1), Err(OutOfOrderSequenceNumber));
    assert_eq!(old.send(&mut c, &topic, 1, 1), Ok(1));
    assert_eq!(new.send(&mut c, &topic, 0, 1), Ok(2));
    for sequence in [0, 1, 2] {
        assert_eq!(old.send(&mut c, &topic, sequence, 1), Err(InvalidProducerEpoch));
    }
    assert_eq!(new.send(&mut c, &topic, 1, 1), Ok(3));
}

#[test]
fn sequences_wrap_between_and_within_batches() {
    let (peer, mut c) = Peer::start();
    let topic = peer.topic(1);
    let mut end = c.produce(&topic, 0, batch(&["first"])) + 1;
    for (records, next) in [(2, 0), (5, 3)] {
        let producer = Producer::new(&mut c);
        for _original_and_retry in 0..2 {
            assert_eq!(producer.send(&mut c, &topic, i32::MAX - 1, records), Ok(end));
        }
        end += records as i64;
        assert_eq!(producer.send(&mut c, &topic, next + 1, 1), Err(OutOfOrderSequenceNumber));
        assert_eq!(producer.send(&mut c, &topic, next, 1), Ok(end));
        end += 1;
    }
}

#[test]
fn an_unknown_producer_starts_at_any_sequence() {
    let (peer, mut c) = Peer::start();
    let (topic, producer) = (peer.topic(1), Producer::new(&mut c));
    c.produce(&topic, 0, batch(&["first"]));
    assert_eq!(producer.at_epoch(3).send(&mut c, &topic, 7, 1), Ok(1));
}

/// So a producer outlives the deletion and re-creation of its topic.
#[test]
fn a_partition_never_written_takes_any_first_sequence() {
    let (peer, mut c) = Peer::start();
    let (topic, producer) = (peer.topic(1), Producer::new(&mut c));
    assert_eq!(producer.send(&mut c, &topic, 7, 1), Ok(0));
    assert_eq!(producer.send(&mut c, &topic, 0, 1), Err(OutOfOrderSequenceNumber));
    assert_eq!(producer.send(&mut c, &topic, 8, 1), Ok(1));
}

#[test]
fn sequences_are_kept_for_each_producer_and_partition() {
    let (peer, mut c) = Peer::start();
    let topic = peer.topic(2);
    for (offset, producer) in [(0, Producer::new(&mut c)), (1, Producer::new(&mut c))] {
        for partition in 0..2 {
            assert_eq!(c.produce(&topic, partition, producer.batch(0, 1)), offset);
        }
    }
}

#[test]
fn a_producer_id_needs_a_sequence() {
    let (peer, mut c) = Peer::start();
    let (topic, producer) = (peer.topic(1), Producer::new(&mut c));
    assert_eq!(producer.send(&mut c, &topic, -1, 1), Err(InvalidRecord));
}

#[test]
fn a_retry_under_log_append_time_gets_the_first_time() {
    let (peer, mut c) = Peer::start();
    let topic = peer.topic_with(1, &[("message.timestamp.type", "LogAppendTime")]);
    let sent = Producer::new(&mut c).batch(0, 1);
    let first = c.try_produce(&topic, 0, sent.clone());
    wait_for(|| now_ms() > first.log_append_time_ms);
    assert_eq!(c.try_produce(&topic, 0, sent), first);
}
