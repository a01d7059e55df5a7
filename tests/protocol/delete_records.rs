//! DeleteRecords.

use kafka_protocol::messages::DeleteRecordsRequest;

use crate::batches::{CODECS, Producer, timed};
use crate::peer::*;
use crate::restarts::{RESTARTS, restart};

#[test]
fn the_start_moves_forward_only_and_never_past_the_end() {
    let (peer, mut c) = Peer::start();
    for version in versions::<DeleteRecordsRequest>() {
        let topic = peer.topic(2);
        c.produce(&topic, 0, batch(&["a", "b", "c", "d"]));
        for (cut, expected) in [
            ((0, 0), Ok(0)),
            ((0, 2), Ok(2)),
            ((0, 1), Ok(2)),
            ((0, 5), Err(OffsetOutOfRange)),
            ((0, -2), Err(OffsetOutOfRange)),
            ((0, LATEST), Ok(4)),
            ((1, LATEST), Ok(0)),
            ((1, 1), Err(OffsetOutOfRange)),
            ((2, 0), Err(UnknownTopicOrPartition)),
        ] {
            let response = c.call(version, &delete_records_request(&topic, &[cut]));
            let outcome = &response.topics[0].partitions[0];
            let found = error(outcome.error_code).map_or(Ok(outcome.low_watermark), Err);
            assert_eq!(found, expected, "v{version}: {cut:?}");
        }
        let next = c.try_produce(&topic, 0, batch(&["e"]));
        assert_eq!((next.base_offset, next.log_start_offset), (4, 4));
    }
}

#[test]
fn a_topic_that_is_only_compacted_refuses() {
    let (peer, mut c) = Peer::start();
    for (policy, refusal) in
        [("compact", Some(PolicyViolation)), ("compact,delete", None), ("", None)]
    {
        let topic = peer.topic_with(1, &[("cleanup.policy", policy)]);
        c.produce(&topic, 0, pairs("a=1 b=1"));
        let response = c.call(2, &delete_records_request(&topic, &[(0, 1)]));
        assert_eq!(error(response.topics[0].partitions[0].error_code), refusal);
        assert_eq!(c.log_start(&topic, 0), i64::from(refusal.is_none()));
    }
}

#[test]
fn a_cut_inside_a_batch_hides_its_front_from_fetches_and_time_lookups() {
    let (peer, mut c) = Peer::start();
    let time = now_ms();
    for codec in CODECS {
        let topic = peer.topic(1);
        c.produce(&topic, 0, timed(codec, &[time, time + 30, time + 10, time + 20]));
        c.produce(&topic, 0, timed(codec, &[time + 40]));
        assert_eq!(c.delete_before(&topic, 0, 2), 2);

        assert_eq!(error(c.fetch(&topic, 0, 1).error_code), Some(OffsetOutOfRange));
        assert_eq!(c.fetch(&topic, 0, 2).log_start_offset, 2);
        assert_eq!(c.listing(&topic, 2), "2:=value 3:=value 4:=value");
        let asked = [EARLIEST, 0, time, time + 15, time + 25, time + 41];
        assert_eq!(asked.map(|time| c.list_offset(&topic, 0, time).offset), [2, 2, 2, 3, 4, -1]);

        assert_eq!(c.delete_before(&topic, 0, LATEST), 5);
        assert_eq!([EARLIEST, LATEST, 0].map(|at| c.list_offset(&topic, 0, at).offset), [5, 5, -1]);
    }
}

#[test]
fn an_answered_deletion_survives_a_kill_and_so_does_its_producer() {
    let Some(mut broker) = own_broker("") else { return };
    let mut c = broker.connect();
    let (topic, producer) = (c.create_topic("t", 1, &[]), Producer::new(&mut c));
    for (first, how) in (0..).step_by(3).zip(RESTARTS) {
        assert_eq!(producer.send(&mut c, &topic, first, 3), Ok(first.into()));
        for start in [first + 1, first + 3].map(i64::from) {
            c.delete_before(&topic, 0, start);
            c = restart(&mut broker, how);
            assert_eq!(c.log_start(&topic, 0), start);
            assert_eq!(producer.send(&mut c, &topic, first, 3), Ok(first.into()), "a retry");
            assert_eq!(c.end_offset(&topic, 0), i64::from(first + 3));
        }
        assert_eq!(producer.send(&mut c, &topic, first + 4, 1), Err(OutOfOrderSequenceNumber));
    }
}

#[test]
fn deleted_records_give_their_space_back() {
    let Some(broker) = own_broker("") else { return };
    let mut c = broker.connect();
    let topic = c.create_topic("t", 1, &[("internal.segment.bytes", "400000")]);
    for _ in 0..6 {
        c.produce(&topic, 0, batch(&["x".repeat(300_000)]));
    }
    c.delete_before(&topic, 0, 4);
    wait_for(|| broker.segment_bytes(&topic, 0) < 700_000);
    assert_eq!(c.fetch_from(&topic, 0, 4).len(), 2);
    c.delete_before(&topic, 0, LATEST);
    wait_for(|| broker.segment_bytes(&topic, 0) == 0);
}
