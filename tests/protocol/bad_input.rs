//! Hostile bytes get an error code or a closed connection, while others are served and memory
//! stays bounded. These tests need a broker of their own, and never run against Kafka.

use std::io::{self, Read, Write};

use bytes::Bytes;
use kafka_protocol::messages::*;
use weirlog::record::Codec;

use crate::batches::*;
use crate::cluster::api_versions_request;
use crate::delete_and_grow::{grow_request, growth};
use crate::peer::*;

const MIB: usize = 1 << 20;
/// The default of `limits.memory`, and an allowance for the process itself.
const PEAK_RSS_MAX: usize = (256 + 64) * MIB;

/// A broker, and a well-behaved client that connected before the trouble began.
struct Target {
    broker: Broker,
    bystander: Connection,
    topic: Topic,
}

impl Target {
    fn start() -> Option<Target> {
        let broker = own_broker("")?;
        let mut bystander = broker.connect();
        let topic = bystander.create_topic("bystander", 2, &[]);
        Some(Target { broker, bystander, topic })
    }

    #[track_caller]
    fn assert_unharmed(&mut self) {
        for partition in 0..2 {
            let offset = self.bystander.produce(&self.topic, partition, batch(&["fine"]));
            assert_eq!(
                values(&self.bystander.fetch(&self.topic, partition, offset).records),
                ["fine"]
            );
        }
        let peak = self.broker.peak_rss();
        assert!(peak < PEAK_RSS_MAX, "the broker held {} MiB", peak / MIB);
    }

    #[track_caller]
    fn assert_closes_on(&self, frame: &[u8]) {
        let mut c = self.broker.connect();
        c.send_frame(frame);
        assert!(c.closes(), "{:?} was answered", &frame[..frame.len().min(80)]);
    }
}

/// A well-formed frame for each API, in the old encoding and the flexible one.
fn valid_frames() -> Vec<Vec<u8>> {
    let topic = Topic::named("target");
    let create = CreateTopicsRequest::default().with_topics(vec![new_topic(
        "target",
        1,
        &[("retention.ms", "1")],
    )]);
    let asked = offset_for_leader_epoch_request::OffsetForLeaderTopic::default()
        .with_topic(topic.name.clone())
        .with_partitions(vec![Default::default()]);
    let epochs = OffsetForLeaderEpochRequest::default().with_topics(vec![asked]);
    let pages = DescribeTopicPartitionsRequest::default().with_topics(vec![Default::default()]);
    let mut frames = Vec::new();
    macro_rules! add {
        ($($versions:expr => $request:expr,)*) => {
            $(frames.extend($versions.map(|version| request_frame(version, 1, Some("c"), &$request)));)*
        };
    }
    add! {
        [2, 7] => create,
        [3, 9, 13] => produce_request(&topic, &[(0, batch(&["a"]))]),
        [4, 12, 18] => fetch_request(&topic, &[(0, 0)]),
        [1, 11] => list_offsets_request(&topic, &[(0, LATEST)]),
        [4, 13] => metadata_request(&["target"]),
        [3, 5] => api_versions_request(),
        [0, 5] => Producer::request(),
        [2, 4] => epochs,
        [0, 3] => grow_request(vec![growth(&topic, 2, Some(&[&[1]]))]),
        [1, 5] => delete_request(vec![topic_name("other")]),
        [2] => DescribeClusterRequest::default(),
        [0, 2] => election_request(&[(&topic, &[0])]),
        [2] => quorum_request(&[(METADATA_LOG, &[0])]),
        [0] => pages,
    }
    frames
}

#[test]
fn an_impossible_length_or_another_protocol_closes_the_connection() {
    let Some(mut target) = Target::start() else { return };
    let lengths =
        [0, -1, i32::MIN, i32::MAX, 100 * MIB as i32 + 1].map(|n| n.to_be_bytes().to_vec());
    let strangers =
        [&b"GET / HTTP/1.1\r\n\r\n"[..], b"\x16\x03\x01\x02\x00\x01\x00\x01\xfc\x03\x03"];
    for start in lengths.into_iter().chain(strangers.map(Vec::from)) {
        let mut c = target.broker.connect();
        c.send_bytes(&start);
        assert!(c.closes(), "{start:?}");
    }
    target.assert_unharmed();
}

#[test]
fn a_frame_that_ends_before_its_request_does_closes_the_connection() {
    let Some(mut target) = Target::start() else { return };
    for frame in valid_frames() {
        (0..frame.len()).for_each(|length| target.assert_closes_on(&frame[..length]));
    }
    target.assert_unharmed();
}

