//! Two disks with every kind of file and state, and a backup of them.

use std::fs;
use std::process::Command;

use kafka_protocol::ResponseError::TransactionalIdNotFound;
use kafka_protocol::messages::offset_for_leader_epoch_request::*;
use kafka_protocol::messages::*;
use serde_json::{Value, json};
use weirlog::node::admin::{self, Request};
use weirlog::node::history::Point;

use super::device::lasting;
use super::{assert_last_batch_is_a_retry, committed, offsets_from, unpack_into, value, weirlog};
use crate::clocks::decades_on;
use crate::common::*;
use crate::damage::names_in;
use crate::events;
use crate::verify::verify;

/// Nothing in it expires, however old the fixtures are.
const CONFIG: &str = r#"
[limits]
memory = "16MiB"
[topic_defaults]
retention = "forever"
[groups]
offsets_retention = "forever"
session_timeout = "24h"
[transactions]
max_timeout = "24h"
id_expiry = "36500d"
[mqtt]
session_expiry = "365d"
[[listener]]
address = "127.0.0.1:0"
[[listener]]
address = "127.0.0.1:0"
sasl = ["SCRAM-SHA-256", "SCRAM-SHA-512"]
[[listener]]
address = "127.0.0.1:0"
protocol = "mqtt"
[[mqtt.rule]]
filter = "+"
topic = "{1}"
"#;
/// Each has one of everything, with its name at the end of theirs. Only a killed broker has the last.
pub const ERAS: [&str; 3] = ["snapshot", "logged", "journal"];

pub fn config(disks: &Disks, letters: &str) -> String {
    disks.config(letters, &format!("witness = {:?}{CONFIG}", disks.text("w")))
}

pub fn uplink(centre: &Broker, topics: &str) -> String {
    format!("[[uplink]]\nbootstrap = '{}'\ntopics = ['{topics}']\nlinger = 0\n", centre.address())
}

#[track_caller]
pub fn ask(broker: &Broker, words: &str) -> Value {
    let words = Vec::from_iter(words.split(' ').chain(["--json"]));
    serde_json::from_str(&broker.run(&words).unwrap()).unwrap()
}

pub fn await_uplink(broker: &Broker, holds: impl Fn(&Value) -> bool) -> Value {
    wait_for_some(|| Some(ask(broker, "uplink status")[0].take()).filter(&holds))
}

pub fn mqtt_door(broker: &Broker) -> String {
    broker.status()["doors"][0]["addresses"][0].as_str().unwrap().into()
}

/// The committed values of a topic, on one line.
fn read(broker: &Broker, topic: &str) -> String {
    Vec::from_iter(weirlog(broker, &["consume", topic]).lines()).join(" ")
}

fn check_records(broker: &Broker, era: &str) {
    let (mut c, name) = (broker.connect(), format!("events-{era}"));
    let topic = Topic::named(&name);
    assert_eq!(c.log_start(&topic, 0), 20);
    assert_eq!(offsets_from(&mut c, &name, 0, 20), Vec::from_iter(20..100));
    assert_eq!(offsets_from(&mut c, &name, 1, 0), Vec::from_iter(0..10));
    assert_eq!(c.list_offset(&topic, 0, 1093).offset, 93);
    assert_last_batch_is_a_retry(&mut c, &topic, 90);
    assert_eq!(c.produce(&topic, 0, batch(&[value(&name, 0, 100)])), 100);
    assert!(weirlog(broker, &["topic", "describe", &name, "--json"]).contains("60000"));
    assert!(!weirlog(broker, &["topic", "list"]).contains("deleted"));

    let latest = Topic::named(&format!("latest-{era}"));
    assert_eq!(c.listing(&latest, 0), "2:a=2 3:b 4:c=1 5:a=3");
    broker.compact_now(&latest);
    assert_eq!(c.listing(&latest, 0), "3:b 4:c=1 5:a=3");
}

