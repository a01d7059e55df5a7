//! Storage: journal, segments, indexes, checkpoints and recovery. `docs/storage.md` has the format.
//!
//! A segment is a stream of bytes. The journal is the one point of commit: an entry either holds a
//! range of that stream, or says that all before it has been synced in the segment itself.

mod budget;
mod checkpoint;
mod clock;
mod compaction;
mod copies;
mod copy;
mod disks;
pub mod envelope;
mod epochs;
mod files;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod held;
mod index;
pub mod journal;
mod layout;
mod leftovers;
mod producers;
mod read;
mod records;
mod recover_log;
mod recovery;
mod reserve;
mod restore;
mod scan;
mod scrub;
mod segment;
mod segment_writer;
mod sequencer;
mod store;
mod sweep;
mod tail;
mod transactions;
mod transfer;
mod tuning;
mod twins;
mod upgrade;
mod upkeep;
pub mod verify;

use std::fmt;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

pub use budget::Budget;
pub use checkpoint::{Identity, LogState, Standing, Update, identify};
pub use clock::{Clock, Moment, Timeline, Wall, clock_is_synchronised};
pub use compaction::{Amount, Cleaning, Compaction, CompactionError, Step, Tally};
pub use copy::{Arrival, Extent, LogCopy, PlannedWrite, Source, Span};
pub use disks::{DISKS_MAX, DiskId, DiskSet, Health, Seats};
pub use epochs::Epochs;
pub use files::SegmentFile;
pub use held::held_files;
pub use index::IndexAppend;
pub use producers::ProducerFacts;
pub use read::{
    FileRange, FoundOffset, Limit, LogPosition, Piece, Records, SegmentView, first_at_or_after,
};
pub use recovery::{Recovery, StartError};
pub use restore::{RESTORING, write_stopped};
pub use scrub::mend_tally;
pub use segment::{Point, Roll, Segment, SegmentId};
pub use segment_writer::SegmentWriter;
pub use sequencer::{Admission, Sequencer};
pub use store::{Store, StoredLog};
pub use transactions::{Aborted, OpenTransaction, Transactions};
pub use transfer::Transfer;
pub use tuning::Tuning;
pub use twins::{Twins, sync_root};
pub use upkeep::Upkeep;

/// Names a log for good: a topic that is made again has a new id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct LogId {
    pub topic: Uuid,
    pub partition: i32,
}

impl LogId {
    pub const MIN: LogId = LogId { topic: Uuid::nil(), partition: i32::MIN };
    /// State logs have small topic ids, which no random id can equal.
    pub const CATALOG: LogId = LogId { topic: Uuid::from_u128(1), partition: 0 };
    /// MQTT's.
    pub const SESSIONS: LogId = LogId { topic: Uuid::from_u128(4), partition: 0 };

    pub fn groups(partition: i32) -> LogId {
        LogId { topic: Uuid::from_u128(2), partition }
    }

    pub fn transactions(partition: i32) -> LogId {
        LogId { topic: Uuid::from_u128(3), partition }
    }

    pub fn is_state_log(self) -> bool {
        self.topic.as_u128() <= u128::from(u8::MAX)
    }
}

impl fmt::Display for LogId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.topic.simple(), self.partition)
    }
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum AppendError {
    #[error("the topic or partition does not exist")]
    UnknownPartition,
    #[error("sequence {found} is out of order: the next is {expected}")]
    OutOfOrder { expected: i32, found: i32, log_start_offset: i64 },
    #[error("producer epoch {found} is older than the current epoch {current}")]
    OldProducerEpoch { current: i16, found: i16 },
    #[error("the batch is transactional, but its producer has no open transaction")]
    NoTransaction,
    #[error("the batch is not transactional, but its producer has an open transaction")]
    InTransaction,
    #[error("the partitions remember as many producers as limits.producer_ids allows")]
    TooManyProducers,
    #[error("offset {offset} is not between 0 and the high watermark, {end}")]
    OutOfRange { offset: i64, end: i64 },
    #[error("the topic's cleanup.policy is compact alone")]
    NotDeletable,
    #[error("an uplink has not forwarded the records from offset {0} on")]
    NotForwarded(i64),
    #[error("the disk is full")]
    DiskFull,
    #[error("the disk has failed and takes no more writes")]
    DiskFailed,
    #[error("the disk does not answer")]
    DiskStalled,
    #[error("no disk with a copy that is in sync is in use")]
    Offline,
    #[error("fewer copies are in sync than min.insync.replicas demands")]
    TooFewCopies,
    #[error("the batch is stored, but on fewer copies than min.insync.replicas demands")]
    TooFewCopiesTookIt,
    #[error("it is being copied, compacted or changed just now; try again")]
    Busy,
    #[error("the broker is stopping")]
    Stopping,
    #[error(transparent)]
    Invalid(#[from] crate::record::Invalid),
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum ReadError {
    #[error("the topic or partition does not exist")]
    UnknownPartition,
    #[error("the offset is outside the log")]
    OutOfRange,
    #[error("the records at this offset are damaged")]
    Damaged,
    #[error("the disk cannot be read: {0}")]
    Storage(String),
    #[error("{0}")]
    Unavailable(String),
    #[error("the broker is stopping")]
    Stopping,
}

/// For why a partition cannot be had.
impl From<AppendError> for ReadError {
    fn from(error: AppendError) -> ReadError {
        match error {
            AppendError::UnknownPartition => ReadError::UnknownPartition,
            AppendError::Stopping => ReadError::Stopping,
            other => ReadError::Unavailable(other.to_string()),
        }
    }
}
