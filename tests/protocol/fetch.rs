//! Fetch without a session: positions, limits and waiting.

use bytes::Bytes;
use kafka_protocol::messages::fetch_response::PartitionData;
use kafka_protocol::messages::{FetchRequest, FetchResponse};
use weirlog::record::{self, Codec};

use crate::batches::compressed;
use crate::peer::*;

pub fn partitions(response: FetchResponse) -> Vec<PartitionData> {
    response.responses.into_iter().flat_map(|topic| topic.partitions).collect()
}

pub fn waiting(request: FetchRequest, min_bytes: usize) -> FetchRequest {
    request.with_min_bytes(min_bytes as i32).with_max_wait_ms(FOREVER_MS)
}

fn limited(mut request: FetchRequest, partition_max: usize, response_max: usize) -> FetchRequest {
    for partition in &mut request.topics[0].partitions {
        partition.partition_max_bytes = partition_max as i32;
    }
    request.with_max_bytes(response_max as i32)
}

/// Gives each partition `count` batches of one record, and returns the size of a batch.
fn fill(c: &mut Connection, topic: &Topic, partitions: &[i32], count: usize) -> usize {
    let batch = batch(&["x".repeat(1000)]);
    for &partition in partitions.repeat(count).iter() {
        c.produce(topic, partition, batch.clone());
    }
    batch.len()
}

/// How many whole batches each partition has in the reply.
fn batch_counts(response: FetchResponse) -> Vec<usize> {
    partitions(response)
        .iter()
        .map(|p| record::batches(p.records.as_ref().unwrap()).count())
        .collect()
}

#[test]
fn records_and_watermarks_come_at_every_version_and_isolation_level() {
    let (peer, mut c) = Peer::start();
    let topic = peer.topic(2);
    c.produce(&topic, 1, batch(&["a", "b"]));
    c.produce(&topic, 1, batch(&["c"]));
    for version in versions::<FetchRequest>() {
        for isolation in [0, 1] {
            let request = fetch_request(&topic, &[(1, 0), (0, 0)]).with_isolation_level(isolation);
            let response = c.call(version, &request);
            assert_eq!((response.error_code, response.session_id), (0, 0));
            let [echo] = &response.responses[..] else { panic!("{response:?}") };
            assert!(if version >= 13 {
                echo.topic_id == topic.id
            } else {
                echo.topic == topic.name
            });
            assert_eq!(values(&echo.partitions[0].records), ["a", "b", "c"]);
            let expected = |index, end, records| {
                PartitionData::default()
                    .with_partition_index(index)
                    .with_high_watermark(end)
                    .with_last_stable_offset(end)
                    .with_log_start_offset(if version >= 5 { 0 } else { -1 })
                    .with_aborted_transactions((isolation == 1 && end > 0).then(Vec::new))
                    .with_records(records)
            };
            let mut got = echo.partitions.clone();
            // With no records, a null list and an empty one mean the same.
            got[1].aborted_transactions.take_if(|aborted| isolation == 1 && aborted.is_empty());
            let both = [expected(1, 3, got[0].records.clone()), expected(0, 0, Some(Bytes::new()))];
            assert_eq!(got, both, "v{version}");
        }
    }
}

#[test]
fn a_failed_partition_has_no_watermarks_and_empty_records_and_ends_the_wait() {
    let (peer, mut c) = Peer::start();
    let (topic, missing) = (peer.topic(2), peer.missing_topic());
    c.produce(&topic, 0, batch(&["a"]));
    for version in versions::<FetchRequest>() {
        let unknown = if version >= 13 { UnknownTopicId } else { UnknownTopicOrPartition };
        for (target, position, expected) in [
            (&topic, (0, 2), OffsetOutOfRange),
            (&topic, (0, -1), OffsetOutOfRange),
            (&topic, (0, i64::MAX), OffsetOutOfRange),
            (&topic, (1, 1), OffsetOutOfRange),
            (&topic, (2, 0), UnknownTopicOrPartition),
            (&topic, (-1, 0), UnknownTopicOrPartition),
            (&missing, (0, 0), unknown),
        ] {
            let data =
                &partitions(c.call(version, &waiting(fetch_request(target, &[position]), 1)))[0];
            assert_eq!(
                (data.partition_index, error(data.error_code)),
                (position.0, Some(expected))
            );
            let offsets = [data.high_watermark, data.last_stable_offset, data.log_start_offset];
            assert_eq!(
                (offsets, &data.records),
                ([-1; 3], &Some(Bytes::new())),
                "v{version} {position:?}"
            );
        }
    }
    let one_bad = partitions(c.call(12, &waiting(fetch_request(&topic, &[(0, 1), (1, 9)]), 1)));
    assert_eq!(
        one_bad.iter().map(|p| error(p.error_code)).collect::<Vec<_>>(),
        [None, Some(OffsetOutOfRange)]
    );
}

