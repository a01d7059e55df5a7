use serde_json::{Value, json};

use super::protobuf::{check, entries, put_delimited};
use super::schema::{Kind, LOGS, METRICS, Message, TRACES};
use super::split::split;

fn convert(message: &'static Message, json: &str) -> Result<Vec<u8>, String> {
    super::json::to_protobuf(message, json).map(|done| done.0).map_err(|error| error.to_string())
}

fn log(record: &str) -> Result<String, String> {
    let export = format!(r#"{{"resourceLogs":[{{"scopeLogs":[{{"logRecords":[{record}]}}]}}]}}"#);
    convert(&LOGS, &export).map(|bytes| hex::encode(&bytes[6..]))
}

#[test]
fn json_is_taken_in_each_of_its_spellings() {
    for (record, expected) in [
        (r#"{"timeUnixNano":"18446744073709551615"}"#, "09ffffffffffffffff"),
        (r#"{"time_unix_nano":1e3,"later":[{}],"body":null}"#, "09e803000000000000"),
        (r#"{"spanId":"0001020304050aFf","traceId":""}"#, "52080001020304050aff4a00"),
        (r#"{"body":{"intValue":-1}}"#, "2a0b18ffffffffffffffffff01"),
        (r#"{"body":{"boolValue":false}}"#, "2a021000"),
        (r#"{"body":{"doubleValue":"-Infinity"}}"#, "2a0921000000000000f0ff"),
        (r#"{"body":{"doubleValue":2.2250738585072011e-308}}"#, "2a0921ffffffffffff0f00"),
        (r#"{"body":{"bytesValue":"+/8="}}"#, "2a043a02fbff"),
        (r#"{"body":{"bytesValue":"-_8"}}"#, "2a043a02fbff"),
        (r#"{"body":{"stringValue":"\u00e9\n"}}"#, "2a050a03c3a90a"),
    ] {
        assert_eq!(log(record).as_deref(), Ok(expected), "{record}");
    }
}

#[test]
fn bad_json_is_refused_with_its_field() {
    for (record, cause) in [
        (r#"{"traceId":"W47/95gDgQPSabYzgT/GDA=="}"#, "traceId must be 32 hexadecimal digits at"),
        (r#"{"spanId":"00"}"#, "spanId must be 16 hexadecimal digits"),
        (r#"{"severityNumber":"SEVERITY_NUMBER_INFO"}"#, "severityNumber must be an integer"),
        (r#"{"timeUnixNano":-1}"#, "timeUnixNano must be an unsigned integer"),
        (r#"{"flags":1.5}"#, "flags must be an unsigned integer"),
        (r#"{"severityText":5}"#, "severityText must be a string"),
        (r#"{"attributes":{}}"#, "expected a list for attributes"),
    ] {
        let message = log(record).unwrap_err();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn protobuf_that_a_reader_could_not_decode_is_refused() {
    let wrap = |inner: Vec<u8>, number: &u64| {
        let mut outer = Vec::new();
        put_delimited(&mut outer, *number, &inner);
        outer
    };
    let in_item = |item: &[u8]| [2, 2, 1].iter().fold(item.to_vec(), wrap);
    assert_eq!(check(&TRACES, &in_item(b"\x2a\x01\xff\xf8\x07\x01")), Ok(()));
    for (item, cause) in [
        (&b"\x0a\x01x"[..], "traceId has 1 bytes, and must have 16"),
        (b"\x28\x01", "name has the wrong wire type"),
        (b"\x2a\x05x", "in spans, a field is cut short"),
        (b"\x00\x00", "in spans, a field has an impossible tag"),
    ] {
        assert_eq!(check(&TRACES, &in_item(item)), Err(cause.into()));
    }
    let deep = [1, 5].iter().cycle().take(200).chain(&[5]).fold(Vec::new(), wrap);
    assert!(check(&LOGS, &in_item(&deep)).unwrap_err().contains("nested"));
}

/// Each log record, span or data point, behind all that the messages around it say.
fn items(message: &Message, bytes: &[u8], around: &[u8]) -> Vec<Vec<u8>> {
    if !message.0.iter().any(|field| field.is_part) {
        return vec![[around, bytes].concat()];
    }
    let (mut around, mut parts) = (around.to_vec(), Vec::new());
    for entry in entries(bytes) {
        match message.by_number(entry.number).map(|field| (field.is_part, field.kind)) {
            Some((true, Kind::Nested(part))) => parts.push((part, entry)),
            _ => around.extend(entry.whole),
        }
    }
    let within = |number| [&around[..], &[number as u8]].concat();
    parts.iter().flat_map(|(part, entry)| items(part, entry.value, &within(entry.number))).collect()
}

fn some(rng: &mut fastrand::Rng, make: impl Fn(&mut fastrand::Rng) -> Value) -> Value {
    (0..rng.usize(..5)).map(|_| make(rng)).collect()
}

fn random_metrics(rng: &mut fastrand::Rng) -> Value {
    let text = |rng: &mut fastrand::Rng| rng.u16(..).to_string().repeat(rng.usize(..6));
    let point = |rng: &mut fastrand::Rng| {
        let key = if rng.u8(..30) == 0 { "huge".repeat(300) } else { text(rng) };
        json!({"timeUnixNano": rng.u64(..), "attributes": [{"key": key}]})
    };
    let metric = |rng: &mut fastrand::Rng| {
        let kind = ["gauge", "sum", "histogram", "exponentialHistogram", "summary"][rng.usize(..5)];
        let data = json!({"dataPoints": some(rng, point), "aggregationTemporality": 2});
        json!({"name": text(rng), kind: data})
    };
    let scope = |rng: &mut _| json!({"scope": {"name": text(rng)}, "metrics": some(rng, metric)});
    let resource = |rng: &mut _| json!({"schemaUrl": text(rng), "scopeMetrics": some(rng, scope)});
    json!({"resourceMetrics": some(rng, resource)})
}

#[test]
fn splitting_keeps_every_item_that_fits_with_its_context_and_in_order() {
    let mut splits = 0;
    for seed in 0..200 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let export = convert(&METRICS, &random_metrics(&mut rng).to_string()).unwrap();
        let (room, mut expected) = (rng.usize(200..1000), items(&METRICS, &export, &[]));
        let huge = expected.extract_if(.., |item| item.len() > 1000).count();
        let done = split(&METRICS, export.into(), room).unwrap();
        for part in &done.exports {
            assert!(part.len() <= room && check(&METRICS, part).is_ok(), "seed {seed}");
        }
        let found = Vec::from_iter(done.exports.iter().flat_map(|part| items(&METRICS, part, &[])));
        assert_eq!((found, done.rejected), (expected, huge as u64), "seed {seed}");
        splits += usize::from(done.exports.len() > 1);
    }
    assert!(splits > 50);
}

#[test]
fn a_resource_that_fills_each_part_does_not_multiply_an_export() {
    let scope = json!({"logRecords": vec![json!({"eventName": "x".repeat(50)}); 1000]});
    let export = json!({"resourceLogs": [{"schemaUrl": "x".repeat(9900), "scopeLogs": [scope]}]});
    assert!(split(&LOGS, convert(&LOGS, &export.to_string()).unwrap().into(), 10_000).is_err());
}
