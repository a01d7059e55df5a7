//! `group`.

use kafka_protocol::messages::{ConsumerGroupHeartbeatRequest, GroupId, TopicName};
use serde_json::json;

use crate::common::{self, text, wait_for};
use crate::{KillOnDrop, Setup, assert_fails, column, numbers, row, stdout};

/// Group `g` is at offset 4 of 10 in both partitions. Record n is stamped at second n.
fn lagging() -> Setup {
    let setup = Setup::new(2);
    let line = |second| format!("{}\n", json!({"value": "v", "timestamp": second * 1000}));
    for partition in 0..2 {
        setup.produce(&format!("t --json -p {partition}"), (0..10).map(line).collect::<String>());
    }
    setup.text("group reset g --topic t --to 4 --yes");
    setup
}

#[test]
fn a_reset_takes_every_kind_of_position() {
    let setup = lagging();
    for (words, offsets) in [
        ("--shift -1", [3, 3]),
        ("--shift 100 -t t:1", [3, 10]),
        ("--shift -5", [0, 5]),
        ("--to end", [10, 10]),
        ("--to -3 -t t:0 -t t:1", [7, 7]),
        ("--since 1500 -t t:0", [2, 7]),
        ("--since 1m", [10, 10]),
        ("--to Beginning", [0, 0]),
    ] {
        let before = setup.column("g", "offset");
        let planned = setup.json(&format!("group reset g {words} --dry-run"));
        assert_eq!(setup.column("g", "offset"), before, "{words}");
        assert_eq!(setup.json(&format!("group reset g {words} --yes")), planned, "{words}");
        assert_eq!(setup.column("g", "offset"), json!(offsets), "{words}");
    }
    let table = stdout(setup.answer("group reset g --to 6", "y\n"));
    assert_eq!(row(&table, "t"), ["t", "0", "0", "6", "+6", "10"]);
    assert_eq!(setup.column("g", "lag"), json!([4, 4]));
}

#[test]
fn a_mistake_or_a_missing_consent_changes_nothing() {
    let setup = lagging();
    for (words, cause) in [
        ("reset g --to 0", "--yes"),
        ("reset g --to 11 -y", "ends at 10"),
        ("reset g --to 0 -t t:0,2 -y", "no partition 2"),
        ("reset g --to 0 -t missing -y", "does not exist"),
        ("reset other --to 0 -y", "does not exist"),
        ("describe other", "does not exist"),
        ("delete g", "--yes"),
        ("delete g other -y", "\"other\" does not exist"),
    ] {
        assert_fails(setup.run(&format!("group {words}"), ""), cause);
    }
    assert_fails(setup.answer("group reset g --to 0", "no\n"), "nothing was changed");
    assert_eq!(setup.column("g", "offset"), json!([4, 4]));
    assert_eq!(row(&setup.text("group list"), "g"), ["g", "Empty", "classic", "-"]);
    setup.text("group delete g --yes");
    assert_eq!(setup.json("group list"), json!([]));
}

#[test]
fn a_group_with_members_is_neither_reset_nor_deleted() {
    let setup = Setup::new(2);
    let _member = KillOnDrop(setup.spawn("consume t -g g -f"));
    setup.await_shares("g", &[2]);
    for words in ["group reset g -t t --to 0 -y", "group delete g -y"] {
        assert_fails(setup.run(words, ""), "has 1 member(s) (\"weirlog\" at");
    }
    setup.text("group reset g -t t --to 0 --dry-run");
}

#[test]
fn a_group_of_the_consumer_protocol_is_described() {
    let setup = lagging();
    let join = ConsumerGroupHeartbeatRequest::default()
        .with_group_id(GroupId(text("g")))
        .with_member_id(text("m"))
        .with_rebalance_timeout_ms(60_000)
        .with_subscribed_topic_names(Some(vec![TopicName(text("t"))]))
        .with_topic_partitions(Some(Vec::new()));
    assert_eq!(setup.0.connect().call(1, &join).error_code, 0);
    assert_eq!(setup.await_shares("g", &[2])["protocol"], "consumer");
    assert_eq!(setup.column("g", "owner"), json!(["m", "m"]));
    assert_eq!(row(&setup.text("group describe g"), "t"), ["t", "0", "4", "10", "6", "#1"]);
}

#[test]
fn the_socket_of_the_same_cluster_adds_the_lag_in_seconds() {
    let setup = lagging();
    setup.text("group reset g -t t:1 --to end -y");
    let with_socket = "group describe g --socket data/admin.sock";
    wait_for(|| setup.json(with_socket)["partitions"][0]["lag_seconds"].as_f64() > Some(0.0));
    let partitions = &setup.json(with_socket)["partitions"];
    // It goes by arrival, not by the records' stamps of 1970.
    assert!(partitions[0]["lag_seconds"].as_f64() < Some(1e6), "{partitions}");
    assert_eq!(partitions[1]["lag_seconds"], 0.0);
    assert_eq!(column(partitions, "stuck"), json!([false, false]));

    assert!(!setup.text("group describe g").contains("BEHIND"));
    let data = setup.0.data_dir();
    std::os::unix::fs::symlink(data, data.with_file_name("weirlog-data")).unwrap();
    assert!(setup.text("group describe g").contains("BEHIND"));

    let other = common::Broker::start();
    let mut command = setup.command("group describe g");
    let output = command.arg("--socket").arg(other.admin_socket()).output().unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("another cluster"), "{output:?}");
    assert_eq!(row(&stdout(output), "t"), ["t", "0", "4", "10", "6", "-"]);
}

#[test]
fn a_rebalance_shows_its_cause_and_its_moves() {
    let setup = Setup::new(2);
    let _first = KillOnDrop(setup.spawn("consume t -g g -f"));
    let first = setup.await_shares("g", &[2])["members"][0]["id"].clone();
    let _second = KillOnDrop(setup.spawn("consume t -g g -f"));
    setup.await_shares("g", &[1, 1]);
    let words = "group describe g --socket data/admin.sock";
    let last = setup.json(words)["rebalances"].as_array_mut().unwrap().pop().unwrap();
    assert_eq!((&last["causes"][0]["kind"], &last["moved_count"]), (&json!("joined"), &json!(1)));
    let (cause, moved) = (&last["causes"][0]["subject"], &last["moved"][0]);
    assert_eq!((&moved["from"], &moved["to"]), (&first, cause));
    let table = setup.text(words);
    assert!(table.contains(&format!("cause  {} joined", cause.as_str().unwrap())), "{table}");
}

#[test]
fn a_name_cannot_drive_the_terminal() {
    let setup = Setup::new(1);
    setup.produce("t", numbers(1));
    let name = "a\x1b[2J\u{9b}\n\tb";
    setup.consume(&format!("t -g {name}"));
    for words in ["list".into(), format!("describe {name}")] {
        let table = setup.text(&format!("group {words}"));
        assert!(table.contains(r"a\u{1b}[2J\u{9b}\n\tb"), "{table}");
        let json = setup.text(&format!("group {words} --json"));
        assert!(!json.trim_end().contains(char::is_control), "{json}");
    }
    assert_eq!(setup.json("group list")[0]["group"], name);
}
