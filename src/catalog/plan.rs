//! Checks requests to create, delete, grow and configure topics, and turns them into changes.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Arc;

use uuid::Uuid;

use super::{Catalog, CatalogError, Change, NODE_ID, Topic, internal, name};
use crate::config::topic;

#[derive(Clone, Debug, Default)]
pub struct NewTopic {
    pub name: String,
    /// `None` takes the configured default, or the size of the assignment.
    pub partitions: Option<i32>,
    /// `None` leaves it to the node.
    pub replication_factor: Option<i16>,
    /// Empty unless the partitions are placed by hand.
    pub assignments: Vec<Assignment>,
    pub overrides: topic::Overrides,
}

impl NewTopic {
    /// A topic with every default, as auto-creation makes it.
    pub fn named(name: impl Into<String>) -> NewTopic {
        NewTopic { name: name.into(), ..NewTopic::default() }
    }
}

#[derive(Clone, Debug)]
pub struct Assignment {
    pub partition: i32,
    pub nodes: Vec<i32>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum TopicRef {
    Name(String),
    Id(Uuid),
}

#[derive(Clone, Debug)]
pub struct Growth {
    pub name: String,
    /// The new total.
    pub partitions: i32,
    /// The nodes of each added partition, if they are placed by hand.
    pub assignments: Option<Vec<Vec<i32>>>,
}

#[derive(Clone, Debug)]
pub struct Reconfiguration {
    pub name: String,
    /// Whether the settings that `edits` does not name go back to their defaults.
    pub replace: bool,
    pub edits: Vec<(String, topic::Edit)>,
}

#[derive(Debug, Default)]
pub struct Plan {
    pub changes: Vec<Change>,
    /// One for each input, in order: the topic as it will be or, for a deletion, as it was.
    pub outcomes: Vec<Result<Arc<Topic>, CatalogError>>,
}

/// An accepted request: the topic it is about, and its change.
type Decision = Result<(Uuid, Change), CatalogError>;

impl Catalog {
    /// `new_id` gives random ids; it is asked again when one is unusable.
    pub fn plan_create(&self, topics: Vec<NewTopic>, mut new_id: impl FnMut() -> Uuid) -> Plan {
        let repeated = repeated(topics.iter().map(|topic| &topic.name));
        self.plan(topics, repeated, |draft, topic| draft.decide_create(topic, &mut new_id))
    }

    pub fn plan_delete(&self, topics: Vec<TopicRef>) -> Plan {
        // One topic named once by name and once by id is a duplicate too.
        let identity = |topic: &TopicRef| match self.find(topic) {
            Ok(found) => TopicRef::Id(found.id),
            Err(_) => topic.clone(),
        };
        let repeated = repeated(topics.iter().map(identity));
        self.plan(topics, repeated, |draft, topic| {
            let id = draft.find(&topic)?.id;
            Ok((id, Change::Deleted { id }))
        })
    }

    pub fn plan_grow(&self, topics: Vec<Growth>) -> Plan {
        let repeated = repeated(topics.iter().map(|growth| &growth.name));
        self.plan(topics, repeated, Catalog::decide_grow)
    }

    pub fn plan_configure(&self, topics: Vec<Reconfiguration>) -> Plan {
        let repeated = repeated(topics.iter().map(|asked| &asked.name));
        self.plan(topics, repeated, Catalog::decide_configure)
    }

    /// Decides each request against a draft that holds the changes of those before it.
    fn plan<R>(
        &self,
        requests: Vec<R>,
        repeated: Vec<bool>,
        mut decide: impl FnMut(&Catalog, R) -> Decision,
    ) -> Plan {
        let mut draft = self.clone();
        let mut plan = Plan::default();
        for (request, repeated) in requests.into_iter().zip(repeated) {
            let decision =
                if repeated { Err(CatalogError::Duplicate) } else { decide(&draft, request) };
            let outcome = decision.and_then(|(id, change)| {
                draft.apply(&change);
                plan.changes.push(change);
                let topic = draft.topics.by_id(id).or_else(|| self.topics.by_id(id));
                topic.cloned().ok_or(CatalogError::UnknownId)
            });
            plan.outcomes.push(outcome);
        }
        plan
    }

    fn find(&self, topic: &TopicRef) -> Result<&Arc<Topic>, CatalogError> {
        self.topics.named_by(topic).ok_or(match topic {
            TopicRef::Name(_) => CatalogError::UnknownName,
            TopicRef::Id(_) => CatalogError::UnknownId,
        })
    }

