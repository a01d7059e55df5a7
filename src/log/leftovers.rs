//! Keeps `mended/` and `set-aside/` from growing for ever. Evidence of damage is never removed.
//! Everything here blocks, and what it cannot remove is found again the next time.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::layout::mended;
use super::{LogId, SegmentId, Store, layout};
use crate::disk::Open;
use crate::stats::{EventKind, Stats};

/// Begins the name of a write that a crash cut short, and that was never acknowledged.
const UNFINISHED: &str = "unfinished-";
const UNFINISHED_FILES_MAX: usize = 1000;
const UNFINISHED_BYTES_MAX: u64 = 64 << 20;
/// Of the disk.
const UNFINISHED_SHARE_MAX: u64 = 100;

/// For a name in `set-aside/`.
pub(super) fn prefix(is_unfinished: bool) -> &'static str {
    if is_unfinished { UNFINISHED } else { "" }
}

fn parse_tally(name: &str) -> Option<(LogId, SegmentId)> {
    let (log, stem) = name.rsplit_once('-')?;
    layout::parse_log_dir(log).zip(layout::parse_segment(&format!("{stem}.log")))
}

/// The start that set it aside.
fn parse_unfinished(name: &str) -> Option<u64> {
    let (run, rest) = name.strip_prefix("run-")?.split_once('-')?;
    run.parse().ok().filter(|_| rest.starts_with(UNFINISHED))
}

/// Takes each file's run, name and size, and returns the oldest, which are over the limits. All of
/// the latest run stay.
fn surplus(mut files: Vec<(u64, String, u64)>, bytes_max: u64) -> Vec<(u64, String, u64)> {
    files.sort_by_key(|&(run, ..)| Reverse(run));
    let mut bytes = 0;
    let kept = files.iter().enumerate().take_while(|&(index, &(run, _, size))| {
        bytes += size;
        run == files[0].0 || (index < UNFINISHED_FILES_MAX && bytes <= bytes_max)
    });
    let kept = kept.count();
    files.split_off(kept)
}

impl Store {
    /// A segment's tally of mends goes once the segment has.
    pub(super) fn remove_stale_tallies(&self) {
        let mut by_log: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for name in self.fs.list(mended()).unwrap_or_default() {
            if let Some((log, id)) = parse_tally(&name) {
                by_log.entry(log).or_default().push((id, name));
            }
        }
        for (log, mut tallies) in by_log {
            let Ok(names) = self.list(log) else { continue };
            let mut stored = Vec::from_iter(names.iter().filter_map(|n| layout::parse_segment(n)));
            stored.sort();
            tallies.retain(|(id, _)| stored.binary_search(id).is_err());
            // A backup under way may still hold the segment, and be yet to read its tally.
            if !tallies.is_empty() && self.cuts().next().is_none() {
                tallies.iter().for_each(|(_, name)| _ = self.fs.remove_file(&mended().join(name)));
            }
        }
    }

    pub(super) fn trim_unfinished(&self, stats: &Stats) {
        let dir = layout::set_aside();
        let measure = |name: String| {
            let run = parse_unfinished(&name)?;
            let size = self.fs.open(&dir.join(&name), Open::Existing).ok()?.size().ok()?;
            Some((run, name, size))
        };
        let Ok(names) = self.fs.list(dir) else { return };
        let share = self.fs.space().map_or(u64::MAX, |disk| disk.total / UNFINISHED_SHARE_MAX);
        let files = names.into_iter().filter_map(measure).collect();
        let mut removed = surplus(files, share.min(UNFINISHED_BYTES_MAX));
        removed.retain(|(_, name, _)| self.fs.remove_file(&dir.join(name)).is_ok());
        if !removed.is_empty() {
            let bytes: u64 = removed.iter().map(|&(.., size)| size).sum();
            let message = format!(
                "the oldest unfinished writes in {} are removed: {} file(s), {bytes} bytes, none \
                 of it acknowledged",
                self.describe(dir),
                removed.len(),
            );
            stats.report(EventKind::Recovery, message);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn runs_removed(files: impl IntoIterator<Item = (u64, u64)>, bytes_max: u64) -> Vec<u64> {
        let files = files.into_iter().map(|(run, size)| (run, String::new(), size)).collect();
        surplus(files, bytes_max).into_iter().map(|(run, ..)| run).collect()
    }

    #[test]
    fn the_oldest_go_past_either_limit_and_the_latest_run_stays_whole() {
        assert_eq!(runs_removed([], 10), [0; 0]);
        assert_eq!(runs_removed([(9, 5), (10, 5)], 10), [0; 0]);
        assert_eq!(runs_removed([(8, 0), (10, 5), (9, 6)], 10), [9, 8]);
        assert_eq!(runs_removed([(2, 50), (1, 1), (2, 50)], 10), [1]);
        assert_eq!(runs_removed((0..1002).map(|run| (run, 0)), 10), [1, 0]);
    }
}
