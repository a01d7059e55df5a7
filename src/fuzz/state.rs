//! The records of the state logs, and what people type.

use std::path::Path;

use uuid::Uuid;

use super::requests::{assignment, subscription, user};
use super::{Parser, Target, join, split, texts};
use crate::catalog::{Catalog, Change, Snapshot};
use crate::config::topic::{self, Edit};
use crate::config::{self, Config, Overrides, units};
use crate::txn::{self, Participant};
use crate::uplink::position;
use crate::uplink::times::{Times, Tolerance};
use crate::{auth, group};

pub const STATE: Target = Target(&[
    Parser { parse: config_file, seeds: config_seeds },
    Parser { parse: unit, seeds: || texts(&["1.5 GiB", "1h 30m", "7 Days", "[::1]:9092"]) },
    Parser { parse: topic_settings, seeds: setting_seeds },
    Parser { parse: pattern, seeds: || texts(&[r"\Qa.b\E-\w+"]) },
    Parser { parse: catalog, seeds: catalog_seeds },
    Parser { parse: position, seeds: position_seeds },
    Parser { parse: tolerance, seeds: || texts(&["within [-9, 1800000000000]", "allowed 0 to 5"]) },
    Parser { parse: groups, seeds: group_seeds },
    Parser { parse: transactions, seeds: transaction_seeds },
    super::mqtt::SESSIONS,
    super::provision::FILE,
]);

const TOPIC: Uuid = Uuid::from_u128(777);
/// A record may rightly ask for the memory of more, which would only slow the run.
const PARTITIONS_MAX: i32 = 1000;

/// A refusal reaches a terminal, and so must be free of control characters.
fn config_file(bytes: &[u8]) -> bool {
    let (path, text) = (Path::new("weirlog.toml"), String::from_utf8_lossy(bytes));
    Config::parse(path, &text, &Overrides::default())
        .inspect_err(|error| assert!(!error.to_string().contains(char::is_control), "{error:?}"))
        .is_ok()
}

/// An uplink's positions, as the other cluster hands them back.
fn position(bytes: &[u8]) -> bool {
    let decoded = position::decode(&String::from_utf8_lossy(bytes), 0);
    let again = |(topic, marks)| position::decode(&position::encode(topic, marks), 0);
    assert_eq!(decoded.clone().and_then(again), decoded);
    decoded.is_some()
}

fn position_seeds() -> Vec<Vec<u8>> {
    texts(&[&format!("weirlog1 {} 0:0:12:9f3c01aa 6:2:900:1", TOPIC.simple())])
}

/// The other cluster's words on a timestamp.
fn tolerance(bytes: &[u8]) -> bool {
    let now = tokio::time::Instant::now();
    let heard = Tolerance::parse(&String::from_utf8_lossy(bytes), now);
    for wall_ms in [0, 1 << 41] {
        let times = Times::new(heard, now + std::time::Duration::from_secs(1), wall_ms);
        assert!(times.accepts(times.stamp));
    }
    heard.is_some()
}

fn config_seeds() -> Vec<Vec<u8>> {
    texts(&[
        "profile = 'latency'\nshards = 2\n[storage]\ndirs = ['/a', '/b']\ncommit_delay = '2ms'\n",
        "\u{feff}[limits]\r\nmemory = '1GiB'\r\nconnections = 9\r\nidle_time = '1h'\r\n",
        "[[listener]]\naddress = '0.0.0.0:9093'\nadvertise = 'edge:9093'\ntls_cert = 'c'\n\
         tls_key = 'k'\nsasl = ['PLAIN']\n[security]\nsuper_users = ['ann']\n",
        "[[uplink]]\nbootstrap = 'a:1,[::1]:2'\ntopics = ['a*b', 'c']\nrate = '1MiB'\n",
        "[groups]\nmax = 5\noffsets_retention = 'forever'\n[transactions]\nmax_timeout = '1min'\n",
        "[[mqtt.rule]]\nfilter = 'a/+/#'\ntopic = 't.{2}'\nkey = '{user}:{topic}'\n",
    ])
}

