//! The SASL exchange, in each of its forms.

use super::*;

/// A user and its password, for the mechanism.
fn account<'a>(site: &'a Site, mechanism: &str, user: &'a str) -> (&'a str, &'a str) {
    match &site.plain_account {
        Some((user, password)) if mechanism == "PLAIN" => (user, password),
        _ => (user, &PASSWORD),
    }
}

#[test]
fn each_mechanism_logs_in_at_every_version() {
    let Some(mut site) = Site::start("") else { return };
    let user = site.user(&[]);
    site.log_in(&user);
    for mechanism in MECHANISMS {
        for carrier in CARRIERS {
            let mut c = site.connect();
            let login = c.log_in(carrier, mechanism, account(&site, mechanism, &user));
            assert!(login.is_ok() && c.is_served(), "{mechanism} {carrier:?}: {login:?}");
        }
    }
}

/// sarama reads four bytes, and takes what follows for the next reply.
#[test]
fn a_bare_plain_login_is_answered_with_four_zero_bytes() {
    let Some(mut site) = Site::start("") else { return };
    let (user, mut c) = (site.user(&[]), site.connect());
    let (user, password) = account(&site, "PLAIN", &user);
    c.shake_hands(Carrier::Bare, "PLAIN").unwrap();
    c.send_frame(format!("{user}\0{user}\0{password}").as_bytes());
    assert_eq!(c.read_frame(), Some(Bytes::new()));
    assert!(c.is_served());
}

#[test]
fn an_unknown_mechanism_is_told_the_known_ones_and_closed() {
    let Some(site) = Site::start("") else { return };
    for version in versions::<SaslHandshakeRequest>() {
        for mechanism in ["GSSAPI", "plain", ""] {
            let mut c = site.connect();
            let reply = c.call(version, &new!(SaslHandshakeRequest, mechanism = text(mechanism)));
            assert_eq!(error(reply.error_code), Some(UnsupportedSaslMechanism));
            assert_eq!(sorted(reply.mechanisms.iter().map(|name| name.as_str())), MECHANISMS);
            assert!(c.closes());
        }
    }
}

#[test]
fn only_api_versions_is_answered_before_a_login() {
    let Some(mut site) = Site::start("") else { return };
    let (user, topic) = (site.user(&[(Operation::All, ResourceType::Topic)]), site.topic());
    for version in versions::<ApiVersionsRequest>() {
        let mut c = site.connect();
        let served = c.call(version, &crate::cluster::api_versions_request()).api_keys;
        assert!(served.iter().any(|api| api.api_key == ApiKey::SaslAuthenticate as i16));
        assert!(c.log_in(NEWEST, "SCRAM-SHA-256", (&user, &PASSWORD)).is_ok());
    }
    // Each step short of the last.
    for steps in 0..3 {
        let mut c = site.connect();
        if steps > 0 {
            c.shake_hands(NEWEST, "SCRAM-SHA-256").unwrap();
        }
        if steps > 1 {
            c.say(NEWEST, &format!("n,,n={user},r=abc")).unwrap();
        }
        c.send(BY_NAME, &produce_request(&topic, &[(0, batch(&["a"]))]));
        // Kafka may first answer with an error.
        let reply = c.try_receive::<ProduceRequest>();
        assert!(reply.is_none() || (site.broker.is_none() && c.closes()), "after {steps} steps");
    }
    assert_eq!(site.admin.end_offset(&topic, 0), 0);
}

#[test]
fn steps_out_of_order_close_the_connection() {
    let Some(site) = Site::start("") else { return };
    let mut c = site.connect();
    assert!(c.say(NEWEST, "\0a\0b").is_err() && !c.is_served());

    let mut c = site.connect();
    c.shake_hands(NEWEST, "PLAIN").unwrap();
    assert_eq!(
        c.shake_hands(NEWEST, "PLAIN"),
        Err(Failure::Refused(IllegalSaslState, String::new()))
    );
    assert!(c.closes());
}

