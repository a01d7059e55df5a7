//! The variable-length integers of Kafka's records and of its flexible messages.

use bytes::BufMut;

/// Reads an unsigned integer of at most `BITS` bits. `None` if it is cut short or too large.
#[inline(always)]
pub fn read<const BITS: u32>(mut next: impl FnMut() -> Option<u8>) -> Option<u64> {
    // Nearly all lengths and deltas take one or two bytes.
    let first = u64::from(next()?);
    if first < 0x80 {
        return Some(first);
    }
    let second = u64::from(next()?);
    let mut value = first & 0x7f | (second & 0x7f) << 7;
    if second < 0x80 {
        return Some(value);
    }
    let mut shift = 14;
    while shift + 7 < BITS {
        let byte = u64::from(next()?);
        value |= (byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(value);
        }
        shift += 7;
    }
    let last = u64::from(next()?);
    (last >> (BITS - shift) == 0).then_some(value | last << shift)
}

/// Undoes the zigzag encoding of a signed integer.
#[inline(always)]
pub fn signed(zigzag: u64) -> i64 {
    (zigzag >> 1) as i64 ^ -((zigzag & 1) as i64)
}

fn zigzag(value: i64) -> u64 {
    (value << 1 ^ value >> 63) as u64
}

#[inline]
pub fn put(out: &mut impl BufMut, mut value: u64) {
    while value >= 0x80 {
        out.put_u8(value as u8 | 0x80);
        value >>= 7;
    }
    out.put_u8(value as u8);
}

pub fn put_signed(out: &mut impl BufMut, value: i64) {
    put(out, zigzag(value));
}

/// How many bytes [`put_signed`] writes.
pub fn signed_len(value: i64) -> usize {
    (zigzag(value) | 1).ilog2() as usize / 7 + 1
}
