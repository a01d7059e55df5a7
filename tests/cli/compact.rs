//! `topic compact`.

use std::fs::{self, File, Permissions};
use std::io::{BufRead, BufReader, Read};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::process::Command;

use serde_json::{Value, json};

use crate::common::{Broker, wait_for};
use crate::{KillOnDrop, Setup, assert_fails, stdout, terminal};

const THREE: &str = "00158:a\n00223:b\n00158:c\n";
/// A run takes minutes at this rate.
const CRAWL: &str = "[compaction]\nio_rate = \"64KiB\"\n";

/// Has a compacted topic `c`, with these lines in each of two partitions.
fn filled(broker: Broker, settings: &str, lines: &str) -> Setup {
    let setup = Setup::on(broker, 1);
    setup.text(format!("topic create c -p 2 --set cleanup.policy=compact {settings}").trim());
    (0..2).for_each(|partition| setup.produce(&format!("c -K : -p {partition}"), lines));
    setup
}

fn crawling() -> Setup {
    let lines = format!("k:{}\n", "v".repeat(10_000)).repeat(400);
    filled(Broker::builder().shards(2).config(CRAWL).start(), "", &lines)
}

fn compact(setup: &Setup, more: &str) -> String {
    format!("topic compact {more} --socket {}", setup.0.admin_socket().display())
}

fn values(setup: &Setup, partition: i32) -> String {
    setup.consume(&format!("c -p {partition}"))
}

#[test]
fn the_latest_record_of_each_key_is_left_at_once() {
    let mut setup = filled(Broker::builder().shards(2).start(), "", THREE);
    let said = setup.0.run(&["topic", "compact", "c"]).unwrap();
    assert!(said.starts_with("Compacted 2 partition(s) of \"c\" from 6 record(s) ("), "{said}");
    assert!(said.contains(") to 4 record(s) (") && said.lines().count() == 1, "{said}");
    setup.0.kill();
    setup.0.restart();
    assert_eq!([0, 1].map(|partition| values(&setup, partition)), ["b\nc\n"; 2]);

    setup.produce("c -K : -p 1", "00223:d\n");
    let done = setup.json(&compact(&setup, "c"));
    assert_eq!([&done["before"]["records"], &done["after"]["records"]], [5, 4]);
    wait_for(|| setup.0.status()["topics"][0]["size_bytes"] == done["after"]["bytes"]);
    assert_eq!(values(&setup, 1), "c\nd\n");
}

#[test]
fn what_the_minimum_lag_holds_back_is_named() {
    let setup = filled(Broker::start(), "--set min.compaction.lag.ms=1h", THREE);
    let said = setup.text(&compact(&setup, "c"));
    assert!(said.contains("last 6 offset(s)") && said.contains("min.compaction.lag.ms"), "{said}");
    assert_eq!(setup.json(&compact(&setup, "c"))["held_by_lag"], 6);
    assert_eq!(values(&setup, 0), "a\nb\nc\n");
}

