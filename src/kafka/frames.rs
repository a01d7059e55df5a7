//! Cuts a connection's bytes into requests, within the memory limit. An idle connection has no
//! buffer.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use kafka_protocol::messages::ApiKey;

use tokio::time::{Instant, timeout_at};

use super::stream::Stream;
use crate::broker::{Memory, Reservation};
use crate::wire::{self, Malformed};

const PREFIX_LEN: usize = 4;
/// How a handshake of any version starts. As a length it would be 369 MB.
const TLS_RECORD: [u8; 2] = [22, 3];
/// The API key, the version, the correlation id and the length of the client id.
const FRAME_BYTES_MIN: usize = 10;
/// Decoding can multiply a request's size, so only Produce may be large.
const CONTROL_BYTES_MAX: usize = 1 << 20;
/// For requests that list partitions: over 100,000 of them.
const LISTING_BYTES_MAX: usize = 4 << 20;
/// A connection with nothing in flight may read this much past the memory limit, so that small
/// requests are answered whatever producers do.
const READ_BYTES_MIN: usize = 4 << 10;
const READ_AHEAD_BYTES_MAX: usize = 128 << 10;
/// Memory is taken for a request in steps, each no larger than this or than what has arrived.
const STEP_BYTES: usize = 2 << 20;
/// How long a client may pause in the middle of a request.
const STALL: Duration = Duration::from_secs(30);
/// A client that has the one turn to overdraw memory keeps others waiting. It gets this long, and
/// as much more as its bytes would take at 4 MB/s.
const OVERDRAFT_GRACE: Duration = Duration::from_secs(2);
const OVERDRAFT_NANOS_PER_BYTE: u64 = 250;

/// A SASL message, with its request.
const LOGIN_BYTES_MAX: usize = 4092;

#[derive(Clone, Copy, PartialEq)]
pub enum Expected {
    Requests,
    /// Only small ones, since the client is not known yet.
    LoginRequests,
    /// A SASL message without a header.
    Token,
}

pub struct Frames {
    buffer: BytesMut,
    /// Covers exactly the bytes in `buffer`.
    held: Reservation,
    /// Follows the config.
    pub produce_bytes_max: usize,
    pub expects: Expected,
    read_ahead: usize,
    /// Since when we have been waiting for the rest of a request.
    waiting_since: Option<Instant>,
    overdraft_deadline: Instant,
}

impl Frames {
    pub fn new(memory: &Arc<Memory>) -> Frames {
        let (buffer, held) = (BytesMut::new(), memory.reservation());
        Frames {
            buffer,
            held,
            produce_bytes_max: 0,
            expects: Expected::Requests,
            read_ahead: READ_BYTES_MIN,
            waiting_since: None,
            overdraft_deadline: Instant::now(),
        }
    }

    /// The next whole request, without its length prefix.
    pub fn next(&mut self) -> Result<Option<(Bytes, Reservation)>, Malformed> {
        let Some(size) = self.frame_size()?.filter(|&size| size <= self.buffer.len()) else {
            return Ok(None);
        };
        let mut frame = match size == self.buffer.len() {
            true => std::mem::take(&mut self.buffer),
            false => self.buffer.split_to(size),
        };
        frame.advance(PREFIX_LEN);
        Ok(Some((frame.freeze(), self.held.split(size))))
    }

