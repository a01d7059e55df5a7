//! Writing and reading records.

use kafka_protocol::messages::offset_for_leader_epoch_request::*;
use kafka_protocol::protocol::Encodable;
use weirlog::record::{Builder, Codec, crc32c};

use crate::side::*;
use crate::transactions;

/// Times are fixed, so that both brokers hold the same bytes.
const TIME: i64 = 1_700_000_000_000;
const KEPT: (&str, &str) = ("retention.ms", "-1");
// Positions in a batch.
const MAGIC: usize = 16;
const CRC: usize = 17;
const ATTRIBUTES: usize = 21;
const RECORD_COUNT: usize = 57;

fn stamped(mut builder: Builder, times: &[i64]) -> Bytes {
    for time in times {
        builder.push(TIME + time, None, Some(b"value"), &[]);
    }
    builder.finish()
}

fn plain(times: &[i64]) -> Bytes {
    stamped(Builder::new(Codec::None), times)
}

fn patched(position: usize, bytes: &[u8]) -> Bytes {
    let mut batch = plain(&[0, 1]).to_vec();
    batch[position..][..bytes.len()].copy_from_slice(bytes);
    if position != CRC {
        let crc = crc32c(&batch[ATTRIBUTES..]);
        batch[CRC..ATTRIBUTES].copy_from_slice(&crc.to_be_bytes());
    }
    batch.into()
}

/// Partition 0 holds offsets 0 to 4 in two batches, and partition 1 is empty.
pub fn filled_topic(s: &mut Side) -> Topic {
    let topic = s.topic("t", &[KEPT]);
    s.setup.produce(&topic, 0, plain(&[10, 30, 20]));
    s.setup.produce(&topic, 0, plain(&[50, 40]));
    topic
}

pub fn produce(s: &mut Side) {
    let topic = s.topic("t", &[KEPT, ("max.message.bytes", "500")]);
    let to = |topic: &Topic, partition, batch| produce_request(topic, &[(partition, batch)]);
    let good = to(&topic, 0, plain(&[0, 1]));
    if s.version < 3 {
        return produce_of_old(s, &good);
    }
    let producer = s.setup.call(4, &new!(InitProducerIdRequest, transactional_id = None));
    let sequenced = |epoch, sequence| {
        let mut builder = Builder::new(Codec::None);
        builder.producer(producer.producer_id.0, epoch, sequence);
        stamped(builder, &[0, 1])
    };
    for (case, batch) in [
        ("good", plain(&[0, 1])),
        ("gzip", stamped(Builder::new(Codec::Gzip), &[0])),
        ("zstd", stamped(Builder::new(Codec::Zstd), &[0])),
        ("first of a producer", sequenced(1, 0)),
        ("repeated", sequenced(1, 0)),
        ("sequence gap", sequenced(1, 9)),
        ("old epoch", sequenced(0, 2)),
        ("too large", plain(&[0; 100])),
        ("no bytes", Bytes::new()),
        ("cut short", plain(&[0, 1]).slice(..70)),
        ("two batches", [plain(&[0]), plain(&[1])].concat().into()),
        ("wrong checksum", patched(CRC, &[0; 4])),
        ("wrong count", patched(RECORD_COUNT, &3_i32.to_be_bytes())),
        ("old format", patched(MAGIC, &[1])),
        ("control batch", patched(ATTRIBUTES, &[0, 0x20])),
        ("unknown codec", patched(ATTRIBUTES, &[0, 7])),
    ] {
        s.ask(case, &to(&topic, 0, batch));
    }
    s.ask("acks 1", &with!(good, acks = 1));
    s.ask("acks 2", &with!(good, acks = 2));
    s.ask("no topics", &with!(good, topic_data = vec![]));
    s.ask("missing topic", &to(&s.missing_topic(), 0, plain(&[0])));
    s.ask("missing partition", &produce_request(&topic, &[(1, plain(&[0])), (2, plain(&[0]))]));
    s.ask("far future", &to(&topic, 1, plain(&[TIME])));
    let compacted = s.topic("compacted", &[("cleanup.policy", "compact")]);
    s.ask("no key", &to(&compacted, 0, plain(&[0])));
    let restamped = s.topic("restamped", &[("message.timestamp.type", "LogAppendTime")]);
    s.ask("append time", &to(&restamped, 0, plain(&[0])));
    transactions::produce(s);
}

/// Versions 0 to 2 are advertised but not served. They are version 3 without its first field.
fn produce_of_old(s: &mut Side, request: &ProduceRequest) {
    let mut frame = request_frame(3, 1, None, request);
    let body = frame.len() - request.compute_size(3).unwrap();
    frame.drain(body..body + 2);
    frame[2..4].copy_from_slice(&s.version.to_be_bytes());
    let mut connection = s.connect();
    connection.send_frame(&frame);
    s.note::<ProduceRequest>("old version", &connection.read_frame());
}

