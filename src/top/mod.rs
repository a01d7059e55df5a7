//! `weirlog top`, the live dashboard.
//!
//! Threads for the keyboard, the admin socket (`feed`) and records (`tail`) send messages to one
//! loop. `data` holds what the broker said, `state` holds where the user is, and `views` draws both.

mod data;
mod feed;
mod format;
mod look;
mod screen;
mod state;
mod table;
mod tail;
#[cfg(test)]
mod tests;
mod views;
mod widgets;

use std::io;
use std::path::PathBuf;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use crossterm::event::{self, Event};
use jiff::tz::TimeZone;

use data::{Data, Update};
use look::Look;
pub use screen::Screen;
use state::App;
pub use tail::Door;

/// Past this, the threads wait for the loop.
const MESSAGES_MAX: usize = 16;
/// How soon a signal or a silent broker is noticed.
const TICK: Duration = Duration::from_millis(250);

enum Message {
    Input(io::Result<Event>),
    Update(Update),
}

/// Shows the broker that listens on `socket`, until the user quits or a signal comes.
pub fn run(socket: PathBuf, door: &Door) -> io::Result<()> {
    let (look, mut screen) = (Look::from_environment(), Screen::enter()?);
    let mut app = App::new(Data::new(TimeZone::system()), screen.size()?);
    let (outbox, inbox) = mpsc::sync_channel(MESSAGES_MAX);
    let mut scope = app.scope();
    let feed = feed::start(socket.clone(), scope.clone(), outbox.clone())?;
    let (mut tail, mut week) = (None::<tail::Tail>, None);
    let keys = outbox.clone();
    std::thread::Builder::new()
        .spawn(move || while keys.send(Message::Input(event::read())).is_ok() {})?;

    let mut heard = Instant::now();
    while !app.has_quit && !screen.is_told_to_stop() {
        let first = inbox.recv_timeout(TICK).ok();
        let mut has_changed = first.is_some();
        for message in first.into_iter().chain(inbox.try_iter().take(MESSAGES_MAX)) {
            match message {
                Message::Input(event) => app.handle(event?),
                Message::Update(update) => {
                    if matches!(update, Update::Status(..)) {
                        heard = Instant::now();
                    }
                    app.update(update);
                }
            }
        }
        has_changed |= app.note_silence(heard.elapsed());
        if !has_changed {
            continue;
        }
        let wanted = app.scope();
        if wanted != scope {
            scope = wanted;
            feed.send(scope.clone()).map_err(io::Error::other)?;
        }
        let source = app.source();
        if source.as_ref() != tail.as_ref().map(|tail| &tail.source) {
            tail =
                source.map(|source| tail::Tail::start(source, door, outbox.clone())).transpose()?;
        }
        if app.shows_week() != week.is_some() {
            let start = || feed::start_week(socket.clone(), outbox.clone());
            week = app.shows_week().then(start).transpose()?;
        }
        screen.draw(|buffer| views::draw(&mut app, look, buffer))?;
    }
    Ok(())
}
