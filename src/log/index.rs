//! A segment's sparse index file. The checkpoint says how it must end; one that does not is rebuilt
//! from the segment. Everything here blocks.

use std::io::Result;

use bytes::{Buf, BufMut, Bytes};
use serde::{Deserialize, Serialize};

use super::scan::{Scanner, Step};
use super::segment::Segment;
use super::{LogId, Point, SegmentId, SegmentView, Store, envelope, layout};
use crate::disk::{File, Open, if_found};
use crate::record::crc32c;

const KIND: &envelope::Kind = b"weirindx";
/// The header takes the room of one entry.
pub(super) const ENTRY_LEN: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub point: Point,
    /// The latest record time before this point, which never falls however records are stamped.
    pub max_timestamp_before: i64,
    pub arrival: i64,
}

/// With a count of zero there is no file, and `last` is the start of the segment.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct IndexEnd {
    pub count: u32,
    pub last: Entry,
}

impl Entry {
    pub(super) fn encode(&self, out: &mut Vec<u8>) {
        let start = out.len();
        out.put_i64(self.point.offset);
        out.put_u32(self.point.position as u32);
        out.put_i64(self.max_timestamp_before);
        out.put_i64(self.arrival);
        out.put_u32(crc32c(&out[start..]));
    }

    pub(super) fn decode(stored: &[u8; ENTRY_LEN]) -> Entry {
        let mut fields = &stored[..];
        let point = Point { offset: fields.get_i64(), position: fields.get_u32().into() };
        Entry { point, max_timestamp_before: fields.get_i64(), arrival: fields.get_i64() }
    }

    fn is_sound(stored: &[u8; ENTRY_LEN]) -> bool {
        let (fields, crc) = stored.split_at(ENTRY_LEN - 4);
        crc32c(fields).to_be_bytes() == crc
    }
}

/// Checked entries, usually in a mapped file.
#[derive(Clone, Default)]
pub struct Index(Bytes);

impl Index {
    /// The entries of `file` up to `last`, if all are sound. A crash may leave others after it.
    pub fn checked(file: Bytes, last: &Entry) -> Option<Index> {
        envelope::open::<()>(KIND, &file).ok()?;
        let entries = file.get(ENTRY_LEN..)?.as_chunks::<ENTRY_LEN>().0;
        let mut sound = entries.iter().take_while(|stored| Entry::is_sound(stored));
        let count = sound.position(|stored| Entry::decode(stored) == *last)? + 1;
        Some(Index(file.slice(ENTRY_LEN..(count + 1) * ENTRY_LEN)))
    }

    /// The last entry that is `early`, and the first that is not.
    pub fn around(&self, early: impl Fn(&Entry) -> bool) -> (Option<Entry>, Option<Entry>) {
        let entries = self.0.as_chunks::<ENTRY_LEN>().0;
        let split = entries.partition_point(|stored| early(&Entry::decode(stored)));
        (entries[..split].last().map(Entry::decode), entries.get(split).map(Entry::decode))
    }
}

pub(super) fn header() -> Vec<u8> {
    let mut header = envelope::seal(KIND, &());
    header.resize(ENTRY_LEN, 0);
    header
}

pub struct IndexAppend {
    pub log: LogId,
    pub(super) segment: SegmentId,
    pub(super) after: IndexEnd,
    pub(super) entries: Vec<Entry>,
}

impl IndexAppend {
    pub(super) fn after(log: LogId, segment: &Segment) -> IndexAppend {
        IndexAppend { log, segment: segment.id(), after: segment.index, entries: Vec::new() }
    }

    /// Returns the file, which is not yet synced. One that does not end as it should is left for
    /// its next reader to rebuild.
    pub fn write(&self, store: &Store) -> Result<Option<std::sync::Arc<dyn File>>> {
        let path = layout::index(self.log, self.segment);
        let count = self.after.count as usize;
        let how = if count == 0 { Open::Create } else { Open::Existing };
        let Some(file) = if_found(store.fs.open(&path, how))? else { return Ok(None) };
        let mut position = (count * ENTRY_LEN) as u64;
        // The write starts by repeating the last entry, or with the header if there is none.
        let mut bytes = header();
        if count > 0 {
            bytes.clear();
            self.after.last.encode(&mut bytes);
            // A rebuilt index may have fewer entries, and then ends with the last.
            let holds_last = |&at: &u64| {
                file.read_range(at..at + ENTRY_LEN as u64).is_ok_and(|(found, _)| found == bytes)
            };
            match [position, file.size()?.saturating_sub(ENTRY_LEN as u64)]
                .into_iter()
                .find(holds_last)
            {
                Some(found) => position = found,
                None => return Ok(None),
            }
        }
        self.entries.iter().for_each(|entry| entry.encode(&mut bytes));
        file.write_at(&[bytes.into()], position)?;
        Ok(Some(file))
    }
}

/// Makes the stored part of a view's index anew. Arrival times fall back on the segment's last.
pub fn rebuild(store: &Store, view: &SegmentView, segment_file: &dyn File) -> Result<Index> {
    let (known, last) = (&view.segment, view.segment.index.last);
    let mut rebuilt = Segment::new(known.base_offset, known.last_arrival);
    let mut scanner = Scanner::new(segment_file, &view.epochs, known.start(), last.point.position);
    let mut bytes = header();
    loop {
        match scanner.next_before(last.point)? {
            Step::Batch(header, batch) => {
                let interval = store.tuning.index_interval;
                let entry = rebuilt.extend(header, batch.len(), known.last_arrival, interval);
                entry.inspect(|entry| entry.encode(&mut bytes));
            }
            Step::Damage(skipped) => rebuilt.end = skipped.end,
            Step::End => break,
        }
    }
    last.encode(&mut bytes);
    let bytes = Bytes::from(bytes);
    // It is checked whenever it is loaded, so it needs no sync, and a full disk only costs time.
    let _ = replace(store, &layout::index(view.log, known.id()), &bytes);
    Ok(Index(bytes.slice(ENTRY_LEN..)))
}

/// Returns the file, which is not yet synced.
pub fn replace(
    store: &Store,
    path: &std::path::Path,
    bytes: &Bytes,
) -> Result<std::sync::Arc<dyn File>> {
    let draft = path.with_extension("draft");
    let file = store.fs.open(&draft, Open::Create)?;
    file.write_at(std::slice::from_ref(bytes), 0)?;
    file.set_size(bytes.len() as u64)?;
    store.fs.rename(&draft, path).map(|()| file)
}