#[test]
fn a_listener_without_sasl_says_so_and_goes_on() {
    let (_peer, mut c) = Peer::start();
    for version in versions::<SaslHandshakeRequest>() {
        let reply = c.call(version, &new!(SaslHandshakeRequest, mechanism = text("PLAIN")));
        assert_eq!((error(reply.error_code), reply.mechanisms), (Some(IllegalSaslState), vec![]));
    }
    assert!(matches!(c.say(NEWEST, "\0a\0b"), Err(Failure::Refused(IllegalSaslState, _))));
    assert!(c.is_served());
}

/// Runs them side by side, since each failure is answered late.
fn each_at_once<T: Send>(cases: impl IntoIterator<Item = T>, attempt: impl Fn(T) + Sync) {
    std::thread::scope(|scope| {
        cases.into_iter().for_each(|case| drop(scope.spawn(|| attempt(case))))
    });
}

#[test]
fn an_unknown_user_fails_as_a_wrong_password_does() {
    let Some(mut site) = Site::start("") else { return };
    let user = site.user(&[]);
    each_at_once(
        MECHANISMS.iter().flat_map(|name| CARRIERS.map(|carrier| (name, carrier))),
        |(mechanism, carrier)| {
            let [wrong, unknown] = [account(&site, mechanism, &user).0, "nobody"].map(|user| {
                let mut c = site.connect();
                let failure = c.log_in(carrier, mechanism, (user, "not the password")).unwrap_err();
                assert!(c.closes());
                failure
            });
            assert_eq!(wrong, unknown);
            match carrier {
                Carrier::Bare => assert_eq!(wrong, Failure::Closed),
                _ => assert!(matches!(wrong, Failure::Refused(SaslAuthenticationFailed, _))),
            }
        },
    );
    if let Some(broker) = &site.broker {
        wait_for(|| broker.stderr().contains("cannot log in"));
        assert!(!broker.stderr().contains("not the password"));
    }
}

#[test]
fn a_malformed_message_fails() {
    let Some(mut site) = Site::start("") else { return };
    let user = site.user(&[]);
    let (plain, password) = account(&site, "PLAIN", &user);
    let cases = [
        ("PLAIN", String::new()),
        ("PLAIN", format!("{plain}\0{password}")),
        ("PLAIN", format!("\0{plain}\0")),
        ("PLAIN", format!("\0{plain}\0{password}\0")),
        ("PLAIN", format!("another\0{plain}\0{password}")),
        ("SCRAM-SHA-256", String::new()),
        ("SCRAM-SHA-256", format!("n,,n={user}")),
        ("SCRAM-SHA-256", format!("n,a=another,n={user},r=abc")),
        ("SCRAM-SHA-256", format!("p=tls-unique,,n={user},r=abc")),
    ];
    each_at_once(cases, |(mechanism, message)| {
        let mut c = site.connect();
        c.shake_hands(NEWEST, mechanism).unwrap();
        let outcome = c.say(NEWEST, &message);
        assert!(
            matches!(outcome, Err(Failure::Refused(SaslAuthenticationFailed, _))),
            "{message:?}: {outcome:?}"
        );
        assert!(c.closes());
    });
}

/// Kafka refuses an unknown user one step earlier.
#[test]
fn an_unknown_user_is_challenged_with_a_salt_that_outlasts_a_restart() {
    let Some(mut site) = Site::own("") else { return };
    site.user(&[]);
    let salt = |site: &Site, user: &str| {
        let mut c = site.connect();
        c.shake_hands(NEWEST, "SCRAM-SHA-512").unwrap();
        let (challenge, _) = c.say(NEWEST, &format!("n,,n={user},r=abc")).unwrap();
        challenge.split_once(",s=").unwrap().1.to_owned()
    };
    let before = salt(&site, "nobody");
    assert!(before.ends_with(",i=4096") && before != salt(&site, "somebody"));
    site.kill_and_restart();
    assert_eq!(salt(&site, "nobody"), before);
}
