//! `weirlog verify`, on real directories.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::pty::{self, OpenptFlags};
use serde_json::{Value, json};

use crate::common::*;
use crate::upgrade::{unpack, weirlog};
use crate::{events, value};

const RECORDS: i64 = 40;

fn command(dirs: &[&Path], flags: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_weirlog"));
    command.arg("verify").args(dirs).args(flags);
    command
}

/// The status, stdout and stderr.
pub fn verify(dirs: &[&Path], flags: &[&str]) -> (i32, String, String) {
    let output = command(dirs, flags).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (output.status.code().unwrap(), text(output.stdout), text(output.stderr))
}

#[track_caller]
pub fn assert_sound(dir: &Path) {
    let (status, out, errors) = verify(&[dir], &[]);
    assert!(status == 0 && out.contains("is sound") && errors.is_empty(), "{out}{errors}");
}

#[track_caller]
fn faults(dir: &Path, flags: &[&str], expected_status: i32) -> Vec<Value> {
    let (status, out, errors) = verify(&[dir], &[flags, &["--json"]].concat());
    assert_eq!(status, expected_status, "{out}{errors}");
    let mut report: Value = serde_json::from_str(&out).unwrap();
    assert_eq!(report["sound"], status == 0);
    serde_json::from_value(report["faults"].take()).unwrap()
}

/// Any write, even of the same bytes, changes this.
fn fingerprint(path: &Path) -> BTreeMap<PathBuf, [i64; 3]> {
    let children = fs::read_dir(path).into_iter().flatten();
    let mut all = BTreeMap::from_iter(children.flat_map(|c| fingerprint(&c.unwrap().path())));
    let metadata = path.metadata().unwrap();
    all.insert(path.into(), [metadata.size() as i64, metadata.ctime(), metadata.ctime_nsec()]);
    all
}

fn flip(path: &Path, position: u64) {
    let (file, mut byte) = (File::options().read(true).write(true).open(path).unwrap(), [0]);
    file.read_exact_at(&mut byte, position).unwrap();
    file.write_all_at(&[byte[0] ^ 4], position).unwrap();
}

fn keyed(offset: i64) -> bytes::Bytes {
    let mut builder = weirlog::record::Builder::new(weirlog::record::Codec::None);
    builder.push(now_ms(), Some(&[offset as u8 % 2]), Some(&value(offset as u64, 20_000)), &[]);
    builder.finish()
}

/// A stopped broker whose topic has four segments of ten batches, and the path of each.
fn filled() -> (Broker, Topic, [PathBuf; 4]) {
    let mut broker = Broker::start();
    let mut c = broker.connect();
    let topic = c.create_topic("t", 2, &[("internal.segment.bytes", "210000")]);
    (0..RECORDS).for_each(|offset| assert_eq!(c.produce(&topic, 1, keyed(offset)), offset));
    broker.stop();
    let dir = broker.data_dir().join(format!("logs/{}-1", topic.id.simple()));
    (broker, topic, [0, 10, 20, 30].map(|base| dir.join(format!("{base:020}.log"))))
}

/// The offsets that a consumer gets, which steps past empty batches as clients do.
fn readable(broker: &Broker, topic: &Topic) -> Vec<i64> {
    let (mut c, mut next, mut offsets) = (broker.connect(), 0, Vec::new());
    while next < c.list_offset(topic, 1, LATEST).offset {
        let data = c.fetch(topic, 1, next);
        assert_eq!(data.error_code, 0, "at offset {next}");
        let bytes = data.records.unwrap();
        for record in records_in(&bytes) {
            assert!(record.value == Some(value(record.offset as u64, 20_000)));
            offsets.push(record.offset);
        }
        let last = weirlog::record::batches(&bytes).last().expect("a reader is never stuck");
        next = weirlog::record::Header::parse(last).unwrap().next_offset();
    }
    offsets
}

