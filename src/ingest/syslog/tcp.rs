//! A syslog connection. Its sender hears nothing, so what cannot be stored now is held, and the
//! connection is not read until it is stored.

use std::io;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use smallvec::SmallVec;
use tokio::io::Interest;
use tokio::time::{Instant, sleep};

use super::framing::{Messages, foreign_protocol, without_ending};
use super::{Message, failure, fields, key_of, weight};
use crate::broker::{Broker, Reservation};
use crate::door::{Frames, Stream};
use crate::ingest::{Receipt, Refusal, Sender};
use crate::stats::DoorCounter;

/// Messages that are stored together, before the next are read.
const ROUND_MAX: usize = 4096;
/// While half of the memory is in use, since a round may be held for as long as a disk is full.
const ROUND_BUSY: usize = 64;
/// What a message takes in a batch besides its bytes, roughly.
const HEADERS_BYTES: usize = 256;
const RETRY_MIN: Duration = Duration::from_millis(50);
const RETRY_MAX: Duration = Duration::from_secs(1);

struct Line {
    bytes: Bytes,
    key: SmallVec<[u8; 48]>,
    part: Option<u64>,
    is_charged: bool,
    memory: Reservation,
}

struct Connection {
    sender: Rc<Sender>,
    stream: Stream,
    frames: Frames<Messages>,
    /// Of the latest message, which its later parts share.
    key: SmallVec<[u8; 48]>,
    /// When it was first seen to have closed its side, while its messages were held.
    gone_since: Option<Instant>,
}

pub async fn serve(sender: Rc<Sender>, stream: Stream) -> io::Result<()> {
    let frames = Frames::new(&sender.broker.shared.memory, Messages::default());
    let mut connection =
        Connection { sender, stream, frames, key: SmallVec::new(), gone_since: None };
    while connection.take_round().await? {}
    Ok(())
}

impl Connection {
    /// Stores what has come, or else reads more. Returns false at the end.
    async fn take_round(&mut self) -> io::Result<bool> {
        let has_quota = self.frames.unread().is_empty()
            || self.sender.debt().is_zero()
            || Box::pin(self.await_quota()).await;
        let (welcome, lines) = (self.sender.check_welcome(), self.whole_lines()?);
        let (count, over_quota) =
            (lines.len() as u64, "its sender has gone, and is over its quota");
        match welcome.err().or((!has_quota).then_some(over_quota)) {
            _ if count == 0 => welcome.map_err(io::Error::other)?,
            Some(cause) => self.sender.note_dropped(count, cause),
            None => Box::pin(self.store(lines)).await,
        }
        if count > 0 {
            return Ok(true);
        }
        // A sender learns of a closed connection only by losing a message, so one that has sent any may stay.
        let (idle_time, is_new) =
            (self.sender.broker.config().limits.idle_time, self.key.is_empty());
        let is_open = tokio::select! {
            biased;
            is_open = self.frames.fill(&mut self.stream, true) => is_open,
            () = sleep(idle_time), if is_new => Ok(false),
        };
        if !matches!(is_open, Ok(true)) && !self.frames.unread().is_empty() {
            let rest = Bytes::copy_from_slice(self.frames.unread());
            let memory = self.sender.broker.shared.memory.reservation();
            let last = self.line(rest, self.frames.framing.next_part(), memory);
            Box::pin(self.store(vec![last])).await;
        }
        is_open
    }

    /// Returns false if it gives up.
    async fn await_quota(&mut self) -> bool {
        self.frames.pause();
        while !self.is_abandoned() {
            let debt = self.sender.debt();
            sleep(debt).await;
            if debt < Broker::QUOTA_WAIT_MAX {
                return true;
            }
        }
        false
    }

    /// Whether its sender is unwelcome, or has been gone for `limits.idle_time`.
    fn is_abandoned(&mut self) -> bool {
        let state = self.stream.tcp.ready(Interest::READABLE).now_or_never();
        if state.is_some_and(|state| state.is_ok_and(|ready| ready.is_read_closed())) {
            self.gone_since.get_or_insert_with(Instant::now);
        }
        let idle_time = self.sender.broker.config().limits.idle_time;
        self.gone_since.is_some_and(|since| since.elapsed() >= idle_time)
            || self.sender.check_welcome().is_err()
    }

    fn whole_lines(&mut self) -> io::Result<Vec<Line>> {
        let (mut lines, all) = (Vec::new(), self.sender.broker.shared.memory.clone());
        while lines.len() < if all.is_busy() { ROUND_BUSY } else { ROUND_MAX }
            && let Ok(Some((frame, mut memory))) = self.frames.take()
        {
            if self.key.is_empty()
                && let Some(cause) = foreign_protocol(&frame)
            {
                return Err(io::Error::other(cause));
            }
            let (mut place, part) = self.frames.framing.advance();
            // rsyslog counts a line's ending as part of it.
            if self.frames.framing.next_part().is_none() {
                place.end = place.start + without_ending(&frame[place.clone()]).len();
            }
            if !place.is_empty() {
                memory.grow(size_of::<Line>() + HEADERS_BYTES);
                lines.push(self.line(frame.freeze().slice(place), part, memory));
            }
        }
        Ok(lines)
    }

    fn line(&mut self, bytes: Bytes, part: Option<u64>, memory: Reservation) -> Line {
        if part.is_none_or(|part| part == 1) {
            let fields = fields::parse(&bytes);
            self.sender.count(DoorCounter::Unparsed, fields.is_none().into());
            self.key = key_of(&self.sender, fields);
        }
        Line { bytes, key: self.key.clone(), part, is_charged: false, memory }
    }

    async fn store(&mut self, mut lines: Vec<Line>) {
        let mut pause = RETRY_MIN;
        while let Some(cause) = self.try_storing(&mut lines).await {
            if pause == RETRY_MIN {
                self.sender.report(format_args!("its messages are held back: {cause}"));
                lines.iter_mut().for_each(|line| line.memory.end_turn());
                self.frames.tighten();
            }
            if self.is_abandoned() {
                return self.sender.note_dropped(lines.len() as u64, cause);
            }
            sleep(pause).await;
            pause = (pause * 2).min(RETRY_MAX);
        }
    }

    /// Leaves those that are worth another try, and returns why the first of them failed.
    async fn try_storing(&self, lines: &mut Vec<Line>) -> Option<Refusal> {
        let mut receipts = Vec::<Result<Receipt, Refusal>>::with_capacity(lines.len());
        for Line { bytes, key, part, is_charged, .. } in lines.iter_mut() {
            let fields = fields::parse(bytes).filter(|_| part.is_none_or(|part| part == 1));
            let submitted = match receipts.last() {
                // None may overtake it.
                Some(Err(cause)) if !cause.is_about_message() => Err(cause.clone()),
                _ => Message { bytes, key, fields, part: *part }.submit(&self.sender).await,
            };
            if !std::mem::replace(is_charged, true) {
                self.sender.charge(weight(bytes.len(), &submitted));
            }
            receipts.push(submitted);
        }
        let mut first = None;
        for (line, receipt) in std::mem::take(lines).into_iter().zip(receipts) {
            match failure(async { receipt?.await }.await) {
                None => {}
                Some(cause) if cause.is_about_message() => self.sender.note_dropped(1, cause),
                Some(cause) => {
                    first.get_or_insert(cause);
                    lines.push(line);
                }
            }
        }
        first
    }
}
