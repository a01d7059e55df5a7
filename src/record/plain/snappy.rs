//! Snappy, as one raw block (librdkafka) or in the framing of xerial's snappy-java.

use std::io::{self, Write};

use super::{Chunk, Fault, Input, Scratch, Source, require};

const XERIAL_MAGIC: &[u8] = b"\x82SNAPPY\0";
/// The writer's version, and the oldest that can read it. Both are big-endian.
const XERIAL_VERSIONS: [u8; 8] = [0, 0, 0, 1, 0, 0, 0, 1];
const XERIAL_BLOCK_BYTES: usize = 32 << 10;

/// The densest element copies 64 bytes and takes 3.
const EXPANSION_MAX: usize = 22;

pub struct Decoder<'a> {
    input: Input<'a>,
    framed: bool,
}

impl<'a> Decoder<'a> {
    pub fn new(input: Input<'a>) -> Self {
        Decoder { framed: input.0.starts_with(XERIAL_MAGIC), input }
    }

    pub fn next(
        &mut self,
        scratch: &mut Scratch,
        allowance: usize,
    ) -> Result<Option<Chunk<'a>>, Fault> {
        // The header may come again between blocks, where streams were joined.
        if self.framed && self.input.0.starts_with(XERIAL_MAGIC) {
            self.input.take(XERIAL_MAGIC.len())?;
            let [version, _oldest] =
                [self.input.array()?, self.input.array()?].map(i32::from_be_bytes);
            require(version >= 1, "the xerial version is unknown")?;
        }
        if self.input.0.is_empty() {
            return Ok(None);
        }
        let block_len = match self.framed {
            true => u32::from_be_bytes(self.input.array()?) as usize,
            false => self.input.0.len(),
        };
        let block = self.input.take(block_len)?;
        let damaged = |_| Fault::Corrupt("a block is damaged");
        let len = snap::raw::decompress_len(block).map_err(damaged)?;
        require(len / EXPANSION_MAX <= block.len(), "a block claims more than it can hold")?;
        if len > allowance {
            return Err(Fault::PastLimit);
        }
        snap::raw::Decoder::new().decompress(block, scratch.room(len)).map_err(damaged)?;
        Ok(Some(Chunk::Decoded(len)))
    }
}

pub fn compress(plain: Source, out: &mut dyn Write) -> io::Result<()> {
    out.write_all(XERIAL_MAGIC)?;
    out.write_all(&XERIAL_VERSIONS)?;
    let mut encoder = snap::raw::Encoder::new();
    let mut room = vec![0; snap::raw::max_compress_len(plain.len.min(XERIAL_BLOCK_BYTES))];
    plain.for_each_block(XERIAL_BLOCK_BYTES, |block| {
        let len = encoder.compress(block, &mut room)?;
        out.write_all(&(len as u32).to_be_bytes())?;
        out.write_all(&room[..len])
    })
}
