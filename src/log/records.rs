//! Shows every record of a stored log, as a start needs for the state logs. It blocks.

use std::ops::ControlFlow;

use super::read::report_damage;
use super::scan::{Scanner, Step};
use super::{LogId, LogState, Segment, StartError, Store};
use crate::disk::{Open, if_found};
use crate::record::{self, Record};
use crate::stats::Stats;

impl Store {
    /// Damage is reported, and passed over.
    pub fn read_records(
        &self,
        log: LogId,
        stats: &Stats,
        mut visit: impl FnMut(Record<'_>) -> Result<(), StartError>,
    ) -> Result<(), StartError> {
        let LogState { sequencer, segments, .. } = self.log_state(log);
        // A copy that has caught up may still have older segments, with gaps between them.
        let is_live = |segment: &&Segment| {
            segment.end.offset > sequencer.start_offset.max(segment.base_offset)
        };
        for segment in segments.iter().filter(is_live) {
            let id = segment.id();
            let Some(file) = if_found(self.open_segment((log, id), Open::Existing))? else {
                report_damage(self, stats, log, id, segment.start()..segment.end);
                continue;
            };
            let mut scanner = Scanner::new(
                &*file.cached,
                &sequencer.epochs,
                segment.start(),
                segment.end.position,
            );
            loop {
                match scanner.next_before(segment.end)? {
                    Step::Batch(_, batch) => visit_records(batch, &mut visit)?,
                    Step::Damage(range) => report_damage(self, stats, log, id, range),
                    Step::End => break,
                }
            }
            self.files.close_one((log, id));
        }
        Ok(())
    }
}

fn visit_records(
    batch: &[u8],
    visit: &mut impl FnMut(Record<'_>) -> Result<(), StartError>,
) -> Result<(), StartError> {
    let mut result = Ok(());
    let walked = record::for_each_record(batch, |record| {
        result = visit(record);
        if result.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    });
    walked.map_err(|invalid| StartError::UnknownRecord(invalid.to_string()))?;
    result
}
