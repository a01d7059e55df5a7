//! Writes the fixtures that `format_2.rs` opens. `tests/fixtures/README.md` says when and how.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::process::Command;

use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::offset_commit_request::*;
use kafka_protocol::messages::offset_delete_request::*;
use kafka_protocol::messages::sync_group_request::SyncGroupRequestAssignment;
use kafka_protocol::messages::*;
use weirlog::record::{Builder, Codec, crc32c};

use super::device::{hello, lasting};
use super::format_2::{ERAS, ask, await_uplink, config, mqtt_door, uplink};
use super::{value, weirlog};
use crate::common::*;

const TWO_COPIES: (&str, &str) = ("weirlog.copies", "2");
/// Of each kind, for groups and for transactions.
const STATE_LOGS: u32 = 32;

struct Site {
    broker: Broker,
    centre: Broker,
    disks: Disks,
    /// Of the disks in use.
    letters: &'static str,
}

/// Stands for a member's id and its epoch.
const NOBODY: (&str, i32) = ("", -1);

fn commit(c: &mut Connection, group: &str, who: (&str, i32), topic: &Topic, at: (i32, i64)) {
    let partition = OffsetCommitRequestPartition::default().with_partition_index(at.0);
    let topic = OffsetCommitRequestTopic::default().with_name(topic.name.clone());
    let request = OffsetCommitRequest::default()
        .with_group_id(GroupId(text(group)))
        .with_member_id(text(who.0))
        .with_generation_id_or_member_epoch(who.1)
        .with_topics(vec![topic.with_partitions(vec![partition.with_committed_offset(at.1)])]);
    assert_eq!(c.call(9, &request).topics[0].partitions[0].error_code, 0);
}

/// A long id that has the same state log as `id`.
fn neighbour(id: &str) -> String {
    let log = |id: &str| crc32c(id.as_bytes()) % STATE_LOGS;
    (0..).map(|number| format!("{number:.<30000}")).find(|long| log(long) == log(id)).unwrap()
}

/// The released one, which also writes a backup.
fn binary() -> Command {
    Command::new(std::env::var("WEIRLOG_BINARY").expect("WEIRLOG_BINARY names the release"))
}

impl Site {
    fn configure(&self, change: impl Fn(String) -> String) {
        self.broker.reload_with(change(config(&self.disks, self.letters))).unwrap();
    }

    fn records(&self, era: &str) -> Topic {
        let (mut c, name) = (self.broker.connect(), format!("events-{era}"));
        let topic = c.create_topic(&name, 1, &[TWO_COPIES]);
        c.change_setting(&topic, "internal.segment.bytes", "60000");
        weirlog(&self.broker, &["topic", "alter", &name, "--partitions", "2"]);
        let producer = c.call(4, &InitProducerIdRequest::default().with_transactional_id(None));
        for (partition, codec, count) in [(0, Codec::None, 100), (1, Codec::Zstd, 10)] {
            for first in (0..count).step_by(10) {
                let mut builder = Builder::new(codec);
                builder.producer(producer.producer_id.0, 0, first as i32);
                for offset in first..first + 10 {
                    builder.push(1000 + offset, None, Some(&value(&name, partition, offset)), &[]);
                }
                c.produce(&topic, partition, builder.finish());
            }
        }
        c.delete_before(&topic, 0, 20);

        let forever = i64::MAX.to_string();
        let settings = [("cleanup.policy", "compact"), ("delete.retention.ms", &forever)];
        let never_by_itself = [("min.cleanable.dirty.ratio", "1"), ("segment.ms", &forever)];
        let settings = [&settings[..], &never_by_itself, &[TWO_COPIES]].concat();
        let latest = c.create_topic(&format!("latest-{era}"), 1, &settings);
        c.produce(&latest, 0, pairs("a=1 b=1 a=2 b"));
        self.broker.compact_now(&latest);
        c.produce(&latest, 0, pairs("c=1 a=3"));

        let deleted = c.create_topic("deleted", 1, &[TWO_COPIES]);
        c.produce(&deleted, 0, batch(&["gone"]));
        weirlog(&self.broker, &["topic", "delete", "deleted", "--yes"]);
        topic
    }

    fn classic_group(&self, era: &str, topic: &Topic) {
        let (mut c, id) = (self.broker.connect(), GroupId(text(&format!("classic-{era}"))));
        let join = JoinGroupRequest::default()
            .with_group_id(id.clone())
            .with_group_instance_id(Some(text("instance")))
            .with_session_timeout_ms(1_800_000)
            .with_rebalance_timeout_ms(60_000)
            .with_protocol_type(text("fixture"))
            .with_protocols(vec![JoinGroupRequestProtocol::default().with_name(text("any"))]);
        let member = c.call(9, &join).member_id;
        let given = SyncGroupRequestAssignment::default().with_member_id(member.clone());
        let sync = SyncGroupRequest::default()
            .with_group_id(id.clone())
            .with_member_id(member.clone())
            .with_generation_id(1)
            .with_assignments(vec![given.with_assignment(era.to_owned().into())]);
        assert_eq!(c.call(4, &sync).error_code, 0);
        commit(&mut c, &id, (&member, 1), topic, (0, 20));
    }

