//! Starts that must fail, each with one clear sentence, and what a start leaves on the disk.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use crate::common::*;
use crate::events;

#[track_caller]
fn assert_refused(dir: &Path, more: &[&str], expected: &str) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_weirlog"));
    command.arg("serve").arg("--data-dir").arg(dir).args(more);
    if !more.contains(&"--listen") {
        command.args(["--listen", "127.0.0.1:0"]);
    }
    let output = command.output().unwrap();
    let said = String::from_utf8(output.stderr).unwrap();
    assert_eq!((output.status.code(), said.lines().count()), (Some(1), 1), "{said}");
    assert!(said.contains(expected), "{said}");
}

#[test]
fn a_taken_port_or_a_locked_directory_is_named() {
    let (broker, scratch) = (Broker::start(), tempfile::tempdir().unwrap());
    assert_refused(
        scratch.path(),
        &["--listen", broker.address()],
        "another program is using that port",
    );
    assert_refused(broker.data_dir(), &[], "is in use by another weirlog");
    assert_eq!(broker.status()["totals"]["topics"], 0);
}

#[test]
fn an_unusable_directory_is_named() {
    let file = tempfile::NamedTempFile::new().unwrap();
    assert_refused(file.path(), &[], "it is a file");
    assert_refused(&file.path().join("below"), &[], "Not a directory");
    // Not even root can make a directory here.
    assert_refused(
        Path::new("/proc/weirlog"),
        &[],
        "cannot use the data directory \"/proc/weirlog\"",
    );
}

#[test]
fn a_bad_config_or_an_open_listener_is_named() {
    let scratch = tempfile::tempdir().unwrap();
    let (dir, config) = (scratch.path().join("data"), scratch.path().join("weirlog.toml"));
    fs::write(&config, "[storage]\ncomit_delay = \"1ms\"\n").unwrap();
    assert_refused(&dir, &["--config", config.to_str().unwrap()], "line 2");
    assert_refused(&dir, &["--listen", "0.0.0.0:0"], "--allow-anonymous");
    assert!(!dir.exists());
}

#[test]
fn only_written_partitions_have_files_and_only_their_owner_can_read_them() {
    let scratch = tempfile::tempdir().unwrap();
    // Deeper than a socket's address can hold.
    let mut broker = Broker::builder().data_dir(scratch.path().join("deep".repeat(40))).start();
    let mut c = broker.connect();
    let topic = c.create_topic("t", 50, &[]);
    c.produce(&topic, 7, batch(&["only"]));
    broker.restart();
    assert_eq!(events(&broker, "recovery"), [""; 0]);
    let logs = broker.data_dir().join("logs");
    assert_eq!(fs::read_dir(&logs).unwrap().count(), 2, "the catalog and one partition");
    let segment = logs.join(format!("{}-7/{:020}.log", topic.id.simple(), 0));
    for path in [segment, broker.data_dir().join("checkpoint.a")] {
        assert_eq!(fs::metadata(path).unwrap().permissions().mode() & 0o077, 0);
    }
}

#[test]
fn a_connection_past_the_limit_is_closed_and_reported() {
    let broker = Broker::builder().config("[limits]\nconnections = 2").start();
    let (mut first, _second, mut third) = (broker.connect(), broker.connect(), broker.connect());
    assert!(third.closes());
    first.create_topic("t", 1, &[]);
    assert!(events(&broker, "refused")[0].contains("limits.connections is 2"));
}
