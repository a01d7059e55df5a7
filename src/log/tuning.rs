//! The sizes and times that shape the write path of one shard on one disk.

use std::time::Duration;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
/// What a new segment and its directory take, however little they hold.
const NEW_SEGMENT_BYTES: usize = 8 * KIB;

#[derive(Clone, Debug)]
pub struct Tuning {
    pub journal_file_bytes: u64,
    pub journal_files_max: u32,
    /// A round takes no more logs once it is this large.
    pub round_bytes: usize,
    /// A log with this much to commit syncs its own segment, and skips the journal.
    pub direct_commit_bytes: u64,

    /// The least that is written past the page cache.
    pub uncached_write_bytes: u64,

    /// What a tail buffer keeps for readers after writing it.
    pub tail_kept_bytes: u64,
    /// Bounds what start-up has to check after a crash.
    pub checkpoint_bytes: u64,
    pub checkpoint_interval: Duration,
    /// A checkpoint of more logs than this syncs the whole file system at once.
    pub logs_synced_singly_max: usize,
    /// Bytes of a segment for each index entry.
    pub index_interval: u64,
    /// A state log is not replaced by a snapshot while it is smaller than this.
    pub state_log_bytes: u64,
    /// Held back on the disk, so that recovery has room for what only the journal holds.
    pub reserve_bytes: u64,
    /// With more segments that may have no file yet, the reserve would not do for recovery.
    pub new_segments_max: usize,
    /// Partitions are looked at for retention and compaction at most this often.
    pub upkeep_interval: Duration,
    /// Between steps a compaction waits for its budget, and can be stopped.
    pub compaction_step_bytes: u64,
    /// What copying and scrubbing read at a time. A multiple of the block size.
    pub transfer_step_bytes: u64,
}

impl Tuning {
    /// `memory` is this disk's part of the memory limit.
    pub fn new(disk_capacity: u64, memory: usize, shards: usize) -> Tuning {
        // Journals take at most 5% of the disk, unless that is less than three small files a shard.
        let journal_bytes = (disk_capacity / 20 / shards as u64).min(512 * MIB as u64) as usize;
        let file_bytes = (journal_bytes / 4 / MIB).clamp(1, 32) * MIB;
        let files = (journal_bytes / file_bytes).max(3);
        let reserve_bytes = (memory / 2).min(files * file_bytes * shards);
        Tuning {
            journal_file_bytes: file_bytes as u64,
            journal_files_max: files as u32,
            round_bytes: (file_bytes / 8).min(1536 * KIB),
            direct_commit_bytes: 256 * KIB as u64,

            uncached_write_bytes: 64 * KIB as u64,

            tail_kept_bytes: MIB as u64,
            checkpoint_bytes: 1024 * MIB as u64,
            checkpoint_interval: Duration::from_secs(30),
            logs_synced_singly_max: 64,
            index_interval: 32 * KIB as u64,
            state_log_bytes: MIB as u64,
            reserve_bytes: reserve_bytes as u64,
            new_segments_max: reserve_bytes / 2 / shards / NEW_SEGMENT_BYTES,
            upkeep_interval: Duration::from_millis(500),
            compaction_step_bytes: 4 * MIB as u64,
            transfer_step_bytes: MIB as u64,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn journals_take_a_twentieth_of_the_disk_at_most() {
        for (capacity, shards) in [(320 << 20, 2), (8 << 30, 4), (4 << 40, 64)] {
            let tuning = Tuning::new(capacity, 256 * MIB, shards);
            let each = tuning.journal_file_bytes * u64::from(tuning.journal_files_max);
            assert!(each * shards as u64 <= capacity / 20);
        }
    }
}
