//! The assignors of the consumer protocol.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashSet};

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{Partition, Partitions};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Assignor {
    /// As even as the subscriptions allow, moving as little as that takes.
    #[default]
    Uniform,
    /// The same consecutive partitions of each topic, so that joins line up.
    Range,
}

pub struct Subscriber<'a> {
    pub topics: &'a BTreeSet<Uuid>,
    pub previous: &'a Partitions,
}

impl Assignor {
    pub fn name(self) -> &'static str {
        match self {
            Assignor::Uniform => "uniform",
            Assignor::Range => "range",
        }
    }

    pub fn named(name: &str) -> Option<Assignor> {
        [Assignor::Uniform, Assignor::Range].into_iter().find(|assignor| assignor.name() == name)
    }

    /// `topics` has the partition count of every subscribed topic. The result is in member order.
    pub(super) fn assign(
        self,
        members: &[Subscriber],
        topics: &BTreeMap<Uuid, i32>,
    ) -> Vec<Partitions> {
        match self {
            Assignor::Uniform => uniform(members, topics),
            Assignor::Range => range(members, topics),
        }
    }
}

fn readers_by_topic(members: &[Subscriber]) -> BTreeMap<Uuid, Vec<usize>> {
    let mut readers = BTreeMap::<Uuid, Vec<usize>>::new();
    for (index, member) in members.iter().enumerate() {
        member.topics.iter().for_each(|&topic| readers.entry(topic).or_default().push(index));
    }
    readers
}

fn range(members: &[Subscriber], topics: &BTreeMap<Uuid, i32>) -> Vec<Partitions> {
    let mut shares = vec![Partitions::new(); members.len()];
    for (topic, readers) in readers_by_topic(members) {
        let (count, mut partitions) = (topics[&topic] as usize, 0..topics[&topic]);
        for (rank, &reader) in readers.iter().enumerate() {
            let share = count / readers.len() + usize::from(rank < count % readers.len());
            shares[reader].extend(partitions.by_ref().take(share).map(|index| (topic, index)));
        }
    }
    shares
}

/// Each member's partitions, and the members by how many they have.
struct Shares {
    held: Vec<Partitions>,
    by_load: BTreeSet<(usize, usize)>,
}

impl Shares {
    fn change(&mut self, member: usize, change: impl FnOnce(&mut Partitions) -> bool) {
        self.by_load.remove(&(self.held[member].len(), member));
        change(&mut self.held[member]);
        self.by_load.insert((self.held[member].len(), member));
    }

    /// The member with the least that could take one of `donor`'s and still have fewer.
    fn relief(&self, members: &[Subscriber], donor: usize) -> Option<(usize, Partition)> {
        let lighter =
            self.by_load.iter().take_while(|&&(load, _)| load + 1 < self.held[donor].len());
        lighter.copied().find_map(|(_, receiver)| {
            Some((receiver, last_of_shared_topic(&self.held[donor], members[receiver].topics)?))
        })
    }
}

/// Of the first of `topics` that `held` has any of. Each side leaps to the other's next topic, since
/// a walk would pass again over all that earlier moves have taken.
fn last_of_shared_topic(held: &Partitions, topics: &BTreeSet<Uuid>) -> Option<Partition> {
    let mut wanted = *topics.first()?;
    loop {
        let &(found, _) = held.range((wanted, 0)..).next()?;
        if found == wanted {
            return held.range(..=(found, i32::MAX)).next_back().copied();
        }
        wanted = *topics.range(found..).next()?;
    }
}

