//! About how much memory the members of a group hold, and which requests would add to that.

use std::collections::BTreeSet;

use super::state::{Group, Membership};
use super::{Beat, Client, Join, Protocol, Sync};

/// What a member costs, and each of its topics and partitions, besides their text.
const MEMBER_BYTES: usize = 512;
const ITEM_BYTES: usize = 48;
/// What a member may add even when memory is full, since one that has partitions lists them.
const SLACK_BYTES: usize = 1 << 10;

fn of_protocols(protocols: &[Protocol]) -> usize {
    protocols.iter().map(|(name, metadata)| ITEM_BYTES + name.len() + metadata.len()).sum()
}

fn of_topics(topics: &BTreeSet<String>) -> usize {
    topics.iter().map(|topic| ITEM_BYTES + topic.len()).sum()
}

fn of_identity(id: &str, client: &Client, texts: &[&Option<String>]) -> usize {
    let texts = texts.iter().copied().flatten().map(String::len);
    MEMBER_BYTES + id.len() + client.id.len() + texts.sum::<usize>()
}

impl Group {
    pub fn member_bytes(&self) -> usize {
        match &self.membership {
            Membership::Classic(group) => {
                let members = group.members.iter().map(|(id, member)| {
                    of_identity(id, &member.client, &[&member.instance_id])
                        + of_protocols(&member.protocols)
                        + member.assignment.len()
                });
                members.sum()
            }
            Membership::Consumer(group) => {
                let members = group.members.iter().map(|(id, member)| {
                    of_identity(
                        id,
                        &member.client,
                        &[&member.instance_id, &member.rack, &member.pattern],
                    ) + of_topics(&member.topics)
                        + member.classic.as_ref().map_or(0, |side| of_protocols(&side.protocols))
                        + (member.assigned.len() + member.target.len()) * ITEM_BYTES
                });
                members.sum()
            }
        }
    }

    pub fn grows_by_join(&self, join: &Join) -> bool {
        let protocols = match &self.membership {
            Membership::Classic(group) => {
                group.members.get(&join.member_id).map(|member| &member.protocols)
            }
            Membership::Consumer(group) => group
                .members
                .get(&join.member_id)
                .and_then(|member| Some(&member.classic.as_ref()?.protocols)),
        };
        protocols
            .is_none_or(|old| of_protocols(&join.protocols) > of_protocols(old).max(SLACK_BYTES))
    }

    pub fn grows_by_sync(&self, sync: &Sync) -> bool {
        let Membership::Classic(group) = &self.membership else { return false };
        if sync.assignments.is_empty() {
            return false;
        }
        let held: usize =
            group.members.values().map(|member| member.assignment.len().max(SLACK_BYTES)).sum();
        // Those that stay take over the partitions of those that have left.
        sync.assignments.iter().map(|(_, assignment)| assignment.len()).sum::<usize>() > 2 * held
    }

    pub fn grows_by_beat(&self, beat: &Beat) -> bool {
        let member = match &self.membership {
            Membership::Consumer(group) => group.members.get(&beat.member_id),
            Membership::Classic(_) => None,
        };
        let Some(member) = member else { return beat.epoch == 0 };
        beat.topics
            .as_ref()
            .is_some_and(|new| of_topics(new) > of_topics(&member.topics).max(SLACK_BYTES))
    }
}
