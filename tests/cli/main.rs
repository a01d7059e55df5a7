//! The commands, run as a user runs them.

mod bench;
#[path = "../common/mod.rs"]
mod common;
mod compact;
mod groups;
mod members;
mod records;
mod topics;
mod transactions;

use std::fs::File;
use std::io::{Seek, Write};
use std::process::{Child, Command, Output, Stdio};

use rustix::pty::{self, OpenptFlags};
use serde_json::Value;

/// A broker and the commands aimed at it.
struct Setup(common::Broker);

impl Setup {
    /// Has a topic `t` with this many partitions.
    fn new(partitions: i32) -> Setup {
        Setup::on(common::Broker::start(), partitions)
    }

    fn on(broker: common::Broker, partitions: i32) -> Setup {
        broker.connect().create_topic("t", partitions, &[]);
        Setup(broker)
    }

    fn command(&self, words: &str) -> Command {
        let mut command = weirlog(words, self.0.address());
        // The default admin socket lies under the working directory.
        command.current_dir(self.0.data_dir().parent().unwrap());
        command
    }

    fn run(&self, words: &str, input: impl AsRef<[u8]>) -> Output {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(input.as_ref()).unwrap();
        file.rewind().unwrap();
        self.command(words).stdin(file).output().unwrap()
    }

    fn produce(&self, words: &str, input: impl AsRef<[u8]>) {
        stdout(self.run(&format!("produce {words}"), input));
    }

    fn consume(&self, words: &str) -> String {
        self.text(&format!("consume {words}"))
    }

    fn records(&self, topic: &str) -> Vec<Value> {
        let text = self.consume(&format!("{topic} --json"));
        text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    fn spawn(&self, words: &str) -> Child {
        let mut command = self.command(words);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command.spawn().unwrap()
    }

    /// The output of a command that must succeed.
    #[track_caller]
    fn text(&self, words: &str) -> String {
        stdout(self.run(words, ""))
    }

    #[track_caller]
    fn json(&self, words: &str) -> Value {
        serde_json::from_str(&self.text(&format!("{words} --json"))).unwrap()
    }

    /// Runs a command on a terminal at which `typed` is the answer to its question.
    fn answer(&self, words: &str, typed: &str) -> Output {
        let (mut keyboard, terminal) = terminal();
        keyboard.write_all(typed.as_bytes()).unwrap();
        self.command(words).stdin(terminal).output().unwrap()
    }

    /// Starts a killed broker again on its address. The harness would take another port.
    fn revive(&self) -> KillOnDrop {
        let mut serve = Command::new(env!("CARGO_BIN_EXE_weirlog"));
        serve.args(["serve", "--listen", self.0.address(), "--data-dir"]).arg(self.0.data_dir());
        KillOnDrop(serve.stdout(Stdio::null()).spawn().unwrap())
    }

    /// Field `name` of each partition of a group that exists.
    fn column(&self, group: &str, name: &str) -> Value {
        column(&self.json(&format!("group describe {group}"))["partitions"], name)
    }

    /// Waits until the group is stable, with members that own this many partitions each.
    fn await_shares(&self, group: &str, shares: &[usize]) -> Value {
        common::wait_for_some(|| {
            let output = self.run(&format!("group describe {group} --json"), "");
            let found: Value = serde_json::from_slice(&output.stdout).ok()?;
            let share = |member: &Value| member["assignment"]["t"].as_array().map_or(0, Vec::len);
            let mut owned: Vec<_> = found["members"].as_array()?.iter().map(share).collect();
            owned.sort();
            (found["state"] == "Stable" && owned == shares).then_some(found)
        })
    }
}

struct KillOnDrop(Child);

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

fn weirlog(words: &str, address: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_weirlog"));
    command.args(words.split(' ')).args(["-b", address]);
    command
}

#[track_caller]
fn stdout(output: Output) -> String {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
fn assert_fails(output: Output, cause: &str) {
    let message = String::from_utf8(output.stderr).unwrap();
    assert_eq!((output.status.code(), message.lines().count()), (Some(1), 1), "{message}");
    assert!(message.contains(cause), "{message}");
}

fn numbers(count: u32) -> String {
    (0..count).map(|number| format!("{number}\n")).collect()
}

fn column(rows: &Value, name: &str) -> Value {
    rows.as_array().unwrap().iter().map(|row| row[name].clone()).collect()
}

/// The cells of the first line of a table that starts with `first`.
#[track_caller]
fn row<'a>(table: &'a str, first: &str) -> Vec<&'a str> {
    let mut rows = table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    rows.find(|cells| cells.first() == Some(&first)).unwrap_or_else(|| panic!("{table}"))
}

/// The user's side of a terminal, and the program's.
fn terminal() -> (File, File) {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let user = pty::openpt(flags).unwrap();
    pty::unlockpt(&user).unwrap();
    let program = pty::ioctl_tiocgptpeer(&user, flags).unwrap();
    (user.into(), program.into())
}
