//! Why consumer groups stall, fall behind or rebalance.

use super::{advice, span, worst_of};
use crate::config::quoted;
use crate::group::{Cause, CauseKind, GroupReport, Kind, Rebalance, State};
use crate::node::status::Severity::{Hint, Warning};
use crate::node::status::{Advice, Diagnosis, GroupStatus, RECENT_MS, Status};
use crate::text::counted;

/// Lag is known from commits, and a healthy Kafka Connect sink commits only once a minute.
pub(super) const BEHIND_SECONDS: f64 = 65.0;
/// A cooperative rebalance leaves members idle between its two rounds.
const SETTLED_MS: i64 = 10_000;

/// One is a crash, and no fault of a setting.
const MISSED_SESSIONS_MIN: usize = 2;
/// In a rolling restart each member comes back once. A group remembers only a few rebalances.
const COMEBACKS: std::ops::RangeInclusive<usize> = 3..=6;

type Rule = fn(&Group) -> Option<(f64, Advice)>;

const RULES: [Rule; 7] =
    [stuck, too_few_consumers, behind, poll_interval, session_timeout, churn, idle_consumers];

pub fn find(status: &Status) -> Vec<Advice> {
    let pairs = status.groups.iter().zip(&status.group_details);
    let groups =
        Vec::from_iter(pairs.map(|(sums, report)| Group { sums, report, now_ms: status.time_ms }));
    RULES.iter().flat_map(|rule| worst_of(groups.iter().filter_map(rule))).collect()
}

struct Group<'a> {
    sums: &'a GroupStatus,
    report: &'a GroupReport,
    now_ms: i64,
}

impl Group<'_> {
    fn name(&self) -> String {
        format!("group {}", quoted(&self.sums.listing.id))
    }

    fn member(&self, id: &str) -> String {
        match self.report.roster.iter().find(|member| member.member_id == id) {
            Some(member) => {
                let host = member.client.host.trim_start_matches('/');
                format!("client {} at {host}", quoted(&member.client.id))
            }
            None => format!("member {}", quoted(id)),
        }
    }

    fn assigned(&self) -> usize {
        self.report.partitions.iter().filter(|partition| partition.owner.is_some()).count()
    }

    fn staffing(&self) -> String {
        format!(
            "{} for {}",
            counted(self.sums.members, "member"),
            counted(self.assigned(), "partition")
        )
    }

    fn lag_seconds(&self) -> f64 {
        let losing = self.report.partitions_read().filter(|one| one.catch_up_seconds.is_none());
        losing.filter_map(|one| one.overdue_seconds()).fold(0.0, f64::max)
    }

    fn lag(&self) -> String {
        let GroupStatus { lag_records, consume_rate, produce_rate, .. } = self.sums;
        format!(
            "{lag_records} records and {} behind, reading {consume_rate:.0} a second while \
             {produce_rate:.0} arrive",
            span(self.lag_seconds())
        )
    }

    /// All members are slow, and some have a partition to give away.
    fn is_short_of_members(&self) -> bool {
        let all_slow = match self.sums.diagnosis {
            Diagnosis::AllMembersSlow => true,
            Diagnosis::SlowMember(_) => self.sums.members == 1,
            _ => false,
        };
        all_slow && (1..self.assigned()).contains(&self.sums.members)
    }

    fn recent(&self) -> impl Iterator<Item = &Rebalance> {
        self.report.rebalances.iter().filter(|one| self.now_ms - one.time_ms < RECENT_MS)
    }

    /// How many recent rebalances had this cause, and the evidence.
    fn rebalances_for(&self, kind: CauseKind) -> Option<(usize, String)> {
        fn cause_in(rebalance: &Rebalance, kind: CauseKind) -> Option<&Cause> {
            rebalance.causes.iter().find(|cause| cause.kind == kind)
        }
        let found = Vec::from_iter(self.recent().filter(|one| cause_in(one, kind).is_some()));
        let latest = found.last()?;
        let evidence = format!(
            "{} in ten minutes; the latest was {} ago, for member {}",
            counted(found.len(), "such rebalance"),
            span((self.now_ms - latest.time_ms).max(0) as f64 / 1000.0),
            quoted(&cause_in(latest, kind)?.subject)
        );
        Some((found.len(), evidence))
    }
}

fn stuck(group: &Group) -> Option<(f64, Advice)> {
    let mut stuck = group
        .report
        .partitions
        .iter()
        .filter(|one| one.stuck && one.lag_seconds >= Some(BEHIND_SECONDS));
    let first = stuck.next()?;
    let (offset, seconds) = (first.committed?, first.lag_seconds?);
    let others = match stuck.count() {
        0 => String::new(),
        count => format!("; the same goes for {}", counted(count, "other partition")),
    };
    let item = advice(
        "stuck_consumer",
        Warning,
        format!("{} is stuck on one offset", group.name()),
        format!(
            "{} does not get past offset {offset} of {}-{}, which arrived {} ago{others}",
            group.member(first.owner.as_ref()?),
            first.topic,
            first.partition,
            span(seconds)
        ),
        format!(
            "see the record with `weirlog consume {} -p {} --from {offset} -n 1`, and make the \
             consumer handle or skip it; if it does read on, make it commit (enable.auto.commit)",
            first.topic, first.partition
        ),
    );
    Some((seconds, item))
}

