//! What is not taken, and how a client hears of it.

use std::io::{Read, Write};

use super::*;

#[test]
fn a_subscription_is_refused_and_the_connection_goes_on() {
    let (_broker, address) = with_door("");
    let filters = [string("a/#"), vec![1], string("b"), vec![0]].concat();
    let mut third = hello(4, "a").connect(&address);
    third.send(&packet(0x82, &[&[0, 7], &filters[..]].concat()));
    assert_eq!(third.expect(0x90), [0, 7, 0x80, 0x80]);
    third.send(&packet(0xa2, &[vec![0, 8], string("b")].concat()));
    assert_eq!(third.expect(0xb0), [0, 8]);
    third.publish(1, 1, "t", "");

    // It may ask for no reasons, or only for small packets.
    for (properties, is_told) in
        [(vec![], true), (vec![0x17, 0], false), (seconds(0x27, 40), false)]
    {
        let mut fifth = Hello { properties, ..hello(5, "b") }.connect(&address);
        fifth.send(&packet(0x82, &[&[0, 7, 0], &filters[..]].concat()));
        let answer = fifth.expect(0x90);
        assert!(answer.ends_with(&[0x83, 0x83]) && holds(&answer, "Kafka consumer") == is_told);
        fifth.send(&packet(0xa2, &[vec![0, 8, 0], string("b")].concat()));
        assert_eq!(fifth.expect(0xb0), [0, 8, 0, 0x11]);
    }
}

#[test]
fn a_message_that_its_topic_cannot_take_is_never_acknowledged_as_stored() {
    let (broker, address) = with_door("[topic_defaults]\nauto_create = false");
    let mut fifth = hello(5, "a").connect(&address);
    fifth.post(1, 1, "t", "no topic");
    assert_eq!(fifth.expect(PUBACK)[..3], [0, 1, 0x90]);
    broker.connect().create_topic("mqtt", 1, &[("max.message.bytes", "1000")]);
    let large = "x".repeat(1000);
    for mut device in [fifth, lasting(5, "b").connect(&address)] {
        let messages = [(1, "one"), (2, &large), (3, "two")];
        device
            .send(&messages.map(|(id, payload)| device.message(4, id, "t", &[], payload)).concat());
        let answers = [(); 3].map(|()| device.expect(PUBREC));
        assert_eq!(
            [&answers[0][..], &answers[1][..3], &answers[2]],
            [&[0, 1][..], &[0, 2, 0x83], &[0, 3]]
        );
        assert!(holds(&answers[1], "max.message.bytes"));
        device.publish(2, 2, "t", "three");
    }
    let mut third = hello(4, "c").connect(&address);
    let messages = [(0, &*large), (2, "four"), (2, &large), (2, "unread")];
    third.send(
        &messages.map(|(flags, payload)| third.message(flags, 1, "t", &[], payload)).concat(),
    );
    third.expect(PUBACK);
    third.expect_close(0);
    assert_eq!(texts(&broker.consume("mqtt")).join(" "), "one two three one two three four");
    wait_for(|| {
        ["refused", "dropped"].map(|name| broker.door_status("mqtt")[name].clone()) == [4, 1]
    });
}

#[test]
fn a_full_disk_closes_the_connection_and_the_resent_message_is_stored_once() {
    let config = |size| format!("[storage]\nmax_size = '{size}'\n");
    let (broker, address) = with_door(&config("4MiB"));
    let mut kafka = broker.connect();
    let [ballast, _] = ["ballast", "mqtt"].map(|name| kafka.create_topic(name, 1, &[]));
    wait_for(|| kafka.try_produce(&ballast, 0, batch(&[vec![0; 900_000]])).error_code != 0);
    for (level, qos) in [(4, 1), (5, 1), (4, 2), (5, 2)] {
        let mut device = lasting(level, "pump").connect(&address);
        device.post(qos, 1, "t", "kept");
        device.expect_close(0x97);
    }
    let mut careless = hello(4, "careless").connect(&address);
    careless.post(0, 0, "t", "lost");
    wait_for(|| broker.door_status("mqtt")["dropped"] == 1);
    careless.ping();
    broker.reload_with(config("unlimited") + &listener("mqtt", "")).unwrap();
    wait_for(|| {
        let mut device = lasting(4, "pump").connect(&address);
        device.post(2, 1, "t", "kept");
        device.receive().is_some()
    });
    lasting(5, "pump").connect(&address).publish(2, 1, "t", "kept");
    assert_eq!(texts(&broker.consume("mqtt")), ["kept"]);
}

