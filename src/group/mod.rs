//! Consumer groups and their offsets, as synchronous state machines that are handed the time.
//!
//! A [`Coordinator`] holds the groups of one state log. Its calls change accepted state at once, and
//! leave records to store and replies to deliver. Both are for the caller to carry out, and a reply
//! must wait until the records before it are durable.

mod assign;
mod classic;
mod consumer;
mod coordinator;
mod feed;
mod footprint;
mod history;
mod members;
mod migration;
mod offsets;
mod pattern;
mod reconcile;
mod records;
mod report;
mod requests;
mod staged;
mod state;
#[cfg(test)]
mod tests;

use uuid::Uuid;

use crate::config;

pub use assign::Assignor;
pub use coordinator::{Coordinator, Effects};
pub use feed::FeedRecord;
pub use offsets::Progress;
pub use pattern::compile as compile_pattern;
pub use report::*;
pub use requests::*;

/// The protocol type whose subscriptions and assignments the broker can read.
pub const CONSUMER_PROTOCOL: &str = "consumer";
const MEMBERS_MAX: usize = 10_000;
/// For each member. Finding one that all share takes the square of this.
const PROTOCOLS_MAX: usize = 64;

#[derive(Clone, Copy, Debug, Default)]
pub struct Now {
    /// By the monotonic clock, which all timeouts follow.
    pub ms: i64,
    pub wall_ms: i64,
    /// The kernel reports the wall clock as synchronised.
    pub wall_trusted: bool,
}

/// The catalog, as groups see it.
pub trait Topics {
    /// Changes whenever a topic or a right does.
    fn version(&self) -> u64;
    /// A topic's id and its number of partitions.
    fn find(&self, name: &str) -> Option<(Uuid, i32)>;
    fn name(&self, id: Uuid) -> Option<&str>;
    fn names(&self) -> Box<dyn Iterator<Item = &str> + '_>;
    /// Whether the user, at that host, may describe the topic.
    fn shows(&self, name: &str, user: &str, host: std::net::IpAddr) -> bool;
}

/// The world at the moment of a call.
#[derive(Clone, Copy)]
pub struct Env<'a> {
    pub now: Now,
    pub topics: &'a dyn Topics,
    pub settings: &'a config::Groups,
    /// In a group's turn, `settings` has the group's own among them.
    pub given: &'a config::given::Given,
}

/// Names a request whose reply may come from a later call.
pub type Ticket = u64;

#[derive(Debug, PartialEq)]
pub enum Reply {
    Join(JoinReply),
    Sync(Result<Synced, GroupError>),
}

/// One call's work on one group.
struct Turn<'a> {
    env: Env<'a>,
    changes: Vec<records::Change>,
    replies: &'a mut Vec<(Ticket, Reply)>,
    history: &'a mut history::History,
}

impl Turn<'_> {
    fn now_ms(&self) -> i64 {
        self.env.now.ms
    }

    fn answer_join(
        &mut self,
        ticket: Ticket,
        member_id: &str,
        outcome: Result<Joined, GroupError>,
    ) {
        self.replies
            .push((ticket, Reply::Join(JoinReply { member_id: member_id.into(), outcome })));
    }
}

/// As Kafka makes them, so that an operator can tell whose it is.
fn new_member_id(join: &Join) -> String {
    let prefix = join.instance_id.as_ref().unwrap_or(&join.client.id);
    format!("{}-{}", &prefix[..prefix.floor_char_boundary(256)], Uuid::new_v4())
}
