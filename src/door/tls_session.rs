//! One client's TLS: decrypts what it sends, and counts the memory that rustls holds for it.

use std::cell::RefCell;
use std::io::{self, BufRead, ErrorKind, IoSlice, Read, Write};

use bytes::{Buf, BufMut, BytesMut};
use rustls::ServerConnection;
use tokio::io::Interest;
use tokio::net::TcpStream;

use super::tls::Credentials;
use crate::broker::Reservation;

/// rustls takes ciphertext in steps of this, and always keeps a buffer for one.
const STEP_BYTES: usize = 4 << 10;
/// What the socket is asked for at once.
const CIPHERTEXT_BYTES_MAX: usize = 128 << 10;
const RECORD_HEADER_LEN: usize = 5;
/// More than any record. rustls would gather 64 KiB for one message of a handshake.
const BARREN_BYTES_MAX: usize = 24 << 10;

thread_local! {
    static CIPHERTEXT: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

pub struct Session {
    pub connection: ServerConnection,
    /// From the socket, and not yet wanted.
    unread: BytesMut,
    /// A read might give something, or the end, without the socket being ready.
    pub has_more: bool,
    pub record: Record,
    /// Given to rustls since it last gave plaintext.
    barren_bytes: usize,
    /// How far rustls's buffer has grown past one step.
    grown_bytes: usize,
    held: Reservation,
}

/// The record that rustls has a part of. It does not tell.
#[derive(Default)]
pub struct Record {
    header: [u8; RECORD_HEADER_LEN],
    pub taken: usize,
}

impl Record {
    /// With its header, once that is whole.
    fn size(&self) -> Option<usize> {
        let [.., high, low] = self.header;
        (self.taken >= RECORD_HEADER_LEN)
            .then(|| RECORD_HEADER_LEN + usize::from(u16::from_be_bytes([high, low])))
    }

    /// Its size, if going on with it makes rustls's buffer grow.
    pub fn size_if_long(&self) -> Option<usize> {
        self.size().filter(|&size| size > STEP_BYTES)
    }

    fn pass(&mut self, mut bytes: &[u8]) {
        while let Some(&first) = bytes.first() {
            let length = self.size().map_or(1, |size| (size - self.taken).min(bytes.len()));
            if let Some(place) = self.header.get_mut(self.taken) {
                *place = first;
            }
            (self.taken, bytes) = (self.taken + length, &bytes[length..]);
            if self.size() == Some(self.taken) {
                self.taken = 0;
            }
        }
    }
}

fn broken(error: impl std::fmt::Display) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, format!("TLS: {error}"))
}

/// Writes without waiting.
struct Socket<'a>(&'a TcpStream);

impl Write for Socket<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        Ok(rustix::io::writev(self.0, slices)?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Has nothing yet, which unlike an empty slice is not the end.
struct Nothing;

impl Read for Nothing {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        Err(ErrorKind::WouldBlock.into())
    }
}

impl Session {
    /// Returns after the handshake.
    pub async fn accept(
        tcp: &TcpStream,
        credentials: &Credentials,
        held: Reservation,
    ) -> io::Result<Box<RefCell<Session>>> {
        tcp.readable().await?;
        let mut boxed = Box::new(RefCell::new(Session {
            connection: ServerConnection::new(credentials.server.clone()).map_err(broken)?,
            unread: BytesMut::new(),
            has_more: true,
            record: Record::default(),
            barren_bytes: 0,
            grown_bytes: 0,
            held,
        }));
        let session = boxed.get_mut();
        // Whoever sends bounds what it encrypts at once.
        session.connection.set_buffer_limit(None);
        while session.connection.is_handshaking() {
            tcp.readable().await?;
            let processed = session.shake(tcp);
            // After an error there is an alert to send, which tells the client why.
            let sent = tcp.async_io(Interest::WRITABLE, || session.drain(tcp)).await;
            processed.and(sent)?;
        }
        session.barren_bytes = 0;
        session.settle();
        Ok(boxed)
    }

    fn shake(&mut self, tcp: &TcpStream) -> io::Result<()> {
        let mut step = [0; STEP_BYTES];
        let mut ciphertext = match tcp.try_read(&mut step) {
            Ok(0) => return Err(ErrorKind::ConnectionReset.into()),
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(()),
            read => &step[..read?],
        };
        if self.barren_bytes >= STEP_BYTES && self.held.memory().is_overrun() {
            return Err(broken("limits.memory has no room for so large a handshake now"));
        }
        self.feed(&mut ciphertext)?;
        self.unread = BytesMut::from(ciphertext);
        self.grown_bytes =
            self.grown_bytes.max(2 * self.barren_bytes.saturating_sub(STEP_BYTES / 2));
        self.held.resize(self.grown_bytes);
        Ok(())
    }

