//! What a checkpoint keeps of a copy's compactions.

use serde::{Deserialize, Serialize};

use crate::config::topic::Settings;
use crate::log::Moment;

const HORIZONS_MAX: usize = 16;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Cleaning {
    /// The last whole run reached this offset.
    clean_offset: i64,
    /// No aborted record is left below this offset.
    purged_offset: i64,
    /// Rising offsets, each with a time by which the tombstones below it had first been cleaned.
    horizons: Vec<(i64, i64)>,
}

/// How a run ended.
pub struct Cleaned {
    pub end_offset: i64,
    /// The tombstones below this are gone.
    pub(super) expired_offset: i64,
    pub(super) has_new_tombstones: bool,
}

impl Cleaning {
    pub fn clean_offset(&self) -> i64 {
        self.clean_offset
    }

    pub fn purged_offset(&self) -> i64 {
        self.purged_offset
    }

    pub fn note_rewritten(&mut self, end_offset: i64) {
        self.purged_offset = self.purged_offset.max(end_offset);
    }

    fn expiries(
        &self,
        end_offset: i64,
        settings: &Settings,
        moment: &Moment,
    ) -> impl Iterator<Item = (i64, i64)> {
        let within = self.horizons.iter().take_while(move |&&(offset, _)| offset <= end_offset);
        within.map(|&(offset, at_ms)| (offset, moment.due(at_ms, settings.delete_retention_ms)))
    }

    /// When a run up to `end_offset` could first remove a tombstone.
    pub fn first_expiry_ms(
        &self,
        end_offset: i64,
        settings: &Settings,
        moment: &Moment,
    ) -> Option<i64> {
        self.expiries(end_offset, settings, moment).next().map(|(_, due)| due)
    }

    /// A run up to `end_offset` removes the tombstones below this.
    pub(super) fn expired_offset(
        &self,
        end_offset: i64,
        settings: &Settings,
        moment: &Moment,
    ) -> i64 {
        let expired = self
            .expiries(end_offset, settings, moment)
            .take_while(|&(_, due)| due <= moment.now_ms);
        expired.last().map_or(0, |(offset, _)| offset)
    }

    pub fn conclude(&mut self, run: &Cleaned, now_ms: i64) {
        self.clean_offset = self.clean_offset.max(run.end_offset);
        self.horizons.retain(|&(offset, _)| offset > run.expired_offset);
        self.horizons.extend(run.has_new_tombstones.then_some((run.end_offset, now_ms)));
        if self.horizons.len() > HORIZONS_MAX {
            // Its tombstones take the next one's time. The first stays, so that some always expire.
            let span = |&index: &usize| self.horizons[index + 1].1 - self.horizons[index - 1].1;
            self.horizons.remove((1..HORIZONS_MAX).min_by_key(span).expect("there are many"));
        }
    }
}
