//! What has come through the doors for MQTT, HTTP, OTLP and syslog.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use crate::broker::Shared;
use crate::config::Protocol;
use crate::node::Node;
use crate::stats::DoorCounter;

/// All listeners of one protocol. Counts are since the start.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct DoorStatus {
    pub protocol: Protocol,
    pub addresses: Vec<SocketAddr>,
    pub connections: u64,
    /// Durable. Bytes are before compression, with keys and headers.
    pub records: u64,
    pub bytes: u64,
    pub records_rate: f64,
    pub bytes_rate: f64,
    /// Messages or requests whose sender was told that they were not stored.
    pub refused: u64,
    /// Messages that are lost, since their sender could not be told.
    pub dropped: u64,
    /// Syslog messages without a priority, which are kept without fields.
    pub unparsed: u64,
}

impl DoorStatus {
    /// Such as `, 2 refused`. Empty if there are none.
    pub fn troubles(&self) -> String {
        let all = [(self.unparsed, "unparsed"), (self.refused, "refused"), (self.dropped, "LOST")];
        let seen = all.into_iter().filter(|&(number, _)| number > 0);
        seen.map(|(number, word)| format!(", {number} {word}")).collect()
    }

    pub fn place(&self) -> String {
        match &self.addresses[..] {
            [] => "closed".into(),
            all => Vec::from_iter(all.iter().map(ToString::to_string)).join(", "),
        }
    }
}

pub(super) fn total(shared: &Shared, protocol: Protocol, counter: DoorCounter) -> u64 {
    shared.stats.iter().map(|stats| stats.door(protocol).get(counter)).sum()
}

impl Node {
    /// Those that have a listener, or have been used.
    pub(super) fn doors_status(&self) -> Vec<DoorStatus> {
        let door = |&(_, protocol): &(&str, Protocol)| {
            let total = |counter| total(&self.shared, protocol, counter);
            let [records_rate, bytes_rate] = self.monitor.readings.borrow().door_rates(protocol);
            let (closed, opened) = (total(DoorCounter::Closed), total(DoorCounter::Opened));
            let door = DoorStatus {
                protocol,
                addresses: self.doors.addresses_of(protocol),
                connections: opened.saturating_sub(closed),
                records: total(DoorCounter::Records),
                bytes: total(DoorCounter::Bytes),
                records_rate,
                bytes_rate,
                refused: total(DoorCounter::Refused),
                dropped: total(DoorCounter::Dropped),
                unparsed: total(DoorCounter::Unparsed),
            };
            let is_used = opened + door.records + door.dropped > 0;
            (protocol != Protocol::Kafka && (is_used || !door.addresses.is_empty())).then_some(door)
        };
        Protocol::ALL.iter().filter_map(door).collect()
    }
}
