use kafka_protocol::messages::alter_client_quotas_request::{EntityData, EntryData, OpData};
use kafka_protocol::messages::{AlterClientQuotasRequest, ApiVersionsRequest, FetchRequest};

use super::{await_refusal, framed, with_limits};
use crate::common::*;

#[test]
fn an_idle_connection_is_closed_but_not_one_whose_fetch_waits() {
    let broker = with_limits("");
    let topic = broker.connect().create_topic("t", 1, &[]);
    super::set_limits(&broker, "idle_time = \"1s\"");
    let mut reader = broker.connect();
    let waiting = fetch_request(&topic, &[(0, 0)]).with_min_bytes(1).with_max_wait_ms(60_000);
    reader.send(BY_NAME, &waiting);
    assert!(broker.connect().closes());
    broker.connect().produce(&topic, 0, batch(&["late"]));
    // The second is sent only now, so it is answered only if the wait did not count.
    for _ in 0..2 {
        let reply = reader.receive::<FetchRequest>();
        assert_eq!(reply.responses[0].partitions[0].high_watermark, 1);
        reader.send(BY_NAME, &waiting);
    }
}

#[test]
fn a_throttled_client_is_not_idle() {
    let broker = with_limits("");
    let mut admin = broker.connect();
    let topic = admin.create_topic("t", 1, &[]);
    let entity = EntityData::default()
        .with_entity_type(text("client-id"))
        .with_entity_name(Some(text("tests")));
    let rate = OpData::default().with_key(text("producer_byte_rate")).with_value(10_000.0);
    let entry = EntryData::default().with_entity(vec![entity]).with_ops(vec![rate]);
    let altered = admin.call(1, &AlterClientQuotasRequest::default().with_entries(vec![entry]));
    assert_eq!(altered.entries[0].error_code, 0);
    super::set_limits(&broker, "idle_time = \"1s\"");
    let mut writer = broker.connect();
    let reply = writer.call(BY_NAME, &produce_request(&topic, &[(0, batch(&[[0; 25_000]]))]));
    assert!(reply.throttle_time_ms > 1000, "{}", reply.throttle_time_ms);
    assert_eq!(writer.call(0, &ApiVersionsRequest::default()).error_code, 0);
}

fn with_login(limits: &str) -> Broker {
    let listener = "[[listener]]\naddress = \"127.0.0.1:0\"\nsasl = [\"PLAIN\"]";
    Broker::builder().own_listeners().config(format!("{listener}\n[limits]\n{limits}")).start()
}

#[test]
fn a_stranger_gains_no_time_by_sending_without_a_pause_and_never_reading() {
    use std::io::Write;
    let broker = with_login("login_time = \"500ms\"");
    let mut stranger = std::net::TcpStream::connect(broker.address()).unwrap();
    stranger.set_write_timeout(Some(PATIENCE)).unwrap();
    let flood = framed(0, &ApiVersionsRequest::default()).repeat(1000);
    wait_for(|| stranger.write_all(&flood).is_err());
    await_refusal(&broker, "limits.login_time");
}

#[test]
fn an_unknown_api_before_a_login_closes_only_its_connection() {
    let broker = with_login("");
    let mut stranger = broker.connect();
    stranger.send_frame(&[0x7f, 0xff, 0, 0, 0, 0, 0, 1, 0, 0]);
    assert!(stranger.closes());
    await_refusal(&broker, "API key 32767 is not served");
}
