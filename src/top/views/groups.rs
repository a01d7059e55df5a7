//! The list of groups, why each is where it is, and the way to a stuck record.

use ratatui::style::Style;

use super::group::{self, report};
use crate::node::status::{Diagnosis, GroupStatus};
use crate::text::counted;
use crate::top::data::Data;
use crate::top::format::{Unit::*, short_member};
use crate::top::look::*;
use crate::top::state::{Page, View};
use crate::top::table::{Builder, Cell, Facts, Key, Table, Value, number, text};
use crate::top::tail::Target;

const NO_GROUPS: &str = "No consumer groups yet.";

pub fn verdict(diagnosis: &Diagnosis) -> (&'static str, Style) {
    match diagnosis {
        Diagnosis::KeepingUp => ("keeping up", GOOD),
        Diagnosis::CatchingUp => ("catching up", ACCENT),
        Diagnosis::NoMembers => ("no members", FAINT),
        Diagnosis::Rebalancing => ("rebalancing", WARN),
        Diagnosis::Stuck(_) => ("STUCK", BAD),
        Diagnosis::SlowMember(_) => ("slow member", WARN),
        Diagnosis::AllMembersSlow => ("all slow", WARN),
        Diagnosis::BrokerBusy => ("broker busy", BAD),
        Diagnosis::HeldBack(_) => ("held back", WARN),
    }
}

fn cause(diagnosis: &Diagnosis) -> String {
    match diagnosis {
        Diagnosis::KeepingUp => "The group keeps up.".into(),
        Diagnosis::CatchingUp => "The group is behind, and gaining.".into(),
        Diagnosis::NoMembers => "Nobody is reading for this group.".into(),
        Diagnosis::Rebalancing => "Partitions are being handed out again.".into(),
        Diagnosis::Stuck(id) => {
            format!("{} is stuck on one record. Press o to see it.", short_member(id))
        }
        Diagnosis::SlowMember(id) => {
            format!("{} is too slow. The broker is not the cause.", short_member(id))
        }
        Diagnosis::AllMembersSlow => {
            "Every member is too slow. The broker is not the cause.".into()
        }
        Diagnosis::BrokerBusy => "The broker is the cause: a shard or a disk is saturated.".into(),
        Diagnosis::HeldBack(producer) => {
            format!("It waits for the open transaction of producer {producer}.")
        }
    }
}

pub fn facts(group: &GroupStatus) -> Facts {
    let outlook = match group.catch_up_seconds {
        _ if group.lag_records == 0 || group.diagnosis == Diagnosis::KeepingUp => String::new(),
        Some(seconds) => format!("; catches up in {}", Seconds.show(seconds)),
        None => "; not catching up".into(),
    };
    let lag = format!(
        "{} records, {}{outlook}; {} written, {} read",
        group.lag_records,
        Seconds.show(group.lag_seconds),
        Rate.show(group.produce_rate),
        Rate.show(group.consume_rate),
    );
    let members = format!(
        "{} ({} idle), {} ({} stuck), {:?}, {:?}",
        counted(group.members, "member"),
        group.idle_members,
        counted(group.partitions, "partition"),
        group.stuck_partitions,
        group.listing.state,
        group.listing.kind,
    );
    let mut facts = vec![("Why", cause(&group.diagnosis)), ("Lag", lag), ("Group", members)];
    facts.extend(loss(group).map(|loss| ("Loss", loss)));
    facts
}

fn loss(group: &GroupStatus) -> Option<String> {
    let coming = group
        .unread_expires_seconds
        .map(|left| format!("retention deletes unread records in {}", Seconds.show(left)));
    let past = (group.deleted_unread_records > 0)
        .then(|| format!("{} deleted unread", group.deleted_unread_records));
    coming.into_iter().chain(past).reduce(|coming, past| format!("{coming}; {past}"))
}

fn with_lag(data: &Data) -> Builder<'_, &GroupStatus> {
    Table::of("Groups", &data.status.groups, |group| (&group.listing.id, 0))
        .left("GROUP", 12, |group| text(&group.listing.id))
        .left("STATE", 11, |group| {
            let (word, style) = verdict(&group.diagnosis);
            text(word).styled(style)
        })
        .right("LAG", 6, |group| number(Count, group.lag_records as f64))
        .right("BEHIND", 7, |group| number(Seconds, group.lag_seconds))
        .largest_first()
        .right("TREND", 8, |group| {
            Cell(Value::Trend(&group.lag_trend), verdict(&group.diagnosis).1)
        })
}

/// Those furthest behind, for the overview.
pub fn glance(data: &Data) -> Table<'_> {
    with_lag(data).or_else(NO_GROUPS)
}

pub fn table(data: &Data) -> Table<'_> {
    with_lag(data)
        .right("CATCH UP", 9, |group| number(Seconds, group.catch_up_seconds))
        .right("MEMBERS", 8, |group| number(Count, group.members as f64))
        .right("REBAL", 6, |group| number(Count, group.recent_rebalances as f64))
        .optional()
        .right("EXPIRES", 8, |group| {
            number(Seconds, group.unread_expires_seconds)
                .styled_if(group.expiring_partitions > 0, BAD)
        })
        .optional()
        .right("IDLE", 5, |group| number(Count, group.idle_members as f64).styled(WARN))
        .optional()
        .right("STUCK", 6, |group| number(Count, group.stuck_partitions as f64).styled(BAD))
        .optional()
        .right("WRITTEN", 8, |group| number(Rate, group.produce_rate))
        .optional()
        .right("READ", 8, |group| number(Rate, group.consume_rate))
        .optional()
        .facts(facts)
        .opens(|group| Page::Group(group.listing.id.clone()))
        .or_else(NO_GROUPS)
}

fn selected_key<'a>(view: &View, data: &'a Data) -> Option<Key<'a>> {
    let table = super::tables(&view.page, data).into_iter().nth(view.pane)?;
    view.tables[view.pane].clone().arrange(&table).selected().map(table.key)
}

/// The group that is selected in the list, if it is stuck.
pub fn stuck_group<'a>(view: &View, data: &'a Data) -> Option<&'a String> {
    let (id, _) = selected_key(view, data).filter(|_| view.pane == 0)?;
    let group = data.status.groups.iter().find(|group| group.listing.id == id)?;
    (group.stuck_partitions > 0).then_some(&group.listing.id)
}

/// The stuck record of the selected member or partition, or else the first of its group.
pub fn stuck_record(view: &View, data: &Data) -> Result<Target, &'static str> {
    let (id, member) = match &view.page {
        Page::Groups => (stuck_group(view, data), None),
        Page::Group(id) => (Some(id), None),
        Page::Member(id, member) => (Some(id), Some(member)),
        _ => return Err("o opens a stuck record in Groups, view 5."),
    };
    let partitions =
        id.and_then(|id| report(data, id)).map_or(&[][..], |report| &report.partitions);
    let mut stuck = partitions
        .iter()
        .filter(|one| one.stuck && (member.is_none() || one.owner.as_ref() == member));
    let chosen = selected_key(view, data).and_then(|(name, number)| {
        stuck.clone().find(|one| {
            one.owner.as_deref() == Some(name)
                || (one.topic == name && i64::from(one.partition) == number)
        })
    });
    chosen.or_else(|| stuck.next()).map(group::next_record).ok_or("No member is stuck here.")
}
