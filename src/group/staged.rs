//! Offsets that transactions have committed for a group, and that count only if those commit.

use std::collections::BTreeMap;

use super::records::Change;
use super::{Offset, Partition};

/// For each partition, producer ids in the order of their commits. As in Kafka the commit that was
/// written last wins, so one that a later one has overtaken has lost its offset.
#[derive(Default)]
pub struct Staged(BTreeMap<Partition, Vec<(i64, Option<Offset>)>>);

impl Staged {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn partitions(&self) -> impl Iterator<Item = Partition> {
        self.0.keys().copied()
    }

    pub fn holds(&self, partition: &Partition) -> bool {
        self.0.contains_key(partition)
    }

    pub fn producers(&self) -> impl Iterator<Item = i64> {
        self.0.values().flatten().map(|&(producer, _)| producer)
    }

    pub fn stage(&mut self, producer: i64, partition: Partition, offset: Option<Offset>) {
        let commits = self.0.entry(partition).or_default();
        commits.retain(|&(other, _)| other != producer);
        commits.push((producer, offset));
    }

    pub fn overtake(&mut self, partition: &Partition) {
        self.0.get_mut(partition).into_iter().flatten().for_each(|(_, offset)| *offset = None);
    }

    pub fn forget(&mut self, partition: &Partition) {
        self.0.remove(partition);
    }

    /// Takes out a producer's commits, and returns those that now count.
    pub fn conclude(&mut self, producer: i64, committed: bool) -> Vec<(Partition, Offset)> {
        let mut winners = Vec::new();
        self.0.retain(|&partition, commits| {
            if let Some(index) = commits.iter().position(|&(other, _)| other == producer)
                && let (_, Some(offset)) = commits.remove(index)
                && committed
            {
                commits[..index].iter_mut().for_each(|(_, earlier)| *earlier = None);
                winners.push((partition, offset));
            }
            !commits.is_empty()
        });
        winners
    }

    pub fn as_changes(&self) -> impl Iterator<Item = Change> {
        self.0.iter().flat_map(|(&partition, commits)| {
            commits.iter().map(move |(producer, offset)| Change::Staged {
                producer: *producer,
                offsets: vec![(partition, offset.clone())],
            })
        })
    }
}
