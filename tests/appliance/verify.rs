//! `weirlog verify` on the directories of a node with several disks.

use std::fs;
use std::process::Command;

use serde_json::Value;

use crate::common::*;

/// The status, and the report on each directory.
fn verify(disks: &Disks, letters: &str, flags: &[&str]) -> (i32, Vec<Value>) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_weirlog"));
    command.args(["verify", "--json"]).args(flags);
    let output =
        command.args(letters.chars().map(|one| disks.path(&one.to_string()))).output().unwrap();
    let reports = serde_json::Deserializer::from_slice(&output.stdout).into_iter();
    (output.status.code().unwrap(), reports.map(Result::unwrap).collect())
}

#[test]
fn a_disk_without_the_catalog_is_sound_alone_and_its_topics_are_named_by_the_others() {
    let disks = Disks::new();
    let mut broker = disks.broker("abc", "").start();
    // Three copies of the catalog are enough, so the fourth disk gets none.
    broker.reload_with(disks.config("abcd", "")).unwrap();
    wait_for(|| broker.disk_states().ends_with("d:online"));
    let topic = broker.fill("t", 1, 3, &[("weirlog.disks", "d")]);
    assert_eq!(broker.disk_json("list")[3]["copies_in_sync"], 1);
    broker.stop();
    assert_eq!([verify(&disks, "abcdd", &[]).0, verify(&disks, "d", &["--repair"]).0], [0, 0]);

    disks.damage("d", &topic);
    let (alone, together) = (verify(&disks, "d", &[]), verify(&disks, "dabc", &[]));
    let named = [&alone, &together]
        .map(|(status, reports)| (*status, reports[0]["faults"][0]["topic"].as_str()));
    assert_eq!(named, [(1, None), (1, Some("t"))]);
    assert_eq!(verify(&disks, "d", &["--repair"]).0, 0);
    broker.restart();
    assert_eq!(broker.connect().fetch_all(&topic, 0).len(), 2);
}

#[test]
fn a_repair_leaves_what_another_disk_has_for_a_scrub_and_mends_the_rest() {
    let disks = Disks::new();
    let mut broker = disks.broker("ab", "").start();
    let (twice, lone) =
        (broker.fill("t", 1, 3, &[]), broker.fill("u", 1, 3, &[("weirlog.disks", "a")]));
    broker.stop();
    disks.damage("a", &twice);
    disks.damage("a", &lone);
    let segment =
        || fs::read(disks.log_dir("a", &twice, 0).join("00000000000000000000.log")).unwrap();
    let damaged = segment();
    for (letters, faults) in [("a", 2), ("ab", 1)] {
        let (status, reports) = verify(&disks, letters, &["--repair"]);
        assert_eq!(
            (status, &reports[0]["fault_count"], &reports[0]["left_count"]),
            (1, &faults.into(), &1.into())
        );
        assert!(segment() == damaged);
    }
    broker.restart();
    broker.disk("scrub").unwrap();
    assert_eq!([twice, lone].map(|topic| broker.connect().fetch_all(&topic, 0).len()), [3, 2]);
    broker.stop();
    assert_eq!(verify(&disks, "ab", &[]).0, 0);
}

#[test]
fn a_copy_that_is_catching_up_is_no_fault_after_a_stop_or_a_kill() {
    let disks = Disks::new();
    let mut broker = disks.broker("ab", "move_rate = \"64KiB\"").start();
    let topic = broker.fill("t", 1, 300, &[("weirlog.copies", "1")]);
    broker.disk("move t --to b --no-wait").unwrap();
    for end in [Broker::stop, Broker::kill] {
        wait_for(|| broker.status()["counters"]["copied_bytes"] != 0);
        broker.connect().produce(&topic, 0, batch(&["more"]));
        end(&mut broker);
        let (status, reports) = verify(&disks, "ab", &["--repair"]);
        assert!(
            status == 0 && reports[1]["notes"].to_string().contains("catching up"),
            "{reports:?}"
        );
        broker.restart();
    }
}
