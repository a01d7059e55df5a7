//! The journal of one shard on one disk: recycled files that take one synced write for each round
//! of commits, however many logs are in it.

mod files;
mod format;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
pub(super) mod replay;

use serde::{Deserialize, Serialize};

pub use files::{Journal, Slot, Spare};
pub use format::{Entry, RoundWriter, round_bytes};

/// The first round of a journal that a checkpoint does not cover.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Floor {
    /// The file, by the number of its first round.
    file: u64,
    position: u64,
    round: u64,
}
