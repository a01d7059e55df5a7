//! An answer as a tree of all its fields, read from its `{:#?}` form, and how two of them differ.

use std::collections::{BTreeMap, BTreeSet};
use std::str::Lines;

use kafka_protocol::messages::ApiKey;

/// Ids, ports, paths, sizes of disks and wording. Only whether they hold something is compared.
const MASKED: &[&str] = &[
    "cluster_id",
    "producer_id",
    "session_id",
    "port",
    "log_dir",
    "total_bytes",
    "usable_bytes",
    "log_append_time_ms",
    "transaction_start_time_ms",
    "last_timestamp",
    "last_fetch_timestamp",
    "last_caught_up_timestamp",
    "documentation",
];
/// Wording that Kafka gives or leaves out by no rule.
const IGNORED: &[&str] = &["error_message", "batch_index_error_message"];
const NOTHING: &[&str] = &["None", "\"\"", "-1", "0"];
/// Lists have no order. An element is known by the first of these fields that it has.
const KEYS: &[&str] = &[
    "api_key",
    "resource_name",
    "transactional_id",
    "group_id",
    "member_id",
    "user",
    "key",
    "name",
    "topic",
    "topic_name",
    "topic_id",
    "partition_index",
    "partition_id",
    "partition",
    "index",
];

pub struct Answer {
    pub api: ApiKey,
    case: String,
    tree: Tree,
}

enum Tree {
    Value(String),
    Fields(BTreeMap<String, Tree>),
}

impl Answer {
    pub fn new(api: ApiKey, case: &str, pretty: &str) -> Answer {
        let mut lines = pretty.lines();
        let tree = Tree::read(lines.next().unwrap(), &mut lines);
        Answer { api, case: case.to_owned(), tree }
    }

    /// Each as `case: path = ours | theirs`.
    pub fn differences(&self, theirs: &Answer) -> Vec<String> {
        let mut found = Vec::new();
        compare(&format!("{}: ", self.case), Some(&self.tree), Some(&theirs.tree), &mut found);
        found
    }
}

fn compare(path: &str, ours: Option<&Tree>, theirs: Option<&Tree>, found: &mut Vec<String>) {
    if let (Some(Tree::Fields(ours)), Some(Tree::Fields(theirs))) = (ours, theirs) {
        for name in ours.keys().chain(theirs.keys()).collect::<BTreeSet<_>>() {
            compare(&format!("{path}/{name}"), ours.get(name), theirs.get(name), found);
        }
        return;
    }
    let [ours, theirs] = [ours, theirs].map(|tree| match tree {
        None => "absent",
        Some(Tree::Value(value)) => value,
        Some(Tree::Fields(_)) => "present",
    });
    if ours != theirs {
        found.push(format!("{path} = {ours} | {theirs}"));
    }
}

impl Tree {
    /// Reads the value that begins with `head`, up to its closing bracket.
    fn read(head: &str, lines: &mut Lines) -> Tree {
        if head == "[]" {
            return Tree::Fields(BTreeMap::new());
        } else if !head.ends_with(['{', '[', '(']) {
            return Tree::Value(head.to_owned());
        }
        let mut fields = BTreeMap::new();
        loop {
            let line = lines.next().expect("a closing bracket").trim().trim_end_matches(',');
            if ["}", "]", ")"].contains(&line) {
                break;
            } else if head.ends_with('{') {
                let (name, head) = line.split_once(": ").expect("a field");
                let tree = Tree::read(head, lines);
                if !IGNORED.contains(&name) {
                    fields.insert(name.to_owned(), tree.masked(name));
                }
            } else {
                let element = Tree::read(line, lines);
                let mut key = element.key();
                while fields.contains_key(&key) {
                    key.push('+');
                }
                fields.insert(key, element);
            }
        }
        // `Some` and the other wrappers of one value add nothing.
        if head.ends_with('(') && fields.len() == 1 {
            return fields.into_values().next().unwrap();
        }
        Tree::Fields(fields)
    }

    fn masked(self, name: &str) -> Tree {
        match &self {
            Tree::Value(value) if MASKED.contains(&name) => {
                let unset =
                    NOTHING.contains(&value.as_str()) && (name, &**value) != ("producer_id", "0");
                if unset { self } else { Tree::Value("masked".to_owned()) }
            }
            _ => self,
        }
    }

    fn key(&self) -> String {
        let named = |fields: &BTreeMap<String, Tree>| {
            let mut keys = KEYS.iter().filter_map(|name| fields.get(*name)).map(Tree::key);
            keys.find(|key| !key.is_empty() && key != "None")
        };
        match self {
            Tree::Value(value) => value.trim_matches('"').to_owned(),
            Tree::Fields(fields) => named(fields).unwrap_or_else(|| "_".to_owned()),
        }
    }
}

#[test]
fn only_order_wording_and_masked_values_are_overlooked() {
    use kafka_protocol::messages::FindCoordinatorResponse;
    use kafka_protocol::messages::find_coordinator_response::Coordinator;

    let answer = |coordinators: &[(&'static str, i16, i32, &'static str)]| {
        let coordinator = |&(key, code, port, words): &(&'static str, i16, i32, &'static str)| {
            let words = Some(words.into());
            new!(
                Coordinator,
                key = key.into(),
                error_code = code,
                port = port,
                error_message = words
            )
        };
        let all = coordinators.iter().map(coordinator).collect();
        let pretty = format!("{:#?}", new!(FindCoordinatorResponse, coordinators = all));
        Answer::new(ApiKey::FindCoordinator, "case", &pretty)
    };
    let ours = answer(&[("a", 0, 1, "so"), ("b", 0, 1, "so")]);
    assert!(ours.differences(&answer(&[("b", 0, 2, "thus"), ("a", 0, 2, "")])).is_empty());
    assert_eq!(
        ours.differences(&answer(&[("a", 15, -1, ""), ("a", 0, 1, "")])),
        [
            "case: /coordinators/a/error_code = 0 | 15",
            "case: /coordinators/a/port = masked | -1",
            "case: /coordinators/a+ = absent | present",
            "case: /coordinators/b = present | absent",
        ]
    );
}
