//! What a state log holds of groups. A record is all that one call did to one group, so that it
//! is stored whole or not at all. Its encoding counts variants, so new ones go last.

use serde::{Deserialize, Serialize};

use super::classic::Classic;
use super::consumer::Head;
use super::offsets::Stamp;
use super::reconcile::Member;
use super::{Offset, Partition};

#[derive(Serialize, Deserialize)]
pub enum Change {
    /// Also starts each group of a snapshot, which is why that can be applied over its own history.
    Deleted,
    Committed {
        stamp: Stamp,
        retention_ms: Option<i64>,
        offsets: Vec<(Partition, Offset)>,
    },
    Forgotten(Vec<Partition>),
    /// The last member has gone.
    Emptied(Stamp),
    /// The group is a classic one, and this is all of it.
    Classic(Classic),
    /// The group is a consumer group.
    Head(Head),
    Member(String, Box<Member>),
    Left(String),
    /// By a transaction. An offset that a later commit has overtaken is `None`.
    Staged {
        producer: i64,
        offsets: Vec<(Partition, Option<Offset>)>,
    },
    Concluded {
        producer: i64,
        committed: bool,
        stamp: Stamp,
    },
}

impl Change {
    pub fn is_of_offsets(&self) -> bool {
        matches!(
            self,
            Change::Committed { .. }
                | Change::Forgotten(_)
                | Change::Staged { .. }
                | Change::Concluded { .. }
        )
    }
}

pub fn encode(group: &str, changes: &[Change]) -> Vec<u8> {
    postcard::to_stdvec(&(group, changes)).expect("stored types have a known length")
}

pub fn decode(record: &[u8]) -> Result<(String, Vec<Change>), postcard::Error> {
    postcard::from_bytes(record)
}
