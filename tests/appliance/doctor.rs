//! `weirlog doctor`, and the advice that a bad host provokes. Clients provoke the rest, in
//! `tests/clients/test_advice.py`.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::{Command, Output};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;

use crate::common::*;

const HOST_CHECKS: [&str; 7] =
    ["clock", "descriptors", "file_system", "free_space", "io_uring", "maps", "sync_latency"];
const REFUSE_URING: &str =
    "strace -f -o /dev/null -e trace=io_uring_setup -e inject=io_uring_setup:error=EPERM";
const SLOW_SYNCS: &str =
    "strace -f -o /dev/null -e trace=fdatasync -e inject=fdatasync:delay_enter=30ms";
const FEW_FILES: &str = "prlimit --nofile=512";

/// `/tmp` may be in memory, which is a critical finding.
fn on_disk() -> TempDir {
    tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

fn doctor(wrapper: &str, dir: &Path, flags: &[&str]) -> Output {
    let mut words = wrapper.split_whitespace().chain([env!("CARGO_BIN_EXE_weirlog"), "doctor"]);
    let mut command = Command::new(words.next().unwrap());
    command.args(words).args(flags).arg("--data-dir").arg(dir).output().unwrap()
}

/// Also checks that the exit status is 1 exactly when a finding is critical.
fn report(wrapper: &str, dir: &Path) -> Value {
    let output = doctor(wrapper, dir, &["--json"]);
    let report: Value = serde_json::from_slice(&output.stdout).expect("a report");
    let is_critical = report["advice"][0]["severity"] == "critical";
    assert_eq!(output.status.code(), Some(is_critical.into()), "{report}");
    report
}

fn item(report: &Value, list: &str, code: &str) -> Option<Value> {
    report[list].as_array().unwrap().iter().find(|item| item["code"] == code).cloned()
}

#[track_caller]
fn advice(dir: &Path, code: &str, severity: &str) -> String {
    let advice = wait_for_some(|| item(&report("", dir), "advice", code));
    assert_eq!(advice["severity"], severity);
    advice.to_string()
}

fn wait_until_clear(dir: &Path, code: &str) {
    wait_for(|| item(&report("", dir), "advice", code).is_none());
}

#[test]
fn every_host_check_has_one_verdict_with_a_broker_and_without() {
    let dir = on_disk();
    let check = |workload_seen: bool| {
        let report = report("", dir.path());
        assert_eq!(report["workload_seen"], workload_seen);
        for code in HOST_CHECKS {
            let lists = ["passed", "advice"].map(|list| item(&report, list, code).is_some());
            assert!(lists[0] != lists[1], "{code}: {report}");
        }
        let output = doctor("", dir.path(), &[]);
        let text = String::from_utf8(output.stdout).unwrap();
        assert!(output.status.success() && !text.contains('\x1b'), "{text}");
        assert!(HOST_CHECKS.iter().all(|code| text.contains(code)), "{text}");
        assert_eq!(text.contains("not seen, as no broker answers"), !workload_seen);
    };
    check(false);
    assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 0, "the scratch file is gone");
    let mut broker = Broker::builder().data_dir(dir.path()).start();
    check(true);
    // This leaves its socket behind.
    broker.kill();
    check(false);
}

#[test]
fn a_bad_host_is_found_by_the_probes_and_by_a_broker() {
    for (wrapper, code, evidence, remedy) in [
        (REFUSE_URING, "io_uring", "Operation not permitted", "seccomp"),
        (FEW_FILES, "descriptors", "512 open files", "LimitNOFILE"),
        (SLOW_SYNCS, "sync_latency", "at the median", "storage.dirs"),
    ] {
        let dir = on_disk();
        let check = |advice: Value| {
            assert!(advice["evidence"].as_str().unwrap().contains(evidence), "{advice}");
            assert!(advice["remedy"].as_str().unwrap().contains(remedy), "{advice}");
        };
        check(item(&report(wrapper, dir.path()), "advice", code).expect(code));
        // A ring's syncs are out of strace's reach.
        let config = if wrapper == SLOW_SYNCS { "[storage]\nio = \"threads\"" } else { "" };
        let builder = Broker::builder().shards(1).config(config).data_dir(dir.path());
        let broker = builder.wrapper(wrapper.split(' ')).start();
        let mut c = broker.connect();
        let topic = c.create_topic("t", 1, &[]);
        check(wait_for_some(|| {
            c.produce(&topic, 0, batch(&["a sync"]));
            item(&broker.status(), "advice", code)
        }));
        assert!(item(&report("", dir.path()), "advice", code).is_some());
    }
}

#[test]
fn data_in_memory_is_critical() {
    let dir = tempfile::tempdir_in("/dev/shm").unwrap();
    assert!(advice(dir.path(), "file_system", "critical").contains("is on tmpfs"));
    let broker = Broker::builder().shards(1).data_dir(dir.path()).start();
    assert_eq!(broker.status()["advice"][0]["code"], "file_system");
}

#[test]
fn trouble_with_the_config_and_with_connections_comes_and_goes() {
    let (dir, good) = (on_disk(), "[limits]\nconnections = 2\n");
    let broker = Broker::builder().config(good).data_dir(dir.path()).start();
    for (text, code, severity, evidence) in [
        ("[limits]\nconections = 2\n", "config_not_applied", "critical", "line 2"),
        (
            &format!("[storage]\nio = \"threads\"\n{good}"),
            "restart_needed",
            "warning",
            "storage.io",
        ),
    ] {
        fs::write(broker.config_path(), text).unwrap();
        assert!(advice(dir.path(), code, severity).contains(evidence));
        fs::write(broker.config_path(), good).unwrap();
        wait_until_clear(dir.path(), code);
    }
    let both = [broker.connect(), broker.connect()];
    assert!(advice(dir.path(), "connections", "critical").contains("2 of 2"));
    drop(both);
    wait_until_clear(dir.path(), "connections");
}

#[test]
fn damage_is_critical() {
    let dir = on_disk();
    let mut broker = Broker::builder().data_dir(dir.path()).start();
    let topic = broker.connect().create_topic("t", 1, &[]);
    broker.connect().produce(&topic, 0, batch(&[[7; 1000]]));
    broker.stop();
    let segment = dir.path().join(format!("logs/{}-0/{:020}.log", topic.id.simple(), 0));
    fs::File::options().write(true).open(segment).unwrap().write_all_at(b"x", 500).unwrap();
    broker.restart();
    broker.connect().fetch(&topic, 0, 0);
    assert!(advice(dir.path(), "damage", "critical").contains("offsets 0 to 0"));
}

#[test]
fn a_broker_that_does_not_answer_is_critical() {
    let dir = on_disk();
    let broker = Broker::builder().data_dir(dir.path()).start();
    kill_process(Pid::from_raw(broker.pid() as i32).unwrap(), Signal::STOP).unwrap();
    advice(dir.path(), "broker_silent", "critical");
}

#[test]
fn a_directory_that_cannot_be_checked_is_an_error_and_no_finding() {
    let dir = on_disk();
    fs::write(dir.path().join("file"), "").unwrap();
    for (name, cause) in [("absent\x1b", "No such file"), ("file", "not a directory")] {
        let output = doctor("", &dir.path().join(name), &[]);
        let said = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(2));
        assert!(said.contains(cause) && !said.contains('\x1b'), "{said}");
    }
}
