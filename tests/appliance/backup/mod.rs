//! `weirlog backup` and `weirlog restore`.

mod cuts;
mod refusals;
mod successors;
mod syncs;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestTopic;
use kafka_protocol::messages::{GroupId, OffsetFetchRequest};
use serde_json::Value;

use crate::common::*;

const SMALL_SEGMENTS: (&str, &str) = ("segment.bytes", "1048576");

fn weirlog(words: &[&str]) -> Result<String, String> {
    let output = Command::new(env!("CARGO_BIN_EXE_weirlog")).args(words).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

/// Into the directory `backup`.
pub fn back_up(broker: &Broker, disks: &Disks, flags: &[&str]) -> Result<Value, String> {
    let said = broker.run(&[&["backup", &disks.text("backup"), "--json"], flags].concat())?;
    Ok(serde_json::from_str(&said).unwrap())
}

pub fn restore(disks: &Disks, letters: &str) -> Result<String, String> {
    let dirs = letters.chars().map(|one| format!("--data-dir={}", disks.text(&one.to_string())));
    let words = Vec::from_iter(["restore".into(), disks.text("backup")].into_iter().chain(dirs));
    weirlog(&Vec::from_iter(words.iter().map(String::as_str)))
}

#[track_caller]
fn restored(disks: &Disks, letters: &str) -> Broker {
    restore(disks, letters).unwrap();
    disks.broker(letters, "").shards(1).start()
}

/// A backup that has made its cut, and stands still until it is sent SIGCONT.
struct Halted(Child);

impl Halted {
    fn backup(broker: &Broker, disks: &Disks) -> Halted {
        let before = bytes_in(&disks.path("backup/files"));
        let mut command = Command::new(env!("CARGO_BIN_EXE_weirlog"));
        command.args(["backup", &disks.text("backup"), "--rate", "4MB/s", "--socket"]);
        command.arg(broker.admin_socket()).stdout(Stdio::null()).stderr(Stdio::piped());
        let halted = Halted(command.spawn().unwrap());
        wait_for(|| bytes_in(&disks.path("backup/files")) > before + 100_000);
        halted.signal(rustix::process::Signal::STOP);
        halted
    }

    fn signal(&self, signal: rustix::process::Signal) {
        rustix::process::kill_process(pid(self.0.id()), signal).unwrap();
    }

    fn finish(mut self) -> Result<(), String> {
        self.signal(rustix::process::Signal::CONT);
        let said = std::io::read_to_string(self.0.stderr.take().unwrap()).unwrap();
        self.0.wait().unwrap().success().then_some(()).ok_or(said)
    }
}

impl Drop for Halted {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn files_in(dir: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path());
    entries.flat_map(|path| if path.is_dir() { files_in(&path) } else { vec![path] }).collect()
}

fn bytes_in(dir: &Path) -> u64 {
    files_in(dir).iter().filter_map(|path| path.metadata().ok()).map(|file| file.len()).sum()
}

/// Of partition 0.
fn committed_offset(c: &mut Connection, group: &str, topic: &Topic) -> i64 {
    let asked = OffsetFetchRequestTopic::default().with_name(topic.name.clone());
    let request = OffsetFetchRequest::default()
        .with_group_id(GroupId(text(group)))
        .with_require_stable(true)
        .with_topics(Some(vec![asked.with_partition_indexes(vec![0])]));
    wait_for_some(|| {
        let found = c.call(7, &request).topics.remove(0).partitions.remove(0);
        (found.error_code == 0).then_some(found.committed_offset)
    })
}

#[track_caller]
fn assert_says<T: std::fmt::Debug>(result: Result<T, String>, words: &str) {
    let said = result.unwrap_err();
    assert!(said.contains(words), "{said}");
}
