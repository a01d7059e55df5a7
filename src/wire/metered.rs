//! Bounds what a request can become in memory. A field of one byte can decode to a struct of a
//! hundred, so the bound is on fields, and not only on bytes.

use std::ops::Range;

use bytes::{Buf, Bytes};
use kafka_protocol::protocol::buf::ByteBuf;

/// Seems to end when too many fields have been read.
pub struct Metered<'a> {
    pub bytes: &'a mut Bytes,
    pub fields_left: usize,
}

impl Buf for Metered<'_> {
    #[inline]
    fn remaining(&self) -> usize {
        self.chunk().len()
    }

    #[inline]
    fn chunk(&self) -> &[u8] {
        if self.fields_left == 0 { &[] } else { self.bytes }
    }

    #[inline]
    fn advance(&mut self, length: usize) {
        self.fields_left = self.fields_left.saturating_sub(1);
        self.bytes.advance(length);
    }
}

impl ByteBuf for Metered<'_> {
    fn peek_bytes(&mut self, range: Range<usize>) -> Bytes {
        self.bytes.slice(range)
    }

    fn get_bytes(&mut self, length: usize) -> Bytes {
        self.fields_left = self.fields_left.saturating_sub(1);
        self.bytes.split_to(length)
    }
}
