//! A backup or a restore counts only once all of it is on the disk.

use super::*;

/// The command's syncs, renames and removals, with the paths of their files.
fn calls_of(disks: &Disks, words: &[&str]) -> Vec<String> {
    let mut strace = Command::new("strace");
    strace.args(["-f", "-y", "-e", "trace=/sync|rename|unlink", "-o", &disks.text("trace")]);
    let output = strace.arg(env!("CARGO_BIN_EXE_weirlog")).args(words).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    fs::read_to_string(disks.path("trace")).unwrap().lines().map(String::from).collect()
}

#[track_caller]
fn assert_last_in_order(calls: &[String], steps: &[(&str, &str)]) {
    let last = |(call, path): &(&str, &str)| {
        calls.iter().rposition(|line| line.contains(call) && line.contains(path))
    };
    let places = Vec::from_iter(steps.iter().map(last));
    assert!(places[0].is_some() && places.is_sorted(), "{places:?} in {calls:#?}");
}

#[test]
fn all_files_are_synced_before_the_manifest_comes_or_the_marker_goes() {
    let (disks, broker) = (Disks::new(), Broker::builder().shards(1).start());
    broker.fill("t", 1, 10, &[]);
    let (backup, socket) = (disks.text("backup"), broker.admin_socket());
    assert_last_in_order(
        &calls_of(&disks, &["backup", &backup, "--socket", socket.to_str().unwrap()]),
        &[
            ("syncfs(", "/backup>"),
            ("sync(", "/manifest.draft>"),
            ("rename", "/manifest.draft"),
            ("sync(", "/backup>"),
        ],
    );
    assert_last_in_order(
        &calls_of(&disks, &["restore", &backup, "--data-dir", &disks.text("a")]),
        &[("syncfs(", "/a>"), ("unlink", "/a/restoring"), ("sync(", "/a>")],
    );
}
