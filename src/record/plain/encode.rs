//! Compresses plain bytes as they are read, in the forms that every client reads.

use std::io::{self, BufRead, Read, Write};

use super::{Plain, gzip, lz4, snappy, zstd};
use crate::record::{Codec, Invalid, Levels};

/// Appends `plain` to `out`.
pub fn compress(codec: Codec, levels: Levels, plain: &[u8], out: &mut Vec<u8>) {
    let source = Source { reader: &mut &*plain, len: plain.len() };
    encode(codec, levels, source, out).expect("compressing into memory cannot fail");
}

/// The `plain_len` bytes of a sound payload in another codec, never all of them in memory at once.
/// It gives up, with `None`, as soon as the result passes `limit`.
pub fn transcode(
    [from, to]: [Codec; 2],
    levels: Levels,
    payload: &[u8],
    plain_len: usize,
    limit: usize,
) -> Result<Option<Vec<u8>>, Invalid> {
    if to == Codec::None && plain_len > limit {
        return Ok(None);
    }
    let expected = if to == Codec::None { plain_len } else { payload.len().min(plain_len / 2) };
    let (mut out, mut fits) = (Limited { bytes: Vec::with_capacity(expected), limit }, false);
    super::read(from, payload, plain_len, |plain| {
        fits = encode(to, levels, Source { reader: plain, len: plain_len }, &mut out).is_ok();
        Ok(())
    })?;
    Ok(fits.then_some(out.bytes))
}

fn encode(codec: Codec, levels: Levels, plain: Source, out: &mut dyn Write) -> io::Result<()> {
    match codec {
        Codec::None => plain.write_to(out),
        Codec::Gzip => gzip::compress(levels.gzip, plain, out),
        Codec::Snappy => snappy::compress(plain, out),
        Codec::Lz4 => lz4::compress(levels.lz4, plain, out),
        Codec::Zstd => zstd::compress(levels.zstd, plain, out),
    }
}

/// Plain bytes of a known length.
pub struct Source<'a> {
    reader: &'a mut dyn BufRead,
    pub len: usize,
}

impl Source<'_> {
    pub fn write_to(self, out: &mut dyn Write) -> io::Result<()> {
        loop {
            let chunk = self.reader.fill_buf()?;
            let len @ 1.. = chunk.len() else { return Ok(()) };
            out.write_all(chunk)?;
            self.reader.consume(len);
        }
    }

    /// Every block but the last has `size` bytes. Only one that spans chunks is copied.
    pub fn for_each_block(
        self,
        size: usize,
        mut visit: impl FnMut(&[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut joined = Vec::new();
        for start in (0..self.len).step_by(size) {
            let len = size.min(self.len - start);
            if let Some(block) = self.reader.fill_buf()?.get(..len) {
                visit(block)?;
                self.reader.consume(len);
            } else {
                joined.resize(len, 0);
                self.reader.read_exact(&mut joined)?;
                visit(&joined)?;
            }
        }
        Ok(())
    }
}

impl BufRead for Plain<'_> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        Ok(self.fill().unwrap_or_default())
    }

    fn consume(&mut self, len: usize) {
        Plain::consume(self, len);
    }
}

impl Read for Plain<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.fill_buf()?.read(buffer)?;
        Plain::consume(self, len);
        Ok(len)
    }
}

struct Limited {
    bytes: Vec<u8>,
    limit: usize,
}

impl Write for Limited {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.bytes.len() + bytes.len() > self.limit {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.bytes.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
