//! The messages of OTLP's logs, metrics and traces, as tables.
//!
//! An export is checked, converted and split by walking these, and is never decoded into objects:
//! those would take up to a hundred times its size, and would lose fields that are newer than we are.

use Kind::{Base64, Bool, Double, Fixed32, Fixed64, Id, Int32, Int64, Nested};
use Kind::{Sfixed64, Sint32, Text, Uint32, Uint64};

pub struct Message(pub &'static [Field]);

pub struct Field {
    pub number: u64,
    /// As JSON spells it.
    pub name: &'static str,
    pub kind: Kind,
    pub is_repeated: bool,
    /// A message that is too large is split between the values of such fields, or within them.
    pub is_part: bool,
}

#[derive(Clone, Copy)]
pub enum Kind {
    Text,
    Base64,
    /// Of so many bytes or none, and hexadecimal in JSON.
    Id(usize),
    Bool,
    /// Enums too.
    Int32,
    Sint32,
    Uint32,
    Int64,
    Uint64,
    Fixed32,
    Fixed64,
    Sfixed64,
    Double,
    Nested(&'static Message),
}

impl Message {
    pub fn by_number(&self, number: u64) -> Option<&Field> {
        self.0.iter().find(|field| field.number == number)
    }

    /// Like the Collector, this also takes the spelling of the `.proto` files.
    pub fn by_name(&self, name: &str) -> Option<&Field> {
        let letters = || name.bytes().filter(|&letter| letter != b'_');
        let is_alike = |field: &&Field| field.name.to_ascii_lowercase().bytes().eq(letters());
        let exact = self.0.iter().find(|field| field.name == name);
        exact.or_else(|| name.contains('_').then(|| self.0.iter().find(is_alike))?)
    }
}

const fn one(number: u64, name: &'static str, kind: Kind) -> Field {
    Field { number, name, kind, is_repeated: false, is_part: false }
}

const fn many(number: u64, name: &'static str, kind: Kind) -> Field {
    Field { is_repeated: true, ..one(number, name, kind) }
}

const fn part(number: u64, name: &'static str, message: &'static Message) -> Field {
    Field { is_part: true, ..one(number, name, Nested(message)) }
}

const fn parts(number: u64, name: &'static str, message: &'static Message) -> Field {
    Field { is_repeated: true, ..part(number, name, message) }
}

const fn attributes(number: u64) -> Field {
    many(number, "attributes", Nested(&KEY_VALUE))
}

const fn dropped_attributes(number: u64) -> Field {
    one(number, "droppedAttributesCount", Uint32)
}

const TRACE_ID: Kind = Id(16);
const SPAN_ID: Kind = Id(8);
const START_TIME: Field = one(2, "startTimeUnixNano", Fixed64);
const TIME: Field = one(3, "timeUnixNano", Fixed64);
const COUNT: Field = one(4, "count", Fixed64);
const POINT_SUM: Field = one(5, "sum", Double);
const TEMPORALITY: Field = one(2, "aggregationTemporality", Int32);
const SCHEMA_URL: Field = one(3, "schemaUrl", Text);
const ITS_RESOURCE: Field = one(1, "resource", Nested(&RESOURCE));
const ITS_SCOPE: Field = one(1, "scope", Nested(&SCOPE));

static ANY_VALUE: Message = Message(&[
    one(1, "stringValue", Text),
    one(2, "boolValue", Bool),
    one(3, "intValue", Int64),
    one(4, "doubleValue", Double),
    one(5, "arrayValue", Nested(&ARRAY)),
    one(6, "kvlistValue", Nested(&KEY_VALUES)),
    one(7, "bytesValue", Base64),
    one(8, "stringValueStrindex", Int32),
]);
static ARRAY: Message = Message(&[many(1, "values", Nested(&ANY_VALUE))]);
static KEY_VALUES: Message = Message(&[many(1, "values", Nested(&KEY_VALUE))]);
static KEY_VALUE: Message = Message(&[
    one(1, "key", Text),
    one(2, "value", Nested(&ANY_VALUE)),
    one(3, "keyStrindex", Int32),
]);
static SCOPE: Message =
    Message(&[one(1, "name", Text), one(2, "version", Text), attributes(3), dropped_attributes(4)]);
static RESOURCE: Message =
    Message(&[attributes(1), dropped_attributes(2), many(3, "entityRefs", Nested(&ENTITY))]);
static ENTITY: Message = Message(&[
    one(1, "schemaUrl", Text),
    one(2, "type", Text),
    many(3, "idKeys", Text),
    many(4, "descriptionKeys", Text),
]);

pub static LOGS: Message = Message(&[parts(1, "resourceLogs", &RESOURCE_LOGS)]);
static RESOURCE_LOGS: Message =
    Message(&[ITS_RESOURCE, parts(2, "scopeLogs", &SCOPE_LOGS), SCHEMA_URL]);
static SCOPE_LOGS: Message = Message(&[ITS_SCOPE, parts(2, "logRecords", &LOG_RECORD), SCHEMA_URL]);
static LOG_RECORD: Message = Message(&[
    one(1, "timeUnixNano", Fixed64),
    one(2, "severityNumber", Int32),
    one(3, "severityText", Text),
    one(5, "body", Nested(&ANY_VALUE)),
    attributes(6),
    dropped_attributes(7),
    one(8, "flags", Fixed32),
    one(9, "traceId", TRACE_ID),
    one(10, "spanId", SPAN_ID),
    one(11, "observedTimeUnixNano", Fixed64),
    one(12, "eventName", Text),
]);

pub static TRACES: Message = Message(&[parts(1, "resourceSpans", &RESOURCE_SPANS)]);
static RESOURCE_SPANS: Message =
    Message(&[ITS_RESOURCE, parts(2, "scopeSpans", &SCOPE_SPANS), SCHEMA_URL]);
static SCOPE_SPANS: Message = Message(&[ITS_SCOPE, parts(2, "spans", &SPAN), SCHEMA_URL]);
static SPAN: Message = Message(&[
    one(1, "traceId", TRACE_ID),
    one(2, "spanId", SPAN_ID),
    one(3, "traceState", Text),
    one(4, "parentSpanId", SPAN_ID),
    one(5, "name", Text),
    one(6, "kind", Int32),
    one(7, "startTimeUnixNano", Fixed64),
    one(8, "endTimeUnixNano", Fixed64),
    attributes(9),
    dropped_attributes(10),
    many(11, "events", Nested(&EVENT)),
    one(12, "droppedEventsCount", Uint32),
    many(13, "links", Nested(&LINK)),
    one(14, "droppedLinksCount", Uint32),
    one(15, "status", Nested(&STATUS)),
    one(16, "flags", Fixed32),
]);
static EVENT: Message = Message(&[
    one(1, "timeUnixNano", Fixed64),
    one(2, "name", Text),
    attributes(3),
    dropped_attributes(4),
]);
static LINK: Message = Message(&[
    one(1, "traceId", TRACE_ID),
    one(2, "spanId", SPAN_ID),
    one(3, "traceState", Text),
    attributes(4),
    dropped_attributes(5),
    one(6, "flags", Fixed32),
]);
static STATUS: Message = Message(&[one(2, "message", Text), one(3, "code", Int32)]);

pub static METRICS: Message = Message(&[parts(1, "resourceMetrics", &RESOURCE_METRICS)]);
static RESOURCE_METRICS: Message =
    Message(&[ITS_RESOURCE, parts(2, "scopeMetrics", &SCOPE_METRICS), SCHEMA_URL]);
static SCOPE_METRICS: Message = Message(&[ITS_SCOPE, parts(2, "metrics", &METRIC), SCHEMA_URL]);
static METRIC: Message = Message(&[
    one(1, "name", Text),
    one(2, "description", Text),
    one(3, "unit", Text),
    part(5, "gauge", &GAUGE),
    part(7, "sum", &SUM),
    part(9, "histogram", &HISTOGRAM),
    part(10, "exponentialHistogram", &EXPONENTIAL),
    part(11, "summary", &SUMMARY),
    many(12, "metadata", Nested(&KEY_VALUE)),
]);
static GAUGE: Message = Message(&[parts(1, "dataPoints", &NUMBER_POINT)]);
static SUM: Message =
    Message(&[parts(1, "dataPoints", &NUMBER_POINT), TEMPORALITY, one(3, "isMonotonic", Bool)]);
static HISTOGRAM: Message = Message(&[parts(1, "dataPoints", &HISTOGRAM_POINT), TEMPORALITY]);
static EXPONENTIAL: Message = Message(&[parts(1, "dataPoints", &EXPONENTIAL_POINT), TEMPORALITY]);
static SUMMARY: Message = Message(&[parts(1, "dataPoints", &SUMMARY_POINT)]);
static NUMBER_POINT: Message = Message(&[
    START_TIME,
    TIME,
    one(4, "asDouble", Double),
    many(5, "exemplars", Nested(&EXEMPLAR)),
    one(6, "asInt", Sfixed64),
    attributes(7),
    one(8, "flags", Uint32),
]);
static HISTOGRAM_POINT: Message = Message(&[
    START_TIME,
    TIME,
    COUNT,
    POINT_SUM,
    many(6, "bucketCounts", Fixed64),
    many(7, "explicitBounds", Double),
    many(8, "exemplars", Nested(&EXEMPLAR)),
    attributes(9),
    one(10, "flags", Uint32),
    one(11, "min", Double),
    one(12, "max", Double),
]);
static EXPONENTIAL_POINT: Message = Message(&[
    attributes(1),
    START_TIME,
    TIME,
    COUNT,
    POINT_SUM,
    one(6, "scale", Sint32),
    one(7, "zeroCount", Fixed64),
    one(8, "positive", Nested(&BUCKETS)),
    one(9, "negative", Nested(&BUCKETS)),
    one(10, "flags", Uint32),
    many(11, "exemplars", Nested(&EXEMPLAR)),
    one(12, "min", Double),
    one(13, "max", Double),
    one(14, "zeroThreshold", Double),
]);
static BUCKETS: Message = Message(&[one(1, "offset", Sint32), many(2, "bucketCounts", Uint64)]);
static SUMMARY_POINT: Message = Message(&[
    START_TIME,
    TIME,
    COUNT,
    POINT_SUM,
    many(6, "quantileValues", Nested(&QUANTILE)),
    attributes(7),
    one(8, "flags", Uint32),
]);
static QUANTILE: Message = Message(&[one(1, "quantile", Double), one(2, "value", Double)]);
static EXEMPLAR: Message = Message(&[
    one(2, "timeUnixNano", Fixed64),
    one(3, "asDouble", Double),
    one(4, "spanId", SPAN_ID),
    one(5, "traceId", TRACE_ID),
    one(6, "asInt", Sfixed64),
    many(7, "filteredAttributes", Nested(&KEY_VALUE)),
]);
