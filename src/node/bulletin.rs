//! Writes the node's status and alerts to the status topic: at each interval, and when an alert
//! comes or goes. `docs/monitoring.md` describes a report.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tokio::time::timeout;

use super::Node;
use super::history::Fresh;
use super::status::{Advice, DiskStatus, Scope, Severity, Status, UplinkStatus};
use crate::broker::is_status_ring;
use crate::config::StatusTopic;
use crate::stats::{Event, EventKind, Urgency};
use crate::text::clipped;

/// How soon a new alert is noticed, which also bounds the reports of one that flaps.
const LOOK_PERIOD: Duration = Duration::from_secs(5);
const ALERTS_MAX: usize = 20;
const EVENTS_MAX: usize = 10;
const TEXT_BYTES_MAX: usize = 400;

impl Node {
    pub(super) async fn issue_bulletins(self: Rc<Self>) {
        let (mut fresh, mut last) = (Fresh::default(), None);
        loop {
            let settings = self.shared.config.load().status.clone();
            let Some(site) = &settings.site else {
                last = None;
                self.monitor.outdated.notified().await;
                continue;
            };
            let is_told = |(at, used, alerts): &(Instant, StatusTopic, _)| {
                at.elapsed() < settings.interval && *used == settings && *alerts == self.alerts()
            };
            if !last.as_ref().is_some_and(is_told) {
                let began = Instant::now();
                let status = self.status(&Scope::default()).await;
                let mut told = fresh.clone();
                let report = report(&settings, &status, told.among(status.events.clone()));
                // After a failure, the next look tries again with the same events.
                last = None;
                if self.write_report(&settings.topic, site, &report).await {
                    (fresh, last) = (told, Some((began, settings.clone(), codes(&status.advice))));
                }
            }
            let waited = last.as_ref().map_or(Duration::ZERO, |(at, ..)| at.elapsed());
            let pause = settings.interval.saturating_sub(waited).min(LOOK_PERIOD);
            let _ = timeout(pause, self.monitor.outdated.notified()).await;
        }
    }

    /// It wakes no shard.
    fn alerts(&self) -> BTreeSet<(String, Severity)> {
        codes(&self.advised(&Scope::brief()).advice)
    }

    /// Returns whether it is written.
    async fn write_report(&self, name: &str, site: &str, report: &Value) -> bool {
        let written = self.shared.write_status(name, site, report.to_string().as_bytes()).await;
        let (config, catalog) = (self.shared.config.load(), self.shared.catalog.load());
        let is_unbounded = config.status.is_at(name)
            && catalog.by_name(name).is_some_and(|topic| !is_status_ring(&config, topic));
        let trouble = match &written {
            Err(cause) => format!("cannot write to the status topic {name}: {cause}"),
            Ok(()) if is_unbounded => format!(
                "the status topic {name} can grow without bound: give it retention.bytes, or \
                 choose another status.topic"
            ),
            Ok(()) => return true,
        };
        self.report_as(EventKind::UplinkTrouble, trouble);
        written.is_ok()
    }
}

fn is_alert(advice: &&Advice) -> bool {
    advice.severity != Severity::Hint
}

/// Without a new survey, an idle shard looks like a silent one.
fn codes(advice: &[Advice]) -> BTreeSet<(String, Severity)> {
    let alerts = advice.iter().filter(is_alert).filter(|alert| alert.code != "shard_silent");
    alerts.map(|alert| (alert.code.clone(), alert.severity)).collect()
}

fn short(text: &str) -> &str {
    clipped(text, TEXT_BYTES_MAX)
}

fn report(settings: &StatusTopic, status: &Status, mut events: Vec<Event>) -> Value {
    let alerts = Vec::from_iter(status.advice.iter().filter(is_alert));
    events.retain(|event| event.kind.urgency() > Urgency::Info);
    events.sort_by_key(|event| Reverse((event.kind.urgency(), event.time_ms)));
    let seconds = settings.interval.as_secs() as usize;
    let totals = &status.totals;
    json!({
        "site": settings.site,
        "time_ms": status.time_ms,
        "clock_synchronised": status.process.clock_synchronised,
        "interval_s": seconds,
        "cluster_id": status.cluster_id,
        "version": status.version,
        "uptime_s": status.uptime_s,
        "condition": alerts.first().map_or(json!("ok"), |worst| json!(worst.severity)),
        "alerts": Vec::from_iter(alerts.iter().take(ALERTS_MAX).map(|one| alert(one))),
        "events": Vec::from_iter(events.iter().take(EVENTS_MAX).map(event)),
        "records_in_rate": status.lately(seconds, |sample| sample.records_in).ceil() as u64,
        "bytes_in_rate": status.lately(seconds, |sample| sample.bytes_in).ceil() as u64,
        "connections": status.process.connections,
        "stored_bytes": totals.stored_bytes,
        "lag_records": totals.lag_records,
        "lag_seconds": totals.lag_seconds as u64,
        "most_lagging": totals.most_lagging.as_deref().map(short),
        "disks": Vec::from_iter(status.disks.iter().map(disk)),
        "uplinks": Vec::from_iter(status.uplinks.iter().map(uplink)),
    })
}

fn alert(advice: &Advice) -> Value {
    json!({
        "code": advice.code,
        "severity": advice.severity,
        "finding": short(&advice.finding),
        "evidence": short(&advice.shareable_evidence()),
    })
}

fn event(event: &Event) -> Value {
    json!({
        "kind": event.kind,
        "time_ms": event.time_ms,
        "count": event.count,
        "message": short(&event.kind.shareable(&event.message)),
    })
}

fn disk(disk: &DiskStatus) -> Value {
    json!({
        "path": short(&disk.path),
        "state": disk.condition().to_lowercase(),
        "room_bytes": disk.room_bytes,
        "full_in_s": disk.full_in_s,
    })
}

fn uplink(uplink: &UplinkStatus) -> Value {
    json!({
        "name": uplink.name,
        "state": uplink.condition(),
        "backlog_bytes": uplink.backlog_bytes,
        "backlog_seconds": uplink.backlog_seconds as u64,
        "lost_records": uplink.lost_records,
    })
}
