//! Reads and expands a body within `limits.memory`, and keeps long work on it off the shard.

use std::io::{self, ErrorKind};
use std::pin::Pin;
use std::task::{Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream;
use hyper::body::{Body as _, Incoming};
use hyper::{HeaderMap, StatusCode};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::reply::Failure;
use super::vigil::Vigil;
use super::{BUFFER_BYTES_MAX, gzip, head, io_error};
use crate::broker::{Broker, Reservation};
use crate::door;
use crate::ingest::Sender;

/// The most that a shard parses or expands in one go, which takes a fraction of a millisecond.
const BYTES_ON_SHARD: usize = 64 << 10;
/// A request that waits for more memory may hold a turn meanwhile, which others need.
const ROOM_PATIENCE: Duration = Duration::from_secs(5);

/// Few, so that they leave the I/O threads to the disks.
static WORKERS: Semaphore = Semaphore::const_new(4);

pub struct Unread<'a> {
    pub(super) incoming: Incoming,
    pub(super) vigil: &'a Vigil,
    pub(super) is_read: bool,
}

impl Unread<'_> {
    /// Returns the body as it was before any compression, and charges its quota for that.
    pub async fn read(
        &mut self,
        sender: &Sender,
        headers: &HeaderMap,
    ) -> Result<(Bytes, Reservation), Failure> {
        let (broker, is_gzip) = (&sender.broker, head::is_gzip(headers)?);
        let limit = broker.config().limits.request_size;
        let (mut body, mut held) = self.receive(broker, limit).await?;
        if is_gzip && !body.is_empty() {
            body = expand(broker, body, limit, &mut held).await?;
        }
        sender.charge(body.len());
        Ok((body, held))
    }

    /// The first look at it sends `100 Continue` to a client that expects that.
    async fn receive(
        &mut self,
        broker: &Broker,
        limit: usize,
    ) -> Result<(Bytes, Reservation), Failure> {
        let too_large = || Failure::too_large("the body", limit);
        let whole = match self.incoming.size_hint().exact() {
            Some(stated) if stated > limit as u64 => return Err(too_large()),
            stated => stated.map_or(limit, |stated| stated as usize),
        };
        let mut received = 0;
        let pieces = stream::poll_fn(|context| {
            self.vigil.await_client();
            let frame = ready!(Pin::new(&mut self.incoming).poll_frame(context));
            // Trailers add nothing.
            let piece = frame.map(|frame| match frame {
                Ok(frame) => Ok(frame.into_data().unwrap_or_default()),
                Err(error) => Err(Failure::from(io_error(&error))),
            });
            let length = piece.iter().flatten().map(Bytes::len).sum();
            self.vigil.note_bytes(length);
            received += length;
            Poll::Ready(if received > limit { Some(Err(too_large())) } else { piece })
        });
        let collected = door::collect(&broker.shared.memory, whole, pieces).await;
        self.is_read = collected.is_ok();
        collected
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Failure {
        let status = match error.kind() {
            ErrorKind::OutOfMemory => StatusCode::SERVICE_UNAVAILABLE,
            ErrorKind::TimedOut => StatusCode::REQUEST_TIMEOUT,
            _ => StatusCode::BAD_REQUEST,
        };
        Failure::new(status, format!("the body cannot be read: {error}"))
    }
}

async fn expand(
    broker: &Broker,
    body: Bytes,
    limit: usize,
    held: &mut Reservation,
) -> Result<Bytes, Failure> {
    let small = match body.len() <= BUFFER_BYTES_MAX {
        true => gzip::expanded_size(&body, limit.min(BYTES_ON_SHARD))?,
        false => None,
    };
    let size = match small {
        Some(size) => size,
        None => {
            let body = body.clone();
            let size = work(broker, usize::MAX, move || gzip::expanded_size(&body, limit)).await?;
            size.ok_or_else(|| Failure::too_large("the expanded body", limit))?
        }
    };
    make_room(broker, held, size).await?;
    let plain = work(broker, size.max(body.len()), move || gzip::expand(&body, size)).await?;
    held.resize(size);
    Ok(plain.into())
}

/// Adds `bytes` to a request's memory, once it may have them.
pub async fn make_room(
    broker: &Broker,
    held: &mut Reservation,
    bytes: usize,
) -> Result<(), Failure> {
    let whole = held.bytes() + bytes;
    // As at any door, a small request goes on whatever others do.
    if whole > BUFFER_BYTES_MAX && !held.may_grow(bytes, whole) {
        // Its turn is kept until it has a larger one, or requests would pile up between the two.
        let mut larger = broker.shared.memory.reservation();
        timeout(ROOM_PATIENCE, larger.wait_to_grow(bytes, whole)).await.map_err(|_| {
            let cause = "limits.memory has no room for so large a body now";
            Failure::new(StatusCode::SERVICE_UNAVAILABLE, cause)
        })?;
        if larger.has_turn() {
            *held = larger;
        }
    }
    held.resize(whole);
    Ok(())
}

/// Runs a job that goes through so many bytes.
pub async fn work<T: Send + 'static>(
    broker: &Broker,
    bytes: usize,
    job: impl FnOnce() -> T + Send + 'static,
) -> T {
    if bytes <= BYTES_ON_SHARD {
        return job();
    }
    let worker = WORKERS.acquire().await;
    // The job keeps its place even if its client has gone.
    Box::pin(broker.shard.io.run_in_background(move || (job(), worker).0)).await
}