fn unit(bytes: &[u8]) -> bool {
    let text = String::from_utf8_lossy(bytes);
    let listen = Overrides { listen: Some(text.to_string()), ..Overrides::default() };
    units::size(&text).is_ok()
        | units::duration(&text).is_ok()
        | Config::load(None, &listen).is_ok()
}

/// A line is a name, a sign and a value. What is accepted can be resolved and shown.
fn topic_settings(bytes: &[u8]) -> bool {
    let edit = |line: &str| {
        let (name, value) = line.split_once(['=', '+', '!'])?;
        let edit = match line.as_bytes()[name.len()] {
            b'=' => Edit::Set,
            b'+' => Edit::Append,
            _ => Edit::Subtract,
        };
        Some((name.to_owned(), edit(value.into())))
    };
    let edits = String::from_utf8_lossy(bytes).lines().filter_map(edit).collect();
    let Ok(overrides) = topic::edit(Default::default(), edits) else { return false };
    let defaults = config::TopicDefaults::default();
    assert!(topic::Settings::resolve(&defaults, &overrides).segment_bytes > 0);
    assert!(topic::show(&defaults, &overrides).len() >= overrides.len());
    true
}

fn setting_seeds() -> Vec<Vec<u8>> {
    let defaults = topic::describe(&Default::default(), &Default::default());
    let lines = Vec::from_iter(defaults.iter().map(|one| format!("{}={}\n", one.name, one.value)));
    let mut seeds = Vec::from_iter(lines.chunks(8).map(|some| some.concat().into_bytes()));
    seeds.extend(texts(&["cleanup.policy+compact\ncleanup.policy!delete\nweirlog.disks=a, b"]));
    seeds
}

fn pattern(bytes: &[u8]) -> bool {
    // Longer ones only exercise the `regex` crate, slowly.
    group::compile_pattern(&String::from_utf8_lossy(&bytes[..bytes.len().min(16)])).is_ok()
}

/// A line is a record. A snapshot of the result builds the same again.
fn catalog(bytes: &[u8]) -> bool {
    let build = |changes: &[Change]| {
        let mut catalog = Catalog::new(&Config::default(), 2, 0);
        changes.iter().for_each(|change| catalog.apply(change));
        catalog.as_changes()
    };
    let is_large = |change: &Change| match change {
        Change::Created { partitions, .. } | Change::Grown { partitions, .. } => {
            *partitions > PARTITIONS_MAX
        }
        _ => false,
    };
    let records = bytes.split(|&byte| byte == b'\n');
    let Ok(mut changes) = records.map(serde_json::from_slice).collect::<Result<Vec<_>, _>>() else {
        return false;
    };
    changes.retain(|change| !is_large(change));
    let snapshot = build(&changes);
    assert_eq!(build(&snapshot), snapshot);
    true
}

fn created() -> Change {
    let overrides = [("segment.bytes".into(), "1048576".into())].into();
    let name = "pumps".into();
    Change::Created { id: TOPIC, name, partitions: 2, replication_factor: -1, overrides }
}

fn catalog_seeds() -> Vec<Vec<u8>> {
    let entity = auth::Entity { user: Some(auth::Name::Default), client_id: None };
    let quota =
        auth::Change::Quota { entity, rates: auth::Rates { produce: Some(9), fetch: None } };
    let lines = |changes: &[Change]| {
        let line = |change| serde_json::to_vec(change).expect("changes have only text keys");
        Vec::from_iter(changes.iter().map(line)).join(&b'\n')
    };
    vec![
        lines(&[created(), Change::Grown { id: TOPIC, partitions: 3 }]),
        lines(&[created(), Change::Deleted { id: TOPIC }, Change::Purged { id: TOPIC }]),
        lines(&[Change::Access { to: user() }, Change::Access { to: quota }]),
        lines(&[Change::ProducerIdsReserved { end: 1000 }]),
    ]
}

