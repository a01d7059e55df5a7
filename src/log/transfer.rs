//! Copies a settled segment to another disk. Each step blocks, and touches only one of the two, so
//! that a stall is never blamed on the other.

use std::io;
use std::sync::Arc;

use bytes::Bytes;

use super::{LogId, Segment, Store, index, layout};
use crate::disk::{File, Open, block_floor, if_found, write_padded};

pub struct Transfer {
    log: LogId,
    pub segment: Segment,
    /// The target has the start of it, and is added to in place.
    resumes: bool,
    position: u64,
    file: Option<Arc<dyn File>>,
}

pub struct Load {
    pub bytes: Bytes,
    /// With the last: the index, unless the source has lost it.
    index: Option<Bytes>,
}

impl Transfer {
    /// `held` is what the target has, none of which may have diverged from the source.
    pub fn new(log: LogId, segment: Segment, held: &[Segment]) -> Transfer {
        let same = segment.id().find_in(held).map(|same| same.end.position);
        let start = same.filter(|&size| size > 0 && size <= segment.end.position);
        Transfer {
            log,
            segment,
            resumes: start.is_some(),
            position: block_floor(start.unwrap_or(0)),
            file: None,
        }
    }

    /// Whether `held` has the very same segment.
    pub fn is_needless(segment: &Segment, held: &[Segment]) -> bool {
        segment.id().find_in(held).is_some_and(|same| same.end == segment.end)
    }

    pub fn position(&self) -> u64 {
        self.position
    }

    /// Damage is copied as it is, but a disk that cannot read is an error: it may be failing just now.
    pub fn read(&self, source: &Store) -> io::Result<Load> {
        let (id, size) = (self.segment.id(), self.segment.end.position);
        let end = size.min(block_floor(self.position + source.tuning.transfer_step_bytes));
        let mut bytes = vec![0; (end - self.position) as usize];
        if !bytes.is_empty() {
            source
                .open_segment((self.log, id), Open::Existing)?
                .cached
                .read_at(&mut bytes, self.position)?;
        }
        let index = match end == size && self.segment.index.count > 0 {
            true => if_found(source.fs.open(&layout::index(self.log, id), Open::Existing))?,
            false => None,
        };
        let index = index.map(|file| file.read_range(0..file.size()?)).transpose()?;
        Ok(Load { bytes: bytes.into(), index: index.map(|(bytes, _)| bytes) })
    }

    /// Returns whether the segment is now whole. With `sync`, it is then durable too.
    pub fn write(&mut self, target: &Store, load: Load, sync: bool) -> io::Result<bool> {
        let (log, id) = (self.log, self.segment.id());
        let file = match &self.file {
            Some(file) => file,
            None => {
                target.fs.create_dir(&layout::log_dir(log))?;
                let path =
                    if self.resumes { layout::segment(log, id) } else { layout::draft(log, id) };
                self.file.insert(target.fs.open(&path, Open::Direct)?)
            }
        };
        write_padded(&**file, &load.bytes, self.position)?;
        self.position += load.bytes.len() as u64;
        if self.position < self.segment.end.position {
            return Ok(false);
        }
        file.set_size(self.position)?;
        let index = load
            .index
            .map(|bytes| index::replace(target, &layout::index(log, id), &bytes))
            .transpose()?;
        target.files.close_one((log, id));
        if sync {
            target.sync_segment(&**file, index.as_deref())?;
        }
        if !self.resumes {
            target.fs.rename(&layout::draft(log, id), &layout::segment(log, id))?;
        }
        if sync {
            target.sync_names(log)?;
        }
        Ok(true)
    }
}
