//! Walks the batches of a segment file, checks each, and finds its way past damage. It blocks.

use std::io::Result;
use std::ops::{Range, RangeInclusive};

use crc_fast::{CrcAlgorithm, Digest};

use super::{Epochs, Point};
use crate::disk::File;
use crate::record::{HEADER_LEN, Header, crc_matches};

const CHUNK_BYTES: usize = 256 << 10;
/// A batch that claims more than this is checked piece by piece before it is loaded, because a
/// damaged length must not decide how much memory we take.
const LOADED_UNCHECKED_MAX: usize = 2 << 20;
/// Where the part of a batch that its CRC covers begins.
const CRC_FROM: u64 = 21;

pub enum Step<'a> {
    Batch(Header<'a>, &'a [u8]),
    Damage(Range<Point>),
    End,
}

pub struct Scanner<'a> {
    file: &'a dyn File,
    epochs: &'a Epochs,
    at: Point,
    /// Nothing at or past this position is read.
    end: u64,
    buffer: Vec<u8>,
    buffered: Range<u64>,
}

impl<'a> Scanner<'a> {
    pub fn new(file: &'a dyn File, epochs: &'a Epochs, at: Point, end: u64) -> Scanner<'a> {
        Scanner { file, epochs, at, end, buffer: Vec::new(), buffered: 0..0 }
    }

    pub fn at(&self) -> Point {
        self.at
    }

    /// The next batch, or `None` at the end or at anything but the batch that belongs here.
    pub fn next_good(&mut self) -> Result<Option<(Header<'_>, &[u8])>> {
        let Some(batch) = self.check(self.at.position, self.at.offset..=self.at.offset)? else {
            return Ok(None);
        };
        self.take(batch).map(Some)
    }

    /// The next step towards `known`, a point up to which the segment is known to have been synced.
    pub fn next_before(&mut self, known: Point) -> Result<Step<'_>> {
        let from = self.at;
        if from.position >= known.position {
            return Ok(Step::End);
        }
        match self.check(from.position, from.offset..=from.offset)? {
            Some(batch) => self.take(batch).map(|(header, bytes)| Step::Batch(header, bytes)),
            None => {
                self.at = self.find_after_damage(known)?.unwrap_or(known);
                Ok(Step::Damage(from..self.at))
            }
        }
    }

    fn take(&mut self, batch: Range<Point>) -> Result<(Header<'_>, &[u8])> {
        self.at = batch.end;
        let size = (batch.end.position - batch.start.position) as usize;
        let bytes = self.load(batch.start.position, size)?;
        bytes
            .and_then(|bytes| Some((Header::parse(bytes)?, bytes)))
            .ok_or_else(|| std::io::Error::other("the file shrank while it was read"))
    }

    fn find_after_damage(&mut self, known: Point) -> Result<Option<Point>> {
        let damaged = self.at;
        let offsets = damaged.offset.saturating_add(1)..=known.offset.saturating_sub(1);
        // Most damage spares the length, and following it cannot be misled by a record's contents.
        let stated = self.load(damaged.position, HEADER_LEN)?.and_then(Header::parse);
        if let Some(size) = stated.and_then(Header::size)
            && let Some(next) = self.check(damaged.position + size as u64, offsets.clone())?
            && next.end.position <= known.position
            && self.is_only_damaged(damaged.position, size, next.start.offset - damaged.offset)?
        {
            return Ok(Some(next.start));
        }
        let stored = known.position.min(self.file.size()?);
        for position in damaged.position + HEADER_LEN as u64..stored {
            // A record may hold a batch as its value, so a candidate must also lead on.
            let Some(batch) = self.check(position, offsets.clone())? else { continue };
            let following = self.load(batch.end.position, HEADER_LEN)?.and_then(Header::parse);
            if following.is_some_and(|next| next.base_offset() == batch.end.offset)
                || batch.end.position == known.position
            {
                return Ok(Some(batch.start));
            }
        }
        Ok(None)
    }

    /// A damaged length can land on a later batch by chance, and would hide the good ones between.
    fn is_only_damaged(&mut self, position: u64, size: usize, offsets: i64) -> Result<bool> {
        let header = self.load(position, size.min(HEADER_LEN))?.and_then(Header::parse);
        Ok(header.is_some_and(|header| {
            let counts = [header.last_offset_delta().wrapping_add(1), header.record_count()];
            counts.map(i64::from).contains(&offsets)
        }))
    }

    /// The extent of the batch at `position`, if it is sound and starts at one of `offsets`.
    fn check(
        &mut self,
        position: u64,
        offsets: RangeInclusive<i64>,
    ) -> Result<Option<Range<Point>>> {
        let epochs = self.epochs;
        let Some(header) = self.load(position, HEADER_LEN)?.and_then(Header::parse) else {
            return Ok(None);
        };
        let (offset, next_offset, crc) = (header.base_offset(), header.next_offset(), header.crc());
        let placed = offsets.contains(&offset) && epochs.allows(offset, header.leader_epoch());
        let Some(size) = header.size().filter(|_| placed && next_offset > offset) else {
            return Ok(None);
        };
        let end = Point { position: position + size as u64, offset: next_offset };
        let sound = end.position <= self.end
            && (size <= LOADED_UNCHECKED_MAX
                || self.crc_of(position + CRC_FROM..end.position)? == Some(crc))
            && self.load(position, size)?.is_some_and(crc_matches);
        Ok(sound.then_some(Point { position, offset }..end))
    }

    fn crc_of(&mut self, range: Range<u64>) -> Result<Option<u32>> {
        let mut digest = Digest::new(CrcAlgorithm::Crc32Iscsi);
        for position in range.clone().step_by(CHUNK_BYTES) {
            let length = CHUNK_BYTES.min((range.end - position) as usize);
            let Some(chunk) = self.load(position, length)? else { return Ok(None) };
            digest.update(chunk);
        }
        Ok(Some(digest.finalize() as u32))
    }

    fn load(&mut self, position: u64, length: usize) -> Result<Option<&[u8]>> {
        let end = position + length as u64;
        if end > self.end {
            return Ok(None);
        }
        if position < self.buffered.start || end > self.buffered.end {
            // Reading further and further ahead serves short and long scans alike.
            let ahead = (self.buffer.len() * 2).clamp(CHUNK_BYTES / 8, CHUNK_BYTES);
            let wanted = (length + HEADER_LEN).max(ahead).min((self.end - position) as usize);
            self.buffer.resize(self.buffer.len().max(wanted), 0);
            let (read, _) = self.file.read_around_faults(&mut self.buffer[..wanted], position)?;
            self.buffered = position..position + read as u64;
        }
        let from = (position - self.buffered.start) as usize;
        Ok((end <= self.buffered.end).then(|| &self.buffer[from..from + length]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::disk::sim::{Image, SimulatedDisk};
    use crate::disk::{FileSystem, Open};

    /// No CRC covers a base offset, so damage can make it anything.
    #[test]
    fn damage_after_the_last_possible_offset_ends_the_scan() {
        let disk = SimulatedDisk::new(Image::default(), 0);
        let (file, epochs) = (disk.open("log".as_ref(), Open::Create).unwrap(), Epochs::new(0, 0));
        file.write_at(&[vec![7; 100].into()], 0).unwrap();
        let [from, end] = [0, 100].map(|position| Point { position, offset: i64::MAX });
        let mut scanner = Scanner::new(&*file, &epochs, from, end.position);
        assert!(
            matches!(scanner.next_before(end), Ok(Step::Damage(range)) if range == (from..end))
        );
    }
}
