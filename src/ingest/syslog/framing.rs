//! Finds the messages in a TCP stream (RFC 6587): each follows its length, or ends with its line.

use std::cell::Cell;
use std::convert::Infallible;

use crate::door::Framing;

/// A longer message is stored in parts. No datagram is as long.
pub const PART_BYTES_MAX: usize = 64 << 10;
const LENGTH_DIGITS_MAX: usize = 9;

#[derive(Clone, Copy, Default, PartialEq)]
enum Place {
    #[default]
    Start,
    InLine,
    /// With the bytes that are left.
    InCounted(usize),
}

#[derive(Clone, Copy)]
struct Cut {
    size: usize,
    /// The message's own bytes are between these.
    start: usize,
    end: usize,
    next: Place,
}

#[derive(Default)]
pub struct Messages {
    place: Place,
    /// Of the present message, so far.
    parts: u64,
    has_counted: bool,
    /// So that nothing is searched twice, however it trickles in.
    searched: Cell<usize>,
    found: Cell<Option<Cut>>,
}

impl Messages {
    /// Passes the frame whose size was given last. Returns where the message is in it, and the
    /// number of this part, from 1, unless it is whole.
    pub fn advance(&mut self) -> (std::ops::Range<usize>, Option<u64>) {
        let cut = self.found.take().expect("a frame has been found");
        let is_whole = self.place == Place::Start && cut.next == Place::Start;
        self.parts = if self.place == Place::Start { 1 } else { self.parts + 1 };
        (self.place, self.has_counted) = (cut.next, self.has_counted || cut.start > 0);
        self.searched.set(0);
        (cut.start..cut.end, (!is_whole).then_some(self.parts))
    }

    /// The number that the next frame has, if it continues a message.
    pub fn next_part(&self) -> Option<u64> {
        (self.place != Place::Start).then_some(self.parts + 1)
    }

    fn find(&self, bytes: &[u8]) -> Option<Cut> {
        match self.place {
            Place::InLine => self.line(bytes),
            Place::InCounted(left) => Some(counted(0, left)),
            Place::Start => {
                let is_digit = |byte: &&u8| byte.is_ascii_digit();
                let digits = bytes.iter().take(LENGTH_DIGITS_MAX).take_while(is_digit).count();
                match &bytes[digits..] {
                    _ if digits == 0 || bytes[0] == b'0' => self.line(bytes),
                    [] | [b' '] => None,
                    // Without the priority's `<` it is more likely a line that begins with a number.
                    [b' ', first, ..] if *first == b'<' || self.has_counted => {
                        let add = |sum, digit: &u8| sum * 10 + usize::from(digit - b'0');
                        Some(counted(digits + 1, bytes[..digits].iter().fold(0, add)))
                    }
                    _ => self.line(bytes),
                }
            }
        }
    }

    /// Some senders, such as Python's, end a message with NUL.
    fn line(&self, bytes: &[u8]) -> Option<Cut> {
        let window = &bytes[..bytes.len().min(PART_BYTES_MAX + 1)];
        let from = self.searched.replace(window.len());
        match memchr::memchr2(b'\n', 0, &window[from..]).map(|at| from + at) {
            Some(at) => {
                let end = without_ending(&bytes[..=at]).len();
                Some(Cut { size: at + 1, start: 0, end, next: Place::Start })
            }
            None => (window.len() > PART_BYTES_MAX).then_some(Cut {
                size: PART_BYTES_MAX,
                start: 0,
                end: PART_BYTES_MAX,
                next: Place::InLine,
            }),
        }
    }
}

fn counted(start: usize, length: usize) -> Cut {
    let end = start + length.min(PART_BYTES_MAX);
    let next = match length.saturating_sub(PART_BYTES_MAX) {
        0 => Place::Start,
        left => Place::InCounted(left),
    };
    Cut { size: end, start, end, next }
}

/// Takes off a last NUL, and then LF or CRLF.
pub fn without_ending(line: &[u8]) -> &[u8] {
    let line = line.strip_suffix(b"\0").unwrap_or(line);
    line.strip_suffix(b"\r\n").or(line.strip_suffix(b"\n")).unwrap_or(line)
}

/// Why a connection that begins with this frame is not syslog. Any web page can make a browser
/// connect to a port on loopback.
pub fn foreign_protocol(frame: &[u8]) -> Option<&'static str> {
    let method = frame.iter().take_while(|byte| byte.is_ascii_uppercase()).count();
    let version = without_ending(frame).rsplit(|&byte| byte == b' ').next()?;
    // A long path puts the version into a later part.
    let may_be_http = version.starts_with(b"HTTP/") || frame.len() == PART_BYTES_MAX;
    match frame[method..] {
        [b' ', b'/' | b'*', ..] if method > 0 && may_be_http => Some("it speaks HTTP, not syslog"),
        [0x16, 3, ..] if method == 0 => Some("it speaks TLS, and the listener does not"),
        _ => None,
    }
}

impl Framing for Messages {
    type Error = Infallible;

    fn size(&self, bytes: &[u8]) -> Result<Option<usize>, Infallible> {
        self.found.set(self.found.get().or_else(|| self.find(bytes)));
        Ok(self.found.get().map(|cut| cut.size))
    }
}

#[cfg(any(test, fuzzing))]
type Part<'a> = (&'a [u8], Option<u64>);

/// The messages of a stream that arrives `step` bytes at a time, and what is left of it.
#[cfg(any(test, fuzzing))]
pub fn cut_up(stream: &[u8], step: usize) -> (Vec<Part<'_>>, &[u8]) {
    let (mut framing, mut messages, mut taken) = (Messages::default(), Vec::new(), 0);
    for arrived in (0..stream.len()).step_by(step).chain([stream.len()]) {
        while let Ok(Some(size)) = framing.size(&stream[taken..arrived])
            && taken + size <= arrived
        {
            let (place, part) = framing.advance();
            messages.push((&stream[taken..][place], part));
            taken += size;
        }
    }
    (messages, &stream[taken..])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_framings_are_found_however_the_bytes_arrive() {
        let stream =
            b"404 not found\n<1>a\r\n<2>b\x007 <3>c\nd\n4 bare0 x\n1234567890 <4>\n12\n<5>rest";
        let expected: [&[u8]; 8] = [
            b"404 not found",
            b"<1>a",
            b"<2>b",
            b"<3>c\nd\n",
            b"bare",
            b"0 x",
            b"1234567890 <4>",
            b"12",
        ];
        for step in 1..stream.len() {
            let whole = Vec::from(expected.map(|message| (message, None)));
            assert_eq!(cut_up(stream, step), (whole, &b"<5>rest"[..]), "{step}");
        }
    }

    #[test]
    fn a_long_message_comes_in_numbered_parts() {
        let (fits, long) = ("<".repeat(PART_BYTES_MAX), "<".repeat(2 * PART_BYTES_MAX + 5));
        let stream = format!("{fits}\n{long}\n{} {fits}{} {long}<1>\n", fits.len(), long.len());
        let parts = [(PART_BYTES_MAX, Some(1)), (PART_BYTES_MAX, Some(2)), (5, Some(3))];
        let each = [&[(PART_BYTES_MAX, None)], &parts[..]].concat();
        for step in [1, 4096, stream.len()] {
            let found = cut_up(stream.as_bytes(), step).0;
            let sizes = Vec::from_iter(found.iter().map(|(bytes, part)| (bytes.len(), *part)));
            assert_eq!(sizes, [&each[..], &each, &[(3, None)]].concat());
        }
    }
}
