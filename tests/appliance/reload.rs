//! The config file, changed under a running broker.

use std::fs;
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use kafka_protocol::messages::MetadataRequest;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use rustix::process::{Pid, Signal, kill_process};

use crate::common::*;

/// Writes through a second name in another directory, which the broker's watch does not see.
fn write_unseen(broker: &Broker, text: &str) {
    let other = broker.data_dir().join("other-name");
    fs::hard_link(broker.config_path(), &other).unwrap();
    fs::write(&other, text).unwrap();
    fs::remove_file(other).unwrap();
}

/// What `weirlog reload` prints, on stdout or else on stderr.
fn reload(broker: &Broker, text: &str) -> Result<String, String> {
    write_unseen(broker, text);
    broker.run(&["reload"])
}

fn in_effect(broker: &Broker, line: &str) -> bool {
    broker.run(&["config", "show"]).unwrap().lines().any(|shown| shown == line)
}

fn config_error(broker: &Broker) -> Option<String> {
    broker.status()["config"]["error"].as_str().map(str::to_owned)
}

fn auto_created_partitions(c: &mut Connection, name: &str) -> usize {
    let topic = MetadataRequestTopic::default().with_name(Some(Topic::named(name).name));
    c.call(12, &MetadataRequest::default().with_topics(Some(vec![topic]))).topics[0]
        .partitions
        .len()
}

#[test]
fn saving_renaming_a_signal_and_the_command_all_apply_the_file() {
    let broker = Broker::builder().config("").start();
    let (mut c, text) =
        (broker.connect(), |count| format!("[topic_defaults]\npartitions = {count}\n"));
    let mut applied = |count: usize| {
        wait_for(|| in_effect(&broker, &format!("partitions = {count}")));
        wait_for(|| auto_created_partitions(&mut c, &fastrand::u64(..).to_string()) == count);
    };
    fs::write(broker.config_path(), text(2)).unwrap();
    applied(2);
    let draft = broker.config_path().with_extension("swp");
    fs::write(&draft, text(3)).unwrap();
    fs::rename(draft, broker.config_path()).unwrap();
    applied(3);
    write_unseen(&broker, &text(4));
    kill_process(Pid::from_raw(broker.pid() as i32).unwrap(), Signal::HUP).unwrap();
    applied(4);
    assert_eq!(reload(&broker, &text(5)).unwrap(), "topic_defaults.partitions: 4 -> 5\n");
    applied(5);
    assert_eq!(reload(&broker, &text(5)).unwrap(), "nothing changed\n");
}

#[test]
fn a_bad_file_changes_nothing_and_shows_in_the_command_the_log_and_the_status() {
    let broker = Broker::builder().config("").start();
    let said = reload(&broker, "[limits]\nconnections = 7\nmemroy = \"64MiB\"\n").unwrap_err();
    let cause = "line 3: unknown key \"memroy\"; did you mean \"memory\"?";
    assert!(said.contains(cause) && config_error(&broker).unwrap().contains(cause), "{said}");
    wait_for(|| broker.stderr().contains(cause));
    assert!(!in_effect(&broker, "connections = 7"));
    fs::write(broker.config_path(), "").unwrap();
    wait_for(|| config_error(&broker).is_none());
}

#[test]
fn keys_that_need_a_restart_say_so_until_there_is_one() {
    let mut broker = Broker::builder().config("shards = 1").start();
    let copy = broker.data_dir().join("last-applied.toml");
    reload(&broker, "shards = 2").unwrap();
    assert_eq!(fs::read_to_string(&copy).unwrap(), "shards = 1");
    let said =
        reload(&broker, "shards = 3\nprofile = \"throughput\"\n[storage]\nwrite_size = \"1MiB\"")
            .unwrap();
    assert!(said.contains("shards: 1 -> 3 (needs a restart)"), "{said}");
    assert!(
        in_effect(&broker, "commit_delay = \"2ms\"") && in_effect(&broker, "write_size = \"1MiB\"")
    );
    assert_eq!(broker.status()["config"]["needs_restart"][0], "shards");
    assert!(fs::read_to_string(&copy).unwrap().contains("write_size"));
    broker.restart();
    assert_eq!(broker.status()["shards"].as_array().unwrap().len(), 3);
}

