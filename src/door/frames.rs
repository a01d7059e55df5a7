//! Cuts a connection's bytes into requests, within the memory limit. An idle connection has no
//! buffer, and a buffer grows with what its client has sent, not with what it announces.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::{BufMut, BytesMut};
use tokio::time::{Instant, sleep, timeout_at};

use super::pace::{Pace, STRIDE_BYTES, Standing};
use super::stream::Stream;
use crate::broker::{Memory, Reservation, STEP_BYTES};

/// A connection with nothing in flight may read this much past the memory limit, so that small
/// requests are answered whatever others do.
const READ_BYTES_MIN: usize = 4 << 10;
const READ_AHEAD_BYTES_MAX: usize = 128 << 10;
/// A request up to this size is read together with those behind it.
const SHARING_BYTES_MAX: usize = READ_AHEAD_BYTES_MAX / 4;
/// A TLS record this long is about as long as one can be, so its request probably goes on.
const FULL_RECORD_BYTES: usize = 16_000;
const BACKLOG_PAUSE_MAX: Duration = Duration::from_millis(500);
/// Enough of a frame to tell its size, in a protocol that states it.
const HEAD_LEN: usize = 6;

/// How a protocol's frames are told apart.
pub trait Framing {
    type Error;

    /// Of the frame at the front of `bytes`, prefix and all, and never 0. `None` until enough has
    /// come to tell. It is asked again and again, and must refuse or cut what is too large.
    fn size(&self, bytes: &[u8]) -> Result<Option<usize>, Self::Error>;

    /// The memory that handling that frame takes, which chooses its turn.
    fn handling_bytes(&self, _bytes: &[u8], size: usize) -> usize {
        size
    }
}

pub struct Frames<F> {
    buffer: BytesMut,
    /// Covers all of the allocation that `buffer` is part of.
    held: Reservation,
    pub framing: F,
    read_ahead: usize,
    /// What its earlier requests let it be given on its word.
    credit: usize,
    pace: Pace,
    /// It has made progress with a request, or we have kept it waiting.
    is_active: bool,
}

pub(super) fn no_room() -> io::Error {
    let cause = "limits.memory has no room for so large a request now";
    io::Error::new(io::ErrorKind::OutOfMemory, cause)
}

/// What the buffer needs before the next read.
struct Need {
    /// It has enough room already.
    is_met: bool,
    step: usize,
    /// What the request will take, and how much of it is still to come.
    whole: usize,
    missing: usize,
}

impl<F: Framing> Frames<F> {
    pub fn new(memory: &Arc<Memory>, framing: F) -> Frames<F> {
        Frames {
            buffer: BytesMut::new(),
            held: memory.reservation(),
            framing,
            read_ahead: READ_BYTES_MIN,
            credit: 0,
            pace: Pace::default(),
            is_active: false,
        }
    }

    /// The next whole frame, prefix and all.
    pub fn take(&mut self) -> Result<Option<(BytesMut, Reservation)>, F::Error> {
        let Some(size) = self.frame_size()?.filter(|&size| size <= self.buffer.len()) else {
            return Ok(None);
        };
        let is_shared = size < self.buffer.len();
        let frame =
            if is_shared { self.buffer.split_to(size) } else { std::mem::take(&mut self.buffer) };
        (self.credit, self.pace) = (self.credit.max(2 * size).min(STEP_BYTES), Pace::default());
        self.is_active = false;
        // The few bytes after a large request would keep all of it, and have it counted twice.
        let is_parted = is_shared && size > STEP_BYTES;
        let memory = self.held.split(size, is_shared && !is_parted);
        if is_parted {
            self.buffer = BytesMut::from(&self.buffer[..]);
            self.held.grow(self.buffer.capacity());
        }
        Ok(Some((frame, memory)))
    }

    /// What has come of the frames that have not been taken.
    pub fn unread(&self) -> &[u8] {
        &self.buffer
    }

    fn frame_size(&self) -> Result<Option<usize>, F::Error> {
        self.framing.size(&self.buffer)
    }

    /// Whether the connection has been busy with an unfinished request since the last call.
    pub fn take_activity(&mut self) -> bool {
        std::mem::take(&mut self.is_active)
    }

    /// Before a long wait, gives back what the unread bytes do not need.
    pub fn tighten(&mut self) {
        if self.held.bytes() > 2 * (self.buffer.len() + READ_BYTES_MIN) {
            self.reallocate(0);
        }
    }

    /// Before a long wait that is not the client's doing, with a frame that may be unfinished.
    pub fn pause(&mut self) {
        self.held.end_turn();
        self.tighten();
        self.pace = Pace::default();
    }

    fn reallocate(&mut self, room: usize) {
        let mut other = BytesMut::with_capacity(self.buffer.len() + room);
        other.extend_from_slice(&self.buffer);
        self.held.resize(other.capacity());
        self.buffer = other;
    }

    /// Reads more, and returns false at the end of the stream. It is safe to cancel. `idle` says
    /// that no request of this connection is in flight.
    pub async fn fill(&mut self, stream: &mut Stream, idle: bool) -> io::Result<bool> {
        loop {
            self.wait_for_bytes(stream).await?;
            let need = self.need(stream);
            if !self.make_room(&need, stream, idle) {
                // Boxed, so that it adds nothing to the size of every connection's task.
                Box::pin(self.wait_for_memory(need, stream, idle)).await?;
                continue;
            }
            let room = self.buffer.capacity() - self.buffer.len();
            match stream.read_now(&mut (&mut self.buffer).limit(room)).await {
                Some(Ok(length)) => {
                    self.is_active |= self.pace.note_bytes(length);
                    let wanted = (length * 2).max(self.read_ahead - self.read_ahead / 8);
                    self.read_ahead = wanted.clamp(READ_BYTES_MIN, READ_AHEAD_BYTES_MAX);
                    return Ok(length > 0);
                }
                Some(Err(error)) => return Err(error),
                None if self.buffer.is_empty() => {
                    self.reallocate(0);
                    if !stream.is_in_record() {
                        self.held.end_turn();
                        self.pace = Pace::default();
                    }
                }
                None => {}
            }
        }
    }

