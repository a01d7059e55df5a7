//! A non-blocking socket for edge-triggered polling, with a send queue and a receive buffer.

use std::collections::VecDeque;
use std::io::IoSlice;
use std::net::TcpStream;

use anyhow::{Context, Result, ensure};
use bytes::{Buf, Bytes};
use smallvec::SmallVec;

use super::link::Link;
use crate::client::RESPONSE_BYTES_MAX;

/// Linux's `IOV_MAX`.
const SLICES_MAX: usize = 1024;
const BUFFER_BYTES_MIN: usize = 1024;
const LOST: &str = "lost a connection to the broker";

pub struct Socket {
    pub link: Link,
    unsent: VecDeque<Bytes>,
    /// Whether the last write fell short, so that another must wait for `note_writable`.
    is_full: bool,
    buffer: Vec<u8>,
    received: usize,
}

impl Socket {
    pub fn new(parts: (TcpStream, Option<rustls::ClientConnection>)) -> Socket {
        let buffer = vec![0; BUFFER_BYTES_MIN];
        Socket {
            link: Link::new(parts),
            unsent: VecDeque::new(),
            is_full: false,
            buffer,
            received: 0,
        }
    }

    pub fn queue(&mut self, bytes: Bytes) {
        self.unsent.push_back(bytes);
    }

    pub fn is_flushed(&self) -> bool {
        self.unsent.is_empty() && !self.link.has_unsent()
    }

    pub fn note_writable(&mut self, writable: bool) {
        self.is_full &= !writable;
    }

    /// For a small request on a connection that has no other in flight.
    pub fn send(&mut self, frame: &[u8]) -> Result<()> {
        let outcome = self.link.write(&[IoSlice::new(frame)]).context(LOST)?;
        ensure!(outcome == (frame.len(), false), "a socket has no room for one request");
        Ok(())
    }

    /// Writes all that is queued, or as much as the kernel takes.
    pub fn flush(&mut self) -> Result<()> {
        while !self.is_full && !self.is_flushed() {
            let slices: SmallVec<[IoSlice; 16]> =
                self.unsent.iter().take(SLICES_MAX).map(|piece| IoSlice::new(piece)).collect();
            let (mut written, is_full) = self.link.write(&slices).context(LOST)?;
            drop(slices);
            self.is_full = is_full;
            while let Some(piece) = self.unsent.front_mut() {
                if piece.len() > written {
                    piece.advance(written);
                    break;
                }
                written -= piece.len();
                self.unsent.pop_front();
            }
        }
        Ok(())
    }

    /// Reads all that has arrived.
    pub fn receive(&mut self) -> Result<()> {
        loop {
            let room_min = self.link.room_min();
            if self.buffer.len() - self.received < room_min {
                let length = self.frame_length(0).unwrap_or(0).max(self.received);
                ensure!(length <= RESPONSE_BYTES_MAX, "the broker sent a reply of {length} bytes");
                self.buffer.resize(length + length / 4 + BUFFER_BYTES_MIN + room_min, 0);
            }
            let (count, is_empty) =
                self.link.read(&mut self.buffer[self.received..]).context(LOST)?;
            self.received += count;
            if is_empty {
                return Ok(());
            }
        }
    }

    /// Hands over each whole reply, without its length prefix.
    pub fn for_each_frame(&mut self, mut visit: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let mut start = 0;
        while let Some(end) = self.frame_end(start) {
            visit(&self.buffer[start + 4..end])?;
            start = end;
        }
        self.discard(start);
        Ok(())
    }

    /// Lends out the first reply, if it is whole, as `Bytes`. Nothing is copied unless a part of
    /// it outlives `visit`.
    pub fn with_frame<T>(&mut self, visit: impl FnOnce(Bytes) -> T) -> Option<T> {
        let end = self.frame_end(0)?;
        let shared = Bytes::from(std::mem::take(&mut self.buffer));
        let outcome = visit(shared.slice(4..end));
        self.buffer = shared.into();
        self.discard(end);
        Some(outcome)
    }

    fn frame_length(&self, start: usize) -> Option<usize> {
        let prefix = self.buffer[start..self.received].first_chunk()?;
        Some(u32::from_be_bytes(*prefix) as usize)
    }

    fn frame_end(&self, start: usize) -> Option<usize> {
        Some(start + 4 + self.frame_length(start)?).filter(|&end| end <= self.received)
    }

    fn discard(&mut self, count: usize) {
        self.buffer.copy_within(count..self.received, 0);
        self.received -= count;
    }
}
