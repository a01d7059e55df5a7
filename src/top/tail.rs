//! Reads a partition's records over Kafka's protocol, in one bounded round a second.

use std::collections::BTreeMap;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::ControlFlow;
use std::sync::mpsc::{self, RecvTimeoutError, Sender, SyncSender};
use std::time::Duration;

use anyhow::{Context, Result};

use super::Message;
use super::data::Update;
use crate::client::{Client, Position, Security, Topic};
use crate::node::status::Status;
use crate::record;

const PERIOD: Duration = Duration::from_secs(1);
const TIMEOUT: Duration = Duration::from_secs(5);
/// The most that one round takes. The live view skips ahead rather than fall further behind.
const ROUND_RECORDS_MAX: usize = 100;
const ROUND_FETCHES_MAX: usize = 3;
const VALUE_BYTES_KEPT: usize = 4096;
/// Of a key, and of each name and value of a header.
const FIELD_BYTES_KEPT: usize = 256;
const HEADERS_KEPT: usize = 16;

#[derive(Clone, Debug, PartialEq)]
pub struct Target {
    pub topic: String,
    pub partition: i32,
    /// `None` follows the end.
    pub from: Option<i64>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Source {
    pub address: SocketAddr,
    pub is_protected: bool,
    pub target: Target,
}

/// How the user has asked for records to be read.
#[derive(Clone)]
pub struct Door {
    pub address: Option<String>,
    pub security: Security,
}

/// The start of a key or a value, and its whole length.
#[derive(Clone, Debug)]
pub struct Excerpt {
    pub start: Vec<u8>,
    pub length: usize,
}

#[derive(Clone, Debug)]
pub struct Record {
    pub offset: i64,
    pub time_ms: i64,
    pub key: Option<Excerpt>,
    pub value: Option<Excerpt>,
    pub headers: Vec<(Excerpt, Option<Excerpt>)>,
}

impl Excerpt {
    pub fn new(bytes: &[u8], kept: usize) -> Excerpt {
        Excerpt { start: bytes[..bytes.len().min(kept)].to_vec(), length: bytes.len() }
    }
}

impl Source {
    pub fn new(status: &Status, target: Target) -> Option<Source> {
        let is_protected = |address: &SocketAddr| {
            status.security.listeners.iter().any(|it| it.address == *address && it.is_any())
        };
        let mut listener = status.listeners.iter().copied().min_by_key(is_protected)?;
        let is_protected = is_protected(&listener);
        if listener.ip().is_unspecified() {
            let is_v4 = listener.is_ipv4();
            listener.set_ip(if is_v4 {
                Ipv4Addr::LOCALHOST.into()
            } else {
                Ipv6Addr::LOCALHOST.into()
            });
        }
        Some(Source { address: listener, is_protected, target })
    }
}

/// Its thread ends when it is dropped.
pub struct Tail {
    pub source: Source,
    _alive: Sender<()>,
}

impl Tail {
    pub fn start(source: Source, door: &Door, outbox: SyncSender<Message>) -> io::Result<Tail> {
        let (alive, dropped) = mpsc::channel();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let needs_security = source.is_protected || door.address.is_some();
        let address = door.address.clone().unwrap_or(source.address.to_string());
        let security = if needs_security { door.security.clone() } else { Security::default() };
        let mut reader =
            Reader { source: source.clone(), address, security, session: None, next: 0, taken: 0 };
        std::thread::Builder::new().spawn(move || {
            while reader.source.target.from.is_none() || reader.taken < ROUND_RECORDS_MAX {
                let round = runtime.block_on(reader.round()).map_err(|error| format!("{error:#}"));
                let update = Update::Records(reader.source.target.clone(), round);
                if outbox.send(Message::Update(update)).is_err()
                    || dropped.recv_timeout(PERIOD) != Err(RecvTimeoutError::Timeout)
                {
                    return;
                }
            }
        })?;
        Ok(Tail { source, _alive: alive })
    }
}

struct Reader {
    source: Source,
    address: String,
    security: Security,
    /// Dropped after a failure.
    session: Option<(Client, Topic)>,
    next: i64,
    taken: usize,
}

impl Reader {
    async fn round(&mut self) -> Result<Vec<Record>> {
        let Target { topic: name, partition, from } = &self.source.target;
        let (mut client, mut topic) = match self.session.take() {
            Some(session) => session,
            None => {
                let mut client = Client::connect(&self.address, &self.security, TIMEOUT).await?;
                let topic = client.topic(name, false).await?;
                (client, topic)
            }
        };
        let mut offset_at = async |position| {
            client.list_offsets(&mut topic, [*partition], position).await.map(|all| all[partition])
        };
        let (first, end) =
            (offset_at(Position::Earliest).await?, offset_at(Position::Latest).await?);
        let wanted = from.unwrap_or(end - ROUND_RECORDS_MAX as i64);
        // An end that has gone back is that of a new topic with the same name.
        self.next = wanted.max(first).max(if self.next > end { 0 } else { self.next });
        let mut records = Vec::new();
        // A reply may stop short, as where a segment ends.
        for _ in 0..ROUND_FETCHES_MAX {
            if self.next >= end || records.len() == ROUND_RECORDS_MAX {
                break;
            }
            let offsets = BTreeMap::from([(*partition, self.next)]);
            let fetched = client.fetch(&mut topic, offsets, Duration::ZERO).await?;
            self.next = read(&fetched[partition].records, self.next, &mut records)?;
        }
        self.session = Some((client, topic));
        self.taken += records.len();
        Ok(records)
    }
}

/// Adds a fetch's records from offset `next` until the round is full. Returns the offset after them.
fn read(fetched: &[u8], mut next: i64, records: &mut Vec<Record>) -> Result<i64> {
    for batch in record::batches(fetched) {
        let header = record::Header::parse(batch).filter(|_| record::crc_matches(batch));
        let header = header.with_context(|| format!("the batch at offset {next} is damaged"))?;
        // Transaction markers take offsets but are not data.
        if !header.is_control() {
            record::for_each_record(batch, |found| {
                if found.offset >= next {
                    records.push(keep(&found));
                    next = found.offset + 1;
                }
                let is_full = records.len() == ROUND_RECORDS_MAX;
                if is_full { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
            })?;
        }
        if records.len() == ROUND_RECORDS_MAX {
            break;
        }
        next = next.max(header.next_offset());
    }
    Ok(next)
}

fn keep(found: &record::Record) -> Record {
    let field = |bytes| Excerpt::new(bytes, FIELD_BYTES_KEPT);
    let headers = found.headers().take(HEADERS_KEPT);
    Record {
        offset: found.offset,
        time_ms: found.timestamp,
        key: found.key.map(field),
        value: found.value.map(|bytes| Excerpt::new(bytes, VALUE_BYTES_KEPT)),
        headers: headers.map(|(name, value)| (field(name), value.map(field))).collect(),
    }
}
