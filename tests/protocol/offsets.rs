//! ListOffsets and OffsetForLeaderEpoch.

use kafka_protocol::messages::offset_for_leader_epoch_request::{
    OffsetForLeaderPartition, OffsetForLeaderTopic,
};
use kafka_protocol::messages::{ListOffsetsRequest, OffsetForLeaderEpochRequest};

use crate::batches::{CODECS, timed};
use crate::peer::*;

const HIGHEST_TIMESTAMP: i64 = -3;

/// An offset, its timestamp and its leader epoch.
type Listed = Result<(i64, i64, i32), ResponseError>;
const NO_OFFSET: Listed = Ok((-1, -1, -1));

#[track_caller]
fn list(c: &mut Connection, version: i16, request: &ListOffsetsRequest) -> Vec<Listed> {
    let mut partitions = c.call(version, request).topics.remove(0).partitions;
    // Kafka answers in no particular order.
    partitions.sort_by_key(|partition| partition.partition_index);
    let listed = partitions.iter().map(|p| {
        let found = Ok((p.offset, p.timestamp, p.leader_epoch));
        assert!(p.error_code == 0 || found == NO_OFFSET);
        error(p.error_code).map_or(found, Err)
    });
    listed.collect()
}

/// The epoch at or before `epoch` and where it ends, for a client that believes in `current`.
pub fn epoch_end(
    c: &mut Connection,
    version: i16,
    (topic, partition): (&Topic, i32),
    current: i32,
    epoch: i32,
) -> Result<(i32, i64), ResponseError> {
    let asked = OffsetForLeaderPartition::default()
        .with_partition(partition)
        .with_current_leader_epoch(current)
        .with_leader_epoch(epoch);
    let asked =
        OffsetForLeaderTopic::default().with_topic(topic.name.clone()).with_partitions(vec![asked]);
    let request = OffsetForLeaderEpochRequest::default()
        .with_replica_id((-1).into())
        .with_topics(vec![asked]);
    let end = c.call(version, &request).topics.remove(0).partitions.remove(0);
    assert_eq!(end.partition, partition);
    error(end.error_code).map_or(Ok((end.leader_epoch, end.end_offset)), Err)
}

#[test]
fn each_special_timestamp_works_from_the_version_that_brought_it() {
    let (peer, mut c) = Peer::start();
    let topic = peer.topic(2);
    let (time, current) = (now_ms(), c.leader_epoch(&topic));
    c.produce(&topic, 0, timed(CODECS[0], &[time, time + 9, time + 1]));
    for version in versions::<ListOffsetsRequest>() {
        let epoch = if version >= 4 { current } else { -1 };
        let untimed = |offset| Ok((offset, -1, epoch));
        // A timestamp, its first version, and the answers of a written and an empty partition.
        for (timestamp, since, expected) in [
            (0, 1, [Ok((0, time, epoch)), NO_OFFSET]),
            (time + 10, 1, [NO_OFFSET; 2]),
            (LATEST, 1, [untimed(3), untimed(0)]),
            (EARLIEST, 1, [untimed(0); 2]),
            (HIGHEST_TIMESTAMP, 7, [Ok((1, time + 9, epoch)), NO_OFFSET]),
            (-4, 8, [untimed(0); 2]),
            (-5, 9, [NO_OFFSET; 2]),
            (-6, 11, [NO_OFFSET; 2]),
            (-7, i16::MAX, [NO_OFFSET; 2]),
        ] {
            let expected = if version >= since { expected } else { [Err(UnsupportedVersion); 2] };
            for isolation in [0, i8::from(version >= 2)] {
                let request = list_offsets_request(&topic, &[(0, timestamp), (1, timestamp)]);
                let listed = list(&mut c, version, &request.with_isolation_level(isolation));
                assert_eq!(listed, expected, "v{version}, timestamp {timestamp}");
            }
        }
    }
}

#[test]
fn a_time_finds_the_first_record_at_or_after_it_however_times_are_ordered() {
    let (peer, mut c) = Peer::start();
    let topic = peer.topic_with(1, &[("segment.bytes", "1048576")]);
    let (start, mut random) = (now_ms() - 10_000, fastrand::Rng::with_seed(7));
    let mut times = Vec::new();
    for n in 0..60 {
        let mut builder = weirlog::record::Builder::new(CODECS[n % CODECS.len()]);
        for _ in 0..4 {
            let time = start + 2 * n as i64 + random.i64(0..60);
            // Values that do not compress spread the log over several segments.
            let value: Vec<u8> = std::iter::repeat_with(|| random.u8(..)).take(10_000).collect();
            builder.push(time, None, Some(&value), &[]);
            times.push(time);
        }
        c.produce(&topic, 0, builder.finish());
    }
    let first_from =
        |target| (0..).zip(times.clone()).find(|&(_, time)| time >= target).unwrap_or((-1, -1));
    for target in start..start + 185 {
        let found = c.list_offset(&topic, 0, target);
        assert_eq!(
            (error(found.error_code), (found.offset, found.timestamp)),
            (None, first_from(target))
        );
    }
    let highest = c.list_offset(&topic, 0, HIGHEST_TIMESTAMP);
    assert_eq!((highest.offset, highest.timestamp), first_from(*times.iter().max().unwrap()));
}

