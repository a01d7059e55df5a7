//! What is done to stored copies of a log that no shard is writing to. Everything here blocks.
//!
//! Copies that are in sync have the same segments, byte for byte, and the same leader epochs.

use std::io;

use super::{
    Epochs, LogId, LogState, Segment, SegmentView, SegmentWriter, Store, Transfer, Update,
};
use crate::stats::{Counter, Stats};

impl Store {
    /// Changes what the checkpoint says of each log, and makes that durable.
    pub fn edit_logs(
        &self,
        logs: &[LogId],
        mut edit: impl FnMut(LogId, &mut LogState) -> io::Result<()>,
    ) -> io::Result<()> {
        let (mut edited, mut growth) = (Vec::new(), 0);
        for &log in logs {
            let mut state = self.log_state(log);
            growth -= state.size_bytes() as i64;
            edit(log, &mut state)?;
            growth += state.size_bytes() as i64;
            edited.push((log, state.encoded()));
        }
        if edited.is_empty() {
            return Ok(());
        }
        self.budget.note_stored(growth);
        self.write_checkpoint(&mut self.twins.lock(), |checkpoint| checkpoint.logs.extend(edited))
    }

    /// Readies copies for catching up. Each comes with the log's epochs and end, and keeps only the
    /// segments that agree with those; without them, it keeps none.
    pub fn begin_joining(&self, logs: &[(LogId, Option<(Epochs, i64)>)]) -> io::Result<()> {
        let (ids, mut leaders) = (Vec::from_iter(logs.iter().map(|&(log, _)| log)), logs.iter());
        self.edit_logs(&ids, |_, state| {
            let leader = leaders.next().and_then(|(_, leader)| leader.as_ref());
            let agreed = leader
                .map_or(0, |(epochs, end)| epochs.agreed_until(&state.sequencer.epochs).min(*end));
            state.segments.retain(|segment| !segment.is_empty() && segment.end.offset <= agreed);
            state.standing.joining = true;
            Ok(())
        })?;
        ids.iter().try_for_each(|&log| self.keep_only_listed(log))?;
        // A later segment may take the name of one that has gone.
        self.sync_all()
    }

    /// Makes copies that are not in sync fit to lead. What they lack is lost, and readers pass over that.
    pub fn elect(&self, logs: &[LogId], least_epoch: i32) -> io::Result<()> {
        logs.iter().try_for_each(|&log| self.keep_only_listed(log))?;
        self.sync_all()?;
        self.edit_logs(logs, |log, LogState { sequencer, segments, standing, .. }| {
            let (now_ms, mut whole) = (self.clock.now_ms(), Vec::<Segment>::new());
            for segment in segments.drain(..).filter(|segment| !segment.is_empty()) {
                if let Some(end) = whole
                    .last()
                    .map(|last| last.end.offset)
                    .filter(|&end| end < segment.base_offset)
                {
                    let mut hole = Segment::new(end, segment.first_arrival);
                    hole.end.offset = segment.base_offset;
                    whole.push(
                        SegmentWriter::create(self, log, &hole, sequencer.epochs.clone())?
                            .finish(self, &hole)?,
                    );
                }
                whole.push(segment);
            }
            let end = whole.last().map_or(sequencer.next_offset, |last| last.end.offset);
            if end < sequencer.next_offset {
                sequencer.cut_at(end);
            }
            sequencer.start_offset = whole
                .first()
                .map_or(end, |first| first.base_offset.max(sequencer.start_offset))
                .min(end);
            sequencer.epochs.raise_to(least_epoch, end);
            (*segments, standing.joining) = (whole, false);
            segments.push(Segment::new(end, now_ms));
            Ok(())
        })
    }

    /// Makes this disk's copies the same as others, of which each is the start, or an earlier state.
    /// Returns those for which that failed.
    pub fn equalise(&self, logs: &[(LogId, &Store)]) -> io::Result<Vec<(LogId, io::Error)>> {
        let (mut update, mut failed, mut growth) = (Update::default(), Vec::new(), 0);
        for &(log, source) in logs {
            let (theirs, ours) = (source.log_state(log), self.log_state(log));
            let missing = theirs
                .segments
                .iter()
                .filter(|segment| !Transfer::is_needless(segment, &ours.segments));
            let copied = missing.filter(|segment| !segment.is_empty()).try_for_each(|segment| {
                let mut transfer = Transfer::new(log, segment.clone(), &ours.segments);
                while !transfer.write(self, transfer.read(source)?, false)? {}
                Ok(())
            });
            let own = |segment: &Segment| {
                // Recovery indexes each copy by itself.
                let own = segment.id().find_in(&ours.segments);
                own.filter(|own| own.end == segment.end).unwrap_or(segment).clone()
            };
            let equal = LogState {
                segments: theirs.segments.iter().map(own).collect(),
                standing: ours.standing,
                ..theirs
            };
            match copied {
                Ok(()) => {
                    growth += equal.size_bytes() as i64 - ours.size_bytes() as i64;
                    update.logs.push((log, equal.encoded()));
                }
                Err(error) => failed.push((log, error)),
            }
        }
        if !update.logs.is_empty() {
            let changed = Vec::from_iter(update.logs.iter().map(|&(log, _)| log));
            self.save(update, &[], false)?;
            self.budget.note_stored(growth);
            changed.into_iter().try_for_each(|log| self.keep_only_listed(log))?;
            self.sync_all()?;
        }
        Ok(failed)
    }

    /// Mends what damage the copies on `others` can, before a start reads a state log.
    pub fn mend_from(&self, log: LogId, others: &[&Store], stats: &Stats) -> io::Result<()> {
        let LogState { sequencer, segments, .. } = self.log_state(log);
        for segment in segments {
            let view = SegmentView::new(log, segment, sequencer.epochs.clone());
            let std::ops::Range { start: mut at, end } = view.span();
            while at.position < end.position {
                let mut damage;
                (at, damage) = view.scrub(self, stats, at)?;
                while let Some(range) =
                    damage.take().filter(|range| range.start.position < range.end.position)
                {
                    if let Some((bytes, reached)) = others
                        .iter()
                        .find_map(|other| view.sound_bytes(other, range.clone()).ok()?)
                    {
                        stats.add(Counter::MendedBytes, bytes.len() as u64);
                        view.mend(self, range.start.position, bytes)?;
                        damage = Some(reached..range.end);
                    }
                }
            }
        }
        Ok(())
    }
}

impl LogState {
    /// The copy of which the others are the start has the greatest.
    pub fn rank(&self) -> (i64, i32) {
        (self.sequencer.next_offset, self.sequencer.epochs.current())
    }

    pub fn is_equal_to(&self, other: &LogState) -> bool {
        let outline = |state: &LogState| {
            let segments =
                Vec::from_iter(state.segments.iter().map(|segment| (segment.id(), segment.end)));
            (state.rank(), state.sequencer.start_offset, state.cleaning.clone(), segments)
        };
        outline(self) == outline(other)
            && self.sequencer.epochs.agreed_until(&other.sequencer.epochs) == i64::MAX
    }
}
