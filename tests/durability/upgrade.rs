//! Data directories that released versions wrote. `tests/fixtures/README.md` says what they hold.

#[allow(dead_code)]
#[path = "../ingest/mqtt/device.rs"]
mod device;
mod format_2;
mod writer;

use std::path::Path;
use std::process::Command;

use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestGroup;
use kafka_protocol::messages::{GroupId, MetadataRequest, OffsetFetchRequest};
use tempfile::TempDir;

use crate::common::*;
use crate::{counter, events};

/// Offsets of groups would otherwise expire as the fixtures age.
const CONFIG: &str = "[groups]\noffsets_retention = \"forever\"";

fn unpack_into(name: &str, dir: &Path) {
    let archive = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name);
    let mut tar = Command::new("tar");
    assert!(tar.arg("-xf").arg(archive).arg("-C").arg(dir).status().unwrap().success());
}

pub fn unpack(name: &str) -> TempDir {
    let dir = tempfile::tempdir().unwrap();
    unpack_into(&format!("{name}.tar.gz"), dir.path());
    dir
}

fn value(topic: &str, partition: i32, offset: i64) -> Vec<u8> {
    format!("{:.<1000}", format!("{topic}-{partition}-{offset}")).into_bytes()
}

/// The offsets that a partition holds, each of which must have its own value.
fn offsets(c: &mut Connection, topic: &str, partition: i32) -> Vec<i64> {
    offsets_from(c, topic, partition, 0)
}

fn offsets_from(c: &mut Connection, topic: &str, partition: i32, first: i64) -> Vec<i64> {
    let check = |record: Record| {
        assert!(record.value == Some(value(topic, partition, record.offset)), "{record:?}");
        record.offset
    };
    c.fetch_from(&Topic::named(topic), partition, first).into_iter().map(check).collect()
}

fn committed(c: &mut Connection, group: &str) -> Vec<(i32, i64)> {
    let group = OffsetFetchRequestGroup::default().with_group_id(GroupId(text(group)));
    let request = OffsetFetchRequest::default().with_groups(vec![group.with_topics(None)]);
    let topics = c.call(9, &request).groups.remove(0).topics;
    let partitions = topics.iter().flat_map(|topic| &topic.partitions);
    partitions.map(|found| (found.partition_index, found.committed_offset)).collect()
}

pub fn weirlog(broker: &Broker, words: &[&str]) -> String {
    let mut command = Command::new(env!("CARGO_BIN_EXE_weirlog"));
    let output = command.args(words).args(["-b", broker.address()]).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// Partition 0 still knows the last batch that its idempotent producer sent.
fn assert_last_batch_is_a_retry(c: &mut Connection, topic: &Topic, offset: i64) {
    let fetched = c.fetch(topic, 0, offset).records.unwrap();
    let mut retry = weirlog::record::batches(&fetched).next().unwrap().to_vec();
    retry[..8].fill(0);
    assert_eq!(c.produce(topic, 0, retry.into()), offset);
}

/// `more` is how many records each partition has gained since the clean stop.
fn assert_whole(broker: &Broker, more: i64, appended: i64) {
    let mut c = broker.connect();
    let topics = c.call(12, &MetadataRequest::default().with_topics(None)).topics;
    let mut names = Vec::from_iter(topics.iter().map(|t| t.name.as_ref().unwrap().as_str()));
    names.sort();
    assert_eq!(
        names,
        if more > 0 { &["events", "late", "latest"][..] } else { &["events", "latest"] }
    );
    assert_eq!(offsets(&mut c, "events", 0), Vec::from_iter(0..250 + more + appended));
    assert_eq!(offsets(&mut c, "events", 1), Vec::from_iter(0..30 + more));
    if more > 0 {
        assert_eq!(offsets(&mut c, "late", 0), Vec::from_iter(0..more));
    }
    assert_eq!(committed(&mut c, "classic"), [(0, 100 + more / 2)]);
    assert_eq!(committed(&mut c, "consumer"), [(0, 200 + more / 2)]);

    assert_last_batch_is_a_retry(&mut c, &Topic::named("events"), 240 + more);
    for kind in ["damage", "index_rebuilt"] {
        assert_eq!(events(broker, kind), [""; 0]);
    }
}

/// Returns once retention has run: a topic made now loses its record.
fn await_retention(broker: &Broker) {
    let mut c = broker.connect();
    let topic = c.create_topic("canary", 1, &[("retention.ms", "1")]);
    c.produce(&topic, 0, batch(&["expires"]));
    wait_for(|| c.list_offset(&topic, 0, EARLIEST).offset == 1);
    weirlog(broker, &["topic", "delete", "canary", "--yes"]);
}

fn upgrade(fixture: &str, more: i64) {
    let dir = unpack(fixture);
    let mut broker = Broker::builder().data_dir(dir.path()).config(CONFIG).start();
    await_retention(&broker);
    assert_whole(&broker, more, 0);
    assert!(weirlog(&broker, &["topic", "describe", "events", "--json"]).contains("300000"));

    // These extend a segment and an index of the old format.
    for offset in 250 + more..270 + more {
        let record = batch(&[value("events", 0, offset)]);
        assert_eq!(broker.connect().produce(&Topic::named("events"), 0, record), offset);
    }
    broker.run(&["topic", "compact", "latest", "-b", broker.address()]).unwrap();
    for kill in [true, false] {
        if kill {
            broker.kill();
        }
        broker.restart();
        assert_whole(&broker, more, 20);
        let latest = offsets(&mut broker.connect(), "latest", 0);
        assert_eq!(latest, Vec::from_iter(95 + more..100 + more));
    }
    assert_eq!(counter(&broker, "records_in"), 0);
    broker.stop();
    crate::verify::assert_sound(dir.path());
}

#[test]
fn format_1_after_a_clean_stop() {
    upgrade("format-1-stopped", 0);
}

#[test]
fn format_1_with_records_only_in_the_journal() {
    upgrade("format-1-killed", 20);
}