#[test]
fn each_of_many_partitions_in_one_request_gets_its_own_answer() {
    let (peer, mut c) = Peer::start();
    let (topic, start) = (peer.topic(150), now_ms() - 10_000);
    let times = |partition: i32| [0, 1, 2].map(|step| start + 10 * i64::from(partition) + step);
    for partition in 0..150 {
        c.produce(&topic, partition, timed(CODECS[0], &times(partition)));
    }
    let epoch = c.leader_epoch(&topic);
    let ask = |partition: i32| {
        let (times, offset) = (times(partition), partition as usize % 3);
        let (query, expected) = match partition % 7 {
            0 => (LATEST, Ok((3, -1, epoch))),
            1 => (HIGHEST_TIMESTAMP, Ok((2, times[2], epoch))),
            2 => (times[2] + 1, NO_OFFSET),
            _ => (times[offset], Ok((offset as i64, times[offset], epoch))),
        };
        ((partition, query), expected)
    };
    let (queries, expected): (Vec<_>, Vec<_>) = (0..150).map(ask).unzip();
    assert_eq!(list(&mut c, 7, &list_offsets_request(&topic, &queries)), expected);
}

#[test]
fn the_highest_timestamp_is_that_of_its_first_record() {
    let (peer, mut c) = Peer::start();
    let (topic, time) = (peer.topic(1), now_ms());
    c.produce(&topic, 0, timed(CODECS[0], &[-1, -1]));
    assert_eq!(
        [0, HIGHEST_TIMESTAMP].map(|query| c.list_offset(&topic, 0, query).timestamp),
        [-1; 2]
    );
    for _ in 0..2 {
        c.produce(&topic, 0, timed(CODECS[3], &[time - 1, time, time]));
    }
    assert_eq!([0, HIGHEST_TIMESTAMP].map(|query| c.list_offset(&topic, 0, query).offset), [2, 3]);
}

#[test]
fn a_wrong_partition_gets_its_code_beside_a_right_one() {
    let (peer, mut c) = Peer::start();
    let (topic, missing) = (peer.topic(2), peer.missing_topic());
    let epoch = c.leader_epoch(&topic);
    for version in versions::<ListOffsetsRequest>() {
        let request =
            list_offsets_request(&topic, &[(0, 5), (2, LATEST), (-1, LATEST), (1, 5), (1, LATEST)]);
        let listed = list(&mut c, version, &request);
        let (unknown, repeated) = (Err(UnknownTopicOrPartition), Err(InvalidRequest));
        assert_eq!(listed, [unknown, NO_OFFSET, repeated, unknown]);
        assert_eq!(
            list(&mut c, version, &list_offsets_request(&missing, &[(0, LATEST)])),
            [unknown]
        );

        let mut request = list_offsets_request(&topic, &[(0, 5), (1, 5)]);
        request.topics[0].partitions[0].current_leader_epoch = epoch;
        request.topics[0].partitions[1].current_leader_epoch = epoch + 1;
        let ahead = if version >= 4 { Err(UnknownLeaderEpoch) } else { NO_OFFSET };
        assert_eq!(list(&mut c, version, &request), [NO_OFFSET, ahead]);
    }
}

#[test]
fn the_current_epoch_ends_at_the_end_of_the_log() {
    let (peer, mut c) = Peer::start();
    let (topic, missing) = (peer.topic(2), peer.missing_topic());
    let epoch = c.leader_epoch(&topic);
    c.produce(&topic, 0, batch(&["a", "b"]));
    for version in versions::<OffsetForLeaderEpochRequest>() {
        let mut end =
            |partition, current, asked| epoch_end(&mut c, version, partition, current, asked);
        assert_eq!(end((&topic, 0), epoch, epoch), Ok((epoch, 2)));
        assert_eq!(end((&topic, 1), -1, epoch), Ok((epoch, 0)));
        assert_eq!(end((&topic, 0), -1, epoch + 1), Ok((-1, -1)));
        assert_eq!(end((&topic, 0), -1, -1), Ok((-1, -1)));
        assert_eq!(end((&topic, 0), epoch + 1, epoch), Err(UnknownLeaderEpoch));
        assert_eq!(end((&topic, 2), -1, epoch), Err(UnknownTopicOrPartition));
        assert_eq!(end((&missing, 0), -1, epoch), Err(UnknownTopicOrPartition));
    }
}
