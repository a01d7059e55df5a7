//! The palette, and the last pass that fits a finished screen to its terminal.
//!
//! Only the 16 named colours are used, so the terminal's own theme applies.

use ratatui::buffer::Buffer;
use ratatui::style::{Color, Modifier, Style};

use crate::text::is_control;

pub const PLAIN: Style = Style::new();
pub const STRONG: Style = Style::new().bold();
pub const FAINT: Style = Style::new().dim();
pub const ACCENT: Style = Style::new().cyan();
pub const GOOD: Style = Style::new().green();
pub const WARN: Style = Style::new().yellow();
pub const BAD: Style = Style::new().light_red().bold();
pub const SELECTED: Style = Style::new().black().on_cyan().not_dim().not_bold();
pub const ALARM: Style = Style::new().white().on_red().bold();
pub const NOTICE: Style = Style::new().black().on_yellow();

/// For a percentage of something that can run out.
pub fn pressure(percent: f64) -> Style {
    match percent {
        90.0.. => BAD,
        70.0.. => WARN,
        _ => GOOD,
    }
}

#[derive(Clone, Copy)]
pub struct Look {
    pub has_colour: bool,
    /// The Linux console's font has only the characters of code page 437.
    pub is_console: bool,
}

impl Look {
    pub fn from_environment() -> Look {
        Look {
            has_colour: std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty()),
            is_console: std::env::var("TERM").is_ok_and(|name| name.starts_with("linux")),
        }
    }

    pub fn apply(self, buffer: &mut Buffer) {
        for cell in &mut buffer.content {
            // Views escape what they show. This holds even if one forgets.
            if cell.symbol().contains(is_control) {
                cell.set_char('?');
            }
            let first = cell.symbol().chars().next().unwrap_or(' ');
            if !self.has_colour {
                // A reversed bar would read upside down.
                if cell.bg != Color::Reset && !('▁'..='█').contains(&first) {
                    cell.modifier |= Modifier::REVERSED;
                }
                (cell.fg, cell.bg) = (Color::Reset, Color::Reset);
            }
            if let Some(plain) = on_console(first).filter(|_| self.is_console) {
                cell.set_char(plain);
            }
        }
    }
}

fn on_console(character: char) -> Option<char> {
    Some(match character {
        '╭' => '┌',
        '╮' => '┐',
        '╰' => '└',
        '╯' => '┘',
        '▁' | '▂' => '_',
        '▃' | '▅' => '▄',
        '▆' | '▇' => '█',
        '…' => '~',
        '›' => '>',
        '●' => '*',
        // By the highest row of braille dots that is lit.
        '\u{2801}'..='\u{28ff}' => match character as u8 {
            dots if dots & 0x1b != 0 => '█',
            dots if dots & 0x24 != 0 => '▄',
            _ => '_',
        },
        _ => return None,
    })
}
