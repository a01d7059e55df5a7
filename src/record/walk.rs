//! Walks the records of a batch.
//!
//! Records are parsed where they lie, in the batch or in a chunk of decompressed bytes. One that
//! spans chunks is read through [`Spanning`], so checking it needs no room for the whole of it.

use std::ops::ControlFlow;

use super::plain::{self, Plain};
use super::{HEADER_LEN, Header, Invalid, PLAIN_BYTES_MAX, varint};

/// The bytes of one record, after its length. Each read gives `None` past the record's end.
pub(super) trait Body {
    /// What is kept of a key or a value.
    type Field;

    fn byte(&mut self) -> Option<u8>;
    fn field(&mut self, len: usize) -> Option<Self::Field>;
    fn is_finished(&self) -> bool;

    #[inline(always)]
    fn int(&mut self) -> Option<i32> {
        varint::read::<32>(|| self.byte()).map(|value| varint::signed(value) as i32)
    }

    #[inline(always)]
    fn length(&mut self) -> Option<usize> {
        // An odd zigzag number is negative.
        varint::read::<32>(|| self.byte())
            .and_then(|value| (value & 1 == 0).then_some(value as usize >> 1))
    }

    #[inline(always)]
    fn required(&mut self) -> Option<Self::Field> {
        let len = self.length()?;
        self.field(len)
    }

    #[inline(always)]
    fn nullable(&mut self) -> Option<Option<Self::Field>> {
        match self.int()? {
            -1 => Some(None),
            len => self.field(usize::try_from(len).ok()?).map(Some),
        }
    }
}

impl<'a> Body for &'a [u8] {
    type Field = &'a [u8];

    #[inline(always)]
    fn byte(&mut self) -> Option<u8> {
        self.split_off_first().copied()
    }

    #[inline(always)]
    fn field(&mut self, len: usize) -> Option<&'a [u8]> {
        let (field, rest) = self.split_at_checked(len)?;
        *self = rest;
        Some(field)
    }

    #[inline(always)]
    fn is_finished(&self) -> bool {
        self.is_empty()
    }
}

/// A record that does not lie within one chunk.
pub(super) struct Spanning<'p, 'a> {
    plain: &'p mut Plain<'a>,
    left: usize,
}

impl Spanning<'_, '_> {
    fn read(&mut self, mut len: usize, mut piece: impl FnMut(&[u8])) -> Option<()> {
        self.left = self.left.checked_sub(len)?;
        while len > 0 {
            let chunk = self.plain.fill()?;
            let taken = len.min(chunk.len());
            piece(&chunk[..taken]);
            self.plain.consume(taken);
            len -= taken;
        }
        Some(())
    }
}

impl Body for Spanning<'_, '_> {
    type Field = ();

    fn byte(&mut self) -> Option<u8> {
        let mut byte = 0;
        self.read(1, |piece| byte = piece[0])?;
        Some(byte)
    }

    fn field(&mut self, len: usize) -> Option<()> {
        self.read(len, |_| ())
    }

    fn is_finished(&self) -> bool {
        self.left == 0
    }
}

/// All of a record but its headers.
pub(super) struct Fields<F> {
    pub timestamp_delta: i64,
    pub offset_delta: i32,
    pub key: Option<F>,
    value: Option<F>,
    header_count: usize,
}

impl<F> Fields<F> {
    /// Leaves `body` at the first header.
    #[inline(always)]
    pub fn read(body: &mut impl Body<Field = F>) -> Option<Self> {
        let _attributes = body.byte()?;
        Some(Fields {
            timestamp_delta: varint::signed(varint::read::<64>(|| body.byte())?),
            offset_delta: body.int()?,
            key: body.nullable()?,
            value: body.nullable()?,
            header_count: body.length()?,
        })
    }

    /// The record's offset and time.
    fn place(&self, header: Header<'_>) -> (i64, i64) {
        let timestamp = match header.has_log_append_time() {
            true => header.max_timestamp(),
            false => header.base_timestamp().wrapping_add(self.timestamp_delta),
        };
        (header.base_offset().wrapping_add(self.offset_delta.into()), timestamp)
    }

    /// Checks that the headers fill the rest of the record exactly.
    #[inline(always)]
    pub fn skip_headers(&self, mut rest: impl Body) -> Option<()> {
        for _ in 0..self.header_count {
            rest.required()?;
            rest.nullable()?;
        }
        rest.is_finished().then_some(())
    }
}

pub(super) type Step = Result<ControlFlow<()>, Invalid>;

pub(super) trait Visitor {
    fn whole(&mut self, index: i32, body: &[u8]) -> Step;
    fn spanning(&mut self, index: i32, body: Spanning<'_, '_>) -> Step;
}

/// Shows `visitor` each record in `payload`, which is what follows `header`.
/// Returns how many plain bytes were read.
#[inline]
pub(super) fn walk(
    header: Header<'_>,
    payload: &[u8],
    plain_bytes_max: usize,
    visitor: &mut impl Visitor,
) -> Result<usize, Invalid> {
    let codec = header.known_codec()?;
    plain::read(codec, payload, plain_bytes_max, |plain| {
        visit_all(plain, header.record_count(), visitor)
    })
}