#[test]
fn limits_and_the_log_level_are_live() {
    let broker = Broker::builder().config("").start();
    let mut c = broker.connect();
    let topic = c.create_topic("loud", 1, &[]);
    reload(&broker, "log_level = \"warn\"\n[limits]\nconnections = 1\nrequest_size = \"2KiB\"")
        .unwrap();
    c.create_topic("quiet", 1, &[]);
    assert!(broker.connect().closes());
    c.send(BY_NAME, &produce_request(&topic, &[(0, batch(&[[0; 4000]]))]));
    assert!(c.closes());
    wait_for(|| broker.stderr().contains("outside the limits"));
    assert!(broker.stderr().contains("topic loud") && !broker.stderr().contains("topic quiet"));
}

#[test]
fn listeners_come_and_go_and_their_connections_stay() {
    let listener = |address: &str| format!("[[listener]]\naddress = \"{address}\"\n");
    let broker = Broker::builder().config(listener("127.0.0.1:0")).own_listeners().start();
    let mut c = broker.connect();
    let taken = TcpListener::bind("127.0.0.3:0").unwrap();
    let both = listener("127.0.0.2:0") + &listener(&taken.local_addr().unwrap().to_string());
    assert!(reload(&broker, &both).unwrap_err().contains("another program is using that port"));
    assert_eq!(broker.status()["listeners"], serde_json::json!([broker.address()]));

    reload(&broker, &(listener("127.0.0.1:0") + "advertise = \"gateway:1\"\n")).unwrap();
    assert_eq!(&*c.call(12, &MetadataRequest::default()).brokers[0].host, "gateway");
    let same_port = broker.address().replace("127.0.0.1", "127.0.0.2");
    reload(&broker, &listener(&same_port)).unwrap();
    assert!(TcpStream::connect(broker.address()).is_err());
    c.create_topic("old", 1, &[]);
    Connection::open(&same_port).create_topic("new", 1, &[]);
}

#[test]
fn a_file_that_lost_its_end_never_shortens_retention() {
    let whole = "[topic_defaults]\npartitions = 2\nretention = \"forever\"\nauto_create = false\n";
    let broker = Broker::builder().config(whole).start();
    for length in [0, 17, 32] {
        let said = reload(&broker, &whole[..length]).unwrap_err();
        assert!(said.contains("topic_defaults.retention was \"forever\""), "{said}");
    }
    fs::write(broker.config_path(), &whole[..54]).unwrap();
    wait_for(|| config_error(&broker).is_some_and(|error| error.contains("cut short")));
    assert!(
        in_effect(&broker, "auto_create = false") && in_effect(&broker, "retention = \"forever\"")
    );
    assert!(
        reload(&broker, "[topic_defaults]\nretention = \"7d\"")
            .unwrap()
            .contains("\"forever\" -> \"7d\"")
    );
}

#[test]
fn by_hand_a_bad_file_stops_the_start_and_with_a_fallback_the_last_good_one_is_used() {
    let (scratch, good) =
        (tempfile::tempdir().unwrap(), "[topic_defaults]\nretention = \"1000d\"\n");
    let mut by_hand = Broker::builder().config(good).start();
    let fallback = ["--fallback-config".into(), scratch.path().join("good.toml").into_os_string()];
    let mut service = Broker::builder().config(good).flags(fallback).start();
    for (bad, cause) in [("[topic_defaults\n", "line 1"), ("", "retention was \"1000d\"")] {
        for broker in [&mut by_hand, &mut service] {
            broker.kill();
            fs::write(broker.config_path(), bad).unwrap();
        }
        assert!(by_hand.failed_start().contains(cause));
        service.restart();
        assert!(
            in_effect(&service, "retention = \"1000d\"")
                && config_error(&service).unwrap().contains(cause)
        );
        assert_eq!(service.status()["advice"][0]["severity"], "critical");
    }
}

#[test]
fn with_a_fallback_neither_a_lost_end_nor_an_unusable_address_takes_the_listeners_away() {
    let (scratch, taken) =
        (tempfile::tempdir().unwrap(), TcpListener::bind("127.0.0.1:0").unwrap());
    let listener = |address: &str| format!("[[listener]]\naddress = \"{address}\"\n");
    let good = listener("127.0.0.1:0") + &listener("127.0.0.2:0");
    let fallback = ["--fallback-config".into(), scratch.path().join("good.toml").into_os_string()];
    let mut service = Broker::builder().config(good).own_listeners().flags(fallback).start();
    let unusable = listener(&taken.local_addr().unwrap().to_string());
    for (bad, cause) in [(unusable, "another program"), (listener("127.0.0.1:0"), "cut short")] {
        service.kill();
        fs::write(service.config_path(), bad).unwrap();
        service.restart();
        assert!(config_error(&service).unwrap().contains(cause));
        assert_eq!(service.status()["listeners"].as_array().unwrap().len(), 2);
    }
    service.run(&["reload"]).unwrap();
    service.restart();
    assert_eq!(config_error(&service), None);
}