#[test]
fn what_cannot_be_checked_is_named_and_nothing_is_made() {
    let (broker, scratch) = (Broker::start(), tempfile::tempdir().unwrap());
    let [missing, file, newer] = ["a/b", "file", "newer"].map(|name| scratch.path().join(name));
    fs::write(&file, "text").unwrap();
    fs::create_dir(&newer).unwrap();
    let mut envelope = [&b"weirckpt"[..], &999u32.to_be_bytes(), &[0; 8]].concat();
    envelope.extend(weirlog::record::crc32c(&envelope).to_be_bytes());
    fs::write(newer.join("checkpoint.a"), envelope).unwrap();
    let before = fingerprint(scratch.path());
    for (dir, cause) in [
        (broker.data_dir(), "a running weirlog is using it"),
        (&missing, "no such directory"),
        (&file, "it is a file"),
        (scratch.path(), "not a weirlog data directory"),
        (&newer, "format 999"),
    ] {
        for flags in [&[][..], &["--repair"]] {
            let (status, out, errors) = verify(&[dir], flags);
            assert_eq!((status, out.as_str(), errors.lines().count()), (2, "", 1), "{errors}");
            assert!(errors.contains(cause) && errors.contains(dir.to_str().unwrap()), "{errors}");
        }
    }
    assert_eq!(fingerprint(scratch.path()), before);
}

#[test]
fn a_sound_directory_is_not_touched_after_a_crash_or_in_format_1() {
    let (mut broker, topic, _) = filled();
    broker.restart();
    broker.connect().produce(&topic, 1, keyed(RECORDS));
    broker.kill();
    let fixtures = ["format-1-stopped", "format-1-killed"].map(unpack);
    let dirs = [broker.data_dir(), fixtures[0].path(), fixtures[1].path()];
    let before = dirs.map(fingerprint);
    for flags in [&[][..], &["--repair"]] {
        let (status, out, _) = verify(&dirs, flags);
        let counts = ["is sound", "not stopped cleanly"].map(|words| out.matches(words).count());
        assert_eq!((status, counts), (0, [3, 2]), "{out}");
    }
    assert_eq!(dirs.map(fingerprint), before);
}

#[test]
fn damage_is_named_and_set_aside_and_then_consumers_and_compaction_go_through() {
    let (mut broker, topic, segments) = filled();
    let (dir, size) = (broker.data_dir().to_owned(), keyed(0).len() as u64);
    flip(&segments[1], 3 * size + 5000);
    flip(&segments[3], 9 * size + 10);
    let (before, damaged) = (fingerprint(&dir), fs::read(&segments[1]).unwrap());
    let (status, out, _) = verify(&[&dir], &[]);
    let (file, start, end) = (segments[1].display(), 3 * size, 4 * size);
    let line = format!(
        "topic \"t\" partition 1: offsets 13 to 13 are lost: {file} is damaged (bytes {start} to {end})"
    );
    assert_eq!((status, out.lines().next(), out.lines().count()), (1, Some(&*line), 3), "{out}");
    assert_eq!(fingerprint(&dir), before);

    let repaired = faults(&dir, &["--repair"], 0);
    let offsets = Vec::from_iter(repaired.iter().map(|fault| fault["offsets"].clone()));
    assert_eq!(offsets, [13, 39].map(|offset| json!({"start": offset, "end": offset})));
    let copy = fs::read(repaired[0]["set_aside"].as_str().unwrap()).unwrap();
    assert!(copy == damaged[start as usize..end as usize]);
    assert_sound(&dir);

    broker.restart();
    assert_eq!(broker.connect().produce(&topic, 1, keyed(RECORDS)), RECORDS);
    broker.kill();
    broker.restart();
    assert_eq!(
        readable(&broker, &topic),
        Vec::from_iter((0..=40).filter(|n| ![13, 39].contains(n)))
    );
    weirlog(&broker, &["topic", "alter", "t", "--set", "cleanup.policy=compact", "--yes"]);
    broker.run(&["topic", "compact", "t", "-b", broker.address()]).unwrap();
    assert_eq!(readable(&broker, &topic), [37, 40]);
    assert_eq!(events(&broker, "damage"), [""; 0]);
}

