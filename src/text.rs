//! Text for people: counts, and other people's bytes cut short and kept from driving a terminal.

use std::fmt;

/// Such as "1 member" or "2 members".
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// As much of its start as fits, in whole characters.
pub fn clipped(text: &str, bytes_max: usize) -> &str {
    &text[..text.floor_char_boundary(bytes_max)]
}

/// Whether a character can move the cursor, start an escape sequence or reorder a line.
pub fn is_control(character: char) -> bool {
    character.is_control()
        || matches!(character, '\u{61c}' | '\u{200e}' | '\u{200f}')
        || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Displays bytes as text, with control characters (but for tab) and invalid UTF-8 escaped.
pub struct Escaped<'a>(pub &'a [u8]);

impl fmt::Display for Escaped<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        for chunk in self.0.utf8_chunks() {
            for character in chunk.valid().chars() {
                if is_control(character) && character != '\t' {
                    write!(out, "{}", character.escape_default())?;
                } else {
                    fmt::Write::write_char(out, character)?;
                }
            }
            write!(out, "{}", chunk.invalid().escape_ascii())?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn controls_and_invalid_bytes_are_spelled_out() {
        let shown = Escaped(b"a\x1b[2J\xc2\x9b\xff\r\n\tcaf\xc3\xa9").to_string();
        assert_eq!(shown, "a\\u{1b}[2J\\u{9b}\\xff\\r\\n\tcafé");
    }
}
