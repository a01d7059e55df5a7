//! Turns a batch's payload into plain record bytes, a chunk at a time, and back.
//!
//! Each chunk overwrites the last in a buffer that the thread keeps. So a batch costs no
//! allocation, its bytes are still in the cache when they are parsed, and a bomb costs the memory
//! of one chunk. Only a snappy block cannot be cut up; it expands 22 times at most.

mod encode;
mod gzip;
mod lz4;
mod snappy;
mod zstd;

use std::cell::Cell;

use super::{Codec, Invalid};
use encode::Source;
pub(super) use encode::{compress, transcode};

/// The size of a chunk, where the codec leaves the choice to us.
const CHUNK_BYTES: usize = 128 << 10;

/// A thread gives back a buffer after it has held more than this.
const KEPT_BYTES_MAX: usize = 2 << 20;

thread_local! {
    static WORKSPACE: Cell<Option<Box<Workspace>>> = const { Cell::new(None) };
}

/// What a thread keeps from one batch to the next.
#[derive(Default)]
struct Workspace {
    scratch: Scratch,
    contexts: Contexts,
}

/// Each is made when its codec is first met.
#[derive(Default)]
struct Contexts {
    gzip: Option<flate2::Decompress>,
    zstd: Option<zstd::Context>,
}

#[derive(Default)]
struct Scratch(Vec<u8>);

impl Scratch {
    /// `len` bytes to overwrite. They are zeroed only when the buffer grows.
    fn room(&mut self, len: usize) -> &mut [u8] {
        if self.0.len() < len {
            self.0 = vec![0; len.next_multiple_of(CHUNK_BYTES)];
        }
        &mut self.0[..len]
    }
}

/// Where a decoder put its next bytes.
#[derive(Clone, Copy)]
enum Chunk<'a> {
    /// They lie uncompressed in the batch.
    Stored(&'a [u8]),
    /// This many, at the front of the scratch buffer.
    Decoded(usize),
}

impl<'a> Chunk<'a> {
    fn bytes(self, scratch: &'a Scratch) -> &'a [u8] {
        match self {
            Chunk::Stored(bytes) => bytes,
            Chunk::Decoded(len) => &scratch.0[..len],
        }
    }
}

/// Why a decoder stopped.
enum Fault {
    Corrupt(&'static str),
    PastLimit,
    ZstdWindow,
}

const CUT_SHORT: Fault = Fault::Corrupt("it is cut short");

/// The part of a payload that a decoder has yet to read.
struct Input<'a>(&'a [u8]);

impl<'a> Input<'a> {
    fn take(&mut self, len: usize) -> Result<&'a [u8], Fault> {
        self.0.split_off(..len).ok_or(CUT_SHORT)
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N], Fault> {
        let (array, rest) = self.0.split_first_chunk().ok_or(CUT_SHORT)?;
        self.0 = rest;
        Ok(*array)
    }
}

fn require(condition: bool, otherwise: &'static str) -> Result<(), Fault> {
    if condition { Ok(()) } else { Err(Fault::Corrupt(otherwise)) }
}

