//! A node with listeners for MQTT and syslog.

use super::fixture::{Rig, status};
use crate::config::Protocol;
use crate::node::status::DoorStatus;

#[test]
fn the_page_of_clients_shows_each_door_and_what_it_has_lost() {
    let door = |protocol, address: &str| DoorStatus {
        protocol,
        addresses: vec![address.parse().unwrap()],
        connections: 12,
        records_rate: 2500.0,
        bytes_rate: 310_000.0,
        ..DoorStatus::default()
    };
    let mut status = status("");
    status.doors = vec![
        DoorStatus { refused: 2, ..door(Protocol::Mqtt, "0.0.0.0:1883") },
        DoorStatus { unparsed: 5, dropped: 31, ..door(Protocol::Syslog, "0.0.0.0:514") },
    ];
    status.clients[0].usage.protocol = Protocol::Mqtt;
    insta::assert_snapshot!("clients", Rig::new(status, 80, 24).press("6").screen());
}
