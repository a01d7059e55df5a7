//! One consumer connection of the load generator. It keeps a fetch session, as the Java consumer
//! does, but looks only at batch headers.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bytes::BytesMut;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{FetchRequest, FetchResponse};

use super::meter::Meter;
use super::socket::Socket;
use crate::client::{
    ClientError, Connection, Topic, decode_response, encode_request, fetch_request,
};
use crate::record;

/// The Java consumer's `fetch.max.wait.ms`.
const FETCH_WAIT: Duration = Duration::from_millis(500);
const SESSIONS_FROM: i16 = 7;

pub struct Reader {
    pub socket: Socket,
    version: i16,
    topic: Topic,
    offsets: BTreeMap<i32, i64>,
    /// For a replay: the offsets at which it has read everything and starts again from zero.
    ends: Option<BTreeMap<i32, i64>>,
    /// The partitions whose offsets the session has yet to hear of.
    moved: Vec<i32>,
    session_id: i32,
    session_epoch: i32,
    correlation_id: i32,
}

impl Reader {
    /// Follows the partitions from their `ends`, or with `replay` reads up to there over and over.
    pub fn new(
        connection: Connection,
        topic: &Topic,
        ends: BTreeMap<i32, i64>,
        replay: bool,
    ) -> Result<Reader> {
        Ok(Reader {
            version: connection.version::<FetchRequest>()?,
            socket: Socket::new(connection.into_socket()?),
            topic: topic.clone(),
            offsets: ends.clone(),
            ends: replay.then_some(ends),
            moved: Vec::new(),
            session_id: 0,
            session_epoch: 0,
            correlation_id: 0,
        })
    }

    pub fn send_fetch(&mut self) -> Result<()> {
        let again = self.ends.as_ref() == Some(&self.offsets);
        if again {
            self.offsets.values_mut().for_each(|offset| *offset = 0);
        }
        if again || self.session_id == 0 {
            self.moved = self.offsets.keys().copied().collect();
        }
        let offsets = self.moved.drain(..).map(|partition| (partition, self.offsets[&partition]));
        let mut request = fetch_request(&self.topic, offsets, FETCH_WAIT);
        if self.version >= SESSIONS_FROM {
            request =
                request.with_session_id(self.session_id).with_session_epoch(self.session_epoch);
        }
        self.correlation_id = self.correlation_id.wrapping_add(1) & i32::MAX;
        let mut frame = BytesMut::new();
        encode_request(&mut frame, self.correlation_id, self.version, &request)?;
        self.socket.queue(frame.freeze());
        self.socket.flush()
    }

    /// Takes in what has arrived. Once that is a whole reply, fetches again.
    pub fn read_reply(&mut self, meter: &mut Meter) -> Result<()> {
        self.socket.receive()?;
        let now = Instant::now();
        let session = self.socket.with_frame(|frame| {
            let reply = decode_response::<FetchRequest>(frame, self.correlation_id, self.version)
                .context("the broker sent a malformed Fetch reply")?;
            walk(&reply, &mut self.offsets, &mut self.moved, meter, now)
        });
        let Some(session_id) = session.transpose()? else { return Ok(()) };
        self.session_id = session_id;
        self.session_epoch = if session_id == 0 { 0 } else { self.session_epoch % i32::MAX + 1 };
        self.send_fetch()
    }
}

/// Advances past the batches of a reply. Returns the session to go on with, or 0 for a new one.
fn walk(
    reply: &FetchResponse,
    offsets: &mut BTreeMap<i32, i64>,
    moved: &mut Vec<i32>,
    meter: &mut Meter,
    now: Instant,
) -> Result<i32> {
    if reply.error_code == ResponseError::FetchSessionIdNotFound.code() {
        return Ok(0);
    }
    ClientError::check(reply.error_code, None, || "fetch".into())?;
    for answer in reply.responses.iter().flat_map(|topic| &topic.partitions) {
        let partition = answer.partition_index;
        ClientError::check(answer.error_code, None, || format!("read partition {partition}"))?;
        let offset = offsets.get_mut(&partition).context("the broker sent a partition unasked")?;
        let before = *offset;
        let batches = record::batches(answer.records.as_deref().unwrap_or_default());
        for header in batches.filter_map(record::Header::parse) {
            let base = header.base_offset();
            ensure!(
                base == *offset,
                "partition {partition} gave offset {base} instead of {offset}"
            );
            meter.on_read(partition, base, header.record_count() as u64, now);
            *offset = header.next_offset();
        }
        if *offset != before {
            moved.push(partition);
        }
    }
    Ok(reply.session_id)
}
