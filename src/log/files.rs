//! The open segments and mapped indexes of one disk, each in a bounded LRU. Only I/O threads use
//! it; a shard keeps weak references.

use std::io::Result;
use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use hashlink::LruCache;
use parking_lot::Mutex;

use super::index::{self, Index, IndexEnd};
use super::{LogId, SegmentId, SegmentView, Store, layout};
use crate::disk::{File, Open, if_found};
use crate::stats::{EventKind, Stats};

/// A cached page may have been evicted and read again unseen, so a check is good for only so long.
const TRUST: Duration = Duration::from_secs(30);
const TRUSTED_RANGES_MAX: usize = 64;

type Key = (LogId, SegmentId);

pub struct SegmentFile {
    pub cached: Arc<dyn File>,
    /// The same file past the page cache. Only a writer opens it.
    pub uncached: OnceLock<Arc<dyn File>>,
    trusted: Mutex<(Instant, Vec<Range<u64>>)>,
}

impl SegmentFile {
    /// Notes that the page cache holds these bytes as we wrote or checked them.
    pub fn trust(&self, mut range: Range<u64>) {
        let (since, ranges) = &mut *self.trusted.lock();
        if ranges.is_empty() || ranges.len() == TRUSTED_RANGES_MAX || since.elapsed() > TRUST {
            ranges.clear();
            *since = Instant::now();
        }
        ranges.retain(|other| {
            let apart = other.end < range.start || range.end < other.start;
            if !apart {
                range = range.start.min(other.start)..range.end.max(other.end);
            }
            apart
        });
        ranges.push(range);
    }

    /// Whether `range` can be sent from the page cache without another check.
    pub(super) fn is_trusted(&self, range: &Range<u64>) -> bool {
        let covered = {
            let (since, ranges) = &*self.trusted.lock();
            let covers = |other: &Range<u64>| other.start <= range.start && range.end <= other.end;
            since.elapsed() <= TRUST && ranges.iter().any(covers)
        };
        let resident = covered && self.cached.is_resident(range.clone());
        if covered && !resident {
            self.trusted.lock().1.clear();
        }
        resident
    }
}

type Cache<V> = Mutex<LruCache<Key, (Instant, V)>>;

pub struct Files {
    /// Each with the time of its last use.
    segments: Cache<Arc<SegmentFile>>,
    /// Each with the time at which it was mapped.
    indexes: Cache<(IndexEnd, Index)>,
    /// One rebuild at a time bounds their cost, and keeps two from sharing a draft.
    rebuilding: Mutex<()>,
}

impl Files {
    pub fn new(segments_max: usize, indexes_max: usize) -> Files {
        Files {
            segments: Mutex::new(LruCache::new(segments_max)),
            indexes: Mutex::new(LruCache::new(indexes_max)),
            rebuilding: Mutex::new(()),
        }
    }

    /// Closes files to fit, which can block.
    pub fn set_limits(&self, segments_max: usize, indexes_max: usize) {
        self.segments.lock().set_capacity(segments_max);
        self.indexes.lock().set_capacity(indexes_max);
    }

    /// How many segments are open, and how many indexes mapped.
    pub fn counts(&self) -> (usize, usize) {
        (self.segments.lock().len(), self.indexes.lock().len())
    }

    /// Closes what has not been used for `idle`. Returns whether anything is left.
    pub fn close_idle(&self, idle: Duration) -> bool {
        self.close(|_, used| used.elapsed() >= idle);
        self.counts() != (0, 0)
    }

    pub(super) fn close_one(&self, key: Key) {
        let taken = (self.segments.lock().remove(&key), self.indexes.lock().remove(&key));
        drop(taken);
    }

    pub(super) fn close(&self, unwanted: impl Fn(&Key, Instant) -> bool) {
        fn take<V>(
            cache: &Cache<V>,
            unwanted: impl Fn(&Key, Instant) -> bool,
        ) -> Vec<(Instant, V)> {
            let mut cache = cache.lock();
            let chosen = cache.iter().filter(|(key, (used, _))| unwanted(key, *used));
            let keys: Vec<Key> = chosen.map(|(key, _)| *key).collect();
            keys.iter().filter_map(|key| cache.remove(key)).collect()
        }
        // Closing can block, so it happens after the locks are released.
        drop((take(&self.segments, &unwanted), take(&self.indexes, &unwanted)));
    }
}

impl Store {
    pub(super) fn open_segment(&self, key: Key, how: Open) -> Result<Arc<SegmentFile>> {
        if let Some((used, file)) = self.files.segments.lock().get_mut(&key) {
            *used = Instant::now();
            return Ok(file.clone());
        }
        let path = layout::segment(key.0, key.1);
        let cached = match if_found(self.fs.open(&path, how))? {
            Some(file) => file,
            None if how == Open::Existing => return Err(std::io::ErrorKind::NotFound.into()),
            None => {
                self.fs.create_dir(&layout::log_dir(key.0))?;
                self.fs.open(&path, how)?
            }
        };
        let trusted = Mutex::new((Instant::now(), Vec::new()));
        let file = Arc::new(SegmentFile { cached, uncached: OnceLock::new(), trusted });
        let mut segments = self.files.segments.lock();
        if let Some((_, raced)) = segments.get(&key) {
            return Ok(raced.clone());
        }
        let evicted = (segments.len() == segments.capacity()).then(|| segments.remove_lru());
        segments.insert(key, (Instant::now(), file.clone()));
        drop(segments);
        drop(evicted);
        Ok(file)
    }

    /// Opens a segment, making it and its directory if need be.
    pub fn open_for_writing(
        &self,
        log: LogId,
        base_offset: i64,
        uncached: bool,
    ) -> Result<Arc<SegmentFile>> {
        let file = self.open_segment((log, SegmentId::original(base_offset)), Open::Create)?;
        if uncached && file.uncached.get().is_none() {
            let _ = file.uncached.set(
                self.fs
                    .open(&layout::segment(log, SegmentId::original(base_offset)), Open::Direct)?,
            );
        }
        Ok(file)
    }

    pub(super) fn open_index(
        &self,
        view: &SegmentView,
        segment_file: &dyn File,
        stats: &Stats,
    ) -> Result<Index> {
        let (key, end) = ((view.log, view.segment.id()), view.segment.index);
        if end.count == 0 {
            return Ok(Index::default());
        }
        // A map is made anew now and then: its pages may have left memory, and a fault on a bad
        // disk would end the process.
        if let Some((mapped, (known_end, index))) = self.files.indexes.lock().get(&key)
            && *known_end == end
            && mapped.elapsed() <= TRUST
        {
            return Ok(index.clone());
        }
        let path = layout::index(key.0, key.1);
        let load =
            || Index::checked(self.fs.open(&path, Open::Existing).ok()?.map().ok()?, &end.last);
        let index = match load() {
            Some(index) => index,
            None => {
                let _alone = self.files.rebuilding.lock();
                load().map(Ok).unwrap_or_else(|| {
                    let path = self.describe(&path);
                    stats.report(
                        EventKind::IndexRebuilt,
                        format_args!("{path} is missing or damaged, so it is being rebuilt"),
                    );
                    index::rebuild(self, view, segment_file)
                })?
            }
        };
        self.files.indexes.lock().insert(key, (Instant::now(), (end, index.clone())));
        Ok(index)
    }
}
