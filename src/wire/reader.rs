//! Reads the protocol's primitive types, checking every length against the bytes that remain.

use bytes::Bytes;

use super::Malformed;
use crate::record::varint;

pub(super) struct Reader<'a> {
    frame: &'a Bytes,
    rest: &'a [u8],
    /// Whether lengths are compact and structures end in tagged fields.
    pub flexible: bool,
}

impl<'a> Reader<'a> {
    pub fn new(frame: &'a Bytes, flexible: bool) -> Self {
        Reader { frame, rest: frame, flexible }
    }

    pub fn position(&self) -> usize {
        self.frame.len() - self.rest.len()
    }

    /// `field`, as the reader returned it, sharing the frame's memory.
    pub fn share(&self, field: &[u8]) -> Bytes {
        self.frame.slice_ref(field)
    }

    pub fn array<const N: usize>(&mut self, what: &str) -> Result<[u8; N], Malformed> {
        let (array, rest) = self.rest.split_first_chunk().ok_or_else(|| cut_short(what))?;
        self.rest = rest;
        Ok(*array)
    }

    pub fn i16(&mut self, what: &str) -> Result<i16, Malformed> {
        self.array(what).map(i16::from_be_bytes)
    }

    pub fn i32(&mut self, what: &str) -> Result<i32, Malformed> {
        self.array(what).map(i32::from_be_bytes)
    }

    pub fn string(&mut self, what: &str) -> Result<Option<&'a [u8]>, Malformed> {
        let len = if self.flexible { self.compact_length(what)? } else { self.i16(what)?.into() };
        if len > i16::MAX.into() {
            return Err(Malformed::new(format!(
                "{what} is {len} bytes long, over the limit of {}",
                i16::MAX
            )));
        }
        self.nullable(len, what)
    }

    pub fn bytes(&mut self, what: &str) -> Result<Option<&'a [u8]>, Malformed> {
        let len = self.length(what)?;
        self.nullable(len, what)
    }

    /// The length of an array that may not be null, and whose elements take `element_bytes_min` or more.
    pub fn count(&mut self, element_bytes_min: usize, what: &str) -> Result<usize, Malformed> {
        let count = self.length(what)?;
        let left = self.rest.len();
        usize::try_from(count).ok().filter(|&count| count <= left / element_bytes_min).ok_or_else(
            || Malformed::new(format!("{what} claims {count} entries, with {left} bytes left")),
        )
    }

    /// Passes over the tagged fields that end a structure.
    pub fn skip_tags(&mut self) -> Result<(), Malformed> {
        const WHAT: &str = "a tagged field";
        if self.flexible {
            for _ in 0..self.varint(WHAT)? {
                let _tag = self.varint(WHAT)?;
                let len = self.varint(WHAT)?;
                self.nullable(len.into(), WHAT)?;
            }
        }
        Ok(())
    }

    fn varint(&mut self, what: &str) -> Result<u32, Malformed> {
        varint::read::<32>(|| self.rest.split_off_first().copied())
            .map(|value| value as u32)
            .ok_or_else(|| {
                Malformed::new(format!("the length of {what} is cut short or too large"))
            })
    }

    fn compact_length(&mut self, what: &str) -> Result<i64, Malformed> {
        Ok(i64::from(self.varint(what)?) - 1)
    }

    fn length(&mut self, what: &str) -> Result<i64, Malformed> {
        if self.flexible { self.compact_length(what) } else { self.i32(what).map(i64::from) }
    }

    /// As in Kafka, any negative length means null.
    fn nullable(&mut self, len: i64, what: &str) -> Result<Option<&'a [u8]>, Malformed> {
        let Ok(len) = usize::try_from(len) else {
            return Ok(None);
        };
        self.rest.split_off(..len).map(Some).ok_or_else(|| cut_short(what))
    }
}

#[cold]
fn cut_short(what: &str) -> Malformed {
    Malformed::new(format!("the request ends inside {what}"))
}
