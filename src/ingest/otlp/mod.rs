//! OTLP over HTTP. An export is stored in protobuf, in the topic where the OpenTelemetry Collector's
//! Kafka receiver looks for it.

pub(crate) mod json;
pub(crate) mod protobuf;
pub(crate) mod schema;
pub(crate) mod split;
#[cfg(test)]
mod tests;

use bytes::Bytes;
use hyper::StatusCode;
use hyper::http::request::Parts;
use serde_json::json;

use super::http::body::{Unread, make_room, work};
use super::http::reply::{self, Failure, JSON, Reply};
use super::http::{head, lines};
use super::{Record, Sender};
use crate::broker::Reservation;
use crate::config::quoted;
use crate::record::varint;
use protobuf::{Wire, put_delimited, put_tag};
use schema::Message;

const PROTOBUF: &str = "application/x-protobuf";
/// Besides the user's name: the heads of a batch and of its record, and the sender's address.
const OVERHEAD_BYTES: usize = 256;
/// The most that JSON grows by in protobuf, where `0,` can take eight bytes.
const JSON_GROWTH: usize = 4;

struct Signal {
    path: &'static str,
    topic: &'static str,
    export: &'static Message,
    items: &'static str,
    /// The reply's field for those that were left out.
    rejected: &'static str,
}

static SIGNALS: [Signal; 3] = [
    Signal {
        path: "/v1/logs",
        topic: "otlp_logs",
        export: &schema::LOGS,
        items: "log records",
        rejected: "rejectedLogRecords",
    },
    Signal {
        path: "/v1/metrics",
        topic: "otlp_metrics",
        export: &schema::METRICS,
        items: "data points",
        rejected: "rejectedDataPoints",
    },
    Signal {
        path: "/v1/traces",
        topic: "otlp_spans",
        export: &schema::TRACES,
        items: "spans",
        rejected: "rejectedSpans",
    },
];

#[derive(Clone, Copy, PartialEq)]
enum Encoding {
    Protobuf,
    Json,
}

impl Encoding {
    fn of(head: &Parts) -> Option<Encoding> {
        match &*head::media_type(&head.headers) {
            PROTOBUF | "application/protobuf" => Some(Encoding::Protobuf),
            JSON => Some(Encoding::Json),
            _ => None,
        }
    }
}

pub(super) async fn export(
    sender: &Sender,
    head: &Parts,
    body: &mut Unread<'_>,
) -> Result<Reply, Failure> {
    let path = head.uri.path();
    let signal = SIGNALS.iter().find(|signal| signal.path == path).ok_or_else(|| {
        let paths = "/v1/logs, /v1/metrics or /v1/traces";
        Failure::new(
            StatusCode::NOT_FOUND,
            format!("the path must be {paths}, not {}", quoted(path)),
        )
    })?;
    let encoding = Encoding::of(head).ok_or_else(|| {
        let message = format!("Content-Type must be {PROTOBUF} or {JSON}");
        Failure::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, message)
    })?;
    sender.check_writable(signal.topic)?;
    let (body, mut held) = body.read(sender, &head.headers).await?;
    if encoding == Encoding::Json {
        make_room(&sender.broker, &mut held, JSON_GROWTH * body.len()).await?;
    }
    let body_bytes = body.len();
    let export = work(&sender.broker, body_bytes, move || signal.decode(body, encoding)).await?;
    let warning = match export {
        Decoded::Export(export) => signal.store(sender, export, &mut held, body_bytes).await?,
        Decoded::Empty => None,
        Decoded::OnlyUnknown => {
            let list = signal.export.0[0].name;
            Some((0, format!("the export has no {list}, so nothing of it is stored")))
        }
    };
    if let Some((_, cause)) = &warning {
        sender.note_refused(cause);
    }
    Ok(signal.success(encoding, warning))
}

enum Decoded {
    Export(Bytes),
    Empty,
    /// The specification has such fields ignored, but they are most likely another signal's.
    OnlyUnknown,
}

/// How many items were rejected, and why.
type Warning = Option<(u64, String)>;

