//! Lays out a data directory from the logs of a backup. Everything here blocks.

use std::io;
use std::path::PathBuf;

use bytes::Bytes;
use uuid::Uuid;

use super::checkpoint::{self, Checkpoint};
use super::index::ENTRY_LEN;
use super::{Epochs, LogId, LogState, Segment, Sequencer, StartError, Timeline, layout};
use crate::disk::{FileSystem, Open};
use crate::record::{self, Builder, Codec, Rules};

/// While a directory has this file, no broker starts on it.
pub const RESTORING: &str = "restoring";

impl Segment {
    /// Its own and its index's, within a data directory.
    pub fn paths(&self, log: LogId) -> [PathBuf; 2] {
        [layout::segment(log, self.id()), layout::index(log, self.id())]
    }

    /// The file may have entries for later batches too, or fewer if it was rebuilt.
    pub fn index_bytes(&self) -> u64 {
        let count = u64::from(self.index.count);
        (count + count.min(1)) * ENTRY_LEN as u64
    }
}

impl LogState {
    /// Leaves out the segments that are only waiting to be removed.
    pub fn drop_retired(&mut self) {
        let sealed = &self.segments[..self.segments.len().saturating_sub(1)];
        let retired = sealed.partition_point(|old| old.end.offset <= self.sequencer.start_offset);
        self.segments.drain(..retired);
    }

    /// The log as if all its records had been deleted, and nothing were known of its past.
    pub fn without_records(&self, now_ms: i64) -> LogState {
        let (epoch, end) = (self.sequencer.epochs.current(), self.sequencer.next_offset);
        let sequencer = Sequencer {
            start_offset: end,
            next_offset: end,
            epochs: Epochs::new(epoch, end),
            ..Sequencer::new(epoch)
        };
        let segments = Vec::from_iter((end > 0).then(|| Segment::new(end, now_ms)));
        LogState { sequencer, segments, ..LogState::new(epoch) }
    }

    /// Adds records to a state log that no broker is using, in a segment that is not yet synced.
    pub fn add_records(
        &mut self,
        (fs, log): (&dyn FileSystem, LogId),
        records: &[Vec<u8>],
        wall_ms: i64,
    ) -> io::Result<()> {
        const BATCH_RECORDS: usize = 256;
        let arrival = self.segments.last().map_or(0, |last| last.last_arrival);
        let (mut segment, mut bytes) = (Segment::new(self.sequencer.next_offset, arrival), vec![]);
        for values in records.chunks(BATCH_RECORDS) {
            let mut builder = Builder::new(Codec::None);
            values.iter().for_each(|value| builder.push(wall_ms, None, Some(value), &[]));
            let checked = record::validate(&builder.finish(), &Rules::unlimited());
            let mut batch = checked.map_err(io::Error::other)?;
            self.sequencer.admit(&mut batch, Ok(()), arrival).map_err(io::Error::other)?;
            segment.extend(batch.header(), batch.size(), arrival, u64::MAX);
            bytes.extend(batch.parts().concat());
        }
        if !segment.is_empty() {
            fs.create_dir(&layout::log_dir(log))?;
            let file = fs.open(&layout::segment(log, segment.id()), Open::Create)?;
            file.write_at(&[bytes.into()], 0)?;
            self.segments.pop_if(|last| last.is_empty());
            self.segments.push(segment);
        }
        Ok(())
    }
}

/// Makes the directory that of a broker which has stopped in good order with these logs.
pub fn write_stopped(
    fs: &dyn FileSystem,
    (node_id, disk_id): (Uuid, Uuid),
    (first_epoch, timeline): (i32, &Timeline),
    logs: impl Iterator<Item = (LogId, Bytes)>,
) -> Result<(), StartError> {
    let checkpoint = Checkpoint {
        node_id,
        disk_id,
        clean: true,
        first_epoch,
        logs: logs.collect(),
        timeline: Some(timeline.clone()),
        ..Checkpoint::default()
    };
    [layout::logs(), layout::journals()].into_iter().try_for_each(|dir| fs.create_dir(dir))?;
    Ok(checkpoint::load(fs)?.twins.write(fs, checkpoint.sealed()).flatten()?)
}

pub(super) fn check_restored(fs: &dyn FileSystem) -> Result<(), StartError> {
    match fs.list_if_found(layout::root())?.iter().any(|name| name == RESTORING) {
        true => Err(StartError::Restoring),
        false => Ok(()),
    }
}
