//! Produce: what is stored, and what is refused.

use bytes::Bytes;
use kafka_protocol::messages::ProduceRequest;
use kafka_protocol::messages::produce_response::PartitionProduceResponse;
use weirlog::record::{Builder, Codec, Header};

use crate::batches::*;
use crate::peer::*;

fn outcome(c: &mut Connection, version: i16, request: &ProduceRequest) -> PartitionProduceResponse {
    c.call(version, request).responses.remove(0).partition_responses.remove(0)
}

#[track_caller]
fn refusal(c: &mut Connection, version: i16, request: &ProduceRequest) -> Option<ResponseError> {
    let outcome = outcome(c, version, request);
    assert!(
        outcome.error_code == 0 || (outcome.base_offset, outcome.log_append_time_ms) == (-1, -1)
    );
    error(outcome.error_code)
}

#[test]
fn a_batch_is_acknowledged_at_every_version() {
    let (peer, mut c) = Peer::start();
    let topic = peer.topic(2);
    let mut end = 0;
    for version in versions::<ProduceRequest>() {
        for acks in [1, -1] {
            let request = produce_request(&topic, &[(1, batch(&["a", "b"]))]).with_acks(acks);
            let response = c.call(version, &request);
            let [echo] = &response.responses[..] else { panic!("{response:?}") };
            assert!(if version >= 13 {
                echo.topic_id == topic.id
            } else {
                echo.name == topic.name
            });
            let expected = PartitionProduceResponse::default()
                .with_index(1)
                .with_base_offset(end)
                .with_log_start_offset(if version >= 5 { 0 } else { -1 });
            assert_eq!(echo.partition_responses, [expected], "v{version}");
            end += 2;
        }
    }
    assert_eq!((c.end_offset(&topic, 0), c.fetch_all(&topic, 1).len() as i64), (0, end));
}

#[test]
fn a_batch_comes_back_byte_for_byte_but_for_its_offset_and_epoch() {
    let (peer, mut c) = Peer::start();
    let topic = peer.topic(1);
    let epoch = c.leader_epoch(&topic);
    for codec in CODECS {
        let mut builder = Builder::new(codec);
        builder.push(now_ms(), Some(b"key"), None, &[(b"h", Some(b"1")), (b"h", None)]);
        builder.push(now_ms() - 5, None, Some(b""), &[]);
        builder.push(now_ms(), Some(b""), Some(&[0xfe; 70_000]), &[]);
        let sent = patched(&builder.finish(), LEADER_EPOCH, &77i32.to_be_bytes());
        let offset = c.produce(&topic, 0, sent.clone());
        let expected = patched(&sent, BASE_OFFSET, &offset.to_be_bytes());
        let expected = patched(&expected, LEADER_EPOCH, &epoch.to_be_bytes());
        assert!(c.fetch(&topic, 0, offset).records == Some(expected), "{codec}");
    }
}

#[test]
fn snappy_may_be_raw_or_framed() {
    let (peer, mut c) = Peer::start();
    let topic = peer.topic(1);
    let plain = batch(&["a", "b"]);
    let raw = snap::raw::Encoder::new().compress_vec(&plain[RECORDS..]).unwrap();
    let framed =
        [b"\x82SNAPPY\0\0\0\0\x01\0\0\0\x01", &(raw.len() as i32).to_be_bytes()[..], &raw].concat();
    for payload in [raw, framed] {
        c.produce(&topic, 0, with_payload(&plain, Codec::Snappy, &payload));
    }
    assert_eq!(texts(c.fetch_all(&topic, 0)), ["a", "b", "a", "b"]);
}

