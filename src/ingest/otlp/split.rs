//! Cuts an export into exports that each fit a record. Every log record, span and data point goes
//! into one of them, in order, with a copy of the resource, the scope and the metric around it.

use bytes::Bytes;

use super::protobuf::{Entry, entries, put_delimited};
use super::schema::{Kind, Message};

/// A part's tag and length.
const WRAPPING_BYTES_MAX: usize = 6;

pub struct Split {
    pub exports: Vec<Bytes>,
    /// Log records, spans or data points that do not fit even alone.
    pub rejected: u64,
}

/// The copies of what its parts share would multiply its size.
#[derive(Debug)]
pub struct Swollen;

type Emit<'a> = &'a mut dyn FnMut(&[u8]) -> Result<(), Swollen>;

/// The most that the parts of an export may add up to.
pub fn bytes_max(export_bytes: usize) -> usize {
    2 * export_bytes + (1 << 20)
}

/// `export` has been checked.
pub fn split(message: &Message, export: Bytes, room: usize) -> Result<Split, Swollen> {
    if export.len() <= room {
        return Ok(Split { exports: vec![export], rejected: 0 });
    }
    let (mut exports, mut allowed) = (Vec::new(), bytes_max(export.len()));
    let rejected = cut(message, &export, room, &mut |piece| {
        allowed = allowed.checked_sub(piece.len()).ok_or(Swollen)?;
        exports.push(Bytes::copy_from_slice(piece));
        Ok(())
    })?;
    Ok(Split { exports, rejected })
}

fn part_type(message: &Message, entry: &Entry) -> Option<&'static Message> {
    match message.by_number(entry.number).filter(|field| field.is_part)?.kind {
        Kind::Nested(part) => Some(part),
        _ => None,
    }
}

/// Emits pieces of a message that is larger than `room`, and returns how many items it left out.
fn cut(message: &Message, bytes: &[u8], room: usize, emit: Emit) -> Result<u64, Swollen> {
    if !message.0.iter().any(|field| field.is_part) {
        return Ok(1);
    }
    let mut piece = Vec::new();
    for entry in entries(bytes).filter(|entry| part_type(message, entry).is_none()) {
        piece.extend_from_slice(entry.whole);
    }
    let (shared, mut rejected) = (piece.len(), 0);
    let mut flush = |piece: &mut Vec<u8>| {
        if piece.len() > shared {
            emit(piece)?;
            piece.truncate(shared);
        }
        Ok(())
    };
    for entry in entries(bytes) {
        let Some(part) = part_type(message, &entry) else { continue };
        if shared + entry.whole.len() <= room {
            if piece.len() + entry.whole.len() > room {
                flush(&mut piece)?;
            }
            piece.extend_from_slice(entry.whole);
            continue;
        }
        let inner_room = room.saturating_sub(shared + WRAPPING_BYTES_MAX);
        rejected += cut(part, entry.value, inner_room, &mut |inner| {
            flush(&mut piece).map(|()| put_delimited(&mut piece, entry.number, inner))
        })?;
    }
    flush(&mut piece).map(|()| rejected)
}
