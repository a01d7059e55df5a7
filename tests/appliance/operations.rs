//! What docs/operations.md names must exist. `tests/long operations` runs its recipes.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;

use regex::Regex;
use weirlog::config::keys::KEYS;

use crate::common::Broker;

const MANUAL: &str = include_str!("../../docs/operations.md");

/// The first group of each match.
fn found<'a>(pattern: &str, text: &'a str) -> BTreeSet<&'a str> {
    let pattern = Regex::new(pattern).unwrap();
    let all =
        BTreeSet::from_iter(pattern.captures_iter(text).map(|it| it.get(1).unwrap().as_str()));
    assert!(!all.is_empty(), "nothing matches {pattern}");
    all
}

#[test]
fn every_alert_has_an_entry_and_every_entry_an_alert() {
    let rules = include_str!("../../assets/prometheus-alerts.yml");
    assert_eq!(found(r"(?m)^\| `(Weirlog\w+)` \| \S", MANUAL), found(r"alert: *(\S+)", rules));
}

#[test]
fn its_commands_and_keys_exist() {
    for words in found(r"(?:`|sudo )weirlog ([^`|&\n]+)", MANUAL) {
        let mut command = Command::new(env!("CARGO_BIN_EXE_weirlog"));
        let output = command.args(words.split_whitespace()).arg("--help").output().unwrap();
        assert!(output.status.success(), "{words}: {output:?}");
    }
    for key in found(r"`((?:storage|limits|transactions|groups|metrics|status)\.\w+)`", MANUAL) {
        assert!(KEYS.iter().any(|known| known.path() == key), "{key}");
    }
}

#[test]
fn its_links_lead_somewhere() {
    for link in found(r"\]\(([^)]+)\)", MANUAL) {
        let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
        let docs = Path::new(env!("CARGO_MANIFEST_DIR")).join("docs");
        let path = docs.join(if file.is_empty() { "operations.md" } else { file });
        let page = std::fs::read_to_string(path).expect(link);
        let is_target = |title: &&str| title.to_lowercase().replace(' ', "-") == anchor;
        assert!(anchor.is_empty() || found(r"(?m)^#+ (.+)", &page).iter().any(is_target), "{link}");
    }
}

#[test]
fn its_table_of_formats_has_the_one_that_a_start_writes() {
    let mut broker = Broker::start();
    broker.stop();
    let checkpoint = std::fs::read(broker.data_dir().join("checkpoint.a")).unwrap();
    let format = u32::from_be_bytes(checkpoint[8..12].try_into().unwrap());
    assert!(MANUAL.contains(&format!("| This one | {format} |")), "format {format}");
}
