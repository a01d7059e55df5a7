//! Starts, reloads and stops of a node with several disks, some of them down.

use std::fs;
use std::process::Command;

use crate::common::*;
use crate::metrics::{CONFIG, Endpoint};

const WAITING: &str = "waiting for a missing disk";

/// Two disks and no witness, started again without `gone`.
fn waiting_for(disks: &Disks, gone: &str) -> (Broker, Topic) {
    let mut broker = disks.broker("ab", "").start();
    let topic = broker.fill("t", 1, 3, &[]);
    broker.stop();
    disks.unmount(gone);
    broker.spawn();
    wait_for(|| broker.stderr().contains(WAITING));
    (broker, topic)
}

fn advice(broker: &Broker) -> Vec<String> {
    let status = broker.status();
    status["advice"]
        .as_array()
        .unwrap()
        .iter()
        .map(|one| one["code"].as_str().unwrap().into())
        .collect()
}

#[test]
fn a_start_waits_for_its_disk_says_so_once_and_can_be_stopped() {
    let disks = Disks::new();
    let (mut broker, topic) = waiting_for(&disks, "a");
    assert_eq!(broker.disk_states(), "b:online a:missing");
    assert_eq!(advice(&broker), ["start_waiting"]);
    let summary = broker.run(&["status"]).unwrap();
    assert!(
        summary.contains("NOT STARTED") && summary.contains("weirlog disk forget"),
        "{summary}"
    );
    for refused in ["balance", "replace a --yes", "forget b --yes"] {
        assert!(broker.disk(refused).unwrap_err().contains(WAITING), "{refused}");
    }
    wait_for(|| broker.status()["uptime_s"].as_u64() >= Some(2));
    assert_eq!(broker.stderr().matches(WAITING).count(), 1);
    broker.stop();
    assert!(!broker.admin_socket().exists());

    broker.spawn();
    wait_for(|| broker.stderr().matches(WAITING).count() == 2);
    disks.mount("a");
    broker.await_ready();
    assert_eq!(broker.connect().fetch_all(&topic, 0).len(), 3);
    assert_eq!(broker.copies("t"), ["a:in_sync b:in_sync"]);
    assert!(advice(&broker).contains(&"no_witness".into()));
}

#[test]
fn forgetting_the_disk_ends_the_wait_and_needs_consent() {
    let disks = Disks::new();
    let (mut broker, topic) = waiting_for(&disks, "a");
    assert!(broker.disk("forget a").unwrap_err().contains("--yes"));
    assert!(broker.disk("forget a --yes").unwrap().contains("The broker is starting"));
    broker.await_ready();
    assert_eq!(broker.connect().fetch_all(&topic, 0).len(), 3);
    assert_eq!(broker.disk_states(), "b:online a:unused");
    broker.restart();
    assert_eq!(fs::read_dir(disks.path("a")).unwrap().count(), 0);
}

#[test]
fn a_waiting_start_takes_a_config_that_names_the_disk_where_it_now_is() {
    let disks = Disks::new();
    let (mut broker, _) = waiting_for(&disks, "b");
    fs::rename(disks.path("b.away"), disks.path("c")).unwrap();
    fs::write(broker.config_path(), disks.config("ac", "")).unwrap();
    broker.await_ready();
    assert_eq!(broker.copies("t"), ["a:in_sync c:in_sync"]);
}

#[test]
fn with_a_witness_it_starts_without_the_first_disk_and_makes_nothing_there() {
    let disks = Disks::new();
    let flags = [
        "--data-dir",
        &disks.text("b"),
        "--witness",
        &disks.text("w"),
        "--mount-note",
        &disks.text("note"),
    ];
    let mut broker =
        Broker::builder().data_dir(disks.path("a")).flags(flags).config("shards = 1").start();
    let topic = broker.fill("t", 1, 3, &[]);
    broker.stop();
    disks.unmount("a");
    let note = serde_json::json!({"data_dir": disks.path("a"), "mount_point": disks.path("a")});
    fs::write(disks.path("note"), note.to_string()).unwrap();
    broker.restart();
    assert_eq!(broker.connect().produce(&topic, 0, batch(&["more"])), 3);
    assert!(disks.path("b/admin.sock").exists() && disks.path("b/last-applied.toml").exists());

    // With no disk at all, only the witness knows that there is data.
    broker.stop();
    disks.unmount("b");
    broker.spawn();
    wait_for(|| broker.stderr().contains(WAITING));
    disks.mount("b");
    broker.await_ready();
    disks.mount("a");
    let mut status = Command::new(env!("CARGO_BIN_EXE_weirlog"));
    status.args(["status", "--socket", &disks.text("b/admin.sock")]);
    wait_for(|| broker.stderr().contains("have caught up"));
    assert!(status.output().unwrap().status.success());
}

