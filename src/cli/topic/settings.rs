//! Topic settings as people type them, and which changes to them destroy records.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, ensure};
use bytesize::ByteSize;

use crate::cli::output;
use crate::client::{Setting, SettingChanges, Source};
use crate::config::topic::typed::{self, RETENTION};

const POLICY: &str = "cleanup.policy";
pub const COPIES: &str = "weirlog.copies";
/// A setting of weirlog's own, the value that lets more records go, and how.
const OWN_DANGERS: [(&str, &str, &str); 2] = [
    ("weirlog.disk.full", "drop_oldest", "drop the oldest records when the disk is full"),
    ("weirlog.retention.by", "timestamp", "judge the age of records by their own timestamps"),
];

pub fn name(text: &str) -> Result<String, String> {
    Some(text.trim().to_lowercase()).filter(|name| !name.is_empty()).ok_or("it has no name".into())
}

/// Reads `NAME=VALUE`. A size or a duration becomes a number in the unit that the name ends with.
pub fn assignment(text: &str) -> Result<(String, String), String> {
    let (name, value) =
        text.split_once('=').ok_or("expected NAME=VALUE, such as retention.ms=7d")?;
    let name = self::name(name)?;
    let value = typed::read(&name, value)?;
    Ok((name, value))
}

pub fn changes(set: &[(String, String)], unset: &[String]) -> Result<SettingChanges> {
    let set = set.iter().map(|(name, value)| (name, Some(value.clone())));
    let mut changes = SettingChanges::new();
    for (name, value) in set.chain(unset.iter().map(|name| (name, None))) {
        ensure!(changes.insert(name.clone(), value).is_none(), "{name:?} is given twice");
    }
    Ok(changes)
}

pub fn decides_deletion(name: &str) -> bool {
    name == POLICY || RETENTION.contains(&name)
}

/// A value in everyday units, where that says more than the number.
pub fn meaning(name: &str, value: &str) -> Option<String> {
    match value.trim().parse::<i64>().ok()? {
        ..0 if RETENTION.contains(&name) => Some("unlimited".into()),
        i64::MAX => Some("unlimited".into()),
        ms @ 1000.. if name.ends_with(".ms") => Some(match ms % 86_400_000 {
            0 => format!("{}d", ms / 86_400_000),
            _ => output::span(Duration::from_millis(ms as u64)),
        }),
        bytes @ 1024.. if name.ends_with(".bytes") => Some(ByteSize(bytes as u64).to_string()),
        _ => None,
    }
}

/// The ways in which `changes` let records be deleted. Each completes "This will ...".
pub fn dangers(current: &BTreeMap<String, Setting>, changes: &SettingChanges) -> Vec<String> {
    let danger = |(name, value): (&String, &Option<String>)| {
        // These are listed only where they are set.
        if let Some((_, word, effect)) = OWN_DANGERS.iter().find(|(own, ..)| own == name) {
            let old = current.get(name).and_then(|setting| setting.value.as_deref());
            let is_gained = value.as_deref() == Some(word) && old != Some(word);
            return is_gained.then(|| effect.to_string());
        }
        let setting = current.get(name)?;
        if value.is_none() && setting.source != Source::Topic {
            return None;
        }
        let old = setting.value.as_deref().unwrap_or_default();
        match value.as_ref().or(setting.fallback.as_ref()) {
            Some(new) => danger(name, old, new),
            None => {
                decides_deletion(name).then(|| format!("return {name} to the broker's default"))
            }
        }
    };
    changes.iter().filter_map(danger).collect()
}

fn danger(name: &str, old: &str, new: &str) -> Option<String> {
    if name == POLICY {
        let has = |list: &str, word| list.split(',').any(|item| item.trim() == word);
        let effects = [("compact", "turn on compaction"), ("delete", "turn on retention")];
        let gained = effects.into_iter().filter(|(word, _)| has(new, *word) && !has(old, *word));
        let text = output::list(gained.map(|(_, effect)| effect), " and ");
        return (!text.is_empty()).then_some(text);
    }
    // A negative limit is no limit.
    let limit = |text: &str| text.trim().parse().unwrap_or(u64::MAX);
    let show = |value: &str| meaning(name, value).unwrap_or_else(|| value.into());
    (RETENTION.contains(&name) && limit(new) < limit(old))
        .then(|| format!("lower {name} from {} to {}", show(old), show(new)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_and_durations_become_kafkas_numbers() {
        for (text, value) in [
            ("retention.ms=7 Days", "604800000"),
            (" Retention.MS = Forever", "-1"),
            ("retention.ms=500", "500"),
            ("segment.bytes=64MiB", "67108864"),
            ("retention.bytes=1.5 gb", "1500000000"),
            ("cleanup.policy=compact,delete", "compact,delete"),
        ] {
            assert_eq!(assignment(text).unwrap().1, value, "{text}");
        }
        for text in ["retention.ms", "=1", "retention.ms=1M", "flush.ms=5us", "segment.bytes=big"] {
            assert!(assignment(text).is_err(), "{text}");
        }
    }

    #[test]
    fn only_changes_that_let_records_go_are_dangers() {
        for (name, old, new, is_danger) in [
            ("retention.ms", "-1", "1000", true),
            ("retention.ms", "1000", "-1", false),
            ("retention.bytes", "10", "0", true),
            ("retention.bytes", "10", "10", false),
            (POLICY, "delete", "delete, compact", true),
            (POLICY, "compact", "delete", true),
            (POLICY, "compact,delete", "compact", false),
            ("segment.ms", "1000", "10", false),
        ] {
            assert_eq!(danger(name, old, new).is_some(), is_danger, "{name} {old} {new}");
        }
    }
}
