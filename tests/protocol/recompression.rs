//! A topic's `compression.type` and levels: what is stored, and what is refused.

use bytes::Bytes;
use kafka_protocol::messages::{FetchRequest, ProduceRequest};
use weirlog::record::{self, Builder, Codec, Header};

use crate::batches::*;
use crate::peer::*;

fn setting(codec: Codec) -> (&'static str, &'static str) {
    ("compression.type", if codec == Codec::None { "uncompressed" } else { codec.name() })
}

/// Compresses well, and better with more effort.
fn prose(bytes: usize) -> String {
    let words = ["pump", "valve", "pressure", "ok", "alarm", "line", "celsius", "flow", "motor"];
    let (mut rng, mut text) = (fastrand::Rng::with_seed(1), String::new());
    while text.len() < bytes {
        text += &format!("{} {} ", words[rng.usize(..words.len())], rng.u8(..20));
    }
    text[..bytes].to_owned()
}

/// Produces to partition 0, and fetches the batch back.
#[track_caller]
fn stored(c: &mut Connection, topic: &Topic, batch: Bytes) -> Bytes {
    let offset = c.produce(topic, 0, batch);
    c.fetch(topic, 0, offset).records.unwrap()
}

fn codec_of(batch: &[u8]) -> Codec {
    Header::parse(batch).unwrap().codec().unwrap()
}

/// All that a consumer sees of each record, but for its offset.
fn contents(batch: &[u8]) -> Vec<String> {
    assert!(record::crc_matches(batch));
    let mut records = Vec::new();
    let read = record::for_each_record(batch, |r| {
        let (headers, value) = (Vec::from_iter(r.headers()), r.value.map(record::crc32c));
        records.push(format!("{:?}", (r.timestamp, r.key, value, headers)));
        std::ops::ControlFlow::Continue(())
    });
    read.unwrap();
    records
}

#[test]
fn every_codec_becomes_the_topics_and_nothing_else_changes() {
    let (peer, mut c) = Peer::start();
    let (producer, now) = (Producer::new(&mut c), now_ms());
    for target in CODECS {
        let topic = peer.topic_with(1, &[setting(target)]);
        let cases = CODECS.into_iter().flat_map(|source| [(source, 10), (source, 300_000)]);
        for (sequence, (source, size)) in (0..).step_by(3).zip(cases) {
            let mut builder = Builder::new(source);
            builder.producer(producer.id, producer.epoch, sequence);
            builder.push(now, Some(b"key"), None, &[(b"h", Some(b"1")), (b"h", None)]);
            builder.push(now + 7, None, Some(prose(size).as_bytes()), &[]);
            builder.push(now - 5, Some(b""), Some(b""), &[]);
            let sent = builder.finish();
            let stored = stored(&mut c, &topic, sent.clone());
            assert_eq!((codec_of(&stored), contents(&stored)), (target, contents(&sent)));
            assert_eq!(stored[LAST_OFFSET_DELTA..RECORDS], sent[LAST_OFFSET_DELTA..RECORDS]);
            assert_eq!(stored[ATTRIBUTES..][..2], [0, target as u8], "{source} to {target}");
            assert_eq!(c.produce(&topic, 0, sent), i64::from(sequence), "a retry is known");
        }
    }
}

#[test]
fn a_batch_is_left_alone_if_it_has_the_topics_codec_or_the_topic_has_none() {
    let (peer, mut c) = Peer::start();
    for (codec, level) in [
        (Codec::Gzip, ("compression.gzip.level", "1")),
        (Codec::Lz4, ("compression.lz4.level", "17")),
        (Codec::Zstd, ("compression.zstd.level", "19")),
    ] {
        for kind in [setting(codec), ("compression.type", "producer")] {
            let sent = compressed(codec, &[&prose(50_000)]);
            let stored = stored(&mut c, &peer.topic_with(1, &[kind, level]), sent.clone());
            assert!(stored[CRC..] == sent[CRC..], "{kind:?} {level:?}");
        }
    }
}

#[test]
fn a_higher_level_stores_less_but_lz4_level_nine_is_the_fast_one() {
    let (peer, mut c) = Peer::start();
    let sent = batch(&[prose(60_000)]);
    for (codec, largest_first) in [
        (Codec::Gzip, &["1", "9"][..]),
        (Codec::Lz4, &["9", "3", "17"]),
        (Codec::Zstd, &["-131072", "-5", "3", "22"]),
    ] {
        let name = format!("compression.{codec}.level");
        let size = |level: &&str| {
            let topic = peer.topic_with(1, &[setting(codec), (&name, level)]);
            let stored = stored(&mut c, &topic, sent.clone());
            assert_eq!(contents(&stored), contents(&sent));
            stored.len()
        };
        let sizes = Vec::from_iter(largest_first.iter().map(size));
        assert!(sizes.is_sorted_by(|a, b| a > b), "{codec}: {sizes:?}");
    }
}

#[test]
fn the_size_limit_applies_both_before_and_after() {
    let (peer, mut c) = Peer::start();
    let mut send = |target, limit: usize, batch: &Bytes| {
        let limit = limit.to_string();
        let topic = peer.topic_with(1, &[setting(target), ("max.message.bytes", &limit)]);
        let refusal = error(c.try_produce(&topic, 0, batch.clone()).error_code);
        assert_eq!(c.end_offset(&topic, 0), i64::from(refusal.is_none()));
        refusal
    };
    let text = prose(200_000);
    let (plain, small) = (batch(&[&text]), compressed(Codec::Gzip, &[&text]));
    assert_eq!(send(Codec::Gzip, plain.len() - 1, &plain), Some(MessageTooLarge));
    assert_eq!(send(Codec::None, plain.len(), &small), None);
    assert_eq!(send(Codec::None, plain.len() - 1, &small), Some(MessageTooLarge));
    assert_eq!(send(Codec::Lz4, small.len(), &small), Some(MessageTooLarge));
    assert_eq!(send(Codec::Snappy, small.len(), &small), Some(MessageTooLarge));

    let mut noise = vec![0; 100_000];
    fastrand::Rng::with_seed(1).fill(&mut noise);
    let noise = batch(&[noise]);
    for target in &CODECS[1..] {
        assert_eq!(send(*target, noise.len(), &noise), Some(MessageTooLarge), "{target}");
        assert_eq!(send(*target, noise.len() + 200, &noise), None, "{target}");
    }
}

