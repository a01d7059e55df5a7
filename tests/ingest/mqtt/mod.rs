//! MQTT: what becomes of a message.

mod device;
mod refusals;
mod sessions;

use weirlog::record::partition_for_key;

use crate::common::*;
use crate::rig::*;
use device::*;

/// With the address of its door. `settings` come before the listener.
fn with_door(settings: &str) -> (Broker, String) {
    let broker = start(format!("{settings}\n{}", listener("mqtt", "")));
    let address = broker.door("mqtt");
    (broker, address)
}

fn texts(records: &[Consumed]) -> Vec<&str> {
    records.iter().map(Consumed::text).collect()
}

#[test]
fn each_qos_of_each_version_is_stored_in_order_with_its_origin() {
    let (broker, address) = with_door("[topic_defaults]\npartitions = 5");
    let hellos = [hello(4, "a"), hello(5, "b"), lasting(4, "c"), lasting(5, "d")];
    for hello in &hellos {
        let (mut device, topic) = (hello.connect(&address), format!("site/{}", hello.id));
        let message = |n: u16| device.message((n % 3) as u8 * 2, n, &topic, &[], &n.to_string());
        device.send(&Vec::from_iter((0..30).flat_map(message)));
        for n in (0..30u16).filter(|n| n % 3 > 0) {
            assert_eq!(device.expect([0, PUBACK, PUBREC][n as usize % 3]), n.to_be_bytes());
        }
        (2..30).step_by(3).for_each(|id| device.release(id));
    }
    let all = broker.consume("mqtt");
    for Hello { id, .. } in &hellos {
        let topic = format!("site/{id}");
        let own = Vec::from_iter(all.iter().filter(|record| record.key_text() == Some(&topic)));
        assert_eq!(own.len(), 30);
        for (n, record) in own.into_iter().enumerate() {
            assert_eq!(record.text(), n.to_string());
            assert_eq!(record.partition, partition_for_key(topic.as_bytes(), 5));
            let names = ["mqtt.topic", "mqtt.client_id", "mqtt.qos", "weirlog.sender"];
            let values = [&topic, id, &(n % 3).to_string(), "127.0.0.1"];
            assert_eq!(
                (names.map(|name| record.header(name)), record.headers.len()),
                (values.map(Some), 4)
            );
        }
    }
    wait_for(|| broker.door_status("mqtt")["records"] == 120);
}

#[test]
fn rules_choose_the_topic_and_the_key_and_apply_to_open_connections() {
    let (broker, address) = with_door("");
    let door = listener("mqtt", "topic = 'rest'");
    let mut device = hello(4, "pump").connect(&address);
    device.publish(1, 1, "plant/boiler/heat", "before");
    let rules = "[[mqtt.rule]]\nfilter = 'plant/+/heat'\ntopic = 'heat'\nkey = '{client_id}/{2}'\n\
                 [[mqtt.rule]]\nfilter = 'plant/#'\ntopic = 'plant.{2}'\nkey = ''\n";
    assert!(broker.reload_with(format!("{rules}{door}")).unwrap().contains("mqtt.rule"));
    let refusal = broker.reload_with(format!("{}{door}", rules.replace('+', "x+"))).unwrap_err();
    assert!(refusal.contains("line 2: filter"), "{refusal}");
    for topic in ["plant/boiler/heat", "plant/mill/rpm", "plant/no name/rpm", "shop"] {
        device.publish(1, 1, topic, topic);
    }
    let keys = |topic| {
        Vec::from_iter(broker.consume(topic).iter().map(|it| it.key_text().map(String::from)))
    };
    assert_eq!(texts(&broker.consume("mqtt")), ["before"]);
    assert_eq!((keys("heat"), keys("plant.mill")), (vec![Some("pump/boiler".into())], vec![None]));
    assert_eq!(texts(&broker.consume("rest")), ["plant/no name/rpm", "shop"]);
}