#[test]
fn a_bad_packet_closes_the_connection_with_its_cause() {
    let (broker, address) = with_door("[limits]\nrequest_size = '1KiB'\nlogin_time = '1s'");
    let mut silent = tcp(&address);
    let cases: [(&[u8], u8); 12] = [
        (b"\x30\x04\0\x01#\0", 0x90),
        (b"\x30\x04\0\x01\xff\0", 0x81),
        (b"\x30\x03\0\0\0", 0x82),
        (b"\x30\x06\0\0\x03\x23\0\x01", 0x82),
        (b"\x30\x07\0\x01t\x03\x23\0\x41", 0x94),
        (b"\x30\x08\0\x01t\x04\x01\0\x01\0", 0x81),
        (b"\x32\x06\0\x01t\0\0\0", 0x81),
        (b"\x36\x06\0\x01t\0\x01\0", 0x81),
        (b"\x30\xff\xff\xff\xff\x01", 0x81),
        (b"\x30\x80\x10", 0x95),
        (b"\x40\x02\0\x01", 0x82),
        (&hello(5, "again").packet(), 0x82),
    ];
    for (bad, reason) in cases {
        let mut device = hello(5, "a").connect(&address);
        device.send(&[&device.message(2, 1, "t", &[], "good"), bad].concat());
        device.expect(PUBACK);
        device.expect_close(reason);
    }
    assert_eq!(broker.consume("mqtt").len(), cases.len());

    let refused = [
        (hello(6, "a"), 1),
        (lasting(4, ""), 2),
        (hello(5, &"x".repeat(1025)), 0x85),
        (Hello { properties: [vec![0x15], string("SCRAM")].concat(), ..hello(5, "a") }, 0x8c),
    ];
    refused.into_iter().for_each(|(hello, code)| assert_eq!(hello.answer(&address), code));
    for (first, cause) in [(&b"\x16\x03\x01"[..], "it speaks TLS"), (b"GET /mqtt", "WebSocket")] {
        tcp(&address).write_all(first).unwrap();
        wait_for(|| broker.stderr().contains(cause));
    }
    assert_eq!(silent.read(&mut [0]).unwrap(), 0);
}

/// With the users `ann` and `bob`, who may write to the topic `mqtt`, and their password.
pub fn with_users(settings: &str) -> (Broker, String, &'static str) {
    let broker = start(format!("{settings}\n{}", listener("mqtt", "sasl = ['PLAIN']")));
    let (files, password) = (Files::new(), fastrand::u64(..).to_string().leak());
    files.write("password", &password);
    for user in ["ann", "bob"] {
        broker.admin(&format!(
            "user add {user} --password-file {}",
            files.path("password").display()
        ));
        broker.admin(&format!("acl add {user} --producer --topic mqtt"));
    }
    let address = broker.door("mqtt");
    (broker, address, password)
}

