//! Sums up a group, and says why it is where it is.

use std::collections::{BTreeMap, HashSet};

use super::{Diagnosis, GroupStatus};
use crate::group::{GroupReport, PartitionReport, State};

/// A rebalance counts as recent for this long.
pub const RECENT_MS: i64 = 600_000;
/// Consumers commit every 5 s by default, so a group that keeps up shows about that much.
const LAGGING_SECONDS: f64 = 15.0;

pub fn is_rebalancing(state: State) -> bool {
    !matches!(state, State::Empty | State::Stable)
}

pub fn summarise(report: &GroupReport, busy: bool, time_ms: i64) -> GroupStatus {
    let all = || report.partitions_read();
    let owners: HashSet<_> = all().filter_map(|partition| partition.owner.as_ref()).collect();
    let lag_records = all().filter_map(|partition| partition.lag_records).sum();
    let (produce_rate, consume_rate) =
        all().fold((0.0, 0.0), |(p, c), one| (p + one.produce_rate, c + one.consume_rate));
    // The group has caught up when its last partition has.
    let mut waits = all()
        .filter(|partition| partition.lag_records > Some(0))
        .map(|partition| partition.catch_up_seconds);
    let reads_topics = report.listing.protocol_type == crate::group::CONSUMER_PROTOCOL;
    GroupStatus {
        listing: report.listing.clone(),
        members: report.members,
        idle_members: if reads_topics { report.members.saturating_sub(owners.len()) } else { 0 },
        partitions: report.partitions.len(),
        stuck_partitions: all().filter(|partition| partition.stuck).count(),
        lag_records,
        lag_seconds: all().filter_map(|partition| partition.lag_seconds).fold(0.0, f64::max),
        lag_trend: Vec::new(),
        produce_rate,
        consume_rate,
        catch_up_seconds: waits.try_fold(0.0, |longest: f64, wait| Some(longest.max(wait?))),
        unread_expires_seconds: all()
            .filter_map(|partition| partition.unread_expires_seconds)
            .reduce(f64::min),
        expiring_partitions: all().filter(|partition| partition.is_expiring()).count(),
        deleted_unread_records: all().map(|partition| partition.deleted_unread_records).sum(),
        recent_rebalances: report
            .rebalances
            .iter()
            .filter(|one| time_ms - one.time_ms < RECENT_MS)
            .count(),
        diagnosis: diagnose(report, owners.len(), busy),
    }
}

fn diagnose(report: &GroupReport, owners: usize, busy: bool) -> Diagnosis {
    let lagging = || {
        report
            .partitions_read()
            .filter(|partition| partition.overdue_seconds() > Some(LAGGING_SECONDS))
    };
    let owner = |partition: &PartitionReport| partition.owner.clone();
    let mut losing = BTreeMap::<String, i64>::new();
    for partition in lagging().filter(|partition| partition.catch_up_seconds.is_none()) {
        if let Some(id) = owner(partition) {
            *losing.entry(id).or_default() += partition.lag_records.unwrap_or(0);
        }
    }
    let is_alone = losing.len() < owners || owners == 1;
    if is_rebalancing(report.listing.state) {
        Diagnosis::Rebalancing
    } else if let Some(id) = lagging().find(|partition| partition.stuck).and_then(owner) {
        Diagnosis::Stuck(id)
    } else if report.members == 0
        && report.partitions.iter().all(|partition| partition.consume_rate == 0.0)
    {
        Diagnosis::NoMembers
    } else if lagging().next().is_none() {
        let waiting =
            report.partitions_read().filter(|one| one.lag_seconds > Some(LAGGING_SECONDS));
        waiting
            .filter_map(|one| one.held_by)
            .map(Diagnosis::HeldBack)
            .next()
            .unwrap_or(Diagnosis::KeepingUp)
    } else if lagging().all(|partition| partition.catch_up_seconds.is_some()) {
        Diagnosis::CatchingUp
    } else if busy && losing.len() == owners {
        Diagnosis::BrokerBusy
    } else if let Some((id, _)) =
        losing.into_iter().max_by_key(|&(_, lag)| lag).filter(|_| is_alone)
    {
        Diagnosis::SlowMember(id)
    } else {
        Diagnosis::AllMembersSlow
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::group::{Kind, Listing};

    /// Each member has one partition: its lag in seconds, and whether it gains.
    fn diagnosis(members: &[(f64, bool)], busy: bool) -> Diagnosis {
        summarise(&report(members), busy, 0).diagnosis
    }

    fn report(members: &[(f64, bool)]) -> GroupReport {
        let partition = |(index, &(seconds, gains)): (i32, &(f64, bool))| PartitionReport {
            owner: Some(index.to_string()),
            lag_records: Some(seconds as i64),
            lag_seconds: Some(seconds),
            catch_up_seconds: gains.then_some(1.0),
            ..PartitionReport::default()
        };
        let listing = Listing {
            id: "g".into(),
            kind: Kind::Classic,
            state: State::Stable,
            protocol_type: "consumer".into(),
        };
        // This one is of a topic that the group no longer reads.
        let forsaken = PartitionReport { owner: None, ..partition((9, &(9999.0, false))) };
        let partitions = (0..).zip(members).map(partition).chain([forsaken]).collect();
        GroupReport {
            listing,
            members: members.len(),
            roster: Vec::new(),
            partitions,
            rebalances: Vec::new(),
        }
    }

    #[test]
    fn a_member_that_waits_for_a_transaction_is_not_blamed() {
        for (members, expected) in [
            ([(5.0, false), (5.0, false)], Diagnosis::KeepingUp),
            ([(600.0, false), (5.0, false)], Diagnosis::HeldBack(7)),
            ([(600.0, false), (60.0, false)], Diagnosis::SlowMember("1".into())),
        ] {
            let mut report = report(&members);
            report.partitions[0].held_by = Some(7);
            assert_eq!(summarise(&report, false, 0).diagnosis, expected);
        }
    }

    #[test]
    fn the_broker_is_blamed_only_when_it_is_busy_and_every_member_falls_behind() {
        assert_eq!(diagnosis(&[(5.0, false), (4.0, false)], true), Diagnosis::KeepingUp);
        assert_eq!(diagnosis(&[(5.0, false), (60.0, true)], true), Diagnosis::CatchingUp);
        assert_eq!(
            diagnosis(&[(5.0, false), (60.0, false)], true),
            Diagnosis::SlowMember("1".into())
        );
        assert_eq!(diagnosis(&[(60.0, false), (60.0, false)], false), Diagnosis::AllMembersSlow);
        assert_eq!(diagnosis(&[(60.0, false), (60.0, false)], true), Diagnosis::BrokerBusy);
    }
}