enum Decoder<'a> {
    Gzip(gzip::Decoder<'a>),
    Snappy(snappy::Decoder<'a>),
    Lz4(lz4::Decoder<'a>),
    Zstd(zstd::Decoder<'a>),
}

impl<'a> Decoder<'a> {
    fn new(codec: Codec, input: Input<'a>, contexts: &'a mut Contexts) -> Option<Self> {
        match codec {
            Codec::None => None,
            Codec::Gzip => Some(Decoder::Gzip(gzip::Decoder::new(input, &mut contexts.gzip))),
            Codec::Snappy => Some(Decoder::Snappy(snappy::Decoder::new(input))),
            Codec::Lz4 => Some(Decoder::Lz4(lz4::Decoder::new(input))),
            Codec::Zstd => Some(Decoder::Zstd(zstd::Decoder::new(input, &mut contexts.zstd))),
        }
    }

    /// The next chunk, which may be empty, or `None` once the whole payload has proved sound.
    /// `allowance` is how many more bytes the caller will accept.
    fn next(
        &mut self,
        scratch: &mut Scratch,
        allowance: usize,
    ) -> Result<Option<Chunk<'a>>, Fault> {
        match self {
            Decoder::Gzip(decoder) => decoder.next(scratch),
            Decoder::Snappy(decoder) => decoder.next(scratch, allowance),
            Decoder::Lz4(decoder) => decoder.next(scratch),
            Decoder::Zstd(decoder) => decoder.next(scratch),
        }
    }
}

/// The plain bytes of one batch.
pub(super) struct Plain<'a> {
    /// `None` once there are no more chunks.
    decoder: Option<Decoder<'a>>,
    scratch: &'a mut Scratch,
    chunk: Chunk<'a>,
    consumed: usize,
    chunk_bytes_max: usize,
    total: usize,
    limit: usize,
    fault: Option<Fault>,
}

impl<'a> Plain<'a> {
    fn new(decoder: Option<Decoder<'a>>, scratch: &'a mut Scratch, limit: usize) -> Self {
        let chunk = Chunk::Stored(&[]);
        Plain {
            decoder,
            scratch,
            chunk,
            consumed: 0,
            chunk_bytes_max: 0,
            total: 0,
            limit,
            fault: None,
        }
    }

    #[inline]
    fn unread(&self) -> &[u8] {
        &self.chunk.bytes(self.scratch)[self.consumed..]
    }

    /// At least one unread byte. `None` at the end, and after a fault, which [`read`] reports.
    #[inline]
    pub fn fill(&mut self) -> Option<&[u8]> {
        while self.unread().is_empty() {
            self.decode()?;
        }
        Some(self.unread())
    }

    #[inline]
    pub fn consume(&mut self, len: usize) {
        self.consumed += len;
    }

    /// Fails now, and saves the work, if `len` more bytes would pass the limit.
    pub fn expect(&self, len: usize) -> Result<(), Invalid> {
        if len.saturating_sub(self.unread().len()) > self.limit - self.total {
            return Err(Invalid::ExpandsPastLimit { limit: self.limit });
        }
        Ok(())
    }

    fn decode(&mut self) -> Option<()> {
        let mut decoder = self.decoder.take()?;
        (self.chunk, self.consumed) = (Chunk::Stored(&[]), 0);
        let allowance = self.limit - self.total;
        let next = decoder.next(self.scratch, allowance);
        let chunk = next.map_err(|fault| self.fault = Some(fault)).ok()??;
        let len = chunk.bytes(self.scratch).len();
        self.chunk_bytes_max = self.chunk_bytes_max.max(len);
        if len > allowance {
            self.fault = Some(Fault::PastLimit);
            return None;
        }
        (self.decoder, self.chunk) = (Some(decoder), chunk);
        self.total += len;
        Some(())
    }
}

/// Lets `reader` read the plain form of `payload`. Returns how many bytes were made plain.
#[inline]
pub(super) fn read(
    codec: Codec,
    payload: &[u8],
    limit: usize,
    mut reader: impl FnMut(&mut Plain<'_>) -> Result<(), Invalid>,
) -> Result<usize, Invalid> {
    if codec == Codec::None {
        let mut unused = Scratch::default();
        let mut plain = Plain::new(None, &mut unused, usize::MAX);
        plain.chunk = Chunk::Stored(payload);
        return reader(&mut plain).map(|()| payload.len());
    }
    // Taken and not borrowed, so that `reader` may itself read another batch.
    let mut workspace = WORKSPACE.take().unwrap_or_default();
    let result = workspace.read(codec, Input(payload), limit, &mut reader);
    WORKSPACE.set(Some(workspace));
    result
}

impl Workspace {
    fn read(
        &mut self,
        codec: Codec,
        input: Input<'_>,
        limit: usize,
        reader: &mut dyn FnMut(&mut Plain<'_>) -> Result<(), Invalid>,
    ) -> Result<usize, Invalid> {
        let mut plain =
            Plain::new(Decoder::new(codec, input, &mut self.contexts), &mut self.scratch, limit);
        let result = reader(&mut plain);
        let Plain { fault, total, chunk_bytes_max, .. } = plain;

        // An LZ4 frame may ask for 4 MiB of room and touch little of it, which is worth keeping.
        if chunk_bytes_max > KEPT_BYTES_MAX
            || (fault.is_some() && self.scratch.0.len() > KEPT_BYTES_MAX)
        {
            self.scratch = Scratch::default();
        }
        if codec == Codec::Zstd {
            self.contexts
                .zstd
                .take_if(|context| total > KEPT_BYTES_MAX || zstd::has_large_window(context));
        }
        // To the reader a fault looks like the end of the records, so the fault is the true cause.
        match fault {
            Some(Fault::Corrupt(cause)) => Err(Invalid::Compression { codec, cause }),
            Some(Fault::PastLimit) => Err(Invalid::ExpandsPastLimit { limit }),
            Some(Fault::ZstdWindow) => Err(Invalid::ZstdWindow { limit: zstd::HISTORY_BYTES_MAX }),
            None => result.map(|()| total),
        }
    }
}

/// The memory that this thread holds between batches.
#[cfg(test)]
pub(super) fn kept_bytes() -> usize {
    let workspace = WORKSPACE.take().unwrap_or_default();
    workspace.scratch.0.len() + workspace.contexts.zstd.map_or(0, |context| context.sizeof())
}