    async fn wait_for_bytes(&mut self, stream: &Stream) -> io::Result<()> {
        if self.buffer.is_empty() && !stream.is_in_record() {
            return stream.readable().await;
        }
        loop {
            match timeout_at(self.pace.next_look(Instant::now), stream.readable()).await {
                Ok(readable) => return readable,
                Err(_) => self.judge_pace(stream)?,
            }
        }
    }

    /// While the client, and not memory, is what a request waits for.
    fn judge_pace(&mut self, stream: &Stream) -> io::Result<()> {
        if self.pace.lags(Instant::now()) {
            self.credit = 0;
            self.tighten();
        }
        let standing = Standing::of(&mut self.held, self.buffer.len() + stream.unread_bytes());
        self.pace.enforce(standing)
    }

    fn need(&self, stream: &Stream) -> Need {
        let (length, size) = (self.buffer.len(), self.frame_size().ok().flatten());
        let missing = size.map_or(0, |size| size.saturating_sub(length));
        let step_max = self.credit.max(length).max(READ_BYTES_MIN);
        // A large request is read with just the start of the next, which then needs no moving.
        let step = match size.is_some() && length + missing > SHARING_BYTES_MAX {
            true => (missing + HEAD_LEN).min(step_max),
            false => self.read_ahead.max(missing.min(step_max)),
        };
        let enough = missing.clamp(HEAD_LEN, SHARING_BYTES_MAX).min(step_max / 2);
        let is_met = self.buffer.capacity() - length >= enough;
        // Over TLS, a request's size shows only when all of its first record has been taken in.
        let (whole, missing) = match (size, stream.long_record()) {
            (Some(size), _) if missing <= stream.unread_bytes() => (size, missing),
            // Its turn must last through decoding, or such requests would pile up between two turns.
            (Some(size), _) => (self.framing.handling_bytes(&self.buffer, size), missing),
            (None, Some(record @ FULL_RECORD_BYTES..)) => (STEP_BYTES, record),
            (None, record) => (record.unwrap_or(0), record.unwrap_or(0)),
        };
        Need { is_met, step, whole, missing }
    }

    /// Returns whether the connection may read now.
    fn make_room(&mut self, need: &Need, stream: &Stream, idle: bool) -> bool {
        let (length, spare) = (self.buffer.len(), self.buffer.capacity() - self.buffer.len());
        // It was given more than any connection may take, and that has been counted.
        let is_admitted = self.held.bytes() > READ_BYTES_MIN && spare > 0;
        if self.held.may_grow(need.step, need.whole) {
            if !need.is_met {
                let exact = need.missing.max(READ_BYTES_MIN) + HEAD_LEN;
                let has_turn = self.held.has_turn();
                self.reallocate(if has_turn { need.step.min(exact) } else { need.step });
            }
            return true;
        }
        let is_small = idle && length < READ_BYTES_MIN && stream.long_record().is_none();
        if is_small && spare == 0 {
            self.reallocate(READ_BYTES_MIN - length);
        }
        is_small || is_admitted
    }

    async fn wait_for_memory(&mut self, need: Need, stream: &Stream, idle: bool) -> io::Result<()> {
        if self.held.has_turn() && self.held.memory().is_overrun() {
            return Err(no_room());
        }
        self.held.end_turn();
        self.tighten();
        if !idle {
            // Its requests in flight will end, and then it may ask for a turn.
            self.pace = Pace::default();
            if self.held.memory().has_room() {
                // But not enough, and to look again at once would keep them from ending.
                std::future::pending::<()>().await;
            }
            self.held.memory().until_room().await;
            self.pace = Pace::default();
            return Ok(());
        }
        // A turn is for a client whose bytes are here. The socket stays readable, so this polls.
        let mut pause = Duration::from_millis(1);
        let shown = need.missing.min(STRIDE_BYTES).max(stream.long_record().unwrap_or(0));
        while stream.backlog()? < shown {
            if self.held.may_grow(need.step, need.whole) {
                return Ok(());
            }
            if Instant::now() >= self.pace.next_look(Instant::now) {
                self.judge_pace(stream)?;
            }
            sleep(pause).await;
            pause = (pause * 2).min(BACKLOG_PAUSE_MAX);
        }
        (self.is_active, self.pace) = (true, Pace::default());
        self.held.wait_to_grow(need.step, need.whole).await;
        if self.held.has_turn() {
            self.pace.begin_turn(Instant::now());
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Pairs;

    impl Framing for Pairs {
        type Error = ();

        fn size(&self, _: &[u8]) -> Result<Option<usize>, ()> {
            Ok(Some(2))
        }
    }

    #[test]
    fn only_an_unfinished_frame_counts_as_activity() {
        for (bytes, is_whole) in [("a", false), ("ab", true)] {
            let mut frames = Frames::new(&Memory::new(100), Pairs);
            (frames.buffer, frames.is_active) = (bytes.into(), true);
            assert_eq!(frames.take().unwrap().is_some(), is_whole);
            assert_eq!(frames.take_activity(), !is_whole);
        }
    }
}