#[test]
fn a_frame_that_never_ends_is_dropped_with_its_connection() {
    let Some(mut target) = Target::start() else { return };
    let frame = request_frame(9, 1, None, &produce_request(&target.topic, &[(0, batch(&["a"]))]));
    let whole = [&(frame.len() as i32).to_be_bytes()[..], &frame].concat();
    for length in [1, 4, 7, whole.len() - 1] {
        let mut c = target.broker.connect();
        c.send_bytes(&whole[..length]);
        c.finish_sending();
        assert!(c.closes());
    }
    assert_eq!(target.bystander.end_offset(&target.topic, 0), 0);
    target.assert_unharmed();
}

#[test]
fn clients_that_announce_large_frames_and_stall_starve_nobody() {
    let Some(mut target) = Target::start() else { return };
    let frame = request_frame(9, 1, None, &produce_request(&target.topic, &[(0, batch(&["a"]))]));
    let mut stalled: Vec<_> = (0..40).map(|_| target.broker.connect()).collect();
    for c in &mut stalled {
        c.send_bytes(&[&(90 * MIB as i32).to_be_bytes()[..], &frame].concat());
    }
    target.assert_unharmed();
    target.bystander.produce(&target.topic, 0, batch(&["x".repeat(900_000)]));
}

#[test]
fn a_client_that_fills_the_memory_and_trickles_on_is_dropped() {
    let Some(broker) = own_broker("[limits]\nmemory = \"16MiB\"") else { return };
    let (mut bystander, mut hog) = (broker.connect(), broker.connect());
    let topic = bystander.create_topic("t", 1, &[]);
    hog.send_bytes(&[&(90 * MIB as i32).to_be_bytes()[..], &vec![0; 9 * MIB]].concat());
    wait_for(|| broker.status()["process"]["request_bytes"].as_u64() > Some(9 * MIB as u64));
    bystander.send(9, &produce_request(&topic, &[(0, batch(&["x".repeat(900_000)]))]));
    wait_for(|| {
        hog.send_bytes(&[0]);
        bystander.has_input()
    });
    assert_eq!(
        bystander.receive::<ProduceRequest>().responses[0].partition_responses[0].error_code,
        0
    );
    assert!(hog.closes());
}

#[test]
fn fetch_sessions_cannot_grow_without_bound() {
    let Some(broker) = own_broker("[limits]\nmemory = \"16MiB\"") else { return };
    let (mut c, topic) = (broker.connect(), Topic::named("t"));
    let opened = c.call(12, &fetch_request(&topic, &[(0, 0)]).with_session_epoch(0));
    let positions: Vec<_> = (0..20_000).map(|partition| (partition, 0)).collect();
    let grow = fetch_request(&topic, &positions).with_session_id(opened.session_id);
    assert_eq!(
        error(c.call(12, &grow.with_session_epoch(1)).error_code),
        Some(FetchSessionIdNotFound)
    );
    c.send(12, &fetch_request(&Topic::named(&"x".repeat(250)), &[(0, 0)]));
    assert!(c.closes());
}

#[test]
fn no_mutation_of_a_valid_request_harms_the_broker() {
    let Some(mut target) = Target::start() else { return };
    let mut random = fastrand::Rng::with_seed(3);
    let counts: [&[u8]; 4] =
        [b"\x7f\xff\xff\xff", b"\xff\xff\xff\xfe", b"\xff\xff\xff\xff\x07", b"\0"];
    for frame in valid_frames() {
        for _ in 0..60 {
            let mut frame = frame.clone();
            let noise = [random.u8(..), random.u8(..)];
            let patch = if random.bool() { counts[random.usize(..counts.len())] } else { &noise };
            // Past the key and version, so that the body is really decoded.
            let position = random.usize(8..frame.len());
            frame[position..].iter_mut().zip(patch).for_each(|(byte, new)| *byte = *new);
            let mut c = target.broker.connect();
            c.send_frame(&frame);
            c.finish_sending();
            // A mutated Fetch may rightly wait for days.
            if frame[..2] != [0, 1] {
                c.read_frame();
            }
        }
    }
    target.assert_unharmed();
}

#[test]
fn a_false_array_count_closes_the_connection_even_with_padding_behind_it() {
    let Some(mut target) = Target::start() else { return };
    // Each ends with the count of its empty topic list, and then `after` bytes.
    let frames = [
        (request_frame(3, 1, None, &ProduceRequest::default().with_acks(1)), 0),
        (request_frame(4, 1, None, &FetchRequest::default()), 0),
        (request_frame(1, 1, None, &MetadataRequest::default()), 0),
        (request_frame(1, 1, None, &ListOffsetsRequest::default()), 0),
        (request_frame(2, 1, None, &CreateTopicsRequest::default()), 5),
    ];
    for (frame, after) in frames {
        let head = &frame[..frame.len() - after - 4];
        for (count, padding) in
            [(i32::MAX, 0), (-2, 0), (900_000, 900_000), (40_000_000, 40_000_000)]
        {
            target.assert_closes_on(&[head, &count.to_be_bytes(), &vec![0; padding]].concat());
        }
    }
    target.assert_unharmed();
}