    fn decide_create(&self, new: NewTopic, new_id: &mut impl FnMut() -> Uuid) -> Decision {
        super::check_name(&new.name)?;
        let new = internal::shape(new);
        if let Some(topic) = self.topics.by_name(&new.name) {
            return Err(CatalogError::AlreadyExists(topic.name.clone()));
        }
        if let Some(other) = name::collision_key(&new.name).and_then(|k| self.lookalikes.get(&k)) {
            return Err(CatalogError::NameCollision(other.clone()));
        }
        topic::check(&new.overrides)?;

        let partitions = if new.assignments.is_empty() {
            new.partitions.unwrap_or(self.defaults.partitions)
        } else if new.partitions.is_some() || new.replication_factor.is_some() {
            return Err(CatalogError::AssignmentWithCounts);
        } else {
            assigned_partitions(&new.assignments)?
        };
        if let Some(factor @ ..1) = new.replication_factor {
            return Err(CatalogError::InvalidReplicationFactor(factor));
        }
        let replication_factor = new.replication_factor.unwrap_or(super::UNNAMED_FACTOR);
        if partitions < 1 {
            return Err(CatalogError::InvalidPartitions(partitions));
        }
        if self.topics.topic_count() >= self.topics_max {
            return Err(CatalogError::TopicLimit(self.topics_max));
        }
        self.check_room(partitions as usize)?;

        let mut new_id = || internal::id_for(&new.name, new_id());
        let mut id = new_id();
        while !self.is_usable(id) {
            id = new_id();
        }
        let (name, overrides) = (new.name.into(), new.overrides);
        Ok((id, Change::Created { id, name, partitions, replication_factor, overrides }))
    }

    fn decide_grow(&self, growth: Growth) -> Decision {
        let topic = self.find(&TopicRef::Name(growth.name))?;
        let (current, asked) = (topic.partition_count(), growth.partitions);
        if asked == current {
            return Err(CatalogError::NoGrowth(current));
        }
        if asked < current {
            return Err(CatalogError::Shrinkage { name: topic.name.clone(), current, asked });
        }
        let added = (asked - current) as usize;
        if let Some(assignments) = growth.assignments {
            if assignments.len() != added {
                let cause = format!("places {} partitions, but {added} are new", assignments.len());
                return Err(CatalogError::InvalidAssignment(cause));
            }
            assignments.iter().try_for_each(|nodes| check_nodes(nodes))?;
        }
        self.check_room(added)?;
        Ok((topic.id, Change::Grown { id: topic.id, partitions: asked }))
    }

    fn decide_configure(&self, asked: Reconfiguration) -> Decision {
        super::check_name(&asked.name)?;
        // As in Kafka, a bad setting is reported before a missing topic.
        let topic = self.topics.by_name(&asked.name);
        let kept = topic.filter(|_| !asked.replace).map(|topic| topic.overrides.clone());
        let overrides = topic::edit(kept.unwrap_or_default(), asked.edits)?;
        let id = topic.ok_or(CatalogError::UnknownName)?.id;
        Ok((id, Change::Configured { id, overrides }))
    }

    fn check_room(&self, added: usize) -> Result<(), CatalogError> {
        let (held, limit) = (self.topics.partition_count(), self.partitions_max);
        if held + added > limit {
            return Err(CatalogError::PartitionLimit { added, held, limit });
        }
        Ok(())
    }

    fn is_usable(&self, id: Uuid) -> bool {
        // Kafka reserves ids 0 and 1. Its tools print ids in URL-safe base64, and would take one
        // that starts with digit 62, '-', for a flag.
        let reserved = id.as_u128() <= 1 || id.as_bytes()[0] >> 2 == 62;
        !reserved && self.topics.by_id(id).is_none() && !self.deleting.contains(&id)
    }
}

/// For each key, whether another equals it.
fn repeated<K: Eq + Hash>(keys: impl Iterator<Item = K>) -> Vec<bool> {
    let mut first_seen = HashMap::new();
    let mut repeated = Vec::new();
    for (position, key) in keys.enumerate() {
        let first = *first_seen.entry(key).or_insert(position);
        repeated.push(first != position);
        repeated[first] |= first != position;
    }
    repeated
}

fn assigned_partitions(assignments: &[Assignment]) -> Result<i32, CatalogError> {
    assignments.iter().try_for_each(|assignment| check_nodes(&assignment.nodes))?;
    let mut indexes: Vec<i32> = assignments.iter().map(|a| a.partition).collect();
    indexes.sort_unstable();
    let count = i32::try_from(indexes.len()).unwrap_or(i32::MAX);
    if !indexes.into_iter().eq(0..count) {
        let cause = format!("must name each partition from 0 to {} once", count - 1);
        return Err(CatalogError::InvalidAssignment(cause));
    }
    Ok(count)
}

pub fn check_nodes(nodes: &[i32]) -> Result<(), CatalogError> {
    let cause = match (nodes.iter().find(|&&node| node != NODE_ID), nodes.len()) {
        (None, 1) => return Ok(()),
        (Some(node), _) => format!("names node {node}, but the only node is {NODE_ID}"),
        (None, 0) => "gives a partition no node".to_owned(),
        (None, _) => format!("names node {NODE_ID} more than once for one partition"),
    };
    Err(CatalogError::InvalidAssignment(cause))
}
