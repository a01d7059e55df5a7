//! The changes that a repair makes.
//!
//! A power cut at any step is safe: what is set aside and a new revision are durable before a
//! checkpoint lists the revision, and the old one goes only after that.

use std::io;
use std::ops::Range;
use std::path::Path;

use super::stored::{Part, Stored};
use crate::disk::{Open, if_found};
use crate::log::recovery::set_aside_path;
use crate::log::segment::end_with_original;
use crate::log::{
    LogId, Point, Segment, SegmentId, SegmentView, SegmentWriter, Store, Update, index, layout,
};
use crate::record::{self, NO_TIMESTAMP, Verdict};

const COPY_BYTES: u64 = 1 << 20;
/// Old revisions are let go once this much has been written, which bounds the space that is needed.
const UNCOMMITTED_BYTES_MAX: u64 = 64 << 20;

/// Makes all that has been done durable.
pub fn sync(store: &Store) -> io::Result<()> {
    commit(store, Update::default())
}

fn commit(store: &Store, update: Update) -> io::Result<()> {
    store.save(update, &[], false)
}

/// A name in `set-aside/` that tells where in `logs/` something came from.
fn flat_name(path: &Path) -> String {
    path.strip_prefix(layout::logs()).unwrap_or(path).to_string_lossy().replace('/', "-")
}

/// Returns where the copy is, unless the file holds none of the range.
pub fn copy_aside(stored: &Stored, range: &Range<Point>) -> io::Result<Option<String>> {
    let (start, end) = (range.start.position, range.end.position.min(stored.size));
    let Some(source) = stored.file.as_ref().filter(|_| start < end) else { return Ok(None) };
    let held = match (range.start.offset, range.end.offset - 1) {
        (first, last) if first <= last => format!("offsets-{first}-to-{last}"),
        _ => "trailing".into(),
    };
    let name = format!("{}-{held}.log", flat_name(&stored.path().with_extension("")));
    let path = set_aside_path(stored.store, &name)?;
    let copy = stored.store.fs.open(&path, Open::Create)?;
    for position in (start..end).step_by(COPY_BYTES as usize) {
        let (bytes, _) = source.read_range(position..end.min(position + COPY_BYTES))?;
        copy.write_at(&[bytes], position - start)?;
    }
    Ok(Some(stored.store.describe(&path)))
}

pub fn move_aside(store: &Store, path: &Path) -> io::Result<String> {
    let target = set_aside_path(store, &flat_name(path))?;
    store.fs.rename(path, &target)?;
    Ok(store.describe(&target))
}

/// Returns a pattern for the new names of its files, if it had any.
pub fn move_log_aside(store: &Store, log: LogId) -> io::Result<Option<String>> {
    let (dir, names) = (layout::log_dir(log), store.list(log)?);
    names.iter().try_for_each(|name| move_aside(store, &dir.join(name)).map(drop))?;
    commit(store, Update { removed: vec![log], ..Update::default() })?;
    if_found(store.fs.remove_dir_all(&dir))?;
    let pattern = set_aside_path(store, &format!("{log}-*"))?;
    Ok((!names.is_empty()).then(|| store.describe(&pattern)))
}

/// For a segment whose batches are all sound. Trailing bytes must have been copied aside.
pub fn mend(stored: &Stored, cut: bool, rebuild_index: bool) -> io::Result<()> {
    let Stored { store, log, segment, sequencer, file: Some(file), .. } = stored else {
        return Ok(());
    };
    if cut {
        sync(store)?;
        file.set_size(segment.end.position)?;
    }
    if rebuild_index {
        let view = SegmentView::new(*log, Segment::clone(segment), sequencer.epochs.clone());
        index::rebuild(store, &view, &**file)?;
        if !stored.walk(|_, _| Ok(()))? {
            return Err(io::Error::other("an index cannot be written; is the disk full?"));
        }
    }
    Ok(())
}

/// A new revision of a damaged segment. One that is not finished is removed.
pub struct Rewrite<'a> {
    stored: &'a Stored<'a>,
    writer: Option<SegmentWriter>,
    id: SegmentId,
}

impl<'a> Rewrite<'a> {
    pub fn begin(stored: &'a Stored) -> io::Result<Rewrite<'a>> {
        let Stored { store, log, segment, sequencer, .. } = *stored;
        store.fs.create_dir(&layout::log_dir(log))?;
        let writer = SegmentWriter::create(store, log, segment, sequencer.epochs.clone())?;
        Ok(Rewrite { stored, id: writer.id(), writer: Some(writer) })
    }

    pub fn take(&mut self, part: Part) -> io::Result<()> {
        let Stored { store, sequencer, .. } = *self.stored;
        let writer = self.writer.as_mut().expect("it is not finished");
        let (offsets, arrival) = match part {
            Part::Batch(batch, arrival) => return writer.push(store, batch, arrival),
            Part::Damage(range, arrival) => (range.start.offset..range.end.offset, arrival),
        };
        // Without its marker, a consumer would drop the producer's later transactions too.
        let aborted = sequencer.transactions.aborted(offsets.clone());
        for lost in aborted.filter(|aborted| offsets.contains(&aborted.marker_offset)) {
            // The producer's epoch is not kept, and no consumer reads it.
            let mut marker = record::marker(lost.producer_id, 0, Verdict::Abort, NO_TIMESTAMP);
            marker.stamp(lost.marker_offset, sequencer.epochs.at(lost.marker_offset).unwrap_or(0));
            writer.cover(store, lost.marker_offset, false, arrival)?;
            writer.push(store, &marker.parts().concat(), arrival)?;
        }
        // A widened neighbour would claim sequence numbers that it never had.
        writer.cover(store, offsets.end, false, arrival)
    }

    pub fn finish(mut self) -> io::Result<Segment> {
        let writer = self.writer.take().expect("it is not finished");
        writer.finish(self.stored.store, self.stored.segment)
    }
}

impl Drop for Rewrite<'_> {
    fn drop(&mut self) {
        let Stored { store, log, .. } = *self.stored;
        // It would hold on to the space that it may have failed for. A finished one has no draft.
        let _ = store.fs.remove_file(&layout::draft(log, self.id));
    }
}

/// A log's new revisions that no checkpoint lists yet.
pub struct Rewritten<'a> {
    store: &'a Store,
    log: LogId,
    segments: Vec<Segment>,
    bytes: u64,
}

impl<'a> Rewritten<'a> {
    pub fn new(store: &'a Store, log: LogId) -> Rewritten<'a> {
        Rewritten { store, log, segments: Vec::new(), bytes: 0 }
    }

    pub fn add(&mut self, segment: Segment) -> io::Result<()> {
        self.bytes += segment.end.position;
        self.segments.push(segment);
        if self.bytes > UNCOMMITTED_BYTES_MAX { self.commit() } else { Ok(()) }
    }

    pub fn commit(&mut self) -> io::Result<()> {
        if self.segments.is_empty() {
            return Ok(());
        }
        let mut state = self.store.log_state(self.log);
        for new in self.segments.drain(..) {
            let place = state.segments.partition_point(|old| old.base_offset < new.base_offset);
            state.segments[place] = new;
        }
        end_with_original(&mut state.segments, self.store.clock.now_ms());
        self.bytes = 0;
        commit(
            self.store,
            Update { logs: vec![(self.log, state.encoded())], ..Update::default() },
        )?;
        self.store.sweep(&[self.log])
    }
}