fn check_groups(broker: &Broker, era: &str) {
    let mut c = broker.connect();
    let [classic, consumer, emptied, deleted] =
        ["classic", "consumer", "emptied", "deleted"].map(|kind| format!("{kind}-{era}"));
    let id = GroupId(text(&classic));
    let groups = c.call(6, &DescribeGroupsRequest::default().with_groups(vec![id.clone()])).groups;
    assert_eq!(groups[0].group_state.as_str(), "Stable");
    let member = &groups[0].members[0];
    assert_eq!(member.member_assignment, era.as_bytes());
    let heartbeat = HeartbeatRequest::default()
        .with_group_id(id)
        .with_member_id(member.member_id.clone())
        .with_group_instance_id(Some(text("instance")))
        .with_generation_id(1);
    assert_eq!(c.call(4, &heartbeat).error_code, 0);

    let id = GroupId(text(&consumer));
    let describe = ConsumerGroupDescribeRequest::default().with_group_ids(vec![id.clone()]);
    let [member] = &c.call(0, &describe).groups.remove(0).members[..] else { panic!("not one") };
    assert_eq!(member.assignment.topic_partitions[0].partitions, [0, 1]);
    let heartbeat = ConsumerGroupHeartbeatRequest::default()
        .with_group_id(id)
        .with_member_id(text("stays"))
        .with_member_epoch(member.member_epoch);
    assert_eq!(c.call(1, &heartbeat).error_code, 0);

    assert_eq!(committed(&mut c, &deleted), []);
    let found = [classic, consumer, emptied].map(|group| committed(&mut c, &group));
    assert_eq!(found, [[(0, 20)], [(0, 30)], [(0, 40)]]);
}

fn check_transactions(broker: &Broker, era: &str, is_restored: bool) {
    let [name, group] = ["atomic", "staged"].map(|kind| format!("{kind}-{era}"));
    let topic = Topic::named(&name);
    let [mut open, mut ended] =
        [("open", Protocol::Second), ("ended", Protocol::Original)].map(|(kind, protocol)| {
            Transactor::new(broker.address(), &format!("{kind}-{era}"), protocol)
        });
    match era {
        "snapshot" => assert_eq!(ended.describe().error_code, TransactionalIdNotFound.code()),
        _ if is_restored => assert_eq!(ended.describe().error_code, 0),
        _ => assert_eq!(ended.state(), "CompleteAbort"),
    }
    assert_eq!(read(broker, &name), "committed");
    assert_eq!(committed(&mut open.c, &group), [(0, 1)]);
    let known = open.describe();
    if !is_restored {
        assert_eq!(known.transaction_state.as_str(), "Ongoing");
        open.adopt((known.producer_id.0, known.producer_epoch));
        open.commit();
    }
    ended.init();
    ended.write(&topic, 0, "new");
    ended.commit();
    let (values, offset) =
        if is_restored { ("committed new", 1) } else { ("committed open new", 3) };
    assert_eq!(read(broker, &name), values);
    assert_eq!(committed(&mut open.c, &group), [(0, offset)]);
    let given = open.c.call(4, &InitProducerIdRequest::default().with_transactional_id(None));
    assert!(given.producer_id > known.producer_id);
}

fn check_access(broker: &Broker, era: &str) {
    let topics_seen_by = |user: &str, mechanism| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_weirlog"));
        command.args(["topic", "list", "--json", "-b", &broker.addresses()[1]]);
        command.args(["--user", user, "--sasl", mechanism]).env("WEIRLOG_PASSWORD", user);
        let topics: Vec<Value> = serde_json::from_slice(&command.output().unwrap().stdout).ok()?;
        Some(Vec::from_iter(topics.iter().map(|topic| topic["topic"].clone())))
    };
    let user = format!("user-{era}");
    for mechanism in ["SCRAM-SHA-256", "SCRAM-SHA-512"] {
        assert_eq!(topics_seen_by(&user, mechanism).unwrap(), [json!(format!("events-{era}"))]);
    }
    assert!(!ask(broker, "user list").to_string().contains("gone"));
    let quotas = ask(broker, "quota list").to_string();
    assert!(quotas.contains(&user) && quotas.contains("1234567") && !quotas.contains("gone"));
}

fn check_mqtt(broker: &Broker, era: &str) {
    let (door, topic) = (mqtt_door(broker), format!("mqtt-{era}"));
    let mut device = lasting(4, &format!("device-{era}")).connect(&door);
    assert!(device.is_resumed());
    device.publish(2, 2, &topic, "held");
    device.release(2);
    device.publish(2, 1, &topic, "released");
    assert_eq!(read(broker, &topic), "released held released");
    assert!(!lasting(4, &format!("ended-{era}")).connect(&door).is_resumed());
}