#[test]
fn a_user_needs_its_password_and_its_rights_and_goes_when_it_is_deleted() {
    let (broker, address, password) = with_users("[[mqtt.rule]]\nfilter = 'x'\ntopic = 'closed'");
    let ann = |level| Hello { login: Some(["ann", password]), ..lasting(level, "a") };
    let wrong = |level, name| Hello { login: Some([name, "guess"]), ..hello(level, "a") };
    let willing = Hello { will: Some(("x", "", Vec::new())), ..ann(5) };
    let mut device = Hello { will: Some(("t", "will", Vec::new())), ..ann(5) }.connect(&address);
    std::thread::scope(|scope| {
        let address = &address;
        let refused =
            [(wrong(4, "ann"), 4), (wrong(5, "eve"), 0x86), (hello(4, "a"), 5), (willing, 0x87)];
        for (hello, code) in refused {
            scope.spawn(move || assert_eq!(hello.answer(address), code));
        }
    });
    for (qos, ack) in [(1, PUBACK), (2, PUBREC)] {
        device.post(qos, 1, "x", "denied");
        assert_eq!(device.expect(ack)[2], 0x87);
        device.publish(qos, 1, "t", "allowed");
    }
    broker.admin("user delete ann --yes");
    device.expect_close(0x87);
    wait_for(|| broker.door_status("mqtt")["connections"] == 0);
    let all = broker.consume("mqtt");
    let seen =
        Vec::from_iter(all.iter().map(|record| (record.text(), record.header("weirlog.user"))));
    assert_eq!(seen, [("allowed", Some("ann")); 2]);
    assert!(broker.consume("closed").is_empty() && !broker.stderr().contains(password));
}

#[test]
fn a_certificate_names_the_user() {
    let files = Files::new();
    let keys = format!("{}tls_client_ca = {:?}", files.listener_keys(), files.path("ca.pem"));
    let broker = start(listener("mqtt", &keys));
    files.issue("pump", 3000);
    broker.admin("acl add CN=pump --producer --topic mqtt");
    let claim = Hello { login: Some(["root", "ignored"]), ..lasting(5, "a") };
    claim.over(files.connect(&broker.door("mqtt"), Some("pump"))).publish(2, 1, "t", "");
    assert_eq!(broker.consume("mqtt")[0].header("weirlog.user"), Some("CN=pump"));
}

#[test]
fn a_will_that_could_not_be_stored_is_refused_at_connect() {
    let willing =
        |level, payload| Hello { will: Some(("t", payload, Vec::new())), ..hello(level, "a") };
    let (broker, address) = with_door("[topic_defaults]\nauto_create = false");
    assert_eq!([4, 5].map(|level| willing(level, "").answer(&address)), [5, 0x90]);
    broker.connect().create_topic("mqtt", 1, &[("max.message.bytes", "1000")]);
    assert_eq!(willing(5, "x".repeat(1000).leak()).answer(&address), 0x83);
    willing(5, "fits").connect(&address);

    let (broker, address) = with_door("");
    willing(5, "unused").connect(&address).leave(&[]);
    // It has not been created.
    broker.connect().create_topic("mqtt", 1, &[]);
}

#[test]
fn after_its_login_has_expired_a_client_can_leave_and_its_losses_are_counted() {
    let (broker, address, password) = with_users("[security]\nsession_lifetime = '1s'");
    let ann = |id| Hello { login: Some(["ann", password]), ..hello(5, id) };
    let [polite, mut careless] = ["polite", "careless"]
        .map(|id| Hello { will: Some(("t", "will", Vec::new())), ..ann(id) }.connect(&address));
    let mut latest = ann("latest").connect(&address);
    let (_, farewell) = wait_for_some(|| {
        latest.send(&[0xc0, 0]);
        latest.receive().filter(|(kind, _)| *kind == 0xe0)
    });
    assert_eq!(farewell[0], 0xa0);
    drop(latest);
    polite.leave(&[]);
    careless.send(&[careless.message(0, 0, "t", &[], "").repeat(2), packet(0xe0, &[])].concat());
    careless.expect_close(0xa0);
    wait_for(|| broker.door_status("mqtt")["connections"] == 0);
    assert_eq!(broker.door_status("mqtt")["dropped"], 2);
    assert!(broker.consume("mqtt").is_empty());
}