    /// With its prefix. A frame that cannot be a request is refused from its first bytes.
    fn frame_size(&self) -> Result<Option<usize>, Malformed> {
        let mut start = &self.buffer[..];
        let Ok(stated) = start.try_get_i32() else { return Ok(None) };
        if self.buffer.starts_with(&TLS_RECORD) && stated as usize > self.produce_bytes_max {
            return Err(Malformed::new("it speaks TLS, which this listener does not"));
        }
        let limit = match start.try_get_i16().ok().map(|key| wire::api::find(key).ok_or(key)) {
            _ if self.expects != Expected::Requests => LOGIN_BYTES_MAX,
            None => self.produce_bytes_max,
            Some(Ok(api)) => match api.key {
                ApiKey::Produce => self.produce_bytes_max,
                ApiKey::Fetch
                | ApiKey::ListOffsets
                | ApiKey::OffsetForLeaderEpoch
                | ApiKey::OffsetCommit
                | ApiKey::TxnOffsetCommit
                | ApiKey::AddPartitionsToTxn
                | ApiKey::OffsetFetch
                | ApiKey::SyncGroup => LISTING_BYTES_MAX,
                _ => CONTROL_BYTES_MAX,
            },
            Some(Err(key)) => return Err(Malformed::new(format!("API key {key} is not served"))),
        };
        let least = if self.expects == Expected::Token { 0 } else { FRAME_BYTES_MIN };
        let sizes = least..=limit.min(self.produce_bytes_max);
        match usize::try_from(stated) {
            Ok(size) if sizes.contains(&size) => Ok(Some(PREFIX_LEN + size)),
            _ => Err(Malformed::new(format!(
                "a request of {stated} bytes is outside the limits of {} to {}",
                sizes.start(),
                sizes.end()
            ))),
        }
    }

    /// Reads more, and returns false at the end of the stream. It is safe to cancel. `idle` says
    /// that no request of this connection is in flight.
    pub async fn fill(&mut self, stream: &mut Stream, idle: bool) -> io::Result<bool> {
        loop {
            self.wait_for_bytes(stream).await?;
            let free = if idle { READ_BYTES_MIN.saturating_sub(self.buffer.len()) } else { 0 };
            let most = match self.held.may_grow() {
                true => usize::MAX,
                false if free > 0 => free,
                false => {
                    self.waiting_since = None;
                    self.held.wait_to_grow().await;
                    self.overdraft_deadline = Instant::now() + OVERDRAFT_GRACE;
                    usize::MAX
                }
            };
            self.make_room();
            let room = most.min(self.buffer.capacity() - self.buffer.len());
            let mut limited = (&mut self.buffer).limit(room);
            match stream.read_now(&mut limited).await {
                Some(Ok(length)) => {
                    self.held.grow(length);
                    if self.held.is_overdrawing() {
                        self.overdraft_deadline +=
                            Duration::from_nanos(length as u64 * OVERDRAFT_NANOS_PER_BYTE);
                    }
                    self.waiting_since = None;
                    let wanted = (length * 2).max(self.read_ahead - self.read_ahead / 8);
                    self.read_ahead = wanted.clamp(READ_BYTES_MIN, READ_AHEAD_BYTES_MAX);
                    return Ok(length > 0);
                }
                Some(Err(error)) => return Err(error),
                None if self.buffer.is_empty() => {
                    self.buffer = BytesMut::new();
                    self.held.end_overdraft();
                }
                None => {}
            }
        }
    }

    async fn wait_for_bytes(&mut self, stream: &Stream) -> io::Result<()> {
        if self.buffer.is_empty() {
            return stream.readable().await;
        }
        self.held.end_needless_overdraft();
        let mut deadline = *self.waiting_since.get_or_insert_with(Instant::now) + STALL;
        if self.held.is_overdrawing() {
            deadline = deadline.min(self.overdraft_deadline);
        }
        timeout_at(deadline, stream.readable()).await.unwrap_or_else(|_| {
            Err(io::Error::new(io::ErrorKind::TimedOut, "it stalled in the middle of a request"))
        })
    }

    fn make_room(&mut self) {
        let length = self.buffer.len();
        let missing =
            self.frame_size().ok().flatten().map_or(0, |size| size.saturating_sub(length));
        let spare = self.buffer.capacity() - length;
        if spare >= missing.clamp(PREFIX_LEN, READ_AHEAD_BYTES_MAX / 4) {
            return;
        }
        // A large request is read with just the start of the next, which then needs no moving.
        let wanted = match length + missing > READ_AHEAD_BYTES_MAX / 4 {
            true => (missing + PREFIX_LEN + 2).min(STEP_BYTES.max(length)),
            false => self.read_ahead.max(missing),
        };
        let mut larger = BytesMut::with_capacity(length + wanted);
        larger.extend_from_slice(&self.buffer);
        self.buffer = larger;
    }
}
