//! Writes a response frame from the protocol's primitive types.

use bytes::{BufMut, BytesMut};

use super::TopicKey;
use crate::record::varint;
use crate::text::clipped;

const PREFIX_LEN: usize = 4;

pub(super) struct Writer<'a> {
    pub out: &'a mut BytesMut,
    start: usize,
    /// Whether lengths are compact and structures end in tagged fields.
    flexible: bool,
}

impl<'a> Writer<'a> {
    /// Appends room for the length prefix, then the response header.
    pub fn start(out: &'a mut BytesMut, correlation_id: i32, flexible: bool) -> Self {
        let mut writer = Writer { start: out.len(), out, flexible };
        writer.out.put_slice(&[0; PREFIX_LEN]);
        writer.out.put_i32(correlation_id);
        writer.no_tags();
        writer
    }

    /// Fills in the prefix, counting `bytes_elsewhere` that the caller sends as part of the frame.
    pub fn finish(self, bytes_elsewhere: usize) {
        let len = self.out.len() - self.start - PREFIX_LEN + bytes_elsewhere;
        let len = i32::try_from(len).expect("a response is below 2 GiB");
        self.out[self.start..][..PREFIX_LEN].copy_from_slice(&len.to_be_bytes());
    }

    /// The length of an array or of a bytes field. `None` is null.
    pub fn length(&mut self, len: Option<usize>) {
        if self.flexible {
            varint::put(self.out, len.map_or(0, |len| len as u64 + 1));
        } else {
            self.out.put_i32(len.map_or(-1, |len| len as i32));
        }
    }

    /// Text beyond the protocol's limit for a string is left out.
    pub fn text(&mut self, text: Option<&str>) {
        self.string(text.map(|text| clipped(text, i16::MAX as usize).as_bytes()));
    }

    fn string(&mut self, string: Option<&[u8]>) {
        if self.flexible {
            self.length(string.map(<[u8]>::len));
        } else {
            self.out.put_i16(string.map_or(-1, |string| string.len() as i16));
        }
        self.out.put_slice(string.unwrap_or_default());
    }

    /// `key` must be of the kind that the request's version uses.
    pub fn topic(&mut self, key: &TopicKey) {
        match key {
            TopicKey::Name(name) => self.string(Some(name)),
            TopicKey::Id(id) => self.out.put_slice(id.as_bytes()),
        }
    }

    /// Ends a structure.
    pub fn no_tags(&mut self) {
        if self.flexible {
            self.out.put_u8(0);
        }
    }
}
