//! Flipped bits and missing indexes in real files.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use kafka_protocol::ResponseError;
use rustix::fs::{Advice, fadvise};

use crate::common::*;
use crate::upgrade::weirlog;
use crate::{events, value};

const RECORDS: u64 = 60;
const SIZE: usize = 20_000;
const VICTIM: i64 = 25;

/// A restarted broker with one segment. The directory is on a disk, where pages can be evicted.
fn filled() -> (tempfile::TempDir, Broker, Topic, PathBuf) {
    let scratch = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let mut broker = Broker::builder().data_dir(scratch.path()).start();
    let mut c = broker.connect();
    let topic = c.create_topic("t", 1, &[]);
    for id in 0..RECORDS {
        c.produce(&topic, 0, batch(&[value(id, SIZE)]));
    }
    broker.restart();
    let segment = format!("logs/{}-0/{:020}.log", topic.id.simple(), 0);
    let path = broker.data_dir().join(segment);
    (scratch, broker, topic, path)
}

fn flip(path: &Path) {
    let file = File::options().read(true).write(true).open(path).unwrap();
    let batch_size = file.metadata().unwrap().len() / RECORDS;
    let (mut byte, position) = ([0], VICTIM as u64 * batch_size + 5000);
    file.read_exact_at(&mut byte, position).unwrap();
    file.write_all_at(&[byte[0] ^ 4], position).unwrap();
    file.sync_all().unwrap();
}

pub fn names_in(dir: &Path) -> Vec<String> {
    fs::read_dir(dir)
        .unwrap()
        .map(|file| file.unwrap().file_name().into_string().unwrap())
        .collect()
}

fn assert_only_the_victim_is_lost(broker: &Broker, topic: &Topic, path: &Path) {
    let (mut c, before) = (broker.connect(), fs::read(path).unwrap());
    let mut offsets = |from| {
        let data = c.fetch(topic, 0, from);
        let records = records_in(&data.records.unwrap());
        assert!(records.iter().all(|r| r.value.as_deref() == Some(&value(r.offset as u64, SIZE))));
        (data.error_code, records.iter().map(|record| record.offset).collect::<Vec<_>>())
    };
    assert_eq!(offsets(0), (0, Vec::from_iter(0..VICTIM)));
    assert_eq!(offsets(VICTIM), (ResponseError::CorruptMessage.code(), Vec::new()));
    assert_eq!(offsets(VICTIM + 1), (0, Vec::from_iter(VICTIM + 1..RECORDS as i64)));
    assert_eq!(c.produce(topic, 0, batch(&["still writable"])), RECORDS as i64);
    let reports = events(broker, "damage");
    assert!(reports.len() == 1 && reports[0].contains("offsets 25 to 25"), "{reports:?}");
    wait_for(|| broker.stderr().contains("offsets 25 to 25"));
    assert!(fs::read(path).unwrap().starts_with(&before));
}

#[test]
fn a_bit_flipped_while_the_broker_is_down_never_reaches_a_consumer() {
    let (_scratch, mut broker, topic, path) = filled();
    broker.kill();
    flip(&path);
    broker.restart();
    assert_only_the_victim_is_lost(&broker, &topic, &path);
}

#[test]
fn a_range_that_was_checked_is_checked_again_when_it_comes_from_the_disk() {
    let (_scratch, broker, topic, path) = filled();
    assert_eq!(broker.connect().fetch_all(&topic, 0).len(), RECORDS as usize);
    flip(&path);
    // Pages that a socket still holds are not evicted, so this may take more than one try.
    wait_for(|| {
        fadvise(File::open(&path).unwrap(), 0, None, Advice::DontNeed).unwrap();
        let records = broker.connect().fetch(&topic, 0, 0).records.unwrap();
        records_in(&records).len() == VICTIM as usize
    });
    assert_only_the_victim_is_lost(&broker, &topic, &path);
}

