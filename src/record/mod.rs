//! Kafka's record batch, format 2: reading, checking and writing it in every codec.
//!
//! A batch is a 61-byte [`Header`] and then its records, compressed as one piece or not at all.
//! Batches are stored and served as the producer sent them, so [`validate`] lets through only what
//! every consumer can read. It is stricter than Kafka in refusing offset deltas that do not count
//! up from zero, stray bytes after a batch or a compressed stream, and a false record length.

mod builder;
mod codec;
mod header;
mod invalid;
mod marker;
mod partitioner;
mod plain;
mod rewrite;
#[cfg(test)]
mod tests;
mod validate;
pub(crate) mod varint;
mod walk;

pub use builder::Builder;
pub use codec::{Codec, Levels, UnknownCodec};
pub use header::{HEADER_LEN, Header, batches, crc_matches, crc32c, seal};
pub use invalid::Invalid;
pub use marker::{Verdict, marker, verdict_of};
pub use partitioner::partition_for_key;
pub use rewrite::{empty_batch, relabel, retain, widen, with_delete_horizon};
pub use validate::{Checked, Rules, validate};
pub use walk::{Record, for_each_record, for_each_time};

/// The most that the records of one batch may expand to.
pub const PLAIN_BYTES_MAX: usize = 128 << 20;

/// The timestamp of a record that has none.
pub const NO_TIMESTAMP: i64 = -1;
