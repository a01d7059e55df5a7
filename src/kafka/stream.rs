//! A client's socket, with or without TLS. rustls does no I/O, so waiting is the same for both.

use std::cell::RefCell;
use std::future::{pending, poll_fn};
use std::io::{self, BufRead, ErrorKind, IoSlice, Write};
use std::task::{Context, Poll};

use bytes::{Buf, BufMut, BytesMut};
use rustls::ServerConnection;
use tokio::io::{AsyncReadExt, Interest};
use tokio::net::TcpStream;

use super::tls::Credentials;

/// rustls would ask the socket for 4 KiB at a time.
const CIPHERTEXT_BYTES_MAX: usize = 128 << 10;
const CIPHERTEXT_BYTES_MIN: usize = 4 << 10;

thread_local! {
    static CIPHERTEXT: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

pub struct Stream {
    pub tcp: TcpStream,
    pub tls: Option<Box<RefCell<Session>>>,
}

pub struct Session {
    pub connection: ServerConnection,
    /// From the socket, and not yet wanted.
    unread: BytesMut,
    /// A read might give something, or the end, without the socket being ready.
    has_more: bool,
}

fn broken(error: rustls::Error) -> io::Error {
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

impl Session {
    /// Sends all that has been encrypted, or fails with `WouldBlock`.
    pub fn drain(&mut self, tcp: &TcpStream) -> io::Result<()> {
        while self.connection.wants_write() {
            self.connection.write_tls(&mut Socket(tcp))?;
        }
        Ok(())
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
                }
                Err(error) if error.kind() != ErrorKind::WouldBlock => return Err(error),
                Err(_) if ciphertext.is_empty() => break,
                Err(_) => {
                    self.connection.read_tls(ciphertext)?;
                    self.connection.process_new_packets().map_err(broken)?;
                }
            }
        }
        Ok(false)
    }

    fn read(&mut self, tcp: &TcpStream, out: &mut impl BufMut) -> io::Result<usize> {
        let (room, mut unread) = (out.remaining_mut(), std::mem::take(&mut self.unread));
        let mut rest = &unread[..];
        let mut has_closed = self.decrypt(&mut rest, out)?;
        unread.advance(unread.len() - rest.len());
        if !has_closed && out.remaining_mut() == room {
            has_closed = CIPHERTEXT.with_borrow_mut(|scratch| {
                scratch.clear();
                let wanted = room.clamp(CIPHERTEXT_BYTES_MIN, CIPHERTEXT_BYTES_MAX);
                scratch.reserve(wanted);
                self.has_more = false;
                if tcp.try_read_buf(&mut (&mut *scratch).limit(wanted))? == 0 {
                    return Ok::<_, io::Error>(true);
                }
                let mut rest = &scratch[..];
                let has_closed = self.decrypt(&mut rest, out)?;
                unread = BytesMut::from(rest);
                Ok(has_closed)
            })?;
        }
        self.has_more = has_closed || !out.has_remaining_mut();
        self.unread = if unread.is_empty() { BytesMut::new() } else { unread };
        match room - out.remaining_mut() {
            0 if !has_closed => Err(ErrorKind::WouldBlock.into()),
            length => Ok(length),
        }
    }
}

impl Stream {
    /// With credentials, it returns after the handshake.
    pub async fn accept(tcp: TcpStream, credentials: Option<&Credentials>) -> io::Result<Stream> {
        let Some(credentials) = credentials else { return Ok(Stream { tcp, tls: None }) };
        let mut connection = ServerConnection::new(credentials.server.clone()).map_err(broken)?;
        // Whoever sends bounds what it encrypts at once.
        connection.set_buffer_limit(None);
        let mut session =
            Box::new(RefCell::new(Session { connection, unread: BytesMut::new(), has_more: true }));
        let handshake = session.get_mut();
        while handshake.connection.is_handshaking() {
            let read = || handshake.connection.read_tls(&mut Reader(&tcp));
            if tcp.async_io(Interest::READABLE, read).await? == 0 {
                return Err(ErrorKind::ConnectionReset.into());
            }
            // After an error there is an alert to send, which tells the client why.
            let processed = handshake.connection.process_new_packets().map_err(broken);
            let sent = tcp.async_io(Interest::WRITABLE, || handshake.drain(&tcp)).await;
            processed.and(sent)?;
        }
        Ok(Stream { tcp, tls: Some(session) })
    }

    pub fn poll_readable(&self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        match &self.tls {
            Some(session) if session.borrow().has_more => Poll::Ready(Ok(())),
            _ => self.tcp.poll_read_ready(context),
        }
    }

    /// `None` if nothing has come. `out` must have room.
    pub async fn read_now(&mut self, out: &mut impl BufMut) -> Option<io::Result<usize>> {
        let Some(session) = &mut self.tls else {
            // Unlike `try_read`, this takes a short read as proof that the socket is empty.
            return match futures_util::poll!(std::pin::pin!(self.tcp.read_buf(out))) {
                Poll::Ready(read) => Some(read),
                Poll::Pending => None,
            };
        };
        tokio::task::consume_budget().await;
        Some(session.get_mut().read(&self.tcp, out))
            .filter(|read| !matches!(read, Err(error) if error.kind() == ErrorKind::WouldBlock))
    }

    /// Resolves if the client closes its side: without TLS, only if it has sent nothing more.
    pub async fn hung_up(&self) {
        if self.tcp.peek(&mut [0]).await.is_ok_and(|length| length > 0) {
            // What has come may be TLS's own farewell.
            while self.tls.is_some() {
                if self
                    .tcp
                    .ready(Interest::READABLE)
                    .await
                    .is_ok_and(|ready| !ready.is_read_closed())
                {
                    tokio::time::sleep(std::time::Duration::from_secs(1)).await;
                } else {
                    return;
                }
            }
            pending().await
        }
    }

    /// Tells a TLS client that nothing was cut off, if the socket takes that at once.
    pub fn say_farewell(&mut self) {
        if let Some(session) = self.tls.as_mut().map(|session| session.get_mut()) {
            session.connection.send_close_notify();
            let _ = session.drain(&self.tcp);
        }
    }

    pub async fn readable(&self) -> io::Result<()> {
        poll_fn(|context| self.poll_readable(context)).await
    }
}

/// Reads without waiting.
struct Reader<'a>(&'a TcpStream);

impl io::Read for Reader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        Ok(rustix::io::read(self.0, buffer)?)
    }
}
