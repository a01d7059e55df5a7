//! What the HTTP and OTLP doors read themselves. hyper reads the rest.

use std::io::Write;

use super::{Parser, texts};
use crate::ingest::http::head::{self, Keys};
use crate::ingest::http::{gzip, lines::Lines};
use crate::ingest::otlp::schema::{LOGS, METRICS, Message, TRACES};
use crate::ingest::otlp::{json, protobuf, split};

pub(super) const HEAD: Parser = Parser {
    parse: |bytes| {
        let is_query = Keys::from_query(&String::from_utf8_lossy(bytes)).is_ok();
        head::basic_credentials(bytes).is_some() || is_query
    },
    seeds: || texts(&["key=a+%ff", "key_field=id", "Basic YTpi"]),
};
pub(super) const LINES: Parser =
    Parser { parse: lines, seeds: || texts(&["\u{feff}{\"id\":\"\\u00e9\"}\r\n\n{\"id\":1e3}"]) };
pub(super) const GZIP: Parser = Parser { parse: compressed, seeds: gzip_seeds };
pub(super) const OTLP_JSON: Parser = Parser { parse: otlp_json, seeds: || texts(&EXPORTS) };
pub(super) const OTLP: Parser = Parser { parse: otlp, seeds: otlp_seeds };

static SIGNALS: [&Message; 3] = [&LOGS, &METRICS, &TRACES];
const EXPORTS: [&str; 3] = [
    r#"{"resourceLogs":[{"schemaUrl":"u","scopeLogs":[{"logRecords":[{"timeUnixNano":"1"},
    {"body":{"kvlistValue":{"values":[{"key":"k","value":{"bytesValue":"AAEC"}}]}}},
    {"attributes":[{"value":{"arrayValue":{"values":[{"doubleValue":1.5},{"intValue":-1}]}}}]}]}]}]}"#,
    r#"{"resourceMetrics":[{"scopeMetrics":[{"metrics":[{"name":"m","histogram":{"dataPoints":[
    {"bucketCounts":["1",2],"explicitBounds":[0.5]},{"count":3,"sum":1},{"min":"NaN"}]}},
    {"exponentialHistogram":{"dataPoints":[{"scale":-2,"positive":{"bucketCounts":[300]}}]}}]}]}]}"#,
    r#"{"resourceSpans":[{"scopeSpans":[{"scope":{"name":"s"},"spans":[{"spanId":"0102030405060708"},
    {"kind":2,"events":[{"name":"e"}],"status":{"code":1}},{"links":[{"flags":1}],"name":"n"}]}]}]}"#,
];

fn lines(body: &[u8]) -> bool {
    let parsed = [None, Some("id")].into_iter().flat_map(|field| {
        [Lines::parse(body, field), Lines::parse_one(body, field)].into_iter().flatten()
    });
    let checked = parsed.inspect(|lines| {
        for line in &lines.all {
            assert!(lines.keys.get(line.key.clone()).is_some());
            let value = serde_json::from_slice::<serde::de::IgnoredAny>(&body[line.value.clone()]);
            assert!(value.is_ok(), "what is stored is JSON");
        }
    });
    checked.count() > 0
}

fn gzip_seeds() -> Vec<Vec<u8>> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    encoder.write_all(EXPORTS[0].as_bytes()).expect("memory takes it");
    vec![encoder.finish().expect("memory takes it").repeat(2)]
}

fn compressed(body: &[u8]) -> bool {
    let Ok(Some(size)) = gzip::expanded_size(body, 64 << 10) else { return false };
    gzip::expand(body, size).expect("what can be measured can be expanded");
    true
}

fn otlp_json(bytes: &[u8]) -> bool {
    let text = String::from_utf8_lossy(bytes);
    let is_accepted = |signal: &&&'static Message| {
        let Ok((export, _)) = json::to_protobuf(signal, &text) else { return false };
        assert!(export.len() <= 4 * text.len() && is_export(signal, &export));
        true
    };
    SIGNALS.iter().filter(is_accepted).count() > 0
}

fn otlp_seeds() -> Vec<Vec<u8>> {
    let convert = |(signal, text)| json::to_protobuf(signal, text).expect("it is sound").0;
    SIGNALS.into_iter().zip(EXPORTS).map(convert).collect()
}

fn otlp(bytes: &[u8]) -> bool {
    SIGNALS.iter().filter(|signal| is_export(signal, bytes)).count() > 0
}

/// If so, its parts are too.
fn is_export(signal: &Message, bytes: &[u8]) -> bool {
    if protobuf::check(signal, bytes).is_err() {
        return false;
    }
    let room = bytes.len() * 3 / 4;
    for part in split::split(signal, bytes.to_vec().into(), room).iter().flat_map(|it| &it.exports)
    {
        assert!(part.len() <= room);
        assert_eq!(protobuf::check(signal, part), Ok(()));
    }
    true
}
