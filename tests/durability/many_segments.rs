//! Far more segments than the process may have descriptors or maps.

use std::fs;

use crate::common::*;
use crate::{events, value};

/// A segment holds a large batch and then a small one, which lies far enough in to be indexed.
const SIZES: [usize; 2] = [33_000, 8];
const SEGMENT_BYTES: &str = "33200";
const PARTITIONS_AT_ONCE: usize = 100;

struct Scale {
    partitions: i32,
    segments_each: i64,
    descriptors: usize,
    maps: usize,
}

fn value_at(partition: i32, offset: i64) -> Vec<u8> {
    value((partition as u64) << 32 | offset as u64, SIZES[offset as usize % 2])
}

impl Scale {
    /// Each offset of some of the partitions at a time.
    fn places(&self) -> Vec<(Vec<i32>, i64)> {
        let partitions: Vec<i32> = (0..self.partitions).collect();
        let at =
            |offset| partitions.chunks(PARTITIONS_AT_ONCE).map(move |some| (some.into(), offset));
        (0..2 * self.segments_each).flat_map(at).collect()
    }

    fn write(&self, c: &mut Connection, topic: &Topic) {
        for (partitions, offset) in self.places() {
            let one = |&partition: &i32| (partition, batch(&[value_at(partition, offset)]));
            let batches: Vec<_> = partitions.iter().map(one).collect();
            let response = c.call(BY_NAME, &produce_request(topic, &batches));
            for outcome in &response.responses[0].partition_responses {
                assert_eq!((outcome.error_code, outcome.base_offset), (0, offset), "{outcome:?}");
            }
        }
    }

    /// Returns the most maps that were seen.
    fn read(&self, broker: &Broker, topic: &Topic) -> usize {
        let (mut c, mut most_maps) = (broker.connect(), 0);
        for (turn, (partitions, offset)) in self.places().into_iter().enumerate() {
            let positions: Vec<_> = partitions.iter().map(|&index| (index, offset)).collect();
            let mut request = fetch_request(topic, &positions);
            for partition in &mut request.topics[0].partitions {
                partition.partition_max_bytes = SIZES[offset as usize % 2] as i32 + 100;
            }
            let fetched = c.call(BY_NAME, &request).responses.remove(0).partitions;
            assert_eq!(fetched.len(), partitions.len());
            for data in fetched {
                let (partition, records) =
                    (data.partition_index, records_in(&data.records.unwrap()));
                assert_eq!(data.error_code, 0, "offset {offset} of partition {partition}");
                assert_eq!(records[0].offset, offset);
                assert!(records[0].value == Some(value_at(partition, offset)));
            }
            if turn % 7 == 0 {
                let maps = fs::read_to_string(format!("/proc/{}/maps", broker.pid())).unwrap();
                most_maps = most_maps.max(maps.matches(".idx").count());
            }
        }
        println!("at most {most_maps} maps, and {} MiB resident", broker.peak_rss() >> 20);
        assert!(most_maps <= self.maps, "{most_maps} indexes were mapped");
        assert_eq!(events(broker, "damage"), [""; 0]);
        most_maps
    }

    fn check(&self) {
        let limit = format!("--nofile={0}:{0}", self.descriptors);
        let config = format!("[limits]\nindex_maps = {}", self.maps);
        let builder = Broker::builder().shards(2).config(config);
        let mut broker = builder.wrapper(["prlimit", &limit]).start();
        let mut c = broker.connect();
        let settings = [("internal.segment.bytes", SEGMENT_BYTES)];
        let topic = c.create_topic("t", self.partitions, &settings);
        self.write(&mut c, &topic);
        self.read(&broker, &topic);
        broker.kill();
        broker.restart();
        self.read(&broker, &topic);
        broker.restart();
        assert!(self.read(&broker, &topic) > self.maps / 2, "the limit was never near");

        let count = |broker: &Broker, kind| -> i64 {
            (0..self.partitions)
                .map(|index| broker.files_of(&topic, index, kind).len() as i64)
                .sum()
        };
        let segments = i64::from(self.partitions) * self.segments_each;
        assert_eq!(count(&broker, "log"), segments);
        assert!(count(&broker, "idx") > segments * 9 / 10);
        broker.connect().change_setting(&topic, "retention.ms", "1");
        for partition in 0..self.partitions {
            wait_for(|| broker.segment_bytes(&topic, partition) == 0);
        }
        wait_for(|| count(&broker, "idx") == 0);
    }
}

#[test]
fn more_segments_than_descriptors_are_all_readable() {
    Scale { partitions: 40, segments_each: 10, descriptors: 256, maps: 16 }.check();
}

#[test]
#[ignore = "writes 3.3 GB in 200,000 files: tests/long segments"]
fn a_hundred_thousand_segments_are_readable_with_1024_descriptors() {
    Scale { partitions: 2000, segments_each: 50, descriptors: 1024, maps: 4096 }.check();
}
