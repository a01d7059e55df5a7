//! A restored box, or one with another's disks, as the clients of the old one meet it.

use std::os::unix::fs::{MetadataExt, chown};

use kafka_protocol::ResponseError::{InvalidProducerIdMapping, OffsetOutOfRange};
use kafka_protocol::messages::offset_for_leader_epoch_request::*;
use kafka_protocol::messages::{InitProducerIdRequest, OffsetForLeaderEpochRequest};

use super::*;
use crate::metrics::commit;
use crate::uplink::committed_batches;

fn end_of_epoch(c: &mut Connection, topic: &Topic, epoch: i32) -> i64 {
    let asked = OffsetForLeaderTopic::default()
        .with_topic(topic.name.clone())
        .with_partitions(vec![OffsetForLeaderPartition::default().with_leader_epoch(epoch)]);
    let request = OffsetForLeaderEpochRequest::default().with_topics(vec![asked]);
    c.call(4, &request).topics[0].partitions[0].end_offset
}

fn new_producer_id(broker: &Broker) -> i64 {
    let request = InitProducerIdRequest::default().with_transactional_id(None);
    broker.connect().call(4, &request).producer_id.0
}

#[test]
fn epochs_and_producer_ids_rise_above_all_that_the_lost_box_handed_out() {
    let (disks, mut old) = (Disks::new(), Broker::builder().shards(2).start());
    let topic = old.fill("t", 1, 3, &[]);
    back_up(&old, &disks, &[]).unwrap();
    let later = old.fill("later", 1, 0, &[]);
    old.connect().produce(&topic, 0, batch(&["lost", "too"]));
    old.restart();
    let lost_id = new_producer_id(&old);

    let new = restored(&disks, "a");
    let mut c = new.connect();
    assert_eq!(new.status()["cluster_id"], old.status()["cluster_id"]);
    c.produce(&topic, 0, batch(&["past", "the", "old", "end"]));
    // The old box may have gone through any of them.
    assert_eq!([0, 1, 500_000].map(|epoch| end_of_epoch(&mut c, &topic, epoch)), [3; 3]);
    assert_ne!(c.create_topic("later", 1, &[]).id, later.id);
    assert!(c.list_offset(&later, 0, LATEST).leader_epoch > 500_000);
    let first_id = new_producer_id(&new);
    assert!(first_id > lost_id + 1_000_000_000);
    assert!(new_producer_id(&restored(&disks, "b")) > first_id + 1000);
}

#[test]
fn a_producer_that_went_on_cannot_finish_the_transaction_that_the_backup_caught() {
    let (disks, old) = (Disks::new(), Broker::builder().shards(2).start());
    let topic = old.fill("t", 2, 0, &[]);
    let mut all = PROTOCOLS.map(|one| Transactor::start(old.address(), &format!("{one:?}"), one));
    for t in &mut all {
        t.write(&topic, 0, "half");
        t.offset("g", &topic, 1);
    }
    back_up(&old, &disks, &[]).unwrap();
    let new = restored(&disks, "a");
    for t in &mut all {
        t.write(&topic, 1, "the other half");
        t.commit();
        let (mut survivor, lost) = (t.twin_at(new.address()), t.identity());
        assert_eq!(survivor.try_end(t.protocol.pick(4, 5), true), Err(InvalidProducerIdMapping));
        assert!(survivor.try_write(t.protocol.pick(11, 12), &topic, 0, "late").is_err());
        survivor.init();
        assert_ne!(survivor.producer_id, lost.0);
        survivor.write(&topic, 0, "fresh");
        survivor.commit();
    }
    let read = records_in(&committed_batches(&new, "t", 0).concat());
    assert_eq!(Vec::from_iter(read.into_iter().flat_map(|one| one.value)), [b"fresh"; 2]);
    assert_eq!(committed_offset(&mut new.connect(), "g", &topic), -1);
    assert!(!new.stderr().contains("ERROR"));
}