#[test]
fn lost_files_bad_indexes_and_strays_are_found_and_mended() {
    let (mut broker, topic, segments) = filled();
    let (dir, size) = (broker.data_dir().to_owned(), keyed(0).len() as u64);
    let resize = |path, size| File::options().write(true).open(path)?.set_len(size);
    flip(&dir.join("checkpoint.b"), 30);
    flip(&dir.join(format!("logs/{:032}-0/{:020}.log", 1, 0)), 70);
    flip(&segments[0].with_extension("idx"), 40);
    fs::remove_file(&segments[1]).unwrap();
    resize(&segments[2], 7 * size + 100).unwrap();
    resize(&segments[3], 10 * size + 100).unwrap();
    fs::write(segments[0].with_file_name("notes\x1b[2J"), "a stray").unwrap();

    let summary = |faults: Vec<Value>| {
        let each = |f: &Value| json!([f["kind"], f["offsets"]["start"], f["offsets"]["end"]]);
        Value::from_iter(faults.iter().map(each))
    };
    let expected = json!([
        ["checkpoint", null, null],
        ["damaged", 0, 0],
        ["index", null, null],
        ["missing", 10, 19],
        ["cut_short", 27, 29],
        ["trailing_bytes", null, null],
        ["unlisted", null, null],
    ]);
    let (_, out, _) = verify(&[&dir], &[]);
    assert!(out.contains("state log catalog") && !out.contains('\x1b'), "{out}");
    assert_eq!(summary(faults(&dir, &[], 1)), expected);
    assert_eq!(summary(faults(&dir, &["--repair"], 0)), expected);
    assert_sound(&dir);
    assert_eq!(fs::read_dir(dir.join("set-aside")).unwrap().count(), 4);
    broker.restart();
    assert_eq!(readable(&broker, &topic), Vec::from_iter((0..10).chain(20..27).chain(30..40)));
    for kind in ["damage", "index_rebuilt", "recovery"] {
        assert_eq!(events(&broker, kind), [""; 0]);
    }
}

#[test]
fn a_damaged_journal_of_format_1_is_found_and_repaired() {
    let dir = unpack("format-1-killed");
    let damage = |entry: std::io::Result<fs::DirEntry>| {
        let path = entry.unwrap().path();
        let position = memchr::memmem::find(&fs::read(&path).unwrap(), b"events-0-255")?;
        flip(&path, position as u64);
        Some(())
    };
    assert_eq!(fs::read_dir(dir.path().join("journal")).unwrap().filter_map(damage).count(), 1);
    for (flags, status) in [(&[][..], 1), (&["--repair"], 0)] {
        let [round, batch] = &faults(dir.path(), flags, status)[..] else { panic!("two faults") };
        assert_eq!((&round["kind"], &batch["topic"]), (&json!("journal"), &json!("events")));
        assert_eq!(batch["offsets"], json!({"start": 250, "end": 259}));
    }
    assert_sound(dir.path());
}

#[test]
fn progress_shows_on_a_terminal() {
    let (dir, flags) = (unpack("format-1-stopped"), OpenptFlags::RDWR | OpenptFlags::NOCTTY);
    let user = pty::openpt(flags | OpenptFlags::CLOEXEC).unwrap();
    pty::unlockpt(&user).unwrap();
    let terminal = pty::ioctl_tiocgptpeer(&user, flags | OpenptFlags::CLOEXEC).unwrap();
    assert!(command(&[dir.path()], &[]).stderr(terminal).output().unwrap().status.success());
    let mut shown = String::new();
    // A terminal that its last user has closed ends with an error.
    File::from(user).read_to_string(&mut shown).unwrap_err();
    assert!(shown.contains("Checking: ") && shown.ends_with("\r\x1b[K"), "{shown:?}");
}
