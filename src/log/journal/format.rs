//! The bytes of journal files and their rounds.
//!
//! A round is a label, a list of entries, their bytes, and at the end of its last block the list and
//! the label again. With either list, recovery knows which offsets a damaged round held.

use std::ops::Range;

use bytes::{Buf, BufMut, Bytes};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::disk::{BLOCK, Page};
use crate::log::envelope::{self, Unreadable};
use crate::log::{LogId, Point, Span};
use crate::record::crc32c;

const KIND: &envelope::Kind = b"weirjrnl";
pub(super) const LABEL_LEN: usize = 48;
pub(super) const ENTRY_LEN: usize = 48;

/// Stored twice in the first block of a file, each time the file is taken into use.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct FileHeader {
    pub generation: u64,
    pub shard: u16,
    pub first_round: u64,
    /// Random, and in every round, so that no round of an earlier use is ever valid.
    pub salt: u64,
}

impl FileHeader {
    pub fn encode(&self) -> Bytes {
        let (sealed, mut block) = (envelope::seal(KIND, self), Page::new(BLOCK));
        for end in [BLOCK / 2, BLOCK] {
            block.push(&sealed);
            block.pad_to(end);
        }
        block.share(0..BLOCK)
    }

    /// The newer of the two copies, or else what the label of the first round tells. The error is the
    /// format version of data that is too new.
    pub fn decode(start: &[u8], shard: u16) -> Result<Option<FileHeader>, u32> {
        let mut copies = Vec::new();
        for half in start.chunks(BLOCK / 2).take(2) {
            match envelope::open::<FileHeader>(KIND, half) {
                Ok(header) => copies.push(header),
                Err(Unreadable::Newer(version)) => return Err(version),
                Err(Unreadable::Invalid) => {}
            }
        }
        let from_label = || {
            let first = start.get(BLOCK..)?;
            let salt = u64::from_be_bytes(*first.first_chunk()?);
            let label = Label::decode(first, salt)?;
            Some(FileHeader {
                generation: label.generation,
                shard,
                first_round: label.number,
                salt,
            })
        };
        Ok(copies
            .into_iter()
            .max_by_key(|header| (header.generation, header.first_round))
            .or_else(from_label))
    }
}

/// Says that a segment is durable up to `span.end`, and holds its bytes from `span.position`.
#[derive(Clone, Copy)]
pub struct Entry {
    pub log: LogId,
    pub span: Span,
}

impl Entry {
    pub fn length(&self) -> usize {
        (self.span.end.position - self.span.position) as usize
    }

    /// What the entry adds to a round.
    pub fn stored_bytes(&self) -> usize {
        self.length() + 2 * ENTRY_LEN
    }

    fn encode(&self, crc: u32, mut out: &mut [u8]) {
        out.put_u128(self.log.topic.as_u128());
        out.put_i32(self.log.partition);
        out.put_i64(self.span.base_offset);
        out.put_u32(self.span.position as u32);
        out.put_u32(self.length() as u32);
        out.put_i64(self.span.end.offset);
        out.put_u32(crc);
    }

    fn decode(mut stored: &[u8]) -> (Entry, u32) {
        let log = LogId { topic: Uuid::from_u128(stored.get_u128()), partition: stored.get_i32() };
        let (base_offset, position) = (stored.get_i64(), u64::from(stored.get_u32()));
        let end =
            Point { position: position + u64::from(stored.get_u32()), offset: stored.get_i64() };
        (Entry { log, span: Span { base_offset, position, end } }, stored.get_u32())
    }
}

/// The size of a round whose entries have `stored_bytes` in all.
pub fn round_bytes(stored_bytes: usize) -> usize {
    (stored_bytes + 2 * LABEL_LEN).next_multiple_of(BLOCK)
}

pub struct RoundWriter {
    page: Page,
    entries: usize,
    added: usize,
}

impl RoundWriter {
    /// `page` must be empty, and large enough for the round.
    pub fn new(mut page: Page, entries: usize) -> RoundWriter {
        page.pad_to(LABEL_LEN + entries * ENTRY_LEN);
        RoundWriter { page, entries, added: 0 }
    }

