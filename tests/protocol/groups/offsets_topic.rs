//! `__consumer_offsets`, which shows the groups' offsets to whoever asks for it.

use std::collections::BTreeMap;

use bytes::Buf;
use kafka_protocol::messages::{DescribeTopicPartitionsRequest, MetadataRequest};

use super::*;

const NAME: &str = "__consumer_offsets";

/// As a client that may create nothing asks for it.
fn look_up(c: &mut Connection) -> (Outcome, bool) {
    let request = metadata_request(&[NAME]).with_allow_auto_topic_creation(false);
    let topic = c.call(12, &request).topics.remove(0);
    (error(topic.error_code), topic.is_internal)
}

fn is_listed(c: &mut Connection) -> bool {
    let all = c.call(12, &MetadataRequest::default().with_topics(None)).topics;
    all.iter().any(|topic| topic.name == Some(topic_name(NAME)))
}

fn string(bytes: &mut &[u8]) -> String {
    let length = bytes.get_i16() as usize;
    String::from_utf8(bytes.copy_to_bytes(length).into()).unwrap()
}

/// What a reader from the start ends up with, each as `group topic-partition offset`.
fn shown(c: &mut Connection) -> Vec<String> {
    let (topic, mut offsets) = (Topic::named(NAME), BTreeMap::new());
    let earliest = list_offsets_request(&topic, &Vec::from_iter((0..32).map(|at| (at, EARLIEST))));
    let starts = c.call(9, &earliest).topics.remove(0).partitions;
    let mut unread = Vec::from_iter(starts.iter().map(|one| (one.partition_index, one.offset)));
    while !unread.is_empty() {
        let request = fetch_request(&topic, &std::mem::take(&mut unread));
        for partition in c.call(BY_NAME, &request).responses.remove(0).partitions {
            let records = records_in(&partition.records.unwrap_or_default());
            let next = records.last().map(|last| last.offset + 1);
            let next = next.filter(|&next| next < partition.high_watermark);
            unread.extend(next.map(|next| (partition.partition_index, next)));
            for record in records {
                let key = &mut record.key.as_deref().unwrap();
                assert_eq!(key.get_i16(), 1);
                let key = format!("{} {}-{}", string(key), string(key), key.get_i32());
                match record.value.as_deref() {
                    Some(value) => offsets.insert(key, (&value[2..]).get_i64()),
                    None => offsets.remove(&key),
                };
            }
        }
    }
    offsets.iter().map(|(key, offset)| format!("{key} {offset}")).collect()
}

#[test]
fn it_is_made_for_its_first_reader_and_follows_every_change() {
    let Some((broker, topic, mut group)) = start_own("") else { return };
    let mut c = broker.connect();
    group.commit(&topic, 0, 5);
    group.commit(&topic, 1, 6);
    assert!(!is_listed(&mut c));
    assert_eq!(look_up(&mut c), (None, true));
    assert_eq!(shown(&mut c), ["g t-0 5", "g t-1 6"]);
    let described = c.call(0, &DescribeTopicPartitionsRequest::default()).topics;
    assert_eq!(Vec::from_iter(described.iter().map(|topic| topic.is_internal)), [true, false]);

    group.commit(&topic, 0, 7);
    group.delete_offset(&topic, 1).unwrap();
    wait_for(|| shown(&mut c) == ["g t-0 7"]);

    let mut t = Transactor::start(broker.address(), "x", Protocol::Original);
    t.offset("g", &topic, 8);
    t.abort();
    t.offset("g", &topic, 9);
    group.commit(&topic, 2, 1);
    wait_for(|| shown(&mut c) == ["g t-0 7", "g t-2 1"]);
    t.commit();
    wait_for(|| shown(&mut c) == ["g t-0 9", "g t-2 1"]);

    c.call(5, &delete_request(vec![topic.name]));
    let again = c.create_topic("t", 1, &[]);
    group.commit(&again, 0, 2);
    wait_for(|| shown(&mut c) == ["g t-0 2"]);
    group.delete(2);
    wait_for(|| shown(&mut c).is_empty());
}

#[test]
fn it_catches_up_after_a_kill_and_after_its_own_deletion() {
    let Some((mut broker, topic, mut group)) = start_own("") else { return };
    group.commit(&topic, 0, 1);
    look_up(&mut group.c);
    // The changes behind this one wait for the next write, which the kill forestalls.
    group.commit(&topic, 1, 1);
    group.delete_offset(&topic, 0).unwrap();
    group.commit(&topic, 1, 2);
    broker.kill();
    broker.restart();
    let (mut c, mut group) = (broker.connect(), Group::on(&broker, "g"));
    wait_for(|| shown(&mut c) == ["g t-1 2"]);

    c.call(5, &delete_request(vec![topic_name(NAME)]));
    group.commit(&topic, 3, 4);
    assert!(!is_listed(&mut c));
    look_up(&mut c);
    assert_eq!(shown(&mut c), ["g t-1 2", "g t-3 4"]);
}

#[test]
fn no_client_writes_to_it_and_no_export_has_it() {
    let Some((broker, _, mut group)) = start_own("") else { return };
    look_up(&mut group.c);
    let refused = group.c.try_produce(&Topic::named(NAME), 0, batch(&["forged"]));
    assert_eq!(error(refused.error_code), Some(InvalidTopicException));
    let mut t = Transactor::start(broker.address(), "x", Protocol::Original);
    assert_eq!(t.try_add(3, &Topic::named(NAME), 0), Err(InvalidTopicException));
    assert_eq!(t.try_write(12, &Topic::named(NAME), 0, "forged"), Err(InvalidTopicException));
    assert!(t.describe().topics.is_empty());
    let exported = broker.run(&["export"]).unwrap();
    assert!(exported.contains("partitions = 4") && !exported.contains(NAME), "{exported}");
}

#[test]
fn the_records_of_a_group_with_a_long_id_are_not_all_held_at_once() {
    let Some((broker, _, mut group)) = start_own("") else { return };
    let topic = group.c.create_topic("wide", 5000, &[]);
    let mut long = Group::on(&broker, &"g".repeat(32_000));
    let request = long.commit_request(&topic, &Vec::from_iter((0..5000).map(|at| (at, 1))));
    assert!(long.send_commit(8, &request).iter().all(Option::is_none));
    let before = broker.peak_rss();
    look_up(&mut group.c);
    let ends =
        list_offsets_request(&Topic::named(NAME), &Vec::from_iter((0..32).map(|at| (at, LATEST))));
    wait_for(|| group.c.call(9, &ends).topics[0].partitions.iter().any(|end| end.offset == 5000));
    // The keys come to 160 MB.
    assert!(broker.peak_rss() - before < 80 << 20);
}
