//! A small loop-mounted ext4 that really fills. These need root: `tests/long disk`.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::PathBuf;
use std::process::Command;

use kafka_protocol::messages::GroupId;
use tempfile::TempDir;

use super::site::{Site, commit};
use super::{drop_oldest, fill_by_producing};
use crate::common::*;

const IMAGE_BYTES: u64 = 128 << 20;
/// What ext4 leaves of that for files.
const CAPACITY: usize = 100 << 20;
const BACK_ENDS: [&str; 2] = ["auto", "threads"];

/// Unmounted when dropped, which also frees its loop device.
struct Ext4(TempDir);

#[track_caller]
fn run(command: &mut Command) {
    assert!(command.status().unwrap().success(), "{command:?} failed");
}

impl Ext4 {
    fn mount() -> Ext4 {
        let scratch = tempfile::tempdir().unwrap();
        let [image, root] = ["image", "root"].map(|name| scratch.path().join(name));
        File::create(&image).unwrap().set_len(IMAGE_BYTES).unwrap();
        fs::create_dir(&root).unwrap();
        // No blocks are reserved for root, which the broker runs as here.
        run(Command::new("mkfs.ext4").args(["-q", "-m", "0", "-b", "4096"]).arg(&image));
        run(Command::new("mount").args(["-o", "loop"]).args([&image, &root]));
        Ext4(scratch)
    }

    fn root(&self) -> PathBuf {
        self.0.path().join("root")
    }

    fn broker(&self, io: &str) -> Builder {
        let config = format!("[storage]\nio = {io:?}");
        Broker::builder().data_dir(self.root().join("data")).config(config)
    }

    /// Takes every free block, as another program might.
    fn fill(&self) {
        let filler = File::options().create(true).append(true).open(self.root().join("filler"));
        let mut filler = filler.unwrap();
        wait_for(|| {
            for size in [1 << 20, 4096] {
                let piece = vec![1; size];
                let error =
                    std::iter::repeat_with(|| filler.write_all(&piece)).find_map(Result::err);
                assert_eq!(error.unwrap().kind(), ErrorKind::StorageFull);
            }
            // Writing out returns the blocks that were only set aside for it.
            rustix::fs::syncfs(&filler).unwrap();
            rustix::fs::statvfs(self.root()).unwrap().f_bavail == 0
        });
    }

    fn free(&self) {
        fs::remove_file(self.root().join("filler")).unwrap();
    }
}

impl Drop for Ext4 {
    fn drop(&mut self) {
        let status = Command::new("umount").arg("--lazy").arg(self.root()).status();
        assert!(std::thread::panicking() || status.unwrap().success());
    }
}

fn on_each_back_end(scenario: impl Fn(&Ext4, Builder)) {
    for io in BACK_ENDS {
        println!("storage.io = {io}");
        let disk = Ext4::mount();
        scenario(&disk, disk.broker(io));
    }
}

#[test]
#[ignore = "needs root: tests/long disk"]
fn filled_by_producing() {
    on_each_back_end(|_, broker| fill_by_producing(broker, CAPACITY));
}

#[test]
#[ignore = "needs root: tests/long disk"]
fn filled_by_a_topic_that_drops_its_oldest() {
    for segment_bytes in ["4194304", "1073741824"] {
        on_each_back_end(|_, broker| drop_oldest(broker, CAPACITY, segment_bytes));
    }
}

#[test]
#[ignore = "needs root: tests/long disk"]
fn filled_from_outside_while_idle_and_while_writes_are_in_flight() {
    on_each_back_end(|disk, broker| {
        let mut site = Site::start(broker);
        for is_busy in [false, true, true, true] {
            site.await_writes();
            std::thread::scope(|scope| {
                let filling = scope.spawn(|| disk.fill());
                let enough = site.written() + CAPACITY / 8;
                while is_busy && !filling.is_finished() && site.written() < enough {
                    site.push();
                }
            });
            site.write_until_refused();
            disk.fill();
            site.check_all_but_writes();
            disk.free();
        }
        site.await_writes();
        site.restart(Broker::kill, || ());
        site.verify();
    });
}

fn restart_with_no_byte_free(ends: [fn(&mut Broker); 6]) {
    on_each_back_end(|disk, broker| {
        let mut site = Site::start(broker);
        site.await_writes();
        for end in ends {
            disk.fill();
            site.write_until_refused();
            site.restart(end, || disk.fill());
            disk.fill();
            site.check_all_but_writes();
        }
        disk.free();
        site.await_writes();
        site.restart(Broker::kill, || ());
        site.verify();
    });
}

#[test]
#[ignore = "needs root: tests/long disk"]
fn restarted_with_no_byte_free_after_clean_stops() {
    restart_with_no_byte_free([Broker::stop; 6]);
}

#[test]
#[ignore = "needs root: tests/long disk"]
fn restarted_with_no_byte_free_after_kills() {
    restart_with_no_byte_free([Broker::kill; 6]);
}

#[test]
#[ignore = "needs root: tests/long disk"]
fn restarted_with_no_byte_free_after_both_in_turn() {
    let (stop, kill) = (Broker::stop, Broker::kill);
    restart_with_no_byte_free([kill, stop, kill, kill, stop, kill]);
}

#[test]
#[ignore = "needs root: tests/long disk"]
fn commits_outlast_the_journal_on_a_disk_with_no_byte_free() {
    on_each_back_end(|disk, broker| {
        let mut site = Site::start(broker);
        site.await_writes();
        disk.fill();
        site.write_until_refused();
        // Each takes a block of a journal, and together they take more than all of them have.
        for offset in 0..3000 {
            commit(&mut site.c, &site.riders[0].topic, &GroupId(text("busy")), offset);
        }
        site.check_all_but_writes();
        site.restart(Broker::kill, || disk.fill());
        site.check_all_but_writes();
    });
}

