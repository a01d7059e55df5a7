//! The one topic that the broker alone writes: a view of the groups' offsets, under Kafka's name.

use uuid::{Uuid, Version};

use super::{NewTopic, Topic};

pub const OFFSETS_TOPIC: &str = "__consumer_offsets";
/// One for each of the groups' state logs.
pub const OFFSETS_PARTITIONS: i32 = 32;

const SETTINGS: [(&str, &str); 3] =
    [("cleanup.policy", "compact"), ("segment.bytes", "1048576"), ("max.message.bytes", "1048576")];

impl Topic {
    /// A stored topic may have the name and hold a user's records, so the id decides too.
    pub fn is_internal(&self) -> bool {
        self.id.get_version() == Some(Version::Custom) && &*self.name == OFFSETS_TOPIC
    }
}

/// Whoever creates a topic of that name gets the view.
pub(super) fn shape(mut new: NewTopic) -> NewTopic {
    if new.name == OFFSETS_TOPIC {
        (new.partitions, new.assignments) = (Some(OFFSETS_PARTITIONS), Vec::new());
        new.overrides.extend(SETTINGS.map(|(name, value)| (name.to_owned(), value.to_owned())));
    }
    new
}

/// Every other id is a random UUID, of version 4.
pub(super) fn id_for(name: &str, random: Uuid) -> Uuid {
    match name {
        OFFSETS_TOPIC => uuid::Builder::from_custom_bytes(random.into_bytes()).into_uuid(),
        _ => random,
    }
}
