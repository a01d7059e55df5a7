//! Retention by time and by size.

use crate::batches::Producer;
use crate::peer::*;
use crate::restarts::{RESTARTS, restart};

const HOUR: (&str, &str) = ("retention.ms", "3600000");
const BRIEF: (&str, &str) = ("retention.ms", "100");
const BY_TIMESTAMP: (&str, &str) = ("weirlog.retention.by", "timestamp");
const APPEND_TIME: (&str, &str) = ("message.timestamp.type", "LogAppendTime");
/// Each batch gets a segment of its own.
const TINY_SEGMENTS: (&str, &str) = ("internal.segment.bytes", "100");

#[test]
fn a_quiet_topic_expires_and_keeps_its_end_and_its_producer() {
    let Some(mut broker) = own_broker("") else { return };
    let mut c = broker.connect();
    let (topic, producer) = (c.create_topic("t", 1, &[BRIEF]), Producer::new(&mut c));
    for (first, how) in (0..).step_by(2).zip(RESTARTS) {
        let end = i64::from(first + 2);
        assert_eq!(producer.send(&mut c, &topic, first, 2), Ok(first.into()));
        wait_for(|| c.log_start(&topic, 0) == end);
        assert_eq!(error(c.fetch(&topic, 0, end - 1).error_code), Some(OffsetOutOfRange));

        c = restart(&mut broker, how);
        assert_eq!(producer.send(&mut c, &topic, first, 2), Ok(first.into()), "a retry");
        assert_eq!(c.end_offset(&topic, 0), end);
        wait_for(|| c.log_start(&topic, 0) == end && broker.segment_bytes(&topic, 0) == 0);
    }
}

#[test]
fn the_default_retention_comes_from_the_config_and_a_topic_can_keep_for_ever() {
    let Some(broker) = own_broker("[topic_defaults]\nretention = \"1s\"") else { return };
    let mut c = broker.connect();
    let kept = [("retention.ms", "-1"), ("cleanup.policy", "compact"), ("cleanup.policy", "")];
    let kept = kept.map(|setting| c.create_topic(&format!("kept-{}", setting.1), 1, &[setting]));
    let plain = c.create_topic("plain", 1, &[]);
    for topic in kept.iter().chain([&plain]) {
        c.produce(topic, 0, pairs("a=1"));
    }
    wait_for(|| c.log_start(&plain, 0) == 1);
    c.await_cleanup();
    assert_eq!(kept.map(|topic| c.listing(&topic, 0)), ["0:a=1"; 3]);
}

#[test]
fn a_size_limit_drops_whole_segments_and_keeps_at_least_that_much() {
    let Some(broker) = own_broker("") else { return };
    let mut c = broker.connect();
    let one = batch(&["x".repeat(1000)]);
    let limit = (one.len() * 7 / 2).to_string();
    let topic = c.create_topic("t", 2, &[TINY_SEGMENTS, ("retention.bytes", &limit)]);
    for partition in [0; 10].into_iter().chain([1; 3]) {
        c.produce(&topic, partition, one.clone());
    }
    wait_for(|| c.log_start(&topic, 0) >= 6);
    c.await_cleanup();
    assert_eq!([0, 1].map(|partition| c.log_start(&topic, partition)), [6, 0]);
    assert_eq!(c.fetch_from(&topic, 0, 6).len(), 4);
    wait_for(|| broker.segment_bytes(&topic, 0) <= 4 * one.len() as u64);

    c.change_setting(&topic, "retention.bytes", "0");
    wait_for(|| [0, 1].map(|partition| c.log_start(&topic, partition)) == [10, 3]);
}

#[test]
fn wrong_record_times_neither_hasten_nor_block_deletion() {
    let Some(broker) = own_broker("") else { return };
    let mut c = broker.connect();
    let rules = [&[][..], &[APPEND_TIME], &[APPEND_TIME, BY_TIMESTAMP]];
    let mut topics = Vec::new();
    for (index, rule) in rules.into_iter().enumerate() {
        let topic =
            c.create_topic(&format!("t{index}"), 1, &[rule, &[HOUR, TINY_SEGMENTS]].concat());
        for time in WRONG_TIMES {
            c.produce(&topic, 0, dated(&[time]));
        }
        c.produce(&topic, 0, dated(&[i64::MAX, 0, i64::MAX - 1, 1]));
        topics.push(topic);
    }
    c.await_cleanup();
    for topic in &topics {
        assert_eq!(c.fetch_all(topic, 0).len(), 8);
        c.change_setting(topic, BRIEF.0, BRIEF.1);
    }
    wait_for(|| topics.iter().all(|topic| c.log_start(topic, 0) == 8));
}

#[test]
fn by_timestamp_a_segment_is_as_old_as_its_latest_record() {
    let Some(broker) = own_broker("") else { return };
    let mut c = broker.connect();
    let topic = c.create_topic("t", 2, &[HOUR, BY_TIMESTAMP, TINY_SEGMENTS]);
    let old = now_ms() - 7_200_000;
    for times in [[0, old], [old, old], [now_ms(), old], [old, old]] {
        c.produce(&topic, 0, dated(&times));
    }
    // As in Kafka, records without a time go by their arrival.
    c.produce(&topic, 1, dated(&[-1]));
    wait_for(|| c.log_start(&topic, 0) >= 4);
    c.await_cleanup();
    assert_eq!([0, 1].map(|partition| c.log_start(&topic, partition)), [4, 0]);
}

#[test]
fn compact_and_delete_does_both() {
    let Some(broker) = own_broker("") else { return };
    let mut c = broker.connect();
    let settings = [("cleanup.policy", "compact,delete"), ("segment.ms", "100"), HOUR];
    let topic = c.create_topic("t", 1, &settings);
    c.produce(&topic, 0, pairs("a=1 b=1 a=2"));
    wait_for(|| c.listing(&topic, 0) == "1:b=1 2:a=2");
    c.change_setting(&topic, BRIEF.0, BRIEF.1);
    wait_for(|| c.log_start(&topic, 0) == 3 && broker.segment_bytes(&topic, 0) == 0);
}
