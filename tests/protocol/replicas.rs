//! DescribeLogDirs and ListPartitionReassignments.

use std::fs;
use std::path::Path;

use kafka_protocol::messages::describe_log_dirs_request::DescribableLogDirTopic;
use kafka_protocol::messages::describe_log_dirs_response::DescribeLogDirsResult;
use kafka_protocol::messages::list_partition_reassignments_request::ListPartitionReassignmentsTopics;
use kafka_protocol::messages::{DescribeLogDirsRequest, ListPartitionReassignmentsRequest};

use crate::peer::*;

pub fn request(topics: Option<&[(&Topic, &[i32])]>) -> DescribeLogDirsRequest {
    let topic = |(topic, partitions): &(&Topic, &[i32])| {
        let asked = DescribableLogDirTopic::default().with_topic(topic.name.clone());
        asked.with_partitions(partitions.to_vec())
    };
    DescribeLogDirsRequest::default().with_topics(topics.map(|all| all.iter().map(topic).collect()))
}

/// Each partition of `topic` with its size, in order.
fn sizes(dir: &DescribeLogDirsResult, topic: &Topic) -> Vec<(i32, usize)> {
    let partitions =
        dir.topics.iter().filter(|one| one.name == topic.name).flat_map(|one| &one.partitions);
    let mut sizes = Vec::from_iter(partitions.map(|partition| {
        assert_eq!((partition.offset_lag, partition.is_future_key), (0, false));
        (partition.partition_index, partition.partition_size as usize)
    }));
    sizes.sort_unstable();
    sizes
}

#[test]
fn a_partitions_size_is_that_of_its_batches() {
    let (peer, mut c) = Peer::start();
    let (topic, missing, records) = (peer.topic(3), peer.missing_topic(), batch(&["a", "bc"]));
    for partition in [0, 1, 1] {
        c.produce(&topic, partition, records.clone());
    }
    let expected = [(0, records.len()), (1, 2 * records.len()), (2, 0)];
    for version in versions::<DescribeLogDirsRequest>() {
        let response = c.call(version, &request(None));
        let [dir] = &response.results[..] else { panic!("there is one directory") };
        assert_eq!([response.error_code, dir.error_code].map(error), [None; 2]);
        assert_eq!(sizes(dir, &topic), expected, "v{version}");
        assert!(dir.log_dir.starts_with('/') && !dir.is_cordoned);
        if version >= 4 {
            assert!((1..=dir.total_bytes).contains(&dir.usable_bytes), "{dir:?}");
        }

        let some = request(Some(&[(&topic, &[2, 1, 1, 3, -1]), (&missing, &[0])]));
        let dir = c.call(version, &some).results.remove(0);
        assert_eq!((dir.topics.len(), &sizes(&dir, &topic)[..]), (1, &expected[1..]));
        assert_eq!(c.call(version, &request(Some(&[]))).results[0].topics, []);
    }
}

fn count_files(dir: &Path) -> usize {
    let count = |entry: std::io::Result<fs::DirEntry>| match entry.unwrap().path() {
        path if path.is_dir() => 1 + count_files(&path),
        _ => 1,
    };
    fs::read_dir(dir).unwrap().map(count).sum()
}

#[test]
fn sizes_are_known_after_a_restart_and_asking_makes_no_file() {
    let Some(mut broker) = own_broker("") else { return };
    let mut c = broker.connect();
    let topic = c.create_topic("t", 3000, &[("internal.segment.bytes", "100")]);
    let records = batch(&["x".repeat(80)]);
    for (round, stop) in (1..).zip([Broker::kill, Broker::stop, Broker::kill]) {
        c.produce(&topic, 1, records.clone());
        stop(&mut broker);
        broker.restart();
        c = broker.connect();
        let dir = c.call(5, &request(None)).results.remove(0);
        let expected = (0..3000).map(|at| (at, if at == 1 { round * records.len() } else { 0 }));
        assert!(sizes(&dir, &topic).into_iter().eq(expected), "round {round}");
        assert_eq!(Path::new(dir.log_dir.as_str()), broker.data_dir());
    }
    broker.stop();
    assert!(count_files(broker.data_dir()) < 300);
}

#[test]
fn no_partition_is_being_reassigned() {
    let (peer, mut c) = Peer::start();
    let named = [peer.topic(1), peer.missing_topic()].map(|topic| {
        let asked = ListPartitionReassignmentsTopics::default().with_name(topic.name);
        asked.with_partition_indexes(vec![0, 1])
    });
    for topics in [None, Some(named.to_vec())] {
        let response = c.call(0, &ListPartitionReassignmentsRequest::default().with_topics(topics));
        assert_eq!((error(response.error_code), response.error_message), (None, None));
        assert_eq!(response.topics, []);
    }
}