#[test]
fn a_small_request_cannot_multiply_a_large_topic() {
    let Some(mut target) = Target::start() else { return };
    let mut c = target.broker.connect();
    let topic = c.create_topic("w", 5000, &[]);
    c.produce(&topic, 0, batch(&["x".repeat(900_000)]));
    assert_eq!(c.call(12, &metadata_request(&["w"; 20_000])).topics.len(), 1);
    let response = c.call(12, &fetch_request(&topic, &[(0, 0); 10_000]).with_max_bytes(i32::MAX));
    assert_eq!(crate::fetch::partitions(response).len(), 1);
    target.assert_unharmed();
}

#[test]
fn clients_that_never_read_their_replies_starve_nobody() {
    let Some(mut target) = Target::start() else { return };
    let topic = target.bystander.create_topic("wide", 5000, &[]);
    target.bystander.produce(&topic, 0, batch(&["x".repeat(900_000)]));
    let mut deaf: Vec<_> = (0..4).map(|_| target.broker.connect()).collect();
    for c in &mut deaf {
        for _ in 0..200 {
            c.send(12, &fetch_request(&topic, &[(0, 0)]));
            c.send(12, &metadata_request(&["wide"]));
        }
        wait_for(|| c.has_input());
    }
    target.assert_unharmed();
}

/// One record whose value is `size` zero bytes, compressed without ever being held in memory.
fn bomb(codec: Codec, size: usize) -> Bytes {
    // Zigzag varints of five bytes.
    let varint = |n: usize| {
        [0, 7, 14, 21, 28].map(|shift| ((2 * n) >> shift) as u8 & 0x7f | u8::from(shift < 28) << 7)
    };
    let head = [&varint(size + 10)[..], &[0, 0, 0, 1], &varint(size)].concat();
    // The last zero is the count of headers.
    let mut record = head.chain(io::repeat(0).take(size as u64 + 1));
    let mut payload = Vec::new();
    match codec {
        Codec::Gzip => {
            let mut encoder =
                flate2::write::GzEncoder::new(&mut payload, flate2::Compression::fast());
            io::copy(&mut record, &mut encoder).unwrap();
            encoder.finish().unwrap();
        }
        Codec::Lz4 => {
            let mut encoder = lz4_flex::frame::FrameEncoder::new(&mut payload);
            io::copy(&mut record, &mut encoder).unwrap();
            encoder.finish().unwrap();
        }
        Codec::Zstd => zstd::stream::copy_encode(record, &mut payload, 1).unwrap(),
        Codec::Snappy => {
            payload.extend(b"\x82SNAPPY\0\0\0\0\x01\0\0\0\x01");
            let mut block = Vec::new();
            while record.by_ref().take(MIB as u64).read_to_end(&mut block).unwrap() > 0 {
                let packed = snap::raw::Encoder::new().compress_vec(&block).unwrap();
                payload.extend((packed.len() as i32).to_be_bytes());
                payload.write_all(&packed).unwrap();
                block.clear();
            }
        }
        Codec::None => unreachable!("a bomb is compressed"),
    }
    with_payload(&batch(&["a"]), codec, &payload)
}

#[test]
fn compression_bombs_are_refused_in_every_codec() {
    let Some(mut target) = Target::start() else { return };
    // The limit on a batch as sent must not be what stops them.
    let topic = target.bystander.create_topic("bombed", 1, &[("max.message.bytes", "50000000")]);
    for &codec in &CODECS[1..] {
        // Their size is all that is wrong with them.
        target.bystander.produce(&topic, 0, bomb(codec, MIB));
    }
    let mut bombs: Vec<_> = CODECS[1..].iter().map(|&codec| bomb(codec, 400 * MIB)).collect();
    // A raw snappy block that claims 4 GiB, and a zstd frame that asks for a 2 GiB window.
    bombs.push(with_payload(&batch(&["a"]), Codec::Snappy, b"\xff\xff\xff\xff\x0f\0a"));
    bombs.push(with_payload(&batch(&["a"]), Codec::Zstd, b"\x28\xb5\x2f\xfd\x00\xa8\x09\0\0a"));
    for bomb in bombs {
        let mut senders: Vec<_> = (0..4).map(|_| target.broker.connect()).collect();
        for c in &mut senders {
            c.send(9, &produce_request(&topic, &[(0, bomb.clone())]));
        }
        target.assert_unharmed();
        for c in &mut senders {
            let reply = c.try_receive::<ProduceRequest>();
            assert!(reply.is_none_or(|r| r.responses[0].partition_responses[0].error_code != 0));
        }
    }
    assert_eq!(target.bystander.end_offset(&topic, 0), 4);
    target.assert_unharmed();
}
