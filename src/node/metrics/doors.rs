//! The metrics of the doors for MQTT, HTTP, OTLP and syslog.

use super::exposition::Page;
use crate::node::status::DoorStatus;

/// A name, its help, and how to read it.
type Count = (&'static str, &'static str, fn(&DoorStatus) -> u64);

#[rustfmt::skip]
const COUNTS: &[Count] = &[
    ("door_records", "Records that came through the door and are durable.", |d| d.records),
    ("door_bytes", "Their bytes, with keys and headers.", |d| d.bytes),
    ("door_refused", "Messages or requests whose sender was told that they were not stored.", |d| d.refused),
    ("door_dropped", "Messages that are lost, since their sender could not be told.", |d| d.dropped),
    ("door_unparsed", "Syslog messages that came without a priority, and so have no fields.", |d| d.unparsed),
];

pub fn add(page: &mut Page, doors: &[DoorStatus]) {
    let series = |read: fn(&DoorStatus) -> u64| {
        doors.iter().map(move |it| (vec![("protocol", it.protocol.name().into())], read(it) as f64))
    };
    page.gauges("door_connections", "Open connections to the door.", series(|it| it.connections));
    for &(name, help, read) in COUNTS {
        page.counters(name, help, series(read));
    }
}