#[test]
#[ignore = "needs root: tests/long disk"]
fn a_deletion_frees_a_disk_with_no_byte_free() {
    on_each_back_end(|disk, broker| {
        let mut site = Site::start(broker);
        let [deleted, cut, expired] =
            ["a", "b", "c"].map(|name| site.ballast(name, CAPACITY / 5).topic);
        for way in 0..3 {
            disk.fill();
            site.write_until_refused();
            site.restart(Broker::kill, || disk.fill());
            disk.fill();
            match way {
                0 => site.delete_topic(&deleted),
                1 => assert!(site.c.delete_before(&cut, 0, LATEST) > 0),
                _ => site.c.change_setting(&expired, "retention.ms", "1"),
            }
            site.await_writes();
        }
    });
}

#[test]
#[ignore = "needs root: tests/long disk"]
fn a_compaction_with_no_room_harms_nothing_and_succeeds_later() {
    on_each_back_end(|disk, broker| {
        let mut site = Site::start(broker);
        let topic = site.c.create_topic("compacted", 1, &[]);
        for key in 0..40 {
            site.c.produce(&topic, 0, pairs(&format!("{key}=old {key}={}", "x".repeat(500_000))));
        }
        let before = site.c.fetch_all(&topic, 0);
        disk.fill();
        // Only now, or the cleaner would have been there first.
        site.c.change_setting(&topic, "cleanup.policy", "compact");
        let refusal = site.broker.run(&["topic", "compact", "compacted"]).unwrap_err();
        assert!(refusal.contains("is free"), "{refusal}");
        assert!(site.c.fetch_all(&topic, 0) == before);
        site.check_all_but_writes();
        disk.free();
        site.await_writes();
        site.broker.compact_now(&topic);
        assert!(site.c.fetch_all(&topic, 0).iter().eq(before.iter().skip(1).step_by(2)));
    });
}

#[test]
#[ignore = "needs root: tests/long disk"]
fn restarted_with_no_byte_free_and_many_partitions_only_in_the_journal() {
    // Each will need a directory and a file, however little it holds.
    const PARTITIONS: i32 = 2000;
    for end in [Broker::kill, Broker::stop] {
        let disk = Ext4::mount();
        let mut site = Site::start(disk.broker("auto"));
        let topic = site.c.create_topic("wide", PARTITIONS, &[]);
        let batches: Vec<_> = (0..PARTITIONS).map(|partition| (partition, pairs("a=1"))).collect();
        let outcomes = site.c.call(BY_NAME, &produce_request(&topic, &batches)).responses.remove(0);
        disk.fill();
        site.restart(end, || disk.fill());
        for outcome in outcomes.partition_responses {
            assert_eq!(outcome.error_code, 0);
            assert_eq!(site.c.fetch_all(&topic, outcome.index).len(), 1);
        }
        site.check_all_but_writes();
    }
}

#[test]
#[ignore = "needs root: tests/long disk"]
fn shards_that_had_written_nothing_take_commits() {
    let disk = Ext4::mount();
    let broker = disk.broker("auto").shards(4).start();
    let mut c = broker.connect();
    let topic = c.create_topic("t", 1, &[]);
    disk.fill();
    for group in 0..32 {
        commit(&mut c, &topic, &GroupId(text(&format!("group-{group}"))), 0);
    }
}

#[test]
#[ignore = "needs root: tests/long disk"]
fn running_beside_a_program_that_takes_every_block_as_soon_as_it_is_free() {
    on_each_back_end(|disk, broker| {
        let mut site = Site::start(broker);
        site.await_writes();
        std::thread::scope(|scope| {
            let checks = scope.spawn(|| {
                site.write_until_refused();
                (0..3).for_each(|_| site.check_all_but_writes());
            });
            wait_for(|| {
                disk.fill();
                checks.is_finished()
            });
        });
        site.restart(Broker::kill, || disk.free());
        site.await_writes();
    });
}

#[test]
#[ignore = "needs root: tests/long disk"]
fn running_with_blocks_but_no_inode_free() {
    let disk = Ext4::mount();
    let mut site = Site::start(disk.broker("auto"));
    site.await_writes();
    let crowd = disk.root().join("crowd");
    fs::create_dir(&crowd).unwrap();
    while File::create(crowd.join(fastrand::u64(..).to_string())).is_ok() {}
    site.write_until_refused();
    site.check_all_but_writes();
    fs::remove_dir_all(crowd).unwrap();
    site.await_writes();
    site.restart(Broker::kill, || ());
    site.verify();
}

#[test]
#[ignore = "needs root: tests/long disk"]
fn compaction_frees_a_disk_that_superseded_records_have_filled() {
    let disk = Ext4::mount();
    let mut site = Site::start(disk.broker("auto"));
    let topic = site.c.create_topic("updates", 1, &[("segment.bytes", "16777216")]);
    let value = "x".repeat(200_000);
    let mut written = 0;
    wait_for(|| {
        let update = pairs(&format!("{}={value}", written % 10));
        let is_taken = site.c.try_produce(&topic, 0, update).error_code == 0;
        written += i64::from(is_taken);
        !is_taken
    });
    site.c.change_setting(&topic, "cleanup.policy", "compact");
    site.await_writes();
    site.broker.compact_now(&topic);
    let kept = site.c.fetch_all(&topic, 0);
    assert!(kept.iter().map(|record| record.offset).eq(written - 10..written));
}