    fn other_groups(&self, era: &str, topic: &Topic) {
        let mut c = self.broker.connect();
        let [consumer, emptied, deleted] =
            ["consumer", "emptied", "deleted"].map(|kind| format!("{kind}-{era}"));
        let mut beat = |group: &str, member, epoch| {
            let request = ConsumerGroupHeartbeatRequest::default()
                .with_group_id(GroupId(text(group)))
                .with_member_id(text(member))
                .with_member_epoch(epoch)
                .with_rebalance_timeout_ms(60_000)
                .with_subscribed_topic_names(Some(vec![topic.name.clone()]))
                .with_topic_partitions(Some(Vec::new()));
            let reply = c.call(1, &request);
            assert_eq!(reply.error_code, 0);
            reply.member_epoch
        };
        for group in [&consumer, &emptied] {
            beat(group, "leaves", 0);
            beat(group, "leaves", -1);
        }
        let epoch = beat(&consumer, "stays", 0);
        commit(&mut c, &consumer, ("stays", epoch), topic, (0, 30));
        for (group, at) in [(&emptied, (0, 40)), (&emptied, (1, 5)), (&deleted, (0, 50))] {
            commit(&mut c, group, NOBODY, topic, at);
        }
        let second = OffsetDeleteRequestPartition::default().with_partition_index(1);
        let doomed = OffsetDeleteRequestTopic::default().with_name(topic.name.clone());
        let request = OffsetDeleteRequest::default().with_group_id(GroupId(text(&emptied)));
        c.call(0, &request.with_topics(vec![doomed.with_partitions(vec![second])]));
        weirlog(&self.broker, &["group", "delete", &deleted, "--yes"]);
    }

    fn transactions(&self, era: &str) {
        let topic = self.broker.connect().create_topic(&format!("atomic-{era}"), 1, &[TWO_COPIES]);
        let (address, group) = (self.broker.address(), format!("staged-{era}"));
        let mut ended = Transactor::start(address, &format!("ended-{era}"), Protocol::Original);
        for (value, offset) in [("committed", 1), ("aborted", 2)] {
            ended.write(&topic, 0, value);
            ended.offset(&group, &topic, offset);
            if value == "committed" { ended.commit() } else { ended.abort() }
        }
        let mut open = Transactor::new(address, &format!("open-{era}"), Protocol::Second);
        open.timeout_ms = 86_400_000;
        open.init();
        open.write(&topic, 0, "open");
        open.offset(&group, &topic, 3);
    }

    fn access(&self, era: &str) {
        let (user, file) = (format!("user-{era}"), self.disks.text("password"));
        fs::write(&file, &user).unwrap();
        for name in [&user, "gone"] {
            ask(&self.broker, &format!("user add {name} --password-file {file}"));
            ask(&self.broker, &format!("quota set --user {name} --produce 1234567"));
        }
        for words in [
            format!("acl add {user} --producer --topic events- --prefix"),
            format!("acl add {user} --producer --topic latest-{era}"),
            format!("acl remove {user} --producer --topic latest-{era} --yes"),
            "quota remove --user gone".into(),
            "user delete gone --yes".into(),
        ] {
            ask(&self.broker, &words);
        }
        for other in ERAS.into_iter().filter(|other| *other != era) {
            let denial = format!("--deny --operation describe --topic events-{other}");
            ask(&self.broker, &format!("acl add {user} {denial}"));
        }
    }

    fn mqtt(&self, era: &str) {
        let (door, topic) = (mqtt_door(&self.broker), format!("mqtt-{era}"));
        for session in [lasting, hello] {
            session(4, &format!("ended-{era}")).connect(&door).leave(&[]);
        }
        let mut device = lasting(4, &format!("device-{era}")).connect(&door);
        device.publish(2, 1, &topic, "released");
        device.release(1);
        device.publish(2, 2, &topic, "held");
        device.leave(&[]);
    }

    fn forwarding(&self, era: &str) {
        let (mut c, name) = (self.broker.connect(), format!("sent-{era}"));
        let topic = c.create_topic(&name, 1, &[TWO_COPIES]);
        self.centre.connect().create_topic(&name, 1, &[("max.message.bytes", "500")]);
        for value in ["forwarded", &"refused".repeat(100), "forwarded"] {
            c.produce(&topic, 0, batch(&[value]));
        }
        self.configure(|config| config + &uplink(&self.centre, &name));
        wait_for(|| self.broker.run(&["uplink", "skip", &name, "0", "--yes"]).is_ok());
        await_uplink(&self.broker, |status| status["backlog_records"] == 0);
        self.configure(|config| config);
        c.produce(&topic, 0, batch(&["waiting"]));
    }

