//! Exactly once, whatever is lost, forgotten, copied or wiped.

use std::fs;
use std::path::Path;
use std::process::Command;

use kafka_protocol::messages::ApiKey::*;
use kafka_protocol::messages::{DeleteGroupsRequest, GroupId, ListTransactionsRequest};

use super::wire::Fault;
use super::*;

fn copy(from: &Path, to: &Path) {
    assert!(Command::new("cp").arg("-a").args([from, to]).status().unwrap().success());
}

#[test]
fn each_record_arrives_once_whichever_request_or_reply_is_lost() {
    let mut centre = Centre::start();
    let mut site = centre.site("");
    let (topic, mut expected) = (site.connect().create_topic("t", 1, &[]), Vec::new());
    let mut strike = |centre: &Centre, site: &Broker, fault| {
        centre.wire.arm(fault);
        expected.push(format!("{}:{fault:?}", expected.len()));
        write(site, &topic, expected.last().unwrap());
        wait_for(|| centre.wire.has_struck());
        expected.join(" ")
    };
    for api in [AddPartitionsToTxn, AddOffsetsToTxn, TxnOffsetCommit, Produce, EndTxn] {
        for fault in [Fault::Request(api), Fault::Reply(api)] {
            let all = strike(&centre, &site, fault);
            centre.await_values(&site, "t", &all);
        }
    }
    for api in [Produce, EndTxn] {
        let all = strike(&centre, &site, Fault::ReplyAndCut(api));
        site.kill();
        centre.broker.kill();
        centre.broker.restart();
        site.restart();
        let down = status_when(&site, |status| status.condition() == "down");
        assert!(
            down.backlog_records == 1 && down.last_error.unwrap().contains(&centre.wire.address)
        );
        centre.mend();
        centre.await_values(&site, "t", &all);
    }
    assert_eq!(status(&site).twin_ms, None);
}

#[test]
fn it_goes_on_where_it_was_when_upstream_has_forgotten_it() {
    let centre = Centre::with("[transactions]\nid_expiry = '1s'");
    let site = centre.site("");
    let topic = site.connect().create_topic("t", 1, &[]);
    write(&site, &topic, "a b");
    let id = drained(&site).id.unwrap();
    let mut c = centre.broker.connect();
    let list = ListTransactionsRequest::default();
    wait_for(|| c.call(0, &list).transaction_states.is_empty());
    c.call(2, &DeleteGroupsRequest::default().with_groups_names(vec![GroupId(text(&id))]));
    write(&site, &topic, "c");
    centre.await_values(&site, "t", "a b c");
    await_log(&site, "upstream no longer has the positions of 1 partition(s) of t");
}

#[test]
fn two_boxes_from_one_image_skip_nothing_and_say_so() {
    let (centre, scratch) = (Centre::start(), tempfile::tempdir().unwrap());
    let mut first = centre.site("");
    let topic = first.connect().create_topic("t", 1, &[]);
    write(&first, &topic, "shared");
    drained(&first);
    first.stop();
    copy(first.data_dir(), &scratch.path().join("image"));
    first.restart();
    write(&first, &topic, "a1 a2");
    drained(&first);

    centre.wire.cut();
    let second = Broker::builder().config(centre.uplink("")).data_dir(scratch.path().join("image"));
    let mut second = second.start();
    write(&second, &topic, "b1 b2 b3");
    centre.mend();
    centre.await_values(&second, "t", "shared a1 a2 b1 b2 b3");
    await_log(&second, "another box from the same image");
    second.restart();
    for (site, word) in [(&first, "a3"), (&second, "b4"), (&first, "a4")] {
        write(site, &topic, word);
        drained(site);
    }
    assert_eq!(centre.values("t"), "shared a1 a2 b1 b2 b3 a3 b4 a4");
    assert!(status(&first).id != status(&second).id && status(&first).twin_ms.is_none());
    assert!(second.status()["advice"].to_string().contains("uplink_twin"));
}

