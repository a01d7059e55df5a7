//! This module's parsers and their seeds, for [`crate::fuzz`]. Each returns whether it accepted its input.

use bytes::Bytes;

use super::checkpoint::Checkpoint;
use super::index::{self, ENTRY_LEN, Entry, Index};
use super::scan::{Scanner, Step};
use super::{Epochs, LogId, LogState, Point, Segment, layout, upgrade};
use crate::disk::File;
use crate::record::{self, Header, Rules, crc32c};

/// An envelope's kind and version, which its length follows.
const ENVELOPE_START: usize = 12;

/// Puts a checksum of the rest into the last four bytes.
pub(super) fn set_crc(bytes: &mut [u8]) {
    let (covered, crc) = bytes.split_at_mut(bytes.len() - 4);
    crc.copy_from_slice(&crc32c(covered).to_be_bytes());
}

/// Makes all of `bytes` one sound envelope.
pub fn reseal(bytes: &[u8]) -> Vec<u8> {
    let mut sealed = bytes.to_vec();
    if let Some(length) = bytes.len().checked_sub(ENVELOPE_START + 8 + 4) {
        sealed[ENVELOPE_START..][..8].copy_from_slice(&(length as u64).to_be_bytes());
        set_crc(&mut sealed);
    }
    sealed
}

pub fn checkpoint(bytes: &[u8]) -> bool {
    let _ = Checkpoint::decode(bytes);
    let Ok(checkpoint) = Checkpoint::decode(&reseal(bytes)) else { return false };
    let again = Checkpoint::decode(&checkpoint.sealed()).expect("what is written can be read");
    assert_eq!(again.sealed(), checkpoint.sealed());
    checkpoint.logs.values().all(|state| log_state(state))
}

/// One log's part of a checkpoint, in either format.
pub fn log_state(bytes: &[u8]) -> bool {
    let upgraded = upgrade::log_state(bytes).and_then(|encoded| LogState::decode(&encoded));
    let states = Vec::from_iter(LogState::decode(bytes).into_iter().chain(upgraded));
    for state in &states {
        let again = LogState::decode(&state.encoded()).expect("what is written can be read");
        assert_eq!(again.encoded(), state.encoded());
        let (epochs, end) = (&state.sequencer.epochs, state.sequencer.next_offset);
        epochs.end_of(epochs.current(), end);
        epochs.allows(end, 0);
        state.sequencer.producers.facts(&state.sequencer.transactions);
    }
    !states.is_empty()
}

/// In format 2 and in format 1.
pub fn log_state_seeds(batch: &Bytes) -> Vec<Vec<u8>> {
    let mut batch = record::validate(batch, &Rules::unlimited()).expect("it is sound");
    let (mut state, mut segment) = (LogState::new(3), Segment::new(0, 50));
    state.sequencer.admit(&mut batch, Ok(()), 50).expect("it is the first");
    segment.extend(batch.header(), batch.size(), 50, 0);
    let old = vec![(0_i64, segment.end, 1000_i64, 50_i64, 50_i64, segment.index)];
    let old = (0_i64, 2_i64, &state.sequencer.epochs, &state.sequencer.producers, old);
    let old = postcard::to_stdvec(&old).expect("it has a known length");
    state.segments.push(segment);
    vec![state.encoded().into(), old]
}

pub fn checkpoint_seeds(batch: &Bytes) -> Vec<Vec<u8>> {
    let seal = |(state, version): (Vec<u8>, u8)| {
        let logs = imbl::OrdMap::unit(LogId::CATALOG, state.into());
        let mut sealed = Checkpoint { logs, ..Checkpoint::default() }.sealed().to_vec();
        sealed[ENVELOPE_START - 1] = version;
        sealed
    };
    log_state_seeds(batch).into_iter().zip([2, 1]).map(seal).collect()
}

/// The entries of an index file, whose last one the checkpoint knows.
pub fn index(bytes: &[u8]) -> bool {
    let mut entries = bytes.to_vec();
    entries.chunks_exact_mut(ENTRY_LEN).for_each(set_crc);
    let Some(last) = entries.as_chunks().0.last().map(Entry::decode) else { return false };
    Index::checked(Bytes::copy_from_slice(bytes), &last);
    let index = Index::checked([index::header(), entries].concat().into(), &last);
    let is_early = |entry: &Entry| entry.point.offset < last.point.offset;
    let (before, after) = index.expect("it has its last entry").around(is_early);
    assert!(before.is_some() || after.is_some());
    true
}

pub fn index_seeds() -> Vec<Vec<u8>> {
    let mut entries = Vec::new();
    for offset in 1..4 {
        let point = Point { offset, position: 100 * offset as u64 };
        Entry { point, max_timestamp_before: offset, arrival: offset }.encode(&mut entries);
    }
    vec![entries]
}

/// A batch whose CRC is zero is left damaged.
pub fn reseal_batches(bytes: &[u8]) -> Vec<u8> {
    let (mut sealed, mut at) = (bytes.to_vec(), 0);
    while let Some(header) = Header::parse(&bytes[at..]) {
        let size = header.size().filter(|size| header.crc() != 0 && at + size <= bytes.len());
        size.inspect(|size| record::seal(&mut sealed[at..at + size]));
        at += size.unwrap_or(1);
    }
    sealed
}

/// Every step of a scan moves on, and every batch that it yields is sound and in its place.
pub fn segment(file: &dyn File) -> bool {
    let (epochs, size) = (Epochs::new(0, 0), file.size().expect("the disk works"));
    let mut is_whole = true;
    for offset in [8, i64::MAX] {
        let mut scanner = Scanner::new(file, &epochs, Point::default(), size);
        loop {
            let from = scanner.at();
            match scanner.next_before(Point { position: size, offset }).expect("the disk works") {
                Step::Batch(header, batch) => {
                    assert!(record::crc_matches(batch) && header.base_offset() == from.offset)
                }
                Step::Damage(_) => is_whole = false,
                Step::End => break,
            }
            assert!((from.position + 1..=size).contains(&scanner.at().position));
        }
    }
    is_whole
}

pub fn segment_seeds(batch: &Bytes) -> Vec<Vec<u8>> {
    let mut batch = record::validate(batch, &Rules::unlimited()).expect("it is sound");
    let stamped = |offset| {
        batch.stamp(offset, 0);
        batch.parts().concat()
    };
    vec![[0, 2, 4, 6].map(stamped).concat()]
}

/// A name that is taken for a segment's or a log's is the one that would be given to it.
pub fn file_name(bytes: &[u8]) -> bool {
    let name = String::from_utf8_lossy(bytes);
    let segment = layout::parse_segment(&name).map(|id| layout::segment(LogId::CATALOG, id));
    let path = segment.or(layout::parse_log_dir(&name).map(layout::log_dir));
    assert!(path.as_ref().is_none_or(|path| path.ends_with(&*name)));
    path.is_some()
        | layout::parse_log_file(&name).is_some()
        | layout::parse_journal(&name).is_some()
}