#[test]
fn a_wrong_topic_or_a_wrong_broker_is_refused() {
    let (setup, other) = (filled(Broker::start(), "", THREE), Broker::start());
    assert_fails(setup.run(&compact(&setup, "no\x1b"), ""), r#""no\u{1b}" does not exist"#);
    assert_fails(setup.run(&compact(&setup, "t"), ""), "cleanup.policy does not include compact");
    for (socket, cause) in [
        (other.admin_socket(), "belongs to another cluster"),
        (other.data_dir().join("absent"), "run this on the broker's machine"),
    ] {
        let words = format!("topic compact c --socket {}", socket.display());
        assert_fails(setup.run(&words, ""), cause);
    }
    assert_eq!(values(&setup, 0), "a\nb\nc\n");
}

#[test]
fn another_user_may_look_but_not_compact() {
    if !rustix::process::geteuid().is_root() {
        return eprintln!("skipped: only root can act as another user");
    }
    let setup = filled(Broker::start(), "", THREE);
    let (data, socket) = (setup.0.data_dir(), setup.0.admin_socket());
    let binary = data.with_file_name("weirlog");
    fs::copy(env!("CARGO_BIN_EXE_weirlog"), &binary).unwrap();
    for directory in [data, data.parent().unwrap()] {
        fs::set_permissions(directory, Permissions::from_mode(0o750)).unwrap();
    }
    let as_member = |words: &[&str]| {
        let mut command = Command::new(&binary);
        command.args(words).arg("--socket").arg(&socket).uid(65_534);
        // Another test's child may hold the copy open for a moment.
        crate::common::wait_for_some(|| command.output().ok())
    };
    stdout(as_member(&["status"]));
    assert_fails(as_member(&["topic", "compact", "c"]), "only root and the broker's own user");
}

#[test]
fn a_damaged_partition_fails_alone_and_doctor_says_so() {
    let mut setup = filled(Broker::start(), "", THREE);
    setup.0.stop();
    let logs =
        fs::read_dir(setup.0.data_dir().join("logs")).unwrap().map(|log| log.unwrap().path());
    let is_wanted = |name: &str| name.ends_with("-1") && !name.starts_with("00000000");
    let mut logs = logs.filter(|log| is_wanted(log.file_name().unwrap().to_str().unwrap()));
    let segment = logs.next().unwrap().join(format!("{:020}.log", 0));
    File::options().write(true).open(segment).unwrap().write_all_at(b"x", 70).unwrap();
    setup.0.restart();

    let output = setup.run(&compact(&setup, "c --json"), "");
    let done: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!([&done["failed_partitions"], &done["after"]["records"]], [1, 2]);
    assert_fails(output, "could not be compacted; partition 1: offsets 0 to");
    assert_eq!(values(&setup, 0), "b\nc\n");
    wait_for(|| setup.0.run(&["status"]).unwrap().contains("c-1: FAILING, offsets 0 to"));
    let status = setup.0.status();
    assert_eq!(status["cleaner"]["failing_partitions"], 1);
    let codes = crate::column(&status["advice"], "code");
    assert!(codes.as_array().unwrap().contains(&json!("compaction_failing")), "{codes}");
}

#[test]
fn progress_shows_everywhere_and_the_work_outlives_the_command() {
    let setup = crawling();
    let (mut screen, terminal) = terminal();
    let mut command = setup.command(&compact(&setup, "c"));
    let mut child = KillOnDrop(command.env("TERM", "xterm").stderr(terminal).spawn().unwrap());
    drop(command);
    let mut drawn = String::new();
    while !drawn.contains("left in 2 partition(s)") {
        let mut piece = [0; 4096];
        let length = screen.read(&mut piece).expect(&drawn);
        drawn += &String::from_utf8_lossy(&piece[..length]);
    }
    assert!(drawn.contains('░') && !drawn.contains("done"), "{drawn}");
    wait_for(|| {
        let cleaner = &setup.0.status()["cleaner"];
        cleaner["queued"] == 1
            && cleaner["running"][0]["topic"] == "c"
            && cleaner["dirty_bytes"].as_u64() > Some(4_000_000)
            && cleaner["running"][0]["done_bytes"].as_u64() > Some(0)
    });
    child.0.kill().unwrap();
    fs::write(setup.0.config_path(), "# No limit.\n").unwrap();
    wait_for(|| setup.0.status()["cleaner"]["dirty_bytes"] == 0);
    assert_eq!(setup.records("c").len(), 2);
}

#[test]
fn without_a_terminal_progress_is_lines_and_a_lost_broker_is_a_failure() {
    let mut setup = crawling();
    let mut child = KillOnDrop(setup.spawn(&compact(&setup, "c")));
    let mut lines = BufReader::new(child.0.stderr.take().unwrap()).lines().map(Result::unwrap);
    let first = lines.next().unwrap();
    assert!(first.starts_with("0% done, ") && first.contains(" left in "), "{first}");
    setup.0.kill();
    let last = lines.last().unwrap();
    assert!(last.contains("not known whether the compaction ended"), "{last}");
    assert_eq!(child.0.wait().unwrap().code(), Some(1));
}