#[test]
fn twins_that_only_fence_each_other_part_too() {
    let (centre, scratch) = (Centre::start(), tempfile::tempdir().unwrap());
    let mut first = centre.site("");
    first.stop();
    copy(first.data_dir(), &scratch.path().join("image"));
    first.restart();
    let second =
        Broker::builder().config(centre.uplink("")).data_dir(scratch.path().join("image")).start();
    let sites = [(&first, "t1"), (&second, "t2")]
        .map(|(site, name)| (site, site.connect().create_topic(name, 1, &[])));
    for word in ["a", "b", "c", "d"] {
        for (site, topic) in &sites {
            write(site, topic, word);
            drained(site);
        }
    }
    assert_eq!([centre.values("t1"), centre.values("t2")], ["a b c d"; 2]);
    assert_ne!(status(&first).id, status(&second).id);
}

#[test]
fn a_box_that_is_restored_or_wiped_sends_all_that_is_new() {
    let (centre, scratch) = (Centre::start(), tempfile::tempdir().unwrap());
    let (mut site, backup) = (centre.site(""), scratch.path().join("backup"));
    let topic = site.connect().create_topic("t", 1, &[]);
    write(&site, &topic, "a");
    drained(&site);
    site.stop();
    copy(site.data_dir(), &backup);
    site.restart();
    write(&site, &topic, "b c d");
    drained(&site);
    site.stop();
    fs::remove_dir_all(site.data_dir()).unwrap();
    copy(&backup, site.data_dir());
    site.restart();
    write(&site, &topic, "restored");
    centre.await_values(&site, "t", "a b c d restored");

    site.stop();
    fs::remove_dir_all(site.data_dir()).unwrap();
    site.restart();
    write(&site, &site.connect().create_topic("t", 1, &[]), "wiped");
    centre.await_values(&site, "t", "a b c d restored wiped");
}

#[test]
fn a_restored_upstream_gets_again_what_deletion_and_compaction_have_left() {
    let (mut centre, scratch) = (Centre::start(), tempfile::tempdir().unwrap());
    let (site, backup) = (centre.site(""), scratch.path().join("backup"));
    centre.broker.connect().create_topic("t-keyed", 1, &[]);
    let mut c = site.connect();
    let topic = c.create_topic("t", 1, &[]);
    let keyed = c.create_topic("t-keyed", 1, &[("cleanup.policy", "compact")]);
    write(&site, &topic, "a");
    c.produce(&keyed, 0, pairs("j=1 k=2"));
    drained(&site);
    centre.wire.cut();
    centre.broker.stop();
    copy(centre.broker.data_dir(), &backup);
    centre.broker.restart();
    centre.mend();
    write(&site, &topic, "b c");
    c.produce(&keyed, 0, pairs("k=3"));
    drained(&site);
    c.delete_before(&topic, 0, 2);
    site.compact_now(&keyed);

    centre.wire.cut();
    centre.broker.stop();
    fs::remove_dir_all(centre.broker.data_dir()).unwrap();
    copy(&backup, centre.broker.data_dir());
    centre.broker.restart();
    centre.mend();
    write(&site, &topic, "d");
    centre.await_values(&site, "t", "a c d");
    centre.await_values(&site, "t-keyed", "1 2 3");
    assert_eq!(status(&site).twin_ms, None);
}

#[test]
fn a_log_that_has_lost_its_end_goes_on_from_where_its_epoch_ended() {
    let centre = Centre::start();
    let mut site = centre.site("");
    let topic = site.connect().create_topic("t", 1, &[]);
    write(&site, &topic, "a b c");
    drained(&site);
    centre.wire.cut();
    site.stop();
    let segment =
        fs::File::options().write(true).open(&site.files_of(&topic, 0, "log")[0]).unwrap();
    segment.set_len(batch(&["a"]).len() as u64).unwrap();
    for name in ["checkpoint.a", "checkpoint.b"] {
        fs::remove_file(site.data_dir().join(name)).unwrap();
    }
    fs::remove_dir_all(site.data_dir().join("journal")).unwrap();
    site.restart();
    write(&site, &topic, "x y z");
    assert_eq!(values(&committed(&site, "t", 0)), "a x y z");
    assert_eq!(status(&site).backlog_records, 3);
    centre.mend();
    centre.await_values(&site, "t", "a b c x y z");
    await_log(&site, "t-0 goes on at offset 1 and not at 3");
}
