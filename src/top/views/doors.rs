//! The doors for MQTT, HTTP, OTLP and syslog.

use ratatui::text::Span;

use super::Canvas;
use crate::node::status::DoorStatus;
use crate::text::counted;
use crate::top::format::Unit::*;
use crate::top::look::*;

/// Nothing, on a broker that speaks only Kafka's protocol.
pub fn draw(canvas: &mut Canvas) {
    let doors = &canvas.data.status.doors;
    if doors.is_empty() {
        return;
    }
    let state = match doors.iter().map(|door| door.dropped).sum::<u64>() {
        0 => Span::styled(" none lost ", FAINT),
        lost => Span::styled(format!(" {} lost ", counted(lost as usize, "message")), WARN),
    };
    let facts = doors.iter().map(|door| (door.protocol.name(), describe(door)));
    canvas.notice("Doors", state, &facts.collect());
}

fn describe(door: &DoorStatus) -> String {
    format!(
        "{}: {} open, {}, {}{}",
        door.place(),
        Count.show(door.connections as f64),
        Rate.show(door.records_rate),
        ByteRate.show(door.bytes_rate),
        door.troubles(),
    )
}
