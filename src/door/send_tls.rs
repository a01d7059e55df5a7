//! Sends replies over TLS, a chunk at a time. Only ciphertext waits for a slow reader.

use std::cell::RefCell;
use std::io::{self, Write};

use tokio::net::TcpStream;

use super::send::{FRESH, progress, until_writable, when_writable};
use super::tls_session::Session;
use crate::broker::Broker;
use crate::log::{FileRange, Piece};
use crate::stats::Counter;

const CHUNK_BYTES: usize = 256 << 10;
/// While memory is short: one TLS record.
const CHUNK_BYTES_SHORT: usize = 16 << 10;

thread_local! {
    /// Small pieces are gathered here, so that each is not a TLS record of its own.
    static PLAINTEXT: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

/// While memory is short, only what the socket will take is encrypted.
async fn chunk_bytes(broker: &Broker, tcp: &TcpStream) -> io::Result<usize> {
    if !broker.shared.memory.is_nearly_full() {
        return Ok(CHUNK_BYTES);
    }
    until_writable(broker, tcp).await.map(|()| CHUNK_BYTES_SHORT)
}

/// `length` bytes have just been encrypted.
async fn drain(
    broker: &Broker,
    tcp: &TcpStream,
    session: &RefCell<Session>,
    length: usize,
) -> io::Result<()> {
    let mut held = broker.shared.memory.reservation();
    held.grow(length);
    broker.stats().add(Counter::TlsBytes, length as u64);
    when_writable(broker, tcp, || session.borrow_mut().drain(tcp)).await?;
    broker.fairness.give_way_after_sending(length).await;
    Ok(())
}

pub async fn bytes(
    broker: &Broker,
    tcp: &TcpStream,
    session: &RefCell<Session>,
    mut bytes: &[u8],
) -> io::Result<()> {
    while !bytes.is_empty() {
        let chunk;
        (chunk, bytes) = bytes.split_at(bytes.len().min(chunk_bytes(broker, tcp).await?));
        session.borrow_mut().connection.writer().write_all(chunk)?;
        drain(broker, tcp, session, chunk.len()).await?;
    }
    Ok(())
}

/// What is left of a reply.
struct Unsent {
    pieces: std::collections::VecDeque<Piece>,
    /// Of the first.
    taken: usize,
}

impl Unsent {
    /// Fills `chunk` from memory, and from files that are known to be in the page cache.
    fn take(&mut self, chunk: &mut [u8]) -> io::Result<usize> {
        let mut filled = 0;
        while let Some(piece) = self.pieces.front().filter(|_| filled < chunk.len()) {
            let length = self.left(piece).min(chunk.len() - filled);
            let room = &mut chunk[filled..filled + length];
            match piece {
                Piece::Memory(bytes) => {
                    room.copy_from_slice(&bytes[self.taken..self.taken + length])
                }
                Piece::File(range) if range.checked.elapsed() < FRESH => {
                    read(range, self.taken, room)?
                }
                Piece::File(_) => break,
            }
            filled += length;
            self.advance(length);
        }
        Ok(filled)
    }

    fn left(&self, piece: &Piece) -> usize {
        match piece {
            Piece::Memory(bytes) => bytes.len() - self.taken,
            Piece::File(range) => {
                (range.positions().end - range.positions().start) as usize - self.taken
            }
        }
    }

    fn advance(&mut self, length: usize) {
        self.taken += length;
        if self.left(&self.pieces[0]) == 0 {
            self.pieces.pop_front();
            self.taken = 0;
        }
    }
}

fn read(range: &FileRange, from: usize, room: &mut [u8]) -> io::Result<()> {
    let length = range.file().read_at(room, range.positions().start + from as u64)?;
    progress(usize::from(length == room.len())).map(drop)
}

pub async fn pieces(
    broker: &Broker,
    tcp: &TcpStream,
    session: &RefCell<Session>,
    pieces: Vec<Piece>,
) -> io::Result<()> {
    let mut unsent = Unsent { pieces: pieces.into(), taken: 0 };
    while let Some(first) = unsent.pieces.front_mut() {
        let wanted = chunk_bytes(broker, tcp).await?;
        // Reading would block the shard on a page that has left memory while the client was slow.
        if let Piece::File(range) = first
            && range.checked.elapsed() >= FRESH
        {
            when_writable(broker, tcp, || Ok(())).await?;
            let again = range.clone();
            if !broker.shard.io.run(move || again.is_still_sound()).await? {
                return Err(io::Error::other("records were damaged while they waited to be sent"));
            }
            range.checked = std::time::Instant::now();
        }
        let length = PLAINTEXT.with_borrow_mut(|chunk| {
            chunk.resize(CHUNK_BYTES, 0);
            let length = unsent.take(&mut chunk[..wanted])?;
            session.borrow_mut().connection.writer().write_all(&chunk[..length]).map(|()| length)
        })?;
        drain(broker, tcp, session, length).await?;
    }
    Ok(())
}
