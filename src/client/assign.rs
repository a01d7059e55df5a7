//! How a member shares out partitions when it leads its group.

use std::collections::{BTreeMap, HashMap};

use crate::wire::consumer::{Subscription, TopicPartitions};

/// Gives each topic's subscribers equal shares, the first ones one more.
///
/// A member keeps what it still owns, up to its share. What it owns beyond that goes to nobody
/// until it has let go and joined again. Where nobody owns anything, this is Kafka's `range`.
pub fn assign(
    members: &[Subscription],
    partition_counts: &BTreeMap<String, i32>,
) -> Vec<TopicPartitions> {
    let mut owners = HashMap::new();
    let mut subscribers = HashMap::<&str, Vec<usize>>::new();
    for (index, member) in members.iter().enumerate() {
        for (topic, partitions) in &member.owned {
            owners.extend(partitions.iter().map(|&partition| ((topic.as_str(), partition), index)));
        }
        member.topics.iter().for_each(|topic| subscribers.entry(topic).or_default().push(index));
    }
    let mut assigned = vec![TopicPartitions::new(); members.len()];
    for (topic, &count) in partition_counts {
        let Some(subscribers) = subscribers.get(topic.as_str()) else { continue };
        let owner = |partition| owners.get(&(topic.as_str(), partition)).copied();
        let (each, extra) =
            (count as usize / subscribers.len(), count as usize % subscribers.len());
        let share = |turn: usize| each + usize::from(turn < extra);
        let mut kept = vec![Vec::new(); subscribers.len()];
        let mut loose = Vec::new();
        for partition in 0..count {
            match owner(partition).and_then(|owner| subscribers.binary_search(&owner).ok()) {
                Some(turn) if kept[turn].len() < share(turn) => kept[turn].push(partition),
                _ => loose.push(partition),
            }
        }
        let mut loose = loose.into_iter();
        for (turn, mut partitions) in kept.into_iter().enumerate() {
            let gained = loose.by_ref().take(share(turn) - partitions.len());
            partitions.extend(gained.filter(|&partition| owner(partition).is_none()));
            if !partitions.is_empty() {
                assigned[subscribers[turn]].push((topic.clone(), partitions));
            }
        }
    }
    assigned
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shares(owned: &[&[i32]], count: i32) -> Vec<Vec<i32>> {
        let member = |owned: &&[i32]| Subscription {
            topics: ["t".to_owned()].into(),
            owned: vec![("t".into(), owned.to_vec())],
            rack: None,
        };
        let members: Vec<_> = owned.iter().map(member).collect();
        let assigned = assign(&members, &[("t".into(), count), ("other".into(), 3)].into());
        assigned
            .into_iter()
            .map(|topics| topics.into_iter().flat_map(|(_, p)| p).collect())
            .collect()
    }

    #[test]
    fn members_that_own_nothing_get_ranges() {
        assert_eq!(shares(&[&[], &[], &[]], 7), [vec![0, 1, 2], vec![3, 4], vec![5, 6]]);
        assert_eq!(shares(&[&[], &[]], 1), [vec![0], vec![]]);
    }

    #[test]
    fn a_partition_moves_only_after_its_owner_lets_go() {
        assert_eq!(shares(&[&[], &[0, 1, 2, 3]], 4), [vec![], vec![0, 1]]);
        assert_eq!(shares(&[&[], &[0, 1]], 4), [vec![2, 3], vec![0, 1]]);
    }
}
