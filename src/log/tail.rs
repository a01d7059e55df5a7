//! The newest bytes of a segment, in memory: the source of journal rounds, of segment writes, and
//! of reads at the end of the log. It holds whole batches.

use std::collections::VecDeque;
use std::ops::Range;

use bytes::Bytes;

use super::{Limit, Point};
use crate::disk::{Page, block_floor};

const PAGE_BYTES_MAX: usize = 64 << 10;

pub struct Tail {
    start: Point,
    /// The end of each batch.
    ends: VecDeque<Point>,
    /// Each page with its position in the segment, which is a multiple of the block size.
    pages: VecDeque<(u64, Page)>,
    page_bytes: usize,
}

impl Tail {
    pub fn new(start: Point) -> Tail {
        Tail { start, ends: VecDeque::new(), pages: VecDeque::new(), page_bytes: 0 }
    }

    pub fn start(&self) -> Point {
        self.start
    }

    pub fn end(&self) -> Point {
        self.ends.back().copied().unwrap_or(self.start)
    }

    pub fn is_empty(&self) -> bool {
        self.ends.is_empty()
    }

    pub fn held_bytes(&self) -> usize {
        self.page_bytes + self.ends.len() * size_of::<Point>()
    }

    pub fn push(&mut self, parts: [&[u8]; 2], next_offset: i64) {
        let mut position = self.end().position;
        let end = position + (parts[0].len() + parts[1].len()) as u64;
        for mut part in parts {
            while !part.is_empty() {
                let rest = self.page_with_room(position, end).push(part);
                position += (part.len() - rest.len()) as u64;
                part = rest;
            }
        }
        self.ends.push_back(Point { position, offset: next_offset });
    }

    fn page_with_room(&mut self, position: u64, batch_end: u64) -> &mut Page {
        if self.pages.back().is_none_or(|(_, page)| page.room() == 0) {
            // Pages grow with the tail, so that a quiet log wastes little and a busy one has few.
            let origin = block_floor(position);
            let wanted = ((batch_end - origin) as usize).max(self.page_bytes / 4);
            let mut page = Page::new(wanted.min(PAGE_BYTES_MAX));
            page.pad_to((position - origin) as usize);
            self.page_bytes += page.capacity();
            self.pages.push_back((origin, page));
        }
        &mut self.pages.back_mut().expect("a page was just ensured").1
    }

    /// The last boundary that is not after `offset`, or else the start.
    pub fn boundary(&self, offset: i64) -> Point {
        match self.end() {
            end if end.offset <= offset => end,
            _ => self.point(self.ends.partition_point(|end| end.offset <= offset)),
        }
    }

    fn point(&self, batches: usize) -> Point {
        batches.checked_sub(1).map_or(self.start, |last| self.ends[last])
    }

    /// The batches from the one that holds `offset`, below `high_watermark` and within `limit`.
    pub fn select(&self, offset: i64, high_watermark: i64, limit: Limit) -> Range<Point> {
        let first = self.ends.partition_point(|end| end.offset <= offset);
        let from = self.point(first);
        let readable = self.ends.partition_point(|end| end.offset <= high_watermark);
        let fitting = self.ends.partition_point(|end| end.position <= from.position + limit.bytes);
        let wanted = fitting.max(first + usize::from(limit.first_batch_whole));
        from..self.point(wanted.min(readable).max(first))
    }

    fn overlap(&self, range: Range<u64>) -> impl Iterator<Item = (&Page, Range<usize>)> {
        let first = self.pages.partition_point(|&(origin, _)| origin <= range.start);
        let pages = self.pages.range(first.saturating_sub(1)..);
        pages.map_while(move |(origin, page)| {
            let from = range.start.saturating_sub(*origin) as usize;
            let to = (range.end.saturating_sub(*origin) as usize).min(page.capacity());
            (from < to).then_some((page, from..to))
        })
    }

    pub fn slices(&self, range: Range<u64>) -> impl Iterator<Item = &[u8]> {
        self.overlap(range).map(|(page, part)| &page.bytes()[part])
    }

    /// The bytes without a copy. If `range` is aligned to blocks, so is each part in memory.
    pub fn share(&self, range: Range<u64>) -> impl Iterator<Item = Bytes> {
        self.overlap(range).map(|(page, part)| page.share(part))
    }

    /// Drops the batches that end at or before `limit`, in both position and offset.
    pub fn release(&mut self, limit: Point) {
        let droppable = |end: &Point| end.position <= limit.position && end.offset <= limit.offset;
        let batches = self.ends.partition_point(droppable);
        self.start = self.point(batches);
        self.ends.drain(..batches);
        if self.ends.is_empty() {
            *self = Tail::new(self.start);
        }
        while let Some((origin, page)) = self.pages.front()
            && origin + page.capacity() as u64 <= self.start.position
        {
            self.page_bytes -= page.capacity();
            self.pages.pop_front();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::disk::BLOCK;

    #[test]
    fn a_tail_agrees_with_a_plain_vector() {
        for seed in 0..40 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut file = vec![0; rng.usize(..9000)];
            let mut tail = Tail::new(Point { position: file.len() as u64, offset: 0 });
            for offset in 1..60 {
                let size = [rng.usize(2..300), rng.usize(2..90_000), BLOCK][rng.usize(..3)];
                let batch: Vec<_> = std::iter::repeat_with(|| rng.u8(..)).take(size).collect();
                tail.push([&batch[..1], &batch[1..]], offset);
                file.extend(batch);
                let limit = Limit { bytes: rng.u64(..200_000), first_batch_whole: true };
                let chosen = tail.select(rng.i64(tail.start().offset..offset), offset, limit);
                let range = chosen.start.position..chosen.end.position;
                let batches = chosen.end.offset - chosen.start.offset;
                assert!(batches == 1 || (batches > 1 && range.end - range.start <= limit.bytes));
                let expected = &file[range.start as usize..range.end as usize];
                assert!(tail.share(range).collect::<Vec<_>>().concat() == expected, "seed {seed}");
                tail.release(Point { position: rng.u64(..=file.len() as u64), offset });
            }
            tail.release(tail.end());
            assert_eq!(tail.held_bytes(), 0);
        }
    }
}