#[test]
fn the_default_socket_leaves_a_disk_that_is_given_up() {
    let disks = Disks::new();
    let broker =
        Broker::builder().data_dir(disks.path("a")).flags(["--data-dir", &disks.text("b")]).start();
    broker.disk("drain a").unwrap();
    broker.disk("forget a").unwrap();
    wait_for(|| disks.path("b/admin.sock").exists() && !broker.admin_socket().exists());
}

#[test]
fn a_reload_adds_a_disk_and_removes_only_one_that_is_forgotten() {
    let disks = Disks::new();
    let mut broker = disks.broker("a", "").start();
    let topic = broker.fill("t", 1, 3, &[]);
    broker.reload_with(disks.config("ab", "")).unwrap();
    broker.await_copies("t", &["a:in_sync b:in_sync"]);
    let refusal = broker.reload_with(disks.config("b", "")).unwrap_err();
    assert!(refusal.contains("disk drain") && refusal.contains("disk forget"), "{refusal}");
    assert!(broker.disk("forget a").unwrap_err().contains("in use"));

    assert!(broker.disk("drain a").unwrap().contains("is drained"));
    assert_eq!(broker.disk_states(), "a:draining b:online");
    broker.disk("forget a").unwrap();
    broker.run(&["reload"]).unwrap();
    assert_eq!(broker.disk_states(), "b:online");
    let held = fs::read_dir(format!("/proc/{}/fd", broker.pid())).unwrap();
    let held = Vec::from_iter(held.flatten().map(|entry| entry.path()));
    wait_for(|| !held.iter().flat_map(fs::read_link).any(|file| file.starts_with(disks.path("a"))));
    broker.restart();
    assert_eq!(broker.connect().fetch_all(&topic, 0).len(), 3);
}

#[test]
fn a_disk_that_fails_or_stalls_leaves_the_node_ready_and_its_stop_clean() {
    for (trouble, state) in [("error=EIO", "missing"), ("delay_enter=600s", "stalled")] {
        let disks = Disks::new();
        let more = format!("io = \"threads\"\nstall_timeout = \"1s\"\n{CONFIG}");
        let inject = format!("inject=fdatasync:{trouble}");
        let strace = ["strace", "-D", "-f", "-o/dev/null", "-etrace=fdatasync", "-e", &inject];
        // A disk that has failed is tried again, and then takes another file.
        let journals = (0..8).map(|slot| format!("-P{}/0-{slot}.journal", disks.text("b/journal")));
        let strace = strace.map(String::from).into_iter().chain(journals);
        let broker = disks.broker("ab", &more).shards(1).wrapper(strace).start();
        let (topic, endpoint) = (broker.fill("t", 1, 3, &[]), Endpoint::of(&broker));
        let in_state = format!("disk_state{{disk={:?},state={state:?}}}", disks.path("b"));
        wait_for(|| {
            broker.connect().produce(&topic, 0, batch(&["more"]));
            let all = endpoint.scrape();
            all.contains_key(&in_state)
                && all["partitions_under_replicated"] == 1.0
                && broker.copies("t") == ["a:in_sync b:out"]
        });
        assert_eq!(endpoint.get("/ready").0, 200);

        rustix::process::kill_process(pid(broker.pid()), rustix::process::Signal::TERM).unwrap();
        wait_for(|| broker.stderr().contains("INFO  stopped"));
        let mut verify = Command::new(env!("CARGO_BIN_EXE_weirlog"));
        verify.args(["verify", "--json", &disks.text("a")]);
        let verdict =
            wait_for_some(|| Some(verify.output().unwrap()).filter(|ended| ended.status.success()));
        assert!(String::from_utf8(verdict.stdout).unwrap().contains(r#""stopped_cleanly":true"#));
    }
}