/// It is another cluster than the one that they went to, so only the positions here tell what has gone.
fn check_uplink(broker: &Broker, config: String, eras: &[&str]) {
    let centre = Broker::builder().shards(1).start();
    broker.reload_with(config + &uplink(&centre, "sent-*")).unwrap();
    let status = await_uplink(broker, |status| {
        status["backlog_records"] == 0 && status["sent_records"] == eras.len()
    });
    assert_eq!(status["lost_records"], eras.len());
    eras.iter().for_each(|era| wait_for(|| read(&centre, &format!("sent-{era}")) == "waiting"));
}

/// Epoch 0 ended where a crash tore a write.
fn check_leader_epochs(broker: &Broker) {
    let (mut c, topic) = (broker.connect(), Topic::named("torn"));
    assert_eq!(read(broker, "torn"), "before after");
    let asked = OffsetForLeaderTopic::default().with_topic(topic.name);
    let asked = asked.with_partitions(vec![OffsetForLeaderPartition::default()]);
    let reply = c.call(4, &OffsetForLeaderEpochRequest::default().with_topics(vec![asked]));
    let end = &reply.topics[0].partitions[0];
    assert_eq!((end.error_code, end.leader_epoch, end.end_offset), (0, 0, 1));
}

fn check_disks(broker: &Broker, disks: &Disks) {
    assert_eq!(broker.disk_states().matches(":online").count(), 2);
    assert_eq!(broker.copies("events-snapshot").concat().matches(":in_sync").count(), 4);
    assert_eq!(broker.copies("pinned"), ["b:in_sync"]);
    assert!(!names_in(&disks.path("a/set-aside")).is_empty());
    let points: Vec<Point> =
        admin::ask(&broker.admin_socket(), &Request::History).unwrap().unwrap();
    let mut told = points.iter().flat_map(|point| &point.events);
    assert!(told.any(|event| event.message.contains("topic events-snapshot")));
}

fn assert_sound(disks: &Disks) {
    let (status, out, errors) = verify(&[&disks.path("a"), &disks.path("b")], &[]);
    assert!(status == 0 && errors.is_empty(), "{out}{errors}");
}

fn upgrade(disks: &Disks, eras: &[&str], is_restored: bool) {
    assert_sound(disks);
    let (config, (wrapper, _shim)) = (config(disks, "ab"), decades_on());
    let builder = Broker::builder().own_dirs().own_listeners().shards(3).wrapper(wrapper);
    let mut broker = builder.config(&config).start();
    broker.connect().await_cleanup();
    if !is_restored {
        check_disks(&broker, disks);
    }
    check_leader_epochs(&broker);
    assert_eq!(read(&broker, "pinned"), "alone");
    for era in eras {
        check_records(&broker, era);
        check_groups(&broker, era);
        check_transactions(&broker, era, is_restored);
        check_access(&broker, era);
        check_mqtt(&broker, era);
    }
    check_uplink(&broker, config.clone(), eras);
    broker.reload_with(config).unwrap();
    for kind in ["damage", "index_rebuilt", "mended"] {
        assert_eq!(events(&broker, kind), [""; 0]);
    }

    // What this version has added to the old files is read together with them.
    broker.kill();
    broker.restart();
    for era in eras {
        let name = format!("events-{era}");
        assert_eq!(offsets_from(&mut broker.connect(), &name, 0, 20), Vec::from_iter(20..101));
        check_groups(&broker, era);
    }
    broker.stop();
    assert_sound(disks);
}

fn unpacked(fixture: &str) -> Disks {
    let disks = Disks::new();
    unpack_into(&format!("{fixture}.tar.xz"), &disks.path(""));
    disks
}

#[test]
fn after_a_clean_stop() {
    upgrade(&unpacked("format-2-stopped"), &ERAS[..2], false);
}

#[test]
fn with_state_only_in_the_journals_and_a_backup_under_way() {
    let disks = unpacked("format-2-killed");
    upgrade(&disks, &ERAS, false);
    let held = ["a/held", "b/held"].map(|dir| fs::read_dir(disks.path(dir)).map(Iterator::count));
    assert_eq!(held.into_iter().flatten().sum::<usize>(), 0);
}

#[test]
fn restored_from_a_backup() {
    let disks = unpacked("format-2-backup");
    let mut restore = Command::new(env!("CARGO_BIN_EXE_weirlog"));
    restore.current_dir(disks.path("")).args(["restore", "backup", "--data-dir=a", "--data-dir=b"]);
    let output = restore.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    fs::create_dir(disks.path("w")).unwrap();
    upgrade(&disks, &ERAS[..2], true);
}
