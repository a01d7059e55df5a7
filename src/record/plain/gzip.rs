//! Gzip members (RFC 1952).
//!
//! The envelope is read here because flate2 can reuse an inflater for bare deflate streams only.

use std::io::{self, Write};

use crc_fast::crc32_iso_hdlc;
use flate2::write::GzEncoder;
use flate2::{Compression, Crc, Decompress, FlushDecompress, Status};

use super::{CHUNK_BYTES, CUT_SHORT, Chunk, Fault, Input, Scratch, Source, require};

const MAGIC_AND_METHOD: [u8; 3] = [0x1f, 0x8b, 8];
const HAS_HEADER_CRC: u8 = 1 << 1;
const HAS_EXTRA: u8 = 1 << 2;
const HAS_NAME: u8 = 1 << 3;
const HAS_COMMENT: u8 = 1 << 4;
const RESERVED: u8 = 0b1110_0000;

pub struct Decoder<'a> {
    input: Input<'a>,
    inflater: &'a mut Decompress,
    /// The checksum so far, while inside a member.
    member: Option<Crc>,
}

impl<'a> Decoder<'a> {
    pub fn new(input: Input<'a>, inflater: &'a mut Option<Decompress>) -> Self {
        Decoder {
            input,
            inflater: inflater.get_or_insert_with(|| Decompress::new(false)),
            member: None,
        }
    }

    pub fn next(&mut self, scratch: &mut Scratch) -> Result<Option<Chunk<'a>>, Fault> {
        let mut crc = match self.member.take() {
            Some(crc) => crc,
            None if self.input.0.is_empty() => return Ok(None),
            None => {
                skip_header(&mut self.input)?;
                self.inflater.reset(false);
                Crc::new()
            }
        };
        let room = scratch.room(CHUNK_BYTES);
        let before = (self.inflater.total_in(), self.inflater.total_out());
        let status = self
            .inflater
            .decompress(self.input.0, room, FlushDecompress::None)
            .map_err(|_| Fault::Corrupt("the deflate stream is damaged"))?;
        let read = (self.inflater.total_in() - before.0) as usize;
        let len = (self.inflater.total_out() - before.1) as usize;
        self.input.take(read)?;
        crc.update(&room[..len]);
        if status == Status::StreamEnd {
            let stated = [self.input.array()?, self.input.array()?].map(u32::from_le_bytes);
            require(
                stated == [crc.sum(), crc.amount()],
                "the content does not match its checksum",
            )?;
        } else if read == 0 && len == 0 {
            return Err(CUT_SHORT);
        } else {
            self.member = Some(crc);
        }
        Ok(Some(Chunk::Decoded(len)))
    }
}

fn skip_header(input: &mut Input<'_>) -> Result<(), Fault> {
    let start = input.0;
    require(input.array()? == MAGIC_AND_METHOD, "the magic number is wrong")?;
    let [flags, _time_and_system @ ..] = input.array::<7>()?;
    require(flags & RESERVED == 0, "a reserved flag is set")?;
    if flags & HAS_EXTRA != 0 {
        let len = u16::from_le_bytes(input.array()?);
        input.take(len.into())?;
    }
    for text in [HAS_NAME, HAS_COMMENT] {
        if flags & text != 0 {
            input.take(memchr::memchr(0, input.0).ok_or(CUT_SHORT)? + 1)?;
        }
    }
    if flags & HAS_HEADER_CRC != 0 {
        let crc = crc32_iso_hdlc(&start[..start.len() - input.0.len()]) as u16;
        require(input.array()? == crc.to_le_bytes(), "the header does not match its checksum")?;
    }
    Ok(())
}

pub fn compress(level: i32, plain: Source, out: &mut dyn Write) -> io::Result<()> {
    let level = u32::try_from(level).map_or(Compression::default(), Compression::new);
    let mut encoder = GzEncoder::new(out, level);
    plain.write_to(&mut encoder)?;
    encoder.try_finish()
}
