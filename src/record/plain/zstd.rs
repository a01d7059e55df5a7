//! Zstandard frames.
//!
//! The library reserves a frame's whole window, but touches only as much as it has decoded. A
//! streaming producer at level 22 asks for 128 MiB however little it sends. Such a window is
//! therefore allowed, and the limit is on how much of it is filled.

use std::io::{self, Write};

use zstd::zstd_safe::{self, DCtx, DParameter, InBuffer, OutBuffer, ResetDirective};

use super::{CHUNK_BYTES, CUT_SHORT, Chunk, Fault, Input, Scratch, Source};

/// The largest window that consumers accept on the library's defaults: 128 MiB.
const WINDOW_LOG_MAX: u32 = 27;

/// The library sizes its tables by the window: at most about 18 MiB for this one, and hundreds for
/// a large batch at level 22 on its own choice.
const WRITTEN_WINDOW_LOG_MAX: u32 = 20;

/// The most of a window that may be filled. Up to level 19, whole windows are 8 MiB at most.
pub const HISTORY_BYTES_MAX: usize = 16 << 20;

/// More than a context needs for its tables and block buffers.
const CONTEXT_OVERHEAD_BYTES: usize = 1 << 20;

pub type Context = DCtx<'static>;

pub fn has_large_window(context: &Context) -> bool {
    context.sizeof() > HISTORY_BYTES_MAX + CONTEXT_OVERHEAD_BYTES
}

pub struct Decoder<'a> {
    input: Input<'a>,
    context: &'a mut Context,
    inside_frame: bool,
    decoded: usize,
}

impl<'a> Decoder<'a> {
    pub fn new(input: Input<'a>, context: &'a mut Option<Context>) -> Self {
        let context = context.get_or_insert_with(|| {
            let mut context = DCtx::create();
            context
                .set_parameter(DParameter::WindowLogMax(WINDOW_LOG_MAX))
                .expect("the limit is in range");
            context
        });
        context.reset(ResetDirective::SessionOnly).expect("a session can always be reset");
        Decoder { input, context, inside_frame: false, decoded: 0 }
    }

    pub fn next(&mut self, scratch: &mut Scratch) -> Result<Option<Chunk<'a>>, Fault> {
        if self.input.0.is_empty() && !self.inside_frame {
            return Ok(None);
        }
        let mut source = InBuffer::around(self.input.0);
        let mut room = OutBuffer::around(scratch.room(CHUNK_BYTES));
        let wanted = self
            .context
            .decompress_stream(&mut room, &mut source)
            .map_err(|code| Fault::Corrupt(zstd_safe::get_error_name(code)))?;
        let (read, len) = (source.pos(), room.pos());
        self.input.take(read)?;
        self.inside_frame = wanted != 0;
        self.decoded += len;
        if self.inside_frame && read == 0 && len == 0 {
            return Err(CUT_SHORT);
        }
        if self.decoded > HISTORY_BYTES_MAX && has_large_window(self.context) {
            return Err(Fault::ZstdWindow);
        }
        Ok(Some(Chunk::Decoded(len)))
    }
}

/// The frame states its content's size, which some clients need in order to size their buffer.
pub fn compress(level: i32, plain: Source, out: &mut dyn Write) -> io::Result<()> {
    let mut encoder = zstd::Encoder::new(out, level)?;
    encoder.set_pledged_src_size(Some(plain.len as u64))?;
    if plain.len > 1 << WRITTEN_WINDOW_LOG_MAX {
        encoder.window_log(WRITTEN_WINDOW_LOG_MAX)?;
    }
    plain.write_to(&mut encoder)?;
    encoder.finish().map(drop)
}
