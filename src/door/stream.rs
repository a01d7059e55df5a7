//! A client's socket, with or without TLS. rustls does no I/O, so waiting is the same for both.

use std::cell::RefCell;
use std::future::{pending, poll_fn};
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::BufMut;
use tokio::io::{AsyncReadExt, Interest};
use tokio::net::TcpStream;

use super::tls_session::Session;

/// A socket with unread bytes stays readable, so its closing can only be polled for.
const HANG_UP_POLL: Duration = Duration::from_secs(1);

pub struct Stream {
    pub tcp: TcpStream,
    pub tls: Option<Box<RefCell<Session>>>,
}

/// A socket that belongs to no thread.
pub struct Detached {
    tcp: std::net::TcpStream,
    tls: Option<Box<RefCell<Session>>>,
}

impl Detached {
    pub fn attach(self) -> io::Result<Stream> {
        Ok(Stream { tcp: TcpStream::from_std(self.tcp)?, tls: self.tls })
    }
}

impl Stream {
    /// What is left is only to be dropped. After an error, it is as it was.
    pub fn detach(&mut self) -> io::Result<Detached> {
        let tcp = self.tcp.as_fd().try_clone_to_owned()?.into();
        Ok(Detached { tcp, tls: self.tls.take() })
    }

    pub async fn readable(&self) -> io::Result<()> {
        poll_fn(|context| self.poll_readable(context)).await
    }

    pub(super) fn poll_readable(&self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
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

    /// Whether a part of a TLS record has come.
    pub fn is_in_record(&self) -> bool {
        self.tls.as_ref().is_some_and(|session| session.borrow().record.taken > 0)
    }

    /// The size of that record, if reading on takes more memory than any connection may.
    pub fn long_record(&self) -> Option<usize> {
        self.tls.as_ref()?.borrow().record.size_if_long()
    }

    /// What TLS has taken from the socket, and not yet passed on.
    pub fn unread_bytes(&self) -> usize {
        self.tls.as_ref().map_or(0, |session| session.borrow_mut().unread_bytes())
    }

    /// All that has come and has not been read.
    pub fn backlog(&self) -> io::Result<usize> {
        Ok(rustix::io::ioctl_fionread(&self.tcp)? as usize + self.unread_bytes())
    }

    /// Resolves if the client closes its side: without TLS, only if it has sent nothing more.
    pub async fn hung_up(&self) {
        if !self.tcp.peek(&mut [0]).await.is_ok_and(|length| length > 0) {
            return;
        }
        if self.tls.is_none() {
            return pending().await;
        }
        // What has come may be TLS's own farewell.
        while self.tcp.ready(Interest::READABLE).await.is_ok_and(|ready| !ready.is_read_closed()) {
            Box::pin(tokio::time::sleep(HANG_UP_POLL)).await;
        }
    }

    /// Sends a TLS client the alert that it is owed, or else word that nothing was cut off, if the
    /// socket takes that at once.
    pub fn say_farewell(&self) {
        if let Some(mut session) = self.tls.as_ref().map(|session| session.borrow_mut()) {
            session.connection.send_close_notify();
            let _ = session.drain(&self.tcp);
        }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.say_farewell();
    }
}
