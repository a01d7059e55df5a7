//! OTLP over HTTP. `tests/long doors` has an SDK, the Collector and the protocol's own messages.

use serde_json::json;

use crate::rig::*;
use crate::web::*;

const PROTOBUF: &str = "Content-Type: application/x-protobuf\r\n";

#[test]
fn each_signal_is_stored_in_protobuf_where_the_collector_looks_for_it() {
    let broker = start(listener("otlp", ""));
    let mut web = Web::open(&broker.door("otlp"));
    let export = b"\x0a\x03\x1a\x01u";
    for (path, list, topic) in [
        ("/v1/logs", "resourceLogs", "otlp_logs"),
        ("/v1/metrics", "resourceMetrics", "otlp_metrics"),
        ("/v1/traces", "resourceSpans", "otlp_spans"),
    ] {
        for body in [&export[..], b""] {
            let reply = web.post(path, &format!("{PROTOBUF}{GZIP}"), gzip(body));
            assert_eq!((reply.status, &reply.body[..]), (200, &b""[..]));
            assert!(reply.head.contains("content-type: application/x-protobuf\r\n"));
        }
        for body in [json!({list: [{"schemaUrl": "u", "newer": 1}]}), json!({})] {
            let reply = web.post(path, JSON, format!("\u{feff}{body:#}\r\n"));
            assert_eq!((reply.status, reply.json()), (200, json!({})));
        }
        web.post(path, JSON, r#"{"resourceOthers":[{}]}"#).assert_is(200, &format!("no {list}"));
        let stored = broker.consume(topic).into_iter().map(|record| record.value.unwrap());
        assert_eq!(Vec::from_iter(stored), [export; 2]);
    }
}

#[test]
fn a_refusal_is_a_status_in_the_encoding_of_the_request() {
    let broker = start(listener("otlp", ""));
    let address = broker.door("otlp");
    let reply = post(&address, "/v1/traces", PROTOBUF, b"\x0a\x05");
    reply.assert_is(400, "not an export of spans in protobuf");
    assert_eq!(reply.body[..2], [0x12, reply.body.len() as u8 - 2]);
    for (path, headers, status, cause) in [
        ("/v1/logs", JSON, 400, "expected a list for resourceLogs at line 1"),
        ("/v1/logs", "Content-Type: text/plain\r\n", 415, "Content-Type must be"),
        ("/v1/logs", "Origin: null\r\n", 403, "web pages"),
        ("/", JSON, 404, "/v1/traces"),
    ] {
        let reply = post(&address, path, headers, r#"{"resourceLogs":1}"#);
        reply.assert_is(status, cause);
        assert!(reply.json()["message"].is_string());
    }
    assert!(broker.consume("otlp_logs").is_empty() && broker.consume("otlp_spans").is_empty());
}

#[test]
fn a_large_export_is_split_and_only_an_item_that_is_too_large_alone_is_rejected() {
    let broker = start(listener("otlp", ""));
    let settings = [("max.message.bytes", "5000"), ("compression.type", "lz4")];
    broker.connect().create_topic("otlp_logs", 3, &settings);
    let mut names = Vec::from_iter((0..3000).map(|n| format!("<{n}-{}>", uuid::Uuid::new_v4())));
    names.insert(1000, "x".repeat(5000));
    let records = Vec::from_iter(names.iter().map(|name| json!({"eventName": name})));
    let export =
        json!({"resourceLogs": [{"schemaUrl": "shared", "scopeLogs": [{"logRecords": records}]}]});
    let reply = post(&broker.door("otlp"), "/v1/logs", JSON, export.to_string());
    reply.assert_is(200, "max.message.bytes");
    assert_eq!(reply.json()["partialSuccess"]["rejectedLogRecords"], "1");

    let (name, mut found) = (regex::Regex::new("<[0-9a-f-]{38,}>").unwrap(), Vec::new());
    for record in broker.consume("otlp_logs") {
        let text = String::from_utf8_lossy(record.value.as_ref().unwrap());
        assert!(text.contains("shared"));
        found.extend(name.find_iter(&text).map(|name| name.as_str().to_owned()));
    }
    names.remove(1000);
    assert_eq!(found, names);
}
