//! One LZ4 frame, in the subset that Kafka's Java client reads.
//!
//! The frame is read here so that each block goes straight into the scratch buffer. Kafka skips
//! the content's size and checksum, but liblz4 does not, so a wrong one would stop librdkafka.

use std::io::{self, Write};

use twox_hash::XxHash32;

use super::{Chunk, Fault, Input, Scratch, Source, require};
use crate::record::Levels;

const MAGIC: [u8; 4] = 0x184d_2204_u32.to_le_bytes();

const VERSION_MASK: u8 = 0b1100_0000;
const VERSION_1: u8 = 1 << 6;
const INDEPENDENT_BLOCKS: u8 = 1 << 5;
const HAS_BLOCK_CHECKSUMS: u8 = 1 << 4;
const HAS_CONTENT_SIZE: u8 = 1 << 3;
const HAS_CONTENT_CHECKSUM: u8 = 1 << 2;
const RESERVED_OR_DICTIONARY: u8 = 0b11;

/// Set in the length of a block that is not compressed.
const STORED: u32 = 1 << 31;

/// The smallest size that a frame can name, by the code 0x40.
const WRITTEN_BLOCK_BYTES: usize = 64 << 10;

pub struct Decoder<'a> {
    input: Input<'a>,
    /// `None` until the frame's header has been read.
    frame: Option<Frame>,
}

struct Frame {
    block_bytes_max: usize,
    has_block_checksums: bool,
    stated_size: Option<u64>,
    size: u64,
    content_hash: Option<XxHash32>,
}

impl<'a> Decoder<'a> {
    pub fn new(input: Input<'a>) -> Self {
        Decoder { input, frame: None }
    }

    pub fn next(&mut self, scratch: &mut Scratch) -> Result<Option<Chunk<'a>>, Fault> {
        let input = &mut self.input;
        let frame = match &mut self.frame {
            Some(frame) => frame,
            unread => unread.insert(Frame::start(input)?),
        };
        let word = u32::from_le_bytes(input.array()?);
        if word == 0 {
            return frame.finish(input).map(|()| None);
        }
        let len = (word & !STORED) as usize;
        // Java takes an empty stored block for the end of the frame, and other readers do not.
        require((1..=frame.block_bytes_max).contains(&len), "a block's size is out of range")?;
        let block = input.take(len)?;
        if frame.has_block_checksums {
            let hash = XxHash32::oneshot(0, block);
            require(input.array()? == hash.to_le_bytes(), "a block does not match its checksum")?;
        }
        let chunk = match word & STORED {
            0 => Chunk::Decoded(decompress_block(block, scratch.room(frame.block_bytes_max))?),
            _ => Chunk::Stored(block),
        };
        let bytes = chunk.bytes(scratch);
        frame.size += bytes.len() as u64;
        if let Some(hash) = &mut frame.content_hash {
            std::hash::Hasher::write(hash, bytes);
        }
        Ok(Some(chunk))
    }
}

impl Frame {
    fn start(input: &mut Input<'_>) -> Result<Frame, Fault> {
        require(input.array()? == MAGIC, "the magic number is wrong")?;
        let descriptor = input.0;
        let [flags, block_size] = input.array()?;
        require(flags & VERSION_MASK == VERSION_1, "the frame's version is unknown")?;
        require(
            flags & RESERVED_OR_DICTIONARY == 0,
            "it needs a dictionary or sets a reserved flag",
        )?;
        require(
            flags & INDEPENDENT_BLOCKS != 0,
            "its blocks are linked, which Java clients cannot read",
        )?;
        require(matches!(block_size, 0x40 | 0x50 | 0x60 | 0x70), "the block size is unknown")?;
        let stated_size = match flags & HAS_CONTENT_SIZE {
            0 => None,
            _ => Some(u64::from_le_bytes(input.array()?)),
        };
        let hash = XxHash32::oneshot(0, &descriptor[..descriptor.len() - input.0.len()]);
        require(input.array()? == [(hash >> 8) as u8], "the header does not match its checksum")?;
        Ok(Frame {
            block_bytes_max: 1 << (8 + 2 * (block_size >> 4)),
            has_block_checksums: flags & HAS_BLOCK_CHECKSUMS != 0,
            // liblz4 reads a size of zero as unknown.
            stated_size: stated_size.filter(|&size| size != 0),
            size: 0,
            content_hash: (flags & HAS_CONTENT_CHECKSUM != 0).then(|| XxHash32::with_seed(0)),
        })
    }

    fn finish(&self, input: &mut Input<'_>) -> Result<(), Fault> {
        if let Some(hash) = &self.content_hash {
            let matches = input.array()? == hash.finish_32().to_le_bytes();
            require(matches, "the content does not match its checksum")?;
        }
        require(
            self.stated_size.is_none_or(|size| size == self.size),
            "the content is not of its stated size",
        )?;
        require(input.0.is_empty(), "bytes follow the frame")
    }
}

/// By liblz4, which decodes JSON records markedly faster than lz4_flex does.
#[allow(unsafe_code)]
fn decompress_block(block: &[u8], room: &mut [u8]) -> Result<usize, Fault> {
    let [block_len, room_len] =
        [block.len(), room.len()].map(|len| i32::try_from(len).expect("a block is 4 MiB at most"));
    // SAFETY: each pointer comes with the length of its slice, and the slices cannot overlap.
    // `LZ4_decompress_safe` stays within both, whatever the block holds.
    let len = unsafe {
        lz4_sys::LZ4_decompress_safe(
            block.as_ptr().cast(),
            room.as_mut_ptr().cast(),
            block_len,
            room_len,
        )
    };
    usize::try_from(len).map_err(|_| Fault::Corrupt("a block is damaged"))
}

pub fn compress(level: i32, plain: Source, out: &mut dyn Write) -> io::Result<()> {
    let descriptor = [VERSION_1 | INDEPENDENT_BLOCKS, 0x40];
    out.write_all(&MAGIC)?;
    out.write_all(&descriptor)?;
    out.write_all(&[(XxHash32::oneshot(0, &descriptor) >> 8) as u8])?;
    let mut room = vec![0; plain.len.min(WRITTEN_BLOCK_BYTES)];
    plain.for_each_block(WRITTEN_BLOCK_BYTES, |block| {
        let (flag, bytes) = match compress_block(level, block, &mut room[..block.len() - 1]) {
            0 => (STORED, block),
            len => (0, &room[..len]),
        };
        out.write_all(&(flag | bytes.len() as u32).to_le_bytes())?;
        out.write_all(bytes)
    })?;
    out.write_all(&[0; 4])
}

/// Returns 0 if the result does not fit. As in Kafka, the default level is the fast compressor, and
/// every other is that level of the slow one.
#[allow(unsafe_code)]
fn compress_block(level: i32, block: &[u8], room: &mut [u8]) -> usize {
    let (source, target) = (block.as_ptr().cast(), room.as_mut_ptr().cast());
    let (block_len, room_len) = (block.len() as i32, room.len() as i32);
    // SAFETY: each pointer comes with the length of its slice, which is 64 KiB at most, and the
    // slices cannot overlap. Both functions stay within them, and clamp the level.
    let len = unsafe {
        match level == Levels::default().lz4 {
            true => lz4_sys::LZ4_compress_default(source, target, block_len, room_len),
            false => lz4_sys::LZ4_compress_HC(source, target, block_len, room_len, level),
        }
    };
    usize::try_from(len).unwrap_or(0)
}