#[test]
fn each_partition_of_a_request_has_its_own_outcome() {
    let (peer, mut c) = Peer::start();
    let (first, second, missing) = (peer.topic(3), peer.topic(1), peer.missing_topic());
    for (end, version) in (0..).zip(versions::<ProduceRequest>()) {
        let mut request =
            produce_request(&first, &[2, 3, 0, -1, 1].map(|index| (index, batch(&["a"]))));
        for topic in [&missing, &second] {
            request.topic_data.extend(produce_request(topic, &[(0, batch(&["b"]))]).topic_data);
        }
        let response = c.call(version, &request);
        let find = |topic: &Topic, index| {
            let echoes = response
                .responses
                .iter()
                .filter(|t| t.name == topic.name || t.topic_id == topic.id);
            let p = echoes.flat_map(|t| &t.partition_responses).find(|p| p.index == index).unwrap();
            (error(p.error_code), p.base_offset)
        };
        assert_eq!(
            [find(&first, 0), find(&first, 1), find(&first, 2), find(&second, 0)],
            [(None, end); 4]
        );
        assert_eq!([find(&first, 3), find(&first, -1)], [(Some(UnknownTopicOrPartition), -1); 2]);
        let unknown = if version >= 13 { UnknownTopicId } else { UnknownTopicOrPartition };
        assert_eq!(find(&missing, 0), (Some(unknown), -1));
    }
    assert!(c.describe(&missing.name).partitions.is_empty(), "Produce creates no topic");
}

#[test]
fn acks_must_be_zero_one_or_all() {
    let (peer, mut c) = Peer::start();
    let topic = peer.topic(1);
    for acks in [2, -2] {
        let request = produce_request(&topic, &[(0, batch(&["a"]))]).with_acks(acks);
        assert_eq!(refusal(&mut c, 9, &request), Some(InvalidRequiredAcks));
    }
    assert_eq!(c.end_offset(&topic, 0), 0);
}

#[test]
fn a_request_without_partitions_gets_an_empty_reply() {
    let (peer, mut c) = Peer::start();
    let request = produce_request(&peer.topic(1), &[]);
    assert!(c.call(9, &request).responses.iter().all(|t| t.partition_responses.is_empty()));
    assert!(c.call(9, &request.with_topic_data(vec![])).responses.is_empty());
}

fn faulty_batches(codec: Codec) -> Vec<(&'static str, Bytes, ResponseError)> {
    let good = compressed(codec, &["a", "b"]);
    let int = |position, value: i32| patched(&good, position, &value.to_be_bytes());
    let counted = |count: i32| {
        patched(&int(RECORD_COUNT, count), LAST_OFFSET_DELTA, &(count - 1).to_be_bytes())
    };
    let flagged = |flag: u8| patched(&good, ATTRIBUTES + 1, &[good[ATTRIBUTES + 1] | flag]);
    let mut flipped = good.to_vec();
    flipped[CRC] ^= 1;
    vec![
        ("no bytes", Bytes::new(), InvalidRecord),
        ("cut short", good.slice(..good.len() - 1), InvalidRecord),
        ("two batches", [&good[..], &good[..]].concat().into(), InvalidRecord),
        ("wrong checksum", flipped.into(), CorruptMessage),
        ("tiny length", int(LENGTH, 5), CorruptMessage),
        ("old format", patched(&good, MAGIC, &[1]), InvalidRecord),
        ("future format", patched(&good, MAGIC, &[3]), CorruptMessage),
        ("base offset", patched(&good, BASE_OFFSET, &5i64.to_be_bytes()), InvalidRecord),
        ("control batch", flagged(0x20), InvalidRecord),
        ("wrong last offset", int(LAST_OFFSET_DELTA, 5), InvalidRecord),
        ("no records", counted(0), InvalidRecord),
        ("too few records", counted(3), InvalidRecord),
        ("too many records", counted(1), InvalidRecord),
    ]
}

#[test]
fn a_faulty_batch_is_refused_in_every_codec() {
    let (peer, mut c) = Peer::start();
    let topic = peer.topic(1);
    let mut surprises = Vec::new();
    for codec in CODECS {
        for (fault, batch, expected) in faulty_batches(codec) {
            for version in [7, 8, 13] {
                let answer =
                    refusal(&mut c, version, &produce_request(&topic, &[(0, batch.clone())]));
                if answer != Some(expected) {
                    surprises.push(format!("{fault}, {codec}, v{version}: {answer:?}"));
                }
            }
        }
    }
    assert!(surprises.is_empty(), "{surprises:#?}");
    assert_eq!(c.produce(&topic, 0, batch(&["good"])), 0);
}

