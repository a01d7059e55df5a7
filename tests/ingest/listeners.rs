//! Doors as an operator meets them: reloads, TLS, rights, quotas and what is shown.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream, UdpSocket};

use crate::common::*;
use crate::rig::*;
use crate::syslog::{send_datagram, send_stream};

/// Until the broker closes it.
fn await_close(mut stream: impl Read) {
    let end = stream.read(&mut [0]);
    assert!(!matches!(&end, Ok(1..)), "{end:?}");
    assert!(!end.is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock));
}

fn connect(address: &str) -> TcpStream {
    let stream = TcpStream::connect(address).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream
}

#[test]
fn a_reload_opens_redirects_secures_and_closes_a_door() {
    let (broker, files) = (start(""), Files::new());
    assert!(broker.door_status("syslog").is_null());
    broker.reload_with(listener("syslog", "")).unwrap();
    let address = broker.door("syslog");
    let at = |more: &str| listener("syslog", more).replace("127.0.0.1:0", &address);
    broker.reload_with(at("")).unwrap();
    let mut old = connect(&address);
    old.write_all(b"first\n").unwrap();
    broker.await_records("syslog", 1);

    broker.reload_with(at("topic = 'logs'")).unwrap();
    old.write_all(b"second\n").unwrap();
    send_datagram(&address, "third");
    broker.await_records("logs", 2);

    let keys = files.listener_keys();
    broker.reload_with(at(&keys)).unwrap();
    let udp = UdpSocket::bind(&address).expect("a listener with TLS has no UDP port");
    let refusal = broker.reload_with(at("")).unwrap_err();
    assert!(refusal.contains("another program is using that port"), "{refusal}");
    drop(udp);
    files.connect(&address, None).write_all(b"secret\n").unwrap();
    assert_eq!(broker.await_records("syslog", 2)[1].text(), "secret");

    broker.reload_with(at(&format!("{keys}tls_client_ca = {:?}", files.path("ca.pem")))).unwrap();
    old.write_all(b"unwelcome\n").unwrap();
    await_close(old);
    broker.reload_with("# None.\n".into()).unwrap();
    TcpListener::bind(&address).unwrap();
    assert_eq!(broker.consume("syslog").len(), 2);
    assert!(broker.admin("status").contains("syslog (closed): 0 connections"));
}

#[test]
fn a_certificate_names_the_user_whose_messages_wait_for_its_rights() {
    let files = Files::new();
    let keys = format!("{}tls_client_ca = {:?}", files.listener_keys(), files.path("ca.pem"));
    let broker = start(listener("syslog", &keys));
    let address = broker.door("syslog");
    let mut stranger = files.connect(&address, None);
    let _ = stranger.write_all(b"forged\n");
    await_close(stranger);

    files.issue("pump", 3000);
    let mut pump = files.connect(&address, Some("pump"));
    pump.write_all(b"one\ntwo\n").unwrap();
    wait_for(|| broker.stderr().contains("held back: no ACL allows"));
    assert!(broker.consume("syslog").is_empty());
    broker.admin("acl add CN=pump --producer --topic syslog");
    let records = broker.await_records("syslog", 2);
    let seen = records.iter().map(|record| (record.text(), record.header("weirlog.user")));
    assert_eq!(Vec::from_iter(seen), [("one", Some("CN=pump")), ("two", Some("CN=pump"))]);
    let status = broker.status();
    assert_eq!(status["security"]["certificates"].as_array().unwrap().len(), 2);
    assert_eq!(status["counters"]["failed_logins"], 1);
    let is_pump = |it: &serde_json::Value| it["protocol"] == "syslog" && it["user"] == "CN=pump";
    wait_for(|| broker.status()["clients"].as_array().unwrap().iter().any(is_pump));
}

#[test]
fn a_quota_holds_a_sender_back_and_loses_nothing() {
    let broker = start(listener("syslog", ""));
    broker.admin("quota set --client-id syslog --produce 10KB");
    send_stream(&broker.door("syslog"), format!("{}\n", "x".repeat(1000)).repeat(12));
    broker.await_records("syslog", 12);
    assert_ne!(broker.status()["counters"]["throttled_requests"], 0);
}

#[test]
fn only_a_connection_that_has_sent_nothing_is_closed_when_idle() {
    let broker = start(format!("[limits]\nidle_time = '300ms'\n{}", listener("syslog", "")));
    let address = broker.door("syslog");
    let mut quiet = connect(&address);
    quiet.write_all(b"before\n").unwrap();
    broker.await_records("syslog", 1);
    await_close(connect(&address));
    quiet.write_all(b"after\n").unwrap();
    broker.await_records("syslog", 2);
}

#[test]
fn what_is_lost_shows_in_the_status_the_advice_and_the_metrics() {
    let settings = "[topic_defaults]\nauto_create = false\n[metrics]\naddress = '127.0.0.1:0'\n";
    let broker = start(settings.to_owned() + &listener("syslog", ""));
    let address = broker.door("syslog");
    send_datagram(&address, "<14>nowhere to go");
    wait_for(|| broker.door_status("syslog")["dropped"] == 1);
    broker.connect().create_topic("syslog", 1, &[]);
    send_datagram(&address, "kept");
    broker.await_records("syslog", 1);

    let summary = broker.admin("status");
    assert!(summary.contains("1 record since start, 1 unparsed, 1 LOST"), "{summary}");
    assert!(summary.contains("topic_defaults.auto_create is off"), "{summary}");
    let (status, mut page) = (broker.status(), String::new());
    assert!(status["advice"].as_array().unwrap().iter().any(|it| it["code"] == "messages_lost"));
    let mut endpoint = connect(status["metrics_address"].as_str().unwrap());
    endpoint.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
    endpoint.read_to_string(&mut page).unwrap();
    for name in ["records", "dropped", "unparsed"] {
        let series = format!("weirlog_door_{name}_total{{protocol=\"syslog\"}} 1");
        assert!(page.contains(&series), "{page}");
    }
}
