//! A node with a protected listener, a user and a quota.

use super::fixture::{Rig, event, status};
use crate::node::status::{Protection, Status};
use crate::stats::{Counter, EventKind};

fn secured() -> Status {
    let mut status = status("");
    let (address, sasl) = (status.listeners[0], vec!["SCRAM-SHA-512".into()]);
    status.security.listeners.push(Protection {
        address,
        tls: true,
        client_certificates: false,
        sasl,
    });
    let usage = &mut status.clients[0].usage;
    (usage.user, usage.throttled_ms) = (Some("pump\x1b".into()), 4200);
    status.counters.insert(Counter::FailedLogins.name().into(), 3);
    status.events.push(event(EventKind::Denied, "the password of user \"pump\" is wrong", 1, 3));
    status
}

#[test]
fn the_page_of_clients_shows_users_throttling_and_protection() {
    insta::assert_snapshot!("clients", Rig::new(secured(), 80, 24).press("6").screen());
}

#[test]
fn records_are_read_through_an_open_listener_if_there_is_one() {
    let source = |status| Rig::new(status, 80, 24).press("4\n\n").app.source().unwrap();
    let mut status = secured();
    assert!(source(status.clone()).is_protected);
    status.listeners.push("127.0.0.1:9".parse().unwrap());
    let open = source(status);
    assert_eq!((open.address.port(), open.is_protected), (9, false));
}
