//! The open transactions, each with the groups that have read up to it.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};

use super::{TransactionStatus, TransactionsStatus};
use crate::catalog::Snapshot;
use crate::group::GroupReport;
use crate::txn::{Description, Participant};

const LISTED_MAX: usize = 100;
/// Of one transaction's partitions, and of the groups that it holds back.
const NAMES_MAX: usize = 20;

pub fn summarise(
    ids: usize,
    mut open: Vec<Description>,
    groups: &[GroupReport],
    catalog: &Snapshot,
) -> TransactionsStatus {
    let mut waiting = HashMap::<i64, BTreeSet<&str>>::new();
    for group in groups {
        for producer in group.partitions_read().filter_map(|partition| partition.held_by) {
            waiting.entry(producer).or_default().insert(&group.listing.id);
        }
    }
    open.sort_by_key(|one| (Reverse(age_ms(one)), one.producer.id));
    let nobody = BTreeSet::new();
    let status = |one: &Description| {
        describe(one, waiting.get(&one.producer.id).unwrap_or(&nobody), catalog)
    };
    TransactionsStatus {
        ids,
        open: open.len(),
        oldest_seconds: open.first().map_or(0, age_ms) as f64 / 1000.0,
        groups_held_back: BTreeSet::from_iter(waiting.values().flatten()).len(),
        listed: open.iter().take(LISTED_MAX).map(status).collect(),
    }
}

fn age_ms(transaction: &Description) -> i64 {
    transaction.started.map_or(0, |(_, age_ms)| age_ms)
}

fn describe(one: &Description, waiting: &BTreeSet<&str>, catalog: &Snapshot) -> TransactionStatus {
    let partitions = one.participants.iter().filter_map(|participant| match *participant {
        Participant::Partition(topic, index) => Some((catalog.by_id(topic)?.name.clone(), index)),
        Participant::Group(_) => None,
    });
    TransactionStatus {
        id: one.id.clone(),
        producer_id: one.producer.id,
        epoch: one.producer.epoch,
        state: one.phase.name().into(),
        age_seconds: age_ms(one) as f64 / 1000.0,
        timeout_seconds: f64::from(one.timeout_ms) / 1000.0,
        partition_count: partitions.clone().count(),
        partitions: partitions.take(NAMES_MAX).collect(),
        holds_back: waiting.iter().take(NAMES_MAX).map(|&id| id.into()).collect(),
        holds_back_count: waiting.len(),
    }
}