fn uniform(members: &[Subscriber], topics: &BTreeMap<Uuid, i32>) -> Vec<Partitions> {
    let mut taken = HashSet::new();
    let keep = |member: &Subscriber| {
        let valid =
            |&(topic, index): &Partition| member.topics.contains(&topic) && index < topics[&topic];
        member.previous.iter().copied().filter(|kept| valid(kept) && taken.insert(*kept)).collect()
    };
    let held: Vec<Partitions> = members.iter().map(keep).collect();
    let mut shares = Shares { by_load: held.iter().map(Partitions::len).zip(0..).collect(), held };

    // Topics with few readers leave little choice, so they go first.
    let mut by_choice = Vec::from_iter(readers_by_topic(members));
    by_choice.sort_by_key(|(_, readers)| readers.len());
    for (topic, readers) in by_choice {
        let mut free =
            (0..topics[&topic]).filter(|&index| !taken.contains(&(topic, index))).peekable();
        if free.peek().is_none() {
            continue;
        }
        let mut lightest: BTreeSet<_> =
            readers.iter().map(|&r| (shares.held[r].len(), r)).collect();
        for index in free {
            let Some((load, reader)) = lightest.pop_first() else { break };
            shares.change(reader, |held| held.insert((topic, index)));
            lightest.insert((load + 1, reader));
        }
    }

    // Every move brings two loads closer, so this ends.
    loop {
        let mut donors: BTreeSet<_> =
            shares.by_load.iter().map(|&(load, m)| (Reverse(load), m)).collect();
        let mut moved = false;
        while let Some((_, donor)) = donors.pop_first() {
            if let Some((receiver, partition)) = shares.relief(members, donor) {
                shares.change(donor, |held| held.remove(&partition));
                shares.change(receiver, |held| held.insert(partition));
                donors.insert((Reverse(shares.held[donor].len()), donor));
                moved = true;
            }
        }
        if !moved {
            return shares.held;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assign(
        assignor: Assignor,
        subscriptions: &[BTreeSet<Uuid>],
        previous: &[Partitions],
        topics: &BTreeMap<Uuid, i32>,
    ) -> Vec<Partitions> {
        let members = subscriptions.iter().zip(previous);
        let members: Vec<_> =
            members.map(|(topics, previous)| Subscriber { topics, previous }).collect();
        let shares = assignor.assign(&members, topics);
        let wanted: BTreeSet<_> = subscriptions.iter().flatten().collect();
        let expected =
            wanted.into_iter().flat_map(|&id| (0..topics[&id]).map(move |index| (id, index)));
        let mut given: Vec<_> = shares.iter().flatten().copied().collect();
        given.sort();
        assert!(given.into_iter().eq(expected), "each partition has exactly one owner");
        assert!(
            members
                .iter()
                .zip(&shares)
                .all(|(m, share)| share.iter().all(|p| m.topics.contains(&p.0)))
        );
        shares
    }

    fn random_topics(rng: &mut fastrand::Rng) -> BTreeMap<Uuid, i32> {
        (0..rng.u128(1..6)).map(|id| (Uuid::from_u128(id), rng.i32(1..40))).collect()
    }

    #[test]
    fn uniform_is_even_and_moves_only_what_a_newcomer_needs() {
        for seed in 0..50 {
            let topics = random_topics(&mut fastrand::Rng::with_seed(seed));
            let (mut subscriptions, mut shares) = (Vec::new(), Vec::new());
            for _ in 0..12 {
                subscriptions.push(topics.keys().copied().collect());
                shares.push(Partitions::new());
                let next = assign(Assignor::Uniform, &subscriptions, &shares, &topics);
                let loads = || next.iter().map(Partitions::len);
                assert!(loads().max().unwrap() - loads().min().unwrap() <= 1, "seed {seed}");
                let old = shares.len() - 1;
                assert!(
                    next[..old].iter().zip(&shares).all(|(now, before)| now.is_subset(before)),
                    "seed {seed}"
                );
                shares = next;
            }
        }
    }

    #[test]
    fn uniform_leaves_no_move_that_would_even_out_different_subscriptions() {
        for seed in 0..200 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (topics, mut shares) = (random_topics(&mut rng), vec![Partitions::new(); 7]);
            for _ in 0..3 {
                let choose = |_| topics.keys().copied().filter(|_| rng.bool()).collect();
                let subscriptions: Vec<BTreeSet<_>> = (0..7).map(choose).collect();
                shares = assign(Assignor::Uniform, &subscriptions, &shares, &topics);
                for (share, wanted) in shares.iter().zip(&subscriptions) {
                    let mut heavier =
                        shares.iter().filter(|other| other.len() > share.len() + 1).flatten();
                    assert!(heavier.all(|(topic, _)| !wanted.contains(topic)), "seed {seed}");
                }
            }
        }
    }

    #[test]
    fn uniform_halves_very_many_topics_for_a_newcomer() {
        let topics = BTreeMap::from_iter((0..40_000).map(|id| (Uuid::from_u128(id), 1)));
        let subscriptions = vec![topics.keys().copied().collect(); 2];
        let previous = [topics.keys().map(|&id| (id, 0)).collect(), Partitions::new()];
        let shares = assign(Assignor::Uniform, &subscriptions, &previous, &topics);
        assert_eq!((shares[0].len(), shares[1].len()), (20_000, 20_000));
    }

    #[test]
    fn range_gives_a_member_the_same_partitions_of_each_topic() {
        let topics = BTreeMap::from([1, 2].map(|id| (Uuid::from_u128(id), 5)));
        let subscriptions = vec![topics.keys().copied().collect(); 2];
        let shares = assign(Assignor::Range, &subscriptions, &vec![Partitions::new(); 2], &topics);
        let indexes =
            |share: &Partitions| share.iter().map(|&(_, index)| index).collect::<Vec<_>>();
        assert_eq!(
            (indexes(&shares[0]), indexes(&shares[1])),
            (vec![0, 1, 2, 0, 1, 2], vec![3, 4, 3, 4])
        );
    }
}