    fn one_of_everything(&self, era: &str) {
        let topic = self.records(era);
        self.classic_group(era, &topic);
        self.other_groups(era, &topic);
        self.transactions(era);
        self.access(era);
        self.mqtt(era);
        self.forwarding(era);
    }

    /// Writes over 1 MiB to each state log that holds something, which then becomes a snapshot.
    fn force_snapshots(&self) {
        let (mut c, address) = (self.broker.connect(), self.broker.address());
        let topic = Topic::named("events-snapshot");
        for kind in ["classic", "consumer", "emptied", "staged"] {
            let group = neighbour(&format!("{kind}-snapshot"));
            (0..40).for_each(|offset| commit(&mut c, &group, NOBODY, &topic, (0, offset)));
        }
        let id = neighbour("open-snapshot");
        (0..40).for_each(|_| _ = Transactor::start(address, &id, Protocol::Original));
        let (door, id) = (mqtt_door(&self.broker), ".".repeat(1000));
        (0..600).for_each(|_| lasting(4, &id).connect(&door).leave(&[]));
        (0..250).for_each(|ms| c.change_setting(&topic, "flush.ms", &ms.to_string()));
    }

    /// Its journals are full of that padding, so the first disk makes way for two others.
    fn change_disks(&mut self) {
        self.letters = "xab";
        self.configure(|config| config);
        for order in ["drain x", "forget x"] {
            self.broker.disk(order).unwrap();
        }
        self.letters = "ab";
        self.configure(|config| config.replace("36500d", "1s"));
        let mut ended = Transactor::new(self.broker.address(), "ended-snapshot", Protocol::Second);
        wait_for(|| ended.describe().error_code != 0);
        self.configure(|config| config);
    }

    /// Leaves a leader epoch, a file in `set-aside/` and one in `mended/`.
    fn mishaps(&mut self) {
        let mut c = self.broker.connect();
        let pinned = c.create_topic("pinned", 1, &[("weirlog.disks", "b")]);
        c.produce(&pinned, 0, batch(&["alone"]));
        let torn = c.create_topic("torn", 1, &[TWO_COPIES]);
        c.produce(&torn, 0, batch(&["before"]));
        let mended = self.broker.fill("mended", 1, 1, &[]);
        self.broker.restart();
        self.broker.kill();
        for disk in ["a", "b"] {
            let segment = self.disks.log_dir(disk, &torn, 0).join(format!("{:020}.log", 0));
            File::options().append(true).open(segment).unwrap().write_all(b"torn").unwrap();
        }
        self.broker.restart();
        self.broker.connect().produce(&torn, 0, batch(&["after"]));
        self.disks.damage("a", &mended);
        self.broker.disk("scrub").unwrap();
    }

    fn backup(&self, name: &str) -> Command {
        let mut command = binary();
        command
            .args(["backup", &self.disks.text(name), "--socket"])
            .arg(self.broker.admin_socket());
        command
    }

    fn pack(&self, name: &str, members: &[&str]) {
        let out = std::env::var("WEIRLOG_FIXTURES").expect("WEIRLOG_FIXTURES names a directory");
        let mut tar = Command::new("tar");
        tar.args(["--sparse", "--hole-detection=raw", "--sort=name", "--owner=0", "--group=0"]);
        tar.args(["--exclude=admin.sock", "--xz", "-cf"]);
        tar.arg(Path::new(&out).join(format!("{name}.tar.xz")));
        assert!(tar.arg("-C").arg(self.disks.path("")).args(members).status().unwrap().success());
    }
}

#[test]
#[ignore = "it makes fixtures, once for each format"]
fn write_fixtures() {
    let disks = Disks::new();
    fs::create_dir(disks.path("w")).unwrap();
    let builder = Broker::builder().own_dirs().own_listeners().shards(2);
    let broker = builder.config(config(&disks, "x")).start();
    let mut site = Site { broker, centre: Broker::start(), disks, letters: "x" };
    site.one_of_everything(ERAS[0]);
    site.force_snapshots();
    site.change_disks();
    site.mishaps();
    site.one_of_everything(ERAS[1]);
    assert!(site.backup("backup").status().unwrap().success());
    site.pack("backup", &["backup"]);
    site.broker.stop();
    site.pack("stopped", &["a", "b", "w"]);

    site.broker.restart();
    let mut slow = site.backup("slow").args(["--rate", "1KiB"]).spawn().unwrap();
    wait_for(|| site.disks.path("slow/files").exists());
    site.one_of_everything(ERAS[2]);
    site.broker.kill();
    slow.kill().unwrap();
    slow.wait().unwrap();
    site.pack("killed", &["a", "b", "w"]);
}
