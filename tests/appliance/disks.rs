//! `weirlog disk`, and what the status, the metrics and `weirlog topic` say of copies.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use kafka_protocol::ResponseError;
use rustix::process::{Signal, kill_process};
use serde_json::{Value, json};

use crate::common::*;
use crate::metrics::{CONFIG, Endpoint};

const ONE_COPY: &[(&str, &str)] = &[("weirlog.copies", "1")];

fn describe(broker: &Broker, more: &[&str]) -> String {
    broker.run(&[&["topic", "describe", "t", "-b", broker.address()], more].concat()).unwrap()
}

fn alter(broker: &Broker, words: &[&str]) {
    let mut alter = Command::new(env!("CARGO_BIN_EXE_weirlog"));
    alter.args(["topic", "alter", "t", "-b", broker.address()]).args(words);
    assert!(alter.output().unwrap().status.success());
}

#[test]
fn a_move_is_followed_to_its_end_and_goes_on_when_it_is_interrupted() {
    let disks = Disks::new();
    let broker = disks.broker("ab", "move_rate = \"64KiB\"").start();
    let topic = broker.fill("t", 1, 500, ONE_COPY);
    assert_eq!(broker.copies("t"), ["a:in_sync"]);
    let mut command = Command::new(env!("CARGO_BIN_EXE_weirlog"));
    command.args(["disk", "move", "t", "--to", "./b/", "--socket"]).arg(broker.admin_socket());
    command.current_dir(disks.path("")).stdout(Stdio::null()).stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    let mut said = BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap);
    assert!(said.next().unwrap().contains("left in 1 copy"));
    kill_process(pid(child.id()), Signal::INT).unwrap();
    assert!(said.last().unwrap().contains("the copying goes on"));
    assert_eq!(child.wait().unwrap().code(), Some(1));

    let status = wait_for_some(|| {
        Some(broker.status())
            .filter(|all| all["copies"]["listed"][0]["done_bytes"].as_u64() > Some(0))
    });
    let (run, arriving) = (&status["copies"]["listed"][0], &status["partitions"][0]["copies"][1]);
    assert_eq!([letter(&run["from"]), letter(&run["to"])], ["a", "b"]);
    assert_eq!((&arriving["state"], &arriving["end_offset"]), (&json!("catching_up"), &json!(500)));
    assert_eq!(status["copies"]["under_replicated"], 0);
    broker.reload_with(disks.config("ab", "move_rate = \"unlimited\"")).unwrap();
    assert_eq!(broker.disk_json("move t --to b"), json!({"moves": [], "done": true}));
    assert_eq!(broker.copies("t"), ["b:in_sync"]);
    assert!(!disks.log_dir("a", &topic, 0).exists());
    assert_eq!(broker.connect().fetch_all(&topic, 0).len(), 500);
}

#[test]
fn a_new_disk_and_an_idle_shard_get_their_share_from_a_balance() {
    let disks = Disks::new();
    let broker = disks.broker("a", "").start();
    let topic = broker.fill("t", 4, 2, ONE_COPY);
    broker.reload_with(disks.config("ab", "")).unwrap();
    broker.disk("move t -p 0,1,2,3 --shard 1").unwrap();
    assert_eq!(broker.status()["shards"][1]["partitions"], 4);
    assert!(broker.disk("balance --dry-run").unwrap().contains("It would make 4 moves."));
    assert_eq!(broker.copies("t"), ["a:in_sync"; 4]);
    assert!(broker.disk("balance").unwrap().contains("Made 4 moves."));
    assert_eq!(broker.copies("t").iter().filter(|copies| *copies == "b:in_sync").count(), 2);
    assert_eq!(broker.status()["shards"][1]["partitions"], 2);
    assert!((0..4).all(|partition| broker.connect().fetch_all(&topic, partition).len() == 2));
}