#[test]
fn properties_and_the_retain_flag_become_headers_that_cannot_be_forged() {
    let (broker, address) = with_door("");
    let mut device = hello(5, "").connect(&address);
    let user = |name, value| [vec![0x26], string(name), string(value)].concat();
    let properties = [
        vec![0x01, 1, 0x23, 0, 64],
        seconds(0x02, 60),
        [vec![0x03], string("text/plain"), vec![0x08], string("re"), vec![0x09], string("7")]
            .concat(),
        [
            user("unit", "C"),
            user("unit", "K"),
            user("mqtt.topic", "x"),
            user("weirlog.user", "root"),
        ]
        .concat(),
    ];
    device.send(&device.message(1, 0, "a/b", &properties.concat(), "21"));
    device.send(&device.message(1, 0, "", &[0x23, 0, 64], ""));
    device.publish(1, 1, "c", "");
    let all = broker.consume("mqtt");
    let id = all[0].header("mqtt.client_id").unwrap();
    assert!(id.starts_with("auto-") && holds(&device.connack, [vec![0x12], string(id)].concat()));
    let shown = |(name, value): &(String, Option<Vec<u8>>)| {
        format!("{name}={}", value.as_ref().unwrap().escape_ascii())
    };
    assert_eq!(
        Vec::from_iter(all[0].headers[2..].iter().map(shown)).join(" "),
        "mqtt.qos=0 mqtt.retain=true mqtt.payload_format=1 mqtt.message_expiry=60 \
         mqtt.content_type=text/plain mqtt.response_topic=re mqtt.correlation_data=7 unit=C unit=K \
         mqtt.property.mqtt.topic=x mqtt.property.weirlog.user=root weirlog.sender=127.0.0.1"
    );
    assert_eq!((all[1].header("mqtt.topic"), all[1].key_text()), (Some("a/b"), Some("a/b")));
    assert_eq!((&all[1].value, &all[2].value), (&None, &Some(Vec::new())));
}

#[test]
fn a_packet_may_come_in_pieces_or_behind_connect_or_be_large() {
    let (broker, address) = with_door("");
    let (mut device, large) = (lasting(5, "slow").connect(&address), "x".repeat(900_000));
    device.message(2, 1, "t", &[], &"y".repeat(200)).chunks(1).for_each(|byte| device.send(byte));
    device.expect(PUBACK);
    (1..=2).for_each(|qos| device.publish(qos, 2, "t", &large));
    let hasty = [hello(4, "hasty").packet(), packet(0x30, b"\0\x01tlast"), packet(0xe0, &[])];
    std::io::Write::write_all(&mut tcp(&address), &hasty.concat()).unwrap();
    assert_eq!(texts(&broker.await_records("mqtt", 4)), [&"y".repeat(200), &large, &large, "last"]);
}

#[test]
fn more_messages_than_may_be_in_flight_wait_and_share_batches() {
    let (broker, address) = with_door("");
    for (qos, ack) in [(1, PUBACK), (2, PUBREC)] {
        let mut device = lasting(4, "eager").connect(&address);
        device.send(&Vec::from_iter(
            (1..=1500).flat_map(|id| device.message(qos << 1, id, "t", &[], "")),
        ));
        (1..=1500u16).for_each(|id| assert_eq!(device.expect(ack), id.to_be_bytes()));
    }
    let all = broker.consume("mqtt");
    assert_eq!(all.len(), 3000);
    assert!(all.chunk_by(|a, b| a.batch == b.batch).count() < all.len());
}

#[test]
fn a_quota_holds_a_client_back_and_loses_nothing() {
    let (broker, address) = with_door("");
    broker.admin("quota set --client-id pump --produce 10KB");
    let mut device = hello(4, "pump").connect(&address);
    (1..=12).for_each(|id| device.publish(1, id, "t", &"x".repeat(1000)));
    wait_for(|| broker.status()["counters"]["throttled_requests"] != 0);
    assert_eq!(broker.consume("mqtt").len(), 12);
}

#[test]
fn a_quota_counts_records_and_wills_and_a_long_debt_refuses_a_new_connection() {
    let (broker, address) = with_door("");
    for id in ["pump", "dying"] {
        broker.admin(&format!("quota set --client-id {id} --produce 100B"));
    }
    // Its packet is half of its record, and alone would not do it.
    hello(5, "pump").connect(&address).publish(1, 1, &"t".repeat(1900), "");
    assert_eq!(hello(5, "pump").answer(&address), 0x97);
    let will = Some(("t", &*"x".repeat(9000).leak(), Vec::new()));
    drop(Hello { will, ..hello(4, "dying") }.connect(&address));
    broker.await_records("mqtt", 2);
    assert_eq!(hello(4, "dying").answer(&address), 3);
}

#[test]
fn small_packets_for_a_long_alias_do_not_fill_the_memory() {
    let (broker, address) = with_door("[limits]\nmemory = '16MiB'");
    let (mut device, alias) = (hello(5, "a").connect(&address), [0x23, 0, 1]);
    device.send(&device.message(2, 1, &"t".repeat(65_000), &alias, ""));
    device.expect(PUBACK);
    let before = broker.peak_rss();
    device.send(&device.message(0, 0, "", &alias, "").repeat(400));
    device.publish(1, 1, "t", "");
    assert!(broker.peak_rss() - before < 30 << 20, "{} bytes", broker.peak_rss() - before);
    assert_eq!(broker.door_status("mqtt")["records"], 402);
}
