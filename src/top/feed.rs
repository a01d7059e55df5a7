//! Polls the admin socket, asking only for what is new and on screen.

use std::io;
use std::path::PathBuf;
use std::sync::mpsc::{self, RecvTimeoutError, Sender, SyncSender};
use std::time::{Duration, Instant};

use super::Message;
use super::data::Update;
use crate::node::admin::{self, Request};
use crate::node::status::{Scope, Status};

const PERIOD: Duration = Duration::from_secs(1);
/// A long answer costs the broker more, so it is asked for less often.
const PERIOD_PER_ROW: Duration = Duration::from_micros(300);
const PERIOD_MAX: Duration = Duration::from_secs(3);
const WEEK_PERIOD: Duration = Duration::from_secs(20);
/// A held key must not flood the broker.
const REST: Duration = Duration::from_millis(50);

/// A scope sent to the result is asked for at once. Dropping the result ends the thread.
pub fn start(
    socket: PathBuf,
    mut scope: Scope,
    outbox: SyncSender<Message>,
) -> io::Result<Sender<Scope>> {
    let (sender, scopes) = mpsc::channel();
    let mut cursor = Cursor::default();
    std::thread::Builder::new().spawn(move || {
        loop {
            let asked = Instant::now();
            scope.after_ms = cursor.after_ms;
            let answer = admin::ask::<Status>(&socket, &Request::Status { scope: scope.clone() });
            let answer = answer.unwrap_or_else(|error| Err(error.kind().to_string()));
            cursor.advance(answer.as_ref().ok());
            let due = asked + answer.as_ref().map_or(PERIOD, period);
            let update = match answer {
                Ok(status) => Update::Status(scope.clone(), Box::new(status)),
                Err(cause) => Update::Lost(cause),
            };
            if outbox.send(Message::Update(update)).is_err() {
                return;
            }
            std::thread::sleep(REST);
            match scopes.recv_timeout(due.saturating_duration_since(Instant::now())) {
                Ok(next) => scope = scopes.try_iter().last().unwrap_or(next),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    })?;
    Ok(sender)
}

/// Asks for the week now and then. Dropping the result ends the thread.
pub fn start_week(socket: PathBuf, outbox: SyncSender<Message>) -> io::Result<Sender<()>> {
    let (sender, ending) = mpsc::channel();
    std::thread::Builder::new().spawn(move || {
        loop {
            let answer = admin::ask(&socket, &Request::History);
            let answer = answer.unwrap_or_else(|error| Err(error.kind().to_string()));
            let pause = if answer.is_ok() { WEEK_PERIOD } else { PERIOD };
            if outbox.send(Message::Update(Update::Week(answer))).is_err()
                || ending.recv_timeout(pause) == Err(RecvTimeoutError::Disconnected)
            {
                return;
            }
        }
    })?;
    Ok(sender)
}

fn period(status: &Status) -> Duration {
    let details = status.group_details.iter().map(|group| group.partitions.len() + group.members);
    let lists =
        [status.topics.len(), status.partitions.len(), status.groups.len(), status.clients.len()];
    let rows: usize = details.chain(lists).sum();
    PERIOD_PER_ROW.mul_f64(rows as f64).clamp(PERIOD, PERIOD_MAX)
}

/// How much of the broker's history has been received.
#[derive(Default)]
pub struct Cursor {
    /// Zero asks for all of it.
    pub after_ms: i64,
    process: (u32, u64),
}

impl Cursor {
    /// Starts over after a failure, a restart, or a step back of the broker's clock.
    pub fn advance(&mut self, answer: Option<&Status>) {
        let Some(status) = answer else { return self.after_ms = 0 };
        let (pid, uptime_s) = std::mem::replace(&mut self.process, (status.pid, status.uptime_s));
        let continues =
            pid == status.pid && uptime_s <= status.uptime_s && self.after_ms < status.time_ms;
        // More may yet happen in the millisecond of this answer.
        self.after_ms = if continues || self.after_ms == 0 { status.time_ms - 1 } else { 0 };
    }
}
