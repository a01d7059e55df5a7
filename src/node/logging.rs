//! Writes events to stderr from a thread of its own, so that a slow terminal holds up nobody.

use std::io::Write;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::Duration;

use crate::stats::{Event, EventKind};

const QUEUED_MAX: usize = 1024;
/// How long the end of the process waits for the last lines.
const LAST_LINES: Duration = Duration::from_millis(500);

pub struct Log {
    sender: SyncSender<Event>,
    finished: Receiver<()>,
}

impl Log {
    pub fn start() -> Log {
        let (sender, events) = mpsc::sync_channel::<Event>(QUEUED_MAX);
        let (finishing, finished) = mpsc::channel();
        // Without the thread there is no log, and events still show in the status.
        let _ = std::thread::Builder::new().name("weirlog-log".into()).spawn(move || {
            events.iter().take_while(|event| event.count > 0).for_each(|event| write(&event));
            drop(finishing);
        });
        Log { sender, finished }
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
    let _ = std::io::stderr().write_all(format!("{event}\n").as_bytes());
}
