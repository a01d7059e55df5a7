//! What status, metrics and advice tell of retention, compaction, the disk budget and recompression.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::DeleteRecordsRequest;
use kafka_protocol::messages::delete_records_request::{
    DeleteRecordsPartition, DeleteRecordsTopic,
};
use serde_json::Value;
use weirlog::record::{self, Codec};

use crate::common::*;
use crate::metrics::{CONFIG, Endpoint, commit};

const MIB: u64 = 1 << 20;

fn advice(broker: &Broker, code: &str) -> Option<String> {
    let status = broker.status();
    let mut all = status["advice"].as_array().unwrap().iter();
    all.find(|advice| advice["code"] == code).map(Value::to_string)
}

fn describe(broker: &Broker, more: &[&str]) -> String {
    broker.run(&[&["group", "describe", "g", "-b", broker.address()], more].concat()).unwrap()
}

fn alter(broker: &Broker, change: &str) {
    let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_weirlog"));
    command.args(["topic", "alter", "t", "--yes", "-b", broker.address(), change]);
    assert!(command.output().unwrap().status.success());
}

#[test]
fn a_group_is_shown_the_time_that_its_unread_records_have_left_and_those_that_went() {
    let broker = Broker::builder().config(CONFIG).start();
    let (mut c, endpoint) = (broker.connect(), Endpoint::of(&broker));
    let topic = c.create_topic("t", 2, &[("retention.ms", "3600000")]);
    for (partition, offset) in [(0, 1), (1, 5)] {
        c.produce(&topic, partition, batch(&["a"; 5]));
        commit(&mut c, "g", &topic, partition, offset);
    }
    let starts = [(0, 3), (1, 6)].map(|(index, offset)| {
        DeleteRecordsPartition::default().with_partition_index(index).with_offset(offset)
    });
    let asked = DeleteRecordsTopic::default().with_name(topic.name.clone());
    let asked = vec![asked.with_partitions(starts.into())];
    c.call(2, &DeleteRecordsRequest::default().with_topics(asked));

    let all = endpoint.scrape_when(r#"group_deleted_unread_records{group="g"}"#, 2.0);
    assert!((3000.0..=3600.0).contains(&all[r#"group_unread_expires_seconds{group="g"}"#]));
    assert_eq!(all[r#"group_expiring_partitions{group="g"}"#], 0.0);
    assert_eq!(all[r#"request_errors_total{api="DeleteRecords"}"#], 1.0);
    let described: Value = serde_json::from_str(&describe(&broker, &["--json"])).unwrap();
    let (behind, level) = (&described["partitions"][0], &described["partitions"][1]);
    assert!(behind["unread_expires_seconds"].is_f64() && level["unread_expires_seconds"].is_null());
    assert_eq!([&behind["deleted_unread_records"], &level["deleted_unread_records"]], [2, 0]);
    assert!(describe(&broker, &[]).contains("EXPIRES  DELETED"));
    let summary = broker.run(&["status"]).unwrap();
    assert!(summary.contains("expire in 59m") && summary.contains("2 deleted unread"), "{summary}");
    assert!(advice(&broker, "unread_deleted").unwrap().contains("2 before the start of t-0"));

    commit(&mut c, "g", &topic, 0, 5);
    let all = endpoint.scrape_when(r#"group_deleted_unread_records{group="g"}"#, 0.0);
    assert!(!all.contains_key(r#"group_unread_expires_seconds{group="g"}"#));
    assert_eq!(advice(&broker, "unread_deleted"), None);
}

#[test]
fn a_group_is_warned_before_it_loses_records() {
    let broker = Broker::start();
    let mut c = broker.connect();
    // The size is reached, but nothing goes while the log is one segment.
    let topic = c.create_topic("t", 1, &[("retention.bytes", "1000")]);
    c.produce(&topic, 0, batch(&["unread"]));
    commit(&mut c, "g", &topic, 0, 0);
    let warning = wait_for_some(|| {
        c.produce(&topic, 0, batch(&[[0; 2000]]));
        advice(&broker, "unread_expiring")
    });
    assert!(warning.contains("will lose unread records"), "{warning}");
    assert_eq!(c.list_offset(&topic, 0, EARLIEST).offset, 0);
    alter(&broker, "--unset=retention.bytes");
    wait_for(|| advice(&broker, "unread_expiring").is_none());
}

#[test]
fn dirty_bytes_are_those_of_compacted_topics_until_they_are_compacted() {
    let broker = Broker::builder().config(CONFIG).start();
    let (mut c, endpoint, mut keyed) =
        (broker.connect(), Endpoint::of(&broker), record::Builder::new(Codec::None));
    (0..3).for_each(|_| keyed.push(now_ms(), Some(b"k"), Some(b"v"), &[]));
    let keyed = keyed.finish();
    for policy in ["compact", "delete"] {
        let topic = c.create_topic(policy, 1, &[("cleanup.policy", policy)]);
        c.produce(&topic, 0, keyed.clone());
    }
    let all = endpoint.scrape_when("stored_bytes", 2.0 * keyed.len() as f64);
    assert_eq!(all["cleaner_dirty_bytes"], keyed.len() as f64);
    assert_eq!(all[r#"topic_dirty_bytes{topic="compact"}"#], keyed.len() as f64);
    broker.run(&["topic", "compact", "compact"]).unwrap();
    let all = endpoint.scrape_when("cleaner_dirty_bytes", 0.0);
    assert_eq!([all["compacted_records_total"], all["cleaner_failing_partitions"]], [2.0, 0.0]);
}

#[test]
fn room_counts_to_the_budget_and_what_is_dropped_is_shown() {
    let config = format!("{CONFIG}[storage]\nmax_size = \"16MiB\"\n");
    let broker = Broker::builder().shards(1).config(config).start();
    let (mut c, endpoint) = (broker.connect(), Endpoint::of(&broker));
    let topic = c.create_topic("t", 1, &[("segment.bytes", "1048576")]);
    let (large, room) =
        (batch(&[[0; 500_000]]), || broker.status()["disks"][0]["room_bytes"].as_u64());
    (0..8).for_each(|_| _ = c.produce(&topic, 0, large.clone()));
    assert!((12 * MIB..=16 * MIB - 4_000_000).contains(&room().unwrap()));

    let refused = ResponseError::KafkaStorageError.code();
    wait_for(|| c.try_produce(&topic, 0, large.clone()).error_code == refused);
    endpoint.scrape_when(&format!("disk_room_bytes{{disk={:?}}}", broker.data_dir()), 0.0);
    let full = wait_for_some(|| advice(&broker, "disk_full"));
    assert!(full.contains("room for 0 B") && full.contains("drop_oldest"), "{full}");

    alter(&broker, "--set=weirlog.disk.full=drop_oldest");
    wait_for(|| endpoint.scrape()["dropped_bytes_total"] > 0.0 && room() > Some(0));
    assert!(broker.run(&["status"]).unwrap().contains("of the oldest records dropped"));
}

#[test]
fn recompression_is_pointed_out_until_the_topic_stores_what_it_is_sent() {
    let broker = Broker::start();
    let mut c = broker.connect();
    for (name, codec) in [("same", "uncompressed"), ("t", "zstd")] {
        let topic = c.create_topic(name, 1, &[("compression.type", codec)]);
        c.produce(&topic, 0, batch(&["a"]));
    }
    let hint = wait_for_some(|| advice(&broker, "recompression"));
    assert!(hint.contains("compression.type=zstd") && hint.contains("alter t "), "{hint}");
    alter(&broker, "--unset=compression.type");
    wait_for(|| advice(&broker, "recompression").is_none());
}