pub fn fetch(s: &mut Side) {
    let topic = filled_topic(s);
    let all = fetch_request(&topic, &[(0, 0), (1, 0)]);
    s.ask("all", &all);
    for (case, position) in [
        ("inside a batch", (0, 4)),
        ("at the end", (0, 5)),
        ("past the end", (0, 6)),
        ("negative offset", (0, -1)),
        ("missing partition", (2, 0)),
    ] {
        s.ask(case, &fetch_request(&topic, &[position]));
    }
    s.ask("missing topic", &fetch_request(&s.missing_topic(), &[(0, 0)]));
    s.ask("no topics", &with!(all, topics = vec![]));
    s.ask("one byte", &with!(all, max_bytes = 1));
    s.ask("committed", &with!(all, isolation_level = 1));
    s.ask("short wait", &with!(all, min_bytes = 1 << 20, max_wait_ms = 1));
    for (case, current, last) in [("same epoch", 0, 0), ("newer epoch", 1, -1), ("diverged", 0, 1)]
    {
        let mut request = fetch_request(&topic, &[(0, 3)]);
        let partition = &mut request.topics[0].partitions[0];
        (partition.current_leader_epoch, partition.last_fetched_epoch) = (current, last);
        s.ask(case, &request);
    }
    if s.version >= 7 {
        s.ask("unknown session", &with!(all, session_id = 12345, session_epoch = 1));
        let mut connection = s.connect();
        let opened = connection.call(s.version, &with!(all, session_epoch = 0));
        s.note::<FetchRequest>("new session", &opened);
        let next = with!(fetch_request(&topic, &[(0, 5)]), session_id = opened.session_id);
        for (case, epoch) in [("nothing new", 1), ("wrong session epoch", 5)] {
            let response = connection.call(s.version, &with!(next, session_epoch = epoch));
            s.note::<FetchRequest>(case, &response);
        }
        s.ask("session of another connection", &with!(next, session_epoch = 2));
    }
    transactions::fetch(s);
}

pub fn list_offsets(s: &mut Side) {
    let topic = filled_topic(s);
    for time in [-1, -2, -3, -4, -5, -6, -7, 0, TIME + 15, TIME + 45, TIME + 51] {
        s.ask(&format!("time {time}"), &list_offsets_request(&topic, &[(0, time), (1, time)]));
    }
    let mut latest = list_offsets_request(&topic, &[(0, LATEST)]);
    s.ask("committed", &with!(latest, isolation_level = 1));
    s.ask("missing topic", &list_offsets_request(&s.missing_topic(), &[(0, LATEST)]));
    s.ask("missing partition", &list_offsets_request(&topic, &[(2, LATEST)]));
    s.ask("twice", &list_offsets_request(&topic, &[(0, LATEST), (0, EARLIEST)]));
    latest.topics[0].partitions[0].current_leader_epoch = 1;
    s.ask("newer epoch", &latest);
    transactions::list_offsets(s);
}

pub fn delete_records(s: &mut Side) {
    let topic = filled_topic(s);
    let cut = |cuts: &[(i32, i64)]| delete_records_request(&topic, cuts);
    for (case, cuts) in [
        ("nothing", &[(0, 0), (1, 0)][..]),
        ("inside a batch", &[(0, 1)]),
        ("backwards", &[(0, 0)]),
        ("past the end", &[(0, 6), (1, 1)]),
        ("negative offset", &[(0, -2)]),
        ("missing partition", &[(0, 2), (2, 0), (-1, 0)]),
        ("twice", &[(0, 4), (0, 2)]),
        ("no partitions", &[]),
    ] {
        s.ask(case, &cut(cuts));
    }
    for time in [EARLIEST, -3, 0, TIME + 25] {
        let listed = s.setup.list_offset(&topic, 0, time);
        s.note::<DeleteRecordsRequest>(&format!("then time {time}"), &listed);
    }
    for offset in [1, 2] {
        let fetched = s.setup.fetch(&topic, 0, offset);
        s.note::<DeleteRecordsRequest>(&format!("then a fetch at {offset}"), &fetched);
    }
    s.ask("no timeout", &with!(cut(&[(0, 3)]), timeout_ms = 0));
    s.ask("everything", &cut(&[(0, LATEST), (1, LATEST)]));
    s.ask("no topics", &with!(cut(&[]), topics = vec![]));
    s.ask("missing topic", &delete_records_request(&s.missing_topic(), &[(0, 0)]));
    for (case, policy) in [("compacted", "compact"), ("both", "compact,delete"), ("neither", "")] {
        let topic = s.topic(case, &[("cleanup.policy", policy)]);
        s.ask(case, &delete_records_request(&topic, &[(0, 0), (1, 1)]));
    }
}

pub fn offset_for_leader_epoch(s: &mut Side) {
    let (name, missing) = (filled_topic(s).name, s.missing_topic().name);
    for (case, name, index, current, epoch) in [
        ("current", &name, 0, 0, 0),
        ("empty", &name, 1, -1, 0),
        ("no epoch", &name, 0, -1, -1),
        ("future", &name, 0, -1, 3),
        ("newer epoch", &name, 0, 1, 0),
        ("missing partition", &name, 2, -1, 0),
        ("missing topic", &missing, 0, -1, 0),
    ] {
        let partition = new!(OffsetForLeaderPartition, partition = index, leader_epoch = epoch);
        let partitions = vec![with!(partition, current_leader_epoch = current)];
        let topic = new!(OffsetForLeaderTopic, topic = name.clone(), partitions = partitions);
        s.ask(case, &new!(OffsetForLeaderEpochRequest, topics = vec![topic]));
    }
}

pub fn init_producer_id(s: &mut Side) {
    let plain = new!(InitProducerIdRequest, transactional_id = None);
    s.ask("idempotent", &plain);
    s.ask("again", &with!(plain, producer_id = ProducerId(1), producer_epoch = 0));
    s.ask("id without epoch", &with!(plain, producer_id = ProducerId(1)));
    s.ask("empty transactional id", &with!(plain, transactional_id = Some(text("").into())));
    transactions::init_producer_id(s);
}