    /// Sends all that has been encrypted, or fails with `WouldBlock`.
    pub fn drain(&mut self, tcp: &TcpStream) -> io::Result<()> {
        while self.connection.wants_write() {
            self.connection.write_tls(&mut Socket(tcp))?;
        }
        Ok(())
    }

    /// Gives rustls one step. What it queues in answer, such as a key update, goes before our next record.
    fn feed(&mut self, ciphertext: &mut &[u8]) -> io::Result<()> {
        if self.record.taken > 0 {
            let capacity = (self.record.taken + STEP_BYTES).next_power_of_two();
            self.grown_bytes = self.grown_bytes.max(capacity - STEP_BYTES);
        }
        let offered = *ciphertext;
        let length = self.connection.read_tls(ciphertext)?;
        self.record.pass(&offered[..length]);
        self.barren_bytes += length;
        if self.barren_bytes > BARREN_BYTES_MAX {
            return Err(broken(format!(
                "over {BARREN_BYTES_MAX} bytes have come without any data"
            )));
        }
        self.connection.process_new_packets().map(drop).map_err(broken)
    }

    /// Decrypts into `out` until that is full or `ciphertext` is used up. Returns whether the client has closed.
    fn decrypt(&mut self, ciphertext: &mut &[u8], out: &mut impl BufMut) -> io::Result<bool> {
        while out.has_remaining_mut() {
            match self.connection.reader().into_first_chunk() {
                Ok([]) => return Ok(true),
                Ok(chunk) => {
                    let length = chunk.len().min(out.remaining_mut());
                    out.put_slice(&chunk[..length]);
                    self.connection.reader().consume(length);
                    self.barren_bytes = 0;
                }
                Err(error) if error.kind() != ErrorKind::WouldBlock => return Err(error),
                Err(_) if ciphertext.is_empty() => break,
                Err(_) => self.feed(ciphertext)?,
            }
        }
        Ok(false)
    }

    pub fn read(&mut self, tcp: &TcpStream, out: &mut impl BufMut) -> io::Result<usize> {
        let (room, mut unread) = (out.remaining_mut(), std::mem::take(&mut self.unread));
        let mut rest = &unread[..];
        let mut has_closed = self.decrypt(&mut rest, out)?;
        unread.advance(unread.len() - rest.len());
        if !has_closed && out.remaining_mut() == room {
            has_closed = CIPHERTEXT.with_borrow_mut(|scratch| {
                scratch.clear();
                let wanted = room.clamp(STEP_BYTES, CIPHERTEXT_BYTES_MAX);
                scratch.reserve(wanted);
                match tcp.try_read_buf(&mut (&mut *scratch).limit(wanted)) {
                    Ok(0) => return Ok(true),
                    Err(error) if error.kind() != ErrorKind::WouldBlock => return Err(error),
                    _ => {}
                }
                let mut rest = &scratch[..];
                let has_closed = self.decrypt(&mut rest, out)?;
                unread = BytesMut::from(rest);
                Ok(has_closed)
            })?;
        }
        self.has_more = has_closed || !out.has_remaining_mut();
        self.unread = if unread.is_empty() { BytesMut::new() } else { unread };
        self.settle();
        match room - out.remaining_mut() {
            0 if !has_closed => Err(ErrorKind::WouldBlock.into()),
            length => Ok(length),
        }
    }

    /// Between records rustls shrinks its buffer, but only at the start of a read that may never come.
    fn settle(&mut self) {
        if self.grown_bytes > 0 && self.record.taken == 0 && self.barren_bytes == 0 {
            let _ = self.connection.read_tls(&mut Nothing);
            self.grown_bytes = 0;
        }
        let unread = self.unread_bytes();
        self.held.resize(self.grown_bytes + unread);
    }

    /// Taken from the socket, and not yet passed on.
    pub fn unread_bytes(&mut self) -> usize {
        let plaintext = match self.has_more {
            true => {
                self.connection.process_new_packets().map_or(0, |io| io.plaintext_bytes_to_read())
            }
            false => 0,
        };
        self.unread.len() + self.record.taken + plaintext
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn records_are_followed_however_they_are_cut() {
        let record = |length: u16| {
            [&[23, 3, 3], &length.to_be_bytes()[..], &vec![23; length.into()]].concat()
        };
        let bytes = [record(1), record(0), record(16_400), record(5000)[..100].into()].concat();
        for cut in [1, 2, 5, 7, 4096, bytes.len()] {
            let mut record = Record::default();
            bytes.chunks(cut).for_each(|chunk| record.pass(chunk));
            assert_eq!((record.taken, record.size_if_long()), (100, Some(5005)));
        }
    }
}