    pub fn add<'a>(&mut self, entry: &Entry, parts: impl Iterator<Item = &'a [u8]>) {
        let start = self.page.bytes().len();
        for part in parts {
            self.page.push(part);
        }
        let (list, payload) = self.page.bytes_mut().split_at_mut(start);
        assert_eq!(payload.len(), entry.length(), "the journal must hold what it vouches for");
        entry.encode(crc32c(payload), &mut list[LABEL_LEN + self.added * ENTRY_LEN..]);
        self.added += 1;
    }

    pub(super) fn finish(mut self, salt: u64, generation: u64, number: u64, now_ms: i64) -> Page {
        assert_eq!(self.added, self.entries);
        let list = LABEL_LEN..LABEL_LEN + self.entries * ENTRY_LEN;
        let length = (self.page.bytes().len() + list.end).next_multiple_of(BLOCK);
        self.page.pad_to(length);
        let bytes = self.page.bytes_mut();
        let mut label = Vec::with_capacity(LABEL_LEN);
        label.put_u64(salt);
        label.put_u64(generation);
        label.put_u64(number);
        label.put_i64(now_ms);
        label.put_u32(length as u32);
        label.put_u32(self.entries as u32);
        label.put_u32(crc32c(&bytes[list.clone()]));
        label.put_u32(crc32c(&label));
        bytes[..LABEL_LEN].copy_from_slice(&label);
        bytes[length - LABEL_LEN..].copy_from_slice(&label);
        bytes.copy_within(list.clone(), length - list.end);
        self.page
    }
}

struct Label {
    generation: u64,
    number: u64,
    time_ms: i64,
    length: usize,
    list_length: usize,
    list_crc: u32,
}

impl Label {
    fn decode(bytes: &[u8], salt: u64) -> Option<Label> {
        let (covered, crc) = bytes.get(..LABEL_LEN)?.split_at(LABEL_LEN - 4);
        let mut fields = covered.strip_prefix(&salt.to_be_bytes())?;
        (crc32c(covered).to_be_bytes() == crc).then(|| Label {
            generation: fields.get_u64(),
            number: fields.get_u64(),
            time_ms: fields.get_i64(),
            length: fields.get_u32() as usize,
            list_length: fields.get_u32() as usize * ENTRY_LEN,
            list_crc: fields.get_u32(),
        })
    }
}

pub struct Round {
    pub number: u64,
    pub time_ms: i64,
    /// Where it lies in the bytes that were searched.
    pub extent: Range<usize>,
    /// Each with its bytes and whether they are sound. `None` if both lists are lost.
    pub entries: Option<Vec<(Entry, Bytes, bool)>>,
    /// Whether both labels and both lists are sound.
    pub frame_sound: bool,
}

impl Round {
    pub fn is_whole(&self) -> bool {
        self.entries.as_ref().is_some_and(|entries| entries.iter().all(|&(_, _, sound)| sound))
    }

    /// The first round in `bytes` at or after `from`, by either of its labels.
    pub fn find(bytes: &Bytes, from: usize, salt: u64) -> Option<Round> {
        (from..bytes.len()).step_by(BLOCK).find_map(|block| {
            let (start, label) = match Label::decode(&bytes[block..], salt) {
                Some(label) => (block, label),
                None => {
                    let label = Label::decode(bytes.get(block + BLOCK - LABEL_LEN..)?, salt)?;
                    ((block + BLOCK).checked_sub(label.length)?, label)
                }
            };
            let fits = label.length >= 2 * (LABEL_LEN + label.list_length);
            (start >= from && fits).then(|| Round::decode(bytes, start, &label))
        })
    }

    fn decode(bytes: &Bytes, start: usize, label: &Label) -> Round {
        let end = start + label.length;
        let part = |from: usize, length: usize| {
            bytes.slice(from.min(bytes.len())..(from + length).min(bytes.len()))
        };
        let lists = [start + LABEL_LEN, end - LABEL_LEN - label.list_length]
            .map(|from| part(from, label.list_length));
        let frame_sound =
            lists[0] == lists[1] && part(start, LABEL_LEN) == part(end - LABEL_LEN, LABEL_LEN);
        let sound =
            |list: &&Bytes| list.len() == label.list_length && crc32c(list) == label.list_crc;
        let mut position = start + LABEL_LEN + label.list_length;
        let entries = lists.iter().find(sound).map(|list| {
            let decode = |stored| {
                let (entry, crc) = Entry::decode(stored);
                let payload = part(position, entry.length());
                position += entry.length();
                let sound = payload.len() == entry.length() && crc32c(&payload) == crc;
                (entry, payload, sound)
            };
            list.chunks(ENTRY_LEN).map(decode).collect()
        });
        Round {
            number: label.number,
            time_ms: label.time_ms,
            extent: start..end,
            entries,
            frame_sound,
        }
    }
}