#[test]
fn an_offset_inside_a_batch_returns_that_whole_batch() {
    let (peer, mut c) = Peer::start();
    let topic = peer.topic(1);
    // Large enough to span many index entries.
    let value = "x".repeat(3000);
    for _ in 0..40 {
        c.produce(&topic, 0, batch(&[&value; 3]));
    }
    for offset in 0..120 {
        let data =
            &partitions(c.call(12, &limited(fetch_request(&topic, &[(0, offset)]), 1, 1)))[0];
        let offsets: Vec<_> =
            records_in(data.records.as_ref().unwrap()).iter().map(|r| r.offset).collect();
        assert_eq!(offsets, [0, 1, 2].map(|n| offset / 3 * 3 + n));
    }
    assert_eq!(c.fetch(&topic, 0, 120).records, Some(Bytes::new()));
}

#[test]
fn only_the_first_batch_of_a_reply_may_exceed_the_limits() {
    let (peer, mut c) = Peer::start();
    let topic = peer.topic(4);
    let size = fill(&mut c, &topic, &[0, 1, 2], 3);
    let request = fetch_request(&topic, &[(3, 0), (2, 0), (1, 0), (0, 0)]);
    let ample = 1 << 20;
    for (partition_max, response_max, expected) in [
        (1, ample, [0, 1, 0, 0]),
        (0, ample, [0, 1, 0, 0]),
        (ample, 1, [0, 1, 0, 0]),
        (ample, 0, [0, 1, 0, 0]),
        (size, ample, [0, 1, 1, 1]),
        (3 * size - 1, ample, [0, 2, 2, 2]),
        (ample, 5 * size, [0, 3, 2, 0]),
        (2 * size, 5 * size, [0, 2, 2, 1]),
        (ample, ample, [0, 3, 3, 3]),
    ] {
        for version in [4, 12, 18] {
            let response = c.call(version, &limited(request.clone(), partition_max, response_max));
            assert_eq!(
                batch_counts(response),
                expected,
                "limits {partition_max} and {response_max}"
            );
        }
    }
}

#[test]
fn a_large_log_is_read_back_whole_across_segments() {
    let (peer, mut c) = Peer::start();
    let topic = peer.topic_with(1, &[("segment.bytes", "1048576")]);
    let sent: Vec<_> =
        (0..30).map(|n| format!("{n:02}").repeat([10, 20_000, 200_000][n % 3])).collect();
    for value in &sent {
        c.produce(&topic, 0, batch(&[value]));
    }
    assert!(texts(c.fetch_all(&topic, 0)) == sent);
}

#[test]
fn a_fetch_that_finds_too_little_returns_it_when_its_time_is_up() {
    let (peer, mut c) = Peer::start();
    let topic = peer.topic(2);
    let size = fill(&mut c, &topic, &[0], 1);
    let request = waiting(fetch_request(&topic, &[(0, 0), (1, 0)]), 10 * size).with_max_wait_ms(50);
    assert_eq!(batch_counts(c.call(12, &request)), [1, 0]);
}

#[test]
fn a_fetch_waits_only_if_it_wants_bytes_and_has_time_and_partitions() {
    let (peer, mut c) = Peer::start();
    let topic = peer.topic(1);
    let request = fetch_request(&topic, &[(0, 0)]);
    assert_eq!(batch_counts(c.call(12, &waiting(request.clone(), 0))), [0]);
    assert_eq!(
        batch_counts(c.call(12, &request.clone().with_min_bytes(1).with_max_wait_ms(-1))),
        [0]
    );
    assert!(c.call(12, &waiting(request.with_topics(vec![]), 1)).responses.is_empty());
}

