//! What a backup holds, whatever the broker does meanwhile.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use kafka_protocol::messages::DeleteTopicsRequest;

use super::*;
use crate::metrics::commit;
use crate::uplink::committed_batches;

/// Each transaction writes to every partition, and moves its group on by one. Every third aborts.
fn transact(mut t: Transactor, topic: &Topic, is_done: &AtomicBool) {
    let (name, mut count) = (t.id.to_string(), 0);
    for round in (0..).take_while(|_| !is_done.load(Relaxed)) {
        (0..4).for_each(|partition| _ = t.write(topic, partition, &format!("{name} {count}")));
        t.offset(&name, topic, count + 1);
        t.end(round % 3 != 2);
        count += i64::from(round % 3 != 2);
    }
}

#[test]
fn under_load_transactions_are_whole_and_no_offset_is_past_its_log() {
    let (disks, is_done) = (Disks::new(), AtomicBool::new(false));
    let broker = disks.broker("ab", "").shards(3).start();
    let (topic, plain) = (broker.fill("t", 4, 0, &[]), broker.fill("plain", 1, 0, &[]));
    let targets = ["c", "def", "gh"];
    std::thread::scope(|scope| {
        for (name, protocol) in ["one", "two"].into_iter().zip(PROTOCOLS) {
            let t = Transactor::start(broker.address(), name, protocol);
            scope.spawn(|| transact(t, &topic, &is_done));
        }
        scope.spawn(|| {
            let mut c = broker.connect();
            while !is_done.load(Relaxed) {
                let offset = c.produce(&plain, 0, batch(&["value"]));
                commit(&mut c, "reader", &plain, 0, offset + 1);
            }
        });
        let mut c = broker.connect();
        wait_for(|| c.list_offset(&topic, 3, LATEST).offset > 16);
        let outcomes =
            targets.map(|letters| back_up(&broker, &disks, &[]).and(restore(&disks, letters)));
        is_done.store(true, Relaxed);
        outcomes.map(Result::unwrap)
    });
    for letters in targets {
        let copy = disks.broker(letters, "").start();
        let (mut c, mut old) = (copy.connect(), broker.connect());
        let records = c.fetch_all(&plain, 0);
        assert!(old.fetch_all(&plain, 0).starts_with(&records));
        assert!(
            (0..=1).contains(&(records.len() as i64 - committed_offset(&mut c, "reader", &plain)))
        );
        let counts = ["one", "two"].map(|name| (name, committed_offset(&mut c, name, &topic)));
        for partition in 0..4 {
            wait_for(|| {
                let data = c.fetch(&topic, partition, 0);
                data.last_stable_offset == data.high_watermark
            });
            let read = records_in(&committed_batches(&copy, "t", partition).concat());
            let values = Vec::from_iter(
                read.iter().flat_map(|one| str::from_utf8(one.value.as_ref()?).ok()),
            );
            for (name, count) in counts {
                let expected = (0..count).map(|number| format!("{name} {number}"));
                assert!(
                    expected.eq(values.iter().copied().filter(|v| v.starts_with(name))),
                    "{values:?}"
                );
            }
        }
    }
}

#[test]
fn a_second_backup_copies_what_is_new_and_drops_what_is_deleted() {
    let (disks, broker) = (Disks::new(), Broker::builder().shards(2).start());
    let (topic, mut c) = (broker.fill("t", 1, 250, &[SMALL_SEGMENTS]), broker.connect());
    let copied = |flags| back_up(&broker, &disks, flags).unwrap()["copied_bytes"].as_u64().unwrap();
    assert!(copied(&[]) > 2_500_000);
    assert_eq!(copied(&[]), 0);
    c.produce(&topic, 0, batch(&[[1; 5000]]));
    c.delete_before(&topic, 0, 120);
    assert!((5000..7000).contains(&copied(&[])));
    let files = files_in(&disks.path("backup"));
    assert!(bytes_in(&disks.path("backup")) < 1_600_000);
    assert!(files.iter().all(|file| file.metadata().unwrap().permissions().mode() & 0o077 == 0));
    assert!(files_in(&broker.data_dir().join("held")).is_empty());

    fs::remove_file(files.iter().max_by_key(|file| file.metadata().unwrap().len()).unwrap())
        .unwrap();
    assert!((1_000_000..1_100_000).contains(&copied(&[])));
    assert!(copied(&["--full"]) > 1_400_000);
    let mut copy = restored(&disks, "a");
    assert!(copy.connect().fetch_from(&topic, 0, 120) == c.fetch_from(&topic, 0, 120));
    assert_eq!(copy.connect().log_start(&topic, 0), 120);
    copy.stop();
    assert!(!copy.stderr().contains("rebuilt"));
    weirlog(&["verify", &disks.text("a")]).unwrap();
}

