//! The journal's parsers and their seeds, for [`crate::fuzz`].

use bytes::Bytes;

use super::format::{ENTRY_LEN, FileHeader, LABEL_LEN, Round};
use super::{Entry, RoundWriter};
use crate::disk::{BLOCK, Page};
use crate::log::fuzz::{reseal, set_crc};
use crate::log::{LogId, Point, Span};
use crate::record::crc32c;

const SALT: u64 = 0x5a17;
/// An input gives this much of the start and of the end of each block. The rest is zeros.
const EDGE: usize = 192;
/// Where a label has its number of entries, which the CRC of their list follows.
const COUNT_AT: usize = 36;

pub fn file_header(bytes: &[u8]) -> bool {
    let _ = FileHeader::decode(&blocks(bytes), 0);
    matches!(FileHeader::decode(&reseal(bytes), 0), Ok(Some(_)))
}

pub fn file_header_seeds() -> Vec<Vec<u8>> {
    vec![FileHeader { generation: 2, shard: 1, first_round: 300, salt: SALT }.encode()[..40].into()]
}

/// Each label gets its own checksum, and that of the list beside it.
fn blocks(bytes: &[u8]) -> Vec<u8> {
    let block = |edges: &[u8]| {
        let ((start, end), mut block) = (edges.split_at(edges.len().min(EDGE)), vec![0; BLOCK]);
        block[..start.len()].copy_from_slice(start);
        block[BLOCK - end.len()..].copy_from_slice(end);
        for at in [0, BLOCK - LABEL_LEN] {
            let length = usize::from(block[at + COUNT_AT + 3] % 64) * ENTRY_LEN;
            let list = if at == 0 { LABEL_LEN } else { at - length };
            let crc = crc32c(&block[list..list + length]);
            block[at + COUNT_AT + 4..][..4].copy_from_slice(&crc.to_be_bytes());
            set_crc(&mut block[at..at + LABEL_LEN]);
        }
        block
    };
    Vec::from_iter(bytes.chunks(2 * EDGE).map(block)).concat()
}

/// Rounds are found in order, and an entry that is called sound has all its bytes.
pub fn rounds(bytes: &[u8]) -> bool {
    let (bytes, mut from, mut is_whole) = (Bytes::from(blocks(bytes)), 0, true);
    while let Some(round) = Round::find(&bytes, from, SALT) {
        assert!(round.extent.start >= from && !round.extent.is_empty());
        for (entry, payload, is_sound) in round.entries.iter().flatten() {
            assert!(!is_sound || payload.len() == entry.length());
        }
        (from, is_whole) = (round.extent.end, is_whole && round.is_whole() && round.frame_sound);
    }
    from > 0 && is_whole
}

pub fn round_seeds() -> Vec<Vec<u8>> {
    let round = |number| {
        let mut writer = RoundWriter::new(Page::new(BLOCK), 2);
        let span = Span { base_offset: 0, position: 10, end: Point { position: 15, offset: 1 } };
        for log in [LogId::CATALOG, LogId::groups(1)] {
            writer.add(&Entry { log, span }, [&b"batch"[..]].into_iter());
        }
        let page = writer.finish(SALT, 1, number, 1000);
        [&page.bytes()[..EDGE], &page.bytes()[BLOCK - EDGE..]].concat()
    };
    vec![[1, 2].map(round).concat()]
}