#[test]
fn a_tally_of_mends_goes_with_its_segment_or_its_topic() {
    let disks = Disks::new();
    let mut broker = disks.broker("ab", "").start();
    let names = ["kept", "trimmed", "deleted"];
    let topics = names.map(|name| broker.fill(name, 1, 3, &[]));
    broker.stop();
    topics.iter().for_each(|topic| disks.damage("a", topic));
    broker.restart();
    broker.disk("scrub").unwrap();
    let tallies = || names_in(&disks.path("a/mended"));
    assert_eq!(tallies().len(), 3);
    weirlog(&broker, &["topic", "alter", "trimmed", "--set", "retention.ms=1", "--yes"]);
    wait_for(|| tallies().len() == 2);
    weirlog(&broker, &["topic", "delete", "deleted", "--yes"]);
    wait_for(|| tallies().len() == 1);
    assert!(tallies()[0].starts_with(&topics[0].id.simple().to_string()));
}

#[test]
fn old_unfinished_writes_make_way_with_an_event_and_all_else_that_was_set_aside_stays() {
    let (_scratch, mut broker, _, path) = filled();
    let aside = broker.data_dir().join("set-aside");
    let mut crash = || {
        broker.kill();
        File::options().append(true).open(&path).unwrap().write_all(b"torn").unwrap();
        broker.restart();
        events(&broker, "recovery").join("\n")
    };
    assert!(crash().contains("4 unfinished bytes"));
    let [first] = &names_in(&aside)[..] else { panic!("{:?}", names_in(&aside)) };
    let evidence = "run-1-0-round-7.journal";
    for name in [first, evidence] {
        File::create(aside.join(name)).unwrap().set_len(64 << 20).unwrap();
    }
    assert!(crash().contains("are removed: 1 file(s), 67108864 bytes"));
    let left = names_in(&aside);
    assert!(left.len() == 2 && left.contains(&evidence.into()) && !left.contains(first));
}

#[test]
fn a_deleted_index_is_rebuilt_and_mapped() {
    let (_scratch, mut broker, topic, path) = filled();
    let index = path.with_extension("idx");
    let size = fs::metadata(&index).unwrap().len();
    fs::remove_file(&index).unwrap();
    let first = |broker: &Broker| {
        records_in(&broker.connect().fetch(&topic, 0, 41).records.unwrap())[0].offset
    };
    assert_eq!(first(&broker), 41);
    assert_eq!(
        (events(&broker, "index_rebuilt").len(), fs::metadata(&index).unwrap().len()),
        (1, size)
    );
    broker.restart();
    assert_eq!((first(&broker), events(&broker, "index_rebuilt").len()), (41, 0));
    let maps = fs::read_to_string(format!("/proc/{}/maps", broker.pid())).unwrap();
    assert!(maps.contains(index.to_str().unwrap()));
}

#[test]
fn descriptors_and_maps_stay_within_their_limits() {
    let config = "[limits]\nopen_segments = 16\nindex_maps = 16";
    let mut broker = Broker::builder().config(config).start();
    let mut c = broker.connect();
    let topic = c.create_topic("t", 100, &[]);
    for id in 0..300 {
        c.produce(&topic, id as i32 % 100, batch(&[value(id, SIZE)]));
    }
    broker.restart();
    let mut c = broker.connect();
    (0..100).for_each(|partition| assert_eq!(c.fetch_all(&topic, partition).len(), 3));
    let process = PathBuf::from(format!("/proc/{}", broker.pid()));
    let targets =
        fs::read_dir(process.join("fd")).unwrap().flat_map(|fd| fs::read_link(fd.unwrap().path()));
    let segments =
        targets.filter(|target| target.extension().is_some_and(|end| end == "log")).count();
    let maps = fs::read_to_string(process.join("maps")).unwrap().matches(".idx").count();
    assert_eq!((segments, maps), (16, 16));
}