#[test]
fn metadata_alone_gives_empty_logs_that_go_on_from_their_ends() {
    let (disks, old) = (Disks::new(), Broker::builder().shards(2).start());
    let topic = old.fill("t", 2, 50, &[("retention.ms", "77000000")]);
    commit(&mut old.connect(), "g", &topic, 0, 20);
    fs::write(disks.path("password"), "a long enough password").unwrap();
    old.run(&["user", "add", "ann", "--password-file", &disks.text("password")]).unwrap();
    old.run(&["acl", "add", "ann", "--topic", "t", "--operation", "read"]).unwrap();
    Transactor::start(old.address(), "open", Protocol::Second).write(&topic, 1, "undecided");
    back_up(&old, &disks, &["--metadata-only"]).unwrap();
    assert!(bytes_in(&disks.path("backup")) < 50_000);

    let mut new = restored(&disks, "a");
    let mut c = new.connect();
    assert_eq!(new.run(&["export"]).unwrap(), old.run(&["export"]).unwrap());
    assert_eq!((c.log_start(&topic, 0), committed_offset(&mut c, "g", &topic)), (50, 20));
    assert_eq!(c.fetch(&topic, 0, 20).error_code, OffsetOutOfRange.code());
    assert_eq!(c.fetch(&topic, 1, 51).last_stable_offset, 51);
    assert_eq!(c.produce(&topic, 0, batch(&["next"])), 50);
    new.kill();
    new.restart();
    assert_eq!(new.connect().fetch_from(&topic, 0, 50).len(), 1);
    new.stop();
    weirlog(&["verify", &disks.text("a")]).unwrap();
}

#[test]
fn a_restore_takes_more_disks_later_whatever_the_old_witness_remembers() {
    let disks = Disks::new();
    let witness = format!("witness = {:?}", disks.text("witness"));
    let mut old = disks.broker("ab", &witness).start();
    let topic = old.fill("t", 2, 3, &[("weirlog.disks", "a,b")]);
    back_up(&old, &disks, &[]).unwrap();
    old.restart();
    old.kill();
    restore(&disks, "c").unwrap();
    let mut new = disks.broker("cd", &witness).shards(3).start();
    new.await_copies("t", &["c:in_sync d:in_sync"; 2]);
    new.restart();
    assert_eq!(new.connect().fetch_all(&topic, 1).len(), 3);

    // Only root can give files away.
    fs::create_dir(disks.path("e")).unwrap();
    let _ = chown(disks.path("e"), Some(12345), None);
    restore(&disks, "e").unwrap();
    let owner = |path: &PathBuf| path.metadata().unwrap().uid();
    assert!(files_in(&disks.path("e")).iter().all(|file| owner(file) == owner(&disks.path("e"))));
}

#[test]
fn the_disks_of_one_box_work_in_another_under_other_paths_and_in_another_order() {
    let (old_box, new_box) = (Disks::new(), Disks::new());
    let witness = |disks: &Disks| format!("witness = {:?}", disks.text("witness"));
    let mut old = old_box.broker("abcd", &witness(&old_box)).start();
    let topics =
        [("t", "1"), ("u", "2")].map(|(name, n)| old.fill(name, 4, 2, &[("weirlog.copies", n)]));
    commit(&mut old.connect(), "g", &topics[0], 0, 1);
    let cluster_id = old.status()["cluster_id"].clone();
    old.kill();
    for (from, to) in [("a", "c"), ("b", "z"), ("c", "a"), ("d", "y")] {
        fs::rename(old_box.path(from), new_box.path(to)).unwrap();
    }
    let new = new_box.broker("yazc", &witness(&new_box)).shards(3).start();
    let mut c = new.connect();
    assert_eq!(new.disk_states().matches(":online").count(), 4);
    for (topic, partition) in
        topics.iter().flat_map(|topic| (0..4).map(move |index| (topic, index)))
    {
        assert_eq!(c.produce(topic, partition, batch(&["more"])), 2);
        assert_eq!(c.fetch_all(topic, partition).len(), 3);
    }
    assert_eq!(committed_offset(&mut c, "g", &topics[0]), 1);
    assert_eq!(new.status()["cluster_id"], cluster_id);
    assert_eq!(new.status()["counters"]["copied_bytes"], 0);
    back_up(&new, &new_box, &[]).unwrap();
}

#[test]
fn a_surviving_disk_of_the_old_box_does_not_displace_the_restore() {
    let disks = Disks::new();
    let mut broker = disks.broker("ab", "").start();
    let topic = broker.fill("t", 1, 2, &[]);
    back_up(&broker, &disks, &[]).unwrap();
    broker.stop();
    fs::remove_dir_all(disks.path("a")).unwrap();
    restore(&disks, "a").unwrap();
    let (said, [a, b]) = (broker.failed_start(), ["a", "b"].map(|name| disks.path(name)));
    assert!(said.contains(&format!("{b:?}: it is from before the restore into {a:?}")), "{said}");
    assert_eq!(disks.broker("a", "").start().connect().fetch_all(&topic, 0).len(), 2);
}
