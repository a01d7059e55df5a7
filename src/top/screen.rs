//! Takes over the terminal, and gives it back after a quit, an error, a signal or a panic.

use std::io::{self, stdout};
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crossterm::terminal::{EnterAlternateScreen, enable_raw_mode};
use crossterm::{cursor, execute};
use ratatui::buffer::Buffer;
use ratatui::layout::Size;
use ratatui::prelude::CrosstermBackend;
use ratatui::{DefaultTerminal, Terminal};
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};

pub struct Screen {
    /// Its own drop reports a failure on stderr, which panics once the terminal has hung up.
    terminal: ManuallyDrop<DefaultTerminal>,
    stop: Arc<AtomicBool>,
}

impl Screen {
    pub fn enter() -> io::Result<Screen> {
        let stop = Arc::new(AtomicBool::new(false));
        for signal in [SIGHUP, SIGINT, SIGQUIT, SIGTERM] {
            // A second signal ends a process that is stuck writing to its terminal.
            signal_hook::flag::register_conditional_shutdown(signal, 1, stop.clone())?;
            signal_hook::flag::register(signal, stop.clone())?;
        }
        // A release build aborts after the hook, and so drops nothing.
        let (report, has_panicked) = (std::panic::take_hook(), stop.clone());
        std::panic::set_hook(Box::new(move |panic| {
            has_panicked.store(true, Relaxed);
            restore();
            report(panic);
        }));
        let terminal = ManuallyDrop::new(Terminal::new(CrosstermBackend::new(stdout()))?);
        let screen = Screen { terminal, stop };
        enable_raw_mode()?;
        // An older Linux console has no alternate screen, so what it shows must be cleared.
        let clear = crossterm::terminal::Clear(crossterm::terminal::ClearType::All);
        execute!(stdout(), EnterAlternateScreen, clear)?;
        Ok(screen)
    }

    pub(super) fn size(&self) -> io::Result<Size> {
        self.terminal.size()
    }

    pub(super) fn is_told_to_stop(&self) -> bool {
        self.stop.load(Relaxed)
    }

    pub(super) fn draw(&mut self, paint: impl FnOnce(&mut Buffer)) -> io::Result<()> {
        self.terminal.draw(|frame| paint(frame.buffer_mut())).map(drop)
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            restore();
        }
    }
}

fn restore() {
    // These fail only if the terminal is gone.
    let _ = ratatui::try_restore();
    let _ = execute!(stdout(), cursor::Show);
}