#[inline]
fn visit_all(plain: &mut Plain<'_>, count: i32, visitor: &mut impl Visitor) -> Result<(), Invalid> {
    let mut index = 0;
    while index < count {
        let chunk = plain.fill().ok_or(Invalid::MalformedRecord { index })?;
        let mut rest = chunk;
        let mut consumed = 0;
        while index < count
            && let Some(body) = rest.required()
        {
            if visitor.whole(index, body)?.is_break() {
                return Ok(());
            }
            consumed = chunk.len() - rest.len();
            index += 1;
        }
        let spans = index < count && consumed < chunk.len();
        plain.consume(consumed);
        if spans {
            let mut body = Spanning { plain, left: usize::MAX };
            body.left = body.length().ok_or(Invalid::MalformedRecord { index })?;
            body.plain.expect(body.left)?;
            if visitor.spanning(index, body)?.is_break() {
                return Ok(());
            }
            index += 1;
        }
    }
    match plain.fill() {
        Some(_) => Err(Invalid::BytesAfterRecords { count }),
        None => Ok(()),
    }
}

/// One record, as a consumer sees it.
#[derive(Clone, Copy, Debug)]
pub struct Record<'a> {
    pub offset: i64,
    pub timestamp: i64,
    pub key: Option<&'a [u8]>,
    pub value: Option<&'a [u8]>,
    headers: &'a [u8],
    /// All that follows its length.
    pub(super) body: &'a [u8],
}

impl<'a> Record<'a> {
    pub(super) fn after_timestamp(&self) -> &'a [u8] {
        let mut rest = &self.body[1..];
        varint::read::<64>(|| rest.byte());
        rest
    }

    /// The name and value of each header, in order. Names may repeat.
    pub fn headers(&self) -> impl Iterator<Item = (&'a [u8], Option<&'a [u8]>)> + use<'a> {
        let mut rest = self.headers;
        std::iter::from_fn(move || Some((rest.required()?, rest.nullable()?)))
    }
}

/// Calls `visit` with each record of one batch, until it breaks. The CRC is not checked.
pub fn for_each_record(
    batch: &[u8],
    visit: impl FnMut(Record<'_>) -> ControlFlow<()>,
) -> Result<(), Invalid> {
    let (header, size) = Header::of_whole_batch(batch)?;
    walk(header, &batch[HEADER_LEN..size], PLAIN_BYTES_MAX, &mut Reader { header, visit }).map(drop)
}

struct Reader<'a, F> {
    header: Header<'a>,
    visit: F,
}

impl<F: FnMut(Record<'_>) -> ControlFlow<()>> Visitor for Reader<'_, F> {
    fn whole(&mut self, index: i32, whole: &[u8]) -> Step {
        let mut body = whole;
        let fields = Fields::read(&mut body)
            .filter(|fields| fields.skip_headers(body).is_some())
            .ok_or(Invalid::MalformedRecord { index })?;
        let (offset, timestamp) = fields.place(self.header);
        Ok((self.visit)(Record {
            offset,
            timestamp,
            key: fields.key,
            value: fields.value,
            headers: body,
            body: whole,
        }))
    }

    fn spanning(&mut self, index: i32, mut body: Spanning<'_, '_>) -> Step {
        // It grows with the bytes that arrive, not with the length that the record claims.
        let mut joined = Vec::new();
        body.read(body.left, |piece| joined.extend_from_slice(piece))
            .ok_or(Invalid::MalformedRecord { index })?;
        self.whole(index, &joined)
    }
}

/// As [`for_each_record`], with only offsets and times. However large a record is, it takes no memory.
pub fn for_each_time(
    batch: &[u8],
    visit: impl FnMut(i64, i64) -> ControlFlow<()>,
) -> Result<(), Invalid> {
    let (header, size) = Header::of_whole_batch(batch)?;
    walk(header, &batch[HEADER_LEN..size], PLAIN_BYTES_MAX, &mut Skimmer(header, visit)).map(drop)
}

struct Skimmer<'a, F>(Header<'a>, F);

impl<F: FnMut(i64, i64) -> ControlFlow<()>> Skimmer<'_, F> {
    fn skim(&mut self, index: i32, mut body: impl Body) -> Step {
        let fields = Fields::read(&mut body).filter(|fields| fields.skip_headers(body).is_some());
        let (offset, timestamp) = fields.ok_or(Invalid::MalformedRecord { index })?.place(self.0);
        Ok((self.1)(offset, timestamp))
    }
}

impl<F: FnMut(i64, i64) -> ControlFlow<()>> Visitor for Skimmer<'_, F> {
    fn whole(&mut self, index: i32, body: &[u8]) -> Step {
        self.skim(index, body)
    }

    fn spanning(&mut self, index: i32, body: Spanning<'_, '_>) -> Step {
        self.skim(index, body)
    }
}