#[test]
fn saving_still_applies_after_the_directory_was_replaced() {
    let scratch = tempfile::tempdir().unwrap();
    let (dir, file) = (scratch.path().join("etc"), scratch.path().join("etc/weirlog.toml"));
    let deploy = |groups: usize| {
        fs::create_dir(&dir).unwrap();
        fs::write(&file, format!("[groups]\nmax = {groups}\n")).unwrap();
    };
    deploy(1);
    let broker = Broker::builder().flags(["--config".as_ref(), file.as_os_str()]).start();
    fs::rename(&dir, scratch.path().join("old")).unwrap();
    deploy(2);
    wait_for(|| in_effect(&broker, "max = 2"));
    fs::remove_dir_all(&dir).unwrap();
    wait_for(|| config_error(&broker).is_some());
    deploy(3);
    wait_for(|| in_effect(&broker, "max = 3"));
}

#[test]
fn a_hundred_reloads_under_load_disturb_no_client() {
    let broker =
        Broker::builder().config("[[listener]]\naddress = \"127.0.0.1:0\"").own_listeners().start();
    let (topic, done) = (broker.connect().create_topic("t", 4, &[]), AtomicBool::new(false));
    let load = |partition: i32| {
        let (mut c, mut next) = (broker.connect(), 0);
        while !done.load(Relaxed) {
            let value = vec![next as u8; [100, 20_000, 300_000][next as usize % 3]];
            assert_eq!(c.produce(&topic, partition, batch(&[&value])), next);
            assert_eq!(
                records_in(&c.fetch(&topic, partition, next).records.unwrap())[0].value,
                Some(value)
            );
            next += 1;
        }
        next
    };
    let reloads = || {
        let mut rng = fastrand::Rng::with_seed(1);
        for round in 0..100 {
            let mut text = format!(
                "profile = \"{}\"\n[limits]\nmemory = \"{} MiB\"\nopen_segments = {}\n[topic_defaults]\nsegment_size = \"{}MB\"\n",
                ["balanced", "latency", "throughput"][round % 3],
                rng.usize(16..300),
                rng.usize(16..99),
                rng.usize(2..9),
            );
            text += &["127.0.0.1:0", "127.0.0.2:0"][..1 + round % 2]
                .iter()
                .map(|a| format!("[[listener]]\naddress = \"{a}\"\n"))
                .collect::<String>();
            let bad = rng.u8(..3) == 0;
            let broken = [text.replace("memory", "memroy"), text[..text.len() - 3].to_owned()];
            assert_eq!(reload(&broker, if bad { &broken[round % 2] } else { &text }).is_err(), bad);
        }
    };
    std::thread::scope(|scope| {
        let clients = [0, 1, 2, 3].map(|partition| scope.spawn(move || load(partition)));
        let reloaded = scope.spawn(reloads).join();
        done.store(true, Relaxed);
        reloaded.unwrap();
        assert!(clients.into_iter().all(|client| client.join().unwrap() > 0));
    });
    assert_eq!(broker.status()["counters"]["connections_opened"], 5);
}

#[test]
fn a_commit_delay_holds_a_small_write_until_enough_has_gathered() {
    let broker = Broker::builder().shards(1).config("").start();
    let (mut small, mut large) = (broker.connect(), broker.connect());
    let topic = small.create_topic("t", 2, &[]);
    reload(&broker, "[storage]\ncommit_delay = \"10s\"").unwrap();
    small.send(BY_NAME, &produce_request(&topic, &[(0, batch(&["small"]))]));
    wait_for(|| broker.status()["counters"]["batches_in"] == 1);
    assert_eq!(large.list_offset(&topic, 0, LATEST).offset, 0);
    large.produce(&topic, 1, batch(&[vec![0; 300_000]]));
    assert_eq!(large.list_offset(&topic, 0, LATEST).offset, 1);
}