#[test]
fn a_move_that_cannot_end_names_the_disk_and_ends_when_that_is_back() {
    let disks = Disks::new();
    let mut broker = disks.broker("abc", "").start();
    broker.fill("t", 1, 3, &[]);
    broker.stop();
    disks.unmount("b");
    broker.restart();
    let said = broker.disk("move t --from a --to c").unwrap_err();
    assert!(
        said.contains(&format!("1 move cannot end while {:?} is down", disks.path("b"))),
        "{said}"
    );
    disks.mount("b");
    broker.await_copies("t", &["b:in_sync c:in_sync"]);
}

#[test]
fn a_mistake_is_named() {
    let disks = Disks::new();
    let broker = disks.broker("ab", "").start();
    broker.fill("t", 2, 0, &[("weirlog.disks", "a")]);
    for (words, cause) in [
        ("move t --to \x1b[2J", r#"there is no disk "\u{1b}[2J""#),
        ("move u --to b", "there is no topic"),
        ("move t -p 0,2 --to b", "partitions 0 to 1"),
        ("move t --to b", "weirlog.disks"),
        ("move t --shard 2", "the shards are 0 to 1"),
        ("drain a", "pinned"),
        ("replace b", "in use"),
        ("replace c", "storage.dirs"),
    ] {
        let said = broker.disk(words).unwrap_err();
        assert!(said.contains(cause) && said.lines().count() == 1, "{words}: {said}");
    }
    broker.disk("drain b --no-wait").unwrap();
    broker.disk("drain b --undo").unwrap();
    assert_eq!(broker.disk_states(), "a:online b:online");
}

#[test]
fn the_copies_of_a_topic_change_live_and_are_shown_as_asked_and_as_held() {
    let disks = Disks::new();
    let broker = disks.broker("ab", "").start();
    broker.fill("t", 1, 3, ONE_COPY);
    alter(&broker, &["--copies", "3"]);
    wait_for(|| describe(&broker, &[]).contains("Copies: 3 asked for, 2 held."));
    let described: Value = serde_json::from_str(&describe(&broker, &["--json"])).unwrap();
    assert_eq!(letter(&described["partitions"][0]["copies"][1]["disk"]), "b");
    let status =
        wait_for_some(|| Some(broker.status()).filter(|all| all["topics"][0]["copies_held"] == 2));
    let ends = status["partitions"][0]["copies"]
        .as_array()
        .unwrap()
        .iter()
        .map(|copy| &copy["end_offset"]);
    assert_eq!(Vec::from_iter(ends), [3, 3]);
    assert_eq!(status["copies"]["under_replicated"], 0);
    alter(&broker, &["--copies", "1"]);
    wait_for(|| describe(&broker, &[]).contains("Copies: 1 asked for, 1 held."));
    alter(&broker, &["--unset", "weirlog.copies"]);
    wait_for(|| describe(&broker, &[]).contains("Copies: 2 asked for, 2 held."));
}

#[test]
fn a_missing_disk_shows_everywhere_until_it_is_replaced() {
    let disks = Disks::new();
    let mut broker =
        disks.broker("ab", &format!("witness = {:?}\n{CONFIG}", disks.text("w"))).start();
    let (lone, twice) =
        (broker.fill("t", 1, 1, &[("weirlog.disks", "b")]), broker.fill("u", 1, 3, &[]));
    broker.stop();
    disks.unmount("b");
    broker.restart();
    assert_eq!([broker.copies("t"), broker.copies("u")], [["b:out"], ["a:in_sync b:out"]]);
    let (status, endpoint) = (broker.status(), Endpoint::of(&broker));
    assert_eq!(
        [&status["partitions"][0]["offline"], &status["partitions"][1]["offline"]],
        [true, false]
    );
    for code in ["partitions_offline", "disk_missing", "under_replicated", "witness_on_data_disk"] {
        assert!(
            status["advice"].as_array().unwrap().iter().any(|one| one["code"] == code),
            "{code}"
        );
    }
    let said =
        format!("the disk of {:?} is missing, and partitions are offline\n", disks.path("b"));
    assert_eq!(
        [endpoint.get("/health"), endpoint.get("/ready")],
        [(200, "ok\n".into()), (503, said)]
    );
    let all = endpoint.scrape_when("partitions_offline", 1.0);
    assert_eq!(all[&format!("disk_state{{disk={:?},state=\"missing\"}}", disks.path("b"))], 1.0);
    assert!(!all.contains_key(&format!("disk_room_bytes{{disk={:?}}}", disks.path("b"))));
    assert!(describe(&broker, &[]).contains("/b (out)"));
    assert!(broker.disk("list").unwrap().contains("so its disk is not mounted"));
    let refusal = broker.connect().try_produce(&lone, 0, batch(&["x"])).error_code;
    assert_eq!(refusal, ResponseError::KafkaStorageError.code());
    let election = election_request(&[(&lone, &[0]), (&twice, &[0])]);
    let elect = |request: kafka_protocol::messages::ElectLeadersRequest| {
        let topics = broker.connect().call(2, &request).replica_election_results;
        let partitions = topics.into_iter().flat_map(|topic| topic.partition_result);
        Vec::from_iter(partitions.filter_map(|one| ResponseError::try_from_code(one.error_code)))
    };
    assert_eq!(
        elect(election.clone()),
        [ResponseError::PreferredLeaderNotAvailable, ResponseError::ElectionNotNeeded]
    );
    assert_eq!(
        elect(election.with_topic_partitions(None).with_election_type(1)),
        [ResponseError::EligibleLeadersNotAvailable]
    );

    assert!(broker.disk("replace b").unwrap_err().contains("the only copy in sync of 1 partition"));
    assert!(broker.disk("replace b --yes").unwrap().contains("have caught up"));
    assert_eq!(broker.copies("u"), ["a:in_sync b:in_sync"]);
    broker.connect().produce(&twice, 0, batch(&["x"]));
    wait_for(|| {
        broker.connect().produce(&twice, 0, batch(&["x"]));
        let status = broker.status();
        let rates = status["history"].as_array().unwrap().last().map(|sample| &sample["disks"][1]);
        rates.is_some_and(|rates| rates["number"] == 2 && rates["own_bytes"].as_f64() > Some(0.0))
    });
}

#[test]
fn a_scrub_mends_what_another_copy_has_and_fails_on_what_none_has() {
    let disks = Disks::new();
    let mut broker = disks.broker("ab", "").start();
    let (twice, lone) =
        (broker.fill("t", 1, 3, &[]), broker.fill("u", 1, 3, &[("weirlog.disks", "b")]));
    broker.stop();
    let sound =
        std::fs::read(disks.log_dir("b", &twice, 0).join("00000000000000000000.log")).unwrap();
    disks.damage("b", &twice);
    broker.restart();
    let scrubbed = broker.disk_json("scrub");
    assert_eq!(
        (&scrubbed["mended_bytes"], &scrubbed["damage"]),
        (&json!(sound.len() / 3), &json!([]))
    );
    assert!(
        std::fs::read(disks.log_dir("b", &twice, 0).join("00000000000000000000.log")).unwrap()
            == sound
    );
    disks.damage("b", &lone);
    assert!(broker.disk("scrub").unwrap_err().contains("could not be mended"));
}

#[test]
fn a_reload_or_a_start_returns_once_its_new_disks_are_in_use_or_says_why_not() {
    let disks = Disks::new();
    let mut broker = disks.broker("a", "").start();
    let said = broker.reload_with(disks.config("abc", "")).unwrap();
    let online = |broker: &Broker| broker.disk_states().matches(":online").count();
    assert_eq!(online(&broker), 3, "{said}");
    broker.fill("t", 1, 1, &[("weirlog.disks", "c")]);

    broker.stop();
    std::fs::write(broker.config_path(), disks.config("abcd", "")).unwrap();
    broker.restart();
    assert_eq!(online(&broker), 4);

    std::fs::write(disks.path("e"), "not a directory").unwrap();
    let said = broker.reload_with(disks.config("abcde", "")).unwrap();
    assert!(said.contains(&format!("{:?} is not in use: ", disks.path("e"))), "{said}");
}