impl Signal {
    fn decode(&self, body: Bytes, encoding: Encoding) -> Result<Decoded, Failure> {
        let bad = |form, cause| {
            Failure::bad(format!("it is not an export of {} in {form}: {cause}", self.items))
        };
        let (export, has_unknown) = match encoding {
            Encoding::Protobuf => {
                protobuf::check(self.export, &body).map_err(|cause| bad("protobuf", cause))?;
                (body, false)
            }
            Encoding::Json => json::to_protobuf(self.export, lines::text(&body)?)
                .map(|(export, has_unknown)| (export.into(), has_unknown))
                .map_err(|cause| bad("JSON", cause.to_string()))?,
        };
        Ok(match (export.is_empty(), has_unknown) {
            (false, _) => Decoded::Export(export),
            (true, false) => Decoded::Empty,
            (true, true) => Decoded::OnlyUnknown,
        })
    }

    async fn store(
        &'static self,
        sender: &Sender,
        export: Bytes,
        held: &mut Reservation,
        charged_bytes: usize,
    ) -> Result<Warning, Failure> {
        held.resize(export.len());
        let limit = sender.writable_topic(self.topic).await?.settings.max_message_bytes;
        let user_bytes = sender.caller.usage.borrow().user.as_ref().map_or(0, String::len);
        // A topic's codec adds a little to what it cannot compress.
        let room = limit.saturating_sub(limit / 64 + OVERHEAD_BYTES + user_bytes);
        let work_bytes = if export.len() > room { split::bytes_max(export.len()) } else { 0 };
        make_room(&sender.broker, held, work_bytes).await?;
        let split =
            work(&sender.broker, work_bytes, move || split::split(self.export, export, room));
        let split::Split { exports, rejected } = split.await.map_err(|split::Swollen| {
            let cause = "its resources and scopes are too large to repeat in every part";
            let message =
                format!("the export is over {limit} bytes (max.message.bytes), and {cause}");
            Failure::new(StatusCode::PAYLOAD_TOO_LARGE, message)
        })?;
        held.resize(exports.iter().map(Bytes::len).sum());
        let records = exports.iter().map(|part| Record { value: Some(part), ..Record::default() });
        let submitted = sender.submit_all(self.topic, records, held, charged_bytes).await;
        drop(exports);
        held.resize(0);
        reply::durable(submitted.map_err(|refusal| refusal.cause)?).await?;
        Ok((rejected > 0).then(|| {
            let (items, topic) = (self.items, self.topic);
            let cause =
                format!("each alone is too large for max.message.bytes of {topic}, {limit}");
            (rejected, format!("{rejected} of its {items} cannot be stored: {cause}"))
        }))
    }

    fn success(&self, encoding: Encoding, warning: Warning) -> Reply {
        match (encoding, warning) {
            (Encoding::Protobuf, None) => reply::success(PROTOBUF, ""),
            (Encoding::Json, None) => reply::success(JSON, "{}"),
            (Encoding::Protobuf, Some((rejected, message))) => {
                let (mut partial, mut whole) = (Vec::new(), Vec::new());
                put_tag(&mut partial, 1, Wire::Varint);
                varint::put(&mut partial, rejected);
                put_delimited(&mut partial, 2, message.as_bytes());
                put_delimited(&mut whole, 1, &partial);
                reply::success(PROTOBUF, whole)
            }
            (Encoding::Json, Some((rejected, message))) => {
                let partial = json!({self.rejected: rejected.to_string(), "errorMessage": message});
                reply::success(JSON, json!({"partialSuccess": partial}).to_string())
            }
        }
    }
}

/// A `google.rpc.Status`. OTLP has no use for its code.
pub(super) fn refusal(head: &Parts, failure: &Failure) -> Reply {
    if Encoding::of(head) != Some(Encoding::Protobuf) {
        return failure.reply(JSON, json!({"message": failure.message}).to_string());
    }
    let mut status = Vec::new();
    put_delimited(&mut status, 2, failure.message.as_bytes());
    failure.reply(PROTOBUF, status)
}
