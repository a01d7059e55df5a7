//! `POST /topics/NAME`: one record, or one for each line.

use bytes::Bytes;
use hyper::StatusCode;
use hyper::http::request::Parts;
use serde::Serialize;

use super::body::{Unread, make_room, work};
use super::head::{self, Keys};
use super::lines::{Line, Lines};
use super::reply::{self, Failure, JSON, Reply};
use crate::broker::{Broker, Reservation};
use crate::config::quoted;
use crate::ingest::{RECORDS_MAX, Record, Sender, Stored};

/// No name is standard, and all of these are in use.
const LINES_TYPES: [&str; 7] = [
    "application/jsonl",
    "application/x-jsonl",
    "application/jsonlines",
    "application/x-jsonlines",
    "application/json-lines",
    "application/ndjson",
    "application/x-ndjson",
];
/// For a line's place in the body, its receipt, its offset and its part of the reply.
const LINE_BYTES: usize = 192;
const RUN_BYTES: usize = 48;

#[derive(Clone, Copy, PartialEq)]
enum Format {
    Bytes,
    Json,
    Lines,
}

pub async fn post(sender: &Sender, head: &Parts, body: &mut Unread<'_>) -> Result<Reply, Failure> {
    let (broker, path) = (&sender.broker, head.uri.path());
    let topic = path.strip_prefix("/topics/").ok_or_else(|| {
        let message = format!("the path must be /topics/NAME, not {}", quoted(path));
        Failure::new(StatusCode::NOT_FOUND, message)
    })?;
    let keys = Keys::from_query(head.uri.query().unwrap_or_default())?;
    let format = Format::of(&head::media_type(&head.headers), &keys)?;
    sender.check_writable(topic)?;
    let (body, mut held) = body.read(sender, &head.headers).await?;
    let lines = cut(broker, &body, format, &keys, &mut held).await?;
    let mut places = Vec::new();
    if !lines.all.is_empty() {
        let records = lines.all.iter().map(|line| Record {
            key: match &keys {
                Keys::None => None,
                Keys::Given(key) => Some(key),
                Keys::Field(_) => Some(&lines.keys[line.key.clone()]),
            },
            value: Some(&body[line.value.clone()]),
            ..Record::default()
        });
        let receipts = sender.submit_all(topic, records, &mut held, body.len()).await.map_err(
            |refusal| match (refusal.index, Failure::from(refusal.cause)) {
                (Some(index), failure) if format == Format::Lines => {
                    failure.at_line(lines.all[index].number)
                }
                (_, failure) => failure,
            },
        )?;
        held.resize(lines.all.len() * LINE_BYTES);
        drop((body, lines));
        places = reply::durable(receipts).await?;
    }
    let text = work(broker, places.len() * RUN_BYTES, move || offsets(&places)).await;
    held.resize(text.capacity());
    held.end_turn();
    Ok(reply::success(JSON, Bytes::from_owner(Counted { text, _held: held })))
}

impl Format {
    fn of(media_type: &str, keys: &Keys) -> Result<Format, Failure> {
        let cause = match media_type {
            JSON => return Ok(Format::Json),
            _ if LINES_TYPES.contains(&media_type) => return Ok(Format::Lines),
            "multipart/form-data" => "send the file itself as the body, not in a form",
            _ if matches!(keys, Keys::Field(_)) => {
                "for key_field, Content-Type must be application/json or application/jsonl"
            }
            _ => return Ok(Format::Bytes),
        };
        Err(Failure::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, cause))
    }
}

async fn cut(
    broker: &Broker,
    body: &Bytes,
    format: Format,
    keys: &Keys,
    held: &mut Reservation,
) -> Result<Lines, Failure> {
    let count = match format {
        Format::Lines => {
            let all = body.clone();
            let count = move || memchr::memchr_iter(b'\n', &all).count() + 1;
            work(broker, body.len(), count).await.min(RECORDS_MAX)
        }
        _ if body.is_empty() => return Err(Failure::bad("the body is empty")),
        Format::Json => 1,
        Format::Bytes => {
            let whole = Line { number: 1, value: 0..body.len(), key: 0..0 };
            return Ok(Lines { all: vec![whole], keys: Vec::new() });
        }
    };
    make_room(broker, held, count * LINE_BYTES).await?;
    let (all, field) = match keys {
        Keys::Field(name) => (body.clone(), Some(name.clone())),
        _ => (body.clone(), None),
    };
    let parse = if format == Format::Lines { Lines::parse } else { Lines::parse_one };
    let lines = work(broker, body.len(), move || parse(&all, field.as_deref())).await?;
    held.grow(lines.keys.capacity());
    Ok(lines)
}

/// Records that follow one another both in the request and in a partition.
#[derive(Serialize)]
struct Run {
    partition: i32,
    offset: i64,
    count: usize,
}

fn offsets(places: &[Stored]) -> Vec<u8> {
    #[derive(Serialize)]
    struct Offsets {
        records: usize,
        offsets: Vec<Run>,
    }
    let follows = |a: &Stored, b: &Stored| (a.partition, a.offset + 1) == (b.partition, b.offset);
    let run = |run: &[Stored]| Run {
        partition: run[0].partition,
        offset: run[0].offset,
        count: run.len(),
    };
    let offsets = places.chunk_by(follows).map(run).collect();
    json_line(&Offsets { records: places.len(), offsets })
}

pub fn refusal(failure: &Failure) -> Reply {
    #[derive(Serialize)]
    struct Refused<'a> {
        error: &'a str,
        #[serde(skip_serializing_if = "Option::is_none")]
        line: Option<usize>,
    }
    failure.reply(JSON, json_line(&Refused { error: &failure.message, line: failure.line }))
}

fn json_line(value: &impl Serialize) -> Vec<u8> {
    let mut text = serde_json::to_vec(value).expect("numbers and strings can be written");
    text.push(b'\n');
    text
}

/// A reply that counts against the limit until it has been sent.
struct Counted {
    text: Vec<u8>,
    _held: Reservation,
}

impl AsRef<[u8]> for Counted {
    fn as_ref(&self) -> &[u8] {
        &self.text
    }
}
