//! Which disks a node has and which logs they hold, as plain synchronous decisions.

mod recognise;
mod roster;
mod scale;
mod seating;

pub use recognise::{Found, Role};
pub use roster::{Ballot, Member, Membership, Roster, RosterFile, Votes};
pub use scale::{Load, Scale};
pub use seating::{Seating, Wish};
