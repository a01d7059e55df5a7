use proptest::prelude::*;
use uuid::Uuid;

use super::*;
use crate::auth::{self, Name, Operation, Pattern, ResourceType, Rule};
use crate::catalog::{Catalog, Change};
use crate::config::Config;
use crate::placement::{Member, Membership, Roster};

/// A node with the disks a, b and c.
struct Node(Catalog);

impl Node {
    fn new() -> Node {
        Node(Catalog::new(&Config::default(), 2, 0))
    }

    fn plan(&self, text: &str) -> Result<Plan, Vec<Fault>> {
        let member = |name: &str| Member {
            id: Uuid::nil(),
            path: format!("/mnt/{name}").into(),
            membership: Membership::Active,
        };
        let mut roster = Roster::default();
        roster.members.extend(["a", "b", "c"].map(member));
        plan(read(text)?, self.0.clone(), &roster, Uuid::new_v4)
    }

    /// Checks that a second time changes nothing.
    #[track_caller]
    fn apply(&mut self, text: &str) -> Plan {
        let plan = self.plan(text).unwrap();
        plan.changes.iter().for_each(|change| self.0.apply(change));
        let again = self.plan(text).unwrap();
        assert_eq!(again.changes, []);
        assert!(again.steps.iter().all(|step| step.verb == Verb::Keep), "{again:?}");
        plan
    }

    fn export(&self) -> String {
        write(&Manifest::of(&self.0.snapshot(), true))
    }
}

fn topic(settings: &str) -> String {
    format!("[[topic]]\nname = 't'\n{}\n", settings.replace("; ", "\n"))
}

fn details(plan: &Plan, verb: Verb) -> String {
    let steps = plan.steps.iter().filter(|step| step.verb == verb);
    Vec::from_iter(steps.map(|step| step.detail.as_str())).join("; ")
}

#[test]
fn each_change_that_can_lose_records_is_a_loss_and_no_other() {
    let (compact, by_time) = ("cleanup.policy = 'compact'", "weirlog.retention.by = 'timestamp'");
    let appended = &format!("{by_time}; message.timestamp.type = 'LogAppendTime'");
    let lagging = &format!("{compact}; min.compaction.lag.ms = '1h'");
    for (old, new, loss) in [
        ("", "retention.ms = '1d'", "retention.ms falls from 7d to 1d"),
        ("retention.ms = -1", "retention.ms = 'default'", "retention.ms falls from forever to 7d"),
        ("retention.ms = '1h'", "retention.ms = 'default'", ""),
        ("", "retention.ms = '7d'", ""),
        ("", "retention.ms = 'forever'", ""),
        ("", "retention.bytes = '1GiB'", "retention.bytes falls from forever to 1GiB"),
        ("retention.bytes = 10", "retention.bytes = 0", "retention.bytes falls from 10B to 0"),
        ("retention.bytes = 10", "retention.bytes = -5", ""),
        ("", compact, "compaction starts"),
        (compact, "cleanup.policy = 'default'", "retention starts to apply; retention.ms falls"),
        ("cleanup.policy = ['compact', 'delete']", compact, ""),
        (compact, "retention.ms = 1; weirlog.disk.full = 'drop_oldest'", ""),
        ("", "weirlog.disk.full = 'drop_oldest'", "the oldest records are dropped"),
        ("weirlog.disk.full = 'drop_oldest'", "weirlog.disk.full = 'refuse'", ""),
        ("", by_time, "the age of records"),
        (by_time, "weirlog.retention.by = 'arrival'", "the age of records"),
        (appended, "message.timestamp.type = 'CreateTime'", "the age of records"),
        ("", "message.timestamp.type = 'LogAppendTime'", ""),
        (compact, "delete.retention.ms = '1h'", "delete.retention.ms falls from 1d to 1h"),
        ("", "delete.retention.ms = '1h'", ""),
        (lagging, "min.compaction.lag.ms = 0", "min.compaction.lag.ms falls"),
        ("", "weirlog.copies = 1", "the number of copies falls from 2 to 1"),
        ("replication_factor = 3", "replication_factor = 2", "the number of copies falls from 3"),
        ("weirlog.copies = 3", "weirlog.copies = 'default'", "the number of copies falls from 3"),
        ("", "weirlog.disks = ['a', '/mnt/a']", "the number of copies falls from 2 to 1"),
        ("", "weirlog.disks = 'a, b'", ""),
        ("", "replication_factor = 3", ""),
        ("min.insync.replicas = 2", "min.insync.replicas = 1", "min.insync.replicas falls"),
        ("", "unclean.leader.election.enable = true", "a copy that lacks records"),
        ("", "segment.ms = '1min'; partitions = 3", ""),
    ] {
        let mut node = Node::new();
        assert!(!node.apply(&topic(old)).has_losses(), "a new topic has nothing to lose");
        let plan = node.apply(&topic(new));
        let said = details(&plan, Verb::Loss);
        assert!(!plan.changes.is_empty(), "{old} -> {new}");
        assert!(
            said.starts_with(loss) && said.is_empty() == loss.is_empty(),
            "{old} -> {new}: {said}"
        );
    }
}