#[test]
fn retention_compaction_moves_and_deletion_go_on_and_leave_the_cut_alone() {
    let disks = Disks::new();
    let broker = disks.broker("ab", "").start();
    let (lone, mut c) = ([SMALL_SEGMENTS, ("weirlog.copies", "1")], broker.connect());
    broker.fill("first", 1, 200, &[]);
    let [trimmed, moved, deleted] =
        ["trimmed", "moved", "deleted"].map(|name| broker.fill(name, 1, 3, &lone));
    let compacted = c.create_topic("compacted", 1, &[("cleanup.policy", "compact")]);
    c.produce(&compacted, 0, pairs("k=1 k=2"));
    let topics = [&trimmed, &moved, &deleted, &compacted];
    let before = topics.map(|topic| c.fetch_all(topic, 0));
    let (from, to) = if broker.copies("moved") == ["a:in_sync"] { ("a", "b") } else { ("b", "a") };

    let backup = Halted::backup(&broker, &disks);
    c.delete_before(&trimmed, 0, 3);
    broker.compact_now(&compacted);
    broker.disk(&format!("move moved --to {to}")).unwrap();
    c.call(5, &DeleteTopicsRequest::default().with_topic_names(vec![deleted.name.clone()]));
    let is_gone = |disk, topic| !disks.log_dir(disk, topic, 0).exists();
    wait_for(|| is_gone("a", &deleted) && is_gone("b", &deleted) && is_gone(from, &moved));
    backup.finish().unwrap();

    let copy = restored(&disks, "c");
    assert!(topics.map(|topic| copy.connect().fetch_all(topic, 0)) == before);
}

#[test]
fn a_disk_that_is_short_of_room_takes_back_what_only_a_backup_holds() {
    let disks = Disks::new();
    let mut broker = disks.broker("a", "").start();
    let topic = broker.fill("t", 1, 400, &[SMALL_SEGMENTS]);
    let backup = Halted::backup(&broker, &disks);
    broker.connect().delete_before(&topic, 0, 400);
    assert!(bytes_in(&disks.path("a/held")) > 2_000_000);
    broker.reload_with(disks.config("a", "keep_free = '1000TB'")).unwrap();
    wait_for(|| bytes_in(&disks.path("a/held")) < 100_000);
    assert_says(backup.finish(), "the broker has let go of t-0");

    broker.reload_with(disks.config("a", "")).unwrap();
    wait_for(|| broker.connect().try_produce(&topic, 0, batch(&["room"])).error_code == 0);
    broker.fill("u", 1, 400, &[SMALL_SEGMENTS]);
    drop(Halted::backup(&broker, &disks));
    assert!(bytes_in(&disks.path("a/held")) > 0);
    broker.restart();
    wait_for(|| files_in(&disks.path("a/held")).is_empty());
}

#[test]
fn a_segment_that_a_scrub_has_mended_is_copied_again_even_if_it_has_grown() {
    let disks = Disks::new();
    let mut broker = disks.broker("ab", "").start();
    let topics = ["t", "u"].map(|name| broker.fill(name, 1, 3, &[]));
    broker.stop();
    // Whichever disk the backup reads, it meets damage in one of the rounds.
    for (disk, target) in [("a", "c"), ("b", "d")] {
        topics.iter().for_each(|topic| disks.damage(disk, topic));
        broker.restart();
        back_up(&broker, &disks, &["--full"]).unwrap();
        broker.disk("scrub").unwrap();
        broker.connect().produce(&topics[0], 0, batch(&["more"]));
        back_up(&broker, &disks, &[]).unwrap();
        assert_eq!(back_up(&broker, &disks, &[]).unwrap()["copied_bytes"], 0);
        broker.stop();
        restore(&disks, target).unwrap();
        weirlog(&["verify", &disks.text(target)]).unwrap();
    }
}

#[test]
fn a_data_path_that_is_not_utf8_is_served_and_backed_up() {
    let disks = Disks::new();
    let dir = disks.path("").join(OsStr::from_bytes(b"caf\xe9"));
    let broker = Broker::builder().shards(1).data_dir(dir).start();
    let topic = broker.fill("t", 1, 2, &[]);
    back_up(&broker, &disks, &[]).unwrap();
    assert_eq!(restored(&disks, "a").connect().fetch_all(&topic, 0).len(), 2);
}
