//! The metrics of uplinks.

use super::exposition::{Page, label};
use super::figures::{Figure, add_gauges};
use crate::node::status::{LinkState, UplinkStatus};

#[rustfmt::skip]
const GAUGES: &[Figure<UplinkStatus>] = &[
    ("uplink_up", "1 if the last exchange with the other cluster succeeded.", |u| (u.state == LinkState::Up).into()),
    ("uplink_backlog_records", "Records that have not been forwarded.", |u| u.backlog_records as f64),
    ("uplink_backlog_bytes", "Their size as stored.", |u| u.backlog_bytes as f64),
    ("uplink_backlog_seconds", "How long the oldest of them has waited.", |u| u.backlog_seconds),
    ("uplink_held_partitions", "Partitions that wait to be tried again.", |u| u.held_partitions as f64),
];

#[rustfmt::skip]
const COUNTERS: &[Figure<UplinkStatus>] = &[
    ("uplink_sent_records", "Records that the other cluster has taken for good.", |u| u.sent_records as f64),
    ("uplink_sent_bytes", "The size of their batches as sent.", |u| u.sent_bytes as f64),
    ("uplink_restamped_records", "Records that were given the time of sending.", |u| u.restamped_records as f64),
    ("uplink_lost_records", "Records that will never be forwarded, over all starts.", |u| u.lost_records as f64),
];

pub fn add(page: &mut Page, uplinks: &[UplinkStatus]) {
    let all = Vec::from_iter(uplinks.iter().map(|one| (vec![("uplink", label(&one.name))], one)));
    add_gauges(page, GAUGES, &all);
    for &(name, help, read) in COUNTERS {
        page.counters(name, help, all.iter().map(|(labels, one)| (labels.clone(), read(one))));
    }
    let drains = all.iter().filter_map(|(labels, one)| Some((labels.clone(), one.drain_seconds?)));
    page.gauges("uplink_drain_seconds", "Until the backlog is gone, if it shrinks.", drains);
}
