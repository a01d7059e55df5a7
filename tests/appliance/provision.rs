//! `weirlog export` and `weirlog apply`.

use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Command, Output, Stdio};

use rustix::pty::{self, OpenptFlags};

use crate::common::*;

fn weirlog(broker: &Broker, words: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_weirlog"));
    command.args(words).env("WEIRLOG_PASSWORD", std::process::id().to_string().repeat(4));
    match words[0] {
        "topic" => command.args(["-b", broker.address()]),
        _ => command.arg("--socket").arg(broker.admin_socket()),
    };
    command
}

#[track_caller]
fn succeed(broker: &Broker, words: &[&str]) {
    let output = weirlog(broker, words).output().unwrap();
    assert!(output.status.success(), "{output:?}");
}

/// Returns whether it succeeded, and all that it said.
fn apply(broker: &Broker, bytes: impl AsRef<[u8]>, flags: &[&str]) -> (bool, String) {
    let file = broker.config_path().with_file_name("site.toml");
    fs::write(&file, bytes).unwrap();
    let Output { status, stdout, stderr } =
        weirlog(broker, &["apply"]).arg(file).args(flags).output().unwrap();
    (status.success(), String::from_utf8([stdout, stderr].concat()).unwrap())
}

fn export(broker: &Broker) -> String {
    broker.run(&["export"]).unwrap()
}

fn mode(path: &Path) -> u32 {
    fs::metadata(path).unwrap().permissions().mode() & 0o777
}

#[test]
fn an_export_sets_up_an_empty_box_that_exports_the_same() {
    let (first, odd) = (Broker::start(), "a\"\x1b[2J\n\u{9b}\u{202e}\\é");
    first.connect().create_topic("prices", 3, &[("cleanup.policy", " compact , delete")]);
    first.fill("events", 2, 1, &[("retention.ms", "2592000000"), ("weirlog.copies", "3")]);
    for user in ["sensor", odd] {
        succeed(&first, &["user", "add", user]);
        succeed(&first, &["acl", "add", user, "--consumer", "--topic", "events", "--group", odd]);
        succeed(&first, &["quota", "set", "--user", user, "--client-id", "*", "--produce", "1500"]);
    }
    let text = export(&first);
    assert!(text.contains("retention.ms = \"30d\"\n"), "{text}");

    let (disks, listener) =
        (Disks::new(), "[[listener]]\naddress = \"127.0.0.1:0\"\nsasl = [\"SCRAM-SHA-512\"]");
    let mut second = disks.broker("ab", listener).own_listeners().start();
    let (empty, saved) = (export(&second), format!("\u{feff}{}", text.replace('\n', "\r\n")));
    let (succeeded, said) = apply(&second, &saved, &["--dry-run"]);
    assert!(succeeded && said.ends_with("Would make 12 change(s).\n"), "{said}");
    assert_eq!(export(&second), empty);
    assert_eq!(apply(&second, &saved, &[]), (true, said.replace("Would make", "Made")));
    second.await_copies("events", &["a:in_sync b:in_sync"; 2]);
    for shown in [&text, &said, &second.stderr()] {
        assert!(!shown.contains(['\x1b', '\u{9b}', '\u{202e}']), "{shown:?}");
    }
    assert!(!(said + &second.stderr() + &second.status().to_string()).contains("$4096:"));

    second.kill();
    second.restart();
    assert_eq!(export(&second), text);
    assert_eq!(apply(&second, &text, &[]), (true, "Nothing to change.\n".into()));
    let listed = weirlog(&second, &["topic", "list", "--user", "sensor"]).output().unwrap();
    let listed = String::from_utf8(listed.stdout).unwrap();
    assert!(listed.contains("events") && !listed.contains("prices"), "{listed}");
}

