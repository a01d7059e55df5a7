//! A client's socket for a library that does its own reading and writing.

use std::io::{self, ErrorKind, IoSlice};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use futures_util::future::{FutureExt, LocalBoxFuture};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::{Stream, send};
use crate::broker::Broker;

const WRITE_BYTES_MAX: usize = 16 << 10;

/// A client that does not read is given as long as at any door. What is written must be flushed.
pub struct Duplex {
    broker: Rc<Broker>,
    stream: Rc<Stream>,
    sending: Option<LocalBoxFuture<'static, io::Result<()>>>,
}

impl Duplex {
    pub fn new(broker: Rc<Broker>, stream: Rc<Stream>) -> Duplex {
        Duplex { broker, stream, sending: None }
    }
}

impl AsyncRead for Duplex {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        out: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        while out.remaining() > 0 {
            ready!(self.stream.poll_readable(context))?;
            let read = match &self.stream.tls {
                Some(session) => session.borrow_mut().read(&self.stream.tcp, out),
                None => self.stream.tcp.try_read_buf(out),
            };
            if !matches!(&read, Err(error) if error.kind() == ErrorKind::WouldBlock) {
                return Poll::Ready(read.map(drop));
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Duplex {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        ready!(self.as_mut().poll_flush(context))?;
        let mut bytes = Vec::new();
        for part in parts {
            bytes.extend_from_slice(&part[..part.len().min(WRITE_BYTES_MAX - bytes.len())]);
        }
        let (length, broker, stream) = (bytes.len(), self.broker.clone(), self.stream.clone());
        self.sending = Some(Box::pin(async move { send::bytes(&broker, &stream, &bytes).await }));
        Poll::Ready(Ok(length))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Some(sending) = &mut self.sending else { return Poll::Ready(Ok(())) };
        let sent = ready!(sending.poll_unpin(context));
        self.sending = None;
        Poll::Ready(sent)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.as_mut().poll_flush(context))?;
        self.stream.say_farewell();
        // It fails only if the client has gone first.
        let _ = rustix::net::shutdown(&self.stream.tcp, rustix::net::Shutdown::Write);
        Poll::Ready(Ok(()))
    }
}
