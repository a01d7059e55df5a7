//! `topic`.

use serde_json::{Value, json};

use crate::{Setup, assert_fails, column, numbers, row, stdout};

fn setting(setup: &Setup, name: &str) -> Value {
    setup.json("topic describe t")["settings"][name]["value"].clone()
}

#[test]
fn a_created_topic_is_listed_and_described() {
    let setup = Setup::new(1);
    setup.text("topic create a -p 2 --set retention.ms=2Days --set segment.bytes=64mib");
    setup.produce("a -p 1", numbers(7));
    assert_eq!(column(&setup.json("topic list"), "partitions"), json!([2, 1]));
    assert_eq!(row(&setup.text("topic list"), "a"), ["a", "2", "1"]);

    let described = setup.json("topic describe a");
    assert_eq!(column(&described["partitions"], "end_offset"), json!([0, 7]));
    assert_eq!(
        described["settings"]["segment.bytes"],
        json!({"value": "67108864", "source": "topic"})
    );
    let table = setup.text("topic describe a");
    assert_eq!(row(&table, "1"), ["1", "1", "1", "1", "0", "7"]);
    assert_eq!(row(&table, "retention.ms"), ["retention.ms", "172800000", "2d", "topic"]);
    assert!(
        !table.contains("flush.ms") && setup.text("topic describe a --all").contains("flush.ms")
    );
}

#[test]
fn only_an_alter_that_can_delete_records_needs_consent() {
    let setup = Setup::new(1);
    setup.text("topic alter t --set retention.ms=forever --set segment.ms=1h");
    setup.text("topic alter t --set weirlog.retention.by=arrival --unset weirlog.disk.full");
    for (change, danger) in [
        ("--set retention.ms=30d", "lower retention.ms from unlimited to 30d"),
        ("--unset retention.ms", "retention.ms"),
        ("--set retention.bytes=1GiB", "lower retention.bytes"),
        ("--set cleanup.policy=compact", "turn on compaction"),
        ("--set weirlog.disk.full=drop_oldest", "drop the oldest records"),
        ("--set weirlog.retention.by=timestamp", "their own timestamps"),
    ] {
        assert_fails(setup.run(&format!("topic alter t {change}"), "y\n"), danger);
    }
    assert_eq!(setting(&setup, "retention.ms"), "-1");
    setup.text("topic alter t --unset retention.ms --yes");
    assert_eq!(setting(&setup, "retention.ms"), "604800000");
    stdout(setup.answer("topic alter t --set cleanup.policy=compact", "Yes\n"));
    assert_eq!(setting(&setup, "cleanup.policy"), "compact");
}

#[test]
fn adding_partitions_warns_that_keys_move() {
    let setup = Setup::new(1);
    let output = setup.run("topic alter t -p 3", "");
    assert!(String::from_utf8_lossy(&output.stderr).contains("moves keys"), "{output:?}");
    assert_eq!(setup.json("topic list")[0]["partitions"], 3);
}

#[test]
fn a_topic_is_deleted_only_with_consent() {
    let setup = Setup::new(1);
    assert_fails(setup.run("topic delete t", "y\n"), "--yes");
    assert_fails(setup.answer("topic delete t", "\n"), "nothing was changed");
    assert_fails(setup.run("topic delete t zz --yes", ""), "\"zz\" does not exist");
    assert_eq!(column(&setup.json("topic list"), "topic"), json!(["t"]));
    stdout(setup.answer("topic delete t", "y\n"));
    assert_eq!(setup.json("topic list"), json!([]));
}

#[test]
fn a_mistake_is_named_and_changes_nothing() {
    let setup = Setup::new(2);
    for (words, cause) in [
        ("create t", "TopicAlreadyExists"),
        ("create a\x1b[2J", r"a\u{1b}[2J"),
        ("create a --set retention=1", "retention"),
        ("describe missing", "does not exist"),
        ("alter t -p 1 --set segment.ms=1h", "none can be removed"),
        ("alter t -p 3 --set segment.bytes=1KiB", "segment.bytes"),
        ("alter t --unset retention", "no setting named"),
        ("alter t --set segment.ms=1h --unset segment.ms", "given twice"),
    ] {
        assert_fails(setup.run(&format!("topic {words}"), ""), cause);
    }
    assert_eq!(column(&setup.json("topic list"), "partitions"), json!([2]));
    assert_eq!(setting(&setup, "segment.ms"), "604800000");
}