#[test]
fn what_the_file_lacks_stays_and_is_named() {
    let mut node = Node::new();
    let quota = "[[quota]]\nuser = 'u'\nproduce = '1MB'\n";
    node.apply(&format!("{}{quota}consume = '2MB'", topic("partitions = 4; retention.ms = '30d'")));
    let before = node.export();
    assert_eq!(node.apply("").steps, []);
    assert_eq!(
        details(&node.apply(&(topic("partitions = 2") + quota)), Verb::Keep),
        "retention.ms = 30d, which the file does not name; \
         4 partitions, not the file's 2: none can be removed; \
         consume = 2MB/s, which the file does not name"
    );
    assert_eq!(node.export(), before);
}

#[test]
fn a_new_password_leaves_no_verifier_of_the_old() {
    let file = |password: &[u8], count| {
        let mut user = User::with_password(password, 4096);
        user.verifiers = user.verifiers.into_iter().take(count).collect();
        let users = vec![Entry { line: 0, wanted: ("u".into(), user) }];
        write(&Manifest { users, ..Manifest::default() })
    };
    let (mut node, new) = (Node::new(), file(b"new", 1));
    node.apply(&file(b"old", 2));
    node.apply(&new);
    assert_eq!(node.export(), new);
}

#[test]
fn denials_are_stored_before_what_they_narrow() {
    let acl = "[[acl]]\nprincipal = 'User:*'\noperation = 'all'\nresource = 'topic'\n";
    let plan = Node::new().apply(&format!("{acl}name = '*'\n{acl}name = 'a'\npermission = 'deny'"));
    let denies = |change: &Change| matches!(change, Change::Access { to: auth::Change::Acl { acl, .. } } if !acl.rule.allows);
    assert_eq!(Vec::from_iter(plan.changes.iter().map(denies)), [true, false]);
}

#[test]
fn a_file_reads_the_same_however_it_is_typed_and_saved() {
    let clean = "[[topic]]\nname = \"t\"\npartitions = 2\nretention.ms = \"30d\"\n\
        cleanup.policy = \"compact,delete\"\nsegment.bytes = \"64MiB\"\n\
        [[acl]]\nprincipal = \"User:u\"\noperation = \"alter-configs\"\nresource = \"cluster\"\n\
        [[quota]]\nclient_id = \"*\"\nproduce = \"1MB\"\n";
    let exported = |text: &str| write(&read(text).unwrap());
    for text in [
        format!("\u{feff}{}", clean.replace('\n', "\r\n")),
        clean.replace('\n', " \t# note\n\n  ").replace('"', "'"),
        clean
            .trim_end()
            .replace("30d", "30 Days")
            .replace("64MiB", "64 mib")
            .replace("1MB", "1000 kB/s"),
        clean.replace("\"30d\"", "2_592_000_000").replace("= 2\n", "= \"2\"\n"),
        clean.replace("retention.ms", "\"Retention.MS\"").replace("[[topic]]", "[[Topic]]"),
        clean.replace("\"compact,delete\"", "[\"compact\", \"delete\"]"),
        clean.replace("alter-configs", "ALTER_CONFIGS").replace("cluster", "Cluster"),
    ] {
        assert_eq!(exported(&text), exported(clean), "{text}");
    }
}

