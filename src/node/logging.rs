//! Writes events to stderr from a thread of its own, so that a slow terminal holds up nobody.

use std::io::Write;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use parking_lot::Mutex;

use crate::config::LogLevel;
use crate::stats::{Event, EventKind, Urgency};

const QUEUED_MAX: usize = 1024;
/// How long the end of the process waits for the last lines.
const LAST_LINES: Duration = Duration::from_millis(500);

/// The least urgent events that are written. It can change at any time.
#[derive(Clone, Default)]
pub struct Level(Arc<Mutex<Urgency>>);

impl Level {
    pub fn set(&self, level: LogLevel) {
        *self.0.lock() = match level {
            LogLevel::Info => Urgency::Info,
            LogLevel::Warn => Urgency::Warn,
            LogLevel::Error => Urgency::Error,
        };
    }
}

pub struct Log {
    pub level: Level,
    sender: SyncSender<Event>,
    finished: Receiver<()>,
}

impl Log {
    pub fn start() -> Log {
        let (sender, events) = mpsc::sync_channel::<Event>(QUEUED_MAX);
        let (finishing, finished) = mpsc::channel();
        let level = Level::default();
        let least = level.0.clone();
        // Without the thread there is no log, and events still show in the status.
        let _ = std::thread::Builder::new().name("weirlog-log".into()).spawn(move || {
            for event in events.iter().take_while(|event| event.count > 0) {
                if event.kind.urgency() >= *least.lock() {
                    write(&event);
                }
            }
            drop(finishing);
        });
        Log { level, sender, finished }
    }

    pub fn sender(&self) -> SyncSender<Event> {
        self.sender.clone()
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        let end = Event { kind: EventKind::Node, message: String::new(), time_ms: 0, count: 0 };
        let _ = self.sender.try_send(end);
        let _ = self.finished.recv_timeout(LAST_LINES);
    }
}

fn write(event: &Event) {
    let line = match journal_priority(event.kind.urgency()) {
        Some(priority) => format!("{priority}{event:#}\n"),
        None => format!("{event}\n"),
    };
    let _ = std::io::stderr().write_all(line.as_bytes());
}

/// What begins a line if stderr is the journal, which adds the time itself.
pub fn journal_priority(urgency: Urgency) -> Option<&'static str> {
    // The variable is inherited by programs whose stderr goes elsewhere, so it names the stream.
    static IS_JOURNAL: LazyLock<bool> = LazyLock::new(|| {
        rustix::fs::fstat(std::io::stderr()).is_ok_and(|stream| {
            std::env::var("JOURNAL_STREAM") == Ok(format!("{}:{}", stream.st_dev, stream.st_ino))
        })
    });
    IS_JOURNAL.then_some(match urgency {
        Urgency::Info => "<6>",
        Urgency::Warn => "<4>",
        Urgency::Error => "<3>",
    })
}
