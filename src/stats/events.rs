//! A bounded history of things that an operator may want to know.

use std::collections::{BTreeMap, VecDeque};
use std::fmt;

use serde::{Deserialize, Serialize};

/// Kept for each kind, so that a flood of one kind cannot push out another.
const KEPT_MAX: usize = 64;
const LOGGED_PER_SECOND_MAX: u32 = 20;
const MESSAGE_CHARS_MAX: usize = 600;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EventKind {
    /// Synced data does not read back as it was written.
    Damage,
    DiskFailed,
    DiskFull,
    BadConfig,
    CompactionFailed,
    /// Records went before their time, from a topic that prefers that to a full disk.
    Dropped,
    /// Messages were not stored, and their sender could not be told.
    Lost,
    /// Start-up dealt with what a crash left unfinished.
    Recovery,
    IndexRebuilt,
    /// Damage was made good from another copy.
    Mended,
    /// A client was turned away, or its request was.
    Refused,
    /// A login failed, or no ACL allowed something.
    Denied,
    /// A transaction was aborted against its producer's will.
    Transaction,
    /// An uplink is down or held, or records will not go as they should.
    UplinkTrouble,
    Uplink,
    Rebalance,
    Compaction,
    /// A disk has come or gone, or copies have caught up.
    Copies,
    /// A user, an ACL or a quota was changed.
    Access,
    Topic,
    Node,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Event {
    pub kind: EventKind,
    /// Holds no control characters.
    pub message: String,
    /// When it last happened.
    pub time_ms: i64,
    pub count: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Urgency {
    #[default]
    Info,
    Warn,
    Error,
}

impl EventKind {
    pub fn urgency(self) -> Urgency {
        use EventKind::*;
        match self {
            Damage | DiskFailed | DiskFull | BadConfig | CompactionFailed => Urgency::Error,
            Dropped | Lost | Recovery | IndexRebuilt | Mended | Refused | Denied | Transaction
            | UplinkTrouble => Urgency::Warn,
            Uplink | Rebalance | Compaction | Copies | Access | Topic | Node => Urgency::Info,
        }
    }
}

/// `{:#}` leaves out the time and the level.
impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let level = ["INFO", "WARN", "ERROR"][self.kind.urgency() as usize];
        let time = jiff::Timestamp::from_millisecond(self.time_ms).unwrap_or_default();
        if !f.alternate() {
            write!(f, "{time:.3} {level:5} ")?;
        }
        f.write_str(&self.message)?;
        if self.count > 1 { write!(f, " ({} times)", self.count) } else { Ok(()) }
    }
}

#[derive(Default)]
pub struct History(BTreeMap<EventKind, Kept>);

#[derive(Default)]
struct Kept {
    events: VecDeque<Event>,
    second: i64,
    logged: u32,
}

impl History {
    /// Returns the event if it should be logged: repeats and floods are only counted.
    pub fn record(&mut self, kind: EventKind, message: &str, now_ms: i64) -> Option<Event> {
        let message = printable(message);
        let kept = self.0.entry(kind).or_default();
        // The log is the record of who changed rights, and in which order.
        let is_audit = kind == EventKind::Access;
        if let Some(repeat) =
            kept.events.iter_mut().rfind(|event| !is_audit && event.message == message)
        {
            repeat.count += 1;
            let quiet_ms = now_ms - std::mem::replace(&mut repeat.time_ms, now_ms);
            return (quiet_ms > 60_000).then(|| repeat.clone());
        }
        if kept.events.len() == KEPT_MAX {
            kept.events.pop_front();
        }
        let event = Event { kind, message, time_ms: now_ms, count: 1 };
        kept.events.push_back(event.clone());
        if kept.second != now_ms / 1000 {
            (kept.second, kept.logged) = (now_ms / 1000, 0);
        }
        kept.logged += 1;
        (is_audit || kept.logged <= LOGGED_PER_SECOND_MAX).then_some(event)
    }

    pub fn all(&self) -> Vec<Event> {
        self.0.values().flat_map(|kept| kept.events.iter().cloned()).collect()
    }
}

fn printable(message: &str) -> String {
    let mut text = String::new();
    for character in message.chars().take(MESSAGE_CHARS_MAX) {
        match character {
            '"' | '\'' | '\\' => text.push(character),
            _ => text.extend(character.escape_debug()),
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_is_bounded_and_leaves_other_kinds_alone() {
        let mut history = History::default();
        history.record(EventKind::Damage, "a flipped bit", 0);
        let flood = (0..1000).filter_map(|n| history.record(EventKind::Refused, &n.to_string(), 0));
        assert_eq!(flood.count(), LOGGED_PER_SECOND_MAX as usize);
        assert!(history.record(EventKind::Damage, "a flipped bit", 1).is_none());
        let events = history.all();
        assert_eq!((events.len(), events[0].count), (KEPT_MAX + 1, 2));
    }

    #[test]
    fn control_characters_stay_text() {
        let event = History::default().record(EventKind::Refused, "\"é\"\x1b[2J\n", 0).unwrap();
        assert_eq!(event.message, r#""é"\u{1b}[2J\n"#);
    }
}