#[test]
fn a_fault_names_its_line_and_cause_and_no_secret() {
    let acl = "[[acl]]\nprincipal = 'User:u'\noperation = 'read'\nresource = 'topic'\n";
    for (text, line, cause) in [
        (topic("retention.sm = 1"), 3, "did you mean retention.ms?"),
        (topic("partition = 1"), 3, "did you mean \"partitions\"?"),
        (topic("partitions = 0"), 3, "outside the allowed range"),
        (topic("partitions = 300000"), 1, "limits.partitions"),
        (topic("retention.ms = '1M'"), 3, "minutes or months"),
        (topic("retention.ms = 7d"), 3, "not valid TOML"),
        (topic("retention.ms = 1; 'retention.ms' = 2"), 4, "given twice"),
        (topic("cleanup.policy = 'tidy'"), 3, "one of: compact, delete"),
        (topic("min.compaction.lag.ms = 9; max.compaction.lag.ms = 1"), 1, "is greater than"),
        (topic("weirlog.disks = 'z'"), 1, "none of the disks"),
        (topic("") + &topic(""), 4, "on line 1 too"),
        (topic("").replace('\n', "\r"), 1, "carriage return"),
        ("[[topic]]\nname = 'a.b'\n[[topic]]\nname = 'a_b'".into(), 3, "differs from that of"),
        ("[[topic]]\nname = 'a b'".into(), 2, "only ASCII"),
        ("[[topic]]\nname = 0x10".into(), 2, "text in quotes"),
        ("\n[[topic]]\npartitions = 1".into(), 2, "name is missing"),
        ("\n[[topics]]".into(), 2, "did you mean \"topic\"?"),
        ("topic = 'a'".into(), 1, "[[topic]]"),
        (format!("{acl}name = 'a*'"), 5, "no wildcard"),
        (format!("{acl}name = 'a'\nhost = 'example'"), 1, "a host is an IP address"),
        (format!("{acl}name = 'a'\npermision = 'deny'"), 6, "did you mean \"permission\"?"),
        ("[[quota]]\nuser = 'u'\nproduce = 5".into(), 3, "needs a unit"),
        ("[[user]]\nname = 'u'\npassword = 'SECRET'".into(), 3, "weirlog export"),
        ("[[user]]\nname = 'u'\nverifiers = ['SECRET']".into(), 3, "not a verifier"),
        ("[[user]]\nname = 'u'\nverifiers = ['SECRET".into(), 3, "not valid TOML"),
    ] {
        let faults = Node::new().plan(&text).unwrap_err();
        assert!(faults.len() == 1 && faults[0].line == line, "{text}: {faults:?}");
        assert!(faults[0].cause.contains(cause), "{text}: {faults:?}");
        assert!(!faults[0].cause.contains("SECRET"), "{faults:?}");
    }
}

#[test]
fn the_manuals_example_applies() {
    let manual = include_str!("../../docs/provisioning.md");
    let example = manual.split("```toml\n").nth(1).unwrap().split("```").next().unwrap();
    assert_eq!(Node::new().apply(example).changes.len(), 5);
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 64,
        rng_seed: prop::test_runner::RngSeed::Fixed(1),
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_names_and_numbers_survive_an_export(
        name in "(?s)\\*|User:.|[ *\"'\\\\\r\n\u{9b}\u{202e}]{1,4}|.{1,12}",
        number in prop_oneof![1..5000i64, 1..=i64::MAX, (1..1i64 << 33).prop_map(|it| it << 30)],
        is_prefix: bool,
    ) {
        let (mut node, name) = (Node::new(), Arc::<str>::from(name));
        node.apply(&topic(&format!("retention.ms = {number}; retention.bytes = {number}")));
        let key = format!("{}=", "A".repeat(43));
        let verifier = auth::Verifier::from_text(&format!("SCRAM-SHA-256$4096:AA==${key}:{key}"));
        let principal = format!("User:{name}").into();
        for to in [
            auth::Change::User { name: name.clone(), user: User { verifiers: verifier.into_iter().collect() } },
            auth::Change::Acl {
                acl: Acl {
                    pattern: Pattern { kind: ResourceType::Group, is_prefix, name: name.clone() },
                    rule: Rule { principal, host: "::1".into(), operation: Operation::Read, allows: false },
                },
                is_present: true,
            },
            auth::Change::Quota {
                entity: Entity { user: Some(Name::Default), client_id: Some(Name::Given(name)) },
                rates: Rates { produce: Some(number as u64 * 2), fetch: None },
            },
        ] {
            node.0.apply(&Change::Access { to });
        }
        let (text, mut other) = (node.export(), Node::new());
        let is_harmless = |it: char| it == '\n' || !(it.is_control() || it == '\u{202e}');
        prop_assert!(text.chars().all(is_harmless));
        other.apply(&text.replace('\n', "\r\n"));
        prop_assert_eq!(Manifest::of(&other.0.snapshot(), true), Manifest::of(&node.0.snapshot(), true));
    }
}