fn too_few_consumers(group: &Group) -> Option<(f64, Advice)> {
    (group.is_short_of_members() && group.lag_seconds() >= BEHIND_SECONDS).then(|| {
        let item = advice(
            "too_few_consumers",
            Warning,
            format!("{} falls behind with too few consumers", group.name()),
            format!("{}; {}", group.staffing(), group.lag()),
            format!("start more consumers with this group.id, up to {} in all", group.assigned()),
        );
        (group.lag_seconds(), item)
    })
}

fn behind(group: &Group) -> Option<(f64, Advice)> {
    if group.lag_seconds() < BEHIND_SECONDS || group.is_short_of_members() {
        return None;
    }
    // A group whose last member left in good order is a finished job.
    let has_died = || {
        let last = group.report.rebalances.last().and_then(|one| one.causes.last());
        last.is_some_and(|cause| {
            matches!(cause.kind, CauseKind::MissedSession | CauseKind::MissedPollInterval)
        })
    };
    let (cause, remedy) = match &group.sums.diagnosis {
        Diagnosis::SlowMember(id) => (
            format!("{} is slow", group.member(id)),
            "speed up that consumer's work on each record, or spread its keys over more partitions",
        ),
        Diagnosis::AllMembersSlow => (
            "all members are slow".into(),
            "speed up the work on each record, or add partitions and as many consumers",
        ),
        Diagnosis::BrokerBusy => (
            "a shard or the disk is saturated".into(),
            "relieve the broker: raise producers' linger.ms and set their compression.type",
        ),
        Diagnosis::NoMembers if has_died() => (
            "its last member timed out".into(),
            "start the consumer again, or delete the group if it is no longer wanted",
        ),
        _ => return None,
    };
    let (finding, evidence) =
        (format!("{} falls behind", group.name()), format!("{cause}; {}", group.lag()));
    Some((group.lag_seconds(), advice("group_behind", Warning, finding, evidence, remedy)))
}

fn poll_interval(group: &Group) -> Option<(f64, Advice)> {
    let (count, evidence) = group.rebalances_for(CauseKind::MissedPollInterval)?;
    let item = advice(
        "poll_interval",
        Warning,
        format!("{} rebalances because members poll too late", group.name()),
        evidence,
        "lower max.poll.records, or raise max.poll.interval.ms above the time that one poll's \
         records take",
    );
    Some((count as f64, item))
}

fn session_timeout(group: &Group) -> Option<(f64, Advice)> {
    let (count, evidence) = group.rebalances_for(CauseKind::MissedSession)?;
    let remedy = match group.sums.listing.kind {
        Kind::Classic => {
            "raise session.timeout.ms, keep heartbeat.interval.ms under a third of it, and look \
             for crashes, long pauses or a bad link"
        }
        Kind::Consumer => {
            "raise the broker's groups.session_timeout, and look for crashes, long pauses or a \
             bad link"
        }
    };
    let finding = format!("{} rebalances because sessions time out", group.name());
    (count >= MISSED_SESSIONS_MIN)
        .then(|| (count as f64, advice("session_timeout", Warning, finding, evidence, remedy)))
}

/// Only the Java client's classic protocol says that it left for a late poll. Others just leave.
fn churn(group: &Group) -> Option<(f64, Advice)> {
    let (mut away, mut comebacks) = (0, 0);
    for cause in group.recent().flat_map(|rebalance| &rebalance.causes) {
        match cause.kind {
            CauseKind::Left => away += 1,
            CauseKind::Joined if away > 0 => (away, comebacks) = (away - 1, comebacks + 1),
            _ => {}
        }
    }
    if comebacks < (group.sums.members + 1).clamp(*COMEBACKS.start(), *COMEBACKS.end()) {
        return None;
    }
    let item = advice(
        "member_churn",
        Warning,
        format!("{} rebalances because members leave and come back", group.name()),
        group.rebalances_for(CauseKind::Left)?.1,
        "a consumer leaves when it polls too late: raise max.poll.interval.ms or lower \
         max.poll.records; if it is being restarted, give it a group.instance.id",
    );
    Some((comebacks as f64, item))
}

fn idle_consumers(group: &Group) -> Option<(f64, Advice)> {
    let GroupStatus { listing, members, idle_members, .. } = group.sums;
    let is_settled = group.report.rebalances.last().is_none_or(|last| {
        group.now_ms - last.time_ms - last.duration_ms.unwrap_or(0) as i64 >= SETTLED_MS
    });
    if *idle_members == 0 || listing.state != State::Stable || !is_settled {
        return None;
    }
    let assigned = group.report.partitions.iter().find(|one| one.owner.is_some());
    let remedy = match assigned.map(|one| &one.topic) {
        None => "create the topics that it subscribes to, or mend their names".into(),
        Some(topic) if group.assigned() < *members => format!(
            "add partitions to {topic} (kafka-topics --alter --partitions), or stop the idle \
             consumers unless they stand by"
        ),
        Some(_) => "the assignor deals out each topic by itself: set \
                    partition.assignment.strategy to a sticky or round-robin one"
            .into(),
    };
    let finding = format!("{} has {}", group.name(), counted(*idle_members, "idle consumer"));
    Some((*idle_members as f64, advice("idle_consumers", Hint, finding, group.staffing(), remedy)))
}