#[test]
fn undecodable_payloads_and_stray_transactions_are_refused() {
    let (peer, mut c) = Peer::start();
    let topic = peer.topic(1);
    let good = batch(&["a"]);
    let transactional = patched(&Producer::new(&mut c).batch(0, 1), ATTRIBUTES + 1, &[0x10]);
    let answer = refusal(&mut c, 9, &produce_request(&topic, &[(0, transactional)]));
    assert_eq!(answer, Some(TransactionalIdAuthorizationFailed));

    let mut batches = vec![patched(&good, ATTRIBUTES + 1, &[7])];
    batches.extend(CODECS.map(|codec| with_payload(&good, codec, b"\x05 not what it claims")));
    // Kafka has no settled code for these: most are its UNKNOWN_SERVER_ERROR.
    for batch in batches {
        let request = produce_request(&topic, &[(0, batch)]);
        assert!(refusal(&mut c, 9, &request).is_some(), "{request:?}");
    }
    assert_eq!(c.end_offset(&topic, 0), 0);
}

/// Kafka never answers this.
#[test]
fn null_records_are_refused() {
    let Some(broker) = own_broker("") else { return };
    let mut c = broker.connect();
    let mut request = produce_request(&c.create_topic("t", 1, &[]), &[(0, Bytes::new())]);
    request.topic_data[0].partition_data[0].records = None;
    assert_eq!(refusal(&mut c, 9, &request), Some(InvalidRecord));
}

#[test]
fn zstd_needs_version_seven() {
    let (peer, mut c) = Peer::start();
    let request = produce_request(&peer.topic(1), &[(0, compressed(Codec::Zstd, &["a"]))]);
    assert_eq!(refusal(&mut c, 6, &request), Some(UnsupportedCompressionType));
    assert_eq!(refusal(&mut c, 7, &request), None);
}

#[test]
fn the_size_limit_applies_to_the_batch_as_sent() {
    let (peer, mut c) = Peer::start();
    let fits = batch(&["x".repeat(500)]);
    let topic = peer.topic_with(1, &[("max.message.bytes", &fits.len().to_string())]);
    let mut send =
        |topic: &Topic, batch| refusal(&mut c, 9, &produce_request(topic, &[(0, batch)]));
    assert_eq!(send(&topic, fits), None);
    assert_eq!(send(&topic, batch(&["x".repeat(501)])), Some(MessageTooLarge));
    assert_eq!(send(&topic, compressed(Codec::Gzip, &[&"x".repeat(50_000)])), None);
    assert_eq!(send(&peer.topic(1), batch(&["x".repeat(1_100_000)])), Some(MessageTooLarge));
}

#[test]
fn a_compacted_topic_names_the_record_without_a_key() {
    let (peer, mut c) = Peer::start();
    let topic = peer.topic_with(1, &[("cleanup.policy", "compact")]);
    for codec in CODECS {
        let mut builder = Builder::new(codec);
        builder.push(now_ms(), Some(b""), None, &[]);
        builder.push(now_ms(), None, Some(b"keyless"), &[]);
        let request = produce_request(&topic, &[(0, builder.finish())]);
        assert_eq!(refusal(&mut c, 7, &request), Some(InvalidRecord));
        let outcome = outcome(&mut c, 8, &request);
        assert_eq!(outcome.record_errors.iter().map(|e| e.batch_index).collect::<Vec<_>>(), [1]);
        assert!(outcome.error_message.is_some());
    }
    assert_eq!(c.end_offset(&topic, 0), 0);
}

#[test]
fn every_record_at_fault_is_named_and_a_bad_timestamp_decides_the_code() {
    let (peer, mut c) = Peer::start();
    let rules = [("cleanup.policy", "compact"), ("message.timestamp.before.max.ms", "3600000")];
    let topic = peer.topic_with(1, &rules);
    for codec in CODECS {
        for (third_time, expected, named) in
            [(now_ms(), InvalidRecord, &[0, 3][..]), (1, InvalidTimestamp, &[0, 2, 3])]
        {
            let mut builder = Builder::new(codec);
            builder.push(now_ms(), None, Some(b"keyless"), &[]);
            builder.push(now_ms(), Some(b"good"), None, &[]);
            builder.push(third_time, Some(b"third"), None, &[]);
            builder.push(1, None, Some(b"keyless and old"), &[]);
            let outcome = outcome(&mut c, 9, &produce_request(&topic, &[(0, builder.finish())]));
            assert_eq!(error(outcome.error_code), Some(expected));
            assert_eq!(Vec::from_iter(outcome.record_errors.iter().map(|e| e.batch_index)), named);
        }
    }
    assert_eq!(c.end_offset(&topic, 0), 0);
}

