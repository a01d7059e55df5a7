//! Collects a request that a library hands over in pieces, under the same rules as a frame.

use std::io;
use std::pin::pin;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use tokio::time::{Instant, timeout_at};

use super::frames::no_room;
use super::pace::{Pace, STRIDE_BYTES, Standing};
use crate::broker::{Memory, Reservation};

/// `whole` is the most that the pieces add up to, which their source must see to. The reservation
/// covers the bytes, and may have a turn. A client that is too slow gets `TimedOut`, and a request
/// for which there is no room `OutOfMemory`.
pub async fn collect<E: From<io::Error>>(
    memory: &Arc<Memory>,
    whole: usize,
    pieces: impl Stream<Item = Result<Bytes, E>>,
) -> Result<(Bytes, Reservation), E> {
    let (mut pieces, mut pace) = (pin!(pieces), Pace::default());
    let (mut buffer, mut held) = (Vec::new(), memory.reservation());
    loop {
        let piece = match timeout_at(pace.next_look(Instant::now), pieces.next()).await {
            Ok(Some(piece)) => piece?,
            Ok(None) => return Ok((buffer.into(), held)),
            Err(_) => {
                let standing = Standing::of(&mut held, buffer.len());
                pace.enforce(standing)?;
                continue;
            }
        };
        pace.note_bytes(piece.len());
        let needed = buffer.len() + piece.len();
        if needed > buffer.capacity() {
            let capacity = (2 * buffer.len()).min(whole).max(needed);
            let step = capacity - buffer.capacity();
            // A turn is for a client that has shown some bytes, and not for one that trickles.
            if needed > STRIDE_BYTES && !held.may_grow(step, whole) {
                if held.has_turn() && memory.is_overrun() {
                    return Err(no_room().into());
                }
                held.wait_to_grow(step, whole).await;
                pace = Pace::default();
                if held.has_turn() {
                    pace.begin_turn(Instant::now());
                }
            }
            buffer.reserve_exact(capacity - buffer.len());
            held.resize(buffer.capacity());
        }
        buffer.extend_from_slice(&piece);
    }
}