#[test]
fn a_write_to_any_partition_wakes_every_waiting_fetch() {
    let (peer, mut c) = Peer::start();
    let topic = peer.topic(4);
    let mut readers = [peer.connect(), peer.connect(), peer.connect()];
    let mut positions = [(0, 0), (1, 0), (2, 0), (3, 0)];
    for written in [0, 1, 2, 3, 3, 0] {
        let request = waiting(fetch_request(&topic, &positions), 1);
        readers.iter_mut().for_each(|reader| reader.send(12, &request));
        c.fetch(&topic, 0, 0);
        assert!(!readers.iter().any(Connection::has_input));
        c.produce(&topic, written as i32, batch(&["new"]));
        positions[written].1 += 1;
        for reader in &mut readers {
            let data = partitions(reader.receive::<FetchRequest>());
            assert_eq!(data.iter().flat_map(|p| values(&p.records)).collect::<Vec<_>>(), ["new"]);
            assert_eq!(data[written].high_watermark, positions[written].1);
        }
    }
}

#[test]
fn min_bytes_is_summed_over_partitions() {
    let (peer, mut c) = Peer::start();
    let topic = peer.topic(2);
    let size = fill(&mut c, &topic, &[0], 1);
    let mut reader = peer.connect();
    reader.send(12, &waiting(fetch_request(&topic, &[(0, 0), (1, 0)]), 4 * size));
    fill(&mut c, &topic, &[1, 0], 1);
    assert!(!reader.has_input());
    fill(&mut c, &topic, &[1], 1);
    assert_eq!(batch_counts(reader.receive::<FetchRequest>()), [2, 2]);
}

#[test]
fn a_full_reply_does_not_wait_for_min_bytes() {
    let Some(broker) = own_broker("") else { return };
    let mut c = broker.connect();
    let topic = c.create_topic("t", 1, &[]);
    let size = fill(&mut c, &topic, &[0], 3);
    let request = waiting(fetch_request(&topic, &[(0, 0)]), 1 << 20);
    for (partition_max, response_max) in [(2 * size + 1, 1 << 20), (1 << 20, 2 * size + 1)] {
        assert_eq!(
            batch_counts(c.call(12, &limited(request.clone(), partition_max, response_max))),
            [2]
        );
    }
}

#[test]
fn deleting_a_topic_ends_the_wait_for_it() {
    let (peer, mut c) = Peer::start();
    let topic = peer.topic(1);
    let mut reader = peer.connect();
    reader.send(12, &waiting(fetch_request(&topic, &[(0, 0)]), 1));
    c.fetch(&topic, 0, 0);
    c.delete_topic(&topic);
    let code = error(partitions(reader.receive::<FetchRequest>())[0].error_code);
    assert!(matches!(code, Some(UnknownTopicOrPartition | NotLeaderOrFollower)), "{code:?}");
}

#[test]
fn a_partition_named_twice_is_read_once_from_the_later_position() {
    let (peer, mut c) = Peer::start();
    let topic = peer.topic(1);
    fill(&mut c, &topic, &[0], 3);
    assert_eq!(batch_counts(c.call(12, &fetch_request(&topic, &[(0, 0), (0, 2)]))), [1]);
}

#[test]
fn zstd_batches_are_served_as_stored_at_any_version() {
    let (peer, mut c) = Peer::start();
    let topic = peer.topic(1);
    c.produce(&topic, 0, compressed(Codec::Zstd, &["a"]));
    for version in [4, 9, 10] {
        assert_eq!(batch_counts(c.call(version, &fetch_request(&topic, &[(0, 0)]))), [1]);
    }
}

#[test]
fn a_fetch_from_a_future_leader_epoch_is_refused() {
    let (peer, mut c) = Peer::start();
    let topic = peer.topic(1);
    let epoch = c.leader_epoch(&topic);
    for version in 9..=18 {
        for (claimed, expected) in
            [(-1, None), (epoch, None), (epoch + 1, Some(UnknownLeaderEpoch))]
        {
            let mut request = fetch_request(&topic, &[(0, 0)]);
            request.topics[0].partitions[0].current_leader_epoch = claimed;
            assert_eq!(error(partitions(c.call(version, &request))[0].error_code), expected);
        }
    }
}