fn in_group_env<T>(work: impl FnOnce(group::Env) -> T) -> T {
    thread_local!(static TOPICS: Snapshot = {
        let mut catalog = Catalog::new(&Config::default(), 1, 0);
        catalog.apply(&created());
        catalog.snapshot()
    });
    let now = group::Now { ms: 1, wall_ms: 1_800_000_000_000, wall_trusted: true };
    TOPICS.with(|topics| {
        work(group::Env { now, topics, settings: &Default::default(), given: &Default::default() })
    })
}

/// What is accepted can be described, and its snapshot is accepted too.
fn groups(bytes: &[u8]) -> bool {
    let [mut first, mut second] = [(); 2].map(|()| group::Coordinator::new(Default::default()));
    let is_accepted = split(bytes).all(|record| first.replay(record).is_ok());
    assert!(first.list().all(|listing| first.describe(&listing.id).is_some()));
    for record in in_group_env(|env| first.snapshot(env.topics)) {
        second.replay(&record).expect("a snapshot can be read");
    }
    assert_eq!(first.list().count(), second.list().count());
    is_accepted
}

fn group_seeds() -> Vec<Vec<u8>> {
    let mut coordinator = group::Coordinator::new(Default::default());
    let joining = group::Join {
        session_timeout_ms: 10_000,
        protocol_type: group::CONSUMER_PROTOCOL.into(),
        protocols: vec![("range".into(), subscription().into())],
        ..Default::default()
    };
    let topics = Some(["pumps".into()].into());
    let beat = group::Beat { topics, rebalance_timeout_ms: Some(9), ..Default::default() };
    let offset = group::Offset { offset: 5, leader_epoch: 0, metadata: "note".into() };
    let commit = |transaction| group::Commit {
        identity: group::Identity { epoch: -1, ..Default::default() },
        offsets: vec![((TOPIC, 0), offset.clone())],
        transaction,
        ..Default::default()
    };
    in_group_env(|env| {
        coordinator.join("classic", joining, 1, env);
        let member_id =
            coordinator.describe("classic").expect("it exists").members.remove(0).member_id;
        let assignments = vec![(member_id.clone(), assignment().into())];
        let identity = group::Identity { member_id, instance_id: None, epoch: 1 };
        let sync = group::Sync { identity, assignments, ..Default::default() };
        coordinator.sync("classic", sync, 2, env);
        coordinator.beat("consumer", beat, env).expect("a new member is welcome");
        for transaction in [None, Some(7)] {
            coordinator.commit("offsets", commit(transaction), env).expect("anyone may commit");
        }
        let snapshots = coordinator.snapshot(env.topics).into_iter().map(|record| join(&[record]));
        coordinator.conclude_transaction("offsets", 7, true, env);
        snapshots.chain([join(&coordinator.take_effects().records)]).collect()
    })
}

fn transactions(bytes: &[u8]) -> bool {
    let [mut first, mut second] = [(); 2].map(|()| txn::Coordinator::new(Default::default()));
    let is_accepted = split(bytes).all(|record| first.replay(record).is_ok());
    for record in first.snapshot() {
        second.replay(&record).expect("a snapshot can be read");
    }
    assert_eq!(first.id_count(), second.id_count());
    is_accepted
}

fn transaction_seeds() -> Vec<Vec<u8>> {
    let (mut coordinator, settings) =
        (txn::Coordinator::new(Default::default()), &Default::default());
    let env = txn::Env { now_ms: 5, wall_ms: 9, settings, new_producer_id: Some(7) };
    let producer = coordinator.init("id", 1000, None, &env).ok().flatten().expect("it is new");
    let participants = [Participant::Partition(TOPIC, 0), Participant::Group("group".into())];
    coordinator.add("id", producer, &participants, &env).expect("it is the producer");
    coordinator.force_abort("id", producer, &env).expect("it is open");
    vec![join(&coordinator.take_records())]
}