#[test]
fn a_zstd_topic_takes_and_serves_every_version() {
    let (peer, mut c) = Peer::start();
    let topic = peer.topic_with(1, &[setting(Codec::Zstd)]);
    for version in versions::<ProduceRequest>() {
        for codec in [Codec::Gzip, Codec::Zstd] {
            let request = produce_request(&topic, &[(0, compressed(codec, &["a"]))]);
            let code = c.call(version, &request).responses[0].partition_responses[0].error_code;
            let too_old = codec == Codec::Zstd && version < 7;
            assert_eq!(error(code), too_old.then_some(UnsupportedCompressionType), "v{version}");
        }
    }
    for version in versions::<FetchRequest>() {
        let response = c.call(version, &fetch_request(&topic, &[(0, 0)]));
        let data = &response.responses[0].partitions[0];
        assert_eq!(error(data.error_code), None, "v{version}");
        assert_eq!(codec_of(data.records.as_ref().unwrap()), Codec::Zstd);
    }
}

#[test]
fn the_rules_for_timestamps_hold_as_without_it() {
    let (peer, mut c) = Peer::start();
    let [before, after] = ["message.timestamp.before.max.ms", "message.timestamp.after.max.ms"];
    for (source, target) in [(Codec::None, Codec::Zstd), (Codec::Gzip, Codec::None)] {
        let mut settings = vec![setting(target), (before, "600000"), (after, "600000")];
        let (topic, now) = (peer.topic_with(1, &settings), now_ms());
        for time in [now - 3_000_000, now + 3_000_000] {
            let outcome = c.try_produce(&topic, 0, timed(source, &[now, time]));
            assert_eq!(error(outcome.error_code), Some(InvalidTimestamp));
            assert_eq!(Vec::from_iter(outcome.record_errors.iter().map(|e| e.batch_index)), [1]);
        }
        let sent = patched(&timed(source, &[now, now + 9, -1]), MAX_TIMESTAMP, &[0xff; 8]);
        let kept = stored(&mut c, &topic, sent.clone());
        assert_eq!(Header::parse(&kept).unwrap().max_timestamp(), now + 9);
        assert_eq!(contents(&kept), contents(&sent));

        // The bounds do not apply to times that are replaced.
        settings.push(("message.timestamp.type", "LogAppendTime"));
        let topic = peer.topic_with(1, &settings);
        let time = c.try_produce(&topic, 0, timed(source, &[5, 9])).log_append_time_ms;
        assert!((now..=now_ms()).contains(&time), "{time}");
        let kept = c.fetch(&topic, 0, 0).records.unwrap();
        assert_eq!(kept[ATTRIBUTES + 1], 0x08 | target as u8);
        assert_eq!(Vec::from_iter(records_in(&kept).iter().map(|r| r.timestamp)), [time; 2]);
    }
}

#[test]
fn light_and_heavy_batches_keep_their_order() {
    let (peer, mut c) = Peer::start();
    let topic = peer.topic_with(2, &[setting(Codec::Gzip)]);
    let sent = Vec::from_iter((0..20).map(|n| prose(if n % 2 == 0 { 100_000 + n } else { n })));
    for text in &sent {
        c.send(BY_NAME, &produce_request(&topic, &[0, 1].map(|index| (index, batch(&[text])))));
    }
    for offset in 0..20 {
        let outcomes = c.receive::<ProduceRequest>().responses.remove(0).partition_responses;
        assert_eq!(Vec::from_iter(outcomes.iter().map(|p| p.base_offset)), [offset; 2]);
    }
    assert!([0, 1].into_iter().all(|partition| texts(c.fetch_all(&topic, partition)) == sent));
}

#[test]
fn small_requests_that_expand_greatly_take_little_memory_and_are_counted() {
    let Some(broker) = own_broker("[limits]\nmemory = \"16MiB\"") else { return };
    let mut c = broker.connect();
    let plain = c.create_topic("plain", 2, &[setting(Codec::None)]);
    let packed = c.create_topic("packed", 1, &[setting(Codec::Lz4)]);
    let (bomb, before) = (compressed(Codec::Zstd, &[&"x".repeat(1_000_000)]), broker.peak_rss());
    let batches = Vec::from_iter((0..200).map(|index| (index % 2, bomb.clone())));
    let outcomes = c.call(BY_NAME, &produce_request(&plain, &batches)).responses.remove(0);
    let offsets = outcomes.partition_responses.iter().map(|outcome| outcome.base_offset);
    assert!(offsets.eq((0..200).map(|index| index / 2)));

    let bomb = compressed(Codec::Zstd, &[&"x".repeat(120 << 20)]);
    assert_eq!(error(c.try_produce(&plain, 0, bomb.clone()).error_code), Some(MessageTooLarge));
    assert_eq!(codec_of(&stored(&mut c, &packed, bomb)), Codec::Lz4);
    c.produce(&packed, 0, compressed(Codec::Lz4, &["as it is"]));
    let grown = broker.peak_rss() - before;
    assert!(grown < 90 << 20, "{grown} bytes");
    assert_eq!(broker.status()["counters"]["recompressed_batches"], 201);
}
