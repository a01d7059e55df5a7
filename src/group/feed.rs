//! Committed offsets as the records of Kafka's `__consumer_offsets`, for the tools that read it.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use bytes::BufMut;
use uuid::Uuid;

use super::offsets::Stored;
use super::records::Change;
use super::state::Group;
use super::{Env, Now, Partition};

/// The versions of Kafka's OffsetCommitKey and OffsetCommitValue.
const KEY_VERSION: i16 = 1;
const VALUE_VERSION: i16 = 3;

/// Records share their names, since a long group id in every key could outgrow the memory.
pub struct FeedRecord {
    group: Arc<str>,
    topic: Arc<str>,
    partition: i32,
    /// `None` for an offset that is gone.
    pub value: Option<Vec<u8>>,
}

/// What has changed in one coordinator since its records were last taken.
#[derive(Default)]
pub struct Feed {
    touched: BTreeMap<String, BTreeSet<Partition>>,
    /// Of the topics in the records so far. The catalog forgets the name of a deleted one.
    names: HashMap<Uuid, Arc<str>>,
}

impl Feed {
    pub fn has_news(&self) -> bool {
        !self.touched.is_empty()
    }

    pub fn touch(&mut self, id: &str, partitions: impl Iterator<Item = Partition>) {
        let mut partitions = partitions.peekable();
        if partitions.peek().is_some() {
            self.touched.entry(id.into()).or_default().extend(partitions);
        }
    }

    /// Before the change is applied.
    pub fn note(&mut self, id: &str, group: &Group, change: &Change) {
        match change {
            Change::Committed { offsets, .. } => self.touch(id, offsets.iter().map(|one| one.0)),
            Change::Forgotten(partitions) => self.touch(id, partitions.iter().copied()),
            Change::Concluded { committed: true, .. } => self.touch(id, group.staged.partitions()),
            Change::Deleted => self.touch(id, group.committed_partitions()),
            _ => {}
        }
    }

    /// One record for each offset that has changed, however often.
    pub fn take<'a>(
        &mut self,
        all: impl Iterator<Item = (&'a str, &'a Group)>,
        find: impl Fn(&str) -> Option<&'a Group>,
        env: &Env,
    ) -> Vec<FeedRecord> {
        let deleted: HashMap<_, _> =
            self.names.extract_if(|&topic, _| env.topics.name(topic).is_none()).collect();
        if !deleted.is_empty() {
            for (id, group) in all {
                self.touch(
                    id,
                    group.committed_partitions().filter(|at| deleted.contains_key(&at.0)),
                );
            }
        }
        // Those of deleted topics go first, since a new topic may have the same name.
        let (mut records, mut current) = (Vec::new(), Vec::new());
        for (id, partitions) in std::mem::take(&mut self.touched) {
            let (group, id) = (find(&id), Arc::<str>::from(id));
            for (topic, partition) in partitions {
                let record = |name: &Arc<str>, value| FeedRecord {
                    group: id.clone(),
                    topic: name.clone(),
                    partition,
                    value,
                };
                if let Some(name) = env.topics.name(topic) {
                    let name = self.names.entry(topic).or_insert_with(|| name.into());
                    let stored = group.and_then(|group| group.committed((topic, partition)));
                    current.push(record(name, stored.map(|stored| value(stored, env.now))));
                } else if let Some(name) = deleted.get(&topic) {
                    records.push(record(name, None));
                }
            }
        }
        records.append(&mut current);
        records
    }
}

impl FeedRecord {
    pub fn key(&self) -> Vec<u8> {
        let mut key = Vec::new();
        key.put_i16(KEY_VERSION);
        put_string(&mut key, &self.group);
        put_string(&mut key, &self.topic);
        key.put_i32(self.partition);
        key
    }
}

fn value(Stored { offset, stamp, .. }: &Stored, now: Now) -> Vec<u8> {
    let mut value = Vec::new();
    value.put_i16(VALUE_VERSION);
    value.put_i64(offset.offset);
    value.put_i32(offset.leader_epoch);
    put_string(&mut value, &offset.metadata);
    value.put_i64(now.wall_ms - stamp.age_ms(now));
    value
}

/// No request about groups may hold a longer string than this can.
fn put_string(out: &mut Vec<u8>, text: &str) {
    let text = &text[..text.floor_char_boundary(i16::MAX as usize)];
    out.put_i16(text.len() as i16);
    out.put_slice(text.as_bytes());
}
