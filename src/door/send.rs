//! Sends replies: memory by `writev`, and file ranges by `sendfile` or `splice`.

use std::io::{self, ErrorKind, IoSlice};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::pipe::{PipeFlags, SpliceFlags};
use tokio::io::Interest;
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use super::send_tls;
use super::stream::Stream;
use crate::broker::{Broker, Reservation};
use crate::log::{FileRange, Piece};
use crate::stats::Counter;

/// For this long after its check, a range is taken to be still in the page cache.
pub const FRESH: Duration = Duration::from_millis(250);
/// How long a client may take nothing of a reply. Kafka closes idle connections after as long.
const STALL: Duration = Duration::from_secs(600);
/// The same, while memory is short.
const STALL_SHORT: Duration = Duration::from_secs(5);
/// A reply that holds more than this gets `STALL_OVERRUN` in all, while memory is overrun.
pub const FRUGAL_BYTES: usize = 16 << 10;
const STALL_OVERRUN: Duration = Duration::from_secs(1);
/// The most of a file that is sent at once.
const STEP_BYTES: usize = 1 << 20;
const VECTORS_MAX: usize = 1024;

pub async fn bytes(broker: &Broker, stream: &Stream, mut bytes: &[u8]) -> io::Result<()> {
    if let Some(session) = stream.tls.as_ref().filter(|_| !bytes.is_empty()) {
        // Boxed, so that it adds nothing to the size of every connection's task.
        return Box::pin(send_tls::bytes(broker, &stream.tcp, session, bytes)).await;
    }
    let stream = &stream.tcp;
    while !bytes.is_empty() {
        let send = || Ok(rustix::net::send(stream, bytes, rustix::net::SendFlags::NOSIGNAL)?);
        bytes = &bytes[when_writable(broker, stream, send).await?..];
    }
    Ok(())
}

/// `memory` covers the pieces.
pub async fn reply(
    broker: &Broker,
    stream: &Stream,
    reply: Vec<Piece>,
    memory: Reservation,
) -> io::Result<()> {
    let overdue = async {
        sleep(STALL_OVERRUN).await;
        while !memory.memory().is_overrun() {
            sleep(STALL_OVERRUN).await;
        }
    };
    tokio::select! {
        biased;
        sent = pieces(broker, stream, reply) => sent,
        () = overdue, if memory.bytes() > 2 * FRUGAL_BYTES || memory.has_turn() => {
            Err(io::Error::new(ErrorKind::TimedOut, "it was slow to read a reply while limits.memory was overrun"))
        }
    }
}

/// Asks the kernel, since a socket that has taken all so far may have no room for more.
pub async fn until_writable(broker: &Broker, stream: &TcpStream) -> io::Result<()> {
    let ask = || match rustix::event::poll(
        &mut [PollFd::new(stream, PollFlags::OUT)],
        Some(&Timespec::default()),
    )? {
        0 => Err(ErrorKind::WouldBlock.into()),
        _ => Ok(()),
    };
    when_writable(broker, stream, ask).await
}

async fn pieces(broker: &Broker, stream: &Stream, pieces: Vec<Piece>) -> io::Result<()> {
    if let Some(session) = &stream.tls {
        return send_tls::pieces(broker, &stream.tcp, session, pieces).await;
    }
    let stream = &stream.tcp;

    // Without the cork, each small header between two file ranges would be a packet of its own.
    let corked = pieces.iter().any(|piece| matches!(piece, Piece::File(_)));
    if corked {
        rustix::net::sockopt::set_tcp_cork(stream, true)?;
    }
    let (mut run, mut pipe) = (Vec::new(), None);
    for piece in pieces {
        match piece {
            Piece::Memory(bytes) => run.push(bytes),
            Piece::File(range) => {
                vectored(broker, stream, &std::mem::take(&mut run)).await?;
                file(broker, stream, range, &mut pipe).await?;
            }
        }
    }
    vectored(broker, stream, &run).await?;
    if corked {
        rustix::net::sockopt::set_tcp_cork(stream, false)?;
    }
    Ok(())
}

