//! A non-blocking socket with or without TLS. A short read or write means that it would block.

use std::cell::RefCell;
use std::io::{self, BufRead, ErrorKind, IoSlice, Read, Write};
use std::net::TcpStream;

use rustls::ClientConnection;

/// Encrypted or decrypted at once: few system calls, and the copies stay in the core's cache.
const CHUNK_BYTES: usize = 256 << 10;

thread_local! {
    /// rustls would ask the socket for 4 KiB at a time.
    static CIPHERTEXT: RefCell<Vec<u8>> = RefCell::new(vec![0; CHUNK_BYTES]);
}

pub struct Link {
    pub tcp: TcpStream,
    tls: Option<ClientConnection>,
}

fn or_none(outcome: io::Result<usize>) -> io::Result<Option<usize>> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
        other => other.map(Some),
    }
}

impl Link {
    pub fn new((tcp, mut tls): (TcpStream, Option<ClientConnection>)) -> Link {
        tls.iter_mut().for_each(|tls| tls.set_buffer_limit(Some(CHUNK_BYTES)));
        Link { tcp, tls }
    }

    /// Whether ciphertext waits for the socket.
    pub fn has_unsent(&self) -> bool {
        self.tls.as_ref().is_some_and(|tls| tls.wants_write())
    }

    /// Returns how much it took, and whether the socket is full.
    pub fn write(&mut self, slices: &[IoSlice]) -> io::Result<(usize, bool)> {
        let Some(tls) = &mut self.tls else {
            let written = or_none(self.tcp.write_vectored(slices))?.unwrap_or(0);
            return Ok((written, written < slices.iter().map(|slice| slice.len()).sum()));
        };
        let taken = tls.writer().write_vectored(slices)?;
        while tls.wants_write() {
            if or_none(tls.write_tls(&mut self.tcp))?.is_none() {
                return Ok((taken, true));
            }
        }
        Ok((taken, false))
    }

    /// The room that `read` needs, so that nothing is left behind in the TLS session.
    pub fn room_min(&self) -> usize {
        if self.tls.is_some() { 2 * RECORD_BYTES_MAX } else { 1 }
    }

    /// Returns how much it gave, and whether the socket is empty.
    pub fn read(&mut self, room: &mut [u8]) -> io::Result<(usize, bool)> {
        let mut take = |room: &mut [u8]| match or_none(self.tcp.read(room))? {
            Some(0) => Err(io::Error::new(ErrorKind::UnexpectedEof, "the broker closed it")),
            // A short read has emptied the socket, which saves the call that would say so.
            count => Ok((count.unwrap_or(0), count != Some(room.len()))),
        };
        let Some(tls) = &mut self.tls else { return take(room) };
        CIPHERTEXT.with_borrow_mut(|scratch| {
            // The session may hold all but the end of one more record.
            let wanted = (room.len() - RECORD_BYTES_MAX).min(CHUNK_BYTES);
            let (count, is_empty) = take(&mut scratch[..wanted])?;
            let (mut rest, mut given) = (&scratch[..count], 0);
            while !rest.is_empty() && tls.read_tls(&mut rest)? > 0 {
                tls.process_new_packets().map_err(io::Error::other)?;
                while let Ok(chunk @ [_, ..]) = tls.reader().into_first_chunk() {
                    let length = chunk.len();
                    room[given..given + length].copy_from_slice(chunk);
                    tls.reader().consume(length);
                    given += length;
                }
            }
            Ok((given, is_empty))
        })
    }
}

const RECORD_BYTES_MAX: usize = 16 << 10;
