//! The calls and checks around retention, compaction and DeleteRecords.

use std::fs;
use std::path::PathBuf;

use bytes::Bytes;
use kafka_protocol::messages::delete_records_request::{
    DeleteRecordsPartition, DeleteRecordsTopic,
};
use kafka_protocol::messages::incremental_alter_configs_request::{
    AlterConfigsResource, AlterableConfig,
};
use kafka_protocol::messages::{DeleteRecordsRequest, IncrementalAlterConfigsRequest};
use weirlog::record::{Builder, Codec};

use super::{Broker, Connection, EARLIEST, Topic, now_ms, text, wait_for};

const TOPIC_RESOURCE: i8 = 2;
/// The starts of the years 1970 and 2100, no time, and nanoseconds taken for milliseconds.
pub const WRONG_TIMES: [i64; 4] = [0, 4_102_444_800_000, -1, 1_800_000_000_000_000_000];

/// Finishes `builder` with a record for each word: `key=value`, or `key` alone for a tombstone.
pub fn pairs_from(mut builder: Builder, words: &str) -> Bytes {
    for word in words.split_whitespace() {
        let (key, value) = word.split_once('=').map_or((word, None), |(k, v)| (k, Some(v)));
        builder.push(now_ms(), Some(key.as_bytes()), value.map(str::as_bytes), &[]);
    }
    builder.finish()
}

pub fn pairs(words: &str) -> Bytes {
    pairs_from(Builder::new(Codec::None), words)
}

/// A record for each time, which is also its key.
pub fn dated(times: &[i64]) -> Bytes {
    let mut builder = Builder::new(Codec::None);
    for &time in times {
        builder.push(time, Some(time.to_string().as_bytes()), Some(b"value"), &[]);
    }
    builder.finish()
}

/// Each cut is a partition and the first offset to keep.
pub fn delete_records_request(topic: &Topic, cuts: &[(i32, i64)]) -> DeleteRecordsRequest {
    let partition = |&(index, offset): &(i32, i64)| {
        DeleteRecordsPartition::default().with_partition_index(index).with_offset(offset)
    };
    let topic = DeleteRecordsTopic::default()
        .with_name(topic.name.clone())
        .with_partitions(cuts.iter().map(partition).collect());
    DeleteRecordsRequest::default().with_topics(vec![topic]).with_timeout_ms(30_000)
}

impl Connection {
    /// Returns the new start of the log.
    #[track_caller]
    pub fn delete_before(&mut self, topic: &Topic, partition: i32, offset: i64) -> i64 {
        let response = self.call(2, &delete_records_request(topic, &[(partition, offset)]));
        let outcome = &response.topics[0].partitions[0];
        assert_eq!(outcome.error_code, 0);
        outcome.low_watermark
    }

    #[track_caller]
    pub fn log_start(&mut self, topic: &Topic, partition: i32) -> i64 {
        let listed = self.list_offset(topic, partition, EARLIEST);
        assert_eq!(listed.error_code, 0);
        listed.offset
    }

    #[track_caller]
    pub fn change_setting(&mut self, topic: &Topic, name: &str, value: &str) {
        let config = AlterableConfig::default().with_name(text(name)).with_value(Some(text(value)));
        let resource = AlterConfigsResource::default()
            .with_resource_type(TOPIC_RESOURCE)
            .with_resource_name(topic.name.0.clone())
            .with_configs(vec![config]);
        let request = IncrementalAlterConfigsRequest::default().with_resources(vec![resource]);
        let outcome = self.call(1, &request).responses.remove(0);
        assert_eq!(outcome.error_code, 0, "{:?}", outcome.error_message);
    }

    /// Partition 0 from `offset` on, as the words of [`pairs`] behind their offsets: `3:a=1 5:b`.
    #[track_caller]
    pub fn listing(&mut self, topic: &Topic, offset: i64) -> String {
        let text = |bytes: Vec<u8>| String::from_utf8(bytes).unwrap();
        let words = self.fetch_from(topic, 0, offset).into_iter().map(|record| {
            let value = record.value.map_or(String::new(), |value| format!("={}", text(value)));
            format!("{}:{}{value}", record.offset, text(record.key.unwrap_or_default()))
        });
        words.collect::<Vec<_>>().join(" ")
    }

    /// Returns once both retention and compaction have acted on records written after the call.
    /// What they have left alone by then, they were not about to remove.
    #[track_caller]
    pub fn await_cleanup(&mut self) {
        let name = |kind| format!("{kind}-{}", fastrand::u64(..));
        let expiring = self.create_topic(&name("expiring"), 1, &[("retention.ms", "200")]);
        let settings = [("cleanup.policy", "compact"), ("segment.ms", "200")];
        let compacted = self.create_topic(&name("compacted"), 1, &settings);
        self.produce(&expiring, 0, dated(&WRONG_TIMES));
        self.produce(&compacted, 0, pairs("a=1 a=2"));
        wait_for(|| self.log_start(&expiring, 0) > 0 && self.listing(&compacted, 0) == "1:a=2");
    }
}

impl Broker {
    #[track_caller]
    pub fn compact_now(&self, topic: &Topic) {
        self.run(&["topic", "compact", &topic.name]).unwrap();
    }

    /// A partition's files of one kind, `log` or `idx`.
    pub fn files_of(&self, topic: &Topic, partition: i32, extension: &str) -> Vec<PathBuf> {
        let log = self.data_dir().join(format!("logs/{}-{partition}", topic.id.simple()));
        let paths = fs::read_dir(log).into_iter().flatten().flatten().map(|entry| entry.path());
        paths.filter(|path| path.extension().is_some_and(|own| own == extension)).collect()
    }

    /// The size of a partition's segment files.
    pub fn segment_bytes(&self, topic: &Topic, partition: i32) -> u64 {
        let files = self.files_of(topic, partition, "log");
        files.iter().flat_map(fs::metadata).map(|file| file.len()).sum()
    }
}