async fn vectored(broker: &Broker, stream: &TcpStream, parts: &[Bytes]) -> io::Result<()> {
    let mut slices: Vec<_> = parts.iter().map(|part| IoSlice::new(part)).collect();
    let mut slices = &mut slices[..];
    IoSlice::advance_slices(&mut slices, 0);
    while !slices.is_empty() {
        let write = || Ok(rustix::io::writev(stream, &slices[..slices.len().min(VECTORS_MAX)])?);
        let written = when_writable(broker, stream, write).await?;
        broker.stats().add(Counter::WritevBytes, written as u64);
        IoSlice::advance_slices(&mut slices, written);
        broker.fairness.give_way_after_sending(written).await;
    }
    Ok(())
}

/// The reading and the writing end.
type Pipe = (OwnedFd, Arc<OwnedFd>);

async fn file(
    broker: &Broker,
    stream: &TcpStream,
    range: FileRange,
    pipe: &mut Option<Pipe>,
) -> io::Result<()> {
    let source = range.file().descriptor().ok_or(ErrorKind::Unsupported)?;
    let std::ops::Range { start: mut position, end } = range.positions();
    // `sendfile` would block the shard on a page that has left memory while the client was slow.
    while position < end {
        let send = || match range.checked.elapsed() < FRESH {
            true => {
                let count = STEP_BYTES.min((end - position) as usize);
                Ok(Some(rustix::fs::sendfile(stream, source, Some(&mut position), count)?))
            }
            false => Ok(None),
        };
        let Some(sent) = when_writable(broker, stream, send).await? else { break };
        broker.stats().add(Counter::SendfileBytes, progress(sent)? as u64);
        broker.fairness.give_way_after_sending(sent).await;
    }
    while position < end {
        // Waiting comes first, so that little time passes between the check and the read.
        when_writable(broker, stream, || Ok(())).await?;
        let (io, again) = (&broker.shard.io, range.clone());
        if !io.run(move || again.is_still_sound()).await? {
            return Err(io::Error::other("records were damaged while they waited to be sent"));
        }
        let (from_pipe, into_pipe) = match pipe {
            Some(pipe) => pipe,
            None => pipe.insert(new_pipe()?),
        };
        let wanted = STEP_BYTES.min((end - position) as usize);
        let mut piped = progress(io.splice(range.file(), position, into_pipe, wanted).await?)?;
        position += piped as u64;
        broker.stats().add(Counter::SpliceBytes, piped as u64);
        while piped > 0 {
            let flags = SpliceFlags::NONBLOCK;
            let drain = || Ok(rustix::pipe::splice(&*from_pipe, None, stream, None, piped, flags)?);
            piped -= progress(when_writable(broker, stream, drain).await?)?;
        }
    }
    Ok(())
}

fn new_pipe() -> io::Result<Pipe> {
    let (reading, writing) = rustix::pipe::pipe_with(PipeFlags::CLOEXEC)?;
    // A smaller pipe only means more steps.
    let _ = rustix::pipe::fcntl_setpipe_size(&writing, STEP_BYTES);
    Ok((reading, Arc::new(writing)))
}

pub fn progress(bytes: usize) -> io::Result<usize> {
    (bytes > 0).then_some(bytes).ok_or_else(|| io::Error::other("a segment file has shrunk"))
}

pub async fn when_writable<T>(
    broker: &Broker,
    stream: &TcpStream,
    mut write: impl FnMut() -> io::Result<T>,
) -> io::Result<T> {
    match stream.try_io(Interest::WRITABLE, &mut write) {
        Err(error) if error.kind() == ErrorKind::WouldBlock => {}
        result => return result,
    }
    for _ in 0..STALL.as_secs() / STALL_SHORT.as_secs() {
        // Boxed, so that it adds nothing to the size of every connection's task.
        match Box::pin(timeout(STALL_SHORT, stream.async_io(Interest::WRITABLE, &mut write))).await
        {
            Ok(result) => return result,
            Err(_) if !broker.shared.memory.is_nearly_full() => {}
            Err(_) => break,
        }
    }
    Err(io::Error::new(ErrorKind::TimedOut, "it stopped reading its replies"))
}