#[test]
fn a_fault_or_a_loss_stops_the_whole_file() {
    let broker = Broker::builder().config("[topic_defaults]\nretention = \"forever\"").start();
    let (topic, before) = (broker.fill("events", 1, 1, &[]), export(&broker));
    let file = "[[topic]]\nname = 'new'\n[[topic]]\nname = 'events'\nretention.ms = 1\n";
    let pinned = format!("{file}[[topic]]\nname = 'pinned'\nweirlog.disks = 'nowhere'\n");
    let mistyped = format!("{file}partitions = 'x'\n[[quota]]\nusr = 'u'\n");
    let utf16 = Vec::from_iter("\u{feff}[[topic]]".encode_utf16().flat_map(u16::to_le_bytes));
    let loss = "loss    topic \"events\": retention.ms falls from forever to 1ms\n";
    for (bytes, flags, causes) in [
        (file.as_bytes(), &[][..], [loss, "--allow-loss"]),
        (file.as_bytes(), &["--dry-run"], [loss, "--allow-loss"]),
        (file.as_bytes(), &["--json"], ["\"applied\":false", "\"verb\":\"loss\""]),
        (pinned.as_bytes(), &["--allow-loss"], ["line 6: topic \"pinned\"", "nothing was changed"]),
        (mistyped.as_bytes(), &["--allow-loss"], ["line 6: partitions", "line 8: unknown key"]),
        (&utf16, &[], ["site.toml", "save it as UTF-8"]),
    ] {
        let (succeeded, said) = apply(&broker, bytes, flags);
        assert!(!succeeded && causes.iter().all(|cause| said.contains(cause)), "{said}");
        assert_eq!(export(&broker), before);
    }
    assert!(apply(&broker, file, &["--allow-loss", "--dry-run"]).0);
    assert_eq!(export(&broker), before);

    assert!(apply(&broker, file, &["--allow-loss"]).0);
    wait_for(|| broker.connect().list_offset(&topic, 0, EARLIEST).offset == 1);
    wait_for(|| broker.stderr().contains("retention.ms falls from forever to 1ms"));
}

#[test]
fn verifiers_reach_neither_a_terminal_nor_a_file_that_others_can_read() {
    let broker = Broker::start();
    succeed(&broker, &["user", "add", "sensor"]);
    let path = broker.config_path().with_file_name("site.toml");
    for is_redirected in [true, false] {
        let (file, mut command) = (File::create(&path).unwrap(), weirlog(&broker, &["export"]));
        file.set_permissions(PermissionsExt::from_mode(0o644)).unwrap();
        _ = if is_redirected { command.stdout(file) } else { command.arg("-o").arg(&path) };
        assert!(command.status().unwrap().success());
        assert_eq!((mode(&path), fs::read_to_string(&path).unwrap()), (0o600, export(&broker)));
    }
    let piped = weirlog(&broker, &["apply", "-"]).stdin(File::open(&path).unwrap()).output();
    assert_eq!(piped.unwrap().stdout, b"Nothing to change.\n");

    let master =
        pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
    pty::unlockpt(&master).unwrap();
    let on_terminal = |words| {
        let terminal = pty::ioctl_tiocgptpeer(&master, OpenptFlags::RDWR | OpenptFlags::NOCTTY);
        weirlog(&broker, words).stdout(Stdio::from(terminal.unwrap())).output().unwrap()
    };
    let refused = on_terminal(&["export"]);
    assert!(String::from_utf8_lossy(&refused.stderr).contains("--no-users"), "{refused:?}");
    assert!(on_terminal(&["export", "--no-users"]).status.success());
    assert!(!broker.run(&["export", "--no-users"]).unwrap().contains("sensor"));
}

#[test]
fn ten_thousand_topics_apply_at_once() {
    let entry =
        |n| format!("\n[[topic]]\nname = \"t-{n:05}\"\npartitions = 1\nretention.ms = \"1d\"\n");
    let (broker, entries) = (Broker::start(), String::from_iter((0..10_000).map(entry)));
    let (succeeded, said) = apply(&broker, &entries, &[]);
    assert!(succeeded && said.ends_with("Made 10000 change(s).\n"), "{:?}", said.lines().last());
    assert!(export(&broker).ends_with(&entries));
}