#[test]
fn a_refusal_grows_no_faster_than_its_compressed_batch() {
    let Some(broker) = own_broker("") else { return };
    let mut c = broker.connect();
    let topic = c.create_topic("t", 1, &[("cleanup.policy", "compact")]);
    let batch = compressed(Codec::Zstd, &[""; 20_000]);
    let limit = batch.len() / 4;
    let outcome = outcome(&mut c, 9, &produce_request(&topic, &[(0, batch)]));
    assert_eq!((outcome.record_errors.len(), limit < 20_000), (limit, true));
}

#[test]
fn a_false_max_timestamp_is_recomputed() {
    let (peer, mut c) = Peer::start();
    let topic = peer.topic(1);
    let mut time = now_ms();
    for codec in CODECS {
        for claimed in [-1, time + 9_000] {
            time += 100;
            let sent = patched(
                &timed(codec, &[time - 2, time, time - 1]),
                MAX_TIMESTAMP,
                &claimed.to_be_bytes(),
            );
            let offset = c.produce(&topic, 0, sent);
            let stored = c.fetch(&topic, 0, offset).records.unwrap();
            assert_eq!(
                (Header::parse(&stored).unwrap().max_timestamp(), records_in(&stored).len()),
                (time, 3)
            );
            assert_eq!(c.list_offset(&topic, 0, time).offset, offset + 1);
        }
    }
}

#[test]
fn timestamps_are_limited_by_the_topics_settings() {
    let (peer, mut c) = Peer::start();
    let limits = [
        ("message.timestamp.before.max.ms", "600000"),
        ("message.timestamp.after.max.ms", "600000"),
    ];
    let topic = peer.topic_with(1, &limits);
    let now = now_ms();
    for (time, expected) in [
        (now - 3_000_000, Some(InvalidTimestamp)),
        (now + 3_000_000, Some(InvalidTimestamp)),
        (now + 1, None),
        (-1, None),
    ] {
        let request = produce_request(&topic, &[(0, timed(Codec::None, &[now, time]))]);
        assert_eq!(refusal(&mut c, 9, &request), expected, "{time}");
    }
}

#[test]
fn by_default_any_timestamp_is_kept_as_sent() {
    let Some(broker) = own_broker("") else { return };
    let mut c = broker.connect();
    let topic = c.create_topic("t", 1, &[]);
    let times = [0, -1, 4_102_444_800_000, now_ms() * 1_000_000];
    for time in times {
        c.produce(&topic, 0, timed(Codec::None, &[time]));
    }
    assert_eq!(c.fetch_all(&topic, 0).iter().map(|r| r.timestamp).collect::<Vec<_>>(), times);
}

#[test]
fn log_append_time_replaces_the_producers_time() {
    let (peer, mut c) = Peer::start();
    let topic =
        peer.topic_with(CODECS.len() as i32, &[("message.timestamp.type", "LogAppendTime")]);
    for (partition, codec) in (0..).zip(CODECS) {
        let before = now_ms();
        let time = c.try_produce(&topic, partition, timed(codec, &[5, 9])).log_append_time_ms;
        assert!((before..=now_ms()).contains(&time), "{time}");
        let stored = c.fetch(&topic, partition, 0).records.unwrap();
        assert_eq!(stored[ATTRIBUTES + 1] & 0x08, 0x08);
        assert_eq!(records_in(&stored).iter().map(|r| r.timestamp).collect::<Vec<_>>(), [time; 2]);
        for query in [7, time, -3] {
            let found = c.list_offset(&topic, partition, query);
            assert_eq!((found.offset, found.timestamp), (0, time), "{codec} {query}");
        }
    }
}
