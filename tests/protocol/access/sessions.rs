//! How a login ends: by time, by the deletion of its user, or by a new rule for its listener.

use super::*;
use crate::moving::{STEADY, moves};

/// Kafka must have the same for this mechanism.
const SHORT: &str = "[security]\nsession_lifetime = \"2s\"";
const EXPIRING: &str = "SCRAM-SHA-512";

fn session(site: &Site, carrier: Carrier, user: &str) -> (Connection, i64) {
    let mut c = site.connect();
    let lifetime_ms = c.log_in(carrier, EXPIRING, (user, &PASSWORD)).unwrap();
    (c, lifetime_ms)
}

#[test]
fn a_session_ends_unless_it_logs_in_again() {
    let Some(mut site) = Site::start(SHORT) else { return };
    let user = site.user(&[]);
    site.log_in(&user);
    let (mut renewed, _) = session(&site, NEWEST, &user);
    let mut lapsing = CARRIERS.map(|carrier| {
        let (c, lifetime_ms) = session(&site, carrier, &user);
        let is_told = matches!(carrier, Carrier::Wrapped(1..));
        assert_eq!(lifetime_ms, if is_told { 2000 } else { 0 }, "{carrier:?}");
        c
    });
    for c in &mut lapsing {
        wait_for(|| !c.is_served());
    }
    // It has been quiet, so it may do so even after its time.
    assert_eq!(renewed.log_in(NEWEST, EXPIRING, (&user, &PASSWORD)), Ok(2000));
    assert!(renewed.is_served());
}

#[test]
fn a_second_login_keeps_its_user_and_its_mechanism_and_needs_the_password() {
    let Some(mut site) = Site::start(SHORT) else { return };
    let (user, other) = (site.user(&[]), site.user(&[]));
    site.log_in(&other);
    for (mechanism, account) in [
        (EXPIRING, (&*other, &**PASSWORD)),
        (EXPIRING, (&*user, "wrong")),
        ("SCRAM-SHA-256", (&*user, &**PASSWORD)),
    ] {
        let (mut c, _) = session(&site, NEWEST, &user);
        let outcome = c.log_in(NEWEST, mechanism, account);
        assert!(outcome.is_err() && !c.is_served(), "{mechanism} {}: {outcome:?}", account.0);
    }
}

#[test]
fn requests_in_flight_are_answered_before_a_second_login() {
    let Some(mut site) = Site::own("") else { return };
    let (topic, user) = (site.topic(), site.user(&[(Operation::Write, ResourceType::Topic)]));
    let (mut c, lifetime_ms) = session(&site, NEWEST, &user);
    assert_eq!(lifetime_ms, 0);
    (0..5).for_each(|_| c.send(BY_NAME, &produce_request(&topic, &[(0, batch(&["a"]))])));
    c.send(1, &new!(SaslHandshakeRequest, mechanism = text(EXPIRING)));
    for offset in 0..5 {
        assert_eq!(
            c.receive::<ProduceRequest>().responses[0].partition_responses[0].base_offset,
            offset
        );
    }
    assert_eq!(error(c.receive::<SaslHandshakeRequest>().error_code), None);
    assert!(!c.is_served(), "nothing is served in the middle of it");
}

#[test]
fn deleting_a_user_ends_its_connections_also_while_they_wait() {
    let Some(mut site) = Site::own("") else { return };
    let rights = [(Operation::Read, ResourceType::Topic)];
    let (topic, user, other) = (site.topic(), site.user(&rights), site.user(&rights));
    // Connections are dealt out to the shards in turn.
    let [mut idle, mut also_idle, mut parked] = [(); 3].map(|()| site.log_in(&user));
    let mut bystander = site.log_in(&other);
    parked.send(
        BY_NAME,
        &with!(fetch_request(&topic, &[(0, 0)]), min_bytes = 1, max_wait_ms = FOREVER_MS),
    );

    site.delete_credential(&user, Hash::Sha512);
    assert!(idle.is_served() && !parked.has_input(), "it still has a password");
    site.delete_credential(&user, Hash::Sha256);
    assert!(idle.closes() && also_idle.closes());
    // The wait ends with nothing, or with no reply.
    assert!(parked.closes() || parked.closes());
    assert!(bystander.is_served());
    assert!(site.connect().log_in(NEWEST, "PLAIN", (&user, &PASSWORD)).is_err());
}

#[test]
fn a_connection_that_has_moved_keeps_its_user_and_ends_with_it() {
    let Some(mut site) = Site::own("") else { return };
    let user = site.user(&[(Operation::Write, ResourceType::Topic)]);
    let (name, mut c) = (site.name(), site.log_in(&user));
    let [own, other] = [&*name, "other"].map(|name| site.admin.create_topic(name, 2, &[]));
    for n in 0..2 * STEADY {
        c.produce(&own, n / STEADY, batch(&["a"]));
    }
    assert!(moves(site.broker()) > 0);
    let refusal = c.try_produce(&other, 0, batch(&["a"])).error_code;
    assert_eq!(error(refusal), Some(TopicAuthorizationFailed));
    for hash in Hash::ALL {
        site.delete_credential(&user, hash);
    }
    assert!(c.closes());
}

#[test]
fn a_login_that_takes_too_long_is_closed() {
    let Some(mut site) = Site::own("[limits]\nlogin_time = \"1s\"") else { return };
    let user = site.user(&[]);
    let mut prompt = site.log_in(&user);
    let [mut silent, mut halfway, mut chatty] = [(); 3].map(|()| site.connect());
    halfway.shake_hands(Carrier::Bare, "PLAIN").unwrap();
    // Requests do not put it off.
    wait_for(|| {
        chatty.send(0, &ApiVersionsRequest::default());
        chatty.try_receive::<ApiVersionsRequest>().is_none()
    });
    assert!(silent.closes() && halfway.closes());
    assert!(prompt.is_served() && site.admin.is_served());
    wait_for(|| site.broker().stderr().contains("limits.login_time"));
}

#[test]
fn a_listener_that_gains_sasl_serves_its_old_connections_no_more() {
    let Some(mut site) = Site::own("") else { return };
    let user = site.user(&[]);
    let (path, open) = (site.broker().config_path(), site.broker().address().to_owned());
    let mut logged_in = site.log_in(&user);
    let config = listeners(&MECHANISMS).replacen("\"\n", "\"\nsasl = [\"PLAIN\"]\n", 1);
    std::fs::write(path, config).unwrap();
    site.broker().run(&["reload"]).unwrap();

    assert!(!site.admin.is_served() && !Connection::open(&open).is_served());
    assert!(logged_in.is_served());
    let mut c = Connection::open(&open);
    assert!(c.log_in(NEWEST, "PLAIN", (&user, &PASSWORD)).is_ok() && c.is_served());
}
